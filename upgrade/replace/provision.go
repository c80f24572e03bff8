package replace

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// NewMachine is the result of [Replacement.Discover].
type NewMachine struct {
	// NodeName is the name of the machine's Node, which need not exist yet.
	NodeName string
	// PeerURL is the peer URL of the machine's etcd member. With Join.SelfJoin it may be empty,
	// and is then read from the member that matches the Node's name or addresses.
	PeerURL string
}

func (r Replacement) validateProvisioning() error {
	switch {
	case r.Provision == nil:
		return upgrade.BadInput("Replacement.Provision is required if Replacement.Discover is set")
	case r.Discover == nil:
		return upgrade.BadInput("Replacement.Discover is required if Replacement.Provision is set")
	case r.New != "" || r.Join.Name != "":
		return upgrade.BadInput("Replacement.New and Join.Name must be empty if Provision is set, got %q and %q", r.New, r.Join.Name)
	case r.Join.PeerURL != "":
		return upgrade.BadInput("Replacement.Join.PeerURL must be empty if Provision is set; return it from Discover")
	case r.Join.SelfJoin && r.Join.Stop == nil:
		return upgrade.BadInput("Replacement.Join.Stop is required if SelfJoin and Provision are set, to prevent a join after a rollback")
	}
	return nil
}

// withNewMachine returns r as if the caller had known the machine in advance.
func (r Replacement) withNewMachine(machine NewMachine) Replacement {
	r.New, r.Join.PeerURL = machine.NodeName, machine.PeerURL
	if !r.Join.SelfJoin { // A member that joins by itself chooses its own name.
		r.Join.Name = machine.NodeName
	}
	return r
}

// withRecordedMachine returns r with the machine that the provision step has recorded, if it has.
func (r Replacement) withRecordedMachine(s upgrade.State) Replacement {
	attempt, isRecorded := s.ForStep(stepProvision).Attempt(actionRecordNew)
	if !isRecorded {
		return r
	}
	return r.withNewMachine(NewMachine{NodeName: attempt.Memo[memoNodeName], PeerURL: attempt.Memo[memoPeerURL]})
}

// discoverNewMachine returns r with the result of Discover, or unchanged while the name or the peer URL is unknown.
func (r Replacement) discoverNewMachine(ctx context.Context, observed clusterState) (Replacement, error) {
	machine, err := r.Discover(ctx)
	if err != nil || machine.NodeName == "" {
		return r, steputil.RemoveHookOutput(err)
	}
	if machine.PeerURL == "" && r.Join.SelfJoin {
		member, err := observed.findMemberOfNode(machine.NodeName)
		if errors.Is(err, etcdutil.ReasonNoSuchMember) {
			return r, nil
		} else if err != nil {
			return r, err
		}
		machine.PeerURL = strings.Join(member.PeerURLs, ",")
	}
	discovered := r.withNewMachine(machine)
	if err := discovered.validateNewMachine(); err != nil {
		return r, upgrade.BadInput("Replacement.Discover returned an invalid machine: %w", err)
	}
	return discovered, nil
}

func (r Replacement) newProvisionStep() upgrade.Step {
	return r.newStep(Replacement.provisionMachine, steputil.StepSpec{
		Name: stepProvision, Undo: r.cancelJoin, Cleanup: r.cancelJoinOfFailedRun,
		Preview: steputil.NewStaticPreview(upgrade.Action{Summary: "request the new machine, and record its name and peer URL"}),
	})
}

// provisionMachine calls Provision, and records the machine once Discover returns it.
func (r Replacement) provisionMachine(ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error) {
	if r.New != "" {
		return upgrade.Done("the new machine is %s", r.New), nil
	}
	observed, err := r.observeCluster(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	discovered, err := r.discoverNewMachine(ctx, observed)
	switch {
	case err != nil:
		return upgrade.Decision{}, err
	case !s.Returned(actionProvision):
		return discovered.proposeProvision(s, observed.etcd)
	case discovered.New == "":
		return upgrade.Wait(ReasonMachineNotDiscovered, "the new machine's name and peer URL are not known yet"), nil
	}
	return discovered.recordNewMachine(observed, old)
}

// proposeProvision returns the call of Provision. It requires that etcd can accept a member, unless the machine may
// already have added one.
func (r Replacement) proposeProvision(s upgrade.State, health etcdutil.Health) (upgrade.Decision, error) {
	action := newHookAction(actionProvision, "request the new machine", r.Provision)
	if last, wasAttempted := s.Attempt(actionProvision); wasAttempted && last.Outcome != upgrade.OutcomeNotApplied {
		action.Memo = last.Memo
		return upgrade.Do(action), nil
	}
	var memberIDs []string
	for _, member := range health.Members {
		memberIDs = append(memberIDs, member.ID.String())
	}
	action.Memo = map[string]string{memoMemberIDs: strings.Join(memberIDs, ",")}
	if _, err := health.Find(r.Join.PeerURL); err == nil {
		return upgrade.Do(action), nil
	}
	return upgrade.Do(action), etcdutil.JudgeAdd(health)
}

// recordNewMachine saves New and Join.PeerURL, unless the peer URL belongs to another machine.
func (r Replacement) recordNewMachine(observed clusterState, old identity) (upgrade.Decision, error) {
	if member, err := observed.etcd.Find(r.Join.PeerURL); err == nil {
		// The old Node matches the new member if the new machine reuses a dead one's address.
		if owner := observed.findNodeOfMember(member, r.New); member.ID == old.memberID || owner != "" && owner != r.Old {
			return upgrade.Decision{}, upgrade.Invalidf(etcdutil.ReasonPeerURLTaken,
				"Replacement.Discover returned the peer URL of %s, which does not belong to %s", member, r.New)
		}
	}
	return upgrade.Do(upgrade.Action{
		ID: actionRecordNew, Summary: "record the name and peer URL of " + r.New,
		Memo: map[string]string{memoNodeName: r.New, memoPeerURL: r.Join.PeerURL},
	}), nil
}

// cancelJoin stops the join of a provisioned machine, and then removes its learner. The machine may have added one before
// its address was known. It is the learner that did not exist before Provision, because the run holds the cluster lock.
func (r Replacement) cancelJoin(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	provision, wasAttempted := s.Attempt(actionProvision)
	if !wasAttempted || !r.Join.SelfJoin {
		return upgrade.Done("the new machine cannot join by itself"), nil
	}
	health, err := observeEtcd(ctx, r.Etcd)
	if err != nil {
		return upgrade.Decision{}, err
	}
	// The member of a machine that an earlier run has provisioned existed before this run's call of Provision.
	if member, err := health.Find(r.withRecordedMachine(s).Join.PeerURL); err == nil && !member.Learner {
		return upgrade.NoReturn("%s is a voter", member), nil
	}
	earlierIDs := strings.Split(provision.Memo[memoMemberIDs], ",")
	added := slices.DeleteFunc(health.Members, func(m etcdutil.Member) bool { return slices.Contains(earlierIDs, m.ID.String()) })
	switch {
	case len(added) > 0 && !added[0].Learner:
		return upgrade.NoReturn("%s is a voter", added[0]), nil
	case !s.Returned(actionStopJoin):
		return upgrade.Do(newHookAction(actionStopJoin, "stop the join of the new machine", r.Join.Stop)), nil
	case len(added) == 0:
		return upgrade.Done("the join is stopped, and no learner of this run remains"), nil
	}
	return etcdutil.Remove{Cluster: r.Etcd, Member: identity{memberID: added[0].ID}.memberSelector()}.Next(ctx, s)
}

// cancelJoinOfFailedRun is cancelJoin for a run that ends without a rollback. It does nothing after a complete join.
func (r Replacement) cancelJoinOfFailedRun(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if decision, err := r.cancelJoin(ctx, s); err != nil || decision.Verdict == upgrade.VerdictDo {
		return decision, err
	}
	return upgrade.Done(""), nil
}

// newDeferredJoinStep returns a [joinStep] for the machine that the provision step records.
func (r Replacement) newDeferredJoinStep() upgrade.Step {
	delegate := func(method func(joinStep, context.Context, upgrade.State) (upgrade.Decision, error)) upgrade.StepFunc {
		return func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			recorded := r.withRecordedMachine(s)
			if recorded.New == "" { // Only a plan calls a step before the earlier ones are done.
				return upgrade.Wait(upgrade.ReasonProgressing, "depends on the earlier steps"), nil
			}
			return method(recorded.newJoinStep(), ctx, s)
		}
	}
	return steputil.NewStep(steputil.StepSpec{
		Name: stepAddProvisioned, Next: delegate(joinStep.Next), Undo: delegate(joinStep.Undo), Cleanup: delegate(joinStep.Cleanup),
		Preview: steputil.NewStaticPreview(upgrade.Action{Summary: "add the member as a learner, then a voter", PointOfNoReturn: true}),
	})
}
