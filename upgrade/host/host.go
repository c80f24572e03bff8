// Package host gives steps access to a machine's files, programs and network. [Local] is the machine that the caller
// runs on, and package sshhost connects to a remote one. A step that does all its work through a [Host] supports both.
package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host/internal/errtype"
)

// Host is a machine. Its methods are safe for concurrent use and bounded by their context.
// A file system error is an [*fs.PathError], and a missing file matches [fs.ErrNotExist].
type Host interface {
	// Open opens a regular file for reading.
	Open(ctx context.Context, path string) (io.ReadCloser, error)
	// Stat describes a file, following symbolic links.
	Stat(ctx context.Context, path string) (File, error)
	// ReadDir returns a directory's entries, sorted by name. It follows symbolic links and omits dangling ones.
	ReadDir(ctx context.Context, path string) ([]File, error)
	// WriteFile replaces a file atomically and durably. Any temporary file is in the same directory and has a name that
	// starts with a dot. If reading content fails, the file is unchanged.
	WriteFile(ctx context.Context, path string, content io.Reader, opts WriteOptions) error
	// MkdirAll creates a directory and its parents, with mode 0700.
	MkdirAll(ctx context.Context, path string) error
	// Rename moves a file or directory durably, within one file system.
	Rename(ctx context.Context, from, to string) error
	// RemoveAll removes path recursively. A missing path is not an error.
	RemoveAll(ctx context.Context, path string) error
	// FreeSpace returns the bytes available on the file system that holds path.
	FreeSpace(ctx context.Context, path string) (uint64, error)
	// Run runs a program and returns its standard output. A non-zero exit status is an [*ExitError].
	//
	// If ctx ends or the calling process dies while the program is running, its process group is killed. After the
	// program has exited, its background children keep running, and Run does not wait for them.
	Run(ctx context.Context, cmd Command) ([]byte, error)
	// Dial connects from the machine to a "tcp" or "unix" address.
	Dial(ctx context.Context, network, address string) (net.Conn, error)
}

// File describes a file.
type File struct {
	Name string
	Size int64
	// Mode is the mode of the file itself or, for a link, of its target.
	Mode fs.FileMode
	// Link reports whether the name is a symbolic link.
	Link bool
	// ModTime is the modification time of the file or, for a link, of its target, by the machine's clock.
	// It may be truncated to seconds, and is zero if unknown.
	ModTime time.Time
}

// WriteOptions are the options of [Host.WriteFile].
type WriteOptions struct {
	// Mode is the new file's permissions. The default is 0600.
	Mode fs.FileMode
	// IfSHA256, if set, is the hex digest that the existing file must have just before it is replaced.
	// On a mismatch the write fails with [ReasonFileChanged].
	IfSHA256 string
}

// Command is a program and its arguments. No shell interprets them.
type Command struct {
	Path string
	Args []string
	// Env holds NAME=value pairs that are added to the environment.
	Env []string
	// Output, if set, receives standard output and standard error as they are written, and
	// neither is returned or kept in an [ExitError]. Writes are serialised and must not block.
	Output io.Writer
}

// ExitError reports a program that ran and failed.
type ExitError struct {
	Path string
	// Code is the exit status, or -1 if a signal killed the program.
	Code int
	// Stderr is the end of the program's standard error.
	Stderr string
}

// Error contains Path, Code and the masked Stderr, but not the program's arguments.
func (e *ExitError) Error() string {
	text := fmt.Sprintf("%s exited with status %d", e.Path, e.Code)
	if stderr := strings.TrimSpace(e.Stderr); stderr != "" {
		text += ": " + redact.String(stderr)
	}
	return text
}

// Answered reports whether err, an error of a [Host], is a definitive result from the machine, such as a missing file, a
// full disk or a non-zero exit status. It is false for a lost connection or an ended context, which carry no information
// about the machine: a step should return such an error unchanged, so that it is retried.
func Answered(err error) bool {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return false
	}
	if errtype.Has[*upgrade.Error](err) {
		return upgrade.ClassOf(err) == upgrade.Invalid
	}
	if exit, ok := errors.AsType[*ExitError](err); ok {
		return exit.Code >= 0
	}
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, exec.ErrNotFound) ||
		errtype.Has[*fs.PathError](err) || errtype.Has[*os.LinkError](err) || errtype.Has[*exec.Error](err)
}

// The reasons of this package.
const (
	// ReasonFileChanged means that another writer modified a file concurrently. Its change was not overwritten.
	ReasonFileChanged upgrade.Reason = "FileChanged"
	// ReasonFileTooLarge means that a file exceeds its size limit. Check that the path is correct.
	ReasonFileTooLarge upgrade.Reason = "FileTooLarge"
)

// ReadFile returns the content of a file, or [ReasonFileTooLarge] if it has more than limit bytes.
func ReadFile(ctx context.Context, h Host, path string, limit int64) ([]byte, error) {
	f, err := h.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, limit+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if int64(len(data)) > limit {
		return nil, upgrade.Errorf(upgrade.Invalid, ReasonFileTooLarge, "larger than the limit of %d bytes", limit).On(path).Unapplied()
	}
	return data, nil
}
