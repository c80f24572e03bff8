package nodes

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

type scenarioFunc func(*testing.T, *rand.Rand, *environment) soak.Fixture

func TestSoak(t *testing.T) {
	t.Parallel()
	// The schedules mostly wait, so the campaigns run concurrently.
	var group sync.WaitGroup
	startCampaign := func(t *testing.T, c soak.Campaign, newSite func(*testing.T) *environment, setUp scenarioFunc) {
		c.Setup = func(t *testing.T, r *rand.Rand) soak.Fixture {
			s := newSite(t)
			w := setUp(t, r, s)
			w.Secrets = []string{bmcPassword}
			return w
		}
		group.Go(func() { soak.Run(t, c) })
	}
	t.Run("simulated", func(t *testing.T) {
		defer group.Wait()
		simulated := startSimulatedCluster(t)
		startCampaign(t, soak.Campaign{Name: "drain", Schedules: 60, DefaultSchedules: 1, Parallel: 3}, simulated.newEnvironment,
			setUpMaintenance)
		startCampaign(t, soak.Campaign{Name: "surge", Schedules: 30, DefaultSchedules: 1, Parallel: 3}, simulated.newEnvironment,
			setUpSurge)
		startCampaign(t, soak.Campaign{Name: "fence", Schedules: 48, DefaultSchedules: 1, Parallel: 3}, simulated.newEnvironment,
			setUpFenceAndRepair)
		startCampaign(t, soak.Campaign{Name: "delete", Schedules: 36, DefaultSchedules: 1, Parallel: 2},
			simulated.newEnvironment, setUpNodeDeletion)
		for name, setUp := range listPolicyScenarios() {
			startCampaign(t, soak.Campaign{Name: name, Schedules: 3, DefaultSchedules: 1}, simulated.newEnvironment, setUp)
		}
	})
	// An ordinary run covers real kubelets in TestExamples_LabCluster, and has no time for a second lab.
	if os.Getenv("QUORATE_SOAK") != "" {
		t.Run("lab", func(t *testing.T) {
			defer group.Wait()
			pool := newLabEnvironmentPool(startCluster(t, newFastLabOptions()))
			startCampaign(t, soak.Campaign{Name: "maintain", Schedules: 6, Parallel: 2}, pool,
				func(t *testing.T, r *rand.Rand, s *environment) soak.Fixture {
					w := setUpMaintenance(t, r, s)
					w.Faults = s.listNodeFaults() // Only the lab injects these into real machines.
					return w
				})
			startCampaign(t, soak.Campaign{Name: "fence", Schedules: 4, Parallel: 2}, pool, setUpFenceAndRepair)
		})
	}
}

// checkSucceeded reports whether err is nil. Every fault is temporary, so it fails
// the test for any error other than an abort or one of allowedErrors.
func checkSucceeded(t *testing.T, err error, allowedErrors ...error) bool {
	t.Helper()
	isAllowed := err == nil || errors.Is(err, upgrade.ReasonAborted)
	for _, allowed := range allowedErrors {
		isAllowed = isAllowed || errors.Is(err, allowed)
	}
	if !isAllowed {
		t.Errorf("the run did not survive its faults: %v", err)
	}
	return err == nil
}

// setUpMaintenance drains a node, reboots it and uncordons it, while another owner may drain it too.
func setUpMaintenance(t *testing.T, r *rand.Rand, s *environment) soak.Fixture {
	m, replicas := s.target, 2+r.IntN(2)
	web := s.addDeployment(t, m, replicas)
	s.addStatefulSet(t, m)
	s.waitForDisruptionAllowed(t, s.createBudget(t, web, web, 1).Name)

	// The other owner's drain selects no pod, so that it does not do this one's work.
	otherDrain := eviction.Drain{Client: s, Node: m.name, Owner: "firmware, too", Options: eviction.DrainOptions{PodSelector: "app=none"}}
	var isOtherActive, wasRestarted bool
	startOtherDrain := func(t *testing.T) func() {
		if isOtherActive {
			return func() {}
		}
		testutil.NoError(t, upgrade.Run(t.Context(), otherDrain))
		isOtherActive = true
		return func() {
			isOtherActive = false
			testutil.NoError(t,
				upgrade.Run(context.WithoutCancel(t.Context()), eviction.Uncordon{Client: s, Node: m.name, Owner: otherDrain.Owner}))
		}
	}
	endOtherDrain := func() {}
	if r.IntN(3) == 0 {
		endOtherDrain = startOtherDrain(t)
	}
	return soak.Fixture{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{
				eviction.Drain{Client: s.client, Node: m.name},
				upgrade.Func("reboot", func(context.Context) error {
					m.updateState(t, func(c *machineState) { c.isRebooting = true })
					m.updateState(t, func(c *machineState) { c.isRebooting = false })
					return nil
				}),
				nodehealth.WaitReady{Client: s.client, Node: m.name},
				eviction.Uncordon{Client: s.client, Node: m.name},
			}
		},
		Actions: 4 + replicas,
		Faults: slices.Concat(s.listAPIFaults(), s.listNodeFaults(), []soak.Fault{
			{Name: "a second owner drains", Inject: startOtherDrain},
		}),
		PrepareNewRun: func(*testing.T) { wasRestarted = true },
		BeforeAction: func(t *testing.T, step string, _ upgrade.Action) {
			if step != "reboot" {
				return
			}
			if !s.getNode(t, m.name).Spec.Unschedulable {
				t.Error("the node was schedulable during its maintenance")
			}
			// A drain abandons the pods of a node that is unreachable, and deletes the rest.
			if k, isSimulated := m.hardware.(*fakeKubelet); isSimulated && !s.hadNodeFault.Load() && !k.wasEverUnreachable(t) &&
				len(k.listContainers()) > 0 {
				t.Error("the node was rebooted while its pods were running")
			}
		},
		Invariant: func(t *testing.T) {
			s.expectNoDuplicatePods(t)
			if isOtherActive && !s.getNode(t, m.name).Spec.Unschedulable {
				t.Error("the node was schedulable during the other owner's maintenance")
			}
		},
		CheckResult: func(t *testing.T, err error) {
			endOtherDrain()
			if !checkSucceeded(t, err) && wasRestarted { // It may have been aborted before it observed the earlier run's cordon.
				testutil.NoError(t, upgrade.Run(t.Context(), eviction.Uncordon{Client: s, Node: m.name, Owner: "soak"}))
			}
			s.expectNoMarks(t, m.name)
			s.waitForApps(t, m.name, s.spareNode)
			if k, isSimulated := m.hardware.(*fakeKubelet); isSimulated && !s.hadNodeFault.Load() && !k.wasEverUnreachable(t) {
				if minReady, stopped := s.simulated.getMinRunning(web); stopped && minReady < replicas-1 {
					t.Errorf("the budget was violated: %d of %d pods ran", minReady, replicas)
				}
			}
		},
	}
}

// powerOffAfterDelay simulates an operator who powers off a lost machine. Until then the machine runs its pods.
func (s *environment) powerOffAfterDelay(t *testing.T, r *rand.Rand) (cancel func()) {
	ctx, stop := context.WithCancel(t.Context())
	delay, done := s.maxFaultDuration/2+time.Duration(r.Int64N(int64(s.maxFaultDuration))), make(chan struct{})
	go func() {
		defer close(done)
		select {
		case <-time.After(delay):
			s.target.updateState(t, setStaysOff)
		case <-ctx.Done():
		}
	}()
	cancel = func() { stop(); <-done }
	t.Cleanup(cancel)
	return cancel
}

// setUpFenceAndRepair fences a partitioned node once the run or an operator has powered it off, and then repairs it.
func setUpFenceAndRepair(t *testing.T, r *rand.Rand, s *environment) soak.Fixture {
	m, isManual := s.target, r.IntN(2) == 0
	s.addDeployment(t, m, 1)
	s.addStatefulSet(t, m)
	m.updateState(t, setLost)
	cancelPowerOff := func() {}
	if isManual {
		cancelPowerOff = s.powerOffAfterDelay(t, r)
	}
	target, fencing := eviction.Target{Node: m.name}, s.newFencing(t)
	var moved atomic.Bool
	return soak.Fixture{
		Steps: func() []upgrade.Step {
			steps := []upgrade.Step{
				eviction.PowerOff{Client: s.client, Target: target, Fencing: fencing},
				eviction.Fence{Client: s.client, Target: target, Fencing: fencing},
				upgrade.Gate("wait for the pods on the spare node", func(ctx context.Context) (upgrade.Findings, error) {
					for app, replicas := range s.apps {
						if err := s.newReadyPodsCheck(app, replicas, s.spareNode)(ctx); err != nil {
							return nil, err
						}
					}
					moved.Store(true)
					return nil, nil
				}),
				upgrade.Func("repair", func(context.Context) error {
					cancelPowerOff()
					m.updateState(t, setRepaired)
					return nil
				}),
				eviction.Unfence{Client: s.client, Node: m.name},
			}
			if isManual {
				return steps[1:]
			}
			return steps
		},
		Actions: 4, Faults: s.listDeadNodeFaults(), Invariant: s.expectNoDuplicatePods,
		PrepareNewRun: func(t *testing.T) { m.updateState(t, setStaysOff) },
		CheckResult: func(t *testing.T, err error) {
			// A failed power-off command fails the run. A node that has not returned stays fenced.
			if !checkSucceeded(t, err, upgrade.ReasonStepFailed) {
				cancelPowerOff()
				m.updateState(t, setRepaired)
				testutil.NoError(t, upgrade.Run(t.Context(), eviction.Unfence{Client: s, Node: m.name}))
			} else if !moved.Load() {
				t.Error("the pods never moved")
			}
			s.expectNoMarks(t, m.name)
			s.waitForApps(t, m.name, s.spareNode)
		},
	}
}

// setUpNodeDeletion evicts the stateless pods of a partitioned node, and deletes the Node.
// That requires proof only if the node has a stateful pod.
func setUpNodeDeletion(t *testing.T, r *rand.Rand, s *environment) soak.Fixture {
	m := s.target
	s.addDeployment(t, m, 2)
	stateful := r.IntN(3) > 0
	if stateful {
		s.addStatefulSet(t, m)
	}
	m.updateState(t, setLost)
	s.waitForNode(t, m.name, "unreachable", kubeutil.IsKubeletNotReporting)
	if stateful {
		s.powerOffAfterDelay(t, r)
	}
	target, uid := eviction.Target{Node: m.name}, s.getNode(t, m.name).UID
	return soak.Fixture{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{
				eviction.EvictStateless{Client: s.client, Target: target},
				eviction.DeleteNode{Client: s.client, Target: target, Fencing: s.newFencing(t)},
			}
		},
		Actions: 3 + len(s.stateful), Faults: s.listDeadNodeFaults(), Invariant: s.expectNoDuplicatePods,
		PrepareNewRun: func(*testing.T) { target.UID = uid }, // Without a UID, the name of a deleted Node is rejected.
		CheckResult: func(t *testing.T, err error) {
			if !checkSucceeded(t, err) { // Another run finishes what an abort has left incomplete.
				testutil.NoError(t, upgrade.Run(t.Context(), eviction.DeleteNode{Client: s, Target: target, Fencing: s.newFencing(t)}))
			}
			_, err = s.CoreV1().Nodes().Get(t.Context(), m.name, metav1.GetOptions{})
			pods, listErr := s.CoreV1().Pods("").List(t.Context(), metav1.ListOptions{FieldSelector: "spec.nodeName=" + m.name})
			testutil.NoError(t, listErr)
			if !apierrors.IsNotFound(err) || len(pods.Items) > 0 {
				t.Errorf("the Node: %v; its pods: %d", err, len(pods.Items))
			}
			s.waitForApps(t, s.spareNode)
		},
	}
}
