// Package testutil holds the helpers that the tests of several packages share.
package testutil

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// Must returns value, and panics if err is not nil.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// NoError fails the test if err is not nil.
func NoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Poll calls check, with attemptTimeout for each call, until it returns nil. If ctx ends first,
// Poll returns the last error of check. The interval doubles from 10 ms to 200 ms.
func Poll(ctx context.Context, description string, attemptTimeout time.Duration, check func(context.Context) error) error {
	for interval := 10 * time.Millisecond; ; interval = min(2*interval, 200*time.Millisecond) {
		attemptCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
		err := check(attemptCtx)
		cancel()
		if err == nil {
			return nil
		}
		if syncutil.Sleep(ctx, interval) != nil {
			return fmt.Errorf("timed out waiting for %s: %w", description, err)
		}
	}
}
