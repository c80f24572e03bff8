package diagnose

import (
	"cmp"
	"context"
	"path"

	"github.com/quorate-go/quorate/upgrade/host"
)

// Locate fills in the ManifestDir and RuntimeEndpoint of m from its kubelet's
// configuration file, drop-ins and flags, or with the defaults where those are
// missing or unreadable. It returns an error if the machine is unreachable.
func Locate(ctx context.Context, m Machine) (Machine, error) {
	if m.Host == nil {
		m.Host = host.Local()
	}
	var state machineState
	config := state.readKubelet(ctx, m.Host)
	return m.withDefaults(config), state.err
}

func (m Machine) withDefaults(config kubeletConfig) Machine {
	m.ManifestDir = cmp.Or(m.ManifestDir, config.StaticPodPath, path.Join(kubernetesDir, "manifests"))
	m.RuntimeEndpoint = cmp.Or(m.RuntimeEndpoint, config.ContainerRuntimeEndpoint, "unix:///run/containerd/containerd.sock")
	return m
}
