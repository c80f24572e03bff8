package upgrade

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// This file records and saves the outcome of an execution, which is stage 4 in runner_execution.go.

const (
	// batchSaveInterval is how often the outcomes of a batch are saved while some of its actions are still running.
	batchSaveInterval = time.Second
	// tickOutcomeTimeout is how long Tick retries the save of an outcome. Run uses journalRetryTimeout.
	tickOutcomeTimeout = 10 * time.Second
)

// saveOutcome saves the outcome of e, even if ctx has just ended. It retries while the journal is unavailable or an
// operator has changed it, because a lost outcome of a non-repeatable action needs the operator. On timeout it leaves e
// in executions, where the next runner in this process finds it.
func (r *runner) saveOutcome(ctx context.Context, e *execution) error {
	ctx, cancel := syncutil.WithGracePeriod(ctx, shutdownGracePeriod)
	defer cancel()
	timeout, start := tickOutcomeTimeout, r.readClocks()
	if r.mode == modeRun {
		timeout = journalRetryTimeout
	}
	var lastSaveTime time.Time
	for failureCount := 0; ; failureCount++ {
		err := r.trySaveOutcome(ctx, e, &lastSaveTime)
		isSaveConflict := isConflict(err) && !errors.Is(err, errRunTakenOver)
		isRetryable := isSaveConflict || errors.Is(err, ReasonJournalUnavailable)
		// A journal that reports cancellation while ctx is still active has been shut down.
		isShutDown := errors.Is(err, context.Canceled) && ctx.Err() == nil
		if !isRetryable || isShutDown {
			return err
		}
		if failureCount > 0 {
			_ = syncutil.Sleep(ctx, min(computeBackoff(failureCount-1), time.Second))
		}
		if ctx.Err() != nil || r.readClocks().measureSince(start) > timeout {
			e.isOrphaned.Store(true)
			return err
		}
	}
}

// trySaveOutcome makes one attempt of saveOutcome. lastSaveTime holds the Saved time that the previous attempt sent.
func (r *runner) trySaveOutcome(ctx context.Context, e *execution, lastSaveTime *time.Time) error {
	if r.record == nil {
		if err := r.reload(ctx); err != nil {
			return err
		}
	}
	rec := r.record
	switch {
	case rec.Lease != nil && rec.Lease.Token == e.leaseToken:
		r.recordOutcome(e)
		err := r.save(ctx)
		*lastSaveTime = rec.Saved
		return err
	case rec.Lease == nil && rec.RunnerID == r.id && rec.Saved.Equal(*lastSaveTime):
		return nil // The previous save was applied, and only its response was lost.
	}
	r.discardRecord()
	return newJournalBusyError(errRunTakenOver)
}

// recordOutcome removes the lease, and records the result of the action or withdraws its intent.
func (r *runner) recordOutcome(e *execution) {
	r.record.Lease = nil
	if e.state == executionNotStarted {
		// If an operator has aborted the run meanwhile, its rollback was planned with the intent, which must stay.
		if r.record.Phase == e.phase {
			r.record.restoreStep(e.stepIndex, e.previousStep)
		}
		return
	}
	r.recordResults(e, true)
	if e.state == executionFailed && r.record.Phase == PhaseRunning && r.record.findForwardOnlyAction() == "" {
		r.startRollback(e.err)
	}
}

// recordResults adds the results of the parts that have returned to the record. includeErrors is false while a batch is
// running, because an error must be saved together with the rollback that it starts.
func (r *runner) recordResults(e *execution, includeErrors bool) {
	step, attempts := &r.record.Steps[e.stepIndex], slices.Clone(e.attempts)
	var changed []Attempt
	for i, part := range e.parts {
		attempt, result := &attempts[i], part.result.Load()
		switch {
		case part.Run == nil || result == nil || result.err != nil && !includeErrors:
			continue
		case result.err == nil:
			attempt.Outcome, attempt.Failures = OutcomeReturned, 0
		default:
			attempt.Err, attempt.Failures = newStoredError(e.adjustClass(result.err)), attempt.Failures+1
			if attempt.Err.NotApplied {
				attempt.Outcome = OutcomeNotApplied
			}
		}
		if step.getAttempt(part.ID).Outcome != OutcomeReturned {
			changed = append(changed, *attempt)
		}
	}
	if len(changed) > 0 {
		r.record.putAttempts(e.stepIndex, e.computeMarks(attempts), changed...)
	}
}

// saveBatchProgress periodically saves the successful parts of a batch, until done is closed or a save fails.
func (r *runner) saveBatchProgress(ctx context.Context, done <-chan struct{}, e *execution) {
	ticker := time.NewTicker(batchSaveInterval)
	defer ticker.Stop()
	for {
		select {
		case <-done:
			return
		case <-ticker.C:
		}
		// Copy before writing: the running actions may read the State from which they were proposed.
		r.record.Steps = slices.Clone(r.record.Steps)
		r.record.Steps[e.stepIndex].Attempts = slices.Clone(r.record.Steps[e.stepIndex].Attempts)
		r.recordResults(e, false)
		if len(r.record.pendingChanges) > 0 && r.save(ctx) != nil {
			return
		}
	}
}
