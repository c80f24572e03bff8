package datastore_test

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestObserveHealth_NoFindingsUnderLoad(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		kine := d.startKine("--compact-interval", "200ms", "--compact-min-retain", "20")
		kine.PutBootstrap(t, "secret")
		stop := kine.StartWrites(t)
		opts := lenientOptions
		opts.Token = "secret"
		for n := 0; n < 5 || opts.Previous.Compaction.Revision == 0; n++ {
			h := testutil.Must(datastore.ObserveHealth(t.Context(), d.Store, opts))
			if kinetest.AssertFindings(t, h.Findings()); t.Failed() || n > 400 {
				t.Fatalf("sample %d: %+v", n, h)
			}
			opts.Previous = &h
			time.Sleep(150 * time.Millisecond)
		}
		stop()

		before := kine.MustPut(t, "/a", "1")
		opts.WriteProbe = true
		d.assertFindings(opts)
		if after := kine.MustPut(t, "/a", "2"); after != before+1 {
			t.Errorf("the write probe consumed a revision: got %d, then %d", before, after)
		}
		d.Store = testutil.Must(datastore.FromDB(d.db, datastore.Engine(d.selectByEngine("postgres", "mysql"))))
		d.assertFindings(opts)
	})
}

func TestCheck_BootstrapData(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		kine, opts := d.startKine(), lenientOptions
		opts.Token = "K10abc::server:right\n"
		d.assertFindings(opts, datastore.ReasonBootstrapMissing)
		kine.PutBootstrap(t, "wrong")
		d.assertFindings(opts, datastore.ReasonTokenMismatch)
		kine.PutBootstrap(t, "right")
		d.assertFindings(opts, datastore.ReasonBootstrapDoubled)
		if d.kind == sqlservers.PostgreSQL { // Old tables have the database's collation, which may ignore punctuation.
			kine.Stop()
			d.exec(`CREATE COLLATION words (provider = icu, locale = 'en-u-ka-shifted')`,
				`ALTER TABLE kine ALTER name TYPE varchar(630) COLLATE words`)
			d.assertFindings(opts, datastore.ReasonBootstrapDoubled, datastore.ReasonCollation)
		}
	})
}

func TestCheck_PostgresCollation(t *testing.T) {
	t.Setenv("KINE_SCHEMA_MIGRATION", "0")
	d := newDatabase(t, sqlservers.PostgreSQL)
	d.execOnServer("CREATE DATABASE " + d.name + " TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-u-ka-shifted'")
	kine := d.startKine()
	kine.MustPut(t, "/registry/pods/a", "1")
	expectedKeys := kine.List(t, 0)
	d.assertFindings(lenientOptions)
	kine.Stop()

	d.exec(`ALTER TABLE kine ALTER name TYPE varchar(630) COLLATE "default"`) // As kine created it before 0.13.
	kine = d.startKine()
	if keys := kine.List(t, 0); len(keys) >= len(expectedKeys) {
		t.Errorf("expected kine to omit keys, got %v", keys)
	}
	kine.Stop()
	finding := d.assertFindings(lenientOptions, datastore.ReasonCollation)[0]
	if finding.Severity != upgrade.Critical || !strings.Contains(finding.Hint, "MIGRATION=2") {
		t.Errorf("expected a critical finding with a migration hint, got %s", finding)
	}
	t.Setenv("KINE_SCHEMA_MIGRATION", "2")
	if diff := cmp.Diff(expectedKeys, d.startKine().List(t, 0)); diff != "" {
		t.Error(diff)
	}
	d.assertFindings(lenientOptions)
}

func TestCheck_CompactionLagAndRevisionDecrease(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		d.initialize().exec(`INSERT INTO kine (id, name) VALUES (200000, '/a')`,
			d.selectByEngine(`SELECT setval('kine_id_seq', 200000)`, ""))
		d.assertFindings(lenientOptions, datastore.ReasonCompactionBehind)
		first, opts := testutil.Must(datastore.ObserveHealth(t.Context(), d.Store, lenientOptions)), lenientOptions
		opts.Previous, opts.CompactInterval = &first, time.Nanosecond
		d.assertFindings(opts, datastore.ReasonCompactionStalled)
		d.exec(`UPDATE kine SET prev_revision = 150000 WHERE name = 'compact_rev_key'`)
		d.assertFindings(opts)
		d.exec(`DELETE FROM kine WHERE id = 200000`)
		d.assertFindings(opts, datastore.ReasonRevisionWentBack)
	})
}

func TestCheck_32BitIDs(t *testing.T) {
	t.Setenv("KINE_SCHEMA_MIGRATION", "1")
	for _, kind := range serverKinds {
		d := newDatabase(t, kind).initialize()
		assertNarrowColumns := func(expected ...string) {
			t.Helper()
			diff := cmp.Diff(expected, testutil.Must(datastore.ObserveHealth(t.Context(), d.Store, lenientOptions)).IDs.Narrow)
			if diff != "" {
				t.Errorf("%s: %s", kind, diff)
			}
		}
		d.exec(d.selectByEngine(`ALTER TABLE kine ALTER id TYPE int, ALTER create_revision TYPE int, ALTER prev_revision TYPE int`,
			`ALTER TABLE kine MODIFY id int AUTO_INCREMENT, MODIFY create_revision int, MODIFY prev_revision int`))
		assertNarrowColumns("create_revision", "id", "prev_revision")
		d.assertFindings(lenientOptions, datastore.ReasonNarrowIDs)
		d.exec(d.selectByEngine(`ALTER SEQUENCE kine_id_seq AS int RESTART 2147483600`, `ALTER TABLE kine AUTO_INCREMENT = 2147483600`))
		if found := d.assertFindings(lenientOptions, datastore.ReasonIDsRunningOut).String(); !strings.Contains(found, "after 48 more") {
			t.Errorf("%s: %s", kind, found)
		}
		if kind == sqlservers.PostgreSQL {
			d.exec(`ALTER TABLE kine ALTER id TYPE bigint, ALTER create_revision TYPE bigint, ALTER prev_revision TYPE bigint`)
			assertNarrowColumns("the sequence")
			d.assertFindings(lenientOptions, datastore.ReasonIDsRunningOut)
		}
		d.exec(d.selectByEngine(`ALTER SEQUENCE kine_id_seq RESTART 4`, `ALTER TABLE kine AUTO_INCREMENT = 4`))
		d.startKine().Stop() // Apply the hint.
		d.assertFindings(lenientOptions)
	}
}

// executeHint executes the statement that ends the finding's hint.
func (d *database) executeHint(finding upgrade.Finding) {
	d.tb.Helper()
	_, statement, hasStatement := strings.Cut(finding.Hint, "or execute ")
	if !hasStatement {
		d.tb.Fatalf("expected a statement in the hint of %s", finding)
	}
	d.exec(statement)
}

func TestCheck_PostgresSequence(t *testing.T) {
	t.Parallel()
	d := newDatabase(t, sqlservers.PostgreSQL).initialize()
	d.exec(`SELECT setval('kine_id_seq', 1)`)
	d.executeHint(d.assertFindings(lenientOptions, datastore.ReasonSequenceBehind)[0])
	d.assertFindings(lenientOptions)
	for _, setting := range []string{"INCREMENT 2", "INCREMENT 1 CACHE 32"} {
		d.exec(`ALTER SEQUENCE kine_id_seq ` + setting)
		d.assertFindings(lenientOptions, datastore.ReasonMultiMaster)
	}
}

func TestCheck_MissingIndexHintRecreatesIndex(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(_ *testing.T, d *database) {
		d.initialize()
		for _, name := range []string{"kine_name_prev_revision_uindex", "kine_id_deleted_index"} {
			d.exec("DROP INDEX " + name + d.selectByEngine("", " ON kine"))
		}
		d.exec("CREATE INDEX not_unique ON kine (name, prev_revision)")
		for _, f := range d.assertFindings(lenientOptions, datastore.ReasonIndexMissing) {
			d.executeHint(f)
		}
		d.assertFindings(lenientOptions)
		disableKeyword := map[sqlservers.Kind]string{sqlservers.MySQL: "INVISIBLE", sqlservers.MariaDB: "IGNORED"}[d.kind]
		if disableKeyword != "" {
			d.exec("ALTER TABLE kine ALTER INDEX kine_name_index " + disableKeyword)
			d.assertFindings(lenientOptions, datastore.ReasonIndexMissing)
		}
	})
}

func TestCheck_LockedTable(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		release := holdSession(t, d.initialize().db, "BEGIN", d.selectByEngine("LOCK TABLE kine", "LOCK TABLES kine WRITE"))
		d.assertFindings(lenientOptions, datastore.ReasonLocked)
		release()
		holdSession(t, d.db, "BEGIN", d.selectByEngine("LOCK TABLE kine IN SHARE MODE", "LOCK TABLES kine READ"))
		opts := lenientOptions
		opts.WriteProbe = d.kind != sqlservers.PostgreSQL // MySQL reports the lock only when a session waits for it.
		d.assertFindings(opts, datastore.ReasonLocked)
	})
}

// InnoDB refreshes INNODB_TRX only after 100 ms without a reader, so this test must not run in parallel with other
// checks.
func TestCheck_LongTransactionAndLockWait(t *testing.T) {
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		const update = `UPDATE kine SET lease = 1 WHERE id = 1`
		release := holdSession(t, d.initialize().db, "BEGIN", update)
		done := make(chan error)
		go func() {
			_, err := d.db.ExecContext(context.Background(), update)
			done <- err
		}()
		opts := datastore.HealthOptions{MaxTransactionAge: time.Second}
		d.waitForFinding(opts, datastore.ReasonLongTransaction, true)
		d.waitForFinding(opts, datastore.ReasonLocked, true)
		release()
		testutil.Must(0, <-done)
		d.waitForFinding(opts, datastore.ReasonLongTransaction, false)
		d.assertFindings(lenientOptions)
	})
}

func TestCheck_LargeAndBloatedTable(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(_ *testing.T, d *database) {
		d.initialize().exec(d.selectByEngine("ALTER TABLE kine SET (autovacuum_enabled = off)", ""))
		d.insertRows(20000, d.selectByEngine("repeat('x', 1500)::bytea", "REPEAT('x', 1500)"), "NULL")
		analyze := d.selectByEngine("ANALYZE kine", "ANALYZE TABLE kine")
		d.exec(analyze)
		opts := lenientOptions
		opts.MaxSize, opts.MaxWaste = 10<<20, 10<<20
		d.assertFindings(opts, datastore.ReasonLarge)
		d.exec("DELETE FROM kine WHERE id BETWEEN 10 AND 20000")
		opts.MaxSize = 0
		d.waitForFinding(opts, datastore.ReasonBloated, true, analyze) // InnoDB frees the pages in the background.
		d.assertFindings(opts, datastore.ReasonBloated)
	})
}

func TestCheck_OneConnectionAndNoTableScan(t *testing.T) {
	forEachKind(t, allKinds, func(t *testing.T, d *database) {
		const rows = 30000
		d.initialize().insertRows(rows, "NULL", "NULL")
		var connections func() int64
		if d.kind != sqliteKind {
			p := d.startProxy(0, "")
			d.Store, connections = p.Store, p.connectionCount.Load
		}
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		before := d.countRowsRead()
		opts := lenientOptions
		opts.K3s, opts.WriteProbe, opts.SkipIntegrityCheck = true, true, true
		d.assertFindings(opts, datastore.ReasonBootstrapMissing)
		if read := d.countRowsRead() - before; read <= 0 || read > rows/2 {
			t.Errorf("read %d rows of %d", read, rows)
		}
		if connections != nil && connections() != 1 {
			t.Errorf("expected 1 connection, got %d", connections())
		}
	})
}

// countRowsRead returns the cumulative number of rows and index entries that the engine has read.
func (d *database) countRowsRead() (n int64) {
	switch d.kind {
	case sqliteKind:
		// SQLite reads on the caller's thread, and an entry of its smallest index takes 8 bytes.
		testutil.Must(fmt.Sscanf(string(testutil.Must(os.ReadFile("/proc/thread-self/io"))), "rchar: %d", &n))
		return n / 8
	case sqlservers.PostgreSQL:
		// A session flushes its statistics when it ends.
		d.waitForInt(`SELECT COUNT(*) FROM pg_stat_activity WHERE datname = current_database()`, 1)
		return d.queryInt(`SELECT seq_tup_read + (SELECT SUM(idx_tup_read) FROM pg_stat_user_indexes) FROM pg_stat_user_tables`)
	}
	rows := testutil.Must(d.db.Query(`SHOW GLOBAL STATUS LIKE 'Handler_read%'`))
	defer rows.Close()
	for rows.Next() {
		var count int64
		testutil.Must(0, rows.Scan(new(string), &count))
		n += count
	}
	return testutil.Must(n, rows.Err())
}

func TestCheck_MySQLGlobalSettings(t *testing.T) {
	forEachKind(t, serverKinds[1:], func(t *testing.T, d *database) {
		d.initialize()
		setGlobal := func(setting string) (reset func()) {
			name, _, _ := strings.Cut(setting, " ")
			old := d.queryInt("SELECT @@GLOBAL." + name)
			d.execOnServer("SET GLOBAL " + setting)
			return func() { d.execOnServer(fmt.Sprintf("SET GLOBAL %s = %d", name, old)) }
		}
		for _, setting := range []string{"auto_increment_increment = 2", "auto_increment_offset = 2"} {
			reset := setGlobal(setting)
			d.assertFindings(lenientOptions, datastore.ReasonMultiMaster)
			reset()
		}
		readOnly := []string{"super_read_only = 1", "transaction_read_only = 1"}
		if d.kind == sqlservers.MariaDB {
			readOnly = []string{"tx_read_only = 1"}
			reset := setGlobal("innodb_snapshot_isolation = 1")
			d.assertFindings(lenientOptions, datastore.ReasonSnapshotIsolation)
			reset()
		}
		for _, setting := range slices.Concat(readOnly, []string{"read_only = 1"}) {
			reset := setGlobal(setting)
			d.assertFindings(lenientOptions, datastore.ReasonReadOnly)
			reset()
			d.execOnServer("SET GLOBAL read_only = 0") // super_read_only leaves it on.
		}
		defer setGlobal("max_connections = 10")()
		for range 7 {
			holdSession(t, d.db)
		}
		d.assertFindings(lenientOptions, datastore.ReasonConnections)
	})
}
