package eviction_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestSteps_SurviveCrashes(t *testing.T) {
	newCluster := func() fakeCluster {
		return newFakeCluster(nodetest.NewNode("n", statusReady), newPod("web", "ReplicaSet"), newPod("agent", "DaemonSet"))
	}
	for name, c := range map[string]struct {
		world        func() fakeCluster
		steps        func(fakeCluster) []upgrade.Step
		done, undone string
	}{
		"drain": {
			newCluster, func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.Drain{Client: cluster, Node: "n"}}
			},
			"QuorateDrainCompleted agent cordoned node quorate.io/cordoned-by", "agent node",
		},
		"drain and uncordon": {
			newCluster, func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.Drain{Client: cluster, Node: "n"}, eviction.Uncordon{Client: cluster, Node: "n"}}
			}, "agent node", "",
		},
		"evict stateless": {
			newDeadNodeCluster, func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.EvictStateless{Client: cluster, Target: newTarget()}}
			},
			"StatelessPodsEvicted agent db node static", "",
		},
		"fence": {
			newDeadNodeCluster, func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.Fence{Client: cluster, Target: newTarget(), Fencing: newProvenOffFencing()}}
			},
			"Fenced PodsReleased node quorate.io/fenced-after static taint=quorate", "",
		},
		"unfence": {
			func() fakeCluster {
				m := newDeadNode("n", setFenced)
				m.details.Node.Status.Conditions[0].Status = statusNotReady
				m.details.Node.Spec.Taints = append(m.details.Node.Spec.Taints, corev1.Taint{Key: "gpu", Value: "theirs"})
				cluster := newFakeCluster(m.details.Node)
				cluster.renewLease()
				return cluster
			},
			func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.Unfence{Client: cluster, Node: "n"}}
			}, "Unfenced node taint=theirs", "",
		},
		"power off": {
			newDeadNodeCluster, func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.PowerOff{Client: cluster, Target: newTarget(), Fencing: eviction.Fencing{
					Self: "self", PowerOff: noopHook,
					IsOff: func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
						return eviction.Proof{Machine: m, Off: strings.Contains(cluster.String(), "PoweringOff"), StaysOff: true}, nil
					},
				}}}
			}, "PoweringOff agent db node static web", "",
		},
		"delete": {
			newDeadNodeCluster, func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.DeleteNode{Client: cluster, Target: newTarget(), Fencing: newProvenOffFencing()}}
			},
			"NodeDeleted PodsReleased", "",
		},
		"delete without proof": {
			func() fakeCluster {
				return newFakeCluster(nodetest.NewNode("n", statusUnknown), newPod("web", "ReplicaSet"), newPod("agent", "DaemonSet"))
			},
			func(cluster fakeCluster) []upgrade.Step {
				return []upgrade.Step{eviction.DeleteNode{Client: cluster, Target: newTarget()}}
			}, "NodeDeleted PodsReleased", "",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			steptest.Run(t, func(*testing.T) steptest.World {
				cluster := c.world()
				world := steptest.World{
					Steps: func() []upgrade.Step { return c.steps(cluster) },
					Done:  func(t *testing.T) { cluster.expect(t, c.done) }, Timeout: time.Minute,
				}
				if c.undone != "" {
					world.Undone = func(t *testing.T, _ *upgrade.Left) {
						// An abort may come before the eviction.
						if got := strings.TrimSuffix(cluster.String(), " web"); got != c.undone {
							t.Errorf("got %q, expected %q", got, c.undone)
						}
					}
				}
				return world
			})
		})
	}
}

func TestDrain_RollsBackEarlierCordonAfterVolumeTimeout(t *testing.T) {
	cluster := newFakeCluster(nodetest.Modify(nodetest.NewNode("n", statusReady), func(n *corev1.Node) {
		n.Spec.Unschedulable, n.Annotations = true, map[string]string{eviction.CordonAnnotation: "drain"}
		n.Status.VolumesAttached = []corev1.AttachedVolume{{Name: "stuck"}}
	}))
	synctest.Test(t, func(t *testing.T) {
		p := upgrade.Pipeline{Name: "drain", Steps: []upgrade.Step{eviction.Drain{Client: cluster, Node: "n", TimeLimit: time.Minute}}}
		if err := p.Run(t.Context()); !errors.Is(err, upgrade.ReasonDeadlineExceeded) {
			t.Errorf("Run = %v, expected a timeout", err)
		}
	})
	cluster.expect(t, "node")
}

func TestSteps_RecheckBeforeDestructiveActions(t *testing.T) {
	for name, c := range map[string]struct {
		interleave func(cluster fakeCluster, isOff *bool)
		expected   upgrade.Reason
	}{
		"the node returns":       {func(cluster fakeCluster, _ *bool) { cluster.renewLease() }, eviction.ReasonNodeAlive},
		"the proof is withdrawn": {func(_ fakeCluster, isOff *bool) { *isOff = false }, eviction.ReasonNotProvenOff},
		"the node becomes Ready before it renews its Lease": {func(cluster fakeCluster, _ *bool) {
			node, _ := cluster.CoreV1().Nodes().Get(t.Context(), "n", metav1.GetOptions{})
			node.Status.Conditions[0].Status = statusReady
			_, _ = cluster.CoreV1().Nodes().UpdateStatus(t.Context(), node, metav1.UpdateOptions{})
		}, eviction.ReasonNodeAlive},
		"the Node is replaced": {func(cluster fakeCluster, _ *bool) {
			node, _ := cluster.CoreV1().Nodes().Get(t.Context(), "n", metav1.GetOptions{})
			node.UID = "new"
			_, _ = cluster.CoreV1().Nodes().Update(t.Context(), node, metav1.UpdateOptions{})
		}, eviction.ReasonNodeReplaced},
	} {
		for action, kind := range map[string]eviction.RemediationKind{
			"taint": eviction.RemediationFence, "release": eviction.RemediationFence, "delete": eviction.RemediationDeleteNode,
		} {
			t.Run(name+" before "+action, func(t *testing.T) {
				cluster, isOff := newDeadNodeCluster(), true
				step := eviction.Remediation{Kind: kind, Target: newTarget()}.Step(cluster,
					eviction.Fencing{IsOff: func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
						return eviction.Proof{Machine: m, Off: isOff, StaysOff: true}, nil
					}})
				for {
					d, err := step.Next(t.Context(), upgrade.State{})
					if err != nil || d.Verdict != upgrade.VerdictDo {
						t.Fatalf("got %+v, %v", d, err)
					}
					if d.Action.ID == action {
						c.interleave(cluster, &isOff)
						before := cluster.String()
						if err := d.Action.Run(t.Context()); !errors.Is(err, c.expected) {
							t.Errorf("got %v, expected %s", err, c.expected)
						}
						cluster.expect(t, before)
						return
					}
					if err := d.Action.Run(t.Context()); err != nil {
						t.Fatal(err)
					}
				}
			})
		}
	}
}

func TestSteps_ChangeNothingWhenBlocked(t *testing.T) {
	powered := eviction.Fencing{
		Self: "self", PowerOff: noopHook,
		IsOff: func(context.Context, eviction.Machine) (eviction.Proof, error) { return eviction.Proof{}, nil },
	}
	member := nodetest.Modify(nodetest.NewNode("n", statusUnknown), func(n *corev1.Node) {
		n.Labels["node-role.kubernetes.io/master"] = ""
	})
	stale := eviction.Target{Node: "n", UID: "earlier"}
	for name, c := range map[string]struct {
		world       fakeCluster
		remediation eviction.Remediation
		fencing     eviction.Fencing
		expected    upgrade.Reason
	}{
		"deleting stateful pods without proof": {
			newDeadNodeCluster(), eviction.Remediation{Kind: eviction.RemediationDeleteNode, Target: newTarget()},
			eviction.Fencing{}, eviction.ReasonNotProvenOff,
		},
		"deleting a member without proof": {
			newFakeCluster(member), eviction.Remediation{Kind: eviction.RemediationDeleteNode, Target: newTarget()},
			eviction.Fencing{}, eviction.ReasonNotProvenOff,
		},
		"deleting a later Node": {
			newDeadNodeCluster(), eviction.Remediation{Kind: eviction.RemediationDeleteNode, Target: stale},
			newProvenOffFencing(), upgrade.ReasonSucceeded,
		},
		"fencing before a missed heartbeat": {
			newDeadNodeCluster(), eviction.Remediation{Kind: eviction.RemediationFence, Target: eviction.Target{Node: "n"}},
			newProvenOffFencing(), eviction.ReasonNodeAlive,
		},
		"fencing a mistyped name": {
			newDeadNodeCluster(), eviction.Remediation{Kind: eviction.RemediationFence, Target: eviction.Target{Node: "m"}},
			newProvenOffFencing(), nodehealth.ReasonNoSuchNode,
		},
		"fencing its own node": {
			newDeadNodeCluster(), eviction.Remediation{Kind: eviction.RemediationFence, Target: newTarget()},
			eviction.Fencing{IsOff: eviction.ConfirmDestroyed, Self: "n"}, eviction.ReasonOwnNode,
		},
		"powering off a member": {
			newFakeCluster(member), eviction.Remediation{Kind: eviction.RemediationPowerOff, Target: newTarget()}, powered,
			eviction.ReasonFencingRisksQuorum,
		},
		"powering off a live node": {
			newFakeCluster(nodetest.NewNode("n", statusNotReady)),
			eviction.Remediation{Kind: eviction.RemediationPowerOff, Target: newTarget()}, powered, eviction.ReasonNodeAlive,
		},
		"unfencing an unreachable node": {
			newFakeCluster(newDeadNode("n", setFenced).details.Node),
			eviction.Remediation{Kind: eviction.RemediationUnfence, Target: newTarget()}, newProvenOffFencing(),
			nodehealth.ReasonAwaitingHeartbeat,
		},
	} {
		t.Run(name, func(t *testing.T) {
			before := c.world.String()
			p := upgrade.Pipeline{Steps: []upgrade.Step{c.remediation.Step(c.world, c.fencing)}, Journal: new(upgrade.MemoryJournal)}
			p.Tick(t.Context())
			if got := p.Tick(t.Context()); got.Reason != c.expected {
				t.Errorf("got %+v, expected %s", got, c.expected)
			}
			c.world.expect(t, before)
		})
	}
}

func TestUnfence_WaitsForOldPods(t *testing.T) {
	node := newDeadNode("n", setFenced).details.Node
	node.Status.Conditions[0].Status = statusReady
	cluster := newFakeCluster(node, newPod("db", "StatefulSet"))
	cluster.renewLease()
	if d, err := (eviction.Unfence{Client: cluster, Node: "n"}).Next(t.Context(), upgrade.State{}); err != nil ||
		d.Reason != eviction.ReasonPodsLeaving {
		t.Errorf("got %+v, %v", d, err)
	}
}

func TestSteps_RejectInvalidInput(t *testing.T) {
	cluster := newDeadNodeCluster()
	before := cluster.String()
	drain := func(o eviction.DrainOptions) upgrade.Step {
		return eviction.Drain{Client: cluster, Node: "n", Options: o}
	}
	for _, step := range []upgrade.Step{
		eviction.Drain{}, eviction.Uncordon{}, eviction.Fence{}, eviction.Unfence{}, eviction.PowerOff{}, eviction.DeleteNode{},
		eviction.EvictStateless{},
		eviction.Drain{Client: cluster}, eviction.Drain{Client: cluster, Node: "n,metadata.name=x"},
		eviction.Fence{Client: cluster, Target: newTarget()},
		drain(eviction.DrainOptions{PodSelector: "app in ("}), drain(eviction.DrainOptions{GracePeriod: -1}),
		drain(eviction.DrainOptions{Rules: []eviction.Rule{{Behavior: "skip"}}}),
		drain(eviction.DrainOptions{Rules: []eviction.Rule{{Selector: "=="}}}),
		eviction.PowerOff{
			Client: cluster, Target: newTarget(),
			Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed, PowerOff: noopHook},
		},
	} {
		if err := upgrade.Run(t.Context(), step); !errors.Is(err, upgrade.ReasonBadInput) {
			t.Errorf("%s: got %v", step.Name(), err)
		}
	}
	for i, f := range []*eviction.Failover{
		nil, {}, {Client: cluster, Policy: eviction.Policy{Grace: -1}},
		{Client: cluster, Policy: eviction.Policy{BrakePercent: 101}},
	} {
		if err := f.Run(t.Context()); !errors.Is(err, upgrade.ReasonBadInput) {
			t.Errorf("failover %d: got %v", i, err)
		}
	}
	cluster.expect(t, before)
}
