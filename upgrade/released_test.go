package upgrade_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/upgrade"
)

// settings is the state on which a setStep works.
type settings map[string]bool

func (s settings) expectKeys(t *testing.T, expected ...string) {
	t.Helper()
	if diff := cmp.Diff(expected, slices.Sorted(maps.Keys(s))); diff != "" {
		t.Errorf("settings (-expected +got):\n%s", diff)
	}
}

// setStep sets its key, and its Undo deletes the key.
type setStep struct {
	settings       settings
	key            string
	isIrreversible bool
	// attemptCount is how many attempts the step makes. The default is 1.
	attemptCount int
}

func (s setStep) Name() string { return "set " + s.key }

func (s setStep) Next(_ context.Context, state upgrade.State) (upgrade.Decision, error) {
	if last, _ := state.Attempt("set"); last.Count >= max(s.attemptCount, 1) {
		return upgrade.Done("set"), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: "set", Summary: s.Name(), Repeatable: true, PointOfNoReturn: s.isIrreversible,
		Run: func(context.Context) error {
			s.settings[s.key] = true
			return nil
		},
	}), nil
}

func (s setStep) Undo(_ context.Context, state upgrade.State) (upgrade.Decision, error) {
	if state.Returned("delete") {
		return upgrade.Done("deleted"), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: "delete", Summary: "delete " + s.key, Repeatable: true,
		Run: func(context.Context) error {
			delete(s.settings, s.key)
			return nil
		},
	}), nil
}

// blockedCleanupStep is a setStep whose Cleanup needs the operator.
type blockedCleanupStep struct{ setStep }

func (blockedCleanupStep) Cleanup(context.Context, upgrade.State) (upgrade.Decision, error) {
	return upgrade.Decision{}, upgrade.Errorf(upgrade.NeedsOperator, "CleanupFailed", "the cleanup failed")
}

func TestTogether_ResumeReleasedJournal(t *testing.T) {
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		s := settings{}
		journaltest.Interrupt(t, journaltest.Scenario{
			Fixture: "27a4e7f/together", Checkpoint: journaltest.Checkpoint{Action: `"set b3" set`},
			Steps: func() []upgrade.Step {
				return []upgrade.Step{upgrade.Together{Title: "both branches", Lanes: [][]upgrade.Step{
					{setStep{settings: s, key: "a1"}, setStep{settings: s, key: "a2", isIrreversible: true}},
					{
						setStep{
							settings: s, key: "b1", attemptCount: 2,
						}, setStep{settings: s, key: "b2"}, setStep{settings: s, key: "b3"},
						setStep{settings: s, key: "b4"},
					},
				}}}
			},
		}).End(outcome)
		s.expectKeys(t, journaltest.Select(outcome, []string{"a1", "a2"}, []string{"a1", "a2", "b1", "b2", "b3", "b4"})...)
	})
}

// The journal has the field inDoubt, without which Settle fails.
func TestPipeline_ResumeReleasedJournalWithUnknownOutcome(t *testing.T) {
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		s, callCount := settings{}, 0
		interrupted := journaltest.Interrupt(t, journaltest.Scenario{
			Fixture: "27a4e7f/unknown-outcome", Checkpoint: journaltest.Checkpoint{Reason: upgrade.ReasonOutcomeUnknown},
			Steps: func() []upgrade.Step {
				return []upgrade.Step{setStep{settings: s, key: "a"}, upgrade.Func("call once",
					func(context.Context) error {
						callCount++
						return upgrade.Errorf(upgrade.NeedsOperator, "ConnectionLost",
							"no response").On("server").WithHint("check the server")
					}), setStep{settings: s, key: "b"}}
			},
			Prepare: func(p upgrade.Pipeline) {
				if err := p.Run(t.Context()); !errors.Is(err, upgrade.Reason("ConnectionLost")) {
					t.Fatalf("expected reason ConnectionLost, got %v", err)
				}
			},
		})
		if err := interrupted.Pipeline.Settle(t.Context(), true); err != nil {
			t.Fatal(err)
		}
		interrupted.End(outcome)
		s.expectKeys(t, journaltest.Select(outcome, nil, []string{"a", "b"})...)
		if callCount != 1 {
			t.Errorf("expected 1 call of the function, got %d", callCount)
		}
	})
}

// The journal has the fields stuck and failure, and every field of left.
func TestPipeline_AbandonReleasedJournalWithBlockedCleanup(t *testing.T) {
	s := settings{}
	interrupted := journaltest.Interrupt(t, journaltest.Scenario{
		Fixture: "27a4e7f/stuck-cleanup", Checkpoint: journaltest.Checkpoint{Reason: "CleanupFailed"},
		Steps: func() []upgrade.Step {
			return []upgrade.Step{
				blockedCleanupStep{setStep{settings: s, key: "a"}}, blockedCleanupStep{
					setStep{settings: s, key: "b", isIrreversible: true},
				}, setStep{settings: s, key: "c"},
				upgrade.Func("fail", func(context.Context) error {
					return upgrade.Errorf(upgrade.Failed, upgrade.ReasonAborted, "aborted").Unapplied()
				}),
			}
		},
		Prepare: func(p upgrade.Pipeline) {
			if runErr, err := p.Run(t.Context()), p.Abandon(t.Context()); !errors.Is(runErr,
				upgrade.Reason("CleanupFailed")) || err != nil {
				t.Fatalf("expected reason CleanupFailed from Run and nil from Abandon, got %v and %v", runErr, err)
			}
		},
	})
	if err := interrupted.Pipeline.Abandon(t.Context()); err != nil {
		t.Fatal(err)
	}
	interrupted.End(journaltest.RolledBack)
	left := interrupted.Left
	expected := []any{
		"fail", []string{"set c: deleted"}, "set b: set b", []string{"set a", "set b"}, []string{"set b", "set a"},
	}
	if diff := cmp.Diff(expected, []any{left.Step, left.Undone, left.NoReturn, left.Kept, left.NotCleaned}); diff != "" {
		t.Errorf("Left (-expected +got):\n%s", diff)
	}
	s.expectKeys(t, "a", "b")
}
