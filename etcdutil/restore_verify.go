package etcdutil

import (
	"cmp"
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// startAndVerify starts the restored members. It is done when they have the ID of cluster, are at the restored revision
// or a later one, and have each accepted a write.
func (r Restore) startAndVerify(ctx context.Context, s upgrade.State, cluster initialCluster) (upgrade.Decision, error) {
	swap, _ := s.Attempt(actionSwap)
	manifest := decodeManifestMemo(swap)
	h, err := r.Cluster.observeWithQuorum(ctx, upgrade.State{}, nil)
	if err == nil {
		err = checkAllServing(h.Members)
	}
	switch {
	case h.ClusterID != 0 && h.ClusterID != cluster.id:
		return upgrade.Decision{}, newIncompleteError("endpoints %s belong to cluster %s, but the restored cluster is %s",
			r.Cluster, h.ClusterID, cluster.id).
			WithHint("stop the members, start them on the directories in RestoreMember.DataDir, and resume the run")
	case err != nil && r.Start != nil && !s.Returned(actionStart):
		action := upgrade.Action{ID: actionStart, Summary: summaryStart}
		return upgrade.Do(r.newMemberAction(action, func(ctx context.Context, m RestoreMember) error {
			return steputil.ClassifyHookError(ctx, r.Start(ctx, m), ReasonHookFailed, "member "+m.Name)
		})), nil
	case err != nil:
		return newWaitDecision(s, upgrade.AfterChange(err))
	}
	// A journal written by the first release has no manifest. That release raised the revision by RevisionBump.
	manifest.Revision = cmp.Or(manifest.Revision, int64(cmp.Or(r.RevisionBump, defaultRevisionBump)))
	if err := checkRestoredMembers(h, manifest); err != nil {
		return upgrade.Decision{}, err
	}
	if h.Lock != nil && !h.Lock.isRun(s.RunID) { // Data staged by the first release still contains the snapshot's lock.
		if isFromSnapshot, err := r.Cluster.isLockFromSnapshot(ctx, h); err != nil {
			return upgrade.Decision{}, err
		} else if isFromSnapshot {
			return upgrade.Do(upgrade.Action{
				ID: actionUnlock, Summary: "delete the snapshot's cluster lock", Repeatable: true,
				Timeout: 2 * r.Cluster.writeTimeout(),
				Run:     func(ctx context.Context) error { return BreakLock(ctx, r.Cluster, h.Lock.RunID) },
			}), nil
		}
	}
	// All members have the same short log, so none receives a Raft snapshot during a defragmentation.
	decision, err := RecoverSpace{Cluster: r.Cluster, AllowCorruptionRisk: true}.Next(ctx, s)
	if err != nil || !decision.IsDone() {
		return decision, err
	}
	return upgrade.Done("%d members serve reads and writes as cluster %s, from revision %d",
		len(h.Members), h.ClusterID, manifest.Revision), nil
}

func newIncompleteError(format string, args ...any) *upgrade.Error {
	return upgrade.Errorf(upgrade.NeedsOperator, ReasonRestoreIncomplete, format, args...)
}

// checkRestoredMembers checks each member's revision and version against manifest.
func checkRestoredMembers(h Health, manifest restoreManifest) error {
	dataVersion, _ := skew.ParseEtcd(manifest.ClusterVersion) // The zero version if the snapshot has none.
	for _, m := range h.Members {
		if m.Revision < manifest.Revision {
			return newIncompleteError("revision %d is below the restored revision %d", m.Revision, manifest.Revision).
				On(m.subject()).WithHint("start the member on the directory in RestoreMember.DataDir, and resume the run")
		}
		version, err := skew.ParseEtcd(m.Version)
		if err == nil && version.Major == dataVersion.Major && version.Minor < dataVersion.Minor {
			return newIncompleteError("member runs etcd %s, but the snapshot is from etcd %d.%d",
				m.Version, dataVersion.Major, dataVersion.Minor).
				On(m.subject()).WithHint("restart the member with the snapshot's minor version, and resume the run")
		}
	}
	return nil
}

// isLockFromSnapshot reports whether the lock's revision is compacted. That distinguishes a lock in the snapshot from
// one that another run has acquired since the restore.
func (c *Cluster) isLockFromSnapshot(ctx context.Context, h Health) (bool, error) {
	endpoints := h.selectGateway().listEndpoints()
	resp, err := c.fetchLock(ctx, endpoints)
	if err == nil && len(resp.Kvs) > 0 {
		_, err = c.fetchLock(ctx, endpoints, clientv3.WithRev(resp.Kvs[0].ModRevision))
	}
	if errors.Is(err, rpctypes.ErrCompacted) {
		return true, nil
	}
	return false, err
}
