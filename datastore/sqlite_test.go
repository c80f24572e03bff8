package datastore_test

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestRestore_PreservesOrphanedLog(t *testing.T) {
	t.Parallel()
	for _, variant := range []string{"moved", "truncated", "caller's pool"} {
		t.Run(variant, func(t *testing.T) {
			t.Parallel()
			f := newSQLiteStore(t)
			kine := f.startKine()
			kine.MustPut(t, "/registry/only-in-the-log", "1")
			expectedKeys, oldPath := kine.List(t, 0), f.path+".old"
			testutil.Must(0, os.Rename(f.path, oldPath))
			assertReason(t, datastore.CheckTarget(t.Context(), f.Store), datastore.ReasonInUse)
			assertReason(t, f.restoreBackup(format1Backup), datastore.ReasonInUse)
			kine.Stop()
			if variant != "moved" {
				testutil.Must(0, os.WriteFile(f.path, nil, 0o600))
			}
			if variant == "caller's pool" {
				db := testutil.Must(sql.Open("sqlite", f.path))
				defer db.Close()
				f.Store = testutil.Must(datastore.FromDB(db, datastore.SQLite))
			}

			before, opts := readDirectoryContents(filepath.Dir(f.path)), lenientOptions
			opts.WriteProbe = true
			assertFinding(t, variant, f.checkHealth(opts), datastore.ReasonNoDatabase, f.path+"-wal")
			_, err := datastore.WriteBackup(t.Context(), f.Store, filepath.Join(t.TempDir(), "backup"), datastore.BackupOptions{})
			assertReason(t, err, datastore.ReasonNoDatabase)
			testutil.Must(0, datastore.CheckTarget(t.Context(), f.Store))
			if !maps.Equal(before, readDirectoryContents(filepath.Dir(f.path))) {
				t.Fatal("a check or a backup changed the directory")
			}

			step := datastore.Restore{Store: f.Store, Backup: format1Backup, StopServers: noopStopServers}
			testutil.Must(0, upgrade.Run(t.Context(), step))
			logs := testutil.Must(filepath.Glob(f.path + "-wal.orphaned-*"))
			if len(logs) != 1 {
				t.Fatalf("expected 1 preserved log, got %v", logs)
			}
			decision := testutil.Must(step.Next(t.Context(), upgrade.State{Attempts: []upgrade.Attempt{{ID: "load"}}}))
			if !strings.Contains(decision.Message, logs[0]) {
				t.Errorf("expected %s in %q", logs[0], decision.Message)
			}
			assertFinding(t, variant, f.checkHealth(lenientOptions), datastore.ReasonLogPreserved, logs[0])

			testutil.Must(0, os.Rename(logs[0], oldPath+"-wal"))
			if diff := cmp.Diff(expectedKeys, kinetest.Start(t, kinetest.SQLite(oldPath)).List(t, 0)); diff != "" {
				t.Errorf("the previous database (-expected +got):\n%s", diff)
			}
			kinetest.AssertFindings(t, f.checkHealth(lenientOptions))
		})
	}
}

func TestCheck_ZeroedPage(t *testing.T) {
	t.Parallel()
	for name, condition := range map[string]string{
		"table leaf": "name = 'kine' AND pagetype = 'leaf'",
		"overflow":   "name = 'kine' AND pagetype = 'overflow' AND path LIKE '%+000000'",
		"index leaf": "name = 'kine_id_deleted_index' AND pagetype = 'leaf'",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newPopulatedStore(t)
			f.exec(`WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 600)
				INSERT INTO kine (name, created, deleted, prev_revision, lease, value)
				SELECT '/registry/pods/' || i, 1, 0, 0, 0, zeroblob(10000) FROM s`)
			kinetest.AssertFindings(t, f.checkHealth(lenientOptions))
			var pageNumber, pageSize int64
			db := testutil.Must(sql.Open("sqlite", f.path))
			query := `SELECT pageno, pgsize FROM dbstat WHERE ` + condition + ` LIMIT 1 OFFSET 1`
			testutil.Must(0, db.QueryRow(query).Scan(&pageNumber, &pageSize))
			testutil.Must(0, db.Close())
			file := testutil.Must(os.OpenFile(f.path, os.O_WRONLY, 0))
			testutil.Must(file.WriteAt(make([]byte, pageSize), (pageNumber-1)*pageSize))
			testutil.Must(0, file.Close())

			findings := f.checkHealth(lenientOptions)
			kinetest.AssertFindings(t, findings, datastore.ReasonCorrupt)
			if len(findings) > 0 && findings[0].Severity != upgrade.Critical {
				t.Errorf("expected a critical finding, got %s", findings)
			}
			if name == "table leaf" {
				move := datastore.Move{From: f.Store, To: newSQLiteStore(t).Store, Path: filepath.Join(t.TempDir(), "backup")}
				move.StopServers = func(context.Context) error { panic("unexpected call of StopServers") }
				assertReason(t, upgrade.Run(t.Context(), move), datastore.ReasonCorrupt)
			}
		})
	}
}

// Without a write-ahead log, quick_check gets a tenth of RenewDeadline.
func TestCheck_UnfinishedIntegrityCheckIsUnknown(t *testing.T) {
	t.Parallel()
	f, opts := newPopulatedStore(t), lenientOptions
	f.exec("PRAGMA journal_mode = DELETE")
	opts.RenewDeadline = 5 * time.Nanosecond
	if findings := f.checkHealth(opts); !findings.Has(datastore.ReasonIntegrityUnknown) || findings.Has(datastore.ReasonCorrupt) {
		t.Errorf("expected IntegrityUnknown and not Corrupt, got %s", findings)
	}
	opts.SkipIntegrityCheck = true
	kinetest.AssertFindings(t, f.checkHealth(opts), datastore.ReasonNoWAL, datastore.ReasonSlow)
}

func TestRestore_RejectsUnwritableDirectoryBeforeStop(t *testing.T) {
	t.Parallel()
	link := filepath.Join(t.TempDir(), "unmounted")
	testutil.Must(0, os.Symlink(link+".volume", link))
	for _, directory := range []string{link, "/proc"} {
		step := datastore.Restore{Store: openStore(fmt.Sprintf("sqlite://%s/state.db", directory)), Backup: format1Backup}
		step.StopServers = func(context.Context) error { panic("unexpected call of StopServers") }
		if err := upgrade.Run(t.Context(), step); err == nil || !strings.Contains(err.Error(), directory) {
			t.Errorf("%s: got %v", directory, err)
		}
	}
}
