package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

const defaultIdleTimeout = time.Minute

// errIdleTimeout is wrapped by the error of runWithWatchdog when the watchdog has canceled the work.
var errIdleTimeout = errors.New("no data received from the server")

// runWithWatchdog runs work, and cancels it once isActive has returned false throughout idleTimeout. It counts polls
// instead of measuring time, so that a suspension of this process is not attributed to the server.
func (s *Store) runWithWatchdog(
	ctx context.Context, idleTimeout time.Duration, isActive func(context.Context) bool, work contextFunc,
) error {
	const pollsPerTimeout = 4
	idleTimeout = cmp.Or(idleTimeout, defaultIdleTimeout)
	interval := max(idleTimeout/pollsPerTimeout, time.Millisecond)
	ctx, cancel := context.WithCancelCause(ctx)
	var watchdog sync.WaitGroup
	defer watchdog.Wait()
	defer cancel(nil)
	watchdog.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for idlePollCount := 0; idlePollCount < pollsPerTimeout; {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			pollCtx, cancelPoll := context.WithTimeout(ctx, interval)
			if idlePollCount++; isActive(pollCtx) {
				idlePollCount = 0
			}
			cancelPoll()
		}
		cancel(errIdleTimeout)
	})
	err := work(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errIdleTimeout) {
		return s.newError(ReasonTimeout, fmt.Errorf("%w for %s", errIdleTimeout, idleTimeout)).
			WithHint("check that the server is responsive and that no session has locked the table, or increase IdleTimeout")
	}
	return err
}

// isResponding reports whether the server responds to a new connection, even if with an error. It is the liveness probe
// of a restore, whose CREATE INDEX sends nothing for a long time. It returns true for a store that cannot be probed.
func (s *Store) isResponding(ctx context.Context) bool {
	if s.callerPool != nil || s.endpoint.Engine == SQLite {
		return true
	}
	c, err := s.connect(ctx, AccessCreate) // This mode does not count as a session of the target database.
	if err == nil {
		c.close()
	}
	return !errors.Is(err, ReasonUnreachable) && !errors.Is(err, ReasonTimeout)
}
