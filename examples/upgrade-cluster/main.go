// Upgrade-cluster upgrades a whole kubeadm cluster over SSH.
package main

import (
	"cmp"
	"context"

	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/inventory"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const usage = `upgrade-cluster INVENTORY

Upgrades the control-plane nodes one at a time, through each intermediate minor
version, then their kubelets, then the workers. Run it again to resume an unfinished
upgrade. docs/kubeadm.md describes the inventory.

With --reversible only the control plane gets the new binaries, which emulate the old
minor version. Then run it with --revert to go back, or without either flag to commit.`

var (
	journalFlag     = pflag.String("journal", "", "`file` that records the progress (default: INVENTORY.journal)")
	deleteEmptyDirs = pflag.Bool("delete-emptydir-data", false, "evict pods whose emptyDir volumes are then deleted")
	skipResponders  = pflag.Bool("ignore-eviction-responders", false, "evict pods that have evictionResponders, without notifying them")
	deleteBarePods  = pflag.Bool("delete-bare-pods", false, "evict pods that no controller will recreate")
	keepEdits       = pflag.Bool("keep-edits", false, "keep local edits of the manifests, kubelets and add-ons, also in later upgrades")
	discardEdits    = pflag.StringSlice("discard-edit", nil, "drop the edit with this `name`, such as etcd:--log-level; may be repeated")
	allowUnknown    = pflag.Bool("allow-unknown-version", false, "accept a version that is newer than the built-in tables")
	abort           = pflag.Bool("abort", false, "end the unfinished run, and roll back the node that is being upgraded")
	dryRun          = pflag.Bool("dry-run", false, "print the plan and change nothing")
	phase           = cli.AddPhaseFlags()
	control         = cli.AddControlFlags()
	restConfig      = kubeconfig.AddFlags()
)

func main() { cli.Main(usage, run) }

func run(ctx context.Context, args []string) error {
	if len(args) != 1 || *abort && *dryRun {
		return cli.Usagef("expected one inventory file, and at most one of --abort and --dry-run")
	}
	journalPath := cmp.Or(*journalFlag, args[0]+".journal")
	if control.NeedsOnlyJournal() {
		return control.RunOnJournal(ctx, journalPath, *abort || *dryRun)
	}
	in, err := inventory.Read(ctx, args[0])
	if err != nil {
		return cli.Usagef("%s: %w", args[0], err)
	}
	if in.Version.IsZero() {
		return cli.Usagef("%s: field version is required", args[0])
	}
	target, err := in.Connect(ctx, args[0])
	if err != nil {
		return err
	}
	defer target.Close()
	cluster := kubeadm.Cluster{
		ControlPlanes: target.ControlPlanes, Workers: target.Workers,
		Options: kubeadm.Options{
			To: in.Version, Kubeadm: target.Kubeadm, Config: target.Config, StateDir: target.StateDir,
			EtcdPatchImage: in.EtcdPatchImage, LeaveFirewall: in.LeaveFirewall,
			KeepEdits: *keepEdits, DiscardEdits: *discardEdits, Policy: skew.Policy{AllowUnknownVersion: *allowUnknown},
			RestartKubelet: target.RestartKubelet,
		},
		MaxUnavailable: in.MaxUnavailable, InstallKubelet: kubeadm.ShellOnNode(in.OnNode.InstallKubelet),
		TakeOut: target.TakeOut, PutBack: target.PutBack, Gate: target.Gate,
	}
	for _, hop := range in.Via {
		cluster.Via = append(cluster.Via, kubeadm.Hop{
			To: hop.Version, Kubeadm: hop.Kubeadm, InstallKubelet: kubeadm.ShellOnNode(hop.InstallKubelet),
		})
	}
	cluster.Drain.DeleteEmptyDirData, cluster.Drain.DeleteBarePods = *deleteEmptyDirs, *deleteBarePods
	cluster.Drain.IgnoreEvictionResponders = *skipResponders

	// A revert connects through the nodes, so it works without a kubeconfig.
	if cluster.Client, err = newClient(); err != nil && !phase.IsRevert() {
		return err
	}
	if err := cluster.Validate(); err != nil && !phase.IsRevert() {
		return cli.Usagef("%s: %w", args[0], err)
	}

	reversible := cluster
	reversible.Reversible = true
	return phase.Run(ctx, control, cli.Phases{
		Name: "upgrade-cluster", Journal: upgrade.FileJournal(journalPath),
		Upgrade: cluster.Steps, Reversible: reversible.Steps, Revert: cluster.RevertSteps,
	}, *abort, *dryRun)
}

func newClient() (kubernetes.Interface, error) {
	config, err := restConfig()
	if err != nil {
		return nil, err
	}
	return kubernetes.NewForConfig(config)
}
