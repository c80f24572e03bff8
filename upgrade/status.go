package upgrade

import (
	"cmp"
	"strings"
	"time"
)

// Phase is the stage of a run.
type Phase string

// The phases. A run that fails passes through RollingBack, and every run passes through CleaningUp.
// A phase with nothing to do is skipped.
const (
	PhaseRunning     Phase = "Running"
	PhaseRollingBack Phase = "RollingBack"
	PhaseCleaningUp  Phase = "CleaningUp"
	PhaseSucceeded   Phase = "Succeeded"
	PhaseFailed      Phase = "Failed"
)

// Ended reports whether the run has succeeded or failed.
func (p Phase) Ended() bool { return p == PhaseSucceeded || p == PhaseFailed }

// Status is the result of [Pipeline.Tick]. Reason and Message are suitable for a Kubernetes condition: they do not change
// while the run waits for the same thing.
type Status struct {
	Phase Phase
	// Step is the name of the current step, or of the step that failed.
	Step string
	// DisplayName is the name of Step to show to an operator. See [DisplayNamer].
	DisplayName string
	Reason      Reason
	Message     string
	// Err is the error behind Reason, if there is one. Its [Class] gives its severity.
	Err error
	// RequeueAfter is the delay until the next Tick. It is positive until the run has ended.
	RequeueAfter time.Duration
}

// Left reports the result of a failed run's rollback: what was undone and what remains. Get it from the run's error with
// [errors.AsType]. Its fields hold each step's [Step.Name], and its text shows display names.
type Left struct {
	// Step is the step that failed.
	Step string `json:"step"`
	// Undone lists the steps that were rolled back, as "NAME: MESSAGE" with the message of the step's Undo.
	Undone []string `json:"undone,omitempty"`
	// NoReturn is the point of no return at which the rollback stopped, if it did.
	NoReturn string `json:"noReturn,omitempty"`
	// Kept lists the steps whose changes were not undone.
	Kept []string `json:"kept,omitempty"`
	// NotCleaned lists the steps whose cleanup was skipped by [Pipeline.Abandon].
	NotCleaned []string `json:"notCleaned,omitempty"`

	cause error
	// displayNames maps step names to the display names that differ from them.
	displayNames map[string]string
}

// Error describes the failure, followed by one line for each field.
func (l *Left) Error() string {
	var lines []string
	if l.cause != nil {
		lines = append(lines, l.cause.Error())
	}
	for _, undone := range l.Undone {
		lines = append(lines, "undone: "+l.formatEntry(undone))
	}
	if l.NoReturn != "" {
		lines = append(lines, "past a point of no return: "+l.formatEntry(l.NoReturn))
	}
	if len(l.Kept) > 0 {
		lines = append(lines, "not undone: "+l.formatNames(l.Kept))
	}
	if len(l.NotCleaned) > 0 {
		lines = append(lines, "not cleaned up: "+l.formatNames(l.NotCleaned))
	}
	return strings.Join(lines, "\n")
}

func (l *Left) formatNames(names []string) string {
	displayed := make([]string, len(names))
	for i, name := range names {
		displayed[i] = cmp.Or(l.displayNames[name], name)
	}
	return strings.Join(displayed, ", ")
}

// formatEntry substitutes the display name in an entry of the form "NAME" or "NAME: MESSAGE".
// Both parts may contain the separator, so the longest known name wins.
func (l *Left) formatEntry(entry string) string {
	for name, found := entry, true; found; name, _, found = strings.CutLast(name, ": ") {
		if displayName, ok := l.displayNames[name]; ok {
			return displayName + entry[len(name):]
		}
	}
	return entry
}

// Unwrap returns the failure.
func (l *Left) Unwrap() error { return l.cause }
