package etcdutil

import (
	"context"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/quorate-go/quorate/upgrade"
)

// Add is a step that adds a voter. The member joins as a learner, which does not count towards the quorum, and is
// promoted only after it has applied the leader's commit index. The step adopts a learner that has the same peer URL,
// and is done if that member is already a serving voter.
//
// If the run ends while the member is still a learner, the step removes it, unless it was running before the step began.
type Add struct {
	Cluster *Cluster
	New     Newcomer
}

// Name implements [upgrade.Step].
func (a Add) Name() string { return stepAddPrefix + a.New.formatPeerURLs() }

// Next implements [upgrade.Step].
func (a Add) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if _, err := a.New.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	h, err := a.Cluster.observeWithQuorum(ctx, s, nil)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return a.decideNext(h, s, 0)
}

// decideNext is Next for a given observation. It ignores the member removedID, which [Replace] is about to remove.
func (a Add) decideNext(h Health, s upgrade.State, removedID ID) (upgrade.Decision, error) {
	_, ownsJoin := s.Attempt(actionAdd)
	m, err := a.New.findMember(h, removedID)
	switch {
	case err != nil && ownsJoin:
		return upgrade.Decision{}, upgrade.AfterChange(err)
	case err != nil:
		return upgrade.Decision{}, err
	case m.isServingVoter():
		return upgrade.Done("%s is a serving voter", m), nil
	case m.ID == 0 && !a.New.SelfJoin:
		return a.proposeAddLearner(h, s)
	case m.ID != 0 && !m.Learner && !ownsJoin:
		return upgrade.Decision{}, newBlockedError(ReasonPeerURLTaken, "voter %s has the peer URL %s and is %s",
			m, a.New.formatPeerURLs(), m.State).WithHint("start that member, or replace it")
	case m.ID == 0:
		if err := JudgeAdd(h); err != nil {
			return upgrade.Decision{}, err
		}
	}
	if m.ID == 0 || m.State == MemberUnstarted {
		return a.decideStart(h, s, m)
	}
	switch {
	case !m.Learner:
		return newWaitDecision(s, m.newNotServingError())
	case a.New.SelfJoin:
		return newWaitDecision(s, newBlockedError(ReasonLearner, "waiting for the learner to promote itself").On(m.subject()))
	}
	if err := checkCanPromote(h, m.ID); err != nil {
		return newWaitDecision(s, err)
	}
	return a.proposePromotion(h, s, m)
}

// decideStart handles a member that has not started. m is the zero Member until a self-joining member has added itself.
func (a Add) decideStart(h Health, s upgrade.State, m Member) (upgrade.Decision, error) {
	if _, ownsJoin := s.Attempt(actionAdd); !ownsJoin {
		return a.Cluster.proposeUnderLock(h, s, upgrade.Action{
			ID: actionAdd, Summary: "record that this run manages the join of " + a.New.displayName(), Repeatable: true,
			Run: func(context.Context) error { return nil }, // Unlike a nil Run, this makes the runner call Undo.
		})
	}
	// etcd rejects an --initial-cluster that differs from the member list, so Start is called again if the list changes.
	join := h.buildJoin(m, a.New.trimmedName())
	last, _ := s.Attempt(actionStart)
	hasCurrentFlags := parseMemoID(last, memoMember) == m.ID && last.Memo[memoPeers] == join.InitialCluster
	wasStartCalled := last.Outcome == upgrade.OutcomeReturned && (a.New.SelfJoin || hasCurrentFlags)
	switch {
	case a.New.Start != nil && !wasStartCalled:
		return a.proposeStart(h, s, m)
	case a.New.Start == nil && !a.New.SelfJoin:
		return newWaitDecision(s, newBlockedError(ReasonUnstarted,
			"start etcd with an empty data directory and the flags %s", strings.Join(join.Flags(), " ")))
	}
	return newWaitDecision(s, newBlockedError(ReasonUnstarted, "%s has not started yet", a.New.displayName()))
}

func (a Add) proposeAddLearner(h Health, s upgrade.State) (upgrade.Decision, error) {
	peers, _ := a.New.validate()
	action := upgrade.Action{ID: actionAdd, Summary: "add " + a.New.displayName() + " as a learner"}
	return a.Cluster.proposeMembershipChange(h, s, action, membershipChange{
		guard: func(h Health) error {
			if slices.ContainsFunc(h.Members, func(m Member) bool { return m.hasPeerAddress(peers) }) {
				return errAlreadyApplied
			}
			return JudgeAdd(h)
		},
		send: func(ctx context.Context, conn *memberConn) error {
			_, err := conn.members.MemberAdd(ctx, &pb.MemberAddRequest{PeerURLs: formatURLs(peers), IsLearner: true})
			return err
		},
	})
}

func (a Add) proposeStart(h Health, s upgrade.State, m Member) (upgrade.Decision, error) {
	// A joining member exits if a peer has not yet applied its addition.
	if err := h.checkConsistent(); err != nil {
		return upgrade.Decision{}, err
	}
	if m.ID == 0 {
		peers, _ := a.New.validate()
		m.PeerURLs = formatURLs(peers)
	}
	join := h.buildJoin(m, a.New.trimmedName())
	action := newHookAction(upgrade.Action{ID: actionStart, Summary: "start " + a.New.displayName()}, a.New.displayName(),
		func(ctx context.Context) error { return a.New.Start(ctx, join) })
	action.Memo = map[string]string{memoMember: m.ID.String(), memoPeers: join.InitialCluster}
	action.Repeatable = !a.New.SelfJoin || a.New.Repeatable
	return a.Cluster.proposeUnderLock(h, s, action)
}

func (a Add) proposePromotion(h Health, s upgrade.State, m Member) (upgrade.Decision, error) {
	action := upgrade.Action{ID: actionPromote, Summary: "promote " + m.String() + " to voter"}
	return a.Cluster.proposeMembershipChange(h, s, action, membershipChange{
		guard: func(h Health) error {
			if current, ok := h.Member(m.ID); !ok || !current.Learner {
				return errAlreadyApplied
			}
			return checkCanPromote(h, m.ID)
		},
		send: func(ctx context.Context, conn *memberConn) error {
			// etcd's own check accepts a learner at 90% of the leader's index, however many entries remain. A partitioned
			// learner of an idle cluster also appears up to date. So commit a new entry, and wait until it is applied.
			if _, err := conn.kv.Delete(ctx, testKey); err != nil {
				return err
			}
			voterStatus, err := conn.maintenance.Status(ctx, &pb.StatusRequest{})
			if err != nil {
				return err
			}
			timeoutCtx, cancel := context.WithTimeout(ctx, a.Cluster.config.Timeout)
			defer cancel()
			hasCaughtUp := func(status *pb.StatusResponse) bool { return status.RaftAppliedIndex >= voterStatus.RaftIndex }
			if a.Cluster.waitForStatus(timeoutCtx, m, hasCaughtUp) != nil {
				return newLaggingError(m)
			}
			_, err = conn.members.MemberPromote(ctx, &pb.MemberPromoteRequest{ID: uint64(m.ID)})
			return err
		},
	})
}

// Preview implements [upgrade.Previewer].
func (a Add) Preview(context.Context, upgrade.State) ([]upgrade.Action, error) {
	if _, err := a.New.validate(); err != nil {
		return nil, err
	}
	return a.New.previewActions(), nil
}

func (n Newcomer) previewActions() []upgrade.Action {
	if n.SelfJoin {
		return []upgrade.Action{{Summary: "wait for " + n.displayName() + " to join and promote itself", PointOfNoReturn: true}}
	}
	return []upgrade.Action{
		{Summary: "add " + n.displayName() + " as a learner"},
		{Summary: "promote the learner after it has started and caught up", PointOfNoReturn: true},
	}
}

// Undo implements [upgrade.Undoer]. A promotion is not undone.
func (a Add) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	_, added := s.Attempt(actionAdd)
	_, started := s.Attempt(actionStart)
	if _, promoted := s.Attempt(actionPromote); !added && !promoted {
		return upgrade.Done("no member was added"), nil
	}
	// Removing a learner is always safe, and a cancelled run has no time to wait for an unresponsive member.
	h, err := a.Cluster.observeWithQuorum(ctx, s, Health.HasQuorum)
	if err != nil {
		return upgrade.Decision{}, err
	}
	m, _ := Newcomer{PeerURL: a.New.PeerURL}.findMember(h, 0) // Match by peer URL only: the member may have any name.
	switch {
	case m.ID != 0 && !m.Learner:
		return upgrade.NoReturn("%s is a voter", m), nil
	case m.ID == 0 && started && a.New.Stop != nil && !s.Returned(actionStop):
		action := upgrade.Action{ID: actionStop, Summary: "stop " + a.New.displayName()}
		return h.proposeAction(newHookAction(action, a.New.displayName(), a.New.Stop))
	case m.ID == 0 || !added:
		return upgrade.Done("no learner of this run remains"), nil
	}
	change := newRemovalChange(m, func(h Health) error {
		if current, _ := h.Member(m.ID); !current.Learner {
			return errAlreadyApplied
		}
		return nil
	})
	change.needsOnlyQuorum = true
	action := upgrade.Action{ID: actionRemoveLearner, Summary: "remove the learner " + m.String()}
	return a.Cluster.proposeMembershipChange(h, s, action, change)
}

// Cleanup implements [upgrade.Cleaner]. It also removes the learner of a run that ends without a rollback.
func (a Add) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if d, err := a.Undo(ctx, s); err != nil || d.Verdict == upgrade.VerdictDo {
		return d, err
	}
	return a.Cluster.ReleaseLock(ctx, s)
}
