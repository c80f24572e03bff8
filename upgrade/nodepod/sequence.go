package nodepod

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// Sequence is the step that performs a [Run] on several nodes, one at a time, and stops at the first failure.
// It selects the nodes when it starts, so the pipeline's steps do not depend on the state of the cluster.
type Sequence struct {
	// Template is the Run for each node. Its Node must be empty, and its TimeLimit applies to the whole step.
	Template Run
	// ListNodes returns the names of the nodes, in order. Its first result that is not empty is saved in the journal.
	ListNodes func(ctx context.Context) ([]string, error)
}

// Name implements [upgrade.Step].
func (q Sequence) Name() string { return q.Template.Title }

// Timeout implements [upgrade.TimeoutProvider].
func (q Sequence) Timeout() time.Duration { return q.Template.Timeout() }

// Next implements [upgrade.Step].
func (q Sequence) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	nodes, err := q.loadNodes(ctx, s)
	switch {
	case err != nil || len(nodes) == 0:
		return upgrade.Done("not needed"), err
	case !s.Returned(actionRecordNodes):
		return upgrade.Do(upgrade.Action{
			ID: actionRecordNodes, Summary: "record the nodes: " + strings.Join(nodes, ", "),
			Memo: map[string]string{nodesKey: strings.Join(nodes, " ")}, Repeatable: true,
		}), nil
	}
	return q.callEach(ctx, s, nodes, Run.Next)
}

// Cleanup implements [upgrade.Cleaner]. See [Run.Cleanup].
func (q Sequence) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	saved, _ := s.Attempt(actionRecordNodes)
	return q.callEach(ctx, s, strings.Fields(saved.Memo[nodesKey]), Run.Cleanup)
}

// Preview implements [upgrade.Previewer].
func (q Sequence) Preview(ctx context.Context, s upgrade.State) (actions []upgrade.Action, err error) {
	nodes, err := q.loadNodes(ctx, s)
	for _, node := range nodes {
		if run := q.newRun(node); !run.hasSucceeded(s) {
			actions = append(actions, run.describeCreation())
		}
	}
	return actions, err
}

// loadNodes validates the fields, and returns the saved nodes or, before they are saved, the result of ListNodes.
func (q Sequence) loadNodes(ctx context.Context, s upgrade.State) ([]string, error) {
	switch {
	case q.ListNodes == nil:
		return nil, upgrade.BadInput("Sequence.ListNodes is required")
	case q.Template.Node != "":
		return nil, upgrade.BadInput("Sequence.Template.Node must be empty, got %q", q.Template.Node)
	}
	if err := q.Template.validateTemplate(); err != nil {
		return nil, err
	}
	if saved, ok := s.Attempt(actionRecordNodes); ok {
		return strings.Fields(saved.Memo[nodesKey]), nil
	}
	nodes, err := q.ListNodes(ctx)
	for _, node := range nodes {
		err = cmp.Or(err, kubeutil.ValidateNodeName(node))
	}
	return nodes, err
}

func (q Sequence) newRun(node string) Run {
	run := q.Template
	run.Node, run.actionPrefix = node, node+": "
	return run
}

// callEach returns the first result of method that is not Done.
func (q Sequence) callEach(
	ctx context.Context, s upgrade.State, nodes []string,
	method func(Run, context.Context, upgrade.State) (upgrade.Decision, error),
) (upgrade.Decision, error) {
	for _, node := range nodes {
		decision, err := method(q.newRun(node), ctx, s)
		if err != nil {
			return upgrade.Decision{}, fmt.Errorf("%s: %w", node, err)
		}
		if decision.Node = node; !decision.IsDone() {
			return decision, nil
		}
	}
	return upgrade.Done("done on %s", strings.Join(nodes, ", ")), nil
}
