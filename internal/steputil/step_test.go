package steputil_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

func newDoneFunc(message string) upgrade.StepFunc {
	return func(context.Context, upgrade.State) (upgrade.Decision, error) {
		return upgrade.Done("%s", message), nil
	}
}

func TestNewStep_ImplementsOnlyConfiguredMethods(t *testing.T) {
	undo, cleanup := newDoneFunc("undo"), newDoneFunc("cleanup")
	for expected, spec := range map[string]steputil.StepSpec{
		"": {}, "undo": {Undo: undo}, "cleanup": {Cleanup: cleanup}, "undocleanup": {Undo: undo, Cleanup: cleanup},
	} {
		step, actual := steputil.NewStep(spec), ""
		if undoer, ok := step.(upgrade.Undoer); ok {
			decision, _ := undoer.Undo(t.Context(), upgrade.State{})
			actual += decision.Message
		}
		if cleaner, ok := step.(upgrade.Cleaner); ok {
			decision, _ := cleaner.Cleanup(t.Context(), upgrade.State{})
			actual += decision.Message
		}
		if actual != expected {
			t.Errorf("implemented methods = %q, expected %q", actual, expected)
		}
	}
}

func TestNewStep_AfterChange(t *testing.T) {
	invalid := upgrade.BadInput("error")
	next := func(context.Context, upgrade.State) (upgrade.Decision, error) {
		return upgrade.Do(upgrade.Action{Run: func(context.Context) error { return invalid }}), invalid
	}
	for afterChange, expected := range map[bool]upgrade.Class{false: upgrade.Invalid, true: upgrade.Failed} {
		step := steputil.NewStep(steputil.StepSpec{Next: next, AfterChange: afterChange})
		decision, nextErr := step.Next(t.Context(), upgrade.State{})
		nextClass, runClass := upgrade.ClassOf(nextErr), upgrade.ClassOf(decision.Action.Run(t.Context()))
		if nextClass != expected || runClass != expected {
			t.Errorf("AfterChange = %t: Next is %s and Run is %s, expected %s", afterChange, nextClass, runClass, expected)
		}
	}
}

func TestMergeFindings(t *testing.T) {
	const reason upgrade.Reason = "BudgetExhausted"
	done, checkErr := upgrade.Done("healthy"), errors.New("list failed")
	warning := upgrade.Findings{{Severity: upgrade.Warning, Reason: reason, Message: "slow"}}
	const expected = "healthy; warning: slow"
	if decision, err := steputil.MergeFindings(done, warning, nil); err != nil || !decision.IsDone() || decision.Message != expected {
		t.Errorf("MergeFindings() = %q, %v, expected %q", decision.Message, err, expected)
	}
	if _, err := steputil.MergeFindings(done, warning, checkErr); !errors.Is(err, checkErr) {
		t.Errorf("MergeFindings() = %v, expected %v", err, checkErr)
	}
	blocker := upgrade.Findings{{Severity: upgrade.Critical, Reason: reason, Message: "no disruptions"}}
	if _, err := steputil.MergeFindings(done, blocker, nil); !errors.Is(err, reason) {
		t.Errorf("MergeFindings() = %v, expected reason %s", err, reason)
	}
}
