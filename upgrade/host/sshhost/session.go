package sshhost

import (
	"context"
	"errors"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host/internal/errtype"
)

const (
	// maxOverflowConnections bounds the connections that are opened in addition to the first.
	maxOverflowConnections = 7
	// attemptsPerConnection is the number of rejected session requests before another connection is opened.
	attemptsPerConnection = 6
)

// openShell starts a shell that waits for its script. It has no side effects, so it is safe to retry.
//
// While sshd's MaxSessions are in use it retries, and then opens more connections. Waiting alone could deadlock,
// because the file server and relayed sockets hold their sessions indefinitely.
func (conn *connection) openShell(ctx context.Context) (*script, error) {
	connections, canConnect := []*connection{conn}, true
	for attempt, delay := 1, 5*time.Millisecond; ; attempt, delay = attempt+1, min(2*delay, 200*time.Millisecond) {
		for index := len(connections) - 1; index < maxOverflowConnections && canConnect; index++ {
			if conn.overflow[index].Load() == nil && attempt%attemptsPerConnection != 0 {
				break
			}
			overflow, err := conn.connectOverflow(ctx, index)
			if canConnect = err == nil; canConnect {
				connections, attempt = append(connections, overflow), 1
			}
		}
		var openErr error
		for _, candidate := range connections {
			s, err := candidate.requestShell(ctx)
			if !errtype.Has[*ssh.OpenChannelError](err) {
				return s, err
			}
			openErr = err
		}
		if err := syncutil.Sleep(ctx, delay); err != nil {
			return nil, upgrade.Errorf(upgrade.Transient, ReasonSSHUnusable, "sshd's MaxSessions are in use (%w): %w", openErr, err).
				Unapplied()
		}
	}
}

func (conn *connection) connectOverflow(ctx context.Context, index int) (*connection, error) {
	h := newHost(conn.lifetime, conn.connect, conn.opts)
	if !conn.overflow[index].CompareAndSwap(nil, h) {
		_ = h.Close()
	}
	return conn.overflow[index].Load().ensureConnection(ctx)
}

// requestShell returns an [ssh.OpenChannelError] if this connection's sessions are all in use.
func (conn *connection) requestShell(ctx context.Context) (*script, error) {
	s, err := callWithContext(ctx, conn, func() (*script, error) {
		conn.openMu.RLock()
		channel, requests, err := conn.client.OpenChannel("session", nil)
		if err == nil {
			conn.hadSession.Store(true)
		}
		conn.openMu.RUnlock()
		if err == nil {
			return conn.startShell(channel, requests)
		}
		conn.openMu.Lock() // Waits for the concurrent requests, one of which may have got the only session.
		defer conn.openMu.Unlock()
		if openErr, ok := errors.AsType[*ssh.OpenChannelError](err); ok && !conn.hadSession.Load() {
			return nil, conn.newUnusableError("sshd rejects all sessions, as with MaxSessions 0: %s", openErr.Message)
		}
		return nil, err
	})
	switch {
	case err == nil, errors.Is(err, ReasonSSHUnusable):
		return s, err
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case errtype.Has[*ssh.OpenChannelError](err):
		return nil, err
	}
	return nil, conn.diagnoseClosedSession(ctx).Unapplied()
}
