// Package syncutil holds the primitives for waiting on other goroutines and processes: a cancellable sleep, the
// library's poll interval, and a liveness check for the process that holds a lease. It links only the standard library.
package syncutil

import (
	"context"
	"time"
)

// The bounds of [ComputePollInterval].
const (
	MinPollInterval = 50 * time.Millisecond
	MaxPollInterval = 5 * time.Second
)

// ComputePollInterval returns the delay before the next poll of a wait that has lasted for elapsed.
// An eighth of elapsed bounds the latency that polling adds to 12.5% of the wait.
func ComputePollInterval(elapsed time.Duration) time.Duration {
	return min(max(elapsed/8, MinPollInterval), MaxPollInterval)
}

// Sleep waits for duration. It returns ctx.Err() if ctx ends first.
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(duration):
		return nil
	}
}
