package soak_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/upgrade"
)

// createFileStep creates a file, and removes it in a rollback.
type createFileStep string

func (f createFileStep) Name() string { return "make " + filepath.Base(string(f)) }

func (f createFileStep) exists() bool {
	_, err := os.Stat(string(f))
	return err == nil
}

func (f createFileStep) Next(context.Context, upgrade.State) (upgrade.Decision, error) {
	if f.exists() {
		return upgrade.Done("the file exists"), nil
	}
	return upgrade.Do(upgrade.Action{ID: "make", Summary: f.Name(),
		Run: func(context.Context) error { return os.WriteFile(string(f), nil, 0o600) }}), nil
}

func (f createFileStep) Undo(context.Context, upgrade.State) (upgrade.Decision, error) {
	if !f.exists() {
		return upgrade.Done("the file is removed"), nil
	}
	return upgrade.Do(upgrade.Action{ID: "remove", Summary: "remove the file",
		Run: func(context.Context) error { return os.Remove(string(f)) }}), nil
}

// TestSoak covers the steps of package upgrade itself.
func TestSoak(t *testing.T) {
	soak.Run(t, soak.Campaign{Name: "runner", Schedules: 300, DefaultSchedules: 20, Parallel: 10,
		Setup: func(t *testing.T, r *rand.Rand) soak.Fixture {
			dir, calls := t.TempDir(), 0
			lanes := make([][]upgrade.Step, 1+r.IntN(3))
			for i := range lanes {
				lanes[i] = []upgrade.Step{createFileStep(filepath.Join(dir, fmt.Sprint("a", i))),
					createFileStep(filepath.Join(dir, fmt.Sprint("b", i)))}
			}
			return soak.Fixture{
				Actions: 1 + 2*len(lanes),
				Steps: func() []upgrade.Step {
					return []upgrade.Step{
						upgrade.Func("count", func(context.Context) error { calls++; return nil }),
						upgrade.Together{Title: "make files", Lanes: lanes},
					}
				},
				CheckResult: func(t *testing.T, err error) {
					expectedCount := 2 * len(lanes)
					if errors.Is(err, upgrade.ReasonAborted) {
						expectedCount = 0
					}
					if files, _ := os.ReadDir(dir); len(files) != expectedCount {
						t.Errorf("%d files after %v, expected %d", len(files), err, expectedCount)
					}
					if calls > 1 || calls == 0 && err == nil {
						t.Errorf("the function was called %d times", calls)
					}
				},
			}
		}})
}

func TestGuards_MatchSource(t *testing.T) {
	root, err := testbin.Root()
	if err != nil {
		t.Fatal(err)
	}
	guards, err := soak.Guards()
	if err != nil {
		t.Fatal(err)
	}
	for _, g := range guards {
		if _, err := g.Mutate(root); err != nil {
			t.Error(err)
		}
	}
}
