package upgrade

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/redact"
)

// Class determines how the runner, or any other caller, handles an error.
type Class string

// The classes, from least to most severe.
const (
	// Transient means that the error may go away by itself. The runner retries until the step's timeout.
	Transient Class = "Transient"
	// Blocked means that it is currently unsafe to continue. The runner waits and reports the reason.
	Blocked Class = "Blocked"
	// Invalid means that the input is wrong. The runner undoes what the run has changed, if anything.
	Invalid Class = "Invalid"
	// Failed means that the change did not work. The runner undoes what it can.
	Failed Class = "Failed"
	// NeedsOperator means that no automatic action is safe. The run stops and keeps its locks.
	NeedsOperator Class = "NeedsOperator"
)

// rank orders classes by severity. An empty or unknown class ranks as Transient.
func (c Class) rank() int {
	return max(slices.Index([]Class{Transient, Blocked, Invalid, Failed, NeedsOperator}, c), 0)
}

// isRetryable reports whether the runner calls the step again after an error of this class.
// It is true for the empty class, which is that of a nil error.
func (c Class) isRetryable() bool { return c.rank() <= Blocked.rank() }

// Reason names a cause in stable CamelCase, as a Kubernetes condition requires.
// It implements error so that errors.Is(err, reason) works.
type Reason string

// Error returns the reason's name.
func (r Reason) Error() string { return string(r) }

// Error is the library's error type.
type Error struct {
	Class  Class  `json:"class"`
	Reason Reason `json:"reason"`
	// Subject is the affected object, such as "member 8e9e05c52164694d".
	Subject string `json:"subject,omitempty"`
	// Message describes the problem. It may be empty if Cause describes it.
	Message string `json:"message,omitempty"`
	// Hint tells the operator how to fix the problem.
	Hint string `json:"hint,omitempty"`
	// NotApplied is true only if the call certainly changed nothing.
	NotApplied bool `json:"notApplied,omitempty"`
	// Cause is the underlying error, or a typed value with details.
	Cause error `json:"-"`
}

// Errorf returns an error with a formatted cause; %w wraps as in [fmt.Errorf].
func Errorf(class Class, reason Reason, format string, args ...any) *Error {
	return &Error{Class: class, Reason: reason, Cause: fmt.Errorf(format, args...)}
}

// Invalidf returns an [Invalid] error with NotApplied set.
func Invalidf(reason Reason, format string, args ...any) *Error {
	return Errorf(Invalid, reason, format, args...).Unapplied()
}

// BadInput returns a validation error. It is [Invalidf] with [ReasonBadInput].
func BadInput(format string, args ...any) *Error { return Invalidf(ReasonBadInput, format, args...) }

// AfterChange converts an [Invalid] error to [Failed], and returns any other error unchanged. Use it once a step has
// changed something, when the caller can no longer fix the error by correcting its input.
func AfterChange(err error) error { return convertClass(err, Invalid, Failed) }

// convertClass returns err with class to if its class is from, and otherwise err itself.
func convertClass(err error, from, to Class) error {
	if ClassOf(err) != from {
		return err
	}
	converted := *flattenError(err)
	converted.Class = to
	return &converted
}

// On returns a copy of e with Subject set.
func (e *Error) On(subject string) *Error {
	clone := *e
	clone.Subject = subject
	return &clone
}

// WithHint returns a copy of e with Hint set.
func (e *Error) WithHint(hint string) *Error {
	clone := *e
	clone.Hint = hint
	return &clone
}

// Unapplied returns a copy of e with NotApplied set.
func (e *Error) Unapplied() *Error {
	clone := *e
	clone.NotApplied = true
	return &clone
}

// Error returns "subject: message: cause [Reason]", without the hint.
// Anything that looks like a password, token or key is masked.
func (e *Error) Error() string {
	text := e.formatWithoutReason()
	if tag := "[" + string(e.Reason) + "]"; e.Reason != "" && !strings.Contains(text, tag) {
		return strings.TrimSpace(text + " " + tag)
	}
	return text
}

func (e *Error) formatWithoutReason() string { return joinSubject(e.Subject, e.formatDetail()) }

// formatDetail returns "message: cause", with credentials masked.
func (e *Error) formatDetail() string {
	if e.Cause == nil {
		return redact.String(e.Message)
	}
	return redact.String(joinText(e.Message, e.Cause.Error()))
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Cause }

// Is reports whether target is e's [Reason].
func (e *Error) Is(target error) bool {
	reason, ok := target.(Reason)
	return ok && reason == e.Reason
}

// AsError returns the [Error] that determines how to handle err: the outermost one in a chain, and the most severe among
// joined errors. If err contains none, the result is [Transient] with [ReasonUnclassified]. It returns nil for nil.
func AsError(err error) *Error {
	if err == nil {
		return nil
	}
	if e := findDecidingError(err); e != nil {
		return e
	}
	return &Error{Class: Transient, Reason: ReasonUnclassified, Cause: err}
}

// ClassOf returns the class of [AsError], or "" for nil.
func ClassOf(err error) Class {
	if err == nil {
		return ""
	}
	return AsError(err).Class
}

// findDecidingError is [AsError], but returns nil if err contains no *Error.
func findDecidingError(err error) *Error {
	switch err := err.(type) { //nolint:errorlint // This function walks the error tree itself.
	case *Error:
		return err
	case interface{ Unwrap() error }:
		return findDecidingError(err.Unwrap())
	case interface{ Unwrap() []error }:
		var mostSevere *Error
		for _, joined := range err.Unwrap() {
			if e := findDecidingError(joined); e != nil && (mostSevere == nil || e.Class.rank() > mostSevere.Class.rank()) {
				mostSevere = e
			}
		}
		return mostSevere
	}
	return nil
}

// flattenError returns an *Error with the class, reason and hint of [AsError], and the full text and causes of err.
// AsError alone would lose the wrappers and siblings of the deciding error.
func flattenError(err error) *Error {
	e := AsError(err)
	if error(e) == err || e.Cause == err { //nolint:errorlint // This compares identity.
		return e
	}
	return &Error{Class: e.Class, Reason: e.Reason, Hint: e.Hint, NotApplied: isNotApplied(err), Cause: err}
}

// isNotApplied reports whether NotApplied is set on every branch of the error tree.
func isNotApplied(err error) bool {
	switch err := err.(type) { //nolint:errorlint // This function walks the error tree itself.
	case *Error:
		return err.NotApplied
	case interface{ Unwrap() error }:
		return isNotApplied(err.Unwrap())
	case interface{ Unwrap() []error }:
		return !slices.ContainsFunc(err.Unwrap(), func(joined error) bool { return !isNotApplied(joined) })
	}
	return false
}

// joinSubject returns "subject: text" in a form that later masking does not mistake for a key and its secret value.
func joinSubject(subject, text string) string {
	return joinText(redact.FormatSubject(subject, text), text)
}

// joinText returns "prefix: text", without the separator if either is empty.
func joinText(prefix, text string) string {
	if prefix == "" || text == "" {
		return prefix + text
	}
	return prefix + ": " + text
}
