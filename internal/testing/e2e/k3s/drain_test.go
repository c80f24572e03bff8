package k3s

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// testDrainOptions gives the agent a pod with an emptyDir volume, like metrics-server,
// and a PodDisruptionBudget that allows a disruption only after the cordon, like Longhorn's.
func testDrainOptions(t *testing.T, c *cluster) {
	c.forceVersion(t, "a1", lab.Old)
	c.forceVersion(t, "s1", lab.Old)
	pods, budgets := c.client.CoreV1().Pods("default"), c.client.PolicyV1().PodDisruptionBudgets("default")
	template := nodetest.NewPod("storage", "a1", "ReplicaSet")
	template.Labels, template.Spec.TerminationGracePeriodSeconds = map[string]string{"app": "storage"}, new(int64)
	template.Spec.Volumes = []corev1.Volume{{Name: "tmp", EmptyDir: &corev1.EmptyDirVolumeSource{}}}
	pod, err := pods.Create(t.Context(), template, metav1.CreateOptions{})
	testutil.NoError(t, err)
	pod.Status.Phase, pod.Status.Conditions = template.Status.Phase, template.Status.Conditions
	_, err = pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
	testutil.NoError(t, err)
	budget, err := budgets.Create(t.Context(), &policyv1.PodDisruptionBudget{
		Name: "storage",
		Spec: policyv1.PodDisruptionBudgetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, MinAvailable: new(intstr.FromInt(1)),
		},
	}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	budget.Status = policyv1.PodDisruptionBudgetStatus{ObservedGeneration: 1, ExpectedPods: 1, DesiredHealthy: 1, CurrentHealthy: 1}
	_, err = budgets.UpdateStatus(t.Context(), budget, metav1.UpdateOptions{})
	testutil.NoError(t, err)

	before := c.listInstalledVersions(t)
	for reason, options := range map[upgrade.Reason]eviction.DrainOptions{
		eviction.ReasonEmptyDirData: {WaitForBudgets: true}, eviction.ReasonBudgetNeverAllows: {DeleteEmptyDirData: true},
	} {
		u := c.newUpgrade(t, lab.New)
		u.Drain = options
		journal := new(upgrade.MemoryJournal)
		tickUntil(t, newPipeline(u, journal), reason, "default/storage")
		testutil.ExpectEqual(t, "rejecting step", "preflight for "+lab.New, newPipeline(u, journal).Tick(t.Context()).Step)
		c.expectCleanState(t, before...)
	}

	u := c.newUpgrade(t, lab.New)
	u.Drain = eviction.DrainOptions{WaitForBudgets: true, DeleteEmptyDirData: true}
	p, recorder := newPipeline(u, new(upgrade.MemoryJournal)), newRecorder()
	p.OnEvent = recorder.RecordEvent
	tickUntil(t, p, eviction.ReasonBudgetInUse, "default/storage")
	testutil.ExpectEqual(t, "agent", lab.Old+" cordoned", c.listInstalledVersions(t)[2])
	testutil.NoError(t, budgets.Delete(t.Context(), budget.Name, metav1.DeleteOptions{}))
	err = p.Run(t.Context())
	testutil.NoError(t, err)
	c.expectCleanState(t, lab.New, lab.New, lab.New)
	recorder.RecordResult(err)
	recorder.Compare(t, "success")
}
