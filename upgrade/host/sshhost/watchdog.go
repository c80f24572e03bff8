package sshhost

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// A program must not outlive its call of Run, or it could overlap the next action of this runner or of a successor.
// sshd does not kill it when the connection closes, and SSH's signal requests cannot reach root's processes under
// sudo. A watchdog on the machine therefore kills it in each case:
//
//   - The context ends: the client closes standard input.
//   - The client dies or the connection is reset: sshd closes standard input.
//   - The network is partitioned or the client is suspended, which sshd does not notice: the heartbeats stop.
//
// A client that loses the connection cannot tell whether sshd has noticed. Run therefore returns only when the last
// heartbeat has expired, so that the program is dead before the caller can retry it.

// watchdogScript reads heartbeats from descriptor 3. Each is a line with the number of seconds to wait for the next.
//
// Standard input is also closed after the program has exited. The watchdog then kills nothing, so a daemon that the
// program started keeps running. Otherwise it kills the process group, or only the program if sshd gave the session no
// group of its own. Finally it writes the delimiter after the program's output.
//
// Statuses 125 to 127 mean that timeout or sh could not start, as while a hook replaces coreutils, and are retried.
const watchdogScript = `PATH=$quorate_path; ` +
	`for quorate_try in 1 2 3; do ` +
	`while quorate_next=$(timeout "$quorate_timeout" sh -c 'read -r seconds && echo "$seconds"' <&3); quorate_status=$?; ` +
	`[ $quorate_status = 0 ]; do quorate_timeout=$quorate_next; done; ` +
	`case $quorate_status in 125|126|127) sleep 1;; *) break;; esac; done; ` +
	`if kill -0 $quorate_pid; then for pid in $quorate_leaders; do kill -KILL -$pid && exit; done; ` +
	`kill -KILL $quorate_pid; fi 2>/dev/null; ` +
	`printf %s "$quorate_delimiter"; printf %s "$quorate_delimiter" >&2`

const heartbeatsPerTimeout = 5

// heartbeatSender feeds a script's watchdog. Its traffic also keeps sshd's ChannelTimeout from closing the session.
type heartbeatSender struct {
	mu sync.Mutex
	// safeUntil is a lower bound of the time at which the watchdog times out. It is not advanced once it has passed.
	// It uses the wall clock, because the monotonic clock stops while the client's machine is suspended.
	safeUntil time.Time
	// lastSentAt is when the last heartbeat was sent, whether or not it arrived.
	lastSentAt time.Time
	timeout    time.Duration
}

// startHeartbeats sends heartbeats to s until ctx ends. The first one starts the program.
func startHeartbeats(ctx context.Context, s *script) *heartbeatSender {
	timeout := s.conn.opts.Timeout
	sender := &heartbeatSender{safeUntil: time.Now().Round(0).Add(timeout), lastSentAt: time.Now(), timeout: timeout}
	sendHeartbeat := func() bool {
		next := timeout
		if deadline, ok := ctx.Deadline(); ok {
			next = min(next, max(time.Until(deadline), 0))
		}
		// The addition rounds up, and avoids 0, which would disable the timeout.
		return s.sendLine(ctx, fmt.Sprintf("%.3f", (next+time.Millisecond).Seconds()))
	}
	go func() {
		sendHeartbeat()
		for syncutil.Sleep(ctx, timeout/heartbeatsPerTimeout) == nil {
			if s.conn.lifetime.Err() != nil {
				return
			}
			sentAt := time.Now()
			sender.mu.Lock()
			sender.lastSentAt = sentAt
			sender.mu.Unlock()
			if !sendHeartbeat() || !s.conn.ping() { // The response to the ping shows that the heartbeat has arrived.
				return
			}
			sender.mu.Lock()
			if time.Now().Before(sender.safeUntil) {
				sender.safeUntil = sentAt.Round(0).Add(timeout)
			}
			sender.mu.Unlock()
		}
	}()
	return sender
}

// mayHaveTimedOut reports whether the watchdog may have killed the program for lack of heartbeats.
func (h *heartbeatSender) mayHaveTimedOut() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return !time.Now().Before(h.safeUntil)
}

// waitForExpiry blocks until the last heartbeat has expired, ctx ends, or the Host is closed.
func (h *heartbeatSender) waitForExpiry(ctx context.Context, hostClosed <-chan struct{}) {
	h.mu.Lock()
	remaining := h.timeout - time.Since(h.lastSentAt)
	h.mu.Unlock()
	select {
	case <-time.After(remaining):
	case <-ctx.Done():
	case <-hostClosed:
	}
}
