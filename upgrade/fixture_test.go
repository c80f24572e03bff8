package upgrade_test

import (
	stdcmp "cmp"
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/upgrade"
)

const reasonTest upgrade.Reason = "Test"

// fixture is a set of named switches on which steps work.
type fixture struct {
	switches map[string]bool
	// changes logs each action as "+NAME" or "-NAME".
	changes []string
}

func newFixture() *fixture { return &fixture{switches: map[string]bool{}} }

func (f *fixture) newSetAction(name string, value bool) upgrade.Action {
	id := "-" + name
	if value {
		id = "+" + name
	}
	return upgrade.Action{ID: id, Summary: id, Repeatable: true, Run: func(context.Context) error {
		f.switches[name], f.changes = value, append(f.changes, id)
		return nil
	}}
}

// decide returns Done if the named switch has value, and otherwise proposes to set it.
func (f *fixture) decide(name string, value bool) (upgrade.Decision, error) {
	if f.switches[name] == value {
		return upgrade.Done("%s is %v", name, value), nil
	}
	return upgrade.Do(f.newSetAction(name, value)), nil
}

func (f *fixture) newSetFunc(name string, value bool) upgrade.StepFunc {
	return func(context.Context, upgrade.State) (upgrade.Decision, error) { return f.decide(name, value) }
}

// undoableStep returns a step that sets the named switch, and clears it in Undo.
func (f *fixture) undoableStep(name string) undoableStep {
	return undoableStep{basicStep{name, f.newSetFunc(name, true)}, f.newSetFunc(name, false)}
}

// lockStep returns a step that sets the switch "lock", and clears it in Cleanup.
func (f *fixture) lockStep() cleanerStep {
	return cleanerStep{basicStep{"lock", f.newSetFunc("lock", true)}, f.newSetFunc("lock", false)}
}

// irreversibleStep returns a step whose action is a point of no return.
func (f *fixture) irreversibleStep() basicStep {
	return basicStep{"irreversible", func(context.Context, upgrade.State) (upgrade.Decision, error) {
		decision, err := f.decide("irreversible", true)
		decision.Action.PointOfNoReturn = true
		return decision, err
	}}
}

// expectChanges compares the log with expected, whose entries are separated by spaces.
func (f *fixture) expectChanges(t *testing.T, expected string) {
	t.Helper()
	expectEqual(t, "changes", expected, strings.Join(f.changes, " "))
}

// basicStep is a step without optional methods.
type basicStep struct {
	name string
	next upgrade.StepFunc
}

func (b basicStep) Name() string { return b.name }

func (b basicStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return b.next(ctx, s)
}

type undoableStep struct {
	basicStep
	undo upgrade.StepFunc
}

func (u undoableStep) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return u.undo(ctx, s)
}

type cleanerStep struct {
	basicStep
	cleanup upgrade.StepFunc
}

func (c cleanerStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return c.cleanup(ctx, s)
}

func returnAlways(decision upgrade.Decision, err error) upgrade.StepFunc {
	return func(context.Context, upgrade.State) (upgrade.Decision, error) { return decision, err }
}

func newFailingStep(class upgrade.Class) basicStep {
	return basicStep{"failing", returnAlways(upgrade.Decision{}, upgrade.Errorf(class, reasonTest, "injected error"))}
}

func newWaitingStep() basicStep {
	return basicStep{"waiting", returnAlways(upgrade.Wait(reasonTest, "pod is not ready"), nil)}
}

// newPipeline returns a pipeline with a journal in memory.
func newPipeline(steps ...upgrade.Step) upgrade.Pipeline {
	return upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: steps}
}

// faultyJournal counts saves, and fails those for which shouldFail returns true.
type faultyJournal struct {
	upgrade.MemoryJournal
	saveCount  int
	shouldFail func(saveNumber int) bool
	// err is the error of a failed save. The default is that of a full disk.
	err error
}

func (j *faultyJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	if j.saveCount++; j.shouldFail != nil && j.shouldFail(j.saveCount) {
		return "", stdcmp.Or(j.err, errors.New("no space left on device"))
	}
	return j.MemoryJournal.Save(ctx, data, revision)
}

// runInBubble runs test as a subtest, on the fake clock of a synctest bubble.
func runInBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// tickFor ticks once a second for duration, and returns the last status. Call it in a synctest bubble.
func tickFor(t *testing.T, p upgrade.Pipeline, duration time.Duration) (status upgrade.Status) {
	t.Helper()
	for range duration / time.Second {
		time.Sleep(time.Second)
		status = p.Tick(t.Context())
	}
	return status
}

// tickUntil ticks until the status has reason, and fails the test after 50 ticks.
func tickUntil(t *testing.T, p upgrade.Pipeline, reason upgrade.Reason) (status upgrade.Status) {
	t.Helper()
	for range 50 {
		if status = p.Tick(t.Context()); status.Reason == reason {
			return status
		}
	}
	t.Fatalf("expected reason %s, got status %+v", reason, status)
	return status
}

func expectEqual[T any](t *testing.T, description string, expected, actual T) {
	t.Helper()
	if diff := cmp.Diff(expected, actual); diff != "" {
		t.Errorf("%s (-expected +got):\n%s", description, diff)
	}
}

func expectError(t *testing.T, err error, class upgrade.Class, reason upgrade.Reason) {
	t.Helper()
	if upgrade.ClassOf(err) != class || !errors.Is(err, reason) {
		t.Fatalf("expected class %s and reason %s, got %q of class %q", class, reason, err, upgrade.ClassOf(err))
	}
}

func requireLeft(t *testing.T, err error) *upgrade.Left {
	t.Helper()
	left, ok := errors.AsType[*upgrade.Left](err)
	if !ok {
		t.Fatalf("expected an error with a Left, got %v", err)
	}
	return left
}
