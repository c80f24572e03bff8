// Package atomicfile writes files so that a crash leaves either the old content or the new content.
//
// On Linux the content is written to an anonymous file (O_TMPFILE), so a process that is killed while it writes leaves
// no file. On other systems, and on file systems without O_TMPFILE, the content is written to ".NAME.NUMBER.tmp" beside
// the destination. An anonymous file also has that name just before it is renamed. [RemoveTemporaryFiles] deletes
// such files.
//
// Package upgrade links this package, so it must import only the standard library.
package atomicfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
)

// Write creates or replaces path with the output of writeContent. Each precondition runs immediately before the rename,
// and an error from one leaves path unchanged.
func Write(ctx context.Context, path string, mode fs.FileMode, writeContent func(io.Writer) error, preconditions ...func() error) error {
	return withTemporaryFile(ctx, path, mode, writeContent, func(file *temporaryFile) error {
		return file.renameTo(path, preconditions...)
	})
}

// Create is like [Write], but is atomic against concurrent creators of path: one of them creates the file, and each
// other replaces it only if its checkReplace returns nil. That guarantee needs a file system with hard links.
func Create(ctx context.Context, path string, mode fs.FileMode, writeContent func(io.Writer) error, checkReplace func() error) error {
	return withTemporaryFile(ctx, path, mode, writeContent, func(file *temporaryFile) error {
		// Unlike rename, link fails if path exists.
		if file.linkTo(path) != nil {
			return file.renameTo(path, checkReplace)
		}
		return errors.Join(file.Sync(), syncDirectory(filepath.Dir(path)))
	})
}

// withTemporaryFile writes and syncs the content for path, and passes the file to publish.
func withTemporaryFile(
	ctx context.Context, path string, mode fs.FileMode, writeContent func(io.Writer) error, publish func(*temporaryFile) error,
) error {
	file, err := createTemporaryFile(path)
	if err != nil {
		return err
	}
	defer file.discard()
	if err := writeContent(contextWriter{ctx.Err, NewWritebackWriter(file.File)}); err != nil {
		return err
	}
	if err := errors.Join(file.Chmod(mode), file.Sync(), ctx.Err()); err != nil {
		return err
	}
	return publish(file)
}

type temporaryFile struct {
	*os.File
	// path has a leading dot, so that a kubelet does not load the file as a static pod manifest.
	path string
	// isAnonymous is true if the file was opened without a name, in which case only renameTo creates path.
	isAnonymous bool
}

func createTemporaryFile(destination string) (*temporaryFile, error) {
	path := filepath.Join(filepath.Dir(destination), fmt.Sprintf(".%s.%d.tmp", filepath.Base(destination), rand.Uint32()))
	if file, err := openAnonymousFile(path); err == nil {
		return &temporaryFile{File: file, path: path, isAnonymous: true}, nil
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	return &temporaryFile{File: file, path: path}, nil
}

// linkTo creates a hard link. The caller must then sync f: a sync of the directory need not persist the link count.
func (f *temporaryFile) linkTo(path string) error {
	if f.isAnonymous {
		return linkAnonymousFile(f.File, path)
	}
	return os.Link(f.path, path)
}

func (f *temporaryFile) renameTo(path string, preconditions ...func() error) error {
	if f.isAnonymous {
		if err := f.createName(); err != nil {
			return err
		}
	}
	if err := f.Close(); err != nil {
		return err
	}
	for _, check := range preconditions {
		if err := check(); err != nil {
			return err
		}
	}
	return Rename(f.path, path)
}

// createName creates f.path for an anonymous file. It copies the content if a security policy forbids hard links.
func (f *temporaryFile) createName() error {
	if f.linkTo(f.path) == nil {
		return f.Sync()
	}
	info, err := f.Stat()
	if err != nil {
		return err
	}
	named, err := os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(named, io.NewSectionReader(f, 0, info.Size()))
	return errors.Join(err, named.Chmod(info.Mode()), named.Sync(), named.Close())
}

func (f *temporaryFile) discard() {
	_ = f.Close()
	_ = os.Remove(f.path)
}

// Prepare creates the parent directory of path, calls [RemoveTemporaryFiles], and verifies that the directory is writable.
func Prepare(path string) error {
	if err := MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	RemoveTemporaryFiles(path)
	file, err := createTemporaryFile(path)
	if err == nil {
		file.discard()
	}
	return err
}

var temporaryNamePattern = regexp.MustCompile(`(?s)^\.(.+)\.\d+\.tmp$`)

// ParseTemporaryName reports whether name is the base name of a temporary file, and returns that of its destination.
func ParseTemporaryName(name string) (destination string, ok bool) {
	if match := temporaryNamePattern.FindStringSubmatch(name); match != nil {
		return match[1], true
	}
	return "", false
}

// RemoveTemporaryFiles deletes the temporary files that killed writers of path have left, which may be large and contain
// secrets. A running writer whose temporary file is deleted fails at its rename.
func RemoveTemporaryFiles(path string) {
	entries, _ := os.ReadDir(filepath.Dir(path)) // The subsequent write reports an unreadable directory.
	for _, entry := range entries {
		if destination, ok := ParseTemporaryName(entry.Name()); ok && destination == filepath.Base(path) {
			_ = os.Remove(filepath.Join(filepath.Dir(path), entry.Name()))
		}
	}
}

// contextWriter fails every write after its context is done.
type contextWriter struct {
	contextErr func() error
	writer     io.Writer
}

func (w contextWriter) Write(p []byte) (int, error) {
	if err := w.contextErr(); err != nil {
		return 0, err
	}
	return w.writer.Write(p)
}

// Rename calls [os.Rename] and syncs both parent directories.
func Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	if filepath.Dir(from) != filepath.Dir(to) {
		if err := syncDirectory(filepath.Dir(from)); err != nil {
			return err
		}
	}
	return syncDirectory(filepath.Dir(to))
}

// MkdirAll calls [os.MkdirAll] with mode 0700, and syncs the parent of each directory that it creates.
func MkdirAll(path string) error {
	path = filepath.Clean(path)
	parent := filepath.Dir(path)
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) || parent == path {
		return os.MkdirAll(path, 0o700)
	}
	if err := MkdirAll(parent); err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	return syncDirectory(parent)
}

func syncDirectory(path string) error {
	if runtime.GOOS == "windows" { // Windows cannot sync a directory.
		return nil
	}
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}
