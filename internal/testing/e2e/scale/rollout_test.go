package scale

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// cpuUnit is the only cost that depends on the machine's load.
const cpuUnit = "cpu-s"

// readCosts returns the counters by unit. CPU time and allocations include the simulated machines, and not the servers.
func (c *cluster) readCosts(tb testing.TB) map[string]float64 {
	var usage syscall.Rusage
	testutil.NoError(tb, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return map[string]float64{
		cpuUnit: time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds(), "allocated-MiB": float64(memory.TotalAlloc) / (1 << 20),
		"requests":    float64(c.requestCount.Load()),
		"written-KiB": float64(c.writtenBytes.Load()) / 1024, "read-KiB": float64(c.readBytes.Load()) / 1024,
	}
}

func (c *cluster) measureRun(tb testing.TB, p upgrade.Pipeline) map[string]float64 {
	before := c.readCosts(tb)
	testutil.NoError(tb, p.Run(tb.Context()))
	costs := c.readCosts(tb)
	for unit := range costs {
		costs[unit] -= before[unit]
	}
	return costs
}

func (c *cluster) measureRollout(tb testing.TB, batchSize int) map[string]float64 {
	c.MaxUnavailable = batchSize
	costs := c.measureRun(tb, c.newPipeline(tb))
	c.checkUpgraded(tb)
	return costs
}

// measurePreflight runs the first step, which must pass at its first attempt.
func (c *cluster) measurePreflight(tb testing.TB) map[string]float64 {
	return c.measureRun(tb, upgrade.Pipeline{Steps: c.Steps()[:1], OnEvent: func(e upgrade.Event) {
		if e.Kind == upgrade.EventWaiting {
			tb.Fatalf("%.2000s", e)
		}
	}})
}

// The tests do not run in parallel, because allocations are counted for the process.
func TestCluster_CostIsLinear(t *testing.T) {
	const batchSize, maxRatio = 25, 12
	costs := map[int]map[string]float64{}
	for _, workerCount := range []int{50, 500} {
		if !t.Run(fmt.Sprint(workerCount, " workers"), func(t *testing.T) {
			c := startCluster(t, workerCount, unlimitedQPS)
			costs[workerCount] = c.measureRollout(t, batchSize)
			// A list for each batch would make 24. A watch that misses its bookmark on a loaded machine adds one.
			if t.Logf("%d lists of Nodes", c.nodeListCount.Load()); c.nodeListCount.Load() > 15 {
				t.Error("expected at most 15 lists of Nodes, not one for each batch")
			}
		}) {
			return
		}
	}
	for unit, large := range costs[500] {
		small := costs[50][unit]
		t.Logf("%s: %.1f and %.1f, ratio %.1f", unit, small, large, large/small)
		if unit != cpuUnit && large > maxRatio*small {
			t.Errorf("%s: ten times the workers cost more than %d times as much", unit, maxRatio)
		}
	}
}

func TestCluster_PreflightWithDefaultClient(t *testing.T) {
	const workerCount = 200
	if requestCount := startCluster(t, workerCount, defaultQPS).measurePreflight(t)["requests"]; requestCount > 10 {
		t.Errorf("the preflight of %d workers sent %v requests, expected no more than one burst of 10", workerCount, requestCount)
	}
}

// The cluster is large enough that the rollout learns of the unready node from a watch.
func TestCluster_BatchWaitsForOtherNodesAndRunsHooksConcurrently(t *testing.T) {
	c := startCluster(t, 120, unlimitedQPS)
	c.MaxUnavailable = 60
	canary, last := c.Workers[0].Name, c.Workers[119].Name
	c.Gate = func(ctx context.Context, nodes []string) (upgrade.Findings, error) {
		if nodes[0] != canary {
			return nil, nil
		}
		return nil, c.postStatus(ctx, last, lab.Old, corev1.ConditionFalse)
	}
	var hookCount atomic.Int32
	install, twoHooksRun := c.InstallKubelet, make(chan struct{})
	c.InstallKubelet = func(ctx context.Context, m kubeadm.Machine) error {
		if m.Name != canary {
			if hookCount.Add(1) == 2 {
				close(twoHooksRun)
			}
			select {
			case <-twoHooksRun:
			case <-time.After(2 * time.Minute):
				return fmt.Errorf("no other hook ran concurrently with that of %s", m.Name)
			}
		}
		return install(ctx, m)
	}
	p, hasWaited := c.newPipeline(t), false
	p.OnEvent = func(e upgrade.Event) {
		if e.Reason == kubeadm.ReasonPeerDown && e.Message == "not Ready: "+last && hookCount.Load() == 0 {
			hasWaited = true
			testutil.NoError(t, c.postStatus(t.Context(), last, lab.Old, corev1.ConditionTrue))
		}
	}
	testutil.NoError(t, p.Run(t.Context()))
	c.checkUpgraded(t)
	if !hasWaited {
		t.Errorf("the batch did not wait for %s", last)
	}
}

func TestCluster_FailedHookLeavesOnlyItsNodeCordoned(t *testing.T) {
	c := startCluster(t, 4, unlimitedQPS)
	c.MaxUnavailable = 3
	install, failingNode := c.InstallKubelet, c.Workers[2].Name
	c.InstallKubelet = func(ctx context.Context, m kubeadm.Machine) error {
		if m.Name == failingNode {
			return errors.New("no such package")
		}
		return install(ctx, m)
	}
	if err := c.newPipeline(t).Run(t.Context()); !errors.Is(err, kubeadm.ReasonHookFailed) {
		t.Fatalf("Run = %v, expected the hook's failure", err)
	}
	_, err := kubeutil.ForEachNode(t.Context(), c.admin, func(node *corev1.Node) {
		if node.Spec.Unschedulable != (node.Name == failingNode) {
			t.Errorf("node %s: unschedulable is %t", node.Name, node.Spec.Unschedulable)
		}
	})
	testutil.NoError(t, err)

	c.InstallKubelet = install
	p := c.newPipeline(t)
	testutil.NoError(t, p.ClearEnded(t.Context()))
	testutil.NoError(t, p.Run(t.Context()))
	c.checkNodes(t)
}

func TestCluster_BatchSurvivesCrashes(t *testing.T) {
	c := startCluster(t, 3, unlimitedQPS)
	c.MaxUnavailable = 2
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step { return c.newPipeline(t).Steps },
		Done:  func(t *testing.T) { c.checkNodes(t) },
	})
}

func reportCosts(b *testing.B, costs map[string]float64) {
	for unit, value := range costs {
		b.ReportMetric(value, unit)
	}
}

// BenchmarkRollout disables the rate limit for large clusters, where the default of 5 requests a second takes hours.
func BenchmarkRollout(b *testing.B) {
	for _, c := range []struct {
		workerCount, batchSize int
		qps                    float32
	}{{500, 100, unlimitedQPS}, {5000, 100, unlimitedQPS}, {201, 200, defaultQPS}} {
		b.Run(fmt.Sprintf("workers=%d/batch=%d/limited=%t", c.workerCount, c.batchSize, c.qps == defaultQPS), func(b *testing.B) {
			reportCosts(b, startCluster(b, c.workerCount, c.qps).measureRollout(b, c.batchSize))
		})
	}
}

func BenchmarkPreflight(b *testing.B) {
	for _, workerCount := range []int{500, 5000} {
		b.Run(fmt.Sprint("workers=", workerCount), func(b *testing.B) {
			reportCosts(b, startCluster(b, workerCount, defaultQPS).measurePreflight(b))
		})
	}
}
