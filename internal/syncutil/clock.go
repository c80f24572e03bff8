package syncutil

import (
	"context"
	"time"
)

type wallClockKey struct{}

// WithWallClock returns a context for which [WallClock] returns now. It lets a test skew or step the wall clock of one
// runner against the monotonic clock, which testing/synctest cannot do.
func WithWallClock(ctx context.Context, now func() time.Time) context.Context {
	return context.WithValue(ctx, wallClockKey{}, now)
}

// WallClock returns the clock set by [WithWallClock], or [time.Now].
func WallClock(ctx context.Context) func() time.Time {
	if now, ok := ctx.Value(wallClockKey{}).(func() time.Time); ok {
		return now
	}
	return time.Now
}
