package diagnose

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
)

const apiServerIdentityLabel = "apiserver.kubernetes.io/identity"

// Inventory returns the running instances of all components. An apiserver or etcd member that
// responded has the version that it reported. Other pods have the version in their image tag.
// An instance whose version could not be determined has the zero version.
func (o Observation) Inventory() skew.Cluster {
	inventory := skew.Cluster{}
	if o.etcd != nil && !o.etcd.health.Kine {
		for _, m := range o.etcd.health.Members {
			inventory = append(inventory, skew.Instance{
				Component: skew.Etcd, Node: cmp.Or(m.Name, m.ID.String()), Version: parseVersion(skew.Etcd, m.Version),
			})
		}
	}
	for _, s := range o.apiServers {
		inventory = append(inventory, skew.Instance{Component: skew.APIServer, Node: s.name(), Version: s.version, Emulated: s.emulated})
	}
	inventory = o.addPodInstances(inventory)
	inventory = append(inventory, o.listLeaseOnlyAPIServers(inventory.Of(skew.APIServer))...)
	inventory = o.addEndpointInstance(inventory)

	versions, architectures := versionCache{}, map[string]string{}
	for _, node := range o.nodes.Nodes {
		architectures[node.Name] = node.Status.NodeInfo.Architecture
		inventory = append(inventory, skew.Instance{
			Component: skew.Kubelet, Node: node.Name, Version: versions.parse(skew.Kubelet, node.Status.NodeInfo.KubeletVersion),
		})
	}
	for i := range inventory {
		inventory[i].Arch = architectures[inventory[i].Node]
	}
	return o.addUnobservedComponents(inventory)
}

// addPodInstances adds an instance for each component pod to probed, which holds the etcd members and
// apiservers. The pod of a probed apiserver only supplies the version that the probe failed to get.
func (o Observation) addPodInstances(probed skew.Cluster) skew.Cluster {
	inventory, versions := probed, versionCache{}
	hasEtcdMembers := findInstance(probed, skew.Etcd) >= 0
	for _, p := range o.listComponentPods() {
		instance := skew.Instance{
			Component: p.component, Node: p.node, Version: versions.parse(p.component, skew.ImageTag(findMainContainer(p.pod).Image)),
			// kubeadm configures these two with the apiserver on their own node.
			Local: p.static && (p.component == skew.ControllerManager || p.component == skew.Scheduler),
		}
		if p.component != skew.KubeProxy {
			instance.Emulated = normalizeEmulated(parsePodFlags(p.pod).EmulatedVersion(), instance.Version)
		}
		index := slices.IndexFunc(probed, func(other skew.Instance) bool { return other.Component == p.component && other.Node == p.node })
		switch {
		case p.component == skew.Etcd && hasEtcdMembers:
		case index < 0:
			inventory = append(inventory, instance)
		case inventory[index].Version.IsZero():
			inventory[index].Version, inventory[index].Emulated = instance.Version, instance.Emulated
		}
	}
	return inventory
}

// listLeaseOnlyAPIServers returns the apiservers that are known only from their identity Lease.
// A Lease's hostname may differ from the node name, so the result is limited to the number of live Leases beyond len(known).
func (o Observation) listLeaseOnlyAPIServers(known skew.Cluster) skew.Cluster {
	const maxLeaseAge = 30 * time.Second
	var instances skew.Cluster
	now, liveCount := o.estimateClusterTime(), 0
	for _, lease := range o.leases {
		if lease.Labels[apiServerIdentityLabel] != string(skew.APIServer) || now.Sub(kubeutil.LeaseRenewTime(lease)) > maxLeaseAge {
			continue
		}
		liveCount++
		hostname := lease.Labels[corev1.LabelHostname]
		if !slices.ContainsFunc(known, func(instance skew.Instance) bool { return instance.Node == hostname }) {
			instances = append(instances, skew.Instance{Component: skew.APIServer, Node: hostname})
		}
	}
	return instances[:min(len(instances), max(0, liveCount-len(known)))]
}

// addEndpointInstance adds the endpoint's version if no apiserver's version is known. The response
// came from an unidentified apiserver, so it replaces the first one and has no node.
func (o Observation) addEndpointInstance(inventory skew.Cluster) skew.Cluster {
	if oldest, _ := inventory.Span(skew.APIServer); o.endpoint == nil || !oldest.IsZero() {
		return inventory
	}
	instance := skew.Instance{Component: skew.APIServer, Version: o.endpoint.version, Emulated: o.endpoint.emulated}
	if index := findInstance(inventory, skew.APIServer); index >= 0 {
		return slices.Replace(inventory, index, index+1, instance)
	}
	return append(inventory, instance)
}

// addUnobservedComponents adds an instance of unknown version for each component that must exist and has none.
func (o Observation) addUnobservedComponents(inventory skew.Cluster) skew.Cluster {
	required := []skew.Component{skew.APIServer, skew.ControllerManager, skew.Scheduler}
	if o.sqlFindings == nil && (o.etcd == nil || !o.etcd.health.Kine) {
		required = append(required, skew.Etcd)
	}
	if !o.nodesRead {
		required = append(required, skew.Kubelet)
	}
	for _, component := range required {
		if findInstance(inventory, component) < 0 {
			inventory = append(inventory, skew.Instance{Component: component})
		}
	}
	return inventory
}

// findInstance returns the index of the first instance of component, or -1.
func findInstance(inventory skew.Cluster, component skew.Component) int {
	return slices.IndexFunc(inventory, func(instance skew.Instance) bool { return instance.Component == component })
}

// estimateClusterTime returns the latest renewal of an apiserver identity Lease, or else the local time.
// Comparing other Leases with it makes their age independent of this machine's clock.
func (o Observation) estimateClusterTime() time.Time {
	var latest time.Time
	for _, lease := range o.leases {
		if renewTime := kubeutil.LeaseRenewTime(lease); lease.Labels[apiServerIdentityLabel] != "" && renewTime.After(latest) {
			latest = renewTime
		}
	}
	if latest.IsZero() {
		return o.time
	}
	return latest
}

// parseVersion returns the zero version, which is reported as unknown, if text is not a version of component.
func parseVersion(component skew.Component, text string) skew.Version {
	parse := skew.ParseKubernetes
	if component == skew.Etcd {
		parse = skew.ParseEtcd
	}
	version, _ := parse(text)
	return version
}

// versionCache memoizes parseVersion, because thousands of nodes report the same few versions.
type versionCache map[versionKey]skew.Version

type versionKey struct {
	component skew.Component
	text      string
}

func (c versionCache) parse(component skew.Component, text string) skew.Version {
	key := versionKey{component, text}
	if _, ok := c[key]; !ok {
		c[key] = parseVersion(component, text)
	}
	return c[key]
}
