package steputil

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// RunHook runs a hook's program. It streams each line of output to standard error, redacted and prefixed with label.
// The returned error contains no output.
func RunHook(ctx context.Context, h host.Host, cmd host.Command, label string) error {
	output := &redact.LineWriter{Output: os.Stderr, Prefix: label + ": "}
	cmd.Output = output
	_, err := h.Run(ctx, cmd)
	output.Flush()
	return RemoveHookOutput(err) // A caller's own Host may ignore Command.Output.
}

// RemoveHookOutput writes the output of each [host.ExitError] in err to standard error, and returns err without it.
// A hook's error is stored in the journal, and redaction cannot recognise every secret that a program may print.
func RemoveHookOutput(err error) error {
	exitErrors := findExitErrors(err)
	if len(exitErrors) == 0 {
		return err
	}
	text := err.Error()
	for _, exit := range exitErrors {
		output := &redact.LineWriter{Output: os.Stderr, Prefix: exit.Path + ": "}
		_, _ = io.WriteString(output, exit.Stderr)
		output.Flush()
		// If a wrapper has redacted the text, the output cannot be located in it, so the whole text is replaced.
		withOutput, withoutOutput := exit.Error(), (&host.ExitError{Path: exit.Path, Code: exit.Code}).Error()
		if !strings.Contains(text, withOutput) {
			text = withoutOutput
		}
		text = strings.ReplaceAll(text, withOutput, withoutOutput)
	}
	cause := &rewrittenError{text, err}
	if _, ok := errors.AsType[*upgrade.Error](err); ok {
		classified := upgrade.AsError(err)
		return &upgrade.Error{Class: classified.Class, Reason: classified.Reason, Hint: classified.Hint, Cause: cause}
	}
	return cause
}

// findExitErrors returns each [host.ExitError] in the tree of err whose output can appear in err.Error().
func findExitErrors(err error) (exitErrors []*host.ExitError) {
	switch err := err.(type) { //nolint:errorlint // This walks the tree itself.
	case *host.ExitError:
		if err.Stderr != "" {
			return []*host.ExitError{err}
		}
	case *rewrittenError: // Its output has already been removed.
	case interface{ Unwrap() error }:
		return findExitErrors(err.Unwrap())
	case interface{ Unwrap() []error }:
		for _, branch := range err.Unwrap() {
			exitErrors = append(exitErrors, findExitErrors(branch)...)
		}
	}
	return exitErrors
}

// rewrittenError replaces the text of cause, and keeps it for [errors.Is] and [errors.As].
type rewrittenError struct {
	text  string
	cause error
}

func (e *rewrittenError) Error() string { return e.text }
func (e *rewrittenError) Unwrap() error { return e.cause }
