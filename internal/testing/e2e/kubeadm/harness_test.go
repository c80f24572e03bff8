// Package kubeadm_test tests package kubeadm and examples/upgrade-node on lab clusters.
package kubeadm_test

import (
	"bufio"
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const stateDir = "/var/lib/quorate"

var components = []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"}

func newRecipeOptions(tb testing.TB, n *lab.Node) kubeadm.Options {
	tb.Helper()
	target, err := skew.ParseKubernetes(lab.New)
	testutil.NoError(tb, err)
	return kubeadm.Options{
		To: target, StateDir: stateDir,
		Kubeadm: lab.Binary(tb, lab.New, "kubeadm"), Config: []byte(n.ReadFile(tb, lab.UpgradeConfig)),
	}
}

func newUpgradeCommand(tb testing.TB, n *lab.Node, args ...string) *lab.Cmd {
	tb.Helper()
	args = append([]string{
		"--to", lab.New, "--kubeadm", lab.Binary(tb, lab.New, "kubeadm"), "--kubeadm-config", lab.UpgradeConfig, "--state-dir", stateDir,
	}, args...)
	return n.Command(tb.Context(), testbin.Example(tb, "upgrade-node"), args...)
}

// runUpgradeNode runs the example, checks its exit status, and returns its output.
func runUpgradeNode(tb testing.TB, n *lab.Node, expectedStatus int, args ...string) string {
	tb.Helper()
	cmd := newUpgradeCommand(tb, n, args...)
	out, err := cmd.CombinedOutput()
	tb.Logf("upgrade-node on %s:\n%s", n.Name, out)
	if cmd.ProcessState == nil || cmd.ProcessState.ExitCode() != expectedStatus {
		tb.Fatalf("upgrade-node ended with %v, expected status %d", err, expectedStatus)
	}
	return string(out)
}

// runAndKill runs the example and sends it SIGKILL at the first output line for which shouldKill is true.
// It returns false if the example succeeded without such a line.
func runAndKill(t *testing.T, n *lab.Node, shouldKill func(line string) bool, args ...string) bool {
	t.Helper()
	cmd := newUpgradeCommand(t, n, args...)
	out, err := cmd.StdoutPipe()
	testutil.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	testutil.NoError(t, cmd.Start())
	for lines := bufio.NewScanner(out); lines.Scan(); {
		t.Log(lines.Text())
		if shouldKill(lines.Text()) {
			_, _ = cmd.Process.Kill(), cmd.Wait()
			t.Log("killed")
			return true
		}
	}
	if err := cmd.Wait(); err != nil {
		t.Fatalf("upgrade-node: %v", err)
	}
	return false
}

func expectContains(tb testing.TB, text string, expected ...string) {
	tb.Helper()
	for _, part := range expected {
		if !strings.Contains(text, part) {
			tb.Errorf("the output does not contain %q", part)
		}
	}
}

func readManifests(tb testing.TB, n *lab.Node) map[string]string {
	tb.Helper()
	files := map[string]string{}
	for _, name := range strings.Fields(n.Run(tb, "ls", "/etc/kubernetes/manifests")) {
		files[name] = n.ReadFile(tb, "/etc/kubernetes/manifests/"+name)
	}
	return files
}

// listContainers returns the IDs of the static pods' running containers, by name.
func listContainers(tb testing.TB, n *lab.Node) map[string]string {
	tb.Helper()
	pods, err := manifests.ObservePods(tb.Context(), manifests.Node{Host: n.Host()})
	testutil.NoError(tb, err)
	ids := map[string]string{}
	for _, pod := range pods {
		for _, c := range pod.Containers {
			if c.Running {
				ids[c.Name] = c.ID
			}
		}
	}
	return ids
}

// listServerContainers returns the container IDs of etcd and the apiserver.
func listServerContainers(tb testing.TB, n *lab.Node) [2]string {
	tb.Helper()
	running := listContainers(tb, n)
	return [2]string{running["etcd"], running["kube-apiserver"]}
}

func expectEqual[T any](tb testing.TB, subject string, expected, actual T) {
	tb.Helper()
	if diff := cmp.Diff(expected, actual); diff != "" {
		tb.Fatalf("%s (-expected +actual):\n%s", subject, diff)
	}
}

// checkAPIServer returns nil if the node's own apiserver can read from etcd and, unless version is empty, has that version.
func checkAPIServer(ctx context.Context, n *lab.Node, version string) error {
	client := kubernetes.NewForConfigOrDie(n.RESTConfig())
	if _, err := client.CoreV1().Namespaces().Get(ctx, "default", metav1.GetOptions{}); err != nil {
		return err
	}
	info, err := client.ServerVersion()
	if err == nil && version != "" && info.GitVersion != version {
		return fmt.Errorf("the apiserver runs %s, expected %s", info.GitVersion, version)
	}
	return err
}

func observeEtcd(tb testing.TB, n *lab.Node) etcdutil.Health {
	tb.Helper()
	config, err := etcdutil.KubeadmConfig(tb.Context(), n.Host(), "")
	testutil.NoError(tb, err)
	c, err := etcdutil.New(config)
	testutil.NoError(tb, err)
	health, err := etcdutil.ObserveHealth(tb.Context(), c, etcdutil.HealthOptions{})
	testutil.NoError(tb, err)
	return health
}

// expectNodeVersions checks that a node with stacked etcd is healthy at the given versions, and that the run has left
// neither the lock nor an interim annotation.
func expectNodeVersions(tb testing.TB, n *lab.Node, apiServerVersion, etcdVersion string) {
	tb.Helper()
	if err := checkAPIServer(tb.Context(), n, apiServerVersion); err != nil {
		tb.Fatal(err)
	}
	health := observeEtcd(tb, n)
	if member, _ := health.Find(n.Name); member.Version != etcdVersion || health.Lock != nil {
		tb.Fatalf("etcd runs %s, expected %s; the lock is %v", member.Version, etcdVersion, health.Lock)
	}
	// Controllers that lost their lease in an outage exit, and the kubelet restarts them.
	lab.WaitUntil(tb, "all four components", func(context.Context) error {
		if running := listContainers(tb, n); len(running) < len(components) {
			return fmt.Errorf("the running containers are %v", running)
		}
		return nil
	})
	for name, text := range readManifests(tb, n) {
		if strings.Contains(text, "quorate") {
			tb.Errorf("%s still has an interim annotation", name)
		}
	}
}

// editClusterConfiguration replaces text in kubeadm-config until the test ends.
func editClusterConfiguration(t *testing.T, c *lab.Cluster, from, to string) {
	t.Helper()
	edit := func(from, to string) {
		configMaps := c.Client().CoreV1().ConfigMaps("kube-system")
		config, err := configMaps.Get(context.Background(), "kubeadm-config", metav1.GetOptions{})
		if err != nil || !strings.Contains(config.Data["ClusterConfiguration"], from) {
			t.Fatalf("kubeadm-config has no %q: %v\n%s", from, err, config.Data)
		}
		config.Data["ClusterConfiguration"] = strings.Replace(config.Data["ClusterConfiguration"], from, to, 1)
		if _, err := configMaps.Update(context.Background(), config, metav1.UpdateOptions{}); err != nil {
			t.Fatal(err)
		}
	}
	waitForLoadBalancer(t, c)
	edit(from, to)
	t.Cleanup(func() {
		if !t.Failed() {
			waitForLoadBalancer(t, c)
			edit(to, from)
		}
	})
}

// addExtraArgument inserts an extra argument into kubeadm-config, before an existing one, until the test ends.
func addExtraArgument(t *testing.T, c *lab.Cluster, existing, name, value string) {
	t.Helper()
	waitForLoadBalancer(t, c)
	config := c.Kubectl(t, "-n=kube-system", "get", "configmap/kubeadm-config", "-o=jsonpath={.data.ClusterConfiguration}")
	line := regexp.MustCompile(`(?m)^( *)- name: ` + existing + `$`).FindStringSubmatch(config)
	if line == nil {
		t.Fatalf("kubeadm-config has no extra argument %s:\n%s", existing, config)
	}
	editClusterConfiguration(t, c, line[0], fmt.Sprintf("%s- {name: %s, value: %q}\n%s", line[1], name, value, line[0]))
}

// waitForLoadBalancer waits until the load balancer has a ready apiserver.
func waitForLoadBalancer(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	lab.WaitUntil(tb, "the load balancer", func(ctx context.Context) error {
		_, err := c.Client().CoreV1().Namespaces().Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}
