package skew

import (
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// CheckUpgrade checks one hop: the upgrade of every apiserver, and then of the
// controller-manager and scheduler, to the version to. Some instances may already
// run it. kubeadm is the version of the kubeadm that performs the upgrade, or zero.
//
// It reports only what blocks this hop. For the current state use [Policy.Check],
// and for etcd [Policy.CheckEtcdUpgrade].
func (p Policy) CheckUpgrade(c Cluster, to, kubeadm Version) upgrade.Findings {
	if to.Major != kubernetesMajor {
		return rejectTarget("Kubernetes", to)
	}
	groups := slices.DeleteFunc(c.groupByVersion(), func(group Cluster) bool { return group[0].Component == Etcd })
	findings := slices.Concat(reportUnknownVersions(groups, APIServer), p.checkTargetRelease(c, to),
		checkKubeadm(to, kubeadm), p.checkKubeadmDefects(kubeadm))
	upgraded := []Cluster{{{Component: APIServer, Version: to}}}
	var hopFindings upgrade.Findings
	for _, group := range groups {
		if group[0].Component != APIServer {
			upgraded = append(upgraded, group)
		} else if group[0].hasKnownVersion() {
			hopFindings = append(hopFindings, p.checkHop(group, to)...)
		}
	}
	if len(hopFindings) > 0 {
		// Skew against an invalid target is only a consequence, so it is not reported.
		return append(findings, hopFindings...).Sorted()
	}
	for _, v := range findViolations(upgraded) {
		if v.Against.Component != APIServer {
			continue
		}
		f := v.Finding()
		// The hop only reduces the skew of a component that is too new, and kubectl does not run in the cluster.
		if v.Reason == ReasonComponentTooNew || v.Instances[0].Component == Kubectl {
			f.Severity = upgrade.Warning
		}
		findings = append(findings, f)
	}
	return findings.Sorted()
}

// CheckEtcdUpgrade checks a rolling upgrade of the etcd members of c to the
// version to. Some members may already run it.
func (p Policy) CheckEtcdUpgrade(c Cluster, to Version) upgrade.Findings {
	if to.Major != etcdMajor {
		return rejectTarget("etcd", to)
	}
	members := c.Of(Etcd)
	groups := members.groupByVersion()
	findings := append(reportUnknownVersions(groups, Etcd), p.checkTargetRelease(members, to)...)
	for _, group := range groups {
		if !group[0].hasKnownVersion() {
			continue
		}
		v := group[0].Version
		findings = append(findings, p.checkHop(group, to)...)
		if minimum, ok := p.MinimumEtcdVersion(v); ok && to.Minor == v.Minor+1 && !v.AtLeast(minimum.Version) {
			findings = append(findings, newRejection(ReasonEtcdPatchTooOld, group.describeGroup(),
				fmt.Sprintf("%s requires every member to run %s or later first: %s", to.Series(), minimum.Version, minimum.Why),
				fmt.Sprintf("upgrade every member to %s or a later %s patch, then to %s", minimum.Version, v.Series(), to)))
		}
	}
	return findings.Sorted()
}

// CheckEtcdDowngrade checks a rolling downgrade of the etcd members of c to the version to, through etcd's downgrade
// API. Some members may already run it. The target must have the minimum patch, because it runs beside the next minor.
func (p Policy) CheckEtcdDowngrade(c Cluster, to Version) upgrade.Findings {
	const oldestTargetMinor = 5 // 3.5 does not implement the API's conversion of the storage.
	if to.Major != etcdMajor || to.Minor < oldestTargetMinor {
		return rejectTarget("etcd from 3.5", to)
	}
	members := c.Of(Etcd)
	groups := members.groupByVersion()
	findings := append(reportUnknownVersions(groups, Etcd), p.checkTargetRelease(members, to)...)
	if minimum, ok := p.MinimumEtcdVersion(to); ok && to.isOlderThan(minimum.Version) {
		findings = append(findings, newRejection(ReasonEtcdPatchTooOld, "target "+to.String(),
			fmt.Sprintf("a member must run %s or later beside %s: %s", minimum.Version, to.addMinors(1), minimum.Why),
			fmt.Sprintf("downgrade to %s or a later %s patch", minimum.Version, to.Series())))
	}
	for _, group := range groups {
		switch from := group[0].Version; {
		case !group[0].hasKnownVersion():
		case from.Minor < to.Minor:
			findings = append(findings, newRejection(upgrade.ReasonBadInput, group.describeGroup(),
				fmt.Sprintf("the target %s would be an upgrade", to), "check the target"))
		case from.Minor > to.Minor+1:
			findings = append(findings, newRejection(ReasonMinorSkipped, group.describeGroup(),
				fmt.Sprintf("the target %s is %s behind, and minors cannot be skipped", to, formatMinorCount(from.Minor-to.Minor)),
				fmt.Sprintf("downgrade to %s first", from.addMinors(-1))))
		case from.Minor == to.Minor:
			findings = append(findings, p.checkDowngrade(group, to)...)
		}
	}
	return findings.Sorted()
}

// checkHop rejects a target that skips a minor, or that is a downgrade for group.
func (p Policy) checkHop(group Cluster, to Version) upgrade.Findings {
	if from := group[0].Version; to.Minor > from.Minor+1 {
		return upgrade.Findings{newRejection(ReasonMinorSkipped, group.describeGroup(),
			fmt.Sprintf("the target %s is %s ahead, and minors cannot be skipped", to, formatMinorCount(to.Minor-from.Minor)),
			fmt.Sprintf("upgrade to %s first", from.addMinors(1)))}
	}
	return p.checkDowngrade(group, to)
}

func (p Policy) checkDowngrade(group Cluster, to Version) upgrade.Findings {
	switch from := group[0].Version; {
	case to.Minor < from.Minor && to.Minor == group[0].Emulated.Minor:
		return upgrade.Findings{newRejection(ReasonVersionDowngrade, group.describeGroup(),
			fmt.Sprintf("%s would be a downgrade to the emulated minor", to), "revert the upgrade instead")}
	case to.Minor < from.Minor:
		return upgrade.Findings{newRejection(ReasonVersionDowngrade, group.describeGroup(),
			fmt.Sprintf("%s would be a downgrade, and an older minor may be unable to read the stored data", to),
			"check the target; to return to an older minor, restore a backup taken before the upgrade")}
	case to.isOlderThan(from) && !p.AllowPatchDowngrade:
		return upgrade.Findings{newRejection(ReasonVersionDowngrade, group.describeGroup(),
			fmt.Sprintf("%s would be a downgrade", to), "check the target, or set Policy.AllowPatchDowngrade")}
	}
	return nil
}

// checkTargetRelease checks that the tables cover the release to, that it is stable,
// and that it has no defect on an architecture of c.
func (p Policy) checkTargetRelease(c Cluster, to Version) upgrade.Findings {
	subject := "target " + to.String()
	findings := p.checkTargetInTables(to)
	if to.Pre != "" && !p.AllowPreRelease {
		findings = append(findings, newRejection(ReasonPreReleaseTarget, subject,
			"the target is a pre-release", "choose a stable release, or set Policy.AllowPreRelease"))
	}
	for _, defect := range p.listDefects(to) {
		if defect.Arch == "" || len(c.filterByArch(defect.Arch)) > 0 {
			findings = append(findings, defect.newFinding(subject))
		}
	}
	return findings
}

// checkTargetInTables rejects a target that is newer than the tables, or only
// warns if p.AllowUnknownVersion is set.
func (p Policy) checkTargetInTables(to Version) upgrade.Findings {
	findings := p.reportNewerThanTables(to)
	for i := range findings {
		if p.AllowUnknownVersion {
			findings[i].Severity = upgrade.Warning
			continue
		}
		findings[i].Severity, findings[i].Class = upgrade.Critical, upgrade.Invalid
		findings[i].Hint = "use a newer release of this program; or read the release notes, " +
			"and set Policy.AllowUnknownVersion (--allow-unknown-version)"
	}
	return findings
}

func checkKubeadm(to, kubeadm Version) upgrade.Findings {
	var message string
	switch {
	case kubeadm.IsZero():
		return nil
	case kubeadm.Series() != to.Series():
		message = fmt.Sprintf("this kubeadm can upgrade only to %s, not to %s", kubeadm.Series(), to)
	case kubeadm.isOlderThan(to):
		message = fmt.Sprintf("this kubeadm is older than the target %s", to)
	default:
		return nil
	}
	return upgrade.Findings{newRejection(ReasonKubeadmSkew, "kubeadm "+kubeadm.String(), message, "install kubeadm "+to.Release().String())}
}

func (p Policy) checkKubeadmDefects(kubeadm Version) upgrade.Findings {
	var findings upgrade.Findings
	for _, defect := range p.buildReleaseTables().Defects {
		if defect.KubeadmOnly && defect.affects(kubeadm) {
			findings = append(findings, defect.newFinding("kubeadm "+kubeadm.String()))
		}
	}
	return findings
}

func rejectTarget(project string, to Version) upgrade.Findings {
	return upgrade.Findings{newRejection(upgrade.ReasonBadInput, "target "+to.String(),
		fmt.Sprintf("the target must be a version of %s, got %s", project, to), "")}
}

// newRejection returns a critical finding that waiting does not fix.
func newRejection(reason upgrade.Reason, subject, message, hint string) upgrade.Finding {
	return upgrade.Finding{
		Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: reason, Subject: subject, Message: message, Hint: hint,
	}
}
