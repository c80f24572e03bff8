package upgrade

import (
	"cmp"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// This file holds the rules that apply to a step wherever it runs: in a pipeline, or in a branch of a [Together].
// They are pure functions, which the runner and Together both call.

// stepHistory is what a step's attempts imply for a rollback and a cleanup.
type stepHistory struct {
	hasAttempts bool
	// hasChanged and isIrreversible refer to forward actions that may have taken effect.
	hasChanged, isIrreversible bool
}

// visit is how a phase treats a step.
type visit int

const (
	visitSkip visit = iota
	// visitCall calls the method that findStepFunc returns, until the step is done.
	visitCall
	// visitNoReturn ends the rollback without calling the step.
	visitNoReturn
)

// selectVisit returns how phase treats step. PhaseRunning visits steps in order, and the other phases in reverse order.
func selectVisit(step Step, phase Phase, history stepHistory) visit {
	_, hasMethod := findStepFunc(step, phase)
	switch {
	case phase == PhaseRollingBack && history.isIrreversible:
		return visitNoReturn
	case !hasMethod,
		phase == PhaseRollingBack && !history.hasChanged,
		phase == PhaseCleaningUp && !history.hasAttempts:
		return visitSkip
	}
	return visitCall
}

// findStepFunc returns the method of step that phase calls: Next, Undo or Cleanup.
func findStepFunc(step Step, phase Phase) (method StepFunc, found bool) {
	if phase == PhaseRunning {
		return step.Next, true
	}
	if undoer, ok := findMethod[Undoer](step); ok && phase == PhaseRollingBack {
		return undoer.Undo, true
	}
	if cleaner, ok := findMethod[Cleaner](step); ok && phase == PhaseCleaningUp {
		return cleaner.Cleanup, true
	}
	return nil, false
}

// validateDecision returns an error with [ReasonBadStep] if d violates the contract of a step in phase.
func validateDecision(d Decision, phase Phase) error {
	switch {
	case d.Verdict < VerdictDone || d.Verdict > VerdictNoReturn:
		return Invalidf(ReasonBadStep, "step returned a nil error and invalid Decision.Verdict %d", d.Verdict)
	case d.Verdict == VerdictNoReturn && phase != PhaseRollingBack:
		return Invalidf(ReasonBadStep, "step returned NoReturn in phase %s; only Undo may return it", phase)
	case d.Verdict == VerdictDo && d.Action.ID == "":
		return Invalidf(ReasonBadStep, "Action.ID is required (Action.Summary is %q)", d.Action.Summary)
	case d.Verdict == VerdictDo && d.Action.measureMemo() > maxMemoSize:
		return Invalidf(ReasonBadStep, "Action.Memo of action %q must have at most %d bytes, got %d",
			d.Action.ID, maxMemoSize, d.Action.measureMemo())
	}
	return nil
}

// runsAtMostOnce reports whether action is not idempotent. If a step proposes such an action again, the outcome of its
// last attempt decides:
//
//   - OutcomeReturned: the step has not observed the effect yet, so the proposal becomes a wait.
//   - OutcomeUnknown: only the operator can tell whether it took effect, so the run stops for [Pipeline.Settle].
//   - OutcomeNotApplied: it may run again.
func runsAtMostOnce(action Action) bool {
	return action.Run != nil && !action.Repeatable
}

func shouldAwaitEffect(action Action, last Attempt) bool {
	return runsAtMostOnce(action) && last.Outcome == OutcomeReturned
}

func shouldAwaitOperator(action Action, last Attempt) bool {
	return runsAtMostOnce(action) && last.Outcome == OutcomeUnknown
}

func newAwaitEffectDecision(action Action) Decision {
	return Wait(ReasonProgressing, "waiting for the action to take effect: %s", action.Summary)
}

// newWaitError returns the reason and message of d as an error, so that waits and retried errors share one code path.
func newWaitError(d Decision) error {
	return &Error{Class: Blocked, Reason: cmp.Or(d.Reason, ReasonProgressing), Message: d.Message}
}

// newTimeoutError returns the error of a step that exceeded timeout. lastStatus is its last wait or retried error.
func newTimeoutError(timeout time.Duration, lastStatus error) error {
	cause := flattenError(lastStatus)
	return &Error{
		Class: Failed, Reason: ReasonDeadlineExceeded, Hint: cause.Hint, Cause: cause,
		Message: fmt.Sprintf("timed out after %s; last status", timeout),
	}
}

// computeRetryDelay returns how long after now the action of last may be retried. It is not positive if it may be now.
func computeRetryDelay(last Attempt, now time.Time) time.Duration {
	delay := last.Started.Add(computeBackoff(last.Failures)).Sub(now)
	if last.Err == nil || delay > syncutil.MaxPollInterval { // No backoff is that long: the clock has stepped back.
		return 0
	}
	return delay
}

func computeBackoff(failureCount int) time.Duration {
	return min(syncutil.MinPollInterval<<min(max(failureCount, 0), 8), syncutil.MaxPollInterval)
}
