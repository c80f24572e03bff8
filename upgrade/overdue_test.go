package upgrade_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// overdueOnlyStep is done only in the call that has State.Overdue.
type overdueOnlyStep struct{}

func (overdueOnlyStep) Name() string           { return "wait until overdue" }
func (overdueOnlyStep) Timeout() time.Duration { return time.Minute }

func (overdueOnlyStep) Next(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Overdue {
		return upgrade.Done(""), nil
	}
	return upgrade.Wait(upgrade.ReasonProgressing, "not overdue"), nil
}

func TestState_OverdueIsSetInLastCall(t *testing.T) {
	for _, step := range []upgrade.Step{overdueOnlyStep{}, upgrade.Together{Title: "batch", Lanes: [][]upgrade.Step{{overdueOnlyStep{}}}}} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			err := upgrade.Run(t.Context(), step)
			if elapsed := time.Since(start); err != nil || elapsed < time.Minute || elapsed > 2*time.Minute {
				t.Errorf("%s: Run returned %v after %v, expected success after the timeout of 1m", step.Name(), err, elapsed)
			}
		})
	}
}
