package nodes

import (
	"context"
	"fmt"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// interruptForceDelete creates the state that an interrupted force deletion leaves: the pod has a deletion
// timestamp, but is not removed. An admission policy rejects the removal of pods with the label half.
func (a api) interruptForceDelete(t *testing.T, node string) (name string) {
	t.Helper()
	admission := a.AdmissionregistrationV1()
	create(t, admission.ValidatingAdmissionPolicies().Create, &admissionv1.ValidatingAdmissionPolicy{
		ObjectMeta: newObjectMeta("half"), Spec: admissionv1.ValidatingAdmissionPolicySpec{
			MatchConstraints: &admissionv1.MatchResources{
				ObjectSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"half": "yes"}},
				ResourceRules: []admissionv1.NamedRuleWithOperations{{RuleWithOperations: admissionv1.RuleWithOperations{
					Operations: []admissionv1.OperationType{admissionv1.Delete},
					Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
				}}},
			},
			Validations: []admissionv1.Validation{{Expression: "!has(oldObject.metadata.deletionTimestamp)"}},
		},
	})
	create(t, admission.ValidatingAdmissionPolicyBindings().Create, &admissionv1.ValidatingAdmissionPolicyBinding{
		ObjectMeta: newObjectMeta("half"),
		Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
			PolicyName: "half", ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
		},
	})
	pods := a.CoreV1().Pods("default")
	lab.WaitUntil(t, "the policy", func(ctx context.Context) error {
		name = a.addPod(t, "half", node, "StatefulSet", func(pod *corev1.Pod) { pod.Labels = map[string]string{"half": "yes"} }).Name
		if err := pods.Delete(ctx, name, *metav1.NewDeleteOptions(0)); !apierrors.IsInvalid(err) {
			return fmt.Errorf("the deletion ended with %w", err)
		}
		return nil
	})
	testutil.NoError(t, admission.ValidatingAdmissionPolicyBindings().Delete(t.Context(), "half", metav1.DeleteOptions{}))
	pod, err := pods.Get(t.Context(), name, metav1.GetOptions{})
	if testutil.NoError(t, err); pod.DeletionGracePeriodSeconds == nil || *pod.DeletionGracePeriodSeconds != 0 {
		t.Fatalf("the pod is not marked: %v", pod.ObjectMeta)
	}
	return name
}

func (a api) testInterruptedForceDelete(t *testing.T) {
	t.Parallel()
	a.addNode(t, "halved", corev1.ConditionUnknown)
	create(t, a.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create, nodetest.NewLease("halved", nodetest.Epoch()))
	pod := a.interruptForceDelete(t, "halved")
	testutil.NoError(t, upgrade.Run(t.Context(), eviction.Fence{
		Client: a, Target: eviction.Target{Node: "halved", Heartbeat: nodetest.Epoch()},
		Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed},
	}))
	if _, err := a.CoreV1().Pods("default").Get(t.Context(), pod, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		t.Errorf("Get returned %v instead of NotFound, so its StatefulSet cannot replace it", err)
	}
}
