package upgrade

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/syncutil"
)

// An action is executed in four stages:
//
//  1. Save the intent: an attempt with OutcomeUnknown, the step's marks, and a lease. A crash at any later point
//     therefore leaves a journal that assumes the action may have taken effect.
//  2. Confirm that the action may start. The save and the caller's OnEvent can take arbitrarily long, and meanwhile the
//     run may have lost its lock, another runner may have taken over, or the step's preconditions may have changed.
//  3. Run the action, with a deadline that ends no later than the lease.
//  4. Save the outcome and remove the lease. If stage 2 failed, restore the step's record from before stage 1 instead.
//     A rollback that the action's error starts is part of the same save, so a resumed run cannot miss it.

const (
	// minStartDelayLimit and maxStartDelayLimit bound the accepted time from an observation to the start of its action.
	minStartDelayLimit = time.Second
	maxStartDelayLimit = 30 * time.Second
	// lockCheckTimeout bounds all calls of [LockHolder.CheckLock] before one action.
	lockCheckTimeout = 5 * time.Second
)

var errStaleObservation = errors.New("the step's observation became stale before its action could start")

// executionState is how far an execution has come, which determines what stage 4 records.
type executionState int

const (
	// executionNotStarted means that Run was not called. The intent is withdrawn.
	executionNotStarted executionState = iota
	// executionReturned means that Run has returned nil, or an error that starts no rollback.
	executionReturned
	// executionFailed means that Run has returned an Invalid or Failed error, and not because the run was cancelled.
	executionFailed
)

// execution is one attempt at an action, or at each part of a batch.
type execution struct {
	leaseToken string
	phase      Phase
	stepIndex  int
	// previousStep is the step's record without the intent.
	previousStep stepRecord
	// attempts holds the intent for each of parts.
	parts    []actionPart
	attempts []Attempt

	state executionState
	// confirmTime is when the last check of stage 2 began. The action's timeout counts from it, so a process that is
	// suspended between that check and Run resumes with an expired context.
	confirmTime time.Time
	// wasSuspended means that the process was suspended during Run, which may be why Run failed.
	wasSuspended bool
	err          error
	// isOrphaned means that the runner could not save the outcome, and has left that to the next runner in this process.
	isOrphaned atomic.Bool
}

// execute performs the four stages. actionErr is the error of the action's Run. err is an error of the journal, or the
// reason why the action did not start.
func (r *runner) execute(ctx context.Context, action Action, observed observation) (actionErr, err error) {
	e := r.recordIntent(action)
	if action.Run == nil {
		return nil, r.save(ctx)
	}
	r.record.Lease = r.newLease(action)
	e.leaseToken = r.record.Lease.Token
	executions.Store(e.leaseToken, e)
	defer e.unregister()
	if err := r.save(ctx); err != nil {
		return nil, err
	}
	r.lastWaitCause = nil
	startErr := r.confirmStart(ctx, e, observed)
	if startErr == nil {
		r.runAction(ctx, action, e)
	}
	if err := r.saveOutcome(ctx, e); err != nil {
		if e.err != nil { // Only the text is kept, because the journal's error must determine the class.
			err = errors.Join(err, errors.New("unsaved error of the action: "+e.err.Error()))
		}
		return e.err, err
	}
	if isConflict(startErr) { // This runner could still save, so the conflicting change was an operator's.
		startErr = errStaleObservation
	}
	return e.err, startErr
}

func (e *execution) unregister() {
	if !e.isOrphaned.Load() {
		executions.Delete(e.leaseToken)
	}
}

// recordIntent adds an attempt for each part of action to the record.
func (r *runner) recordIntent(action Action) *execution {
	step, now := r.record.currentStep(), r.now()
	e := &execution{phase: r.record.Phase, stepIndex: r.record.StepIndex, previousStep: *step, parts: action.listParts()}
	_, isCleaner := findMethod[Cleaner](r.currentStep())
	e.previousStep.NoCleanup = !isCleaner
	for _, part := range e.parts {
		last := step.getAttempt(part.ID)
		attempt := Attempt{
			ID: part.ID, Summary: redact.String(part.Summary), Memo: maps.Clone(part.Memo), First: cmp.Or(last.First, now),
			Started: now, Count: last.Count + 1, Failures: last.Failures, Outcome: OutcomeUnknown,
		}
		if part.Run == nil {
			attempt.Outcome = OutcomeReturned
		}
		e.attempts = append(e.attempts, attempt)
	}
	r.record.putAttempts(e.stepIndex, e.computeMarks(e.attempts), e.attempts...)
	r.record.Wait = waitRecord{}
	return e
}

// computeMarks returns the step's marks, given one attempt for each part. It starts from the marks before the intent,
// so an attempt that ends as OutcomeNotApplied removes the marks that it had set.
func (e *execution) computeMarks(attempts []Attempt) stepMarks {
	marks := e.previousStep.stepMarks
	for i, part := range e.parts {
		if e.phase != PhaseRunning || !part.hasEffect() || attempts[i].Outcome == OutcomeNotApplied {
			continue
		}
		marks.HasChanged = true
		if part.ForwardOnly {
			marks.ForwardOnly = cmp.Or(marks.ForwardOnly, attempts[i].Summary, part.ID)
		}
		if part.isIrreversible() {
			marks.NoReturn = cmp.Or(marks.NoReturn, attempts[i].Summary, part.ID)
		}
	}
	return marks
}

// computeStartDelayLimit adapts to the last delay, so that a journal that is always slow does not prevent every action.
func (r *runner) computeStartDelayLimit() time.Duration {
	return min(max(2*r.lastStartDelay, minStartDelayLimit), maxStartDelayLimit)
}

// confirmStart returns nil if the run still holds its locks, this runner still owns the journal, and the observation is
// recent. It emits EventActing before these checks, so that OnEvent cannot delay the action after them.
func (r *runner) confirmStart(ctx context.Context, e *execution, observed observation) error {
	limit := r.computeStartDelayLimit()
	// A suspension during the observation counts too, because the step may have read its data before it.
	isStale := func(excluded time.Duration) bool {
		suspended := observed.end.suspended - observed.start.suspended
		r.lastStartDelay = r.readClocks().measureSince(observed.end) + suspended - excluded
		return r.lastStartDelay > limit
	}
	if isStale(0) {
		return errStaleObservation
	}
	for i, part := range e.parts {
		if part.Run != nil {
			r.emitEvent(r.newActionEvent(EventActing, ReasonProgressing, e, i))
		}
	}
	lockCheckStart := time.Now()
	if err := r.checkLocks(ctx); err != nil {
		return err
	}
	lockCheckDuration := min(time.Since(lockCheckStart), lockCheckTimeout)
	// If ctx has ended, the action reports that. Ownership must be confirmed regardless.
	checkCtx, cancel := syncutil.WithGracePeriod(ctx, shutdownGracePeriod)
	defer cancel()
	if err := r.store.checkUnchanged(checkCtx); err != nil {
		return err
	}
	if e.confirmTime = time.Now(); isStale(lockCheckDuration) {
		return errStaleObservation
	}
	return nil
}

// checkLocks returns an error only if a lock of the run is observed to be lost. A lock that cannot be read must not
// prevent the action, which may be the one that restarts the lock's datastore.
func (r *runner) checkLocks(ctx context.Context) error {
	if r.record.IsAbandoned {
		return nil
	}
	if r.lockHolderIndexes == nil {
		r.lockHolderIndexes = []int{}
		for index, step := range r.pipeline.Steps {
			if mayHoldLock(step) {
				r.lockHolderIndexes = append(r.lockHolderIndexes, index)
			}
		}
	}
	ctx, cancel := context.WithTimeout(ctx, lockCheckTimeout)
	defer cancel()
	for _, index := range r.lockHolderIndexes {
		step := r.record.Steps[index]
		isReleased := r.record.Phase == PhaseCleaningUp && index >= r.record.StepIndex
		if isReleased || len(step.Attempts) == 0 {
			continue
		}
		holder, _ := r.pipeline.Steps[index].(LockHolder)
		if err := holder.CheckLock(ctx, r.buildState().ForStep(step.Name)); errors.Is(err, ReasonLockLost) {
			return err
		}
	}
	return nil
}

// runAction calls action.Run, and stores its result in e.
func (r *runner) runAction(ctx context.Context, action Action, e *execution) {
	start, startTime := r.readClocks(), time.Now()
	actionCtx, cancel := context.WithDeadline(r.withProgress(ctx), e.confirmTime.Add(action.getTimeout()))
	defer cancel()
	var saver sync.WaitGroup
	if len(e.parts) > 1 {
		saver.Go(func() { r.saveBatchProgress(ctx, actionCtx.Done(), e) })
	}
	err := func() error {
		// The saver uses the record, so it must have stopped before this goroutine does, also after a panic.
		defer saver.Wait()
		defer cancel()
		return action.Run(actionCtx)
	}()
	for _, part := range e.parts {
		part.setResult(err)
	}
	e.wasSuspended = r.wasSuspendedSince(start, action.getTimeout())
	e.state, e.err = executionReturned, e.adjustClass(err)
	if class := ClassOf(e.err); ctx.Err() == nil && (class == Invalid || class == Failed) {
		e.state = executionFailed
	}
	r.emitActed(e, startTime)
}

// adjustClass converts a [Failed] error to [Transient] if a suspension of this process may have caused it.
func (e *execution) adjustClass(err error) error {
	if !e.wasSuspended {
		return err
	}
	return convertClass(err, Failed, Transient)
}
