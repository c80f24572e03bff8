package datastore_test

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// BenchmarkCompact compacts a backlog of 5 million rows under 50 writes a second. Each row has a value and an old value
// of about the size of a node's Lease. The step's wait for MinAge is excluded.
//
// Two samples, each of another 5%, precede the backlog in the same table. The peer is kine's own compaction of the first,
// with its default settings. Its batches are ranges of 1,000 ids, so their cost does not depend on how many remain. The
// floor is one DELETE of the second, which may block writes.
func BenchmarkCompact(b *testing.B) {
	const valueSize, retainedCount = 480, 1000
	rowCount := scaleSize(5_000_000)
	sampleSize := int64(rowCount / 20)
	for _, kind := range allKinds {
		b.Run(string(kind), func(b *testing.B) {
			d := newBenchmarkDatabase(b, kind)
			d.loadWithoutIndexes(func() {
				d.insertBacklog(rowCount+2*int(sampleSize)+retainedCount, "'"+strings.Repeat("v", valueSize)+"'")
			})
			lastID := d.queryInt(`SELECT MAX(id) FROM kine`)
			if kind == sqliteKind {
				d.endpoint += "&_kine_disable_startup_vacuum"
			}
			kine := d.startKine("--compact-interval", "0")
			kine.List(b, 0) // This takes as long as the list with which kine starts.

			d.benchmarkCompaction(b, kine, "peer", func(ctx context.Context) error {
				_, err := kine.Client.Compact(ctx, sampleSize)
				return err
			})
			d.benchmarkCompaction(b, kine, "floor", func(ctx context.Context) error {
				_, err := d.db.ExecContext(ctx, fmt.Sprintf("DELETE FROM kine WHERE id > %d AND id <= %d", sampleSize-backlogKeyCount, 2*sampleSize))
				return err
			})
			d.benchmarkCompaction(b, kine, "Compact", func(ctx context.Context) error {
				minRetain := d.queryInt(`SELECT MAX(id) FROM kine`) - lastID + retainedCount
				return upgrade.Run(ctx, datastore.Compact{Store: d.Store, MinAge: 1, MinRetain: minRetain})
			})
			if remainingCount := d.countBacklog(); remainingCount > retainedCount+backlogKeyCount {
				b.Errorf("%d rows of the backlog remain", remainingCount)
			}
		})
	}
}

// benchmarkCompaction measures compact under writes. It counts the deleted rows, because kine reports no failed compaction.
func (d *database) benchmarkCompaction(b *testing.B, kine *kinetest.Kine, name string, compact func(context.Context) error) {
	runAfterSync(b, name, func(b *testing.B) {
		initialCount := d.countBacklog()
		stopWrites := startPacedWrites(kine, "/registry/load/"+name+"/", 20*time.Millisecond)
		defer stopWrites()
		var duration time.Duration
		measure.Call(b, nil, func(ctx context.Context) error {
			defer func(startTime time.Time) { duration = time.Since(startTime) }(time.Now())
			return compact(ctx)
		})
		writes, failedCount := stopWrites()
		var maxLatency time.Duration
		for _, write := range writes {
			maxLatency = max(maxLatency, write.latency)
		}
		deletedCount := float64(initialCount - d.countBacklog())
		b.ReportMetric(deletedCount, "rows")
		b.ReportMetric(deletedCount/duration.Seconds(), "rows/s")
		b.ReportMetric(float64(maxLatency.Milliseconds()), "ms-longest-write")
		b.ReportMetric(float64(len(writes)), "writes")
		b.ReportMetric(float64(failedCount), "failed-writes")
	})
}

// BenchmarkMigrate runs the example on 500,000 live keys with values of 2 KiB, and reports its time and peak resident set.
func BenchmarkMigrate(b *testing.B) {
	for _, kind := range allKinds {
		b.Run(string(kind), func(b *testing.B) {
			source, snapshot := newBenchmarkDatabase(b, kind), filepath.Join(b.TempDir(), "etcd.db")
			target := (&operationBenchmarks{server: source.server}).newDatabase(b)
			source.bulkLoad(scaleSize(500_000), source.buildObjectExpression("new"), "NULL")
			for _, run := range [][2]string{{"to-etcd", source.endpoint}, {"from-etcd", target.endpoint}} {
				runAfterSync(b, run[0], func(b *testing.B) {
					measure.Command(b, nil, exec.Command(testbin.Example(b, "datastore"), run[0], snapshot, "--endpoint", run[1]))
				})
			}
			const total = `SELECT SUM(id + LENGTH(value)) FROM kine WHERE name LIKE '/registry/pods/%'`
			testutil.ExpectEqual(b, "the migrated rows", source.queryInt(total), target.queryInt(total))
		})
	}
}
