package upgrade_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func mustInspect(t *testing.T, journal upgrade.Journal) upgrade.RunStatus {
	t.Helper()
	status, err := upgrade.Inspect(t.Context(), journal)
	testutil.NoError(t, err)
	return status
}

func newFileJournal(t *testing.T) upgrade.FileJournal {
	return upgrade.FileJournal(filepath.Join(t.TempDir(), "journal"))
}

// forEachJournal runs test in a synctest bubble for each kind of journal.
func forEachJournal(t *testing.T, test func(*testing.T, upgrade.Journal)) {
	t.Helper()
	for name, journal := range map[string]upgrade.Journal{
		"file": newFileJournal(t), "memory": new(upgrade.MemoryJournal), "no optional methods": basicJournal{
			Journal: new(upgrade.MemoryJournal),
		},
	} {
		runInBubble(t, name, func(t *testing.T) { test(t, journal) })
	}
}

func startRun(t *testing.T, p upgrade.Pipeline) <-chan error {
	result := make(chan error, 1)
	go func() { result <- p.Run(t.Context()) }()
	return result
}

// newSleepStep returns a step whose action takes one minute.
func newSleepStep(name string) upgrade.Step {
	return upgrade.Func(name, func(context.Context) error { time.Sleep(time.Minute); return nil })
}

func TestInspect_DuringRun(t *testing.T) {
	forEachJournal(t, func(t *testing.T, journal upgrade.Journal) {
		_, err := upgrade.Inspect(t.Context(), journal)
		expectError(t, err, upgrade.Invalid, upgrade.ReasonNoRun)
		result := startRun(t, upgrade.Pipeline{
			Name: "test", Journal: journal, Steps: []upgrade.Step{newSleepStep("sleep"), newWaitingStep()},
		})
		formatStatus := func() string {
			s := mustInspect(t, journal)
			return fmt.Sprint(s.Pipeline, "|", s.Phase, "|", s.StepNumber, "/", s.StepCount, "|", s.Step, "|", s.Reason,
				"|", s.Message)
		}
		time.Sleep(30 * time.Second)
		expectEqual(t, "status during the action", "test|Running|1/2|sleep|Progressing|sleep", formatStatus())
		time.Sleep(time.Minute)
		expectEqual(t, "status during the wait", "test|Running|2/2|waiting|Test|pod is not ready", formatStatus())
		expectError(t, <-result, upgrade.Failed, upgrade.ReasonDeadlineExceeded)
		expectEqual(t, "final status",
			"test|Failed|2/2|waiting|DeadlineExceeded|timed out after 10m0s; last status: pod is not ready [Test]",
			formatStatus())
	})
}

func TestPause_StopsAfterCurrentStepWithoutTimeout(t *testing.T) {
	forEachJournal(t, func(t *testing.T, journal upgrade.Journal) {
		f := newFixture()
		p := upgrade.Pipeline{
			Journal: journal, Steps: []upgrade.Step{f.lockStep(), newSleepStep("sleep"), f.undoableStep("a")},
		}
		result := startRun(t, p)
		time.Sleep(time.Second)
		testutil.NoError(t, upgrade.Pause(t.Context(), journal))
		expectError(t, <-result, upgrade.NeedsOperator, upgrade.ReasonPauseRequested)
		for range 5 {
			time.Sleep(time.Hour)
			expectError(t, p.Tick(t.Context()).Err, upgrade.NeedsOperator, upgrade.ReasonPauseRequested)
		}
		status := mustInspect(t, journal)
		expectEqual(t, "status", []any{"a", upgrade.ReasonPauseRequested, true}, []any{
			status.Step, status.Reason, status.IsPauseRequested,
		})
		f.expectChanges(t, "+lock")
		testutil.NoError(t, errors.Join(upgrade.Resume(t.Context(), journal), p.Run(t.Context())))
		f.expectChanges(t, "+lock +a -lock")
		expectError(t, upgrade.Pause(t.Context(), journal), upgrade.Invalid, upgrade.ReasonBadInput)
	})
}

// The edits race with the saves of a runner that holds the file's lock.
func TestPause_LosesNoSaveOfBusyRunner(t *testing.T) {
	journal, callCount := newFileJournal(t), 0
	p := upgrade.Pipeline{Journal: journal}
	for i := range 150 {
		p.Steps = append(p.Steps,
			upgrade.Func(fmt.Sprint("step ", i), func(context.Context) error { callCount++; return nil }))
	}
	testutil.NoError(t, p.Tick(t.Context()).Err)
	for {
		result := startRun(t, p)
		time.Sleep(10 * time.Millisecond)
		pauseErr := upgrade.Pause(t.Context(), journal)
		err := <-result
		if err == nil {
			break
		}
		if !errors.Is(err, upgrade.ReasonPauseRequested) || pauseErr != nil {
			t.Fatalf("expected a pause, got %v from Run and %v from Pause", err, pauseErr)
		}
		testutil.NoError(t, upgrade.Resume(t.Context(), journal))
	}
	expectEqual(t, "call count", len(p.Steps), callCount)
}

func TestApproval_WaitsWithoutTimeout(t *testing.T) {
	forEachJournal(t, func(t *testing.T, journal upgrade.Journal) {
		f := newFixture()
		result := startRun(t, upgrade.Pipeline{Journal: journal, StepTimeout: time.Minute, Steps: []upgrade.Step{
			upgrade.Approval("first"), f.undoableStep("a"),
			upgrade.Together{
				Title: "all", TimeLimit: upgrade.NoTimeout, Lanes: [][]upgrade.Step{
					{upgrade.Approval("second")}, {upgrade.Approval("third")},
				},
			},
		}})
		time.Sleep(time.Hour)
		expectError(t, upgrade.Approve(t.Context(), journal, "second"), upgrade.Invalid, upgrade.ReasonBadInput)
		for _, expected := range [][]string{{"first"}, {"second", "third"}, {"third"}} {
			status := mustInspect(t, journal)
			expectEqual(t, "status", []any{
				upgrade.ReasonApprovalRequired, expected,
			}, []any{status.Reason, status.Approvals})
			testutil.NoError(t, upgrade.Approve(t.Context(), journal, expected[0]))
			time.Sleep(time.Minute)
		}
		testutil.NoError(t, <-result)
		f.expectChanges(t, "+a")
	})
}

func TestAbort_DuringActionOfAnotherRunnerKeepsOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		p := newPipeline(f.undoableStep("a"), newSleepStep("sleep"), f.undoableStep("b"))
		result := startRun(t, p)
		time.Sleep(time.Second)
		testutil.NoError(t, p.Abort(t.Context()))
		expectError(t, p.Tick(t.Context()).Err, upgrade.Blocked, upgrade.ReasonActionInFlight)
		expectError(t, <-result, upgrade.Failed, upgrade.ReasonAborted)
		f.expectChanges(t, "+a -a")
	})
}

func TestAbandon_EndsRunWhoseStepsWereRenamed(t *testing.T) {
	forEachJournal(t, func(t *testing.T, journal upgrade.Journal) {
		f := newFixture()
		tickUntil(t, upgrade.Pipeline{
			Journal: journal, Steps: []upgrade.Step{f.lockStep(), f.undoableStep("a"), newWaitingStep()},
		}, reasonTest)
		renamed := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{f.undoableStep("b")}}
		expectError(t, renamed.Abort(t.Context()), upgrade.Invalid, upgrade.ReasonJournalMismatch)
		status, err := upgrade.Abandon(t.Context(), journal)
		testutil.NoError(t, err)
		expectEqual(t, "status", []any{
			upgrade.PhaseFailed, []string{"lock", "a"}, []string{"lock"},
		}, []any{status.Phase, status.Left.Kept, status.Left.NotCleaned})
		expectEqual(t, "stored status", status.String(), mustInspect(t, journal).String())
		testutil.NoError(t, errors.Join(renamed.ClearEnded(t.Context()), renamed.Run(t.Context())))
		f.expectChanges(t, "+lock +a +b")
	})
}

func TestPipeline_InvalidInputSavesNothing(t *testing.T) {
	for name, step := range map[string]upgrade.Step{
		"Reject": upgrade.Reject(errors.New("Old is required")), "Next": newFailingStep(upgrade.Invalid),
	} {
		t.Run(name, func(t *testing.T) {
			f, journal := newFixture(), new(faultyJournal)
			p := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{step}}
			expectEqual(t, "classes", []upgrade.Class{upgrade.Invalid, upgrade.Invalid},
				[]upgrade.Class{upgrade.ClassOf(p.Run(t.Context())), upgrade.ClassOf(p.Tick(t.Context()).Err)})
			expectEqual(t, "save count", 0, journal.saveCount)
			p.Steps = []upgrade.Step{f.undoableStep("a")}
			testutil.NoError(t, p.Run(t.Context()))
		})
	}
}

func TestReject_NamesInputWhileJournalHoldsRun(t *testing.T) {
	p, _ := startWaitingRun(t, newFixture())
	p.Steps = []upgrade.Step{upgrade.Reject(upgrade.BadInput("Old is required"))}
	expectError(t, p.Run(t.Context()), upgrade.Invalid, upgrade.ReasonBadInput)
}

func TestPipeline_RejectedRunAllowsAnotherPipeline(t *testing.T) {
	f, journal := newFixture(), new(upgrade.MemoryJournal)
	tickUntil(t, upgrade.Pipeline{
		Journal: journal, Steps: []upgrade.Step{basicStep{"failing", newWaitingStep().next}},
	}, reasonTest)
	expectError(t, upgrade.Pipeline{
		Journal: journal, Steps: []upgrade.Step{newFailingStep(upgrade.Invalid)},
	}.Run(t.Context()), upgrade.Invalid, reasonTest)
	testutil.NoError(t, upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{f.undoableStep("a")}}.Run(t.Context()))
}

func TestRun_ReleasesLockIfJournalIsDeleted(t *testing.T) {
	f, journal := newFixture(), newFileJournal(t)
	err := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{
		f.lockStep(), upgrade.Func("delete", func(context.Context) error {
			return os.Remove(string(journal))
		}), f.undoableStep("a"),
	}}.Run(t.Context())
	expectError(t, err, upgrade.NeedsOperator, upgrade.ReasonJournalDamaged)
	expectEqual(t, "error names the cause", true, strings.Contains(err.Error(), "deleted"))
	f.expectChanges(t, "+lock -lock")
}

func TestRun_PanicReachesCallerAndReleasesLock(t *testing.T) {
	for name, step := range map[string]upgrade.Step{
		"Next":   basicStep{"panic", func(context.Context, upgrade.State) (upgrade.Decision, error) { panic("test") }},
		"action": upgrade.Func("panic", func(context.Context) error { panic("test") }),
		"WakeOn": basicStep{
			"panic", returnAlways(upgrade.Wait(reasonTest, "").WakeOn(func(context.Context) error { panic("test") }), nil),
		},
	} {
		t.Run(name, func(t *testing.T) {
			forEachLayout(t, func(t *testing.T, applyLayout func(upgrade.Step) upgrade.Step) {
				f := newFixture()
				defer func() {
					expectEqual(t, "recovered value", any("test"), recover())
					f.expectChanges(t, "+lock -lock")
				}()
				t.Error(upgrade.Run(t.Context(), f.lockStep(), applyLayout(step)))
			})
		})
	}
}

func TestWrap_KeepsOptionalMethods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, phases, start := newFixture(), map[upgrade.Phase]bool{}, time.Now()
		wrap := func(step upgrade.Step) upgrade.Step {
			return upgrade.Wrap(step,
				func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
					phases[s.Phase] = true
					return call(ctx, s)
				})
		}
		err := upgrade.Run(t.Context(), wrap(f.lockStep()), wrap(basicStep{"b", f.newSetFunc("b", true)}),
			wrap(f.undoableStep("a")), wrap(upgrade.WithTimeout(newWaitingStep(), time.Hour)))
		f.expectChanges(t, "+lock +b +a -a -lock")
		expectEqual(t, "Left.Kept", []string{"b"}, requireLeft(t, err).Kept)
		expectEqual(t, "intercepted phases", 3, len(phases))
		expectEqual(t, "hours until the timeout", 1, int(time.Since(start).Hours()))
	})
}
