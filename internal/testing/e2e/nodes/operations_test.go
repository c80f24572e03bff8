package nodes

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// BenchmarkOperations times the library's own share of each operation: the
// apiserver is real, but pods stop at once and the client has no rate limit.
// The other nodes have ten pods each, and the target node has a ReplicaSet for each pod.
func BenchmarkOperations(b *testing.B) {
	for _, size := range []struct{ nodes, pods int }{{100, 30}, {1000, 300}} {
		b.Run(fmt.Sprintf("nodes=%d,pods=%d", size.nodes, size.pods), func(b *testing.B) {
			server, store := startPopulated(b, size.nodes, 10, func(int) bool { return false })
			o := &operations{
				api: api{server.Client(), server.RESTConfig()}, store: store, podCount: size.pods,
				kubeconfig: server.Kubeconfig,
			}
			config := server.RESTConfig()
			config.Wrap(o.requests.Wrap)
			o.client = kubernetes.NewForConfigOrDie(config)
			o.benchmarkObservations(b)
			o.benchmarkExamples(b, server)
			for _, via := range measure.Interfaces {
				o.benchmarkSteps(b, via)
			}
		})
	}
}

type operations struct {
	api
	store                 etcdStore
	kubeconfig            string
	client                kubernetes.Interface
	requests              measure.Transport
	podCount, targetCount int
}

// addTarget creates a node with pods, and returns it as a target.
func (o *operations) addTarget(b *testing.B, ready corev1.ConditionStatus) eviction.Target {
	o.targetCount++
	node := nodetest.NewNode(fmt.Sprint("subject-", o.targetCount), ready)
	objects := newNodeObjects(node, o.podCount)
	for i := range o.podCount {
		rs := &appsv1.ReplicaSet{ObjectMeta: newObjectMeta(fmt.Sprintf("pod-%d-%s", i, node.Name))}
		rs.UID = nodetest.NewOwnerReferences("ReplicaSet", rs.Name)[0].UID
		objects["replicasets/default/"+rs.Name] = rs
	}
	o.store.put(b, objects)
	lab.WaitUntil(b, "the apiserver's cache", func(ctx context.Context) error { return o.checkPodCount(ctx, node.Name, o.podCount) })
	return eviction.Target{Node: node.Name, Heartbeat: nodetest.Epoch()}
}

func (o *operations) checkPodCount(ctx context.Context, node string, expected int) error {
	pods, _, err := kubeutil.ListPods(ctx, o, node)
	if err == nil && len(pods) != expected {
		return fmt.Errorf("node %s has %d pods, expected %d", node, len(pods), expected)
	}
	return err
}

func (o *operations) expectPodCount(b *testing.B, node string, expected int) {
	testutil.NoError(b, o.checkPodCount(b.Context(), node, expected))
}

// postHeartbeat simulates a kubelet that returns.
func (o *operations) postHeartbeat(ctx context.Context, node string) error {
	now := time.Now().UTC().Format(metav1.RFC3339Micro)
	_, err := o.CoordinationV1().Leases(corev1.NamespaceNodeLease).Patch(ctx, node, types.MergePatchType,
		fmt.Appendf(nil, `{"spec": {"renewTime": %q}}`, now), metav1.PatchOptions{})
	if err == nil {
		_, err = o.CoreV1().Nodes().PatchStatus(ctx, node,
			fmt.Appendf(nil, `{"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": %q}]}}`, now))
	}
	return err
}

func (o *operations) benchmarkObservations(b *testing.B) {
	call := func(name string, f func(context.Context) error) {
		b.Run(name, func(b *testing.B) { measure.Call(b, o.requests.Load, f) })
	}
	failover := eviction.Failover{Client: o.client, Policy: eviction.Policy{Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed}}}
	reconcile := func(ctx context.Context) error {
		_, err := failover.Reconcile(ctx)
		return err
	}
	call("Reconcile/healthy", reconcile)
	dead := o.addTarget(b, corev1.ConditionUnknown).Node
	call("Observe", func(ctx context.Context) error {
		observation, err := nodehealth.Observe(ctx, o.client, nodehealth.Options{})
		if err == nil && len(nodehealth.Judge(observation).Stranded) != o.podCount {
			return fmt.Errorf("observed %d pods", len(observation.Pods))
		}
		return err
	})
	call("ObserveDrain", func(ctx context.Context) error {
		_, err := eviction.ObserveDrain(ctx, o.client, dead, eviction.DrainOptions{})
		return err
	})
	b.Run("Reconcile/fence", func(b *testing.B) {
		measure.Call(b, o.requests.Load, reconcile)
		o.expectPodCount(b, dead, 0)
	})
	testutil.NoError(b, o.CoreV1().Nodes().Delete(b.Context(), dead, metav1.DeleteOptions{}))
}

func (o *operations) benchmarkExamples(b *testing.B, server *lab.APIServer) {
	run := func(name, program string, args ...string) {
		cmd := exec.CommandContext(b.Context(), testbin.Example(b, program), args...)
		cmd.Env = append(os.Environ(), "KUBECONFIG="+o.kubeconfig)
		b.Run(name+"/example", func(b *testing.B) { measure.Command(b, server.Requests(b), cmd) })
	}
	run("Observe", "nodes")
	node := o.addTarget(b, corev1.ConditionTrue).Node
	run("Drain", "drain", node)
	run("Uncordon", "drain", "--uncordon", node)

	failover := example{testbin.Example(b, "failover"), o.kubeconfig}
	b.Run("Fence/example", func(b *testing.B) {
		dead := o.addTarget(b, corev1.ConditionUnknown).Node
		var p process
		measure.Call(b, server.Requests(b), func(context.Context) error {
			p = failover.start(b, "--is-off", "true")
			for limit := time.Now().Add(time.Minute); !strings.Contains(p.readOutput(), "is fenced") && time.Now().Before(limit); {
				time.Sleep(5 * time.Millisecond)
			}
			return nil
		})
		b.ReportMetric(float64(measure.ReadPeakRSS(p.cmd.Process.Pid))/(1<<20), "peak-MiB")
		p.stop(b)
		o.expectPodCount(b, dead, 0)
	})
}

func (o *operations) benchmarkSteps(b *testing.B, via measure.Interface) {
	step := func(name, node string, podsLeft int, steps ...upgrade.Step) {
		b.Run(name+"/"+via.Name, func(b *testing.B) {
			via.Measure(b, o.requests.Load, steps...)
			o.expectPodCount(b, node, podsLeft)
		})
	}
	c, off := o.client, false
	fencing := eviction.Fencing{
		Self: "elsewhere",
		IsOff: func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
			return eviction.Proof{Machine: m, Off: off, StaysOff: true}, nil
		},
		PowerOff: func(context.Context, eviction.Machine) error {
			off = true
			return nil
		},
	}
	node := o.addTarget(b, corev1.ConditionTrue).Node
	step("Drain", node, 0, eviction.Drain{Client: c, Node: node, Owner: "bench"})
	step("Uncordon", node, 0, eviction.Uncordon{Client: c, Node: node, Owner: "bench"})
	b.Run("WaitReady/"+via.Name, func(b *testing.B) { // The heartbeat is sent after 200 ms.
		defer time.AfterFunc(200*time.Millisecond, func() {
			if err := o.postHeartbeat(b.Context(), node); err != nil {
				b.Error(err)
			}
		}).Stop()
		via.Measure(b, o.requests.Load, nodehealth.WaitReady{Client: c, Node: node, TimeLimit: 20 * time.Second})
	})

	dead := o.addTarget(b, corev1.ConditionUnknown)
	step("EvictStateless", dead.Node, 0, eviction.EvictStateless{Client: c, Target: dead})
	dead = o.addTarget(b, corev1.ConditionUnknown)
	step("PowerOff", dead.Node, o.podCount, eviction.PowerOff{Client: c, Target: dead, Fencing: fencing})
	off = true
	step("Fence", dead.Node, 0, eviction.Fence{Client: c, Target: dead, Fencing: fencing})
	testutil.NoError(b, o.postHeartbeat(b.Context(), dead.Node))
	step("Unfence", dead.Node, 0, eviction.Unfence{Client: c, Node: dead.Node})
	dead = o.addTarget(b, corev1.ConditionUnknown)
	step("DeleteNode", dead.Node, 0, eviction.DeleteNode{Client: c, Target: dead, Fencing: fencing})
}
