package k3s

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// bundledEtcdMinors lists, newest first, the first release of k3s and of RKE2 with each minor version of etcd.
// The source is go.mod of k3s and scripts/version.sh of RKE2, at every tag up to v1.38.0-rc3.
var bundledEtcdMinors = []struct {
	firstRelease skew.Version
	etcdMinor    int
}{
	{skew.Version{Major: 1, Minor: 37}, 7},
	{skew.Version{Major: 1, Minor: 33, Patch: 11}, 6},
	{skew.Version{Major: 1, Minor: 22}, 5},
}

// newestBundledEtcd35 is the last etcd 3.5 in any release. It is older than the minimum of package skew,
// but is the version from which k3s supports the upgrade to 3.6.
var newestBundledEtcd35 = skew.Version{Major: 3, Minor: 5, Patch: 26}

// findBundledEtcd returns the minor version of the etcd in release, or zero if that is unknown.
func findBundledEtcd(release skew.Version) skew.Version {
	release.Pre = ""
	for _, row := range bundledEtcdMinors {
		if release.AtLeast(row.firstRelease) {
			return skew.Version{Major: 3, Minor: row.etcdMinor, MinorOnly: true}
		}
	}
	return skew.Version{}
}

// checkBundledEtcd applies the rules of an etcd upgrade, if release bundles a newer minor version than a member runs.
func checkBundledEtcd(policy skew.Policy, members skew.Cluster, release skew.Version) upgrade.Findings {
	target := findBundledEtcd(release)
	oldest, newest := members.Span(skew.Etcd)
	// Without that option release is no downgrade, and a newer member only shows that the table is outdated.
	if policy.AllowPatchDowngrade && !target.IsZero() && newest.Minor > target.Minor {
		return upgrade.Findings{{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: skew.ReasonVersionDowngrade, Subject: "etcd " + newest.String(),
			Message: fmt.Sprintf("%s bundles etcd %s, which cannot read its data", release, target),
			Hint:    "restore a snapshot that was taken with that version",
		}}
	}
	if oldest.Minor >= target.Minor {
		return nil
	}
	// A member that is down has no version. The preflight waits for it.
	members = members.Known()
	hasNewest35 := oldest.AtLeast(newestBundledEtcd35)
	findings := slices.DeleteFunc(policy.CheckEtcdUpgrade(members, target), func(f upgrade.Finding) bool {
		return f.Reason == skew.ReasonEtcdPatchTooOld && target.Minor == newestBundledEtcd35.Minor+1 && hasNewest35
	})
	for i, f := range findings {
		if f.Reason == skew.ReasonEtcdPatchTooOld {
			findings[i].Hint = "upgrade first to the last release that bundles the running minor version of etcd; " +
				"for 3.5 that is v1.33.10, whose 3.5.26 is sufficient"
		}
	}
	return findings
}

// checkEtcdUpgrade returns no findings unless the cluster has embedded etcd.
func (r *recipe) checkEtcdUpgrade(ctx context.Context, selected backend) (upgrade.Findings, error) {
	b, isEtcd := selected.(etcdBackend)
	if !isEtcd {
		return nil, nil
	}
	health, err := b.observeHealth(ctx)
	return checkBundledEtcd(r.Policy, health.Instances(), r.To), err
}

var buildNumberPattern = regexp.MustCompile(`^\+(?:k3s|rke2r)(\d+)$`)

// parseBuildNumber returns 2 for +k3s2 and +rke2r2, and 0 for a version without such a suffix.
func parseBuildNumber(version skew.Version) int {
	match := buildNumberPattern.FindStringSubmatch(version.Suffix)
	if match == nil {
		return 0
	}
	number, _ := strconv.Atoi(match[1])
	return number
}

// checkBuildOrder rejects an earlier build of the installed release, which may bundle an older kine or etcd.
func checkBuildOrder(policy skew.Policy, installed, target skew.Version) error {
	targetNumber := parseBuildNumber(target)
	if policy.AllowPatchDowngrade || installed.Compare(target) != 0 || targetNumber == 0 ||
		targetNumber >= parseBuildNumber(installed) {
		return nil
	}
	return upgrade.Invalidf(skew.ReasonVersionDowngrade, "%s is an earlier build than the installed %s", target, installed).
		WithHint("check the target, or set Policy.AllowPatchDowngrade")
}
