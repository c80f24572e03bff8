package kubeadm

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// Rolling runs a caller's steps on each node of a cluster, under the cluster lock. It visits one control-plane node at
// a time, with etcd's leader last, and then the workers. See docs/maintenance.md.
type Rolling struct {
	// Client has administrator access to the cluster, through the load balancer. A pass with Drain requires it.
	// If it is nil, each request uses the current admin.conf and the apiserver of a ready control-plane node.
	Client kubernetes.Interface
	// ControlPlanes must list every control-plane node.
	ControlPlanes []Machine
	// Workers are visited in this order. The first is visited alone, as a canary.
	Workers []Machine

	// StateDir is an absolute path on each node. A run saves the manifests that it replaces in a subdirectory.
	StateDir string
	// RestartKubelet restarts a node's kubelet where a step requires that, or if it does not react to a changed manifest.
	// The default is "systemctl restart kubelet".
	RestartKubelet Hook
	// LeaveFirewall has the meaning of [Options.LeaveFirewall].
	LeaveFirewall bool
	// TakeOut and PutBack have the meaning of [Cluster.TakeOut] and [Cluster.PutBack].
	TakeOut, PutBack Hook

	// Drain configures the drains of a pass with [Pass.Drain].
	Drain eviction.DrainOptions
	// MaxUnavailable is the number of workers in a batch. The default is 1.
	MaxUnavailable int
	// Gate, if set, is called after each control-plane node and each batch, with the names of those nodes.
	// Its result is evaluated as in [upgrade.Gate].
	Gate func(ctx context.Context, nodes []string) (upgrade.Findings, error)
	// Window restricts when a node may be started. The run waits for it without a timeout.
	Window Window

	// typeName is the type that the caller has configured, for errors. The default is "Rolling".
	typeName  string
	cache     *observationCache
	readiness *readinessCache
}

// Steps returns the steps that check the machines, acquire the cluster lock and run passes. The lock is held until the
// run ends, so the caller can append its own steps, and those of [Rolling.PassSteps].
func (r Rolling) Steps(passes ...Pass) []upgrade.Step {
	if err := r.Validate(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	steps := r.newLockSteps(rollingPreflightStep{r})
	for _, pass := range passes {
		steps = append(steps, r.PassSteps(pass)...)
	}
	return steps
}

// newLockSteps returns preflight and the lock. The lock is not acquired before the window opens.
func (r Rolling) newLockSteps(preflight upgrade.Step) []upgrade.Step {
	return slices.Concat([]upgrade.Step{preflight}, r.Window.newSteps(windowStepName), []upgrade.Step{newClusterLockStep(r)})
}

// Validate checks the fields, as [Rolling.Steps] does. It does not access any machine.
func (r Rolling) Validate() error {
	return cmp.Or(r.validateMachines(), validateStateDir("Rolling", r.StateDir, defaultManifestDir), r.Drain.Validate())
}

func (r Rolling) validateMachines() error {
	switch {
	case len(r.ControlPlanes) == 0:
		return upgrade.BadInput("%s must not be empty", r.formatField("ControlPlanes"))
	case r.TakeOut != nil && r.PutBack == nil:
		return upgrade.BadInput("%s is required, because %s is set", r.formatField("PutBack"), r.formatField("TakeOut"))
	case r.TakeOut == nil && r.PutBack != nil:
		return upgrade.BadInput("%s is required, because %s is set", r.formatField("TakeOut"), r.formatField("PutBack"))
	case r.MaxUnavailable < 0 || r.MaxUnavailable > maxBatchSize:
		return upgrade.BadInput("%s must be in [0, %d], got %d", r.formatField("MaxUnavailable"), maxBatchSize, r.MaxUnavailable)
	}
	isListed := map[string]bool{}
	for _, m := range r.listMachines() {
		switch err := kubeutil.ValidateNodeName(m.Name); {
		case err != nil:
			return err
		case isListed[m.Name]:
			return upgrade.BadInput("Machine.Name must be unique in %s and %s, got %q twice",
				r.formatField("ControlPlanes"), r.formatField("Workers"), m.Name)
		case m.Host == nil:
			return upgrade.BadInput("Machine.Host is required, but is nil for %q", m.Name)
		}
		isListed[m.Name] = true
	}
	return nil
}

func (r Rolling) formatField(name string) string { return cmp.Or(r.typeName, "Rolling") + "." + name }

func (r Rolling) listMachines() []Machine { return slices.Concat(r.ControlPlanes, r.Workers) }

// listBatches returns a batch with the canary, followed by the batches of the other workers.
func (r Rolling) listBatches() [][]Machine {
	if len(r.Workers) == 0 {
		return nil
	}
	return slices.AppendSeq([][]Machine{r.Workers[:1]}, slices.Chunk(r.Workers[1:], max(r.MaxUnavailable, 1)))
}

func (r Rolling) newNode(m Machine) Node {
	return Node{Name: m.Name, Host: m.Host, Options: Options{StateDir: r.StateDir, RestartKubelet: r.RestartKubelet}}
}

// newGateSteps returns the step for [Rolling.Gate] after batch, or none if Gate is nil.
func (r Rolling) newGateSteps(name string, batch []Machine) []upgrade.Step {
	if r.Gate == nil {
		return nil
	}
	return []upgrade.Step{upgrade.Gate(name, func(ctx context.Context) (upgrade.Findings, error) {
		findings, err := r.Gate(ctx, listNames(batch))
		return findings, steputil.RemoveHookOutput(err)
	})}
}
