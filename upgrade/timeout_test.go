package upgrade_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const testTimeout = 10 * time.Minute

// waitingSteps has one step that never finishes for each way to enforce testTimeout.
var waitingSteps = map[string]upgrade.Step{
	"step": newWaitingStep(),
	"branch": upgrade.Together{
		Title: "all", TimeLimit: upgrade.NoTimeout, Lanes: [][]upgrade.Step{
			{upgrade.WithTimeout(newWaitingStep(), testTimeout)},
		},
	},
	"State.Since": upgrade.WithTimeout(basicStep{"own", func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
		if _, found := s.Attempt("memo"); !found {
			return upgrade.Do(upgrade.Action{ID: "memo"}), nil
		}
		if s.Since(s.Attempts[0].First) > testTimeout {
			return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, upgrade.ReasonDeadlineExceeded, "time limit exceeded")
		}
		return upgrade.Wait(reasonTest, ""), nil
	}}, upgrade.NoTimeout),
}

func TestTick_TimesOutAtEveryPeriodAndInEveryProcess(t *testing.T) {
	for name, step := range waitingSteps {
		for _, processCount := range []int{1, 2, 1 << 30} {
			for _, period := range []time.Duration{
				5 * time.Second, time.Minute, 3 * time.Minute, time.Hour, 24 * time.Hour,
			} {
				runInBubble(t, fmt.Sprint(name, "/", processCount, "/", period), func(t *testing.T) {
					p, start := newPipeline(step), time.Now()
					var status upgrade.Status
					for tickCount := 0; time.Since(start) <= testTimeout+3*period; tickCount++ {
						if processCount > 1 {
							upgrade.SimulateNewProcess(t, fmt.Sprint(tickCount%processCount))
						}
						if status = p.Tick(t.Context()); status.Phase.Ended() {
							break
						}
						time.Sleep(period)
					}
					expectError(t, status.Err, upgrade.Failed, upgrade.ReasonDeadlineExceeded)
					expectEqual(t, "timeout has expired", true, time.Since(start) > testTimeout)
				})
			}
		}
	}
}

func TestTick_RollbackTimesOutInEveryProcess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{
			undoableStep{f.undoableStep("a").basicStep, newWaitingStep().next}, newFailingStep(upgrade.Failed),
		}}
		var status upgrade.Status
		for tickCount := range 10 {
			upgrade.SimulateNewProcess(t, fmt.Sprint(tickCount))
			time.Sleep(3 * time.Minute)
			status = p.Tick(t.Context())
		}
		expectError(t, status.Err, upgrade.NeedsOperator, upgrade.ReasonUndoFailed)
	})
}

func TestTick_OneGapStartsNoRollback(t *testing.T) {
	for name, step := range waitingSteps {
		for _, gap := range []time.Duration{time.Minute, testTimeout + time.Minute, 24 * time.Hour} {
			runInBubble(t, fmt.Sprint(name, "/", gap), func(t *testing.T) {
				p := newPipeline(step)
				tickFor(t, p, testTimeout-30*time.Second)
				time.Sleep(gap)
				expectEqual(t, "phase", upgrade.PhaseRunning, tickFor(t, p, 20*time.Second).Phase)
				expectError(t, tickFor(t, p, 20*time.Second).Err, upgrade.Failed, upgrade.ReasonDeadlineExceeded)
			})
		}
	}
}

func TestRun_ClockStepNeitherStartsNorPreventsRollback(t *testing.T) {
	for _, offset := range []time.Duration{24 * time.Hour, -24 * time.Hour} {
		for _, isDuringCall := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				stepTime := start.Add(time.Minute + 7*time.Millisecond)
				step := basicStep{"waiting", func(context.Context, upgrade.State) (upgrade.Decision, error) {
					interval := 5 * time.Second
					if isDuringCall {
						time.Sleep(10 * time.Second)
						interval = time.Millisecond
					}
					return upgrade.Wait(reasonTest, "").After(interval), nil
				}}
				err := upgrade.Run(syncutil.WithWallClock(t.Context(), func() time.Time {
					if time.Now().After(stepTime) {
						return time.Now().Add(offset)
					}
					return time.Now()
				}), step)
				expectError(t, err, upgrade.Failed, upgrade.ReasonDeadlineExceeded)
				if elapsed := time.Since(start); elapsed < testTimeout || elapsed > testTimeout+2*time.Minute {
					t.Errorf("offset %v, isDuringCall %t: expected a timeout after %v, got %v", offset, isDuringCall,
						testTimeout, elapsed)
				}
			})
		}
	}
}

func TestRun_TimeBeforeResumeDoesNotCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPipeline(newWaitingStep())
		for range 5 {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			expectError(t, p.Run(ctx), upgrade.Transient, upgrade.ReasonPaused)
			cancel()
			time.Sleep(24 * time.Hour)
		}
	})
}
