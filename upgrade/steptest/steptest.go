// Package steptest crash-tests steps.
//
// It drives a pipeline with Tick, rebuilds the steps for every tick, and simulates a crash of the runner just before and
// just after each save. An action runs between two saves, so this also covers a crash just before and just after each
// action. When a run stops on an unknown outcome, steptest calls Settle with whether the action really ran.
package steptest

import (
	"fmt"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// World is a test fixture in its initial state: the steps under test, and the checks of the system that they change.
type World struct {
	// Steps builds the steps under test. It is called for every tick.
	Steps func() []upgrade.Step
	// Done checks the system after a successful run. It is required.
	Done func(t *testing.T)
	// Undone checks the system after a rollback. left reports whether the rollback stopped at a point of no return.
	// If Undone is nil, [Run] tests no rollback.
	Undone func(t *testing.T, left *upgrade.Left)
	// Invariant, if set, is called after every tick and every crash.
	Invariant func(t *testing.T)
	// Timeout bounds one scenario. The default is five minutes.
	Timeout time.Duration
}

// Run tests steps exhaustively, and calls setup for a new World in each scenario. The scenarios are a run without a
// crash, a run for each crash point, and [Forward]. If the World has Undone, Run repeats them with a rollback after the
// last step, and also aborts the run at each crash point.
func Run(t *testing.T, setup func(t *testing.T) World) {
	t.Helper()
	var forwardPointCount, totalPointCount int
	var hasUndone bool
	if !t.Run("clean", func(t *testing.T) {
		world := setup(t)
		forwardPointCount, hasUndone = runScenario(t, world, scenario{}), world.Undone != nil
	}) {
		return
	}
	runAtEachPoint := func(name string, firstPoint, lastPoint int, s scenario) {
		for s.crashPoint = firstPoint; s.crashPoint <= lastPoint; s.crashPoint++ {
			t.Run(fmt.Sprintf("%s at point %d", name, s.crashPoint), func(t *testing.T) { runScenario(t, setup(t), s) })
		}
	}
	runAtEachPoint("crash", 1, forwardPointCount, scenario{})
	t.Run("crash everywhere", func(t *testing.T) { Forward(t, setup(t)) })
	if !hasUndone {
		return
	}
	if !t.Run("rollback", func(t *testing.T) { totalPointCount = runScenario(t, setup(t), scenario{failsAtEnd: true}) }) {
		return
	}
	runAtEachPoint("crash in rollback", forwardPointCount+1, totalPointCount, scenario{failsAtEnd: true})
	// Point 1 precedes the first save, when the journal has no run to abort.
	runAtEachPoint("abort", 2, forwardPointCount, scenario{failsAtEnd: true, abortsAfterCrash: true})
	t.Run("crash everywhere in rollback", func(t *testing.T) { Rollback(t, setup(t)) })
}

// Forward runs the steps to success in one World, and crashes once at every crash point.
// Use it when a World is too expensive to set up for each point, as [Run] does.
func Forward(t *testing.T, world World) {
	t.Helper()
	runScenario(t, world, scenario{crashesEverywhere: true})
}

// Rollback is [Forward] with an added last step that fails, so that the crashes continue through the rollback.
func Rollback(t *testing.T, world World) {
	t.Helper()
	runScenario(t, world, scenario{crashesEverywhere: true, failsAtEnd: true})
}
