package kubeadm

import (
	"context"

	"github.com/quorate-go/quorate/upgrade"
)

// This file names the node of each step, for events.

// withNodeName returns step with nodeName in all its decisions.
func withNodeName(step upgrade.Step, nodeName string) upgrade.Step {
	return upgrade.Wrap(step, func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
		decision, err := call(ctx, s)
		decision.Node = nodeName
		return decision, err
	})
}

// NodeName implements [upgrade.NodeNamer].
func (p Preflight) NodeName() string { return p.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (r Render) NodeName() string { return r.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (p PullImages) NodeName() string { return p.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (l Lock) NodeName() string { return l.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (p Snapshot) NodeName() string { return p.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (p Swap) NodeName() string { return p.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (c CheckEtcd) NodeName() string { return c.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (r RenewCertificates) NodeName() string { return r.Node.Name }

// NodeName implements [upgrade.NodeNamer].
func (f Finish) NodeName() string { return f.Node.Name }

func (d deregisterStep) NodeName() string { return d.node.Name }

func (r registerStep) NodeName() string { return r.node.Name }

func (w waitStaticPodsStep) NodeName() string { return w.node.Name }

func (r revertSwap) NodeName() string { return r.node.Name }

func (a checkAheadStep) NodeName() string { return a.node.Name }

func (i installKubeletStep) NodeName() string { return i.machine.Name }

func (e rescueStep) NodeName() string { return e.machine.Name }

func (w configureWorkerStep) NodeName() string { return w.machine.Name }
