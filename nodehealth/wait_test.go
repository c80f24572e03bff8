package nodehealth

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestWaitReady_RequiresNewHeartbeat(t *testing.T) { synctest.Test(t, testRequiresNewHeartbeat) }

func testRequiresNewHeartbeat(t *testing.T) {
	node, lease := nodetest.NewNode("n", corev1.ConditionTrue), nodetest.NewLease("n", nodetest.Epoch())
	journal := new(upgrade.MemoryJournal)
	expect := func(when string, expected upgrade.Reason) {
		t.Helper()
		p := upgrade.Pipeline{
			Steps: []upgrade.Step{
				WaitReady{Client: fake.NewSimpleClientset(node, lease), Node: "n", Version: skew.Version{Major: 1, Minor: 34, Patch: 3}},
			},
			Journal: journal,
		}
		p.Tick(t.Context())
		if got := p.Tick(t.Context()); got.Reason != expected {
			t.Fatalf("%s: got %+v, expected %s", when, got, expected)
		}
	}
	expect("on the old kubelet's Ready", ReasonAwaitingHeartbeat)
	lease.Spec.RenewTime.Time = nodetest.Epoch().Add(-time.Hour) // The reboot set the node's clock back.
	expect("directly after a renewal", ReasonAwaitingHeartbeat)
	time.Sleep(statusDelay)
	node.Status.Conditions[0].Status = corev1.ConditionFalse
	expect("when it reports NotReady", ReasonNodeNotReady)
	node.Status.Conditions[0].Status, node.Status.NodeInfo.KubeletVersion = corev1.ConditionTrue, "v1.33.4"
	expect("at the old version", ReasonNodeVersionDiffers)
	node.Status.NodeInfo.KubeletVersion = "v1.34.3+k3s1"
	expect("at the new version", upgrade.ReasonSucceeded)
}

func TestWaitReady_SurvivesCrashes(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		node, ticks := nodetest.NewNode("n", corev1.ConditionTrue), 0
		return steptest.World{
			Steps: func() []upgrade.Step {
				ticks++
				node.Status.Conditions[0].LastHeartbeatTime.Time = nodetest.Epoch().Add(time.Duration(ticks/3) * time.Second)
				return []upgrade.Step{WaitReady{Client: fake.NewSimpleClientset(node, &coordinationv1.Lease{}), Node: "n"}}
			},
			Done: func(t *testing.T) {
				if ticks < 3 {
					t.Error("done before any new heartbeat")
				}
			},
		}
	})
}

func TestWaitReady_RejectsInvalidInput(t *testing.T) {
	client := fake.NewSimpleClientset()
	for _, step := range []WaitReady{
		{}, {Node: "n"}, {Client: (*kubernetes.Clientset)(nil), Node: "n"}, {Client: client},
		{Client: client, Node: "a/b"}, {Client: client, Node: "n", Version: skew.Version{Major: 3, Minor: 6, Patch: 5}},
	} {
		if err := upgrade.Run(t.Context(), step); !errors.Is(err, upgrade.ReasonBadInput) {
			t.Errorf("%q at %q: got %v", step.Node, step.Version, err)
		}
	}
	if _, err := Observe(t.Context(), nil, Options{}); !errors.Is(err, upgrade.ReasonBadInput) {
		t.Errorf("Observe: got %v", err)
	}
}

func TestWaitReady_MatchesVersion(t *testing.T) {
	for _, c := range []struct {
		reported, target string
		match            bool
	}{
		{"v1.34.3", "1.34.3\r\n", true},
		{"v1.34.3+k3s1", "1.34", true},
		{"v1.33.4", "1.34", false},
		{"v1.34.3-eks-065dce", "v1.34.3", true},
		{"v1.34.3+k3s1", "v1.34.3-k3s1", true},
		{"v1.34.3+k3s1", "v1.34.3+k3s2", false},
		{"v1.34.3", "v1.34.3+k3s1", false},
		{"v1.34.30", "v1.34.3", false},
		{"v1.34.0-rc.1", "v1.34.0", false},
		{"v1.25.9-rc1+k3s1", "v1.25.9-rc1", true},
		{"", "v1.34.3", false},
	} {
		target, err := skew.ParseKubernetes(c.target)
		if err != nil {
			t.Fatal(err)
		}
		node := nodetest.NewNode("n", corev1.ConditionTrue)
		node.Status.NodeInfo.KubeletVersion = c.reported
		if got := (WaitReady{Version: target}).checkStatus(node).IsDone(); got != c.match {
			t.Errorf("%q against %q: got %t", c.reported, c.target, got)
		}
	}
}
