package kubeadm

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// kubeadmTimeout bounds one action that runs "kubeadm upgrade".
	kubeadmTimeout = 2 * time.Minute
	// minFinishRetryPeriod is how long Finish retries kubeadm regardless of maxKubeadmAttempts. kubeadm connects through
	// the load balancer, which needs time to detect that the restarted apiserver is ready.
	minFinishRetryPeriod = time.Minute
	// finishRetryTimeout is how long Finish retries any error before it stops for the operator.
	finishRetryTimeout = 8 * time.Minute
)

// Finish is the step in which kubeadm runs the remaining phases of its upgrade. They update kubeadm-config, the
// kubelet's configuration and, once every apiserver runs the target, the add-ons. The step then deletes the expired
// snapshots of earlier runs. The new static pods are healthy by then, so a failure stops the run without a rollback.
// In a reversible upgrade the step does not run kubeadm.
type Finish struct{ Node Node }

// Name implements [upgrade.Step].
func (f Finish) Name() string { return f.Node.formatStepName(finishStepName) }

// Timeout implements [upgrade.TimeoutProvider]. A timeout would start a rollback, so the step stops for the operator
// long before it.
func (Finish) Timeout() time.Duration { return time.Hour }

// Preview implements [upgrade.Previewer].
func (f Finish) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	plan, err := f.Node.loadPlan(ctx, s)
	if err != nil {
		return nil, err
	}
	deletions, err := f.Node.listSnapshotDeletions(ctx, s)
	if plan.Finished || !plan.Emulated.IsZero() {
		return deletions, err
	}
	return slices.Insert(deletions, 0, describeFinishAction(plan)), err
}

// Next implements [upgrade.Step].
func (f Finish) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	n := f.Node
	decision, err := n.withPlan(ctx, s, func(plan nodePlan) (upgrade.Decision, error) { return n.decideFinish(ctx, s, plan) })
	if err == nil && decision.IsDone() {
		decision, err = n.deleteExpiredSnapshots(ctx, s, decision)
	}
	class := upgrade.ClassOf(err)
	if err != nil && class != upgrade.Invalid && (class == upgrade.Failed || s.Since(s.Started) > finishRetryTimeout) {
		err = upgrade.Errorf(upgrade.NeedsOperator, upgrade.AsError(err).Reason, "cannot finish the upgrade: %w", err).
			WithHint("fix the cause and run again; nothing was rolled back")
	}
	return decision, err
}

func (n Node) decideFinish(ctx context.Context, s upgrade.State, plan nodePlan) (decision upgrade.Decision, err error) {
	if !plan.Emulated.IsZero() {
		return n.finishReversible(ctx, s, plan)
	}
	in := renderInputs{node: plan.Node, verb: plan.Verb}
	if in.config, err = n.parseConfig(); err != nil {
		return decision, err
	}
	if in.client, err = n.newClientset(ctx, plan.Node); err != nil {
		return decision, err
	}
	last, wasAttempted := s.Attempt(finishAction)
	if last.Outcome == upgrade.OutcomeReturned {
		cluster, err := fetchClusterConfiguration(ctx, in.client.CoreV1())
		if err == nil && !n.peerRunsApply && !n.isTargetRecorded(cluster) && !in.options().skips("upload-config/kubeadm") {
			err = fmt.Errorf("kubernetesVersion in kubeadm-config is %q, expected %s", getString(cluster, "kubernetesVersion"),
				n.targetVersion())
		}
		return upgrade.Done("%s runs %s", plan.Node.Name, n.targetVersion()), err
	}
	// The swaps have verified the versions of the pods that they replaced.
	for _, pod := range []string{apiServer, controllerManager, scheduler} {
		if _, isSwapped := plan.Changes[pod]; !isSwapped {
			if err := n.checkVersion(ctx, plan.Node, pod); err != nil {
				return decision, err
			}
		}
	}
	if plan.Finished {
		return upgrade.Done("nothing to do: %s already runs %s", plan.Node.Name, n.targetVersion()), nil
	}
	if err := checkAttemptLimit(last); err != nil && s.Since(last.First) > minFinishRetryPeriod {
		return decision, err
	}
	if wasAttempted {
		if decision, err := n.restoreSocketAnnotation(ctx, in.client.CoreV1(), plan.Node.Name, plan.CRISocket); err != nil ||
			!decision.IsDone() {
			return decision, err
		}
	}
	return n.proposeFinish(ctx, s, plan, in)
}

// proposeFinish selects kubeadm's phases, renders the add-ons from the current state of the cluster so that an edit
// made since [Render] is not lost, and returns the action that runs kubeadm.
func (n Node) proposeFinish(ctx context.Context, s upgrade.State, plan nodePlan, in renderInputs) (upgrade.Decision, error) {
	in.config.Apply.KubernetesVersion, in.config.Apply.ForceUpgrade = n.targetVersion(), true
	options := in.config.getOptions(plan.Verb)
	*options = options.withSkipped("preflight", "control-plane")
	if !options.skips("addon") {
		isLast, err := n.isLastToUpgrade(ctx, in.client.CoreV1(), plan.Node)
		if err != nil {
			return upgrade.Decision{}, err
		}
		if !isLast {
			*options = options.withSkipped("addon")
		}
	}
	var targets renderedTargets
	var err error
	if in.kubeadm, err = n.newKubeadmCLI(ctx); err == nil {
		targets, err = n.renderAddons(ctx, s, in)
	}
	if err != nil {
		return upgrade.Decision{}, upgrade.AfterChange(err)
	}
	action := describeFinishAction(plan)
	action.Run = func(ctx context.Context) error { return n.runFinish(ctx, s, plan, in, targets) }
	return upgrade.Do(action), nil
}

// describeFinishAction returns the step's action without its Run function.
func describeFinishAction(plan nodePlan) upgrade.Action {
	action := upgrade.Action{
		ID: finishAction, Summary: fmt.Sprintf("kubeadm upgrade %s, without its control-plane phase", plan.Verb),
		Repeatable: true, PointOfNoReturn: true, Timeout: kubeadmTimeout,
	}
	if plan.restartsKubelet {
		action.Outage = "kubeadm points kubelet.conf at this node's apiserver, and restarts the kubelet"
	}
	return action
}

// runFinish runs kubeadm, verifies the add-ons, and marks the node as finished.
func (n Node) runFinish(ctx context.Context, s upgrade.State, plan nodePlan, in renderInputs, targets renderedTargets) (err error) {
	patches := map[string][]byte{coreDNSPatchFile: targets.addons[coreDNS].patch}
	if plan.KeepsKubeletEdits {
		if patches[kubeletPatchFile], err = host.ReadFile(ctx, n.host(), n.renderedPath(s, kubeletPatchFile), maxFileSize); err != nil {
			return err
		}
	}
	if err := n.saveKeptEdits(ctx, targets.edits); err != nil {
		return err
	}
	options := in.config.getOptions(plan.Verb)
	dns, upgradesDNS := targets.addons[coreDNS]
	if !upgradesDNS {
		*options = options.withSkipped("addon/" + coreDNS)
	}
	proxy, upgradesProxy := targets.addons[kubeProxy]
	if !upgradesProxy || proxy.patch != nil {
		*options = options.withSkipped("addon/" + kubeProxy)
	}
	// kubeadm has nothing to migrate for kube-proxy, so with kept edits the DaemonSet is patched directly instead.
	if proxy.patch != nil {
		if err := newWorkloadPatch(in.client.AppsV1().RESTClient(), kubeProxy, proxy.patch).Do(ctx).Error(); err != nil {
			return fmt.Errorf("update DaemonSet %s: %w", kubeProxy, err)
		}
	}
	command := kubeadmUpgrade{cli: in.kubeadm, config: in.config, verb: plan.Verb, kubeconfig: adminKubeconfigPath, patches: patches}
	if err := n.runKubeadmUpgrade(ctx, s, command); err != nil {
		return err
	}
	if upgradesDNS {
		if err := verifyCoreDNS(ctx, in.client, dns.image); err != nil {
			return err
		}
	}
	return n.writeFiles(ctx, n.StateDir, map[string][]byte{n.finishedFile(): []byte(plan.Verb + "\n")})
}

// finishedFile returns the name of the file in StateDir that tells later runs with which verb kubeadm has finished.
func (n Node) finishedFile() string { return finishedFilePrefix + n.targetVersion() }
