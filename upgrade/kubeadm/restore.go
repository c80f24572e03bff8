package kubeadm

import (
	"cmp"
	"context"
	"io"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// Restore recovers a cluster with stacked etcd. It needs no API and no etcd quorum, and reaches the nodes only through
// their hosts. Set exactly one of Snapshot, Survivor, BeforeUpgrade and Rejoin. See docs/recovery.md.
//
// It verifies the source, stops the control plane, restores etcd on one node at a higher revision, and starts that
// node's apiserver and controllers. It then adds the other nodes to etcd, and restarts the kubelets. Until etcd's data
// is replaced, a failure or an abort starts the old control plane again. From then on the run must finish.
// Each member's old data remains in its data directory as member.before-RUNID.
type Restore struct {
	// ControlPlanes lists the control-plane nodes. One that has no /etc/kubernetes/kubelet.conf is a wiped or new
	// machine, and is rebuilt with the files of another node or of Bundle.
	ControlPlanes []Machine
	// Workers are the other nodes whose kubelets are restarted.
	Workers []Machine
	// Fenced confirms that machines are powered off, and are left out. An entry is a node's name, or the IP address of an
	// old etcd member. Every old member must be in ControlPlanes or in Fenced.
	Fenced []string

	// Snapshot is the path of an etcd snapshot on this machine.
	Snapshot string
	// WriteSnapshot, if set, supplies the snapshot, for example from an archive. Snapshot is then only its name.
	WriteSnapshot func(ctx context.Context, output io.Writer) error
	// Survivor restores the data of the surviving member that has the highest revision. It needs no backup.
	Survivor bool
	// BeforeUpgrade restores the snapshot and the manifests that the last upgrade has saved in StateDir.
	// It does not replace the kubelets' binaries.
	BeforeUpgrade bool
	// Rejoin restores no data. It adds the nodes that were fenced, or are new, to a cluster that has a quorum.
	Rejoin bool

	// RollBack permits Snapshot and BeforeUpgrade although etcd has a quorum, which discards all later writes.
	// Otherwise such a cluster is rejected with [ReasonHasQuorum].
	RollBack bool
	// Bundle is a result of [CollectBundle]. It is needed only if all control-plane nodes are wiped or new.
	Bundle []byte
	// StateDir is an absolute path on the nodes, as in [Options]. It needs space for two copies of etcd's data.
	StateDir string
	// RestartKubelet restarts a node's kubelet. The default runs "systemctl restart kubelet".
	RestartKubelet Hook
	// TakeOut, if set, deregisters each fenced control-plane node from the load balancer. PutBack, if set, registers each
	// of the others when its apiserver is ready.
	TakeOut, PutBack Hook

	cache *observationCache
}

// Steps returns the steps of the restore. The list does not depend on Fenced, which can grow before a run resumes.
func (r Restore) Steps() []upgrade.Step {
	if err := r.Validate(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	r.cache, r.RestartKubelet = new(observationCache), getKubeletHook(r.RestartKubelet)
	steps := []upgrade.Step{r.newInspectStep()}
	prepare := []upgrade.Step{r.newRebuildStep(), r.newPullStep(), r.newStopStep()}
	switch {
	case r.Rejoin:
		steps = slices.Concat(steps, []upgrade.Step{restoreLockStep{r}}, prepare)
	case r.Survivor:
		steps = slices.Concat(steps, prepare, []upgrade.Step{r.newSurvivorStep(), r.newVerifySourceStep()})
	default:
		steps = slices.Concat(steps, []upgrade.Step{r.newExportStep(), r.newVerifySourceStep()}, prepare)
	}
	if !r.Rejoin {
		steps = append(steps, r.newDeregisterStep(), r.newRestoreEtcdStep(), restoreLockStep{r}, r.newForgetUpgradeStep())
	}
	steps = append(steps, r.newStartStep("", apiServer), r.newReleaseLeadersStep(), r.newStartStep("", controllerManager, scheduler),
		r.newRegisterStep(""))
	for _, m := range r.ControlPlanes {
		steps = append(steps, r.newKeepDataStep(m.Name), r.newJoinStep(m.Name), r.newStartStep(m.Name, apiServer),
			r.newStartStep(m.Name, controllerManager, scheduler), r.newRegisterStep(m.Name))
	}
	return append(steps, r.newRestartKubeletsStep(), r.newMarkStep(), r.newVerifyClusterStep())
}

// Validate checks the fields, as [Restore.Steps] does. It does not access any machine.
func (r Restore) Validate() error {
	sources := slices.DeleteFunc([]bool{r.Snapshot != "", r.Survivor, r.BeforeUpgrade, r.Rejoin}, func(isSet bool) bool { return !isSet })
	switch {
	case r.WriteSnapshot != nil && r.Snapshot == "":
		return upgrade.BadInput("Restore.Snapshot is required as a name, because Restore.WriteSnapshot is set")
	case len(sources) != 1:
		return upgrade.BadInput("exactly one of Restore.Snapshot, Survivor, BeforeUpgrade and Rejoin must be set, got %d", len(sources))
	case r.RollBack && (r.Survivor || r.Rejoin):
		return upgrade.BadInput("Restore.RollBack cannot be combined with Restore.Survivor or Restore.Rejoin")
	case len(r.excludeFenced(r.ControlPlanes)) == 0:
		return upgrade.BadInput("Restore.ControlPlanes must contain a machine that is not in Restore.Fenced %q", r.Fenced)
	}
	isListed := map[string]bool{}
	for _, m := range slices.Concat(r.ControlPlanes, r.Workers) {
		switch err := kubeutil.ValidateNodeName(m.Name); {
		case err != nil:
			return err
		case isListed[m.Name]:
			return upgrade.BadInput("Machine.Name must be unique in Restore.ControlPlanes and Restore.Workers, got %q twice", m.Name)
		case m.Host == nil && !r.isFenced(m.Name):
			return upgrade.BadInput("Machine.Host is required, but is nil for %q", m.Name)
		}
		isListed[m.Name] = true
	}
	var bundleErr error
	if r.Bundle != nil {
		_, bundleErr = decodeBundle(r.Bundle)
	}
	return cmp.Or(bundleErr, r.validateStateDir(defaultManifestDir))
}

func (r Restore) validateStateDir(manifestDir string) error {
	if err := (Options{StateDir: r.StateDir}).validateStateDir(manifestDir); err != nil {
		return upgrade.BadInput("Restore.StateDir must be an absolute path outside %s, without surrounding white space, got %q",
			manifestDir, r.StateDir)
	}
	return nil
}

func (r Restore) isFenced(nameOrAddress string) bool {
	return slices.ContainsFunc(r.Fenced, func(entry string) bool { return kubeutil.NormalizeName(entry) == nameOrAddress })
}

func (r Restore) excludeFenced(machines []Machine) []Machine {
	return slices.DeleteFunc(slices.Clone(machines), func(m Machine) bool { return r.isFenced(m.Name) })
}

// describeGoal is part of the first step's name, so that a run cannot be resumed with another source.
func (r Restore) describeGoal() string {
	switch {
	case r.Survivor:
		return "restore the most advanced survivor"
	case r.BeforeUpgrade:
		return "return to before the last upgrade"
	case r.Rejoin:
		return "rejoin them"
	}
	return "restore " + strings.TrimSpace(r.Snapshot)
}
