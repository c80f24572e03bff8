package sshhost

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/pkg/sftp"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/internal/errtype"
)

const (
	// packetSize is the payload of one SFTP request.
	packetSize = 32 << 10
	// readAheadSize is the number of bytes that concurrent requests transfer at once.
	readAheadSize = 64 * packetSize
)

// callSFTP runs call, and converts its error into an [fs.PathError] with op and name, or into a connection error.
func callSFTP[T any](
	ctx context.Context, server *fileServer, op, name string, call func(*sftp.Client) (T, error),
) (zero T, err error) {
	if err := rejectNUL(name); err != nil {
		return zero, err
	}
	result, err := callWithContext(ctx, server.conn, func() (T, error) { return call(server.client) })
	status, hasStatus := errors.AsType[*sftp.StatusError](err)
	switch {
	case err == nil:
		return result, nil
	case errtype.Has[*upgrade.Error](err):
		return zero, err
	case ctx.Err() != nil:
		err = ctx.Err()
	case hasStatus && status.FxCode() == sftp.ErrSSHFxFailure:
		err = fmt.Errorf("%w: SFTP reports no cause; check for a full or read-only disk, or a rename across file systems", err)
	case hasStatus, errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission), errors.Is(err, fs.ErrExist):
	default:
		server.stop()
		return zero, server.conn.diagnoseClosedSession(ctx)
	}
	return zero, &fs.PathError{Op: op, Path: name, Err: err}
}

// callSFTPWithRetry is [callSFTP] for an idempotent call, which is retried if the connection was lost.
func callSFTPWithRetry[T any](ctx context.Context, h *Host, op, name string, call func(*sftp.Client) (T, error)) (T, error) {
	return withFileServer(ctx, h, func(server *fileServer) (T, error) { return callSFTP(ctx, server, op, name, call) })
}

// Stat implements [host.Host].
func (h *Host) Stat(ctx context.Context, name string) (host.File, error) {
	return callSFTPWithRetry(ctx, h, "stat", name, func(c *sftp.Client) (host.File, error) {
		info, err := c.Lstat(name)
		if err != nil {
			return host.File{}, err
		}
		return resolveFileInfo(c, name, info)
	})
}

func resolveFileInfo(c *sftp.Client, name string, info fs.FileInfo) (file host.File, err error) {
	link := info.Mode()&fs.ModeSymlink != 0
	if link {
		if info, err = c.Stat(name); err != nil {
			return file, err
		}
	}
	return host.File{Name: path.Base(name), Size: info.Size(), Mode: info.Mode(), Link: link, ModTime: info.ModTime()}, nil
}

// ReadDir implements [host.Host].
func (h *Host) ReadDir(ctx context.Context, dir string) ([]host.File, error) {
	return callSFTPWithRetry(ctx, h, "read directory", dir, func(c *sftp.Client) ([]host.File, error) {
		entries, err := c.ReadDir(dir)
		if errors.Is(err, fs.ErrNotExist) {
			// SFTP returns the same status if dir exists and is not a directory.
			if info, err := c.Stat(dir); err == nil && !info.IsDir() {
				return nil, upgrade.BadInput("not a directory").On(dir)
			}
		}
		if err != nil {
			return nil, err
		}
		files := make([]host.File, 0, len(entries))
		for _, entry := range entries {
			file, err := resolveFileInfo(c, dir+"/"+entry.Name(), entry)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			}
			if err != nil {
				return nil, err
			}
			files = append(files, file)
		}
		slices.SortFunc(files, func(a, b host.File) int { return strings.Compare(a.Name, b.Name) })
		return files, nil
	})
}

// FreeSpace implements [host.Host].
func (h *Host) FreeSpace(ctx context.Context, name string) (uint64, error) {
	return callSFTPWithRetry(ctx, h, "statfs", name, func(c *sftp.Client) (uint64, error) {
		// StatVFS does not report a missing file as the other requests do.
		if _, err := c.Stat(name); err != nil {
			return 0, err
		}
		stat, err := c.StatVFS(name)
		if err != nil {
			return 0, err
		}
		return stat.Bavail * stat.Frsize, nil
	})
}

// Open implements [host.Host]. Reading is bounded by ctx too.
func (h *Host) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	r, err := withFileServer(ctx, h, func(server *fileServer) (*fileReader, error) {
		return callSFTP(ctx, server, "open", name, func(c *sftp.Client) (*fileReader, error) {
			// Opening a FIFO would block the file server for every caller.
			info, err := c.Stat(name)
			if err != nil {
				return nil, err
			}
			if !info.Mode().IsRegular() {
				return nil, upgrade.BadInput("not a regular file").On(name)
			}
			f, err := c.Open(name)
			// Files in /proc report size 0 and must be read sequentially, which a buffer of one packet ensures.
			buffer := make([]byte, min(max(info.Size()+1, packetSize), readAheadSize))
			return &fileReader{ctx: ctx, server: server, file: f, buffer: buffer}, err
		})
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

// fileReader reads into its own buffer, because a cancelled request can still write to the buffer after Read returns.
type fileReader struct {
	ctx            context.Context
	server         *fileServer
	file           *sftp.File
	buffer, unread []byte
	err            error
}

func (r *fileReader) Read(p []byte) (int, error) {
	if len(r.unread) == 0 && r.err == nil {
		r.unread, r.err = callSFTP(r.ctx, r.server, "read", r.file.Name(), func(*sftp.Client) ([]byte, error) {
			n, err := r.file.Read(r.buffer)
			if err == io.EOF { //nolint:errorlint // A wrapped io.EOF means a lost connection.
				err = nil
			}
			return r.buffer[:n], err
		})
		if r.err == nil && len(r.unread) < len(r.buffer) {
			r.err = io.EOF
		}
	}
	if len(r.unread) == 0 {
		return 0, r.err
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// Close does not wait for the response, which cannot affect data that was already read.
func (r *fileReader) Close() error {
	r.unread, r.err = nil, fs.ErrClosed
	go r.file.Close()
	return nil
}
