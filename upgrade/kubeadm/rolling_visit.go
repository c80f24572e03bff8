package kubeadm

import (
	"context"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// visitUndoTimeout bounds the rollback, and the cleanup, of one visit.
const visitUndoTimeout = 30 * time.Minute

// visitResolver returns the steps of one visit to a node or a batch. A non-empty nodeName prefixes their messages.
type visitResolver func(ctx context.Context, s upgrade.State) (steps []upgrade.Step, nodeName string, err error)

// newVisitStep returns a deferred step that waits for the window, and then runs the resolved steps as the only branch
// of a Together. They therefore keep their names, and can read each other's memos with [upgrade.State.ForStep].
// The step has no timeout, because of the window. Each resolved step has its own.
func (r Rolling) newVisitStep(name string, resolveSteps visitResolver) upgrade.Step {
	resolve := stepResolver(func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
		steps, nodeName, err := resolveSteps(ctx, s)
		if len(steps) == 0 {
			return nil, nodeName, err
		}
		lane := append([]upgrade.Step{r.Window.newStep(windowStepName)}, addDefaultTimeouts(steps)...)
		return upgrade.Together{Title: name, Lanes: [][]upgrade.Step{lane}}, nodeName, err
	})
	return steputil.NewStep(steputil.StepSpec{
		Name: name, Timeout: upgrade.NoTimeout, ObserveTimeout: inspectionTimeout, Preview: resolve.callPreview,
		Undo: limitDuration(resolve.callUndo), Cleanup: limitDuration(resolve.callCleanup),
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			// The first attempt saves the branch's position after the window step. If the window closes before any
			// other action, as during a pause or a wait for another node, clearing that memo restarts the branch.
			if len(s.Attempts) == 1 && len(s.Attempts[0].Memo) > 0 && !r.Window.Contains(s.Now) {
				return upgrade.Do(upgrade.Action{ID: s.Attempts[0].ID, Summary: "postpone the node", Repeatable: true}), nil
			}
			return resolve.callNext(ctx, s)
		},
	})
}

// limitDuration stops for the operator if method is still waiting or failing after visitUndoTimeout.
func limitDuration(method upgrade.StepFunc) upgrade.StepFunc {
	return func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		decision, err := method(ctx, s)
		hasEnded := err == nil && (decision.IsDone() || decision.Verdict == upgrade.VerdictNoReturn)
		if hasEnded || s.Since(s.Started) <= visitUndoTimeout {
			return decision, err
		}
		status := decision.Message
		if err != nil {
			status = err.Error()
		}
		return upgrade.Decision{}, upgrade.Errorf(upgrade.NeedsOperator, upgrade.ReasonDeadlineExceeded,
			"timed out after %s; last status: %s", visitUndoTimeout, status)
	}
}
