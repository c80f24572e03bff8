package upgrade

import (
	"context"
	"errors"
	"time"
)

const (
	defaultStepTimeout = 10 * time.Minute
	// shutdownGracePeriod bounds what a run does after its context has ended: a last save or, without a journal, the
	// cleanup.
	shutdownGracePeriod = 2 * time.Second
	// emergencyCleanupTimeout bounds the cleanup of a run that cannot be resumed after a panic or the deletion of its
	// journal.
	emergencyCleanupTimeout = 30 * time.Second
)

// Pipeline is a sequence of steps and the journal that stores their progress.
// It holds no progress itself, so the caller may rebuild it for every call.
type Pipeline struct {
	// Name and the names of Steps identify the pipeline in its journal.
	Name  string
	Steps []Step
	// Journal makes the run resumable. Run and Plan work without one.
	Journal Journal
	// OnEvent receives progress events. It is never called concurrently. See [Log].
	OnEvent func(Event)
	// OnTelemetry receives the events of OnEvent, every poll of an unchanged wait, and [EventActed], [EventHalted] and
	// [EventEnded]. It is never called concurrently, and must not block. Package telemetry provides one.
	OnTelemetry func(Event)
	// StepTimeout is the timeout of a step that is not a [TimeoutProvider]. The default is 10 minutes. It excludes the
	// time before a Run resumes, and the two longest gaps in the polling of a step, such as a suspension of the process.
	StepTimeout time.Duration
}

// Run runs steps in order without a journal. See [Pipeline.Run].
func Run(ctx context.Context, steps ...Step) error {
	return Pipeline{Steps: steps}.Run(ctx)
}

// Run blocks until the run has ended or needs the operator. It resumes an unfinished run in the journal. If the
// journal's run has ended, it returns that run's result again; see [Pipeline.StartOrResume].
//
// When ctx ends, Run returns [ReasonPaused] and does not roll back. A run without a journal cannot be resumed, so it
// first spends up to two seconds on releasing its locks. Run also releases them if the journal is deleted, or if a step
// panics in a run without a journal.
func (p Pipeline) Run(ctx context.Context) error {
	isResumable := p.Journal != nil
	if !isResumable {
		p.Journal = new(MemoryJournal)
	}
	r, unlock, err := p.openRunner(ctx, modeRun)
	if err != nil {
		return err
	}
	defer unlock()
	hasReturned := false
	defer func() {
		if !hasReturned && !isResumable {
			_ = r.cleanUpWithoutJournal(ctx, Errorf(Failed, ReasonBadStep, "a step panicked"), emergencyCleanupTimeout)
		}
	}()
	err = r.runLoop(ctx)
	hasReturned = true
	switch {
	case errors.Is(err, errJournalDeleted):
		err = r.cleanUpWithoutJournal(ctx, err, emergencyCleanupTimeout)
	case !isResumable && errors.Is(err, ReasonPaused):
		err = r.cleanUpWithoutJournal(ctx, err, shutdownGracePeriod)
	}
	r.emitResult(err)
	return err
}

// StartOrResume is [Pipeline.ClearEnded] followed by [Pipeline.Run]: it resumes an unfinished run, and otherwise starts
// a new one. Use it in a program that should do its work each time that it is invoked.
func (p Pipeline) StartOrResume(ctx context.Context) error {
	if p.Journal != nil {
		if err := p.ClearEnded(ctx); err != nil {
			return err
		}
	}
	return p.Run(ctx)
}

// Tick advances the run without waiting for a step, and requires a journal. It runs at most one action, or one for each
// branch of a concurrent [Together], within the action's timeout. It sleeps only to retry the save of an outcome.
func (p Pipeline) Tick(ctx context.Context) Status {
	r, unlock, err := p.openRunner(ctx, modeTick)
	if err != nil {
		return new(runner).newErrorResult(err).Status
	}
	defer unlock()
	result := r.iterate(ctx)
	if result.Phase.Ended() || result.disposition == dispositionHalt {
		r.emitResult(result.Err)
	}
	r.cacheRecord()
	return result.Status
}

// openRunner validates p and locks its journal. It does not load the run.
func (p Pipeline) openRunner(ctx context.Context, mode runnerMode) (r *runner, unlock func(), err error) {
	if err := p.validate(); err != nil {
		return nil, nil, err
	}
	if p.Journal == nil {
		return nil, nil, BadInput("Pipeline.Journal is required")
	}
	if unlock, err = lockJournal(ctx, p.Journal); err != nil {
		return nil, nil, err
	}
	return newRunner(ctx, p, mode), unlock, nil
}

func (p Pipeline) validate() error {
	if p.StepTimeout < 0 {
		return BadInput("Pipeline.StepTimeout must not be negative, got %v", p.StepTimeout)
	}
	if p.matchesCachedRecord() {
		return nil
	}
	return validateSteps("Pipeline.Steps", p.Steps, make(map[string]bool, len(p.Steps)))
}

// validateSteps checks the steps in the named field, and adds their names to usedNames.
func validateSteps(field string, steps []Step, usedNames map[string]bool) error {
	for index, step := range steps {
		if step == nil {
			return BadInput("%s[%d] is nil", field, index)
		}
		if rejected, ok := unwrapStep(step).(rejectStep); ok {
			return rejected.err
		}
		name := step.Name()
		if name == "" {
			return BadInput("%s[%d] of type %T has an empty name", field, index, unwrapStep(step))
		}
		if usedNames[name] {
			return BadInput("%s[%d] has the duplicate name %q", field, index, name)
		}
		usedNames[name] = true
	}
	return nil
}
