package preflight

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

func TestObserve_EmulatingAPIServer(t *testing.T) {
	t.Parallel()
	emulated := testutil.Must(skew.ParseKubernetes(lab.Old)).Series()
	server := lab.StartAPIServer(t, lab.APIServerOptions{Version: lab.New,
		Args: []string{"--emulated-version=" + strings.TrimPrefix(emulated.String(), "v")}})
	cluster := diagnose.Cluster{Config: server.RESTConfig()}
	for _, kubelet := range []string{lab.Old, lab.New} {
		testutil.Must(server.Client().CoreV1().Nodes().Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: kubelet},
			Status:     corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{KubeletVersion: kubelet}},
		}, metav1.CreateOptions{}))
		if findings := observeUpgrade(t, cluster, diagnose.Upgrade{}); findings.Has(skew.ReasonComponentTooNew) != (kubelet == lab.New) {
			t.Errorf("with a kubelet at %s and an apiserver that emulates %s:\n%v", kubelet, emulated, findings)
		}
	}
}

func TestObserve_ObjectsOfRemovedAPI(t *testing.T) {
	t.Parallel()
	const workloads = "/apis/scheduling.k8s.io/v1alpha2/namespaces/default/workloads"
	const workload = `{"apiVersion": "scheduling.k8s.io/v1alpha2", "kind": "Workload", "metadata": {"name": "batch"},
		"spec": {"podGroupTemplates": [{"name": "workers", "schedulingPolicy": {"basic": {}}}]}}`
	args := []string{"--runtime-config=api/all=true", "--feature-gates=GenericWorkload=true"}
	server := lab.StartAPIServer(t, lab.APIServerOptions{Version: lab.Old, Args: args})
	cluster, u := diagnose.Cluster{Config: server.RESTConfig()}, diagnose.Upgrade{To: testutil.Must(skew.ParseKubernetes(lab.New))}
	if findings := observeUpgrade(t, cluster, u); !findings.Healthy() {
		t.Errorf("with the API served and no object:\n%v", findings)
	}

	client := server.Client().Discovery().RESTClient()
	testutil.Must(client.Post().AbsPath(workloads).SetHeader("Content-Type", "application/json").Body([]byte(workload)).DoRaw(t.Context()))
	if findings := observeUpgrade(t, cluster, u); findings.Healthy() || !findings.Has(diagnose.ReasonRemovedAPIStored) {
		t.Errorf("with an object:\n%v", findings)
	}

	server.Restart(t, lab.New)
	body, err := client.Get().AbsPath(strings.Replace(workloads, "v1alpha2", "v1beta1", 1), "batch").MaxRetries(0).DoRaw(t.Context())
	if err == nil || !strings.Contains(string(body), "v1alpha2") {
		t.Errorf("expected %s to fail to decode the object, got %v: %s", lab.New, err, body)
	}
}
