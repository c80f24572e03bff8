package manifests

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// converge moves pods to their desired revision: the target, or in a rollback the original. It proposes one action per
// call and derives its position from the files, the runtime and the journal, so a run can resume at any point.
//
// For Swap.Pods = [kube-apiserver, etcd], the order is:
//
//  1. Stop kube-apiserver, then etcd, by writing interim revisions (stopPods). A dependent pod stops first because it
//     needs its dependency to finish its requests: an apiserver without etcd hangs until its grace period ends.
//  2. Wait until the kubelet has cleaned up all stopped pods (waitForCleanup). This only avoids a start delay.
//  3. Write the desired manifest of etcd, then of kube-apiserver, with no wait in between.
//  4. Verify etcd, then kube-apiserver (verifyPods), so that a failure is attributed to the dependency that caused it.
//
// The desired manifest is not written directly over a running pod, because the kubelet delays a pod by 10 to 15
// seconds if its predecessor is still terminating. The interim revision absorbs that delay, and normally never runs.
//
// Invariants:
//
//   - The file always contains a valid manifest: the original, the original plus an annotation, or the target.
//     If the runner dies, the kubelet starts the pod from it.
//   - Every write is conditional on the observed digest, so another writer's change is not overwritten.
//   - A pod is stopped only if the guards of all pods that remain to be stopped have passed in the same call.
//     A guard that blocks etcd's stop therefore also keeps the apiserver running.
//   - A pod is done only when a sandbox that was created after the last write passes its probe.
func (v *swapView) converge(ctx context.Context, pods []*swapPod) (upgrade.Decision, error) {
	for _, p := range pods {
		if p.shadowedErr != nil && !v.isRollback {
			failure := *upgrade.AsError(p.shadowedErr)
			failure.Class = upgrade.Failed
			return upgrade.Decision{}, &failure
		}
	}
	pending := slices.DeleteFunc(slices.Clone(pods), func(p *swapPod) bool {
		_, desired := v.desiredRevision(p)
		return p.onDisk == desired
	})
	if len(pending) == 0 {
		return v.verifyPods(ctx, pods)
	}
	if d, err := v.stopPods(ctx, pending); err != nil || !d.IsDone() {
		return d, err
	}
	if d := v.waitForCleanup(ctx, pending); !d.IsDone() {
		return d, nil
	}
	last := pending[len(pending)-1]
	return v.proposeStart(last, last.sandboxes), nil
}

// proposeInterim returns an action that writes a new interim revision of p.
func (v *swapView) proposeInterim(prefix string, p *swapPod, summary string) (upgrade.Decision, error) {
	sequence := 1
	for _, attempt := range v.state.Attempts {
		sequence += attempt.Count
	}
	// The sequence number is unique within this step, and the time distinguishes it from the run's other swaps.
	interim, err := p.original.withInterimID(fmt.Sprintf("%.8s-%d-%d", v.state.RunID, v.state.Now.Unix(), sequence))
	if err != nil {
		return upgrade.Decision{}, err
	}
	return upgrade.Do(upgrade.Action{
		ID: v.formatActionID(prefix, p), Summary: summary, Repeatable: true, Outage: p.describeOutage(),
		Run: func(ctx context.Context) error { return v.writeManifest(ctx, p, interim) },
	}), nil
}

// proposeStart returns an action that writes p's desired manifest. verifyPod does not accept any of oldSandboxes.
func (v *swapView) proposeStart(p *swapPod, oldSandboxes []Pod) upgrade.Decision {
	var ids []string
	for _, sandbox := range oldSandboxes {
		ids = append(ids, sandbox.ID)
	}
	desired, _ := v.desiredRevision(p)
	return upgrade.Do(upgrade.Action{
		ID:         v.formatActionID(actionStart, p),
		Summary:    fmt.Sprintf("start %s from %s", p.Name, desired.formatImages()),
		Memo:       map[string]string{memoOldSandboxes: strings.Join(ids, " "), memoInterimID: desired.interimID()},
		Repeatable: true,
		Run:        func(ctx context.Context) error { return v.writeManifest(ctx, p, desired) },
	})
}

// writeManifest replaces p's file with m, unless the file has changed since it was observed.
func (v *swapView) writeManifest(ctx context.Context, p *swapPod, m Manifest) error {
	options := host.WriteOptions{Mode: p.file.mode, IfSHA256: p.file.Manifest.SHA256()}
	err := v.runtime.node.Host.WriteFile(ctx, p.path, bytes.NewReader(m.data), options)
	if errors.Is(err, host.ReasonFileChanged) {
		// The change may be an earlier write of this swap. The next observation classifies it.
		return upgrade.Errorf(upgrade.Transient, host.ReasonFileChanged, "%w", err).Unapplied()
	}
	return classifyWriteError(err)
}

// checkKubeletTimeout reports timedOut if more than timeout has passed since the manifest was written at writtenAt.
// It then proposes Node.RestartKubelet once, allows the same timeout again, and finally returns an error.
// operation is "stop" or "start".
func (v *swapView) checkKubeletTimeout(
	p *swapPod, writtenAt time.Time, timeout time.Duration, operation string,
) (d upgrade.Decision, timedOut bool, err error) {
	restart, restarted := v.findAttempt(actionRestartKubelet, p)
	restarted = restarted && restart.Started.After(writtenAt) && hasFinalOutcome(restart)
	waitingSince := writtenAt
	if restarted {
		waitingSince = restart.Started
	}
	if v.state.Since(waitingSince) <= timeout {
		return d, false, nil
	}
	if restartKubelet := v.runtime.node.RestartKubelet; restartKubelet != nil && !restarted {
		return upgrade.Do(steputil.NewHookAction(upgrade.Action{
			ID:      v.formatActionID(actionRestartKubelet, p),
			Summary: fmt.Sprintf("restart the kubelet, which did not %s %s", operation, p.Name),
			Timeout: 2 * time.Minute,
			Run:     restartKubelet,
		}, steputil.HookPolicy{})), true, nil
	}
	failure := upgrade.Errorf(upgrade.Failed, ReasonKubeletStuck, "the kubelet did not %s %s within %s", operation, p.Name, timeout).
		WithHint("read the kubelet's log, and restart it")
	if restarted && restart.Err != nil {
		failure.Cause = fmt.Errorf("%w, and restarting it failed: %w", failure.Cause, restart.Err)
	}
	return d, true, failure
}

// hasFinalOutcome reports false for an attempt that should be repeated: its outcome is unknown, or its error is
// explicitly transient, such as a lost SSH connection.
func hasFinalOutcome(attempt upgrade.Attempt) bool {
	if attempt.Err == nil {
		return attempt.Outcome != upgrade.OutcomeUnknown
	}
	return attempt.Err.Class != upgrade.Transient || attempt.Err.Reason == upgrade.ReasonUnclassified
}
