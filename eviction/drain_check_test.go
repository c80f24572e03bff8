package eviction_test

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestCheckDrains_Findings(t *testing.T) {
	cluster := newFakeCluster(nodetest.NewNode("n", statusReady), nodetest.NewNode("other", statusReady),
		nodetest.NewNode("lost", statusUnknown), newBudget("b", "db", 2, 2, 2),
		newPod("cache", "ReplicaSet", addEmptyDir), newPod("db", "StatefulSet"), nodetest.NewPod("bare", "other", ""),
		nodetest.Modify(nodetest.NewPod("db-1", "lost", "StatefulSet"), withLabel("app", "db")))
	for name, c := range map[string]struct {
		nodes     []string
		opts      eviction.DrainOptions
		expected  []string
		isHealthy bool
	}{
		"defaults": {
			nodes:    []string{"n", "other", "n"},
			expected: []string{"budget default/b: BudgetNeverAllows", "node n: EmptyDirData", "node other: BarePod"},
		},
		"options": {
			nodes: []string{"n"}, opts: eviction.DrainOptions{WaitForBudgets: true, DeleteEmptyDirData: true},
			expected: []string{"budget default/b: BudgetNeverAllows"}, isHealthy: true,
		},
		"a selector":          {nodes: []string{"n", "other"}, opts: eviction.DrainOptions{PodSelector: "app=web"}, isHealthy: true},
		"an unreachable node": {nodes: []string{"lost"}, isHealthy: true},
	} {
		findings, err := eviction.CheckDrains(t.Context(), cluster, c.nodes, c.opts)
		if diff := cmp.Diff(c.expected, nodetest.SummarizeFindings(findings)); err != nil || diff != "" ||
			findings.Healthy() != c.isHealthy {
			t.Errorf("%s: got %v, %v\n%s", name, findings, err, diff)
		}
	}
	if _, err := eviction.CheckDrains(t.Context(), cluster, []string{"missing"},
		eviction.DrainOptions{}); !errors.Is(err, nodehealth.ReasonNoSuchNode) {
		t.Errorf("with a missing node: got %v", err)
	}
}

// newWebhookCluster returns a cluster that rejects every eviction, and deletes the pod at the given request.
func newWebhookCluster(deletingRequest int, objects ...runtime.Object) fakeCluster {
	cluster, requestCount := newFakeCluster(nodetest.NewNode("n", statusReady), append(objects, newPod("db", "StatefulSet"))...), 0
	cluster.PrependReactor("create", "pods", func(a clienttesting.Action) (bool, runtime.Object, error) {
		if requestCount++; requestCount == deletingRequest {
			return true, nil, errors.Join(apierrors.NewTooManyRequests("rejected", 0),
				cluster.Tracker().Delete(a.GetResource(), "default", "db"))
		}
		return true, nil, apierrors.NewTooManyRequests(fmt.Sprint("rejected request ", requestCount), 0)
	})
	return cluster
}

func TestDrain_RepeatsRequestsForHeldPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := newWebhookCluster(3, newBudget("b", "db", 1, 1, 2))
		drain := eviction.Drain{
			Client: cluster, Node: "n", TimeLimit: 2 * time.Minute, Options: eviction.DrainOptions{WaitForBudgets: true},
		}
		if err := upgrade.Run(t.Context(), drain); err != nil {
			t.Fatal(err)
		}
		cluster.expect(t, "QuorateDrainCompleted cordoned node quorate.io/cordoned-by")
	})
}

func TestDrain_RequestSurvivesCrashes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := newWebhookCluster(1, newBudget("b", "db", 1, 1, 1))
		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{eviction.Drain{Client: cluster, Node: "n", Options: eviction.DrainOptions{WaitForBudgets: true}}}
			},
			Done: func(t *testing.T) { cluster.expect(t, "QuorateDrainCompleted cordoned node quorate.io/cordoned-by") },
		})
	})
}
