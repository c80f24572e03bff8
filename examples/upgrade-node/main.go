// Upgrade-node upgrades the control plane of the kubeadm node that it runs on.
package main

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const usage = `upgrade-node --to VERSION --kubeadm PATH [--kubeadm-config FILE] --state-dir DIR

Upgrades this node's apiserver, etcd, controller-manager and scheduler. Run it as
root on one control-plane node at a time. Run it again to resume an unfinished upgrade.

With --reversible the new binaries emulate the old minor version. Then run it with
--revert, which needs only --state-dir, to go back; or without either flag to commit.`

var (
	to             = pflag.String("to", "", "Kubernetes `version` to upgrade to, such as v1.37.4")
	kubeadmPath    = pflag.String("kubeadm", "", "`path` of that version's kubeadm")
	configPath     = pflag.String("kubeadm-config", "", "kubeadm UpgradeConfiguration `file`")
	stateDir       = pflag.String("state-dir", "", "`directory` for the journal, the etcd snapshot and the old manifests")
	etcdPatchImage = pflag.String("etcd-patch-image", "", "etcd `image` to install first if the next minor version needs a later patch")
	restartKubelet = pflag.String("restart-kubelet", "systemctl restart kubelet", "shell `command` that restarts an unresponsive kubelet")
	leaveFirewall  = pflag.Bool("leave-firewall", false, "do not add an nftables rule that rejects connections before the apiserver stops")
	keepEdits      = pflag.Bool("keep-edits", false, "keep local edits of the manifests, kubelet and add-ons, also in later upgrades")
	discardEdits   = pflag.StringSlice("discard-edit", nil, "drop the edit with this `name`, such as etcd:--log-level; may be repeated")
	allowUnknown   = pflag.Bool("allow-unknown-version", false, "accept a version that is newer than the built-in tables")
	abort          = pflag.Bool("abort", false, "roll back the unfinished run")
	dryRun         = pflag.Bool("dry-run", false, "print the plan and change nothing")
	phase          = cli.AddPhaseFlags()
	control        = cli.AddControlFlags()
)

func main() { cli.Main(usage, run) }

func run(ctx context.Context, args []string) (err error) {
	if control.NeedsOnlyJournal() && *stateDir != "" {
		return control.RunOnJournal(ctx, filepath.Join(*stateDir, "journal.json"), *abort || *dryRun)
	}
	if len(args) > 0 || (*to == "" || *kubeadmPath == "") && !phase.IsRevert() || *stateDir == "" || *abort && *dryRun {
		return cli.Usagef("expected --to, --kubeadm and --state-dir, no arguments, and at most one of --abort and --dry-run")
	}
	node := kubeadm.Node{Options: kubeadm.Options{
		EtcdPatchImage: strings.TrimSpace(*etcdPatchImage),
		RestartKubelet: kubeadm.ShellOnNode(*restartKubelet), LeaveFirewall: *leaveFirewall,
		KeepEdits: *keepEdits, DiscardEdits: *discardEdits, Policy: skew.Policy{AllowUnknownVersion: *allowUnknown},
	}}
	if *to != "" {
		if node.To, err = skew.ParseKubernetes(*to); err != nil {
			return cli.Usagef("--to: %w", err)
		}
	}
	if node.StateDir, err = filepath.Abs(*stateDir); err != nil {
		return err
	}
	if !phase.IsRevert() {
		if node.Kubeadm, err = exec.LookPath(*kubeadmPath); err != nil {
			return err
		}
	}
	if node.Config, err = kubeadm.ReadConfig(ctx, *configPath); err != nil {
		return err
	}
	if err := node.Validate(); err != nil && !phase.IsRevert() {
		return err
	}

	reversible := node
	reversible.Reversible = true
	return phase.Run(ctx, control, cli.Phases{
		Name: "upgrade-node", Journal: upgrade.FileJournal(filepath.Join(node.StateDir, "journal.json")),
		Upgrade: node.Steps, Reversible: reversible.Steps, Revert: node.RevertSteps,
	}, *abort, *dryRun)
}
