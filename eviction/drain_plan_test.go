package eviction_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	policyv1 "k8s.io/api/policy/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
)

func TestJudgeDrain_Dispositions(t *testing.T) {
	const label = "cluster.x-k8s.io/drain"
	for name, c := range map[string]struct {
		unreachable  bool
		pods         podList
		budgets      budgetList
		opts         eviction.DrainOptions
		dispositions string
		findings     []string
	}{
		"DaemonSet and mirror pods stay": {
			pods:         podList{newPod("agent", "DaemonSet", addEmptyDir), newPod("static", "", setMirror), newPod("web", "ReplicaSet")},
			dispositions: "agent:Stays static:Stays web:Evict",
		},
		"bare pods and emptyDir data are rejected by default": {
			pods: podList{
				newPod("bare", ""), newPod("cache", "ReplicaSet", addEmptyDir), newPod("done", "", addEmptyDir, setSucceeded),
			},
			dispositions: "bare:Refused cache:Refused done:Evict", findings: []string{"node n: BarePod", "node n: EmptyDirData"},
		},
		"bare pods and emptyDir data are deleted on request": {
			pods: podList{newPod("bare", "", addEmptyDir)},
			opts: eviction.DrainOptions{DeleteBarePods: true, DeleteEmptyDirData: true}, dispositions: "bare:Evict",
		},
		"a selector": {
			pods: podList{newPod("bare", ""), newPod("web", "ReplicaSet")},
			opts: eviction.DrainOptions{PodSelector: "app in (web)"}, dispositions: "bare:Stays web:Evict",
		},
		"Cluster API's labels": {
			pods: podList{
				newPod("a", "", withLabel(label, "skip")), newPod("b", "Job", withLabel(label, "wait-completed")),
				newPod("c", "Job", withLabel(label, "wait-completed"), setSucceeded),
			},
			dispositions: "a:Stays b:Leaving c:Stays",
		},
		"a lower order must be removed, not only terminating": {
			pods: podList{newPod("early", "Job", setTerminating), newPod("keep", "Job"), newPod("late", "Job"), newPod("plain", "Job")},
			opts: eviction.DrainOptions{Rules: []eviction.Rule{
				{Namespace: "other", Behavior: eviction.BehaviorSkip}, {Selector: "app=early", Order: -1},
				{Selector: "app=keep", Behavior: eviction.BehaviorSkip}, {Selector: "app=late", Order: 5},
			}},
			dispositions: "early:Leaving keep:Stays late:Queued plain:Queued",
		},
		"a pod that does not terminate": {
			pods: podList{newPod("stuck", "Job", setTerminating)}, opts: eviction.DrainOptions{AbandonAfter: time.Second},
			dispositions: "stuck:Abandoned", findings: []string{"node n: PodsAbandoned"},
		},
		"evictions are limited to disruptionsAllowed": {
			pods: podList{
				newPod("web-1", "ReplicaSet"), newPod("web-2", "ReplicaSet"), newPod("web-3", "ReplicaSet", setUnready),
			}, budgets: budgetList{newBudget("b", "web", 3, 2, 4)},
			dispositions: "web-1:Evict web-2:Held web-3:Evict",
		},
		"two budgets": {
			pods: podList{newPod("web", "ReplicaSet")}, budgets: budgetList{newBudget("b", "web", 3, 1, 3), newBudget("a", "web", 3, 1, 3)},
			dispositions: "web:Refused", findings: []string{"budgets default/a, default/b: BudgetsOverlap"},
		},
		"a budget that never allows a disruption": {
			pods: podList{newPod("web", "ReplicaSet")}, budgets: budgetList{newBudget("b", "web", 1, 1, 1)},
			dispositions: "web:Held", findings: []string{"budget default/b: BudgetNeverAllows"},
		},
		"BreakBudgets": {
			pods: podList{newPod("web", "ReplicaSet")}, budgets: budgetList{newBudget("b", "web", 1, 1, 1)},
			opts: eviction.DrainOptions{BreakBudgets: true}, dispositions: "web:Evict",
		},
		"unhealthy pods block their own eviction": {
			pods:         podList{newPod("web-1", "ReplicaSet", setCrashing), newPod("web-2", "ReplicaSet", setCrashing)},
			budgets:      budgetList{newBudget("b", "web", 0, 1, 2)},
			dispositions: "web-1:Held web-2:Held", findings: []string{"budget default/b: BudgetUnmet"},
		},
		"AlwaysAllow permits unhealthy pods": {
			pods: podList{newPod("web", "ReplicaSet", setCrashing)}, dispositions: "web:Evict",
			budgets: budgetList{newBudget("b", "web", 0, 1, 2, func(b *policyv1.PodDisruptionBudget) {
				b.Spec.UnhealthyPodEvictionPolicy = new(policyv1.AlwaysAllow)
			})},
		},
		"a budget that another drain is using": {
			pods:         podList{newPod("web-1", "ReplicaSet"), newPod("web-2", "ReplicaSet", setTerminating)},
			budgets:      budgetList{newBudget("b", "web", 1, 1, 2)},
			dispositions: "web-1:Held web-2:Leaving", findings: []string{"budget default/b: BudgetInUse"},
		},
		"a stale budget": {
			pods:         podList{newPod("web", "ReplicaSet")},
			budgets:      budgetList{newBudget("b", "web", 3, 1, 3, func(b *policyv1.PodDisruptionBudget) { b.Generation = 2 })},
			dispositions: "web:Held", findings: []string{"budget default/b: BudgetStale"},
		},
		"budgets that match no pod": {
			pods: podList{newPod("web", "ReplicaSet")}, dispositions: "web:Evict",
			budgets: budgetList{
				nil, newBudget("a", "web", 1, 1, 1, func(b *policyv1.PodDisruptionBudget) { b.Spec.Selector = nil }),
				newBudget("b", "web", 1, 1, 1, func(b *policyv1.PodDisruptionBudget) { b.Namespace = "other" }),
			},
		},
		"an unreachable node": {
			unreachable: true, budgets: budgetList{newBudget("b", "db", 0, 1, 2)},
			pods: podList{
				newPod("db", "StatefulSet", setUnready), newPod("old", "ReplicaSet", setTerminating),
				newPod("web", "ReplicaSet", setUnready),
			},
			dispositions: "db:Abandoned old:Abandoned web:Evict", findings: []string{"node n: PodsAbandoned"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			node := nodetest.NewNode("n", statusReady)
			if c.unreachable {
				node = nodetest.NewNode("n", statusUnknown)
			}
			plan, err := eviction.JudgeDrain(eviction.DrainObservation{
				Time: nodetest.Epoch().Add(time.Minute), Node: node, Pods: c.pods, Budgets: c.budgets, BudgetPods: c.pods,
			}, c.opts)
			if err != nil {
				t.Fatal(err)
			}
			var dispositions []string
			for _, p := range plan.Pods {
				dispositions = append(dispositions, p.Pod.Name+":"+string(p.Fate))
			}
			if diff := cmp.Diff(c.dispositions, strings.Join(dispositions, " ")) + cmp.Diff(c.findings,
				nodetest.SummarizeFindings(plan.Findings)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestJudgeDrain_UsesExactlyTheAllowedDisruptions(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 200 {
		o := eviction.DrainObservation{Node: nodetest.NewNode("n", statusReady)}
		expected := map[string]int{}
		for _, app := range []string{"a", "b", "c"} {
			podCount, allowed := random.IntN(6), random.IntN(4)
			o.Budgets = append(o.Budgets, newBudget(app, app, 10, int32(10-allowed), 10))
			for i := range podCount {
				o.Pods = append(o.Pods, newPod(fmt.Sprint(app, "-", i), "ReplicaSet"))
			}
			expected[app] = min(podCount, allowed)
		}
		plan, _ := eviction.JudgeDrain(o, eviction.DrainOptions{})
		got := map[string]int{"a": 0, "b": 0, "c": 0}
		for _, p := range plan.SelectPods(eviction.DispositionEvict) {
			got[p.Labels["app"]]++
		}
		if diff := cmp.Diff(expected, got); diff != "" {
			t.Fatal(diff)
		}
	}
}
