package skew

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// Target is the final state of a [Plan].
type Target struct {
	Kubernetes Version
	// Etcd is optional. By default etcd is upgraded to the minor that kubeadm installs
	// with each Kubernetes minor. To keep etcd's version, omit its members from the cluster.
	Etcd Version
}

// Hop upgrades instances of one component to one version, one at a time and in any order.
type Hop struct {
	Component Component `json:"component"`
	// Instances have the versions that they run before the hop.
	Instances Cluster `json:"instances"`
	// To means the latest patch of its minor if it is MinorOnly.
	To Version `json:"to"`
	// Drain means that a node must be drained before its kubelet is replaced.
	Drain bool `json:"drain,omitempty"`
	// Why explains a hop that is a prerequisite of a later one, or that ends an emulation. It is empty otherwise.
	Why string `json:"why,omitempty"`
}

// String formats the hop on one line.
func (h Hop) String() string {
	oldest, _ := h.Instances.Span(h.Component)
	text := fmt.Sprintf("%-24s %s -> %s%s", h.Component, oldest, h.To, h.Instances.formatNodes())
	if h.Drain {
		text += ", draining each node"
	}
	if h.Why != "" {
		text += " (" + h.Why + ")"
	}
	return text
}

// Plan is the sequence of hops from the current state of a cluster to a [Target].
type Plan struct {
	Hops []Hop `json:"hops"`
	// Findings describes the initial state and the target. Each is at most a warning.
	Findings upgrade.Findings `json:"findings"`
}

// String numbers the hops, and lists the findings below them.
func (p Plan) String() string {
	var lines []string
	for n, h := range p.Hops {
		lines = append(lines, fmt.Sprintf("%2d. %s", n+1, h))
	}
	if len(lines) == 0 {
		lines = []string{"nothing to upgrade"}
	}
	if slices.ContainsFunc(p.Hops, func(h Hop) bool { return h.To.MinorOnly }) {
		lines = append(lines, "", "Where no patch is given, take the latest.")
	}
	if len(p.Findings) > 0 {
		lines = append(lines, "", p.Findings.String())
	}
	return strings.Join(lines, "\n")
}

// Plan returns the hops that upgrade c to the target. If c satisfies the skew policy,
// so does every intermediate state, including those within a hop. Otherwise the final state does.
//
// Controllers and kube-proxy are upgraded with each minor. A kubelet upgrade requires a drain,
// so kubelets are upgraded only when the policy requires it, and at the end. kubectl is ignored.
//
// A downgrade, a rejected target or an unknown version is an error.
func (p Policy) Plan(c Cluster, to Target) (Plan, error) {
	c = slices.DeleteFunc(slices.Clone(c), func(i Instance) bool { return i.Component == Kubectl })
	findings := p.checkPlanTarget(c, to)
	if err := findings.Err(); err != nil {
		return Plan{}, err
	}
	for _, violation := range c.Violations() {
		f := violation.Finding()
		f.Severity, f.Hint = upgrade.Warning, "the plan resolves this violation"
		findings = append(findings, f)
	}
	builder := planBuilder{policy: p, cluster: c, hops: []Hop{}, etcdTarget: to.Etcd}
	builder.addAllHops(to.Kubernetes)
	return Plan{Hops: builder.hops, Findings: findings.Sorted()}, nil
}

// checkPlanTarget reports the problems that no sequence of hops can resolve.
func (p Policy) checkPlanTarget(c Cluster, to Target) upgrade.Findings {
	if to.Kubernetes.Major != kubernetesMajor {
		return rejectTarget("Kubernetes", to.Kubernetes)
	}
	groups := c.groupByVersion()
	findings := append(reportUnknownVersions(groups, APIServer), p.checkTargetRelease(c, to.Kubernetes)...)
	if !to.Etcd.IsZero() {
		if to.Etcd.Major != etcdMajor {
			return rejectTarget("etcd", to.Etcd)
		}
		findings = append(findings, p.checkTargetRelease(c, to.Etcd)...)
	}
	// The downgrade of a client is reported only if no apiserver or etcd member would be downgraded.
	var serverDowngrades, clientDowngrades upgrade.Findings
	for _, group := range groups {
		switch first := group[0]; {
		case !first.hasKnownVersion():
		case first.Component == Etcd:
			if !to.Etcd.IsZero() {
				serverDowngrades = append(serverDowngrades, p.checkDowngrade(group, to.Etcd)...)
			}
		case first.Component == APIServer:
			serverDowngrades = append(serverDowngrades, p.checkDowngrade(group, to.Kubernetes)...)
		case first.Version.Minor > to.Kubernetes.Minor:
			clientDowngrades = append(clientDowngrades, p.checkDowngrade(group, to.Kubernetes)...)
		}
	}
	if len(serverDowngrades) > 0 {
		return append(findings, serverDowngrades...)
	}
	return append(findings, clientDowngrades...)
}

// versionFilter selects the instances of a hop by their version.
type versionFilter func(Version) bool

// newOutdatedFilter selects the versions of an older minor than target and, if target
// has a patch, those of its minor that are not known to be that patch and build.
func newOutdatedFilter(target Version) versionFilter {
	return func(v Version) bool {
		if v.Minor != target.Minor || target.MinorOnly {
			return v.Minor < target.Minor
		}
		isOtherBuild := v.Suffix != "" && target.Suffix != "" && v.Suffix != target.Suffix
		return v.MinorOnly || v.Compare(target) != 0 || isOtherBuild
	}
}

// planBuilder simulates an upgrade. cluster is the state after hops.
type planBuilder struct {
	policy  Policy
	cluster Cluster
	hops    []Hop
	// etcdTarget is [Target.Etcd].
	etcdTarget Version
}

func (b *planBuilder) addAllHops(target Version) {
	// Every other component may be as new as the apiservers' binaries only after their emulation has ended.
	for _, group := range b.cluster.Of(APIServer).groupByVersion() {
		if !group[0].Emulated.IsZero() {
			b.addHop(APIServer, group[0].Version, "", func(Version) bool { return false })
		}
	}
	oldest, newest := b.cluster.Span(APIServer)
	for current := oldest.Series(); current.Minor < target.Minor; current = current.addMinors(1) {
		// Before the apiservers move to next, each client that next would not support is upgraded to the oldest apiserver's release.
		next := current.addMinors(1)
		oldestServer, _ := b.cluster.Span(APIServer)
		isBehind := func(v Version) bool { return v.Minor < current.Minor }
		b.addControllerHops(oldestServer.Release(), isBehind)
		b.addHop(Kubelet, oldestServer.Release(), fmt.Sprintf("too far behind for %s", next), func(v Version) bool {
			return isBehind(v) && max(next.Minor, newest.Minor)-v.Minor > maxMinorsBehind(Kubelet, v)
		})
		b.addEtcdHops(b.policy.KubeadmEtcd(next))
		if next.Minor == target.Minor {
			next = target
		}
		b.addHop(APIServer, next, "", newOutdatedFilter(next))
	}
	b.addEtcdHops(cmp.Or(b.etcdTarget, b.policy.KubeadmEtcd(target)))
	if !b.etcdTarget.IsZero() {
		b.addHop(Etcd, b.etcdTarget, "", newOutdatedFilter(b.etcdTarget))
	}
	b.addHop(APIServer, target, "", newOutdatedFilter(target))
	b.addControllerHops(target, newOutdatedFilter(target))
	b.addHop(Kubelet, target, "", newOutdatedFilter(target))
}

// addHop upgrades the instances of component that filter selects, and those of the minor of to that emulate an older
// one. An upgraded instance no longer emulates. It adds no hop if there are no such instances.
func (b *planBuilder) addHop(component Component, to Version, why string, filter versionFilter) {
	hop := Hop{Component: component, To: to, Why: why}
	for i, instance := range b.cluster {
		emulates := !instance.Emulated.IsZero()
		if instance.Component == component && (filter(instance.Version) || emulates && instance.Version.Minor == to.Minor) &&
			(b.policy.AllowPatchDowngrade || !to.isOlderThan(instance.Version)) {
			if emulates {
				hop.Why = "without --emulated-version"
			}
			hop.Instances = append(hop.Instances, instance)
			hop.Drain = hop.Drain || component == Kubelet && instance.Version.Minor != to.Minor
			b.cluster[i].Version, b.cluster[i].Emulated = to, Version{}
		}
	}
	if len(hop.Instances) > 0 {
		b.hops = append(b.hops, hop)
	}
}

// addControllerHops calls addHop for each controller and for kube-proxy.
func (b *planBuilder) addControllerHops(to Version, filter versionFilter) {
	for _, component := range []Component{ControllerManager, Scheduler, CloudControllerManager, KubeProxy} {
		b.addHop(component, to, "", filter)
	}
}

// addEtcdHops upgrades etcd one minor at a time to that of target or of the newest member,
// whichever is newer, but not beyond b.etcdTarget. A required patch precedes each minor.
func (b *planBuilder) addEtcdHops(target Version) {
	oldest, newest := b.cluster.Span(Etcd)
	if oldest.IsZero() {
		return
	}
	lastMinor := max(target.Minor, newest.Minor)
	if !b.etcdTarget.IsZero() {
		lastMinor = min(lastMinor, b.etcdTarget.Minor)
	}
	for current := oldest.Series(); current.Minor < lastMinor; current = current.addMinors(1) {
		next := current.addMinors(1)
		if minimum, ok := b.policy.MinimumEtcdVersion(current); ok {
			why := fmt.Sprintf("every member needs this patch or a later one before %s", next)
			b.addHop(Etcd, minimum.Version, why, func(v Version) bool { return !v.AtLeast(minimum.Version) })
		}
		if next.Minor == b.etcdTarget.Minor {
			next = b.etcdTarget
		}
		b.addHop(Etcd, next, "", newOutdatedFilter(next))
	}
}
