package datastore_test

import (
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// format1Backup was written by the first release from a real kine. Every release must be able to read it.
const format1Backup = "testdata/format1.kine"

func openStore(endpoint string) *datastore.Store {
	return openStoreWithTLS(endpoint, datastore.TLSFiles{})
}

func openStoreWithTLS(endpoint string, files datastore.TLSFiles) *datastore.Store {
	e := testutil.Must(datastore.ParseEndpoint(endpoint, datastore.EndpointOptions{TLS: files}))
	return testutil.Must(datastore.Open(e, postgres.Driver{}, mysql.Driver{}, sqlite.Driver{}))
}

// sqliteStore is a SQLite datastore whose file may not exist yet.
type sqliteStore struct {
	*datastore.Store
	t    *testing.T
	path string
}

func newSQLiteStore(t *testing.T) sqliteStore {
	path := filepath.Join(t.TempDir(), "state.db")
	return sqliteStore{openStore(kinetest.SQLite(path)), t, path}
}

// newPopulatedStore returns a store, with no open connection, that was restored from format1Backup.
func newPopulatedStore(t *testing.T) sqliteStore {
	f := newSQLiteStore(t)
	testutil.Must(datastore.RestoreBackup(t.Context(), f.Store, format1Backup))
	return f
}

func (f sqliteStore) startKine() *kinetest.Kine { return kinetest.Start(f.t, kinetest.SQLite(f.path)) }

func (f sqliteStore) checkHealth(opts datastore.HealthOptions) upgrade.Findings {
	return datastore.Check(f.t.Context(), f.Store, opts)
}

// holdConnection executes statements on a connection that stays open until release is called.
func (f sqliteStore) holdConnection(statements string) (release func()) {
	db := testutil.Must(sql.Open("sqlite", f.path+"?_pragma=busy_timeout(60000)"))
	f.t.Cleanup(func() { _ = db.Close() })
	testutil.Must(db.Exec(statements))
	return func() { _ = db.Close() }
}

func (f sqliteStore) exec(statements string) { f.holdConnection(statements)() }

// selectAllRows returns the rows as SQL literals, which distinguish NULL, text and blob.
func (f sqliteStore) selectAllRows() []string { return f.selectRows("true") }

// selectLiveRows returns the rows that a restore copies.
func (f sqliteStore) selectLiveRows() []string { return f.selectRows(kinetest.LiveRowsCondition) }

// assertRestoredFrom checks that f has the source's live rows, followed only by the two rows of the bump.
func (f sqliteStore) assertRestoredFrom(source sqliteStore) {
	f.t.Helper()
	rows := f.selectAllRows()
	if diff := cmp.Diff(source.selectLiveRows(), rows[:max(len(rows)-2, 0)]); diff != "" || !strings.Contains(rows[len(rows)-1], "'gap-") {
		f.t.Errorf("rows (-source +target):\n%.5000s\nlast row: %.200s", diff, rows[len(rows)-1])
	}
}

func (f sqliteStore) readRevision() int64 {
	return testutil.Must(datastore.ObserveHealth(f.t.Context(), f.Store, lenientOptions)).Revision
}

func (f sqliteStore) selectRows(condition string) (rows []string) {
	db := testutil.Must(sql.Open("sqlite", f.path+"?_pragma=busy_timeout(60000)"))
	defer db.Close()
	result := testutil.Must(db.Query(`SELECT concat_ws(' ', id, quote(name), quote(created), quote(deleted), quote(create_revision),
		quote(prev_revision), quote(lease), quote(value), quote(old_value)) FROM kine WHERE ` + condition + ` ORDER BY id`))
	for result.Next() {
		var row string
		testutil.Must(0, result.Scan(&row))
		rows = append(rows, row)
	}
	return testutil.Must(rows, result.Err())
}

// insertRows inserts rowCount rows with values of 1 KiB.
func (f sqliteStore) insertRows(rowCount int) {
	f.exec(fmt.Sprintf(`WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < %d)
		INSERT INTO kine (name, created, deleted, prev_revision, lease, value)
		SELECT '/fill/' || random(), 1, 0, 0, 0, randomblob(1024) FROM s`, rowCount))
}

// readDirectoryContents returns the content of each file in dir, by name.
func readDirectoryContents(dir string) map[string]string {
	files := map[string]string{}
	for _, entry := range testutil.Must(os.ReadDir(dir)) {
		files[entry.Name()] = string(testutil.Must(os.ReadFile(filepath.Join(dir, entry.Name()))))
	}
	return files
}

func assertReason(t *testing.T, err error, expected upgrade.Reason) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Errorf("got %v, expected %s", err, expected)
	}
}
