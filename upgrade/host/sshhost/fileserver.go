package sshhost

import (
	"context"
	"io"
	"sync/atomic"

	"github.com/pkg/sftp"

	"github.com/quorate-go/quorate/upgrade"
)

// fileServerScript runs sftp-server as a program, since the subsystem would not pass through sudo.
// It first checks the programs that a write needs, so that a preflight's reads find a missing one.
const fileServerScript = `for program in chmod mv rm sha256sum sync; do ` +
	`command -v $program >/dev/null || { echo "$program: not found" >&2; exit 127; }; done; ` +
	`case $(mv --help 2>&1) in *-T*) ;; *) echo "mv has no option -T: install GNU coreutils" >&2; exit 1;; esac; ` +
	`PATH=/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh:/usr/libexec:/usr/lib/misc:$PATH; exec sftp-server -u 077`

// fileServer is a running sftp-server. It starts on first use, so a forward-only jump host needs none,
// and again after sshd's ChannelTimeout has closed it.
type fileServer struct {
	*script
	client  *sftp.Client
	stopped atomic.Bool
}

func (server *fileServer) stop() {
	server.stopped.Store(true)
	_ = server.Close()
}

// ensureFileServer returns the connection's file server. Like a login, its start continues after ctx ends.
func (conn *connection) ensureFileServer(ctx context.Context) (*fileServer, error) {
	if server := conn.fileServer.Load(); server != nil && !server.stopped.Load() {
		return server, nil
	}
	select {
	case result := <-conn.fileServerGroup.DoChan("", func() (any, error) { return conn.startFileServer() }):
		return result.Val.(*fileServer), result.Err
	case <-ctx.Done():
		return nil, upgrade.Errorf(upgrade.Transient, ReasonSSHUnreachable, "still starting sftp-server: %w", ctx.Err()).Unapplied()
	}
}

func (conn *connection) startFileServer() (*fileServer, error) {
	if server := conn.fileServer.Load(); server != nil && !server.stopped.Load() {
		return server, nil
	}
	// A lost connection must be reported as SSHLinkLost, not as a cancellation.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(conn.lifetime), conn.opts.Timeout)
	defer cancel()
	server := new(fileServer)
	var err error
	if server.script, err = conn.startScript(ctx, fileServerScript); err == nil {
		// sftp closes its writer when the handshake fails, which would discard the script's diagnostics.
		_, err = callWithContext(ctx, server.conn, func() (_ any, err error) {
			server.client, err = sftp.NewClientPipe(server.stdout, unclosedWriter{server.script})
			return nil, err
		})
		if err != nil {
			err = server.diagnoseEarlyExit(ctx, "cannot start sftp-server")
			server.stop()
		}
	}
	if err != nil && ctx.Err() != nil {
		return nil, upgrade.Errorf(upgrade.Transient, ReasonSSHUnreachable, "sftp-server did not start within %s: %s",
			conn.opts.Timeout, err.Error()).Unapplied()
	}
	if err != nil {
		return nil, err
	}
	conn.fileServer.Store(server)
	go func() {
		_ = server.client.Wait()
		server.stop()
	}()
	return server, nil
}

type unclosedWriter struct{ io.Writer }

func (unclosedWriter) Close() error { return nil }

// withFileServer is [retryOnConnectionLoss] for a call of the file server.
func withFileServer[T any](ctx context.Context, h *Host, call func(*fileServer) (T, error)) (T, error) {
	return retryOnConnectionLoss(ctx, h, func(conn *connection) (zero T, err error) {
		server, err := conn.ensureFileServer(ctx)
		if err != nil {
			return zero, err
		}
		return call(server)
	})
}
