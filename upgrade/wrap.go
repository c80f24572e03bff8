package upgrade

import (
	"cmp"
	"context"
	"slices"
	"time"
)

// Wrap returns a step that calls intercept in place of step's Next, Undo and Cleanup, and passes the replaced method as
// call. Use [State.Phase] to tell the methods apart. The result keeps step's name and optional methods, which a struct
// that embeds a [Step] would hide.
func Wrap(step Step, intercept func(ctx context.Context, s State, call StepFunc) (Decision, error)) Step {
	if step == nil {
		return nil
	}
	return wrapper{step: step, intercept: intercept}
}

// WithTimeout returns step with its timeout replaced. With [NoTimeout], a [Gate] waits indefinitely.
func WithTimeout(step Step, timeout time.Duration) Step {
	switch {
	case step == nil:
		return nil
	case timeout < 0:
		return Reject(BadInput("WithTimeout(%q): timeout must not be negative, got %v", step.Name(), timeout))
	}
	return wrapper{step: step, timeout: timeout}
}

// wrapper implements every optional interface that it must intercept or forward, whether or not the wrapped step does.
// Use findMethod instead of a type assertion to tell whether the wrapped step does.
type wrapper struct {
	step      Step
	intercept func(context.Context, State, StepFunc) (Decision, error)
	// timeout is 0 to keep the timeout of step.
	timeout time.Duration
}

func unwrapStep(step Step) Step {
	if w, ok := step.(wrapper); ok {
		return unwrapStep(w.step)
	}
	return step
}

// findMethod asserts that step implements the optional interface T. For a wrapper, the wrapped step must implement it.
func findMethod[T any](step Step) (method T, ok bool) {
	if _, ok = unwrapStep(step).(T); ok {
		method, ok = step.(T)
	}
	return method, ok
}

// mayHoldLock reports whether step is a [LockHolder] or, for a [Together], contains one.
func mayHoldLock(step Step) bool {
	if t, ok := unwrapStep(step).(Together); ok {
		return slices.ContainsFunc(t.Lanes, func(branch []Step) bool { return slices.ContainsFunc(branch, mayHoldLock) })
	}
	_, ok := findMethod[LockHolder](step)
	return ok
}

func (w wrapper) Name() string { return w.step.Name() }

func (w wrapper) DisplayName() string { return getDisplayName(w.step) }

func (w wrapper) NodeName() string { return getNodeName(w.step) }

func (w wrapper) callMethod(ctx context.Context, s State, method StepFunc) (Decision, error) {
	if w.intercept == nil {
		return method(ctx, s)
	}
	return w.intercept(ctx, s, method)
}

func (w wrapper) Next(ctx context.Context, s State) (Decision, error) {
	return w.callMethod(ctx, s, w.step.Next)
}

func (w wrapper) Undo(ctx context.Context, s State) (Decision, error) {
	if undoer, ok := w.step.(Undoer); ok {
		return w.callMethod(ctx, s, undoer.Undo)
	}
	return Done("there is nothing to undo"), nil
}

func (w wrapper) Cleanup(ctx context.Context, s State) (Decision, error) {
	if cleaner, ok := w.step.(Cleaner); ok {
		return w.callMethod(ctx, s, cleaner.Cleanup)
	}
	return Done(""), nil
}

func (w wrapper) Preview(ctx context.Context, s State) ([]Action, error) {
	if previewer, ok := w.step.(Previewer); ok {
		return previewer.Preview(ctx, s)
	}
	return nil, nil
}

func (w wrapper) CheckLock(ctx context.Context, s State) error {
	if holder, ok := w.step.(LockHolder); ok {
		return holder.CheckLock(ctx, s)
	}
	return nil
}

func (w wrapper) Timeout() time.Duration {
	return cmp.Or(w.timeout, getOwnTimeout(w.step))
}
