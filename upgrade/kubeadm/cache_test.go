package kubeadm

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

func TestObserveCached_ReusesOnlyWithinScopeAndTTL(t *testing.T) {
	start := time.Unix(1, 0)
	run, plan := upgrade.State{RunID: "A", Started: start}, upgrade.State{Planning: true, Started: start}
	resumedPlan := upgrade.State{Planning: true, RunID: "A", Started: start}
	invalid := upgrade.BadInput("rejected")
	for name, test := range map[string]struct {
		first, second upgrade.State
		ttl, delay    time.Duration
		err           error
		expectsReuse  bool
	}{
		"later step of a run": {first: run, second: upgrade.State{RunID: "A"}, ttl: time.Minute, delay: time.Second,
			expectsReuse: true},
		"expired":                   {first: run, second: run, ttl: time.Minute, delay: time.Minute},
		"zero TTL":                  {first: run, second: run},
		"other run":                 {first: run, second: upgrade.State{RunID: "B"}, ttl: time.Minute},
		"rejection in a run":        {first: run, second: run, ttl: time.Minute, err: invalid},
		"run after a plan":          {first: plan, second: run, ttl: time.Minute},
		"same plan":                 {first: plan, second: plan, delay: time.Hour, expectsReuse: true},
		"rejection in a plan":       {first: plan, second: plan, err: invalid, expectsReuse: true},
		"transient error in a plan": {first: plan, second: plan, err: io.ErrUnexpectedEOF},
		"other plan":                {first: plan, second: upgrade.State{Planning: true}, ttl: time.Minute},
		"plan of a run in progress": {first: resumedPlan, second: resumedPlan, ttl: time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			cache, callCount := new(observationCache), 0
			observe := func() (int, error) {
				callCount++
				return callCount, test.err
			}
			_, _ = observeCached(cache, test.first, "key", test.ttl, observe)
			time.Sleep(test.delay)
			value, err := observeCached(cache, test.second, "key", test.ttl, observe)
			if isReused := value == 1; isReused != test.expectsReuse || !errors.Is(err, test.err) {
				t.Errorf("%s: got observation %d and error %v, expected reuse: %t", name, value, err, test.expectsReuse)
			}
		})
	}
}
