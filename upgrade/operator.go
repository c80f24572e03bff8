package upgrade

import (
	"cmp"
	"context"
	"reflect"
	"slices"
)

// This file holds the operator's calls that take the journal's lock and a [Pipeline]. control.go holds the others.

const abortMessage = "the caller requested a rollback"

// Abort requests a rollback of an unfinished run, which the next Run or Tick performs. It fails with [ReasonNoRun] if no
// run has started, and with [ReasonTooLate] if the run has succeeded or is past an [Action.ForwardOnly].
func (p Pipeline) Abort(ctx context.Context) error {
	return p.editRun(ctx, func(r *runner) error {
		rec := r.record
		switch forwardOnlyAction := rec.findForwardOnlyAction(); {
		case rec.Failure == nil && rec.Phase != PhaseRunning:
			return Invalidf(ReasonTooLate, "cannot abort run %s: all its steps have succeeded", rec.ID)
		case forwardOnlyAction != "":
			return Invalidf(ReasonTooLate, "cannot abort run %s after forward-only action %q", rec.ID, forwardOnlyAction).
				WithHint("let the run finish, or end it without a rollback with Pipeline.Abandon")
		case rec.Phase == PhaseRunning:
			r.startRollback(Errorf(Failed, ReasonAborted, abortMessage))
		case rec.hasSkippedRollback():
			failedStep := rec.Left.Step
			rec.StepIndex = len(rec.Steps) - 1
			r.startRollback(&Error{Class: Failed, Reason: ReasonAborted, Message: abortMessage, Cause: rec.Failure})
			rec.Left.Step = failedStep
		}
		return nil
	})
}

// hasSkippedRollback reports whether a failed run ended at an [Invalid] error with nothing undone. In a journal of
// format 1 such a run may have changes, because its runner did not roll back after an Invalid error.
func (r *record) hasSkippedRollback() bool {
	return r.Failure.Class == Invalid && r.Phase != PhaseRollingBack && len(r.Left.Undone) == 0 && r.Left.NoReturn == ""
}

// Abandon ends a run that can neither finish nor roll back. The next Run or Tick undoes nothing, runs the cleanup,
// which releases the locks, and fails with a [Left]. If the run has stopped at a cleanup that cannot succeed, that
// cleanup is skipped. Use the function [Abandon] if the steps can no longer be built.
func (p Pipeline) Abandon(ctx context.Context) error {
	return p.editRun(ctx, func(r *runner) error {
		if !r.record.Phase.Ended() {
			r.abandon(newAbandonedError())
			r.record.IsAbandoned = true
		}
		return nil
	})
}

func newAbandonedError() error { return Errorf(Failed, ReasonAborted, "the caller abandoned the run") }

// Settle resolves the unknown outcome of a run that has stopped with [ReasonOutcomeUnknown]. happened is whether the
// action took effect. If it is false, the next Run or Tick may run the action again.
//
// For a run that waits with [ReasonActionInFlight], Settle only confirms that the other runner and its action have
// stopped, and ignores happened.
func (p Pipeline) Settle(ctx context.Context, happened bool) error {
	return p.editRun(ctx, func(r *runner) error {
		rec := r.record
		if rec.Lease != nil && !rec.Lease.Expires.IsZero() {
			rec.Lease = nil
			return nil
		}
		if rec.UnknownActionID == "" {
			return BadInput("Pipeline.Settle: run %s has no action with an unknown outcome (phase %s)", rec.ID, rec.Phase)
		}
		step := rec.currentStep()
		attempt, marks := step.getAttempt(rec.UnknownActionID), step.stepMarks
		attempt.Outcome, attempt.Err, attempt.Failures = OutcomeReturned, nil, 0
		if !happened {
			attempt.Outcome, marks = OutcomeNotApplied, step.computeMarksWithout(attempt)
		}
		rec.putAttempts(rec.StepIndex, marks, attempt)
		rec.Wait = waitRecord{}
		r.restartClock(0)
		return nil
	})
}

// computeMarksWithout returns the step's marks without the NoReturn and ForwardOnly marks that attempt has set.
// They stay if another irreversible action of the same batch may have taken effect, as a mark names only one action.
func (s *stepRecord) computeMarksWithout(attempt Attempt) stepMarks {
	marks := s.stepMarks
	if slices.ContainsFunc(s.Attempts, func(other Attempt) bool {
		return other.ID != attempt.ID && other.Started.Equal(attempt.Started) && isIrreversibleAttempt(other)
	}) {
		return marks
	}
	for _, mark := range []*string{&marks.NoReturn, &marks.ForwardOnly} {
		if *mark == cmp.Or(attempt.Summary, attempt.ID) {
			*mark = ""
		}
	}
	return marks
}

// ClearEnded removes the journal's run if it has ended, whatever its pipeline and result, so that the next Run or Tick
// starts a new one. It leaves an unfinished run unchanged.
func (p Pipeline) ClearEnded(ctx context.Context) error {
	r, unlock, err := p.openRunner(ctx, modeEdit)
	if err != nil {
		return err
	}
	defer unlock()
	rec, err := r.store.load(ctx)
	if err != nil || rec == nil || !rec.Phase.Ended() {
		return err
	}
	// An ended run has a lease if the operator ended it during an action. A new run must not overlap with that action.
	if err := rec.Lease.checkNotInFlight(r.now()); err != nil {
		return err
	}
	return r.store.save(ctx, &record{header: header{Phase: phaseCleared, Saved: r.now()}, needsSnapshot: true})
}

// editRun locks the journal, loads its run and calls edit. It saves only if edit has changed the record.
func (p Pipeline) editRun(ctx context.Context, edit func(*runner) error) error {
	r, unlock, err := p.openRunner(ctx, modeEdit)
	if err != nil {
		return err
	}
	defer unlock()
	if err := r.load(ctx); err != nil {
		return err
	}
	rec := r.record
	if !rec.isStored {
		return newNoRunError()
	}
	previousHeader := rec.header
	if err := edit(r); err != nil || !rec.hasChangedSince(previousHeader) {
		return err
	}
	return r.save(ctx)
}

// hasChangedSince reports whether a record that was loaded with previousHeader needs a save.
func (r *record) hasChangedSince(previousHeader header) bool {
	return !reflect.DeepEqual(previousHeader, r.header) || len(r.pendingChanges) > 0 || r.needsSnapshot
}
