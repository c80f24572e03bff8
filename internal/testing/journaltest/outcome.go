package journaltest

import "testing"

// Outcome is how an interrupted run ends. It names a section of the fixture's text file.
type Outcome string

// The outcomes.
const (
	RolledBack Outcome = "rolled back"
	Resumed    Outcome = "resumed"
)

// RunOutcomes calls test in two subtests: with RolledBack and, if that passes, with Resumed.
// They can share servers if the rollback restores the initial state.
func RunOutcomes(t *testing.T, test func(t *testing.T, outcome Outcome)) {
	t.Helper()
	for _, outcome := range []Outcome{RolledBack, Resumed} {
		if !t.Run(string(outcome), func(t *testing.T) { test(t, outcome) }) {
			return
		}
	}
}

// Select returns rolledBack or resumed, according to outcome.
func Select[T any](outcome Outcome, rolledBack, resumed T) T {
	if outcome == RolledBack {
		return rolledBack
	}
	return resumed
}
