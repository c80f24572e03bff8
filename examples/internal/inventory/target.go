package inventory

import (
	"cmp"
	"context"
	"slices"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const defaultStateDir = "/var/lib/quorate"

// Target is the cluster that a program works on. The fields have the meaning of those of [kubeadm.Cluster].
type Target struct {
	ControlPlanes, Workers           []kubeadm.Machine
	Kubeadm, StateDir                string
	Config                           []byte
	RestartKubelet, TakeOut, PutBack kubeadm.Hook
	Gate                             func(ctx context.Context, nodes []string) (upgrade.Findings, error)
	// File is the inventory. It is zero if the target is the local machine.
	File File

	hosts []*sshhost.Host
}

// Connect returns the target of the inventory that was read from path. Each SSH connection opens on first use.
func (in File) Connect(ctx context.Context, path string) (*Target, error) {
	config, err := kubeadm.ReadConfig(ctx, in.KubeadmConfig)
	if err != nil {
		return nil, err
	}
	t := &Target{
		Kubeadm: in.Kubeadm, StateDir: cmp.Or(in.StateDir, defaultStateDir), Config: config, File: in,
		RestartKubelet: kubeadm.ShellOnNode(in.OnNode.RestartKubelet),
		TakeOut:        kubeadm.ShellHere(in.Here.TakeOut), PutBack: kubeadm.ShellHere(in.Here.PutBack),
		Gate: kubeadm.ShellGate(in.Here.Gate),
	}
	var machines []kubeadm.Machine
	for _, n := range slices.Concat(in.ControlPlanes, in.Workers) {
		h, err := in.SSH.newHost(ctx, n)
		if err != nil {
			t.Close()
			return nil, cli.Usagef("%s: %s: %w", path, n.Name, err)
		}
		t.hosts, machines = append(t.hosts, h), append(machines, kubeadm.Machine{Name: n.Name, Host: h})
	}
	t.ControlPlanes, t.Workers = slices.Clip(machines[:len(in.ControlPlanes)]), machines[len(in.ControlPlanes):]
	return t, nil
}

func (o sshOptions) newHost(ctx context.Context, n node) (*sshhost.Host, error) {
	login := sshhost.Login{User: o.User, Key: o.Key, KnownHosts: o.KnownHosts, Config: o.Config}
	connect, err := login.Connector(ctx, cmp.Or(n.Address, n.Name))
	if err != nil {
		return nil, err
	}
	return sshhost.New(connect, sshhost.Options{Sudo: true}), nil
}

// Close closes the SSH connections.
func (t *Target) Close() {
	for _, h := range t.hosts {
		_ = h.Close()
	}
}
