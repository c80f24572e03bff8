// Package steputil holds the building blocks that the library's steps share: an adapter that builds a step from
// functions, actions that call a user's hook, and the errors of the cluster lock.
package steputil

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// PreviewFunc is the type of [upgrade.Previewer.Preview].
type PreviewFunc func(ctx context.Context, s upgrade.State) ([]upgrade.Action, error)

// NewStaticPreview returns a PreviewFunc that always returns action.
func NewStaticPreview(action upgrade.Action) PreviewFunc {
	return func(context.Context, upgrade.State) ([]upgrade.Action, error) { return []upgrade.Action{action}, nil }
}

// StepSpec defines a step by its functions. Only Name and Next are required.
type StepSpec struct {
	// Name is stored in the journal. DisplayName is shown to the operator, and defaults to Name.
	Name, DisplayName string
	// Node is the result of [upgrade.NodeNamer.NodeName].
	Node string
	// Timeout defaults to [upgrade.Pipeline.StepTimeout].
	Timeout time.Duration
	// ObserveTimeout bounds one call of a function below. The default and minimum is one minute.
	ObserveTimeout time.Duration

	Next, Undo, Cleanup upgrade.StepFunc
	Preview             PreviewFunc

	// AfterChange declares that the run may have changed the cluster before this step. [upgrade.AfterChange] is then
	// applied to the errors of Next and of its actions, so that none of them is reported as invalid input.
	AfterChange bool
}

// NewStep returns the step that spec defines. The step implements [upgrade.Undoer] only if spec.Undo is set, and
// [upgrade.Cleaner] only if spec.Cleanup is set: the runner reports what a failed run left behind by these interfaces.
func NewStep(spec StepSpec) upgrade.Step {
	step := funcStep{&spec}
	switch {
	case spec.Undo != nil && spec.Cleanup != nil:
		return undoCleanupStep{step, undoFunc(spec.Undo), cleanupFunc(spec.Cleanup)}
	case spec.Undo != nil:
		return undoStep{step, undoFunc(spec.Undo)}
	case spec.Cleanup != nil:
		return cleanupStep{step, cleanupFunc(spec.Cleanup)}
	}
	return step
}

type (
	funcStep struct{ spec *StepSpec }
	undoStep struct {
		funcStep
		undoFunc
	}
	cleanupStep struct {
		funcStep
		cleanupFunc
	}
	undoCleanupStep struct {
		funcStep
		undoFunc
		cleanupFunc
	}

	undoFunc    upgrade.StepFunc
	cleanupFunc upgrade.StepFunc
)

func (f funcStep) Name() string           { return f.spec.Name }
func (f funcStep) DisplayName() string    { return cmp.Or(f.spec.DisplayName, f.spec.Name) }
func (f funcStep) NodeName() string       { return f.spec.Node }
func (f funcStep) Timeout() time.Duration { return f.spec.Timeout }

func (f funcStep) ObserveTimeout() time.Duration { return f.spec.ObserveTimeout }

func (f funcStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	decision, err := f.spec.Next(ctx, s)
	if !f.spec.AfterChange {
		return decision, err
	}
	if run := decision.Action.Run; run != nil {
		decision.Action.Run = func(ctx context.Context) error { return upgrade.AfterChange(run(ctx)) }
	}
	return decision, upgrade.AfterChange(err)
}

func (f funcStep) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	if f.spec.Preview == nil {
		return nil, nil
	}
	return f.spec.Preview(ctx, s)
}

func (f undoFunc) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return f(ctx, s)
}

func (f cleanupFunc) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return f(ctx, s)
}

// MergeFindings adds the result of a further check to done, the decision of a preflight that has passed so far.
// It returns checkErr or the error of unhealthy findings. Otherwise it appends their warnings to done.Message.
func MergeFindings(done upgrade.Decision, findings upgrade.Findings, checkErr error) (upgrade.Decision, error) {
	withWarnings, err := findings.Decide()
	if err := cmp.Or(checkErr, err); err != nil {
		return upgrade.Decision{}, err
	}
	withoutWarnings, _ := upgrade.Findings{}.Decide()
	done.Message += strings.TrimPrefix(withWarnings.Message, withoutWarnings.Message)
	return done, nil
}
