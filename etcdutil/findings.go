package etcdutil

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	// maxLag is the number of Raft entries by which a member may trail the leader before it counts as lagging.
	maxLag = 1000
	// defaultQuota is etcd's default --quota-backend-bytes. It is assumed for a member that reports no quota.
	defaultQuota = 2 << 30
	// quotaWarningPercent is the database size, in percent of the quota, above which a finding warns.
	quotaWarningPercent = 80

	hintNoSpace  = "compact, defragment and disarm the alarm, as RecoverSpace does"
	hintCorrupt  = "stop the member that differs, disarm any alarm with etcdctl and replace the member; or restore a snapshot"
	hintNoQuorum = "start the failed voters; if a majority is permanently lost, rebuild the cluster: " +
		"with kubeadm, run `recover --survivor` or `recover --snapshot FILE` (kubeadm.Restore); otherwise use etcdutil.Restore, " +
		"from a backup or from a surviving member's data saved with Snapshot.AllowStale"
	hintDowngrade = "finish the downgrade, or run: etcdctl downgrade cancel"
	hintRootRole  = "use the credentials of a user with the root role"
	hintLearner   = "complete the learner's join, or remove it"
)

// findingList accumulates the findings about one subject.
type findingList struct {
	subject string
	items   upgrade.Findings
}

func (l *findingList) addf(severity upgrade.Severity, reason upgrade.Reason, hint, format string, args ...any) {
	l.items = append(l.items, upgrade.Finding{
		Severity: severity, Reason: reason, Subject: l.subject, Message: fmt.Sprintf(format, args...), Hint: hint,
	})
}

// Findings evaluates the observation. A cluster is healthy if all voters are serving, they agree on the member list,
// and no alarm is active.
func (h Health) Findings() upgrade.Findings {
	findings := findingList{subject: "etcd"}
	for _, m := range h.Members {
		findings.items = append(findings.items, h.evaluateMember(m)...)
	}
	if h.Kine {
		findings.addf(upgrade.Info, ReasonKine, "check kine's database with package datastore",
			"the endpoint is kine, which has no members or quorum")
		return findings.items.Sorted()
	}
	voterCount, servingCount := len(h.Voters()), len(h.listServingVoters(0))
	switch tolerance := h.FaultTolerance(); {
	case !h.HasQuorum():
		findings.addf(upgrade.Critical, ReasonNoQuorum, hintNoQuorum,
			"none of %d voters can serve; a quorum is %d", voterCount, quorumSize(voterCount))
	case tolerance > 0:
		findings.addf(upgrade.Info, ReasonFaultTolerance, "",
			"%d of %d voters serve; %d more can fail", servingCount, voterCount, tolerance)
	default:
		findings.addf(upgrade.Warning, ReasonFaultTolerance, "three serving voters are needed to tolerate one failure",
			"%d of %d voters serve; no more can fail", servingCount, voterCount)
	}
	for _, alarm := range h.Alarms {
		m, _ := h.Member(alarm.Member)
		m.ID = alarm.Member // An alarm outlasts the removal of its member.
		reason, hint := ReasonCorrupt, hintCorrupt
		if alarm.Type == AlarmNoSpace {
			reason, hint = ReasonNoSpace, hintNoSpace
		}
		findings.addf(upgrade.Critical, reason, hint, "%s has raised the %s alarm, and writes fail", m, alarm.Type)
	}
	if versions := h.listVersions(); len(versions) > 1 {
		findings.addf(upgrade.Warning, ReasonMixedVersions, "finish the upgrade",
			"members run different versions: %s", strings.Join(versions, ", "))
	}
	if h.DowngradeTo != "" {
		findings.addf(upgrade.Warning, ReasonDowngrading, hintDowngrade, "a downgrade to %s is enabled", h.DowngradeTo)
	}
	if h.LockUnknown {
		findings.addf(upgrade.Info, ReasonDenied, hintRootRole, "lock holder is unknown: permission denied for key %s", lockKey)
	}
	if h.Lock != nil {
		findings.addf(upgrade.Info, ReasonLocked, "", "%s", h.Lock)
	}
	return append(findings.items, h.evaluateHashes()...).Sorted()
}

func (h Health) evaluateMember(m Member) upgrade.Findings {
	findings := findingList{subject: m.subject()}
	// Without a quorum no member can be removed or replaced.
	hintIfQuorum := func(hint string) string {
		if h.HasQuorum() {
			return hint
		}
		return hintNoQuorum
	}
	severity := upgrade.Critical
	if m.Learner {
		severity = upgrade.Warning
		findings.addf(upgrade.Warning, ReasonLearner, hintIfQuorum(hintLearner), "member is a learner and does not vote")
	}
	switch {
	case m.State == MemberUnstarted:
		findings.addf(severity, ReasonUnstarted, hintIfQuorum("start the member, or remove it"),
			"member was added but has never started")
	case m.State != MemberServing:
		f := upgrade.FindingOf(severity, cmp.Or(m.Err, newBlockedError(ReasonUnreachable, "member is not serving")))
		hint := cmp.Or(f.Hint, hintIfQuorum("check the member's process, disk and network, or replace it"))
		findings.addf(severity, f.Reason, hint, "%s", f.Message)
	case m.MemberListDiffers:
		findings.addf(upgrade.Critical, ReasonDisagreement, "if this persists, replace the member",
			"member list differs from that of the other members")
	case !m.Learner && m.Leader != h.Leader:
		findings.addf(upgrade.Warning, ReasonDisagreement, "if this persists, check the logs for repeated elections",
			"member reports leader %s, expected %s", m.Leader, h.Leader)
	}
	if m.Endpoint != "" && h.Lag(m) > maxLag {
		findings.addf(upgrade.Warning, ReasonLagging, "check the member's disk and network",
			"member is more than %d Raft entries behind the leader", maxLag)
	}
	if quota := cmp.Or(m.Quota, defaultQuota); !h.Kine && m.DBSize > quota/100*quotaWarningPercent {
		quotaText := formatSize(quota)
		if m.Quota == 0 {
			quotaText += " (etcd's default; the member did not report its quota)"
		}
		findings.addf(upgrade.Warning, ReasonQuotaLow, "compact and defragment, or raise --quota-backend-bytes",
			"database size is %s, with %s in use, and the quota is %s", formatSize(m.DBSize), formatSize(m.DBSizeInUse), quotaText)
	}
	return findings.items
}

// evaluateHashes reports each voter whose hash differs from at least half of the hashes of the same revision range.
func (h Health) evaluateHashes() upgrade.Findings {
	voters := h.listServingVoters(0)
	if !h.HashesRequested || len(voters) < 2 {
		return nil
	}
	var findings findingList
	for _, m := range voters {
		findings.subject = m.subject()
		sameRange := h.filterMembers(func(o Member) bool {
			return m.Hash != nil && o.Hash != nil &&
				o.Hash.Revision == m.Hash.Revision && o.Hash.CompactRevision == m.Hash.CompactRevision
		})
		differing := slices.DeleteFunc(slices.Clone(sameRange), func(o Member) bool { return o.Hash.Sum == m.Hash.Sum })
		switch {
		case len(sameRange) < 2:
			findings.addf(upgrade.Unknown, ReasonHashUnknown, "retry; a compaction may have run during the comparison",
				"key-value hash could not be compared with that of another member")
		case 2*len(differing) >= len(sameRange):
			findings.addf(upgrade.Critical, ReasonCorrupt, hintCorrupt,
				"key-value hash differs from that of %s", formatMembers(differing))
		}
	}
	return findings.items
}

// listVersions returns the distinct versions of the members that responded.
func (h Health) listVersions() []string {
	var versions []string
	for _, m := range h.Members {
		if m.Version != "" {
			versions = append(versions, m.Version)
		}
	}
	slices.Sort(versions)
	return slices.Compact(versions)
}

func formatSize(bytes int64) string {
	if bytes < 1<<20 {
		return fmt.Sprintf("%d KiB", bytes>>10)
	}
	return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
}
