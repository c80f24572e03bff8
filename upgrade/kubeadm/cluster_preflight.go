package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

const (
	// maxConcurrentMachines is the number of machines that the preflight checks at a time.
	maxConcurrentMachines = 32
	// machineCheckTimeout is the time allowed for the checks of one machine in one hop, including kubeadm's dry run.
	machineCheckTimeout = 20 * time.Second
	// maxListedNodes is the number of node names in a message.
	maxListedNodes = 10
)

// clusterPreflightStep checks every machine, and then the cluster as a whole.
type clusterPreflightStep struct{ cluster Cluster }

func (p clusterPreflightStep) Name() string { return p.cluster.formatPreflightName() }
func (p clusterPreflightStep) ObserveTimeout() time.Duration {
	return p.cluster.computePreflightTimeout()
}

func (c Cluster) computePreflightTimeout() time.Duration {
	return time.Minute + time.Duration(len(c.Workers)/maxConcurrentMachines*(len(c.Via)+1))*machineCheckTimeout
}

func (p clusterPreflightStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	c := p.cluster
	nodes, err := listNodes(ctx, c.Client)
	if err == nil {
		err = c.rolling().checkInventory(ctx, nodes)
	}
	if err != nil {
		return upgrade.Decision{}, err
	}
	hops, err := skipPassedHops(ctx, c.listHops())
	if err != nil {
		return upgrade.Decision{}, err
	}
	for _, hop := range hops {
		if err := forEachMachine(c.listMachines(), func(m Machine) error { return hop.checkKubeadmVersion(ctx, m) }); err != nil {
			return upgrade.Decision{}, err
		}
	}
	decision, err := c.diagnoseUpgrade(ctx, hops[:len(hops)-1])
	if err != nil || !decision.IsDone() {
		return decision, err
	}
	err = errors.Join(checkKubeletSkew(hops, nodes), hops[0].checkWorkers(ctx, s, nodes))
	// Normally the Render steps inspect the control plane, under the lock. The preflight does so in a plan, where their
	// results are only provisional, and if a worker's edit ends the run here, so that one error names all edits.
	if s.Planning || errors.Is(err, ReasonLocalEdit) {
		err = errors.Join(err, inspectHops(ctx, s, hops))
	}
	if err != nil || c.InstallKubelet == nil {
		return decision, err
	}
	if unlistedCount := len(nodes) - len(c.listMachines()); unlistedCount > 0 {
		decision.Message += fmt.Sprintf("; warning: %d of the cluster's nodes are not listed, and keep their kubelets", unlistedCount)
	}
	outdated := slices.DeleteFunc(listNames(c.listMachines()), func(name string) bool { return c.hasTargetKubelet(nodes[name]) })
	findings, err := eviction.CheckDrains(ctx, c.Client, outdated, c.Drain)
	return steputil.MergeFindings(decision, findings, err)
}

func (c Cluster) checkKubeadmVersion(ctx context.Context, m Machine) error {
	version, err := c.newNode(m).validateOnMachine(ctx)
	if err == nil && !version.Matches(c.To.Release()) {
		return upgrade.Invalidf(ReasonKubeadmFailed, "kubeadm has version %s, expected %s", version, c.To).
			WithHint("install the target release's kubeadm on every node, as " + c.kubeadmPath())
	}
	return err
}

// checkWorkers dry-runs this hop's kubeadm on each worker that the hop will configure.
func (c Cluster) checkWorkers(ctx context.Context, s upgrade.State, nodes map[string]*corev1.Node) error {
	return forEachMachine(c.Workers, func(m Machine) (err error) {
		if node := nodes[m.Name]; node != nil && c.configuresWorker(node) {
			_, _, err = c.newNode(m).dryRunWorkerUpgrade(ctx, s)
		}
		return err
	})
}

// diagnoseUpgrade runs the checks of package diagnose for the upgrade to c.To through intermediateHops.
func (c Cluster) diagnoseUpgrade(ctx context.Context, intermediateHops []Cluster) (upgrade.Decision, error) {
	// The connection goes through a node, because the local machine may have no route to the individual apiservers.
	first := c.newNode(c.ControlPlanes[0])
	info, _, err := first.discoverNode(ctx)
	var cluster diagnose.Cluster
	if err == nil {
		cluster.Config, err = first.loadRESTConfig(ctx, info)
	}
	if err != nil {
		return upgrade.Decision{}, wrapWithName(first.Name, err)
	}
	for _, m := range c.listMachines() {
		cluster.Machines = append(cluster.Machines, diagnose.Machine{Name: m.Name, Host: m.Host})
	}
	config, err := c.parseConfig()
	if err != nil {
		return upgrade.Decision{}, err
	}
	description := c.describeUpgrade(c.To, &config.Apply)
	description.ControlPlaneOnly, description.SkipBudgets = c.InstallKubelet == nil, true
	description.SkipsPostUpgrade = description.SkipsPostUpgrade || config.Node.skips("post-upgrade")
	for _, hop := range intermediateHops {
		description.Via = append(description.Via, hop.To)
	}
	observation, err := diagnose.Observe(ctx, cluster, diagnose.Options{Upgrade: description, Timeout: c.computePreflightTimeout() / 2})
	if err != nil {
		return upgrade.Decision{}, err
	}
	var rootCauses upgrade.Findings
	for _, finding := range observation.Report().Findings {
		if finding.CausedBy == 0 {
			rootCauses = append(rootCauses, finding.Finding)
		}
	}
	return rootCauses.Decide()
}
