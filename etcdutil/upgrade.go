package etcdutil

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Upgrade is a step that restarts each member with a new version, one at a time and only while all members are serving.
// The leader is last, and transfers its leadership first. The step applies [skew.Policy.CheckEtcdUpgrade]: one minor
// version at a time, and only from etcd's minimum patch version.
//
// On a failure it rolls the members back to their previous versions. The restart of the last member of an older minor
// version is the point of no return, because etcd then raises the cluster version. Run a [Snapshot] step first.
type Upgrade struct {
	Cluster *Cluster
	// To is the target version. It must include the patch version.
	To     skew.Version
	Policy skew.Policy
	// Available returns nil if Restart can run release on the member's machine. It must change nothing. Before each
	// restart it is called for every remaining member, with To and with the running version.
	Available func(ctx context.Context, m Member, release skew.Version) error
	// Restart stops the member if it is running, and starts release on the same data directory. It must be idempotent,
	// and may return before the member is serving. Only the ID, Name and PeerURLs of m are always set.
	// An error without an [upgrade.Class] fails the step.
	Restart func(ctx context.Context, m Member, release skew.Version) error
	// TimeLimit is the timeout for all members together, and so also bounds the wait for a member that does not
	// restart. The default is the pipeline's StepTimeout.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (u Upgrade) Name() string { return stepUpgradePrefix + u.To.String() }

// Timeout implements [upgrade.TimeoutProvider].
func (u Upgrade) Timeout() time.Duration { return u.TimeLimit }

func isServingVersion(m Member, release skew.Version) bool {
	version, err := skew.ParseEtcd(m.Version)
	return err == nil && version.Matches(release.Release()) && m.State == MemberServing
}

// validate checks the fields of an Upgrade or a [Downgrade], as named by typeName.
func (u Upgrade) validate(typeName string) error {
	switch {
	case u.Available == nil:
		return upgrade.BadInput("%s.Available is required", typeName)
	case u.Restart == nil:
		return upgrade.BadInput("%s.Restart is required", typeName)
	case u.To.IsZero() || u.To.MinorOnly:
		return upgrade.BadInput("%s.To must be a major.minor.patch version, got %q", typeName, u.To)
	}
	return nil
}

// Next implements [upgrade.Step].
func (u Upgrade) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := u.validate("Upgrade"); err != nil {
		return upgrade.Decision{}, err
	}
	h, err := u.Cluster.observeForStep(ctx, s, probeRound{withHTTP: true})
	if last, ok := u.findUnfinishedRestart(h, s); ok {
		return u.completeRestart(h, err, s, last, actionRestartPrefix, u.To)
	}
	_, hasBegun := findLatestAttempt(s, actionRestartPrefix)
	var pending []Member
	if err == nil {
		pending, err = u.listPendingMembers(ctx, h)
	}
	switch clusterVersion, parseErr := skew.ParseEtcd(h.ClusterVersion); {
	case err != nil && hasBegun:
		return upgrade.Decision{}, upgrade.AfterChange(err)
	case err != nil:
		return upgrade.Decision{}, err
	case len(pending) > 0:
		return u.proposeRestart(h, s, pending[0], u.describeRestart(h, pending[0]), u.To)
	case parseErr == nil && clusterVersion.Minor < u.To.Minor:
		return newWaitDecision(s, newBlockedError(ReasonMixedVersions,
			"waiting for the cluster version to become %s", u.To.Series()))
	}
	return upgrade.Done("all %d members are serving with version %s", len(h.Members), u.To), nil
}

// findUnfinishedRestart returns the latest restart if it may have taken effect, and its member does not serve u.To.
func (u Upgrade) findUnfinishedRestart(h Health, s upgrade.State) (upgrade.Attempt, bool) {
	last, hasBegun := findLatestAttempt(s, actionRestartPrefix)
	member, _ := h.Member(parseMemoID(last, memoMember))
	return last, hasBegun && !isServingVersion(member, u.To) && last.Outcome != upgrade.OutcomeNotApplied
}

// listOutdatedMembers returns the members that do not serve u.To, with the leader last.
func (u Upgrade) listOutdatedMembers(h Health) []Member {
	return h.sortLeaderLast(h.filterMembers(func(m Member) bool { return !isServingVersion(m, u.To) }))
}

// listPendingMembers checks the preconditions of a restart, and returns the members that remain to be upgraded, in order.
func (u Upgrade) listPendingMembers(ctx context.Context, h Health) ([]Member, error) {
	if err := cmp.Or(h.checkConsistent(), h.checkNoDowngrade(), checkAllServing(h.Members)); err != nil {
		return nil, err
	}
	pending := u.listOutdatedMembers(h)
	if len(pending) == 0 {
		return nil, nil
	}
	if err := u.Policy.CheckEtcdUpgrade(h.Instances(), u.To).Err(); err != nil {
		return nil, err
	}
	return pending, u.checkAvailable(ctx, pending)
}

// checkAvailable calls u.Available for each of members, with the target version and with its running version.
func (u Upgrade) checkAvailable(ctx context.Context, members []Member) error {
	for _, m := range members {
		running, _ := skew.ParseEtcd(m.Version) // The policy has already rejected an unknown version.
		for _, release := range []skew.Version{u.To, running} {
			if err := steputil.RemoveHookOutput(u.Available(ctx, m, release)); err != nil {
				class := upgrade.Invalid
				if e := upgrade.AsError(err); e.Reason != upgrade.ReasonUnclassified || ctx.Err() != nil {
					class = e.Class
				}
				return upgrade.Errorf(class, ReasonReleaseUnavailable, "etcd %s: %w", release, err).
					On(m.subject()).Unapplied().WithHint("install both the running version and the target version")
			}
		}
	}
	return nil
}

// Instances returns the started members' versions for package skew. An unreachable member's version is unknown.
func (h Health) Instances() skew.Cluster {
	var instances skew.Cluster
	for _, m := range h.filterMembers(func(m Member) bool { return !h.Kine && m.State != MemberUnstarted }) {
		version, _ := skew.ParseEtcd(m.Version)
		instances = append(instances, skew.Instance{Component: skew.Etcd, Node: m.Name, Version: version})
	}
	return instances
}

// describeRestart returns the restart action of m, without its Run function. The memo has all that is needed to repeat
// or revert the restart while m is unreachable.
func (u Upgrade) describeRestart(h Health, m Member) upgrade.Action {
	older := h.filterMembers(func(o Member) bool {
		version, _ := skew.ParseEtcd(o.Version)
		return version.Minor < u.To.Minor
	})
	a := upgrade.Action{
		ID: actionRestartPrefix + m.ID.String(), Summary: fmt.Sprintf("restart %s with %s", m, u.To),
		Memo: map[string]string{
			memoMember: m.ID.String(), memoName: m.Name, memoPeers: strings.Join(m.PeerURLs, ","), memoFromVersion: m.Version,
		},
		PointOfNoReturn: len(older) == 1 && older[0].ID == m.ID,
	}
	if verdict, _ := JudgeStop(h, m.ID); verdict == StopOutage {
		a.Outage, a.Memo[memoOutage] = restartOutage, restartOutage
	}
	return a
}

// proposeRestart proposes a if m can be stopped. If m is the leader, it first proposes a leadership transfer.
func (u Upgrade) proposeRestart(
	h Health, s upgrade.State, m Member, a upgrade.Action, release skew.Version,
) (upgrade.Decision, error) {
	verdict, err := JudgeStop(h, m.ID)
	switch {
	case err != nil:
		return upgrade.Decision{}, err
	case verdict == StopSafe && m.ID == h.Leader:
		return u.Cluster.proposeTransfer(h, s)
	}
	return u.Cluster.proposeUnderLock(h, s, u.attachRestartHook(a, m, release))
}

func (u Upgrade) attachRestartHook(a upgrade.Action, m Member, release skew.Version) upgrade.Action {
	return newHookAction(a, m.subject(), func(ctx context.Context) error { return u.Restart(ctx, m, release) })
}

// completeRestart brings the member of the attempt restart to release. actionPrefix is actionRestartPrefix to finish
// the upgrade, or actionRevertPrefix to roll it back. observeErr is the error of the observation h, which is expected
// to fail while the only member is stopped.
func (u Upgrade) completeRestart(
	h Health, observeErr error, s upgrade.State, restart upgrade.Attempt, actionPrefix string, release skew.Version,
) (upgrade.Decision, error) {
	m := Member{
		ID: parseMemoID(restart, memoMember), Name: restart.Memo[memoName], PeerURLs: strings.Split(restart.Memo[memoPeers], ","),
	}
	a := upgrade.Action{
		ID: actionPrefix + m.ID.String(), Summary: fmt.Sprintf("restart %s with %s", m, release),
		Memo: restart.Memo, Outage: restart.Memo[memoOutage],
	}
	last, _ := findLatestAttempt(s, actionRestartPrefix, actionRevertPrefix)
	switch {
	case upgrade.ClassOf(observeErr) == upgrade.NeedsOperator || upgrade.ClassOf(observeErr) == upgrade.Invalid:
		return upgrade.Decision{}, upgrade.AfterChange(observeErr)
	case s.Returned(a.ID):
		return newWaitDecision(s, newBlockedError(ReasonRestarting,
			"member is not yet serving with version %s", release).On(m.subject()))
	case !h.HasQuorum() && a.Outage != "" && parseMemoID(last, memoMember) == m.ID:
		// The lock cannot be read without a quorum. But this step stopped m under the lock, which caused the outage,
		// and only a restart of m can end it.
		return upgrade.Do(u.attachRestartHook(a, m, release)), nil
	case observeErr != nil:
		return upgrade.Decision{}, observeErr
	}
	d, err := u.proposeRestart(h, s, m, a, release)
	return d, upgrade.AfterChange(err)
}

// Preview implements [upgrade.Previewer].
func (u Upgrade) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	if d, err := u.Next(ctx, s); err != nil || d.Verdict != upgrade.VerdictDo {
		return nil, err
	}
	h, err := u.Cluster.observeWithQuorum(ctx, s, nil)
	var actions []upgrade.Action
	for _, m := range u.listOutdatedMembers(h) {
		actions = append(actions, u.describeRestart(h, m))
		h.Members[slices.IndexFunc(h.Members, func(o Member) bool { return o.ID == m.ID })].Version = u.To.String()
	}
	return actions, err
}

// Undo implements [upgrade.Undoer].
func (u Upgrade) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	h, observeErr := u.Cluster.observeForStep(ctx, s, probeRound{withHTTP: true})
	clusterVersion, _ := skew.ParseEtcd(h.ClusterVersion)
	for _, a := range slices.Backward(s.Attempts) {
		if !strings.HasPrefix(a.ID, actionRestartPrefix) {
			continue
		}
		from, err := skew.ParseEtcd(a.Memo[memoFromVersion])
		if err != nil {
			return upgrade.Decision{}, err
		}
		if clusterVersion.Minor > from.Minor {
			return upgrade.NoReturn("etcd %s cannot run on the data of cluster version %s", from, clusterVersion), nil
		}
		// A requested restart may not have happened yet, so the member is reverted even if it reports the old version.
		m, _ := h.Member(parseMemoID(a, memoMember))
		needsRevert := a.Outcome != upgrade.OutcomeNotApplied && !s.Returned(actionRevertPrefix+a.Memo[memoMember])
		if needsRevert || !isServingVersion(m, from) {
			return u.completeRestart(h, observeErr, s, a, actionRevertPrefix, from)
		}
	}
	return upgrade.Done("every member runs its previous version"), nil
}

// Cleanup implements [upgrade.Cleaner]. If an interrupted restart has left its member stopped and no rollback has
// restarted it, Cleanup completes the restart before it releases the lock.
func (u Upgrade) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	last, _ := findLatestAttempt(s, actionRestartPrefix, actionRevertPrefix)
	hasLaterAction := slices.ContainsFunc(s.RunAttempts(), func(a upgrade.Attempt) bool {
		return a.Started.After(last.Started) && a.ID != actionLock && a.ID != actionMoveLeader
	})
	if !strings.HasPrefix(last.ID, actionRestartPrefix) || last.Outcome != upgrade.OutcomeUnknown || hasLaterAction {
		return u.Cluster.ReleaseLock(ctx, s)
	}
	h, err := u.Cluster.observeForStep(ctx, s, probeRound{})
	m, listed := h.Member(parseMemoID(last, memoMember))
	// A hook that has failed is retried only if the lock cannot be released without its member.
	failed := last.Err != nil && last.Err.Class == upgrade.Failed
	if h.HasQuorum() && (!listed || m.State == MemberServing || failed) {
		return u.Cluster.ReleaseLock(ctx, s)
	}
	return u.completeRestart(h, err, s, last, actionRestartPrefix, u.To)
}
