package sshhost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"strings"

	"github.com/pkg/sftp"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// commitScript runs on the machine while SFTP uploads the temporary file $staged:
//
//  1. It removes temporary files that an earlier writer left, for example after a power loss.
//  2. On the line "sync" it syncs $staged, and then prints an empty line.
//  3. On another line it compares the target's digest and renames $staged, with no round trip in between. This second
//     line is required because the sync can be slow, and the caller may have cancelled the write in the meantime.
//
// If its input ends earlier, for example when the connection is lost, it removes $staged.
const commitScript = `trap 'rm -f -- "$staged"' EXIT; trap 'exit 1' HUP TERM PIPE; ` +
	`for old in "$prefix"*.tmp; do n=${old#"$prefix"}; ` +
	`case ${n%.tmp} in ''|*[!0-9]*) ;; *) [ "$old" = "$staged" ] || rm -f -- "$old";; esac; done; ` +
	`check_digest() { [ -n "$digest" ] || return 0; [ -f "$target" ] || exit 75; ` +
	`sum=$(sha256sum <"$target") || exit 1; [ "${sum%% *}" = "$digest" ] || exit 75; }; ` +
	`read -r request && [ "$request" = sync ] || exit 1; ` +
	`chmod "$mode" -- "$staged" && sync -- "$staged" || { check_digest; exit 1; }; ` +
	`echo && read -r request || exit 1; check_digest; ` +
	`mv -fT -- "$staged" "$target" && sync -- "$dir"`

// exitDigestMismatch is the exit status of commitScript if the target does not have the expected digest.
const exitDigestMismatch = 75

// WriteFile implements [host.Host].
func (h *Host) WriteFile(ctx context.Context, name string, content io.Reader, opts host.WriteOptions) error {
	if err := rejectNUL(name, opts.IfSHA256); err != nil {
		return err
	}
	if content == nil {
		return upgrade.BadInput("WriteFile: content must not be nil").On(name)
	}
	dir, base := path.Split(name)
	tempPrefix := dir + "." + base + "."
	tempPath := fmt.Sprint(tempPrefix, rand.Uint32(), ".tmp")
	line := fmt.Sprintf("prefix=%s staged=%s target=%s dir=%s mode=%o digest=%s; %s",
		quote(tempPrefix), quote(tempPath), quote(name), quote(cmp.Or(dir, ".")),
		cmp.Or(opts.Mode, 0o600).Perm(), quote(opts.IfSHA256), commitScript)
	var server *fileServer
	s, err := retryOnConnectionLoss(ctx, h, func(conn *connection) (s *script, err error) {
		// The file server starts first, or concurrent writes could hold all sessions while they wait for it.
		if server, err = conn.ensureFileServer(ctx); err != nil {
			return nil, err
		}
		return conn.startScript(ctx, line)
	})
	if err != nil {
		return err
	}
	defer s.Close()
	if err := server.upload(ctx, tempPath, content); err != nil {
		graceCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelGracePeriod)
		defer cancel()
		s.sendLine(graceCtx, "discard")
		_ = s.wait(graceCtx, "sh", io.Discard)
		return err
	}
	if s.sendLine(ctx, "sync") {
		if _, err := callWithContext(ctx, s.conn, s.stdout.ReadByte); err == nil {
			s.sendLine(ctx, "commit")
		}
	}
	err = s.wait(ctx, "sh", io.Discard)
	if exit, ok := errors.AsType[*host.ExitError](err); ok && exit.Code == exitDigestMismatch {
		return upgrade.Errorf(upgrade.NeedsOperator, host.ReasonFileChanged, "another writer modified the file").On(name).Unapplied()
	}
	if host.Answered(err) {
		return &fs.PathError{Op: "write", Path: name, Err: err}
	}
	return err
}

// upload copies content into a new file. content is never read after upload has returned.
func (server *fileServer) upload(ctx context.Context, name string, content io.Reader) error {
	f, err := callSFTP(ctx, server, "create", name, func(c *sftp.Client) (*sftp.File, error) {
		return c.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	})
	if err != nil {
		return err
	}
	pr, pw := io.Pipe()
	uploadResult := make(chan error, 1)
	go func() {
		_, err := callSFTP(ctx, server, "write", name, func(*sftp.Client) (int64, error) {
			n, err := f.ReadFromWithConcurrency(pr, readAheadSize/packetSize)
			return n, cmp.Or(err, f.Close())
		})
		pr.CloseWithError(err)
		uploadResult <- err
	}()
	_, err = io.Copy(pw, content)
	_ = pw.Close()
	return cmp.Or(<-uploadResult, err)
}

// MkdirAll implements [host.Host].
func (h *Host) MkdirAll(ctx context.Context, name string) error {
	_, err := callSFTPWithRetry(ctx, h, "mkdir", name, func(c *sftp.Client) (any, error) {
		return nil, mkdirAll(ctx, c, path.Clean(name))
	})
	return err
}

func mkdirAll(ctx context.Context, c *sftp.Client, dir string) error {
	info, err := c.Stat(dir)
	switch parent := path.Dir(dir); {
	case err == nil && !info.IsDir():
		return upgrade.BadInput("not a directory").On(dir)
	case !errors.Is(err, fs.ErrNotExist) || parent == dir:
		return err
	default:
		if err := cmp.Or(mkdirAll(ctx, c, parent), ctx.Err()); err != nil {
			return err
		}
		// MkdirAll tolerates a concurrent creation. The file server's umask sets the mode.
		if err := c.MkdirAll(dir); err != nil {
			return err
		}
		return syncDir(c, parent)
	}
}

func syncDir(c *sftp.Client, dir string) error {
	f, err := c.Open(dir)
	if err != nil {
		return err
	}
	return cmp.Or(f.Sync(), f.Close())
}

// Rename implements [host.Host].
func (h *Host) Rename(ctx context.Context, from, to string) error {
	// Like os.Rename, this does not replace a directory, and reports a missing source first.
	// The check also detects a lost connection before the rename, which is not safe to retry.
	server, err := withFileServer(ctx, h, func(server *fileServer) (*fileServer, error) {
		_, err := callSFTP(ctx, server, "rename to", to, func(c *sftp.Client) (any, error) {
			info, err := c.Lstat(to)
			switch {
			case err == nil && info.IsDir():
				_, err := c.Lstat(from)
				return nil, cmp.Or(err, fs.ErrExist)
			case errors.Is(err, fs.ErrNotExist):
				return nil, nil
			}
			return nil, err
		})
		return server, err
	})
	if err != nil {
		return err
	}
	_, err = callSFTP(ctx, server, "rename", from, func(c *sftp.Client) (any, error) {
		if err := c.PosixRename(from, to); err != nil {
			return nil, err
		}
		return nil, cmp.Or(syncDir(c, path.Dir(path.Clean(from))), syncDir(c, path.Dir(path.Clean(to))))
	})
	return err
}

// RemoveAll implements [host.Host].
func (h *Host) RemoveAll(ctx context.Context, name string) error {
	if name == "" {
		return ctx.Err()
	}
	// With a trailing slash, rm would empty the directory that a link points to.
	trimmed := strings.TrimRight(name, "/")
	if trimmed == "" {
		return upgrade.BadInput("RemoveAll: path must not be the root directory, got %q", name)
	}
	_, err := h.Run(ctx, host.Command{Path: "rm", Args: []string{"-rf", "--", trimmed}})
	return err
}
