package upgrade

import "slices"

// This file moves the record between steps and phases. Nothing in it calls a step or saves.
//
//	Running ------------------------> CleaningUp --> Succeeded
//	   | failure or Abort                ^   |
//	   +--> RollingBack -----------------+   +-----> Failed
//
// Abandon goes from Running or RollingBack directly to CleaningUp. A phase with no step to visit is skipped.

// finishStep moves past the current step, which is never called again in the current phase.
func (r *runner) finishStep(message string) {
	rec := r.record
	isInThisPhase := func(attempt Attempt) bool { return !attempt.Started.Before(rec.Started) }
	// A cleanup that ran no action is not reported to OnEvent.
	if rec.Phase != PhaseCleaningUp || slices.ContainsFunc(rec.currentStep().Attempts, isInThisPhase) {
		r.emitStepEvent(EventDone, "", message)
	} else {
		r.emitTelemetryOnly(r.newStepEvent(EventDone, "", message))
	}
	switch {
	case rec.Phase == PhaseRollingBack:
		rec.commitChange(stepChange{Index: rec.StepIndex, Undone: joinText(r.currentStepName(), message)})
		r.rollBackFrom(rec.StepIndex - 1)
	case rec.Phase == PhaseCleaningUp:
		r.cleanUpFrom(rec.StepIndex - 1)
	case rec.StepIndex == len(rec.Steps)-1:
		r.startCleanup()
	default:
		r.enterStep(PhaseRunning, rec.StepIndex+1)
	}
}

// startRollback ends PhaseRunning because of err. The rollback includes the current step, which may be partly applied.
func (r *runner) startRollback(err error) {
	r.recordFailure(err)
	r.emitStepEvent(EventFailed, r.record.Failure.Reason, r.record.Failure.formatWithoutReason())
	r.rollBackFrom(r.record.StepIndex)
}

// abandon starts the cleanup without a rollback. If the cleanup has already started, it skips the current step only if
// that is blocked, so that calling it twice skips no more than calling it once.
func (r *runner) abandon(err error) {
	rec := r.record
	if rec.Phase == PhaseCleaningUp && !rec.IsCleanupBlocked {
		return
	}
	if rec.Failure == nil {
		r.recordFailure(err)
	}
	if !rec.IsCleanupBlocked {
		r.startCleanup()
		return
	}
	rec.Left.NotCleaned, rec.needsSnapshot = append(rec.Left.NotCleaned, r.currentStepName()), true
	r.cleanUpFrom(rec.StepIndex - 1)
}

// markCleanupBlocked allows abandon to skip the current step's cleanup. It does nothing in other phases.
func (r *runner) markCleanupBlocked() {
	if r.record.Phase == PhaseCleaningUp && !r.record.IsCleanupBlocked {
		r.record.IsCleanupBlocked = true
		r.markDirty(dirtyProgress)
	}
}

// recordFailure stores err, and lists every changed step in Left.Kept. The rollback removes each step that it undoes.
func (r *runner) recordFailure(err error) {
	rec := r.record
	r.failureCause = err
	rec.Failure, rec.Left, rec.needsSnapshot = newStoredError(err), &Left{Step: r.currentStepName()}, true
	for index, step := range rec.Steps {
		_, isUndoer := findMethod[Undoer](r.pipeline.Steps[index])
		_, isCleaner := findMethod[Cleaner](r.pipeline.Steps[index])
		isRevertedByCleanup := isCleaner && !isUndoer && step.NoReturn == "" // A lock, for example.
		if step.HasChanged && !isRevertedByCleanup {
			rec.Left.Kept = append(rec.Left.Kept, step.Name)
		}
	}
}

// findPreviousVisit returns the highest step index, at most startIndex, that phase does not skip.
// It returns visitSkip if there is none.
func (r *runner) findPreviousVisit(phase Phase, startIndex int) (int, visit) {
	for index := startIndex; index >= 0; index-- {
		step := &r.record.Steps[index]
		history := stepHistory{
			hasAttempts: len(step.Attempts) > 0, hasChanged: step.HasChanged, isIrreversible: step.NoReturn != "",
		}
		if kind := selectVisit(r.pipeline.Steps[index], phase, history); kind != visitSkip {
			return index, kind
		}
	}
	return 0, visitSkip
}

func (r *runner) rollBackFrom(startIndex int) {
	index, kind := r.findPreviousVisit(PhaseRollingBack, startIndex)
	if kind == visitSkip {
		r.startCleanup()
		return
	}
	r.enterStep(PhaseRollingBack, index)
	if kind == visitNoReturn {
		r.stopRollback(r.record.currentStep().NoReturn)
	}
}

// stopRollback ends the rollback at the current step, which is past the point of no return that message describes.
func (r *runner) stopRollback(message string) {
	r.emitStepEvent(EventNoReturn, "", message)
	r.record.Left.NoReturn, r.record.needsSnapshot = joinText(r.currentStepName(), message), true
	r.startCleanup()
}

func (r *runner) startCleanup() { r.cleanUpFrom(len(r.record.Steps) - 1) }

func (r *runner) cleanUpFrom(startIndex int) {
	switch index, kind := r.findPreviousVisit(PhaseCleaningUp, startIndex); {
	case kind == visitCall:
		r.enterStep(PhaseCleaningUp, index)
	case r.record.Failure != nil:
		r.enterStep(PhaseFailed, 0)
	default:
		r.enterStep(PhaseSucceeded, 0)
	}
}

// enterStep makes the step at index current, and resets all state that belongs to the previous step.
func (r *runner) enterStep(phase Phase, index int) {
	rec := r.record
	rec.Phase, rec.StepIndex = phase, index
	rec.Started, rec.Gaps = r.now(), nil
	rec.Wait, rec.Approved, rec.IsCleanupBlocked, r.lastWaitCause = waitRecord{}, nil, false, nil
	if phase != PhaseRunning {
		rec.PauseBefore = 0
	}
}
