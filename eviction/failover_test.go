package eviction_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// newReconciler returns a function that reconciles once per simulated second. Node n sends no heartbeats; node self does.
func newReconciler(t *testing.T, cluster fakeCluster, policy eviction.Policy, others ...*corev1.Node) func(seconds int) eviction.Plan {
	now := nodetest.Epoch()
	f := &eviction.Failover{Client: cluster, Policy: policy, Cache: func() (nodehealth.Observation, error) {
		node, err := cluster.CoreV1().Nodes().Get(t.Context(), "n", metav1.GetOptions{})
		return nodehealth.Observation{
			Time: now, Nodes: append([]*corev1.Node{node, nodetest.NewNode("self", statusReady)}, others...),
			Leases: []*coordinationv1.Lease{nodetest.NewLease("n", nodetest.Epoch()), nodetest.NewLease("self", now)},
		}, err
	}}
	return func(seconds int) (plan eviction.Plan) {
		for range seconds {
			now = now.Add(time.Second)
			var err error
			if plan, err = f.Reconcile(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
		return plan
	}
}

func TestFailover_PowersOffOnceAndFencesOnlyWithProof(t *testing.T) {
	cluster := newDeadNodeCluster()
	var powerOffCount, queryCount atomic.Int32
	var isOff atomic.Bool
	run := newReconciler(t, cluster, eviction.Policy{Fencing: eviction.Fencing{
		Self: "self",
		PowerOff: func(context.Context, eviction.Machine) error {
			powerOffCount.Add(1)
			return nil
		},
		IsOff: func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
			queryCount.Add(1)
			return eviction.Proof{Machine: m, Off: isOff.Load(), StaysOff: true}, nil
		},
	}})
	run(60)
	cluster.expect(t, "agent db node static web")
	if queryCount.Load() != 12 {
		t.Errorf("the fencer was queried %d times in a minute, expected 12", queryCount.Load())
	}
	run(20)
	cluster.expect(t, "PoweringOff StatelessPodsEvicted agent db node static")
	isOff.Store(true)
	if plan := run(10); len(plan.Remediations)+len(plan.Holds) > 0 || powerOffCount.Load() != 1 {
		t.Errorf("PowerOff was called %d times, and the final plan is %+v; expected one call and an empty plan", powerOffCount.Load(), plan)
	}
	cluster.expect(t, "Fenced PodsReleased PoweringOff StatelessPodsEvicted node quorate.io/fenced-after static taint=quorate")
}

func TestFailover_RestartsGracePeriodAfterMassOutage(t *testing.T) {
	cluster, other := newDeadNodeCluster(), nodetest.NewNode("other", statusUnknown)
	run := newReconciler(t, cluster, eviction.Policy{}, other)
	if plan := run(300); !plan.Holds.Has(eviction.ReasonMassOutage) {
		t.Errorf("unexpected holds: %s", plan.Holds)
	}
	other.Status.Conditions[0].Status = statusReady
	run(59)
	cluster.expect(t, "agent db node static web")
	run(1)
	cluster.expect(t, "StatelessPodsEvicted agent db node static")
}

func TestFailover_KeepsGracePeriodOfBootingNode(t *testing.T) {
	cluster, other := newDeadNodeCluster(), nodetest.NewNode("other", statusUnknown)
	now, renewed := nodetest.Epoch(), nodetest.Epoch()
	node := nodetest.NewNode("n", statusUnknown)
	f := &eviction.Failover{Client: cluster, Cache: func() (nodehealth.Observation, error) {
		return nodehealth.Observation{
			Time: now, Nodes: []*corev1.Node{node, other, nodetest.NewNode("self", statusReady)},
			Leases: []*coordinationv1.Lease{nodetest.NewLease("n", renewed), nodetest.NewLease("self", now)},
		}, nil
	}}
	run := func(seconds int, isBooted bool) {
		for range seconds {
			if now = now.Add(time.Second); isBooted {
				renewed = now
			}
			if _, err := f.Reconcile(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
	}
	run(300, false)
	run(2, true) // The kubelet first renews the Lease, and then reports that the network is not ready.
	node = nodetest.NewNode("n", statusNotReady)
	if _, err := cluster.CoreV1().Nodes().UpdateStatus(t.Context(), node, metav1.UpdateOptions{}); err != nil {
		t.Fatal(err)
	}
	other.Status.Conditions[0].Status = statusReady
	run(57, true)
	cluster.expect(t, "agent db node static web")
	run(1, true)
	cluster.expect(t, "StatelessPodsEvicted agent db node static")
}

func TestFailover_DeletesNodeWithProofAfterDeleteAfter(t *testing.T) {
	cluster := newDeadNodeCluster()
	run := newReconciler(t, cluster, eviction.Policy{DeleteAfter: 2 * time.Minute,
		Fencing: eviction.Fencing{IsOff: func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
			return eviction.Proof{Machine: m, Off: m.ProviderID == "test://n", StaysOff: true}, nil
		}}})
	run(121)
	cluster.expect(t, "Fenced PodsReleased node quorate.io/fenced-after static taint=quorate")
	run(1)
	cluster.expect(t, "Fenced NodeDeleted PodsReleased PodsReleased")
}

func TestFailover_FencerTimeoutBlocksOnlyStatefulPods(t *testing.T) {
	cluster := newDeadNodeCluster()
	plan := newReconciler(t, cluster, eviction.Policy{Fencing: eviction.Fencing{Timeout: time.Millisecond,
		IsOff: func(ctx context.Context, m eviction.Machine) (eviction.Proof, error) {
			<-ctx.Done()
			return eviction.Proof{Machine: m, Off: true, StaysOff: true}, fmt.Errorf("https://admin:hunter2@bmc.test: %w", ctx.Err())
		}}})(70)
	cluster.expect(t, "StatelessPodsEvicted agent db node static")
	if text := plan.Holds.String(); !strings.Contains(text, "the fencer failed") || strings.Contains(text, "hunter2") {
		t.Errorf("unexpected holds: %s", text)
	}
}

func TestFailover_RetriesEveryFiveSecondsAndDeduplicatesEvents(t *testing.T) {
	node := newDeadNode("n", setFenced).details.Node
	node.Status.Conditions[0].Status = statusReady
	cluster, now := newFakeCluster(node, newPod("db", "StatefulSet")), nodetest.Epoch()
	cluster.renewLease()
	var messages []string
	onEvent := func(e upgrade.Event) { messages = append(messages, e.Pipeline+" on "+e.Node+": "+e.Message) }
	f := eviction.Failover{Client: cluster, OnEvent: onEvent,
		Cache: func() (nodehealth.Observation, error) {
			return nodehealth.Observation{
				Time: now, Nodes: []*corev1.Node{node}, Leases: []*coordinationv1.Lease{nodetest.NewLease("n", now)},
			}, nil
		}}
	for range 40 {
		now = now.Add(500 * time.Millisecond)
		if _, err := f.Reconcile(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	attemptCount := 0
	for _, a := range cluster.Actions() {
		if a.Matches("get", "nodes") {
			attemptCount++
		}
	}
	if attemptCount != 4 || len(cluster.Actions()) > 5*attemptCount {
		t.Errorf("got %d attempts and %d requests in 20 s, expected 4 attempts of at most 5 requests", attemptCount, len(cluster.Actions()))
	}
	if diff := cmp.Diff([]string{"failover on n: node n has returned, but still has old pods: default/db"}, messages); diff != "" {
		t.Error(diff)
	}
}

func TestFailover_FencesWithoutReadingOwners(t *testing.T) {
	cluster := newDeadNodeCluster()
	newReconciler(t, cluster, eviction.Policy{Fencing: newProvenOffFencing()})(1)
	for _, a := range cluster.Actions() {
		if a.GetResource().Group == "apps" {
			t.Errorf("unexpected request for %s", a.GetResource().Resource)
		}
	}
	cluster.expect(t, "Fenced PodsReleased node quorate.io/fenced-after static taint=quorate")
}

func TestFailover_DryRunChangesNothing(t *testing.T) {
	cluster := newDeadNodeCluster()
	before := cluster.String()
	var messages []string
	f := eviction.Failover{
		Client: cluster, Policy: eviction.Policy{Fencing: newProvenOffFencing()}, DryRun: true,
		OnEvent: func(e upgrade.Event) { messages = append(messages, e.Message) },
	}
	for range 3 {
		if _, err := f.Reconcile(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	if diff := cmp.Diff([]string{"dry run; would mark node n out of service"}, messages); diff != "" {
		t.Error(diff)
	}
	cluster.expect(t, before)
}
