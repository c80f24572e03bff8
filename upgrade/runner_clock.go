package upgrade

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// This file measures the time that counts against a step's timeout: the wall time since header.Started, less the
// longest gaps. A gap is an interval in which no runner polled the step, because a tick came late, the process was
// suspended, or the wall clock stepped forward.
//
// Excluding the longest gaps ensures that one such incident starts no rollback. Counting all others ensures that a
// caller whose every tick is late still reaches the timeout: with period P and timeout T, by T + 3P.
// resumeKind describes how the clock continues after a stop.

const (
	excludedGapCount = 2
	// maxStoredGaps exceeds excludedGapCount because [State.Since] measures from later start times, before which the
	// longest gaps may lie.
	maxStoredGaps = 16
	// maxGapThreshold is the delay above which a poll is late, whatever the timeout.
	maxGapThreshold = 15 * time.Second
	// minSuspension is the shortest suspension of the process that a suspensionMonitor detects.
	minSuspension = time.Second
	// maxTrackedRuns bounds the size of duePolls.
	maxTrackedRuns = 1 << 16
)

type gap struct {
	End    time.Time     `json:"end"`
	Length time.Duration `json:"length"`
}

// measureElapsed returns the time from start to end, less the excludedGapCount longest gaps within it.
func measureElapsed(start, end time.Time, gaps []gap) time.Duration {
	var lengths []time.Duration
	for _, g := range gaps {
		lengths = append(lengths, max(min(g.Length, g.End.Sub(start)), 0))
	}
	slices.Sort(lengths)
	elapsed := end.Sub(start)
	for _, length := range lengths[max(len(lengths)-excludedGapCount, 0):] {
		elapsed -= length
	}
	return max(elapsed, 0)
}

// computeGapThreshold returns the longest delay that is insignificant for timeout.
func computeGapThreshold(timeout time.Duration) time.Duration { return min(timeout/4, maxGapThreshold) }

func (r *runner) now() time.Time { return r.wallClock().UTC() }

// computeTimeLeft returns the time until the current step's timeout, which is negative once that has expired.
func (r *runner) computeTimeLeft(now time.Time) time.Duration {
	return r.currentTimeout() - measureElapsed(r.record.Started, now, r.record.Gaps)
}

// restartClock sets the time that the current step has used to elapsed.
func (r *runner) restartClock(elapsed time.Duration) {
	r.gapCheckpoint = r.readClocks()
	now := r.gapCheckpoint.wall
	r.record.Started, r.record.Resumed, r.record.Gaps = now.Add(-elapsed), now, nil
	r.markDirty(dirtyBookkeeping)
}

// recordGap records a gap of the given length that ends now, unless it is below the threshold.
func (r *runner) recordGap(length time.Duration) {
	if r.record.Phase.Ended() || length <= computeGapThreshold(r.currentTimeout()) {
		return
	}
	gaps := append(slices.Clone(r.record.Gaps), gap{r.now(), length})
	if len(gaps) > maxStoredGaps {
		shortest := slices.Index(gaps, slices.MinFunc(gaps, func(a, b gap) int { return cmp.Compare(a.Length, b.Length) }))
		gaps = slices.Delete(gaps, shortest, shortest+1)
	}
	r.record.Gaps = gaps
	r.markDirty(dirtyBookkeeping)
}

// instant is a simultaneous reading of all clocks.
type instant struct {
	wall, monotonic time.Time
	// suspended is the total length of the suspensions detected so far.
	suspended time.Duration
}

func (r *runner) readClocks() instant {
	return instant{wall: r.now(), monotonic: time.Now(), suspended: r.suspensions.measureTotal()}
}

// measureSince returns the time since earlier, by the clock that has advanced most.
func (i instant) measureSince(earlier instant) time.Duration {
	return max(i.wall.Sub(earlier.wall), i.monotonic.Sub(earlier.monotonic))
}

// takeGap returns how much further the wall clock has advanced since gapCheckpoint than the process has been running,
// and moves gapCheckpoint to now. It finds the gaps within an iteration; recordPollDelay finds those between two.
func (r *runner) takeGap() time.Duration {
	now, last := r.readClocks(), r.gapCheckpoint
	r.gapCheckpoint = now
	running := max(now.monotonic.Sub(last.monotonic)-(now.suspended-last.suspended), 0)
	return max(now.wall.Sub(last.wall)-running, 0)
}

// duePolls holds, by run ID, when the next poll is due. An unchanged wait saves nothing, so the journal alone cannot
// distinguish punctual ticks from a gap since the last save. Losing an entry only makes the next tick count as late.
var duePolls = struct {
	sync.Mutex
	byRunID map[string]duePoll
}{byRunID: map[string]duePoll{}}

// duePoll is valid while the record's Saved equals saved, that is, until another process saves.
type duePoll struct{ saved, due time.Time }

// scheduleNextPoll records that the next iteration is due after interval. It moves the due time back by a gap that has
// not been recorded yet, so that the next iteration records it.
func (r *runner) scheduleNextPoll(interval time.Duration) {
	due := r.now().Add(interval - r.takeGap())
	duePolls.Lock()
	defer duePolls.Unlock()
	if r.record.Phase.Ended() {
		delete(duePolls.byRunID, r.record.ID)
		return
	}
	if len(duePolls.byRunID) >= maxTrackedRuns {
		clear(duePolls.byRunID)
	}
	duePolls.byRunID[r.record.ID] = duePoll{saved: r.record.Saved, due: due}
}

// recordPollDelay records the time by which this iteration is late as a gap.
func (r *runner) recordPollDelay() {
	duePolls.Lock()
	poll, found := duePolls.byRunID[r.record.ID]
	duePolls.Unlock()
	if !found || !poll.saved.Equal(r.record.Saved) {
		poll.due = r.record.Saved
	}
	r.gapCheckpoint = r.readClocks()
	now := r.gapCheckpoint.wall
	if r.record.Started.After(now.Add(maxClockSkew)) { // The wall clock has stepped back, which would delay the timeout.
		r.restartClock(0)
	}
	r.recordGap(now.Sub(poll.due))
}

// wasSuspendedSince reports whether the process was suspended after start for long enough to make a call with
// callTimeout fail.
func (r *runner) wasSuspendedSince(start instant, callTimeout time.Duration) bool {
	return r.suspensions.measureTotal()-start.suspended > computeGapThreshold(callTimeout)
}

// suspensionMonitor detects that the process was suspended, as by SIGSTOP or a paused virtual machine. Between start
// and stop it samples the clock four times per minSuspension, and counts any longer interval as a suspension.
type suspensionMonitor struct {
	mu sync.Mutex
	// timer is nil while the monitor is stopped.
	timer      *time.Timer
	lastSample time.Time
	total      time.Duration
}

func (m *suspensionMonitor) start() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastSample = time.Now()
	m.timer = time.AfterFunc(minSuspension/4, func() { m.measureTotal() })
}

func (m *suspensionMonitor) stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.timer.Stop()
	m.timer = nil
}

// measureTotal takes a sample, and returns the total length of the suspensions detected so far.
func (m *suspensionMonitor) measureTotal() time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.timer == nil {
		return m.total
	}
	now := time.Now()
	// The monotonic clock stops while the machine is suspended, so compare the wall clock too.
	if elapsed := max(now.Sub(m.lastSample), now.Round(0).Sub(m.lastSample.Round(0))); elapsed > minSuspension {
		m.total += elapsed
	}
	m.lastSample = now
	m.timer.Reset(minSuspension / 4)
	return m.total
}
