// Package cli holds what the example programs share: flag parsing, signal handling, progress output and exit codes.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// ErrUnhealthy makes the program exit with code 1 without printing an error.
var ErrUnhealthy = errors.New("unhealthy")

type usageError struct{ error }

// Usagef returns a usage error, which makes the program exit with code 2.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Main parses the flags of [pflag.CommandLine], and calls run with the positional arguments and a context that a
// signal cancels. It then exits with code 0 after success or -h, 2 after a usage error, and 1 after any other error.
func Main(usage string, run func(ctx context.Context, args []string) error) {
	flags := pflag.CommandLine
	flags.Init(os.Args[0], pflag.ContinueOnError)
	flags.SortFlags = false
	help := flags.BoolP("help", "h", false, "show this help")
	flags.Usage = func() {}

	err := flags.ParseAll(os.Args[1:], setFlag)
	switch {
	case err != nil:
		// For "-flag=value", pflag's error quotes the value, which may be a password.
		if text, _, hasValue := strings.Cut(err.Error(), " in -"); hasValue && strings.HasPrefix(text, "unknown shorthand") {
			err = fmt.Errorf("%s; long flags take two dashes", text)
		}
		err = usageError{err}
	case *help:
		fmt.Printf("Usage: %s\n\nFlags:\n%s", usage, flags.FlagUsages())
	default:
		signal.Ignore(syscall.SIGPIPE) // A closed standard output must not interrupt a change.
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
		context.AfterFunc(ctx, stop) // A second signal terminates the program immediately.
		err = run(ctx, flags.Args())
		stop()
	}
	os.Exit(reportError(err))
}

// setFlag sets a flag. It first trims a number or a duration of the quotes and white space that scripts can add.
func setFlag(flag *pflag.Flag, value string) error {
	valueType := flag.Value.Type()
	if valueType == "duration" || valueType == "int" {
		value = textutil.Trim(value)
	}
	err := pflag.Set(flag.Name, value)
	if err != nil && valueType == "duration" {
		return fmt.Errorf("%w; use a value such as 90s, 10m or 36h", err)
	}
	return err
}

// reportError prints err with its hint, and returns the exit code.
func reportError(err error) int {
	if err == nil {
		return 0
	}
	if errors.Is(err, ErrUnhealthy) {
		return 1
	}
	// upgrade.Error redacts credentials, including those in a mistyped argument.
	fmt.Fprintln(os.Stderr, "error:", &upgrade.Error{Cause: err})
	if _, ok := errors.AsType[usageError](err); ok {
		fmt.Fprintln(os.Stderr, "Run with -h for usage.")
		return 2
	}
	if hint := upgrade.AsError(err).Hint; hint != "" {
		fmt.Fprintln(os.Stderr, "hint:", hint)
	}
	return 1
}

// NewProgressPrinter returns an event callback that prints each event, with the elapsed time, to standard output.
func NewProgressPrinter() func(upgrade.Event) {
	start := time.Now()
	return func(e upgrade.Event) { fmt.Printf("%6.1fs %s\n", time.Since(start).Seconds(), e) }
}

// Execute prints the pipeline's plan if dryRun is set. Otherwise it resumes
// the journal's unfinished run or starts a new one, and prints its progress.
func Execute(ctx context.Context, p upgrade.Pipeline, dryRun bool) error {
	if dryRun {
		plan, err := p.Plan(ctx)
		fmt.Println(plan)
		return err
	}
	p.OnEvent = NewProgressPrinter()
	return p.StartOrResume(ctx)
}

// abortRun rolls back the journal's run, and prints its progress. A complete rollback is not an error.
func abortRun(ctx context.Context, p upgrade.Pipeline) error {
	if err := p.Abort(ctx); err != nil {
		return err
	}
	p.OnEvent = NewProgressPrinter()
	err := p.Run(ctx)
	if left, ok := errors.AsType[*upgrade.Left](err); ok && upgrade.AsError(err).Reason == upgrade.ReasonAborted && left.NoReturn == "" {
		fmt.Println(left)
		return nil
	}
	return err
}

// PrintJSON prints value as indented PrintJSON.
func PrintJSON(value any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// CheckHealthy returns ErrUnhealthy unless the findings are healthy.
func CheckHealthy(findings upgrade.Findings) error {
	if findings.Healthy() {
		return nil
	}
	return ErrUnhealthy
}
