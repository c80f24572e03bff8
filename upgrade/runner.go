package upgrade

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/syncutil"
)

// The runner is the state machine behind every method of [Pipeline]. Its unit of work is the iteration: it calls steps
// until one proposes an action or waits, or the run ends. Tick is one iteration, and Run is a loop of them.
//
//	runner.go             the iteration
//	runner_loop.go        the loop of Run
//	runner_wait.go        waits, errors and timeouts
//	runner_action.go      whether a proposed action may run
//	runner_execution.go   save the intent, confirm, run
//	runner_outcome.go     save the outcome
//	runner_result.go      statuses and errors
//	runner_transition.go  moves between steps and phases
//	runner_events.go      events
//	runner_journal.go     load, resume and save
//	runner_clock.go       the time that counts against a step's timeout

// runnerMode is the method of [Pipeline] that drives a runner.
type runnerMode int

const (
	// modeTick runs one iteration. All ticks of a process share one runner ID, so that they continue each other's work.
	modeTick runnerMode = iota
	// modeRun iterates until the run ends or halts, and can block on a [Decision.WakeOn]. Its runner ID is random.
	modeRun
	// modePlan calls steps, but never runs an action or saves.
	modePlan
	// modeEdit applies an operator's change. Its runner ID is empty, so its save marks the run as stopped.
	modeEdit
)

// ownership is a runner's claim to the run in its journal. Every save is a compare-and-swap, so the last runner that
// saved is the owner.
type ownership int

const (
	// ownershipNone means that the runner has not saved yet. It takes over whichever run the journal holds.
	ownershipNone ownership = iota
	// ownershipHeld means that the runner has saved the run with ownedRunID. After a conflict it reloads the journal,
	// and continues only if the change was an operator's.
	ownershipHeld
	// ownershipLost means that another runner has saved since, or that the journal was deleted. The runner must stop.
	ownershipLost
)

// dirtyLevel is how far the record is ahead of the journal. Such changes are not saved immediately, so that
// consecutive steps that are already done share one save. Each level includes the one before it.
type dirtyLevel int

const (
	dirtyNone dirtyLevel = iota
	// dirtyBookkeeping covers the runner ID, the step's clock and an expired lease, which the next runner can recompute.
	// They are saved before a wait.
	dirtyBookkeeping
	// dirtyProgress covers a step that is done, an expired timeout and a blocked cleanup. They are also saved when the
	// context ends, and before the run stops for the operator.
	dirtyProgress
)

type runner struct {
	pipeline  Pipeline
	mode      runnerMode
	id        string
	wallClock func() time.Time
	createdAt time.Time

	store store
	// record is nil until it is loaded, and after any failed save: the save may have been applied, so only a load can
	// tell what the journal holds. discardedRecord then has its last value, for cleanUpWithoutJournal.
	record, discardedRecord *record
	dirty                   dirtyLevel
	ownership               ownership
	ownedRunID              string
	// lastSyncTime is when the journal was last confirmed to be unchanged. savedWait is the wait that it holds.
	lastSyncTime time.Time
	savedWait    waitRecord

	// failureCause is record.Failure with its typed causes. It is nil if an earlier runner recorded the failure.
	failureCause error
	// lastWaitCause is why the current step last waited. The error of a cancelled run names it.
	lastWaitCause error

	suspensions suspensionMonitor
	// gapCheckpoint is the instant up to which gaps have been recorded.
	gapCheckpoint instant
	// lastStartDelay is the time between the latest observation and the start of its action.
	lastStartDelay time.Duration
	// lockHolderIndexes holds the indexes of the steps that may hold a lock. It is nil until the first action.
	lockHolderIndexes []int
	round             atomic.Pointer[round]

	// decidedNode is the [Decision.Node] of the latest call of a step, and the index of that step.
	decidedNode struct {
		stepIndex int
		name      string
	}
	// eventMu serializes the event callbacks, because concurrent actions report progress. It guards lastWaitEvent.
	eventMu       sync.Mutex
	lastWaitEvent Event
}

func newRunner(ctx context.Context, p Pipeline, mode runnerMode) *runner {
	r := &runner{pipeline: p, mode: mode, wallClock: syncutil.WallClock(ctx), store: store{journal: p.Journal}}
	switch mode {
	case modeTick:
		r.id = currentProcess().ID
	case modeRun:
		r.id = rand.Text()
	}
	r.gapCheckpoint = r.readClocks()
	r.createdAt = r.gapCheckpoint.wall
	return r
}

func (r *runner) markDirty(level dirtyLevel) { r.dirty = max(r.dirty, level) }

// disposition is what follows one call of a step.
type disposition int

const (
	// dispositionRequeue ends the iteration. The next one is due after Status.RequeueAfter.
	dispositionRequeue disposition = iota
	// dispositionHalt ends the iteration with an error that waiting does not fix, so Run returns.
	dispositionHalt
	// dispositionAdvance continues the iteration: the record has moved to another step or phase. Status is not set.
	dispositionAdvance
)

// stepResult is the result of one call of a step. The last one of an iteration is the iteration's result.
type stepResult struct {
	Status
	disposition  disposition
	waitForEvent func(context.Context) error
}

// observation describes one call of a step.
type observation struct {
	start, end instant
	// isOverdue means that the step's timeout had expired at start. It is evaluated before the call, so that a step
	// times out only after an observation that began past its deadline.
	isOverdue bool
	// isRetry means that the previous call's result was discarded as stale. An iteration retries only once.
	isRetry bool
}

// iterate calls steps until one acts or waits, or the run ends.
func (r *runner) iterate(ctx context.Context) stepResult {
	r.suspensions.start()
	defer r.suspensions.stop()
	if r.record != nil {
		r.discardRecordIfChanged(ctx)
	}
	if r.record != nil {
		r.recordPollDelay()
	} else if err := r.resume(ctx); errors.Is(err, ReasonActionInFlight) {
		return r.awaitPredecessor(err)
	} else if err != nil {
		return r.newErrorResult(err)
	}
	result := r.runSteps(ctx)
	if r.record != nil {
		r.scheduleNextPoll(result.RequeueAfter)
	}
	return result
}

func (r *runner) runSteps(ctx context.Context) stepResult {
	for !r.record.Phase.Ended() {
		if r.record.PauseBefore > 0 && r.record.StepIndex >= r.record.PauseBefore {
			err := Errorf(NeedsOperator, ReasonPauseRequested, "paused before this step").On(r.currentStepDisplayName())
			return r.awaitOperator(ctx, err.WithHint("call upgrade.Resume, then run again"), "")
		}
		phase := r.record.Phase
		if result := r.runStep(ctx, false); result.disposition != dispositionAdvance {
			return result
		}
		r.markDirty(dirtyProgress)
		// A change of phase is saved immediately, except that a new run with invalid input leaves no journal.
		if r.record.Phase == phase || !r.record.isStored && r.record.isRejected() {
			continue
		}
		if err := r.save(ctx); err != nil {
			return r.newErrorResult(err)
		}
	}
	return r.newEndedResult()
}

// runStep calls the current step once, and handles its decision or error.
func (r *runner) runStep(ctx context.Context, isRetry bool) stepResult {
	r.recordGap(r.takeGap())
	observed := observation{start: r.gapCheckpoint, isOverdue: r.computeTimeLeft(r.gapCheckpoint.wall) < 0, isRetry: isRetry}
	decision, err := r.callStep(ctx, observed.isOverdue)
	observed.end = r.readClocks()
	switch {
	case ctx.Err() != nil:
		return r.handleCancellation(ctx, err)
	case err != nil && !isRetry && r.wasSuspendedSince(observed.start, defaultObserveTimeout):
		return r.runStep(ctx, true)
	case err != nil:
		return r.handleError(ctx, err, waitOptions{}, observed)
	}
	switch decision.Verdict {
	case VerdictDo:
		return r.handleProposal(ctx, decision.Action, observed)
	case VerdictWait:
		return r.wait(ctx, newWaitError(decision), decision.waitOptions, observed)
	case VerdictNoReturn:
		r.stopRollback(redact.String(decision.Message))
	case VerdictDone:
		r.finishStep(redact.String(decision.Message))
	}
	return stepResult{disposition: dispositionAdvance}
}

// callStep calls the current step's method for the current phase, and validates its decision.
func (r *runner) callStep(ctx context.Context, isOverdue bool) (Decision, error) {
	if err := ctx.Err(); err != nil {
		return Decision{}, err
	}
	step, phase := r.currentStep(), r.record.Phase
	method, found := findStepFunc(step, phase)
	if !found {
		methodName := map[Phase]string{PhaseRollingBack: "Undo", PhaseCleaningUp: "Cleanup"}[phase]
		return Decision{}, Errorf(NeedsOperator, ReasonJournalMismatch,
			"journal is in phase %s, but step %q does not implement %s", phase, step.Name(), methodName)
	}
	callCtx, cancel := context.WithTimeout(ctx, getObserveTimeout(step))
	defer cancel()
	state := r.buildState()
	state.Overdue = isOverdue && phase == PhaseRunning
	decision, err := method(callCtx, state)
	r.decidedNode.stepIndex, r.decidedNode.name = r.record.StepIndex, decision.Node
	if err == nil && ctx.Err() == nil {
		err = validateDecision(decision, phase)
	}
	return decision, err
}

// handleCancellation saves the steps that are done, so that a caller with short deadlines still makes progress.
// callErr is the error of the interrupted call.
func (r *runner) handleCancellation(ctx context.Context, callErr error) stepResult {
	if r.dirty == dirtyProgress {
		saveCtx, cancel := syncutil.WithGracePeriod(ctx, shutdownGracePeriod)
		defer cancel()
		if err := r.save(saveCtx); err != nil {
			return r.newErrorResult(err)
		}
	}
	return r.newErrorResult(r.newPausedError(ctx, callErr))
}

func (r *runner) buildState() State {
	rec, now := r.record, r.now()
	s := State{
		Now: now, Started: rec.Started, Pipeline: r.pipeline.Name, RunID: rec.ID, Phase: rec.Phase,
		Planning: r.mode == modePlan, Attempts: slices.Clip(rec.currentStep().Attempts),
		steps: rec.Steps, stepIndexes: rec.stepIndexes, approved: rec.Approved,
		unadjustedStart: rec.Started, resumed: rec.Resumed, gaps: rec.Gaps,
	}
	if !s.Planning {
		s.Started, s.round = now.Add(-measureElapsed(rec.Started, now, rec.Gaps)), &r.round
	}
	return s
}

func (r *runner) currentStep() Step { return r.pipeline.Steps[r.record.StepIndex] }

// currentStepName returns "" if the record is not loaded or the run has ended, as does currentStepDisplayName.
func (r *runner) currentStepName() string {
	if r.record == nil || r.record.Phase.Ended() {
		return ""
	}
	return r.record.currentStep().Name
}

func (r *runner) currentStepDisplayName() string {
	if r.record == nil {
		return ""
	}
	return r.record.getDisplayName(r.currentStepName())
}

func (r *runner) currentTimeout() time.Duration {
	return cmp.Or(getOwnTimeout(r.currentStep()), r.pipeline.StepTimeout, defaultStepTimeout)
}
