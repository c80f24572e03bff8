// Etcd inspects and changes an etcd cluster. It rejects changes that would lose the quorum.
package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/etcdflags"
	"github.com/quorate-go/quorate/upgrade"
)

const usage = `etcd --endpoints URLS [flags] COMMAND

  health                report the state of every member
  add PEER_URL          add a learner, print its flags, wait for it to start, and promote it
  remove MEMBER         remove a member, identified by name, ID or peer URL
  move-leader [MEMBER]  transfer the leadership, by default to the most up-to-date voter
  defrag                defragment each member that has enough free pages, the leader last
  recover-space         recover from the NOSPACE alarm; compacts all history
  snapshot FILE         save a verified snapshot
  unlock RUN            break the lock of a killed run; health shows the run ID`

var (
	timeout       = pflag.Duration("timeout", 0, "timeout of a change, or of the health check (default 2s for health)")
	memberName    = pflag.String("name", "", "add: the new member's name")
	replace       = pflag.Bool("replace", false, "snapshot: overwrite an existing snapshot")
	minReclaim    = pflag.Int64("min-reclaim", 0, "defrag: minimum free `bytes` in a database (default 20%, and at least 8 MiB)")
	compareHashes = pflag.Bool("compare-hashes", false, "health: also compare the members' key-value hashes")
	asJSON        = pflag.Bool("json", false, "health: print JSON")
	dryRun        = pflag.Bool("dry-run", false, "print the plan and change nothing")
	journalPath   = pflag.String("journal", "", "journal `file`, from which an interrupted change resumes")
	abort         = pflag.Bool("abort", false, "with the same command and --journal: roll back the interrupted change")
	control       = cli.AddControlFlags()
)

func main() { cli.Main(usage, run) }

func run(ctx context.Context, args []string) error {
	if control.NeedsOnlyJournal() {
		return control.RunOnJournal(ctx, *journalPath, *abort || *dryRun)
	}
	if err := validateArguments(args); err != nil {
		return err
	}
	command, arg := args[0], pflag.Arg(1)
	if command == "health" {
		*etcdflags.DialTimeout = cmp.Or(*timeout, *etcdflags.DialTimeout)
	} else if *timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, *timeout)
		defer cancel()
	}
	c, err := etcdflags.NewCluster(ctx)
	if err != nil {
		return err
	}
	switch command {
	case "health":
		return printHealth(ctx, c)
	case "unlock":
		return breakLock(ctx, c, arg)
	}
	return runChange(ctx, c, command, map[string]upgrade.Step{
		"add":           etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: arg, Name: *memberName}},
		"remove":        etcdutil.Remove{Cluster: c, Member: arg},
		"move-leader":   etcdutil.MoveLeader{Cluster: c, To: arg},
		"defrag":        etcdutil.Defragment{Cluster: c, MinReclaim: *minReclaim},
		"recover-space": etcdutil.RecoverSpace{Cluster: c},
		"snapshot":      etcdutil.Snapshot{Cluster: c, Path: arg, Replace: *replace},
	}[command])
}

func validateArguments(args []string) error {
	if len(args) == 0 {
		return cli.Usagef("no command was given")
	}
	command, argumentCount := args[0], len(args)-1
	limits, isKnown := map[string]struct{ min, max int }{
		"health": {0, 0}, "add": {1, 1}, "remove": {1, 1}, "move-leader": {0, 1},
		"defrag": {0, 0}, "recover-space": {0, 0}, "snapshot": {1, 1}, "unlock": {1, 1},
	}[command]
	switch {
	case !isKnown:
		return cli.Usagef("unknown command %q", command)
	case argumentCount < limits.min || argumentCount > limits.max:
		return cli.Usagef("wrong number of arguments for %s: got %d", command, argumentCount)
	case argumentCount > 0 && args[1] == "":
		return cli.Usagef("the argument of %s is empty", command)
	case *timeout < 0:
		return cli.Usagef("--timeout must not be negative, got %s", *timeout)
	case *abort && (*journalPath == "" || *dryRun || command == "health" || command == "unlock"):
		return cli.Usagef("--abort needs a command that changes the cluster and its --journal, and conflicts with --dry-run")
	}
	return nil
}

func runChange(ctx context.Context, c *etcdutil.Cluster, command string, step upgrade.Step) error {
	p := upgrade.Pipeline{Name: "etcd " + command, Steps: []upgrade.Step{step}, StepTimeout: *timeout}
	isResumed := false
	if *journalPath != "" {
		p.Journal = upgrade.FileJournal(*journalPath)
		status, err := upgrade.Inspect(ctx, p.Journal) // The run reports a corrupt journal.
		isResumed = err == nil && !status.Phase.Ended()
		if *dryRun && status.Phase.Ended() { // Plan a new run, whatever the command of the ended one was.
			p.Journal = new(upgrade.MemoryJournal)
		}
	}
	if !isResumed && !*abort && !control.ChangesRun() {
		if err := checkNewChange(ctx, c, p); err != nil {
			return err
		}
	}
	if err := control.Run(ctx, p, *abort, *dryRun); err != nil || *dryRun || *abort || control.ChangesRun() {
		return err
	}
	if _, takesLock := step.(upgrade.LockHolder); takesLock { // A killed run may have made the change and left its lock.
		return etcdutil.CheckUnlocked(ctx, c)
	}
	return nil
}

// checkNewChange fails immediately where a run would wait, and if the member to remove does not exist.
func checkNewChange(ctx context.Context, c *etcdutil.Cluster, p upgrade.Pipeline) error {
	plan, err := upgrade.Pipeline{Name: p.Name, Steps: p.Steps}.Plan(ctx)
	if err != nil {
		if *dryRun { // The dry run prints the plan with this error.
			return nil
		}
		return err
	}
	if _, isRemoval := p.Steps[0].(etcdutil.Remove); isRemoval && plan.Steps[0].Done {
		if err := etcdutil.CheckUnlocked(ctx, c); err != nil { // A killed run may have removed it.
			return fmt.Errorf("%s; %w", plan.Steps[0].Message, err)
		}
		return upgrade.Invalidf(etcdutil.ReasonNoSuchMember, "%s", plan.Steps[0].Message)
	}
	return nil
}

func breakLock(ctx context.Context, c *etcdutil.Cluster, runID string) error {
	holder, err := etcdutil.ObserveLock(ctx, c)
	switch {
	case err != nil:
		return err
	case holder == nil:
		fmt.Println("the cluster is not locked")
		return nil
	}
	fmt.Println(holder)
	if *dryRun {
		return nil
	}
	if err := etcdutil.BreakLock(ctx, c, runID); err != nil {
		return err
	}
	fmt.Println("the lock is broken")
	return nil
}
