package datastore_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func noopStopServers(context.Context) error { return nil }

func fileExists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func TestBackupAndRestore_ResumeAfterCrash(t *testing.T) {
	t.Parallel()
	steptest.Run(t, func(t *testing.T) steptest.World {
		source, target, backup := newPopulatedStore(t), newSQLiteStore(t), filepath.Join(t.TempDir(), "backup")
		var stopCount int
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{
					datastore.Gate{Store: source.Store, Options: lenientOptions},
					datastore.Backup{Store: source.Store, Path: backup},
					datastore.Restore{
						Store: target.Store, Backup: backup, StopServers: func(context.Context) error { stopCount++; return nil },
					},
					datastore.WaitHealthy{Store: target.Store, Options: lenientOptions},
				}
			},
			Invariant: func(t *testing.T) {
				if fileExists(target.path) && stopCount == 0 {
					t.Error("restored before the servers were stopped")
				}
			},
			Done: func(*testing.T) { target.assertRestoredFrom(source) },
		}
	})
}

func TestMove_ResumeAfterCrashKeepsLastWrite(t *testing.T) {
	t.Parallel()
	steptest.Run(t, func(t *testing.T) steptest.World {
		source, target, backup := newPopulatedStore(t), newSQLiteStore(t), filepath.Join(t.TempDir(), "backup")
		stop := func(ctx context.Context) error {
			source.insertRows(1) // Simulate a write during shutdown.
			return ctx.Err()
		}
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{datastore.Move{From: source.Store, To: target.Store, Path: backup, StopServers: stop}}
			},
			Done: func(t *testing.T) {
				target.assertRestoredFrom(source)
				if len(target.selectRows("name LIKE '/fill/%'")) == 0 {
					t.Error("the last write is missing")
				}
			},
		}
	})
}

func TestSteps_RejectBeforeStopServers(t *testing.T) {
	t.Parallel()
	cluster, emptyTarget, path := newPopulatedStore(t), newSQLiteStore(t), filepath.Join(t.TempDir(), "backup")
	corrupted := testutil.Must(os.ReadFile(format1Backup))
	corrupted[len(corrupted)-1]++
	testutil.Must(0, os.WriteFile(path, corrupted, 0o600))
	testutil.Must(0, os.Symlink(path+".volume", path+".unmounted"))
	stop := func(context.Context) error {
		t.Error("unexpected call of StopServers")
		return nil
	}
	for _, c := range []struct {
		step     upgrade.Step
		expected upgrade.Reason
	}{
		{datastore.Restore{Store: emptyTarget.Store, Backup: path, StopServers: stop}, datastore.ReasonBackupDamaged},
		{datastore.Restore{Store: cluster.Store, Backup: format1Backup, StopServers: stop}, datastore.ReasonNotEmpty},
		{datastore.Move{From: cluster.Store, To: cluster.Store, Path: path + "2", StopServers: stop}, datastore.ReasonNotEmpty},
		{datastore.Move{From: emptyTarget.Store, To: emptyTarget.Store, Path: path + "2", StopServers: stop}, datastore.ReasonNoDatabase},
		{datastore.Move{From: cluster.Store, To: emptyTarget.Store, Path: path, StopServers: stop}, datastore.ReasonBackupExists},
		{datastore.Move{From: cluster.Store, To: emptyTarget.Store, Path: path + "/file", StopServers: stop}, datastore.ReasonBackupFile},
		{
			datastore.Move{
				From: cluster.Store, To: emptyTarget.Store, Path: path + ".unmounted/file", StopServers: stop,
			}, datastore.ReasonBackupFile,
		},
		{
			datastore.Move{
				From: cluster.Store, To: emptyTarget.Store, Path: "/proc/read-only-even-for-root", StopServers: stop,
			}, datastore.ReasonBackupFile,
		},
		{datastore.Backup{Store: cluster.Store, Path: path}, datastore.ReasonBackupExists},
		{datastore.Restore{Store: emptyTarget.Store, Backup: format1Backup}, upgrade.ReasonBadInput},
		{
			datastore.Restore{
				Store: emptyTarget.Store, Backup: format1Backup,
				StopServers: func(context.Context) error { return errors.New("hook failed") },
			}, upgrade.ReasonStepFailed,
		},
		{datastore.Backup{Store: cluster.Store}, upgrade.ReasonBadInput},
		{datastore.Backup{}, upgrade.ReasonBadInput},
		{datastore.Restore{}, upgrade.ReasonBadInput},
		{datastore.Move{}, upgrade.ReasonBadInput},
		{datastore.Gate{}, upgrade.ReasonBadInput},
		{datastore.WaitHealthy{}, upgrade.ReasonBadInput},
	} {
		assertReason(t, upgrade.Run(t.Context(), c.step), c.expected)
	}
	if fileExists(emptyTarget.path) {
		t.Error("the target was created")
	}
}

func TestMove_WaitsForRemainingClient(t *testing.T) {
	t.Parallel()
	source, target := newPopulatedStore(t), newSQLiteStore(t)
	kine := source.startKine()
	backup := filepath.Join(t.TempDir(), "backup")
	var waited bool
	testutil.Must(0, upgrade.Pipeline{
		Name:  "move",
		Steps: []upgrade.Step{datastore.Move{From: source.Store, To: target.Store, Path: backup, StopServers: noopStopServers}},
		OnEvent: func(e upgrade.Event) {
			if e.Reason == datastore.ReasonInUse && !waited {
				waited = !fileExists(backup)
				kine.MustPut(t, "/registry/late", "1")
				kine.Stop()
			}
		},
	}.Run(t.Context()))
	if diff := cmp.Diff(source.selectLiveRows(), target.selectLiveRows()); diff != "" || !waited {
		t.Errorf("waited: %t\n%s", waited, diff)
	}
}

func TestMove_DetectsSourceChange(t *testing.T) {
	t.Parallel()
	source := newPopulatedStore(t)
	move := datastore.Move{
		From: source.Store, To: newSQLiteStore(t).Store, Path: filepath.Join(t.TempDir(), "backup"), StopServers: noopStopServers,
	}
	state := upgrade.State{RunID: "run"}
	testutil.Must(0, testutil.Must(move.Next(t.Context(), state)).Action.Run(t.Context()))
	source.insertRows(1)
	_, err := move.Next(t.Context(), state)
	if !errors.Is(err, datastore.ReasonSourceChanged) || upgrade.ClassOf(err) != upgrade.NeedsOperator {
		t.Errorf("expected SourceChanged with class NeedsOperator, got %v", err)
	}
}

func TestRestore_RecognizesLateCommit(t *testing.T) {
	t.Parallel()
	for isOwnRestore, expected := range map[bool]upgrade.Reason{true: "", false: datastore.ReasonNotEmpty} {
		target := newSQLiteStore(t)
		err := upgrade.Run(t.Context(), datastore.Restore{Store: target.Store, Backup: format1Backup,
			StopServers: func(context.Context) error {
				if testutil.Must(0, target.restoreBackup(format1Backup)); !isOwnRestore {
					target.exec("UPDATE kine SET value = 'of another cluster', old_value = NULL")
				}
				return nil
			}})
		if (expected == "") != (err == nil) || (err != nil && !errors.Is(err, expected)) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}

func TestGate_FailsWhereWaitHealthyWaits(t *testing.T) {
	t.Parallel()
	f := newSQLiteStore(t)
	assertReason(t, upgrade.Run(t.Context(), datastore.Gate{Store: f.Store, AcceptRisks: listReasons(datastore.ReasonNoDatabase)}),
		datastore.ReasonNoDatabase)
	testutil.Must(0, upgrade.Pipeline{
		Name:  "start",
		Steps: []upgrade.Step{datastore.WaitHealthy{Store: f.Store, Options: lenientOptions, TimeLimit: time.Minute}},
		OnEvent: func(e upgrade.Event) {
			if e.Reason == datastore.ReasonNoDatabase {
				testutil.Must(0, f.restoreBackup(format1Backup))
			}
		},
	}.Run(t.Context()))

	gate := datastore.Gate{Store: f.Store, Options: lenientOptions}
	testutil.Must(0, os.Chmod(f.path, 0o400))
	d := testutil.Must(gate.Next(t.Context(), upgrade.State{}))
	if d.Verdict != upgrade.VerdictWait || d.Reason != datastore.ReasonReadOnly {
		t.Errorf("expected Wait with reason ReadOnly, got %+v", d)
	}
	gate.AcceptRisks = listReasons(datastore.ReasonReadOnly)
	testutil.Must(0, upgrade.Run(t.Context(), gate))
	gate.Options.Token = "another cluster's"
	assertReason(t, upgrade.Run(t.Context(), gate), datastore.ReasonTokenMismatch)
}

func TestSteps_ValidationErrorNamesField(t *testing.T) {
	t.Parallel()
	store := newSQLiteStore(t).Store
	for expected, step := range map[string]upgrade.Step{
		"Gate.Store must be": datastore.Gate{},
		"WaitHealthy.TimeLimit must not be negative, got -1s": datastore.WaitHealthy{Store: store, TimeLimit: -time.Second},
		"Backup.Path must name":                               datastore.Backup{Store: store},
		"Restore.StopServers is required":                     datastore.Restore{Store: store, Backup: format1Backup},
		"Restore.Backup must name":                            datastore.Restore{Store: store, StopServers: noopStopServers},
		"Move.To must be":                                     datastore.Move{From: store, Path: "backup", StopServers: noopStopServers},
	} {
		_, err := step.Next(t.Context(), upgrade.State{})
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) {
			t.Errorf("expected BadInput with %q, got %v", expected, err)
		}
	}
}
