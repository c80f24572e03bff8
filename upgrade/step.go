package upgrade

import (
	"cmp"
	"context"
	"time"
)

// Step is one part of a pipeline. It keeps no progress in memory, so the caller may rebuild it before every call.
//
// A step may also implement [Undoer], [Cleaner], [LockHolder], [Previewer], [DisplayNamer], [NodeNamer],
// [TimeoutProvider] and [SlowObserver]. A struct that embeds a Step hides these methods; [Wrap] keeps them.
type Step interface {
	// Name identifies the step in the journal. It is unique in a pipeline and the same on every run. Include the
	// step's target, such as a version: the runner compares names to detect a journal of another pipeline.
	Name() string
	// Next observes and decides. It neither changes anything nor sleeps.
	//
	// The runner never calls a step again once it is done, so an earlier step's check may be stale. Test first whether
	// the goal already holds, then check the preconditions, and then propose the action.
	// The runner handles an error according to its [Class], and retries an error that has none.
	Next(ctx context.Context, s State) (Decision, error)
}

// StepFunc is the type of a step's Next, Undo and Cleanup methods.
type StepFunc func(ctx context.Context, s State) (Decision, error)

// Undoer is a step that can be rolled back.
type Undoer interface {
	// Undo has the contract of Next, with the state before the step as its goal. It is called only if an action of the
	// step may have changed something, and may return [NoReturn].
	Undo(ctx context.Context, s State) (Decision, error)
}

// Cleaner is a step that holds a resource, such as a lock, until the run ends.
type Cleaner interface {
	// Cleanup has the contract of Next. It is called in reverse order for every step that attempted an action,
	// after success and after a rollback.
	Cleanup(ctx context.Context, s State) (Decision, error)
}

// LockHolder is a [Cleaner] that acquires a lock which the run can lose.
type LockHolder interface {
	// CheckLock returns an error with [ReasonLockLost] if the step acquired the lock and the run no longer holds it.
	// From the step's first attempt until its cleanup, it is called just before every action of the run, with a timeout
	// of five seconds. Any other error means that the lock cannot be read, and does not prevent the action.
	CheckLock(ctx context.Context, s State) error
}

// Previewer is a step that can list more than its next action for [Pipeline.Plan].
type Previewer interface {
	// Preview returns the actions that the step expects to take. Earlier steps may not have run yet.
	// It changes nothing, and the returned actions are never run.
	Preview(ctx context.Context, s State) ([]Action, error)
}

// DisplayNamer is a step whose [Step.Name] is a stored key that does not suit an operator.
type DisplayNamer interface {
	// DisplayName replaces Name in the text of events, plans, statuses and errors. It may change between releases
	// and need not be unique. An empty result means Name. [State.ForStep] and every Step field still use Name.
	DisplayName() string
}

// NodeNamer is a step that works on one node.
type NodeNamer interface {
	// NodeName returns the [Event.Node] of the step's events. It may be empty.
	NodeName() string
}

// NoTimeout is the timeout of a step that waits indefinitely.
const NoTimeout = 100 * 365 * 24 * time.Hour

// TimeoutProvider is a step with its own timeout.
type TimeoutProvider interface {
	// Timeout returns how long the step may take in each phase. Zero means [Pipeline.StepTimeout].
	Timeout() time.Duration
}

// SlowObserver is a step whose calls can take more than a minute, such as a check of thousands of machines.
type SlowObserver interface {
	// ObserveTimeout bounds one call of Next, Undo, Cleanup or Preview. A result below one minute means one minute.
	ObserveTimeout() time.Duration
}

const defaultObserveTimeout = time.Minute

func getDisplayName(step Step) string {
	if namer, ok := unwrapStep(step).(DisplayNamer); ok {
		return cmp.Or(namer.DisplayName(), step.Name())
	}
	return step.Name()
}

func getNodeName(step Step) string {
	if namer, ok := unwrapStep(step).(NodeNamer); ok {
		return namer.NodeName()
	}
	return ""
}

// getOwnTimeout returns 0 if step has no timeout of its own.
func getOwnTimeout(step Step) time.Duration {
	if provider, ok := step.(TimeoutProvider); ok {
		return max(provider.Timeout(), 0)
	}
	return 0
}

func getObserveTimeout(step Step) time.Duration {
	if observer, ok := unwrapStep(step).(SlowObserver); ok {
		return max(observer.ObserveTimeout(), defaultObserveTimeout)
	}
	return defaultObserveTimeout
}
