package steptest_test

import (
	"context"
	"testing"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func ExampleRun() {
	_ = func(t *testing.T) { // A test function.
		steptest.Run(t, func(*testing.T) steptest.World {
			rebootCount := 0
			reboot := func(context.Context) error { rebootCount++; return nil }
			return steptest.World{
				Steps: func() []upgrade.Step { return []upgrade.Step{upgrade.Func("reboot", reboot)} },
				Done: func(t *testing.T) {
					if rebootCount != 1 {
						t.Errorf("expected 1 reboot, got %d", rebootCount)
					}
				},
			}
		})
	}
}
