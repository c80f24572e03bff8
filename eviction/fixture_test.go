package eviction_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
)

// fakeCluster is a fake clientset with a node named n. Unlike a real cluster, it reproduces crashes and races exactly.
type fakeCluster struct{ *fake.Clientset }

func newFakeCluster(node *corev1.Node, objects ...runtime.Object) fakeCluster {
	cluster := fakeCluster{
		fake.NewSimpleClientset(append(objects, node, nodetest.NewLease(node.Name, nodetest.Epoch()), newReplicaSet("web"))...),
	}
	cluster.PrependReactor("create", "pods", func(a clienttesting.Action) (bool, runtime.Object, error) {
		e := a.(clienttesting.CreateAction).GetObject().(*policyv1.Eviction)
		if string(*e.DeleteOptions.Preconditions.UID) != "uid-"+e.Name {
			return true, nil, errors.New("the eviction has the wrong UID")
		}
		return true, nil, cluster.Tracker().Delete(a.GetResource(), e.Namespace, e.Name)
	})
	return cluster
}

func newDeadNodeCluster() fakeCluster {
	return newFakeCluster(nodetest.NewNode("n", statusUnknown), newPod("web", "ReplicaSet"), newPod("db", "StatefulSet"),
		newPod("agent", "DaemonSet"), newPod("static", "", setMirror))
}

// String lists the marks of node n, the pods and the reasons of the Events, sorted.
func (c fakeCluster) String() string {
	ctx := context.Background()
	var parts []string
	if node, err := c.CoreV1().Nodes().Get(ctx, "n", metav1.GetOptions{}); err == nil {
		parts = append(parts, "node")
		if node.Spec.Unschedulable {
			parts = append(parts, "cordoned")
		}
		for _, taint := range node.Spec.Taints {
			parts = append(parts, "taint="+taint.Value)
		}
		for _, condition := range node.Status.Conditions {
			if condition.Type == "DrainInProgress" {
				parts = append(parts, condition.Reason)
			}
		}
		for key := range node.Annotations {
			parts = append(parts, key)
		}
	}
	pods, _ := c.CoreV1().Pods("").List(ctx, metav1.ListOptions{})
	for _, p := range pods.Items {
		parts = append(parts, p.Name)
	}
	events, _ := c.CoreV1().Events("").List(ctx, metav1.ListOptions{})
	for _, e := range events.Items {
		parts = append(parts, e.Reason)
	}
	slices.Sort(parts)
	return strings.Join(parts, " ")
}

func (c fakeCluster) expect(t *testing.T, expected string) {
	t.Helper()
	if diff := cmp.Diff(expected, c.String()); diff != "" {
		t.Error(diff)
	}
}

func (c fakeCluster) renewLease() {
	_, _ = c.CoordinationV1().Leases(corev1.NamespaceNodeLease).Update(context.Background(), nodetest.NewLease("n", time.Now()),
		metav1.UpdateOptions{})
}

func newTarget() eviction.Target { return eviction.Target{Node: "n", Heartbeat: nodetest.Epoch()} }

func newProvenOffFencing() eviction.Fencing {
	return eviction.Fencing{IsOff: eviction.ConfirmDestroyed}
}

const (
	statusReady    = corev1.ConditionTrue
	statusNotReady = corev1.ConditionFalse
	statusUnknown  = corev1.ConditionUnknown
)

// newPod returns a pod on node n. Its label app is the part of name before the first dash.
func newPod(name, kind string, changes ...func(*corev1.Pod)) *corev1.Pod {
	p := nodetest.NewPod(name, "n", kind)
	p.Labels["app"], _, _ = strings.Cut(name, "-")
	return nodetest.Modify(p, changes...)
}

func setUnready(p *corev1.Pod)     { p.Status.Conditions[0].Status = corev1.ConditionFalse }
func setSucceeded(p *corev1.Pod)   { p.Status.Phase = corev1.PodSucceeded }
func setTerminating(p *corev1.Pod) { p.DeletionTimestamp = new(metav1.NewTime(nodetest.Epoch())) }
func setMirror(p *corev1.Pod)      { p.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "x"} }
func addClaim(p *corev1.Pod)       { p.Spec.Volumes = []corev1.Volume{nodetest.NewClaimVolume("data")} }
func setCrashing(p *corev1.Pod) {
	setUnready(p)
	p.Status.ContainerStatuses = []corev1.ContainerStatus{{RestartCount: 3}}
}

func addEmptyDir(p *corev1.Pod) {
	p.Spec.Volumes = []corev1.Volume{{Name: "tmp", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
}

func withLabel(key, value string) func(*corev1.Pod) {
	return func(p *corev1.Pod) { p.Labels[key] = value }
}

func newBudget(
	name, app string, healthy, desired, expected int32, changes ...func(*policyv1.PodDisruptionBudget),
) *policyv1.PodDisruptionBudget {
	return nodetest.Modify(&policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "default"},
		Spec:       policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}},
		Status: policyv1.PodDisruptionBudgetStatus{
			CurrentHealthy: healthy, DesiredHealthy: desired, ExpectedPods: expected, DisruptionsAllowed: max(healthy-desired, 0),
		},
	}, changes...)
}

type (
	podList    = []*corev1.Pod
	budgetList = []*policyv1.PodDisruptionBudget
)

const fenceAnnotation = "quorate.io/fenced-after"

func newReplicaSet(name string) *appsv1.ReplicaSet {
	return &appsv1.ReplicaSet{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "default", UID: types.UID("ReplicaSet-" + name)}}
}
