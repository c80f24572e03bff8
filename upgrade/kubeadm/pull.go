package kubeadm

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// PullImages is the step that pulls every image that the upgrade or its rollback needs, before any pod is stopped.
// If an image was missing during [Render], this step then checks that the target's binaries accept the new manifests.
type PullImages struct{ Node Node }

// Name implements [upgrade.Step].
func (p PullImages) Name() string { return p.Node.formatStepName(pullStepName) }

// Timeout implements [upgrade.TimeoutProvider].
func (PullImages) Timeout() time.Duration { return manifests.Pull{}.Timeout() }

// Next implements [upgrade.Step].
func (p PullImages) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return p.Node.withPlan(ctx, s, func(plan nodePlan) (upgrade.Decision, error) { return p.Node.pullImages(ctx, s, plan) })
}

// pullImages returns Done when the node has the plan's images, and their binaries accept the new manifests.
func (n Node) pullImages(ctx context.Context, s upgrade.State, plan nodePlan) (upgrade.Decision, error) {
	decision, err := n.newPullStep(plan).Next(ctx, s)
	if err != nil || !decision.IsDone() || plan.StartupChecked {
		return decision, err
	}
	return decision, n.checkStartup(ctx, s, plan)
}

func (n Node) newPullStep(plan nodePlan) manifests.Pull {
	return manifests.Pull{Node: n.staticPods(plan.Node), Images: plan.Images, NeverPull: plan.NeverPull}
}

// checkStartup checks that the target's binaries accept the flags and files of the new manifests and, in
// a reversible upgrade, that a revert would be safe and the old binaries accept them too.
func (n Node) checkStartup(ctx context.Context, s upgrade.State, plan nodePlan) error {
	var targets []manifests.Manifest
	uncommitted := map[string]manifests.Manifest{}
	for _, pod := range slices.Sorted(maps.Keys(plan.Changes)) {
		target, err := n.loadTargetManifest(ctx, s, plan, pod)
		if err != nil {
			return err
		}
		if targets = append(targets, target); isUncommitted(target) {
			uncommitted[pod] = target
		}
	}
	if err := n.checkReversibleFlags(uncommitted); err != nil {
		return err
	}
	if err := manifests.CheckStartup(ctx, n.staticPods(plan.Node), targets...); err != nil {
		return err
	}
	return n.checkRevertStartup(ctx, plan.Node, uncommitted)
}
