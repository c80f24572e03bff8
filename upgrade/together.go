package upgrade

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
)

// maxBranchCount ensures that the positions of all branches fit in one memo.
const maxBranchCount = 500

// Together is a step that runs several branches concurrently, such as one for each node of a batch. A branch, or lane,
// is a sequence of steps. The branches observe and wait concurrently, but their actions run one at a time unless
// Concurrent is set. A panic in a branch is raised again in the goroutine that called the pipeline.
//
// Within a branch, steps follow the same rules as in a pipeline. The first failure stops every branch, and each is then
// undone as far as its own point of no return. With [State.ForStep], a step in a branch can read the steps before the
// Together and those inside it. Later steps cannot read the steps inside it.
type Together struct {
	// Title is the step's name. Include the targets of the branches.
	Title string
	// Lanes holds at most 500 branches. Step names must be unique across all of them.
	Lanes [][]Step
	// TimeLimit is the timeout of the whole step. Zero means [Pipeline.StepTimeout].
	// A [TimeoutProvider] in a branch also keeps its own timeout.
	TimeLimit time.Duration
	// Concurrent runs all actions that the branches propose in one observation concurrently, so a tick may run one for
	// each branch. The branches are observed again when all have returned, and a failure cancels none of them.
	// Set it only if no branch's precondition depends on another branch's action.
	Concurrent bool
	// Node, if set, is the node on which all branches work. See [NodeNamer].
	Node string
}

// Name implements [Step].
func (t Together) Name() string { return t.Title }

// NodeName implements [NodeNamer].
func (t Together) NodeName() string { return t.Node }

// Timeout implements [TimeoutProvider].
func (t Together) Timeout() time.Duration { return t.TimeLimit }

// ObserveTimeout implements [SlowObserver]. Branches often share a rate limit, so each adds two seconds, which is ten
// requests of a default Kubernetes client.
func (t Together) ObserveTimeout() time.Duration {
	return time.Duration(len(t.Lanes)) * 2 * time.Second
}

// Next implements [Step].
func (t Together) Next(ctx context.Context, s State) (Decision, error) {
	decision, err := t.decide(ctx, s, PhaseRunning)
	if !slices.ContainsFunc(s.Attempts, isChangeAttempt) {
		return decision, err
	}
	// A step that rejects its input cannot know that another branch has already changed something.
	if run := decision.Action.Run; run != nil {
		decision.Action.Run = func(ctx context.Context) error { return AfterChange(run(ctx)) }
	}
	return decision, AfterChange(err)
}

// Undo implements [Undoer].
func (t Together) Undo(ctx context.Context, s State) (Decision, error) {
	return t.decide(ctx, s, PhaseRollingBack)
}

// Cleanup implements [Cleaner].
func (t Together) Cleanup(ctx context.Context, s State) (Decision, error) {
	return t.decide(ctx, s, PhaseCleaningUp)
}

// CheckLock implements [LockHolder].
func (t Together) CheckLock(ctx context.Context, s State) error {
	scoped := t.buildScopedState(s)
	var errs []error
	for _, step := range slices.Concat(t.Lanes...) {
		stepState := scoped.ForStep(step.Name())
		if holder, ok := step.(LockHolder); ok && len(stepState.Attempts) > 0 {
			errs = append(errs, holder.CheckLock(ctx, stepState))
		}
	}
	return errors.Join(errs...)
}

// Preview implements [Previewer]. It lists the actions branch by branch.
func (t Together) Preview(ctx context.Context, s State) ([]Action, error) {
	if err := t.validate(); err != nil {
		return nil, err
	}
	scoped, positions := t.buildScopedState(s), t.loadPositions(s, PhaseRunning)
	actions, errs := make([][]Action, len(t.Lanes)), make([]error, len(t.Lanes))
	runConcurrently(len(t.Lanes), func(index int) {
		branch := t.Lanes[index]
		actions[index], errs[index] = previewSteps(ctx, scoped, branch[min(positions[index].doneCount, len(branch)):])
	})
	return slices.Concat(actions...), errors.Join(errs...)
}

// previewSteps lists the actions of steps, up to the first failed Preview. For a step that is not a [Previewer], it
// lists the action that Next proposes and ignores an error, which earlier steps may resolve.
func previewSteps(ctx context.Context, scoped State, steps []Step) (actions []Action, err error) {
	for _, step := range steps {
		stepState := scoped.ForStep(step.Name())
		if previewer, ok := findMethod[Previewer](step); ok {
			preview, err := previewer.Preview(ctx, stepState)
			if err != nil {
				return actions, wrapStepError(step, err)
			}
			actions = append(actions, preview...)
		} else if decision, err := step.Next(ctx, stepState); err == nil && decision.Verdict == VerdictDo {
			actions = append(actions, decision.Action)
		}
	}
	return actions, nil
}

// wrapStepError prefixes err with the display name of step.
func wrapStepError(step Step, err error) error {
	return fmt.Errorf("%s: %w", redact.FormatSubject(getDisplayName(step), err.Error()), err)
}

func (t Together) validate() error {
	if len(t.Lanes) > maxBranchCount {
		return BadInput("Together.Lanes must have at most %d elements, got %d", maxBranchCount, len(t.Lanes))
	}
	usedNames := map[string]bool{}
	for index, branch := range t.Lanes {
		if err := validateSteps(fmt.Sprintf("Together.Lanes[%d]", index), branch, usedNames); err != nil {
			return err
		}
	}
	return nil
}

// isChangeAttempt reports whether a is a forward action of a branch that may have changed something.
func isChangeAttempt(a Attempt) bool {
	return a.Memo[effectMemoKey] != "" && (a.Outcome != OutcomeNotApplied || a.Memo[earlierAttemptMemoKey] != "")
}

func isIrreversibleAttempt(a Attempt) bool {
	return isChangeAttempt(a) && a.Memo[effectMemoKey] == effectIrreversible
}

// buildScopedState returns s with a scope in which [State.ForStep] finds the steps of the branches. It assigns each of
// s.Attempts to the step in its ID's prefix, and removes that prefix.
func (t Together) buildScopedState(s State) State {
	scope := &attemptScope{parent: s.scope, attemptsByStep: map[string][]Attempt{}}
	namesByPrefix := map[string]string{}
	for _, step := range slices.Concat(t.Lanes...) {
		name := step.Name()
		scope.stepNames = append(scope.stepNames, name)
		scope.attemptsByStep[name], namesByPrefix[formatActionIDPrefix(step)] = nil, name
	}
	for _, attempt := range s.Attempts {
		quotedName, _ := strconv.QuotedPrefix(attempt.ID)
		if name, found := namesByPrefix[quotedName+" "]; found {
			attempt.ID = strings.TrimPrefix(attempt.ID, quotedName+" ")
			scope.attemptsByStep[name] = append(scope.attemptsByStep[name], attempt)
		}
	}
	s.scope, s.round = scope, nil
	return s
}
