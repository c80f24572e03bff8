package manifests

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	// stopPollInterval is shorter than startPollInterval, because no starting process competes with the polls for CPU.
	stopPollInterval = 20 * time.Millisecond
	// interimRenewInterval is less than the kubelet's start delay of 10 to 15 seconds. Each new interim revision
	// restarts that delay, so none of them runs while the old process is terminating.
	interimRenewInterval = 5 * time.Second
	// maxStopAttempts ends a livelock in which one pod's interim revision starts while another pod is stopping.
	// The desired manifest is then written over the running pod, which is slower but always makes progress.
	maxStopAttempts = 4
)

// stopPods is done when all pods have stopped. A pod's stop begins when the preceding pods have no running process or,
// if Swap.Independent is set and the pod has no BeforeStop, as soon as they are terminating.
func (v *swapView) stopPods(ctx context.Context, pods []*swapPod) (upgrade.Decision, error) {
	result, precedingRunning := upgrade.Done(""), false
	for i, p := range pods {
		if precedingRunning && (!v.swap.Independent || p.BeforeStop != nil) {
			break
		}
		switch d, err := v.stopPod(ctx, p, pods[i:]); {
		case err == nil && d.IsDone():
		case err == nil && d.Verdict == upgrade.VerdictWait && !p.needsInterimWrite():
			result, precedingRunning = d, precedingRunning || !v.isForceStopped(p)
		default:
			return d, err
		}
	}
	return result, nil
}

// isForceStopped reports whether the swap has killed p's process, so that only its empty sandbox remains.
func (v *swapView) isForceStopped(p *swapPod) bool {
	return v.state.Returned(v.formatActionID(actionForceStop, p)) &&
		!slices.ContainsFunc(p.liveSandboxes(), func(s Pod) bool { return len(s.runningContainers()) > 0 })
}

// needsInterimWrite reports whether the kubelet has no reason to stop p: its file is not an interim revision, or that
// same interim revision has started.
func (p *swapPod) needsInterimWrite() bool {
	return p.onDisk != revisionInterim ||
		slices.ContainsFunc(p.liveSandboxes(), func(s Pod) bool { return s.Annotations[interimAnnotation] == p.file.Manifest.interimID() })
}

// stopPod is done when p's file is an interim revision and p has no live sandbox. remaining begins with p.
func (v *swapView) stopPod(ctx context.Context, p *swapPod, remaining []*swapPod) (upgrade.Decision, error) {
	if p.needsInterimWrite() {
		if d, err := v.checkStopPreconditions(ctx, remaining); err != nil || !d.IsDone() {
			return d, err
		}
		if stop, _ := v.findAttempt(actionStop, p); p.onDisk == revisionInterim && stop.Count >= maxStopAttempts {
			return v.proposeStart(p, p.sandboxes), nil
		}
		d, err := v.proposeInterim(actionStop, p, "stop "+p.Name)
		d.Action.Memo = v.fetchBaselineMemo(ctx)
		return d, err
	}
	if live := p.liveSandboxes(); len(live) > 0 {
		return v.waitForTermination(ctx, p, live[0])
	}
	interimID := p.file.Manifest.interimID()
	if _, ok := v.findRecord(recordStopped, p, interimID); !ok {
		return v.proposeRecord(recordStopped, p, interimID), nil
	}
	return upgrade.Done(""), nil
}

// waitForTermination handles a sandbox that is still live after p's interim revision was written. It is never done.
func (v *swapView) waitForTermination(ctx context.Context, p *swapPod, sandbox Pod) (upgrade.Decision, error) {
	if d, ok := v.proposeForceStop(ctx, p, sandbox); ok {
		return d, nil
	}
	stoppedAt, timeout := v.findLastAttemptTime(p, actionStop), v.runtime.node.KubeletPatience
	if v.state.Since(stoppedAt) > timeout {
		// A process that passes its probe has not received SIGTERM. Any other may be using its grace period.
		source := v.findSourceManifest(p, sandbox)
		_, started := v.state.Attempt(actionStart + p.Name)
		switch {
		case v.runtime.probePod(ctx, source, sandbox) != nil:
			timeout += time.Duration(*applyDefaults(source.Pod()).Spec.TerminationGracePeriodSeconds) * time.Second
		case v.isRollback && !started && sandbox.Annotations[interimAnnotation] == p.original.interimID():
			return v.proposeStart(p, nil), nil // The original never stopped, so its sandbox counts as restored.
		}
	}
	if d, timedOut, err := v.checkKubeletTimeout(p, stoppedAt, timeout, "stop"); timedOut {
		return d, err
	}
	if v.state.Now.Sub(v.findLastAttemptTime(p, actionStop, actionRenewInterim)) > interimRenewInterval {
		return v.proposeInterim(actionRenewInterim, p, "delay the restart of "+p.Name+" until its old process has exited")
	}
	return upgrade.Wait(ReasonPodStopping, "the old %s is still terminating", p.Name).After(stopPollInterval), nil
}

// checkStopPreconditions is done if remaining[0] may be stopped now.
func (v *swapView) checkStopPreconditions(ctx context.Context, remaining []*swapPod) (upgrade.Decision, error) {
	if !v.isRollback {
		// The kubelet may have garbage-collected an unused image since the backup.
		if d, err := v.swap.newPullStep(remaining).Next(ctx, v.state); err != nil || !d.IsDone() {
			if hasAttemptedStop(v.state) {
				err = upgrade.AfterChange(err)
			}
			return d, err
		}
	}
	for _, p := range remaining {
		if d, err := v.callGuard(ctx, p, p.Guard); err != nil || !d.IsDone() {
			return d, err
		}
	}
	return v.callGuard(ctx, remaining[0], remaining[0].BeforeStop)
}

// callGuard skips guard if stopping p cannot reduce availability: p has already stopped, or is unhealthy in a rollback.
// A quorum guard would otherwise block the rollback of the member that it reports as down.
func (v *swapView) callGuard(ctx context.Context, p *swapPod, guard upgrade.StepFunc) (upgrade.Decision, error) {
	if guard == nil || len(p.liveSandboxes()) == 0 && p.onDisk == revisionInterim {
		return upgrade.Done(""), nil
	}
	if v.isRollback {
		if unhealthy, err := v.isUnhealthy(ctx, p); unhealthy || err != nil {
			return upgrade.Done(""), err
		}
	}
	return guard(ctx, v.state)
}

// findLastAttemptTime returns when an action of p with one of prefixes was last attempted, in either direction.
func (v *swapView) findLastAttemptTime(p *swapPod, prefixes ...string) (started time.Time) {
	for _, attempt := range v.state.Attempts {
		id := strings.TrimPrefix(attempt.ID, undoPrefix)
		if slices.ContainsFunc(prefixes, func(prefix string) bool { return id == prefix+p.Name }) {
			started = attempt.Started
		}
	}
	return started
}
