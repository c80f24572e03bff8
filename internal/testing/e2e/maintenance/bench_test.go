package maintenance_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/apiload"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// BenchmarkRenewal counts the failed requests during a renewal on one node, and during the documented procedure.
func BenchmarkRenewal(b *testing.B) {
	f := newFixture(b, lab.Options{})
	n := f.Node("cp1")
	testutil.Must(buildExample())
	measure := func(renew func(*testing.B)) func(*testing.B) {
		return func(b *testing.B) {
			failureCount := 0
			for b.Loop() {
				b.StopTimer()
				load := apiload.Start(b, f.Cluster, apiload.Options{Node: n})
				b.StartTimer()
				renew(b)
				b.StopTimer()
				failureCount += load.Stop(b).CountFailures()
				b.StartTimer()
			}
			b.ReportMetric(float64(failureCount)/float64(b.N), "failed-requests/op")
		}
	}
	b.Run("maintain", measure(func(b *testing.B) { f.run(b, 0, "renew-certs") }))
	b.Run("kubeadm", measure(func(b *testing.B) {
		// The manual waits 20 seconds between the two moves. This waits only until the processes have exited.
		n.Run(b, "sh", "-ec", "kubeadm certs renew all; mkdir -p /var/tmp/moved; mv /etc/kubernetes/manifests/* /var/tmp/moved")
		lab.WaitUntil(b, "the static pods to stop", func(context.Context) error {
			if running := f.listContainers(b, "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"); len(running) > 0 {
				return fmt.Errorf("%d are running", len(running))
			}
			return nil
		})
		n.Run(b, "sh", "-ec", "mv /var/tmp/moved/* /etc/kubernetes/manifests")
		f.readClusterConfiguration(b)
	}))
}

// BenchmarkRebootGap measures the time from a node's return to the cordon of the next. A node has returned when it is
// Ready with a new boot ID, and its apiserver, if it has one, passes /readyz.
func BenchmarkRebootGap(b *testing.B) {
	f := newFixture(b, lab.Options{ControlPlanes: 3, Workers: 2})
	f.useInventory(b, f.Workers()...)
	f.enableReboots(b)
	testutil.Must(buildExample())
	var gaps []time.Duration
	for b.Loop() {
		ctx, cancel := context.WithCancel(b.Context())
		var observer sync.WaitGroup
		observer.Go(func() { gaps = append(gaps, f.observeGaps(ctx)...) })
		f.run(b, 0, "reboot")
		cancel()
		observer.Wait()
	}
	if expected := b.N * (len(f.Nodes()) - 1); len(gaps) != expected {
		b.Fatalf("observed the gaps %v, expected %d", gaps, expected)
	}
	b.Log(gaps)
	b.ReportMetric(slices.Max(gaps).Seconds(), "max-gap-s")
}

// observeGaps polls the Nodes until ctx ends.
func (f *fixture) observeGaps(ctx context.Context) (gaps []time.Duration) {
	client, bootIDs, wasCordoned := f.Client(), map[string]string{}, map[string]bool{}
	var returned time.Time
	for syncutil.Sleep(ctx, 100*time.Millisecond) == nil {
		nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
		if err != nil {
			continue
		}
		for _, node := range nodes.Items {
			if bootID := node.Status.NodeInfo.BootID; bootID != bootIDs[node.Name] && f.isServing(ctx, &node) {
				if bootIDs[node.Name] != "" {
					returned = time.Now()
				}
				bootIDs[node.Name] = bootID
			}
		}
		for _, node := range nodes.Items {
			if node.Spec.Unschedulable && !wasCordoned[node.Name] {
				if wasCordoned[node.Name] = true; !returned.IsZero() {
					gaps, returned = append(gaps, time.Since(returned)), time.Time{}
				}
			}
		}
	}
	return gaps
}

// isServing reports whether the node is Ready, and its apiserver, if it has one, passes /readyz.
func (f *fixture) isServing(ctx context.Context, node *corev1.Node) bool {
	isReady := kubeutil.ReadyCondition(node).Status == corev1.ConditionTrue
	if _, isControlPlane := node.Labels[kubeutil.ControlPlaneLabel]; !isReady || !isControlPlane {
		return isReady
	}
	return checkAPIServer(ctx, f.Node(node.Name)) == nil
}
