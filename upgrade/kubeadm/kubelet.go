package kubeadm

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	drainTimeout = 30 * time.Minute
	// kubeletReadyTimeout is how long a node may take to become Ready with the new kubelet.
	kubeletReadyTimeout = 10 * time.Minute
	// throttleDelayPerWorker is how long the requests for one worker take at client-go's default rate limit.
	throttleDelayPerWorker = 5 * time.Second
	// cleanupReadyTimeout is how long a failed or aborted run waits for a new kubelet in order to uncordon its node.
	cleanupReadyTimeout = time.Minute
)

// getKubeletVersion returns the version that the node's kubelet reports, or the zero Version if it cannot be parsed.
func getKubeletVersion(node *corev1.Node) skew.Version {
	version, _ := skew.ParseKubernetes(node.Status.NodeInfo.KubeletVersion)
	return version
}

func (c Cluster) hasTargetKubelet(node *corev1.Node) bool {
	return getKubeletVersion(node).Matches(c.To.Release())
}

// replacesKubelet reports whether this hop replaces a kubelet of the running version. An intermediate hop does so only
// if the kubelet would otherwise violate the skew policy before a later hop can replace it.
func (c Cluster) replacesKubelet(running skew.Version) bool {
	if c.isIntermediateHop() {
		return !running.IsZero() && running.Minor < c.To.Minor && c.isKubeletTooOld(running, c.nextKubeletRelease)
	}
	return !running.Matches(c.To.Release())
}

// fetchNode returns the Node object, or an [upgrade.Failed] error if it does not exist.
func (c Cluster) fetchNode(ctx context.Context, name string) (*corev1.Node, error) {
	node, err := kubeutil.GetNode(ctx, c.Client, name)
	if err == nil && node == nil {
		err = upgrade.Errorf(upgrade.Failed, nodehealth.ReasonNoSuchNode, "node %s has been deleted", name)
	}
	return node, err
}

// resolveIfOutdated resolves to step if this hop replaces the kubelet of m, or if step has already begun.
func (c Cluster) resolveIfOutdated(m Machine, step upgrade.Step) stepResolver {
	return func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
		if len(s.Attempts) == 0 {
			if node, err := c.fetchNode(ctx, m.Name); err != nil || !c.replacesKubelet(getKubeletVersion(node)) {
				return nil, "", err
			}
		}
		return step, "", nil
	}
}

// newFollowUpStep defers step so that it runs only if the earlier step has attempted an action or, in a plan, would.
func (c Cluster) newFollowUpStep(m Machine, earlier, step upgrade.Step) upgrade.Step {
	return c.newDeferredStep("", step, func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
		switch {
		case len(s.ForStep(earlier.Name()).Attempts) > 0:
			return step, "", nil
		case s.Planning:
			return c.resolveIfOutdated(m, step)(ctx, s)
		}
		return nil, "", nil
	})
}

// newDrainStep returns the deferred drain of m. Its timeout grows with batchSize, because a lane evicts no pod while the
// hook of another lane runs.
func (c Cluster) newDrainStep(m Machine, batchSize int) upgrade.Step {
	timeout := drainTimeout + time.Duration(batchSize-1)*steputil.DefaultHookTimeout
	drain := eviction.Drain{Client: c.Client, Node: m.Name, Options: c.Drain, TimeLimit: timeout}
	resolve, uncordonName := c.resolveIfOutdated(m, drain), c.newUncordonStep(m).Name()
	spec := c.newDeferredSpec("", drain, resolve)
	spec.Undo = resolve.callUndo
	spec.Cleanup = func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		if hasReturnedAction(s.ForStep(uncordonName)) {
			return upgrade.Done(""), nil
		}
		return resolve.callCleanup(ctx, s)
	}
	return steputil.NewStep(spec)
}

// hasReturnedAction reports whether any action of the step has returned nil.
func hasReturnedAction(s upgrade.State) bool {
	return slices.ContainsFunc(s.Attempts, func(a upgrade.Attempt) bool { return a.Outcome == upgrade.OutcomeReturned })
}

func (c Cluster) newInstallStep(m Machine, guard upgrade.StepFunc) upgrade.Step {
	install := installKubeletStep{cluster: c, machine: m, guard: guard}
	return c.newDeferredCleaner("", install, c.resolveIfOutdated(m, install))
}

func (c Cluster) newWaitReadyStep(m Machine, batchSize int, install upgrade.Step) upgrade.Step {
	timeout := kubeletReadyTimeout + time.Duration(batchSize-1)*throttleDelayPerWorker
	return c.newFollowUpStep(m, install, nodehealth.WaitReady{Client: c.Client, Node: m.Name, Version: c.To.Release(), TimeLimit: timeout})
}

// newUncordonStep returns the deferred uncordon of m. It also removes the cordon that a failed run has left on a node
// that has since recovered.
func (c Cluster) newUncordonStep(m Machine) upgrade.Step {
	step := eviction.Uncordon{Client: c.Client, Node: m.Name}
	return c.newDeferredStep("", step, func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
		// Two cases need the Node. Uncordon.Preview does not read it, so a plan would list every node. And an
		// intermediate hop must not remove the cordon that a failed run has left in a later hop.
		if s.Planning || c.isIntermediateHop() && len(s.Attempts) == 0 {
			node, err := c.fetchNode(ctx, m.Name)
			if err != nil {
				return nil, "", err
			}
			isCordonedByThisHop := node.Spec.Unschedulable && (c.hasTargetKubelet(node) || !c.isIntermediateHop())
			if !isCordonedByThisHop && !c.replacesKubelet(getKubeletVersion(node)) {
				return nil, "", nil
			}
		}
		return step, "", nil
	})
}

// newAdmissionSteps returns the steps that delay batch until the window is open and the other nodes are Ready.
func (c Cluster) newAdmissionSteps(batch []Machine) []upgrade.Step {
	return append(c.Window.newSteps(c.formatBatchStepName(windowStepName+" before ", batch)),
		checkNodesStep{c.rolling(), c.formatBatchStepName(checkNodesStepName, batch), batch})
}

func (c Cluster) newGateSteps(batch []Machine) []upgrade.Step {
	return c.rolling().newGateSteps(c.formatBatchStepName(gateStepName, batch), batch)
}

// installKubeletStep calls [Cluster.InstallKubelet]. From then on the node stays cordoned, even if the run fails, until
// it is observed to be Ready with the target version.
type installKubeletStep struct {
	cluster Cluster
	machine Machine
	// guard must return Done before the hook is called. It is set only for a control-plane node.
	guard upgrade.StepFunc
}

func (i installKubeletStep) Name() string { return addPrefix(i.machine.Name, installKubeletStepName) }

func (i installKubeletStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Returned(installKubeletAction) {
		return upgrade.Done("the hook has returned"), nil
	}
	if i.guard != nil && !s.Planning {
		if decision, err := i.guard(ctx, s); err != nil || !decision.IsDone() {
			return decision, err
		}
	}
	return upgrade.Do(i.newAction()), nil
}

// Cleanup uncordons a node whose new kubelet is Ready, if the run ended before its uncordon step.
func (i installKubeletStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	c, name := i.cluster, i.machine.Name
	last, wasAttempted := s.Attempt(installKubeletAction)
	if !wasAttempted || hasReturnedAction(s.ForStep(c.newUncordonStep(i.machine).Name())) {
		return upgrade.Done(""), nil
	}
	hasHookFailed := last.Err != nil && last.Err.Class == upgrade.Failed
	switch node, err := kubeutil.GetNode(ctx, c.Client, name); {
	case err != nil || node == nil:
		return upgrade.Done(""), err
	case c.hasTargetKubelet(node) && kubeutil.ReadyCondition(node).Status == corev1.ConditionTrue:
		return eviction.Uncordon{Client: c.Client, Node: name}.Next(ctx, s)
	case !hasHookFailed && s.Since(last.Started) < cleanupReadyTimeout:
		return upgrade.Wait(upgrade.ReasonProgressing, "%s is not Ready with kubelet %s yet", name, c.To), nil
	}
	return upgrade.Done("%s stays cordoned, because its kubelet may be partially installed", name), nil
}

func (i installKubeletStep) Preview(context.Context, upgrade.State) ([]upgrade.Action, error) {
	return []upgrade.Action{i.newAction()}, nil
}

func (i installKubeletStep) newAction() upgrade.Action {
	summary := fmt.Sprintf("install kubelet %s on %s", i.cluster.To, i.machine.Name)
	action := i.cluster.InstallKubelet.newAction(i.machine, installKubeletAction, summary)
	action.PointOfNoReturn = true
	if i.guard != nil {
		action.Outage = "a new kubelet may restart this node's static pods"
	}
	return action
}
