package upgrade_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/internal/journallog"
)

// meteredJournal counts the bytes that a save does not share with the previous one.
type meteredJournal struct {
	upgrade.MemoryJournal
	writtenBytes int
}

func (j *meteredJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	unchangedSize, _ := journallog.FindPrefix(data, revision)
	j.writtenBytes += len(data) - unchangedSize
	return j.MemoryJournal.Save(ctx, data, revision)
}

// countedStep has one action and one undo, and counts its observations.
type countedStep struct {
	name      string
	callCount *atomic.Int64
}

func (c countedStep) Name() string { return c.name }

func (c countedStep) propose(s upgrade.State, id string) (upgrade.Decision, error) {
	if c.callCount.Add(1); s.ForStep(c.name).Returned(id) {
		return upgrade.Done("done"), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: id, Summary: id + " " + c.name, Run: func(context.Context) error { return nil },
	}), nil
}

func (c countedStep) Next(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	return c.propose(s, "do")
}

func (c countedStep) Undo(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	return c.propose(s, "undo")
}

func newCountedSteps(count int, callCount *atomic.Int64) (steps []upgrade.Step) {
	for i := range count {
		steps = append(steps, countedStep{fmt.Sprintf("step %05d", i), callCount})
	}
	return steps
}

// Allocated bytes are a proxy for CPU time, which cannot be measured reliably on a loaded machine.
func TestRun_CostIsLinear(t *testing.T) {
	inBranches := func(isConcurrent bool) func([]upgrade.Step) []upgrade.Step {
		return func(steps []upgrade.Step) []upgrade.Step {
			return []upgrade.Step{
				upgrade.Together{Title: "all", Lanes: slices.Collect(slices.Chunk(steps, 3)), Concurrent: isConcurrent},
			}
		}
	}
	for name, c := range map[string]struct {
		stepCount   int
		applyLayout func([]upgrade.Step) []upgrade.Step
	}{
		"steps":               {300, slices.Clone[[]upgrade.Step]},
		"sequential branches": {150, inBranches(false)},
		"concurrent branches": {150, inBranches(true)},
	} {
		t.Run(name, func(t *testing.T) {
			measureCosts := func(stepCount int) (costs map[string]float64) {
				synctest.Test(t, func(t *testing.T) {
					var callCount atomic.Int64
					var before, after runtime.MemStats
					journal := new(meteredJournal)
					p := upgrade.Pipeline{
						Journal: journal,
						Steps: append(c.applyLayout(newCountedSteps(stepCount, &callCount)),
							newFailingStep(upgrade.Failed)),
					}
					runtime.ReadMemStats(&before)
					expectError(t, p.Run(t.Context()), upgrade.Failed, reasonTest)
					runtime.ReadMemStats(&after)
					expectEqual(t, "Left.Kept", 0, len(mustInspect(t, journal).Left.Kept))
					costs = map[string]float64{
						"observations": float64(callCount.Load()), "written bytes": float64(journal.writtenBytes),
						"allocated bytes": float64(after.TotalAlloc - before.TotalAlloc),
					}
				})
				return costs
			}
			small, large := measureCosts(c.stepCount), measureCosts(10*c.stepCount)
			for metric := range small {
				// Slices and maps grow geometrically, so allocations get a margin.
				limit := 12.0
				if metric == "allocated bytes" {
					limit = 15
				}
				t.Logf("%s: %.0f, then %.0f", metric, small[metric], large[metric])
				if large[metric] > limit*small[metric] {
					t.Errorf("ten times the steps cost %.1f times the %s", large[metric]/small[metric], metric)
				}
			}
		})
	}
}

// startLongRun returns a pipeline whose file journal ends with updates.
func startLongRun(t *testing.T) (p upgrade.Pipeline, path string) {
	t.Helper()
	journal := newFileJournal(t)
	p = upgrade.Pipeline{Journal: journal, Steps: newCountedSteps(300, new(atomic.Int64))}
	for range 3 {
		testutil.NoError(t, p.Tick(t.Context()).Err)
	}
	expectEqual(t, "journal ends with an update", true, journallog.EndsWithUpdate(readFile(t, string(journal))))
	return p, string(journal)
}

func TestFileJournal_AppendsInPlaceAndIgnoresInterruptedAppend(t *testing.T) {
	p, path := startLongRun(t)
	writeFile(t, path, append(readFile(t, path), `{"update":{"phase":"Succeeded"`+strings.Repeat("\x00\n", 2000)...))
	before, _ := os.Stat(path)
	expectEqual(t, "step", 3, mustInspect(t, p.Journal).StepNumber)
	testutil.NoError(t, p.Tick(t.Context()).Err)
	after, _ := os.Stat(path)
	expectEqual(t, "file is the same", true, os.SameFile(before, after))
	expectEqual(t, "step", 4, mustInspect(t, p.Journal).StepNumber)
}

func TestFileJournal_RejectsTruncatedOrAlteredUpdates(t *testing.T) {
	p, path := startLongRun(t)
	intact := readFile(t, path)
	lines := slices.Collect(bytes.Lines(intact))
	variants := [][]byte{slices.Concat(lines[:len(lines)-1]...), slices.Concat(slices.Delete(slices.Clone(lines), 2, 3)...)}
	for offset := 0; offset < len(intact); offset += 97 {
		altered := slices.Clone(intact)
		altered[offset] ^= 1
		variants = append(variants, intact[:offset], altered)
	}
	for _, variant := range variants {
		writeFile(t, path, variant)
		expectError(t, p.Tick(t.Context()).Err, upgrade.NeedsOperator, upgrade.ReasonJournalDamaged)
	}
}

func TestFileJournal_RemovesTemporaryFilesOfKilledSaves(t *testing.T) {
	journal := newFileJournal(t)
	temporaryPath := filepath.Join(filepath.Dir(string(journal)), ".journal.123.tmp")
	writeFile(t, temporaryPath, []byte("{"))
	testutil.NoError(t, upgrade.Pipeline{Journal: journal}.Run(t.Context()))
	_, err := os.Stat(temporaryPath)
	expectEqual(t, "file is deleted", true, errors.Is(err, os.ErrNotExist))
}

func tickUntilEnded(t testing.TB, p upgrade.Pipeline) error {
	for {
		if status := p.Tick(t.Context()); status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator {
			return status.Err
		}
	}
}

type loadCountingJournal struct {
	upgrade.MemoryJournal
	loadCount int
}

func (j *loadCountingJournal) Load(ctx context.Context) ([]byte, string, error) {
	j.loadCount++
	return j.MemoryJournal.Load(ctx)
}

func TestTick_ReloadsLargeJournalOnlyAfterExternalSave(t *testing.T) {
	journal := new(loadCountingJournal)
	p := upgrade.Pipeline{Journal: journal, Steps: newCountedSteps(4000, new(atomic.Int64))}
	for range 20 {
		testutil.NoError(t, p.Tick(t.Context()).Err)
	}
	expectEqual(t, "load count", 1, journal.loadCount)
	testutil.NoError(t, upgrade.Pause(t.Context(), journal))
	expectError(t, tickUntilEnded(t, p), upgrade.NeedsOperator, upgrade.ReasonPauseRequested)
	expectEqual(t, "changed steps", 20, len(mustInspect(t, journal).Changed))
}

// A journal of format 2, with updates and in the middle of a rollback, must open in every later release.
func TestRun_ResumesFormat2(t *testing.T) {
	journal := newFileJournal(t)
	writeFile(t, string(journal), readFile(t, "testdata/journal-2.jsonl"))
	f := &fixture{switches: map[string]bool{"lock": true, "a": true}}
	expectError(t, buildFormat2Pipeline(f, journal).Run(t.Context()), upgrade.Failed, reasonTest)
	f.expectChanges(t, "-a -lock")
	expectEqual(t, "undone steps", 18, len(mustInspect(t, journal).Left.Undone))
}

func buildFormat2Pipeline(f *fixture, journal upgrade.Journal) upgrade.Pipeline {
	steps := newCountedSteps(19, new(atomic.Int64))
	together := upgrade.Together{Title: "all", Lanes: [][]upgrade.Step{steps[:2], steps[2:4]}, Concurrent: true}
	return upgrade.Pipeline{Name: "stored", Journal: journal, Steps: slices.Concat(
		[]upgrade.Step{f.lockStep(), f.undoableStep("a"), together}, steps[4:], []upgrade.Step{
			f.undoableStep("b"), newFailingStep(upgrade.Failed),
		},
	)}
}

// Each tick replays the updates, while Run keeps its record in memory. Both must produce the same record.
func TestExport_EqualsForRunAndTick(t *testing.T) {
	comparedLine := regexp.MustCompile(`"outcome"|"summary"|together\.|: done`)
	exportLines := func(runToEnd func(upgrade.Pipeline)) (lines []string) {
		journal, steps := new(upgrade.MemoryJournal), newCountedSteps(60, new(atomic.Int64))
		runToEnd(upgrade.Pipeline{Journal: journal, Steps: append(slices.Clone(steps[:30]),
			upgrade.Together{
				Title: "all", Lanes: slices.Collect(slices.Chunk(steps[30:], 3)), Concurrent: true,
			}, newFailingStep(upgrade.Failed))})
		data, err := upgrade.Export(t.Context(), journal)
		testutil.NoError(t, err)
		for line := range strings.Lines(string(data)) {
			if comparedLine.MatchString(line) {
				lines = append(lines, line)
			}
		}
		return lines
	}
	byRun := exportLines(func(p upgrade.Pipeline) { expectError(t, p.Run(t.Context()), upgrade.Failed, reasonTest) })
	expectEqual(t, "run has every attempt", true, len(byRun) > 4*60)
	expectEqual(t, "run", byRun, exportLines(func(p upgrade.Pipeline) {
		expectError(t, tickUntilEnded(t, p), upgrade.Failed, reasonTest)
	}))
}

func TestRun_RollsBackWhenJournalIsFull(t *testing.T) {
	upgrade.SetMaxForwardSize(t, 16<<10)
	f := newFixture()
	err := upgrade.Run(t.Context(), append([]upgrade.Step{
		f.lockStep(), f.undoableStep("a"),
	}, newCountedSteps(100, new(atomic.Int64))...)...)
	expectError(t, err, upgrade.Failed, upgrade.ReasonJournalUnavailable)
	f.expectChanges(t, "+lock +a -a -lock")
}

func TestPipeline_KeepsOutcomeWhileJournalIsUnavailable(t *testing.T) {
	drivers := map[string]func(context.Context, upgrade.Pipeline) error{
		"Run": func(ctx context.Context, p upgrade.Pipeline) error { return p.Run(ctx) },
		"Tick": func(ctx context.Context, p upgrade.Pipeline) error {
			for {
				status := p.Tick(ctx)
				if status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator {
					return status.Err
				}
				time.Sleep(status.RequeueAfter)
			}
		},
	}
	for name, runToEnd := range drivers {
		for _, outage := range []time.Duration{2 * time.Second, 2 * time.Minute} {
			for _, actionErr := range []error{nil, upgrade.Errorf(upgrade.Failed, reasonTest, "injected error")} {
				runInBubble(t, fmt.Sprint(name, "/", outage, "/", actionErr), func(t *testing.T) {
					var outageEnd time.Time
					callCount := 0
					err := runToEnd(t.Context(), upgrade.Pipeline{
						Journal: &faultyJournal{shouldFail: func(int) bool { return time.Now().Before(outageEnd) }},
						Steps: []upgrade.Step{upgrade.Func("call", func(context.Context) error {
							callCount, outageEnd = callCount+1, time.Now().Add(outage)
							return actionErr
						})},
					})
					expectEqual(t, "class and calls", []any{upgrade.ClassOf(actionErr), 1}, []any{
						upgrade.ClassOf(err), callCount,
					})
					expectEqual(t, "error is the action's", actionErr != nil, errors.Is(err, reasonTest))
				})
			}
		}
	}
}

// lossyJournal reports the save of an outcome as failed, after it has taken effect.
type lossyJournal struct{ upgrade.MemoryJournal }

func (j *lossyJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	revision, err := j.MemoryJournal.Save(ctx, data, revision)
	if err == nil && bytes.Contains(data, []byte(`"returned"`)) && bytes.Contains(data, []byte(`"Running"`)) {
		return "", errors.New("connection reset")
	}
	return revision, err
}

func TestRun_ContinuesIfResponseToSaveOfOutcomeIsLost(t *testing.T) {
	callCount := 0
	p := upgrade.Pipeline{
		Journal: new(lossyJournal), Steps: []upgrade.Step{
			upgrade.Func("call", func(context.Context) error { callCount++; return nil }),
		},
	}
	testutil.NoError(t, p.Run(t.Context()))
	expectEqual(t, "call count", 1, callCount)
}
