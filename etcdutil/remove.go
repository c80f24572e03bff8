package etcdutil

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/quorate-go/quorate/upgrade"
)

// Remove is a step that removes a member. It waits while [JudgeRemove] returns an error, transfers the leadership
// away from the member, and sends the request through a remaining member.
//
// If no member matches, the step is done. But it rejects a value that only resembles a member, such as its client URL,
// its node's name or its rounded ID.
type Remove struct {
	Cluster *Cluster
	// Member is a name, peer URL or ID, as for [Health.Find].
	Member string
}

// Name implements [upgrade.Step].
func (r Remove) Name() string { return stepRemovePrefix + formatForStepName(r.Member) }

// Next implements [upgrade.Step].
func (r Remove) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	h, m, err := r.observeTarget(ctx, s)
	if errors.Is(err, ReasonNoSuchMember) {
		return upgrade.Done("%s is not a member; the members are %s", trimValue(r.Member), formatMembers(h.Members)), nil
	} else if err != nil {
		return upgrade.Decision{}, err
	}
	return r.Cluster.proposeRemoval(h, s, m)
}

func (r Remove) observeTarget(ctx context.Context, s upgrade.State) (Health, Member, error) {
	if trimValue(r.Member) == "" {
		return Health{}, Member{}, newEmptyMemberError()
	}
	if a, ok := s.Attempt(actionRemove); ok { // Use the recorded ID: a new member may have reused the name or URL.
		r.Member = "0x" + a.Memo[memoMember]
	}
	h, err := r.Cluster.observeWithQuorum(ctx, s, func(h Health) bool {
		m, _ := h.Find(r.Member)
		return h.isCompleteExcept(m.ID)
	})
	if err != nil {
		return h, Member{}, err
	}
	m, err := h.findStrict(r.Member)
	return h, m, err
}

// Preview implements [upgrade.Previewer].
func (r Remove) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	h, m, err := r.observeTarget(ctx, s)
	if err != nil {
		return nil, err
	}
	if err := JudgeRemove(h, m.ID); err != nil {
		return nil, err
	}
	return h.previewRemoval(m), nil
}

// Cleanup implements [upgrade.Cleaner].
func (r Remove) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return r.Cluster.ReleaseLock(ctx, s)
}

func (c *Cluster) proposeRemoval(h Health, s upgrade.State, m Member) (upgrade.Decision, error) {
	if err := JudgeRemove(h, m.ID); err != nil {
		return upgrade.Decision{}, err
	}
	if m.ID == h.Leader {
		return c.proposeTransfer(h, s)
	}
	return c.proposeMembershipChange(h, s, describeRemoval(m), newRemovalChange(m, func(h Health) error {
		if h.Leader == m.ID {
			return newBlockedError(ReasonRefused, "member has become the leader").On(m.subject())
		}
		return JudgeRemove(h, m.ID)
	}))
}

func describeRemoval(m Member) upgrade.Action {
	return upgrade.Action{
		ID: actionRemove, Summary: "remove " + m.String(), Memo: map[string]string{memoMember: m.ID.String()},
		PointOfNoReturn: true,
	}
}

// newRemovalChange returns the change that removes m if it is still a member and guard returns nil.
func newRemovalChange(m Member, guard func(Health) error) membershipChange {
	return membershipChange{
		removedID: m.ID,
		guard: func(h Health) error {
			if _, present := h.Member(m.ID); !present {
				return errAlreadyApplied
			}
			return guard(h)
		},
		send: func(ctx context.Context, conn *memberConn) error {
			conn.cluster.recordRemoval(m)
			_, err := conn.members.MemberRemove(ctx, &pb.MemberRemoveRequest{ID: uint64(m.ID)})
			if err != nil && !errors.Is(err, rpctypes.ErrMemberNotFound) {
				return err
			}
			// etcd persists the commit index only with the next entry. If the last remaining member crashed before
			// that, it would need the removed member's vote to restart. So write an entry now. An error is ignored,
			// because the removal has succeeded and the release of the lock writes another entry.
			_, _ = conn.kv.Delete(ctx, testKey)
			return nil
		},
	}
}

func (h Health) previewRemoval(m Member) []upgrade.Action {
	return append(h.previewTransfer(m), describeRemoval(m))
}
