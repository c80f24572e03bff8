package replace_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// newControlPlane returns the fixture's control plane, in which the machine of Node mN is named machine-mN.
func (f *fixture) newControlPlane(nodeNames ...string) replace.ControlPlane {
	c := replace.ControlPlane{Client: f.Client, Etcd: f.Etcd}
	for _, name := range nodeNames {
		c.Machines = append(c.Machines, replace.Machine{Name: "machine-" + name, NodeName: name})
	}
	return c
}

// expectRemediation waits for an observation with the expected result, because a single one may coincide with an election.
func expectRemediation(t *testing.T, c replace.ControlPlane, machineName string, expected error) (o replace.Observation) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), etcdtest.Timeout)
	defer cancel()
	description := fmt.Sprintf("JudgeRemediation(%q) to return %v", machineName, expected)
	testutil.NoError(t, testutil.Poll(ctx, description, etcdtest.Timeout, func(ctx context.Context) (err error) {
		if o, err = c.Observe(ctx); err != nil {
			return err
		}
		if err = o.JudgeRemediation(machineName); !errors.Is(err, expected) {
			return errors.Join(errors.New("unexpected result"), err)
		}
		return nil
	}))
	return o
}

// expectBlockedRemoval ticks the removal of a machine until it waits with the expected reason.
func expectBlockedRemoval(t *testing.T, c replace.ControlPlane, machineName string, expected upgrade.Reason) upgrade.Pipeline {
	t.Helper()
	pipeline := upgrade.Pipeline{Steps: c.RemovalSteps(machineName), Journal: new(upgrade.MemoryJournal)}
	for deadline := time.Now().Add(etcdtest.Timeout); ; time.Sleep(20 * time.Millisecond) {
		status := pipeline.Tick(t.Context())
		if status.Reason == expected && status.Step == pipeline.Steps[0].Name() {
			return pipeline
		}
		if status.Step != pipeline.Steps[0].Name() || time.Now().After(deadline) {
			t.Fatalf("expected reason %s in the first step, got %+v", expected, status)
		}
	}
}

// expectConditions compares the first conditions of a machine, each as "TYPE STATUS REASON".
func expectConditions(t *testing.T, o replace.Observation, machineName string, expected ...string) {
	t.Helper()
	var actual []string
	for _, c := range o.Conditions(machineName, 7)[:len(expected)] {
		actual = append(actual, strings.Join([]string{c.Type, string(c.Status), c.Reason}, " "))
		testutil.ExpectEqual(t, "observed generation", 7, c.ObservedGeneration)
	}
	testutil.ExpectEqual(t, "conditions of "+machineName, expected, actual)
}

func TestControlPlane_JudgesAndRemovesMachines(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 3)
	c := f.newControlPlane("m1", "m2", "m3")
	expectRemediation(t, c, "typo", upgrade.ReasonBadInput)
	expectRemediation(t, c, "machine-m1", nil)
	expectConditions(t, expectRemediation(t, c, "machine-m2", nil), "machine-m1", "EtcdMemberHealthy True Healthy",
		"APIServerPodHealthy True Running", "ControllerManagerPodHealthy False DoesNotExist",
		"SchedulerPodHealthy False DoesNotExist", "EtcdPodHealthy False DoesNotExist")

	// A machine without a Node has no member only if every member belongs to another machine.
	withUnregistered := f.newControlPlane("m1", "m2", "m3", "")
	expectRemediation(t, withUnregistered, "machine-", nil)
	expectRemediation(t, f.newControlPlane("m1", "m2", ""), "machine-", replace.ReasonUnknownMachine)
	testutil.NoError(t, upgrade.Run(t.Context(), withUnregistered.RemovalSteps("machine-")...))
	f.expectMachines(t, "m1", "m2", "m3")

	f.etcd.Member("m3").Kill()
	f.waitForQuorum()
	observation := expectRemediation(t, c, "machine-m3", nil)
	expectRemediation(t, c, "machine-m1", etcdutil.ReasonQuorumAtRisk)
	expectConditions(t, observation, "machine-m3", "EtcdMemberHealthy False NotHealthy")
	expectConditions(t, observation, "machine-m1", "EtcdMemberHealthy True Healthy")
	expectBlockedRemoval(t, c, "machine-m1", etcdutil.ReasonQuorumAtRisk)

	c.Machines[2].IsDeleting = true
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step { return c.RemovalSteps("machine-m3") },
		Done:  func(t *testing.T) { testutil.ExpectEqual(t, "members", []string{"m1", "m2"}, f.listMemberNames()) },
	})
	expectRemediation(t, c, "machine-m1", replace.ReasonControlPlaneAtRisk)

	// The leader is removed only while the remaining machine's control plane is ready.
	health := f.waitForQuorum()
	leader, _ := health.Member(health.Leader)
	remaining := map[string]string{"m1": "m2", "m2": "m1"}[leader.Name]
	f.setAPIServerReady(remaining, corev1.ConditionFalse)
	pipeline := expectBlockedRemoval(t, c, "machine-"+leader.Name, replace.ReasonControlPlaneAtRisk)
	f.setAPIServerReady(remaining, corev1.ConditionTrue)
	testutil.NoError(t, pipeline.Run(t.Context()))
	testutil.ExpectEqual(t, "members", []string{remaining}, f.listMemberNames())
	testutil.ExpectEqual(t, "lock", nil, f.waitForQuorum().Lock)
	expectRemediation(t, f.newControlPlane(remaining), "machine-"+remaining, etcdutil.ReasonLastVoter)
}

func TestControlPlane_RemovalGuards(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	c, nodes := f.newControlPlane("m1", "m2"), f.Client.CoreV1().Nodes()
	patchOldNode := func(metadata string) {
		testutil.Must(nodes.Patch(t.Context(), "m1", types.MergePatchType, []byte(`{"metadata":`+metadata+`}`), metav1.PatchOptions{}))
	}

	// The run that holds the lock may be about to add a second voter.
	checkLocked := upgrade.Func("check", func(context.Context) error {
		expectBlockedRemoval(t, c, "machine-m1", etcdutil.ReasonLocked)
		return nil
	})
	testutil.NoError(t, upgrade.Run(t.Context(), etcdutil.Lock{Cluster: f.Etcd}, checkLocked))

	patchOldNode(`{"annotations":{"rotation.quorate.io/cluster-ca":"Started"}}`)
	err := expectRemediation(t, c, "machine-m2", upgrade.ReasonRotationInProgress).JudgeRemediation("machine-m2")
	if upgrade.ClassOf(err) != upgrade.Blocked {
		t.Errorf("JudgeRemediation() during a rotation = %v, expected RotationInProgress of class Blocked", err)
	}
	expectBlockedRemoval(t, c, "machine-m2", upgrade.ReasonRotationInProgress)

	patchOldNode(`{"annotations":null,"labels":null}`) // m1 is now like a k3s server that runs only etcd.
	expectRemediation(t, c, "machine-m2", replace.ReasonControlPlaneAtRisk)
	patchOldNode(`{"labels":{"node-role.kubernetes.io/control-plane":"true"}}`)

	// The machine adds a member after the run has found none.
	c.Machines[1].Addresses = []string{"127.0.0.2"}
	steps := c.RemovalSteps("machine-m2")
	join := upgrade.Func("join", func(ctx context.Context) error {
		_, err := f.oldMember.Client().MemberAddAsLearner(ctx, []string{"http://127.0.0.2:1"})
		return err
	})
	testutil.NoError(t, upgrade.Run(t.Context(), slices.Insert(steps, 2, join)...))
	f.expectMachines(t, "m1")
}

func TestObservation_IsUnknownIfUnreachable(t *testing.T) {
	observation, err := replace.ControlPlane{}.Observe(t.Context())
	if !errors.Is(err, upgrade.ReasonBadInput) || observation.JudgeRemediation("a") == nil {
		t.Errorf("Observe() = %v and JudgeRemediation() = %v, expected two errors", err, observation.JudgeRemediation("a"))
	}
	expectConditions(t, observation, "a", "EtcdMemberHealthy Unknown ConnectionDown", "APIServerPodHealthy Unknown ConnectionDown")
}
