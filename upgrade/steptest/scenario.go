package steptest

import (
	"cmp"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultTimeout  = 5 * time.Minute
	maxTickInterval = 100 * time.Millisecond

	reasonInjected upgrade.Reason = "InjectedFailure"
)

// scenario selects the faults of one run.
type scenario struct {
	// crashPoint is the point, counted from 1, at which the runner crashes. Zero means none.
	crashPoint        int
	crashesEverywhere bool
	// failsAtEnd appends a step that fails with reasonInjected.
	failsAtEnd       bool
	abortsAfterCrash bool
}

// runScenario ticks until the run ends, checks the result, and returns the number of crash points that it passed.
func runScenario(t *testing.T, world World, s scenario) int {
	t.Helper()
	switch {
	case world.Steps == nil:
		t.Fatal("steptest: World.Steps is required")
	case world.Done == nil:
		t.Fatal("steptest: World.Done is required")
	case s.failsAtEnd && world.Undone == nil:
		t.Fatal("steptest: World.Undone is required to test a rollback")
	}
	timeout := cmp.Or(world.Timeout, defaultTimeout)
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()

	journal := newCrashingJournal(s)
	var previousStatus upgrade.Status
	for {
		pipeline := buildPipeline(t.Name(), world, journal)
		journal.hasCrashed = false
		status := pipeline.Tick(ctx)
		if world.Invariant != nil {
			world.Invariant(t)
		}
		switch {
		case t.Failed():
			t.Fatalf("steptest: stopped at status %+v", status)
		case ctx.Err() != nil:
			t.Fatalf("steptest: the run did not end within World.Timeout of %s; last status: %+v", timeout, previousStatus)
		case !journal.hasCrashed && status.Phase.Ended():
			checkResult(t, world, s, status)
			return journal.pointCount
		}
		if err := prepareNextTick(ctx, pipeline, journal, status); err != nil {
			t.Fatalf("steptest: the run cannot continue from reason %s: %v", status.Reason, err)
		}
		previousStatus = status
	}
}

func buildPipeline(name string, world World, journal *crashingJournal) upgrade.Pipeline {
	pipeline := upgrade.Pipeline{Name: name, Journal: journal}
	for _, step := range world.Steps() {
		pipeline.Steps = append(pipeline.Steps, upgrade.Wrap(step, journal.trackAction))
	}
	if journal.scenario.failsAtEnd {
		fail := func(context.Context) (upgrade.Findings, error) {
			return nil, upgrade.Errorf(upgrade.Failed, reasonInjected, "failure injected by steptest")
		}
		pipeline.Steps = append(pipeline.Steps, upgrade.Gate("injected failure", fail))
	}
	return pipeline
}

// prepareNextTick makes the operator's call that status requires, or sleeps until the next tick is due.
// It returns status.Err if the run has stopped for a reason that the scenario did not cause.
func prepareNextTick(ctx context.Context, p upgrade.Pipeline, journal *crashingJournal, status upgrade.Status) error {
	p.Journal = &journal.MemoryJournal // The operator's saves are not crash points.
	switch class := upgrade.ClassOf(status.Err); {
	case journal.hasCrashed && journal.scenario.abortsAfterCrash:
		if err := p.Abort(ctx); !errors.Is(err, upgrade.ReasonTooLate) {
			return err
		}
	case journal.hasCrashed:
	case status.Reason == upgrade.ReasonOutcomeUnknown:
		hasRun, err := journal.hasUnknownActionRun(ctx)
		if err != nil {
			return err
		}
		return p.Settle(ctx, hasRun)
	case status.Reason == reasonInjected && class == upgrade.NeedsOperator: // The run is past a forward-only action.
		return p.Abandon(ctx)
	case class == upgrade.NeedsOperator, class == upgrade.Invalid && status.Phase == upgrade.PhaseRunning:
		return status.Err
	default:
		time.Sleep(min(status.RequeueAfter, maxTickInterval))
	}
	return nil
}

// checkResult checks the final status of a run, and calls World.Done or World.Undone.
func checkResult(t *testing.T, world World, s scenario, status upgrade.Status) {
	t.Helper()
	if !s.failsAtEnd {
		if status.Err != nil {
			t.Fatalf("steptest: the run failed: %v", status.Err)
		}
		world.Done(t)
		return
	}
	left, ok := errors.AsType[*upgrade.Left](status.Err)
	if !ok || (status.Reason != reasonInjected && status.Reason != upgrade.ReasonAborted) {
		t.Fatalf("steptest: expected the run to end with the injected failure, got: %v", status.Err)
	}
	world.Undone(t, left)
}
