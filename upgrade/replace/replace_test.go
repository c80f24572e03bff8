package replace_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestReplacement_Succeeds(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	err := f.newPipeline(nil).Run(t.Context())
	testutil.NoError(t, err)
	f.expectMachines(t, "m2")
	f.recorder.RecordResult(err)
	f.recorder.Compare(t, "success")
}

func TestReplacement_ResumesAfterCrashAtEveryPoint(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		memberCount, minVoterCount int
		isOldMachineDead           bool
		expected                   []string
	}{
		"one member":    {memberCount: 1, minVoterCount: 1, expected: []string{"m2"}},
		"three members": {memberCount: 3, minVoterCount: 3, expected: []string{"m2", "m3", "m4"}},
		"dead machine":  {memberCount: 3, minVoterCount: 2, isOldMachineDead: true, expected: []string{"m2", "m3", "m4"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, test.memberCount)
			if test.isOldMachineDead {
				f.oldMember.Kill()
				node := f.fetchOldNode()
				node.Status.Conditions[0].Status = corev1.ConditionUnknown
				testutil.Must(f.Client.CoreV1().Nodes().UpdateStatus(t.Context(), node, metav1.UpdateOptions{}))
			}
			steptest.Forward(t, steptest.World{
				Steps: f.Steps,
				Done:  func(t *testing.T) { f.expectMachines(t, test.expected...) },
				Invariant: func(t *testing.T) {
					health := f.waitForQuorum()
					if len(health.Voters()) < test.minVoterCount || test.isOldMachineDead && len(health.Members) > test.memberCount {
						t.Errorf("too few voters, or a join before the dead member's removal: %v", health.Members)
					}
				},
			})
		})
	}
}

func TestReplacement_WaitsForNewMachineAndDeletion(t *testing.T) {
	t.Parallel()
	f, journal := newFixtureWithOptions(t, etcdtest.Options{StableLeader: true}), new(upgrade.MemoryJournal)
	initialLeader := f.waitForQuorum().Leader
	expectBlocked := func(expected string) {
		t.Helper()
		if status := f.tickUntil(journal, replace.ReasonSuccessorNotReady); !strings.Contains(status.Message, expected) {
			t.Errorf("message = %q, expected it to contain %q", status.Message, expected)
		}
		testutil.ExpectEqual(t, "members", []string{"m1", "m2"}, f.listMemberNames())
		testutil.ExpectEqual(t, "isDeregistered", false, f.isDeregistered)
	}
	f.skipNodeRegistration = true
	expectBlocked("Node is not registered")
	testutil.ExpectEqual(t, "leader", initialLeader, f.waitForQuorum().Leader)
	f.registerNode(f.New)
	f.setNewAPIServerReady(corev1.ConditionFalse)
	expectBlocked("kube-apiserver is not Ready")

	// The guard is repeated before the member's removal, although the wait step is done.
	f.setNewAPIServerReady(corev1.ConditionTrue)
	f.TakeOut = func(context.Context) error {
		f.setNewAPIServerReady(corev1.ConditionFalse)
		return nil
	}
	expectBlocked("kube-apiserver is not Ready")
	f.setNewAPIServerReady(corev1.ConditionTrue)
	f.isDeregistered = true

	// Delete fails once, and the deletion then exceeds the step's timeout.
	finishDeletion, deleteCallCount := f.Delete, 0
	f.Delete = func(context.Context) error {
		if deleteCallCount++; deleteCallCount == 1 {
			return errors.New("rate limit exceeded")
		}
		return nil
	}
	f.tickUntil(journal, replace.ReasonMachineNotGone)
	expired := f.newPipeline(journal)
	expired.StepTimeout = time.Nanosecond
	if status := expired.Tick(t.Context()); status.Phase != upgrade.PhaseRunning || !errors.Is(status.Err, replace.ReasonMachineNotGone) {
		t.Errorf("Tick() after the timeout = %+v, expected a halt", status)
	}
	if err := expired.Abort(t.Context()); !errors.Is(err, upgrade.ReasonTooLate) {
		t.Errorf("Abort() = %v, expected reason TooLate", err)
	}
	testutil.ExpectEqual(t, "node before the deletion is confirmed", f.Old, f.fetchOldNode().Name)
	testutil.NoError(t, finishDeletion(t.Context()))
	f.tickUntil(journal, upgrade.ReasonSucceeded)
	f.expectMachines(t, "m2")
	testutil.ExpectEqual(t, "calls of Delete", 2, deleteCallCount)

	// A repetition without the journal removes no other member.
	testutil.NoError(t, f.newPipeline(nil).Run(t.Context()))
	f.expectMachines(t, "m2")
}

func TestReplacement_KeepsRestartingMember(t *testing.T) {
	t.Parallel()
	f, journal := newFixture(t, 3), new(upgrade.MemoryJournal)
	f.oldMember.Kill()
	f.waitForQuorum()
	f.tickUntil(journal, replace.ReasonOldMemberDown)
	f.oldMember.Start()
	f.oldMember.WaitUntilReady()
	f.skipNodeRegistration = true
	f.tickUntil(journal, replace.ReasonSuccessorNotReady)
	testutil.ExpectEqual(t, "members", []string{"m1", "m2", "m3", "m4"}, f.listMemberNames())
}

func TestReplacement_AbortBeforeRemovalRestoresOldMachine(t *testing.T) {
	t.Parallel()
	f, journal := newFixture(t, 1), new(upgrade.MemoryJournal)
	f.TakeOut = func(context.Context) error {
		f.isDeregistered = true
		f.setNewAPIServerReady(corev1.ConditionFalse)
		return upgrade.Errorf(upgrade.Transient, "SecondBalancerDown", "connection refused").Unapplied()
	}
	f.tickUntil(journal, "SecondBalancerDown")
	f.recorder.RecordComment("TakeOut fails halfway, and the operator aborts the run")
	testutil.NoError(t, f.newPipeline(journal).Abort(t.Context()))
	f.recorder.RecordResult(f.tickUntil(journal, upgrade.ReasonAborted).Err)
	testutil.ExpectEqual(t, "isDeregistered", false, f.isDeregistered)
	f.expectMachines(t, "m1", "m2")
	f.recorder.Compare(t, "rollback")

	// A second run neither drains nor deletes a Node that is recreated with the old name.
	journal = new(upgrade.MemoryJournal)
	f.tickUntil(journal, replace.ReasonSuccessorNotReady)
	recreated := f.fetchOldNode()
	recreated.UID = "recreated"
	recreated = testutil.Must(f.Client.CoreV1().Nodes().Update(t.Context(), recreated, metav1.UpdateOptions{}))
	f.TakeOut, f.PutBack, f.isDeregistered = nil, nil, true
	f.setNewAPIServerReady(corev1.ConditionTrue)
	f.tickUntil(journal, upgrade.ReasonSucceeded)
	testutil.ExpectEqual(t, "recreated Node", recreated, f.fetchOldNode())
}

func TestReplacement_RollsBackFailedJoin(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.Join.Start = func(context.Context, etcdutil.Join) error { return errors.New("no capacity") }
	if err := f.newPipeline(nil).Run(t.Context()); !errors.Is(err, etcdutil.ReasonHookFailed) {
		t.Errorf("Run() = %v, expected reason %s", err, etcdutil.ReasonHookFailed)
	}
	f.expectMachines(t, "m1")
}
