package etcdutil

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/quorate-go/quorate/upgrade"
)

// statusPollInterval is the interval of waitForStatus.
const statusPollInterval = 5 * time.Millisecond

// MoveLeader is a step that transfers the leadership, and is done when the new leader is serving. To and From identify
// members as for [Health.Find]. If both are empty, From is the member that is the leader when the step begins.
//
// While no other voter is serving, as in a single-member cluster, the step waits with [ReasonNoCandidate].
type MoveLeader struct {
	Cluster *Cluster
	// To is the transferee. The default is the serving voter with the highest applied index.
	To string
	// From is a member that must not be the leader. If it is not the leader, the step is done immediately.
	From string
}

// Name implements [upgrade.Step].
func (l MoveLeader) Name() string {
	name := stepMoveLeader
	if l.From != "" {
		name += " from " + formatForStepName(l.From)
	}
	if l.To != "" {
		name += " to " + formatForStepName(l.To)
	}
	return name
}

// Next implements [upgrade.Step].
func (l MoveLeader) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	h, err := l.Cluster.observeWithQuorum(ctx, s, func(h Health) bool {
		from, to, err := l.resolveMembers(h, s)
		return err == nil && h.hasConfirmedLeader(from, to)
	})
	if err != nil {
		return upgrade.Decision{}, err
	}
	from, to, err := l.resolveMembers(h, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if leader, _ := h.Member(h.Leader); h.hasConfirmedLeader(from, to) {
		return upgrade.Done("%s is the leader", leader), nil
	}
	action, err := l.Cluster.newTransferAction(h, from, to)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return h.proposeAction(action)
}

// resolveMembers returns the IDs of From and To. An ID of 0 means no constraint.
func (l MoveLeader) resolveMembers(h Health, s upgrade.State) (from, to ID, err error) {
	var source, target Member
	if l.From != "" {
		if source, err = h.findStrict(l.From); err != nil && !errors.Is(err, ReasonNoSuchMember) {
			return 0, 0, err
		}
	}
	if l.To != "" {
		if target, err = h.Find(l.To); err != nil {
			return 0, 0, err
		}
		if target.ID == source.ID {
			return 0, 0, upgrade.BadInput("MoveLeader.From and MoveLeader.To must differ, but both are %s", target)
		}
	}
	if l.From == "" && l.To == "" {
		source.ID = h.Leader
		if a, ok := s.Attempt(actionMoveLeader); ok {
			source.ID = parseMemoID(a, memoMember)
		}
	}
	return source.ID, target.ID, nil
}

// hasConfirmedLeader reports whether the leader is serving, reports itself as the leader, differs from the member
// from, and is the member to. An ID of 0 means no constraint.
func (h Health) hasConfirmedLeader(from, to ID) bool {
	leader, _ := h.Member(h.Leader)
	return leader.isServingVoter() && leader.Leader == leader.ID && leader.ID != from && (to == 0 || leader.ID == to)
}

// newTransferAction returns the action that transfers the leadership to the member to or, if to is 0, from the member
// from to the result of selectTransferee.
func (c *Cluster) newTransferAction(h Health, from, to ID) (upgrade.Action, error) {
	if err := h.checkConsistent(); err != nil {
		return upgrade.Action{}, err
	}
	leader, _ := h.Member(h.Leader)
	if !h.hasConfirmedLeader(0, 0) || to == 0 && leader.ID != from {
		return upgrade.Action{}, newBlockedError(ReasonNoCandidate, "the etcd leader is unreachable or is changing")
	}
	target, _ := h.Member(to)
	if to == 0 {
		var err error
		if target, err = h.selectTransferee(from); err != nil {
			return upgrade.Action{}, err
		}
	} else if !target.isServingVoter() {
		return upgrade.Action{}, newBlockedError(ReasonNoCandidate, "transferee is not a serving voter").On(target.subject())
	}
	return upgrade.Action{
		ID: actionMoveLeader, Summary: "move the leadership from " + leader.String() + " to " + target.String(),
		Memo: map[string]string{memoMember: from.String()}, Repeatable: true, Timeout: c.writeTimeout(),
		Run: func(ctx context.Context) error { return c.transferLeadership(ctx, leader, target) },
	}, nil
}

// proposeTransfer proposes, under the lock, a transfer away from the current leader.
func (c *Cluster) proposeTransfer(h Health, s upgrade.State) (upgrade.Decision, error) {
	action, err := c.newTransferAction(h, h.Leader, 0)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return c.proposeUnderLock(h, s, action)
}

// previewTransfer returns the transfer that precedes a change to m, if m is the leader.
func (h Health) previewTransfer(m Member) []upgrade.Action {
	if m.ID != h.Leader {
		return nil
	}
	return []upgrade.Action{{Summary: "move the leadership away from " + m.String()}}
}

// transferLeadership sends MoveLeader and concurrently polls the target. The target usually confirms first, because
// the old leader checks for the transfer only once per heartbeat interval.
func (c *Cluster) transferLeadership(ctx context.Context, leader, target Member) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watched := make(chan error, 1)
	go func() {
		err := c.waitForStatus(ctx, target, func(status *pb.StatusResponse) bool { return ID(status.Leader) == target.ID })
		cancel()
		watched <- err
	}()
	err := c.callMember(leader, func(conn *memberConn) error {
		_, err := conn.maintenance.MoveLeader(ctx, &pb.MoveLeaderRequest{TargetID: uint64(target.ID)})
		return err
	})
	cancel()
	if <-watched == nil {
		return nil
	}
	return err
}

// waitForStatus polls m until condition returns true or a request fails.
func (c *Cluster) waitForStatus(ctx context.Context, m Member, condition func(*pb.StatusResponse) bool) error {
	return c.callMember(m, func(conn *memberConn) error {
		for {
			status, err := conn.maintenance.Status(ctx, &pb.StatusRequest{})
			if err != nil || condition(status) {
				return err
			}
			time.Sleep(statusPollInterval)
		}
	})
}
