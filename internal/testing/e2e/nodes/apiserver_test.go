package nodes

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// The tests of this file run only an apiserver, and simulate the kubelets and controllers.

func (a api) addNode(tb testing.TB, name string, ready corev1.ConditionStatus) {
	tb.Helper()
	create(tb, a.CoreV1().Nodes().Create, nodetest.NewNode(name, ready))
}

// addPod creates a Ready pod with a grace period of zero, so that its deletion needs no kubelet.
func (a api) addPod(tb testing.TB, name, node, kind string, changes ...func(*corev1.Pod)) *corev1.Pod {
	tb.Helper()
	expected := nodetest.NewPod(name, node, kind)
	expected.Spec.TerminationGracePeriodSeconds = new(int64(0))
	pod := create(tb, a.CoreV1().Pods("default").Create, nodetest.Modify(expected, changes...))
	pod.Status.Phase, pod.Status.StartTime = expected.Status.Phase, expected.Status.StartTime
	pod.Status.Conditions = expected.Status.Conditions
	pod, err := a.CoreV1().Pods("default").UpdateStatus(tb.Context(), pod, metav1.UpdateOptions{})
	testutil.NoError(tb, err)
	return pod
}

func (a api) addStatelessPod(tb testing.TB, name, node string) *corev1.Pod {
	tb.Helper()
	rs := create(tb, a.AppsV1().ReplicaSets("default").Create, &appsv1.ReplicaSet{
		ObjectMeta: newObjectMeta(name), Spec: appsv1.ReplicaSetSpec{Selector: newSelector(name), Template: newPodTemplate(name)},
	})
	return a.addPod(tb, name, node, "ReplicaSet", func(pod *corev1.Pod) { pod.OwnerReferences[0].UID = rs.UID })
}

func (a api) setDisruptionsAllowed(tb testing.TB, b *policyv1.PodDisruptionBudget, allowed int32) *policyv1.PodDisruptionBudget {
	tb.Helper()
	b.Status = policyv1.PodDisruptionBudgetStatus{
		ObservedGeneration: b.Generation, ExpectedPods: 3, DesiredHealthy: 2, CurrentHealthy: 2 + allowed,
		DisruptionsAllowed: allowed,
	}
	b, err := a.PolicyV1().PodDisruptionBudgets("default").UpdateStatus(tb.Context(), b, metav1.UpdateOptions{})
	testutil.NoError(tb, err)
	return b
}

// startHeartbeats renews a node's Lease until the test ends, with a clock that is offset by skew.
func (a api) startHeartbeats(tb testing.TB, node string, skew time.Duration) {
	tb.Helper()
	leases := a.CoordinationV1().Leases(corev1.NamespaceNodeLease)
	lease := create(tb, leases.Create, nodetest.NewLease(node, time.Now().Add(skew)))
	var kubelet wait.Group
	kubelet.Start(func() {
		wait.UntilWithContext(tb.Context(), func(ctx context.Context) {
			if latest, err := leases.Get(ctx, lease.Name, metav1.GetOptions{}); err == nil {
				latest.Spec.RenewTime.Time = time.Now().Add(skew)
				_, _ = leases.Update(ctx, latest, metav1.UpdateOptions{}) // The next iteration retries.
			}
		}, 300*time.Millisecond)
	})
	tb.Cleanup(kubelet.Wait)
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// newInterceptingClient returns a client that calls intercept before it sends each request.
func (a api) newInterceptingClient(intercept func(*http.Request)) kubernetes.Interface {
	config := rest.CopyConfig(a.config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			intercept(r)
			return next.RoundTrip(r)
		})
	})
	return kubernetes.NewForConfigOrDie(config)
}

// newCountingClient returns a client that counts the requests whose path ends in suffix.
func (a api) newCountingClient(suffix string) (kubernetes.Interface, *atomic.Int32) {
	count := new(atomic.Int32)
	return a.newInterceptingClient(func(r *http.Request) {
		if strings.HasSuffix(r.URL.Path, suffix) {
			count.Add(1)
		}
	}), count
}

// cordonAndGetEviction cordons the node and returns the drain's first eviction, not yet run.
func cordonAndGetEviction(t *testing.T, d eviction.Drain) upgrade.Action {
	t.Helper()
	for _, id := range []string{"cordon", "evict"} {
		decision, err := d.Next(t.Context(), upgrade.State{Attempts: []upgrade.Attempt{{ID: "cordon"}}})
		if err != nil || decision.Action.ID != id {
			t.Fatalf("got %+v, %v; expected the action %s", decision, err, id)
		}
		if id == "evict" {
			return decision.Action
		}
		testutil.NoError(t, decision.Action.Run(t.Context()))
	}
	return upgrade.Action{}
}

func TestSteps_BareAPIServer(t *testing.T) {
	t.Parallel()
	server := lab.StartAPIServer(t, lab.APIServerOptions{})
	a := api{server.Client(), server.RESTConfig()}
	drain := a.installExample(t, "drain")
	runOnNode := func(node, name string, f func(t *testing.T)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a.addNode(t, node, corev1.ConditionTrue)
			f(t)
		})
	}

	t.Run("a fence finishes an interrupted force deletion", a.testInterruptedForceDelete)
	t.Run("a cancellation does not drop the Event of a completed change", a.testEventAfterCancellation)
	runOnNode("overlap", "a pod under two budgets is rejected before the cordon, and both are named", func(t *testing.T) {
		a.addPod(t, "twice", "overlap", "ReplicaSet")
		a.setDisruptionsAllowed(t, a.createBudget(t, "one", "twice", 1), 1)
		a.setDisruptionsAllowed(t, a.createBudget(t, "two", "twice", 1), 1)
		expectContains(t, drain.run(t, 1, "overlap"), "default/one, default/two", "default/twice", "BudgetsOverlap")
		a.expectCordoned(t, "overlap", false)
		if err := a.PolicyV1().Evictions("default").Evict(t.Context(), &policyv1.Eviction{ObjectMeta: newObjectMeta("twice")}); err == nil {
			t.Error("the apiserver evicted a pod with two budgets")
		}
	})

	runOnNode("losses", "emptyDir data and bare pods are deleted only on request", func(t *testing.T) {
		a.addPod(t, "bare", "losses", "")
		a.addPod(t, "cache", "losses", "ReplicaSet", func(pod *corev1.Pod) {
			pod.Spec.Volumes = []corev1.Volume{{Name: "tmp", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
		})
		drain.run(t, 1, "losses", "--dry-run")
		expectContains(t, drain.run(t, 1, "losses"), "default/bare", "default/cache", "--delete-bare-pods")
		a.expectCordoned(t, "losses", false)
		expectContains(t, drain.run(t, 0, "losses", "--delete-bare-pods", "--delete-emptydir-data"), "evict default/bare, default/cache")
		expectContains(t, drain.run(t, 1, "no-such-node"), "node no-such-node does not exist")
		expectContains(t, example{drain.path, a.writeKubeconfig(t, "nobody")}.run(t, 1, "losses"), "AccessDenied")
	})

	t.Run("a step that lacks a permission fails before its timeout, and leaves no cordon", func(t *testing.T) {
		t.Parallel()
		testMissingPermissions(t, a)
	})

	runOnNode("shared", "a node that two owners have drained is uncordoned by the last of them", func(t *testing.T) {
		for _, order := range [][]string{{"kernel", "disk, fan"}, {"disk, fan", "kernel"}} {
			drain.run(t, 0, "shared", "--owner", "kernel")
			drain.run(t, 0, "node/Shared\r\n", "--owner", "disk, fan")
			expectContains(t, drain.run(t, 0, "shared", "--uncordon", "--owner", order[0]), "stays cordoned by "+order[1][:4])
			a.expectCordoned(t, "shared", true)
			drain.run(t, 0, "shared", "--uncordon", "--owner", order[1])
			a.expectCordoned(t, "shared", false)
		}
	})

	runOnNode("reused", "a replacement of the same name is neither evicted nor waited for", func(t *testing.T) {
		a.addPod(t, "db-0", "reused", "StatefulSet")
		d := eviction.Drain{Client: a, Node: "reused"}
		evict := cordonAndGetEviction(t, d)
		testutil.NoError(t, a.CoreV1().Pods("default").Delete(t.Context(), "db-0", metav1.DeleteOptions{}))
		a.addPod(t, "db-0", "elsewhere", "StatefulSet")
		testutil.NoError(t, evict.Run(t.Context()))
		testutil.NoError(t, upgrade.Run(t.Context(), d))
		a.expectPodUnmoved(t, "db-0", "elsewhere")
	})

	runOnNode("stale", "a budget that becomes stale costs one request, not ten retries", func(t *testing.T) {
		a.addPod(t, "stale", "stale", "ReplicaSet")
		b := a.setDisruptionsAllowed(t, a.createBudget(t, "stale", "stale", 1), 1)
		client, evictions := a.newCountingClient("/eviction")
		evict := cordonAndGetEviction(t, eviction.Drain{Client: client, Node: "stale"})
		b.Spec.MaxUnavailable.IntVal = 2
		_, err := a.PolicyV1().PodDisruptionBudgets("default").Update(t.Context(), b, metav1.UpdateOptions{})
		testutil.NoError(t, err)
		if err := evict.Run(t.Context()); !errors.Is(err, eviction.ReasonEvictionRefused) || evictions.Load() != 1 {
			t.Errorf("got %v after %d requests", err, evictions.Load())
		}
	})

	runOnNode("interrupted", "an interrupt does not drop an eviction that has been charged to its budget", func(t *testing.T) {
		a.addPod(t, "interrupted", "interrupted", "ReplicaSet")
		a.setDisruptionsAllowed(t, a.createBudget(t, "interrupted", "interrupted", 1), 1)
		ctx, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		dropped, sent := false, 0
		client := a.newInterceptingClient(func(r *http.Request) {
			if strings.HasSuffix(r.URL.Path, "/eviction") {
				interrupt()
				dropped, sent = r.Context().Err() != nil, sent+1
			}
		})
		evict := cordonAndGetEviction(t, eviction.Drain{Client: client, Node: "interrupted"})
		_ = evict.Run(ctx) // On a busy machine, the grace period may still expire.
		if err := evict.Run(ctx); dropped || sent != 1 || !errors.Is(err, context.Canceled) {
			t.Errorf("dropped: %t; %d sent; after the interrupt: %v", dropped, sent, err)
		}
	})

	runOnNode("blocking", "a blocking budget is watched instead of polled with evictions", func(t *testing.T) {
		a.addPod(t, "blocking", "blocking", "ReplicaSet")
		b := a.setDisruptionsAllowed(t, a.createBudget(t, "blocking", "blocking", 1), 0)
		client, evictions := a.newCountingClient("/eviction")
		testutil.NoError(t, upgrade.Pipeline{
			Steps: []upgrade.Step{eviction.Drain{Client: client, Node: "blocking", Options: eviction.DrainOptions{WaitForBudgets: true}}},
			OnEvent: func(e upgrade.Event) {
				if e.Reason == eviction.ReasonBudgetInUse {
					b = a.setDisruptionsAllowed(t, b, 1)
				}
			},
		}.Run(t.Context()))
		if evictions.Load() != 1 {
			t.Errorf("got %d eviction requests, expected 1", evictions.Load())
		}
	})

	runOnNode("cordons", "a failed drain removes only its own cordon, also after a kill", func(t *testing.T) {
		a.addPod(t, "stuck", "cordons", "ReplicaSet", func(pod *corev1.Pod) { pod.Finalizers = []string{"lab.test/stuck"} })
		killDrain := func() {
			p := drain.start(t, "cordons")
			p.waitForOutput(t, "terminating: default/stuck")
			testutil.NoError(t, p.cmd.Process.Kill())
			p.waitForExit(t, -1)
			a.expectCordoned(t, "cordons", true)
		}
		killDrain()
		expectContains(t, drain.run(t, 1, "--timeout", "5s", "cordons"), "default/stuck", "is schedulable")
		a.expectCordoned(t, "cordons", false)

		// An operator uncordons the node and cordons it again, which leaves the annotation behind.
		killDrain()
		a.patchNode(t, "cordons", `{"spec": {"unschedulable": null}}`)
		a.patchNode(t, "cordons", `{"spec": {"unschedulable": true}}`)
		drain.run(t, 1, "--timeout", "1s", "cordons")
		expectContains(t, drain.run(t, 0, "--uncordon", "cordons"), "stays cordoned by someone else")
		a.expectCordoned(t, "cordons", true)
	})

	runOnNode("destroyed", "the Node of a destroyed machine is deleted with its pods", func(t *testing.T) {
		lease := nodetest.NewLease("destroyed", time.Now())
		lease.Spec.LeaseDurationSeconds = new(int32(2))
		create(t, a.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create, lease)
		slow := func(pod *corev1.Pod) { pod.Spec.TerminationGracePeriodSeconds = new(int64(30)) }
		a.addPod(t, "destroyed-db", "destroyed", "StatefulSet", slow)
		a.addPod(t, "destroyed-agent", "destroyed", "DaemonSet", slow)
		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{
					eviction.DeleteNode{
						Client: a, Target: eviction.Target{Node: "destroyed"},
						Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed},
					},
				}
			},
			Done: func(t *testing.T) {
				_, err := a.CoreV1().Nodes().Get(t.Context(), "destroyed", metav1.GetOptions{})
				if pods, _, listErr := kubeutil.ListPods(t.Context(), a, "destroyed"); !apierrors.IsNotFound(err) ||
					listErr != nil || len(pods) > 0 {
					t.Errorf("the Node: %v; its pods: %d, %v", err, len(pods), listErr)
				}
				if diff := cmp.Diff([]string{"NodeDeleted", "PodsReleased"}, a.listEventReasons(t, "destroyed")); diff != "" {
					t.Error(diff)
				}
			},
		})
	})

	t.Run("on a node that is not Ready, a budget protects only the Ready pods", func(t *testing.T) {
		t.Parallel()
		a.addNode(t, "not-ready", corev1.ConditionFalse)
		a.addStatelessPod(t, "serves", "not-ready")
		stopped := a.addStatelessPod(t, "stopped", "not-ready")
		stopped.Status.Conditions[0].Status = corev1.ConditionFalse
		_, err := a.CoreV1().Pods("default").UpdateStatus(t.Context(), stopped, metav1.UpdateOptions{})
		testutil.NoError(t, err)
		a.setDisruptionsAllowed(t, a.createBudget(t, "serves", "serves", 1), 0)
		a.createBudget(t, "stopped", "stopped", 0)
		status := upgrade.Pipeline{
			Journal: new(upgrade.MemoryJournal),
			Steps:   []upgrade.Step{eviction.EvictStateless{Client: a, Target: eviction.Target{Node: "not-ready"}}},
		}.Tick(t.Context())
		if pods, err := a.listPods(t.Context(), "stopped"); status.Reason != eviction.ReasonEvictionRefused || err != nil || len(pods) > 0 {
			t.Errorf("got %+v, and %d stopped pods: %v", status, len(pods), err)
		}
		a.expectPodUnmoved(t, "serves", "not-ready")
	})

	runOnNode("skewed", "a node whose clock is a day behind has a current heartbeat", func(t *testing.T) {
		a.startHeartbeats(t, "skewed", -24*time.Hour)
		observation, err := nodehealth.Observe(t.Context(), a, nodehealth.Options{})
		testutil.NoError(t, err)
		if n, _ := nodehealth.Judge(observation).Node("skewed"); n.Status() != "Ready" || n.Heartbeat != nodehealth.HeartbeatCurrent {
			t.Errorf("got %+v", n)
		}
	})
}

func TestFailover_APIServerOutage(t *testing.T) {
	t.Parallel()
	server := lab.StartAPIServer(t, lab.APIServerOptions{})
	a := api{server.Client(), server.RESTConfig()}
	a.addNode(t, "witness", corev1.ConditionTrue)
	a.startHeartbeats(t, "witness", time.Hour)
	a.addNode(t, "lost", corev1.ConditionUnknown) // Its Ready condition last changed months ago.
	a.addStatelessPod(t, "web", "lost")

	const grace = 6 * time.Second
	f := eviction.Failover{Client: a, Policy: eviction.Policy{Grace: grace, DeleteAfter: grace, BrakePercent: 100}}
	plan, err := f.Reconcile(t.Context())
	if err != nil || len(plan.Remediations) > 0 || !plan.Holds.Has(eviction.ReasonGracePeriod) {
		t.Fatalf("at the first observation: %+v, %v", plan, err)
	}

	// A standalone step, whose heartbeat timeout equals the grace period.
	a.addNode(t, "standalone", corev1.ConditionTrue)
	lease := nodetest.NewLease("standalone", time.Now())
	lease.Spec.LeaseDurationSeconds = new(int32(16))
	create(t, a.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create, lease)
	var fencedAt time.Time
	fence := upgrade.Pipeline{
		Steps: []upgrade.Step{
			eviction.Fence{
				Client: a, Target: eviction.Target{Node: "standalone"},
				Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed},
			},
		},
		Journal: new(upgrade.MemoryJournal), OnEvent: func(e upgrade.Event) {
			if e.Kind == upgrade.EventActing {
				fencedAt = time.Now()
			}
		},
	}
	fence.Tick(t.Context())

	// A drain that waits throughout. The apiserver denies its user while it starts.
	a.addNode(t, "busy", corev1.ConditionTrue)
	a.addPod(t, "slow", "busy", "ReplicaSet", func(pod *corev1.Pod) { pod.Finalizers = []string{"lab.test/stuck"} })
	drain := upgrade.Pipeline{
		Steps:   []upgrade.Step{eviction.Drain{Client: a.newRestrictedClient(t, "drainer", "", ""), Node: "busy"}},
		Journal: new(upgrade.MemoryJournal),
	}
	var draining wait.Group
	t.Cleanup(draining.Wait)
	draining.Start(func() {
		wait.UntilWithContext(t.Context(), func(ctx context.Context) {
			if status := drain.Tick(ctx); status.Phase != upgrade.PhaseRunning {
				t.Errorf("the drain failed: %+v", status)
				<-ctx.Done()
			}
		}, 20*time.Millisecond)
	})

	reconcileAndCheck := func(ctx context.Context) error {
		plan, err := f.Reconcile(ctx)
		if err == nil && len(plan.Remediations) == 0 {
			return errors.New("no remediation")
		}
		return err
	}
	for start := time.Now(); time.Since(start) < time.Second; time.Sleep(100 * time.Millisecond) {
		_ = reconcileAndCheck(t.Context()) // The witness renews its Lease, so the timers run.
	}
	server.Stop()
	for start := time.Now(); time.Since(start) < grace; time.Sleep(100 * time.Millisecond) {
		if _, err := f.Reconcile(t.Context()); !errors.Is(err, nodehealth.ReasonNodesUnreadable) {
			t.Fatalf("during the outage: %v", err)
		}
		fence.Tick(t.Context())
	}
	server.Restart(t, lab.New)
	restartTime := time.Now()
	var fencing wait.Group
	t.Cleanup(fencing.Wait)
	fencing.Start(func() {
		if err := fence.Run(t.Context()); err != nil || fencedAt.Sub(restartTime) < grace {
			t.Errorf("the step fenced %v after the apiserver restarted: %v", fencedAt.Sub(restartTime), err)
		}
	})
	lab.WaitUntil(t, "the eviction", reconcileAndCheck)
	if waited := time.Since(restartTime); waited < grace {
		t.Errorf("the failover evicted %v after the apiserver restarted", waited)
	}
	lab.WaitUntil(t, "the deletion", reconcileAndCheck)
	fencing.Wait()
	if diff := cmp.Diff([]string{"NodeDeleted", "StatelessPodsEvicted"}, a.listEventReasons(t, "lost")); diff != "" {
		t.Error(diff)
	}
}

func (a api) testEventAfterCancellation(t *testing.T) {
	t.Parallel()
	a.addNode(t, "cancelled", corev1.ConditionFalse)
	a.addStatelessPod(t, "cancelled", "cancelled")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var wasSent, wasDropped bool
	client := a.newInterceptingClient(func(r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/events") {
			cancel()
			wasSent, wasDropped = true, r.Context().Err() != nil
		}
	})
	err := upgrade.Run(ctx, eviction.EvictStateless{Client: client, Target: eviction.Target{Node: "cancelled"}})
	if !wasSent || wasDropped {
		t.Errorf("the Event was sent: %t, and dropped: %t; Run = %v", wasSent, wasDropped, err)
	}
}
