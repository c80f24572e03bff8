package recovery_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

func TestSoak(t *testing.T) {
	soak.Run(t, soak.Campaign{Name: "roll-back", Schedules: 8, Setup: func(t *testing.T, _ *rand.Rand) soak.Fixture {
		return newSoakFixture(t, 1, false)
	}})
	soak.Run(t, soak.Campaign{Name: "roll-back-and-join", Schedules: 4, Setup: func(t *testing.T, _ *rand.Rand) soak.Fixture {
		return newSoakFixture(t, 2, false)
	}})
	soak.Run(t, soak.Campaign{Name: "survivor", Schedules: 4, Setup: func(t *testing.T, _ *rand.Rand) soak.Fixture {
		return newSoakFixture(t, 2, true)
	}})
}

// newSoakFixture restores a snapshot on a healthy cluster or, with losesQuorum, the survivor of two nodes.
func newSoakFixture(t *testing.T, nodeCount int, losesQuorum bool) soak.Fixture {
	c := lab.Start(t, lab.Options{ControlPlanes: nodeCount, Releases: []string{lab.Old}, ClusterConfiguration: ecdsaKeysConfig})
	first, nodes := c.Node("cp1"), c.ControlPlanes()
	createMarker(t, first, "before-snapshot")
	restore := kubeadm.Restore{Snapshot: saveSnapshot(t, first), RollBack: true, StateDir: stateDirectory}
	createMarker(t, first, "after-snapshot")
	if losesQuorum {
		restore = kubeadm.Restore{Survivor: true, Fenced: []string{"cp2"}, StateDir: stateDirectory}
		nodes = nodes[:1]
		c.Node("cp2").PowerOff(t)
	}
	for _, n := range c.ControlPlanes() {
		restore.ControlPlanes = append(restore.ControlPlanes, kubeadm.Machine{Name: n.Name, Host: n.Host()})
	}
	return soak.Fixture{
		Steps: restore.Steps, Actions: 10 + 5*len(nodes), Timeout: 10 * time.Minute,
		Secrets: []string{strings.Split(first.ReadFile(t, "/etc/kubernetes/pki/apiserver-etcd-client.key"), "\n")[1]},
		Faults: []soak.Fault{
			{Name: "power failure", Inject: func(t *testing.T) func() { first.PowerOff(t); return func() { first.PowerOn(t) } }},
			{Name: "stopped runtime", Inject: func(t *testing.T) func() {
				first.Stop(t, "containerd")
				return func() { first.Start(t, "containerd") }
			}},
		},
		// After the data is replaced, a failed hook halts the run until it is run again.
		Operator: func(_ *testing.T, err error) bool { return errors.Is(err, kubeadm.ReasonHookFailed) },
		CheckResult: func(t *testing.T, err error) {
			if upgrade.ClassOf(err) == upgrade.NeedsOperator {
				t.Fatalf("the run has halted: %v", err)
			}
			if err != nil { // The rollback must have left the old cluster as it was.
				testutil.ExpectEqual(t, "the kept data directories", 0, len(listKeptData(t, first)))
				if losesQuorum {
					c.Node("cp2").PowerOn(t)
				}
			}
			for _, n := range nodes {
				expectMarkers(t, n, map[string]bool{"before-snapshot": true, "after-snapshot": err != nil || losesQuorum})
			}
			if err == nil {
				expectRecovered(t, nodes...)
			}
		},
	}
}
