package soak

import (
	"context"
	"errors"
	"io/fs"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// simulatedProcess stands for one process that runs the pipeline, from its start until it exits or is killed.
// It runs on its own goroutine, and accesses the executor's state only through callOnTestGoroutine.
type simulatedProcess struct {
	upgrade.FileJournal
	executor *executor
	cancel   context.CancelFunc
	killed   atomic.Bool
}

// runPipeline returns when the run ends or needs an operator, or when ctx is done.
func (p *simulatedProcess) runPipeline(ctx context.Context) error {
	for {
		pipeline := upgrade.Pipeline{Name: pipelineName, Journal: p, StepTimeout: p.executor.fixture.StepTimeout,
			OnEvent: p.executor.recordEvent}
		p.executor.callOnTestGoroutine(func() {
			for _, step := range p.executor.fixture.Steps() {
				p.executor.recordStepType(step)
				pipeline.Steps = append(pipeline.Steps, p.wrapStep(step))
			}
		})
		if !p.executor.byTick {
			return pipeline.Run(ctx)
		}
		status := pipeline.Tick(ctx)
		p.executor.checkStatus(status)
		if status.Phase.Ended() || ctx.Err() != nil || stopsRun(status.Err) && status.RequeueAfter > time.Second {
			return statusError(status, ctx.Err())
		}
		select {
		case <-ctx.Done():
		case <-time.After(min(status.RequeueAfter, 250*time.Millisecond)):
		}
	}
}

func statusError(status upgrade.Status, interrupted error) error {
	if status.Err == nil && !status.Phase.Ended() {
		return upgrade.Errorf(upgrade.Transient, upgrade.ReasonPaused, "%w", interrupted)
	}
	return status.Err
}

// stopsRun reports whether Pipeline.Run returns err instead of retrying.
func stopsRun(err error) bool {
	class := upgrade.ClassOf(err)
	return class == upgrade.Invalid || class == upgrade.Failed || class == upgrade.NeedsOperator
}

// isFinalResult reports whether err is the result of a run that has ended, and not a resumable stop.
func isFinalResult(err error) bool {
	_, hasLeft := errors.AsType[*upgrade.Left](err)
	return err == nil || hasLeft && stopsRun(err) && upgrade.ClassOf(err) != upgrade.NeedsOperator
}

// Save implements [upgrade.Journal].
func (p *simulatedProcess) Save(ctx context.Context, data []byte, revision string) (string, error) {
	p.executor.checkSecrets("the journal", string(data))
	if p.killed.Load() {
		return "", context.Canceled
	}
	if p.executor.savesToFail.Load() > 0 {
		p.executor.savesToFail.Add(-1)
		return "", &fs.PathError{Op: "write", Path: string(p.FileJournal), Err: syscall.ENOSPC}
	}
	return p.FileJournal.Save(ctx, data, revision)
}

// wrapStep returns step with fault injection around each of its actions.
func (p *simulatedProcess) wrapStep(step upgrade.Step) upgrade.Step {
	return upgrade.Wrap(step, func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
		d, err := call(ctx, s)
		return p.interceptAction(step.Name(), d), err
	})
}

func (p *simulatedProcess) interceptAction(step string, d upgrade.Decision) upgrade.Decision {
	action, executor := d.Action, p.executor
	if action.Run == nil {
		return d
	}
	d.Action.Run = func(ctx context.Context) (err error) {
		lost := true
		executor.callOnTestGoroutine(func() { lost = executor.beforeAction(step, action) })
		if lost || p.killed.Load() {
			return upgrade.Errorf(upgrade.Transient, "RequestLost", "the request was lost")
		}
		err = action.Run(ctx)
		executor.callOnTestGoroutine(func() { lost = executor.afterAction(step, action, err) })
		if lost {
			return upgrade.Errorf(upgrade.Transient, "ResponseLost", "the response was lost")
		}
		return err
	}
	return d
}
