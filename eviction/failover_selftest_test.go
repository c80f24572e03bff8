package eviction_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestFencing_SelfTest(t *testing.T) {
	for name, test := range map[string]struct {
		ready        corev1.ConditionStatus
		hasHeartbeat bool
		// readings holds the fencer's results: 0 is off, 1 is on and ! is an error.
		readings, self, expected string
	}{
		"a node that is on":           {corev1.ConditionTrue, true, "1", "", ""},
		"the caller's node":           {corev1.ConditionTrue, true, "", "n", ""},
		"a dead node":                 {corev1.ConditionUnknown, false, "0", "", ""},
		"a node that has just died":   {corev1.ConditionTrue, false, "0", "", ""},
		"a node that has just booted": {corev1.ConditionTrue, true, "01", "", ""},
		"another machine's BMC":       {corev1.ConditionTrue, true, "00", "", "critical NodeAlive node n"},
		"a failure for a Ready node":  {corev1.ConditionTrue, true, "!", "", "critical FencerFailed node n"},
		"a failure for a dead node":   {corev1.ConditionUnknown, false, "!", "", "warning FencerFailed node n"},
	} {
		synctest.Test(t, func(t *testing.T) {
			cluster, remaining := newFakeCluster(nodetest.NewNode("n", test.ready)), test.readings
			if test.hasHeartbeat {
				defer time.AfterFunc(9*time.Second, func() {
					_, _ = cluster.CoordinationV1().Leases(corev1.NamespaceNodeLease).
						Update(t.Context(), nodetest.NewLease("n", time.Now()), metav1.UpdateOptions{})
				}).Stop()
			}
			fencing := eviction.Fencing{Self: test.self, IsOff: func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
				reading := remaining[0]
				if remaining = remaining[1:]; reading == '!' {
					return eviction.Proof{}, errors.New("wrong password")
				}
				return eviction.Proof{Machine: m, Off: reading == '0', StaysOff: true}, nil
			}}
			actual := ""
			for _, finding := range testutil.Must(fencing.SelfTest(t.Context(), cluster)) {
				actual += string(finding.Severity) + " " + string(finding.Reason) + " " + finding.Subject
			}
			testutil.ExpectEqual(t, name, test.expected, actual)
			testutil.ExpectEqual(t, "unused readings of "+name, "", remaining)
		})
	}
}
