package nodehealth

import (
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// A node is flapping if it has entered or left Ready flapThreshold times within flapWindow.
// One restart causes two transitions.
const (
	flapThreshold = 4
	flapWindow    = 10 * time.Minute
)

// History measures, on the caller's clock, how long each node's Lease has been
// unchanged and how long the node has not been Ready.
//
// The timers run only while some node renews its Lease. They restart after a failed
// observation, and after half a Lease duration (20 s by default) without a renewal by any
// node. An unavailable apiserver or a stale cache therefore makes no node look dead.
// Observations must be at most 10 s apart.
//
// The zero value is ready to use, and safe for concurrent use.
type History struct {
	mu    sync.Mutex
	nodes map[types.UID]*nodeTracker
	// lastRenewal is when any Lease was last observed to change.
	lastRenewal time.Time
	// timersStart is when the timers last restarted. No timer counts time before it.
	timersStart time.Time
	// lastRecord keeps the time monotonic if observations are recorded out of order.
	lastRecord time.Time
}

// nodeTimers holds the measurements of a [History] for one node.
type nodeTimers struct {
	// isRenewing means that the Lease was observed to change within the heartbeat timeout.
	isRenewing bool
	// sinceRenewal is how long the Lease has been unchanged.
	sinceRenewal time.Duration
	// notReadyFor is how long the Ready condition has not been True.
	notReadyFor time.Duration
	// transitionCount is the number of transitions into and out of Ready within flapWindow.
	transitionCount int
}

// nodeTracker is the state that a [History] keeps for one node.
type nodeTracker struct {
	// These are copied from the objects. They are on other clocks, so they are only compared for equality.
	renewTime, lastTransitionTime time.Time
	// These are on the caller's clock.
	renewalObservedAt, notReadyObservedAt time.Time
	transitions                           []time.Time

	hasRenewed, isReady bool
}

// ResetTimers restarts the timers of all nodes. Call it when an observation fails.
func (h *History) ResetTimers() {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastRenewal = time.Time{}
}

// Record adds an observation of all nodes to the history, and returns it with the
// measurements that [Judge] uses. A zero o.Time is replaced by the current time.
func (h *History) Record(o Observation) Observation {
	if h == nil {
		return o
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if o.Time.IsZero() {
		o.Time = time.Now()
	}
	now, leases := maxTime(o.Time, h.lastRecord), o.indexLeases()
	h.lastRecord = now

	var maxRenewalGap time.Duration
	lastRenewal, trackers := h.lastRenewal, make(map[types.UID]*nodeTracker, len(o.Nodes))
	for _, node := range o.Nodes {
		if node == nil {
			continue
		}
		renewTime, ready := kubeutil.LeaseRenewTime(leases[node.Name]), kubeutil.ReadyCondition(node)
		t := h.nodes[node.UID]
		if t == nil {
			t = &nodeTracker{
				renewTime: renewTime, lastTransitionTime: ready.LastTransitionTime.Time,
				renewalObservedAt: now, notReadyObservedAt: now, isReady: ready.Status == corev1.ConditionTrue,
			}
		}
		if !renewTime.IsZero() && !renewTime.Equal(t.renewTime) {
			t.renewTime, t.renewalObservedAt, t.hasRenewed, lastRenewal = renewTime, now, true, now
		}
		t.recordCondition(ready, now)
		trackers[node.UID] = t
		if lease := leases[node.Name]; lease != nil {
			maxRenewalGap = max(maxRenewalGap, kubeutil.LeaseDuration(lease)/2)
		}
	}
	// The gap is measured from the renewal before this observation, so the timers also restart when an outage ends.
	if h.lastRenewal.IsZero() || now.Sub(h.lastRenewal) > maxRenewalGap {
		h.timersStart = now
	}
	h.lastRenewal, h.nodes = lastRenewal, trackers

	o.timers = make(map[types.UID]nodeTimers, len(trackers))
	for _, node := range o.Nodes {
		if node != nil {
			heartbeatTimeout := kubeutil.HeartbeatTimeout(leases[node.Name])
			o.timers[node.UID] = trackers[node.UID].computeTimers(now, h.timersStart, heartbeatTimeout)
		}
	}
	return o
}

func (t *nodeTracker) recordCondition(ready corev1.NodeCondition, now time.Time) {
	isReady := ready.Status == corev1.ConditionTrue
	switch {
	case isReady != t.isReady:
		t.transitions, t.notReadyObservedAt = append(t.transitions, now), now
	case isReady && !ready.LastTransitionTime.Time.Equal(t.lastTransitionTime):
		// The node left Ready and returned between two observations.
		t.transitions = append(t.transitions, now, now)
	}
	t.isReady, t.lastTransitionTime = isReady, ready.LastTransitionTime.Time
	t.transitions = slices.DeleteFunc(t.transitions, func(at time.Time) bool { return now.Sub(at) > flapWindow })
}

func (t *nodeTracker) computeTimers(now, timersStart time.Time, heartbeatTimeout time.Duration) nodeTimers {
	timers := nodeTimers{
		isRenewing:      t.hasRenewed && now.Sub(t.renewalObservedAt) < heartbeatTimeout,
		sinceRenewal:    now.Sub(maxTime(t.renewalObservedAt, timersStart)),
		transitionCount: len(t.transitions),
	}
	if !t.isReady {
		timers.notReadyFor = now.Sub(maxTime(t.notReadyObservedAt, timersStart))
	}
	return timers
}

func maxTime(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
