package eviction

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// powerOffRetryInterval is how long a machine may take to power off before Fencing.PowerOff is called again.
const powerOffRetryInterval = time.Minute

// PowerOff calls Fencing.PowerOff for the machine of an unreachable node, and is done when the fencer proves
// that the machine is off. It never powers off the caller's own node, or one that etcd may need for its quorum.
type PowerOff struct {
	Client  kubernetes.Interface
	Target  Target
	Fencing Fencing
}

// Name implements [upgrade.Step].
func (p PowerOff) Name() string { return stepPowerOff + p.Target.Node }

// Next implements [upgrade.Step].
func (p PowerOff) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if p.Fencing.PowerOff == nil {
		return upgrade.Decision{}, upgrade.BadInput("PowerOff.Fencing.PowerOff is required, got nil")
	}
	return p.Target.resolveAndDecide(ctx, p.Client, p.Fencing, s, p.decide)
}

func (p PowerOff) decide(ctx context.Context, s upgrade.State, t resolvedTarget) (upgrade.Decision, error) {
	if t.node == nil {
		return t.decideWithoutNode(s)
	}
	fencing, machine := p.Fencing, t.machine
	evidence, proofErr := fencing.proveOff(ctx, machine)
	if proofErr == nil {
		return upgrade.Done("node %s is powered off: %s", machine.Name, evidence), nil
	}
	if last, _ := s.Attempt(actionPowerOff); last.Outcome == upgrade.OutcomeReturned && s.Now.Sub(last.Started) < powerOffRetryInterval {
		return upgrade.Decision{}, proofErr
	}
	if !kubeutil.IsKubeletNotReporting(t.node) {
		return upgrade.Wait(ReasonNodeAlive, "node %s is not marked unreachable", machine.Name), nil
	}
	if d, err := t.waitForMissedHeartbeat(ctx, s); err != nil || !d.IsDone() {
		return d, err
	}
	if err := fencing.checkPowerOffAllowed(machine, kubeutil.IsControlPlane(t.node), fencing.checkQuorum(ctx, machine)); err != nil {
		return upgrade.Decision{}, err
	}
	action := t.newAction(actionPowerOff, p.Name(), t.powerOff)
	action.Outage, action.Timeout = "everything that still runs on node "+machine.Name, fencing.timeout()+apiRequestsTimeout
	return upgrade.Do(action), nil
}

func (t resolvedTarget) powerOff(ctx context.Context) error {
	if err := t.verifyStillDead(ctx); err != nil {
		return err
	}
	err := t.fencing.callHook(ctx, t.machine, t.fencing.PowerOff)
	if err = steputil.ClassifyHookError(ctx, err, upgrade.ReasonStepFailed, ""); err != nil {
		return errors.Join(fmt.Errorf("power off node %s: %w", t.machine.Name, err), t.recordEvent(ctx, "PowerOffFailed", err.Error()))
	}
	return t.recordEvent(ctx, "PoweringOff", "Requested a power-off, because the node is unreachable")
}
