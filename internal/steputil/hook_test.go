package steputil_test

import (
	"cmp"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestNewHookAction_ClassifiesErrors(t *testing.T) {
	const reasonHookFailed, reasonLinkDown upgrade.Reason = "HookFailed", "LinkDown"
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	active := t.Context()
	fail, retry := steputil.HookPolicy{FailureReason: reasonHookFailed, Subject: "cp1"}, steputil.HookPolicy{}
	unclassified, invalid := errors.New("error"), upgrade.BadInput("error")
	notApplied := upgrade.Errorf(upgrade.Transient, reasonLinkDown, "error").Unapplied()
	for name, test := range map[string]struct {
		ctx            context.Context
		policy         steputil.HookPolicy
		err            error
		expectedClass  upgrade.Class
		expectedReason upgrade.Reason
	}{
		"unclassified":               {active, fail, unclassified, upgrade.Failed, reasonHookFailed},
		"invalid":                    {active, fail, invalid, upgrade.Failed, reasonHookFailed},
		"transient":                  {active, fail, notApplied, upgrade.Transient, reasonLinkDown},
		"unclassified, interrupted":  {canceled, fail, unclassified, upgrade.Transient, upgrade.ReasonUnclassified},
		"invalid, interrupted":       {canceled, fail, invalid, upgrade.Failed, upgrade.ReasonBadInput},
		"unclassified, retry policy": {active, retry, unclassified, upgrade.Transient, upgrade.ReasonUnclassified},
		"invalid, retry policy":      {active, retry, invalid, upgrade.Failed, upgrade.ReasonBadInput},
	} {
		action := steputil.NewHookAction(upgrade.Action{Run: func(context.Context) error { return test.err }}, test.policy)
		err := action.Run(test.ctx)
		actual := upgrade.AsError(err)
		if actual.Class != test.expectedClass || actual.Reason != test.expectedReason || actual.NotApplied || !errors.Is(err, test.err) {
			t.Errorf("%s: Run() = %#v, expected class %s and reason %s without NotApplied",
				name, *actual, test.expectedClass, test.expectedReason)
		}
	}
}

func TestNewHookAction_Defaults(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Minute} {
		action := upgrade.Action{Timeout: timeout, Run: func(context.Context) error { return nil }}
		action = steputil.NewHookAction(action, steputil.HookPolicy{FailureReason: "HookFailed"})
		if expected := cmp.Or(timeout, steputil.DefaultHookTimeout); action.Timeout != expected || !action.Repeatable {
			t.Errorf("Timeout = %v, Repeatable = %t, expected %v and true", action.Timeout, action.Repeatable, expected)
		}
		if err := action.Run(t.Context()); err != nil {
			t.Errorf("Run() = %v, expected nil", err)
		}
	}
}
