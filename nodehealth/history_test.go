package nodehealth_test

import (
	"math/rand/v2"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
)

// historyFixture observes nodes a and b once a second. Their kubelets renew every ten seconds.
type historyFixture struct {
	history nodehealth.History
	second  int
	skew    time.Duration
	renewed map[string]int
	a       *corev1.Node
}

func newHistoryFixture() *historyFixture {
	return &historyFixture{renewed: map[string]int{}, a: nodetest.NewNode("a", statusReady)}
}

// advance simulates seconds in which only the given nodes renew their Leases, and returns the last evaluation of a.
func (f *historyFixture) advance(seconds int, renewing ...string) (a nodehealth.Node) {
	for range seconds {
		f.second++
		for _, name := range renewing {
			if f.second-f.renewed[name] >= 10 {
				f.renewed[name] = f.second
			}
		}
		o := nodehealth.Observation{Time: afterEpoch(f.second), Nodes: []*corev1.Node{f.a, nodetest.NewNode("b", statusReady)}}
		o.Leases = append(o.Leases, nodetest.NewLease("a", afterEpoch(f.renewed["a"]).Add(f.skew)),
			nodetest.NewLease("b", afterEpoch(f.renewed["b"])))
		a, _ = nodehealth.Judge(f.history.Record(o)).Node("a")
	}
	return a
}

func (f *historyFixture) setReadyStatus(status corev1.ConditionStatus) {
	f.a.Status.Conditions[0].Status, f.a.Status.Conditions[0].LastTransitionTime = status, metav1.NewTime(afterEpoch(f.second))
}

func TestHistory_DetectsMissedHeartbeatsBeforeKubernetes(t *testing.T) {
	f := newHistoryFixture()
	f.skew = 24 * time.Hour
	for _, c := range []struct {
		seconds  int
		renewing []string
		expected string
	}{
		{30, []string{"a", "b"}, "Ready"},
		{14, []string{"b"}, "Ready"},
		{1, []string{"b"}, "Ready,HeartbeatOverdue"},
		{34, []string{"b"}, "Ready,HeartbeatOverdue"},
		{1, []string{"b"}, "Unreachable"},
		{1, []string{"a", "b"}, "Ready"},
	} {
		if got := f.advance(c.seconds, c.renewing...).Status(); got != c.expected {
			t.Fatalf("at second %d: got %s, expected %s", f.second, got, c.expected)
		}
	}
}

func TestHistory_IgnoresClockSkewAndOutages(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		f := newHistoryFixture()
		f.skew = time.Duration(random.IntN(20000)-10000) * time.Second
		check := func(seconds int, renewing ...string) {
			for range seconds {
				if a := f.advance(1, renewing...); a.State != nodehealth.StateReady {
					t.Fatalf("skew %v, second %d: %+v", f.skew, f.second, a)
				}
			}
		}
		check(random.IntN(40), "a", "b")
		check(random.IntN(200))     // The cache is stale.
		check(random.IntN(15), "b") // One kubelet reconnects before the other.
		check(20, "a", "b")
	}
}

func TestHistory_DownForCountsOnlyWhileLeasesAreRenewed(t *testing.T) {
	f := newHistoryFixture()
	f.advance(20, "a", "b")
	f.setReadyStatus(statusUnknown)
	if got := f.advance(41, "b").DownFor; got != 40*time.Second {
		t.Errorf("down for %v, expected 40s", got)
	}
	if got := f.advance(300).DownFor; got != 0 {
		t.Errorf("down for %v with a stale cache, expected 0", got)
	}
	if got := f.advance(11, "b").DownFor; got != 10*time.Second {
		t.Errorf("down for %v after the outage, expected 10s", got)
	}
	f.history.ResetTimers()
	if got := f.advance(1, "b").DownFor; got != 0 {
		t.Errorf("down for %v after a failed observation, expected 0", got)
	}
	if got := f.advance(1, "a", "b").State; got != nodehealth.StateReturning {
		t.Errorf("got %s once it renews its Lease, expected Returning", got)
	}
}

func TestHistory_FlappingRequiresTwoRestarts(t *testing.T) {
	f := newHistoryFixture()
	f.advance(5, "a", "b")
	f.setReadyStatus(statusNotReady)
	f.advance(5, "a", "b")
	f.setReadyStatus(statusReady)
	if f.advance(5, "a", "b").Flapping {
		t.Error("one restart counts as flapping")
	}
	f.setReadyStatus(statusReady) // The node left Ready and returned between two observations.
	if a := f.advance(1, "a", "b"); !a.Findings().Has(nodehealth.ReasonNodeFlapping) {
		t.Errorf("two restarts do not count as flapping: %+v", a)
	}
	if f.advance(600, "a", "b").Flapping {
		t.Error("the node is still flapping after ten minutes without a transition")
	}
}
