package kubeadm

import (
	"context"
	"fmt"
	"strconv"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

// recordRevision returns Done once the journal holds the member's revision and cluster ID from before its restart.
func (n Node) recordRevision(ctx context.Context, s upgrade.State, plan nodePlan) (upgrade.Decision, error) {
	if s.Returned(recordRevisionAction) {
		return upgrade.Done(""), nil
	}
	health, _, err := n.observeMember(ctx, plan)
	member, _ := health.Member(plan.Etcd.Member)
	return upgrade.Do(upgrade.Action{
		ID: recordRevisionAction, Summary: "record etcd's revision", Repeatable: true,
		Memo: map[string]string{revisionKey: strconv.FormatInt(member.Revision, 10), clusterIDKey: health.ClusterID.String()},
	}), err
}

// verifyRevision fails if the restarted member does not have the data that [Node.recordRevision] observed.
// health must show the member as serving. It has then replayed its WAL, so with the same data its revision is no lower.
func (n Node) verifyRevision(ctx context.Context, s upgrade.State, plan nodePlan, health etcdutil.Health) error {
	recorded, ok := s.Attempt(recordRevisionAction)
	if !ok || compareRevision(recorded, plan.Etcd.Member, health) == nil {
		return nil
	}
	// An observation reads the revision before the linearizable read that proves the replay. So the revision in health
	// can predate the replay, and only a second observation is conclusive.
	health, _, err := n.observeMember(ctx, plan)
	if err != nil {
		return err
	}
	return compareRevision(recorded, plan.Etcd.Member, health)
}

func compareRevision(recorded upgrade.Attempt, memberID etcdutil.ID, health etcdutil.Health) error {
	revision, _ := strconv.ParseInt(recorded.Memo[revisionKey], 10, 64)
	var problem string
	switch member, _ := health.Member(memberID); {
	case health.ClusterID.String() != recorded.Memo[clusterIDKey]:
		problem = fmt.Sprintf("the cluster ID is %s, but was %s before the restart", health.ClusterID, recorded.Memo[clusterIDKey])
	case member.Revision < revision:
		problem = fmt.Sprintf("the member's revision is %d, but was %d before the restart", member.Revision, revision)
	default:
		return nil
	}
	return upgrade.Errorf(upgrade.Failed, ReasonEtcdDataChanged, "%s", problem).On(etcd).
		WithHint("check what is mounted at etcd's data directory; the run directory has a snapshot from before the restart")
}
