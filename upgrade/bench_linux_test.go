package upgrade_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// readUsage returns the process's CPU time and the bytes that it has written.
func readUsage(b *testing.B) (cpuTime time.Duration, writtenBytes int) {
	var usage syscall.Rusage
	counters, err := os.ReadFile("/proc/self/io")
	if _, value, _ := strings.Cut(string(counters), "wchar:"); err == nil {
		_, err = fmt.Sscan(value, &writtenBytes)
	}
	if err == nil {
		err = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	}
	if err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), writtenBytes
}

// BenchmarkOperationsRunner measures the runner's overhead with a file journal. Each step has one empty action.
func BenchmarkOperationsRunner(b *testing.B) {
	runBenchmark := func(name string, usesTick bool, steps ...upgrade.Step) {
		b.Run(name, func(b *testing.B) {
			p := upgrade.Pipeline{Journal: upgrade.FileJournal(filepath.Join(b.TempDir(), "journal")), Steps: steps}
			runToEnd := p.Run
			if usesTick {
				runToEnd = func(context.Context) error { return tickUntilEnded(b, p) }
			}
			cpuBefore, bytesBefore := readUsage(b)
			if err := runToEnd(b.Context()); err != nil {
				b.Fatal(err)
			}
			cpuTime, writtenBytes := readUsage(b)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric((cpuTime - cpuBefore).Seconds(), "cpu-s")
			b.ReportMetric(float64(writtenBytes-bytesBefore)/1e6, "written-MB")
		})
	}
	for _, branchCount := range []int{50, 500} {
		steps := newCountedSteps(10*branchCount, new(atomic.Int64))
		branches := slices.Collect(slices.Chunk(steps[:5*branchCount], 5))
		runBenchmark(fmt.Sprintf("steps=%d/Run", len(steps)), false, steps...)
		runBenchmark(fmt.Sprintf("steps=%d/Tick", len(steps)), true, steps...)
		runBenchmark(fmt.Sprintf("lanes=%d/Run", branchCount), false, upgrade.Together{Title: "all", Lanes: branches})
		runBenchmark(fmt.Sprintf("concurrent-lanes=%d/Run", branchCount), false, upgrade.Together{
			Title: "all", Lanes: branches, Concurrent: true,
		})
		runBenchmark(fmt.Sprintf("concurrent-lanes=%d/Tick", branchCount), true, upgrade.Together{
			Title: "all", Lanes: branches, Concurrent: true,
		})
	}
}
