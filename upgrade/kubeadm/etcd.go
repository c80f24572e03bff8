package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// leaderTransferOutage describes the effect of a leadership transfer: a member fails its pending reads when the leader
// changes, and the apiserver retries them only from 1.34.
const leaderTransferOutage = "a concurrent read through another node's apiserver can fail, if that apiserver is older than 1.34"

// CheckEtcd is the step that prevents the upgrade to etcd's next minor version until every member runs the minimum
// patch version. A run for a single node fails here if the members of other nodes do not run it yet.
type CheckEtcd struct{ Node Node }

// Name implements [upgrade.Step].
func (c CheckEtcd) Name() string { return c.Node.formatStepName(checkEtcdStepName) }

// Next implements [upgrade.Step].
func (c CheckEtcd) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	n := c.Node
	return n.withPlan(ctx, s, func(plan nodePlan) (upgrade.Decision, error) {
		_, health, err := n.observeEtcd(ctx, plan.Etcd.Etcd)
		if err == nil {
			err = health.Findings().Err()
		}
		if err != nil {
			return upgrade.Decision{}, err
		}
		decision, err := n.checkEtcdSkew(health, plan).Decide()
		if errors.Is(err, skew.ReasonEtcdPatchTooOld) {
			err = upgrade.AsError(err).WithHint("run this upgrade on each of those nodes to patch its member; the last node continues to " +
				n.targetVersion() + ", then run it again on the others")
		}
		return decision, err
	})
}

// checkEtcdSkew checks that the versions of all members allow the node's member to be upgraded to plan.Etcd.To.
func (n Node) checkEtcdSkew(health etcdutil.Health, plan nodePlan) upgrade.Findings {
	target, err := skew.ParseEtcd(plan.Etcd.To)
	if err != nil {
		return nil // The member keeps its image.
	}
	members := health.Instances()
	for i, member := range members {
		// Another member that already runs a later patch of the target does not make this upgrade a downgrade.
		if member.Version.Series() == target.Series() && member.Version.AtLeast(target) {
			members[i].Version = target
		}
	}
	return n.Policy.CheckEtcdUpgrade(members, target)
}

// getMemberVersion returns the version that the node's member reports.
func (p nodePlan) getMemberVersion(health etcdutil.Health) (skew.Version, error) {
	member, _ := health.Member(p.Etcd.Member)
	if member.Version == "" {
		return skew.Version{}, fmt.Errorf("etcd member %s does not respond", p.Etcd.Member)
	}
	return skew.ParseEtcd(member.Version)
}

// observeMember returns etcd's health and the version of the node's member. It fails if the member does not respond.
func (n Node) observeMember(ctx context.Context, plan nodePlan) (etcdutil.Health, skew.Version, error) {
	_, health, err := n.observeEtcd(ctx, plan.Etcd.Etcd)
	if err != nil {
		return health, skew.Version{}, err
	}
	version, err := plan.getMemberVersion(health)
	return health, version, err
}

// newMemberReplacement returns the replacement of the node's etcd member. The caller sets its New function.
// isExpectedVersion checks the version that the new process reports.
func (n Node) newMemberReplacement(s upgrade.State, plan nodePlan, isExpectedVersion func(skew.Version) bool) manifests.Replacement {
	return manifests.Replacement{
		Name: etcd,
		Guard: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			return n.guardMemberStop(ctx, s, plan)
		},
		BeforeStop: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			if decision, err := n.transferLeadership(ctx, s, plan); err != nil || !decision.IsDone() {
				return decision, err
			}
			return n.recordRevision(ctx, s, plan)
		},
		Check: func(ctx context.Context, _ manifests.Pod) error {
			health, running, err := n.observeMember(ctx, plan)
			switch member, _ := health.Member(plan.Etcd.Member); {
			case err != nil:
				return err
			case !isExpectedVersion(running):
				return upgrade.Errorf(upgrade.Failed, ReasonWrongVersion, "the new etcd image contains the unexpected version %s", running)
			case member.State != etcdutil.MemberServing:
				return fmt.Errorf("etcd member %s is %s", member, member.State)
			}
			return n.verifyRevision(ctx, s, plan, health)
		},
		NoReturn: func(ctx context.Context, wasReady bool) (string, error) {
			return n.explainMemberNoReturn(ctx, s, plan, wasReady)
		},
	}
}

// explainMemberNoReturn returns the reason why a rollback must keep the new member, or "" if it can restore the old one.
func (n Node) explainMemberNoReturn(ctx context.Context, s upgrade.State, plan nodePlan, wasReady bool) (string, error) {
	health, _, memberErr := n.observeMember(ctx, plan)
	previous, _ := skew.ParseEtcd(plan.Etcd.Series)
	target, _ := skew.ParseEtcd(plan.Etcd.To)
	switch clusterVersion, clusterVersionErr := skew.ParseEtcd(health.ClusterVersion); {
	case wasReady && memberErr == nil && !errors.Is(n.verifyRevision(ctx, s, plan, health), ReasonEtcdDataChanged):
		return "it is healthy", nil
	case clusterVersion.Minor > previous.Minor:
		return fmt.Sprintf("the cluster version is %s", clusterVersion), nil
	case clusterVersionErr != nil && target.Minor > previous.Minor:
		// The cluster version is unknown. If it has increased, the old release would reject the data directory.
		return "", memberErr
	}
	return "", nil
}

// guardMemberStop returns Done if the quorum allows the node's member to stop, and the run holds the cluster lock.
func (n Node) guardMemberStop(ctx context.Context, s upgrade.State, plan nodePlan) (upgrade.Decision, error) {
	client, health, err := n.observeEtcd(ctx, plan.Etcd.Etcd)
	if err == nil {
		_, err = etcdutil.JudgeStop(health, plan.Etcd.Member)
	}
	if err != nil {
		return upgrade.Decision{}, err
	}
	return client.TakeLock(ctx, s)
}

// transferLeadership returns Done if the node's member is not the leader, or no quorum would remain without it.
// It runs after the node's apiserver has stopped, so the transfer cannot fail that apiserver's requests.
func (n Node) transferLeadership(ctx context.Context, s upgrade.State, plan nodePlan) (upgrade.Decision, error) {
	if len(plan.Etcd.Endpoints) == 1 {
		return upgrade.Done(""), nil
	}
	client, health, err := n.observeEtcd(ctx, plan.Etcd.Etcd)
	if err != nil {
		return upgrade.Decision{}, err
	}
	member := plan.Etcd.Member
	if verdict, err := etcdutil.JudgeStop(health, member); err != nil || verdict != etcdutil.StopSafe || health.Leader != member {
		return upgrade.Done(""), err
	}
	decision, err := etcdutil.MoveLeader{Cluster: client, From: member.String(), To: selectTransferee(health).ID.String()}.Next(ctx, s)
	decision.Action.Outage = leaderTransferOutage
	return decision, err
}

// selectTransferee returns the healthy follower that is least likely to need another transfer while old apiservers
// are running: the one with the newest version, and among those the last by name. health must have such a follower.
func selectTransferee(health etcdutil.Health) etcdutil.Member {
	followers := slices.DeleteFunc(health.Voters(), func(member etcdutil.Member) bool {
		return member.ID == health.Leader || member.State != etcdutil.MemberServing
	})
	return slices.MaxFunc(followers, func(a, b etcdutil.Member) int {
		versionA, _ := skew.ParseEtcd(a.Version) // An unknown version sorts first.
		versionB, _ := skew.ParseEtcd(b.Version)
		return cmp.Or(versionA.Compare(versionB), cmp.Compare(a.Name, b.Name))
	})
}
