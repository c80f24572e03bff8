package kubeadm

import (
	"cmp"
	"context"
	"strings"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// maxBatchSize is the maximum number of lanes in an [upgrade.Together].
const maxBatchSize = 500

// Cluster upgrades a whole cluster from one machine: the control plane, its kubelets, and then the workers.
// See docs/kubeadm.md.
type Cluster struct {
	// Client has administrator access to the cluster, through the load balancer.
	Client kubernetes.Interface
	// ControlPlanes must list every control-plane node.
	ControlPlanes []Machine
	// Workers are upgraded in this order. The first is upgraded alone, as a canary.
	Workers []Machine

	// Options apply to every machine.
	Options
	// Via lists one intermediate release for each minor version between the cluster's and that of To, in order.
	// The run upgrades the control plane to each of them. It skips a release that is older than the cluster.
	Via []Hop

	// TakeOut deregisters a control-plane node from the load balancer, so that it receives no new connections.
	// PutBack registers it again. Set both or neither. They are not called if there is only one control-plane node.
	TakeOut, PutBack Hook
	// InstallKubelet installs the target release's kubelet on a drained node, and restarts it. It is called concurrently
	// for the workers of a batch. If it is nil, the rollout ends after the control plane.
	InstallKubelet Hook

	// Drain configures how a node is drained before its kubelet is replaced.
	Drain eviction.DrainOptions
	// MaxUnavailable is the number of workers in a batch. The default is 1.
	MaxUnavailable int
	// Gate, if set, is called after each control-plane kubelet, the canary and each batch, with the names of those nodes.
	// Its result is evaluated as in [upgrade.Gate].
	Gate func(ctx context.Context, nodes []string) (upgrade.Findings, error)
	// Window restricts when the upgrade of a node may start.
	Window Window

	cache     *observationCache
	readiness *readinessCache
	// nextKubeletRelease is set in an intermediate hop. It is the release of the next hop that can replace kubelets, so a
	// kubelet that this hop skips must remain compatible with an apiserver of that release.
	nextKubeletRelease skew.Version
}

// Machine is a node of a [Cluster].
type Machine struct {
	// Name is the name of the Node object.
	Name string
	// Host gives root access to the machine.
	Host host.Host
}

// Steps returns the steps of the rollout. The list depends only on the fields, so it is the same when a run resumes.
func (c Cluster) Steps() []upgrade.Step {
	if err := c.Validate(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	c.cache, c.readiness = new(observationCache), newReadinessCache(c.listMachines())
	if len(c.ControlPlanes) == 1 { // Deregistering the only apiserver would disconnect its kubelet and the rollout.
		c.TakeOut, c.PutBack = nil, nil
	}
	if c.Reversible { // No kubelet may be newer than the emulated version.
		c.Workers, c.InstallKubelet = nil, nil
	}
	steps := c.rolling().newLockSteps(clusterPreflightStep{c})
	hops := c.listHops()
	for _, hop := range hops[1:] {
		steps = append(steps, hop.newCheckAheadSteps(hops)...)
	}
	for _, hop := range hops {
		steps = append(steps, hop.newHopSteps(hops)...)
	}
	return steps
}

// newHopSteps returns the steps that upgrade the cluster to c.To. c is one of allHops.
func (c Cluster) newHopSteps(allHops []Cluster) (steps []upgrade.Step) {
	if c.hop.hasPrevious {
		steps = append(steps, hopPreflightStep{c})
	}
	steps = append(steps, c.newOrderStep())
	steps = append(steps, c.newPrepareSteps(allHops)...)
	for index := range c.ControlPlanes {
		steps = append(steps, c.newEtcdPatchSteps(index)...)
	}
	for index := range c.ControlPlanes {
		steps = append(steps, c.newControlPlaneSteps(index)...)
	}
	if c.isIntermediateHop() {
		steps = append(steps, c.newWorkerMigrationSteps()...)
	}
	if c.InstallKubelet == nil {
		return steps
	}
	for _, m := range c.ControlPlanes {
		steps = append(steps, c.newControlPlaneKubeletSteps(m)...)
	}
	for _, batch := range c.rolling().listBatches() {
		steps = append(steps, c.newBatchSteps(batch)...)
	}
	return steps
}

// Validate checks the fields, as [Cluster.Steps] does. It does not access any machine.
func (c Cluster) Validate() error {
	if err := c.rolling().validateMachines(); err != nil {
		return err
	}
	if err := kubeutil.ValidateClientAndNode(c.Client, c.ControlPlanes[0].Name); err != nil {
		return err
	}
	if c.InstallKubelet == nil && len(c.Workers) > 0 {
		return upgrade.BadInput("Cluster.InstallKubelet is required, because Cluster.Workers has %d machine(s)", len(c.Workers))
	}
	if _, err := c.parseConfig(); err != nil {
		return err
	}
	return cmp.Or(c.Drain.Validate(), c.validateHops())
}

// rolling returns the loop on which the upgrade runs. The upgrade arranges that loop's steps itself instead of calling
// [Rolling.PassSteps], because their names are stored in the journals of released versions.
func (c Cluster) rolling() Rolling {
	return Rolling{
		Client: c.Client, ControlPlanes: c.ControlPlanes, Workers: c.Workers, TakeOut: c.TakeOut, PutBack: c.PutBack,
		MaxUnavailable: c.MaxUnavailable, Gate: c.Gate, Window: c.Window,
		typeName: "Cluster", cache: c.cache, readiness: c.readiness,
	}
}

func (c Cluster) listMachines() []Machine { return c.rolling().listMachines() }

func (c Cluster) newNode(m Machine) Node {
	n := Node{Name: m.Name, Host: m.Host, Options: c.Options, cache: c.cache}
	n.LeaveFirewall = n.LeaveFirewall || c.TakeOut != nil // A deregistered node receives no new connections.
	return n
}

func listNames(machines []Machine) []string {
	names := make([]string, len(machines))
	for i, m := range machines {
		names[i] = m.Name
	}
	return names
}

// formatBatchStepName returns the name of a step for the machines of batch.
func (c Cluster) formatBatchStepName(name string, batch []Machine) string {
	return addPrefix(c.hopPrefix(), name+strings.Join(listNames(batch), ", "))
}
