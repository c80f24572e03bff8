package k3s

import (
	"context"
	"database/sql"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "modernc.org/sqlite"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

// Each transaction rewrites every page of the table, so a copy that mixes two states has two generations.
func TestCopySQLiteScript_IsConsistentUnderWrites(t *testing.T) {
	databasePath, copyDirectory := filepath.Join(t.TempDir(), "state.db"), filepath.Join(t.TempDir(), "copy")
	db := testutil.Must(sql.Open("sqlite", databasePath+"?_pragma=journal_mode(wal)&_pragma=synchronous(off)"))
	defer db.Close()
	_, err := db.ExecContext(t.Context(), `CREATE TABLE pages AS WITH RECURSIVE ids(id) AS
		(SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 200) SELECT 0 AS generation, zeroblob(3000) AS padding FROM ids`)
	testutil.NoError(t, err)

	// The writer slows down after each copy that is rejected, so the test also ends on a slow machine.
	var committed, rejectedCount atomic.Int64
	var writer sync.WaitGroup
	ctx, stopWriter := context.WithCancel(t.Context())
	defer writer.Wait()
	defer stopWriter()
	writer.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Duration(rejectedCount.Load()) * 2 * time.Millisecond) {
			if _, err := db.ExecContext(ctx, `UPDATE pages SET generation = generation + 1`); err == nil {
				committed.Add(1)
			}
		}
	})
	for consistentCount := 0; consistentCount < 15; {
		committedBefore := committed.Load()
		output, err := machine{Machine: Machine{Host: host.Local()}}.runScript(t.Context(), copySQLiteScript, databasePath,
			copyDirectory)
		testutil.NoError(t, err)
		if output != "consistent" {
			rejectedCount.Add(1)
			continue
		}
		consistentCount++
		var oldest, newest int64
		copied := testutil.Must(sql.Open("sqlite", filepath.Join(copyDirectory, "state.db")))
		err = copied.QueryRowContext(t.Context(), `SELECT MIN(generation), MAX(generation) FROM pages`).Scan(&oldest, &newest)
		if _ = copied.Close(); err != nil || oldest != newest || oldest < committedBefore {
			t.Errorf("the copy has generations %d to %d and error %v, expected one from %d on", oldest, newest, err, committedBefore)
		}
	}
	t.Logf("%d copies were rejected", rejectedCount.Load())
}
