package maintenance_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const crashTestTimeout = 15 * time.Minute

func TestRenew_CrashAtEveryAction_Long(t *testing.T) {
	f := newFixture(t, lab.Options{Workers: 1})
	f.expireCertificates(t, f.Node("w1"))
	serials := f.listSerials(t)
	steptest.Forward(t, steptest.World{
		Steps: kubeadm.Renew{Rolling: f.newRolling()}.Steps, Timeout: crashTestTimeout,
		Done: func(t *testing.T) {
			f.expectRenewed(t, serials)
			f.expectWorking(t, "after-rescue")
		},
	})
}

func TestReconfigure_CrashAtEveryAction_Long(t *testing.T) {
	f := newFixture(t, lab.Options{})
	before := f.readState(t)
	world := steptest.World{
		Steps: kubeadm.Reconfigure{Rolling: f.newRolling(), Config: []byte(formatConfig(changedFields))}.Steps, Timeout: crashTestTimeout,
		Undone: func(t *testing.T, left *upgrade.Left) {
			testutil.ExpectEqual(t, "the point of no return", "", left.NoReturn)
			testutil.ExpectEqual(t, "the state", before, f.readState(t))
			f.expectReleased(t)
		},
		Done: func(t *testing.T) {
			expectContains(t, f.readClusterConfiguration(t), "event-ttl")
			expectContains(t, readArguments(t, f.Node("cp1"), "kube-apiserver"), "--event-ttl=2h")
			f.expectReleased(t)
		},
	}
	steptest.Rollback(t, world)
	steptest.Forward(t, world)
}

func TestReboot_CrashAtEveryAction_Long(t *testing.T) {
	f := newFixture(t, lab.Options{ControlPlanes: 3, Workers: 1})
	f.enableReboots(t)
	expectAlwaysReady, r := f.startSingleReplica(t, ""), f.newRolling()
	r.Drain.Surge = true
	steptest.Forward(t, steptest.World{
		Steps: kubeadm.Reboot{Rolling: r, Patch: kubeadm.ShellOnNode("touch /var/lib/patched")}.Steps, Timeout: crashTestTimeout,
		Done: func(t *testing.T) {
			f.expectRebootCounts(t, map[string]int{"cp1": 1, "cp2": 1, "cp3": 1, "w1": 1})
			expectAlwaysReady()
			f.expectReleased(t)
		},
	})
}

// fileStep creates a file, and deletes it in a rollback.
type fileStep struct{ machine kubeadm.Machine }

const customFilePath = "/var/lib/custom"

func (fileStep) Name() string { return "create the file" }

func (c fileStep) Next(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	return c.runOnce(s, "touch "+customFilePath), nil
}

func (c fileStep) Undo(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	return c.runOnce(s, "rm -f "+customFilePath), nil
}

func (c fileStep) runOnce(s upgrade.State, script string) upgrade.Decision {
	if s.Returned(script) {
		return upgrade.Done("")
	}
	return upgrade.Do(upgrade.Action{ID: script, Summary: script, Repeatable: true, Run: func(ctx context.Context) error {
		return kubeadm.ShellOnNode(script)(ctx, c.machine)
	}})
}

func TestRolling_CustomStepsCrashAndRollBack_Long(t *testing.T) {
	f := newFixture(t, lab.Options{Workers: 1})
	r, seen := f.newRolling(), map[string]bool{}
	r.Client = nil
	steptest.Rollback(t, steptest.World{
		Timeout: crashTestTimeout,
		Steps: func() []upgrade.Step {
			return r.Steps(kubeadm.Pass{
				Name: "custom", Online: true,
				ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
					return r.RestartSteps(m, kubeadm.Restart{Pods: []skew.Component{skew.Scheduler}, Prepare: []upgrade.Step{fileStep{m}}})
				},
				Worker: func(m kubeadm.Machine) []upgrade.Step { return []upgrade.Step{fileStep{m}, r.RestartKubeletStep(m)} },
			})
		},
		Invariant: func(t *testing.T) {
			for _, id := range f.listContainers(t, "kube-scheduler") {
				seen[id] = true
			}
		},
		Done: func(t *testing.T) { t.Error("the run was not rolled back") },
		Undone: func(t *testing.T, _ *upgrade.Left) {
			if len(seen) < 3 {
				t.Errorf("the scheduler had %d containers, expected one before the change, one after it and one after the rollback", len(seen))
			}
			for _, n := range f.Nodes() {
				n.Run(t, "test", "!", "-e", customFilePath)
			}
			f.expectReleased(t)
		},
	})
}

// soakCase is the part of a schedule that depends on the recipe.
type soakCase struct {
	steps func() []upgrade.Step
	// actionsPerNode is the approximate number of actions for each control-plane node.
	actionsPerNode           int
	checkSuccess, checkAbort func()
}

func TestSoak(t *testing.T) {
	t.Parallel()
	for _, campaign := range []struct {
		name    string
		newCase func(*testing.T, *fixture) soakCase
	}{{"renewal", newRenewalCase}, {"reconfiguration", newReconfigurationCase}, {"reboot", newRebootCase}} {
		soak.Run(t, soak.Campaign{Name: campaign.name, Schedules: 4, Setup: func(t *testing.T, r *rand.Rand) soak.Fixture {
			f := newFixture(t, lab.Options{ControlPlanes: []int{3, 1}[r.IntN(2)], Workers: 1})
			c := campaign.newCase(t, f)
			return soak.Fixture{
				Steps: c.steps, Actions: 4 + c.actionsPerNode*len(f.ControlPlanes()), Timeout: crashTestTimeout,
				Secrets:  []string{hiddenValue, strings.Split(f.Node("cp1").ReadFile(t, pkiDirectory+"ca.key"), "\n")[1]},
				Operator: f.rebootUnreturnedNode,
				CheckResult: func(t *testing.T, err error) {
					switch {
					case err == nil:
						c.checkSuccess()
						f.expectReleased(t)
					case errors.Is(err, upgrade.ReasonAborted):
						c.checkAbort()
					default:
						t.Errorf("the run ended with %v", err)
					}
				},
			}
		}})
	}
}

func newRenewalCase(t *testing.T, f *fixture) soakCase {
	serials := f.listSerials(t)
	return soakCase{
		steps: kubeadm.Renew{Rolling: f.newRolling()}.Steps, actionsPerNode: 7,
		checkSuccess: func() { f.expectRenewed(t, serials) }, checkAbort: func() { f.expectWorking(t, "after-abort") },
	}
}

func newReconfigurationCase(t *testing.T, f *fixture) soakCase {
	before := f.readState(t)
	return soakCase{
		steps: kubeadm.Reconfigure{Rolling: f.newRolling(), Config: []byte(formatConfig(changedFields))}.Steps, actionsPerNode: 12,
		checkSuccess: func() {
			expectContains(t, f.readClusterConfiguration(t), "event-ttl")
			for _, n := range f.ControlPlanes() {
				expectContains(t, readArguments(t, n, "etcd"), "--log-level=warn")
			}
		},
		checkAbort: func() {
			testutil.ExpectEqual(t, "the state", before, f.readState(t))
			f.expectReleased(t)
		},
	}
}

func newRebootCase(t *testing.T, f *fixture) soakCase {
	f.enableReboots(t)
	expectedCounts := map[string]int{}
	for _, n := range f.Nodes() {
		expectedCounts[n.Name] = 1
	}
	return soakCase{
		steps: kubeadm.Reboot{Rolling: f.newRolling()}.Steps, actionsPerNode: 11,
		checkSuccess: func() { f.expectRebootCounts(t, expectedCounts) },
		checkAbort:   func() { f.expectControlPlaneRestored(t) },
	}
}

// rebootUnreturnedNode follows the hint of a run that was killed between the marker and the call of the reboot hook.
func (f *fixture) rebootUnreturnedNode(t *testing.T, err error) (resume bool) {
	for _, n := range f.Nodes() {
		if errors.Is(err, kubeadm.ReasonNodeNotReturned) && strings.Contains(err.Error(), n.Name+" has not returned") {
			n.Run(t, "sh", "-c", "systemctl reboot")
			return true
		}
	}
	return false
}
