package datastore_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func (f sqliteStore) writeBackup() string {
	path := filepath.Join(f.t.TempDir(), "backup.kine")
	testutil.Must(datastore.WriteBackup(f.t.Context(), f.Store, path, datastore.BackupOptions{}))
	return path
}

func (f sqliteStore) restoreBackup(backup string) error {
	_, err := datastore.RestoreBackup(f.t.Context(), f.Store, backup)
	return err
}

func TestRestoreBackup_ReadsFormat1(t *testing.T) {
	t.Parallel()
	f := newPopulatedStore(t)
	expected := map[string]string{
		"/registry/health":           `created 2, modified 2: "{\"health\":\"true\"}"`,
		"/registry/configmaps/a/one": `created 4, modified 6: "second"`,
		"/registry/secrets/a/two":    `created 5, modified 5: "\x00\xff\r\n"`,
	}
	if diff := cmp.Diff(expected, f.startKine().List(t, 0)); diff != "" {
		t.Error(diff)
	}
	opts := lenientOptions
	opts.Token = "testdata"
	kinetest.AssertFindings(t, f.checkHealth(opts))
}

func TestWriteBackup_ConsistentUnderConcurrentWrites(t *testing.T) {
	t.Parallel()
	source, target := newPopulatedStore(t), newSQLiteStore(t)
	source.insertRows(2000)
	kine := source.startKine()
	kine.MustPut(t, "/registry/pods/a/only-in-the-log", "1")
	stop := kine.StartWrites(t)
	backup := source.writeBackup()
	stop()
	info := testutil.Must(datastore.VerifyBackup(t.Context(), backup))
	testutil.Must(0, target.restoreBackup(backup))

	for _, path := range []string{backup, target.path} {
		if mode := testutil.Must(os.Stat(path)).Mode(); mode != 0o600 {
			t.Errorf("%s: expected mode 0600, got %s", path, mode)
		}
	}
	target.startKine().AssertBumped(t, kine.MustPut(t, "/next", "1"), kine.List(t, info.Revision))
}

func TestRestoreBackup_PreservesEdgeCaseValues(t *testing.T) {
	t.Parallel()
	source, target := newPopulatedStore(t), newSQLiteStore(t)
	source.exec(`INSERT INTO kine VALUES (99, '/null', NULL, NULL, NULL, NULL, NULL, NULL, NULL), (101, '', 0, 0, 0, 0, -1, x'', x''),
		(102, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
		(5000000000, '/it''s "é";--', 1, 0, 4999999999, 4999999998, 3600, x'00', randomblob(1500000))`)
	testutil.Must(0, target.restoreBackup(source.writeBackup()))
	target.assertRestoredFrom(source)

	source.exec(`INSERT INTO kine (name, value) VALUES ('/huge', zeroblob(16 * 1024 * 1024 + 1))`)
	_, err := datastore.WriteBackup(t.Context(), source.Store, filepath.Join(t.TempDir(), "b"), datastore.BackupOptions{})
	assertReason(t, err, datastore.ReasonDoesNotFit)
}

func TestRestoreBackup_CorruptBackupLeavesTargetUnchanged(t *testing.T) {
	t.Parallel()
	target, path := newSQLiteStore(t), filepath.Join(t.TempDir(), "corrupt")
	assertRejected := func(data []byte, expected ...upgrade.Reason) {
		t.Helper()
		testutil.Must(0, os.WriteFile(path, data, 0o600))
		err := target.restoreBackup(path)
		if err == nil || !slices.Contains(expected, upgrade.AsError(err).Reason) || !upgrade.AsError(err).NotApplied {
			t.Fatalf("%d bytes: got %v, expected %s", len(data), err, expected)
		}
	}
	valid := testutil.Must(os.ReadFile(format1Backup))
	for i := range valid {
		assertRejected(valid[:i], datastore.ReasonBackupDamaged)
		corrupted := slices.Clone(valid)
		corrupted[i] ^= 1 << (i % 8)
		assertRejected(corrupted, datastore.ReasonBackupDamaged, datastore.ReasonBackupFormat)
	}
	assertRejected(append(slices.Clone(valid), '\n'), datastore.ReasonBackupDamaged)
	assertRejected(slices.Concat(valid, valid), datastore.ReasonBackupDamaged)
	assertRejected(bytes.ReplaceAll(valid, []byte("\n"), []byte("\r\n")), datastore.ReasonBackupDamaged)
	assertRejected(bytes.Replace(valid, []byte("backup 1"), []byte("backup 2"), 1), datastore.ReasonBackupFormat)
	assertReason(t, target.restoreBackup(t.TempDir()), datastore.ReasonBackupFile)
	assertReason(t, target.restoreBackup(path+".missing"), datastore.ReasonBackupFile)
	if files := readDirectoryContents(filepath.Dir(target.path)); len(files) > 0 {
		t.Errorf("expected an empty target directory, got %v", slices.Collect(maps.Keys(files)))
	}
}

func TestRestoreBackup_RejectsNonEmptyTarget(t *testing.T) {
	t.Parallel()
	cluster, text := newPopulatedStore(t), newSQLiteStore(t)
	testutil.Must(0, os.WriteFile(text.path, bytes.Repeat([]byte("notes\n"), 100), 0o600))
	for f, expected := range map[sqliteStore]upgrade.Reason{cluster: datastore.ReasonNotEmpty, text: datastore.ReasonCorrupt} {
		before := readDirectoryContents(filepath.Dir(f.path))
		assertReason(t, f.restoreBackup(format1Backup), expected)
		if !maps.Equal(before, readDirectoryContents(filepath.Dir(f.path))) {
			t.Error("the rejected restore modified the target's directory")
		}
	}
}

func TestRestoreBackup_RejectsFileInUse(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		parameters string
		remove     bool
	}{
		"WAL mode":         {parameters: "?_journal_mode=WAL"},
		"rollback journal": {parameters: "?_busy_timeout=30000"},
		"deleted file":     {"?_journal_mode=WAL", true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newSQLiteStore(t)
			kine := kinetest.Start(t, "sqlite://"+f.path+c.parameters)
			if c.remove {
				testutil.Must(0, errors.Join(os.Remove(f.path), os.Remove(f.path+"-wal"), os.Remove(f.path+"-shm")))
			}
			assertReason(t, f.restoreBackup(format1Backup), datastore.ReasonInUse)
			kine.Stop()
			testutil.Must(0, f.restoreBackup(format1Backup)) // The rows of kine's first start do not count as cluster data.
			f.assertRestoredFrom(newPopulatedStore(t))
		})
	}
	t.Run("open in this process", func(t *testing.T) {
		t.Parallel()
		f := newSQLiteStore(t)
		f.holdConnection("PRAGMA journal_mode = WAL; CREATE TABLE other (a)")
		assertReason(t, f.restoreBackup(format1Backup), datastore.ReasonInUse)
	})
}

func TestWriteBackup_FailureKeepsExistingFile(t *testing.T) {
	t.Parallel()
	f := newPopulatedStore(t)
	backup := f.writeBackup()
	write := func(ctx context.Context, store *datastore.Store, path string, replace bool) error {
		_, err := datastore.WriteBackup(ctx, store, path, datastore.BackupOptions{Replace: replace})
		return err
	}
	before := readDirectoryContents(filepath.Dir(backup))
	empty := newPopulatedStore(t)
	empty.exec("DELETE FROM kine")
	canceled, cancel := context.WithCancel(t.Context())
	cancel()

	assertReason(t, write(t.Context(), f.Store, backup, false), datastore.ReasonBackupExists)
	assertReason(t, write(t.Context(), f.Store, f.path, true), datastore.ReasonBackupExists)
	assertReason(t, write(t.Context(), f.Store, backup+"/file", true), datastore.ReasonBackupFile)
	assertReason(t, write(t.Context(), empty.Store, backup, true), datastore.ReasonNoTable)
	assertReason(t, write(t.Context(), newSQLiteStore(t).Store, backup, true), datastore.ReasonNoDatabase)
	if err := write(canceled, f.Store, backup, true); !errors.Is(err, context.Canceled) {
		t.Errorf("expected context.Canceled, got %v", err)
	}
	if !maps.Equal(before, readDirectoryContents(filepath.Dir(backup))) {
		t.Error("a failed backup modified the directory of the existing backup")
	}
	f.insertRows(1)
	testutil.Must(0, write(t.Context(), f.Store, backup, true))
	if info := testutil.Must(datastore.VerifyBackup(t.Context(), backup)); info.Rows != int64(len(f.selectAllRows())) {
		t.Errorf("the backup was not replaced: %s", info)
	}
}

func TestWriteBackup_CreatesPrivateDirectory(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "backups", "today", "backup")
	written := testutil.Must(datastore.WriteBackup(t.Context(), newPopulatedStore(t).Store, path, datastore.BackupOptions{}))
	if info := testutil.Must(datastore.VerifyBackup(t.Context(), path)); info.Rows != written.Rows {
		t.Errorf("read %s, wrote %s", info, written)
	}
	if mode := testutil.Must(os.Stat(filepath.Dir(path))).Mode().Perm(); mode != 0o700 {
		t.Errorf("expected directory mode 700, got %o", mode)
	}
}

func TestWriteBackup_RemovesStaleTemporaryFile(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	testutil.Must(0, os.WriteFile(filepath.Join(dir, ".backup.12345.tmp"), []byte("quorate kine backup 1\n"), 0o600))
	testutil.Must(datastore.WriteBackup(t.Context(), newPopulatedStore(t).Store, filepath.Join(dir, "backup"), datastore.BackupOptions{}))
	if diff := cmp.Diff([]string{"backup"}, slices.Collect(maps.Keys(readDirectoryContents(dir)))); diff != "" {
		t.Error(diff)
	}
}

// killingDriver sends SIGKILL to its own process during a restore, after SQLite has spilled rows to the file.
type killingDriver struct{ sqlite.Driver }

func (killingDriver) Copy(ctx context.Context, conn *sql.Conn, table string, _ []string, next func() ([]any, error)) error {
	for range 3000 { // This exceeds the page cache of 2 MiB.
		testutil.Must(conn.ExecContext(ctx, "INSERT INTO "+table+" VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", testutil.Must(next())...))
	}
	testutil.Must(0, testutil.Must(os.FindProcess(os.Getpid())).Kill())
	select {}
}

// TestMain also runs the subprocesses of the tests that kill a restore or a backup.
func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == "restore" {
		endpoint := testutil.Must(datastore.ParseEndpoint(os.Args[2], datastore.EndpointOptions{}))
		store := testutil.Must(datastore.Open(endpoint, killingDriver{}))
		testutil.Must(datastore.RestoreBackup(context.Background(), store, os.Args[3]))
		return
	}
	if len(os.Args) == 4 && os.Args[1] == "backup" {
		runKilledBackup(os.Args[2], os.Args[3])
		return
	}
	m.Run()
}

func TestRestoreBackup_KilledLeavesNoRows(t *testing.T) {
	t.Parallel()
	source, target, targetCopy := newPopulatedStore(t), newSQLiteStore(t), newSQLiteStore(t)
	source.insertRows(3500)
	backup := source.writeBackup()
	output, err := exec.Command(testutil.Must(os.Executable()), "restore", kinetest.SQLite(target.path), backup).CombinedOutput()
	if err == nil || !fileExists(target.path+"-journal") || testutil.Must(os.Stat(target.path)).Size() == 0 {
		t.Fatalf("expected the restore to be killed during its transaction: %v\n%s", err, output)
	}
	findings := target.checkHealth(lenientOptions)
	kinetest.AssertFindings(t, findings, datastore.ReasonHotJournal)
	assertFinding(t, target.path, findings, datastore.ReasonHotJournal, "killed restore")

	testutil.Must(0, os.CopyFS(filepath.Dir(targetCopy.path), os.DirFS(filepath.Dir(target.path))))
	if keys := targetCopy.startKine().List(t, 0); len(keys) != 1 {
		t.Errorf("expected only kine's health key, got %v", keys)
	}
	testutil.Must(0, upgrade.Run(t.Context(), datastore.Restore{Store: target.Store, Backup: backup, StopServers: noopStopServers}))
	target.assertRestoredFrom(source)
}

func FuzzVerifyBackup(f *testing.F) {
	valid := testutil.Must(os.ReadFile(format1Backup))
	f.Add(valid)
	path := filepath.Join(f.TempDir(), "backup")
	f.Fuzz(func(t *testing.T, data []byte) {
		testutil.Must(0, os.WriteFile(path, data, 0o600))
		if _, err := datastore.VerifyBackup(t.Context(), path); (err == nil) != bytes.Equal(data, valid) {
			t.Errorf("only the unmodified backup must be accepted, got %v", err)
		}
	})
}
