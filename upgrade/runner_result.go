package upgrade

import (
	"context"
	"fmt"
	"time"
)

// This file builds the statuses and errors that the runner returns. Nothing in it changes the record.

const (
	// errorRequeueInterval and operatorRequeueInterval are the RequeueAfter of an error that is retryable, and of one
	// that is not.
	errorRequeueInterval    = time.Second
	operatorRequeueInterval = time.Minute
	// immediateRequeueInterval requests the next iteration without delay. Zero would mean that the run has ended.
	immediateRequeueInterval = time.Millisecond
)

// buildStatus returns the current phase and step, with the reason and message of cause.
func (r *runner) buildStatus(cause error) Status {
	e := flattenError(cause)
	status := Status{
		Phase: PhaseRunning, Step: r.currentStepName(), DisplayName: r.currentStepDisplayName(),
		Reason: e.Reason, Message: e.formatWithoutReason(),
	}
	if r.record != nil {
		status.Phase = r.record.Phase
	}
	return status
}

// newErrorResult ends the iteration with err. Run retries only if err is [Transient].
func (r *runner) newErrorResult(err error) stepResult {
	e := flattenError(err)
	result := stepResult{Status: r.buildStatus(e)}
	result.Err, result.RequeueAfter = e, errorRequeueInterval
	if e.Class != Transient {
		result.disposition = dispositionHalt
	}
	if !e.Class.isRetryable() {
		result.RequeueAfter = operatorRequeueInterval
	}
	return result
}

func (r *runner) newEndedResult() stepResult {
	if r.record.Failure == nil {
		return stepResult{Status: Status{Phase: PhaseSucceeded, Reason: ReasonSucceeded, Message: "all steps are done"}}
	}
	e := r.newFailureError()
	result := stepResult{Status: r.buildStatus(e)}
	result.Step, result.DisplayName, result.Err = r.record.Left.Step, e.Subject, e
	return result
}

// newFailureError returns the error of a run that has failed. Its cause is a [Left].
func (r *runner) newFailureError() *Error {
	left, failure := r.record.describeLeft(), r.record.Failure
	left.cause = failure
	if r.failureCause != nil {
		left.cause = r.failureCause
	}
	return &Error{
		Class: failure.Class, Reason: failure.Reason, Subject: r.record.getDisplayName(left.Step), Hint: failure.Hint,
		NotApplied: failure.NotApplied && !r.record.hasChanges(), Cause: left,
	}
}

// newUndoFailedError returns the error of a rollback or cleanup that cannot continue because of err.
func (r *runner) newUndoFailedError(err error) error {
	e := &Error{
		Class: NeedsOperator, Reason: ReasonUndoFailed, Subject: r.currentStepDisplayName(), Message: "cannot roll back",
		Cause: err, Hint: buildResumeHint(err),
	}
	if r.record.Phase == PhaseCleaningUp {
		e.Message = "cannot clean up"
	}
	if r.record.Failure != nil {
		e.Cause = fmt.Errorf("%w\noriginal failure: %w", err, r.newFailureError())
	}
	return e
}

// buildResumeHint returns the hint of err, followed by how to resume.
func buildResumeHint(err error) string {
	const resumeHint = "after fixing the cause, run again to finish"
	if hint := AsError(err).Hint; hint != "" {
		return hint + "; " + resumeHint
	}
	return resumeHint
}

// newPausedError returns the error of a run whose ctx has ended. It names the current step's last wait or, if there was
// none, callErr, which is the error of the interrupted call and may be nil.
func (r *runner) newPausedError(ctx context.Context, callErr error) error {
	lastStatus := r.lastWaitCause
	if lastStatus == nil && callErr != ctx.Err() { //nolint:errorlint // A wrapped ctx.Err() adds information.
		lastStatus = callErr
	}
	e := &Error{
		Class: Transient, Reason: ReasonPaused, Subject: r.currentStepDisplayName(), Cause: ctx.Err(),
		Hint: "run again to resume",
	}
	if lastStatus != nil {
		e.Cause = fmt.Errorf("%w; last status: %w", ctx.Err(), lastStatus)
		if hint := AsError(lastStatus).Hint; hint != "" {
			e.Hint = hint
		}
	}
	return e
}
