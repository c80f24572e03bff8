package lab

import (
	"context"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// newOperationContext returns the context of one lab operation. It does not derive from the test's context,
// which is cancelled before a cleanup function restarts a node.
func newOperationContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), 5*time.Minute)
}

// mustRunWithTimeout calls f with a new operation context, and fails the test on an error.
func mustRunWithTimeout(tb testing.TB, f func(context.Context) error) {
	tb.Helper()
	ctx, cancel := newOperationContext()
	defer cancel()
	testutil.NoError(tb, f(ctx))
}

// WaitUntil calls check until it returns nil. After five minutes it fails the test with the last error.
func WaitUntil(tb testing.TB, description string, check func(context.Context) error) {
	tb.Helper()
	mustRunWithTimeout(tb, func(ctx context.Context) error { return pollUntil(ctx, description, check) })
}

func pollUntil(ctx context.Context, description string, check func(context.Context) error) error {
	return testutil.Poll(ctx, description, 20*time.Second, check)
}
