package upgrade

import "fmt"

// This file holds the strings that this package stores in a journal, apart from JSON tags, [Phase], [Outcome], [Class]
// and [Reason] values. None of them may change, because a run must resume under a later release. See docs/formats.md.

const (
	// journalFormat is the version that this release writes. It reads every version from 1.
	journalFormat = 2

	// phaseCleared is the phase of a journal whose run [Pipeline.ClearEnded] has removed.
	phaseCleared Phase = "Cleared"

	// operatorRunnerID is the runner ID in a run that [Abandon] has ended.
	operatorRunnerID = "operator"

	// funcActionID is the ID of the only action of a [Func].
	funcActionID = "call"
)

// A [Together] stores the attempts of its steps as its own attempts, and adds these entries to the memo of each forward
// action that changes something. They take the place of the stepMarks that a top-level step has.
const (
	// effectMemoKey holds effectChange or effectIrreversible.
	effectMemoKey      = "together.effect"
	effectChange       = "change"
	effectIrreversible = "irreversible"
	// earlierAttemptMemoKey is set if an earlier attempt at the same action may have taken effect.
	earlierAttemptMemoKey = "together.earlier"
)

// A journal file that has updates starts with the line commitPrefix + version + commitSuffix.
const (
	commitPrefix = `{"committed":"`
	commitSuffix = "\"}\n"
)

// formatActionIDPrefix returns what a [Together] prepends to the action IDs of step.
func formatActionIDPrefix(step Step) string { return fmt.Sprintf("%q ", step.Name()) }

// formatPositionsID returns the ID of the action whose memo holds the positions of a [Together]'s branches in phase.
func formatPositionsID(phase Phase) string { return "positions " + string(phase) }
