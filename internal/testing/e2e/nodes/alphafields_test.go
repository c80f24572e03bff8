package nodes

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestDrain_PodFieldsOfKubernetes137(t *testing.T) {
	t.Parallel()
	server := lab.StartAPIServer(t, lab.APIServerOptions{
		Args: []string{"--feature-gates=EvictionRequestAPI=true,TaintTolerationComparisonOperators=true"},
	})
	a := api{server.Client(), server.RESTConfig()}
	pods := a.CoreV1().Pods("default")

	t.Run("evictionResponders are not bypassed by default", func(t *testing.T) {
		a.addNode(t, "w1", corev1.ConditionTrue)
		request := a.CoreV1().RESTClient().Post().Namespace("default").Resource("pods").SetHeader("Content-Type", "application/json")
		testutil.NoError(t, request.Body([]byte(`{
			"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "vm"},
			"spec": {"nodeName": "w1", "terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": "none"}],
				"evictionResponders": [{"name": "example.test/migrator", "priority": 10000}]}}`)).Do(t.Context()).Error())
		drain := eviction.Drain{Client: a.Interface, Node: "w1", Options: eviction.DrainOptions{DeleteBarePods: true}}
		err := upgrade.Run(t.Context(), drain)
		if !errors.Is(err, eviction.ReasonEvictionResponders) ||
			!strings.Contains(fmt.Sprint(err), "default/vm (example.test/migrator)") || a.getNode(t, "w1").Spec.Unschedulable {
			t.Fatalf("Run = %v, expected a rejection before the cordon that names the pod and its responder", err)
		}
		drain.Options.IgnoreEvictionResponders = true
		testutil.NoError(t, upgrade.Run(t.Context(), drain))
		if remaining, _, err := kubeutil.ListPods(t.Context(), a.Interface, "w1"); err != nil || len(remaining) > 0 {
			t.Errorf("Pods = %d pods, %v; expected none", len(remaining), err)
		}
	})

	t.Run("a claim for an extended resource is not stateless", func(t *testing.T) {
		replicaSet := create(t, a.AppsV1().ReplicaSets("default").Create, &appsv1.ReplicaSet{
			ObjectMeta: newObjectMeta("gpu"), Spec: appsv1.ReplicaSetSpec{Selector: newSelector("gpu"), Template: newPodTemplate("gpu")},
		})
		pod := a.addPod(t, "gpu", "w2", "ReplicaSet", func(pod *corev1.Pod) {
			pod.OwnerReferences[0].UID = replicaSet.UID
			pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"example.test/gpu": resource.MustParse("1")}
		})
		if before := eviction.ClassifyPod(pod, replicaSet, nil); !before.Stateless {
			t.Fatalf("without a claim, %s", before.Message)
		}
		pod.Status.ExtendedResourceClaimStatus = &corev1.PodExtendedResourceClaimStatus{
			ResourceClaimName: "gpu-extended-resources",
			RequestMappings: []corev1.ContainerExtendedResourceRequest{
				{ContainerName: pod.Spec.Containers[0].Name, ResourceName: "example.test/gpu", RequestName: "request-0"},
			},
		}
		pod, err := pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
		testutil.NoError(t, err)
		expectContains(t, eviction.ClassifyPod(pod, replicaSet, nil).Message, "resource claim")
	})

	t.Run("Lt and Gt compare numbers", func(t *testing.T) {
		pod := a.addPod(t, "tolerant", "w2", "ReplicaSet", func(pod *corev1.Pod) {
			pod.Spec.Tolerations = []corev1.Toleration{
				{Key: "sla", Operator: corev1.TolerationOpLt, Value: "10"},
				{Key: "sla", Operator: corev1.TolerationOpGt, Value: "10"},
			}
		})
		for value, expected := range map[string][2]bool{"9": {true, false}, "10": {}, "11": {false, true}, "": {}} {
			taint := &corev1.Taint{Key: "sla", Value: value}
			actual := [2]bool{
				kubeutil.ToleratesTaint(&pod.Spec.Tolerations[0], taint),
				kubeutil.ToleratesTaint(&pod.Spec.Tolerations[1], taint),
			}
			if actual != expected {
				t.Errorf("Lt and Gt tolerate the value %q: %v, expected %v", value, actual, expected)
			}
		}
	})
}
