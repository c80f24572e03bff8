package nodes

import (
	"context"
	"fmt"
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func newObjectMeta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Namespace: "default"}
}

func newSelector(app string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}
}

// newPodTemplate returns a pod that runs only on the nodes passed to allowScheduling.
func newPodTemplate(app string) corev1.PodTemplateSpec {
	return corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: newSelector(app).MatchLabels},
		Spec: corev1.PodSpec{
			NodeSelector: map[string]string{"allow/" + app: "yes"}, AutomountServiceAccountToken: new(false),
			Tolerations: []corev1.Toleration{{Key: "node-role.kubernetes.io/control-plane", Operator: corev1.TolerationOpExists}},
			Containers:  []corev1.Container{{Name: "main", Image: lab.PauseImage}},
		},
	}
}

func (a api) allowScheduling(tb testing.TB, app string, nodes ...string) {
	tb.Helper()
	for _, node := range nodes {
		a.patchNode(tb, node, fmt.Sprintf(`{"metadata": {"labels": {"allow/%s": "yes"}}}`, app))
	}
}

// createDeployment creates a Deployment whose pods are scheduled on the given node.
func (a api) createDeployment(tb testing.TB, app, node string, replicas int32, changes ...func(*appsv1.DeploymentSpec)) {
	tb.Helper()
	a.allowScheduling(tb, app, node)
	spec := appsv1.DeploymentSpec{Replicas: &replicas, Selector: newSelector(app), Template: newPodTemplate(app)}
	for _, change := range changes {
		change(&spec)
	}
	create(tb, a.AppsV1().Deployments("default").Create, &appsv1.Deployment{ObjectMeta: newObjectMeta(app), Spec: spec})
}

func (a api) deleteDeployment(tb testing.TB, app string) {
	tb.Helper()
	testutil.NoError(tb, a.AppsV1().Deployments("default").Delete(context.Background(), app, metav1.DeleteOptions{}))
	lab.WaitUntil(tb, app+" to be deleted", func(ctx context.Context) error {
		pods, err := a.listPods(ctx, app)
		if err == nil && len(pods) > 0 {
			return fmt.Errorf("%d pods are left", len(pods))
		}
		return err
	})
}

func (a api) createBudget(tb testing.TB, name, app string, maxUnavailable int) *policyv1.PodDisruptionBudget {
	tb.Helper()
	return create(tb, a.PolicyV1().PodDisruptionBudgets("default").Create, &policyv1.PodDisruptionBudget{
		ObjectMeta: newObjectMeta(name),
		Spec:       policyv1.PodDisruptionBudgetSpec{Selector: newSelector(app), MaxUnavailable: new(intstr.FromInt(maxUnavailable))},
	})
}

func (a api) listPods(ctx context.Context, app string) ([]corev1.Pod, error) {
	list, err := a.CoreV1().Pods("default").List(ctx, metav1.ListOptions{LabelSelector: "app=" + app})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func isServing(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil && kubeutil.IsPodReady(pod) }

// waitForReadyPods waits until the app has count Ready pods on the given nodes.
func (a api) waitForReadyPods(tb testing.TB, app string, count int, nodes ...string) {
	tb.Helper()
	lab.WaitUntil(tb, fmt.Sprintf("%d Ready pods of %s on %v", count, app, nodes), a.newReadyPodsCheck(app, count, nodes...))
}

func (a api) newReadyPodsCheck(app string, count int, nodes ...string) func(context.Context) error {
	return func(ctx context.Context) error {
		pods, err := a.listPods(ctx, app)
		pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !isServing(&pod) || !slices.Contains(nodes, pod.Spec.NodeName) })
		if err == nil && len(pods) != count {
			return fmt.Errorf("got %d", len(pods))
		}
		return err
	}
}

// expectPodUnmoved checks that the app's one pod is still on its node, and not deleted.
func (a api) expectPodUnmoved(tb testing.TB, app, node string) {
	tb.Helper()
	pods, err := a.listPods(tb.Context(), app)
	testutil.NoError(tb, err)
	if len(pods) != 1 || pods[0].Spec.NodeName != node || pods[0].DeletionTimestamp != nil {
		tb.Errorf("the pod of %s was moved from %s, or deleted: it has %d pods", app, node, len(pods))
	}
}

// trackMinReadyPods watches the app's pods. The returned function stops the watch,
// and returns the minimum number of pods that were Ready.
func (a api) trackMinReadyPods(tb testing.TB, app string) func() int {
	tb.Helper()
	opts := metav1.ListOptions{LabelSelector: "app=" + app}
	list, err := a.CoreV1().Pods("default").List(tb.Context(), opts)
	testutil.NoError(tb, err)
	ready := map[string]bool{}
	recordPod := func(pod *corev1.Pod) {
		if delete(ready, pod.Name); isServing(pod) {
			ready[pod.Name] = true
		}
	}
	for i := range list.Items {
		recordPod(&list.Items[i])
	}
	opts.ResourceVersion = list.ResourceVersion
	w, err := a.CoreV1().Pods("default").Watch(tb.Context(), opts)
	testutil.NoError(tb, err)
	minReady := make(chan int, 1)
	go func() {
		low := len(ready)
		for event := range w.ResultChan() {
			if pod, ok := event.Object.(*corev1.Pod); ok {
				recordPod(pod)
				low = min(low, len(ready))
			}
		}
		minReady <- low
	}()
	return func() int {
		w.Stop()
		return <-minReady
	}
}
