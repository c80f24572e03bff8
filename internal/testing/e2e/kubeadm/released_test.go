package kubeadm_test

import (
	"context"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// The recipes share one cluster, of which each subtest upgrades a part: cp1, then cp2, then w1.
func TestRecipes_ResumeReleasedJournals(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{ControlPlanes: 2, Workers: 1, ClusterConfiguration: ecdsaKeysConfig})
	runStage(t, "the first rejection names the edits of all nodes", func(t *testing.T) { testConcurrentInspection(t, c) })
	for _, part := range []struct {
		name string
		test func(*testing.T, *lab.Cluster, journaltest.Outcome)
	}{{"Node", testReleasedNode}, {"Cluster control plane", testReleasedControlPlane}, {"Cluster worker", testReleasedWorker}} {
		if !t.Run(part.name, func(t *testing.T) {
			journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
				waitForLoadBalancer(t, c)
				part.test(t, c, outcome)
				expectEqual(t, "the lock", nil, observeEtcd(t, c.Node("cp1")).Lock)
				waitForLoadBalancer(t, c)
				expectEqual(t, "marks on Nodes", nil, nodetest.ListMarks(t, c.Client()))
			})
		}) {
			return
		}
	}
}

// failingHost is a machine on which the matching commands exit with status 1.
type failingHost struct {
	host.Host
	matches func(host.Command) bool
}

func (h failingHost) Run(ctx context.Context, command host.Command) ([]byte, error) {
	if h.matches(command) {
		command = host.Command{Path: "false"}
	}
	return h.Host.Run(ctx, command)
}

// newNodeScenario returns a scenario whose artifacts are the node's state directory and interim annotations.
// It deletes the directories of earlier runs.
func newNodeScenario(
	t *testing.T, n *lab.Node, name string, checkpoint journaltest.Checkpoint, steps func() []upgrade.Step,
) journaltest.Scenario {
	n.Run(t, "sh", "-c", "rm -rf "+stateDir+"/*/")
	return journaltest.Scenario{
		Fixture: "27a4e7f/" + name, Steps: steps, Checkpoint: checkpoint,
		Artifacts: func() []string {
			lines := journaltest.ListFiles(t, n.Host(), stateDir)
			for _, file := range journaltest.ListFiles(t, n.Host(), "/etc/kubernetes/manifests") {
				for _, mark := range regexp.MustCompile(`quorate.*`).FindAllString(n.ReadFile(t, file), -1) {
					lines = append(lines, path.Base(file)+": "+mark)
				}
			}
			return lines
		},
		RemoveArtifact: func(line string) {
			if strings.HasPrefix(line, stateDir) {
				n.Run(t, "rm", line)
			}
		},
		OptionalActions: regexp.MustCompile(`^(undo )?(drained|end|mark again|exited) |renewal$|^move`),
		OpaqueMemoKeys:  []string{"before"},
	}
}

// checkControlPlane checks a node's versions, and that a rollback has restored its manifests byte for byte.
func checkControlPlane(t *testing.T, n *lab.Node, outcome journaltest.Outcome, originalManifests map[string]string) {
	t.Helper()
	testutil.NoError(t, checkAPIServer(t.Context(), n, journaltest.Select(outcome, lab.Old, lab.New)))
	for name, text := range readManifests(t, n) {
		isUnchanged := text == originalManifests[name]
		if isUnchanged != (outcome == journaltest.RolledBack) || strings.Contains(text, "quorate") {
			t.Errorf("unexpected content in %s of %s after the run was %s:\n%s", name, n.Name, outcome, text)
		}
	}
	member, err := observeEtcd(t, n).Find(n.Name)
	testutil.NoError(t, err)
	expectEqual(t, "state of the etcd member", etcdutil.MemberServing, member.State)
}

// At the checkpoint the apiserver has stopped and etcd is stopping. nft fails, so the journal has the reason FirewallFailed.
func testReleasedNode(t *testing.T, c *lab.Cluster, outcome journaltest.Outcome) {
	n := c.Node("cp1")
	originalManifests := readManifests(t, n)
	isNft := func(command host.Command) bool { return command.Path == "nft" }
	recipe := kubeadm.Node{Options: newRecipeOptions(t, n), Host: failingHost{n.Host(), isNft}}
	scenario := newNodeScenario(t, n, "node", journaltest.Checkpoint{Action: "stop etcd"}, recipe.Steps)
	endAndCompareTranscript(t, "node", journaltest.Interrupt(t, scenario), outcome)
	checkControlPlane(t, n, outcome, originalManifests)
}

// newClusterRecipe returns the recipe without workers, and moves etcd's leadership to cp2, so that the order is deterministic.
func newClusterRecipe(t *testing.T, c *lab.Cluster, deregistered map[string]bool) kubeadm.Cluster {
	config, err := etcdutil.KubeadmConfig(t.Context(), c.Node("cp2").Host(), "")
	testutil.NoError(t, err)
	etcd, err := etcdutil.New(config)
	testutil.NoError(t, err)
	testutil.NoError(t, upgrade.Run(t.Context(), etcdutil.MoveLeader{Cluster: etcd, To: "cp2"}))
	return kubeadm.Cluster{
		Client: c.Client(), Options: newRecipeOptions(t, c.Node("cp1")),
		ControlPlanes:  []kubeadm.Machine{{Name: "cp1", Host: c.Node("cp1").Host()}, {Name: "cp2", Host: c.Node("cp2").Host()}},
		InstallKubelet: kubeadm.ShellOnNode(lab.SwitchKubeletScript(t, lab.New)),
		TakeOut: func(ctx context.Context, m kubeadm.Machine) error {
			deregistered[m.Name] = true
			return c.DrainServer(ctx, m.Name)
		},
		PutBack: func(ctx context.Context, m kubeadm.Machine) error {
			delete(deregistered, m.Name)
			return c.EnableServer(ctx, m.Name)
		},
	}
}

func checkKubeletVersion(t *testing.T, c *lab.Cluster, name string, outcome journaltest.Outcome) {
	t.Helper()
	node, err := c.Client().CoreV1().Nodes().Get(t.Context(), name, metav1.GetOptions{})
	testutil.NoError(t, err)
	expectEqual(t, "kubelet version of "+name, journaltest.Select(outcome, lab.Old, lab.New), node.Status.NodeInfo.KubeletVersion)
}

// At the checkpoint cp2 is deregistered from the load balancer, and its apiserver is stopping.
func testReleasedControlPlane(t *testing.T, c *lab.Cluster, outcome journaltest.Outcome) {
	n, deregistered := c.Node("cp2"), map[string]bool{}
	originalManifests, recipe := readManifests(t, n), newClusterRecipe(t, c, deregistered)
	checkpoint := journaltest.Checkpoint{Step: "control plane 2/2", Action: "stop kube-apiserver"}
	scenario := newNodeScenario(t, n, "cluster-control-plane", checkpoint, recipe.Steps)
	endAndCompareTranscript(t, "cluster", journaltest.Interrupt(t, scenario), outcome)
	checkControlPlane(t, n, outcome, originalManifests)
	checkKubeletVersion(t, c, "cp1", outcome)
	checkKubeletVersion(t, c, "cp2", outcome)
	expectEqual(t, "deregistered nodes", map[string]bool{}, deregistered)
}

// At the checkpoint w1 is drained, and kubeadm has failed on it, so the journal has the reason KubeadmFailed.
func testReleasedWorker(t *testing.T, c *lab.Cluster, outcome journaltest.Outcome) {
	n, recipe, kubeadmFails := c.Node("w1"), newClusterRecipe(t, c, map[string]bool{}), true
	upgradeConfigFlag := regexp.MustCompile(`^--config=` + stateDir + `/\w+/upgrade\.json$`)
	recipe.Workers = []kubeadm.Machine{{Name: n.Name, Host: failingHost{n.Host(), func(command host.Command) bool {
		return kubeadmFails && slices.ContainsFunc(command.Args, upgradeConfigFlag.MatchString)
	}}}}
	checkpoint := journaltest.Checkpoint{Step: "upgrade w1", Action: `" configure`, Failed: true}
	scenario := newNodeScenario(t, n, "cluster-worker", checkpoint, recipe.Steps)
	listFiles := scenario.Artifacts
	scenario.Artifacts = func() []string { return append(listFiles(), nodetest.ListMarks(t, c.Client())...) }
	interrupted := journaltest.Interrupt(t, scenario)
	kubeadmFails = false
	interrupted.End(outcome)
	checkKubeletVersion(t, c, n.Name, outcome)
}
