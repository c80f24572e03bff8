package kubeadm

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// newBatchSteps returns the steps that upgrade a batch of workers, each in its own lane.
func (c Cluster) newBatchSteps(batch []Machine) []upgrade.Step {
	together := upgrade.Together{
		Title:     c.formatBatchStepName(batchStepName, batch),
		TimeLimit: drainTimeout + kubeletReadyTimeout + time.Duration(len(batch))*steputil.DefaultHookTimeout,
		// Concurrent drains are safe, because the apiserver enforces a PodDisruptionBudget that they share.
		Concurrent: len(batch) > 1,
	}
	for _, m := range batch {
		configure, install := configureWorkerStep{c, m}, c.newInstallStep(m, nil)
		together.Lanes = append(together.Lanes, []upgrade.Step{
			c.newDrainStep(m, len(batch)),
			c.newDeferredStep("", configure, c.resolveIfOutdated(m, configure)),
			install,
			c.newWaitReadyStep(m, len(batch), install),
			c.newUncordonStep(m),
		})
	}
	return slices.Concat(c.newAdmissionSteps(batch), []upgrade.Step{together}, c.newGateSteps(batch))
}

// configureWorkerStep runs "kubeadm upgrade node" on a worker, which writes the configuration for the new kubelet.
type configureWorkerStep struct {
	cluster Cluster
	machine Machine
}

func (w configureWorkerStep) Name() string {
	return addPrefix(w.machine.Name, configureKubeletStepName)
}

func (w configureWorkerStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Returned(configureKubeletAction) {
		return upgrade.Done("kubeadm has finished"), nil
	}
	last, wasAttempted := s.Attempt(configureKubeletAction)
	if err := checkAttemptLimit(last); err != nil {
		return upgrade.Decision{}, err
	}
	node, err := w.cluster.fetchNode(ctx, w.machine.Name)
	if err != nil {
		return upgrade.Decision{}, err
	}
	socket := cmp.Or(last.Memo[socketKey], node.Annotations[socketAnnotation])
	if wasAttempted {
		decision, err := w.cluster.newNode(w.machine).restoreSocketAnnotation(ctx, w.cluster.Client.CoreV1(), node.Name, socket)
		if err != nil || !decision.IsDone() {
			return decision, err
		}
	}
	action := w.newAction(s)
	action.Memo = map[string]string{socketKey: socket}
	return upgrade.Do(action), nil
}

func (w configureWorkerStep) Preview(_ context.Context, s upgrade.State) ([]upgrade.Action, error) {
	return []upgrade.Action{w.newAction(s)}, nil
}

func (w configureWorkerStep) newAction(s upgrade.State) upgrade.Action {
	n := w.cluster.newNode(w.machine)
	return upgrade.Action{
		ID: configureKubeletAction, Summary: "kubeadm upgrade node on " + n.Name, Repeatable: true, Timeout: kubeadmTimeout,
		Run: func(ctx context.Context) error { return wrapWithName(n.Name, n.runWorkerUpgrade(ctx, s)) },
	}
}

// dryRunWorkerUpgrade dry-runs kubeadm on a worker. It returns the command and the edits of the kubelet's configuration,
// or an error if an edit is rejected.
func (n Node) dryRunWorkerUpgrade(ctx context.Context, s upgrade.State) (command kubeadmUpgrade, edits []edit, err error) {
	command = kubeadmUpgrade{verb: verbNode, kubeconfig: kubeletKubeconfigPath}
	if command.config, err = n.parseConfig(); err != nil {
		return command, nil, err
	}
	if command.cli, err = n.newKubeadmCLI(ctx); err != nil {
		return command, nil, err
	}
	result, err := n.dryRunKubeletConfig(ctx, s, command)
	return command, result.kubeletEdits, cmp.Or(err, reportEdits(result.kubeletEdits).Err())
}

// runWorkerUpgrade skips kubeadm's preflight phase: clusterPreflightStep has checked the worker before its drain.
func (n Node) runWorkerUpgrade(ctx context.Context, s upgrade.State) error {
	command, edits, err := n.dryRunWorkerUpgrade(ctx, s)
	if err != nil {
		return upgrade.AfterChange(err)
	}
	if err := n.saveKeptEdits(ctx, edits); err != nil {
		return err
	}
	command.config.Node = command.config.Node.withSkipped("preflight", "addon")
	command.patches = map[string][]byte{kubeletPatchFile: formatKubeletPatch(edits)}
	return n.runKubeadmUpgrade(ctx, s, command)
}
