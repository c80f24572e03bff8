package steputil

import (
	"cmp"
	"context"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// DefaultHookTimeout bounds one call of a user's hook.
const DefaultHookTimeout = 10 * time.Minute

// HookPolicy determines how the error of a hook is classified. With the zero value, an error without a class is retried.
type HookPolicy struct {
	// FailureReason, if set, makes an error without a class fail the step with this reason. See [ClassifyHookError].
	FailureReason upgrade.Reason
	// Subject is the subject of that failure.
	Subject string
}

// NewHookAction completes an action whose Run calls a user's hook. It marks the action as repeatable, because hooks
// must be idempotent, defaults its Timeout to [DefaultHookTimeout], and classifies the hook's error by policy.
func NewHookAction(action upgrade.Action, policy HookPolicy) upgrade.Action {
	hook := action.Run
	action.Repeatable, action.Timeout = true, cmp.Or(action.Timeout, DefaultHookTimeout)
	action.Run = func(ctx context.Context) error {
		if policy.FailureReason == "" {
			return WrapHookError(hook(ctx))
		}
		return ClassifyHookError(ctx, hook(ctx), policy.FailureReason, policy.Subject)
	}
	return action
}

// WrapHookError converts a hook's error into the error of an action that may have changed something: it clears
// NotApplied, and applies [upgrade.AfterChange] and [RemoveHookOutput]. A hook can return the error of the last of
// several calls, and NotApplied then describes only that call.
func WrapHookError(err error) error {
	err = RemoveHookOutput(err)
	if classified := upgrade.AsError(err); classified != nil && classified.NotApplied {
		err = &upgrade.Error{Class: classified.Class, Reason: classified.Reason, Hint: classified.Hint, Cause: err}
	}
	return upgrade.AfterChange(err)
}

// ClassifyHookError is like [WrapHookError], but converts an error that is [upgrade.Invalid] or has no class into an
// [upgrade.Failed] error with reason and subject. It does not if ctx has ended, because an interrupted hook is retried.
func ClassifyHookError(ctx context.Context, err error, reason upgrade.Reason, subject string) error {
	err = RemoveHookOutput(err)
	classified := upgrade.AsError(err)
	if err == nil || ctx.Err() != nil || classified.Reason != upgrade.ReasonUnclassified && classified.Class != upgrade.Invalid {
		return WrapHookError(err)
	}
	return upgrade.Errorf(upgrade.Failed, reason, "%w", err).On(subject).
		WithHint(cmp.Or(classified.Hint, "fix the cause of the hook's error, and run again"))
}
