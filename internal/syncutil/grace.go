package syncutil

import (
	"context"
	"time"
)

// WithGracePeriod returns a context that has the values of parent, and ends gracePeriod after parent does.
func WithGracePeriod(parent context.Context, gracePeriod time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	stop := context.AfterFunc(parent, func() {
		_ = Sleep(ctx, gracePeriod)
		cancel()
	})
	return ctx, func() { stop(); cancel() }
}
