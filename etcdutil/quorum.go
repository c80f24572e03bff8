package etcdutil

import (
	"cmp"
	"slices"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// StopVerdict is the result of [JudgeStop].
type StopVerdict int

// The verdicts.
const (
	// StopUnsafe means that the member must not be stopped now.
	StopUnsafe StopVerdict = iota
	// StopSafe means that the cluster keeps serving without the member.
	StopSafe
	// StopOutage means that all voters are serving but there are only one or two, so stopping the member always
	// causes an outage.
	StopOutage
)

// JudgeStop evaluates whether the member id can be stopped now. The error is non-nil exactly for [StopUnsafe], and
// gives the reason. The verdict remains valid only while the caller holds the cluster lock.
// Before stopping the leader, transfer its leadership with [MoveLeader].
func JudgeStop(h Health, id ID) (StopVerdict, error) {
	m, err := h.lookUpTarget(id)
	if err != nil {
		return StopUnsafe, err
	}
	voterCount := len(h.Voters())
	switch remainingCount := len(h.listServingVoters(id)); {
	case m.Learner || remainingCount >= quorumSize(voterCount):
		return StopSafe, nil
	case voterCount <= 2 && len(h.listServingVoters(0)) == voterCount:
		return StopOutage, nil
	default:
		return StopUnsafe, h.newQuorumAtRiskError("stopping "+m.String(), remainingCount, voterCount)
	}
}

// JudgeRemove returns nil if a majority of the voters that remain after removing the member id is serving.
func JudgeRemove(h Health, id ID) error {
	m, err := h.lookUpTarget(id)
	if err != nil || m.Learner {
		return err
	}
	voterCount := len(h.Voters()) - 1
	if voterCount == 0 {
		err := newBlockedError(ReasonLastVoter, "cannot remove the only voter").On(m.subject()).WithHint("add another voter first")
		if len(h.Members) == 1 { // There is no learner whose promotion could be waited for.
			err.Class = upgrade.Invalid
		}
		return err
	}
	if remainingCount := len(h.listServingVoters(id)); remainingCount < quorumSize(voterCount) {
		return h.newQuorumAtRiskError("removing "+m.String(), remainingCount, voterCount)
	}
	return nil
}

// JudgeAdd returns nil if a learner can be added and then promoted. The cluster must have no other learner, and must
// keep its quorum if the new voter fails. A single-member cluster is exempt from the second rule, because it could
// otherwise never grow. Before 3.5.30 and 3.6.11, etcd also requires every voter to be available.
func JudgeAdd(h Health) error {
	if err := h.checkConsistent(); err != nil {
		return err
	}
	if learners := h.filterMembers(func(m Member) bool { return m.Learner }); len(learners) > 0 {
		return newBlockedError(ReasonLearner, "%s is still a learner", formatMembers(learners)).WithHint(hintLearner)
	}
	if err := h.checkCanAddVoter(); err != nil {
		return err
	}
	failed := h.filterMembers(func(m Member) bool { return m.State != MemberServing })
	if len(failed) > 0 && !slices.ContainsFunc(h.listServingVoters(0), acceptsAddWithVoterDown) {
		return newBlockedError(ReasonRefused, "etcd before 3.5.30 and 3.6.11 rejects a new member while a voter is unavailable: %s",
			formatMembers(failed)).WithHint("first fix or remove " + formatMembers(failed))
	}
	return nil
}

// acceptsAddWithVoterDown reports whether the version of m accepts MemberAdd when it is connected only to a majority.
// It returns true for an unknown version.
func acceptsAddWithVoterDown(m Member) bool {
	version, err := skew.ParseEtcd(m.Version)
	return err != nil || version.Major != 3 || version.Patch >= map[int]int{5: 30, 6: 11}[version.Minor]
}

// checkNoDowngrade rejects an upgrade while a downgrade is enabled, which keeps the cluster version from rising.
func (h Health) checkNoDowngrade() error {
	if h.DowngradeTo == "" {
		return nil
	}
	return upgrade.Invalidf(ReasonDowngrading, "a downgrade of etcd to %s is enabled", h.DowngradeTo).WithHint(hintDowngrade)
}

// checkCanAddVoter returns nil if the serving voters alone are a quorum of the enlarged cluster.
func (h Health) checkCanAddVoter() error {
	voterCount, servingCount := len(h.Voters()), len(h.listServingVoters(0))
	if voterCount > 1 && servingCount < quorumSize(voterCount+1) {
		return h.newQuorumAtRiskError("adding a voter that then fails", servingCount, voterCount+1)
	}
	return nil
}

// checkCanPromote returns nil if the learner id is serving and within maxLag, and the cluster can add a voter.
func checkCanPromote(h Health, id ID) error {
	m, err := h.lookUpTarget(id)
	switch {
	case err != nil:
		return err
	case m.State == MemberUnstarted:
		return newBlockedError(ReasonUnstarted, "member has not started yet").On(m.subject())
	case m.State != MemberServing:
		return m.newNotServingError()
	case h.Lag(m) > maxLag:
		return newLaggingError(m)
	}
	return h.checkCanAddVoter()
}

// selectTransferee returns the serving voter, other than leaderID, with the highest applied index.
// Any serving voter is a safe choice; this one completes the transfer soonest.
func (h Health) selectTransferee(leaderID ID) (Member, error) {
	candidates := h.listServingVoters(leaderID)
	if len(candidates) == 0 {
		return Member{}, newBlockedError(ReasonNoCandidate, "cannot transfer the leadership: no other voter is serving").
			WithHint("wait for a voter to join or recover")
	}
	return slices.MaxFunc(candidates, func(a, b Member) int { return cmp.Compare(a.AppliedIndex, b.AppliedIndex) }), nil
}

// checkConsistent returns nil if a change can be based on h: the cluster is etcd, has a quorum and no CORRUPT alarm,
// and its members agree on the member list.
func (h Health) checkConsistent() error {
	switch {
	case h.Kine:
		return newKineError()
	case h.hasAlarm(AlarmCorrupt):
		return newBlockedError(ReasonCorrupt, "etcd has raised the CORRUPT alarm").WithHint(hintCorrupt)
	case !h.HasQuorum():
		return h.newNoQuorumError()
	case slices.ContainsFunc(h.Members, func(m Member) bool { return m.MemberListDiffers }):
		return newBlockedError(ReasonDisagreement, "etcd members report different member lists")
	}
	return nil
}

// lookUpTarget returns the member id, if h passes checkConsistent.
func (h Health) lookUpTarget(id ID) (Member, error) {
	if err := h.checkConsistent(); err != nil {
		return Member{}, err
	}
	m, ok := h.Member(id)
	if !ok {
		return m, upgrade.Invalidf(ReasonNoSuchMember, "etcd has no member %s", id)
	}
	return m, nil
}

// checkAllServing returns the error of the first of members that is not serving.
func checkAllServing(members []Member) error {
	for _, m := range members {
		if m.State != MemberServing {
			return m.newNotServingError()
		}
	}
	return nil
}

func (h Health) newNoQuorumError() error {
	return newBlockedError(ReasonNoQuorum, "etcd has no quorum: none of %d voters can serve", len(h.Voters())).
		WithHint(hintNoQuorum)
}

func (h Health) newQuorumAtRiskError(change string, servingCount, voterCount int) error {
	failed := h.listUnavailableVoters()
	return newBlockedError(ReasonQuorumAtRisk, "%s would leave %d of %d voters serving, and a quorum is %d",
		change, servingCount, voterCount, quorumSize(voterCount)).WithHint("first fix or remove " + formatMembers(failed))
}

func newLaggingError(m Member) error {
	return newBlockedError(ReasonLagging, "member is catching up with the leader").On(m.subject())
}

func newKineError() error {
	return upgrade.Invalidf(ReasonKine, "the endpoint is kine, not etcd").WithHint("use package datastore")
}
