package main

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/nodepod"
)

// The first two arguments of this program in a pod. The version follows them.
const (
	stagePatchEtcd, stagePrepare, stageKubelet = "patch-etcd", "prepare", "kubelet"
	roleControlPlane, roleWorker               = "control-plane", "worker"
)

// nodeFlags are passed on to the pods.
var (
	nodeFlags      = pflag.NewFlagSet("node", pflag.ContinueOnError)
	installKubeadm = nodeFlags.String("install-kubeadm", "", "shell `script` that installs kubeadm $VERSION on the node")
	installKubelet = nodeFlags.String("install-kubelet", "", "shell `script` that installs kubelet $VERSION on the node and restarts it")
	kubeadmPath    = nodeFlags.String("kubeadm", "kubeadm", "`path` at which --install-kubeadm puts kubeadm")
	stateDirectory = nodeFlags.String("state-dir", "/var/lib/quorate", "`directory` on the node for journals and the etcd snapshot")
	patches        = nodeFlags.String("patches-dir", "", "kubeadm's patches `directory` on the node")
	etcdPatchImage = nodeFlags.String("etcd-patch-image", "", "`image` for an etcd member below its minimum patch version")
	keepEdits      = nodeFlags.Bool("keep-edits", false, "keep local edits of the manifests and the kubelet's configuration")
)

func formatNodeFlags() (args []string) {
	nodeFlags.VisitAll(func(flag *pflag.Flag) { args = append(args, "--"+flag.Name+"="+flag.Value.String()) })
	return args
}

func newOptions(version skew.Version) kubeadm.Options {
	apply := map[string]any{"skipPhases": []string{"addon"}} // Cluster API's control plane provider upgrades the add-ons.
	if *patches != "" {
		apply["patches"] = map[string]string{"directory": *patches}
	}
	config, _ := json.Marshal(map[string]any{"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "UpgradeConfiguration", "apply": apply})
	return kubeadm.Options{
		To: version, Kubeadm: *kubeadmPath, StateDir: *stateDirectory, KeepEdits: *keepEdits, EtcdPatchImage: *etcdPatchImage,
		Config: config,
	}
}

// runOnNode is the program of a pod. The prepare stage does all that needs no drain, and checks the kubelet stage.
func runOnNode(ctx context.Context, stage, role, versionText string) error {
	return nodepod.Serve(ctx, func(ctx context.Context, nodeHost host.Host) error {
		version, err := skew.ParseKubernetes(versionText)
		if err := cmp.Or(err, os.Setenv("VERSION", version.String())); err != nil { // The scripts inherit the variable.
			return err
		}
		node := kubeadm.Node{Name: os.Getenv("NODE"), Host: nodeHost, Options: newOptions(version)}
		kubelet := kubeadm.Kubelet{Node: node, IsControlPlane: role == roleControlPlane, Install: kubeadm.ShellOnNode(*installKubelet)}
		journal := upgrade.FileJournal(filepath.Join(*stateDirectory, stage+".journal"))
		runSteps := func(steps []upgrade.Step) error {
			return cli.Execute(ctx, upgrade.Pipeline{Name: stage, Steps: steps, Journal: journal}, false)
		}
		if stage == stageKubelet {
			return runSteps(kubelet.Steps())
		}
		if err := installKubeadmUnlessResuming(ctx, node, journal); err != nil {
			return err
		}
		if stage == stagePatchEtcd {
			return runSteps(node.EtcdPatchSteps())
		}
		if kubelet.IsControlPlane {
			if err := runSteps(node.Steps()); err != nil {
				return err
			}
		}
		return cli.Execute(ctx, upgrade.Pipeline{Steps: kubelet.Steps()}, true)
	})
}

// installKubeadmUnlessResuming skips the script for an interrupted run, which may have stopped the apiserver:
// a failure of the script must not keep that run from resuming.
func installKubeadmUnlessResuming(ctx context.Context, node kubeadm.Node, journal upgrade.Journal) error {
	if stored, err := upgrade.Inspect(ctx, journal); err == nil && !stored.Phase.Ended() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	if err := kubeadm.ShellOnNode(*installKubeadm)(ctx, kubeadm.Machine{Name: node.Name, Host: node.Host}); err != nil {
		return upgrade.Errorf(upgrade.Failed, kubeadm.ReasonHookFailed, "--install-kubeadm: %w", err)
	}
	return nil
}
