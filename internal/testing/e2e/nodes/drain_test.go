package nodes

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func (a api) expectCordoned(tb testing.TB, node string, expected bool) {
	tb.Helper()
	if got := a.getNode(tb, node).Spec.Unschedulable; got != expected {
		tb.Errorf("node %s is cordoned: %t, expected %t", node, got, expected)
	}
}

// waitForFinding waits until the node's drain plan has a finding with the reason.
func (a api) waitForFinding(tb testing.TB, node string, reason upgrade.Reason) {
	tb.Helper()
	lab.WaitUntil(tb, string(reason), func(ctx context.Context) error {
		observation, err := eviction.ObserveDrain(ctx, a, node, eviction.DrainOptions{})
		if err != nil {
			return err
		}
		plan, err := eviction.JudgeDrain(observation, eviction.DrainOptions{})
		if err == nil && !plan.Findings.Has(reason) {
			return fmt.Errorf("found: %v", plan.Findings)
		}
		return err
	})
}

func testDrains(t *testing.T, c cluster, programs examplePrograms) {
	// Each subtest has its own workers, and cp1 receives the evicted pods.
	t.Run("two drains share a budget and never violate it", func(t *testing.T) {
		t.Parallel()
		c.allowScheduling(t, "web", "w2")
		c.createDeployment(t, "web", "w1", 6)
		c.createBudget(t, "web", "web", 1)
		c.waitForReadyPods(t, "web", 6, "w1", "w2")
		c.allowScheduling(t, "web", "cp1")
		minReady := c.trackMinReadyPods(t, "web")
		first, second := programs.drain.start(t, "w1"), programs.drain.start(t, "w2", "--timeout", "5m")
		expectContains(t, first.waitForExit(t, 0), "node w1 is drained")
		expectContains(t, second.waitForExit(t, 0), "node w2 is drained")
		if got := minReady(); got != 5 {
			t.Errorf("the minimum was %d Ready pods, expected 5", got)
		}
		c.waitForReadyPods(t, "web", 6, "cp1")
		for _, node := range []string{"w1", "w2"} {
			c.expectCordoned(t, node, true)
			programs.drain.run(t, 0, "--uncordon", node)
			c.expectCordoned(t, node, false)
		}
		c.deleteDeployment(t, "web")
	})

	t.Run("despite crashes, the volume is detached, the DaemonSet stays and the node returns", func(t *testing.T) {
		t.Parallel()
		agent := newPodTemplate("agent")
		agent.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
		c.allowScheduling(t, "agent", "w3")
		create(t, c.AppsV1().DaemonSets("default").Create, &appsv1.DaemonSet{
			ObjectMeta: newObjectMeta("agent"), Spec: appsv1.DaemonSetSpec{Selector: newSelector("agent"), Template: agent},
		})
		c.createStatefulSet(t, "store", "w3")
		c.waitForReadyPods(t, "store", 1, "w3")
		c.waitForReadyPods(t, "agent", 1, "w3")
		c.allowScheduling(t, "store", "cp1")
		expectContains(t, programs.drain.run(t, 0, "--dry-run", "w3"), "cordon node w3", "evict default/store-0")
		c.expectCordoned(t, "w3", false)

		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step { return []upgrade.Step{eviction.Drain{Client: c, Node: "w3", Owner: "test"}} },
			Done: func(t *testing.T) {
				if slices.Contains(c.listAttachedNodes(t, "store"), "w3") {
					t.Error("the drain ended with the volume attached")
				}
				c.expectPodUnmoved(t, "agent", "w3")
			},
		})
		c.expectWriters(t, "store", "w3", "cp1")

		w3 := c.lab.Node("w3")
		w3.Stop(t, "kubelet")
		p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{nodehealth.WaitReady{Client: c, Node: "w3"}}}
		p.Tick(t.Context())
		if status := p.Tick(t.Context()); status.Reason != nodehealth.ReasonAwaitingHeartbeat {
			t.Errorf("with the kubelet stopped: %+v", status)
		}
		w3.Start(t, "kubelet")
		testutil.NoError(t, p.Run(t.Context()))
		old, err := skew.ParseKubernetes(lab.Old)
		testutil.NoError(t, err)
		testutil.NoError(t, upgrade.Run(t.Context(),
			nodehealth.WaitReady{Client: c, Node: "w3", Version: old}, eviction.Uncordon{Client: c, Node: "w3", Owner: "test"}))
		c.expectCordoned(t, "w3", false)
	})

	t.Run("unhealthy pods that block their budget are named before the cordon", func(t *testing.T) {
		t.Parallel()
		// The writer exits, because it has no arguments.
		c.createDeployment(t, "broken", "w4", 2, func(d *appsv1.DeploymentSpec) { d.Template.Spec.Containers[0].Image = writerImage })
		c.createBudget(t, "broken", "broken", 1)
		var pods []corev1.Pod
		lab.WaitUntil(t, "both pods to crash", func(ctx context.Context) (err error) {
			pods, err = c.listPods(ctx, "broken")
			if len(pods) != 2 || slices.ContainsFunc(pods, func(p corev1.Pod) bool {
				return len(p.Status.ContainerStatuses) == 0 || p.Status.ContainerStatuses[0].RestartCount == 0 || isServing(&p)
			}) {
				return errors.Join(err, errors.New("expected two crashed pods"))
			}
			return nil
		})
		// A crashing container is Ready for a moment whenever it starts. This keeps it from starting again.
		restore := c.lab.Node("w4").RemoveImage(t, writerImage)
		defer restore()
		c.waitForFinding(t, "w4", eviction.ReasonBudgetUnmet)
		out := programs.drain.run(t, 1, "--timeout", "2s", "w4")
		expectContains(t, out, "budget default/broken", pods[0].Name, pods[1].Name, "BudgetUnmet")
		if strings.Contains(out, "cordon node") {
			t.Error("the drain cordoned the node")
		}

		budgets := c.PolicyV1().PodDisruptionBudgets("default")
		_, err := budgets.Patch(t.Context(), "broken", "application/merge-patch+json",
			[]byte(`{"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}}`), metav1.PatchOptions{})
		testutil.NoError(t, err)
		programs.drain.run(t, 0, "w4")
		c.deleteDeployment(t, "broken")

		// This pod tolerates the cordon, so each replacement returns to the node.
		c.createDeployment(t, "tolerant", "w4", 1, func(d *appsv1.DeploymentSpec) {
			d.Template.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
		})
		c.waitForReadyPods(t, "tolerant", 1, "w4")
		expectContains(t, programs.drain.run(t, 0, "w4"), "off the node: default/tolerant-")
		c.deleteDeployment(t, "tolerant")
		programs.drain.run(t, 0, "--uncordon", "w4")
	})
}
