package replace

import (
	"context"
	"errors"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// memberGracePeriod is how long the member of a Ready Node must be down to count as dead rather than restarting.
	memberGracePeriod = 15 * time.Second
	hookTimeout       = 2 * time.Minute
)

// newHookAction returns an action that calls one of the old machine's hooks. An error without a class is retried.
func newHookAction(id, summary string, hook func(context.Context) error) upgrade.Action {
	return steputil.NewHookAction(upgrade.Action{ID: id, Summary: summary, Timeout: hookTimeout, Run: hook}, steputil.HookPolicy{})
}

func (r Replacement) reportNoMember() upgrade.Decision {
	return upgrade.Done("%s has no etcd member", r.Old)
}

// removeMemberIfDown removes a dead old member before the join. Done is latched, so one healthy observation keeps the member.
func (r Replacement) removeMemberIfDown(ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error) {
	if old.memberID == 0 {
		return r.reportNoMember(), nil
	}
	health, err := observeEtcd(ctx, r.Etcd)
	if err != nil {
		return upgrade.Decision{}, err
	}
	member, exists := health.Member(old.memberID)
	down, isRecorded := s.Attempt(actionRecordDown)
	switch {
	case !exists:
		return r.reportNoMember(), nil
	case isHealthyVoter(member):
		return upgrade.Done("%s is healthy, and is kept until the new machine is ready", member), nil
	case !isRecorded: // The attempt's time starts the grace period.
		return upgrade.Do(upgrade.Action{ID: actionRecordDown, Summary: "record that " + member.String() + " is not a healthy voter"}), nil
	}
	node, err := kubeutil.GetNode(ctx, r.Client, r.Old)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if isNodeReady(node) && s.Since(down.First) < memberGracePeriod {
		const format = "%s is not a healthy voter, but its Node is Ready; waiting up to %s for it to recover"
		return upgrade.Wait(ReasonOldMemberDown, format, member, memberGracePeriod).After(time.Second), nil
	}
	return etcdutil.Remove{Cluster: r.Etcd, Member: old.memberSelector()}.Next(ctx, s)
}

func (r Replacement) previewRemoveIfDown(ctx context.Context, _ upgrade.State) ([]upgrade.Action, error) {
	_, member, err := r.observeOldMember(ctx)
	if err != nil || member.ID == 0 || isHealthyVoter(member) {
		return nil, err
	}
	return []upgrade.Action{{Summary: "remove " + member.String(), PointOfNoReturn: true}}, nil
}

func (r Replacement) transferLeadership(ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error) {
	if old.memberID == 0 {
		return r.reportNoMember(), nil
	}
	return etcdutil.MoveLeader{Cluster: r.Etcd, From: old.memberSelector()}.Next(ctx, s)
}

// newDrainStep returns an [eviction.Drain] that is skipped if the old Node does not exist or another Node has its name.
func (r Replacement) newDrainStep() upgrade.Step {
	drain := eviction.Drain{Client: r.Client, Node: r.Old, Owner: cordonOwner, Options: r.Drain}
	next := func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		skipped := upgrade.Done("the old machine has no node %s", r.Old)
		if old, _ := loadIdentity(s); old.nodeUID != "" {
			if node, err := kubeutil.GetNode(ctx, r.Client, r.Old); err != nil || node == nil || node.UID != old.nodeUID {
				return skipped, err
			}
		}
		decision, err := drain.Next(ctx, s)
		if errors.Is(err, nodehealth.ReasonNoSuchNode) {
			return skipped, nil
		}
		return decision, err
	}
	return steputil.NewStep(steputil.StepSpec{
		Name: drain.Name(), Node: r.Old, AfterChange: true,
		Next: next, Undo: drain.Undo, Cleanup: drain.Cleanup, Preview: drain.Preview,
	})
}

func (r Replacement) newDeregisterAction() upgrade.Action {
	return newHookAction(actionDeregister, "deregister "+r.Old+" from the load balancer", r.TakeOut)
}

func (r Replacement) deregisterAPIServer(ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error) {
	switch {
	case r.TakeOut == nil:
		return upgrade.Done("no TakeOut hook is set; relying on the load balancer's health check"), nil
	case s.Returned(actionDeregister):
		return upgrade.Done("%s receives no more requests", r.Old), nil
	}
	_, err := r.verifyNewMachine(ctx, old)
	return upgrade.Do(r.newDeregisterAction()), err
}

func (r Replacement) previewDeregister(context.Context, upgrade.State) ([]upgrade.Action, error) {
	if r.TakeOut == nil {
		return nil, nil
	}
	return []upgrade.Action{r.newDeregisterAction()}, nil
}

func (r Replacement) registerAPIServer(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	if r.PutBack == nil || s.Returned(actionRegister) {
		return upgrade.Done("%s is registered with the load balancer", r.Old), nil
	}
	return upgrade.Do(newHookAction(actionRegister, "register "+r.Old+" with the load balancer", r.PutBack)), nil
}

func (r Replacement) removeMember(ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error) {
	if old.memberID == 0 {
		return r.reportNoMember(), nil
	}
	decision, err := etcdutil.Remove{Cluster: r.Etcd, Member: old.memberSelector()}.Next(ctx, s)
	switch {
	case err != nil:
		return decision, err
	case decision.IsDone():
		return r.reportNoMember(), nil
	}
	// A run that ended after the removal would leave a cordoned machine without an etcd member.
	decision.Action.ForwardOnly = decision.Action.PointOfNoReturn
	_, err = r.verifyNewMachine(ctx, old)
	return decision, err
}

// deleteMachine has no guard. The member is already removed, so the state of the cluster must not delay the deletion.
func (r Replacement) deleteMachine(ctx context.Context, s upgrade.State, _ identity) (upgrade.Decision, error) {
	switch isDeleted, err := r.Gone(ctx); {
	case err != nil:
		return upgrade.Decision{}, steputil.RemoveHookOutput(err)
	case isDeleted:
		return upgrade.Done("machine %s is deleted", r.Old), nil
	case s.Returned(actionDeleteMachine):
		return upgrade.Wait(ReasonMachineNotGone, "machine %s is being deleted", r.Old), nil
	}
	action := newHookAction(actionDeleteMachine, "request the deletion of machine "+r.Old, r.Delete)
	action.ForwardOnly = true
	return upgrade.Do(action), nil
}

func (r Replacement) deleteNode(ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error) {
	isOff := func(ctx context.Context, machine eviction.Machine) (eviction.Proof, error) {
		if isDeleted, err := r.Gone(ctx); err != nil || !isDeleted {
			return eviction.Proof{}, err
		}
		return eviction.ConfirmDestroyed(ctx, machine)
	}
	decision, err := eviction.DeleteNode{
		Client: r.Client, Target: eviction.Target{Node: r.Old, UID: old.nodeUID}, Fencing: eviction.Fencing{IsOff: isOff},
		CanRemoveMember: func(ctx context.Context, member string) error {
			return k3sconfig.CheckMemberRemoval(ctx, r.Etcd, member)
		},
	}.Next(ctx, s)
	// No earlier action was forward-only if the machine was deleted before the run.
	// This one must be, or an abort could leave pods behind on a deleted Node.
	decision.Action.ForwardOnly = true
	return decision, err
}
