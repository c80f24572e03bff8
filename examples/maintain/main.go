// Maintain does the routine work on a kubeadm cluster, one node at a time.
package main

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/inventory"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const usage = `maintain [--inventory FILE] COMMAND

Works on the machines of the inventory or, without one, on this machine as the only
control-plane node. Run it again to resume an unfinished run. See docs/maintenance.md.

Commands:`

var (
	targetFlags = inventory.AddFlags()
	windowFlag  = pflag.String("window", "", "start nodes only in this maintenance `window`, such as \"Sat,Sun 02:00-06:00 UTC\"")
	journalFlag = pflag.String("journal", "", "`file` that records the progress (default: beside the inventory, or in the state directory)")
	abort       = pflag.Bool("abort", false, "roll back the unfinished run")
	dryRun      = pflag.Bool("dry-run", false, "print the plan and change nothing")
	asJSON      = pflag.Bool("json", false, "print the plan of --dry-run as JSON")
	control     = cli.AddControlFlags()
)

// command is a subcommand. Each file of the program adds its own to commands.
type command struct {
	// operand names the command's only argument, if it has one.
	operand, summary string
	// buildSteps returns the steps of the run. rolling has no Client.
	buildSteps func(ctx context.Context, operand string, target *inventory.Target, rolling kubeadm.Rolling) ([]upgrade.Step, error)
}

var commands = map[string]command{}

func main() {
	text := usage
	for _, name := range slices.Sorted(maps.Keys(commands)) {
		text += "\n  " + strings.TrimSpace(name+" "+commands[name].operand) + "\n      " + commands[name].summary
	}
	cli.Main(text, run)
}

func run(ctx context.Context, args []string) error {
	name, operand, err := parseArguments(args)
	if err != nil {
		return err
	}
	journalPath := cmp.Or(*journalFlag, targetFlags.JournalPath(name))
	if control.NeedsOnlyJournal() {
		return control.RunOnJournal(ctx, journalPath, *abort || *dryRun)
	}
	window, err := kubeadm.ParseWindow(*windowFlag)
	if err != nil {
		return cli.Usagef("--window: %w", err)
	}
	target, err := targetFlags.Connect(ctx)
	if err != nil {
		return err
	}
	defer target.Close()
	steps, err := commands[name].buildSteps(ctx, operand, target, kubeadm.Rolling{
		ControlPlanes: target.ControlPlanes, Workers: target.Workers, MaxUnavailable: target.File.MaxUnavailable,
		StateDir: target.StateDir, RestartKubelet: target.RestartKubelet, LeaveFirewall: target.File.LeaveFirewall,
		TakeOut: target.TakeOut, PutBack: target.PutBack, Gate: target.Gate, Window: window,
	})
	if err != nil {
		return err
	}
	pipeline := upgrade.Pipeline{Name: "maintain " + name, Steps: steps, Journal: upgrade.FileJournal(journalPath)}
	if *dryRun { // An ended run may have had other steps, and must not prevent the plan of a new one.
		if status, err := upgrade.Inspect(ctx, pipeline.Journal); err == nil && status.Phase.Ended() {
			pipeline.Journal = new(upgrade.MemoryJournal)
		}
	}
	if *asJSON {
		plan, err := pipeline.Plan(ctx)
		return cmp.Or(cli.PrintJSON(plan), err)
	}
	return control.Run(ctx, pipeline, *abort, *dryRun)
}

func parseArguments(args []string) (name, operand string, err error) {
	if *abort && *dryRun || *asJSON && (!*dryRun || control.ChangesRun()) {
		return "", "", cli.Usagef("--json requires --dry-run, which excludes --abort and the flags that control a run")
	}
	if len(args) > 0 {
		name = args[0]
	}
	switch selected, isKnown := commands[name]; {
	case !isKnown:
		return "", "", cli.Usagef("expected one of the commands %s, got %q", strings.Join(slices.Sorted(maps.Keys(commands)), ", "), name)
	case selected.operand == "" && len(args) == 1:
		return name, "", nil
	case selected.operand != "" && len(args) == 2:
		return name, args[1], nil
	default:
		return "", "", cli.Usagef("%s takes %s, got %d argument(s)", name, cmp.Or(selected.operand, "no argument"), len(args)-1)
	}
}
