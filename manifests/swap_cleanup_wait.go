package manifests

import (
	"context"
	"strconv"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// The kubelet delays a static pod by 10 to 15 seconds if the pod worker of its predecessor has not finished. That
// worker stops the sandbox, and then waits for a PLEG relist that starts later, for its volumes to be unmounted, and for
// its cgroup to be destroyed. No metric reports the worker's exit, but each of those events has a counter.
//
// This wait affects only the downtime. A manifest that is written too early is safe, but its pod starts late.

const (
	// maxCleanupWait covers the one-second relist period and the unmounts.
	maxCleanupWait = 1500 * time.Millisecond
	// workerExitDelay covers the worker's last instructions, which have no counter.
	workerExitDelay = 30 * time.Millisecond
	metricsTimeout  = 500 * time.Millisecond
)

// fetchCounters reports false if the kubelet's metrics are unavailable for any cause. maxCleanupWait then applies.
func (v *swapView) fetchCounters(ctx context.Context, timeout time.Duration) (kubeletCounters, bool) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	counters, err := fetchKubeletCounters(ctx, v.runtime.node.Host, v.dir)
	return counters, err == nil
}

// fetchBaselineMemo returns the kubelet's counters as the memo of the swap's first stop, and nil for a later stop.
func (v *swapView) fetchBaselineMemo(ctx context.Context) map[string]string {
	if hasAttemptedStop(v.state) {
		return nil
	}
	counters, ok := v.fetchCounters(ctx, metricsTimeout)
	if !ok {
		return nil
	}
	return map[string]string{
		memoVolumesUnmounted: strconv.Itoa(counters.volumesUnmounted),
		memoCgroupsDestroyed: strconv.Itoa(counters.cgroupsDestroyed),
	}
}

// computeExpectedCounters returns the counters of a kubelet that has cleaned up all of stopped.
// It reports false if they are unknown, or if reaching them would not imply that.
func (v *swapView) computeExpectedCounters(stopped []*swapPod) (expected kubeletCounters, ok bool) {
	baseline, _ := v.findAttempt(actionStop, stopped[0])
	var unmountedErr, destroyedErr error
	expected.volumesUnmounted, unmountedErr = strconv.Atoi(baseline.Memo[memoVolumesUnmounted])
	expected.cgroupsDestroyed, destroyedErr = strconv.Atoi(baseline.Memo[memoCgroupsDestroyed])
	for _, p := range stopped {
		stop, _ := v.findAttempt(actionStop, p)
		_, renewed := v.findAttempt(actionRenewInterim, p) // The kubelet also counts a replaced interim revision's volumes.
		volumeCount := countMountedVolumes(p.original)
		if stop.Count != 1 || renewed || volumeCount == 0 {
			return expected, false
		}
		expected.volumesUnmounted += volumeCount
		expected.cgroupsDestroyed++
	}
	return expected, unmountedErr == nil && destroyedErr == nil
}

func countMountedVolumes(m Manifest) (count int) {
	for _, volume := range m.pod.Spec.Volumes {
		if len(findMounts(&m.pod, volume.Name)) > 0 {
			count++
		}
	}
	return count
}

// waitForCleanup is done when the kubelet can start new revisions of stopped without a delay: when its counters show
// that, or maxCleanupWait after the last pod stopped.
func (v *swapView) waitForCleanup(ctx context.Context, stopped []*swapPod) upgrade.Decision {
	var last *swapPod
	var remaining time.Duration
	for _, p := range stopped {
		record, ok := v.findRecord(recordStopped, p, p.file.Manifest.interimID())
		// The delay exceeds maxCleanupWait only after a backward clock step.
		if delay := maxCleanupWait - v.state.Now.Sub(record.Started); ok && delay > remaining && delay <= maxCleanupWait {
			last, remaining = p, delay
		}
	}
	if last == nil {
		return upgrade.Done("")
	}
	waitFor := func(delay time.Duration) upgrade.Decision {
		return upgrade.Wait(ReasonPodStopping, "the kubelet is still cleaning up the old %s", last.Name).After(min(delay, remaining))
	}
	expected, ok := v.computeExpectedCounters(stopped)
	if !ok {
		return waitFor(remaining)
	}
	// The records below apply to all pods. They use the first pod's name, because it is the last to leave stopped.
	first := stopped[0]
	interimID := first.file.Manifest.interimID()
	if cleanedUp, ok := v.findRecord(recordCleanedUp, first, interimID); ok {
		if delay := workerExitDelay - v.state.Now.Sub(cleanedUp.Started); delay > 0 {
			return waitFor(delay)
		}
		return upgrade.Done("")
	}
	counters, ok := v.fetchCounters(ctx, min(remaining, metricsTimeout))
	if !ok || counters.volumesUnmounted < expected.volumesUnmounted {
		return waitFor(stopPollInterval)
	}
	// The unmounts follow the sandbox's stop, so any relist that starts from now on is one that the worker accepts.
	unmounted, ok := v.findAttempt(recordUnmounted, first)
	if !ok {
		return v.proposeRecord(recordUnmounted, first, strconv.Itoa(counters.relistsStarted))
	}
	relistsStarted, err := strconv.Atoi(unmounted.Memo[memoValue])
	cgroupsRemain := counters.managesCgroups && counters.cgroupsDestroyed < expected.cgroupsDestroyed
	if err != nil || counters.relistsFinished <= relistsStarted || cgroupsRemain {
		return waitFor(stopPollInterval)
	}
	return v.proposeRecord(recordCleanedUp, first, interimID)
}
