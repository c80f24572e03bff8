package sshhost

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sync/singleflight"

	"github.com/quorate-go/quorate/upgrade"
)

// connection is one SSH connection.
type connection struct {
	client  *ssh.Client
	connect Connect
	opts    Options
	// lifetime ends when the connection is lost or closed.
	lifetime   context.Context
	disconnect context.CancelFunc

	fileServerGroup singleflight.Group
	fileServer      atomic.Pointer[fileServer]

	// openMu is read-locked from the request for a session until hadSession is set.
	openMu     sync.RWMutex
	hadSession atomic.Bool
	// overflow holds the additional connections that are opened when MaxSessions is reached. They end with lifetime.
	overflow [maxOverflowConnections]atomic.Pointer[Host]
}

func newConnection(parent context.Context, client *ssh.Client, connect Connect, opts Options) *connection {
	conn := &connection{client: client, connect: connect, opts: opts}
	conn.lifetime, conn.disconnect = context.WithCancel(parent)
	context.AfterFunc(conn.lifetime, func() { _ = client.Close() })
	go func() {
		_ = client.Wait()
		conn.disconnect()
	}()
	go conn.keepAlive()
	return conn
}

// keepAlive disconnects if the server stops responding, as after a power loss.
func (conn *connection) keepAlive() {
	for {
		select {
		case <-conn.lifetime.Done():
			return
		case <-time.After(conn.opts.Timeout / 3):
		}
		conn.ping()
	}
}

// ping reports whether the server responds within Options.Timeout, and disconnects if it does not.
func (conn *connection) ping() bool {
	timeout := time.AfterFunc(conn.opts.Timeout, conn.disconnect)
	defer timeout.Stop()
	_, _, err := conn.client.SendRequest("keepalive@openssh.com", true, nil)
	if err != nil {
		conn.disconnect()
	}
	return err == nil
}

func (conn *connection) usesSudo() bool { return conn.opts.Sudo && conn.client.User() != "root" }

func (conn *connection) newUnusableError(format string, args ...any) *upgrade.Error {
	return upgrade.Errorf(upgrade.NeedsOperator, ReasonSSHUnusable, format, args...).On(conn.client.RemoteAddr().String()).Unapplied()
}

// diagnoseClosedSession returns the error of a session that ended without a result.
// The connection and its other sessions are kept if the server still responds.
func (conn *connection) diagnoseClosedSession(ctx context.Context) *upgrade.Error {
	_, _ = callWithContext(ctx, conn, func() (bool, error) { return conn.ping(), nil })
	if conn.lifetime.Err() != nil {
		return conn.newLostError()
	}
	return upgrade.Errorf(upgrade.Transient, ReasonSSHLinkLost, "an SSH session on %s was closed", conn.client.RemoteAddr())
}

// newLostError disconnects and returns [ReasonSSHLinkLost]. It wraps no cause, because callers would mistake an io.EOF
// for the end of a file.
func (conn *connection) newLostError() *upgrade.Error {
	conn.disconnect()
	return upgrade.Errorf(upgrade.Transient, ReasonSSHLinkLost, "the SSH connection to %s was lost", conn.client.RemoteAddr())
}

// callWithContext runs call, which takes no context, and stops waiting for it when ctx or conn ends.
// A result that arrives after that is closed, if it is an [io.Closer].
func callWithContext[T any](ctx context.Context, conn *connection, call func() (T, error)) (zero T, err error) {
	if err := ctx.Err(); err != nil {
		return zero, err
	}
	if conn.lifetime.Err() != nil { // An abandoned call may still be using the same stream.
		return zero, conn.newLostError()
	}
	type outcome struct {
		value T
		err   error
	}
	done, abandoned := make(chan outcome), make(chan struct{})
	defer close(abandoned)
	go func() {
		value, err := call()
		select {
		case done <- outcome{value, err}:
		case <-abandoned:
			if closer, ok := any(value).(io.Closer); ok && err == nil {
				_ = closer.Close()
			}
		}
	}()
	select {
	case o := <-done:
		return o.value, o.err
	case <-ctx.Done():
		return zero, ctx.Err()
	case <-conn.lifetime.Done():
		return zero, conn.newLostError()
	}
}
