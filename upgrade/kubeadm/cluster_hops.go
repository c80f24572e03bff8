package kubeadm

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Hop is an intermediate release in a [Cluster] upgrade over several minor versions.
type Hop struct {
	// To is the Kubernetes release, including its patch version.
	To skew.Version
	// Kubeadm is the path of that release's kubeadm on every machine.
	Kubeadm string
	// InstallKubelet, if set, installs that release's kubelet. It is called only for a node whose kubelet would
	// otherwise violate the skew policy. All other kubelets skip this release.
	InstallKubelet Hook
}

func (c Cluster) validateHops() error {
	if c.Reversible && len(c.Via) > 0 {
		return upgrade.BadInput("Cluster.Via must be empty if Reversible is set, got %d release(s); only one minor version can be reverted",
			len(c.Via))
	}
	for i, hop := range c.Via {
		next := c.To
		if i+1 < len(c.Via) {
			next = c.Via[i+1].To
		}
		switch {
		case hop.To.Major != 1 || hop.To.MinorOnly:
			return upgrade.BadInput("Cluster.Via[%d].To must be a Kubernetes release with a patch version, got %s", i, hop.To)
		case hop.To.Minor+1 != next.Minor:
			return upgrade.BadInput("Cluster.Via[%d].To is %s and the next release is %s; expected consecutive minor versions",
				i, hop.To, next)
		case hop.Kubeadm == "":
			return upgrade.BadInput("Cluster.Via[%d].Kubeadm is required, because %s needs its own kubeadm", i, hop.To)
		case hop.InstallKubelet != nil && c.InstallKubelet == nil:
			return upgrade.BadInput("Cluster.InstallKubelet is required, because Cluster.Via[%d].InstallKubelet is set", i)
		}
	}
	return nil
}

// listHops returns one Cluster without Via for each release of the run. The last has the final target.
func (c Cluster) listHops() []Cluster {
	via := c.Via
	c.Via = nil
	hops := slices.Repeat([]Cluster{c}, len(via)+1)
	nextKubeletRelease := c.To
	for i, release := range slices.Backward(via) {
		hops[i+1].hop.hasPrevious = true
		current := &hops[i]
		current.To, current.Kubeadm, current.InstallKubelet = release.To, release.Kubeadm, release.InstallKubelet
		current.hop.finalTarget, current.nextKubeletRelease = c.To, nextKubeletRelease
		if release.InstallKubelet != nil {
			nextKubeletRelease = release.To
		}
	}
	return hops
}

// isHopPassed reports whether c is an intermediate hop, and an apiserver already runs a later release.
func (c Cluster) isHopPassed(ctx context.Context) (bool, error) {
	if !c.isIntermediateHop() {
		return false, nil
	}
	var isPassed atomic.Bool
	err := forEachMachine(c.ControlPlanes, func(m Machine) error {
		n := c.newNode(m)
		info, _, err := n.discoverNode(ctx)
		if err != nil {
			return err
		}
		running, err := n.fetchAPIServerVersion(ctx, info)
		if err == nil && running.Compare(c.To) > 0 {
			isPassed.Store(true)
		}
		return err
	})
	return isPassed.Load(), err
}

// skipPassedHops returns the hops that the cluster has not passed. They always include the last one.
func skipPassedHops(ctx context.Context, hops []Cluster) ([]Cluster, error) {
	for ; ; hops = hops[1:] {
		if isPassed, err := hops[0].isHopPassed(ctx); !isPassed || err != nil {
			return hops, err
		}
	}
}

// isKubeletTooOld reports whether the skew policy forbids kubeletVersion because it is too far behind serverVersion.
func (c Cluster) isKubeletTooOld(kubeletVersion, serverVersion skew.Version) bool {
	return kubeletVersion.Minor < serverVersion.Minor && c.Policy.Check(skew.Cluster{
		{Component: skew.APIServer, Version: serverVersion}, {Component: skew.Kubelet, Version: kubeletVersion},
	}).Has(skew.ReasonComponentTooOld)
}

// checkKubeletSkew simulates the kubelet versions through hops, and rejects a run that would violate the skew policy.
func checkKubeletSkew(hops []Cluster, nodes map[string]*corev1.Node) error {
	versions := map[string]skew.Version{}
	for name, node := range nodes {
		if version := getKubeletVersion(node); !version.IsZero() {
			versions[name] = version
		}
	}
	for _, hop := range hops {
		tooOld := slices.DeleteFunc(slices.Sorted(maps.Keys(versions)), func(name string) bool {
			return !hop.isKubeletTooOld(versions[name], hop.To)
		})
		if len(tooOld) > 0 {
			return upgrade.Invalidf(skew.ReasonComponentTooOld, "the kubelets of %s would be too old for kube-apiserver %s",
				kubeutil.JoinNames(tooOld, maxListedNodes), hop.To).
				WithHint("add those nodes to the list of machines, and set InstallKubelet for an earlier release in Via")
		}
		for _, m := range hop.listMachines() {
			if version, ok := versions[m.Name]; ok && hop.InstallKubelet != nil && hop.replacesKubelet(version) {
				versions[m.Name] = hop.To
			}
		}
	}
	return nil
}

// configuresWorker reports whether this hop runs kubeadm on a worker.
func (c Cluster) configuresWorker(node *corev1.Node) bool {
	if !c.isIntermediateHop() {
		return !c.hasTargetKubelet(node)
	}
	return getKubeletVersion(node).Minor < c.To.Minor
}

// newWorkerMigrationSteps returns steps that run an intermediate release's kubeadm on the workers whose kubelets skip
// that release, without a drain or a restart. Those kubelets still need the release's migrations: for example, only
// kubeadm 1.35 removes a flag that kubelets reject from 1.35.
func (c Cluster) newWorkerMigrationSteps() (steps []upgrade.Step) {
	for _, m := range c.Workers {
		step := configureWorkerStep{c, m}
		resolve := func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
			if len(s.Attempts) > 0 {
				return step, "", nil
			}
			if order, err := c.newOrderStep().loadNames(ctx, s); len(order) == 0 {
				return nil, "", err
			}
			node, err := c.fetchNode(ctx, m.Name)
			if err != nil || !c.configuresWorker(node) || c.InstallKubelet != nil && c.replacesKubelet(getKubeletVersion(node)) {
				return nil, "", err
			}
			return step, "", nil
		}
		steps = append(steps, c.newDeferredStep(skippedKubeletPrefix, step, resolve))
	}
	return steps
}

// hopPreflightStep checks the cluster again after the previous hop.
type hopPreflightStep struct{ cluster Cluster }

func (p hopPreflightStep) Name() string                  { return hopPreflightStepName + p.cluster.targetVersion() }
func (p hopPreflightStep) ObserveTimeout() time.Duration { return p.cluster.computePreflightTimeout() }

func (p hopPreflightStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	c := p.cluster
	if isPassed, err := c.isHopPassed(ctx); isPassed || err != nil || s.Planning {
		return upgrade.Done("not needed"), err
	}
	decision, err := c.diagnoseUpgrade(ctx, nil)
	if err != nil || !decision.IsDone() {
		return decision, err
	}
	nodes, err := listNodes(ctx, c.Client)
	return decision, cmp.Or(err, c.checkWorkers(ctx, s, nodes))
}
