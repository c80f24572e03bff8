package nodes

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// surgeFixture is a Deployment whose pods are all on the node source, and can move to the node target.
type surgeFixture struct {
	*simulatedCluster
	drain               example
	app, source, target string
	replicas            int
	targetKubelet       *fakeKubelet
	stopTracking        func() int
}

func (s *simulatedCluster) newSurgeFixture(t *testing.T, app string, replicas int, changes ...func(*appsv1.DeploymentSpec)) surgeFixture {
	f := surgeFixture{simulatedCluster: s, app: app, source: app + "-source", target: app + "-target", replicas: replicas}
	s.addKubelet(t, f.source)
	f.targetKubelet = s.addKubelet(t, f.target)
	s.createDeployment(t, app, f.source, int32(replicas), changes...)
	s.waitForReadyPods(t, app, replicas, f.source)
	s.allowScheduling(t, app, f.target)
	f.stopTracking = s.trackMinReadyPods(t, app)
	return f
}

func (f surgeFixture) createBudgetWithSpec(t *testing.T, spec policyv1.PodDisruptionBudgetSpec) {
	spec.Selector = newSelector(f.app)
	create(t, f.PolicyV1().PodDisruptionBudgets("default").Create,
		&policyv1.PodDisruptionBudget{ObjectMeta: newObjectMeta(f.app), Spec: spec})
	f.waitForFinding(t, f.source, eviction.ReasonBudgetNeverAllows)
}

// startBlockedDrain starts a drain, and returns when it waits for replacements that cannot become Ready.
func (f surgeFixture) startBlockedDrain(t *testing.T, surgeCount int) process {
	f.targetKubelet.Partition(t)
	running := f.drain.start(t, "--surge", f.source)
	running.waitForOutput(t, "waiting for ReplicaSet")
	f.waitForPodCount(t, f.app, f.replicas+surgeCount)
	return running
}

func (a api) waitForPodCount(t *testing.T, app string, count int) {
	t.Helper()
	lab.WaitUntil(t, fmt.Sprintf("%d pods of %s", count, app), func(ctx context.Context) error {
		pods, err := a.listPods(ctx, app)
		pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil })
		if err == nil && len(pods) != count {
			return fmt.Errorf("got %d", len(pods))
		}
		return err
	})
}

// expectNoSurge checks that the app returns to count pods, all controlled by their ReplicaSet and without marks.
func (a api) expectNoSurge(t *testing.T, app string, count int) {
	t.Helper()
	a.waitForPodCount(t, app, count)
	pods, err := a.listPods(t.Context(), app)
	testutil.NoError(t, err)
	for _, pod := range pods {
		isRestored := metav1.GetControllerOf(&pod) != nil && pod.Labels["pod-template-hash"] != "" && len(pod.Annotations) == 0
		if pod.DeletionTimestamp == nil && !isRestored {
			t.Errorf("pod %s has labels %v, annotations %v and owners %v", pod.Name, pod.Labels, pod.Annotations, pod.OwnerReferences)
		}
	}
}

// expectResult checks that all pods are on the given nodes, that none was ever missing, and that the Deployment is unchanged.
func (f surgeFixture) expectResult(t *testing.T, nodes ...string) {
	t.Helper()
	f.expectNoSurge(t, f.app, f.replicas)
	f.waitForReadyPods(t, f.app, f.replicas, nodes...)
	if got := f.stopTracking(); got != f.replicas {
		t.Errorf("the minimum was %d Ready pods, expected %d", got, f.replicas)
	}
	d, err := f.AppsV1().Deployments("default").Get(t.Context(), f.app, metav1.GetOptions{})
	testutil.NoError(t, err)
	if int(*d.Spec.Replicas) != f.replicas || d.Annotations["deployment.kubernetes.io/revision"] != "1" {
		t.Errorf("the Deployment has %d replicas and annotations %v", *d.Spec.Replicas, d.Annotations)
	}
}

func TestDrain_Surge(t *testing.T) {
	t.Parallel()
	s := startSimulatedCluster(t, "--node-monitor-grace-period=1h", "--controllers=horizontalpodautoscaling,endpointslice")
	drain := s.installExample(t, "drain")
	runCase := func(app string, replicas int, test func(*testing.T, surgeFixture), changes ...func(*appsv1.DeploymentSpec)) {
		t.Run(app, func(t *testing.T) {
			t.Parallel()
			f := s.newSurgeFixture(t, app, replicas, changes...)
			f.drain = drain
			test(t, f)
		})
	}
	for app, spec := range map[string]policyv1.PodDisruptionBudgetSpec{
		"max-unavailable-0": {MaxUnavailable: new(intstr.FromInt(0))},
		"min-available-1":   {MinAvailable: new(intstr.FromInt(1))},
		"min-available-all": {MinAvailable: new(intstr.FromString("100%"))},
	} {
		runCase(app, 1, func(t *testing.T, f surgeFixture) { testSurgeUnderBudget(t, f, spec) })
	}
	runCase("max-surge", 7, testSurgeObeysMaxSurge)
	runCase("concurrent", 2, testConcurrentSurges)
	runCase("endpoints", 1, testSurgeKeepsEndpoint)
	runCase("autoscaler", 1, testSurgeWithAutoscaler)
	runCase("kill-and-resume", 1, func(t *testing.T, f surgeFixture) { testSurgeAfterKill(t, f, f.target, "--surge") })
	runCase("kill-and-plain-drain", 1, func(t *testing.T, f surgeFixture) { testSurgeAfterKill(t, f, f.target) })
	runCase("kill-and-uncordon", 1, func(t *testing.T, f surgeFixture) { testSurgeAfterKill(t, f, f.source, "--uncordon") })
	runCase("kill-and-delete", 1, testReleasedPodIsCollected)
	runCase("interrupt", 1, testSurgeInterrupt)
	runCase("unschedulable", 1, testSurgeWithoutCapacity)
	runCase("unsatisfiable", 1, func(t *testing.T, f surgeFixture) {
		f.createBudgetWithSpec(t, policyv1.PodDisruptionBudgetSpec{MinAvailable: new(intstr.FromInt(2))})
		expectContains(t, drain.run(t, 1, "--surge", f.source), "BudgetNeverAllows")
		f.expectResult(t, f.source)
	})
	runCase("recreate", 1, func(t *testing.T, f surgeFixture) {
		expectContains(t, drain.run(t, 0, "--surge", f.source), "evicted without a surge", "the strategy is Recreate")
	}, func(d *appsv1.DeploymentSpec) { d.Strategy.Type = appsv1.RecreateDeploymentStrategyType })
	runCase("hash-service", 1, testSurgeSkipsHashSelector)
	t.Run("claims", func(t *testing.T) { t.Parallel(); testSurgeClaimModes(t, s) })

	for app, run := range map[string]func(*testing.T, steptest.World){"crashes": steptest.Forward, "crashes-undo": steptest.Rollback} {
		runCase(app, 2, func(t *testing.T, f surgeFixture) {
			f.createBudgetWithSpec(t, policyv1.PodDisruptionBudgetSpec{MaxUnavailable: new(intstr.FromInt(0))})
			step := eviction.Drain{Client: s, Node: f.source, Options: eviction.DrainOptions{Surge: true}}
			run(t, steptest.World{
				Steps:  func() []upgrade.Step { return []upgrade.Step{step} },
				Done:   func(t *testing.T) { f.expectResult(t, f.target) },
				Undone: func(t *testing.T, _ *upgrade.Left) { f.expectResult(t, f.target); f.expectCordoned(t, f.source, false) },
			})
		})
	}
}

func testSurgeUnderBudget(t *testing.T, f surgeFixture, spec policyv1.PodDisruptionBudgetSpec) {
	f.createBudgetWithSpec(t, spec)
	expectContains(t, f.drain.run(t, 1, f.source), "BudgetNeverAllows", "--surge")
	findings, err := eviction.CheckDrains(t.Context(), f, []string{f.source}, eviction.DrainOptions{Surge: true})
	if err != nil || len(findings) > 0 {
		t.Errorf("CheckDrains = %v, %v; expected no finding", findings, err)
	}
	expectContains(t, f.drain.run(t, 0, "--surge", "--dry-run", f.source), "after its replacement is available")
	f.expectNoSurge(t, f.app, 1)
	expectContains(t, f.drain.run(t, 0, "--surge", f.source), "is drained")
	f.expectResult(t, f.target)
}

func testSurgeObeysMaxSurge(t *testing.T, f surgeFixture) {
	f.waitForDisruptionAllowed(t, f.createBudget(t, f.app, f.app, 1).Name)
	running := f.startBlockedDrain(t, 2) // The default of 25% rounds up.
	f.waitForReadyPods(t, f.app, f.replicas, f.source)
	f.targetKubelet.EndPartition(t)
	running.waitForExit(t, 0)
	f.expectResult(t, f.target)
}

// testConcurrentSurges drains two nodes that share a Deployment without a budget.
func testConcurrentSurges(t *testing.T, f surgeFixture) {
	second := f.app + "-second"
	f.addKubelet(t, second)
	f.allowScheduling(t, f.app, second)
	f.patchNode(t, f.source, `{"spec": {"unschedulable": true}}`)
	f.patchNode(t, f.target, `{"spec": {"unschedulable": true}}`)
	_, err := f.AppsV1().Deployments("default").Patch(t.Context(), f.app, types.MergePatchType, []byte(`{"spec": {"replicas": 4}}`),
		metav1.PatchOptions{})
	testutil.NoError(t, err)
	f.waitForReadyPods(t, f.app, 4, f.source, second)
	f.patchNode(t, f.target, `{"spec": {"unschedulable": null}}`)
	f.stopTracking()
	f.replicas, f.stopTracking = 4, f.trackMinReadyPods(t, f.app)
	first, other := f.drain.start(t, "--surge", f.source), f.drain.start(t, "--surge", second)
	first.waitForExit(t, 0)
	other.waitForExit(t, 0)
	f.expectResult(t, f.target)
}

func testSurgeKeepsEndpoint(t *testing.T, f surgeFixture) {
	pods, err := f.listPods(t.Context(), f.app)
	testutil.NoError(t, err)
	running := f.startBlockedDrain(t, 1)
	_, err = f.CoreV1().Pods("default").Patch(t.Context(), pods[0].Name, types.MergePatchType,
		[]byte(`{"status": {"podIP": "198.19.0.1", "podIPs": [{"ip": "198.19.0.1"}]}}`), metav1.PatchOptions{}, "status")
	testutil.NoError(t, err)
	f.createService(t, newSelector(f.app).MatchLabels)
	lab.WaitUntil(t, "the released pod to be a ready endpoint", func(ctx context.Context) error {
		list, err := f.DiscoveryV1().EndpointSlices("default").List(ctx, metav1.ListOptions{LabelSelector: "kubernetes.io/service-name=" + f.app})
		if err == nil && (len(list.Items) != 1 || len(list.Items[0].Endpoints) != 1 || !*list.Items[0].Endpoints[0].Conditions.Ready) {
			return fmt.Errorf("got %v", list.Items)
		}
		return err
	})
	f.targetKubelet.EndPartition(t)
	running.waitForExit(t, 0)
	f.expectResult(t, f.target)
}

func (f surgeFixture) createService(t *testing.T, selector map[string]string) {
	create(t, f.CoreV1().Services("default").Create, &corev1.Service{
		ObjectMeta: newObjectMeta(f.app), Spec: corev1.ServiceSpec{Selector: selector, Ports: []corev1.ServicePort{{Port: 80}}},
	})
}

// testSurgeWithAutoscaler surges at the autoscaler's maximum, and has the autoscaler scale up during the surge.
func testSurgeWithAutoscaler(t *testing.T, f surgeFixture) {
	autoscalers := f.AutoscalingV2().HorizontalPodAutoscalers("default")
	create(t, autoscalers.Create, &autoscalingv2.HorizontalPodAutoscaler{
		ObjectMeta: newObjectMeta(f.app), Spec: autoscalingv2.HorizontalPodAutoscalerSpec{
			MaxReplicas: 1, ScaleTargetRef: autoscalingv2.CrossVersionObjectReference{APIVersion: "apps/v1", Kind: "Deployment", Name: f.app},
		},
	})
	running := f.startBlockedDrain(t, 1)
	_, err := autoscalers.Patch(t.Context(), f.app, types.MergePatchType, []byte(`{"spec": {"minReplicas": 3, "maxReplicas": 3}}`),
		metav1.PatchOptions{})
	testutil.NoError(t, err)
	f.waitForPodCount(t, f.app, 4)
	f.targetKubelet.EndPartition(t)
	running.waitForExit(t, 0)
	f.expectNoSurge(t, f.app, 3)
	f.waitForReadyPods(t, f.app, 3, f.target)
	if got := f.stopTracking(); got != 1 {
		t.Errorf("the minimum was %d Ready pods, expected 1", got)
	}
}

func (f surgeFixture) killDuringSurge(t *testing.T) {
	running := f.startBlockedDrain(t, 1)
	testutil.NoError(t, running.cmd.Process.Kill())
	running.waitForExit(t, -1)
}

func testSurgeAfterKill(t *testing.T, f surgeFixture, expectedNode string, args ...string) {
	f.killDuringSurge(t)
	running := f.drain.start(t, append(args, f.source)...)
	if expectedNode == f.target {
		running.waitForOutput(t, "waiting for ReplicaSet")
		f.targetKubelet.EndPartition(t)
	}
	running.waitForExit(t, 0)
	f.expectResult(t, expectedNode)
}

func testReleasedPodIsCollected(t *testing.T, f surgeFixture) {
	f.killDuringSurge(t)
	f.targetKubelet.EndPartition(t)
	f.deleteDeployment(t, f.app) // This waits until no pod is left.
}

func testSurgeInterrupt(t *testing.T, f surgeFixture) {
	f.targetKubelet.Partition(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	pipeline := upgrade.Pipeline{
		Steps: []upgrade.Step{eviction.Drain{Client: f, Node: f.source, Options: eviction.DrainOptions{Surge: true}}},
		OnEvent: func(e upgrade.Event) {
			if e.Reason == eviction.ReasonReplacementPending {
				cancel()
			}
		},
	}
	if err := pipeline.Run(ctx); !errors.Is(err, upgrade.ReasonPaused) {
		t.Fatalf("got %v, expected a pause", err)
	}
	f.expectResult(t, f.source)
	f.expectCordoned(t, f.source, true)
}

func testSurgeWithoutCapacity(t *testing.T, f surgeFixture) {
	f.patchNode(t, f.target, `{"spec": {"unschedulable": true}}`)
	pipeline := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{
		eviction.Drain{Client: f, Node: f.source, Options: eviction.DrainOptions{Surge: true}},
	}}
	lab.WaitUntil(t, "the scheduler's message", func(ctx context.Context) error {
		if status := pipeline.Tick(ctx); !strings.Contains(status.Message, "is not scheduled: 0/") {
			return fmt.Errorf("the drain is at %+v", status)
		}
		return nil
	})
	testutil.NoError(t, pipeline.Abort(t.Context()))
	if err := pipeline.Run(t.Context()); !errors.Is(err, upgrade.ReasonAborted) {
		t.Fatalf("got %v, expected an abort", err)
	}
	f.expectResult(t, f.source)
	f.expectCordoned(t, f.source, false)
}

func testSurgeSkipsHashSelector(t *testing.T, f surgeFixture) {
	pods, err := f.listPods(t.Context(), f.app)
	testutil.NoError(t, err)
	f.createService(t, pods[0].Labels)
	expectContains(t, f.drain.run(t, 0, "--surge", f.source), "Service "+f.app+" selects by pod-template-hash")
}

// testSurgeClaimModes checks that only the pod with a ReadWriteOnce claim is excluded from the surge.
func testSurgeClaimModes(t *testing.T, s *simulatedCluster) {
	s.addKubelet(t, "claims")
	for app, mode := range map[string]corev1.PersistentVolumeAccessMode{"once": corev1.ReadWriteOnce, "many": corev1.ReadWriteMany} {
		size, modes := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Mi")}, []corev1.PersistentVolumeAccessMode{mode}
		create(t, s.CoreV1().PersistentVolumes().Create, &corev1.PersistentVolume{Name: app, Spec: corev1.PersistentVolumeSpec{
			Capacity: size, AccessModes: modes, PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: s.volumeDirectory + "/" + app},
			},
		}})
		create(t, s.CoreV1().PersistentVolumeClaims("default").Create, &corev1.PersistentVolumeClaim{
			ObjectMeta: newObjectMeta(app), Spec: corev1.PersistentVolumeClaimSpec{
				AccessModes: modes, VolumeName: app, Resources: corev1.VolumeResourceRequirements{Requests: size},
			},
		})
		s.createDeployment(t, app, "claims", 1, func(d *appsv1.DeploymentSpec) {
			d.Template.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: app},
			}}}
		})
		s.waitForReadyPods(t, app, 1, "claims")
	}
	findings, err := eviction.CheckDrains(t.Context(), s, []string{"claims"}, eviction.DrainOptions{Surge: true})
	if err != nil || len(findings) != 1 || !strings.Contains(findings[0].Message, "default/once-") ||
		strings.Contains(findings[0].Message, "default/many-") {
		t.Errorf("CheckDrains = %v, %v; expected a warning for the pod of Deployment once only", findings, err)
	}
}

// setUpSurge drains a node with a surge, under a budget that allows no disruption, and uncordons it.
func setUpSurge(t *testing.T, r *rand.Rand, s *environment) soak.Fixture {
	m, replicas := s.target, 1+r.IntN(3)
	web := s.addDeployment(t, m, replicas)
	s.createBudget(t, web, web, 0)
	s.waitForFinding(t, m.name, eviction.ReasonBudgetNeverAllows)
	stopTracking, wasRestarted := s.trackMinReadyPods(t, web), false
	return soak.Fixture{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{
				eviction.Drain{Client: s.client, Node: m.name, Options: eviction.DrainOptions{Surge: true}},
				eviction.Uncordon{Client: s.client, Node: m.name},
			}
		},
		Actions: 4 + replicas, Faults: s.listAPIFaults(), PrepareNewRun: func(*testing.T) { wasRestarted = true },
		CheckResult: func(t *testing.T, err error) {
			if !checkSucceeded(t, err) && wasRestarted { // It may have been aborted before it observed the earlier run's cordon.
				testutil.NoError(t, upgrade.Run(t.Context(), eviction.Uncordon{Client: s, Node: m.name, Owner: "soak"}))
			}
			s.expectNoMarks(t, m.name)
			s.expectNoSurge(t, web, replicas)
			s.waitForApps(t, m.name, s.spareNode)
			// A busy machine can make a node miss its heartbeats, and its pods are then marked as not Ready.
			wasUnreachable := slices.ContainsFunc(s.machines, func(m *machine) bool { return m.hardware.(*fakeKubelet).wasEverUnreachable(t) })
			if got := stopTracking(); got < replicas && !wasUnreachable {
				t.Errorf("the minimum was %d Ready pods, expected %d", got, replicas)
			}
		},
	}
}
