package skew

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Component is the upstream name of a Kubernetes or etcd binary.
type Component string

// The components that the policy covers.
const (
	Etcd                   Component = "etcd"
	APIServer              Component = "kube-apiserver"
	ControllerManager      Component = "kube-controller-manager"
	Scheduler              Component = "kube-scheduler"
	CloudControllerManager Component = "cloud-controller-manager"
	Kubelet                Component = "kubelet"
	KubeProxy              Component = "kube-proxy"
	Kubectl                Component = "kubectl"
)

// Instance is one running process of a component.
type Instance struct {
	Component Component `json:"component"`
	// Node is the name of its node or etcd member, or else its address.
	Node string `json:"node,omitempty"`
	// Version is zero if it is unknown.
	Version Version `json:"version"`
	// Emulated is the older minor that it emulates (--emulated-version), or zero.
	Emulated Version `json:"emulated,omitzero"`
	// Arch is the machine's architecture as Go names it, if known.
	Arch string `json:"arch,omitempty"`
	// Local means that it connects only to the apiserver on its own node, as
	// kubeadm's controller-manager and scheduler do. Otherwise its version is
	// compared with that of every apiserver.
	Local bool `json:"local,omitempty"`
}

// String returns a description such as "kubelet v1.33.4 on w1".
func (i Instance) String() string { return Cluster{i}.describeGroup() }

// formatVersion returns "v1.37.4", or "v1.37.4 (emulating v1.36)".
func (i Instance) formatVersion() string {
	if i.Emulated.IsZero() {
		return i.Version.String()
	}
	return fmt.Sprintf("%s (emulating %s)", i.Version, i.Emulated)
}

// hasKnownVersion reports whether i.Version is set and belongs to the component's project.
func (i Instance) hasKnownVersion() bool {
	if i.Component == Etcd {
		return i.Version.Major == etcdMajor
	}
	return i.Version.Major == kubernetesMajor
}

// Cluster lists the instances of a cluster, in any order.
type Cluster []Instance

// Of returns the instances of the given components.
func (c Cluster) Of(components ...Component) Cluster {
	var selected Cluster
	for _, i := range c {
		if slices.Contains(components, i.Component) {
			selected = append(selected, i)
		}
	}
	return selected
}

// Known returns the instances whose version is known.
func (c Cluster) Known() Cluster {
	return slices.DeleteFunc(slices.Clone(c), func(i Instance) bool { return !i.hasKnownVersion() })
}

// filterByArch returns the instances on the architecture arch, or all instances if arch is empty.
func (c Cluster) filterByArch(arch string) Cluster {
	if arch == "" {
		return c
	}
	return slices.DeleteFunc(slices.Clone(c), func(i Instance) bool { return i.Arch != arch })
}

// Span returns the oldest and the newest known version of component. Both are zero if none is known.
func (c Cluster) Span(component Component) (oldest, newest Version) {
	a, b := c.findOldestAndNewest(component)
	return a.Version, b.Version
}

// findOldestAndNewest breaks ties by the lowest node name, so that the result does not depend on the order of c.
func (c Cluster) findOldestAndNewest(component Component) (oldest, newest Instance) {
	for _, i := range c {
		if i.Component != component || i.Version.IsZero() {
			continue
		}
		if oldest.Version.IsZero() || cmp.Or(i.Version.Compare(oldest.Version), cmp.Compare(i.Node, oldest.Node)) < 0 {
			oldest = i
		}
		if newest.Version.IsZero() || cmp.Or(i.Version.Compare(newest.Version), cmp.Compare(newest.Node, i.Node)) > 0 {
			newest = i
		}
	}
	return oldest, newest
}

// String lists the instances, with one line for each version of each component.
func (c Cluster) String() string {
	var lines []string
	for _, group := range c.groupByVersion() {
		lines = append(lines, fmt.Sprint(group[0].Component, " ", group[0].formatVersion(), group.formatNodes()))
	}
	return strings.Join(lines, "\n")
}

// componentOrder is the order in which components are listed.
var componentOrder = []Component{Etcd, APIServer, ControllerManager, Scheduler, CloudControllerManager, Kubelet, KubeProxy, Kubectl}

// groupByVersion splits c into non-empty groups of equal component, version and emulated version, sorted by
// component and then by version. A rule is then evaluated, and reported, once for thousands of kubelets.
func (c Cluster) groupByVersion() []Cluster {
	type groupKey struct {
		component         Component
		version, emulated Version
	}
	// The first pass counts the instances, so that each group is allocated once.
	indexByKey, groupIndexes := map[groupKey]int{}, make([]int, len(c))
	var sizes []int
	for i, instance := range c {
		key := groupKey{instance.Component, instance.Version, instance.Emulated}
		index, ok := indexByKey[key]
		if !ok {
			index, sizes = len(sizes), append(sizes, 0)
			indexByKey[key] = index
		}
		groupIndexes[i] = index
		sizes[index]++
	}
	groups := make([]Cluster, len(sizes))
	for index, size := range sizes {
		groups[index] = make(Cluster, 0, size)
	}
	for i, index := range groupIndexes {
		groups[index] = append(groups[index], c[i])
	}
	slices.SortFunc(groups, func(a, b Cluster) int { return compareInstances(a[0], b[0]) })
	return groups
}

func compareInstances(a, b Instance) int {
	rankDifference := slices.Index(componentOrder, a.Component) - slices.Index(componentOrder, b.Component)
	if order := cmp.Or(rankDifference, a.Version.Compare(b.Version)); order != 0 {
		return order
	}
	// Unlisted components and different builds of one release also get a deterministic order.
	return cmp.Or(cmp.Compare(a.Component, b.Component), cmp.Compare(a.Version.String(), b.Version.String()),
		a.Emulated.Compare(b.Emulated))
}

// describeGroup describes one result of groupByVersion, such as "kubelet v1.30.2 on w1, w2, w3 and 7 more".
func (c Cluster) describeGroup() string {
	text := string(c[0].Component)
	if !c[0].Version.IsZero() {
		text += " " + c[0].formatVersion()
	}
	return text + c.formatNodes()
}

// formatNodes returns " on " and the first three node names in alphabetical order, or "" if no instance has a node.
func (c Cluster) formatNodes() string {
	const maxNames = 3
	var names []string // Sorted, and at most maxNames long.
	nodeCount := 0
	for _, instance := range c {
		if instance.Node == "" {
			continue
		}
		if nodeCount++; len(names) == maxNames && instance.Node >= names[maxNames-1] {
			continue
		}
		index, _ := slices.BinarySearch(names, instance.Node)
		names = slices.Insert(names, index, instance.Node)
		names = names[:min(len(names), maxNames)]
	}
	switch {
	case nodeCount == 0:
		return ""
	case nodeCount > maxNames:
		return fmt.Sprintf(" on %s and %d more", strings.Join(names, ", "), nodeCount-maxNames)
	}
	return " on " + strings.Join(names, ", ")
}
