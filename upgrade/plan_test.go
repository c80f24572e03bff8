package upgrade_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

type previewerStep struct{ basicStep }

func (previewerStep) Preview(context.Context, upgrade.State) ([]upgrade.Action, error) {
	return []upgrade.Action{
		{Summary: "restart", Outage: "the API is unavailable", Timeout: time.Hour, Diff: "-password=hunter2\n+port=2\n"},
	}, nil
}

func TestPlan_MarksActionsAndChangesNothing(t *testing.T) {
	f, directory := newFixture(), t.TempDir()
	f.switches["a"] = true
	plan, err := upgrade.Pipeline{
		Journal: upgrade.FileJournal(filepath.Join(directory, "state", "j")),
		Steps: []upgrade.Step{
			f.undoableStep("a"), f.irreversibleStep(), previewerStep{newWaitingStep()}, newFailingStep(upgrade.Invalid),
		},
	}.Plan(t.Context())
	if files, _ := os.ReadDir(directory); err != nil || len(files) > 0 || len(f.changes) > 0 {
		t.Errorf("expected no error, file or change, got %v, %v and %v", err, files, f.changes)
	}
	expectEqual(t, "plan", `1. irreversible
   - +irreversible [POINT OF NO RETURN]
2. waiting (provisional)
   - restart [may take up to 1h0m0s] [OUTAGE: the API is unavailable]
       -password=***
       +port=2
3. failing (provisional)
   Test: injected error`, plan.String())
}

func TestPlan_StringKeepsWarningsAndOmitsRepetitions(t *testing.T) {
	expectEqual(t, "plan", "1. check\n   nothing to do: passed; warning: old\n2. first\n   Test: rejected",
		upgrade.Plan{Phase: upgrade.PhaseRunning, Steps: []upgrade.PlannedStep{
			{Name: "check", Done: true, Message: "passed; warning: old"},
			{Name: "first", Reason: reasonTest, Message: "rejected"},
			{Name: "second", Reason: reasonTest, Message: "rejected", Provisional: true},
		}}.String())
	expectEqual(t, "plan with nothing to do", "There is nothing to do.", upgrade.Plan{
		Phase: upgrade.PhaseRunning, Steps: []upgrade.PlannedStep{{Name: "idle", Done: true}},
	}.String())
}

func TestPlan_ReturnsErrorOfFirstPendingStep(t *testing.T) {
	_, err := upgrade.Pipeline{Steps: []upgrade.Step{newFailingStep(upgrade.Invalid)}}.Plan(t.Context())
	expectError(t, err, upgrade.Invalid, reasonTest)
}

func TestPlan_StringClaimsNoResultAfterValidationError(t *testing.T) {
	plan, err := upgrade.Pipeline{Steps: []upgrade.Step{upgrade.Reject(upgrade.BadInput("To is required"))}}.Plan(t.Context())
	expectError(t, err, upgrade.Invalid, upgrade.ReasonBadInput)
	expectEqual(t, "plan", "No step was planned.", plan.String())
}

func TestPipeline_PlanIgnoresEndedRunOfAnotherPipeline(t *testing.T) {
	journal := new(upgrade.MemoryJournal)
	step := upgrade.Func("call", func(context.Context) error { return nil })
	if err := (upgrade.Pipeline{Name: "first", Steps: []upgrade.Step{step}, Journal: journal}).Run(t.Context()); err != nil {
		t.Fatal(err)
	}
	plan, err := upgrade.Pipeline{Name: "second", Steps: []upgrade.Step{step}, Journal: journal}.Plan(t.Context())
	if err != nil || len(plan.Steps) != 1 {
		t.Errorf("expected a plan of one step, got %v and error %v", plan, err)
	}
}
