package upgrade_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

const childJournalVariable = "QUORATE_TEST_CHILD_JOURNAL"

// startChild runs the current test again in a new process, and returns once that has printed a line and stopped.
func startChild(t *testing.T, journalPath string) *exec.Cmd {
	t.Helper()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childJournalVariable+"="+journalPath)
	stdout, err := child.StdoutPipe()
	if err == nil {
		err = child.Start()
	}
	if err == nil {
		_, err = bufio.NewReader(stdout).ReadString('\n')
	}
	if err == nil {
		_, err = syscall.Wait4(child.Process.Pid, nil, syscall.WUNTRACED, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
	return child
}

// newHangingStep returns a step whose first attempt prints a line, stops its process, and fails when its context ends.
func newHangingStep(timeout time.Duration) upgrade.Step {
	return basicStep{"hook", func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
		if s.Returned("hook") {
			return upgrade.Done(""), nil
		}
		return upgrade.Do(upgrade.Action{ID: "hook", Repeatable: true, Timeout: timeout, Run: func(ctx context.Context) error {
			if len(s.Attempts) > 0 {
				return nil
			}
			fmt.Println("started")
			if err := syscall.Kill(os.Getpid(), syscall.SIGSTOP); err != nil {
				return err
			}
			<-ctx.Done()
			return upgrade.Errorf(upgrade.Failed, reasonTest, "%w", ctx.Err())
		}}), nil
	}}
}

func TestRun_SIGSTOPDuringActionStartsNoRollback(t *testing.T) {
	const stepTimeout = 8 * time.Second
	if path := os.Getenv(childJournalVariable); path != "" {
		p := upgrade.Pipeline{
			Journal: upgrade.FileJournal(path), StepTimeout: stepTimeout, Steps: []upgrade.Step{
				newHangingStep(stepTimeout / 2),
			},
		}
		_ = p.Run(t.Context()) // The parent reads the result from the journal.
		os.Exit(0)
	}
	journal := upgrade.FileJournal(filepath.Join(t.TempDir(), "journal"))
	child := startChild(t, string(journal))
	time.Sleep(stepTimeout + time.Second)
	testutil.NoError(t, child.Process.Signal(syscall.SIGCONT))
	testutil.NoError(t, child.Wait())
	expectEqual(t, "reason", upgrade.ReasonSucceeded, mustInspect(t, journal).Reason)
}

func TestTick_WaitsForStoppedProcessButNotForKilledOne(t *testing.T) {
	buildPipeline := func(path string) upgrade.Pipeline {
		return upgrade.Pipeline{
			Journal: basicJournal{Journal: upgrade.FileJournal(path)}, Steps: []upgrade.Step{newHangingStep(time.Hour)},
		}
	}
	if path := os.Getenv(childJournalVariable); path != "" {
		t.Fatal(buildPipeline(path).Run(t.Context()))
	}
	path := filepath.Join(t.TempDir(), "journal")
	child, p := startChild(t, path), buildPipeline(path)
	expectError(t, p.Tick(t.Context()).Err, upgrade.Blocked, upgrade.ReasonActionInFlight)
	testutil.NoError(t, child.Process.Kill())
	_ = child.Wait()
	tickUntil(t, p, upgrade.ReasonSucceeded)
}

func TestTick_ResumesImmediatelyUnderFileLock(t *testing.T) {
	buildPipeline := func(path string) upgrade.Pipeline {
		return upgrade.Pipeline{Journal: upgrade.FileJournal(path), Steps: []upgrade.Step{newHangingStep(time.Hour)}}
	}
	if path := os.Getenv(childJournalVariable); path != "" {
		t.Fatal(buildPipeline(path).Run(t.Context()))
	}
	path := filepath.Join(t.TempDir(), "journal")
	child := startChild(t, path)
	testutil.NoError(t, child.Process.Kill())
	_ = child.Wait()
	tickUntil(t, buildPipeline(path), upgrade.ReasonSucceeded)
}
