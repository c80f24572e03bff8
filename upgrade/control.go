package upgrade

import (
	"context"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// This file holds the operator's calls that need only the journal, and so work from any process.

const (
	// editTimeout is how long an edit is retried while it conflicts with the saves of a runner.
	editTimeout       = time.Minute
	editRetryInterval = 10 * time.Millisecond
)

// Pause makes the journal's run stop after its current step, with [ReasonPauseRequested]. Until [Resume], the run keeps
// its locks and no timeout expires. Pause does not wait for the run to stop.
func Pause(ctx context.Context, journal Journal) error {
	return editWithoutLock(ctx, journal, func(rec *record) error {
		if rec.Phase != PhaseRunning {
			return BadInput("cannot pause run %s: its phase must be %s, got %s", rec.ID, PhaseRunning, rec.Phase)
		}
		if rec.PauseBefore == 0 {
			rec.PauseBefore = rec.StepIndex + 1
		}
		return nil
	})
}

// Resume cancels a [Pause], if there is one. The next Run or Tick continues the run.
func Resume(ctx context.Context, journal Journal) error {
	return editWithoutLock(ctx, journal, func(rec *record) error {
		rec.PauseBefore = 0
		if rec.Wait.Reason == ReasonPauseRequested {
			rec.Wait = waitRecord{}
		}
		return nil
	})
}

// Approve opens the [Approval] gate with the given name. The journal's run must be waiting at that gate.
func Approve(ctx context.Context, journal Journal, name string) error {
	return editWithoutLock(ctx, journal, func(rec *record) error {
		if slices.Contains(rec.Approved, name) {
			return nil
		}
		if !slices.Contains(rec.Wait.Approvals, name) {
			return BadInput("run %s is not waiting for approval %q; its pending approvals are %q",
				rec.ID, name, rec.listPendingApprovals())
		}
		rec.Approved = append(slices.Clone(rec.Approved), name)
		return nil
	})
}

// Abandon ends the journal's run without its steps, for when they can no longer be built. It neither undoes nor cleans
// up anything: the result lists what remains, and a lock stays held until it is broken with the run's ID.
// Prefer [Pipeline.Abandon], which cleans up. A run that has ended is left unchanged.
func Abandon(ctx context.Context, journal Journal) (RunStatus, error) {
	unlock, err := lockJournal(ctx, journal)
	if err != nil {
		return RunStatus{}, err
	}
	defer unlock()
	var status RunStatus
	err = editWithoutLock(ctx, journal, func(rec *record) error {
		if !rec.Phase.Ended() {
			rec.endWithoutCleanup()
		}
		status = rec.buildRunStatus()
		return nil
	})
	return status, err
}

// endWithoutCleanup moves the run to PhaseFailed, and lists the outstanding cleanups in Left.NotCleaned.
func (r *record) endWithoutCleanup() {
	if r.Failure == nil {
		r.Failure = newStoredError(newAbandonedError())
		r.Left = &Left{Step: r.currentStep().Name, Kept: r.listChangedSteps()}
	}
	for index, step := range slices.Backward(r.Steps) {
		isCleanedUp := r.Phase == PhaseCleaningUp && index > r.StepIndex
		if len(step.Attempts) > 0 && !step.NoCleanup && !isCleanedUp {
			r.Left.NotCleaned = append(r.Left.NotCleaned, step.Name)
		}
	}
	// A nonempty RunnerID makes a runner that is still active lose the run. Its lease stays for ClearEnded to check.
	r.header = header{Phase: PhaseFailed, Saved: r.Saved, RunnerID: operatorRunnerID, Lease: r.Lease}
	r.needsSnapshot = true
}

// editWithoutLock applies edit to the journal's run by compare-and-swap, and retries after a conflict. The next save of
// an active runner then conflicts, and that runner reloads the run with the change.
func editWithoutLock(ctx context.Context, journal Journal, edit func(*record) error) error {
	journalStore, start := store{journal: journal}, time.Now()
	for {
		rec, err := journalStore.loadExisting(ctx)
		if err != nil {
			return err
		}
		previousHeader := rec.header
		if err := edit(rec); err != nil || !rec.hasChangedSince(previousHeader) {
			return err
		}
		if err := journalStore.save(ctx, rec); !isConflict(err) || ctx.Err() != nil || time.Since(start) > editTimeout {
			return err
		}
		_ = syncutil.Sleep(ctx, editRetryInterval)
	}
}
