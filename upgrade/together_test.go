package upgrade_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// switchSet is a set of named switches that concurrent branches can use.
type switchSet struct {
	mu sync.Mutex
	on map[string]bool
}

func newSwitchSet() *switchSet { return &switchSet{on: map[string]bool{}} }

func (s *switchSet) isOn(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.on[name]
}

func (s *switchSet) expectOn(t *testing.T, names ...string) {
	t.Helper()
	expected := map[string]bool{}
	for _, name := range names {
		expected[name] = true
	}
	if diff := cmp.Diff(expected, s.on); diff != "" {
		t.Errorf("switches (-expected +got):\n%s", diff)
	}
}

func (s *switchSet) decide(name string, on, isIrreversible bool) (upgrade.Decision, error) {
	if s.isOn(name) == on {
		return upgrade.Done("%s is %t", name, on), nil
	}
	// Every branch uses the same IDs.
	return upgrade.Do(upgrade.Action{
		ID: fmt.Sprint(on), Summary: "set " + name, Repeatable: true, PointOfNoReturn: isIrreversible,
		Run: func(context.Context) error {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.on[name] = on
			if !on {
				delete(s.on, name)
			}
			return nil
		},
	}), nil
}

// switchStep sets a switch once its dependency, if any, is on.
type switchStep struct {
	*switchSet
	name, dependency string
	isIrreversible   bool
	timeout          time.Duration
}

func (s switchStep) Name() string           { return s.name }
func (s switchStep) Timeout() time.Duration { return s.timeout }

func (s switchStep) Next(context.Context, upgrade.State) (upgrade.Decision, error) {
	if s.dependency != "" && !s.isOn(s.dependency) {
		return upgrade.Wait("Off", "%s is off", s.dependency), nil
	}
	return s.decide(s.name, true, s.isIrreversible)
}

func (s switchStep) Undo(context.Context, upgrade.State) (upgrade.Decision, error) {
	return s.decide(s.name, false, false)
}

// heldSwitchStep keeps a switch on until the run ends.
type heldSwitchStep struct {
	*switchSet
	name string
}

func (h heldSwitchStep) Name() string { return h.name }

func (h heldSwitchStep) Next(context.Context, upgrade.State) (upgrade.Decision, error) {
	return h.decide(h.name, true, false)
}

func (h heldSwitchStep) Cleanup(context.Context, upgrade.State) (upgrade.Decision, error) {
	return h.decide(h.name, false, false)
}

// stateFuncStep is a step whose Next needs no context.
type stateFuncStep struct {
	name string
	next func(upgrade.State) (upgrade.Decision, error)
}

func (f stateFuncStep) Name() string { return f.name }

func (f stateFuncStep) Next(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	return f.next(s)
}

func newTogether(branches ...[]upgrade.Step) upgrade.Together {
	return upgrade.Together{Title: "together", Lanes: branches}
}

func TestTogether_SurvivesCrashes(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		switches := newSwitchSet()
		return steptest.World{
			// Each branch waits for the other, so running them sequentially would deadlock.
			Steps: func() []upgrade.Step {
				return []upgrade.Step{newTogether(
					[]upgrade.Step{
						heldSwitchStep{switches, "held"}, switchStep{switchSet: switches, name: "a1"}, switchStep{
							switchSet: switches, name: "a2", dependency: "b1",
						},
					},
					[]upgrade.Step{
						switchStep{
							switchSet: switches, name: "b1", dependency: "a1",
						}, switchStep{switchSet: switches, name: "b2", dependency: "a2"},
					},
				)}
			},
			Done:   func(t *testing.T) { switches.expectOn(t, "a1", "a2", "b1", "b2") },
			Undone: func(t *testing.T, _ *upgrade.Left) { switches.expectOn(t) },
			Invariant: func(t *testing.T) {
				if switches.isOn("a2") && !switches.isOn("a1") || switches.isOn("b2") && !switches.isOn("b1") {
					t.Errorf("the steps of a branch ran out of order: %v", switches.on)
				}
			},
		}
	})
}

func TestTogether_UndoesEachBranchToItsPointOfNoReturn(t *testing.T) {
	for _, class := range []upgrade.Class{upgrade.Failed, upgrade.Invalid} {
		switches := newSwitchSet()
		failingStep := stateFuncStep{"failing", func(upgrade.State) (upgrade.Decision, error) {
			if !switches.isOn("a3") {
				return upgrade.Wait("Early", "not yet"), nil
			}
			return upgrade.Decision{}, upgrade.Errorf(class, "Broken", "injected error")
		}}
		err := upgrade.Run(t.Context(), switchStep{switchSet: switches, name: "before"}, newTogether(
			[]upgrade.Step{
				switchStep{switchSet: switches, name: "a1"}, switchStep{
					switchSet: switches, name: "a2", isIrreversible: true,
				}, switchStep{switchSet: switches, name: "a3", dependency: "b1"}, heldSwitchStep{switches, "late"},
			},
			[]upgrade.Step{switchStep{switchSet: switches, name: "b1"}, failingStep},
		))
		if !errors.Is(err, upgrade.Reason("Broken")) || !strings.Contains(requireLeft(t, err).NoReturn, "set a2") {
			t.Errorf("%s: expected reason Broken and a rollback that stops at a2, got %v", class, err)
		}
		switches.expectOn(t, "before", "a1", "a2")
	}
}

func TestTogether_SkipsDoneStepsAndSharesMemos(t *testing.T) {
	switches := newSwitchSet()
	// If this step were called after its branch has advanced, it would wait forever.
	once := stateFuncStep{"once", func(s upgrade.State) (upgrade.Decision, error) {
		if switches.isOn("after") {
			return upgrade.Wait("Again", "called after it was done"), nil
		}
		if _, ok := s.Attempt("memo"); !ok {
			return upgrade.Do(upgrade.Action{ID: "memo", Memo: map[string]string{"key": "value"}}), nil
		}
		return upgrade.Done(""), nil
	}}
	reader := stateFuncStep{"reads", func(s upgrade.State) (upgrade.Decision, error) {
		saved, _ := s.ForStep("once").Attempt("memo")
		if saved.Memo["key"] != "value" || len(s.Attempts) > 0 || len(s.ForStep("outside").Attempts) != 1 {
			return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, "Wrong", "unexpected state %+v", s)
		}
		return upgrade.Done(""), nil
	}}
	err := upgrade.Pipeline{StepTimeout: time.Minute, Steps: []upgrade.Step{
		switchStep{switchSet: switches, name: "outside"}, newTogether([]upgrade.Step{
			once, switchStep{switchSet: switches, name: "after"}, reader,
		}),
	}}.Run(t.Context())
	if err != nil {
		t.Error(err)
	}
}

func TestTogether_EnforcesTimeoutOfBranchStep(t *testing.T) {
	err := upgrade.Run(t.Context(), newTogether([]upgrade.Step{
		switchStep{switchSet: newSwitchSet(), name: "a", dependency: "never", timeout: time.Millisecond},
	}))
	if !errors.Is(err, upgrade.ReasonDeadlineExceeded) || !strings.Contains(err.Error(), "never is off") {
		t.Errorf("expected a timeout with the last status, got %v", err)
	}
}

func TestTogether_PlansEveryBranch(t *testing.T) {
	switches := newSwitchSet()
	plan, err := upgrade.Pipeline{Steps: []upgrade.Step{newTogether(
		[]upgrade.Step{
			switchStep{switchSet: switches, name: "a1"}, switchStep{switchSet: switches, name: "a2", isIrreversible: true},
		}, []upgrade.Step{switchStep{switchSet: switches, name: "b1"}},
	)}}.Plan(t.Context())
	if diff := cmp.Diff("1. together\n   - set a1\n   - set a2 [POINT OF NO RETURN]\n   - set b1",
		plan.String()); err != nil || diff != "" {
		t.Errorf("error %v; plan (-expected +got):\n%s", err, diff)
	}
	switches.expectOn(t)
}

func TestTogether_RejectsInvalidBranches(t *testing.T) {
	step := heldSwitchStep{newSwitchSet(), "duplicate"}
	for _, branches := range [][][]upgrade.Step{{{nil}}, {{step}, {step}}, make([][]upgrade.Step, 501)} {
		if err := upgrade.Run(t.Context(), newTogether(branches...)); !errors.Is(err, upgrade.ReasonBadInput) {
			t.Errorf("expected reason BadInput, got %v", err)
		}
	}
}
