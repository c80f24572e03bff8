package nodes

import (
	"context"
	"fmt"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func measureDuration(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

// BenchmarkSurge runs kubectl drain, drain and drain --surge on the same 20 pods under maxUnavailable 1.
// The pods move between two workers, and each program has its own default rate limit.
func BenchmarkSurge(b *testing.B) {
	l := lab.Start(b, lab.Options{Workers: 2, ClusterConfiguration: "encryptionAlgorithm: ECDSA-P256"})
	a := api{l.Client(), l.RESTConfig()}
	kubectl, drain := example{lab.Binary(b, lab.Old, "kubectl"), a.writeKubeconfig(b, "")}, a.installExample(b, "drain")
	a.createDeployment(b, "web", "w1", 20)
	a.createBudget(b, "web", "web", 1)
	source, target := "w1", "w2"
	measureDrain := func(program example, expectedMinReady int, args ...string) float64 {
		a.waitForReadyPods(b, "web", 20, source)
		a.allowScheduling(b, "web", target)
		a.waitForDisruptionAllowed(b, "web")
		stopTracking := a.trackMinReadyPods(b, "web")
		duration := measureDuration(func() { program.run(b, 0, append(args, source)...) })
		if got := stopTracking(); got != expectedMinReady {
			b.Errorf("%q: the minimum was %d Ready pods, expected %d", args, got, expectedMinReady)
		}
		if pods, _, err := kubeutil.ListPods(b.Context(), a, source); err != nil || len(pods) > 0 {
			b.Fatalf("%d pods are left on %s: %v", len(pods), source, err)
		}
		a.waitForReadyPods(b, "web", 20, target)
		a.patchNode(b, source, `{"spec": {"unschedulable": null}}`)
		source, target = target, source
		return duration.Seconds()
	}
	peer, plain, surge := measureDrain(kubectl, 19, "drain"), measureDrain(drain, 19), measureDrain(drain, 20, "--surge")
	_, err := a.AppsV1().Deployments("default").Patch(b.Context(), "web", types.MergePatchType,
		[]byte(`{"spec": {"strategy": {"rollingUpdate": {"maxSurge": "100%"}}}}`), metav1.PatchOptions{})
	testutil.NoError(b, err)
	fullSurge := measureDrain(drain, 20, "--surge")
	// Without a surge, the budget makes the 19 replacements before the last eviction start in sequence.
	// With one, the default maxSurge of 25% makes the 20 replacements start five at a time.
	a.allowScheduling(b, "serial", target)
	a.allowScheduling(b, "batched", target)
	plainFloor := measureDuration(func() { a.startPods(b, "serial", 19, 1) })
	surgeFloor := measureDuration(func() { a.startPods(b, "batched", 4, 5) })
	for unit, value := range map[string]float64{
		"ns/op": 0, "kubectl-s": peer, "plain-s": plain, "plain-x-faster": peer / plain, "plain-floor-s": plainFloor.Seconds(),
		"surge-s": surge, "surge-x-faster": peer / surge, "surge-floor-s": surgeFloor.Seconds(),
		"full-surge-s": fullSurge, "full-surge-x-faster": peer / fullSurge,
	} {
		b.ReportMetric(value, unit)
	}
}

// startPods creates batches of pods of an app. It waits after each batch until its pods are Ready.
func (a api) startPods(tb testing.TB, app string, batchCount, batchSize int) {
	tb.Helper()
	pods := a.CoreV1().Pods("default")
	for batchIndex := range batchCount {
		batch := make([]*corev1.Pod, batchSize)
		for i := range batch {
			name := fmt.Sprint(app, "-", batchIndex*batchSize+i)
			batch[i] = create(tb, pods.Create, &corev1.Pod{ObjectMeta: newObjectMeta(name), Spec: newPodTemplate(app).Spec})
		}
		for _, pod := range batch {
			testutil.NoError(tb, kubeutil.NewWakeFunc(kubeutil.Trigger{
				Watch: pods.Watch, Options: kubeutil.SelectByName(pod.Name, pod.ResourceVersion),
				Predicate: func(e watch.Event) bool { return isServing(e.Object.(*corev1.Pod)) },
			})(tb.Context()))
		}
	}
}

// BenchmarkDrain drains the same pods with kubectl and with the library, both at
// client-go's default rate limit, which is kubectl's.
func BenchmarkDrain(b *testing.B) {
	l := lab.Start(b, lab.Options{Workers: 2})
	a := api{l.Client(), l.RESTConfig()}
	kubectl := example{lab.Binary(b, lab.New, "kubectl"), a.writeKubeconfig(b, "")}
	limited := l.RESTConfig()
	limited.QPS = 0
	compare := func(b *testing.B, prepare func(node string) (check func())) {
		var durations [2]time.Duration
		for i, node := range []string{"w1", "w2"} {
			check := prepare(node)
			durations[i] = measureDuration(func() {
				if i == 0 {
					kubectl.run(b, 0, "drain", node)
				} else {
					testutil.NoError(b, upgrade.Run(b.Context(), eviction.Drain{Client: kubernetes.NewForConfigOrDie(limited), Node: node}))
				}
			})
			if pods, _, err := kubeutil.ListPods(b.Context(), a, node); err != nil || len(pods) > 0 {
				b.Fatalf("%d pods are left on %s: %v", len(pods), node, err)
			}
			check()
			a.patchNode(b, node, `{"spec": {"unschedulable": null}}`)
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(durations[0].Seconds(), "kubectl-s")
		b.ReportMetric(durations[1].Seconds(), "quorate-s")
		b.ReportMetric(durations[0].Seconds()/durations[1].Seconds(), "x-faster")
	}

	b.Run("20 pods, maxUnavailable 1", func(b *testing.B) {
		a.createDeployment(b, "web", "w1", 20)
		defer a.deleteDeployment(b, "web")
		budget := a.createBudget(b, "web", "web", 1)
		compare(b, func(node string) func() {
			a.waitForReadyPods(b, "web", 20, node)
			a.allowScheduling(b, "web", "w2") // The first drain moves the pods to w2, and the second moves them back.
			a.waitForDisruptionAllowed(b, budget.Name)
			minReady := a.trackMinReadyPods(b, "web")
			return func() {
				if got := minReady(); got != 19 {
					b.Errorf("the minimum was %d Ready pods, expected 19", got)
				}
			}
		})
		testutil.NoError(b, a.PolicyV1().PodDisruptionBudgets("default").Delete(b.Context(), budget.Name, metav1.DeleteOptions{}))
	})

	// The replacements cannot be scheduled, so that starting them slows neither drain.
	b.Run("100 pods, no budget", func(b *testing.B) {
		compare(b, func(node string) func() {
			a.createDeployment(b, "bulk-"+node, node, 100)
			a.waitForReadyPods(b, "bulk-"+node, 100, node)
			return func() { a.deleteDeployment(b, "bulk-"+node) }
		})
	})
}

func (a api) waitForDisruptionAllowed(tb testing.TB, name string) {
	tb.Helper()
	lab.WaitUntil(tb, "the budget to allow a disruption", func(ctx context.Context) error {
		budget, err := a.PolicyV1().PodDisruptionBudgets("default").Get(ctx, name, metav1.GetOptions{})
		if err == nil && budget.Status.DisruptionsAllowed == 0 {
			return fmt.Errorf("its status is %+v", budget.Status)
		}
		return err
	})
}

// BenchmarkDeadWorker powers off three workers of one cluster, with every
// setting at its default, and measures the time until their pods are Ready elsewhere. The
// first is left to Kubernetes, which takes six minutes; the others are powered off meanwhile.
func BenchmarkDeadWorker(b *testing.B) {
	c := startCluster(b, lab.Options{Workers: 4})
	failover, fencer := c.installExample(b, "failover"), newFakeFencer(b)
	// The policy leaves a Recreate Deployment alone. Its ReplicaSet replaces a pod like any other.
	c.createDeployment(b, "alone", "w1", 1, func(d *appsv1.DeploymentSpec) { d.Strategy.Type = appsv1.RecreateDeploymentStrategyType })
	c.createWorkloads(b, "w2", "w3")
	c.waitForReadyPods(b, "alone", 1, "w1")
	c.allowScheduling(b, "alone", "cp1")

	firstFailureTime := c.powerOffBetweenHeartbeats(b, "w1")
	durations := map[string]time.Duration{}
	recovered := func(b *testing.B, app string, failureTime time.Time) {
		testutil.NoError(b,
			wait.PollUntilContextTimeout(b.Context(), 200*time.Millisecond, 7*time.Minute, true, func(ctx context.Context) (bool, error) {
				return c.newReadyPodsCheck(app, 1, "cp1")(ctx) == nil, nil
			}))
		durations[app] = time.Since(failureTime)
		b.ReportMetric(0, "ns/op")
	}

	b.Run("proof", func(b *testing.B) {
		running := failover.start(b, "--is-off", fencer.programPath())
		running.waitForOutput(b, "watching")
		failureTime := c.powerOffBetweenHeartbeats(b, "w2")
		fencer.reportOff(b, "w2")
		recovered(b, "web-w2", failureTime)
		recovered(b, "db-w2", failureTime)
		c.expectWriters(b, "db-w2", "w2", "cp1")
		b.ReportMetric(durations["web-w2"].Seconds(), "deployment-s")
		b.ReportMetric(durations["db-w2"].Seconds(), "statefulset-s")
		fencer.powerOn(b, c.lab.Node("w2"))
		c.waitForNode(b, "w2", "unfenced", isUnfenced)
	})
	b.Run("no fencer", func(b *testing.B) {
		running := failover.start(b)
		running.waitForOutput(b, "watching")
		recovered(b, "web-w3", c.powerOffBetweenHeartbeats(b, "w3"))
		running.waitForOutput(b, "no fencer is configured, so these pods stay: default/db-w3-0")
		c.expectPodUnmoved(b, "db-w3", "w3")
		b.ReportMetric(durations["web-w3"].Seconds(), "deployment-s")
	})
	b.Run("Kubernetes alone", func(b *testing.B) {
		c.expectPodUnmoved(b, "alone", "w1") // If the pod had already moved, its time would be overstated.
		recovered(b, "alone", firstFailureTime)
		b.ReportMetric(durations["alone"].Seconds(), "deployment-s")
		for app, unit := range map[string]string{"db-w2": "x-with-proof", "web-w3": "x-without"} {
			if durations[app] > 0 {
				b.ReportMetric(durations["alone"].Seconds()/durations[app].Seconds(), unit)
			}
		}
	})
}

// powerOffBetweenHeartbeats powers a node off halfway between two heartbeats, so that every failure takes equally long to detect.
func (c cluster) powerOffBetweenHeartbeats(tb testing.TB, node string) time.Time {
	tb.Helper()
	lease, err := c.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(tb.Context(), node, metav1.GetOptions{})
	testutil.NoError(tb, err)
	interval := kubeutil.LeaseDuration(lease) / 4
	time.Sleep((time.Until(kubeutil.LeaseRenewTime(lease).Add(interval/2)) + interval) % interval)
	failureTime := time.Now()
	c.lab.Node(node).PowerOff(tb)
	return failureTime
}
