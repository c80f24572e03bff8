package diagnose

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// podInfraRemovalMinor is the minor whose kubeadm removes podInfraImageFlag.
	podInfraRemovalMinor = 35
	// failCgroupV1Minor is the first minor in which failCgroupV1 defaults to true.
	failCgroupV1Minor = 35
	// runtimeConfigWarningMinor is the first minor whose kubeadm warns about a runtime without RuntimeConfig.
	runtimeConfigWarningMinor = 35

	kubeletConfigMapSource = "the ConfigMap kube-system/" + kubeletConfigMap
)

// checkKubelets reports the settings with which the kubelet of one of hops would not start.
func (o Observation) checkKubelets(hops []skew.Version) []fault {
	limit := upgrade.Critical
	if o.upgrade.ControlPlaneOnly {
		limit = upgrade.Warning
	}
	var faults []fault
	inspected := map[string]bool{}
	for _, m := range o.machines {
		if m.err != nil {
			continue
		}
		inspected[m.name] = m.hasKubelet
		faults = append(faults, limitSeverity(o.checkKubeletFlags(m, hops), limit)...)
		faults = append(faults, o.checkKubeletConfig(m, hops, limit)...)
		faults = append(faults, checkRuntimeConfig(m)...)
	}
	// For the other nodes only the ConfigMap is known, and their patches may override it.
	hasOtherNodes := slices.ContainsFunc(o.nodes.Nodes, func(node *corev1.Node) bool { return !inspected[node.Name] })
	if hasOtherNodes || len(o.nodes.Nodes)+len(inspected) == 0 {
		if o.upgrade.PatchesDir != "" {
			limit = upgrade.Warning
		}
		faults = append(faults, limitSeverity(o.checkConfigMapGates(kubeletConfigMap, skew.Kubelet, hops), limit)...)
	}
	return faults
}

// checkKubeletFlags checks the flags of each source, except --feature-gates.
func (o Observation) checkKubeletFlags(m *machineState, hops []skew.Version) []fault {
	kubeadmRemovesFlag := !o.upgrade.SkipsPostUpgrade && includesMinor(hops, podInfraRemovalMinor)
	var faults []fault
	for _, source := range m.kubelet.flagSources {
		flags := mergeFlags(source)
		delete(flags, "feature-gates")
		if source.name == kubeadmFlagsFile && kubeadmRemovesFlag {
			delete(flags, podInfraImageFlag)
		}
		faults = append(faults, o.checkFlags(skew.Kubelet, m.name, flags, hops, source.name)...)
	}
	return faults
}

// nextConfig is the configuration that a kubelet reads after the upgrade.
type nextConfig struct {
	// file is the content of --config, and merged is file with the drop-ins applied.
	file, merged kubeletConfig
	// source names the origin of file.
	source string
	// shared means that file is the ConfigMap without patches, and so the same on every node.
	shared bool
	// uncertain means that kubeadm will replace file with a ConfigMap that could not be read.
	uncertain bool
	// keepsFailCgroupV1 means that file has the failCgroupV1 of the node's current config.yaml.
	keepsFailCgroupV1 bool
}

// resolveNextConfig applies kubeadm's rewrite of config.yaml, if there is one, and the drop-ins.
func (o Observation) resolveNextConfig(inputs kubeletInputs) (next nextConfig, err error) {
	base, patches := inputs.config, []document(nil)
	next.source = base.name
	hasKubeadmFile := slices.ContainsFunc(inputs.flagSources, func(s flagSource) bool { return s.name == kubeadmFlagsFile })
	switch {
	case base.name != kubeletConfigFile:
	case !o.configMapsRead:
		next.uncertain = o.isKubeadmCluster() || hasKubeadmFile
	case o.isKubeadmCluster():
		base = document{kubeletConfigMapSource, []byte(o.configMaps[kubeletConfigMap])}
		patches = slices.Concat(inputs.patches, []document{inputs.instance})
		// The recipe applies a kept setting after the user's patches. readKubelet reports a corrupt file.
		if current, _ := applyPatches(inputs.config); o.upgrade.KeepsFailCgroupV1 && current.FailCgroupV1 != nil {
			next.keepsFailCgroupV1 = true
			patches = append(patches, document{inputs.config.name, fmt.Appendf(nil, "failCgroupV1: %t", *current.FailCgroupV1)})
		}
		next.source, next.shared = base.name, len(inputs.patches) == 0
		if !next.shared {
			next.source += " or the patches in " + o.upgrade.PatchesDir
		}
	}
	if next.file, err = applyPatches(base, patches...); err != nil {
		return next, err
	}
	next.merged, err = applyPatches(base, slices.Concat(patches, inputs.dropIns)...)
	return next, err
}

// checkKubeletConfig checks the feature gates, with findings of at most gateLimit, and the cgroup version.
func (o Observation) checkKubeletConfig(m *machineState, hops []skew.Version, gateLimit upgrade.Severity) []fault {
	var next nextConfig
	if m.hasKubelet {
		var err error
		if next, err = o.resolveNextConfig(m.kubelet); err != nil {
			return newFaults(LayerUpgrade, m.name, upgrade.Finding{
				Severity: upgrade.Unknown, Reason: ReasonNotChecked, Subject: "kubelet on " + m.name,
				Message: "the configuration after the upgrade cannot be computed: " + err.Error(), Hint: "correct the file",
			})
		}
	}
	return append(limitSeverity(o.checkKubeletGates(m, next, hops), gateLimit), o.checkCgroup(m, next)...)
}

// checkKubeletGates repeats the four validations of a starting kubelet: the gates in its flags, those
// overridden by the file, those overridden by the file and drop-ins, and the merged gates overridden by the flags.
// Each must pass, so a later source cannot correct an earlier one.
func (o Observation) checkKubeletGates(m *machineState, next nextConfig, hops []skew.Version) []fault {
	var flagSourceNames, dropInNames []string
	for _, source := range m.kubelet.flagSources {
		if mergeFlags(source)["feature-gates"] != "" {
			flagSourceNames = append(flagSourceNames, source.name)
		}
	}
	for _, dropIn := range m.kubelet.dropIns {
		dropInNames = append(dropInNames, dropIn.name)
	}
	fromFlags := mergeFlags(m.kubelet.flagSources...)["feature-gates"]
	fileNode, fileLimit := m.name, upgrade.Critical
	if next.shared && fromFlags == "" {
		fileNode = ""
	}
	if next.uncertain {
		fileLimit = upgrade.Warning
	}
	var faults []fault
	reported := map[string]bool{}
	for _, stage := range []struct {
		node, source string
		limit        upgrade.Severity
		settings     []string
	}{
		{m.name, strings.Join(flagSourceNames, " or "), upgrade.Critical, []string{fromFlags}},
		{fileNode, next.source, fileLimit, []string{fromFlags, formatGates(next.file.FeatureGates)}},
		{m.name, strings.Join(dropInNames, " or "), fileLimit, []string{fromFlags, formatGates(next.merged.FeatureGates)}},
		{m.name, strings.Join(flagSourceNames, " or "), fileLimit, []string{formatGates(next.merged.FeatureGates), fromFlags}},
	} {
		flags := skew.Flags{"feature-gates": strings.Join(stage.settings, ",")}
		for _, f := range o.checkFlags(skew.Kubelet, stage.node, flags, hops, stage.source) {
			if problem, _, _ := strings.Cut(f.Message, sourceSeparator); !reported[problem] {
				reported[problem] = true
				faults = append(faults, f.withMaxSeverity(stage.limit))
			}
		}
	}
	return faults
}

// checkCgroup rejects a machine on cgroup v1 unless its next kubelet gets failCgroupV1: false.
func (o Observation) checkCgroup(m *machineState, next nextConfig) []fault {
	// An unreadable file may have the setting, and checkMachineAccess reports it.
	if !m.kubelet.cgroupV1 || len(m.unreadablePaths) > 0 {
		return nil
	}
	setting := next.merged.FailCgroupV1
	if next.uncertain {
		fromDropIns, _ := applyPatches(document{}, m.kubelet.dropIns...) // resolveNextConfig has applied them without an error.
		setting = fromDropIns.FailCgroupV1
	}
	if value, ok := mergeFlags(m.kubelet.flagSources...)["fail-cgroupv1"]; ok {
		enabled, err := strconv.ParseBool(value)
		setting = new(enabled || err != nil)
	}
	subject := "kubelet on " + m.name
	switch {
	case setting != nil && !*setting:
		return nil
	case setting == nil && next.uncertain:
		return newFaults(LayerUpgrade, m.name, upgrade.Finding{
			Severity: upgrade.Unknown, Reason: ReasonNotChecked, Subject: subject,
			Message: "the machine uses cgroup v1, and failCgroupV1 could not be read from " + kubeletConfigMapSource,
			Hint:    "pass a kubeconfig that can read that ConfigMap",
		})
	}
	hint := "migrate the machine to cgroup v2, or set failCgroupV1: false in " + next.source
	if next.keepsFailCgroupV1 {
		hint = "migrate the machine to cgroup v2, or set failCgroupV1: false in " + kubeletConfigFile
	} else if strings.HasPrefix(next.source, kubeletConfigMapSource) {
		hint += "; kubeadm overwrites " + kubeletConfigFile
	}
	return newFaults(LayerUpgrade, m.name, upgrade.Finding{
		Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: ReasonCgroupV1, Subject: subject, Hint: hint,
		Message: fmt.Sprintf("the machine uses cgroup v1, on which a kubelet of v1.%d or later does not start without failCgroupV1: false",
			failCgroupV1Minor),
	})
}

// checkRuntimeConfig returns a warning if the runtime lacks the CRI call RuntimeConfig.
func checkRuntimeConfig(m *machineState) []fault {
	subject := "container runtime on " + m.name
	switch {
	case m.runtimeConfigErr != nil && m.runtimeRead:
		return newFaults(LayerUpgrade, m.name, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonNotChecked, Subject: subject,
			Message: "the CRI call RuntimeConfig failed: " + summarizeError(m.runtimeConfigErr), Hint: "read the runtime's log",
		})
	case m.lacksRuntimeConfig:
		return newFaults(LayerUpgrade, m.name, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonRuntimeOutdated, Subject: subject,
			Message: "the CRI call RuntimeConfig is not implemented; " +
				"kubelets up to v1.37 work without it, and v1.38 is announced to require it",
			Hint: "upgrade the runtime; containerd implements the call from 2.0",
		})
	}
	return nil
}
