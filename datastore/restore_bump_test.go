package datastore_test

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestRestoreBackup_BumpsAboveEarlierRestores(t *testing.T) {
	t.Parallel()
	source := newSQLiteStore(t)
	kine := source.startKine()
	kine.MustPut(t, "/registry/a", "monday")
	older, olderKeys := source.writeBackup(), kine.List(t, 0)
	kine.MustPut(t, "/registry/a", "tuesday")
	newer, newerKeys := source.writeBackup(), kine.List(t, 0)
	seenRevision := kine.MustPut(t, "/registry/lost", "1")

	restore := func(backup string, keys map[string]string) sqliteStore {
		t.Helper()
		target := newSQLiteStore(t)
		testutil.Must(0, target.restoreBackup(backup))
		seenRevision = target.startKine().AssertBumped(t, seenRevision, keys)
		return target
	}
	restore(newer, newerKeys)
	restore(restore(newer, newerKeys).writeBackup(), newerKeys)
	restore(older, olderKeys)
}

// Kine compacts only above its compact revision. A superseded row below it would be listed once its key had no other.
func TestRestoreBackup_DeletedKeyStaysDeletedAfterCompaction(t *testing.T) {
	t.Parallel()
	source, target := newSQLiteStore(t), newSQLiteStore(t)
	kine := source.startKine()
	for _, key := range []string{"/registry/updated", "/registry/deleted"} {
		kine.MustPut(t, key, "1")
		kine.MustPut(t, key, "2")
	}
	kine.MustDelete(t, "/registry/deleted")
	testutil.Must(0, target.restoreBackup(source.writeBackup()))

	kine = kinetest.Start(t, kinetest.SQLite(target.path), "--compact-min-retain", "0")
	kine.MustPut(t, "/registry/deleted", "3")
	kine.MustDelete(t, "/registry/deleted")
	kine.MustDelete(t, "/registry/updated")
	revision := kine.MustPut(t, "/last", "1")
	testutil.Must(kine.Client.Compact(t.Context(), revision))
	health := testutil.Must(datastore.ObserveHealth(t.Context(), target.Store, lenientOptions))
	if keys := kine.List(t, 0); len(keys) != 1 || health.Compaction.Revision != revision {
		t.Errorf("expected only the health key at compact revision %d, got %v at %d", revision, keys, health.Compaction.Revision)
	}
}

// copyBackupWithTime returns the path of a copy of backup whose BackupInfo.Time is backupTime.
func copyBackupWithTime(t *testing.T, backup string, backupTime time.Time) string {
	info, data := testutil.Must(datastore.VerifyBackup(t.Context(), backup)), testutil.Must(os.ReadFile(backup))
	summaryEnd := len(data) - sha256.Size - 4
	info.Time = backupTime
	summary := testutil.Must(json.Marshal(info))
	data = slices.Concat(data[:summaryEnd-int(binary.BigEndian.Uint32(data[summaryEnd:]))], summary)
	data = binary.BigEndian.AppendUint32(data, uint32(len(summary)))
	checksum, path := sha256.Sum256(data), filepath.Join(t.TempDir(), "backup")
	testutil.Must(0, os.WriteFile(path, append(data, checksum[:]...), 0o600))
	return path
}

func TestRestore_ClockBehindBackup(t *testing.T) {
	t.Parallel()
	backup, target := copyBackupWithTime(t, format1Backup, time.Now().AddDate(1, 0, 0)), newSQLiteStore(t)
	assertReason(t, target.restoreBackup(backup), datastore.ReasonClockBehind)
	step := datastore.Restore{Store: target.Store, Backup: backup, StopServers: noopStopServers}
	_, err := step.Next(t.Context(), upgrade.State{})
	assertReason(t, err, datastore.ReasonClockBehind)

	step.MinRevision = 1 << 55
	testutil.Must(0, upgrade.Run(t.Context(), step))
	if revision := target.readRevision(); revision != step.MinRevision {
		t.Fatalf("expected revision %d, got %d", step.MinRevision, revision)
	}
	// The revision is now ahead of the clock. Each restore of its backup must still increase it.
	backup, seenRevision := target.writeBackup(), step.MinRevision
	for range 2 {
		next := newSQLiteStore(t)
		testutil.Must(0, next.restoreBackup(backup))
		if next.readRevision() <= seenRevision+100 {
			t.Errorf("expected a revision above %d, got %d", seenRevision+100, next.readRevision())
		}
		seenRevision = next.readRevision()
	}
}

// The first release loaded the rows unchanged. Its run may be resumed with the outcome of that load unknown.
func TestRestore_ResumeReleasedJournalWithoutBump(t *testing.T) {
	t.Parallel()
	target := newSQLiteStore(t)
	kine := target.startKine()
	kine.MustPut(t, "/registry/a", "1")
	kine.Stop()
	step := datastore.Restore{Store: target.Store, Backup: target.writeBackup(), StopServers: noopStopServers}
	decision := testutil.Must(step.Next(t.Context(), upgrade.State{Attempts: []upgrade.Attempt{{ID: "load"}}}))
	if !decision.IsDone() || !strings.Contains(decision.Message, "not bumped") {
		t.Errorf("expected Done with \"not bumped\", got %+v", decision)
	}
}

func TestRestore_RejectsRestoreOfAnotherBackup(t *testing.T) {
	t.Parallel()
	source, target := newPopulatedStore(t), newSQLiteStore(t)
	backup := source.writeBackup()
	source.insertRows(1)
	laterBackup := source.writeBackup()
	err := upgrade.Run(t.Context(), datastore.Restore{Store: target.Store, Backup: backup, StopServers: func(context.Context) error {
		return target.restoreBackup(laterBackup)
	}})
	assertReason(t, err, datastore.ReasonNotEmpty)
	if diff := cmp.Diff(source.selectLiveRows(), target.selectLiveRows()); diff != "" {
		t.Error(diff)
	}
}
