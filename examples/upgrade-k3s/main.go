// Upgrade-k3s upgrades a whole k3s or RKE2 cluster over SSH.
package main

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/inventory"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/k3s"
)

const usage = `upgrade-k3s INVENTORY

Checks and backs up the datastore, and upgrades the servers one at a time, then the
agents. It reads the paths, token and datastore from each machine's own configuration.
Run it again to resume an unfinished upgrade. docs/k3s.md describes the inventory.`

var (
	journalFlag     = pflag.String("journal", "", "`file` that records the progress (default: INVENTORY.journal)")
	backupFlag      = pflag.String("backup", "", "new `file` for the datastore's backup (default: INVENTORY.before-VERSION.backup)")
	deleteEmptyDirs = pflag.Bool("delete-emptydir-data", false,
		"evict pods whose emptyDir volumes are then deleted, such as metrics-server")
	deleteBarePods = pflag.Bool("delete-bare-pods", false, "evict pods that no controller will recreate")
	allowUnknown   = pflag.Bool("allow-unknown-version", false, "accept a version that is newer than the built-in tables")
	breakLock      = pflag.String("break-lock", "", "only release the cluster lock of the run with this `ID`, which must have stopped")
	abort          = pflag.Bool("abort", false, "end the unfinished run, and roll back the machine that is being upgraded")
	dryRun         = pflag.Bool("dry-run", false, "print the plan and change nothing")
	control        = cli.AddControlFlags()
	restConfig     = kubeconfig.AddFlags()
)

func main() { cli.Main(usage, run) }

func run(ctx context.Context, args []string) error {
	isBreakingLock := pflag.CommandLine.Changed("break-lock")
	if len(args) != 1 || *abort && *dryRun || isBreakingLock && (*abort || *dryRun) {
		return cli.Usagef("expected one inventory file, and at most one of --abort, --break-lock and --dry-run")
	}
	journalPath := cmp.Or(*journalFlag, args[0]+".journal")
	if control.NeedsOnlyJournal() {
		return control.RunOnJournal(ctx, journalPath, *abort || *dryRun || isBreakingLock)
	}
	in, err := inventory.ReadK3s(ctx, args[0])
	if err != nil {
		return cli.Usagef("%s: %w", args[0], err)
	}
	if in.Version.IsZero() {
		return cli.Usagef("%s: field version is required", args[0])
	}
	u := newUpgrade(in)
	if u.BackupPath, err = filepath.Abs(cmp.Or(*backupFlag, args[0]+".before-"+in.Version.String()+".backup")); err != nil {
		return err
	}
	if u.Binaries, err = in.ListBinaries(ctx); err != nil {
		return cli.Usagef("%s: %w", args[0], err)
	}
	var closeAll func()
	if u.Servers, u.Agents, closeAll, err = in.Connect(ctx); err != nil {
		return cli.Usagef("%s: %w", args[0], err)
	}
	defer closeAll()
	if u.Config, err = restConfig(); err != nil {
		return err
	}
	if err := u.Validate(); err != nil {
		return cli.Usagef("%s: %w", args[0], err)
	}
	if isBreakingLock {
		return u.BreakLock(ctx, *breakLock)
	}
	pipeline := upgrade.Pipeline{Name: "upgrade-k3s", Steps: u.Steps(), Journal: upgrade.FileJournal(journalPath)}
	return control.Run(ctx, pipeline, *abort, *dryRun)
}

func newUpgrade(in inventory.K3sFile) k3s.Upgrade {
	u := k3s.Upgrade{
		To: in.Version, DrainMode: in.Drain, Policy: skew.Policy{AllowUnknownVersion: *allowUnknown},
		Drivers: []datastore.Driver{mysql.Driver{}, postgres.Driver{}, sqlite.Driver{}},
	}
	u.Drain.DeleteEmptyDirData, u.Drain.DeleteBarePods = *deleteEmptyDirs, *deleteBarePods
	if script := in.OnNode.Install; strings.TrimSpace(script) != "" {
		u.Install = func(ctx context.Context, m k3s.Machine, version skew.Version) error {
			return runScript(ctx, m, script, "VERSION="+version.String())
		}
	}
	if script := in.OnNode.Restart; strings.TrimSpace(script) != "" {
		u.Restart = func(ctx context.Context, m k3s.Machine) error { return runScript(ctx, m, script) }
	}
	return u
}

func runScript(ctx context.Context, m k3s.Machine, script string, variables ...string) error {
	variables = append(variables, "NODE="+m.Name, "SERVICE="+m.Service)
	_, err := m.Host.Run(ctx, host.Command{Path: "sh", Args: []string{"-ec", script}, Env: variables, Output: os.Stderr})
	return err
}
