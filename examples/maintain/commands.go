package main

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/examples/internal/inventory"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const maxConfigSize = 1 << 20

var (
	patchScript     = pflag.String("patch", "", "reboot: shell `command` to run on each drained node before its reboot")
	rebootScript    = pflag.String("reboot-command", "systemctl reboot", "reboot: shell `command` that reboots the node on which it runs")
	returnTimeout   = pflag.Duration("reboot-timeout", 0, "reboot: how long a node may take to return (default 20m)")
	deleteEmptyDirs = pflag.Bool("delete-emptydir-data", false, "reboot: evict pods whose emptyDir volumes are then deleted")
	deleteBarePods  = pflag.Bool("delete-bare-pods", false, "reboot: evict pods that no controller will recreate")
	skipResponders  = pflag.Bool("ignore-eviction-responders", false, "reboot: evict pods without notifying their evictionResponders")
	surge           = pflag.Bool("surge", false, "reboot: evict a Deployment's pod only after its replacement is Ready")
	restConfig      = kubeconfig.AddFlags()
)

func init() {
	commands["renew-certs"] = command{
		summary: "renew kubeadm's certificates, and replace expired ones even if the API is down", buildSteps: buildRenewal,
	}
	commands["reconfigure"] = command{
		operand: "FILE", summary: "apply the extraArgs, extraVolumes and extraEnvs of a ClusterConfiguration", buildSteps: buildReconfiguration,
	}
	commands["reboot"] = command{summary: "drain, patch and reboot each node; only this command reads KUBECONFIG", buildSteps: buildReboot}
}

func buildRenewal(_ context.Context, _ string, _ *inventory.Target, rolling kubeadm.Rolling) ([]upgrade.Step, error) {
	return kubeadm.Renew{Rolling: rolling}.Steps(), nil
}

func buildReconfiguration(ctx context.Context, file string, target *inventory.Target, rolling kubeadm.Rolling) ([]upgrade.Step, error) {
	config, err := host.ReadFile(ctx, host.Local(), file, maxConfigSize)
	if err != nil {
		return nil, err
	}
	recipe := kubeadm.Reconfigure{Rolling: rolling, Kubeadm: target.Kubeadm, Config: config}
	if !*dryRun && !*abort { // A plan has the diff itself.
		diff, _ := recipe.Diff(ctx) // The run reports the same error, or resumes a rollback while the API is down.
		fmt.Print(diff)
	}
	return recipe.Steps(), nil
}

func buildReboot(_ context.Context, _ string, _ *inventory.Target, rolling kubeadm.Rolling) ([]upgrade.Step, error) {
	config, err := restConfig()
	if err != nil {
		return nil, err
	}
	if rolling.Client, err = kubernetes.NewForConfig(config); err != nil {
		return nil, err
	}
	rolling.Drain.DeleteEmptyDirData, rolling.Drain.DeleteBarePods = *deleteEmptyDirs, *deleteBarePods
	rolling.Drain.IgnoreEvictionResponders, rolling.Drain.Surge = *skipResponders, *surge
	return kubeadm.Reboot{
		Rolling: rolling, Patch: kubeadm.ShellOnNode(*patchScript), Start: kubeadm.ShellOnNode(*rebootScript), TimeLimit: *returnTimeout,
	}.Steps(), nil
}
