package skew

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// Policy checks versions and plans upgrades. The zero Policy applies the upstream
// version skew policy, etcd's upgrade rules and the built-in [Tables].
type Policy struct {
	// Extra is added to the built-in tables.
	Extra Tables
	// AllowPatchDowngrade accepts an older patch of the running minor as a target.
	AllowPatchDowngrade bool
	// AllowPreRelease accepts an alpha, beta or release candidate as a target.
	AllowPreRelease bool
	// AllowUnknownVersion accepts a target that is newer than the tables, with a
	// warning. Removals and required patches of that release are then not checked.
	AllowUnknownVersion bool
}

// Check evaluates the current state of c. It reports each [Violation], unknown
// versions, known defects, and releases that are newer than the tables.
func (p Policy) Check(c Cluster) upgrade.Findings {
	groups := c.groupByVersion()
	findings := reportUnknownVersions(groups, APIServer)
	for _, violation := range findViolations(groups) {
		findings = append(findings, violation.Finding())
	}
	var newestKubernetes, newestEtcd Version
	for _, group := range groups {
		if !group[0].hasKnownVersion() {
			continue
		}
		version := group[0].Version
		if group[0].Component == Etcd {
			newestEtcd = version // The groups of a component are in ascending order.
		} else if version.AtLeast(newestKubernetes) {
			newestKubernetes = version
		}
		for _, defect := range p.listDefects(version) {
			if affected := group.filterByArch(defect.Arch); len(affected) > 0 {
				f := defect.newFinding(affected.describeGroup())
				if f.Severity.AtLeast(upgrade.Warning) {
					f.Severity = upgrade.Warning
				}
				findings = append(findings, f)
			}
		}
	}
	return slices.Concat(findings, p.reportNewerThanTables(newestKubernetes), p.reportNewerThanTables(newestEtcd)).Sorted()
}

// reportUnknownVersions returns a finding for each group of unknown version, and one if no group is of the component required.
func reportUnknownVersions(groups []Cluster, required Component) upgrade.Findings {
	var findings upgrade.Findings
	addFinding := func(subject, message string) {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Unknown, Reason: ReasonVersionUnknown, Subject: subject, Message: message,
			Hint: "make the component reachable; if it is permanently down, remove it from the cluster",
		})
	}
	for _, group := range groups {
		if !group[0].hasKnownVersion() {
			addFinding(group.describeGroup(), "the version is unknown")
		}
	}
	if !slices.ContainsFunc(groups, func(group Cluster) bool { return group[0].Component == required }) {
		addFinding(string(required), "the cluster lists no instance of this component")
	}
	return findings
}

func (d Defect) newFinding(subject string) upgrade.Finding {
	return upgrade.Finding{
		Severity: cmp.Or(d.Severity, upgrade.Critical), Class: upgrade.Invalid, Reason: ReasonKnownBadRelease,
		Subject: subject, Message: d.Summary, Hint: fmt.Sprintf("use %s or later", cmp.Or(d.Fixed, d.From.addMinors(1))),
	}
}

// reportNewerThanTables returns a finding of severity Info if the tables do not cover the minor of version.
func (p Policy) reportNewerThanTables(version Version) upgrade.Findings {
	tables := p.buildReleaseTables()
	project, newest := "Kubernetes", tables.NewestKubernetes
	if version.Major == etcdMajor {
		project, newest = "etcd", tables.NewestEtcd
	}
	if version.Minor <= newest.Minor {
		return nil
	}
	return upgrade.Findings{{
		Severity: upgrade.Info, Reason: ReasonNewerThanTables, Subject: project + " " + version.Series().String(),
		Message: fmt.Sprintf("the release tables end at %s, so only the general rules can be applied", newest),
		Hint:    "check the release notes for removals and for a required patch",
	}}
}
