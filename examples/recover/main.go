// Recover restores a kubeadm cluster that has lost its etcd quorum, its disks or its data.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/examples/internal/archiveflags"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/inventory"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/backup"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const usage = `recover --snapshot FILE | --archive A --identity FILE [--time T | --revision N]
               | --survivor | --before-upgrade | --rejoin

Restores etcd and restarts the control plane, without needing the API. It works on the
machines of --inventory, or on this machine. Run it again to resume. See docs/recovery.md.`

const maxBundleFileSize = 64 << 20

var (
	snapshot      = pflag.String("snapshot", "", "restore this etcd snapshot `file`")
	survivor      = pflag.Bool("survivor", false, "restore the data of the most advanced surviving member")
	beforeUpgrade = pflag.Bool("before-upgrade", false, "restore the data and the manifests from before the last upgrade")
	rejoin        = pflag.Bool("rejoin", false, "restore nothing, and add returned or new nodes to the recovered cluster")
	archiveFlags  = archiveflags.Define()
	fenced        = pflag.StringSlice("fenced", nil, "confirm that the machine with this `name` or address is powered off")
	rollBack      = pflag.Bool("roll-back", false,
		"restore although etcd has a quorum; implied by --time, --revision and --before-upgrade")
	bundlePath  = pflag.String("bundle", "", "rebuild wiped nodes from this bundle `file` instead of the archive's")
	targetFlags = inventory.AddFlags()
	journalPath = pflag.String("journal", "", "`file` that records the progress (default: beside the inventory, or in --state-dir)")
	abort       = pflag.Bool("abort", false, "end the unfinished run and start the old control plane, unless its data is replaced")
	dryRun      = pflag.Bool("dry-run", false, "print the plan and change nothing")
	control     = cli.AddControlFlags()
)

// flagsByField translates the library's hints.
var flagsByField = strings.NewReplacer("set Restore.RollBack", "add --roll-back", "set Restore.Rejoin", "use --rejoin",
	"Restore.Fenced", "--fenced", "set Restore.Bundle", "use --bundle, or an archive of `backup run --kubeadm`")

func main() { cli.Main(usage, run) }

func run(ctx context.Context, args []string) error {
	journal := cmp.Or(*journalPath, targetFlags.JournalPath("recover"))
	if control.NeedsOnlyJournal() {
		return control.RunOnJournal(ctx, journal, *abort || *dryRun)
	}
	sources := []bool{*snapshot != "", archiveFlags.Location != "", *survivor, *beforeUpgrade, *rejoin}
	selectsPoint := slices.ContainsFunc([]string{"time", "revision", "lineage"}, pflag.CommandLine.Changed)
	switch {
	case len(args) > 0 || len(slices.DeleteFunc(sources, func(isSet bool) bool { return !isSet })) != 1:
		return cli.Usagef("expected exactly one of --snapshot, --archive, --survivor, --before-upgrade and --rejoin, and no arguments")
	case selectsPoint && archiveFlags.Location == "":
		return cli.Usagef("--time, --revision and --lineage require --archive")
	case *abort && *dryRun, *rollBack && (*survivor || *rejoin):
		return cli.Usagef("--abort cannot be combined with --dry-run, nor --roll-back with --survivor or --rejoin")
	}
	target, err := targetFlags.Connect(ctx)
	if err != nil {
		return err
	}
	defer target.Close()
	restore := kubeadm.Restore{
		ControlPlanes: target.ControlPlanes, Workers: target.Workers, Fenced: *fenced,
		Snapshot: *snapshot, Survivor: *survivor, BeforeUpgrade: *beforeUpgrade, Rejoin: *rejoin,
		RollBack: *rollBack || *beforeUpgrade || slices.ContainsFunc([]string{"time", "revision"}, pflag.CommandLine.Changed),
		StateDir: target.StateDir, RestartKubelet: target.RestartKubelet, TakeOut: target.TakeOut, PutBack: target.PutBack,
	}
	if archiveFlags.Location != "" {
		if err := useArchive(ctx, &restore); err != nil {
			return err
		}
	}
	if *bundlePath != "" {
		if restore.Bundle, err = host.ReadFile(ctx, host.Local(), *bundlePath, maxBundleFileSize); err != nil {
			return cli.Usagef("--bundle: %w", err)
		}
	}
	if err := restore.Validate(); err != nil {
		return cli.Usagef("%w", err)
	}
	pipeline := upgrade.Pipeline{Name: "recover", Steps: restore.Steps(), Journal: upgrade.FileJournal(journal)}
	if err = control.Run(ctx, pipeline, *abort, *dryRun); err == nil {
		return nil
	}
	if e := upgrade.AsError(err); flagsByField.Replace(e.Hint) != e.Hint {
		return &upgrade.Error{Class: e.Class, Reason: e.Reason, Hint: flagsByField.Replace(e.Hint), Cause: err}
	}
	return err
}

// useArchive makes the point that the flags select the source of restore, with the bundle of that point if it has one.
func useArchive(ctx context.Context, restore *kubeadm.Restore) error {
	target, err := archiveFlags.Target()
	if err != nil {
		return err
	}
	source, err := archiveFlags.Open()
	if err != nil {
		return err
	}
	point, err := source.Select(ctx, target)
	if err != nil {
		return err
	}
	if restore.Bundle, err = point.Attachment(ctx, kubeadm.BundleAttachment); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// The name identifies the run, so it has the flags and not the point: the latest point can change before a resume.
	restore.Snapshot = archiveFlags.Location
	for _, name := range []string{"time", "revision", "lineage"} {
		if flag := pflag.Lookup(name); flag.Changed {
			restore.Snapshot += fmt.Sprintf(" --%s %s", name, flag.Value)
		}
	}
	restore.WriteSnapshot = func(ctx context.Context, output io.Writer) error {
		upgrade.Progress(ctx, "revision %d, of %s", point.Revision, point.Time.UTC().Format(time.RFC3339Nano))
		_, err := backup.Export(ctx, source, archive.Target{Revision: point.Revision, Lineage: point.Lineage}, output)
		return err
	}
	if *dryRun {
		fmt.Printf("the archive has revision %d, of %s\n", point.Revision, point.Time.UTC().Format(time.RFC3339Nano))
	}
	return nil
}
