package etcdutil

import (
	"context"
	"errors"
	"fmt"

	"github.com/quorate-go/quorate/upgrade"
)

// Replace is a step that replaces a member with a new one. It gives the guarantees of [Add] and [Remove].
//
// A serving voter is removed only after the new member is a voter, so a single-member cluster temporarily has two.
// Any other member is removed first, because it would count against the quorum. A member whose peer URL or name is
// reused by the new member is also removed first.
type Replace struct {
	Cluster *Cluster
	// Old is a name, peer URL or ID, as for [Health.Find].
	Old string
	New Newcomer
}

// Name implements [upgrade.Step].
func (r Replace) Name() string {
	return fmt.Sprintf(stepReplaceFormat, formatForStepName(r.Old), r.New.formatPeerURLs())
}

func (r Replace) toAddStep() Add { return Add{Cluster: r.Cluster, New: r.New} }

// observeOldMember observes the cluster and returns the old member, or the zero Member if it has been removed.
func (r Replace) observeOldMember(ctx context.Context, s upgrade.State) (Health, Member, error) {
	if _, err := r.New.validate(); err != nil {
		return Health{}, Member{}, err
	}
	record, isRecorded := s.Attempt(actionRecordTarget)
	id := parseMemoID(record, memoMember)
	h, err := r.Cluster.observeWithQuorum(ctx, s,
		func(h Health) bool { return record.Memo[memoDown] != "" && h.isCompleteExcept(id) })
	if err != nil || isRecorded {
		old, _ := h.Member(id)
		return h, old, err
	}
	old, err := h.Find(r.Old)
	if m, _ := r.New.findMember(h, 0); errors.Is(err, ReasonNoSuchMember) && m.ID != 0 {
		// An earlier run has removed the old member and added the new one. If neither exists, Old is probably a typo.
		return h, Member{}, nil
	}
	return h, old, err
}

// Next implements [upgrade.Step].
func (r Replace) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	h, old, err := r.observeOldMember(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return r.decideNext(h, s, old)
}

func (r Replace) decideNext(h Health, s upgrade.State, old Member) (upgrade.Decision, error) {
	newMember, err := r.New.findMember(h, old.ID)
	if err != nil || old.ID == 0 {
		return r.toAddStep().decideNext(h, s, old.ID)
	}
	removeNow := r.mustRemoveFirst(old) || newMember.isServingVoter()
	// Record the old member's ID before any change, because the new member may reuse its name or peer URL.
	if _, isRecorded := s.Attempt(actionRecordTarget); !isRecorded {
		if removeNow {
			err = JudgeRemove(h, old.ID)
		} else if newMember.ID == 0 {
			err = JudgeAdd(h)
		}
		if err != nil {
			return upgrade.Decision{}, err
		}
		memo := map[string]string{memoMember: old.ID.String()}
		if old.State != MemberServing {
			memo[memoDown] = string(old.State)
		}
		summary := fmt.Sprintf("record the member to replace: %s, which is %s", old, old.State)
		return h.proposeAction(upgrade.Action{ID: actionRecordTarget, Summary: summary, Memo: memo})
	}
	if removeNow {
		return r.Cluster.proposeRemoval(h, s, old)
	}
	return r.toAddStep().decideNext(h, s, old.ID)
}

func (r Replace) mustRemoveFirst(old Member) bool {
	peers, _ := r.New.validate()
	return !old.isServingVoter() || old.hasPeerAddress(peers) || old.Name == r.New.trimmedName()
}

// Preview implements [upgrade.Previewer].
func (r Replace) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	h, old, err := r.observeOldMember(ctx, s)
	switch {
	case err != nil:
		return nil, err
	case old.ID == 0:
		return r.New.previewActions(), nil
	case r.mustRemoveFirst(old):
		return append(h.previewRemoval(old), r.New.previewActions()...), nil
	}
	return append(r.New.previewActions(), h.previewRemoval(old)...), nil
}

// Undo implements [upgrade.Undoer].
func (r Replace) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return r.toAddStep().Undo(ctx, s)
}

// Cleanup implements [upgrade.Cleaner].
func (r Replace) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return r.toAddStep().Cleanup(ctx, s)
}
