package datastore_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"modernc.org/sqlite"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// runKilledBackup is the subprocess of TestWriteBackup_KilledLeavesNoFile.
func runKilledBackup(databasePath, path string) {
	sqlite.MustRegisterScalarFunction("kill_process", 0, func(*sqlite.FunctionContext, []driver.Value) (driver.Value, error) {
		testutil.Must(0, testutil.Must(os.FindProcess(os.Getpid())).Kill())
		select {}
	})
	db := testutil.Must(sql.Open("sqlite", databasePath))
	store := testutil.Must(datastore.FromDB(db, datastore.SQLite))
	testutil.Must(datastore.WriteBackup(context.Background(), store, path, datastore.BackupOptions{}))
}

func TestWriteBackup_KilledLeavesNoFile(t *testing.T) {
	t.Parallel()
	source, directory := newPopulatedStore(t), t.TempDir()
	source.insertRows(3000)
	source.exec(`INSERT INTO kine (name) VALUES ('/last');
		ALTER TABLE kine RENAME TO stored;
		CREATE VIEW kine AS SELECT id, name, created, deleted, create_revision, prev_revision, lease, value,
			CASE name WHEN '/last' THEN kill_process() END AS old_value FROM stored`)
	output, err := exec.Command(testutil.Must(os.Executable()), "backup", source.path, filepath.Join(directory, "backup")).CombinedOutput()
	if err == nil || !strings.Contains(err.Error(), "killed") {
		t.Fatalf("the backup was not killed: %v\n%s", err, output)
	}
	if entries := testutil.Must(os.ReadDir(directory)); len(entries) > 0 {
		t.Errorf("expected an empty directory, got %v", entries)
	}
}

func TestBackup_NeverReplacesAnotherRunsFile(t *testing.T) {
	t.Parallel()
	step := datastore.Backup{Store: newPopulatedStore(t).Store, Path: filepath.Join(t.TempDir(), "backup")}
	// Each run has saved its intent before any has written the file.
	runIDs := []string{"a", "b", "c", "d", "e", "f"}
	var actions []upgrade.Action
	for _, runID := range runIDs {
		actions = append(actions, testutil.Must(step.Next(t.Context(), upgrade.State{RunID: runID})).Action)
	}
	errs := make([]error, len(runIDs))
	var runs sync.WaitGroup
	for i, action := range actions {
		runs.Go(func() { errs[i] = action.Run(t.Context()) })
	}
	runs.Wait()

	owner := testutil.Must(datastore.VerifyBackup(t.Context(), step.Path)).Run
	for i, runID := range runIDs {
		_, resumeErr := step.Next(t.Context(), upgrade.State{RunID: runID, Attempts: []upgrade.Attempt{{ID: "backup"}}})
		if isOwner := runID == owner; (errs[i] == nil) != isOwner || errors.Is(resumeErr, datastore.ReasonBackupExists) == isOwner {
			t.Errorf("run %s, with the file of run %s: got %v, and %v on resume", runID, owner, errs[i], resumeErr)
		}
	}
}
