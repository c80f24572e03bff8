package upgrade

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"
)

// repeatRequeueInterval follows an action that has run before. It limits the rate of a step that keeps proposing it.
const repeatRequeueInterval = 10 * time.Millisecond

// maxForwardSize is the journal size above which only a rollback or cleanup may run actions. The remaining capacity
// ensures that the run can end. It is a variable for tests.
var maxForwardSize = maxJournalFileSize / 4

// handleProposal runs action, unless its last attempt, the step's timeout or the journal's size prevents that.
//
// An overdue step starts no forward action. It may still start an undo or cleanup action, which restores the cluster.
func (r *runner) handleProposal(ctx context.Context, action Action, observed observation) stepResult {
	last := r.record.currentStep().getAttempt(action.ID)
	isForward, journalSize := r.record.Phase == PhaseRunning, len(r.store.content.data)
	switch retryDelay := computeRetryDelay(last, r.now()); {
	case shouldAwaitOperator(action, last):
		return r.awaitOperator(ctx, r.newUnknownOutcomeError(last), last.ID)
	case shouldAwaitEffect(action, last):
		return r.wait(ctx, newWaitError(newAwaitEffectDecision(action)), waitOptions{}, observed)
	case isForward && observed.isOverdue && last.Err != nil:
		return r.failRun(ctx, newTimeoutError(r.currentTimeout(), last.Err))
	case isForward && observed.isOverdue:
		return r.failRun(ctx, newTimeoutError(r.currentTimeout(), newPendingActionError(action)))
	case retryDelay > 0:
		return r.waitAfterError(ctx, last.Err, waitOptions{pollInterval: retryDelay}, observed)
	case isForward && journalSize > maxForwardSize:
		err := Errorf(Failed, ReasonJournalUnavailable, "journal has %d bytes; the limit is %d", journalSize, maxForwardSize)
		return r.failRun(ctx, err.WithHint("split the pipeline into smaller ones"))
	}
	return r.runProposal(ctx, action, observed)
}

// runProposal executes action and converts its result. It ends the iteration unless the action did not start.
func (r *runner) runProposal(ctx context.Context, action Action, observed observation) stepResult {
	phase, isRepeat := r.record.Phase, r.record.currentStep().hasAttempted(action)
	actionErr, err := r.execute(ctx, action, observed)
	switch {
	case r.record == nil:
		return r.newErrorResult(err)
	case r.record.Phase.Ended():
		return r.newEndedResult()
	case ctx.Err() != nil:
		return r.newErrorResult(r.newPausedError(ctx, actionErr))
	case r.record.Phase != phase: // The action or an operator has started a rollback, which the next iteration runs.
		result := r.newErrorResult(cmp.Or(actionErr, error(r.newFailureError())))
		result.disposition, result.RequeueAfter = dispositionRequeue, immediateRequeueInterval
		return result
	case errors.Is(err, errStaleObservation) && !observed.isRetry:
		return r.runStep(ctx, true)
	case errors.Is(err, errStaleObservation):
		return r.wait(ctx, &Error{Class: Transient, Reason: ReasonProgressing, Cause: err}, waitOptions{}, observed)
	case err != nil || actionErr != nil: // The next iteration observes again, and then applies the backoff.
		return r.handleError(ctx, cmp.Or(err, actionErr), waitOptions{pollInterval: immediateRequeueInterval}, observed)
	case observed.isOverdue && isRepeat:
		return r.wait(ctx, newPendingActionError(action), waitOptions{}, observed)
	}
	status := r.buildStatus(&Error{Reason: ReasonProgressing, Message: action.Summary})
	status.RequeueAfter = immediateRequeueInterval
	if isRepeat && action.Run != nil {
		status.RequeueAfter = repeatRequeueInterval
	}
	return stepResult{Status: status}
}

// hasAttempted reports whether the step has an attempt at action or, for a batch, at any part that has a Run.
func (s *stepRecord) hasAttempted(action Action) bool {
	_, found := s.findAttempt(action.ID)
	return found || slices.ContainsFunc(action.parts, func(part actionPart) bool {
		_, found := s.findAttempt(part.ID)
		return found && part.Run != nil
	})
}

func newPendingActionError(action Action) error {
	return newWaitError(Wait(ReasonProgressing, "action still pending: %s", action.Summary))
}

func (r *runner) newUnknownOutcomeError(last Attempt) error {
	e := &Error{
		Class: NeedsOperator, Reason: ReasonOutcomeUnknown, Subject: r.currentStepDisplayName(),
		Message: "the outcome of a non-repeatable action is unknown: " + last.Summary,
		Hint:    "check whether the action took effect, then call Pipeline.Settle",
	}
	if last.Err != nil {
		e.Cause = last.Err
	}
	return e
}
