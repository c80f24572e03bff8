// Package soak runs pipelines on real servers under seeded schedules of injected faults.
//
// A test named TestSoak… calls [Run] with a [Campaign]. Each seed determines one schedule: a [Fixture],
// one to four faults, the actions at which they are injected, and whether Run or Tick drives the steps.
// This package injects the faults of the process that runs the pipeline:
//
//   - a kill before, during or after an action: the context is cancelled, and every later save fails;
//   - an interrupt, which only cancels the context;
//   - a lost request or a lost response;
//   - a full disk under the journal, and a corrupt journal;
//   - an abort.
//
// It checks that every stop has a typed reason, that no secret is printed or stored, that the runner rejects
// a corrupt journal, and that these faults alone fail no run. The fixture supplies the faults and the
// invariants of the servers. All of its functions are called on the test's goroutine.
//
// A test runs [Campaign.DefaultSchedules] seeds, unless QUORATE_SOAK is "all", one seed, or a range such as
// "20-39". A seed determines the schedule, but not the timing of the servers.
//
//	QUORATE_SOAK=17 go test ./etcdutil -v -run TestSoak/remove
//
// The command in cmd runs all schedules. It then removes each [Guard] from the source, and fails unless a
// schedule detects the removal.
package soak

import (
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// The names of a seed's random streams. They are hashed, so a change alters every schedule.
const (
	fixtureStream = "world"
	faultStream   = "faults"
)

// Campaign is a fault-injection suite: one fixture constructor, and a range of seeds.
type Campaign struct {
	// Name is the subtest's name.
	Name string
	// Schedules is the number of seeds that make soak runs, starting at 0. DefaultSchedules is the number that go test runs.
	Schedules, DefaultSchedules int
	// Parallel is the maximum number of concurrent schedules. Zero means one.
	Parallel int
	// Setup starts the servers of one schedule. It must take every random choice from r.
	Setup func(t *testing.T, r *rand.Rand) Fixture
	// RunSchedule replaces Setup in a campaign that injects its own faults.
	RunSchedule func(t *testing.T, r *rand.Rand) Report
}

// Fixture holds the steps, the server faults and the checks of one schedule.
type Fixture struct {
	// Steps returns new steps. It is called for every Tick and every Run.
	Steps func() []upgrade.Step
	// Actions is the approximate number of actions in a run without faults. Faults are distributed over this range.
	Actions int
	// Faults are the possible server faults. At most one is active at a time, unless Overlap is set.
	Faults  []Fault
	Overlap bool
	// Secrets must appear in no event, status, error or journal.
	Secrets []string
	// MayFail allows the run to fail without an injected server fault.
	MayFail bool

	// BeforeAction, if set, checks that an action is safe now. It is called before any fault is injected at that action.
	BeforeAction func(t *testing.T, step string, a upgrade.Action)
	// Invariant, if set, is checked after every action and whenever the process stops.
	Invariant func(t *testing.T)
	// CheckResult checks the servers after the run has ended with err and they have recovered. It is required.
	CheckResult func(t *testing.T, err error)

	// Operator, if set, follows the hint of a NeedsOperator error after the servers have recovered, and reports whether
	// to resume. Otherwise CheckResult receives that error. An unknown outcome is resolved without Operator: the
	// action counts as applied if it returned nil.
	Operator func(t *testing.T, err error) (resume bool)
	// PrepareNewRun, if set, does what an operator must do before a new run without the journal, such as breaking
	// the lock. It is called for half of the corrupt journals. The other half are restored from a copy.
	PrepareNewRun func(t *testing.T)

	// StepTimeout is the pipeline's. Timeout bounds the schedule, by default to five minutes.
	StepTimeout, Timeout time.Duration
}

// Fault is a fault of the servers.
type Fault struct {
	// Name is the kind of fault, such as "partition". The campaign's report counts by it.
	Name string
	// Inject causes the fault. It returns the function that ends it, or nil if the fault is permanent.
	Inject func(t *testing.T) (recoverFault func())
	// MaxDuration is the longest time until recovery. The default is two seconds.
	MaxDuration time.Duration
}

// Run runs the selected schedules of c as subtests.
func Run(t *testing.T, c Campaign) {
	t.Helper()
	first, last, err := c.parseSeedRange(os.Getenv("QUORATE_SOAK"))
	if err != nil {
		t.Fatal(err)
	}
	t.Run(c.Name, func(t *testing.T) {
		slots := make(chan struct{}, max(c.Parallel, 1))
		var group sync.WaitGroup
		for seed := first; seed <= last; seed++ {
			slots <- struct{}{}
			group.Go(func() {
				defer func() { <-slots }()
				t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
					if c.RunSchedule != nil {
						c.RunSchedule(t, c.newRandom(seed, fixtureStream)).log(t)
						return
					}
					// Separate random streams keep the schedule stable when the fixture changes.
					fixture := c.Setup(t, c.newRandom(seed, fixtureStream))
					executeSchedule(t, fixture, generateSchedule(c.newRandom(seed, faultStream), fixture))
				})
			})
		}
		group.Wait()
	})
}

func (c Campaign) parseSeedRange(selection string) (first, last int, err error) {
	switch selection {
	case "":
		return 0, c.DefaultSchedules - 1, nil
	case "all":
		return 0, c.Schedules - 1, nil
	}
	from, to, isRange := strings.Cut(selection, "-")
	if !isRange {
		to = from
	}
	if first, err = strconv.Atoi(from); err == nil {
		last, err = strconv.Atoi(to)
	}
	if err != nil || last < first {
		return 0, 0, fmt.Errorf(`QUORATE_SOAK must be "all", a seed or a range such as 20-39, got %q`, selection)
	}
	return first, last, nil
}

func (c Campaign) newRandom(seed int, stream string) *rand.Rand {
	h := fnv.New64a()
	fmt.Fprint(h, c.Name, " ", stream)
	return rand.New(rand.NewPCG(uint64(seed), h.Sum64()))
}
