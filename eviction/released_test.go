package eviction_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/upgrade"
)

// releasedCase is a stored journal, and the expected [fakeCluster.String] after each outcome.
type releasedCase struct {
	fixture    string
	newCluster func() fakeCluster
	steps      func(fakeCluster) []upgrade.Step
	prepare    func(*testing.T, upgrade.Pipeline)
	checkpoint journaltest.Checkpoint
	// afterInterrupt, if set, changes the cluster before the run ends.
	afterInterrupt      func(*testing.T, fakeCluster)
	rolledBack, resumed string
}

// run uses a fake clock, because a step waits 15 seconds for a missed heartbeat.
func (c releasedCase) run(t *testing.T) {
	journaltest.RunOutcomes(t, func(t *testing.T, ending journaltest.Outcome) {
		synctest.Test(t, func(t *testing.T) {
			cluster := c.newCluster()
			scenario := journaltest.Scenario{
				Fixture: "27a4e7f/" + c.fixture, Checkpoint: c.checkpoint,
				Steps:     func() []upgrade.Step { return c.steps(cluster) },
				Artifacts: func() []string { return nodetest.ListMarks(t, cluster) },
			}
			if c.prepare != nil {
				scenario.Prepare = func(p upgrade.Pipeline) { c.prepare(t, p) }
			}
			interrupted := journaltest.Interrupt(t, scenario)
			if c.afterInterrupt != nil {
				c.afterInterrupt(t, cluster)
			}
			interrupted.End(ending)
			cluster.expect(t, journaltest.Select(ending, c.rolledBack, c.resumed))
		})
	})
}

func newReadyCluster() fakeCluster {
	return newFakeCluster(nodetest.NewNode("n", statusReady), newPod("web", "ReplicaSet"), newPod("agent", "DaemonSet"))
}

func buildDrainSteps(cluster fakeCluster) []upgrade.Step {
	return []upgrade.Step{eviction.Drain{Client: cluster, Node: "n"}}
}

func TestDrain_ResumeReleasedJournal(t *testing.T) {
	releasedCase{
		fixture: "drain", newCluster: newReadyCluster, steps: buildDrainSteps, checkpoint: journaltest.Checkpoint{Action: "evict"},
		rolledBack: "agent node", resumed: "QuorateDrainCompleted agent cordoned node quorate.io/cordoned-by",
	}.run(t)
}

func TestDrain_ResumeReleasedJournalAfterAccessDenied(t *testing.T) {
	releasedCase{
		fixture: "drain-denied", steps: buildDrainSteps, checkpoint: journaltest.Checkpoint{Action: "evict", Failed: true},
		newCluster: func() fakeCluster {
			cluster := newReadyCluster()
			cluster.PrependReactor("create", "pods", func(clienttesting.Action) (bool, runtime.Object, error) {
				return true, nil, apierrors.NewForbidden(corev1.Resource("pods"), "web",
					errors.New(`User "installer" cannot create resource "pods/eviction"`))
			})
			return cluster
		},
		afterInterrupt: func(_ *testing.T, cluster fakeCluster) { cluster.ReactionChain = cluster.ReactionChain[1:] },
		rolledBack:     "agent node web", resumed: "QuorateDrainCompleted agent cordoned node quorate.io/cordoned-by",
	}.run(t)
}

func buildFenceSteps(cluster fakeCluster) []upgrade.Step {
	return []upgrade.Step{eviction.Fence{Client: cluster, Target: eviction.Target{Node: "n"}, Fencing: newProvenOffFencing()}}
}

// The node is still unreachable, so the rollback keeps the fence.
func TestFence_ResumeReleasedJournal(t *testing.T) {
	releasedCase{
		fixture: "fence", newCluster: newDeadNodeCluster, steps: buildFenceSteps, checkpoint: journaltest.Checkpoint{Action: "taint"},
		rolledBack: "Fenced agent db node quorate.io/fenced-after static taint=quorate web",
		resumed:    "Fenced PodsReleased node quorate.io/fenced-after static taint=quorate",
	}.run(t)
}

// A poll gap of 10 seconds adds the key "late" to the heartbeat timer's memo.
func TestFence_ResumeReleasedJournalAfterPollGap(t *testing.T) {
	releasedCase{
		fixture: "fence-poll-gap", newCluster: newDeadNodeCluster, steps: buildFenceSteps,
		checkpoint: journaltest.Checkpoint{Action: "listen"},
		prepare: func(t *testing.T, p upgrade.Pipeline) {
			p.Tick(t.Context())
			time.Sleep(10 * time.Second)
		},
		rolledBack: "agent db node static web", resumed: "Fenced PodsReleased node quorate.io/fenced-after static taint=quorate",
	}.run(t)
}

func TestUnfence_ResumeReleasedJournal(t *testing.T) {
	releasedCase{
		fixture: "unfence", checkpoint: journaltest.Checkpoint{Action: "unfence", OutcomeLost: true},
		newCluster: func() fakeCluster {
			node := newDeadNode("n", setFenced).details.Node
			node.Status.Conditions[0].Status = statusReady
			cluster := newFakeCluster(node)
			cluster.renewLease()
			return cluster
		},
		steps: func(cluster fakeCluster) []upgrade.Step {
			return []upgrade.Step{eviction.Unfence{Client: cluster, Node: "n"}}
		},
		rolledBack: "Unfenced node", resumed: "Unfenced node",
	}.run(t)
}

func TestPowerOff_ResumeReleasedJournal(t *testing.T) {
	releasedCase{
		fixture: "power-off", newCluster: newDeadNodeCluster, checkpoint: journaltest.Checkpoint{Action: "listen"},
		steps: func(cluster fakeCluster) []upgrade.Step {
			isOff := func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
				return eviction.Proof{Machine: m, Off: strings.Contains(cluster.String(), "PoweringOff"), StaysOff: true}, nil
			}
			return []upgrade.Step{
				eviction.PowerOff{
					Client: cluster, Target: eviction.Target{Node: "n"},
					Fencing: eviction.Fencing{Self: "self", PowerOff: noopHook, IsOff: isOff},
				},
			}
		},
		rolledBack: "agent db node static web", resumed: "PoweringOff agent db node static web",
	}.run(t)
}

func TestEvictStateless_ResumeReleasedJournal(t *testing.T) {
	releasedCase{
		fixture: "evict-stateless", newCluster: newDeadNodeCluster, checkpoint: journaltest.Checkpoint{Action: "listen"},
		steps: func(cluster fakeCluster) []upgrade.Step {
			return []upgrade.Step{eviction.EvictStateless{Client: cluster, Target: eviction.Target{Node: "n"}}}
		},
		rolledBack: "agent db node static web", resumed: "StatelessPodsEvicted agent db node static",
	}.run(t)
}

// Another machine takes the name after the checkpoint. Only the memo's UID keeps the step from deleting it and its pods.
func TestDeleteNode_ResumeReleasedJournal(t *testing.T) {
	releasedCase{
		fixture: "delete-node", newCluster: newDeadNodeCluster, checkpoint: journaltest.Checkpoint{Action: "delete", OutcomeLost: true},
		steps: func(cluster fakeCluster) []upgrade.Step {
			return []upgrade.Step{eviction.DeleteNode{Client: cluster, Target: eviction.Target{Node: "n"}, Fencing: newProvenOffFencing()}}
		},
		afterInterrupt: func(t *testing.T, cluster fakeCluster) {
			node := nodetest.Modify(nodetest.NewNode("n", statusUnknown), func(n *corev1.Node) { n.UID = "another-machine" })
			if _, err := cluster.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{}); err != nil {
				t.Fatal(err)
			}
		},
		rolledBack: "NodeDeleted agent db node static web", resumed: "NodeDeleted agent db node static web",
	}.run(t)
}
