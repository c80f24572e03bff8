package upgrade

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade/internal/journallog"
)

const (
	// maxJournalFileSize is the size above which a file is rejected without being read.
	maxJournalFileSize = 512 << 20
	// writeLockTimeout bounds the wait for another process's Save.
	writeLockTimeout       = 5 * time.Second
	writeLockRetryInterval = 5 * time.Millisecond
	// maxReadAttempts allows for a read that overlaps another process's write of the commit line.
	maxReadAttempts = 3

	commitLineLength = len(commitPrefix) + journallog.VersionLength + len(commitSuffix)
)

// FileJournal is the path of a journal on the local disk. The file has mode 0600, each save is atomic, and the directory
// is created on first use. Its lock is the file PATH.lock, which the operating system unlocks when the process exits.
type FileJournal string

// A file that has updates starts with a commit line of fixed length, which holds the size and checksum of the data that
// follows. A save appends the new data, syncs, overwrites the commit line, and syncs again. Bytes beyond the committed
// size are therefore those of an interrupted append and are ignored, while a shorter file is corrupt.

func formatCommitLine(version string) []byte { return []byte(commitPrefix + version + commitSuffix) }

// parseCommitLine returns "" if content does not start with a commit line.
func parseCommitLine(content []byte) (version string) {
	if len(content) < commitLineLength {
		return ""
	}
	line := content[:commitLineLength]
	if !bytes.HasPrefix(line, []byte(commitPrefix)) || !bytes.HasSuffix(line, []byte(commitSuffix)) {
		return ""
	}
	return string(line[len(commitPrefix):][:journallog.VersionLength])
}

// Load implements [Journal].
func (j FileJournal) Load(ctx context.Context) ([]byte, string, error) {
	info, err := os.Stat(string(j))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, "", ctx.Err()
	case err != nil:
		return nil, "", Errorf(NeedsOperator, ReasonJournalUnavailable, "journal: %w", err).Unapplied()
	case !info.Mode().IsRegular():
		return nil, "", BadInput("FileJournal %s must be a regular file, got mode %s", string(j), info.Mode())
	case info.Size() > maxJournalFileSize:
		return nil, "", BadInput("FileJournal %s must have at most %d bytes, got %d",
			string(j), maxJournalFileSize, info.Size())
	}
	for range maxReadAttempts {
		content, err := os.ReadFile(string(j))
		version := parseCommitLine(content)
		if err != nil || version == "" {
			return content, journallog.ComputeVersion(content), errors.Join(err, ctx.Err())
		}
		if size, ok := journallog.FindPrefix(content[commitLineLength:], version); ok {
			return content[commitLineLength:][:size], version, ctx.Err()
		}
	}
	return nil, "", newCorruptJournalError(fmt.Errorf("the content of %s does not match its commit line", string(j)))
}

// LoadRevision implements [RevisionLoader].
func (j FileJournal) LoadRevision(ctx context.Context) (string, error) {
	if version := j.readCommittedVersion(); version != "" {
		return version, ctx.Err()
	}
	_, revision, err := j.Load(ctx)
	return revision, err
}

// readCommittedVersion returns "" if the file has no commit line, cannot be read, or is truncated.
func (j FileJournal) readCommittedVersion() string {
	info, err := os.Stat(string(j))
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	f, err := os.Open(string(j))
	if err != nil {
		return ""
	}
	defer f.Close()
	line := make([]byte, commitLineLength)
	n, _ := io.ReadFull(f, line)
	version := parseCommitLine(line[:n])
	if size, ok := journallog.ParseSize(version); !ok || int64(commitLineLength+size) > info.Size() {
		return ""
	}
	return version
}

// Save implements [Journal].
func (j FileJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	if revision != "" {
		unlock, err := j.lockForWrite(ctx)
		if err != nil {
			return "", err
		}
		defer unlock()
	}
	version, hasUpdates := journallog.ComputeVersion(data), journallog.EndsWithUpdate(data)
	if size, ok := journallog.FindPrefix(data, revision); ok && hasUpdates && j.readCommittedVersion() == revision {
		return version, j.appendAt(size, data[size:], version)
	}
	checkRevision := func() error {
		current, err := j.LoadRevision(ctx)
		if err == nil && current != revision {
			return newJournalBusyError(errJournalChanged)
		}
		return err
	}
	return version, atomicfile.Write(ctx, string(j), 0o600, func(w io.Writer) error {
		if hasUpdates || parseCommitLine(data) != "" {
			if _, err := w.Write(formatCommitLine(version)); err != nil {
				return err
			}
		}
		_, err := w.Write(data)
		return err
	}, checkRevision)
}

// lockForWrite makes the comparison and the write in Save atomic. The lock of [FileJournal.Lock] is not enough, because
// [Pause], [Resume] and [Approve] save without it.
func (j FileJournal) lockForWrite(ctx context.Context) (unlock func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, writeLockTimeout)
	defer cancel()
	for ctx.Err() == nil {
		switch f, err := lockJournalFile(string(j)); {
		case err == nil:
			return func() { unlockFile(f) }, nil
		case errors.Is(err, fs.ErrNotExist):
			return nil, newJournalBusyError(errJournalChanged)
		case !errors.Is(err, ReasonJournalBusy):
			return nil, err
		}
		_ = syncutil.Sleep(ctx, writeLockRetryInterval)
	}
	return nil, &fs.PathError{Op: "lock", Path: string(j), Err: ctx.Err()}
}

// appendAt makes suffix durable at offset in the data, and then commits it by overwriting the first line.
func (j FileJournal) appendAt(offset int, suffix []byte, version string) error {
	f, err := os.OpenFile(string(j), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	writeDurably := func(content []byte, position int) error {
		if _, err := f.WriteAt(content, int64(position)); err != nil {
			return err
		}
		return f.Sync()
	}
	if err = writeDurably(suffix, commitLineLength+offset); err == nil {
		err = writeDurably(formatCommitLine(version), 0)
	}
	return errors.Join(err, f.Close())
}

// Lock implements [Locker]. It removes the temporary files of interrupted saves.
func (j FileJournal) Lock(context.Context) (func(), error) {
	if j == "" {
		return nil, BadInput("FileJournal must not be an empty path")
	}
	if err := atomicfile.MkdirAll(filepath.Dir(string(j))); err != nil {
		return nil, err
	}
	f, err := lockFile(string(j) + ".lock")
	if err != nil {
		return nil, err
	}
	// Take the write lock, so as not to remove the temporary file of a concurrent Pause.
	if writeLock, err := lockJournalFile(string(j)); err == nil {
		defer unlockFile(writeLock)
		atomicfile.RemoveTemporaryFiles(string(j))
	} else if errors.Is(err, fs.ErrNotExist) {
		atomicfile.RemoveTemporaryFiles(string(j))
	}
	return func() { unlockFile(f) }, nil
}
