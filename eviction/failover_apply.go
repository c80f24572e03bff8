package eviction

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// maxActions bounds the actions of one remediation in one reconciliation.
const maxActions = 32

// applyResult is the result of applying one node's remediations.
type applyResult struct {
	kinds []RemediationKind
	// startTime is when these kinds were first applied.
	startTime time.Time
	// retryAt is the earliest time at which the same kinds are applied again.
	retryAt time.Time
	// events holds the last decision of each step. They are emitted again until retryAt, which keeps them deduplicated.
	events []upgrade.Event
	err    error
}

// applyRemediations applies one node's remediations, unless the same ones waited or failed within resyncInterval.
func (f *Failover) applyRemediations(ctx context.Context, state *nodeState, remediations []Remediation, now time.Time) error {
	kinds := make([]RemediationKind, len(remediations))
	for i, r := range remediations {
		kinds[i] = r.Kind
	}
	if !now.Before(state.lastResult.retryAt) || !slices.Equal(kinds, state.lastResult.kinds) {
		result, hasProgressed := applyResult{kinds: kinds, startTime: time.Now()}, false
		if slices.Equal(kinds, state.lastResult.kinds) {
			result.startTime = state.lastResult.startTime
		}
		for _, r := range remediations {
			hasActed, err := f.runStep(ctx, r, &result)
			if hasActed && r.Kind == RemediationPowerOff {
				state.poweredOffAt = now
			}
			hasProgressed, result.err = hasProgressed || hasActed, errors.Join(result.err, err)
		}
		if !hasProgressed || result.err != nil {
			result.retryAt = now.Add(resyncInterval)
		}
		if state.lastResult = result; !f.DryRun {
			state.inspectedAt = time.Time{}
			if !hasProgressed { // The step may disagree with a cached classification.
				state.Pods = nil
			}
		}
	}
	for _, e := range state.lastResult.events {
		f.emitEvent(e)
	}
	if state.lastResult.err != nil && ctx.Err() == nil {
		f.emitError("node "+remediations[0].Target.Node, state.lastResult.err)
	}
	return state.lastResult.err
}

// runStep runs the actions of a remediation's step until the step is done or must wait. It needs
// no journal, because the target includes the UID and the heartbeat, and every action is repeatable.
func (f *Failover) runStep(ctx context.Context, r Remediation, result *applyResult) (hasActed bool, err error) {
	step := r.Step(f.Client, f.Policy.Fencing)
	newEvent := func(kind upgrade.EventKind, reason upgrade.Reason, message string) upgrade.Event {
		return upgrade.Event{
			Kind: kind, Step: step.Name(), Node: r.Target.Node, Reason: reason, Message: message,
			Duration: time.Since(result.startTime),
		}
	}
	addEvent := func(kind upgrade.EventKind, reason upgrade.Reason, message string) {
		result.events = append(result.events, newEvent(kind, reason, message))
	}
	var attempts []upgrade.Attempt // Their memos identify the machine after its Node is deleted.
	for range maxActions {
		now := time.Now()
		observeCtx, cancel := context.WithTimeout(ctx, observeTimeout+3*f.Policy.Fencing.timeout())
		d, err := step.Next(observeCtx, upgrade.State{Now: now, Started: now, Attempts: attempts})
		cancel()
		switch {
		case err != nil:
			return hasActed, err
		case d.IsDone():
			addEvent(upgrade.EventDone, "", d.Message)
			return hasActed, nil
		case d.Verdict == upgrade.VerdictWait || d.Action.Run == nil:
			addEvent(upgrade.EventWaiting, d.Reason, d.Message)
			return hasActed, nil
		case f.DryRun:
			addEvent(upgrade.EventWaiting, upgrade.ReasonProgressing, "dry run; would "+d.Message)
			return false, nil
		}
		f.emitEvent(newEvent(upgrade.EventActing, upgrade.ReasonProgressing, d.Message))
		actionCtx, cancel := context.WithTimeout(ctx, cmp.Or(d.Action.Timeout, 30*time.Second))
		err = d.Action.Run(actionCtx)
		cancel()
		// Without the attempt's time, PowerOff would repeat its action at once. nodeState.poweredOffAt paces it instead.
		if err != nil || r.Kind == RemediationPowerOff {
			return true, err
		}
		hasActed, attempts = true, []upgrade.Attempt{{ID: d.Action.ID, Memo: d.Action.Memo}}
	}
	return hasActed, nil
}
