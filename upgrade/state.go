package upgrade

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"
)

// State is the part of a run that the runner passes to a step.
type State struct {
	// Now is the time of this call.
	Now time.Time
	// Started is when the step began in the current phase, moved forward by the time that does not count against its
	// timeout.
	Started time.Time
	// Pipeline is the pipeline's name.
	Pipeline string
	// RunID is unique to the run and survives a resume. Use it to mark what the run owns, such as a lock.
	// It is empty in the plan of a run that has not started.
	RunID string
	// Phase is the run's phase, which determines whether the call is Next, Undo or Cleanup.
	Phase Phase
	// Planning means that the caller is [Pipeline.Plan], so earlier steps may not have run.
	Planning bool
	// Overdue means that the step's timeout has expired, so the run fails unless this call of Next returns [Done].
	Overdue bool
	// Attempts holds the latest attempt at each of the step's actions, in all phases. The most recent is last.
	Attempts []Attempt

	steps       []stepRecord
	stepIndexes map[string]int
	// scope is set within a [Together].
	scope *attemptScope
	// unadjustedStart is Started before it was moved by gaps. Since subtracts the gaps itself.
	unadjustedStart time.Time
	resumed         time.Time
	gaps            []gap
	approved        []string
	// round lets a sequential [Together] keep its queue between two calls by one runner. It is nil for nested steps.
	round *atomic.Pointer[round]
}

// attemptScope holds the attempts of the steps in one [Together].
type attemptScope struct {
	// parent is the scope of the enclosing Together, if there is one.
	parent         *attemptScope
	stepNames      []string
	attemptsByStep map[string][]Attempt
}

// Since returns the time since t, or since the run was last resumed after a stop if that is later. It excludes the two
// longest gaps in the polling of the step. Measure a step's own time limits with it, so that a suspended runner does
// not cause a rollback.
func (s State) Since(t time.Time) time.Duration {
	if t.Equal(s.Started) {
		t = s.getUnadjustedStart()
	}
	if t.Before(s.resumed) {
		t = s.resumed
	}
	return measureElapsed(t, s.Now, s.gaps)
}

// getUnadjustedStart falls back to Started for a State that was not built by the runner.
func (s State) getUnadjustedStart() time.Time { return cmp.Or(s.unadjustedStart, s.Started) }

// Attempt returns the latest attempt at the action with the given ID.
func (s State) Attempt(id string) (Attempt, bool) {
	for _, attempt := range s.Attempts {
		if attempt.ID == id {
			return attempt, true
		}
	}
	return Attempt{}, false
}

// Returned reports whether the latest attempt at the action with the given ID returned nil.
func (s State) Returned(id string) bool {
	attempt, _ := s.Attempt(id)
	return attempt.Outcome == OutcomeReturned
}

// ForStep returns a copy of s whose Attempts are those of the step with the given [Step.Name], so that a step can read
// the memos of an earlier one. Attempts is empty if no such step exists.
func (s State) ForStep(name string) State {
	s.Attempts, s.round = nil, nil
	for scope := s.scope; scope != nil; scope = scope.parent {
		if attempts, found := scope.attemptsByStep[name]; found {
			s.Attempts = slices.Clip(attempts)
			return s
		}
	}
	if index, found := s.stepIndexes[name]; found {
		s.Attempts = slices.Clip(s.steps[index].Attempts)
	}
	return s
}

// RunAttempts returns the attempts of all the run's steps, in step order. Its cost is linear in the length of the run.
func (s State) RunAttempts() []Attempt {
	var attempts []Attempt
	for _, step := range s.steps {
		attempts = append(attempts, step.Attempts...)
	}
	return s.scope.appendAttempts(attempts)
}

func (s *attemptScope) appendAttempts(attempts []Attempt) []Attempt {
	if s == nil {
		return attempts
	}
	attempts = s.parent.appendAttempts(attempts)
	for _, name := range s.stepNames {
		attempts = append(attempts, s.attemptsByStep[name]...)
	}
	return attempts
}

// Outcome is the known result of an [Attempt].
type Outcome string

// The outcomes.
const (
	// OutcomeUnknown means that the action was interrupted, or failed in a way that may have changed something.
	OutcomeUnknown Outcome = "unknown"
	// OutcomeReturned means that the action returned nil. Only an observation proves that it took effect.
	OutcomeReturned Outcome = "returned"
	// OutcomeNotApplied means that this attempt certainly changed nothing.
	OutcomeNotApplied Outcome = "notApplied"
)

// Attempt is the journal's record of an action.
type Attempt struct {
	ID      string            `json:"id"`
	Summary string            `json:"summary,omitempty"`
	Memo    map[string]string `json:"memo,omitempty"`
	// First and Started are the start times of the first and the latest attempt.
	First   time.Time `json:"first"`
	Started time.Time `json:"started"`
	// Count is the number of attempts, and Failures the number of consecutive failures up to the latest one.
	Count    int     `json:"count"`
	Failures int     `json:"failures,omitempty"`
	Outcome  Outcome `json:"outcome"`
	// Err is the error of the latest attempt.
	Err *Error `json:"error,omitempty"`
}
