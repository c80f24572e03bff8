package kubeadm_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// runRevert runs the example with only --revert and a state directory, which is not that of the upgrade.
func runRevert(tb testing.TB, n *lab.Node, expectedStatus int) string {
	tb.Helper()
	cmd := n.Command(tb.Context(), testbin.Example(tb, "upgrade-node"), "--revert", "--state-dir=/var/lib/revert")
	out, err := cmd.CombinedOutput()
	if _, isBenchmark := tb.(*testing.B); !isBenchmark || err != nil || testing.Verbose() {
		tb.Logf("upgrade-node --revert on %s:\n%s", n.Name, out)
	}
	if cmd.ProcessState == nil || cmd.ProcessState.ExitCode() != expectedStatus {
		tb.Fatalf("upgrade-node --revert ended with %v, expected status %d", err, expectedStatus)
	}
	return string(out)
}

// expectEmulation checks that the three processes of n run the new release and emulate the old one.
func expectEmulation(tb testing.TB, n *lab.Node) {
	tb.Helper()
	info := testutil.Must(kubernetes.NewForConfigOrDie(n.RESTConfig()).ServerVersion())
	expectEqual(tb, "the apiserver's versions", lab.New+" "+strings.Split(lab.Old, ".")[1], info.GitVersion+" "+info.EmulationMinor)
	processes := n.Run(tb, "pgrep", "-af", "^kube-(apiserver|controller-manager|scheduler)")
	expectEqual(tb, "the number of emulating processes", 3, strings.Count(processes, "--emulated-version="))
}

// describeHeldState returns what a reversible upgrade must not change.
func describeHeldState(tb testing.TB, c *lab.Cluster) []string {
	tb.Helper()
	waitForLoadBalancer(tb, c)
	n := c.Node("cp1")
	return []string{
		listContainers(tb, n)["etcd"], n.ReadFile(tb, "/var/lib/kubelet/config.yaml"), n.ReadFile(tb, "/etc/kubernetes/pki/apiserver.crt"),
		c.Kubectl(tb, "-n=kube-system", "get", "daemonsets,deployments", "-o=jsonpath={..image}"),
		c.Kubectl(tb, "-n=kube-system", "get", "configmap/kubeadm-config", "-o=jsonpath={.data}"),
	}
}

func newLineMatcher(text string) func(string) bool {
	return func(line string) bool { return strings.Contains(line, " acting ") && strings.Contains(line, text) }
}

func TestNode_ReversibleWithHistory_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{
		Addons: true, ClusterConfiguration: ecdsaKeysConfig, Patches: customizedOptions.Patches, EtcdVersion: testbin.Etcd36Early,
	})
	n := c.Node("cp1")
	history.Apply(t, c)
	original, held, stopWriting := readManifests(t, n), describeHeldState(t, c), startWriter(t, c)
	patchImage := "--etcd-patch-image=" + lab.PatchedEtcdImage

	runStage(t, "reversible", func(t *testing.T) {
		runUpgradeNode(t, n, 0, "--reversible", "--keep-edits", patchImage)
		expectEmulation(t, n)
		expectEqual(t, "the held state", held, describeHeldState(t, c))
		history.Verify(t, c)
		report := runDoctor(t, n, 0, "--kubeadm-config", lab.UnpinnedUpgradeConfig)
		expectContains(t, report, "UpgradeUncommitted", "--revert", "(emulating ")
		expectAbsent(t, report, "quorate.io/revert", "--emulated-version")
	})
	runStage(t, "an alpha gate that was added since blocks the revert", func(t *testing.T) {
		const path, flag = "/etc/kubernetes/manifests/kube-scheduler.yaml", "    - --leader-elect=true\n"
		manifest := n.ReadFile(t, path)
		n.WriteFile(t, path, strings.Replace(manifest, flag, flag+"    - --feature-gates=CBORServingAndStorage=true\n", 1))
		expectContains(t, runRevert(t, n, 1), "NotReversible", "CBORServingAndStorage")
		n.WriteFile(t, path, manifest)
	})
	runStage(t, "revert without the run directory", func(t *testing.T) {
		n.Run(t, "rm", "-r", stateDir)
		runRevert(t, n, 0)
		expectNodeVersions(t, n, lab.Old, testbin.Etcd36Early)
		expectEqual(t, "the held state", held, describeHeldState(t, c))
		for name, text := range readManifests(t, n) { // Kept edits change the order of flags and volumes.
			expectEqual(t, "the lines of "+name, sortLines(original[name]), sortLines(text))
		}
		history.Verify(t, c)
	})
	runStage(t, "reversible again, with the recorded edits", func(t *testing.T) {
		runUpgradeNode(t, n, 0, "--reversible", patchImage)
		expectEmulation(t, n)
	})
	runStage(t, "commit", func(t *testing.T) {
		expectAbsent(t, runUpgradeNode(t, n, 0, patchImage), "ComponentTooNew", "after the upgrade")
		expectNodeVersions(t, n, lab.New, testbin.Etcd37)
		expectAbsent(t, fmt.Sprint(readManifests(t, n)), "emulated-version")
		expectContains(t, readManifests(t, n)["kube-apiserver.yaml"], "example.test/patched")
		history.Verify(t, c)
		expectContains(t, describeHeldState(t, c)[3], "kube-proxy:"+lab.New)
		expectContains(t, runRevert(t, n, 1), "NotReversible")
		expectContains(t, runUpgradeNode(t, n, 1, "--reversible"), "NotReversible")
	})
	stopWriting()
}

func sortLines(text string) []string { return slices.Sorted(strings.Lines(text)) }

func TestNode_ReversibleUnderFaults_Long(t *testing.T) {
	options := customizedOptions
	options.ClusterConfiguration += "\n" + ecdsaKeysConfig
	c := lab.Start(t, options)
	n := c.Node("cp1")
	original, stopWriting := readManifests(t, n), startWriter(t, c)

	runStage(t, "an alpha gate and an alpha API are rejected", func(t *testing.T) {
		addExtraArgument(t, c, "kube-api-qps", "feature-gates", "CBORServingAndStorage=true")
		addExtraArgument(t, c, "event-ttl", "runtime-config", "api/alpha=true")
		expectContains(t, runUpgradeNode(t, n, 1, "--reversible"), "NotReversible", "CBORServingAndStorage", "api/alpha")
		expectEqual(t, "the manifests", original, readManifests(t, n))
	})
	runStage(t, "a killed reversible upgrade is reverted", func(t *testing.T) {
		expectEqual(t, "killed", true, runAndKill(t, n, newLineMatcher("start kube-scheduler"), "--reversible"))
		expectContains(t, runUpgradeNode(t, n, 0, "--revert"), "ending the unfinished run")
		expectNodeVersions(t, n, lab.Old, testbin.Etcd36)
		expectEqual(t, "the manifests", original, readManifests(t, n))
	})
	runStage(t, "a killed reversible upgrade resumes", func(t *testing.T) {
		expectAbsent(t, runUpgradeNode(t, n, 0, "--reversible", "--dry-run"), "NO RETURN", "stop etcd", "WrongVersion")
		expectEqual(t, "killed", true, runAndKill(t, n, newLineMatcher("stop kube-apiserver"), "--reversible"))
		runUpgradeNode(t, n, 0, "--reversible")
		expectEmulation(t, n)
		containers := listContainers(t, n)
		expectContains(t, runUpgradeNode(t, n, 0, "--reversible"), "nothing to do")
		expectContains(t, runUpgradeNode(t, n, 0, "--revert", "--dry-run"), "kube-apiserver:"+lab.Old)
		expectEqual(t, "the containers", containers, listContainers(t, n))
	})
	runStage(t, "a killed revert resumes, with a broken apiserver and a later reconfiguration", func(t *testing.T) {
		reconfigure := func(extraArgs string) error {
			return upgrade.Run(t.Context(), kubeadm.Reconfigure{
				Rolling: kubeadm.Rolling{ControlPlanes: []kubeadm.Machine{{Name: n.Name, Host: n.Host()}}, StateDir: stateDir},
				Kubeadm: lab.Binary(t, lab.New, "kubeadm"),
				Config:  []byte("apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nscheduler: {extraArgs: [" + extraArgs + "]}"),
			}.Steps()...)
		}
		expectContains(t, fmt.Sprint(reconfigure("{name: feature-gates, value: CBORServingAndStorage=true}")), "NotReversible")
		testutil.NoError(t, reconfigure(`{name: kube-api-qps, value: "61"}`))
		expectEmulation(t, n)
		original["kube-scheduler.yaml"] = strings.Replace(original["kube-scheduler.yaml"], "qps=60", "qps=61", 1)
		n.BreakAPIServer(t)
		expectEqual(t, "killed", true, runAndKill(t, n, newLineMatcher("start kube-scheduler"), "--revert"))
		runUpgradeNode(t, n, 0, "--revert")
		expectNodeVersions(t, n, lab.Old, testbin.Etcd36)
		expectEqual(t, "the manifests", original, readManifests(t, n))
		expectContains(t, runUpgradeNode(t, n, 0, "--revert"), "nothing to revert")
	})
	stopWriting()
}

func TestNode_JoinDuringReversibleUpgrade_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
	first := c.Node("cp1")
	runUpgradeNode(t, first, 0, "--reversible")
	waitForLoadBalancer(t, c)
	second := c.AddNode(t, lab.NodeOptions{ControlPlane: true})
	second.Join(t)
	lab.WaitUntil(t, "the new node's apiserver", func(ctx context.Context) error { return checkAPIServer(ctx, second, lab.Old) })
	c.WaitSystemPods(t)

	runStage(t, "a node with a broken apiserver reverts through its peer", func(t *testing.T) {
		first.BreakAPIServer(t)
		runRevert(t, first, 0)
		expectNodeVersions(t, first, lab.Old, testbin.Etcd36)
	})
	runStage(t, "a commit on another node ends the way back", func(t *testing.T) {
		runUpgradeNode(t, first, 0, "--reversible")
		runUpgradeNode(t, second, 0)
		expectContains(t, runRevert(t, first, 1), "NotReversible")
		expectContains(t, runDoctor(t, first, 0), "partly committed")
		expectEmulation(t, first)
	})
}

// BenchmarkRevertNode reverts a one-node reversible upgrade, and checks that no acknowledged write is lost.
func BenchmarkRevertNode(b *testing.B) {
	c := lab.Start(b, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	stopWriting := startWriter(b, c)
	var slowest time.Duration
	for b.Loop() {
		b.StopTimer()
		waitForLoadBalancer(b, c)
		if out, err := newUpgradeCommand(b, n, "--reversible").CombinedOutput(); err != nil {
			b.Fatalf("%v\n%s", err, out)
		}
		c.WaitSystemPods(b)
		started := time.Now()
		b.StartTimer()
		runRevert(b, n, 0)
		slowest = max(slowest, time.Since(started))
	}
	b.ReportMetric(slowest.Seconds(), "s-slowest")
	expectNodeVersions(b, n, lab.Old, testbin.Etcd36)
	stopWriting()
}
