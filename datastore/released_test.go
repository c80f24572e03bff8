package datastore_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// The outcome of the load action is lost, so only the recorded attempt distinguishes the restored rows from another
// cluster's.
func TestRestore_ResumeReleasedJournal(t *testing.T) {
	t.Parallel()
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		source, target, backup, stopCount := newPopulatedStore(t), newSQLiteStore(t), filepath.Join(t.TempDir(), "backup"), 0
		journaltest.Interrupt(t, journaltest.Scenario{
			Fixture: "27a4e7f/backup-restore", Checkpoint: journaltest.Checkpoint{Action: "load", OutcomeLost: true},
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
		}).End(outcome)
		if diff := cmp.Diff(source.selectLiveRows(), target.selectLiveRows()); diff != "" || stopCount != 1 {
			t.Errorf("expected the source's rows and 1 call of StopServers, got %d calls and:\n%s", stopCount, diff)
		}
	})
}

// The stored reason InUse keeps the step from calling StopServers again while another process has the database open.
func TestMove_ResumeReleasedJournal(t *testing.T) {
	t.Parallel()
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		source, target, backup, stopCount := newPopulatedStore(t), newSQLiteStore(t), filepath.Join(t.TempDir(), "backup"), 0
		stopClient := openInAnotherProcess(t, source.path)
		interrupted := journaltest.Interrupt(t, journaltest.Scenario{
			Fixture: "27a4e7f/move", Checkpoint: journaltest.Checkpoint{Action: "load", Failed: true},
			Steps: func() []upgrade.Step {
				return []upgrade.Step{
					datastore.Move{
						From: source.Store, To: target.Store, Path: backup,
						StopServers: func(context.Context) error { stopCount++; return nil },
					},
				}
			},
		})
		if status := interrupted.Pipeline.Tick(t.Context()); status.Reason != datastore.ReasonInUse || stopCount != 1 {
			t.Fatalf("expected reason InUse and 1 call of StopServers, got %d calls and %+v", stopCount, status)
		}
		stopClient()
		interrupted.End(outcome)
		if outcome == journaltest.RolledBack {
			if fileExists(target.path) || fileExists(backup) {
				t.Error("the aborted move created the target or the backup")
			}
		} else if diff := cmp.Diff(source.selectLiveRows(), target.selectLiveRows()); diff != "" {
			t.Errorf("rows (-source +target):\n%s", diff)
		}
	})
}

// openInAnotherProcess starts a process that keeps the file open until stop is called or the test ends.
func openInAnotherProcess(t *testing.T, path string) (stop func()) {
	file := testutil.Must(os.Open(path))
	defer file.Close()
	cmd := exec.CommandContext(t.Context(), "sleep", "600")
	cmd.Stdin = file
	testutil.Must(0, cmd.Start())
	stop = func() { _, _ = cmd.Process.Kill(), cmd.Wait() } // Both fail once the process has ended.
	t.Cleanup(stop)
	return stop
}
