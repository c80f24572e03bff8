package upgrade

import (
	"context"
	"slices"
	"time"
)

// Func returns a step that calls fn once, with a timeout of ten minutes. The step observes nothing and relies on the
// result of fn: nil means done, a [Transient] or [Blocked] error means that fn is called again, and an error without a
// class fails the run. If the runner is killed during the call, the resumed run stops with [ReasonOutcomeUnknown].
func Func(name string, fn func(ctx context.Context) error) Step { return funcStep{name, fn} }

type funcStep struct {
	name string
	fn   func(context.Context) error
}

func (f funcStep) Name() string { return f.name }

func (f funcStep) Next(_ context.Context, s State) (Decision, error) {
	if f.fn == nil {
		return Decision{}, BadInput("Func(%q): fn is nil", f.name)
	}
	if s.Returned(funcActionID) {
		return Done(""), nil
	}
	return Do(Action{ID: funcActionID, Summary: f.name, Timeout: defaultStepTimeout, Run: f.callFunc}), nil
}

func (f funcStep) callFunc(ctx context.Context) error {
	err := f.fn(ctx)
	switch e := findDecidingError(err); {
	case err == nil:
		return nil
	case e == nil:
		return &Error{Class: Failed, Reason: ReasonStepFailed, Cause: err}
	case e.Class.isRetryable() && ctx.Err() == nil: // The action is not repeatable, so a retry requires NotApplied.
		return flattenError(err).Unapplied()
	default:
		return err
	}
}

// Gate returns a step that changes nothing, and is done once check returns healthy findings. Until then it waits or
// fails, according to the findings' classes. Warnings do not block it, and are listed in its [EventDone].
func Gate(name string, check func(ctx context.Context) (Findings, error)) Step {
	return gateStep{name, check}
}

type gateStep struct {
	name  string
	check func(context.Context) (Findings, error)
}

func (g gateStep) Name() string { return g.name }

func (g gateStep) Next(ctx context.Context, _ State) (Decision, error) {
	if g.check == nil {
		return Decision{}, BadInput("Gate(%q): check is nil", g.name)
	}
	findings, err := g.check(ctx)
	if err != nil {
		return Decision{}, err
	}
	return findings.Decide()
}

// Approval returns a step that waits with [ReasonApprovalRequired], without a timeout, until [Approve] is called with
// the pipeline's journal and name. Inside a [Together], the timeout of the Together still applies.
func Approval(name string) Step { return approvalStep(name) }

type approvalStep string

func (a approvalStep) Name() string         { return string(a) }
func (approvalStep) Timeout() time.Duration { return NoTimeout }

func (a approvalStep) Next(_ context.Context, s State) (Decision, error) {
	if slices.Contains(s.approved, a.Name()) {
		return Done("approved"), nil
	}
	decision := Wait(ReasonApprovalRequired, "%q needs the operator's approval", a.Name())
	decision.approvals = []string{a.Name()}
	return decision, nil
}

// Reject returns a step that carries a validation error, for a function that returns steps and no error. Every method
// of a [Pipeline] that contains the step returns err, and neither reads nor writes the journal.
// If err has no [Class], it is wrapped with [BadInput].
func Reject(err error) Step {
	if findDecidingError(err) == nil {
		err = BadInput("%w", err)
	}
	return rejectStep{err}
}

type rejectStep struct{ err error }

func (rejectStep) Name() string { return "invalid input" }

func (r rejectStep) Next(context.Context, State) (Decision, error) { return Decision{}, r.err }
