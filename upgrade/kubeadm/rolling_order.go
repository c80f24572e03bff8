package kubeadm

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// orderStep decides the order of the control-plane nodes, with etcd's leader last. It saves the order in its memo,
// because the leadership moves during the rollout.
type orderStep struct {
	rolling Rolling
	name    string
	// isSkipped, if set, reports whether no node is to be visited. The step is then done with skipMessage.
	isSkipped   func(context.Context) (bool, error)
	skipMessage string
}

func (o orderStep) Name() string { return o.name }

func (o orderStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	names, err := o.loadNames(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if s.Returned(orderAction) || s.Planning {
		return upgrade.Done("%s", cmp.Or(strings.Join(names, ", "), o.skipMessage)), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: orderAction, Summary: "record the order", Memo: map[string]string{orderKey: strings.Join(names, " ")}, Repeatable: true,
	}), nil
}

// loadNames returns the node names that the step has saved or, before that, the order for etcd's current leader.
func (o orderStep) loadNames(ctx context.Context, s upgrade.State) ([]string, error) {
	if saved, ok := s.ForStep(o.name).Attempt(orderAction); ok {
		return strings.Fields(saved.Memo[orderKey]), nil
	}
	return observeCached(o.rolling.cache, s, o.name, 0, func() ([]string, error) {
		if o.isSkipped != nil {
			if isSkipped, err := o.isSkipped(ctx); isSkipped || err != nil {
				return nil, err
			}
		}
		health, err := o.rolling.observeHealthyEtcd(ctx)
		if err != nil {
			return nil, err
		}
		names := listNames(o.rolling.ControlPlanes)
		leader, _ := health.Member(health.Leader) // kubeadm names each member after its node.
		if index := slices.Index(names, leader.Name); index >= 0 {
			names = append(slices.Delete(names, index, index+1), leader.Name)
		}
		return names, nil
	})
}

// listMachines returns the control-plane machines in the order of [orderStep.loadNames].
func (o orderStep) listMachines(ctx context.Context, s upgrade.State) ([]Machine, error) {
	names, err := o.loadNames(ctx, s)
	if err != nil || len(names) == 0 {
		return nil, err
	}
	r := o.rolling
	machines := make([]Machine, len(r.ControlPlanes))
	for _, m := range r.ControlPlanes {
		index := slices.Index(names, m.Name)
		if index < 0 || len(names) != len(machines) {
			return nil, upgrade.Errorf(upgrade.NeedsOperator, upgrade.ReasonJournalMismatch,
				"%s is %v, but the run started with %v", r.formatField("ControlPlanes"), listNames(r.ControlPlanes), names)
		}
		machines[index] = m
	}
	return machines, nil
}

// formatSlotName names an index in the order, as in "control plane 2/3".
func formatSlotName(prefix string, index, count int) string {
	return fmt.Sprintf("%s %d/%d", prefix, index+1, count)
}
