package nodes

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
)

// BenchmarkReport compares examples/nodes with kubectl on 5,000 Nodes and 50,000
// Pods. With 50 nodes down, the report must read every pod too.
func BenchmarkReport(b *testing.B) {
	const nodes, podsEach, downEvery = 5000, 10, 100
	server, _ := startPopulated(b, nodes, podsEach, func(i int) bool { return i%downEvery == 0 })

	measure := func(path string, code int, args ...string) (p process, durations time.Duration, mebibytes float64) {
		durations = measureDuration(func() {
			p = example{path, server.Kubeconfig}.start(b, args...)
			if err := p.cmd.Wait(); p.cmd.ProcessState.ExitCode() != code {
				b.Fatalf("%s: %v", path, err)
			}
		})
		// On Linux this is at least the peak of the process that started it.
		return p, durations, float64(p.cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) / 1024
	}
	ours, ourTime, ourMemory := measure(testbin.Example(b, "nodes"), 1, "--json")
	_, theirTime, theirMemory := measure(lab.Binary(b, lab.New, "kubectl"), 0, "get", "nodes,pods", "-A", "-o", "json")

	var report nodehealth.Report
	testutil.NoError(b, json.Unmarshal([]byte(ours.readOutput()), &report))
	if len(report.Nodes) != nodes || len(report.Stranded) != nodes/downEvery*podsEach {
		b.Errorf("the report has %d nodes and %d stranded pods", len(report.Nodes), len(report.Stranded))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(theirTime.Seconds(), "kubectl-s")
	b.ReportMetric(ourTime.Seconds(), "quorate-s")
	b.ReportMetric(theirMemory, "kubectl-MiB")
	b.ReportMetric(ourMemory, "quorate-MiB")
}

// etcdStore writes objects directly into etcd, which is much faster than creating them through the apiserver.
type etcdStore struct {
	client *clientv3.Client
	codec  runtime.Encoder
}

func openStore(tb testing.TB, etcd []string) etcdStore {
	tb.Helper()
	client, err := clientv3.New(clientv3.Config{Endpoints: etcd})
	testutil.NoError(tb, err)
	tb.Cleanup(func() { client.Close() })
	return etcdStore{client, scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme),
		schema.GroupVersions{corev1.SchemeGroupVersion, coordinationv1.SchemeGroupVersion, appsv1.SchemeGroupVersion})}
}

// put writes objects by their keys below /registry.
func (s etcdStore) put(tb testing.TB, objects map[string]runtime.Object) {
	tb.Helper()
	var ops []clientv3.Op
	for key, object := range objects {
		data, err := runtime.Encode(s.codec, object)
		testutil.NoError(tb, err)
		ops = append(ops, clientv3.OpPut("/registry/"+key, string(data)))
	}
	for batch := range slices.Chunk(ops, 128) {
		_, err := s.client.Txn(tb.Context()).Then(batch...).Commit()
		testutil.NoError(tb, err)
	}
}

// newNodeObjects returns a node, its Lease and its pods, which need no kubelet to be removed.
func newNodeObjects(node *corev1.Node, pods int) map[string]runtime.Object {
	lease := nodetest.NewLease(node.Name, nodetest.Epoch())
	lease.UID = "lease-" + node.UID
	objects := map[string]runtime.Object{"minions/" + node.Name: node, "leases/kube-node-lease/" + node.Name: lease}
	for i := range pods {
		pod := nodetest.NewPod(fmt.Sprintf("pod-%d-%s", i, node.Name), node.Name, "ReplicaSet")
		pod.Spec.TerminationGracePeriodSeconds = new(int64)
		objects["pods/default/"+pod.Name] = pod
	}
	return objects
}

func (s etcdStore) populate(tb testing.TB, nodes, podsPerNode int, down func(i int) bool) {
	tb.Helper()
	for i := range nodes {
		node := nodetest.NewNode(fmt.Sprint("node-", i), corev1.ConditionTrue)
		if down(i) {
			node.Status.Conditions[0].Status = corev1.ConditionUnknown
		}
		s.put(tb, newNodeObjects(node, podsPerNode))
	}
}

// startPopulated starts an apiserver whose etcd already holds the nodes and their pods.
func startPopulated(tb testing.TB, nodes, podsPerNode int, down func(i int) bool) (*lab.APIServer, etcdStore) {
	tb.Helper()
	server := lab.StartAPIServer(tb, lab.APIServerOptions{})
	server.Stop()
	s := openStore(tb, server.EtcdServers)
	s.populate(tb, nodes, podsPerNode, down)
	server.Restart(tb, lab.New)
	lab.WaitUntil(tb, "the apiserver's cache", func(ctx context.Context) error {
		_, err := server.Client().CoreV1().Pods("").List(ctx, metav1.ListOptions{
			ResourceVersion: "0", FieldSelector: "spec.nodeName=node-1",
		})
		return err
	})
	return server, s
}
