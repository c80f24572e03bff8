package kubeadm

import (
	"cmp"
	"context"
	"slices"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// RevertSteps returns the steps that return the node from a reversible upgrade to its old binaries, and lose no write.
// They need neither kubeadm, the files of that upgrade, nor a working apiserver on the node. They fail with
// skew.ReasonNotReversible once any node has committed the upgrade.
//
// Of the options, only StateDir is required. If the node has nothing to revert, the steps succeed only if To is set,
// and the cluster's minor version is older.
func (n Node) RevertSteps() []upgrade.Step {
	if err := n.validateRevertOptions(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	n.cache = new(observationCache)
	check := revertCheck{options: n.Options, rolling: Rolling{ControlPlanes: []Machine{n.machine()}}}
	lock := namedLockStep{newClusterLockStep(check.rolling), n.formatStepName(lockStepName)}
	return slices.Concat(check.wrapLock(n.Name, lock), []upgrade.Step{n.newPrepareRevertStep()}, n.newRevertSwaps(false))
}

// RevertSteps is [Node.RevertSteps] for all control-plane nodes, one at a time. It starts with the apiservers that are
// not ready. It uses neither Client, Workers, Gate nor Window.
func (c Cluster) RevertSteps() []upgrade.Step {
	r := c.rolling()
	r.Client, r.Workers, r.Gate, r.Window = nil, nil, nil, Window{}
	r.StateDir, r.RestartKubelet = c.StateDir, c.RestartKubelet
	if err := cmp.Or(r.validateMachines(), c.validateRevertOptions()); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	c.cache = new(observationCache)
	steps := revertCheck{options: c.Options, rolling: r, isWholeCluster: true}.wrapLock("", newClusterLockStep(r))
	for _, m := range c.ControlPlanes {
		steps = append(steps, c.newNode(m).newPrepareRevertStep())
	}
	// The pass waits until every other apiserver is ready, which an unready one may become only by its revert.
	for _, m := range c.ControlPlanes {
		steps = append(steps, c.newNode(m).newRevertSwaps(true)[0])
	}
	return append(steps, r.PassSteps(Pass{
		Name: revertPassName, KeepLeader: true,
		ControlPlane: func(m Machine) []upgrade.Step { return c.newNode(m).newRevertSwaps(false) },
	})...)
}

func (o Options) validateRevertOptions() error {
	if !o.To.IsZero() && o.To.Major != 1 {
		return upgrade.BadInput("Options.To must be zero or a Kubernetes release, got %s", o.To)
	}
	return o.validateStateDir(defaultManifestDir)
}

// namedLockStep is a clusterLockStep with another name.
type namedLockStep struct {
	clusterLockStep
	name string
}

func (l namedLockStep) Name() string { return l.name }

// wrapLock puts lock between two checks, because another node may commit while the run waits for the lock.
func (c revertCheck) wrapLock(prefix string, lock upgrade.Step) []upgrade.Step {
	return []upgrade.Step{
		steputil.NewStep(steputil.StepSpec{Name: addPrefix(prefix, revertPreflightStepName), Next: c.decide}),
		lock,
		steputil.NewStep(steputil.StepSpec{Name: addPrefix(prefix, revertRecheckStepName), Next: c.decide}),
	}
}

// newPrepareRevertStep returns the step that pulls the old images, and checks that their binaries accept the manifests.
func (n Node) newPrepareRevertStep() upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: n.formatStepName(prepareRevertStepName), Node: n.Name, Timeout: PullImages{}.Timeout(),
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			decision, err := n.prepareRevert(ctx, s)
			return decision, wrapWithName(n.Name, err)
		},
	})
}
