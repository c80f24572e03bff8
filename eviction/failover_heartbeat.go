package eviction

import (
	"context"
	"time"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// heartbeatTimer measures how long the Lease's renewTime has been unchanged. It is stored in an action's memo.
//
// It restarts after a failed poll or a poll gap above half the heartbeat timeout, because the kubelet cannot
// renew while the apiserver is unavailable. Consecutive long gaps indicate a slow caller and do not restart it.
type heartbeatTimer struct {
	renewTime       string
	start, lastPoll time.Time
	// hadLongGap means that the last poll followed a long gap, and isExpired that a heartbeat has been missed.
	hadLongGap, isExpired bool
}

func loadHeartbeatTimer(s upgrade.State) heartbeatTimer {
	attempt, _ := s.Attempt(actionRecordHeartbeat)
	memo := attempt.Memo
	timer := heartbeatTimer{renewTime: memo[memoRenewTime], hadLongGap: memo[memoLongGap] != "", isExpired: memo[memoExpired] != ""}
	// A missing time stays zero, which restarts the timer.
	timer.start, _ = time.Parse(time.RFC3339Nano, memo[memoTimerStart])
	timer.lastPoll, _ = time.Parse(time.RFC3339Nano, memo[memoLastPoll])
	return timer
}

// storeHeartbeatTimer proposes an action that only saves the timer.
func (t resolvedTarget) storeHeartbeatTimer(timer heartbeatTimer) upgrade.Decision {
	action := t.newAction(actionRecordHeartbeat, "record the last heartbeat of node "+t.machine.Name, nil)
	action.Memo[memoRenewTime] = timer.renewTime
	action.Memo[memoTimerStart] = timer.start.Format(time.RFC3339Nano)
	action.Memo[memoLastPoll] = timer.lastPoll.Format(time.RFC3339Nano)
	for key, isSet := range map[string]bool{memoLongGap: timer.hadLongGap, memoExpired: timer.isExpired} {
		if isSet {
			action.Memo[key] = memoTrue
		}
	}
	return upgrade.Do(action)
}

// waitForMissedHeartbeat returns Done once the node has missed a heartbeat, or if it has no Lease.
// It sets t.heartbeat to the Lease's renewTime, against which actions check the Lease again.
func (t *resolvedTarget) waitForMissedHeartbeat(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	lease, err := kubeutil.GetLease(ctx, t.client, t.machine.Name)
	if err != nil {
		return upgrade.Decision{}, err
	}
	renewTime := kubeutil.LeaseRenewTime(lease)
	if renewTime.IsZero() || renewTime.Equal(t.heartbeat) {
		t.heartbeat = renewTime
		return upgrade.Done(""), nil
	}
	if !t.heartbeat.IsZero() { // Target.Heartbeat is set, and the Lease has been renewed since.
		return upgrade.Decision{}, t.newAliveError()
	}
	t.heartbeat = renewTime

	timer, timeout := loadHeartbeatTimer(s), kubeutil.HeartbeatTimeout(lease)
	next := heartbeatTimer{renewTime: renewTime.Format(time.RFC3339Nano), start: s.Now, lastPoll: s.Now}
	gap, pollInterval := s.Now.Sub(timer.lastPoll), min(timeout/5, timeout-timer.lastPoll.Sub(timer.start))
	switch {
	case timer.renewTime != next.renewTime || timer.start.IsZero():
		return t.storeHeartbeatTimer(next), nil
	case timer.isExpired:
		return upgrade.Done(""), nil
	case gap < 0: // The clock was set back.
		return t.storeHeartbeatTimer(next), nil
	case gap < pollInterval:
		return upgrade.Wait(ReasonNodeAlive, "node %s has not missed a heartbeat yet", t.machine.Name).After(pollInterval - gap), nil
	}
	if next.hadLongGap = gap > timeout/2; !next.hadLongGap || timer.hadLongGap {
		next.start = timer.start
	}
	next.isExpired = s.Now.Sub(next.start) >= timeout
	return t.storeHeartbeatTimer(next), nil
}
