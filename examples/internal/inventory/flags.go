package inventory

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/pem"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// Flags select a [Target]: the machines of an inventory, or this machine as the only control-plane node.
type Flags struct{ inventory, kubeadm, kubeadmConfig, stateDir, restartKubelet string }

// AddFlags declares --inventory and the flags for the local machine.
func AddFlags() *Flags {
	f := new(Flags)
	pflag.StringVar(&f.inventory, "inventory", "", "upgrade-cluster's inventory `file` (default: this machine only)")
	pflag.StringVar(&f.kubeadm, "kubeadm", "", "`path` of this machine's kubeadm (default: kubeadm in PATH)")
	pflag.StringVar(&f.kubeadmConfig, "kubeadm-config", "", "kubeadm UpgradeConfiguration `file`")
	pflag.StringVar(&f.stateDir, "state-dir", "", "this machine's `directory` for the journal and saved files (default "+defaultStateDir+")")
	pflag.StringVar(&f.restartKubelet, "restart-kubelet", "", "shell `command` that restarts this machine's kubelet (default: use systemctl)")
	return f
}

// JournalPath returns the default path of the journal with the given name:
// INVENTORY.NAME.journal, or NAME.journal in the state directory.
func (f *Flags) JournalPath(name string) string {
	if f.inventory != "" {
		return f.inventory + "." + name + ".journal"
	}
	return filepath.Join(cmp.Or(f.stateDir, defaultStateDir), name+".journal")
}

// Connect returns the target that the flags select. The caller must close it.
func (f *Flags) Connect(ctx context.Context) (*Target, error) {
	if f.inventory == "" {
		return f.connectLocal(ctx)
	}
	if f.kubeadm+f.kubeadmConfig+f.stateDir+f.restartKubelet != "" {
		return nil, cli.Usagef("--kubeadm, --kubeadm-config, --state-dir and --restart-kubelet " +
			"cannot be combined with --inventory, which has fields for them")
	}
	in, err := Read(ctx, f.inventory)
	if err != nil {
		return nil, cli.Usagef("%s: %w", f.inventory, err)
	}
	if len(in.ControlPlanes) == 0 {
		return nil, cli.Usagef("%s: field controlPlanes is required", f.inventory)
	}
	return in.Connect(ctx, f.inventory)
}

func (f *Flags) connectLocal(ctx context.Context) (*Target, error) {
	name, err := readLocalNodeName()
	if err != nil {
		return nil, err
	}
	t := &Target{
		ControlPlanes:  []kubeadm.Machine{{Name: name, Host: host.Local()}},
		RestartKubelet: kubeadm.ShellOnNode(f.restartKubelet),
	}
	if f.kubeadm != "" {
		if t.Kubeadm, err = exec.LookPath(f.kubeadm); err != nil {
			return nil, err
		}
	}
	if t.StateDir, err = filepath.Abs(cmp.Or(f.stateDir, defaultStateDir)); err != nil {
		return nil, err
	}
	t.Config, err = kubeadm.ReadConfig(ctx, f.kubeadmConfig)
	return t, err
}

// readLocalNodeName returns the node name in the kubelet's client certificate or, without one, kubeadm's default.
func readLocalNodeName() (string, error) {
	config, err := clientcmd.BuildConfigFromFlags("", "/etc/kubernetes/kubelet.conf")
	if err == nil && rest.LoadTLSFiles(config) == nil {
		if block, _ := pem.Decode(config.CertData); block != nil {
			if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
				if name, isNode := strings.CutPrefix(certificate.Subject.CommonName, "system:node:"); isNode {
					return name, nil
				}
			}
		}
	}
	name, err := os.Hostname()
	return strings.ToLower(name), err
}
