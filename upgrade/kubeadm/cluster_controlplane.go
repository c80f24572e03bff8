package kubeadm

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// newPrepareSteps returns the steps that render the manifests and pull the images on every control-plane node, and save
// one etcd snapshot. They stop no pod.
func (c Cluster) newPrepareSteps(allHops []Cluster) (steps []upgrade.Step) {
	for index := range c.ControlPlanes {
		steps = append(steps, c.newRenderStep(index, allHops))
	}
	for _, m := range c.ControlPlanes {
		pull := PullImages{c.newNode(m)}
		steps = append(steps, c.newDeferredStep("", pull, func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
			nodes, err := c.listOrderedNodes(ctx, s)
			if len(nodes) == 0 {
				return nil, "", err
			}
			return PullImages{findNode(nodes, m.Name)}, "", nil
		}))
	}
	return append(steps, c.newDeferredStep("", Snapshot{}, c.resolveSnapshot))
}

// resolveSnapshot selects the first node in upgrade order on which a static pod changes.
func (c Cluster) resolveSnapshot(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
	nodes, err := c.listOrderedNodes(ctx, s)
	for _, n := range nodes {
		if plan, err := n.loadPlan(ctx, s); err != nil || plan.changesPods() {
			return Snapshot{n}, n.Name, err
		}
	}
	return nil, "", err
}

// newEtcdPatchSteps returns the steps that update the etcd member at index in the upgrade order to its minimum patch.
func (c Cluster) newEtcdPatchSteps(index int) []upgrade.Step {
	slot := c.newSlot(etcdPatchPrefix, index)
	return append(slot.newWindowSteps(), slot.wrapInDeregistration(nodePlan.patchesEtcd,
		slot.newSwapStep(EtcdPatch),
		slot.newStep(nodePlan.patchesEtcd, func(Node) upgrade.Step { return commitPatchStep{} }),
	)...)
}

// newControlPlaneSteps returns the steps that upgrade the static pods of the node at index in the upgrade order.
func (c Cluster) newControlPlaneSteps(index int) []upgrade.Step {
	slot := c.newSlot(controlPlanePrefix, index)
	return slices.Concat(
		slot.newWindowSteps(),
		[]upgrade.Step{
			slot.newStep(nil, func(n Node) upgrade.Step { return CheckEtcd{n} }),
			slot.newStep(nil, func(n Node) upgrade.Step { return RenewCertificates{n} }),
		},
		slot.wrapInDeregistration(nodePlan.changesPods, slot.newSwapStep(Servers), slot.newSwapStep(Controllers)),
		// The node is registered first: kubeadm connects through the load balancer, which may have no other server.
		[]upgrade.Step{slot.newStep(nil, func(n Node) upgrade.Step { return Finish{n} })},
	)
}

// slot is an index in the upgrade order of the control-plane nodes. The order is decided at run time, so the steps of a
// slot are named after the index, as in "control plane 2/3", and not after the node.
type slot struct {
	cluster Cluster
	index   int
	prefix  string
}

func (c Cluster) newSlot(prefix string, index int) slot {
	return slot{cluster: c, index: index, prefix: formatSlotName(prefix, index, len(c.ControlPlanes))}
}

func (l slot) newWindowSteps() []upgrade.Step {
	return l.cluster.Window.newSteps(addPrefix(l.cluster.hopPrefix(), addPrefix(l.prefix, windowStepName)))
}

// newResolver returns a resolver that builds a step for the slot's node, if isNeeded is nil or true for its plan.
func (l slot) newResolver(isNeeded func(nodePlan) bool, build func(Node) upgrade.Step) stepResolver {
	return func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
		nodes, err := l.cluster.listOrderedNodes(ctx, s)
		if len(nodes) == 0 {
			return nil, "", err
		}
		n := nodes[l.index]
		if isNeeded != nil {
			if plan, err := n.loadPlan(ctx, s); err != nil || !isNeeded(plan) {
				return nil, n.Name, err
			}
		}
		return build(n), n.Name, nil
	}
}

func (l slot) newStep(isNeeded func(nodePlan) bool, build func(Node) upgrade.Step) upgrade.Step {
	return l.cluster.newDeferredStep(l.prefix, build(Node{}), l.newResolver(isNeeded, build))
}

// newSwapStep delegates Undo but not Cleanup, because clusterLockStep releases the lock.
func (l slot) newSwapStep(pods Pods) upgrade.Step {
	resolve := l.newResolver(nil, func(n Node) upgrade.Step { return Swap{n, pods} })
	spec := l.cluster.newDeferredSpec(l.prefix, Swap{Pods: pods}, resolve)
	spec.Undo = resolve.callUndo
	return steputil.NewStep(spec)
}

// wrapInDeregistration puts steps between the node's deregistration from the load balancer and its registration.
func (l slot) wrapInDeregistration(isNeeded func(nodePlan) bool, steps ...upgrade.Step) []upgrade.Step {
	register := l.newStep(isNeeded, func(n Node) upgrade.Step { return registerStep{l.cluster.rolling(), n} })
	deregister := l.cluster.newDeferredCleaner(l.prefix, deregisterStep{}, l.newResolver(isNeeded, func(n Node) upgrade.Step {
		return deregisterStep{l.cluster.rolling(), n, register.Name()}
	}))
	return slices.Concat([]upgrade.Step{deregister}, steps, []upgrade.Step{register})
}

// commitPatchStep is a point of no return after a member's patch update, so that a later failure does not roll it back.
// [Finish] has the same effect for the other swaps.
type commitPatchStep struct{}

func (commitPatchStep) Name() string        { return commitPatchStepName }
func (commitPatchStep) DisplayName() string { return "commit the patch update" }

func (commitPatchStep) Next(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Returned(commitPatchAction) {
		return upgrade.Done("a later failure does not roll it back"), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: commitPatchAction, Summary: "record the member as patched", Repeatable: true, PointOfNoReturn: true,
	}), nil
}
