package kubeadm

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// wrapInDrain puts steps between the drain and the uncordon of m, if the pass drains.
func (r Rolling) wrapInDrain(pass Pass, m Machine, steps []upgrade.Step) []upgrade.Step {
	if !pass.Drain {
		return steps
	}
	uncordon := eviction.Uncordon{Client: r.Client, Node: m.Name}
	drain := upgrade.Wrap(eviction.Drain{Client: r.Client, Node: m.Name, Options: r.Drain, TimeLimit: drainTimeout},
		func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
			if s.Phase == upgrade.PhaseCleaningUp && hasReturnedAction(s.ForStep(uncordon.Name())) {
				return upgrade.Done(""), nil
			}
			return call(ctx, s)
		})
	steps = slices.Concat([]upgrade.Step{drain}, steps)
	if !pass.verifiesReadiness {
		steps = append(steps, nodehealth.WaitReady{Client: r.Client, Node: m.Name, TimeLimit: kubeletReadyTimeout})
	}
	return append(steps, uncordon)
}

// newCheckDrainsStep returns the step that reports, before the first drain, what would block any drain of the pass.
func (r Rolling) newCheckDrainsStep(pass Pass) upgrade.Step {
	var names []string
	if pass.ControlPlane != nil {
		names = listNames(r.ControlPlanes)
	}
	if pass.Worker != nil {
		names = append(names, listNames(r.Workers)...)
	}
	return upgrade.Gate(addPrefix(pass.Name, checkDrainsStepName), func(ctx context.Context) (upgrade.Findings, error) {
		return eviction.CheckDrains(ctx, r.Client, names, r.Drain)
	})
}
