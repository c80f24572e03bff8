package kubeadm

import (
	"cmp"
	"context"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// Kubelet upgrades the kubelet of one node, and needs access to no other machine. On a control-plane node, run it after
// the steps of [Node]. The caller decides the order of the nodes, and how many are unavailable at a time.
// See docs/in-place.md.
type Kubelet struct {
	// Node has the name, which is required, the host and the options.
	Node Node
	// IsControlPlane must be true exactly for a control-plane node.
	IsControlPlane bool
	// Install installs the target release's kubelet, and restarts it.
	Install Hook
	// Client drains and uncordons the node. If it is nil, the caller must do both, and the node must be cordoned.
	// The recipe then needs only the node's own admin.conf or kubelet.conf.
	Client kubernetes.Interface
	// Drain configures the drain, if Client is set.
	Drain eviction.DrainOptions
}

// Validate checks the fields, as [Kubelet.Steps] does. It does not access the machine.
func (k Kubelet) Validate() error {
	switch {
	case k.Node.Name == "":
		return upgrade.BadInput("Kubelet.Node.Name is required")
	case k.Install == nil:
		return upgrade.BadInput("Kubelet.Install is required")
	case k.Node.Reversible:
		return upgrade.BadInput("Kubelet.Node.Reversible must be false, because a reversible upgrade replaces no kubelet")
	case k.Client != nil && kubeutil.ValidateClient(k.Client) != nil:
		return kubeutil.ValidateClient(k.Client)
	}
	return cmp.Or(kubeutil.ValidateNodeName(k.Node.Name), k.Node.Validate(), k.Drain.Validate())
}

// Steps returns the steps that upgrade the kubelet. They change nothing if it already runs the target.
func (k Kubelet) Steps() []upgrade.Step {
	err := k.Validate()
	var nodeClient kubernetes.Interface
	if err == nil {
		nodeClient, err = newLazyClientset(k.loadNodeConfig)
	}
	if err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	// The steps are those of a Cluster that has only this machine.
	m := k.Node.machine()
	c := Cluster{Client: cmp.Or(k.Client, nodeClient), Options: k.Node.Options, InstallKubelet: k.Install, Drain: k.Drain}
	steps := []upgrade.Step{kubeletPreflightStep{k, c, nodeClient}}
	var guard upgrade.StepFunc
	if k.IsControlPlane {
		c.ControlPlanes = []Machine{m}
		steps = append(steps, namedLockStep{newClusterLockStep(c.rolling()), addPrefix(m.Name, kubeletLockStepName)})
		guard = func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			if err := k.checkPeers(ctx, nodeClient); err != nil {
				return upgrade.Decision{}, err
			}
			return c.rolling().guardNodeStop(ctx, s, m.Name)
		}
	}
	if k.Client != nil {
		steps = append(append(steps, c.newDrainStep(m, 1)), k.newReplacementSteps(c, c.newInstallStep(m, guard))...)
		return append(steps, c.newUncordonStep(m))
	}
	// Without its Cleanup, the install step leaves the cordon to the caller.
	install := installKubeletStep{cluster: c, machine: m, guard: guard}
	deferredInstall := c.newDeferredStep("", install, c.resolveIfOutdated(m, install))
	return append(append(steps, c.newCordonCheckStep(m)), k.newReplacementSteps(c, deferredInstall)...)
}

// newReplacementSteps returns the steps for a node that is drained.
func (k Kubelet) newReplacementSteps(c Cluster, install upgrade.Step) []upgrade.Step {
	m := k.Node.machine()
	waitReady := c.newWaitReadyStep(m, 1, install)
	if !k.IsControlPlane { // On a control-plane node, Finish has configured the kubelet.
		configure := configureWorkerStep{c, m}
		return []upgrade.Step{c.newDeferredStep("", configure, c.resolveIfOutdated(m, configure)), install, waitReady}
	}
	waitPods := waitStaticPodsStep{c, k.Node}
	return []upgrade.Step{install, waitReady, c.newFollowUpStep(m, install, steputil.NewStep(steputil.StepSpec{
		Name: waitPods.Name(), Node: m.Name,
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			info, err := k.Node.readKubeletPaths(ctx) // The pipeline need not have a Render step.
			if err != nil {
				return upgrade.Decision{}, err
			}
			return waitPods.decide(ctx, s, info)
		},
	}))}
}

// newCordonCheckStep returns the step that stands in for the drain. A plan skips it, so that it can precede the drain.
func (c Cluster) newCordonCheckStep(m Machine) upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: addPrefix(m.Name, checkCordonStepName), Node: m.Name,
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			switch node, err := c.fetchNode(ctx, m.Name); {
			case err != nil || s.Planning || c.hasTargetKubelet(node):
				return upgrade.Done("not needed"), err
			case node.Spec.Unschedulable:
				return upgrade.Done("the node is cordoned"), nil
			}
			return upgrade.Decision{}, upgrade.BadInput("Kubelet.Client is nil, but node %s is not cordoned", m.Name).
				WithHint("drain the node first, or set Kubelet.Client")
		},
	})
}
