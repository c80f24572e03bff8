package kubeadm

import (
	"cmp"
	"context"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// The list of a pipeline's steps must be the same in every process, but a rollout learns only at run time which node
// holds a slot in the upgrade order, and whether a node needs a step at all. A deferred step therefore has a fixed name,
// and resolves the step to which it delegates in every call.

// stepResolver returns the step to delegate to, or nil if none is needed.
// A non-empty nodeName prefixes the step's messages and errors.
type stepResolver func(ctx context.Context, s upgrade.State) (step upgrade.Step, nodeName string, err error)

// stepMethod is a method expression such as upgrade.Step.Next.
type stepMethod[T any] func(T, context.Context, upgrade.State) (upgrade.Decision, error)

// newDeferredSpec returns the spec of a deferred step. It has the names and the timeout of template, with the prefixes
// of the hop and the given prefix. The step has neither Undo nor Cleanup, unless the caller sets them.
func (c Cluster) newDeferredSpec(prefix string, template upgrade.Step, resolve stepResolver) steputil.StepSpec {
	addPrefixes := func(name string) string { return addPrefix(c.hopPrefix(), addPrefix(prefix, name)) }
	spec := steputil.StepSpec{Name: addPrefixes(template.Name()), Next: resolve.callNext, Preview: resolve.callPreview}
	if namer, ok := template.(upgrade.DisplayNamer); ok {
		spec.DisplayName = addPrefixes(namer.DisplayName())
	}
	if namer, ok := template.(upgrade.NodeNamer); ok {
		spec.Node = namer.NodeName()
	}
	if provider, ok := template.(upgrade.TimeoutProvider); ok {
		spec.Timeout = provider.Timeout()
	}
	return spec
}

// newDeferredStep returns a deferred step without Undo and Cleanup.
func (c Cluster) newDeferredStep(prefix string, template upgrade.Step, resolve stepResolver) upgrade.Step {
	return steputil.NewStep(c.newDeferredSpec(prefix, template, resolve))
}

// newDeferredCleaner returns a deferred step that also delegates Cleanup.
func (c Cluster) newDeferredCleaner(prefix string, template upgrade.Step, resolve stepResolver) upgrade.Step {
	spec := c.newDeferredSpec(prefix, template, resolve)
	spec.Cleanup = resolve.callCleanup
	return steputil.NewStep(spec)
}

func (r stepResolver) callNext(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return callResolved(ctx, s, r, upgrade.Step.Next)
}

func (r stepResolver) callUndo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return callResolved(ctx, s, r, upgrade.Undoer.Undo)
}

func (r stepResolver) callCleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return callResolved(ctx, s, r, upgrade.Cleaner.Cleanup)
}

func (r stepResolver) callPreview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	step, nodeName, err := r(ctx, s)
	previewer, ok := step.(upgrade.Previewer)
	if err != nil || !ok {
		return nil, err
	}
	actions, err := previewer.Preview(ctx, s)
	for i := range actions {
		actions[i].Summary = addPrefix(nodeName, actions[i].Summary)
	}
	return actions, wrapWithName(nodeName, err)
}

// callResolved calls method on the resolved step. It returns Done if that step is nil or does not implement T.
func callResolved[T any](ctx context.Context, s upgrade.State, resolve stepResolver, method stepMethod[T]) (upgrade.Decision, error) {
	step, nodeName, err := resolve(ctx, s)
	if err != nil {
		return upgrade.Decision{}, wrapWithName(nodeName, err)
	}
	receiver, ok := step.(T)
	if !ok {
		decision := upgrade.Done("%s", addPrefix(nodeName, "not needed"))
		decision.Node = nodeName
		return decision, nil
	}
	decision, err := method(receiver, ctx, s)
	decision.Message, decision.Action.Summary = addPrefix(nodeName, decision.Message), addPrefix(nodeName, decision.Action.Summary)
	decision.Node = cmp.Or(decision.Node, nodeName)
	return decision, wrapWithName(nodeName, err)
}
