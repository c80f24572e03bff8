package inplace

import (
	"encoding/json"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/replace"
)

func testConditionsPassMachineSchema(t *testing.T, m *managementCluster) {
	nodeName := startStubKubelet(t, m.Client(), "conditions").nodeName
	machineName := m.startUpdate(t, nodeName, true).Desired.Machine.Name
	observation, err := replace.ControlPlane{
		Client: m.Client(), Etcd: testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: m.EtcdServers})),
		Machines: []replace.Machine{{Name: machineName, NodeName: nodeName}},
	}.Observe(t.Context())
	testutil.NoError(t, err)
	var conditions []metav1.Condition
	reasons := map[string]string{}
	for _, condition := range observation.Conditions(machineName, 1) {
		meta.SetStatusCondition(&conditions, condition)
		reasons[condition.Type] = condition.Reason
	}
	const missing = controlplanev1.KubeadmControlPlaneMachinePodDoesNotExistReason
	const notHealthy = controlplanev1.KubeadmControlPlaneMachineEtcdMemberNotHealthyReason
	testutil.ExpectEqual(t, "reasons", map[string]string{
		controlplanev1.KubeadmControlPlaneMachineEtcdMemberHealthyCondition:           notHealthy,
		controlplanev1.KubeadmControlPlaneMachineAPIServerPodHealthyCondition:         missing,
		controlplanev1.KubeadmControlPlaneMachineControllerManagerPodHealthyCondition: missing,
		controlplanev1.KubeadmControlPlaneMachineSchedulerPodHealthyCondition:         missing,
		controlplanev1.KubeadmControlPlaneMachineEtcdPodHealthyCondition:              missing,
	}, reasons)
	patch := testutil.Must(json.Marshal(map[string]any{"status": map[string]any{"conditions": conditions}}))
	strict := metav1.PatchOptions{FieldValidation: "Strict"}
	_, err = m.machines.Patch(t.Context(), machineName, types.MergePatchType, patch, strict, "status")
	testutil.NoError(t, err)
}
