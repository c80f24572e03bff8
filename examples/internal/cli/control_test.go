package cli

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

func expectReason(t *testing.T, err error, reason upgrade.Reason, hint string) {
	t.Helper()
	if !errors.Is(err, reason) || !strings.Contains(upgrade.AsError(err).Hint, hint) {
		t.Fatalf("expected reason %s and a hint with %q, got %v", reason, hint, err)
	}
}

func TestControl_PauseApproveResumeSettleAbandon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path, calls := filepath.Join(t.TempDir(), "journal"), ""
		p := upgrade.Pipeline{Journal: upgrade.FileJournal(path)}
		for _, name := range []string{"a", "b", "c"} {
			p.Steps = append(p.Steps, upgrade.Func("call "+name, func(context.Context) error {
				if calls += name; name != "a" {
					return upgrade.Errorf(upgrade.NeedsOperator, "NoResponse", "no response")
				}
				return nil
			}))
		}
		run := func(c Control) error {
			c.approvalPatterns = []string{"call b"}
			return c.Run(t.Context(), p, false, false)
		}
		result := make(chan error)
		go func() { result <- run(Control{}) }()
		time.Sleep(time.Hour)
		for _, c := range []Control{{statusFormat: "json"}, {pause: true}, {approve: "call b"}} {
			if err := c.RunOnJournal(t.Context(), path, false); err != nil {
				t.Fatal(err)
			}
		}
		expectReason(t, <-result, upgrade.ReasonPauseRequested, "--resume")
		expectReason(t, run(Control{}), upgrade.ReasonPauseRequested, "--resume")
		expectReason(t, run(Control{resume: true}), "NoResponse", "")
		expectReason(t, run(Control{}), upgrade.ReasonOutcomeUnknown, "--settle")
		expectReason(t, run(Control{settle: "happened"}), "NoResponse", "")
		expectReason(t, new(Control).Run(t.Context(), p, false, false), upgrade.ReasonJournalMismatch, "--abandon-without-cleanup")
		if err := run(Control{abandon: true}); err != nil || calls != "abc" {
			t.Errorf("expected the calls abc and no error, got %s and %v", calls, err)
		}
	})
}

func TestControl_RejectsInvalidFlags(t *testing.T) {
	p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal)}
	for name, err := range map[string]error{
		"two operations":  (&Control{pause: true, skipCleanup: true}).RunOnJournal(t.Context(), "journal", false),
		"no journal":      (&Control{pause: true}).RunOnJournal(t.Context(), "", false),
		"unknown format":  (&Control{statusFormat: "yaml"}).RunOnJournal(t.Context(), "journal", false),
		"with a dry run":  (&Control{abandon: true}).Run(t.Context(), p, false, true),
		"unknown outcome": (&Control{settle: "yes"}).Run(t.Context(), p, false, false),
		"unknown step":    (&Control{approvalPatterns: []string{"typo"}}).Run(t.Context(), p, false, false),
	} {
		if _, ok := errors.AsType[usageError](err); !ok {
			t.Errorf("%s: expected a usage error, got %v", name, err)
		}
	}
}

func TestInsertGates_MatchesNameAndDisplayName(t *testing.T) {
	steps := []upgrade.Step{steputil.NewStep(steputil.StepSpec{Name: "look at s1", DisplayName: "inspect s1"})}
	for _, pattern := range []string{"look at", "inspect"} {
		if gated, err := insertGates(steps, []string{pattern}); err != nil || len(gated) != 2 || gated[0].Name() != "approve look at s1" {
			t.Errorf("insertGates(%q) = %v, %v, expected a gate before the step", pattern, gated, err)
		}
	}
}
