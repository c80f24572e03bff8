package replace

import (
	"cmp"
	"context"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// identity pins the old machine by IDs, because another machine can reuse its names and addresses.
// A field is zero if the machine has no such object.
type identity struct {
	memberID etcdutil.ID
	nodeUID  types.UID
}

// loadIdentity returns the identity that [identifyStep] has recorded, and false if it has not done so yet.
func loadIdentity(s upgrade.State) (identity, bool) { return parseIdentity(s.ForStep(stepIdentify)) }

// parseIdentity returns the identity that the step of s has recorded.
func parseIdentity(s upgrade.State) (identity, bool) {
	attempt, ok := s.Attempt(actionRecordIdentity)
	old := identity{nodeUID: types.UID(attempt.Memo[memoNodeUID])}
	ok = ok && old.memberID.UnmarshalText([]byte(attempt.Memo[memoMemberID])) == nil
	return old, ok
}

// memberSelector returns the member's ID with the 0x prefix, which keeps it from matching another member's name.
func (i identity) memberSelector() string { return "0x" + i.memberID.String() }

// identifyStep rejects a replacement that cannot succeed, acquires the cluster lock, and records the old machine's identity.
type identifyStep struct{ Replacement }

func (identifyStep) Name() string { return stepIdentify }

func (i identifyStep) NodeName() string { return i.Old }

func (i identifyStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if _, ok := loadIdentity(s); ok {
		return upgrade.Done("%s will be replaced by %s", i.Old, cmp.Or(i.New, provisionedName)), nil
	}
	observed, member, err := i.observeOldMember(ctx)
	if err := cmp.Or(checkOtherLockHolder(ctx, s, i.Etcd, observed.etcd), err, observed.checkNoRotation()); err != nil {
		return upgrade.Decision{}, err
	}
	memo := map[string]string{memoMemberID: member.ID.String()}
	if node := observed.findNode(i.Old); node != nil {
		memo[memoNodeUID] = string(node.UID)
		if err := i.checkDrainable(ctx); err != nil {
			return upgrade.Decision{}, err
		}
	}
	if decision, err := i.Etcd.TakeLock(ctx, s); err != nil || !decision.IsDone() {
		return decision, err
	}
	return upgrade.Do(upgrade.Action{
		ID: actionRecordIdentity, Summary: "record the Node UID and etcd member ID of " + i.Old, Memo: memo,
	}), nil
}

func (i identifyStep) CheckLock(ctx context.Context, s upgrade.State) error {
	return i.Etcd.CheckLock(ctx, s)
}

func (i identifyStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return i.Etcd.ReleaseLock(ctx, s)
}

// checkOtherLockHolder returns the lock's error if another run holds it. That error takes precedence over those of other
// checks, which may result from that run's unfinished changes.
func checkOtherLockHolder(ctx context.Context, s upgrade.State, etcd *etcdutil.Cluster, health etcdutil.Health) error {
	if health.Lock == nil || health.Lock.RunID == s.RunID {
		return nil
	}
	_, err := etcd.TakeLock(ctx, s)
	return err
}

// checkDrainable rejects a drain that can never finish, before a machine is created. It ignores temporary obstacles.
func (r Replacement) checkDrainable(ctx context.Context) error {
	observation, err := eviction.ObserveDrain(ctx, r.Client, r.Old, r.Drain)
	if err != nil {
		return err
	}
	plan, err := eviction.JudgeDrain(observation, r.Drain)
	if findingsErr := plan.Findings.Err(); upgrade.ClassOf(findingsErr) == upgrade.Invalid {
		return findingsErr
	}
	return err
}

func (r Replacement) observeOldMember(ctx context.Context) (clusterState, etcdutil.Member, error) {
	observed, err := r.observeCluster(ctx)
	if err == nil && r.Provision != nil { // An earlier run may have provisioned the new machine.
		r, err = r.discoverNewMachine(ctx, observed)
	}
	if err != nil {
		return observed, etcdutil.Member{}, err
	}
	member, err := r.resolveOldMember(observed)
	return observed, member, err
}

// resolveOldMember returns the old machine's etcd member, or the zero Member if the machine certainly has none.
func (r Replacement) resolveOldMember(observed clusterState) (etcdutil.Member, error) {
	member, err := observed.findMemberOfNode(r.Old)
	if r.OldMember != "" {
		memberOfNode := member
		if member, err = observed.etcd.Find(r.OldMember); memberOfNode.ID != 0 && memberOfNode.ID != member.ID {
			return member, upgrade.Invalidf(ReasonUnknownMachine,
				"Replacement.OldMember is %q, but the member of node %s is %s", r.OldMember, r.Old, memberOfNode)
		}
	}
	// atNewURL is the new machine's member or, if the new machine reuses the old one's address, possibly the old member.
	atNewURL, _ := observed.etcd.Find(r.Join.PeerURL)
	memberOwner, urlOwner := observed.findNodeOfMember(member, r.Old), observed.findNodeOfMember(atNewURL, r.New)
	switch {
	case urlOwner != "" && urlOwner != r.Old:
		return member, upgrade.Invalidf(etcdutil.ReasonPeerURLTaken,
			"Replacement.Join.PeerURL %s is in use by node %s", r.Join.PeerURL, urlOwner)
	case errors.Is(err, etcdutil.ReasonNoSuchMember):
		return etcdutil.Member{}, r.confirmNoOldMember(observed, atNewURL)
	case err != nil:
		return member, err
	case member.ID == atNewURL.ID && member.Name == r.New: // The new member has already joined at the old machine's address.
		return etcdutil.Member{}, r.confirmNoOldMember(observed, atNewURL)
	case memberOwner != "" && (memberOwner != r.New || member.ID != atNewURL.ID):
		return member, upgrade.Invalidf(ReasonUnknownMachine, "%s is the member of node %s, not of %s", member, memberOwner, r.Old)
	case member.ID == atNewURL.ID && member.State == etcdutil.MemberServing:
		return member, upgrade.Invalidf(etcdutil.ReasonPeerURLTaken,
			"the old member %s is still running at Replacement.Join.PeerURL %s", member, r.Join.PeerURL)
	}
	return member, nil
}

// confirmNoOldMember returns nil if the old machine's member has certainly been removed. Every other member must then
// belong to another Node, because deleting a machine whose member was merely not matched could cost the quorum.
func (r Replacement) confirmNoOldMember(observed clusterState, newMember etcdutil.Member) error {
	for _, member := range observed.etcd.Members {
		if member.ID != newMember.ID && observed.findNodeOfMember(member, r.Old) == "" {
			return upgrade.Invalidf(ReasonUnknownMachine,
				"no etcd member matches %s, and %s belongs to no other control-plane Node", r.Old, member).
				WithHint("if that is the old machine's member, set Replacement.OldMember; otherwise remove it first")
		}
	}
	const hint = "check Replacement.Old"
	switch node := observed.findNode(r.Old); {
	case node == nil && newMember.ID == 0:
		return upgrade.Invalidf(ReasonUnknownMachine, "neither a Node nor an etcd member is named %s", r.Old).WithHint(hint)
	case node != nil && !metav1.HasLabel(node.ObjectMeta, kubeutil.ControlPlaneLabel):
		return upgrade.Invalidf(ReasonUnknownMachine, "node %s has no etcd member and is not a control-plane node", r.Old).WithHint(hint)
	}
	return nil
}
