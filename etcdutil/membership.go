package etcdutil

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// healthIntervalTimeout exceeds etcd's HealthInterval: the 5 seconds for which a peer connection must have been
	// active before etcd counts it for a membership change. Until then etcd returns ErrUnhealthy.
	healthIntervalTimeout    = 6 * time.Second
	reconfigureRetryInterval = 100 * time.Millisecond
)

// errAlreadyApplied is returned by a guard if its change is no longer needed.
var errAlreadyApplied = errors.New("membership change is already applied")

// membershipChange is a MemberAdd, MemberPromote or MemberRemove request with its precondition.
type membershipChange struct {
	// guard returns nil if the change is safe according to the observation.
	guard func(Health) error
	// removedID is the member that the change removes, or 0. It is neither waited for nor used as a gateway.
	removedID ID
	// needsOnlyQuorum means that the response of one serving voter is sufficient for guard.
	needsOnlyQuorum bool
	send            func(context.Context, *memberConn) error
}

// proposeMembershipChange proposes action, which applies change, under the lock. Immediately before each request the
// action observes the cluster again, and repeats the guard and the lock check.
func (c *Cluster) proposeMembershipChange(
	h Health, s upgrade.State, action upgrade.Action, change membershipChange,
) (upgrade.Decision, error) {
	if err := change.guard(h); err != nil {
		return upgrade.Decision{}, err
	}
	if m, ok := h.Member(change.removedID); ok {
		action.Memo = addRemovalMemo(action.Memo, m)
	}
	action.Repeatable, action.Timeout = true, healthIntervalTimeout+2*c.writeTimeout()
	action.Run = func(ctx context.Context) error {
		err := c.sendMembershipChange(ctx, s, change)
		if errors.Is(err, rpctypes.ErrUnhealthy) {
			upgrade.Progress(ctx, "retrying: etcd rejects membership changes until its peer connections are 5 seconds old")
		}
		deadline := time.Now().Add(healthIntervalTimeout)
		for errors.Is(err, rpctypes.ErrUnhealthy) && time.Now().Before(deadline) {
			if syncutil.Sleep(ctx, reconfigureRetryInterval) != nil {
				break
			}
			err = c.sendMembershipChange(ctx, s, change)
		}
		return err
	}
	return c.proposeUnderLock(h, s, action)
}

func (c *Cluster) sendMembershipChange(ctx context.Context, s upgrade.State, change membershipChange) error {
	h, err := c.observeWithQuorum(ctx, s, func(h Health) bool {
		return change.needsOnlyQuorum && h.HasQuorum() || h.isCompleteExcept(change.removedID)
	})
	if err == nil {
		err = change.guard(h)
	}
	switch {
	case errors.Is(err, errAlreadyApplied):
		return nil
	case err != nil:
		return upgrade.AsError(upgrade.AfterChange(err)).Unapplied()
	case !h.Lock.isRun(s.RunID):
		return newBlockedError(ReasonLocked, "this run no longer holds the cluster lock")
	}
	ctx, cancel := context.WithTimeout(ctx, c.writeTimeout())
	defer cancel()
	// Each member checks its own peer connections, so one may accept a change that another rejects. Try the leader first.
	gateways := h.listServingVoters(change.removedID)
	slices.SortStableFunc(gateways, func(a, b Member) int { return compareBools(b.ID == h.Leader, a.ID == h.Leader) })
	for _, m := range gateways {
		err = c.callMember(m, func(conn *memberConn) error { return change.send(ctx, conn) })
		if !errors.Is(err, rpctypes.ErrUnhealthy) {
			break
		}
	}
	return err
}

// isCompleteExcept reports whether every started member other than id is serving, and one of them is the leader.
func (h Health) isCompleteExcept(id ID) bool {
	return h.hasConfirmedLeader(id, 0) &&
		!slices.ContainsFunc(h.Members, func(m Member) bool { return m.ID != id && m.isStartedButNotServing() })
}
