package k3s

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// checkMachines verifies the local files' digests, that each machine can receive the release, and that no server is unlisted.
func (r *recipe) checkMachines(ctx context.Context) (upgrade.Findings, error) {
	for _, binary := range r.Binaries {
		if err := binary.verifyDigests(ctx); err != nil {
			return nil, err
		}
	}
	isControlPlane := map[string]bool{}
	if _, err := kubeutil.ForEachNode(ctx, r.client, func(node *corev1.Node) {
		isControlPlane[node.Name] = kubeutil.IsControlPlane(node)
	}); err != nil {
		return nil, err
	}
	machines, err := discoverAll(ctx, r.machines)
	if err != nil {
		return nil, err
	}
	for _, m := range machines {
		_, hasNode := isControlPlane[m.Name]
		if err := m.checkMachine(ctx, hasNode); err != nil {
			return nil, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(isControlPlane)) {
		if isControlPlane[name] && !slices.ContainsFunc(r.servers, func(m machine) bool { return m.Name == name }) {
			return nil, upgrade.Invalidf(ReasonServerUnlisted, "control-plane node %s is missing from Upgrade.Servers", name).
				WithHint("list every server")
		}
	}
	servers := machines[:len(r.servers)]
	return nil, cmp.Or(r.checkAPIServersListed(ctx, servers), r.checkMembersListed(ctx, servers))
}

func (m machine) checkMachine(ctx context.Context, hasNode bool) error {
	switch {
	case !hasNode && (m.installation.HasNode() || !m.installation.HasAPIServer()):
		return upgrade.BadInput("Machine.Name is %q, but the cluster has no such Node", m.Name)
	case parseBuildNumber(m.To) > 0 && !strings.Contains(m.To.Suffix, m.installation.Program):
		return upgrade.BadInput("Upgrade.To is %s, but %s runs %s", m.To, m.Name, m.installation.Program)
	case m.Install != nil:
		return nil
	case m.installation.Program == k3sconfig.RKE2:
		return upgrade.BadInput("Upgrade.Install is required, because %s runs RKE2, which is more than one binary", m.Name)
	}
	_, err := m.selectBinary(ctx)
	return err
}

// checkAPIServersListed finds an unlisted server that has no Node, by the Lease that every apiserver renews.
// It blocks instead of failing, because the Lease of a server that was just removed looks the same.
func (r *recipe) checkAPIServersListed(ctx context.Context, servers []machine) error {
	const maxLeaseAge = 30 * time.Second
	leases, err := r.client.CoordinationV1().Leases(metav1.NamespaceSystem).
		List(ctx, metav1.ListOptions{LabelSelector: "apiserver.kubernetes.io/identity=kube-apiserver"})
	if err != nil {
		return err
	}
	var newest time.Time
	for _, lease := range leases.Items {
		if renewed := kubeutil.LeaseRenewTime(&lease); renewed.After(newest) {
			newest = renewed
		}
	}
	var hostnames []string
	for _, lease := range slices.DeleteFunc(leases.Items, func(lease coordinationv1.Lease) bool {
		return newest.Sub(kubeutil.LeaseRenewTime(&lease)) > maxLeaseAge
	}) {
		hostnames = append(hostnames, lease.Labels[corev1.LabelHostname])
	}
	listed := slices.DeleteFunc(slices.Clone(servers), func(m machine) bool { return !m.installation.HasAPIServer() })
	if len(hostnames) > len(listed) {
		return upgrade.Errorf(upgrade.Blocked, ReasonServerUnlisted, "apiservers run on %s, but Upgrade.Servers lists only %d",
			kubeutil.JoinNames(hostnames, 10), len(listed)).WithHint("list every server, also one with --disable-agent")
	}
	return nil
}

// checkMembersListed rejects a member of embedded etcd that belongs to none of servers.
func (r *recipe) checkMembersListed(ctx context.Context, servers []machine) error {
	selected, err := r.selectBackend(ctx)
	b, isEtcd := selected.(etcdBackend)
	if !isEtcd {
		return err
	}
	isListed := map[string]bool{}
	for _, server := range servers {
		name, err := server.readMemberName(ctx)
		if err != nil {
			return err
		}
		isListed[name] = name != ""
	}
	health, err := b.observeHealth(ctx)
	for _, member := range health.Members {
		if !isListed[member.Name] {
			return upgrade.Invalidf(ReasonServerUnlisted, "etcd member %s belongs to none of Upgrade.Servers", member).
				WithHint("list every server, or remove the member")
		}
	}
	return err
}

// describeCluster returns what the preflight observes.
func (r *recipe) describeCluster(ctx context.Context, selected backend) (diagnose.Cluster, error) {
	cluster := diagnose.Cluster{Config: r.Config, Client: r.client}
	if b, isEtcd := selected.(etcdBackend); isEtcd {
		cluster.Etcd = b.cluster
	}
	machines, err := discoverAll(ctx, r.machines)
	if err != nil {
		return cluster, err
	}
	for _, m := range machines {
		switch {
		case m.Service != "":
			cluster.Machines = append(cluster.Machines, diagnose.Machine{Name: m.Name, Host: m.Host, Service: m.Service})
		case m.isServer:
			cluster.APIServers = append(cluster.APIServers, m.Address)
			cluster.Machines = append(cluster.Machines, diagnose.Machine{
				Name: m.Name, Host: m.Host, CertificatesDir: m.installation.ServerPath("tls"),
			})
		}
	}
	return cluster, nil
}

func (r *recipe) newPreflight() diagnose.Preflight {
	return diagnose.Preflight{
		Upgrade: diagnose.Upgrade{To: r.To, Policy: r.Policy, SkipBudgets: true},
		// Every machine's configuration is read. The limit is below that of one call of a step.
		CheckTimeout: min(probeTimeout+time.Duration(len(r.machines))*100*time.Millisecond, 45*time.Second),
	}
}

// runPreflight runs [diagnose.Preflight], checks the bundled etcd's version, and checks that every drain can finish.
func (r *recipe) runPreflight(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	selected, err := r.selectBackend(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	preflight := r.newPreflight()
	if preflight.Cluster, err = r.describeCluster(ctx, selected); err != nil {
		return upgrade.Decision{}, err
	}
	decision, err := preflight.Next(ctx, s)
	if err != nil || !decision.IsDone() {
		return decision, err
	}
	findings, err := r.checkEtcdUpgrade(ctx, selected)
	if decision, err = steputil.MergeFindings(decision, findings, err); err != nil {
		return decision, err
	}
	if mode, err := r.resolveDrainMode(ctx); err != nil || mode != DrainAlways {
		return decision, err
	}
	outdated, err := r.listOutdatedNodes(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	findings, err = eviction.CheckDrains(ctx, r.client, outdated, r.Drain)
	return steputil.MergeFindings(decision, findings, err)
}

// listOutdatedNodes returns the names of the Nodes that the run will drain.
func (r *recipe) listOutdatedNodes(ctx context.Context) ([]string, error) {
	isNodeUpToDate := map[string]bool{}
	if _, err := kubeutil.ForEachNode(ctx, r.client, func(node *corev1.Node) {
		version, err := skew.ParseKubernetes(node.Status.NodeInfo.KubeletVersion)
		isNodeUpToDate[node.Name] = err == nil && version.Matches(r.To) && !eviction.CordonedBy(node, cordonOwner)
	}); err != nil {
		return nil, err
	}
	var names []string
	for _, m := range r.machines {
		m, err := m.discover(ctx)
		if err != nil {
			return nil, err
		}
		isUpToDate, hasNode := isNodeUpToDate[m.Name]
		if isUpToDate {
			installed, target, err := m.fetchIdentities(ctx)
			if err != nil {
				return nil, err
			}
			isUpToDate = installed == target
		}
		if hasNode && !isUpToDate {
			names = append(names, m.Name)
		}
	}
	return names, nil
}
