package kubeadm

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/upgrade"
)

func TestInstallKubeletStep_CleanupUncordonsOnlyUpgradedNode(t *testing.T) {
	for name, c := range map[string]struct {
		kubeletVersion string
		ready          corev1.ConditionStatus
		elapsed        time.Duration
		expected       upgrade.Verdict
	}{
		"new kubelet is Ready":     {"v1.34.3", corev1.ConditionTrue, time.Hour, upgrade.VerdictDo},
		"status not updated yet":   {"v1.33.4", corev1.ConditionTrue, time.Second, upgrade.VerdictWait},
		"old kubelet":              {"v1.33.4", corev1.ConditionTrue, time.Hour, upgrade.VerdictDone},
		"new kubelet is not Ready": {"v1.34.3", corev1.ConditionFalse, time.Hour, upgrade.VerdictDone},
	} {
		client := fake.NewClientset(&corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: "w1", Annotations: map[string]string{eviction.CordonAnnotation: "rollout"}},
			Spec:       corev1.NodeSpec{Unschedulable: true},
			Status: corev1.NodeStatus{
				NodeInfo:   corev1.NodeSystemInfo{KubeletVersion: c.kubeletVersion},
				Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: c.ready}},
			},
		})
		now := time.Now()
		install := upgrade.Attempt{ID: installKubeletAction, Started: now.Add(-c.elapsed), Outcome: upgrade.OutcomeReturned}
		s := upgrade.State{Now: now, Pipeline: "rollout", Attempts: []upgrade.Attempt{install}}
		step := installKubeletStep{cluster: Cluster{Client: client, Options: Options{To: target}}, machine: Machine{Name: "w1"}}
		if d, err := step.Cleanup(t.Context(), s); err != nil || d.Verdict != c.expected {
			t.Errorf("%s: got %+v and error %v, expected verdict %v", name, d, err, c.expected)
		}
	}
}
