package datastore_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// newBenchmarkDatabase returns a database on a server of its own, with default settings, on disk.
func newBenchmarkDatabase(b *testing.B, kind sqlservers.Kind) *database {
	if kind == sqliteKind {
		return newDatabase(b, kind)
	}
	return newServerDatabase(b, startServer(b, kind, sqlservers.Options{OnDisk: true}))
}

type timedWrite struct {
	key     string
	ackTime time.Time
	latency time.Duration
}

// startPacedWrites creates keys of 1 KiB, one in each interval, from up to 32 goroutines. stop returns those that were
// acknowledged, in that order, and the number that failed earlier.
func startPacedWrites(kine *kinetest.Kine, prefix string, interval time.Duration) (stop func() ([]timedWrite, int64)) {
	ctx, cancel := context.WithCancel(context.Background())
	var mu sync.Mutex
	var writes []timedWrite
	var failedCount atomic.Int64
	var clients sync.WaitGroup
	const clientCount = 32
	for client := range clientCount {
		clients.Go(func() {
			time.Sleep(time.Duration(client) * interval)
			ticker := time.NewTicker(clientCount * interval)
			defer ticker.Stop()
			for i := 0; ctx.Err() == nil; i++ {
				key, startTime := fmt.Sprint(prefix, client, "-", i), time.Now()
				if kine.Create(ctx, key, fmt.Sprintf("%1024d", i)) == nil {
					mu.Lock()
					writes = append(writes, timedWrite{key, time.Now(), time.Since(startTime)})
					mu.Unlock()
				} else if ctx.Err() == nil {
					failedCount.Add(1)
				}
				<-ticker.C
			}
		})
	}
	return func() ([]timedWrite, int64) { cancel(); clients.Wait(); return writes, failedCount.Load() }
}

// BenchmarkWritesLost kills the writer and kine under 500 writes a second, five times, at different phases of the
// writer's uploads. It reports the worst result. The rate is that of the last second, in which the writes are lost.
func BenchmarkWritesLost(b *testing.B) {
	const warmUpDuration = 3 * time.Second
	for _, kind := range allKinds {
		b.Run(string(kind), func(b *testing.B) {
			d := newBenchmarkDatabase(b, kind)
			var lostCounts, lostSeconds, rates []float64
			for trial := range 5 {
				// kine keeps 20 idle connections by default, so 32 clients would make it reconnect.
				a, kine := newKineArchive(b, b.TempDir()), d.startKine("--datastore-max-idle-connections=64")
				killWriter := a.startWriterProcess(d.endpoint)
				a.waitForRevision(1)
				stop := startPacedWrites(kine, fmt.Sprint("/registry/", trial, "/"), 2*time.Millisecond)
				time.Sleep(warmUpDuration + time.Duration(trial)*110*time.Millisecond)
				killTime := time.Now()
				killWriter()
				kine.Stop()
				writes, _ := stop()
				isOutsideLastSecond := func(w timedWrite) bool { return w.ackTime.After(killTime) || killTime.Sub(w.ackTime) > time.Second }
				rates = append(rates, float64(len(slices.DeleteFunc(slices.Clone(writes), isOutsideLastSecond))))
				restored := a.listKeys(archive.Target{}, newDatabase(b, sqliteKind))
				lost := slices.DeleteFunc(writes, func(w timedWrite) bool { return restored[w.key] != "" })
				if lostCounts = append(lostCounts, float64(len(lost))); len(lost) > 0 {
					lostSeconds = append(lostSeconds, killTime.Sub(lost[0].ackTime).Seconds())
				}
			}
			b.ReportMetric(slices.Max(lostCounts), "writes-lost")
			b.ReportMetric(slices.Max(append(lostSeconds, 0)), "s-lost")
			b.ReportMetric(slices.Min(rates), "min-writes/s")
			b.ReportMetric(slices.Max(rates), "max-writes/s")
		})
	}
}

// BenchmarkExport exports updates of 1 KiB. It does not depend on the engine.
func BenchmarkExport(b *testing.B) {
	for _, rowCount := range []int{scaleSize(100_000), scaleSize(1_000_000)} {
		b.Run(fmt.Sprint("revisions=", rowCount), func(b *testing.B) {
			d, a := newDatabase(b, sqliteKind).initialize(), newKineArchive(b, b.TempDir())
			d.exec("DROP INDEX kine_name_id_index", "DROP INDEX kine_id_deleted_index", "DROP INDEX kine_name_prev_revision_uindex")
			killWriter := a.startWriterProcess(d.endpoint)
			a.waitForRevision(1)
			d.exec(`INSERT INTO kine (name, created, deleted, create_revision, prev_revision, lease, value)
				SELECT concat('/registry/pods/', i % 10000), 0, 0, 3, i, 0, concat(hex(zeroblob(384)), hex(randomblob(128)))
				FROM ` + d.buildSeries(rowCount))
			a.waitForRevision(d.queryInt(`SELECT MAX(id) FROM kine`))
			killWriter()
			identityFile := filepath.Join(b.TempDir(), "identity")
			testutil.NoError(b, os.WriteFile(identityFile, []byte(a.identity.String()), 0o600))
			measure.Command(b, nil, exec.Command(testbin.Example(b, "backup"), "export",
				"--archive", a.directory, "--identity", identityFile, filepath.Join(b.TempDir(), "export.kine")))
		})
	}
}
