package skew

import (
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// Tables holds the facts about specific releases that the general skew rules do not cover.
type Tables struct {
	// NewestKubernetes and NewestEtcd are the last minors that the tables cover.
	NewestKubernetes, NewestEtcd Version
	// NewestGates is the last Kubernetes minor that Gates covers.
	NewestGates Version

	MinimumEtcdVersions []MinimumEtcdVersion
	KubeadmEtcd         []KubeadmEtcd
	Defects             []Defect
	Flags               []RemovedFlag
	Gates               []FeatureGate
	// AdmissionPlugins and APIs are those that kube-apiserver has removed.
	AdmissionPlugins, APIs []Removal
	EndOfLife              []EndOfLife
}

// MinimumEtcdVersion is the patch that every member must run before any is upgraded to the next minor.
type MinimumEtcdVersion struct {
	Version Version
	// Why is the reason for the requirement. It appears in findings.
	Why    string
	Source string
}

// KubeadmEtcd is the etcd minor that kubeadm installs from one Kubernetes minor on.
type KubeadmEtcd struct {
	Kubernetes, Etcd Version
	Source           string
}

// Defect is a bug in the Kubernetes or etcd releases in the range [From, Fixed).
type Defect struct {
	// Name identifies the bug. Its rows for several minors share it.
	Name string
	// Fixed is zero if no release of From's minor has a fix.
	From, Fixed Version
	// Arch, if set, is the only affected architecture.
	Arch string
	// KubeadmOnly means that the defect is in that release's kubeadm, whatever version it installs.
	KubeadmOnly bool
	// Severity applies to an upgrade to such a release. Running one is at most
	// a warning, so that it never blocks the upgrade that fixes it.
	Severity upgrade.Severity
	Summary  string
	Source   string
}

// DefectDefragCorrupts is the [Defect.Name] of etcd's data corruption when a member is
// defragmented while it applies a snapshot.
const DefectDefragCorrupts = "DefragCorrupts"

func (d Defect) affects(v Version) bool {
	if d.Fixed.IsZero() {
		return v.Series() == d.From.Series() && v.AtLeast(d.From)
	}
	return !v.MinorOnly && v.AtLeast(d.From) && !v.AtLeast(d.Fixed)
}

// Tables returns a copy of the built-in tables with [Policy.Extra] added.
func (p Policy) Tables() Tables {
	tables := p.buildReleaseTables()
	tables.NewestGates = p.findNewestGatesVersion()
	builtin := loadRemovals()
	tables.Flags = slices.Concat(builtin.Flags, p.Extra.Flags)
	tables.Gates = slices.Concat(builtin.Gates, p.Extra.Gates)
	tables.AdmissionPlugins = slices.Concat(builtin.AdmissionPlugins, p.Extra.AdmissionPlugins)
	tables.APIs = slices.Concat(builtin.APIs, p.Extra.APIs)
	tables.EndOfLife = slices.Concat(listEndOfLifeDates(), p.Extra.EndOfLife)
	return tables
}

func newKubernetesVersion(minor, patch int) Version {
	return Version{Major: kubernetesMajor, Minor: minor, Patch: patch}
}

func newEtcdVersion(minor, patch int) Version {
	return Version{Major: etcdMajor, Minor: minor, Patch: patch}
}

// buildReleaseTables returns the tables without the removals, gates and end-of-life dates, which are costly to copy.
func (p Policy) buildReleaseTables() Tables {
	const guides = "etcd-io/website: upgrades/upgrade_"
	const constants = "kubernetes/kubernetes: cmd/kubeadm/app/constants/constants.go"
	return Tables{
		NewestKubernetes: slices.MaxFunc([]Version{newestSnapshotVersion(), p.Extra.NewestKubernetes}, Version.Compare).Series(),
		NewestEtcd:       slices.MaxFunc([]Version{newEtcdVersion(7, 0), p.Extra.NewestEtcd}, Version.Compare).Series(),
		MinimumEtcdVersions: append([]MinimumEtcdVersion{
			{newEtcdVersion(5, 32), "after an older patch, 3.6 can load removed members and stale learners", guides + "3_6.md"},
			{newEtcdVersion(6, 11), "etcd supports a rolling upgrade to 3.7 only from that patch", guides + "3_7.md"},
		}, p.Extra.MinimumEtcdVersions...),
		KubeadmEtcd: append([]KubeadmEtcd{
			{newKubernetesSeries(22), newEtcdVersion(5, 0).Series(), constants},
			{newKubernetesSeries(34), newEtcdVersion(6, 0).Series(), constants},
			{newKubernetesSeries(37), newEtcdVersion(7, 0).Series(), constants},
		}, p.Extra.KubeadmEtcd...),
		Defects: slices.Concat(listKubernetesDefects(), listEtcdDefects(), p.Extra.Defects),
	}
}

func listKubernetesDefects() []Defect {
	return []Defect{{
		Name: "Arm32Stalls", From: newKubernetesVersion(20, 0), Fixed: newKubernetesVersion(20, 2), Arch: "arm", Severity: upgrade.Critical,
		Summary: "the control plane hangs and its requests time out on 32-bit Arm",
		Source:  "https://github.com/kubernetes/kubernetes/issues/97685",
	}, {
		Name: "KubeadmRejectsEmptyFlagsFile", From: newKubernetesVersion(35, 0), Fixed: newKubernetesVersion(35, 1),
		KubeadmOnly: true, Severity: upgrade.Critical,
		Summary: "this kubeadm fails on a kubeadm-flags.env without flags, which its own upgrade can leave, " +
			"so an interrupted upgrade cannot be resumed",
		Source: "kubernetes/kubernetes: cmd/kubeadm/app/phases/kubelet/flags.go",
	}}
}

func listEtcdDefects() (defects []Defect) {
	// Each defect affects every patch of a minor before the one in fixes.
	addDefect := func(name string, severity upgrade.Severity, summary string, fixes ...Version) {
		for _, fixed := range fixes {
			defects = append(defects, Defect{
				Name: name, From: newEtcdVersion(fixed.Minor, 0), Fixed: fixed, Severity: severity,
				Summary: summary, Source: "etcd-io/etcd: CHANGELOG",
			})
		}
	}
	addDefect("BelowProductionFloor", upgrade.Warning, "the release is older than etcd's minimum recommended version for production",
		newEtcdVersion(4, 22))
	addDefect("MembersDiverge", upgrade.Critical, "members silently diverge after a kill under load", newEtcdVersion(5, 3))
	addDefect("LosesWrite", upgrade.Critical, "a single member can lose an acknowledged write in a crash",
		newEtcdVersion(5, 5))
	addDefect("DefragCrashDiverges", upgrade.Critical, "revisions diverge after a crash during defragmentation",
		newEtcdVersion(5, 6))
	addDefect(DefectDefragCorrupts, upgrade.Warning, "defragmenting while a snapshot is applied corrupts the member",
		newEtcdVersion(4, 38), newEtcdVersion(5, 23), newEtcdVersion(6, 5))
	addDefect("LosesWatchEvents", upgrade.Warning, "watch events are lost around a compaction", newEtcdVersion(5, 18))
	addDefect("PromotionStopsStart", upgrade.Warning, "a member can fail to start when it replays a learner's promotion",
		newEtcdVersion(6, 4))
	addDefect("PromotesUnstarted", upgrade.Info, "a learner that never started can be promoted",
		newEtcdVersion(4, 24), newEtcdVersion(5, 7))
	addDefect("ForceNewKeepsMembers", upgrade.Info, "--force-new-cluster does not remove all old members and learners",
		newEtcdVersion(5, 25), newEtcdVersion(6, 6))
	addDefect("StaleReadAfterPause", upgrade.Info, "a member can serve stale reads after its process was paused",
		newEtcdVersion(5, 28), newEtcdVersion(6, 9))
	addDefect("UpdatePromotes", upgrade.Info, "updating a learner's peer URLs silently promotes it",
		newEtcdVersion(5, 31), newEtcdVersion(6, 12))
	return defects
}

// MinimumEtcdVersion returns the patch of v's minor that every member must run before
// any is upgraded to the next minor, and false if there is no such rule.
func (p Policy) MinimumEtcdVersion(v Version) (MinimumEtcdVersion, bool) {
	var minimum MinimumEtcdVersion
	for _, row := range p.buildReleaseTables().MinimumEtcdVersions {
		if row.Version.Series() == v.Series() && row.Version.AtLeast(minimum.Version) {
			minimum = row
		}
	}
	return minimum, !minimum.Version.IsZero()
}

// KubeadmEtcd returns the etcd minor that kubeadm installs with a Kubernetes
// version, or zero for one older than the tables. The patch depends on kubeadm's own.
func (p Policy) KubeadmEtcd(kubernetes Version) Version {
	var row KubeadmEtcd
	for _, r := range p.buildReleaseTables().KubeadmEtcd {
		if r.Kubernetes.Minor <= kubernetes.Minor && r.Kubernetes.AtLeast(row.Kubernetes) {
			row = r
		}
	}
	return row.Etcd
}

// listDefects returns the known defects of a release, on any architecture, except those of its kubeadm.
func (p Policy) listDefects(v Version) []Defect {
	return slices.DeleteFunc(p.buildReleaseTables().Defects, func(d Defect) bool { return d.KubeadmOnly || !d.affects(v) })
}

// HasDefect reports whether a release has the named defect, such as [DefectDefragCorrupts].
func (p Policy) HasDefect(v Version, name string) bool {
	return slices.ContainsFunc(p.buildReleaseTables().Defects, func(d Defect) bool { return d.Name == name && d.affects(v) })
}
