package etcdutil

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// CheckLock implements [upgrade.LockHolder] for a step that calls [Cluster.TakeLock]. It fails with
// [upgrade.ReasonLockLost] if the step acquired the lock and a linearizable read shows that the run no longer holds it.
func (c *Cluster) CheckLock(ctx context.Context, s upgrade.State) error {
	if acquire, _ := s.Attempt(actionLock); acquire.Outcome != upgrade.OutcomeReturned {
		return nil
	}
	if err := c.validate(); err != nil {
		return err
	}
	// Use only this step's attempts, so that the cost does not grow with the length of the run.
	resp, err := c.fetchLock(ctx, c.listLockEndpoints(upgrade.State{Now: s.Now, Attempts: s.Attempts}))
	if err != nil {
		return err
	}
	if holder := decodeHolder(resp); !holder.isRun(s.RunID) {
		// If the run has restored the cluster, the cluster ID differs and the lock is expected to be absent.
		if _, lockedCluster := c.readEndpointMemos(s); lockedCluster == ID(resp.Header.ClusterId) {
			return newLockLostError(s.RunID, holder)
		}
	}
	return nil
}

// listLockEndpoints returns the configured endpoints, and those at which the run or c has observed a member.
func (c *Cluster) listLockEndpoints(s upgrade.State) []endpoint {
	known, _ := c.readEndpointMemos(s)
	known = known.merge(knownEndpoints{known.clusterID, slices.Concat(c.loadKnownEndpoints().endpoints, c.seeds)})
	return excludeRemoved(known.endpoints, c.listRemovedEndpoints(s))
}

// hasTakenLock reports whether the run has acquired the lock of the observed cluster, and has not tried to release it.
func (c *Cluster) hasTakenLock(h Health, s upgrade.State) bool {
	attempts := slices.Concat(s.RunAttempts(), s.Attempts)
	return slices.ContainsFunc(attempts, func(a upgrade.Attempt) bool {
		if a.ID != actionLock || a.Outcome != upgrade.OutcomeReturned {
			return false
		}
		s.Attempts = []upgrade.Attempt{a}
		_, lockedCluster := c.readEndpointMemos(s)
		return lockedCluster == h.ClusterID
	}) && !slices.ContainsFunc(attempts, func(a upgrade.Attempt) bool { return a.ID == actionUnlock })
}

func newLockLostError(runID string, holder *Holder) error {
	if holder == nil { // A nil *Holder would be a non-nil error.
		return steputil.NewLockLostError(runID, nil)
	}
	return steputil.NewLockLostError(runID, holder)
}

// CheckUnlocked returns nil if the cluster lock is free, and otherwise an error with [ReasonLocked] whose hint explains
// how to break it. Call it after a run that had nothing to do: such a run does not report a lock left by a killed run.
func CheckUnlocked(ctx context.Context, c *Cluster) error {
	holder, err := ObserveLock(ctx, c)
	if err != nil || holder == nil {
		return err
	}
	return newLockedError(holder)
}

// CheckLock implements [upgrade.LockHolder].
func (l Lock) CheckLock(ctx context.Context, s upgrade.State) error {
	return l.Cluster.CheckLock(ctx, s)
}

// CheckLock implements [upgrade.LockHolder].
func (a Add) CheckLock(ctx context.Context, s upgrade.State) error {
	return a.Cluster.CheckLock(ctx, s)
}

// CheckLock implements [upgrade.LockHolder].
func (r Remove) CheckLock(ctx context.Context, s upgrade.State) error {
	return r.Cluster.CheckLock(ctx, s)
}

// CheckLock implements [upgrade.LockHolder].
func (r Replace) CheckLock(ctx context.Context, s upgrade.State) error {
	return r.Cluster.CheckLock(ctx, s)
}

// CheckLock implements [upgrade.LockHolder].
func (d Defragment) CheckLock(ctx context.Context, s upgrade.State) error {
	return d.Cluster.CheckLock(ctx, s)
}

// CheckLock implements [upgrade.LockHolder].
func (u Upgrade) CheckLock(ctx context.Context, s upgrade.State) error {
	return u.Cluster.CheckLock(ctx, s)
}
