package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// normalizeEmulated returns emulated if it is an older minor than binary, and otherwise zero.
func normalizeEmulated(emulated, binary skew.Version) skew.Version {
	if emulated.Minor < binary.Minor {
		return emulated
	}
	return skew.Version{}
}

// checkEmulation reports each component that the upgrade would make newer than the apiservers'
// emulated version: a controller without --emulated-version, kube-proxy or a kubelet.
func (o Observation) checkEmulation(inventory skew.Cluster, pods []componentPod) []fault {
	isCommit := slices.ContainsFunc(pods, componentPod.isUncommitted)
	findEmulated := func(component skew.Component) skew.Version {
		emulated := o.clusterConfig.flags[component].EmulatedVersion()
		if isCommit { // The running emulation ends before any client is upgraded.
			return normalizeEmulated(emulated, o.upgrade.To)
		}
		for _, p := range pods {
			if p.component == component {
				emulated = cmp.Or(emulated, parsePodFlags(p.pod).EmulatedVersion())
			}
		}
		for _, instance := range inventory.Of(component) {
			emulated = cmp.Or(emulated, instance.Emulated)
		}
		return normalizeEmulated(emulated, o.upgrade.To)
	}
	upgraded := skew.Cluster{{Component: skew.APIServer, Version: o.upgrade.To, Emulated: findEmulated(skew.APIServer)}}
	if upgraded[0].Emulated.IsZero() {
		return nil
	}
	for _, component := range []skew.Component{skew.ControllerManager, skew.Scheduler} {
		if containsComponent(pods, component) {
			upgraded = append(upgraded, skew.Instance{Component: component, Version: o.upgrade.To, Emulated: findEmulated(component)})
		}
	}
	if o.isKubeadmCluster() && containsComponent(pods, skew.KubeProxy) {
		upgraded = append(upgraded, skew.Instance{Component: skew.KubeProxy, Version: o.upgrade.To})
	}
	if !o.upgrade.ControlPlaneOnly {
		upgraded = append(upgraded, skew.Instance{Component: skew.Kubelet, Version: o.upgrade.To})
	}
	// kubeadm drops a flag that only the manifest has, unless a patch adds it.
	limit := upgrade.Critical
	if o.isKubeadmCluster() && o.clusterConfig.flags[skew.APIServer].EmulatedVersion().IsZero() {
		limit = upgrade.Warning
	}
	var faults []fault
	for _, violation := range upgraded.Violations() {
		f := violation.Finding()
		f.Message = "after the upgrade, the version would be " + f.Message
		faults = append(faults, newFault(LayerUpgrade, "", f).withMaxSeverity(limit))
	}
	return faults
}

// isUncommitted reports whether the pod is in a reversible upgrade.
func (p componentPod) isUncommitted() bool { return !podflags.ParseRevertVersion(p.pod).IsZero() }

// checkUncommitted reports a reversible upgrade that is neither committed nor reverted. That is critical only for an
// upgrade whose next hop is not its commit.
func (o Observation) checkUncommitted() []fault {
	pods := slices.DeleteFunc(o.listComponentPods(), func(p componentPod) bool { return !p.isUncommitted() })
	if len(pods) == 0 {
		return nil
	}
	var nodes []string
	var faults []fault
	for _, p := range pods {
		nodes = append(nodes, p.node)
		unsafeFlags := o.upgrade.Policy.CheckReversibleFlags(skew.Instance{Component: p.component, Node: p.node}, parsePodFlags(p.pod))
		faults = append(faults, limitSeverity(newFaults(LayerUpgrade, p.node, unsafeFlags...), upgrade.Warning)...)
	}
	previous, inventory := podflags.ParseRevertVersion(pods[0].pod), o.Inventory()
	f := upgrade.Finding{
		Severity: upgrade.Warning, Reason: ReasonUpgradeUncommitted,
		Subject: "control plane on " + kubeutil.JoinNames(slices.Compact(slices.Sorted(slices.Values(nodes))), 5),
		Message: fmt.Sprintf("the upgrade from %s is not committed, so the new binaries emulate %s", previous, previous.Series()),
		Hint:    "to commit, run upgrade-node or upgrade-cluster without --reversible; to go back, run it with --revert",
	}
	if o.upgrade.Policy.CheckRevert(inventory.Known(), previous).Has(skew.ReasonNotReversible) {
		f.Message = fmt.Sprintf("the upgrade from %s is partly committed, and can no longer be reverted", previous)
		f.Hint = "finish the commit: run upgrade-node or upgrade-cluster without --reversible"
	}
	switch {
	case !o.upgrade.hasTarget():
	case o.listHops(inventory)[0].Minor == previous.Minor+1:
		f.Severity = upgrade.Info
	default:
		f.Severity, f.Class = upgrade.Critical, upgrade.Invalid
	}
	return append(faults, newFault(LayerUpgrade, "", f))
}
