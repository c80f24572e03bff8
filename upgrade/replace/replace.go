package replace

import (
	"cmp"
	"context"
	"fmt"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// Replacement describes the replacement of one control-plane machine with another.
//
// Every hook must be idempotent. Provision, Discover, TakeOut, PutBack, Delete and Gone depend on slow
// infrastructure, so an error of theirs without an [upgrade.Class] is retried instead of failing the run.
type Replacement struct {
	// Client connects to the cluster at an address that does not depend on the old machine.
	Client kubernetes.Interface
	// Etcd also needs an endpoint other than the old machine's. In a cluster of one machine, that is the new machine's.
	Etcd *etcdutil.Cluster
	// Old and New are the names of the machines' Nodes. The Nodes need not exist.
	Old, New string
	// OldMember identifies the old machine's etcd member, in any form that [etcdutil.Health.Find] accepts.
	// By default the member is matched by the Node's name and addresses.
	OldMember string
	// Join describes the new machine's etcd member. Join.Start creates the machine or allows it to join.
	// With Join.SelfJoin it requires Join.Stop, because the machine could otherwise add a learner after a rollback.
	Join etcdutil.Newcomer
	// Provision and Discover replace New, Join.PeerURL and Join.Name for a machine whose name and address are not known
	// until it exists. Set both or neither.
	//
	// Provision requests the machine, and need not wait for it. It is called under the cluster lock, when etcd can accept
	// a member. With Join.SelfJoin the machine may join as soon as it boots, and Join.Stop is required.
	Provision func(ctx context.Context) error
	// Discover returns the zero NewMachine until the machine's name is known, and must have no side effects.
	// The run saves the first complete result in its journal, and does not call Discover again.
	Discover func(ctx context.Context) (NewMachine, error)
	// Drain configures the drain of the old Node.
	Drain eviction.DrainOptions
	// TakeOut deregisters the old apiserver from the load balancer, and returns nil once it receives no more requests.
	// PutBack registers it again in a rollback. Set both or neither. Without them, requests
	// fail from the removal of the old member until the load balancer's health check fails.
	TakeOut, PutBack func(ctx context.Context) error
	// Delete requests the deletion of the old machine. It need not wait for the deletion to finish.
	Delete func(ctx context.Context) error
	// Gone reports whether the old machine is permanently deleted, and must have no side effects.
	// Once it returns true, the Node and its pods are deleted, which releases their volumes.
	Gone func(ctx context.Context) (bool, error)
}

// Validate checks the fields, without contacting the cluster.
func (r Replacement) Validate() error {
	validateNew := r.validateNewMachine
	if r.Provision != nil || r.Discover != nil {
		validateNew = r.validateProvisioning
	}
	switch err := cmp.Or(
		prefixField("Client", kubeutil.ValidateClient(r.Client)),
		prefixField("Old", kubeutil.ValidateNodeName(r.Old)),
		validateNew(),
		prefixField("Drain", r.Drain.Validate()),
	); {
	case err != nil:
		return err
	case r.Etcd == nil:
		return upgrade.BadInput("Replacement.Etcd is required")
	case r.Delete == nil:
		return upgrade.BadInput("Replacement.Delete is required")
	case r.Gone == nil:
		return upgrade.BadInput("Replacement.Gone is required")
	case r.TakeOut != nil && r.PutBack == nil:
		return upgrade.BadInput("Replacement.PutBack is required if Replacement.TakeOut is set")
	case r.TakeOut == nil && r.PutBack != nil:
		return upgrade.BadInput("Replacement.TakeOut is required if Replacement.PutBack is set")
	case r.Join.SelfJoin && r.Join.Start != nil && r.Join.Stop == nil:
		return upgrade.BadInput("Replacement.Join.Stop is required if SelfJoin and Start are set, to prevent a join after a rollback")
	}
	return nil
}

func (r Replacement) validateNewMachine() error {
	if r.New == r.Old {
		return upgrade.BadInput("Replacement.New must differ from Replacement.Old, got %q for both", r.Old)
	}
	// Without a Cluster, Preview only validates Join.
	_, joinErr := etcdutil.Add{New: r.Join}.Preview(context.Background(), upgrade.State{})
	return cmp.Or(prefixField("New", kubeutil.ValidateNodeName(r.New)), prefixField("Join", joinErr))
}

func prefixField(field string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("invalid Replacement.%s: %w", field, err)
}

// Steps returns the steps of the replacement, without contacting the cluster.
// If the fields are invalid, it returns one [upgrade.Reject] step with the error of [Replacement.Validate].
//
// The run holds the cluster lock throughout. It becomes forward-only when it
// removes a healthy old member, calls Delete, or starts to delete the Node.
func (r Replacement) Steps() []upgrade.Step {
	// The first step cannot do the validation, because a resumed run does not call it again.
	if err := r.Validate(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	r.Join.Repeatable = true
	newForwardOnlyPreview := func(summary string) steputil.PreviewFunc {
		return steputil.NewStaticPreview(upgrade.Action{Summary: summary, ForwardOnly: true})
	}
	steps := []upgrade.Step{
		identifyStep{r},
		r.newOldMachineStep(Replacement.removeMemberIfDown, steputil.StepSpec{
			Name: fmt.Sprintf(stepRemoveIfDown, r.Old), Preview: r.previewRemoveIfDown,
		}),
	}
	if r.Provision == nil {
		steps = append(steps, r.newJoinStep())
	} else {
		steps = append(steps, r.withNewNodeName(r.newProvisionStep()), r.withNewNodeName(r.newDeferredJoinStep()))
	}
	return append(steps,
		r.withNewNodeName(r.newStep(Replacement.waitForNewMachine, steputil.StepSpec{
			Name: fmt.Sprintf(stepWaitForNewMachine, cmp.Or(r.New, provisionedName)),
		})),
		r.newOldMachineStep(Replacement.transferLeadership, steputil.StepSpec{
			Name: fmt.Sprintf(stepTransferLeadership, r.Old), DisplayName: "transfer etcd leadership from " + r.Old,
		}),
		r.newDrainStep(),
		r.newOldMachineStep(Replacement.deregisterAPIServer, steputil.StepSpec{
			Name: fmt.Sprintf(stepDeregister, r.Old), DisplayName: "deregister the apiserver of " + r.Old,
			Undo: r.registerAPIServer, Preview: r.previewDeregister,
		}),
		r.newOldMachineStep(Replacement.removeMember, steputil.StepSpec{
			Name: fmt.Sprintf(stepRemoveMember, r.Old), Preview: newForwardOnlyPreview("remove the member, if it still exists"),
		}),
		r.newOldMachineStep(Replacement.deleteMachine, steputil.StepSpec{
			Name: fmt.Sprintf(stepDeleteMachine, r.Old), Preview: newForwardOnlyPreview("request the deletion of the machine"),
		}),
		r.newOldMachineStep(Replacement.deleteNode, steputil.StepSpec{
			Name: fmt.Sprintf(stepDeleteNode, r.Old), Preview: newForwardOnlyPreview("delete the Node and its pods"),
		}),
	)
}

// stepMethod is a method expression such as Replacement.removeMember.
type stepMethod func(r Replacement, ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error)

// newStep returns the step of spec whose Next calls next with what the earlier steps have recorded about both machines.
func (r Replacement) newStep(next stepMethod, spec steputil.StepSpec) upgrade.Step {
	spec.AfterChange = true
	spec.Next = func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		old, ok := loadIdentity(s)
		if !ok { // Only a plan calls a step before the earlier ones are done.
			return upgrade.Wait(upgrade.ReasonProgressing, "depends on the earlier steps"), nil
		}
		return next(r.withRecordedMachine(s), ctx, s, old)
	}
	return steputil.NewStep(spec)
}

// newOldMachineStep is newStep for a step whose events name the old Node.
func (r Replacement) newOldMachineStep(next stepMethod, spec steputil.StepSpec) upgrade.Step {
	spec.Node = r.Old
	return r.newStep(next, spec)
}

// withNewNodeName returns a step whose events name the new Node, once that is known.
func (r Replacement) withNewNodeName(step upgrade.Step) upgrade.Step {
	return upgrade.Wrap(step, func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
		decision, err := call(ctx, s)
		decision.Node = r.withRecordedMachine(s).New
		return decision, err
	})
}
