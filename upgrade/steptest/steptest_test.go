package steptest_test

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// incrementStep increments a counter once. If it trusts the journal instead of observing the counter, a crash between
// the action and the save of its outcome makes it increment twice.
type incrementStep struct {
	counter       *int
	trustsJournal bool
}

func (incrementStep) Name() string { return "increment" }

func (a incrementStep) Next(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	last, _ := s.Attempt("increment")
	if a.trustsJournal && last.Outcome == upgrade.OutcomeReturned || !a.trustsJournal && *a.counter == 1 {
		return upgrade.Done(""), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: "increment", Repeatable: true, Run: func(context.Context) error { *a.counter++; return nil },
	}), nil
}

const trustsJournalVariable = "STEPTEST_TRUSTS_JOURNAL"

func TestRun_IncrementsOnce(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		counter := 0
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{incrementStep{&counter, os.Getenv(trustsJournalVariable) != ""}}
			},
			Done: func(t *testing.T) {
				if counter != 1 {
					t.Errorf("expected counter 1, got %d", counter)
				}
			},
		}
	})
}

func TestRun_DetectsStepThatIsNotCrashSafe(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestRun_IncrementsOnce$")
	cmd.Env = append(os.Environ(), trustsJournalVariable+"=1")
	output, err := cmd.CombinedOutput()
	for _, expected := range []string{
		"FAIL: TestRun_IncrementsOnce/crash_at_point_3", "FAIL: TestRun_IncrementsOnce/crash_everywhere",
		"expected counter 1, got 2",
	} {
		hasFailedCleanRun := strings.Contains(string(output), "FAIL: TestRun_IncrementsOnce/clean")
		if err == nil || !strings.Contains(string(output), expected) || hasFailedCleanRun {
			t.Fatalf("expected %q and a clean run that passes, got %v:\n%s", expected, err, output)
		}
	}
}
