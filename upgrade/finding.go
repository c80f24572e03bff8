package upgrade

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/redact"
)

// Severity is the importance of a [Finding].
type Severity string

// The severities, from least to most severe. Unknown and Critical are unhealthy.
const (
	// Info is informational and needs no action.
	Info Severity = "info"
	// Warning needs attention, but does not stop a pipeline.
	Warning Severity = "warning"
	// Unknown means that the check could not be performed.
	Unknown Severity = "unknown"
	// Critical means that something is broken, or would break.
	Critical Severity = "critical"
)

func (s Severity) rank() int {
	switch s {
	case Info:
		return 0
	case Warning:
		return 1
	case Unknown:
		return 2
	default:
		return 3
	}
}

// AtLeast reports whether s is at least as severe as other.
func (s Severity) AtLeast(other Severity) bool { return s.rank() >= other.rank() }

// Finding is one result of a check.
type Finding struct {
	Severity Severity `json:"severity"`
	Reason   Reason   `json:"reason"`
	Subject  string   `json:"subject,omitempty"`
	Message  string   `json:"message"`
	Hint     string   `json:"hint,omitempty"`
	// Class is the class of the error that [Findings.Err] returns for an unhealthy finding.
	// The default is Blocked. Use Invalid for a problem that waiting cannot fix.
	Class Class `json:"class,omitempty"`
}

// FindingOf converts err to a finding.
func FindingOf(severity Severity, err error) Finding {
	e := flattenError(err)
	return Finding{
		Severity: severity, Reason: e.Reason, Subject: e.Subject, Message: e.formatDetail(), Hint: e.Hint, Class: e.Class,
	}
}

// String returns the finding on one line, and its hint on a second.
func (f Finding) String() string {
	text := fmt.Sprintf("%-8s %s [%s]", f.Severity, joinSubject(f.Subject, f.Message), string(f.Reason))
	if f.Hint != "" {
		text += "\n         hint: " + f.Hint
	}
	return redact.String(text)
}

// Findings is the result of a check. It is empty if the check found no problem.
type Findings []Finding

// Sorted returns a copy with the most severe first, then by subject, reason and message.
// The copy is never nil, so that it encodes as a JSON array.
func (fs Findings) Sorted() Findings {
	sorted := append(Findings{}, fs...)
	slices.SortStableFunc(sorted, func(a, b Finding) int {
		return cmp.Or(b.Severity.rank()-a.Severity.rank(), cmp.Compare(a.Subject, b.Subject),
			cmp.Compare(a.Reason, b.Reason), cmp.Compare(a.Message, b.Message))
	})
	return sorted
}

// Healthy reports whether no finding is [Unknown] or [Critical].
func (fs Findings) Healthy() bool {
	return !slices.ContainsFunc(fs, func(f Finding) bool { return f.Severity.AtLeast(Unknown) })
}

// Has reports whether a finding has the given reason.
func (fs Findings) Has(reason Reason) bool {
	return slices.ContainsFunc(fs, func(f Finding) bool { return f.Reason == reason })
}

// Err joins the unhealthy findings into one error, or returns nil if there are none.
func (fs Findings) Err() error {
	var errs []error
	for _, f := range fs.Sorted() {
		if f.Severity.AtLeast(Unknown) {
			errs = append(errs, &Error{
				Class: cmp.Or(f.Class, Blocked), Reason: f.Reason, Subject: f.Subject,
				Message: f.Message, Hint: f.Hint, NotApplied: true,
			})
		}
	}
	return errors.Join(errs...)
}

// warningPrefix starts each warning in a step's message. [Plan.String] searches for it.
const warningPrefix = "warning: "

// Decide converts the findings to the result of a step that checks them: [Findings.Err] if they are unhealthy, and
// otherwise [Done] with the warnings in its message.
func (fs Findings) Decide() (Decision, error) {
	if err := fs.Err(); err != nil {
		return Decision{}, err
	}
	messages := []string{"passed"}
	for _, f := range fs.Sorted() {
		if f.Severity == Warning {
			messages = append(messages, warningPrefix+joinSubject(f.Subject, f.Message))
		}
	}
	return Done("%s", strings.Join(messages, "; ")), nil
}

// String returns the findings in their current order, separated by newlines.
func (fs Findings) String() string {
	if len(fs) == 0 {
		return "no findings"
	}
	lines := make([]string, len(fs))
	for i, f := range fs {
		lines[i] = f.String()
	}
	return strings.Join(lines, "\n")
}
