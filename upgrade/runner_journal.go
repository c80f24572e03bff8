package upgrade

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"
)

// journalCheckInterval is how often a waiting Run checks its journal for a change by an operator or another runner.
const journalCheckInterval = 2 * time.Second

var errJournalDeleted = errors.New("the journal was deleted during the run")

// load sets r.record to the pipeline's run in the journal or, if there is none, to a new run without an ID.
func (r *runner) load(ctx context.Context) error {
	rec := r.takeCachedRecord(ctx)
	isCached := rec != nil
	if !isCached {
		var err error
		if rec, err = r.store.load(ctx); err != nil {
			return err
		}
	}
	if rec != nil {
		switch difference := describeDifference(rec, r.pipeline); {
		case rec.isRejected() && (difference != "" || rec.Failure.Reason == ReasonBadInput):
			rec = nil // That run changed nothing, and the caller may have corrected its input.
		case r.mode == modePlan && rec.Phase.Ended():
			rec = nil // The plan is that of a new run.
		case difference != "":
			return newMismatchError(rec.Phase, difference)
		}
	}
	if rec == nil {
		rec = newRecord(r.pipeline, r.now())
	} else if !isCached {
		rec.setDisplayNames(r.pipeline.Steps)
	}
	r.record, r.dirty, r.savedWait, r.lastSyncTime = rec, dirtyNone, rec.Wait, r.now()
	r.round.Store(nil)
	return nil
}

// describeDifference returns "" if rec is a run of p.
func describeDifference(rec *record, p Pipeline) string {
	if rec.Pipeline != p.Name {
		return fmt.Sprintf("its name is %q, but Pipeline.Name is %q", rec.Pipeline, p.Name)
	}
	for index := range min(len(rec.Steps), len(p.Steps)) {
		if storedName, name := rec.Steps[index].Name, p.Steps[index].Name(); storedName != name {
			return fmt.Sprintf("its step %d is %q, but this pipeline's is %q", index+1, storedName, name)
		}
	}
	if len(rec.Steps) != len(p.Steps) {
		return fmt.Sprintf("it has %d steps, but this pipeline has %d", len(rec.Steps), len(p.Steps))
	}
	return ""
}

func newMismatchError(phase Phase, difference string) error {
	hint := "finish that run with its original options, end it with upgrade.Abandon, or use another journal"
	if phase.Ended() {
		hint = "that run has ended: call Pipeline.ClearEnded, or use another journal"
	}
	return Invalidf(ReasonJournalMismatch, "the journal holds a run of another pipeline, in phase %s: %s", phase, difference).
		WithHint(hint)
}

// reload is load, but fails if this runner has saved before and has lost the run since. An empty runner ID is not a
// takeover: it results from an operator's edit.
func (r *runner) reload(ctx context.Context) error {
	err := r.load(ctx)
	switch {
	case err != nil || r.ownership == ownershipNone:
		return err
	case r.store.revision == "":
		err = Errorf(NeedsOperator, ReasonJournalDamaged, "%w", errJournalDeleted).
			WithHint("check the state of the cluster, then run again")
	case r.record.ID != r.ownedRunID || r.record.RunnerID != r.id && !r.record.isStopped():
		err = newJournalBusyError(errRunTakenOver)
	default:
		return nil
	}
	r.record, r.ownership = nil, ownershipLost
	return err
}

// resumeKind is the situation in which a runner finds a run. It determines what happens to the current step's clock.
//
// The clock must satisfy two opposing requirements. A step that never finishes must time out, even if every tick comes
// from a new process and ticks are hours apart. But a healthy run must not be rolled back merely because nothing was
// driving it, as when an installer is killed in the evening and restarted in the morning.
type resumeKind int

const (
	// resumeNew is a run that has not started. Its clock starts now.
	resumeNew resumeKind = iota
	// resumeEnded is a run that has ended, and has no clock.
	resumeEnded
	// resumeStoppedForward is a stopped run in PhaseRunning. The time since its last save is excluded, but the time used
	// before that save still counts. Otherwise a process in a crash loop would never reach the timeout and roll back.
	resumeStoppedForward
	// resumeStoppedBackward is a stopped rollback or cleanup. Its clock restarts from zero. A timeout there only halts
	// the run, so keeping the used time would halt it again immediately after the operator has fixed the cause.
	resumeStoppedBackward
	// resumeActive is a run that is being driven, by ticks or by this Run before a reload. Its clock has kept running,
	// whichever process saved last. A late poll is recorded as a gap, and only the longest gaps are excluded.
	resumeActive
)

// classifyResume treats a run as stopped if it awaits the operator or was edited by one, or if this is the first load
// of a Run. A Run holds the run until it returns, so a new one implies that the previous one was interrupted.
func (r *runner) classifyResume() resumeKind {
	isStopped := r.record.isStopped() || r.mode == modeRun && r.ownership == ownershipNone
	switch {
	case r.record.ID == "":
		return resumeNew
	case r.record.Phase.Ended():
		return resumeEnded
	case !isStopped:
		return resumeActive
	case r.record.Phase == PhaseRunning:
		return resumeStoppedForward
	}
	return resumeStoppedBackward
}

// resume loads the run in order to advance it. It fails with [ReasonActionInFlight], and leaves r.record set, if
// another runner's action may still be running.
func (r *runner) resume(ctx context.Context) error {
	if err := r.reload(ctx); err != nil {
		return err
	}
	rec := r.record
	if !rec.Phase.Ended() {
		if err := rec.Lease.checkNotInFlight(r.now()); err != nil {
			return err
		}
	}
	switch r.classifyResume() {
	case resumeNew:
		rec.ID = rand.Text()
		r.restartClock(0)
	case resumeEnded:
		return nil
	case resumeStoppedForward:
		r.restartClock(measureElapsed(rec.Started, rec.Saved, rec.Gaps))
	case resumeStoppedBackward:
		r.restartClock(0)
	case resumeActive:
		if rec.RunnerID != r.id {
			r.markDirty(dirtyBookkeeping)
		}
		r.recordPollDelay()
	}
	return r.resolveLease(ctx)
}

// resolveLease removes the lease of an action that is no longer in flight. If this process ran the action and could not
// save its outcome, it saves the outcome now. Otherwise the attempt keeps OutcomeUnknown.
func (r *runner) resolveLease(ctx context.Context) error {
	if r.record.Lease == nil {
		return nil
	}
	if e := r.record.Lease.findExecution(); e != nil && e.isOrphaned.Swap(false) {
		defer e.unregister()
		return r.saveOutcome(ctx, e)
	}
	r.record.Lease = nil
	r.markDirty(dirtyBookkeeping)
	return nil
}

// discardRecordIfChanged checks the journal at most once per journalCheckInterval. It ignores errors other than a
// conflict, because the next save reports them.
func (r *runner) discardRecordIfChanged(ctx context.Context) {
	if r.now().Sub(r.lastSyncTime).Abs() < journalCheckInterval {
		return
	}
	r.lastSyncTime = r.now()
	if isConflict(r.store.checkUnchanged(ctx)) {
		r.discardRecord()
	}
}

func (r *runner) discardRecord() { r.record, r.discardedRecord = nil, r.record }

func (r *runner) save(ctx context.Context) error { return r.saveAs(ctx, r.id, "") }

// saveAs saves the record with the given RunnerID and UnknownActionID. After an error, r.record is nil.
func (r *runner) saveAs(ctx context.Context, runnerID, unknownActionID string) error {
	r.recordGap(r.takeGap())
	rec := r.record
	rec.RunnerID, rec.UnknownActionID, rec.Saved, r.dirty = runnerID, unknownActionID, r.now(), dirtyNone
	if err := r.store.save(ctx, rec); err != nil {
		r.discardRecord()
		if !rec.isStored { // The next iteration starts a run with another ID, so this one has had its last event.
			r.emitResult(err)
		}
		return err
	}
	r.ownership, r.ownedRunID, r.savedWait, r.lastSyncTime = ownershipHeld, rec.ID, rec.Wait, rec.Saved
	return nil
}
