package upgrade_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

type displayedStep struct {
	undoableStep
	displayName string
}

func (d displayedStep) DisplayName() string { return d.displayName }

func TestDisplayNamer_ChangesTextButNotNames(t *testing.T) {
	f := newFixture()
	passThrough := func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
		return call(ctx, s)
	}
	p := newPipeline(
		displayedStep{undoableStep{basicStep: f.irreversibleStep()}, "First"},
		upgrade.WithTimeout(upgrade.Wrap(displayedStep{f.undoableStep("a: b"), "Second"}, passThrough), time.Hour),
		displayedStep{f.undoableStep("c"), ""},
		displayedStep{undoableStep{basicStep: newFailingStep(upgrade.Failed)}, "Last"},
	)
	var lastFailure upgrade.Event
	p.OnEvent = func(e upgrade.Event) {
		if e.Kind == upgrade.EventFailed {
			lastFailure = e
		}
	}
	plan, err := p.Plan(t.Context())
	testutil.NoError(t, err)
	expectEqual(t, "planned name", "a: b", plan.Steps[1].Name)
	expectEqual(t, "plan shows the display name", true, strings.Contains(plan.String(), "2. Second (provisional)"))

	err = p.Run(t.Context())
	const rollback = "undone: c: c is false\nundone: Second: a: b is false\n" +
		"past a point of no return: First: +irreversible\nnot undone: First"
	expectEqual(t, "error", "Last: injected error [Test]\n"+rollback, err.Error())
	left, status, stored := requireLeft(t, err), p.Tick(t.Context()), mustInspect(t, p.Journal)
	expectEqual(t, "Left.Kept", []string{"irreversible"}, left.Kept)
	expectEqual(t, "names", "failing failing failing failing",
		strings.Join([]string{left.Step, status.Step, stored.Step, lastFailure.Step}, " "))
	expectEqual(t, "Status.DisplayName", "Last", status.DisplayName)
	expectEqual(t, "event", "failed   Last: injected error", lastFailure.String())
	_, storedText, _ := strings.Cut(stored.String(), "\n")
	expectEqual(t, "RunStatus", "step 4 of 4: Last\nTest: injected error\n"+rollback, storedText)
}

func TestDisplayNamer_ChangeKeepsRunResumable(t *testing.T) {
	waiting := undoableStep{basicStep: newWaitingStep()}
	p := newPipeline(displayedStep{waiting, "Old"})
	tickUntil(t, p, reasonTest)
	p.Steps[0] = displayedStep{waiting, "New"}
	expectEqual(t, "Status.DisplayName", "New", tickUntil(t, p, reasonTest).DisplayName)
}

func TestTogether_ShowsDisplayNameInError(t *testing.T) {
	step := displayedStep{undoableStep{basicStep: newFailingStep(upgrade.Failed)}, "Shown"}
	err := upgrade.Run(t.Context(), newTogether([]upgrade.Step{step}))
	expectEqual(t, "error", "together: Shown: injected error [Test]", err.Error())
}
