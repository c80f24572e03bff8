package kubeadm

import (
	"cmp"
	"context"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// CheckEdits reports the local edits of the node's manifests, its kubelet configuration and the add-ons. A finding is
// critical if [Render] would reject the edit. CheckEdits changes nothing, and needs the node's apiserver.
// To defaults to the version of the node's kubeadm, and StateDir is not used.
func (n Node) CheckEdits(ctx context.Context) (upgrade.Findings, error) {
	info, dir, err := n.discoverNode(ctx)
	if err != nil {
		return nil, err
	}
	n.StateDir = planScratchParent
	requestedTarget := n.To // If it is zero, Config may name any version.
	if n.To.IsZero() {
		if n.To, err = n.queryKubeadmVersion(ctx); err != nil {
			return nil, err
		}
	}
	config, err := parseUpgradeConfig(n.Config, requestedTarget)
	if err := cmp.Or(n.validateFields(), err); err != nil {
		return nil, err
	}
	in, err := n.readInputs(ctx, info, dir, config)
	if err != nil {
		return nil, err
	}
	s := upgrade.State{Planning: true}
	targets, err := n.renderTargets(ctx, s, in, in.listPods())
	if err != nil {
		return nil, err
	}
	command := kubeadmUpgrade{cli: in.kubeadm, config: config, verb: in.verb, kubeconfig: adminKubeconfigPath}
	dryRun, err := n.dryRunKubeletConfig(ctx, s, command)
	return reportEdits(slices.Concat(targets.edits, dryRun.kubeletEdits)), err
}
