package upgrade_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestTogether_RunsActionsConcurrentlyOnlyOnRequest(t *testing.T) {
	for isConcurrent, expectedMinutes := range map[bool]int{true: 1, false: 8} {
		synctest.Test(t, func(t *testing.T) {
			together, start := upgrade.Together{Title: "all", Concurrent: isConcurrent}, time.Now()
			for i := range 8 {
				together.Lanes = append(together.Lanes, []upgrade.Step{newSleepStep(fmt.Sprint("hook ", i))})
			}
			testutil.NoError(t, upgrade.Run(t.Context(), together))
			expectEqual(t, "minutes taken", expectedMinutes, int(time.Since(start).Minutes()))
		})
	}
}

func TestTogether_SequentialActionSeesEffectOfPreviousOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stoppedCount atomic.Int32
		together := upgrade.Together{Title: "all", TimeLimit: time.Minute}
		for i := range 3 {
			together.Lanes = append(together.Lanes,
				[]upgrade.Step{stateFuncStep{fmt.Sprint("stop ", i), func(upgrade.State) (upgrade.Decision, error) {
					if stoppedCount.Load() > 0 {
						return upgrade.Wait(reasonTest, "no quorum"), nil
					}
					return upgrade.Do(upgrade.Action{
						ID: "stop", Run: func(context.Context) error { stoppedCount.Add(1); return nil },
					}), nil
				}}})
		}
		expectError(t, upgrade.Run(t.Context(), together), upgrade.Failed, upgrade.ReasonDeadlineExceeded)
		expectEqual(t, "stopped members", 1, stoppedCount.Load())
	})
}

func TestTogether_ConcurrentSurvivesCrashes(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		switches, callCounts := newSwitchSet(), new([3]atomic.Int32)
		newBranch := func(i int) []upgrade.Step {
			return []upgrade.Step{
				heldSwitchStep{switches, fmt.Sprint("held", i)}, switchStep{switchSet: switches, name: fmt.Sprint("on", i)},
				upgrade.Func(fmt.Sprint("once", i), func(context.Context) error { callCounts[i].Add(1); return nil }),
			}
		}
		return steptest.World{
			Steps: func() []upgrade.Step {
				inner := upgrade.Together{
					Title: "inner", Concurrent: true, Lanes: [][]upgrade.Step{newBranch(1), newBranch(2)},
				}
				return []upgrade.Step{
					upgrade.Together{Title: "outer", Concurrent: true, Lanes: [][]upgrade.Step{newBranch(0), {inner}}},
				}
			},
			Done: func(t *testing.T) {
				switches.expectOn(t, "on0", "on1", "on2")
				expectEqual(t, "call count", []int32{1, 1, 1}, []int32{
					callCounts[0].Load(), callCounts[1].Load(), callCounts[2].Load(),
				})
			},
			Undone: func(t *testing.T, _ *upgrade.Left) { switches.expectOn(t) },
		}
	})
}

func TestTogether_ConcurrentKeepsEachOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		switches, journal := newSwitchSet(), new(upgrade.MemoryJournal)
		together := upgrade.Together{Title: "all", Concurrent: true, Lanes: [][]upgrade.Step{
			{switchStep{switchSet: switches, name: "fast"}}, {newSleepStep("slow")},
			{upgrade.Func("broken", func(context.Context) error { return errors.New("exit status 1") })},
		}}
		result := startRun(t, upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{together}})
		countReturned := func() int {
			data, err := upgrade.Export(t.Context(), journal)
			testutil.NoError(t, err)
			return strings.Count(string(data), `"outcome": "returned"`)
		}
		time.Sleep(30 * time.Second)
		expectEqual(t, "outcomes saved while the slow action runs", 1, countReturned())
		err := <-result
		expectError(t, err, upgrade.Failed, upgrade.ReasonStepFailed)
		expectEqual(t, "error names its branch", true, strings.Contains(err.Error(), "broken: exit status 1"))
		expectEqual(t, "outcomes with the slow action's and the undo's", 3, countReturned())
		switches.expectOn(t)
	})
}

func TestTogether_ObserveTimeoutGrowsWithBranchCount(t *testing.T) {
	for branchCount, expected := range map[int]time.Duration{1: time.Minute, 500: 1000 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			together := upgrade.Together{Title: "all"}
			for i := range branchCount {
				together.Lanes = append(together.Lanes,
					[]upgrade.Step{upgrade.Gate(fmt.Sprint(i), func(ctx context.Context) (upgrade.Findings, error) {
						if deadline, _ := ctx.Deadline(); time.Until(deadline) != expected && i == 0 {
							t.Errorf("with %d branches the timeout is %v, expected %v", branchCount, time.Until(deadline),
								expected)
						}
						return nil, nil
					})})
			}
			if err := upgrade.Run(t.Context(), upgrade.WithTimeout(together, time.Hour)); err != nil {
				t.Fatal(err)
			}
		})
	}
}
