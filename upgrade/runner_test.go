package upgrade_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestRun_HandlesErrorByClass(t *testing.T) {
	for class, expected := range map[upgrade.Class]string{
		upgrade.Invalid:       "+lock +a +b -b -a -lock",
		upgrade.Failed:        "+lock +a +b -b -a -lock",
		upgrade.NeedsOperator: "+lock +a +b",
	} {
		t.Run(string(class), func(t *testing.T) {
			f := newFixture()
			expectError(t, upgrade.Run(t.Context(), f.lockStep(), f.undoableStep("a"), f.undoableStep("b"),
				newFailingStep(class)), class, reasonTest)
			f.expectChanges(t, expected)
		})
	}
}

func TestRun_RetriesTransientAndBlockedErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errs := []error{errors.New("connection refused"), upgrade.Errorf(upgrade.Blocked, reasonTest, "not now"), nil}
		err := upgrade.Run(t.Context(),
			basicStep{"flaky", func(context.Context, upgrade.State) (_ upgrade.Decision, err error) {
				err, errs = errs[0], errs[1:]
				return upgrade.Done(""), err
			}})
		testutil.NoError(t, err)
		expectEqual(t, "remaining result count", 0, len(errs))
	})
}

func TestRun_RollbackStopsAtPointOfNoReturn(t *testing.T) {
	f := newFixture()
	p := newPipeline(f.lockStep(), f.undoableStep("a"), f.irreversibleStep(), f.undoableStep("b"),
		newFailingStep(upgrade.Failed))
	first := p.Run(t.Context())
	f.expectChanges(t, "+lock +a +irreversible +b -b -lock")
	expectEqual(t, "error", "failing: injected error [Test]\nundone: b: b is false\n"+
		"past a point of no return: irreversible: +irreversible\nnot undone: a, irreversible", first.Error())
	expectEqual(t, "error from the journal", first.Error(), p.Run(t.Context()).Error())
	expectEqual(t, "Left.Kept", []string{"a", "irreversible"}, requireLeft(t, first).Kept)
}

func TestRun_UnappliedIrreversibleActionAllowsRollback(t *testing.T) {
	f := newFixture()
	action := upgrade.Action{ID: "irreversible", PointOfNoReturn: true, Run: func(context.Context) error {
		return upgrade.Errorf(upgrade.Failed, reasonTest, "rejected").Unapplied()
	}}
	rejected := basicStep{"irreversible", returnAlways(upgrade.Do(action), nil)}
	expectError(t, upgrade.Run(t.Context(), f.undoableStep("a"), rejected), upgrade.Failed, reasonTest)
	f.expectChanges(t, "+a -a")
}

func TestRun_UndoesFailedStep(t *testing.T) {
	f := newFixture()
	partial := f.undoableStep("a")
	partial.next = returnAlways(upgrade.Do(upgrade.Action{ID: "partial", Run: func(ctx context.Context) error {
		return errors.Join(f.newSetAction("a", true).Run(ctx),
			upgrade.Errorf(upgrade.Failed, reasonTest, "partially applied"))
	}}), nil)
	expectError(t, upgrade.Run(t.Context(), partial), upgrade.Failed, reasonTest)
	f.expectChanges(t, "+a -a")
}

func TestRun_FailedUndoKeepsLockAndResumes(t *testing.T) {
	f, isBroken := newFixture(), true
	a := f.undoableStep("a")
	a.undo = func(context.Context, upgrade.State) (upgrade.Decision, error) {
		if isBroken {
			return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, "SwitchLocked", "switch is read-only")
		}
		return f.decide("a", false)
	}
	p := newPipeline(f.lockStep(), a, newFailingStep(upgrade.Failed))
	err := p.Run(t.Context())
	expectError(t, err, upgrade.NeedsOperator, upgrade.ReasonUndoFailed)
	if !strings.Contains(err.Error(), "read-only") || !strings.Contains(err.Error(),
		"injected error") || !f.switches["lock"] {
		t.Errorf("expected both errors and a held lock, got %q and lock %t", err, f.switches["lock"])
	}
	isBroken = false
	expectError(t, p.Run(t.Context()), upgrade.Failed, reasonTest)
	f.expectChanges(t, "+lock +a -a -lock")
}

func TestTick_RunsNoActionWithoutSavedIntent(t *testing.T) {
	f := newFixture()
	p := upgrade.Pipeline{
		Steps: []upgrade.Step{f.undoableStep("a")}, Journal: &faultyJournal{shouldFail: func(int) bool { return true }},
	}
	status := p.Tick(t.Context())
	expectError(t, status.Err, upgrade.Transient, upgrade.ReasonJournalUnavailable)
	f.expectChanges(t, "")
}

func TestRun_TimesOutIfActionHasNoEffect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		callCount := 0
		p := upgrade.Pipeline{StepTimeout: 50 * time.Millisecond, Steps: []upgrade.Step{
			basicStep{
				"no effect", returnAlways(upgrade.Do(upgrade.Action{
					ID: "try", Summary: "try", Run: func(context.Context) error { callCount++; return nil },
				}), nil),
			},
		}}
		expectError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonDeadlineExceeded)
		if callCount > 1 {
			t.Errorf("expected at most 1 call of a non-repeatable action, got %d", callCount)
		}
	})
}

func TestTick_DoesNotCallDoneStepAgain(t *testing.T) {
	f := newFixture()
	p := newPipeline(f.undoableStep("a"), newWaitingStep())
	tickUntil(t, p, reasonTest)
	f.switches["a"] = false
	expectEqual(t, "current step", "waiting", p.Tick(t.Context()).Step)
	f.expectChanges(t, "+a")
}

func TestTick_RunsAtMostOneActionAndRequeues(t *testing.T) {
	f := newFixture()
	p := newPipeline(f.lockStep(), f.undoableStep("a"), f.undoableStep("b"), newFailingStep(upgrade.Failed))
	for tickCount := 1; ; tickCount++ {
		s := p.Tick(t.Context())
		if len(f.changes) > tickCount || s.Phase.Ended() == (s.RequeueAfter > 0) || s.Reason == "" {
			t.Fatalf("tick %d: unexpected status %+v after changes %v", tickCount, s, f.changes)
		}
		if s.Phase.Ended() {
			f.expectChanges(t, "+lock +a +b -b -a -lock")
			return
		}
	}
}

func TestTick_UnchangedWaitSavesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		journal := new(faultyJournal)
		p := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{newWaitingStep()}}
		first := p.Tick(t.Context())
		for range 20 {
			time.Sleep(10 * time.Second)
			expectEqual(t, "message", first.Message, p.Tick(t.Context()).Message)
		}
		expectEqual(t, "number of saves", 1, journal.saveCount)
	})
}

func TestTick_BacksOffFailingAction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		callCount := 0
		p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{
			basicStep{
				"call", returnAlways(upgrade.Do(upgrade.Action{
					ID: "call", Repeatable: true, Run: func(context.Context) error {
						callCount++
						return errors.New("connection refused")
					},
				}), nil),
			},
		}}
		for range 1000 {
			time.Sleep(10 * time.Millisecond)
			p.Tick(t.Context())
		}
		if callCount < 3 || callCount > 10 {
			t.Errorf("expected 3 to 10 calls in 10 seconds, got %d", callCount)
		}
	})
}

func TestTick_TimesOutFromSavedStartWithLastStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		p := upgrade.Pipeline{
			Journal: new(upgrade.MemoryJournal), StepTimeout: time.Minute, Steps: []upgrade.Step{
				f.undoableStep("a"), newWaitingStep(),
			},
		}
		tickUntil(t, p, reasonTest)
		expectEqual(t, "phase before the timeout", upgrade.PhaseRunning, tickFor(t, p, 59*time.Second).Phase)
		time.Sleep(2 * time.Second)
		s := tickUntil(t, p, upgrade.ReasonDeadlineExceeded)
		if !strings.Contains(s.Message, "pod is not ready") || f.switches["a"] {
			t.Errorf("expected the last status and a rollback, got message %q and changes %v", s.Message, f.changes)
		}
	})
}

func TestTick_ObservesOnceMoreBeforeTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), StepTimeout: time.Minute, Steps: []upgrade.Step{
			basicStep{"late", func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
				if s.Now.Equal(start) {
					return upgrade.Wait(reasonTest, ""), nil
				}
				return upgrade.Done(""), nil
			}},
		}}
		p.Tick(t.Context())
		time.Sleep(61 * time.Second)
		expectEqual(t, "phase", upgrade.PhaseSucceeded, p.Tick(t.Context()).Phase)
	})
}

func TestRun_CancellationPausesWithLastStatus(t *testing.T) {
	for journal, expected := range map[upgrade.Journal]string{
		new(upgrade.MemoryJournal): "+lock +a", nil: "+lock +a -lock",
	} {
		f := newFixture()
		ctx, cancel := context.WithCancel(t.Context())
		err := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{
			f.lockStep(), f.undoableStep("a"), newWaitingStep(),
		}, OnEvent: func(e upgrade.Event) {
			if e.Kind == upgrade.EventWaiting {
				cancel()
			}
		}}.Run(ctx)
		if !errors.Is(err, context.Canceled) || !errors.Is(err,
			reasonTest) || upgrade.AsError(err).Reason != upgrade.ReasonPaused {
			t.Errorf("expected reason Paused, wrapping context.Canceled and the last wait, got %v", err)
		}
		f.expectChanges(t, expected)
	}
}

func TestRun_CancelledActionStartsNoRollback(t *testing.T) {
	f := newFixture()
	ctx, cancel := context.WithCancel(t.Context())
	p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{
		f.undoableStep("a"), upgrade.Func("reboot", func(ctx context.Context) error { cancel(); return ctx.Err() }),
	}}
	expectError(t, p.Run(ctx), upgrade.Transient, upgrade.ReasonPaused)
	expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, upgrade.ReasonOutcomeUnknown)
	f.expectChanges(t, "+a")
}

func TestSettle_ResolvesUnknownOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for happened, expectedCallCount := range map[bool]int{true: 1, false: 2} {
			callCount := 0
			journal := &faultyJournal{
				shouldFail: func(save int) bool { return save == 2 }, err: context.Canceled,
			} // This simulates a crash.
			p := upgrade.Pipeline{
				Journal: journal, Steps: []upgrade.Step{
					upgrade.Func("reboot", func(context.Context) error { callCount++; return nil }),
				},
			}
			expectError(t, p.Settle(t.Context(), true), upgrade.Invalid, upgrade.ReasonNoRun)
			tickUntil(t, p, upgrade.ReasonOutcomeUnknown)
			saveCount := journal.saveCount
			for range 20 {
				time.Sleep(time.Minute)
				expectError(t, p.Tick(t.Context()).Err, upgrade.NeedsOperator, upgrade.ReasonOutcomeUnknown)
			}
			expectEqual(t, "save count while stopped", saveCount, journal.saveCount)
			testutil.NoError(t, errors.Join(p.Settle(t.Context(), happened), p.Run(t.Context())))
			expectEqual(t, fmt.Sprint("call count with happened = ", happened), expectedCallCount, callCount)
		}
	})
}

func TestWakeOn_IsCalledByRunOnly(t *testing.T) {
	isWoken := false
	step := basicStep{"watch", func(context.Context, upgrade.State) (upgrade.Decision, error) {
		if isWoken {
			return upgrade.Done(""), nil
		}
		return upgrade.Wait(reasonTest,
			"").After(time.Hour).WakeOn(func(context.Context) error { isWoken = true; return nil }), nil
	}}
	p := newPipeline(step)
	if p.Tick(t.Context()); isWoken {
		t.Fatal("Tick called the WakeOn function")
	}
	testutil.NoError(t, p.Run(t.Context()))
}

func TestTick_EnforcesActionTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := upgrade.Action{
			ID: "slow", Timeout: time.Millisecond, Run: func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
		}
		p := upgrade.Pipeline{
			Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{
				basicStep{"slow", returnAlways(upgrade.Do(slow), nil)},
			},
		}
		if err := p.Tick(t.Context()).Err; !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("expected context.DeadlineExceeded, got %v", err)
		}
	})
}

func TestPipeline_InvalidRollsBackOnce(t *testing.T) {
	f := newFixture()
	p := newPipeline(f.undoableStep("a"), newFailingStep(upgrade.Invalid))
	expectError(t, p.Run(t.Context()), upgrade.Invalid, reasonTest)
	f.expectChanges(t, "+a -a")
	f.switches["a"] = true
	testutil.NoError(t, p.Abort(t.Context()))
	expectError(t, p.Run(t.Context()), upgrade.Invalid, reasonTest)
	f.expectChanges(t, "+a -a")
}

func TestRun_RejectsInvalidStepsAndDecisions(t *testing.T) {
	f := newFixture()
	for name, steps := range map[string][]upgrade.Step{
		"nil step": {nil}, "empty name": {basicStep{}}, "duplicate name": {f.undoableStep("a"), f.undoableStep("a")},
		"nil function": {upgrade.Func("f", nil)}, "nil check": {upgrade.Gate("g", nil)},
	} {
		t.Run(name, func(t *testing.T) {
			expectError(t, upgrade.Run(t.Context(), steps...), upgrade.Invalid, upgrade.ReasonBadInput)
		})
	}
	for name, d := range map[string]upgrade.Decision{
		"zero": {}, "no ID": upgrade.Do(upgrade.Action{}), "no return in Next": upgrade.NoReturn(""),
		"oversized memo": upgrade.Do(upgrade.Action{ID: "a", Memo: map[string]string{"k": strings.Repeat("x", 1<<15)}}),
	} {
		t.Run(name, func(t *testing.T) {
			expectError(t, upgrade.Run(t.Context(), basicStep{"bad", returnAlways(d, nil)}), upgrade.Invalid,
				upgrade.ReasonBadStep)
		})
	}
	expectError(t, upgrade.Pipeline{}.Tick(t.Context()).Err, upgrade.Invalid, upgrade.ReasonBadInput)
	f.expectChanges(t, "")
}

func TestPipeline_GateAndFuncSurviveCrashes(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		f, callCount := newFixture(), 0
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{
					upgrade.Gate("gate", func(context.Context) (upgrade.Findings, error) { return nil, nil }),
					f.lockStep(), f.undoableStep("a"),
					upgrade.Func("once", func(context.Context) error { callCount++; return nil }), f.undoableStep("b"),
				}
			},
			Invariant: func(t *testing.T) {
				if callCount > 1 || f.switches["a"] && !f.switches["lock"] && !f.switches["b"] {
					t.Errorf("invariant violated: %d calls, changes %v", callCount, f.changes)
				}
			},
			Done: func(t *testing.T) {
				expectEqual(t, "switches", map[string]bool{"lock": false, "a": true, "b": true}, f.switches)
				expectEqual(t, "call count", 1, callCount)
			},
			Undone: func(t *testing.T, _ *upgrade.Left) {
				if f.switches["lock"] || f.switches["a"] || f.switches["b"] {
					t.Errorf("expected all switches off, got %v", f.switches)
				}
			},
		}
	})
}

func TestWakeOn_KeepsPollIntervalOfTick(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		withWakeFunc := basicStep{
			"watching", returnAlways(upgrade.Wait(reasonTest,
				"pod is not ready").WakeOn(func(context.Context) error { return nil }), nil),
		}
		getRequeueAfter := func(step upgrade.Step) time.Duration {
			return upgrade.Pipeline{
				Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{step},
			}.Tick(t.Context()).RequeueAfter
		}
		expectEqual(t, "interval", getRequeueAfter(newWaitingStep()), getRequeueAfter(withWakeFunc))
		expectEqual(t, "interval in a Together", getRequeueAfter(newWaitingStep()), getRequeueAfter(upgrade.Together{
			Title: "all", Lanes: [][]upgrade.Step{{withWakeFunc}},
		}))
	})
}
