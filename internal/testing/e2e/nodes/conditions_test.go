package nodes

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// The expected values of [api.expectConditions].
const (
	conditionsStarted    = "DrainInProgress=True/QuorateDrainStarted Drained=False/QuorateDrainStarted"
	conditionsCompleted  = "DrainInProgress=False/QuorateDrainCompleted Drained=True/QuorateDrainCompleted"
	conditionsIncomplete = "DrainInProgress=False/QuorateDrainIncomplete Drained=False/QuorateDrainIncomplete"
)

// expectConditions compares the conditions that follow Ready, which must still be the first.
func (a api) expectConditions(tb testing.TB, node, expected string) {
	tb.Helper()
	conditions := a.getNode(tb, node).Status.Conditions
	var parts []string
	for _, c := range conditions[1:] {
		parts = append(parts, fmt.Sprintf("%s=%s/%s", c.Type, c.Status, c.Reason))
	}
	if actual := strings.Join(parts, " "); actual != expected || conditions[0].Type != corev1.NodeReady {
		tb.Errorf("node %s has the condition %s and then %q, expected Ready and then %q", node, conditions[0].Type, actual, expected)
	}
}

// startBlockedDrain returns a drain that waits for a pod with a finalizer.
func (a api) startBlockedDrain(t *testing.T, node, owner string) upgrade.Pipeline {
	t.Helper()
	a.addPod(t, node, node, "ReplicaSet", func(pod *corev1.Pod) { pod.Finalizers = []string{"lab.test/stuck"} })
	p := upgrade.Pipeline{Name: owner, Steps: []upgrade.Step{eviction.Drain{Client: a, Node: node}}, Journal: new(upgrade.MemoryJournal)}
	lab.WaitUntil(t, "the drain to wait for the pod", func(ctx context.Context) error {
		if status := p.Tick(ctx); status.Reason != eviction.ReasonPodsLeaving {
			return fmt.Errorf("the status is %+v", status)
		}
		return nil
	})
	a.expectConditions(t, node, conditionsStarted)
	return p
}

// endPipeline calls Abort or Abandon, and runs the pipeline to its end.
func endPipeline(t *testing.T, p upgrade.Pipeline, end func(upgrade.Pipeline, context.Context) error) {
	t.Helper()
	testutil.NoError(t, end(p, t.Context()))
	if _, hasEnded := errors.AsType[*upgrade.Left](p.Run(t.Context())); !hasEnded {
		t.Fatal("the run did not end as failed")
	}
}

func TestDrain_NodeConditions(t *testing.T) {
	t.Parallel()
	server := lab.StartAPIServer(t, lab.APIServerOptions{})
	a := api{server.Client(), server.RESTConfig()}
	runOnNode := func(node string, test func(t *testing.T, node string)) {
		t.Run(node, func(t *testing.T) {
			t.Parallel()
			a.addNode(t, node, corev1.ConditionTrue)
			test(t, node)
		})
	}
	drain := func(t *testing.T, client kubernetes.Interface, node string) {
		testutil.NoError(t, upgrade.Run(t.Context(), eviction.Drain{Client: client, Node: node, Owner: "first"}))
	}
	uncordon := func(t *testing.T, client kubernetes.Interface, node string) (lastMessage string) {
		testutil.NoError(t, upgrade.Pipeline{
			Steps:   []upgrade.Step{eviction.Uncordon{Client: client, Node: node, Owner: "first"}},
			OnEvent: func(e upgrade.Event) { lastMessage = e.Message },
		}.Run(t.Context()))
		a.expectCordoned(t, node, false)
		return lastMessage
	}

	for _, podCount := range []int{1, 40} {
		runOnNode(fmt.Sprint("three-patches-for-", podCount, "-pods"), func(t *testing.T, node string) {
			for i := range podCount {
				a.addPod(t, fmt.Sprint(node, i), node, "ReplicaSet")
			}
			client, patchCount := a.newCountingClient(node + "/status")
			drain(t, client, node)
			a.expectConditions(t, node, conditionsCompleted)
			uncordon(t, client, node)
			a.expectConditions(t, node, "")
			if patchCount.Load() != 3 {
				t.Errorf("got %d status patches, expected 3", patchCount.Load())
			}
		})
	}
	runOnNode("crashes", func(t *testing.T, node string) {
		a.addPod(t, node, node, "ReplicaSet")
		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step { return []upgrade.Step{eviction.Drain{Client: a, Node: node, Owner: "first"}} },
			Done:  func(t *testing.T) { a.expectConditions(t, node, conditionsCompleted) },
		})
		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step { return []upgrade.Step{eviction.Uncordon{Client: a, Node: node, Owner: "first"}} },
			Done:  func(t *testing.T) { a.expectConditions(t, node, "") },
		})
	})
	runOnNode("rollback", func(t *testing.T, node string) {
		endPipeline(t, a.startBlockedDrain(t, node, "first"), upgrade.Pipeline.Abort)
		a.expectConditions(t, node, "")
	})
	runOnNode("abandoned-run", func(t *testing.T, node string) {
		endPipeline(t, a.startBlockedDrain(t, node, "first"), upgrade.Pipeline.Abandon)
		a.expectConditions(t, node, conditionsIncomplete)
		a.expectCordoned(t, node, true)
	})
	runOnNode("rollback-of-second-owner", func(t *testing.T, node string) {
		drain(t, a, node)
		endPipeline(t, a.startBlockedDrain(t, node, "second"), upgrade.Pipeline.Abort)
		a.expectConditions(t, node, conditionsIncomplete)
		uncordon(t, a, node)
		a.expectConditions(t, node, "")
	})
	runOnNode("unreachable", func(t *testing.T, node string) {
		testutil.Must(a.CoreV1().Nodes().PatchStatus(t.Context(), node,
			[]byte(`{"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}`)))
		drain(t, a, node)
		a.expectConditions(t, node, conditionsIncomplete)
	})
	runOnNode("uncordoned-by-kubectl", func(t *testing.T, node string) {
		drain(t, a, node)
		a.patchNode(t, node, `{"spec": {"unschedulable": null}}`)
		uncordon(t, a, node)
		a.expectConditions(t, node, "")
	})
	runOnNode("foreign-cordon-and-condition", func(t *testing.T, node string) {
		foreign := a.getNode(t, node)
		foreign.Status.Conditions = append(foreign.Status.Conditions, corev1.NodeCondition{
			Type: "Drained", Status: "True", Reason: "Other",
		})
		testutil.Must(a.CoreV1().Nodes().UpdateStatus(t.Context(), foreign, metav1.UpdateOptions{}))
		a.patchNode(t, node, `{"spec": {"unschedulable": true}}`)
		testutil.NoError(t, upgrade.Run(t.Context(), eviction.Drain{Client: a, Node: node}, eviction.Uncordon{Client: a, Node: node}))
		a.expectConditions(t, node, "Drained=True/Other")
	})
	runOnNode("no-status-permission", func(t *testing.T, node string) {
		restricted := a.newRestrictedClient(t, node, "patch", "nodes/status")
		a.addPod(t, node, node, "ReplicaSet")
		drain(t, restricted, node)
		a.expectCordoned(t, node, true)
		a.expectConditions(t, node, "")
		if message := uncordon(t, restricted, node); strings.Contains(message, "warning") {
			t.Errorf("unexpected warning: %s", message)
		}

		// The restricted user cannot change the conditions of a privileged one, and is told so.
		drain(t, a, node)
		drain(t, restricted, node)
		expectContains(t, uncordon(t, restricted, node), "its drain conditions remain")
		uncordon(t, a, node)
		a.expectConditions(t, node, "")
	})
}
