package recovery_test

import (
	"context"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
)

// BenchmarkRecover_LostQuorum powers off two of three nodes and starts the example at once, over SSH. It reports the
// time from the power-off until the survivor's apiserver accepts a write, and until the example exits.
func BenchmarkRecover_LostQuorum(b *testing.B) {
	var writeSeconds, totalSeconds float64
	for b.Loop() {
		c := lab.Start(b, lab.Options{ControlPlanes: 3, Releases: []string{lab.Old}, ClusterConfiguration: ecdsaKeysConfig})
		c.WaitSystemPods(b)
		o, survivor := newRemoteOperator(b, c), c.Node("cp1")
		createMarker(b, survivor, "acknowledged")
		c.Node("cp2").PowerOff(b)
		c.Node("cp3").PowerOff(b)
		start := time.Now()
		var writer sync.WaitGroup
		writer.Go(func() { writeSeconds += waitForWrite(b.Context(), survivor).Sub(start).Seconds() })
		o.run(b, "--survivor --fenced cp2,cp3")
		totalSeconds += time.Since(start).Seconds()
		writer.Wait()
		expectMarkers(b, survivor, map[string]bool{"acknowledged": true})
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(writeSeconds/float64(b.N), "first-write-s")
	b.ReportMetric(totalSeconds/float64(b.N), "total-s")
}

// waitForWrite returns the time at which n's apiserver first acknowledges a write, or at which ctx ends.
func waitForWrite(ctx context.Context, n *lab.Node) time.Time {
	marker := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}
	for ctx.Err() == nil {
		writeCtx, cancel := context.WithTimeout(ctx, time.Second)
		_, err := newClient(n).CoreV1().ConfigMaps("default").Create(writeCtx, marker, metav1.CreateOptions{})
		if cancel(); err == nil {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	return time.Now()
}
