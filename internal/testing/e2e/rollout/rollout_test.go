package rollout_test

import (
	"context"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// All stages share one cluster, because booting it takes half of the time.
// Three workers give a canary, and then a batch whose pods share one PodDisruptionBudget.
func TestRollout(t *testing.T) {
	c := lab.Start(t, lab.Options{
		ControlPlanes: 3, Workers: 3, Addons: true, EtcdVersion: testbin.Etcd36Early,
		ClusterConfiguration: ecdsaKeysConfig,
	})
	i := newInstaller(t, c)
	waitWhileBlocked := fmt.Sprintf("while [ -e '%s' ]; do sleep 0.1; done; ", i.resolvePath("block"))
	maps.Copy(i.inventory, object{
		"workers": formatNodes(t, c.Workers()), "maxUnavailable": 2, "etcdPatchImage": lab.PatchedEtcdImage,
		"onNode": object{
			"installKubelet": "if [ -e /opt/broken ]; then echo no such package >&2; exit 1; fi; " + lab.SwitchKubeletScript(t, lab.New),
		},
		"here": object{
			"takeOut": waitWhileBlocked + formatBalancerScript("drain"), "putBack": formatBalancerScript("ready"),
			"gate": fmt.Sprintf(`echo "$NODE" >>'%s'`, i.resolvePath("gates")),
		},
	})
	c.Kubectl(t, "create", "deployment", "web", "--replicas=3", "--image", lab.PauseImage)
	c.Kubectl(t, "create", "pdb", "web", "--selector=app=web", "--min-available=2")
	c.Kubectl(t, "rollout", "status", "deployment/web")
	c.WaitSystemPods(t)

	var output string
	stages := []struct {
		name string
		run  func(t *testing.T)
	}{
		{"rejects invalid input before any pod stops", func(t *testing.T) { testRejections(t, i) }},
		{"registers the node and releases the lock when aborted", func(t *testing.T) { testAbort(t, i) }},
		{"resumes after a kill, a connection loss and a power loss", func(t *testing.T) { output = testFaults(t, i) }},
		{"keeps the order", func(t *testing.T) { testOrder(t, i, output) }},
		{"finishes in a new run after the hook is fixed", func(t *testing.T) { testRerun(t, i) }},
		{"has nothing to do, also with a hop that it has passed", func(t *testing.T) {
			i.inventory["via"] = []object{{"version": lab.Old, "kubeadm": "/opt/removed-kubeadm"}}
			before := listContainers(t, c)
			for line := range strings.Lines(i.run(t, 0, nil)) {
				if strings.Contains(line, " acting ") && !strings.Contains(line, "the cluster lock") {
					t.Errorf("unexpected action: %s", line)
				}
			}
			expectEqual(t, "the containers", before, listContainers(t, c))
		}},
	}
	checkDown, checkBudget := watchControlPlane(t, c), watchBudget(t, c)
	for _, stage := range stages {
		if !t.Run(stage.name, stage.run) {
			break
		}
	}
	checkDown()
	checkBudget()
}

func testRejections(t *testing.T, i *installer) {
	before := listContainers(t, i.Cluster)
	expectRejected := func(key string, value any, expected ...string) {
		t.Helper()
		old := i.inventory[key]
		i.inventory[key] = value
		expectContains(t, i.run(t, 1, nil), expected...)
		i.inventory[key] = old
	}
	expectRejected("controlPlanes", formatNodes(t, i.ControlPlanes()[:2]), "cp3 is a control-plane node")
	swapped := formatNodes(t, i.Workers())
	swapped[0]["name"], swapped[1]["name"] = "w2", "w1"
	expectRejected("workers", swapped, "w1: the machine's boot ID")
	unknownHosts := maps.Clone(i.inventory["ssh"].(object))
	unknownHosts["knownHosts"] = "empty"
	i.writeFile(t, "empty", "")
	expectRejected("ssh", unknownHosts, "SSHHostKey")

	i.Node("w3").Run(t, "ln", "-sf", lab.Binary(t, lab.Old, "kubeadm"), kubeadmPath)
	expectContains(t, i.run(t, 1, nil), "w3: kubeadm has version")
	i.Node("w3").Run(t, "ln", "-sf", lab.Binary(t, lab.New, "kubeadm"), kubeadmPath)

	const kubeletConfig = "/var/lib/kubelet/config.yaml"
	original := i.Node("w2").ReadFile(t, kubeletConfig)
	i.Node("w2").WriteFile(t, kubeletConfig, original+"containerLogMaxFiles: 9\n")
	expectContains(t, i.run(t, 1, nil), "w2: kubelet:containerLogMaxFiles")
	i.Node("w2").WriteFile(t, kubeletConfig, original)

	i.Kubectl(t, "create", "pdb", "second", "--selector=app=web", "--min-available=1")
	expectContains(t, i.run(t, 1, nil), "BudgetsOverlap")
	i.Kubectl(t, "delete", "pdb", "second")

	expectContains(t, i.run(t, 0, nil, "--dry-run"),
		"stop etcd and start it from "+lab.PatchedEtcdImage, "kubeadm upgrade apply", "install kubelet "+lab.New+" on w3")
	testutil.NoError(t, os.Remove(i.resolvePath("gates"))) // A plan also calls the gates.

	expectEqual(t, "the containers", before, listContainers(t, i.Cluster))
	expectEqual(t, "the lock", nil, observeEtcd(t, i.Node("cp1")).Lock)
}

func testAbort(t *testing.T, i *installer) {
	before := listContainers(t, i.Cluster)
	i.run(t, statusKilled, newKillTrigger(t, "back up the manifests"))
	expectEqual(t, "a server is deregistered", true, hasDrainingServer(t, i.Cluster))
	i.run(t, 0, nil, "--abort")
	expectEqual(t, "a server is deregistered", false, hasDrainingServer(t, i.Cluster))
	expectEqual(t, "the lock", nil, observeEtcd(t, i.Node("cp1")).Lock)
	expectEqual(t, "the number of containers", len(before), len(listContainers(t, i.Cluster)))
}

func hasDrainingServer(t *testing.T, c *lab.Cluster) bool {
	t.Helper()
	stats, err := c.SendBalancerCommand(t.Context(), "show stat")
	testutil.NoError(t, err)
	return strings.Contains(stats, "DRAIN")
}

// testFaults injects faults into a rollout, which ends at the workers' batch because a hook fails.
func testFaults(t *testing.T, i *installer) string {
	health := observeEtcd(t, i.Node("cp1"))
	leader, _ := health.Member(health.Leader)
	expectEqual(t, "etcd at the start", testbin.Etcd36Early, leader.Version)
	i.Node("w3").WriteFile(t, "/opt/broken", "")

	out := i.run(t, statusKilled, newKillTrigger(t, ": stop etcd"))
	nodes := regexp.MustCompile(`order the control-plane nodes: (\w+), (\w+), (\w+)`).FindStringSubmatch(out)[1:]
	expectEqual(t, "the last node", leader.Name, nodes[2])
	lock := observeEtcd(t, i.Node(leader.Name)).Lock
	if lock == nil {
		t.Fatal("the killed run holds no lock")
	}

	first := i.Node(nodes[0])
	out += i.run(t, 1, []trigger{
		{"control plane 1/3: check etcd", func(*os.Process) {
			for _, m := range observeEtcd(t, first).Members {
				expectEqual(t, "the patch of "+m.Name, testbin.Etcd36, m.Version)
			}
		}},
		{"stop kube-apiserver", func(*os.Process) {
			first.DisconnectSSH(t)
			i.writeFile(t, "block", "")
		}},
		{"acting   control plane 2/3: deregister", func(*os.Process) {
			first.PowerOff(t)
			testutil.NoError(t, os.Remove(i.resolvePath("block")))
		}},
		{"control plane health check failed: " + first.Name, func(*os.Process) { first.PowerOn(t) }},
		{"upgrade w1", func(*os.Process) { expectEqual(t, "the lock", lock, observeEtcd(t, first).Lock) }},
	})
	expectContains(t, out, "RolloutHookFailed", "no such package")
	expectUpgraded(t, i.Cluster)
	nodesNow := listKubeletStates(t, i.Cluster)
	expectEqual(t, "the canary", lab.New, nodesNow["w1"])
	expectEqual(t, "the node whose hook failed", lab.Old+" cordoned", nodesNow["w3"])
	return out
}

func testOrder(t *testing.T, i *installer, output string) {
	var actions []string
	for _, match := range regexp.MustCompile(`acting .*?(snapshot etcd|kubeadm upgrade \w+)`).FindAllStringSubmatch(output, -1) {
		actions = append(actions, match[1])
	}
	// An action that was interrupted shows twice.
	expectEqual(t, "the actions", []string{"snapshot etcd", "kubeadm upgrade apply", "kubeadm upgrade node"}, slices.Compact(actions))
	for _, slot := range []string{"2/3", "3/3"} {
		if regexp.MustCompile(slot + ".*kubeadm upgrade apply").MatchString(output) {
			t.Errorf("node %s ran kubeadm upgrade apply", slot)
		}
	}
	expectedSequence := regexp.MustCompile(`(?s)3/3: [^\n]*stop kube-apiserver.*3/3: [^\n]*move the leadership.*3/3: [^\n]*stop etcd`)
	if !expectedSequence.MatchString(output) {
		t.Error("the last node did not transfer the leadership between the stops of its apiserver and its etcd member")
	}
	gates, err := os.ReadFile(i.resolvePath("gates"))
	testutil.NoError(t, err)
	expectEqual(t, "the gates", "cp1\ncp2\ncp3\nw1\n", string(gates))
	proxy, err := i.Client().AppsV1().DaemonSets("kube-system").Get(t.Context(), "kube-proxy", metav1.GetOptions{})
	testutil.NoError(t, err)
	expectEqual(t, "kube-proxy", "registry.k8s.io/kube-proxy:"+lab.New, proxy.Spec.Template.Spec.Containers[0].Image)
}

func testRerun(t *testing.T, i *installer) {
	i.Node("w3").Run(t, "rm", "/opt/broken")
	out := i.run(t, 0, nil)
	if repeated := regexp.MustCompile(`acting .*( cordon node (cp.|w1)|stop |snapshot)`).FindString(out); repeated != "" {
		t.Errorf("a completed action was repeated: %s", repeated)
	}
	expected := map[string]string{"cp1": lab.New, "cp2": lab.New, "cp3": lab.New, "w1": lab.New, "w2": lab.New, "w3": lab.New}
	expectEqual(t, "the kubelets", expected, listKubeletStates(t, i.Cluster))
	expectUpgraded(t, i.Cluster)
	expectEqual(t, "a server is deregistered", false, hasDrainingServer(t, i.Cluster))
}

func listKubeletStates(t *testing.T, c *lab.Cluster) map[string]string {
	t.Helper()
	nodes, err := c.Client().CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	states := map[string]string{}
	for _, n := range nodes.Items {
		if states[n.Name] = n.Status.NodeInfo.KubeletVersion; n.Spec.Unschedulable {
			states[n.Name] += " cordoned"
		}
	}
	return states
}

// watchControlPlane fails the test if two nodes at once have no apiserver or no etcd.
func watchControlPlane(t *testing.T, c *lab.Cluster) (check func()) {
	isDown := func(n *lab.Node) bool {
		for _, port := range []string{":6443", ":2379"} {
			conn, err := n.Host().Dial(context.Background(), "tcp", n.IP+port)
			if err != nil {
				return true
			}
			_ = conn.Close()
		}
		return false
	}
	var maxDown []string
	stop := startLoop(t, 200*time.Millisecond, func() {
		var down []string
		for _, n := range c.ControlPlanes() {
			if isDown(n) {
				down = append(down, n.Name)
			}
		}
		if len(down) > len(maxDown) {
			maxDown = down
		}
	})
	return func() {
		if stop(); len(maxDown) != 1 {
			t.Errorf("the largest set of nodes that were down at once is %v, expected one node", maxDown)
		}
	}
}

// watchBudget fails the test if fewer than two of the workload's pods were ever
// Ready. After a connection loss, it resumes the watch at the last resource version.
func watchBudget(t *testing.T, c *lab.Cluster) (check func()) {
	pods, options := c.Client().CoreV1().Pods("default"), metav1.ListOptions{LabelSelector: "app=web"}
	ready, minReadyCount := map[string]bool{}, 3
	recordPod := func(pod *corev1.Pod) {
		delete(ready, pod.Name)
		if pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		}) {
			ready[pod.Name] = true
		}
	}
	relist := func() error {
		list, err := pods.List(t.Context(), metav1.ListOptions{LabelSelector: options.LabelSelector})
		if err == nil {
			clear(ready)
			for _, pod := range list.Items {
				recordPod(&pod)
			}
			options.ResourceVersion, minReadyCount = list.ResourceVersion, min(minReadyCount, len(ready))
		}
		return err
	}
	testutil.NoError(t, relist())
	stop := startLoop(t, 0, func() {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		watch, err := pods.Watch(ctx, options)
		if err != nil {
			time.Sleep(100 * time.Millisecond)
			return
		}
		defer watch.Stop()
		for event := range watch.ResultChan() {
			if pod, ok := event.Object.(*corev1.Pod); ok {
				recordPod(pod)
				options.ResourceVersion, minReadyCount = pod.ResourceVersion, min(minReadyCount, len(ready))
			} else if status, ok := event.Object.(*metav1.Status); ok && status.Reason == metav1.StatusReasonExpired {
				_ = relist() // A restarted apiserver has no older events. If this fails, so does the next watch.
			}
		}
	})
	return func() {
		stop()
		expectEqual(t, "the minimum number of Ready pods under a budget of two", 2, minReadyCount)
	}
}
