package eviction_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
)

func TestClassifyPod_Stateless(t *testing.T) {
	owned := nodetest.Modify(newReplicaSet("web"), func(rs *appsv1.ReplicaSet) {
		rs.OwnerReferences = nodetest.NewOwnerReferences("Deployment", "web")
	})
	deployment := func(strategy appsv1.DeploymentStrategyType) *appsv1.Deployment {
		return &appsv1.Deployment{
			ObjectMeta: metav1.ObjectMeta{UID: "Deployment-web"},
			Spec:       appsv1.DeploymentSpec{Strategy: appsv1.DeploymentStrategy{Type: strategy}},
		}
	}
	with := func(source corev1.VolumeSource) *corev1.Pod {
		return newPod("web", "ReplicaSet", func(p *corev1.Pod) { p.Spec.Volumes = []corev1.Volume{{Name: "v", VolumeSource: source}} })
	}
	rolling := deployment(appsv1.RollingUpdateDeploymentStrategyType)
	for _, c := range []struct {
		pod        *corev1.Pod
		rs         *appsv1.ReplicaSet
		deployment *appsv1.Deployment
		message    string
	}{
		{newPod("web", "ReplicaSet", addEmptyDir), owned, rolling, ""},
		{newPod("web", "ReplicaSet"), newReplicaSet("web"), nil, ""},
		{newPod("web", "ReplicaSet"), owned, deployment(appsv1.RecreateDeploymentStrategyType), "its Deployment's strategy is Recreate"},
		{newPod("web", "ReplicaSet"), owned, nil, "its Deployment does not exist"},
		{newPod("web", "ReplicaSet"), newReplicaSet("other"), nil, "its ReplicaSet does not exist"},
		{newPod("web", "ReplicaSet", addClaim), owned, rolling, "its volume data is persistent"},
		{with(corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{}}), owned, rolling, "its volume v is persistent"},
		{with(corev1.VolumeSource{ISCSI: &corev1.ISCSIVolumeSource{}}), owned, rolling, "its volume v is persistent"},
		{with(corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}), owned, rolling, "its volume v is persistent"},
		{newPod("db", "StatefulSet"), nil, nil, "it belongs to a StatefulSet"},
		{newPod("bare", ""), nil, nil, "it has no controller"},
	} {
		if got := eviction.ClassifyPod(c.pod, c.rs, c.deployment); got.Message != c.message || got.Stateless != (c.message == "") {
			t.Errorf("got %t, %q; expected %q", got.Stateless, got.Message, c.message)
		}
	}
}

// nodeFixture is one node of a FailoverObservation.
type nodeFixture struct {
	node    nodehealth.Node
	details eviction.UnhealthyNode
}

type nodeOption = func(*nodeFixture)

// newDeadNode returns a node that has been unreachable for two minutes, with a stateless pod and a StatefulSet pod.
func newDeadNode(name string, changes ...nodeOption) nodeFixture {
	node := nodetest.NewNode(name, statusUnknown)
	return *nodetest.Modify(&nodeFixture{
		nodehealth.Node{
			Name: name, UID: node.UID, ProviderID: node.Spec.ProviderID, State: nodehealth.StateUnreachable,
			Heartbeat: nodehealth.HeartbeatMissed,
			Since:     nodetest.Epoch(), Renewed: nodetest.Epoch(), DownFor: 2 * time.Minute,
		},
		eviction.UnhealthyNode{Node: node, Pods: []eviction.ClassifiedPod{
			eviction.ClassifyPod(newPod("web", "ReplicaSet"), newReplicaSet("web"), nil),
			eviction.ClassifyPod(newPod("db", "StatefulSet"), nil, nil),
		}},
	}, changes...)
}

func newReadyNode(name string, changes ...nodeOption) nodeFixture {
	return *nodetest.Modify(&nodeFixture{node: nodehealth.Node{Name: name, State: nodehealth.StateReady}}, changes...)
}

func setProvenOff(m *nodeFixture) {
	m.details.Proof, _ = eviction.ConfirmDestroyed(context.Background(), eviction.Machine{
		Name: m.node.Name, UID: m.node.UID, ProviderID: m.node.ProviderID,
	})
}
func setControlPlane(m *nodeFixture)  { m.node.ControlPlane = true }
func keepStatelessPod(m *nodeFixture) { m.details.Pods = m.details.Pods[:1] }
func removePods(m *nodeFixture)       { m.details.Pods = nil }
func setNeverJoined(m *nodeFixture) {
	m.node.State, m.node.Heartbeat, m.node.Renewed = nodehealth.StateNeverJoined, nodehealth.HeartbeatUnknown, time.Time{}
}

func addEtcdPod(m *nodeFixture) {
	setControlPlane(m)
	m.details.Pods = append(m.details.Pods, eviction.ClassifiedPod{Pod: newPod("etcd", "", setMirror, withLabel("component", "etcd"))})
}

func setFenced(m *nodeFixture) {
	m.details.Node.Annotations = map[string]string{fenceAnnotation: nodetest.Epoch().Format(time.RFC3339Nano)}
	m.details.Node.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Value: "quorate", Effect: corev1.TaintEffectNoExecute}}
}

func withRebootMark(remaining time.Duration) nodeOption {
	return func(m *nodeFixture) {
		m.details.Node.Annotations = map[string]string{eviction.RebootAnnotation: nodetest.Epoch().Add(remaining).Format(time.RFC3339)}
	}
}

func withZone(name string) nodeOption { return func(m *nodeFixture) { m.node.Zone = name } }
func withDownFor(d time.Duration) nodeOption {
	return func(m *nodeFixture) { m.node.DownFor, m.node.Since = d, nodetest.Epoch().Add(-d) }
}

func withToleration(seconds int64) nodeOption {
	return func(m *nodeFixture) {
		rs := newReplicaSet("web")
		rs.Spec.Template.Spec.Tolerations = []corev1.Toleration{nodetest.NewToleration(corev1.TaintNodeUnreachable, seconds)}
		m.details.Pods = []eviction.ClassifiedPod{eviction.ClassifyPod(newPod("web", "ReplicaSet"), rs, nil)}
	}
}

func summarizePlan(t *testing.T, p eviction.Policy, nodes ...nodeFixture) []string {
	t.Helper()
	s := eviction.FailoverObservation{
		Report: nodehealth.Report{Time: nodetest.Epoch()}, UnhealthyNodes: map[string]eviction.UnhealthyNode{},
	}
	for _, m := range nodes {
		s.Report.Nodes, s.UnhealthyNodes[m.node.Name] = append(s.Report.Nodes, m.node), m.details
	}
	plan, err := eviction.JudgeFailover(s, p)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, r := range plan.Remediations {
		got = append(got, string(r.Kind)+" "+r.Target.Node)
	}
	return append(got, nodetest.SummarizeFindings(plan.Holds)...)
}

func noopHook(context.Context, eviction.Machine) error { return nil }

func TestJudgeFailover_Plans(t *testing.T) {
	none, fencer := eviction.Policy{}, eviction.Policy{Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed, Self: "self"}}
	power, deleting := fencer, fencer
	power.Fencing.PowerOff, deleting.DeleteAfter = noopHook, time.Hour
	checked := power
	checked.Fencing.CanLose = noopHook
	unproven := []string{"EvictStateless n", "node n: NotProvenOff"}
	rebooting := []string{"node n: NodeRebooting"}
	day := withDownFor(24 * time.Hour)
	for name, c := range map[string]struct {
		policy   eviction.Policy
		nodes    []nodeFixture // One Ready node is added to these.
		expected []string
	}{
		"within the grace period": {
			none, []nodeFixture{newDeadNode("n", withDownFor(59*time.Second))},
			[]string{"node n: NotProvenOff", "node n: GracePeriod"},
		},
		"no proof after a day":         {none, []nodeFixture{newDeadNode("n", day)}, unproven},
		"explicit toleration":          {none, []nodeFixture{newDeadNode("n", withToleration(600))}, []string{"node n: Tolerated"}},
		"explicit toleration of 300 s": {none, []nodeFixture{newDeadNode("n", withToleration(300))}, []string{"node n: Tolerated"}},
		"expired toleration":           {none, []nodeFixture{newDeadNode("n", withToleration(100))}, []string{"EvictStateless n"}},
		"proof skips the grace period": {
			fencer,
			[]nodeFixture{newDeadNode("n", setProvenOff, withDownFor(0), func(m *nodeFixture) { m.node.State = nodehealth.StateReady })},
			[]string{"Fence n"},
		},
		"planned reboot":               {deleting, []nodeFixture{newDeadNode("n", setProvenOff, day, withRebootMark(time.Second))}, rebooting},
		"planned reboot without proof": {power, []nodeFixture{newDeadNode("n", withRebootMark(time.Second))}, rebooting},
		"overdue reboot":               {fencer, []nodeFixture{newDeadNode("n", setProvenOff, withRebootMark(0))}, []string{"Fence n"}},
		"rebooting is no proof": {
			fencer, []nodeFixture{newDeadNode("n", setProvenOff, func(m *nodeFixture) { m.details.Proof.StaysOff = false })},
			unproven,
		},
		"proof for an earlier Node": {
			fencer, []nodeFixture{newDeadNode("n", setProvenOff, func(m *nodeFixture) { m.details.Proof.Machine.UID = "old" })},
			unproven,
		},
		"proof for another machine": {
			fencer,
			[]nodeFixture{newDeadNode("n", setProvenOff, func(m *nodeFixture) { m.details.Proof.Machine.ProviderID = "other" })},
			unproven,
		},
		"proof with a fencer error": {
			fencer,
			[]nodeFixture{newDeadNode("n", setProvenOff, func(m *nodeFixture) { m.details.FencerErr = errors.New("timeout") })},
			unproven,
		},
		"proof despite a heartbeat": {fencer, []nodeFixture{newDeadNode("n", setProvenOff, func(m *nodeFixture) {
			m.node.State, m.node.Heartbeat = nodehealth.StateNotReady, nodehealth.HeartbeatCurrent
		})}, unproven},
		"proof for a Node that never joined": {fencer, []nodeFixture{newDeadNode("n", setProvenOff, setNeverJoined)}, []string{"Fence n"}},
		"proof for a new Node": {
			fencer, []nodeFixture{newDeadNode("n", setProvenOff, setNeverJoined, removePods, withDownFor(time.Second))}, nil,
		},
		"complete fence":   {fencer, []nodeFixture{newDeadNode("n", setProvenOff, setFenced, removePods)}, nil},
		"incomplete fence": {fencer, []nodeFixture{newDeadNode("n", setProvenOff, setFenced)}, []string{"Fence n"}},
		"fenced node returns NotReady": {fencer, []nodeFixture{newDeadNode("n", setFenced, func(m *nodeFixture) {
			m.node.State, m.node.Heartbeat, m.node.Renewed = nodehealth.StateNotReady, nodehealth.HeartbeatCurrent, time.Now()
			m.details.Node.Status.Conditions[0].Status = statusNotReady
		})}, []string{"Unfence n"}},

		"a mass outage": {
			none, []nodeFixture{newDeadNode("m", keepStatelessPod), newDeadNode("n", keepStatelessPod)},
			[]string{"node m: MassOutage", "node n: MassOutage"},
		},
		"a zone outage": {none, []nodeFixture{
			newReadyNode("a"), newReadyNode("b"), newReadyNode("c"), newDeadNode("l", keepStatelessPod),
			newDeadNode("m", keepStatelessPod, withZone("z")), newDeadNode("n", keepStatelessPod, withZone("z")),
		}, []string{"EvictStateless l", "node m: MassOutage", "node n: MassOutage"}},
		"mass outage ended recently": {none, []nodeFixture{
			newDeadNode("n", keepStatelessPod, func(m *nodeFixture) { m.details.LastMassOutage = nodetest.Epoch().Add(-59 * time.Second) }),
		}, []string{"node n: GracePeriod"}},
		"three of four proven off": {
			fencer,
			[]nodeFixture{newDeadNode("l", setProvenOff), newDeadNode("m", setProvenOff), newDeadNode("n", setProvenOff)},
			[]string{"Fence l", "Fence m", "Fence n"},
		},
		"proof ends a mass outage": {
			fencer, []nodeFixture{newDeadNode("m", setProvenOff), newDeadNode("n", keepStatelessPod)},
			[]string{"Fence m", "EvictStateless n"},
		},
		"stale empty Nodes are not counted": {
			none,
			[]nodeFixture{newDeadNode("l", day, removePods), newDeadNode("m", day, removePods), newDeadNode("n", keepStatelessPod)},
			[]string{"EvictStateless n"},
		},

		"own node": {power, []nodeFixture{newDeadNode("self", setProvenOff, removePods)}, []string{"node self: OwnNode"}},
		"own node, still running": {
			power, []nodeFixture{newDeadNode("self")},
			[]string{"EvictStateless self", "node self: OwnNode", "node self: NotProvenOff"},
		},
		"the only member": {
			fencer, []nodeFixture{newDeadNode("n", setProvenOff, removePods, addEtcdPod)},
			[]string{"node n: FencingRisksQuorum"},
		},
		"one member of three": {
			fencer,
			[]nodeFixture{
				newReadyNode("a", setControlPlane), newReadyNode("b", setControlPlane),
				newDeadNode("n", setProvenOff, addEtcdPod),
			},
			[]string{"Fence n"},
		},
		"one member of three, and stale Nodes": {fencer, []nodeFixture{
			newReadyNode("a", setControlPlane), newReadyNode("b", setControlPlane),
			newDeadNode("k", day, removePods, addEtcdPod), newDeadNode("l", setNeverJoined, removePods, setControlPlane),
			newDeadNode("n", setProvenOff, addEtcdPod),
		}, []string{"Fence n"}},
		"two nodes of three": {fencer, []nodeFixture{
			newReadyNode("a", setControlPlane), newDeadNode("m", setProvenOff, removePods, addEtcdPod),
			newDeadNode("n", setProvenOff, removePods, addEtcdPod),
		}, []string{"node m: FencingRisksQuorum", "node n: FencingRisksQuorum"}},
		"one member of two, unreachable for a day": {
			fencer,
			[]nodeFixture{newReadyNode("a", setControlPlane), newDeadNode("n", day, setProvenOff, removePods, addEtcdPod)},
			[]string{"node n: FencingRisksQuorum"},
		},
		"one SQL server of two": {
			fencer, []nodeFixture{newReadyNode("a", setControlPlane), newDeadNode("n", setProvenOff, setControlPlane)},
			[]string{"Fence n"},
		},
		"CanLose returns an error": {
			checked,
			[]nodeFixture{newDeadNode("n", setProvenOff, removePods, func(m *nodeFixture) { m.details.QuorumErr = errors.New("no") })},
			[]string{"node n: FencingRisksQuorum"},
		},
		"power off a worker": {
			power, []nodeFixture{newDeadNode("n")}, []string{"EvictStateless n", "PowerOff n", "node n: NotProvenOff"},
		},
		"power off once": {
			power, []nodeFixture{newDeadNode("n", func(m *nodeFixture) { m.details.PoweringOff = true })}, unproven,
		},
		"no power-off for stateless pods": {
			power, []nodeFixture{newDeadNode("n", keepStatelessPod)}, []string{"EvictStateless n"},
		},
		"power off no member without CanLose": {
			power, []nodeFixture{newDeadNode("n", setControlPlane)},
			[]string{"EvictStateless n", "node n: FencingRisksQuorum", "node n: NotProvenOff"},
		},
		"power off one member at a time": {checked,
			[]nodeFixture{
				newReadyNode("a"), newReadyNode("b"), newDeadNode("m", setControlPlane), newDeadNode("n", setControlPlane),
			}, []string{
				"EvictStateless m", "PowerOff m", "EvictStateless n", "node n: FencingRisksQuorum", "node m: NotProvenOff",
				"node n: NotProvenOff",
			}},

		"deletion is opt-in": {fencer, []nodeFixture{newDeadNode("n", day, setProvenOff, setFenced, removePods)}, nil},
		"deletion with proof": {
			deleting, []nodeFixture{newDeadNode("n", day, setProvenOff, setFenced, removePods)}, []string{"DeleteNode n"},
		},
		"no deletion of a k3s server with an etcd member": {
			deleting, []nodeFixture{newDeadNode("n", day, setProvenOff, setFenced, removePods, func(m *nodeFixture) {
				metav1.SetMetaDataAnnotation(&m.details.Node.ObjectMeta, "etcd.k3s.cattle.io/node-name", "n-0123abcd")
			})}, []string{"node n: NodeHasEtcdMember"},
		},
		"deletion too soon": {deleting, []nodeFixture{newDeadNode("n", withDownFor(59*time.Minute), removePods)}, nil},
		"deletion with a skewed clock": {
			deleting,
			[]nodeFixture{newDeadNode("n", day, removePods, func(m *nodeFixture) { m.node.DownFor = 2 * time.Minute })}, nil,
		},
		"deletion of many empty Nodes": {
			deleting, []nodeFixture{newDeadNode("m", day, removePods), newDeadNode("n", day, removePods)},
			[]string{"DeleteNode m", "DeleteNode n"},
		},
		"no deletion of a claim's pod": {deleting, []nodeFixture{newDeadNode("n", day, func(m *nodeFixture) {
			m.details.Pods = []eviction.ClassifiedPod{{Pod: newPod("agent", "DaemonSet", addClaim)}}
		})}, []string{"node n: NotProvenOff"}},
	} {
		t.Run(name, func(t *testing.T) {
			if diff := cmp.Diff(c.expected, summarizePlan(t, c.policy, append(c.nodes, newReadyNode("z"))...)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestJudgeFailover_RequiresProofForStatefulPods(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	policy := eviction.Policy{
		DeleteAfter: time.Minute, Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed, PowerOff: noopHook, Self: "n0"},
	}
	fences := 0
	for range 500 {
		var nodes []nodeFixture
		var forbidden []string
		for i := range 1 + random.IntN(6) {
			name := fmt.Sprint("n", i)
			m := newDeadNode(name, setProvenOff, withDownFor(time.Duration(random.IntN(1e5))*time.Second),
				withZone(fmt.Sprint(random.IntN(2))))
			m.details.Proof.Off, m.details.Proof.StaysOff = random.IntN(3) > 0, random.IntN(3) > 0
			if !m.details.Proof.Off || !m.details.Proof.StaysOff || i == 0 {
				forbidden = append(forbidden, "Fence "+name, "DeleteNode "+name)
			}
			nodes = append(nodes, m, newReadyNode("up"+name))
		}
		for _, got := range summarizePlan(t, policy, nodes...) {
			if slices.Contains(forbidden, got) || got == "PowerOff n0" {
				t.Fatalf("%s, in %+v", got, nodes)
			}
			if got == "Fence n1" {
				fences++
			}
		}
	}
	if fences == 0 {
		t.Error("no node was ever fenced")
	}
}
