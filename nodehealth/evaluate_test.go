package nodehealth_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	statusReady    = corev1.ConditionTrue
	statusNotReady = corev1.ConditionFalse
	statusUnknown  = corev1.ConditionUnknown
)

func afterEpoch(seconds int) time.Time {
	return nodetest.Epoch().Add(time.Duration(seconds) * time.Second)
}

// newWrittenLease returns a Lease with a write time on the apiserver's clock and a renewTime on the node's clock.
func newWrittenLease(node string, written, renewed time.Time) *coordinationv1.Lease {
	lease := nodetest.NewLease(node, renewed)
	lease.ManagedFields = []metav1.ManagedFieldsEntry{
		{Time: &metav1.Time{Time: written}, FieldsV1: metav1.NewFieldsV1(`{"f:spec":{"f:renewTime":{}}}`)},
	}
	return lease
}

func TestJudge_NodeStates(t *testing.T) {
	current := newWrittenLease("n", afterEpoch(600), afterEpoch(600))
	for name, c := range map[string]struct {
		node    *corev1.Node
		lease   *coordinationv1.Lease
		status  string
		reasons []string
	}{
		"ready": {nodetest.NewNode("n", statusReady), current, "Ready", nil},
		"clock hours behind": {
			nodetest.NewNode("n", statusReady), newWrittenLease("n", afterEpoch(595), afterEpoch(-9000)), "Ready", nil,
		},
		"no write time, old renewal": {nodetest.NewNode("n", statusReady), nodetest.NewLease("n", afterEpoch(-9000)), "Ready", nil},
		"no Lease":                   {nodetest.NewNode("n", statusReady), nil, "Ready", nil},
		"overdue, clock ahead": {
			nodetest.NewNode("n", statusReady), newWrittenLease("n", afterEpoch(500), afterEpoch(9000)),
			"Ready,HeartbeatOverdue", []string{"node n: HeartbeatOverdue"},
		},
		"not ready": {nodetest.NewNode("n", statusNotReady), current, "NotReady", []string{"node n: NodeNotReady"}},
		"unreachable": {
			nodetest.NewNode("n", statusUnknown), newWrittenLease("n", afterEpoch(-50), afterEpoch(9000)), "Unreachable",
			[]string{"node n: NodeUnreachable"},
		},
		"Lease renewed again": {nodetest.NewNode("n", statusUnknown), current, "Returning", []string{"node n: NodeReturning"}},
		"Lease renewed once": {
			nodetest.NewNode("n", statusUnknown), newWrittenLease("n", afterEpoch(5), afterEpoch(5)), "Unreachable",
			[]string{"node n: NodeUnreachable"},
		},
		"no conditions": {
			nodetest.Modify(nodetest.NewNode("n", statusReady), func(n *corev1.Node) { n.Status.Conditions = nil }), nil,
			"NeverJoined", []string{"node n: NodeNeverJoined"},
		},
		"never updated": {
			nodetest.Modify(nodetest.NewNode("n", statusUnknown), func(n *corev1.Node) {
				n.Status.Conditions[0].Reason = "NodeStatusNeverUpdated"
			}),
			nil, "NeverJoined", []string{"node n: NodeNeverJoined"},
		},
		"cordoned and under pressure": {
			nodetest.Modify(nodetest.NewNode("n", statusReady), func(n *corev1.Node) {
				n.Spec.Unschedulable = true
				n.Status.Conditions = append(n.Status.Conditions,
					corev1.NodeCondition{Type: corev1.NodeDiskPressure, Status: corev1.ConditionTrue}, corev1.NodeCondition{
						Type: corev1.NodeMemoryPressure, Status: corev1.ConditionFalse,
					})
			}),
			current, "Ready,DiskPressure,Cordoned", []string{"node n: NodeCordoned", "node n: NodeUnderPressure"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			report := nodehealth.Judge(nodehealth.Observation{
				Time:   afterEpoch(-86400), // The caller's clock is wrong too.
				Nodes:  []*corev1.Node{nodetest.NewNode("peer", statusReady), nil, c.node},
				Leases: []*coordinationv1.Lease{newWrittenLease("peer", afterEpoch(600), afterEpoch(600)), c.lease},
			})
			if n, _ := report.Node("n"); n.Status() != c.status || !n.Since.Equal(afterEpoch(0)) || n.Evidence == "" {
				t.Errorf("got %s since %v on %q, expected %s since the epoch", n.Status(), n.Since, n.Evidence, c.status)
			}
			if diff := cmp.Diff(c.reasons, nodetest.SummarizeFindings(report.Findings())); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func collectCauses(report nodehealth.Report) map[string][]upgrade.Reason {
	got := map[string][]upgrade.Reason{}
	for _, pod := range report.Stranded {
		for _, c := range pod.Causes {
			got[pod.Name] = append(got[pod.Name], c.Reason)
		}
	}
	return got
}

func TestJudge_StrandedPodCauses(t *testing.T) {
	dead := nodetest.NewNode("dead", statusUnknown)
	dead.Spec.Taints = []corev1.Taint{
		{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoExecute, TimeAdded: &metav1.Time{Time: afterEpoch(0)}},
	}
	pod := func(name, kind string, change func(*corev1.Pod)) *corev1.Pod {
		return nodetest.Modify(nodetest.NewPod(name, "dead", kind), change)
	}
	report := nodehealth.Judge(nodehealth.Observation{
		Time: afterEpoch(100),
		Nodes: []*corev1.Node{
			nodetest.NewNode("a", statusReady), nodetest.NewNode("b", statusReady), dead,
			nodetest.NewNode("untainted", statusNotReady),
		},
		Pods: []*corev1.Pod{
			nil, nodetest.NewPod("fine", "a", "ReplicaSet"), nodetest.NewPod("next", "untainted", "ReplicaSet"),
			nodetest.NewPod("web", "dead", "ReplicaSet"), nodetest.NewPod("agent", "dead", "DaemonSet"),
			pod("done", "Job", func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }),
			pod("static", "", func(p *corev1.Pod) { p.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "x"} }),
			pod("expired", "ReplicaSet", func(p *corev1.Pod) { p.Spec.Tolerations[1].TolerationSeconds = new(int64(10)) }),
			pod("forever", "ReplicaSet", func(p *corev1.Pod) {
				p.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
			}),
			pod("db-0", "StatefulSet", func(p *corev1.Pod) {
				p.DeletionTimestamp, p.Spec.Volumes = &metav1.Time{}, []corev1.Volume{
					nodetest.NewClaimVolume("data"), nodetest.NewClaimVolume("unattached"),
				}
			}),
		},
		Claims: []*corev1.PersistentVolumeClaim{
			{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "data"}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: "pv"}},
		},
		Attachments: []*storagev1.VolumeAttachment{
			{
				Spec: storagev1.VolumeAttachmentSpec{
					NodeName: "dead", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new("pv")},
				},
			},
		},
	})
	expected := map[string][]upgrade.Reason{
		"next": {nodehealth.ReasonEvictionPending}, "expired": {nodehealth.ReasonEvictionPending},
		"web": {nodehealth.ReasonTolerated}, "forever": {nodehealth.ReasonTolerated},
		"agent": {nodehealth.ReasonDaemonSetPod}, "static": {nodehealth.ReasonMirrorPod},
		"db-0": {nodehealth.ReasonTerminationUnconfirmed, nodehealth.ReasonStatefulSetPod, nodehealth.ReasonVolumeAttached},
	}
	if diff := cmp.Diff(expected, collectCauses(report)); diff != "" {
		t.Error(diff)
	}
}

func TestJudge_EvictionPaused(t *testing.T) {
	for name, c := range map[string]struct {
		up, down, excluded, elsewhere int
		paused                        bool
	}{
		"one of two":                  {up: 1, down: 1},
		"two of three":                {up: 1, down: 2},
		"three of four":               {up: 1, down: 3, paused: true},
		"three of six":                {up: 3, down: 3},
		"all":                         {down: 1, paused: true},
		"all except an excluded node": {down: 2, excluded: 1, paused: true},
		"a whole zone, with another healthy zone":   {down: 4, elsewhere: 1},
		"most of a zone, with another healthy zone": {up: 1, down: 3, elsewhere: 9, paused: true},
		"most of a large zone":                      {up: 11, down: 40},
	} {
		t.Run(name, func(t *testing.T) {
			o := nodehealth.Observation{Pods: []*corev1.Pod{nodetest.NewPod("web", "down-0", "ReplicaSet")}}
			add := func(prefix string, count int, status corev1.ConditionStatus, label string) {
				for i := range count {
					o.Nodes = append(o.Nodes,
						nodetest.Modify(nodetest.NewNode(fmt.Sprint(prefix, i), status), func(n *corev1.Node) { n.Labels[label] = "x" }))
				}
			}
			add("up-", c.up, statusReady, "plain")
			add("down-", c.down, statusUnknown, "plain")
			add("excluded-", c.excluded, statusReady, "node.kubernetes.io/exclude-disruption")
			add("elsewhere-", c.elsewhere, statusReady, corev1.LabelTopologyZone)
			report := nodehealth.Judge(o)
			cause, finding := collectCauses(report)["web"][0], report.Findings().Has(nodehealth.ReasonEvictionPaused)
			if (cause == nodehealth.ReasonEvictionPaused) != c.paused || finding != c.paused {
				t.Errorf("the cause is %s and the finding %t, expected paused %t", cause, finding, c.paused)
			}
		})
	}
}

func newObservation(nodes, podsPerNode, downEvery int) nodehealth.Observation {
	o := nodehealth.Observation{Time: afterEpoch(100)}
	for i := range nodes {
		node := nodetest.NewNode(fmt.Sprintf("node-%d", i), statusReady)
		if i%downEvery == 0 {
			node.Status.Conditions[0].Status = statusUnknown
		}
		node.Labels[corev1.LabelTopologyZone] = fmt.Sprint(i % 3)
		o.Nodes, o.Leases = append(o.Nodes, node), append(o.Leases, newWrittenLease(node.Name, afterEpoch(0), afterEpoch(0)))
		for j := range podsPerNode {
			o.Pods = append(o.Pods, nodetest.NewPod(fmt.Sprintf("pod-%d-%d", j, i), node.Name, "ReplicaSet"))
		}
	}
	return o
}

func TestJudge_IgnoresInputOrder(t *testing.T) {
	o, random := newObservation(30, 4, 2), rand.New(rand.NewPCG(1, 2))
	expected := nodehealth.Judge(o)
	for range 10 {
		random.Shuffle(len(o.Nodes), func(i, j int) { o.Nodes[i], o.Nodes[j] = o.Nodes[j], o.Nodes[i] })
		random.Shuffle(len(o.Pods), func(i, j int) { o.Pods[i], o.Pods[j] = o.Pods[j], o.Pods[i] })
		if diff := cmp.Diff(expected, nodehealth.Judge(o)); diff != "" {
			t.Fatal(diff)
		}
	}
}

// BenchmarkJudge evaluates 30 pods per node, with 1% and with all of the nodes down.
func BenchmarkJudge(b *testing.B) {
	for _, nodes := range []int{500, 5000} {
		for _, downEvery := range []int{100, 1} {
			b.Run(fmt.Sprintf("nodes=%d/down=%d", nodes, nodes/downEvery), func(b *testing.B) {
				o := newObservation(nodes, 30, downEvery)
				for b.Loop() {
					if report := nodehealth.Judge(o); len(report.Stranded) != 30*nodes/downEvery || report.Findings().Healthy() {
						b.Fatalf("%d pods are stranded", len(report.Stranded))
					}
				}
			})
		}
	}
}
