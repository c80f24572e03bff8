package manifests

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultStartTimeout = 4 * time.Minute
	startPollInterval   = 50 * time.Millisecond
	// A process that exits within earlyExitThreshold has crashed. One that ran longer may have timed out waiting for a
	// dependency, and is allowed maxRestarts.
	earlyExitThreshold = 10 * time.Second
	maxRestarts        = 3
	// failureLogLines is the number of log lines in the error of a pod that fails to start.
	failureLogLines = 8
)

// verifyPods verifies pods in reverse order. If Swap.Independent is set, a pod that is starting does not delay the others.
func (v *swapView) verifyPods(ctx context.Context, pods []*swapPod) (upgrade.Decision, error) {
	result := upgrade.Done("")
	for _, p := range slices.Backward(pods) {
		switch d, err := v.verifyPod(ctx, p); {
		case err == nil && d.IsDone():
		case err == nil && d.Verdict == upgrade.VerdictWait && v.swap.Independent:
			result = d
		default:
			return d, err
		}
	}
	return result, nil
}

// verifyPod is done when p's only live sandbox results from the desired manifest, and is healthy.
func (v *swapView) verifyPod(ctx context.Context, p *swapPod) (upgrade.Decision, error) {
	start, ok := v.findAttempt(actionStart, p)
	if !ok {
		return upgrade.Decision{}, p.newFileChangedError() // Another writer wrote the desired manifest.
	}
	live := p.liveSandboxes()
	if index := slices.IndexFunc(live, func(s Pod) bool { return !isCreatedBy(start, s) }); index >= 0 {
		// The interim revision started just before it was replaced.
		if d, ok := v.proposeForceStop(ctx, p, live[index]); ok {
			return d, nil
		}
		return v.waitForStart(ctx, p, Container{}, "the interim revision is still terminating")
	}
	if len(live) == 0 {
		if d, timedOut, err := v.checkKubeletTimeout(p, start.Started, v.runtime.node.KubeletPatience, "start"); timedOut {
			return d, err
		}
		return upgrade.Wait(ReasonPodStarting, "the kubelet has not started %s yet", p.Name).After(startPollInterval), nil
	}
	return v.verifySandbox(ctx, p, live[len(live)-1])
}

// verifySandbox is done when sandbox passes its probes and, except in a rollback, Replacement.Check.
func (v *swapView) verifySandbox(ctx context.Context, p *swapPod, sandbox Pod) (upgrade.Decision, error) {
	desired, _ := v.desiredRevision(p)
	spec := desired.pod.Spec
	var last Container
	for _, containerSpec := range slices.Concat(spec.InitContainers, spec.Containers) {
		c, ok := sandbox.Latest(containerSpec.Name)
		if !ok {
			return v.waitForStart(ctx, p, c, "container "+containerSpec.Name+" has not been created yet")
		}
		if c.Exited && (c.ExitCode != 0 || len(spec.InitContainers) == 0) {
			return v.checkCrashLoop(ctx, p, c)
		}
		last = c
	}
	switch probeErr := v.runtime.probePod(ctx, desired, sandbox); {
	case isConnectionError(probeErr):
		return upgrade.Decision{}, probeErr
	case probeErr != nil:
		d, err := v.waitForStart(ctx, p, last, probeErr.Error())
		if desired.hasProbe(func(probe *corev1.Probe) bool { return probe.Exec != nil }) {
			d = d.After(time.Second) // Each exec probe starts a process.
		} else if last.Running && len(spec.Containers) == 1 {
			d = d.After(0).WakeOn(v.newProbeWatch(desired, sandbox, last, probeErr))
		}
		return d, err
	case v.isRollback:
		return upgrade.Done(""), nil
	}
	// This record precedes Check, so that a rollback after a failed Check knows that the revision has served.
	if _, ok := v.findAttempt(recordServed, p); !ok {
		return v.proposeRecord(recordServed, p, last.ID), nil
	}
	if _, ok := v.findRecord(recordChecked, p, last.ID); ok || p.Check == nil {
		return upgrade.Done(""), nil
	}
	switch err := p.Check(ctx, sandbox); upgrade.ClassOf(err) {
	case "":
		return v.proposeRecord(recordChecked, p, last.ID), nil
	case upgrade.Transient, upgrade.Blocked:
		return v.waitForStart(ctx, p, last, err.Error())
	default:
		return upgrade.Decision{}, upgrade.AfterChange(err)
	}
}

// newProbeWatch returns a function that blocks while container runs and its probe keeps failing with probeErr.
// A probe costs a fraction of a full observation, which would compete for CPU with the process that is starting.
func (v *swapView) newProbeWatch(m Manifest, sandbox Pod, container Container, probeErr error) func(context.Context) error {
	return func(ctx context.Context) error {
		return useRuntime(v.runtime.node, func(r runtimeClient) error {
			for {
				if err := syncutil.Sleep(ctx, startPollInterval); err != nil {
					return err
				}
				if running, err := r.isStillRunning(ctx, container); err != nil || !running {
					return err
				}
				if err := r.probePod(ctx, m, sandbox); err == nil || err.Error() != probeErr.Error() {
					return nil
				}
			}
		})
	}
}

// checkCrashLoop handles the exited container c. It tolerates one exit, because the kubelet's first restart is immediate.
func (v *swapView) checkCrashLoop(ctx context.Context, p *swapPod, c Container) (upgrade.Decision, error) {
	firstExit, ok := v.findAttempt(recordExited, p)
	if !ok {
		return v.proposeRecord(recordExited, p, c.ID), nil
	}
	exitedEarly := c.Started.IsZero() || c.Finished.Sub(c.Started) < earlyExitThreshold
	exitedAgain := firstExit.Memo[memoValue] != c.ID || exitedEarly && !v.isRollback && c.Attempt > 0
	if exitedAgain && (exitedEarly || c.Attempt >= maxRestarts) {
		message := fmt.Sprintf("keeps exiting, with status %d", c.ExitCode)
		return upgrade.Decision{}, v.newStartError(ctx, p, c, ReasonCrashLoop, message)
	}
	return v.waitForStart(ctx, p, c, fmt.Sprintf("container %s exited with status %d", c.Name, c.ExitCode))
}

// waitForStart returns a Wait with status as its message, or an error once Swap.StartTimeout has passed.
// The timeout counts from the write of p's manifest or, if later, from when its last dependency became healthy.
func (v *swapView) waitForStart(ctx context.Context, p *swapPod, c Container, status string) (upgrade.Decision, error) {
	start, _ := v.findAttempt(actionStart, p)
	waitingSince := start.Started
	for _, dependency := range v.pods[slices.Index(v.pods, p)+1:] {
		if served, ok := v.findAttempt(recordServed, dependency); ok && served.Started.After(waitingSince) {
			waitingSince = served.Started
		}
	}
	if timeout := cmp.Or(v.swap.StartTimeout, defaultStartTimeout); v.state.Since(waitingSince) > timeout {
		message := fmt.Sprintf("not healthy within %s: %s", timeout, status)
		return upgrade.Decision{}, v.newStartError(ctx, p, c, ReasonPodStarting, message)
	}
	return upgrade.Wait(ReasonPodStarting, "%s: %s", p.Name, status).After(startPollInterval), nil
}

// newStartError returns a Failed error with message, the runtime's message about c, and the end of c's log.
func (v *swapView) newStartError(ctx context.Context, p *swapPod, c Container, reason upgrade.Reason, message string) error {
	if c.Message != "" {
		message += ": " + c.Message
	}
	if c.LogPath != "" {
		if tail, err := LogTail(ctx, v.runtime.node, c, failureLogLines); err == nil && tail != "" {
			message += "; last log lines:\n" + tail + "\n"
		}
	}
	return &upgrade.Error{
		Class: upgrade.Failed, Reason: reason, Subject: p.Name, Message: message,
		Hint: "fix the cause shown in this error or in the kubelet's log, then run again",
	}
}
