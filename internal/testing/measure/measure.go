// Package measure times one operation in a benchmark, through each of the
// interfaces that users call. Run the benchmarks with -benchtime=1x.
//
//	for _, via := range measure.Interfaces {
//		b.Run("pods=1000/"+via.Name, func(b *testing.B) {
//			fixture := newFixture(b) // not timed
//			via.Measure(b, fixture.requests, eviction.Drain{…})
//		})
//	}
//
// Every function reports ms and peak-MiB, and requests unless its counter is
// nil. In process the memory is the growth of the Go heap, and for a command its
// resident set. The counter may count at the client or read the server's metrics.
package measure

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Interface is a way to drive steps.
type Interface struct {
	Name    string
	Measure func(b *testing.B, requests Counter, steps ...upgrade.Step)
}

// Interfaces holds [Run] and [Tick].
var Interfaces = []Interface{{"Run", Run}, {"Tick", Tick}}

// Run measures Pipeline.Run with a file journal.
func Run(b *testing.B, requests Counter, steps ...upgrade.Step) {
	b.Helper()
	Call(b, requests, newPipeline(b, steps).Run)
}

// Tick measures a reconciler that ticks after each RequeueAfter, with a file
// journal. It also reports the number of ticks, and the longest.
func Tick(b *testing.B, requests Counter, steps ...upgrade.Step) {
	b.Helper()
	p := newPipeline(b, steps)
	var ticks int
	var longest time.Duration
	Call(b, requests, func(ctx context.Context) error {
		for {
			start := time.Now()
			status := p.Tick(ctx)
			ticks, longest = ticks+1, max(longest, time.Since(start))
			if status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator || ctx.Err() != nil {
				return status.Err
			}
			time.Sleep(status.RequeueAfter)
		}
	})
	b.ReportMetric(float64(ticks), "ticks")
	b.ReportMetric(longest.Seconds()*1000, "longest-tick-ms")
}

func newPipeline(b *testing.B, steps []upgrade.Step) upgrade.Pipeline {
	return upgrade.Pipeline{Name: b.Name(), Steps: steps, Journal: upgrade.FileJournal(filepath.Join(b.TempDir(), "journal"))}
}

// Call measures a plain call, such as an Observe.
func Call(b *testing.B, requests Counter, call func(ctx context.Context) error) {
	b.Helper()
	readHeapBytes := func() uint64 {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	runtime.GC()
	base := readHeapBytes()
	measureAndReport(b, requests, func() uint64 { return max(readHeapBytes(), base) - base }, func() error { return call(b.Context()) })
}

// Command measures a program, which must succeed, and returns its output. It needs Linux.
// The memory is that of the process started, so a wrapper must exec the program.
func Command(b *testing.B, requests Counter, cmd *exec.Cmd) string {
	b.Helper()
	return Process(b, requests, cmd, cmd.Start)
}

// Process is [Command] for a program that start starts, such as in a namespace.
func Process(b *testing.B, requests Counter, cmd *exec.Cmd, start func() error) string {
	b.Helper()
	var out bytes.Buffer
	var pid atomic.Int64
	cmd.Stdout, cmd.Stderr = &out, &out
	measureAndReport(b, requests, func() uint64 { return ReadPeakRSS(int(pid.Load())) }, func() error {
		err := start()
		if err == nil {
			pid.Store(int64(cmd.Process.Pid))
			err = cmd.Wait()
		}
		if err != nil {
			return fmt.Errorf("%w\n%s", err, &out)
		}
		return nil
	})
	if testing.Verbose() {
		b.Log(&out)
	}
	return out.String()
}

// ReadPeakRSS returns the peak resident set of a running process. The
// peak that wait reports includes the parent's.
func ReadPeakRSS(pid int) uint64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := bytes.Cut(status, []byte("VmHWM:"))
	var kib uint64
	_, _ = fmt.Sscan(string(rest), &kib)
	return kib << 10
}

func measureAndReport(b *testing.B, requests Counter, memory func() uint64, work func() error) {
	b.Helper()
	var before int64
	if requests != nil {
		before = requests()
	}
	stop, peak := make(chan struct{}), make(chan uint64, 1)
	go func() {
		var peakBytes uint64
		for {
			select {
			case <-stop:
				peak <- max(peakBytes, memory())
				return
			case <-time.After(5 * time.Millisecond):
				peakBytes = max(peakBytes, memory())
			}
		}
	}()
	start := time.Now()
	err := work()
	elapsed := time.Since(start)
	close(stop)
	if err != nil {
		b.Fatal(err)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(elapsed.Seconds()*1000, "ms")
	b.ReportMetric(float64(<-peak)/(1<<20), "peak-MiB")
	if requests != nil {
		b.ReportMetric(float64(requests()-before), "requests")
	}
}
