package skew

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// Violation is one rule of the skew policy that instances of one component and version break.
type Violation struct {
	// Reason is [ReasonComponentTooNew] or [ReasonComponentTooOld].
	Reason    upgrade.Reason `json:"reason"`
	Instances Cluster        `json:"instances"`
	// Against is the instance with which their version was compared.
	Against Instance `json:"against"`
	// Allowed is the maximum skew in minors that the rule allows in this direction.
	Allowed int `json:"allowed"`
}

// Finding returns the violation as a critical finding.
func (v Violation) Finding() upgrade.Finding {
	f := upgrade.Finding{Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: v.Reason}
	if len(v.Instances) == 0 {
		return f
	}
	first, against := v.Instances[0], v.Against
	f.Subject = v.Instances.describeGroup()
	if v.Reason == ReasonComponentTooNew {
		distance := first.effectiveVersion().Minor - against.effectiveVersion().Minor
		newestAllowed := against.effectiveVersion().addMinors(v.Allowed)
		f.Message = fmt.Sprintf("%s ahead of %s; the limit is %d", formatMinorCount(distance), against, v.Allowed)
		f.Hint = fmt.Sprintf("upgrade %s, or downgrade %s to %s", against.Component, first.Component, newestAllowed)
		if !against.Emulated.IsZero() {
			f.Hint = fmt.Sprintf("raise or remove --emulated-version of %s, or keep %s at %s", against.Component,
				first.Component, newestAllowed)
		}
		return f
	}
	f.Message = fmt.Sprintf("%s behind %s; the limit is %d", formatMinorCount(against.Version.Minor-first.Version.Minor),
		against, v.Allowed)
	oldestAllowed := first.Version.addMinors(1)
	for against.Version.Minor-oldestAllowed.Minor > maxMinorsBehind(first.Component, oldestAllowed) {
		oldestAllowed.Minor++
	}
	f.Hint = fmt.Sprintf("first upgrade %s to %s or later", first.Component, oldestAllowed)
	return f
}

func formatMinorCount(count int) string {
	if count == 1 {
		return "1 minor"
	}
	return fmt.Sprintf("%d minors", count)
}

// maxMinorsBehind returns how many minors a component at version may be behind an apiserver.
func maxMinorsBehind(component Component, version Version) int {
	switch {
	case component != Kubelet && component != KubeProxy:
		return 1
	case version.Minor < 25:
		return 2
	}
	return 3
}

// Violations returns every violation of the skew policy among the instances of known version.
func (c Cluster) Violations() []Violation { return findViolations(c.groupByVersion()) }

// findViolations applies each rule once to each of groups, which are as [Cluster.groupByVersion] returns them.
func findViolations(groups []Cluster) []Violation {
	groups = slices.DeleteFunc(slices.Clone(groups), func(group Cluster) bool { return !group[0].hasKnownVersion() })
	var servers Cluster
	var kubeletGroups []Cluster
	for _, group := range groups {
		switch group[0].Component {
		case APIServer, Etcd:
			servers = append(servers, group...)
		case Kubelet:
			kubeletGroups = append(kubeletGroups, group)
		}
	}
	oldest, newest := servers.findOldestAndNewest(APIServer)
	_, newestEtcd := servers.findOldestAndNewest(Etcd)
	apiServerByNode := map[string]Instance{}
	for _, apiServer := range servers.Of(APIServer) {
		apiServerByNode[apiServer.Node] = apiServer
		if apiServer.effectiveVersion().Minor < oldest.effectiveVersion().Minor {
			oldest = apiServer
		}
	}
	var violations []Violation
	for _, group := range groups {
		switch group[0].Component {
		case Etcd:
			violations = append(violations, checkSkew(group, Instance{}, newestEtcd, 0)...)
		case APIServer:
			violations = append(violations, checkSkew(group, Instance{}, newest, 0)...)
		case Kubectl:
			violations = append(violations, checkSkew(group, oldest, newest, 1)...)
		case KubeProxy:
			violations = append(violations, checkProxySkew(group, kubeletGroups)...)
			fallthrough
		default:
			violations = append(violations, checkClientSkew(group, apiServerByNode, oldest, newest)...)
		}
	}
	return violations
}

// checkSkew checks that group is at most maxAhead minors newer than oldest, comparing emulated versions, and
// at most [maxMinorsBehind] older than newest, comparing binaries. A zero oldest skips the first check, and a zero newest both.
func checkSkew(group Cluster, oldest, newest Instance, maxAhead int) (violations []Violation) {
	if len(group) == 0 || newest.Version.IsZero() {
		return nil
	}
	first := group[0]
	if !oldest.Version.IsZero() && first.effectiveVersion().Minor-oldest.effectiveVersion().Minor > maxAhead {
		violations = append(violations, Violation{ReasonComponentTooNew, group, oldest, maxAhead})
	}
	if maxBehind := maxMinorsBehind(first.Component, first.Version); newest.Version.Minor-first.Version.Minor > maxBehind {
		violations = append(violations, Violation{ReasonComponentTooOld, group, newest, maxBehind})
	}
	return violations
}

// checkClientSkew compares each Local instance of group with the apiserver on its node,
// and the other instances with the oldest and the newest apiserver.
func checkClientSkew(group Cluster, apiServerByNode map[string]Instance, oldest, newest Instance) (violations []Violation) {
	usesLocalServer := func(i Instance) bool { return i.Local && i.Node != "" && apiServerByNode[i.Node].Node != "" }
	for _, instance := range group {
		if usesLocalServer(instance) {
			apiServer := apiServerByNode[instance.Node]
			violations = append(violations, checkSkew(Cluster{instance}, apiServer, apiServer, 0)...)
		}
	}
	if slices.ContainsFunc(group, usesLocalServer) { // This avoids copying a group of thousands of kubelets.
		group = slices.DeleteFunc(slices.Clone(group), usesLocalServer)
	}
	return append(violations, checkSkew(group, oldest, newest, 0)...)
}

// checkProxySkew compares each instance in a group of kube-proxies with the kubelet on its node.
func checkProxySkew(proxies Cluster, kubeletGroups []Cluster) (violations []Violation) {
	maxSkew := maxMinorsBehind(KubeProxy, proxies[0].Version)
	incompatible := slices.DeleteFunc(slices.Clone(kubeletGroups), func(kubelets Cluster) bool {
		distance := proxies[0].Version.Minor - kubelets[0].Version.Minor
		return -maxSkew <= distance && distance <= maxSkew
	})
	for i, colocated := range proxies.findColocated(incompatible) {
		if len(colocated) > 0 {
			node := slices.MinFunc(colocated, func(a, b Instance) int { return cmp.Compare(a.Node, b.Node) }).Node
			kubelet := incompatible[i][slices.IndexFunc(incompatible[i], func(k Instance) bool { return k.Node == node })]
			violations = append(violations, checkSkew(colocated, kubelet, kubelet, maxSkew)...)
		}
	}
	return violations
}

// findColocated returns, for each of groups, the instances of c that are on one of its nodes.
func (c Cluster) findColocated(groups []Cluster) []Cluster {
	if len(groups) == 0 {
		return nil
	}
	groupIndexByNode := make(map[string]int, len(c))
	for i, group := range groups {
		for _, instance := range group {
			groupIndexByNode[instance.Node] = i
		}
	}
	colocated := make([]Cluster, len(groups))
	for _, instance := range c {
		if i, ok := groupIndexByNode[instance.Node]; ok && instance.Node != "" {
			colocated[i] = append(colocated[i], instance)
		}
	}
	return colocated
}
