package upgrade_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// startWaitingRun returns a pipeline whose file journal is waiting at its second step.
func startWaitingRun(t *testing.T, f *fixture) (p upgrade.Pipeline, path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "new", "journal.json")
	p = upgrade.Pipeline{
		Name: "test", Journal: upgrade.FileJournal(path), Steps: []upgrade.Step{f.undoableStep("a"), newWaitingStep()},
	}
	tickUntil(t, p, reasonTest)
	return p, path
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	testutil.NoError(t, err)
	return data
}

func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	testutil.NoError(t, os.WriteFile(path, data, 0o600))
}

func TestPipeline_RejectsCorruptJournal(t *testing.T) {
	replace := func(from, to string) func([]byte) []byte {
		return func(data []byte) []byte { return bytes.Replace(data, []byte(from), []byte(to), 1) }
	}
	for name, c := range map[string]struct {
		corrupt  func([]byte) []byte
		expected upgrade.Reason
	}{
		"empty":        {func([]byte) []byte { return nil }, upgrade.ReasonJournalDamaged},
		"truncated":    {func(data []byte) []byte { return data[:len(data)/2] }, upgrade.ReasonJournalDamaged},
		"altered":      {replace(`"current": 1`, `"current": 0`), upgrade.ReasonJournalDamaged},
		"other JSON":   {func([]byte) []byte { return []byte("{}") }, upgrade.ReasonJournalDamaged},
		"newer format": {replace(`"format": 2`, `"format": 3`), upgrade.ReasonJournalFormat},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture()
			p, path := startWaitingRun(t, f)
			corrupted := c.corrupt(readFile(t, path))
			writeFile(t, path, corrupted)
			f.switches["a"] = false
			_, planErr := p.Plan(t.Context())
			for _, err := range []error{
				p.Run(t.Context()), p.Tick(t.Context()).Err, p.ClearEnded(t.Context()), p.Abort(t.Context()), planErr,
			} {
				if !errors.Is(err, c.expected) {
					t.Errorf("got %v, expected %s", err, c.expected)
				}
			}
			f.expectChanges(t, "+a")
			expectEqual(t, "journal", string(corrupted), string(readFile(t, path)))
		})
	}
}

func TestFileJournal_AcceptsByteOrderMarkAndCRLF(t *testing.T) {
	p, path := startWaitingRun(t, newFixture())
	writeFile(t, path, append([]byte("\ufeff"), bytes.ReplaceAll(readFile(t, path), []byte("\n"), []byte("\r\n"))...))
	expectEqual(t, "reason", reasonTest, p.Tick(t.Context()).Reason)
}

func TestPipeline_RejectsJournalOfAnotherPipeline(t *testing.T) {
	f := newFixture()
	p, _ := startWaitingRun(t, f)
	for expected, other := range map[string]upgrade.Pipeline{
		`its name is "test"`: {Name: "other", Steps: p.Steps},
		`step 1 is "a"`:      {Name: p.Name, Steps: []upgrade.Step{f.undoableStep("b"), newWaitingStep()}},
		"has 2 steps":        {Name: p.Name, Steps: p.Steps[:1]},
	} {
		other.Journal = p.Journal
		err := errors.Join(other.ClearEnded(t.Context()), other.Run(t.Context()))
		if expectError(t, err, upgrade.Invalid, upgrade.ReasonJournalMismatch); !strings.Contains(err.Error(), expected) {
			t.Errorf("error %q does not contain %q", err, expected)
		}
	}
}

func TestClearEnded_AllowsAnotherPipeline(t *testing.T) {
	f, journal := newFixture(), newFileJournal(t)
	for _, name := range []string{"a", "b"} {
		p := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{f.undoableStep(name)}}
		testutil.NoError(t, errors.Join(p.ClearEnded(t.Context()), p.Run(t.Context())))
	}
	f.expectChanges(t, "+a +b")
}

func TestStartOrResume_ResumesUnfinishedRunAndRepeatsEndedOne(t *testing.T) {
	calls := ""
	p := upgrade.Pipeline{Journal: newFileJournal(t)}
	for _, name := range []string{"a", "b"} {
		p.Steps = append(p.Steps, upgrade.Func(name, func(context.Context) error { calls += name; return nil }))
	}
	testutil.NoError(t, errors.Join(p.Tick(t.Context()).Err, p.StartOrResume(t.Context()), p.StartOrResume(t.Context())))
	expectEqual(t, "calls", "abab", calls)
}

func TestFileJournal_LockExcludesRunButNotPlan(t *testing.T) {
	path := filepath.Join(t.TempDir(), "j")
	p := upgrade.Pipeline{Journal: upgrade.FileJournal(path)}
	p.Steps = []upgrade.Step{upgrade.Func("inside", func(ctx context.Context) error {
		expectError(t, p.Run(ctx), upgrade.Blocked, upgrade.ReasonJournalBusy)
		_, err := p.Plan(ctx)
		return err
	})}
	testutil.NoError(t, p.Run(t.Context()))
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 {
		t.Errorf("expected a file with mode 0600, got %v and error %v", info, err)
	}
}

func TestJournal_RejectsStaleRevision(t *testing.T) {
	for _, j := range []upgrade.Journal{new(upgrade.MemoryJournal), newFileJournal(t)} {
		if _, err := j.Save(t.Context(), []byte("first"), ""); err != nil {
			t.Fatal(err)
		}
		_, err := j.Save(t.Context(), []byte("second"), "")
		expectError(t, err, upgrade.Blocked, upgrade.ReasonJournalBusy)
	}
}

func TestRun_MasksSecretsInJournalEventsAndError(t *testing.T) {
	path := filepath.Join(t.TempDir(), "j")
	var events strings.Builder
	err := upgrade.Pipeline{
		Journal: upgrade.FileJournal(path), OnEvent: func(e upgrade.Event) { events.WriteString(e.String()) },
		Steps: []upgrade.Step{upgrade.Func("connect", func(ctx context.Context) error {
			upgrade.Progress(ctx, "trying --password=hunter2")
			return errors.New("dial postgres://k3s:hunter2@db/k3s and root:hunter2@tcp(db)/k3s with token=hunter2")
		})},
	}.Run(t.Context())
	for source, text := range map[string]string{
		"journal": string(readFile(t, path)), "events": events.String(), "error": err.Error(),
	} {
		if strings.Contains(text, "hunter2") || !strings.Contains(text, "k3s:***@db") {
			t.Errorf("expected masked credentials in the %s, got: %s", source, text)
		}
	}
}

// A journal of format 1, in the middle of a rollback, must open in every later release.
func TestRun_ResumesFormat1(t *testing.T) {
	path := filepath.Join(t.TempDir(), "j")
	writeFile(t, path, readFile(t, "testdata/journal-1.json"))
	f := &fixture{switches: map[string]bool{"lock": true, "a": true}}
	err := upgrade.Pipeline{
		Name: "stored", Journal: upgrade.FileJournal(path), Steps: []upgrade.Step{
			f.lockStep(), f.undoableStep("a"), f.undoableStep("b"), newFailingStep(upgrade.Failed),
		},
	}.Run(t.Context())
	expectError(t, err, upgrade.Failed, reasonTest)
	f.expectChanges(t, "-a -lock")
}

func FuzzJournal(f *testing.F) {
	seed, err := os.ReadFile("testdata/journal-1.json")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		journal, f := new(upgrade.MemoryJournal), newFixture()
		if _, err := journal.Save(t.Context(), data, ""); err != nil {
			t.Fatal(err)
		}
		if err := (upgrade.Pipeline{
			Journal: journal, Steps: []upgrade.Step{f.undoableStep("a")},
		}).Run(t.Context()); err == nil || len(f.changes) > 0 {
			t.Errorf("expected an error and no change for a foreign journal, got %v and %v", err, f.changes)
		}
	})
}

func TestRun_RetriesSlowJournalUntilTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		journal := &faultyJournal{shouldFail: func(save int) bool {
			if save == 2 { // the first action's outcome
				time.Sleep(time.Minute)
			}
			return save == 2
		}}
		testutil.NoError(t, upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{f.undoableStep("a")}}.Run(t.Context()))

		journal = &faultyJournal{shouldFail: func(int) bool { time.Sleep(time.Minute); return true }}
		expectError(t, upgrade.Pipeline{
			Journal: journal, Steps: []upgrade.Step{f.undoableStep("b")},
		}.Run(t.Context()), upgrade.Transient, upgrade.ReasonJournalUnavailable)
	})
}
