package datastore_test

import (
	"crypto/sha256"
	"database/sql"
	"fmt"
	"os"
	"path/filepath"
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

const format1Backup = "../../../../datastore/testdata/format1.kine"

func (d *database) writeBackup() (string, datastore.BackupInfo) {
	d.tb.Helper()
	path := filepath.Join(d.tb.TempDir(), "backup.kine")
	info, err := datastore.WriteBackup(d.tb.Context(), d.Store, path, datastore.BackupOptions{})
	if err != nil {
		d.tb.Fatal(err)
	}
	return path, info
}

func (d *database) restoreBackup(path string) error {
	_, err := datastore.RestoreBackup(d.tb.Context(), d.Store, path)
	return err
}

func (d *database) mustRestore(path string) {
	d.tb.Helper()
	if err := d.restoreBackup(path); err != nil {
		d.tb.Fatal(err)
	}
}

// queryFormattedRows returns the result of query in an engine-independent format.
func (d *database) queryFormattedRows(query string) (lines []string) {
	d.tb.Helper()
	rows, err := d.db.Query(query)
	if err != nil {
		d.tb.Fatal(err)
	}
	defer rows.Close()
	for rows.Next() {
		values := make([]any, len(testutil.Must(rows.Columns())))
		for i := range values {
			values[i] = new(sql.NullString)
		}
		testutil.Must(0, rows.Scan(values...))
		var text strings.Builder
		for _, value := range values {
			if v := value.(*sql.NullString); v.Valid {
				text.WriteString(formatValues(v.String))
			} else {
				text.WriteString("NULL|")
			}
		}
		lines = append(lines, text.String())
	}
	return testutil.Must(lines, rows.Err())
}

func formatValues(values ...string) (text string) {
	for _, value := range values {
		text += fmt.Sprintf("%.100q %.4x|", value, sha256.Sum256([]byte(value)))
	}
	return text
}

func (d *database) selectAllRows() []string {
	return d.queryFormattedRows("SELECT * FROM kine ORDER BY id")
}

// selectLiveRows returns the rows that a restore copies, without old_value.
func (d *database) selectLiveRows() []string {
	return d.queryFormattedRows(`SELECT id, name, created, deleted, create_revision, prev_revision, lease, value
		FROM kine WHERE ` + kinetest.LiveRowsCondition + " ORDER BY id")
}

func (d *database) querySchema() []string {
	switch d.kind {
	case sqliteKind:
		return d.queryFormattedRows(`SELECT name, replace(replace(replace(sql, ' ', ''), char(10), ''), char(9), '')
			FROM sqlite_schema ORDER BY 1`)
	case sqlservers.PostgreSQL:
		return d.queryFormattedRows(`SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
			UNION SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, collation_name, column_default, is_nullable)
			FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1`)
	default:
		return d.queryFormattedRows(`SELECT CONCAT_WS(' ', TABLE_NAME, INDEX_NAME, NON_UNIQUE, SEQ_IN_INDEX, COLUMN_NAME)
			FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = DATABASE()
			UNION SELECT CONCAT_WS(' ', TABLE_NAME, ORDINAL_POSITION, COLUMN_NAME, COLUMN_TYPE, COLLATION_NAME, EXTRA, IS_NULLABLE)
			FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = DATABASE() ORDER BY 1`)
	}
}

func TestRestoreBackup_MatchesKineSchemaAndPreservesValues(t *testing.T) {
	t.Parallel()
	source := newDatabase(t, sqliteKind).initialize()
	source.insertRows(2500, "randomblob(i % 3000 + 1)", "NULL")
	source.exec(`INSERT INTO kine VALUES (3000, '/null', NULL, NULL, NULL, NULL, NULL, NULL, NULL), (3001, '', 0, 0, 0, 0, -1, x'', x''),
		(5000000000, '/it''s "a"\;--', 1, 0, 4999999999, 4999999998, 3600, x'00ff', randomblob(1500000))`)
	backup, _ := source.writeBackup()
	forEachKind(t, allKinds, func(t *testing.T, d *database) {
		if d.kind != sqliteKind {
			d = openServerDatabase(t, d.server, "new-`\"db")
		}
		d.mustRestore(backup)
		if diff := cmp.Diff(source.selectLiveRows(), d.selectLiveRows()); diff != "" {
			t.Errorf("rows: %s", diff)
		}
		const oldValuesQuery = `SELECT id, old_value FROM kine WHERE old_value IS NOT NULL AND id BETWEEN 3000 AND 5000000000 ORDER BY id`
		var expectedOldValues []string
		if d.kind == sqliteKind || d.kind == sqlservers.PostgreSQL {
			expectedOldValues = source.queryFormattedRows(oldValuesQuery)
		}
		testutil.ExpectEqual(t, "old values", expectedOldValues, d.queryFormattedRows(oldValuesQuery))
		if diff := cmp.Diff(newDatabase(t, d.kind).initialize().querySchema(), d.querySchema()); diff != "" {
			t.Errorf("schema (-kine +restore): %s", diff)
		}
		secondBackup, secondInfo := d.writeBackup()
		copied := newDatabase(t, sqliteKind)
		copied.mustRestore(secondBackup)
		if diff := cmp.Diff(source.selectLiveRows(), copied.selectLiveRows()); diff != "" {
			t.Errorf("rows of the second backup: %s", diff)
		}
		d.exec(`INSERT INTO kine (name) VALUES ('/next')`)
		if next := d.queryInt("SELECT MAX(id) FROM kine"); next != secondInfo.Revision+1 {
			t.Errorf("the next write got revision %d, expected %d + 1", next, secondInfo.Revision)
		}
	})
}

func TestRestoreBackup_RejectsCorruptBackupAndUnavailableTarget(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		valid, path := testutil.Must(os.ReadFile(format1Backup)), filepath.Join(t.TempDir(), "corrupt")
		corrupted := append([]byte{}, valid...)
		corrupted[len(valid)/3]++
		for _, content := range [][]byte{valid[:len(valid)-1], corrupted} {
			testutil.Must(0, os.WriteFile(path, content, 0o600))
			assertReason(t, d.restoreBackup(path), datastore.ReasonBackupDamaged)
		}
		d.assertFindings(lenientOptions, datastore.ReasonNoDatabase)

		kine := d.startKine()
		assertReason(t, d.restoreBackup(format1Backup), datastore.ReasonInUse)
		kine.Stop()
		d.Store = testutil.Must(datastore.FromDB(d.db, datastore.Engine(d.selectByEngine("postgres", "mysql"))))
		d.db.SetMaxIdleConns(5) // Idle connections of the caller's pool must not cause InUse.
		first, second := holdSession(t, d.db), holdSession(t, d.db)
		first()
		second()
		d.mustRestore(format1Backup)

		before := d.selectAllRows()
		assertReason(t, d.restoreBackup(format1Backup), datastore.ReasonNotEmpty)
		if diff := cmp.Diff(before, d.selectAllRows()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestRestoreBackup_DetectsKineOnDroppedDatabase(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		kine := d.startKine()
		// Kine starts to poll when an apiserver starts to watch.
		events := kine.Client.Watch(t.Context(), "/a")
		for seen := false; !seen; seen = len(events) > 0 {
			kine.MustPut(t, "/a", "1")
		}
		d.execOnServer("DROP DATABASE " + d.name + d.selectByEngine(" WITH (FORCE)", ""))
		assertReason(t, d.restoreBackup(format1Backup), datastore.ReasonInUse)
		d.assertFindings(lenientOptions, datastore.ReasonNoTable)
	})
}

func TestRestore_WaitsForKinePollInterval(t *testing.T) {
	t.Parallel()
	d := newDatabase(t, sqlservers.PostgreSQL)
	kine := d.startKine("--datastore-poll-interval", "3s")
	events := kine.Client.Watch(t.Context(), "/a")
	for len(events) == 0 {
		kine.MustPut(t, "/a", "1")
	}
	d.execOnServer("DROP DATABASE " + d.name + " WITH (FORCE)")
	step := datastore.Restore{Store: d.Store, Backup: format1Backup, StopServers: noopStopServers, KinePollInterval: 3 * time.Second}
	assertReason(t, testutil.Must(step.Next(t.Context(), upgrade.State{})).Action.Run(t.Context()), datastore.ReasonInUse)
}

func TestRestoreBackup_WithoutPermissionToListSessions(t *testing.T) {
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		d.Store = openStore(d.createAccount("restorer"))
		release := holdSession(t, d.db)
		if err := d.restoreBackup(format1Backup); d.kind == sqlservers.PostgreSQL {
			assertReason(t, err, datastore.ReasonInUse)
		} else {
			assertReason(t, err, datastore.ReasonDenied)
		}
		release()
		d.mustRestore(format1Backup)
	})
}

func TestRestore_ConnectionLimitOfOne(t *testing.T) {
	t.Parallel()
	source := newDatabase(t, sqliteKind).initialize()
	source.insertRows(600, "randomblob(4096)", "NULL")
	backup, _ := source.writeBackup()
	forEachKind(t, serverKinds[1:], func(t *testing.T, d *database) {
		d.Store = openStore(d.createAccount("single"))
		d.execOnServer("GRANT PROCESS ON *.* TO single", "ALTER USER single WITH MAX_USER_CONNECTIONS 1")
		// The step retries while the server still counts the previous, closed connection.
		testutil.Must(0, upgrade.Run(t.Context(), datastore.Restore{
			Store: d.Store, Backup: backup, StopServers: noopStopServers, TimeLimit: time.Minute,
		}))
		if diff := cmp.Diff(source.selectLiveRows(), d.selectLiveRows()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestRestoreBackup_InterruptedLeavesNoRows(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		// The connection is closed after all rows are loaded and indexed.
		p := d.startProxy(0, "ANALYZE")
		if _, err := datastore.RestoreBackup(p.blackholeCtx, p.Store, format1Backup); err == nil || p.blackholeCtx.Err() == nil {
			t.Fatalf("expected the restore to be interrupted, got %v", err)
		}
		kine := d.startKine()
		if keys := kine.List(t, 0); len(keys) != 1 {
			t.Errorf("expected only kine's health key, got %v", keys)
		}
		kine.Stop()
		d.mustRestore(format1Backup)
		if diff := cmp.Diff(newDatabase(t, d.kind).initialize().querySchema(), d.querySchema()); diff != "" {
			t.Errorf("schema (-kine +restore): %s", diff)
		}
		opts := lenientOptions
		opts.Token = "testdata"
		d.assertFindings(opts)
	})
}
