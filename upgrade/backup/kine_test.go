package backup_test

import (
	"bytes"
	"database/sql"
	"fmt"
	"path/filepath"
	"testing"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/backup"
)

func openSQLiteStore(path string) *datastore.Store {
	endpoint := testutil.Must(datastore.ParseEndpoint(kinetest.SQLite(path), datastore.EndpointOptions{}))
	return testutil.Must(datastore.Open(endpoint, sqlite.Driver{}))
}

// listExportedKeys exports target, restores it, and lists its keys through kine.
func listExportedKeys(t *testing.T, a archive.Archive, target archive.Target) map[string]string {
	t.Helper()
	var exported bytes.Buffer
	_, err := backup.Export(t.Context(), a, target, &exported)
	testutil.NoError(t, err)
	path := filepath.Join(t.TempDir(), "state.db")
	testutil.Must(datastore.RestoreBackupFrom(t.Context(), openSQLiteStore(path), &exported))
	kine := kinetest.Start(t, kinetest.SQLite(path))
	defer kine.Stop()
	return kine.List(t, 0)
}

// The other engines, and faults, are tested in internal/testing/e2e/datastore.
func TestKine_SaveRunAndExport(t *testing.T) {
	t.Parallel()
	path, identity := filepath.Join(t.TempDir(), "state.db"), testutil.Must(age.GenerateX25519Identity())
	store := &faultyStore{Directory: archive.Directory(t.TempDir())}
	reader := archive.Archive{Store: store, Identities: []age.Identity{identity}}
	writer := backup.Writer{
		Source: backup.Kine(openSQLiteStore(path)), Store: store, Recipients: []age.Recipient{identity.Recipient()}, TakeoverDelay: -1,
	}
	kine := kinetest.Start(t, kinetest.SQLite(path))
	kine.MustPut(t, "/registry/deleted", "1")
	saved := testutil.Must(writer.Save(t.Context()))

	running := startWriter(t, writer)
	beforeDeletion := kine.MustPut(t, "/registry/kept", "1")
	lastRevision := kine.MustDelete(t, "/registry/deleted")
	running.waitForRevision(lastRevision)
	running.stop()
	for _, revision := range []int64{saved.Revision, beforeDeletion, lastRevision} {
		testutil.ExpectEqual(t, fmt.Sprint("keys at revision ", revision),
			kine.List(t, revision), listExportedKeys(t, reader, archive.Target{Revision: revision}))
	}

	// With kine stopped, no row follows the late one, and nothing fills its id.
	kine.Stop()
	db := testutil.Must(sql.Open("sqlite", path+"?_pragma=busy_timeout(60000)"))
	defer db.Close()
	const insert = `INSERT INTO kine VALUES (?, ?, 1, 0, 0, 0, 0, x'00', NULL)`
	testutil.Must(db.Exec(insert, lastRevision+2, "/registry/early"))
	running = startWriter(t, writer)
	running.waitForRevision(lastRevision + 2)
	createdCount := store.createdCount.Load()
	testutil.Must(db.Exec(insert, lastRevision+1, "/registry/late"))
	running.waitForStatus("a segment for the late row", func(backup.Status) bool { return store.createdCount.Load() > createdCount })
	running.stop()
	testutil.ExpectEqual(t, "keys with the late row",
		kinetest.Start(t, kinetest.SQLite(path)).List(t, 0), listExportedKeys(t, reader, archive.Target{}))
	testutil.ExpectEqual(t, "the number of bases", 1, testutil.Must(reader.Verify(t.Context())).BaseCount)
}
