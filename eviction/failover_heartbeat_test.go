package eviction_test

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/upgrade"
)

func TestFence_HeartbeatTimerCountsOnlyObservedTime(t *testing.T) {
	between := func(from, to int) func(int) bool {
		return func(second int) bool { return from <= second && second < to }
	}
	never := between(0, 0)
	for name, c := range map[string]struct {
		outage, isCallerPaused func(second int) bool
		fencedAt               int
	}{
		"no outage":                      {never, never, 15},
		"an outage":                      {between(10, 70), never, 85},
		"a short outage":                 {between(10, 12), never, 27},
		"an unobserved outage":           {between(10, 70), between(10, 70), 85},
		"an apiserver in a crash loop":   {func(second int) bool { return second < 100 && second%20 > 1 }, never, 115},
		"a caller that polls every 30 s": {never, func(second int) bool { return second%30 > 0 }, 60},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				cluster, second := newDeadNodeCluster(), 0
				cluster.PrependReactor("*", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
					return c.outage(second), nil, errors.New("connection refused")
				})
				p := upgrade.Pipeline{
					Steps: []upgrade.Step{
						eviction.Fence{Client: cluster, Target: eviction.Target{Node: "n"}, Fencing: newProvenOffFencing()},
					},
					Journal: new(upgrade.MemoryJournal),
				}
				for ; second < 200; second++ {
					if !c.isCallerPaused(second) {
						p.Tick(t.Context())
						p.Tick(t.Context())
					}
					if !c.outage(second) && strings.Contains(cluster.String(), "taint") {
						break
					}
					time.Sleep(time.Second)
				}
				if second != c.fencedAt {
					t.Errorf("fenced at second %d, expected %d", second, c.fencedAt)
				}
			})
		})
	}
}
