package replace

import (
	"cmp"
	"context"
	"fmt"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// RemovalSteps returns the steps that remove a machine's etcd member, for the machine's pre-terminate hook. They hold the
// cluster lock, transfer the leadership, and wait while the removal would cost etcd's quorum or the last ready control
// plane. Once the run has succeeded, the machine can be powered off. It is neither drained nor deleted.
//
// If the fields are invalid, it returns one [upgrade.Reject] step.
func (c ControlPlane) RemovalSteps(machineName string) []upgrade.Step {
	machine, err := findMachine(c.Machines, machineName)
	if err := cmp.Or(c.Validate(), err); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	identify := identifyMachineStep{c, machine}
	return []upgrade.Step{
		identify,
		steputil.NewStep(steputil.StepSpec{
			Name: fmt.Sprintf(stepRemoveMember, machineName), Node: machine.NodeName, Next: identify.removeRecordedMember, AfterChange: true,
			Preview: steputil.NewStaticPreview(upgrade.Action{Summary: "remove the member, if it exists", PointOfNoReturn: true}),
		}),
		steputil.NewStep(steputil.StepSpec{
			Name: fmt.Sprintf(stepRemoveLaterMember, machineName), Node: machine.NodeName, Next: identify.removeLaterMember, AfterChange: true,
		}),
	}
}

// identifyMachineStep acquires the cluster lock when the machine can be removed, and records the ID of its member.
type identifyMachineStep struct {
	controlPlane ControlPlane
	machine      Machine
}

func (i identifyMachineStep) Name() string { return fmt.Sprintf(stepIdentifyMachine, i.machine.Name) }

func (i identifyMachineStep) NodeName() string { return i.machine.NodeName }

func (i identifyMachineStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if _, isRecorded := parseIdentity(s); isRecorded {
		return upgrade.Done("the cluster can do without %s", i.machine.Name), nil
	}
	observation, err := i.controlPlane.Observe(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	member, err := observation.judgeRemoval(i.machine.Name)
	if err := cmp.Or(checkOtherLockHolder(ctx, s, i.controlPlane.Etcd, observation.etcd), err); err != nil {
		return upgrade.Decision{}, err
	}
	if decision, err := i.controlPlane.Etcd.TakeLock(ctx, s); err != nil || !decision.IsDone() {
		return decision, err
	}
	return upgrade.Do(upgrade.Action{
		ID: actionRecordIdentity, Summary: "record the etcd member ID of " + i.machine.Name,
		Memo: map[string]string{memoMemberID: member.ID.String()},
	}), nil
}

func (i identifyMachineStep) CheckLock(ctx context.Context, s upgrade.State) error {
	return i.controlPlane.Etcd.CheckLock(ctx, s)
}

func (i identifyMachineStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return i.controlPlane.Etcd.ReleaseLock(ctx, s)
}

func (i identifyMachineStep) removeRecordedMember(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	recorded, isRecorded := parseIdentity(s.ForStep(i.Name()))
	if !isRecorded { // Only a plan calls a step before the earlier ones are done.
		return upgrade.Wait(upgrade.ReasonProgressing, "depends on the earlier steps"), nil
	}
	return i.removeMember(ctx, s, recorded.memberID)
}

// removeLaterMember removes a member that the machine has added during the run. The machine may still have been joining,
// and a k3s server whose member is removed restarts and joins again.
func (i identifyMachineStep) removeLaterMember(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Planning {
		return upgrade.Wait(upgrade.ReasonProgressing, "depends on the earlier steps"), nil
	}
	observation, err := i.controlPlane.Observe(ctx)
	if err := cmp.Or(err, checkQuorum(observation.etcd)); err != nil {
		return upgrade.Decision{}, err
	}
	member, err := observation.findMemberOfMachine(i.machine)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return i.removeMember(ctx, s, member.ID)
}

// removeMember proposes the next action of the removal, if the cluster can do without the machine. memberID may be 0.
func (i identifyMachineStep) removeMember(ctx context.Context, s upgrade.State, memberID etcdutil.ID) (upgrade.Decision, error) {
	done := upgrade.Done("%s has no etcd member", i.machine.Name)
	if memberID == 0 {
		return done, nil
	}
	decision, err := etcdutil.Remove{Cluster: i.controlPlane.Etcd, Member: identity{memberID: memberID}.memberSelector()}.Next(ctx, s)
	if err != nil || decision.IsDone() {
		return done, err
	}
	observation, err := i.controlPlane.Observe(ctx)
	if err == nil {
		_, err = observation.judgeRemoval(i.machine.Name)
	}
	return decision, err
}
