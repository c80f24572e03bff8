package k3s

import (
	"cmp"
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/upgrade"
)

// DrainMode selects what happens to a machine's pods before its restart. A restart of the service does not stop them.
type DrainMode string

// The values of DrainMode.
const (
	// DrainAuto is DrainAlways, except that it is DrainNever in a cluster of one Node, where pods cannot move.
	DrainAuto DrainMode = ""
	// DrainAlways cordons the Node and evicts its pods.
	DrainAlways DrainMode = "drain"
	// DrainCordonOnly cordons the Node, and leaves its pods running.
	DrainCordonOnly DrainMode = "cordon"
	// DrainNever leaves the Node schedulable.
	DrainNever DrainMode = "none"
)

// noPodsSelector matches no pod.
const noPodsSelector = "cordon-only,!cordon-only"

// resolveDrainMode returns the mode of a machine that has a Node. It is never DrainAuto.
func (r *recipe) resolveDrainMode(ctx context.Context) (DrainMode, error) {
	if r.DrainMode != DrainAuto {
		return r.DrainMode, nil
	}
	nodes, err := r.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{Limit: 2})
	if err == nil && len(nodes.Items) == 1 {
		return DrainNever, nil
	}
	return DrainAlways, err
}

// loadDrainMode returns the mode in the machine's baseline or, in a plan, the one that it would record.
func (m machine) loadDrainMode(ctx context.Context, s upgrade.State) (DrainMode, error) {
	if baseline := m.loadBaseline(s); baseline != nil {
		return cmp.Or(DrainMode(baseline[memoDrainMode]), DrainAlways), nil
	}
	m, err := m.discover(ctx)
	if err != nil || !m.installation.HasNode() {
		return DrainNever, err
	}
	return m.resolveDrainMode(ctx)
}

func (m machine) newDrain(mode DrainMode) eviction.Drain {
	drain := eviction.Drain{Client: m.client, Node: m.Name, Owner: cordonOwner, Options: m.Drain}
	if mode == DrainCordonOnly {
		drain.Options = eviction.DrainOptions{PodSelector: noPodsSelector, SkipVolumeWait: true}
	}
	return drain
}

func (m machine) drainNode(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	mode, err := m.loadDrainMode(ctx, s)
	if err != nil || mode == DrainNever {
		return upgrade.Done("%s is not drained", m.Name), err
	}
	if mode == DrainCordonOnly && len(s.Attempts) > 0 { // The rest of a drain would set the condition Drained.
		node, err := m.client.CoreV1().Nodes().Get(ctx, m.Name, metav1.GetOptions{})
		if err != nil || node.Spec.Unschedulable {
			return upgrade.Done("node %s is cordoned", m.Name), err
		}
	}
	return m.newDrain(mode).Next(ctx, s)
}

func (m machine) previewDrain(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	mode, err := m.loadDrainMode(ctx, s)
	if err != nil || mode == DrainNever {
		return nil, err
	}
	return m.newDrain(mode).Preview(ctx, s)
}

func (m machine) undoDrain(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return m.newDrain(DrainAlways).Undo(ctx, s)
}

func (m machine) cleanUpDrain(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return m.newDrain(DrainAlways).Cleanup(ctx, s)
}
