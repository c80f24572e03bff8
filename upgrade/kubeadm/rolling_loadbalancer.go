package kubeadm

import (
	"context"

	"github.com/quorate-go/quorate/upgrade"
)

// deregisterStep prepares a control-plane node for a restart. It waits until the rest of the control plane is healthy,
// and deregisters the node from the load balancer. Its Cleanup registers the node again, however the run ends.
type deregisterStep struct {
	rolling Rolling
	node    Node
	// registerName is the name of the registerStep that follows in a successful run.
	registerName string
}

func (d deregisterStep) Name() string { return d.node.formatStepName(deregisterStepName) }
func (d deregisterStep) DisplayName() string {
	return d.node.formatStepName("deregister from the load balancer")
}

func (d deregisterStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := d.rolling.checkControlPlane(ctx, s, d.node.Name); err != nil {
		return upgrade.Decision{}, err
	}
	switch {
	case d.rolling.TakeOut == nil:
		return upgrade.Done("not needed; no other control-plane node is unhealthy"), nil
	case s.Returned(deregisterAction):
		return upgrade.Done("deregistered; the other control-plane nodes are healthy"), nil
	}
	return upgrade.Do(d.rolling.TakeOut.newAction(d.node.machine(), deregisterAction, "deregister "+d.node.Name)), nil
}

func (d deregisterStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	later := s.ForStep(d.registerName)
	if _, isReverted := later.Attempt(undoRegisterAction); later.Returned(registerAction) && !isReverted {
		return upgrade.Done(""), nil
	}
	return registerStep{d.rolling, d.node}.Next(ctx, s)
}

// Undo registers the node as soon as its steps are undone, before the rollback disrupts the previous node.
func (d deregisterStep) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	decision, err := d.Cleanup(ctx, s)
	if decision.IsDone() { // This is the last step of a node's rollback, so its message stands for all of them.
		decision.Message = "each step that can be undone is rolled back, and the node is registered again"
	}
	return decision, err
}

// registerStep registers a control-plane node with the load balancer.
type registerStep struct {
	rolling Rolling
	node    Node
}

func (r registerStep) Name() string { return r.node.formatStepName(registerStepName) }
func (r registerStep) DisplayName() string {
	return r.node.formatStepName("register with the load balancer")
}

func (r registerStep) Next(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	switch {
	case r.rolling.PutBack == nil:
		return upgrade.Done("not needed"), nil
	case s.Returned(registerAction):
		return upgrade.Done("registered"), nil
	}
	return upgrade.Do(r.rolling.PutBack.newAction(r.node.machine(), registerAction, "register "+r.node.Name)), nil
}

// Undo deregisters the node again while its steps are undone, unless the load balancer may have no other server.
func (r registerStep) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Returned(undoRegisterAction) {
		return upgrade.Done("deregistered"), nil
	}
	if err := r.rolling.checkOtherAPIServers(ctx, r.node.Name); err != nil {
		return upgrade.Done("the node stays registered, because %v", err), ctx.Err()
	}
	return upgrade.Do(r.rolling.TakeOut.newAction(r.node.machine(), undoRegisterAction, "deregister "+r.node.Name)), nil
}
