package upgrade

import (
	"crypto/rand"
	"sync"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/syncutil"
)

// maxClockSkew is the assumed bound on the difference between the wall clocks of two runners.
const maxClockSkew = 10 * time.Second

// currentProcess is a variable so that a test can simulate another process.
var currentProcess = syncutil.CurrentProcess

// executions maps a lease's token to its *execution, while the action runs in this process or its outcome is unsaved.
var executions sync.Map

// lease is the journal's record of an action that may be in flight. It keeps another runner from observing and acting
// concurrently: that runner would check its preconditions against a cluster that the action is about to change.
type lease struct {
	Token   string `json:"token"`
	Summary string `json:"summary,omitempty"`
	// Expires is the latest time at which the action's context ends. Expires and Process are zero if the journal is a
	// [Locker], because a runner that acquires its lock knows that the previous one has stopped.
	Expires time.Time `json:"expires,omitzero"`
	syncutil.Process
}

func (r *runner) newLease(action Action) *lease {
	l := &lease{Token: rand.Text(), Summary: truncateText(redact.String(action.Summary))}
	if _, isLocker := r.pipeline.Journal.(Locker); !isLocker {
		// confirmStart lets the action start no later than this.
		latestStart := r.now().Add(r.computeStartDelayLimit() + lockCheckTimeout)
		l.Expires, l.Process = latestStart.Add(action.getTimeout()), currentProcess()
	}
	return l
}

// findExecution returns the lease's execution, or nil if this process does not have it.
func (l *lease) findExecution() *execution {
	value, _ := executions.Load(l.Token)
	e, _ := value.(*execution)
	return e
}

// mayBeInFlight reports whether the action may be running or about to start.
func (l *lease) mayBeInFlight(now time.Time) bool {
	switch {
	case l.Expires.IsZero() || now.After(l.Expires.Add(maxClockSkew)):
		return false
	case l.ID == currentProcess().ID:
		e := l.findExecution()
		return e != nil && !e.isOrphaned.Load()
	}
	return !l.HasExited()
}

// checkNotInFlight fails with [ReasonActionInFlight] if the action may be in flight. l may be nil.
func (l *lease) checkNotInFlight(now time.Time) error {
	if l == nil || !l.mayBeInFlight(now) {
		return nil
	}
	return Errorf(Blocked, ReasonActionInFlight, "another runner's action may be in flight until %s: %s",
		l.Expires.Add(maxClockSkew).Format(time.RFC3339), l.Summary).Unapplied().
		WithHint("wait until then; or, if that runner and its action have certainly stopped, call Pipeline.Settle")
}
