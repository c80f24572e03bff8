package diagnose

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// sourceSeparator precedes the origin of a setting in a finding's message.
const sourceSeparator = "; it is set in "

// kubeadmManagedEtcdFlags are default flags that kubeadm replaces when it renders the manifest of a newer etcd.
var kubeadmManagedEtcdFlags = []string{"experimental-initial-corrupt-check", "experimental-watch-progress-notify-interval"}

// checkComponentFlags checks each command line at its source. On a kubeadm cluster
// that is the ClusterConfiguration, from which kubeadm regenerates the manifests.
func (o Observation) checkComponentFlags() []fault {
	inventory, pods := o.Inventory(), o.listComponentPods()
	hops, etcdTargets := o.listHops(inventory), o.listEtcdTargets(inventory)
	check := func(component skew.Component, node string, flags skew.Flags, source string) []fault {
		if component == skew.Etcd {
			return o.checkFlags(component, node, flags, etcdTargets, source)
		}
		return o.checkFlags(component, node, flags, hops, source)
	}
	faults := slices.Concat(o.checkKubelets(hops), o.checkEmulation(inventory, pods), o.checkPinnedEtcd(inventory),
		o.checkK3sFlags(hops, etcdTargets))
	if err := o.clusterConfig.parseErr; err != nil {
		faults = append(faults, newConfigMapParseFault(kubeadmConfigMap, err))
	}
	for component, flags := range o.clusterConfig.flags {
		faults = append(faults, check(component, "", flags, "the ConfigMap kube-system/"+kubeadmConfigMap)...)
	}
	firstProxyIndex := slices.IndexFunc(pods, func(p componentPod) bool { return p.component == skew.KubeProxy })
	if firstProxyIndex >= 0 {
		faults = append(faults, o.checkConfigMapGates(proxyConfigMap, skew.KubeProxy, hops)...)
	}
	for i, p := range pods {
		if p.component == skew.KubeProxy && i != firstProxyIndex {
			continue // All pods of the DaemonSet have the same flags.
		}
		flags := parsePodFlags(p.pod)
		if p.isUncommitted() {
			delete(flags, "emulated-version")
		}
		if o.isRKE2Pod(p) { // checkK3sFlags covers the arguments that RKE2 does not generate.
			faults = append(faults, limitSeverity(check(p.component, p.node, flags, "the pod, which RKE2 regenerates"), upgrade.Warning)...)
			continue
		}
		if !o.isKubeadmCluster() {
			faults = append(faults, check(p.component, p.node, flags, "the pod")...)
			continue
		}
		maps.DeleteFunc(flags, func(name, _ string) bool {
			_, inClusterConfig := o.clusterConfig.flags[p.component][name]
			return inClusterConfig || slices.Contains(kubeadmManagedEtcdFlags, name)
		})
		const source = "the pod, which kubeadm regenerates without it unless a patch adds it"
		faults = append(faults, limitSeverity(check(p.component, p.node, flags, source), upgrade.Warning)...)
	}
	return faults
}

// checkFlags checks a command line from source against each of releases.
// A setting that several releases reject yields equal findings, which the report merges.
func (o Observation) checkFlags(component skew.Component, node string, flags skew.Flags, releases []skew.Version, source string) []fault {
	var faults []fault
	for _, release := range releases {
		findings := o.upgrade.Policy.CheckFlags(skew.Instance{Component: component, Node: node}, flags, release)
		for _, f := range newFaults(LayerUpgrade, node, findings...) {
			f.Message += sourceSeparator + source
			faults = append(faults, f)
		}
	}
	return faults
}

// checkConfigMapGates checks the featureGates in the ConfigMap name, which configures component.
func (o Observation) checkConfigMapGates(name string, component skew.Component, hops []skew.Version) []fault {
	var config struct{ FeatureGates map[string]bool }
	if err := yaml.Unmarshal([]byte(o.configMaps[name]), &config); err != nil {
		return []fault{newConfigMapParseFault(name, err)}
	}
	return o.checkFlags(component, "", skew.Flags{"feature-gates": formatGates(config.FeatureGates)}, hops,
		"the ConfigMap kube-system/"+name)
}

func newConfigMapParseFault(name string, err error) fault {
	return newFault(LayerUpgrade, "", upgrade.Finding{
		Severity: upgrade.Unknown, Reason: ReasonNotChecked, Subject: "ConfigMap kube-system/" + name,
		Message: "the configuration cannot be parsed: " + err.Error(), Hint: "correct the ConfigMap",
	})
}

// formatGates returns gates as the value of --feature-gates.
func formatGates(gates map[string]bool) string {
	var settings []string
	for _, name := range slices.Sorted(maps.Keys(gates)) {
		settings = append(settings, name+"="+strconv.FormatBool(gates[name]))
	}
	return strings.Join(settings, ",")
}
