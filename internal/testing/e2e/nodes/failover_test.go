package nodes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// fakeFencer is a directory with an --is-off program, and one file for each machine that is off.
type fakeFencer string

func newFakeFencer(tb testing.TB) fakeFencer {
	tb.Helper()
	fencer := fakeFencer(tb.TempDir())
	testutil.NoError(tb, os.WriteFile(fencer.programPath(), []byte("#!/bin/sh\ntest -e \"$(dirname \"$0\")/$1\"\n"), 0o755))
	return fencer
}

func (b fakeFencer) programPath() string { return filepath.Join(string(b), "is-off") }

// reportOff makes the program report that the machine is off and will stay off.
func (b fakeFencer) reportOff(tb testing.TB, node string) {
	tb.Helper()
	testutil.NoError(tb, os.WriteFile(filepath.Join(string(b), node), nil, 0o644))
}

func (b fakeFencer) powerOn(tb testing.TB, n *lab.Node) {
	tb.Helper()
	testutil.NoError(tb, os.Remove(filepath.Join(string(b), n.Name)))
	n.PowerOn(tb)
}

func (a api) waitForNode(tb testing.TB, name, description string, isSatisfied func(*corev1.Node) bool) {
	tb.Helper()
	lab.WaitUntil(tb, "node "+name+" to be "+description, func(ctx context.Context) error {
		node, err := a.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err == nil && !isSatisfied(node) {
			return fmt.Errorf("it has %+v and taints %v", kubeutil.ReadyCondition(node), node.Spec.Taints)
		}
		return err
	})
}

const fenceAnnotation = "quorate.io/fenced-after"

func isUnfenced(node *corev1.Node) bool {
	return kubeutil.FindTaint(node, corev1.TaintNodeOutOfService) == nil && node.Annotations[fenceAnnotation] == ""
}

// createWorkloads creates on each node a Deployment web-NODE and a StatefulSet db-NODE, which can also run on cp1.
func (c cluster) createWorkloads(tb testing.TB, nodes ...string) {
	tb.Helper()
	for _, node := range nodes {
		c.createDeployment(tb, "web-"+node, node, 1)
		c.createStatefulSet(tb, "db-"+node, node)
	}
	for _, node := range nodes {
		for _, app := range []string{"web-" + node, "db-" + node} {
			c.waitForReadyPods(tb, app, 1, node)
			c.allowScheduling(tb, app, "cp1")
		}
		c.expectWriters(tb, "db-"+node, node)
	}
}

func testFailover(t *testing.T, c cluster, programs examplePrograms) {
	// w1 is partitioned, w2 reboots and w3 is powered off. w3 also has the DaemonSet's pod.
	partitioned, rebooting, dead := c.lab.Node("w1"), c.lab.Node("w2"), c.lab.Node("w3")
	c.createWorkloads(t, "w1", "w2", "w3")
	expectContains(t, programs.nodes.run(t, 0), "the kubelet reports Ready")
	fencer := newFakeFencer(t)
	failover := programs.failover.start(t, "--is-off", fencer.programPath(), "--grace", "5s")
	failover.waitForOutput(t, "watching 5 nodes")
	runOrStop := func(name string, f func(*testing.T)) {
		if !t.Run(name, f) {
			t.FailNow()
		}
	}

	runOrStop("in a mass outage no pod moves, and both the report and the failover explain why", func(t *testing.T) {
		partitioned.Partition(t)
		rebooting.PowerOff(t)
		dead.PowerOff(t)
		for _, node := range []string{"w1", "w2", "w3"} {
			failover.waitForOutput(t, "node "+node+": mass outage: 3 of 5 nodes in the cluster are down")
		}
		time.Sleep(7 * time.Second) // Without the mass outage, the pods would move within this time.
		var report nodehealth.Report
		testutil.NoError(t, json.Unmarshal([]byte(programs.nodes.run(t, 1, "--json")), &report))
		causes := map[string][]upgrade.Reason{}
		paused := 0
		for _, pod := range report.Stranded {
			for _, cause := range pod.Causes {
				app, _, _ := strings.Cut(pod.Name, "-")
				causes[app] = append(causes[app], cause.Reason)
				if cause.Reason == nodehealth.ReasonEvictionPaused {
					paused++
				}
			}
		}
		if len(report.Stranded) != 7 || paused == 0 || !slices.Contains(causes["agent"], nodehealth.ReasonDaemonSetPod) ||
			!slices.Contains(causes["db"], nodehealth.ReasonStatefulSetPod) ||
			!slices.Contains(causes["db"], nodehealth.ReasonVolumeAttached) {
			t.Errorf("the causes are %v", causes)
		}
		expectContains(t, programs.nodes.run(t, 1), "Unreachable", "Kubernetes has stopped evicting: 3 of 5 nodes are down",
			"default/db-w3-0")
		for _, node := range []string{"w1", "w2", "w3"} {
			c.expectPodUnmoved(t, "web-"+node, node)
			c.expectPodUnmoved(t, "db-"+node, node)
		}
	})

	runOrStop("a node proven off is fenced in a mass outage, and its volume follows its pod", func(t *testing.T) {
		fencer.reportOff(t, "w3")
		c.waitForReadyPods(t, "web-w3", 1, "cp1")
		c.waitForReadyPods(t, "db-w3", 1, "cp1")
		c.expectWriters(t, "db-w3", "w3", "cp1")
		if diff := cmp.Diff([]string{"cp1"}, c.listAttachedNodes(t, "db-w3")); diff != "" {
			t.Error(diff)
		}
		agents, err := c.listPods(t.Context(), "agent")
		testutil.NoError(t, err)
		if slices.ContainsFunc(agents, func(pod corev1.Pod) bool { return pod.Status.PodIP != "" }) {
			t.Error("the DaemonSet's pod still has an address")
		}
		c.expectPodUnmoved(t, "web-w1", "w1")
	})

	runOrStop("a rebooted node keeps its volume, and a fenced one returns to service", func(t *testing.T) {
		rebooting.PowerOn(t)
		fencer.powerOn(t, dead)
		c.expectWriters(t, "db-w2", "w2", "w2")
		c.waitForNode(t, "w3", "unfenced", isUnfenced)
		failover.waitForOutput(t, "node w3 is not fenced")
		if diff := cmp.Diff([]string{"Fenced", "PodsReleased", "Unfenced"}, c.listEventReasons(t, "w3")); diff != "" {
			t.Error(diff)
		}
	})

	runOrStop("a partitioned node loses its stateless pods and keeps its writer", func(t *testing.T) {
		c.waitForReadyPods(t, "web-w1", 1, "cp1")
		failover.waitForOutput(t,
			"node w1: the fencer does not report the machine as off, so these pods stay: default/db-w1-0 (it belongs to a StatefulSet)")
		c.expectPodUnmoved(t, "db-w1", "w1")
	})

	runOrStop("a drain of an unreachable node ends, and its pod moves only after it has stopped", func(t *testing.T) {
		expectContains(t, programs.drain.run(t, 0, "w1"), "pod default/db-w1-0 is abandoned and may still be running",
			"its volumes are still attached")
		c.expectWriters(t, "db-w1", "w1")
		if diff := cmp.Diff([]string{"w1"}, c.listAttachedNodes(t, "db-w1")); diff != "" {
			t.Error(diff)
		}
		partitioned.EndPartition(t)
		c.expectWriters(t, "db-w1", "w1", "cp1")
		if diff := cmp.Diff([]string{"StatelessPodsEvicted"}, c.listEventReasons(t, "w1")); diff != "" {
			t.Error(diff)
		}
	})

	runOrStop("an apiserver partition longer than the grace period evicts no pod", func(t *testing.T) {
		if out := failover.stop(t); strings.Contains(out, "forbidden") {
			t.Errorf("a request was forbidden:\n%s", out)
		}
		c.createDeployment(t, "bystander", "w4", 1)
		c.waitForReadyPods(t, "bystander", 1, "w4")
		for _, n := range c.lab.Workers() {
			n.WaitReady(t)
		}
		failover := programs.failover.start(t, "--is-off", fencer.programPath(), "--grace", "15s")
		failover.waitForOutput(t, "watching 5 nodes")
		cp := c.lab.Node("cp1")
		cp.Partition(t)
		// Inside the partition the controller manager keeps running, and marks the workers unreachable.
		lab.WaitUntil(t, "w4 to be marked unreachable", func(ctx context.Context) error {
			out, err := cp.Command(ctx, "kubectl", "--server", "https://"+cp.IP+":6443", "get", "node", "w4").CombinedOutput()
			if !strings.Contains(string(out), "NotReady") {
				return errors.Join(err, errors.New(string(out)))
			}
			return nil
		})
		cp.EndPartition(t)
		for _, n := range c.lab.Workers() {
			n.WaitReady(t)
		}
		if out := failover.stop(t); strings.Contains(out, string(upgrade.EventActing)) {
			t.Errorf("the failover ran an action:\n%s", out)
		}
		c.expectPodUnmoved(t, "bystander", "w4")
	})
}
