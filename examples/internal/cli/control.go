package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/upgrade"
)

// Control holds the flags with which an operator inspects and controls the run in a journal.
type Control struct {
	statusFormat, approve, settle       string
	pause, resume, abandon, skipCleanup bool
	approvalPatterns                    []string
}

// AddControlFlags declares the flags of a [Control].
func AddControlFlags() *Control {
	c := new(Control)
	pflag.StringVar(&c.statusFormat, "status", "",
		"print the status of the journal's run, even while it is running; --status=json prints JSON")
	pflag.Lookup("status").NoOptDefVal = "text"
	pflag.BoolVar(&c.pause, "pause", false, "pause the journal's run after its current step")
	pflag.BoolVar(&c.resume, "resume", false, "resume a paused run")
	pflag.StringArrayVar(&c.approvalPatterns, "require-approval", nil,
		"wait for --approve before each step whose name contains `text`; may be repeated")
	pflag.StringVar(&c.approve, "approve", "", "approve the `step` for which the journal's run waits, as --status shows it")
	pflag.StringVar(&c.settle, "settle", "", "continue a run whose action has an unknown `outcome`: happened or not-happened")
	pflag.BoolVar(&c.abandon, "abandon", false, "end the unfinished run without a rollback, and release its locks")
	pflag.BoolVar(&c.skipCleanup, "abandon-without-cleanup", false,
		"end the unfinished run using only its journal, without releasing its locks")
	return c
}

// NeedsOnlyJournal reports whether the flags select an operation of [Control.RunOnJournal].
func (c *Control) NeedsOnlyJournal() bool {
	return c.statusFormat != "" || c.pause || c.approve != "" || c.skipCleanup
}

// ChangesRun reports whether [Control.Run] modifies the journal's run before continuing it.
func (c *Control) ChangesRun() bool { return c.resume || c.abandon || c.settle != "" }

// validate rejects invalid values and conflicting operations. abort and dryRun are the program's own flags.
func (c *Control) validate(hasJournal, abort, dryRun bool) error {
	operationCount := 0
	for _, isSet := range []bool{c.statusFormat != "", c.pause, c.resume, c.approve != "", c.settle != "", c.abandon, c.skipCleanup} {
		if isSet {
			operationCount++
		}
	}
	switch {
	case operationCount > 1 || operationCount == 1 && (abort || dryRun):
		return Usagef("--status, --pause, --resume, --approve, --settle, --abandon, --abandon-without-cleanup, " +
			"--abort and --dry-run are mutually exclusive")
	case !hasJournal && operationCount+len(c.approvalPatterns) > 0:
		return Usagef("flags that inspect or control a run require its journal")
	case !slices.Contains([]string{"", "text", "json"}, c.statusFormat):
		return Usagef("--status must be text or json, got %q", c.statusFormat)
	case !slices.Contains([]string{"", "happened", "not-happened"}, c.settle):
		return Usagef("--settle must be happened or not-happened, got %q", c.settle)
	}
	return nil
}

// RunOnJournal performs an operation that needs neither the steps nor the cluster, and prints the run's status.
func (c *Control) RunOnJournal(ctx context.Context, journalPath string, hasOtherOperation bool) error {
	journal := upgrade.FileJournal(journalPath)
	err := c.validate(journalPath != "", hasOtherOperation, false)
	switch {
	case err != nil:
	case c.pause:
		err = upgrade.Pause(ctx, journal)
	case c.approve != "":
		err = upgrade.Approve(ctx, journal, gatePrefix+strings.TrimPrefix(c.approve, gatePrefix))
	case c.skipCleanup:
		_, err = upgrade.Abandon(ctx, journal)
	}
	if err != nil {
		return err
	}
	status, err := upgrade.Inspect(ctx, journal)
	if err != nil {
		return err
	}
	if c.statusFormat == "json" {
		return PrintJSON(status)
	}
	fmt.Println(status)
	if c.skipCleanup && status.Left != nil && len(status.Left.NotCleaned) > 0 {
		fmt.Printf("if the run holds the cluster lock, release it with `etcd unlock %s`\n", status.RunID)
	}
	return nil
}

// gatePrefix and the name of a step form the name of its approval gate, which the journal stores.
const gatePrefix = "approve "

// Run plans, aborts, abandons or runs the pipeline, as selected by the flags.
func (c *Control) Run(ctx context.Context, p upgrade.Pipeline, abort, dryRun bool) (err error) {
	if err := c.validate(p.Journal != nil, abort, dryRun); err != nil {
		return err
	}
	if p.Steps, err = insertGates(p.Steps, c.approvalPatterns); err != nil {
		return err
	}
	switch {
	case abort:
		return replaceHint(abortRun(ctx, p))
	case c.abandon:
		return replaceHint(abandonRun(ctx, p))
	case c.resume:
		err = upgrade.Resume(ctx, p.Journal)
	case c.settle != "":
		err = p.Settle(ctx, c.settle == "happened")
	}
	if err != nil {
		return err
	}
	return replaceHint(Execute(ctx, p, dryRun))
}

// matchesStep reports whether pattern occurs in the step's name or in its display name, which a plan shows.
func matchesStep(step upgrade.Step, pattern string) bool {
	namer, ok := step.(upgrade.DisplayNamer)
	return strings.Contains(step.Name(), pattern) || ok && strings.Contains(namer.DisplayName(), pattern)
}

// insertGates inserts an approval gate before each step that matches one of patterns.
func insertGates(steps []upgrade.Step, patterns []string) (gated []upgrade.Step, err error) {
	for _, pattern := range patterns {
		if pattern == "" || !slices.ContainsFunc(steps, func(step upgrade.Step) bool { return matchesStep(step, pattern) }) {
			return nil, Usagef("--require-approval: no step's name contains %q; --dry-run lists the steps", pattern)
		}
	}
	for _, step := range steps {
		if slices.ContainsFunc(patterns, func(pattern string) bool { return matchesStep(step, pattern) }) {
			gated = append(gated, upgrade.Approval(gatePrefix+step.Name()))
		}
		gated = append(gated, step)
	}
	return gated, nil
}

// abandonRun skips to the clean-up of the journal's run, and prints the changes that remain.
func abandonRun(ctx context.Context, p upgrade.Pipeline) error {
	if err := p.Abandon(ctx); err != nil {
		return err
	}
	p.OnEvent = NewProgressPrinter()
	err := p.Run(ctx)
	if left, ok := errors.AsType[*upgrade.Left](err); ok && upgrade.ClassOf(err) != upgrade.NeedsOperator {
		fmt.Println(left)
		return nil
	}
	return err
}

// replaceHint replaces a hint that names a Go function with one that names the corresponding flag.
func replaceHint(err error) error {
	if err == nil {
		return nil
	}
	e := upgrade.AsError(err)
	hint, found := map[upgrade.Reason]string{
		upgrade.ReasonPauseRequested: "run the same command with --resume",
		upgrade.ReasonOutcomeUnknown: "check whether the action took effect, then run again with --settle happened or not-happened",
	}[e.Reason]
	if !found {
		hint = strings.NewReplacer("Pipeline.Abandon", "--abandon", "upgrade.Abandon", "--abandon-without-cleanup").Replace(e.Hint)
	}
	if hint == e.Hint {
		return err
	}
	return &upgrade.Error{Class: e.Class, Reason: e.Reason, Hint: hint, Cause: err}
}
