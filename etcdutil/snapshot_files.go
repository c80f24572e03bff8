package etcdutil

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	maxReceiptSize = 1 << 10
	// abandonedFileAge is the time after its last modification from which a temporary file is attributed to a killed run.
	abandonedFileAge = time.Hour
)

func (p Snapshot) splitPath() (directory, name string) { return path.Split(filepath.ToSlash(p.Path)) }

func (p Snapshot) receiptPath() string {
	directory, name := p.splitPath()
	return directory + "." + name + receiptSuffix
}

// readReceipt returns the digest in the receipt of the run runID, or "" if that run has no receipt.
func (p Snapshot) readReceipt(ctx context.Context, runID string) (string, error) {
	data, err := host.ReadFile(ctx, p.Host, p.receiptPath(), maxReceiptSize)
	if digest, ok := strings.CutPrefix(string(data), runID+" "); ok {
		return digest, nil
	}
	return "", ignoreRejection(err)
}

const hintReplaceSnapshot = "choose another path, or enable the replace option (Snapshot.Replace)"

func newSnapshotExistsError(path, message, hint string) error {
	return upgrade.Errorf(upgrade.Failed, ReasonSnapshotExists, "%s", message).On(path).Unapplied().WithHint(hint)
}

// checkWritable returns nil if Path does not exist, or is a snapshot and Replace is set.
// It does not verify the digest, because a corrupt snapshot is safe to overwrite.
func (p Snapshot) checkWritable(ctx context.Context) error {
	file, err := p.Host.Stat(ctx, p.Path)
	if matchesAny(err, fs.ErrNotExist, syscall.ENOTDIR) { // The write reports an invalid directory.
		return nil
	} else if err != nil {
		return classifyFileError(err)
	}
	switch isDatabase, err := hasBoltHeader(ctx, p.Host, p.Path); {
	case err != nil:
		return classifyFileError(err)
	case !isDatabase || !hasDigestSuffix(file.Size):
		return newSnapshotExistsError(p.Path, "file exists and is not an etcd snapshot", "choose another path, or remove the file")
	case !p.Replace:
		return newSnapshotExistsError(p.Path, "snapshot already exists", hintReplaceSnapshot)
	}
	return nil
}

func hasBoltHeader(ctx context.Context, h host.Host, path string) (bool, error) {
	f, err := h.Open(ctx, path)
	if err != nil {
		return false, err
	}
	defer f.Close()
	defer context.AfterFunc(ctx, func() { _ = f.Close() })()
	head, err := io.ReadAll(io.LimitReader(f, boltMagicOffset+4))
	return hasBoltMagic(head), err
}

// verifyOwnSnapshot returns nil if the file at Path has the digest in the receipt of the run runID.
func (p Snapshot) verifyOwnSnapshot(ctx context.Context, runID string) error {
	digest, err := p.readReceipt(ctx, runID)
	if err != nil {
		return err
	}
	if digest != "" {
		file, err := VerifySnapshot(ctx, p.Host, p.Path)
		if file.Digest == digest || err != nil && !errors.Is(err, ReasonBadSnapshot) {
			return err
		}
	}
	return newSnapshotExistsError(p.Path, "file exists and was not saved by this run", hintReplaceSnapshot)
}

// listTemporaryFiles returns the run's receipt, the temporary files of Path, and the temporary files of other snapshots
// in the directory that are older than abandonedFileAge. A snapshot's temporary file contains the cluster's Secrets.
// A killed run leaves one only where the file is not anonymous; see package atomicfile.
func (p Snapshot) listTemporaryFiles(ctx context.Context, s upgrade.State) (paths []string) {
	directory, name := p.splitPath()
	// An invalid or unreachable directory must not block a rollback.
	files, _ := p.Host.ReadDir(ctx, cmp.Or(directory, "."))
	for _, f := range files {
		isAbandoned := !f.ModTime.IsZero() && s.Now.Sub(f.ModTime) > abandonedFileAge
		isLeftover := false
		switch destination, isTemporary := atomicfile.ParseTemporaryName(f.Name); {
		case directory+f.Name == p.receiptPath():
			digest, _ := p.readReceipt(ctx, s.RunID)
			isLeftover = digest != ""
		case !isTemporary:
		case destination == name || destination == path.Base(p.receiptPath()):
			isLeftover = true
		case isAbandoned:
			isLeftover, _ = hasBoltHeader(ctx, p.Host, directory+f.Name)
		}
		if isLeftover {
			paths = append(paths, directory+f.Name)
		}
	}
	return paths
}

// removeTemporaryFiles proposes to remove the result of listTemporaryFiles, or returns done if it is empty.
func (p Snapshot) removeTemporaryFiles(
	ctx context.Context, s upgrade.State, actionID string, done upgrade.Decision,
) (upgrade.Decision, error) {
	p.Host, p.Path = defaultToLocalHost(p.Host), trimPath(p.Path)
	paths := p.listTemporaryFiles(ctx, s)
	if len(paths) == 0 || s.Returned(actionID) { // A file that remains after the action cannot be removed by this user.
		return done, nil
	}
	return upgrade.Do(upgrade.Action{
		ID: actionID, Summary: "remove the snapshot's temporary files", Repeatable: true,
		Run: func(ctx context.Context) (err error) {
			for _, path := range paths {
				err = errors.Join(err, ignoreRejection(p.Host.RemoveAll(ctx, path)))
			}
			return err
		},
	}), nil
}
