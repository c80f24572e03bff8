package diagnose

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strconv"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	kubeletConfigFile   = "/var/lib/kubelet/config.yaml"
	kubeletInstanceFile = "/var/lib/kubelet/instance-config.yaml"
)

// kubeletConfig holds the fields of a KubeletConfiguration that this package uses.
type kubeletConfig struct {
	FeatureGates             map[string]bool
	FailCgroupV1             *bool
	StaticPodPath            string
	ContainerRuntimeEndpoint string
	HealthzBindAddress       string
	HealthzPort              *int
}

// document is the content of a file, or of a ConfigMap's key.
type document struct {
	name string
	data []byte
}

// kubeletInputs is everything on a machine that configures its kubelet.
type kubeletInputs struct {
	flagSources []flagSource
	// config is the file that --config names. instance is the file that kubeadm merges into it.
	config, instance document
	// dropIns are the files under --config-dir, and patches kubeadm's patches of config, in order of application.
	dropIns, patches []document
	cgroupV1         bool
}

// readKubelet fills in m.kubelet, except patches and cgroupV1, and returns the current effective configuration.
func (m *machineState) readKubelet(ctx context.Context, h host.Host) (config kubeletConfig) {
	readDocument := func(name string) document {
		data, ok := m.readConfigFile(ctx, h, name)
		m.hasKubelet = m.hasKubelet || ok
		return document{name, data}
	}
	inputs := &m.kubelet
	inputs.config, inputs.instance = readDocument(kubeletConfigFile), readDocument(kubeletInstanceFile)
	inputs.flagSources = m.readKubeletFlags(ctx, h)
	flags := mergeFlags(inputs.flagSources...)
	// A relative path starts at the root, which is a service's working directory.
	if name := path.Join("/", flags["config"]); flags["config"] != "" && name != kubeletConfigFile {
		inputs.config, inputs.instance = readDocument(name), document{}
	}
	if dir := flags["config-dir"]; dir != "" {
		inputs.dropIns = m.readTree(ctx, h, path.Join("/", dir), func(name string) bool { return path.Ext(name) == ".conf" })
	}
	for _, d := range slices.Concat([]document{inputs.config, inputs.instance}, inputs.dropIns) {
		m.recordReadError(d.name, yaml.Unmarshal(d.data, &config))
	}
	config.ContainerRuntimeEndpoint = cmp.Or(flags["container-runtime-endpoint"], config.ContainerRuntimeEndpoint)
	config.StaticPodPath = cmp.Or(flags["pod-manifest-path"], config.StaticPodPath)
	config.HealthzBindAddress = cmp.Or(flags["healthz-bind-address"], config.HealthzBindAddress)
	if port, err := strconv.Atoi(flags["healthz-port"]); err == nil {
		config.HealthzPort = &port
	}
	return config
}

// readTree returns the files under dir whose base names satisfy match, in the order of
// [filepath.WalkDir], which the kubelet and kubeadm use. It returns nil if dir does not exist.
func (m *machineState) readTree(ctx context.Context, h host.Host, dir string, match func(name string) bool) []document {
	entries, err := h.ReadDir(ctx, dir)
	if err != nil && !host.Answered(err) {
		m.err = err
	}
	if m.recordReadError(dir, err) {
		return nil
	}
	var documents []document
	for _, entry := range entries {
		switch name := path.Join(dir, entry.Name); {
		case entry.Mode.IsDir():
			if !entry.Link {
				documents = append(documents, m.readTree(ctx, h, name, match)...)
			}
		case match(entry.Name):
			if data, ok := m.readConfigFile(ctx, h, name); ok {
				documents = append(documents, document{name, data})
			}
		}
	}
	return documents
}

// detectCgroupV1 reports whether /sys/fs/cgroup is mounted and is not the unified
// hierarchy. The kubelet counts systemd's hybrid mode as cgroup v1 too.
func (m *machineState) detectCgroupV1(ctx context.Context, h host.Host) bool {
	const root = "/sys/fs/cgroup"
	if _, err := h.Stat(ctx, root+"/cgroup.controllers"); !errors.Is(err, fs.ErrNotExist) {
		m.recordReadError(root, err)
		return false
	}
	_, err := h.Stat(ctx, root)
	return !m.recordReadError(root, err)
}
