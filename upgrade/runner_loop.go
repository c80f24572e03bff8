package upgrade

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

const (
	// initialJournalTimeout and journalRetryTimeout are how long Run retries a failing journal before and after its
	// first save. The first is short because the cause is then likely a wrong path, and nothing is in progress.
	initialJournalTimeout = 15 * time.Second
	journalRetryTimeout   = 5 * time.Minute

	// minWakeInterval and failedWakeInterval keep a [Decision.WakeOn] function that returns or fails immediately from
	// causing a busy loop.
	minWakeInterval    = 5 * time.Millisecond
	failedWakeInterval = 500 * time.Millisecond
)

// runLoop iterates, and sleeps between iterations, until the run ends or halts or ctx ends.
func (r *runner) runLoop(ctx context.Context) error {
	var journalFailingSince time.Time
	for {
		result := r.iterate(ctx)
		// Apart from a wait for a predecessor, only a journal error leaves the runner without a record.
		if r.record != nil || result.Reason == ReasonActionInFlight {
			journalFailingSince = time.Time{}
		} else if journalFailingSince.IsZero() {
			journalFailingSince = r.now()
		}
		switch {
		case result.Phase.Ended(), ctx.Err() != nil && result.Reason == ReasonPaused:
			return result.Err
		case ctx.Err() != nil:
			return r.newPausedError(ctx, nil)
		case !journalFailingSince.IsZero() && r.now().Sub(journalFailingSince) > r.selectJournalTimeout():
			return result.Err
		case r.record == nil && result.Reason == ReasonJournalBusy && r.ownership != ownershipLost:
			// A save conflicted. The next load shows whether an operator or another runner made the change.
			result.RequeueAfter = syncutil.MinPollInterval
		case result.disposition == dispositionHalt:
			return result.Err
		}
		result.sleepUntilDue(ctx)
	}
}

func (r *runner) selectJournalTimeout() time.Duration {
	if r.ownership == ownershipNone {
		return initialJournalTimeout
	}
	return journalRetryTimeout
}

// sleepUntilDue blocks until RequeueAfter has passed, waitForEvent has returned, or ctx has ended. To prevent a busy loop,
// an early return takes at least minWakeInterval, or failedWakeInterval if waitForEvent failed. The next poll reports the cause.
func (s stepResult) sleepUntilDue(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, s.RequeueAfter)
	defer cancel()
	if s.waitForEvent == nil {
		<-ctx.Done()
		return
	}
	minInterval := time.NewTimer(minWakeInterval)
	defer minInterval.Stop()
	if err := s.waitForEvent(ctx); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		minInterval.Reset(failedWakeInterval)
	}
	select {
	case <-ctx.Done():
	case <-minInterval.C:
	}
}

// cleanUpWithoutJournal abandons a run that cannot be resumed, and runs its cleanup against an in-memory journal for at
// most timeout, even if ctx has ended. It returns cause, joined with the error of a cleanup that did not finish.
func (r *runner) cleanUpWithoutJournal(ctx context.Context, cause error, timeout time.Duration) error {
	r.record = cmp.Or(r.record, r.discardedRecord)
	if r.record == nil || r.record.Phase.Ended() {
		return cause
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	r.store, r.record.Lease = store{journal: new(MemoryJournal)}, nil
	r.abandon(cause)
	if err := r.runLoop(ctx); r.record == nil || !r.record.Phase.Ended() {
		return errors.Join(cause, err)
	}
	return cause
}
