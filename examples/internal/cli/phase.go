package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/upgrade"
)

// Suffixes of [Phases.Name] that form the names of the pipelines, which the journal stores.
const (
	reversibleSuffix = " --reversible"
	revertSuffix     = " --revert"
)

// Phase holds the flags that select a phase of an upgrade.
type Phase struct{ isReversible, isRevert bool }

// Phases describes the pipelines of an upgrade program, which share one journal.
type Phases struct {
	Name    string
	Journal upgrade.Journal
	// Upgrade returns the steps of an ordinary upgrade, which also commits a reversible one.
	Upgrade, Reversible, Revert func() []upgrade.Step
}

// AddPhaseFlags declares the flags of a [Phase].
func AddPhaseFlags() *Phase {
	p := new(Phase)
	pflag.BoolVar(&p.isReversible, "reversible", false, "run the new binaries as the old minor version, so that --revert can go back")
	pflag.BoolVar(&p.isRevert, "revert", false, "return from a reversible upgrade to the old binaries")
	return p
}

// IsRevert reports whether --revert is set.
func (p *Phase) IsRevert() bool { return p.isRevert }

// Run passes the selected pipeline to [Control.Run]. If the journal has an unfinished run of --reversible or --revert
// and another phase is selected, it first aborts that run. It never aborts a commit.
func (p *Phase) Run(ctx context.Context, control *Control, phases Phases, abort, dryRun bool) error {
	suffix := ""
	switch {
	case p.isReversible && p.isRevert:
		return Usagef("--reversible and --revert are mutually exclusive")
	case p.isReversible:
		suffix = reversibleSuffix
	case p.isRevert:
		suffix = revertSuffix
	}
	selected := phases.buildPipeline(suffix)
	if err := control.validate(true, abort, dryRun); err != nil {
		return err
	}
	// An unreadable journal is reported by the run.
	if run, err := upgrade.Inspect(ctx, phases.Journal); err == nil && !run.Phase.Ended() && run.Pipeline != selected.Name {
		if abort || dryRun || control.ChangesRun() {
			return newUnfinishedError(run, nil)
		}
		if err := phases.abortUnfinished(ctx, run); err != nil {
			return err
		}
	}
	return control.Run(ctx, selected, abort, dryRun)
}

func (p Phases) buildPipeline(suffix string) upgrade.Pipeline {
	build := map[string]func() []upgrade.Step{"": p.Upgrade, reversibleSuffix: p.Reversible, revertSuffix: p.Revert}[suffix]
	return upgrade.Pipeline{Name: p.Name + suffix, Steps: build(), Journal: p.Journal}
}

// abortUnfinished ends run. Its rollback may stop at a node that the run has finished.
func (p Phases) abortUnfinished(ctx context.Context, run upgrade.RunStatus) error {
	for _, suffix := range []string{reversibleSuffix, revertSuffix} {
		if run.Pipeline != p.Name+suffix {
			continue
		}
		fmt.Printf("ending the unfinished run of %s\n", run.Pipeline)
		pipeline := p.buildPipeline(suffix)
		// A run that has only its cleanup left cannot be aborted, and needs no abort.
		if err := pipeline.Abort(ctx); err != nil && !errors.Is(err, upgrade.ReasonTooLate) {
			return newUnfinishedError(run, err)
		}
		pipeline.OnEvent = NewProgressPrinter()
		runErr := pipeline.Run(ctx)
		if run, err := upgrade.Inspect(ctx, p.Journal); err != nil || !run.Phase.Ended() {
			return replaceHint(errors.Join(runErr, err))
		}
		return nil
	}
	return newUnfinishedError(run, nil)
}

// newUnfinishedError reports that run is in the way. cause is why it could not be aborted, or nil.
func newUnfinishedError(run upgrade.RunStatus, cause error) error {
	message := fmt.Sprintf("the journal holds an unfinished run of %q", run.Pipeline)
	if cause != nil {
		message += fmt.Sprintf(", which cannot be aborted with these flags: %v", cause)
	}
	return upgrade.Invalidf(upgrade.ReasonJournalMismatch, "%s", message).
		WithHint("repeat that command to finish it, or add --abort to it")
}
