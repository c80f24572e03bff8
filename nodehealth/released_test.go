package nodehealth_test

import (
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func TestWaitReady_ResumeReleasedJournal(t *testing.T) {
	journaltest.RunOutcomes(t, func(t *testing.T, ending journaltest.Outcome) {
		synctest.Test(t, func(t *testing.T) {
			client := fake.NewSimpleClientset(nodetest.NewNode("n", corev1.ConditionTrue), nodetest.NewLease("n", nodetest.Epoch()))
			interrupted := journaltest.Interrupt(t, journaltest.Scenario{
				Fixture: "27a4e7f/wait-ready", Checkpoint: journaltest.Checkpoint{Action: "baseline"},
				Steps: func() []upgrade.Step {
					return []upgrade.Step{
						nodehealth.WaitReady{Client: client, Node: "n", Version: skew.Version{Major: 1, Minor: 34, Patch: 3}},
					}
				},
			})
			if status := interrupted.Pipeline.Tick(t.Context()); status.Reason != nodehealth.ReasonAwaitingHeartbeat {
				t.Fatalf("expected reason %s before a new heartbeat, got %+v", nodehealth.ReasonAwaitingHeartbeat, status)
			}
			renewed := nodetest.NewLease("n", nodetest.Epoch().Add(10*time.Second))
			if _, err := client.CoordinationV1().Leases(renewed.Namespace).Update(t.Context(), renewed,
				metav1.UpdateOptions{}); err != nil {
				t.Fatal(err)
			}
			interrupted.End(ending)
			if left := interrupted.Left; ending == journaltest.RolledBack && len(left.Kept)+len(left.Undone) > 0 {
				t.Errorf("expected nothing kept or undone, got %+v", *left)
			}
		})
	})
}
