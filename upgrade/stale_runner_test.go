package upgrade_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// basicJournal hides the optional methods of a journal. afterSave, if set, is called after each save.
type basicJournal struct {
	upgrade.Journal
	afterSave func()
}

func (j basicJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	revision, err := j.Journal.Save(ctx, data, revision)
	if j.afterSave != nil {
		j.afterSave()
	}
	return revision, err
}

// callOnce returns a function that calls fn on its first call only.
func callOnce(fn func()) func() {
	var isCalled atomic.Bool
	return func() {
		if !isCalled.Swap(true) {
			fn()
		}
	}
}

// forEachLayout runs test in a synctest bubble for three layouts of a step: alone, in a sequential Together, and in a
// concurrent one.
func forEachLayout(t *testing.T, test func(t *testing.T, applyLayout func(upgrade.Step) upgrade.Step)) {
	t.Helper()
	inTogether := func(isConcurrent bool) func(upgrade.Step) upgrade.Step {
		return func(step upgrade.Step) upgrade.Step {
			other := switchStep{switchSet: newSwitchSet(), name: "other"}
			return upgrade.Together{
				Title: "together " + step.Name(), Lanes: [][]upgrade.Step{{step}, {other}}, Concurrent: isConcurrent,
			}
		}
	}
	for name, applyLayout := range map[string]func(upgrade.Step) upgrade.Step{
		"alone": func(step upgrade.Step) upgrade.Step { return step }, "sequential": inTogether(false),
		"concurrent": inTogether(true),
	} {
		runInBubble(t, name, func(t *testing.T) { test(t, applyLayout) })
	}
}

func TestPipeline_ReplacedRunnerStartsNoAction(t *testing.T) {
	for _, stallPoint := range []string{"save", "event"} {
		t.Run(stallPoint, func(t *testing.T) {
			forEachLayout(t, func(t *testing.T, applyLayout func(upgrade.Step) upgrade.Step) {
				f, journal := newFixture(), new(upgrade.MemoryJournal)
				// No time passes for the stale runner, so only the journal shows that it was replaced.
				// For the successor, whose clock is an hour ahead, the lease has expired.
				stale := upgrade.Pipeline{
					Journal: basicJournal{Journal: journal}, Steps: []upgrade.Step{applyLayout(f.undoableStep("a"))},
				}
				successor := upgrade.Pipeline{Journal: journal, Steps: stale.Steps}
				successorCtx := syncutil.WithWallClock(t.Context(), func() time.Time { return time.Now().Add(time.Hour) })
				stall := callOnce(func() { testutil.NoError(t, successor.Run(successorCtx)) })
				if stallPoint == "save" {
					stale.Journal = basicJournal{journal, stall}
				} else {
					stale.OnEvent = func(upgrade.Event) { stall() }
				}
				expectError(t, stale.Run(t.Context()), upgrade.Blocked, upgrade.ReasonJournalBusy)
				f.expectChanges(t, "+a")
			})
		})
	}
}

func TestPipeline_ObservesAgainAfterStall(t *testing.T) {
	forEachLayout(t, func(t *testing.T, applyLayout func(upgrade.Step) upgrade.Step) {
		f, isSafe := newFixture(), true
		guarded := basicStep{"guarded", func(context.Context, upgrade.State) (upgrade.Decision, error) {
			if !isSafe {
				return upgrade.Decision{}, upgrade.Errorf(upgrade.NeedsOperator, reasonTest, "no quorum")
			}
			d, err := f.decide("a", true)
			d.Action.Repeatable, d.Action.ForwardOnly = false, true
			return d, err
		}}
		p := newPipeline(applyLayout(guarded))
		p.Journal = basicJournal{p.Journal, callOnce(func() {
			time.Sleep(2 * time.Second)
			isSafe = false
		})}
		expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, reasonTest)
		f.expectChanges(t, "")
		expectEqual(t, "changed steps", nil, mustInspect(t, p.Journal).Changed)
		isSafe = true
		testutil.NoError(t, p.Run(t.Context()))
		f.expectChanges(t, "+a")
	})
}

func TestPipeline_DoesNotObserveAgainWithoutDelay(t *testing.T) {
	// A journal that is always slow costs one more observation, and not one for each action.
	for saveDuration, expectedCount := range map[time.Duration]int{0: 6, 3 * time.Second: 7} {
		synctest.Test(t, func(t *testing.T) {
			f, callCount := newFixture(), 0
			p := upgrade.Pipeline{Journal: basicJournal{new(upgrade.MemoryJournal), func() { time.Sleep(saveDuration) }}}
			for _, name := range []string{"a", "b", "c"} {
				p.Steps = append(p.Steps, basicStep{name, func(context.Context, upgrade.State) (upgrade.Decision, error) {
					callCount++
					time.Sleep(10 * time.Second)
					return f.decide(name, true)
				}})
			}
			testutil.NoError(t, p.Run(t.Context()))
			expectEqual(t, "call count of Next", expectedCount, callCount)
		})
	}
}

// newSlowStep returns a step whose first action takes duration, even if its context ends.
func newSlowStep(duration time.Duration) (step upgrade.Step, callCount *atomic.Int32) {
	callCount = new(atomic.Int32)
	var isDone atomic.Bool
	return basicStep{"slow", func(context.Context, upgrade.State) (upgrade.Decision, error) {
		if isDone.Load() {
			return upgrade.Done(""), nil
		}
		return upgrade.Do(upgrade.Action{
			ID: "slow", Summary: "restart", Repeatable: true, Timeout: 5 * time.Minute,
			Run: func(context.Context) error {
				if callCount.Add(1) == 1 {
					time.Sleep(duration)
				}
				isDone.Store(true)
				return nil
			},
		}), nil
	}}, callCount
}

func TestPipeline_SuccessorWaitsForActionInFlight(t *testing.T) {
	forEachLayout(t, func(t *testing.T, applyLayout func(upgrade.Step) upgrade.Step) {
		step, callCount := newSlowStep(4 * time.Minute)
		p := newPipeline(applyLayout(step))
		result := make(chan upgrade.Status)
		go func() { result <- p.Tick(t.Context()) }()
		for range 3 {
			time.Sleep(time.Minute)
			expectError(t, p.Tick(t.Context()).Err, upgrade.Blocked, upgrade.ReasonActionInFlight)
		}
		testutil.NoError(t, p.Run(t.Context()))
		testutil.NoError(t, (<-result).Err)
		expectEqual(t, "call count", 1, callCount.Load())
	})
}

func TestPipeline_SuccessorActsAfterTimeoutOrSettle(t *testing.T) {
	for _, isSettled := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			step, callCount := newSlowStep(time.Hour)
			p, start := newPipeline(step), time.Now()
			result := make(chan error)
			go func() { result <- p.Run(t.Context()) }()
			if synctest.Wait(); isSettled {
				testutil.NoError(t, p.Settle(t.Context(), false))
			}
			testutil.NoError(t, p.Run(t.Context()))
			expectEqual(t, "minutes waited", map[bool]int{false: 5, true: 0}[isSettled], int(time.Since(start).Minutes()))
			expectError(t, <-result, upgrade.Blocked, upgrade.ReasonJournalBusy)
			expectEqual(t, "call count", 2, callCount.Load())
		})
	}
}

func TestPipeline_ClearEndedWaitsForActionOfAbandonedRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		step, _ := newSlowStep(4 * time.Minute)
		p := newPipeline(step)
		result := make(chan error)
		go func() { result <- p.Run(t.Context()) }()
		synctest.Wait()
		_, err := upgrade.Abandon(t.Context(), p.Journal)
		testutil.NoError(t, err)
		expectError(t, p.ClearEnded(t.Context()), upgrade.Blocked, upgrade.ReasonActionInFlight)
		expectError(t, <-result, upgrade.Blocked, upgrade.ReasonJournalBusy)
		testutil.NoError(t, p.ClearEnded(t.Context()))
	})
}

// breakableLock is a lock step that reports a broken lock.
type breakableLock struct {
	cleanerStep
	fixture    *fixture
	isReadable *bool
}

func (l breakableLock) CheckLock(_ context.Context, s upgrade.State) error {
	switch {
	case !*l.isReadable:
		return errors.New("connection refused")
	case s.Returned("+lock") && !l.fixture.switches["lock"]:
		return upgrade.Errorf(upgrade.NeedsOperator, upgrade.ReasonLockLost, "the lock was broken")
	}
	return nil
}

func TestPipeline_BrokenLockPreventsActionsUntilAbandoned(t *testing.T) {
	forEachLayout(t, func(t *testing.T, applyLayout func(upgrade.Step) upgrade.Step) {
		f := newFixture()
		lock := upgrade.WithTimeout(breakableLock{f.lockStep(), f, new(true)}, time.Minute)
		p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{
			applyLayout(lock), cleanerStep{
				basicStep{"stage", f.newSetFunc("stage", true)}, f.newSetFunc("stage", false),
			}, f.undoableStep("a"), applyLayout(f.undoableStep("b")),
		}}
		p.OnEvent = func(e upgrade.Event) {
			if e.Message == "+b" {
				f.switches["lock"] = false
			}
		}
		expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, upgrade.ReasonLockLost)
		testutil.NoError(t, p.Abort(t.Context()))
		expectError(t, p.Run(t.Context()), upgrade.NeedsOperator, upgrade.ReasonLockLost)
		f.expectChanges(t, "+lock +stage +a")
		testutil.NoError(t, p.Abandon(t.Context()))
		expectError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
		f.expectChanges(t, "+lock +stage +a -stage")
	})
}

func TestPipeline_UnreadableLockPreventsNoAction(t *testing.T) {
	f := newFixture()
	testutil.NoError(t, upgrade.Run(t.Context(), breakableLock{f.lockStep(), f, new(false)}, f.undoableStep("a")))
	expectEqual(t, "action ran", true, slices.Contains(f.changes, "+a"))
}
