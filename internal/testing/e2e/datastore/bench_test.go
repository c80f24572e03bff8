package datastore_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// scaleSize divides size by QUORATE_BENCH_DIVISOR.
func scaleSize(size int) int {
	return size / testutil.Must(strconv.Atoi(cmp.Or(os.Getenv("QUORATE_BENCH_DIVISOR"), "1")))
}

// loadOrCreateDataset returns the path of a dataset that create writes. If QUORATE_BENCH_DATA is set, the dataset is
// cached in that directory.
func loadOrCreateDataset(b *testing.B, name string, create func(path string)) string {
	dir := cmp.Or(os.Getenv("QUORATE_BENCH_DATA"), b.TempDir())
	path := filepath.Join(dir, name)
	if _, err := os.Stat(path + ".done"); err != nil {
		testutil.Must(0, errors.Join(os.RemoveAll(path), os.MkdirAll(dir, 0o755)))
		create(path)
		testutil.Must(0, os.WriteFile(path+".done", nil, 0o600))
	}
	return path
}

func (d *database) bulkLoad(rowCount int, value, oldValue string) {
	d.loadWithoutIndexes(func() { d.insertRows(rowCount, value, oldValue) })
}

// loadWithoutIndexes creates the table, drops its indexes, calls insert, and recreates the indexes.
func (d *database) loadWithoutIndexes(insert func()) {
	d.initialize()
	switch d.kind {
	case sqlservers.PostgreSQL: // The image built from packages has no JIT compiler.
		d.exec("ALTER DATABASE " + d.name + " SET jit = off")
		defer d.exec("ALTER DATABASE " + d.name + " RESET jit")
	case sqliteKind: // A write-ahead log would hold a second copy of the rows.
		d.exec("PRAGMA journal_mode = DELETE")
		defer d.exec("PRAGMA journal_mode = WAL")
	default:
	}
	isMySQL := d.kind == sqlservers.MySQL || d.kind == sqlservers.MariaDB
	var statements, mysqlClauses []string
	for _, index := range []struct{ keyword, name, columns string }{
		{"INDEX", "kine_name_index", "(name)"},
		{"INDEX", "kine_name_id_index", "(name,id)"},
		{"INDEX", "kine_id_deleted_index", "(id,deleted)"},
		{"INDEX", "kine_prev_revision_index", "(prev_revision)"},
		{"UNIQUE INDEX", "kine_name_prev_revision_uindex", "(name, prev_revision)"},
	} {
		if isMySQL {
			d.exec("DROP INDEX " + index.name + " ON kine")
		} else {
			d.exec("DROP INDEX " + index.name)
		}
		statements = append(statements, fmt.Sprintf("CREATE %s %s ON kine %s", index.keyword, index.name, index.columns))
		mysqlClauses = append(mysqlClauses, fmt.Sprintf("ADD %s %s %s", index.keyword, index.name, index.columns))
	}
	if isMySQL { // One statement scans the table once.
		statements = []string{"ALTER TABLE kine " + strings.Join(mysqlClauses, ", ")}
	}
	insert()
	d.exec(statements...)
	if d.kind != sqliteKind {
		d.exec(d.selectByEngine("VACUUM ANALYZE kine", "ANALYZE TABLE kine"), d.selectByEngine("CHECKPOINT", ""))
	}
}

// BenchmarkCheck reports the median duration of a check, including the connection, alternating between tables of 50,000
// and 5 million rows.
func BenchmarkCheck(b *testing.B) {
	for _, kind := range allKinds {
		b.Run(string(kind), func(b *testing.B) {
			rows := []int{scaleSize(50_000), scaleSize(5_000_000)}
			start := func(dir string) (databases []*database) {
				if kind == sqliteKind {
					testutil.Must(0, os.MkdirAll(dir, 0o755))
					return []*database{
						openSQLiteDatabase(b, filepath.Join(dir, "small")), openSQLiteDatabase(b, filepath.Join(dir, "large")),
					}
				}
				server := startServer(b, kind, sqlservers.Options{OnDisk: true, DataDirectory: dir})
				return []*database{openServerDatabase(b, server, "small"), openServerDatabase(b, server, "large")}
			}
			databases := start(loadOrCreateDataset(b, fmt.Sprint(kind, "-", rows[1]), func(dir string) {
				filled := start(dir)
				for i, d := range filled {
					d.bulkLoad(rows[i], "NULL", "NULL")
				}
				if server := filled[0].server; server != nil {
					testutil.Must(0, server.ShutDown(b.Context()))
				}
			}))
			var times [2][]float64
			opts := lenientOptions
			opts.SkipIntegrityCheck = true // BenchmarkOperations includes it.
			for b.Loop() {
				for i := range 42 {
					start := time.Now()
					databases[i%2].assertFindings(opts)
					times[i%2] = append(times[i%2], time.Since(start).Seconds()*1000)
				}
			}
			median := func(all []float64) float64 { slices.Sort(all); return all[len(all)/2] }
			b.ReportMetric(median(times[0]), "ms/small")
			b.ReportMetric(median(times[1]), "ms/large")
		})
	}
}

// buildObjectExpression returns an SQL expression for a value of 2 KiB that compresses like a Kubernetes object: 75%
// repeated field names and 25% random identifiers.
func (d *database) buildObjectExpression(salt string) string {
	var text strings.Builder
	for i := 0; text.Len() < 1536; i++ {
		fmt.Fprintf(&text, `{"f:%s":{"k:%d":{"f:%s":{}}}}`, []string{"metadata", "spec", "status", "containers", "conditions"}[i%5],
			i*7919, strconv.FormatInt(int64(i)*1000003, 36))
	}
	parts := []string{"'" + text.String()[:1536] + "'"}
	for n := range 4 {
		seed := fmt.Sprintf("concat(i, '%s', %d)", salt, n)
		switch d.kind {
		case sqliteKind:
			parts = append(parts, "hex(randomblob(64))")
		default:
			parts = append(parts, d.selectByEngine("encode(sha512("+seed+"::bytea), 'hex')", "SHA2("+seed+", 512)"))
		}
	}
	if d.kind == sqliteKind {
		return "CAST(concat(" + strings.Join(parts, ", ") + ") AS BLOB)"
	}
	return "concat(" + strings.Join(parts, ", ") + ")" + d.selectByEngine("::bytea", "")
}

const mysqlLoginFlags = ` --no-defaults -h127.0.0.1 -P"$PGPORT" -uroot -p"$PGPASSWORD" `

// nativeToolCommands holds each engine's own backup command and restore command.
var nativeToolCommands = map[sqlservers.Kind][2]string{
	sqlservers.PostgreSQL: {`pg_dump -h 127.0.0.1 -Fc -f /tmp/dump %s`, `pg_restore -h 127.0.0.1 --exit-on-error -d %s /tmp/dump`},
	sqlservers.MySQL: {
		`mysqldump` + mysqlLoginFlags + `--ssl-mode=DISABLED --get-server-public-key --single-transaction %s | gzip >/tmp/dump`,
		`gzip -d </tmp/dump | mysql` + mysqlLoginFlags + `--ssl-mode=DISABLED --get-server-public-key %s`,
	},
	sqlservers.MariaDB: {
		`mariadb-dump` + mysqlLoginFlags + `--skip-ssl --single-transaction %s | gzip >/tmp/dump`,
		`gzip -d </tmp/dump | mariadb` + mysqlLoginFlags + `--skip-ssl %s`,
	},
}

// BenchmarkOperations uses a server with default settings, over loopback. Each row has a value and an old value.
func BenchmarkOperations(b *testing.B) {
	for _, kind := range allKinds {
		b.Run(string(kind), func(b *testing.B) {
			o := operationBenchmarks{program: testbin.Example(b, "datastore")}
			if kind != sqliteKind {
				o.server = startServer(b, kind, sqlservers.Options{OnDisk: true})
			}
			for _, megabytes := range []int{100, 1000} {
				b.Run(fmt.Sprint("MB=", megabytes), func(b *testing.B) {
					o.source = o.newDatabase(b)
					o.source.bulkLoad(scaleSize(250*megabytes), o.source.buildObjectExpression("new"), o.source.buildObjectExpression("old"))
					o.sampleBackup, _ = o.source.writeBackup()
					b.Run("example", o.benchmarkExample)
					for _, via := range measure.Interfaces {
						b.Run(via.Name, func(b *testing.B) { o.benchmarkSteps(b, via) })
					}
					b.Run("call", o.benchmarkCalls)
					if kind != sqliteKind {
						b.Run("peer", o.benchmarkNativeTools)
					}
					if kind == sqlservers.MySQL || kind == sqlservers.MariaDB {
						b.Run("floor", o.benchmarkServerSideCopy)
					}
				})
			}
		})
	}
}

type operationBenchmarks struct {
	program, sampleBackup string
	server                *sqlservers.Server
	source                *database
}

func (o *operationBenchmarks) newDatabase(b *testing.B) *database {
	if o.server == nil {
		return newDatabase(b, sqliteKind)
	}
	d := newServerDatabase(b, o.server)
	b.Cleanup(func() { d.execOnServer("DROP DATABASE IF EXISTS " + d.name) })
	return d
}

// runAfterSync flushes dirty pages first, so that one benchmark's writes do not slow down the next.
func runAfterSync(b *testing.B, name string, operation func(*testing.B)) {
	syscall.Sync()
	b.Run(name, operation)
}

// benchmarkCopy measures an operation that loads a new database, and compares the result with the source.
func (o *operationBenchmarks) benchmarkCopy(b *testing.B, name string, operation func(*testing.B, *database)) {
	runAfterSync(b, name, func(b *testing.B) {
		const total = `SELECT (SELECT COUNT(*) FROM kine WHERE name LIKE '/registry/pods/%') + SUM(id + LENGTH(value))
			FROM kine WHERE id < 1000 AND name LIKE '/registry/%'`
		target := o.newDatabase(b)
		if operation(b, target); target.queryInt(total) != o.source.queryInt(total) {
			b.Fatalf("%s differs from its source", target)
		}
	})
}

func (o *operationBenchmarks) benchmarkExample(b *testing.B) {
	run := func(b *testing.B, d *database, args ...string) {
		measure.Command(b, nil, exec.Command(o.program, append(args, "--endpoint", d.endpoint)...))
	}
	o.benchmarkCopy(b, "restore", func(b *testing.B, d *database) { run(b, d, "restore", o.sampleBackup) })
	runAfterSync(b, "backup", func(b *testing.B) {
		path := filepath.Join(b.TempDir(), "backup")
		run(b, o.source, "backup", path)
		b.ReportMetric(float64(testutil.Must(os.Stat(path)).Size())/1e6, "MB-file")
	})
	runAfterSync(b, "check", func(b *testing.B) { run(b, o.source, "check") })
}

func (o *operationBenchmarks) benchmarkSteps(b *testing.B, via measure.Interface) {
	runAfterSync(b, "Gate", func(b *testing.B) { via.Measure(b, nil, datastore.Gate{Store: o.source.Store}) })
	runAfterSync(b, "WaitHealthy", func(b *testing.B) { via.Measure(b, nil, datastore.WaitHealthy{Store: o.source.Store}) })
	runAfterSync(b, "Backup", func(b *testing.B) {
		via.Measure(b, nil, datastore.Backup{Store: o.source.Store, Path: filepath.Join(b.TempDir(), "backup")})
	})
	o.benchmarkCopy(b, "Restore", func(b *testing.B, d *database) {
		via.Measure(b, nil, datastore.Restore{Store: d.Store, Backup: o.sampleBackup, StopServers: noopStopServers})
	})
	o.benchmarkCopy(b, "Move", func(b *testing.B, d *database) {
		via.Measure(b, nil, datastore.Move{
			From: o.source.Store, To: d.Store, Path: filepath.Join(b.TempDir(), "backup"), StopServers: noopStopServers,
		})
	})
}

func (o *operationBenchmarks) benchmarkCalls(b *testing.B) {
	runAfterSync(b, "VerifyBackup", func(b *testing.B) {
		measure.Call(b, nil, func(ctx context.Context) error {
			_, err := datastore.VerifyBackup(ctx, o.sampleBackup)
			return err
		})
	})
}

func (o *operationBenchmarks) measureScript(b *testing.B, script, database string) {
	measure.Call(b, nil, func(ctx context.Context) error {
		_, err := o.server.RunScript(ctx, fmt.Sprintf(script, database))
		return err
	})
}

func (o *operationBenchmarks) benchmarkNativeTools(b *testing.B) {
	runAfterSync(b, "backup", func(b *testing.B) {
		o.measureScript(b, nativeToolCommands[o.server.Kind][0], o.source.name)
		dumpSize := testutil.Must(o.server.RunScript(b.Context(), "wc -c </tmp/dump"))
		b.ReportMetric(testutil.Must(strconv.ParseFloat(strings.TrimSpace(dumpSize), 64))/1e6, "MB-file")
	})
	o.benchmarkCopy(b, "restore", func(b *testing.B, d *database) {
		d.execOnServer("CREATE DATABASE " + d.name)
		o.measureScript(b, nativeToolCommands[o.server.Kind][1], d.name)
	})
}

// benchmarkServerSideCopy measures INSERT ... SELECT, which is the server's part of a restore over one connection.
func (o *operationBenchmarks) benchmarkServerSideCopy(b *testing.B) {
	o.benchmarkCopy(b, "restore", func(b *testing.B, d *database) {
		d.execOnServer("CREATE DATABASE " + d.name)
		d.exec("CREATE TABLE kine LIKE " + o.source.name + ".kine")
		measure.Call(b, nil, func(ctx context.Context) error {
			_, err := d.db.ExecContext(ctx, `INSERT INTO kine
				SELECT id, name, created, deleted, create_revision, prev_revision, lease, value, NULL FROM `+o.source.name+".kine")
			return err
		})
	})
}
