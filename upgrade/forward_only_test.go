package upgrade_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// newForwardOnlyStep returns a step whose action does nothing but mark the run as forward-only.
func newForwardOnlyStep() basicStep {
	return basicStep{"commit", func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
		if _, ok := s.Attempt("commit"); ok {
			return upgrade.Done(""), nil
		}
		return upgrade.Do(upgrade.Action{ID: "commit", Summary: "commit", ForwardOnly: true}), nil
	}}
}

func TestForwardOnly_HaltsWithLockAndResumes(t *testing.T) {
	for _, class := range []upgrade.Class{upgrade.Invalid, upgrade.Failed} {
		f := newFixture()
		p := newPipeline(f.lockStep(), f.undoableStep("a"), newForwardOnlyStep(), newFailingStep(class))
		expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, reasonTest)
		expectError(t, p.Abort(t.Context()), upgrade.Invalid, upgrade.ReasonTooLate)
		f.expectChanges(t, "+lock +a")

		p.Steps[3] = basicStep{"failing", f.newSetFunc("b", true)}
		testutil.NoError(t, p.Run(t.Context()))
		f.expectChanges(t, "+lock +a +b -lock")
	}
}

func TestForwardOnly_HaltsAtEachTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := upgrade.Pipeline{
			Journal: new(upgrade.MemoryJournal), StepTimeout: time.Minute, Steps: []upgrade.Step{
				newForwardOnlyStep(), newWaitingStep(),
			},
		}
		for range 2 {
			tickUntil(t, p, reasonTest)
			expectEqual(t, "reason before the timeout", reasonTest, tickFor(t, p, 59*time.Second).Reason)
			time.Sleep(2 * time.Second)
			status := p.Tick(t.Context())
			expectError(t, status.Err, upgrade.NeedsOperator, upgrade.ReasonDeadlineExceeded)
			expectEqual(t, "phase", upgrade.PhaseRunning, status.Phase)
			expectEqual(t, "message names the action", true,
				strings.Contains(status.Message, `forward-only action "commit"`))
		}
	})
}

func TestAbandon_ReleasesLockWithoutRollback(t *testing.T) {
	f := newFixture()
	p := newPipeline(f.lockStep(), newForwardOnlyStep(), f.undoableStep("a"), newFailingStep(upgrade.Failed))
	expectError(t, p.Abandon(t.Context()), upgrade.Invalid, upgrade.ReasonNoRun)
	expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, reasonTest)
	testutil.NoError(t, p.Abandon(t.Context()))
	err := p.Run(t.Context())
	expectError(t, err, upgrade.Failed, upgrade.ReasonAborted)
	f.expectChanges(t, "+lock +a -lock")
	expectEqual(t, "Left.Kept", []string{"commit", "a"}, requireLeft(t, err).Kept)
}

func TestForwardOnly_SurvivesCrashes(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		f := newFixture()
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{f.lockStep(), f.undoableStep("a"), newForwardOnlyStep(), f.undoableStep("b")}
			},
			Done: func(t *testing.T) {
				expectEqual(t, "switches", map[string]bool{"lock": false, "a": true, "b": true}, f.switches)
			},
			Undone: func(t *testing.T, left *upgrade.Left) {
				committed := slices.Contains(left.Kept, "commit")
				expectEqual(t, "lock, a and b", []bool{false, committed, committed}, []bool{
					f.switches["lock"], f.switches["a"], f.switches["b"],
				})
			},
		}
	})
}

func TestAbort_SecondCallSavesNothing(t *testing.T) {
	f, journal := newFixture(), new(faultyJournal)
	p := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{f.undoableStep("a"), newWaitingStep()}}
	tickUntil(t, p, reasonTest)
	before := journal.saveCount
	testutil.NoError(t, errors.Join(p.Abort(t.Context()), p.Abort(t.Context())))
	expectEqual(t, "save count", before+1, journal.saveCount)
}

func TestTick_SavesDoneStepsOnceWhenCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	callCount, journal := 0, new(faultyJournal)
	done := func(context.Context, upgrade.State) (upgrade.Decision, error) {
		callCount++
		return upgrade.Done(""), nil
	}
	slow := func(context.Context, upgrade.State) (upgrade.Decision, error) { cancel(); return upgrade.Done(""), nil }
	p := upgrade.Pipeline{
		Journal: journal, Steps: []upgrade.Step{
			basicStep{"a", done}, basicStep{"b", done}, basicStep{"c", done}, basicStep{"slow", slow},
		},
	}
	expectEqual(t, "reason", upgrade.ReasonPaused, p.Tick(ctx).Reason)
	expectEqual(t, "phase", upgrade.PhaseSucceeded, p.Tick(t.Context()).Phase)
	expectEqual(t, "call count and save count", []int{3, 2}, []int{callCount, journal.saveCount})
}

func TestAbandon_SkipsOnlyBlockedCleanup(t *testing.T) {
	for name, cleanup := range map[string]upgrade.StepFunc{
		"fails": newFailingStep(upgrade.Failed).next, "times out": newWaitingStep().next,
	} {
		runInBubble(t, name, func(t *testing.T) {
			f := newFixture()
			p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{
				f.lockStep(), cleanerStep{basicStep{"stage", f.newSetFunc("a", true)}, cleanup},
			}}
			expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, upgrade.ReasonUndoFailed)
			testutil.NoError(t, errors.Join(p.Abandon(t.Context()), p.Abandon(t.Context())))
			err := p.Run(t.Context())
			expectError(t, err, upgrade.Failed, upgrade.ReasonAborted)
			f.expectChanges(t, "+lock +a -lock")
			expectEqual(t, "Left.NotCleaned", []string{"stage"}, requireLeft(t, err).NotCleaned)
		})
	}
}

func TestSettle_KeepsEarlierPointOfNoReturn(t *testing.T) {
	f := newFixture()
	twoActions := basicStep{"twice", func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		if !f.switches["irreversible"] {
			return f.irreversibleStep().next(ctx, s)
		}
		return upgrade.Do(upgrade.Action{
			ID: "second", PointOfNoReturn: true, Run: func(context.Context) error { return errors.New("no response") },
		}), nil
	}}
	p := newPipeline(f.undoableStep("a"), twoActions)
	expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, upgrade.ReasonOutcomeUnknown)
	testutil.NoError(t, errors.Join(p.Settle(t.Context(), false), p.Abort(t.Context())))
	expectError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
	f.expectChanges(t, "+a +irreversible")
}
