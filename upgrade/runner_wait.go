package upgrade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// minWaitSaveInterval and maxWaitSaveInterval bound how long the save of a changed wait message is delayed.
// Only [Inspect] reads the saved message, so it may be stale.
const (
	minWaitSaveInterval = 2 * time.Second
	maxWaitSaveInterval = time.Minute
)

// handleError retries, stops or rolls back, according to the class of err. options applies to a retry.
func (r *runner) handleError(ctx context.Context, err error, options waitOptions, observed observation) stepResult {
	switch class := ClassOf(err); {
	case class.isRetryable():
		return r.waitAfterError(ctx, err, options, observed)
	case class == NeedsOperator:
		// The failure may be why the lock is missing, as when a datastore has restarted on outdated data.
		if r.record.Failure != nil && errors.Is(err, ReasonLockLost) {
			err = fmt.Errorf("%w; original failure: %s", err, r.record.Failure.Error())
		}
		return r.awaitOperator(ctx, err, "")
	case r.record.Phase != PhaseRunning:
		return r.awaitOperator(ctx, r.newUndoFailedError(err), "")
	default:
		return r.failRun(ctx, err)
	}
}

// failRun starts the rollback. Past an [Action.ForwardOnly] it halts the run instead, and resets the step's clock so
// that the step has its full timeout when the run is resumed.
func (r *runner) failRun(ctx context.Context, err error) stepResult {
	forwardOnlyAction := r.record.findForwardOnlyAction()
	if forwardOnlyAction == "" {
		r.startRollback(err)
		return stepResult{disposition: dispositionAdvance}
	}
	reason := AsError(err).Reason
	r.record.Started, r.record.Gaps = r.now(), nil
	if reason == ReasonDeadlineExceeded {
		r.markDirty(dirtyProgress)
	}
	return r.awaitOperator(ctx, &Error{
		Class: NeedsOperator, Reason: reason, Subject: r.currentStepDisplayName(), Cause: err, Hint: buildResumeHint(err),
		Message: fmt.Sprintf("halted without rollback after forward-only action %q", forwardOnlyAction),
	}, "")
}

// waitAfterError is wait for a retryable error, which it also returns in Status.Err.
func (r *runner) waitAfterError(ctx context.Context, err error, options waitOptions, observed observation) stepResult {
	result := r.wait(ctx, err, options, observed)
	if result.Err == nil {
		result.Err = flattenError(err)
	}
	return result
}

// wait ends the iteration with cause as its status. If the step is overdue, it fails the run in PhaseRunning, and halts
// it in any other phase.
func (r *runner) wait(ctx context.Context, cause error, options waitOptions, observed observation) stepResult {
	if observed.isOverdue {
		if r.record.Phase == PhaseRunning {
			return r.failRun(ctx, newTimeoutError(r.currentTimeout(), cause))
		}
		r.markCleanupBlocked()
	}
	status := r.buildStatus(cause)
	r.recordWait(status, options.approvals)
	if r.dirty != dirtyNone || r.shouldSaveWait() {
		if err := r.save(ctx); err != nil {
			return r.newErrorResult(err)
		}
	}
	if observed.isOverdue {
		return r.newErrorResult(r.newUndoFailedError(newTimeoutError(r.currentTimeout(), cause)))
	}
	r.lastWaitCause = flattenError(cause)
	status.RequeueAfter = r.computeRequeueInterval(options)
	r.emitStepEvent(EventWaiting, status.Reason, status.Message)
	return stepResult{Status: status, waitForEvent: options.wake}
}

// computeRequeueInterval returns the poll interval of the current wait, capped to end just after the step's timeout.
func (r *runner) computeRequeueInterval(options waitOptions) time.Duration {
	interval := syncutil.ComputePollInterval(r.now().Sub(r.record.Wait.Since))
	if options.pollInterval > 0 {
		interval = options.pollInterval
	} else if options.wake != nil && r.mode == modeRun {
		interval = syncutil.MaxPollInterval
	}
	return min(interval, max(r.computeTimeLeft(r.now()), 0)+time.Millisecond)
}

func (r *runner) recordWait(status Status, approvals []string) {
	r.record.Wait = waitRecord{
		Since: cmp.Or(r.record.Wait.Since, r.now()), Reason: status.Reason, Message: truncateText(status.Message),
		Approvals: approvals,
	}
}

// shouldSaveWait reports whether the record's wait needs a save of its own.
//
// An unchanged wait is never saved, so that a controller that watches its journal does not trigger itself. A message
// that keeps changing is saved at growing intervals. Two changes are saved immediately: the pending approvals, which
// [Approve] validates against, and the start of a wait in modeTick, from which the next tick computes its interval.
func (r *runner) shouldSaveWait() bool {
	current, saved, now := r.record.Wait, r.savedWait, r.now()
	switch {
	case !slices.Equal(current.Approvals, saved.Approvals), saved.Since.IsZero() && r.mode != modeRun:
		return true
	case current.Reason == saved.Reason && current.Message == saved.Message:
		return false
	}
	return now.Sub(r.record.Saved) >= min(max(now.Sub(current.Since)/8, minWaitSaveInterval), maxWaitSaveInterval)
}

// awaitOperator halts the run with err, and saves it with an empty runner ID, which stops the step's clock.
// unknownActionID is the action that needs [Pipeline.Settle], if any. Repeating the same halt saves nothing.
func (r *runner) awaitOperator(ctx context.Context, err error, unknownActionID string) stepResult {
	r.markCleanupBlocked()
	status := r.buildStatus(err)
	r.recordWait(status, nil)
	isSaved := r.record.isStopped() && status.Reason == r.savedWait.Reason && r.record.UnknownActionID == unknownActionID
	if !isSaved || r.dirty == dirtyProgress {
		if err := r.saveAs(ctx, "", unknownActionID); err != nil {
			return r.newErrorResult(err)
		}
	}
	return r.newErrorResult(err)
}

// awaitPredecessor ends the iteration while another runner's action may be in flight. It must not save: the other
// runner would lose the run, and could not save the action's outcome.
func (r *runner) awaitPredecessor(err error) stepResult {
	status := r.buildStatus(err)
	r.emitStepEvent(EventWaiting, status.Reason, status.Message)
	status.Err, status.RequeueAfter = err, journalCheckInterval
	r.lastWaitCause, r.record = err, nil
	return stepResult{Status: status}
}
