package manifests

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// Undo implements [upgrade.Undoer]. It does not overwrite a manifest that another writer has modified.
func (w Swap) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	const unchanged = "no manifest was changed"
	if !hasAttemptedStop(s) {
		return upgrade.Done(unchanged), nil
	}
	return withRuntime(w.Node, func(r runtimeClient) (upgrade.Decision, error) {
		v, err := w.observe(ctx, r, s)
		if err != nil {
			return upgrade.Decision{}, err
		}
		plan, d, err := v.planRollback(ctx)
		if err != nil || !d.IsDone() {
			return d, err
		}
		v.isRollback = true // Only now: planRollback reads and writes the records of the forward direction.
		if d, err := v.converge(ctx, plan.pods); err != nil || !d.IsDone() {
			return d, err
		}
		message := strings.Join(slices.Concat(plan.keepReasons, v.describeResults(plan.pods)), "; ")
		if len(plan.keepReasons) > 0 {
			return upgrade.NoReturn("%s", message), nil
		}
		return upgrade.Done("%s", cmp.Or(message, unchanged)), nil
	})
}

type rollbackPlan struct {
	// pods are rolled back, in the order of Swap.Pods.
	pods []*swapPod
	// keepReasons has one message for each pod that must not be rolled back.
	keepReasons []string
}

// planRollback selects the pods to roll back. The plan is valid only if the decision is Done.
//
// The result of Replacement.NoReturn depends on whether the pod has served, so a pod that is still starting first gets
// time to become healthy or fail. It cannot become healthy if a dependency has failed or is rolled back. Dependencies
// are therefore visited first, and the wait is skipped in that case.
func (v *swapView) planRollback(ctx context.Context) (plan rollbackPlan, d upgrade.Decision, err error) {
	dependencyFailed := false
	for _, p := range slices.Backward(v.pods) {
		_, restored := v.state.Attempt(undoPrefix + actionStart + p.Name)
		keepReason := ""
		switch {
		case p.onDisk == revisionForeign:
			keepReason = p.path + " was modified by another writer"
		case p.isRestartOnly() && p.onDisk == revisionTarget && len(plan.pods) == 0:
			continue // It needs another restart only if a dependency is rolled back.
		case p.onDisk == revisionOriginal && !restored:
			continue
		case p.onDisk == revisionTarget && p.NoReturn != nil:
			_, served := v.findAttempt(recordServed, p)
			if !served && !dependencyFailed && (len(plan.pods) == 0 || v.swap.Independent) {
				if d, err := v.verifyPod(ctx, p); err == nil || upgrade.ClassOf(err) == upgrade.Transient {
					return rollbackPlan{}, d, err
				}
				dependencyFailed = true
			}
			if keepReason, err = v.findKeepReason(ctx, p, served); err != nil {
				return rollbackPlan{}, d, err
			}
		}
		if keepReason != "" {
			plan.keepReasons = append(plan.keepReasons, keepReason)
		} else {
			plan.pods = slices.Insert(plan.pods, 0, p)
		}
	}
	return plan, upgrade.Done(""), nil
}

// findKeepReason calls p.NoReturn, and returns "" if p may be rolled back. If the call fails, only an unhealthy pod may.
func (v *swapView) findKeepReason(ctx context.Context, p *swapPod, served bool) (string, error) {
	reason, err := p.NoReturn(ctx, served)
	if err != nil {
		if unhealthy, _ := v.isUnhealthy(ctx, p); unhealthy {
			return "", nil
		}
	}
	if err != nil || reason == "" {
		return "", err
	}
	return fmt.Sprintf("%s stays on %s, because %s", p.Name, p.target.Images()[0], reason), nil
}

// isUnhealthy reports whether p is stopped or fails its probe. The probe must fail twice, because a dropped connection
// is indistinguishable from a process that does not respond.
func (v *swapView) isUnhealthy(ctx context.Context, p *swapPod) (bool, error) {
	live := p.liveSandboxes()
	for i := 0; i < 2 && len(live) > 0; i++ {
		if err := v.runtime.probePod(ctx, v.findSourceManifest(p, live[0]), live[0]); err == nil || isConnectionError(err) {
			return false, err
		}
	}
	return ctx.Err() == nil, ctx.Err()
}
