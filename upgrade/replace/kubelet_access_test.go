package replace_test

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestReplacement_BindsKubeletClientOfKubeadmOnly(t *testing.T) {
	t.Parallel()
	for name, isKubeadm := range map[string]bool{"kubeadm": true, "other installer": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, 1)
			if isKubeadm {
				pod := newAPIServerPod(f.Old, corev1.ConditionTrue)
				pod.Annotations["kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"] = "127.0.0.1:6443"
				testutil.Must(f.Client.CoreV1().Pods(pod.Namespace).Update(t.Context(), pod, metav1.UpdateOptions{}))
			}
			startMember := f.Join.Start
			f.Join.Start = func(ctx context.Context, join etcdutil.Join) error {
				_, err := f.Client.RbacV1().ClusterRoleBindings().Get(ctx, "kubeadm:apiserver-kubelet-client", metav1.GetOptions{})
				testutil.ExpectEqual(t, "the binding exists at the join", isKubeadm, !apierrors.IsNotFound(err))
				return startMember(ctx, join)
			}
			steptest.Forward(t, steptest.World{
				Steps: func() []upgrade.Step { return f.Steps()[:4] }, // The last one waits for the new machine.
				Done:  func(t *testing.T) { f.expectMachines(t, "m1", "m2") },
			})
		})
	}
}
