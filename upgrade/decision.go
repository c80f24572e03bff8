package upgrade

import (
	"context"
	"fmt"
	"time"
)

// Verdict is the kind of a [Decision].
type Verdict int

// The verdicts. The zero Verdict is not valid.
const (
	VerdictDone Verdict = iota + 1
	VerdictWait
	VerdictDo
	VerdictNoReturn
)

// Decision is the result of a step's Next, Undo or Cleanup. Build one with [Done], [Wait], [Do] or [NoReturn].
type Decision struct {
	Verdict Verdict
	// Reason is why the step waits, for VerdictWait.
	Reason Reason
	// Message describes what the step observed.
	Message string
	// Action is the proposed action, for VerdictDo.
	Action Action
	// Node overrides [NodeNamer] in events, for a step that selects its node at run time. It is also read with an error.
	Node string

	waitOptions
}

// waitOptions controls when the runner calls a waiting step again.
type waitOptions struct {
	// pollInterval is 0 for the default interval.
	pollInterval time.Duration
	wake         func(context.Context) error
	// approvals holds the names of the [Approval] gates that are waiting.
	approvals []string
}

// IsDone reports whether the verdict is [VerdictDone].
func (d Decision) IsDone() bool { return d.Verdict == VerdictDone }

// Done reports that the step has observed its goal to hold.
func Done(format string, args ...any) Decision {
	return Decision{Verdict: VerdictDone, Message: fmt.Sprintf(format, args...)}
}

// Wait reports that the step has nothing to do yet. Keep ages and counters out of the message: each new message emits
// an event and changes the [Status].
func Wait(reason Reason, format string, args ...any) Decision {
	return Decision{Verdict: VerdictWait, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Do proposes an action. The runner calls the step again after the action.
func Do(action Action) Decision {
	return Decision{Verdict: VerdictDo, Message: action.Summary, Action: action}
}

// NoReturn reports, from Undo only, that rolling back is no longer safe. The rollback ends at this step.
func NoReturn(format string, args ...any) Decision {
	return Decision{Verdict: VerdictNoReturn, Message: fmt.Sprintf(format, args...)}
}

// After sets the poll interval of a wait. By default it grows with the duration of the wait, from 50 ms to 5 s.
func (d Decision) After(interval time.Duration) Decision {
	d.pollInterval = interval
	return d
}

// WakeOn sets a function, such as a watch, that returns when the step should be called again. Run blocks on it for at
// most the [Decision.After] interval (5 s by default), and polls if it fails. Tick ignores it and polls.
func (d Decision) WakeOn(waitForEvent func(ctx context.Context) error) Decision {
	d.wake = waitForEvent
	return d
}
