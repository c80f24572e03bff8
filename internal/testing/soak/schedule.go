package soak

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// The faults of the process that runs the pipeline.
const (
	faultKill            = "kill"
	faultInterrupt       = "interrupt"
	faultLostRequest     = "lost request"
	faultLostResponse    = "lost response"
	faultJournalDiskFull = "full journal disk"
	faultCorruptJournal  = "corrupt journal"
	faultAbort           = "abort"
)

// timing is the time of an injection relative to an action. Action 0 is the start of the run.
type timing string

const (
	beforeAction timing = "before"
	duringAction timing = "during" // or in a later wait, if the action has returned by then
	afterAction  timing = "after"
)

// injection is one fault of a schedule.
type injection struct {
	name        string
	fault       *Fault // nil for a fault of the process
	actionIndex int
	timing      timing
	delay       time.Duration
	// fraction is a random value in [0, 1). It scales the duration of a fault, or the offset at which a journal is corrupted.
	fraction float64
}

func (s injection) String() string {
	if s.timing == duringAction {
		return fmt.Sprintf("%s %s into action %d", s.name, s.delay, s.actionIndex)
	}
	return fmt.Sprintf("%s %s action %d", s.name, s.timing, s.actionIndex)
}

type schedule struct {
	byTick     bool
	injections []injection
}

func generateSchedule(r *rand.Rand, fixture Fixture) schedule {
	s := schedule{byTick: r.IntN(2) == 0}
	for range 1 + r.IntN(4) {
		next := injection{
			name: pickRandom(r, faultKill, faultKill, faultKill, faultInterrupt, faultLostRequest, faultLostResponse,
				faultLostResponse, faultJournalDiskFull, faultCorruptJournal, faultAbort),
			timing:      pickRandom(r, beforeAction, duringAction, afterAction),
			delay:       time.Duration(math.Pow(10, 5+3.7*r.Float64())).Round(time.Microsecond), // 0.1 to 500 ms
			fraction:    r.Float64(),
			actionIndex: 1 + r.IntN(max(fixture.Actions, 1)),
		}
		switch {
		case len(fixture.Faults) > 0 && r.IntN(2) == 0:
			next.fault = &fixture.Faults[r.IntN(len(fixture.Faults))]
			next.name, next.actionIndex = next.fault.Name, r.IntN(fixture.Actions+1)
		case fixture.Actions == 0:
			next.name, next.actionIndex, next.timing = pickRandom(r, faultKill, faultInterrupt, faultJournalDiskFull,
				faultCorruptJournal), 0, duringAction
		case next.name == faultLostRequest:
			next.timing = beforeAction
		case next.name == faultLostResponse:
			next.timing = afterAction
		}
		s.injections = append(s.injections, next)
	}
	slices.SortStableFunc(s.injections, func(a, b injection) int { return cmp.Compare(a.actionIndex, b.actionIndex) })
	return s
}

func pickRandom[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }
