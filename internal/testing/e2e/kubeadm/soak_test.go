package kubeadm_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/linearizability"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const lockKey = "/quorate/lock"

// soakScenario is a cluster topology and the recipe that upgrades it. Each schedule boots its own cluster.
// name and actions determine the faults of each seed. After changing one, check that aborts and node losses still occur.
type soakScenario struct {
	name                        string
	schedules, defaultSchedules int
	lab                         lab.Options
	// rollout selects kubeadm.Cluster instead of kubeadm.Node on cp1. kubelets makes it upgrade the kubelets too.
	// Without rollout, kubelets appends the steps of kubeadm.Kubelet for each node.
	rollout, kubelets bool
	// etcdPatch selects Node.EtcdPatchSteps.
	etcdPatch bool
	// failingAPIServer configures the last node's new apiserver with the kubelet's port, so that it cannot start.
	failingAPIServer bool
	// history applies [history.Apply], and upgrades with KeepEdits.
	history bool
	// reversible sets Options.Reversible. revert first completes such an upgrade, and injects the faults into its revert.
	reversible, revert bool
	// via is an intermediate release of the rollout, if any.
	via     string
	actions int
}

func TestSoak(t *testing.T) {
	t.Parallel()
	for _, s := range []soakScenario{
		{name: "only-node", schedules: 8, defaultSchedules: 1, lab: lab.Options{EtcdVersion: testbin.Etcd36Early}, actions: 20},
		{name: "only-node-current-etcd", schedules: 72, actions: 14},
		{name: "with-history", schedules: 6, lab: lab.Options{Addons: true}, history: true, actions: 20},
		{name: "small-cluster", schedules: 8, lab: lab.Options{Workers: 1}, rollout: true, kubelets: true, actions: 23},
		{
			name: "two-hops", schedules: 2, lab: lab.Options{Workers: 1, Releases: lab.Releases[1:]},
			rollout: true, kubelets: true, via: lab.Old, actions: 45,
		},
		{name: "in-place", schedules: 6, lab: lab.Options{Workers: 1}, kubelets: true, actions: 24},
		{name: "etcd-patch", schedules: 4, lab: lab.Options{EtcdVersion: testbin.Etcd36Early}, etcdPatch: true, actions: 10},
		{name: "reversible", schedules: 6, reversible: true, actions: 14},
		{name: "revert", schedules: 6, reversible: true, revert: true, actions: 14},
		{name: "revert-cluster", schedules: 2, lab: lab.Options{ControlPlanes: 3}, rollout: true, reversible: true, revert: true, actions: 40},
		{name: "first-of-three", schedules: 2, lab: lab.Options{ControlPlanes: 3}, actions: 12},
		{name: "external-etcd", schedules: 1, lab: lab.Options{ControlPlanes: 2, ExternalEtcd: true}, rollout: true, actions: 28},
		{
			name: "cluster-with-a-failing-swap", schedules: 1, lab: lab.Options{ControlPlanes: 3, Patches: customizedOptions.Patches},
			rollout: true, failingAPIServer: true, actions: 40,
		},
	} {
		soak.Run(t, soak.Campaign{
			Name: s.name, Schedules: s.schedules, DefaultSchedules: s.defaultSchedules, Parallel: s.parallelism(), Setup: s.newFixture,
		})
	}
}

// parallelism is the number of the scenario's clusters that two cores can run.
func (s soakScenario) parallelism() int {
	if s.lab.ControlPlanes > 1 {
		return 1
	}
	return 2
}

type soakCluster struct {
	soakScenario
	*lab.Cluster
	etcd *clientv3.Client
	// stopWriting checks the acknowledged writes.
	stopWriting func() time.Duration
	stopClients func() linearizability.History

	// actionCount is the number of actions started. lostNode has been powered off or partitioned since action lostAtAction.
	actionCount, lostAtAction int
	lostNode                  *lab.Node
	// kubeletHookStarted holds the nodes on which InstallKubelet may have run.
	kubeletHookStarted map[string]bool
	journalDiscarded   bool
}

func (s soakScenario) newFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	s.lab.ClusterConfiguration = ecdsaKeysConfig
	c := &soakCluster{soakScenario: s, Cluster: lab.Start(t, s.lab), kubeletHookStarted: map[string]bool{}}
	first := c.Node("cp1")
	if s.history {
		history.Apply(t, c.Cluster)
	}
	c.etcd, c.stopWriting = newEtcdClient(t, c.Cluster), startWriter(t, c.Cluster)
	c.stopClients = linearizability.Record(t.Context(), c.etcd, 200*time.Millisecond)
	options := newRecipeOptions(t, first)
	options.EtcdPatchImage, options.KeepEdits, options.Reversible = lab.PatchedEtcdImage, s.history, s.reversible
	node := kubeadm.Node{Host: first.Host(), Options: options}
	var recipe interface {
		Steps() []upgrade.Step
		RevertSteps() []upgrade.Step
	} = node
	if s.rollout {
		recipe = c.newRecipe(t, options)
	}
	steps := recipe.Steps
	switch {
	case s.revert:
		testutil.NoError(t, upgrade.Run(t.Context(), steps()...))
		steps = recipe.RevertSteps
	case s.etcdPatch:
		steps = node.EtcdPatchSteps
	case s.kubelets && !s.rollout:
		steps = func() []upgrade.Step { return append(node.Steps(), c.buildKubeletSteps(t, options)...) }
	}
	if s.failingAPIServer { // The patches are read when the manifests are rendered.
		c.Node("cp3").WriteFile(t, lab.PatchesDir+"/kube-apiserver+json.yaml",
			"[{op: add, path: /spec/containers/0/command/-, value: --secure-port=10250}]")
	}
	return soak.Fixture{
		Steps: steps, Actions: s.actions, Faults: c.listFaults(t, r), MayFail: s.failingAPIServer, Timeout: 15 * time.Minute,
		Secrets: []string{
			regexp.MustCompile(`client-key-data: .{44}(.{32})`).FindStringSubmatch(first.ReadFile(t, "/etc/kubernetes/admin.conf"))[1],
			strings.Split(first.ReadFile(t, "/etc/kubernetes/pki/apiserver-etcd-client.key"), "\n")[1],
		},
		BeforeAction: c.checkAction, Invariant: c.checkInvariants, CheckResult: c.checkResult, PrepareNewRun: c.prepareNewRun,
	}
}

func (c *soakCluster) newRecipe(t *testing.T, options kubeadm.Options) kubeadm.Cluster {
	listMachines := func(nodes []*lab.Node) (all []kubeadm.Machine) {
		for _, n := range nodes {
			all = append(all, kubeadm.Machine{Name: n.Name, Host: n.SSHHost(t, "root")})
		}
		return all
	}
	recipe := kubeadm.Cluster{
		Client: c.Client(), Options: options, ControlPlanes: listMachines(c.ControlPlanes()),
		TakeOut: func(ctx context.Context, m kubeadm.Machine) error { return c.DrainServer(ctx, m.Name) },
		PutBack: func(ctx context.Context, m kubeadm.Machine) error { return c.registerServer(ctx, m.Name) },
	}
	if c.via != "" {
		version, err := skew.ParseKubernetes(c.via)
		testutil.NoError(t, err)
		recipe.Via = []kubeadm.Hop{{To: version, Kubeadm: lab.Binary(t, c.via, "kubeadm")}}
	}
	if c.kubelets {
		recipe.Workers, recipe.InstallKubelet = listMachines(c.Workers()), kubeadm.ShellOnNode(lab.SwitchKubeletScript(t, lab.New))
	}
	return recipe
}

func (c *soakCluster) buildKubeletSteps(t *testing.T, options kubeadm.Options) (steps []upgrade.Step) {
	for _, n := range c.Nodes() {
		steps = append(steps, kubeadm.Kubelet{
			Node: kubeadm.Node{Name: n.Name, Host: n.Host(), Options: options}, IsControlPlane: n.Name == "cp1",
			Install: kubeadm.ShellOnNode(lab.SwitchKubeletScript(t, lab.New)), Client: c.Client(),
		}.Steps()...)
	}
	return steps
}

func (c *soakCluster) registerServer(ctx context.Context, node string) error {
	_, err := c.SendBalancerCommand(ctx, "set server api/"+node+" state ready")
	return err
}

// newEtcdClient returns a client of the etcd endpoints that the first apiserver uses.
func newEtcdClient(t *testing.T, c *lab.Cluster) *clientv3.Client {
	n := c.Node("cp1")
	var server corev1.Pod
	testutil.NoError(t, yaml.Unmarshal([]byte(readManifests(t, n)["kube-apiserver.yaml"]), &server))
	config, err := podflags.ParseEtcd(podflags.Parse(&server, "kube-apiserver")).LoadConfig(t.Context(), n.Host())
	testutil.NoError(t, err)
	client, err := clientv3.New(clientv3.Config{Endpoints: config.Endpoints, TLS: config.TLS, DialOptions: []grpc.DialOption{
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return n.Host().Dial(ctx, "tcp", address) }),
	}})
	testutil.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func (c *soakCluster) listFaults(t *testing.T, r *rand.Rand) []soak.Fault {
	nodes := c.ControlPlanes()
	target, first := nodes[r.IntN(len(nodes))], nodes[0]
	newNodeFault := func(name string, inject, recoverNode func(testing.TB)) soak.Fault {
		return soak.Fault{Name: name, MaxDuration: 20 * time.Second, Inject: func(t *testing.T) func() {
			inject(t)
			c.lostNode, c.lostAtAction = target, c.actionCount
			return func() { c.lostNode = nil; recoverNode(t) }
		}}
	}
	faults := []soak.Fault{
		newNodeFault("partition", target.Partition, target.EndPartition),
		{Name: "member loss", Inject: func(t *testing.T) func() {
			member := target
			if c.lab.ExternalEtcd {
				member = c.Node("etcd")
			}
			member.Run(t, "sh", "-c", "for pid in $(pgrep -x etcd); do kill -KILL $pid; done; true") // The node has its own processes.
			return func() {}
		}},
	}
	if c.rollout {
		faults = append(faults, soak.Fault{Name: "SSH disconnect", Inject: func(t *testing.T) func() {
			target.DisconnectSSH(t)
			return func() {}
		}})
	}
	if r.IntN(3) > 0 { // The tmpfs of the full-disk fault would not survive a power failure.
		return append(faults, newNodeFault("node loss", target.PowerOff, target.PowerOn))
	}
	first.Run(t, "sh", "-c", `mkdir "$0" && mount -t tmpfs -o size=300m tmpfs "$0"`, stateDir)
	return append(faults, soak.Fault{Name: "full disk", MaxDuration: 10 * time.Second, Inject: func(t *testing.T) func() {
		first.Run(t, "sh", "-c", `! cat /dev/zero >"$0"/filler`, stateDir)
		return func() { first.Run(t, "rm", stateDir+"/filler") }
	}})
}

var nodeName = regexp.MustCompile(`\b(cp|w)\d\b`)

func (c *soakCluster) checkAction(t *testing.T, step string, a upgrade.Action) {
	c.actionCount++
	node := nodeName.FindString(a.Summary + " " + step + " cp1")
	if strings.Contains(a.Summary, "install kubelet") {
		c.kubeletHookStarted[node] = true
	}
	// The action right after a loss may have been decided before it.
	if a.ID == "stop etcd" && c.lostNode != nil && c.lostNode.Name != node && c.actionCount > c.lostAtAction+1 {
		t.Errorf("the quorum is lost: %s stops its member while %s is down", node, c.lostNode.Name)
	}
}

func (c *soakCluster) checkInvariants(t *testing.T) {
	for _, n := range c.ControlPlanes() {
		if !n.IsOn() {
			continue
		}
		kinds, expectedCount := n.Run(t, "sh", "-c", "grep -h '^kind:' /etc/kubernetes/manifests/*"), len(components)
		if c.lab.ExternalEtcd {
			expectedCount--
		}
		expectEqual(t, "the manifests of "+n.Name, strings.Repeat("kind: Pod\n", expectedCount), kinds)
		if members := strings.Count(n.Run(t, "ps", "-eo", "stat,comm"), " etcd\n"); members > 1 {
			t.Errorf("%s has %d etcd processes", n.Name, members)
		}
	}
}

func (c *soakCluster) prepareNewRun(t *testing.T) {
	c.journalDiscarded = true
	lab.WaitUntil(t, "the deletion of the lock", func(ctx context.Context) error {
		_, err := c.etcd.Delete(ctx, lockKey)
		for _, n := range c.ControlPlanes() {
			err = errors.Join(err, c.registerServer(ctx, n.Name))
		}
		return err
	})
}

func (c *soakCluster) checkResult(t *testing.T, err error) {
	t.Logf("the run ended with: %v", err)
	if c.failingAPIServer && !errors.Is(err, manifests.ReasonCrashLoop) && !errors.Is(err, upgrade.ReasonAborted) {
		t.Errorf("an apiserver that cannot start ended the run with %v", err)
	}
	servers, statsErr := c.SendBalancerCommand(t.Context(), "show stat")
	if testutil.NoError(t, statsErr); strings.Contains(servers, "DRAIN") {
		t.Fatalf("a server is still deregistered from the load balancer:\n%s", servers)
	}
	for i, n := range c.ControlPlanes() {
		version := ""
		switch {
		case err == nil && c.revert, c.etcdPatch:
			version = lab.Old
		case err == nil && (c.rollout || i == 0):
			version = lab.New
		case c.failingAPIServer && n.Name == "cp3":
			version = lab.Old
		}
		lab.WaitUntil(t, n.Name, func(ctx context.Context) error { return checkAPIServer(ctx, n, version) })
		residue := fmt.Sprint(readManifests(t, n)) + n.Run(t, "nft", "list", "tables")
		if c.reversible && (!c.revert || err != nil) {
			residue = strings.ReplaceAll(residue, "quorate.io/revert-", "")
		}
		if strings.Contains(residue, "quorate") && !c.journalDiscarded {
			t.Errorf("an interim annotation or a firewall table remains on %s:\n%s", n.Name, residue)
		}
	}
	lab.WaitUntil(t, "the lock", func(ctx context.Context) error {
		lock, err := c.etcd.Get(ctx, lockKey)
		if err == nil && len(lock.Kvs) > 0 {
			t.Errorf("the lock was not released: %s", lock.Kvs[0].Value)
		}
		return err
	})
	if c.etcdPatch && err == nil {
		status := testutil.Must(c.etcd.Status(t.Context(), c.etcd.Endpoints()[0]))
		expectEqual(t, "etcd's version", testbin.Etcd36, status.Version)
	}
	c.stopWriting()
	testutil.NoError(t, c.stopClients().Check())
	if c.history {
		history.Verify(t, c.Cluster)
	}

	nodes, listErr := c.Client().CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, listErr)
	for _, n := range nodes.Items {
		upgraded := n.Status.NodeInfo.KubeletVersion == lab.New
		// A node stays cordoned only if its kubelet may be partially installed.
		if n.Spec.Unschedulable && (upgraded || !c.kubeletHookStarted[n.Name]) && (err == nil || !c.journalDiscarded) {
			t.Errorf("%s is still cordoned", n.Name)
		}
		if err == nil && c.kubelets && !upgraded {
			t.Errorf("%s has the kubelet %s", n.Name, n.Status.NodeInfo.KubeletVersion)
		}
	}
}
