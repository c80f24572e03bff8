package kubeadm

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// inspectionTimeout bounds one call of a step that inspects all control-plane nodes, possibly for every hop.
const inspectionTimeout = 3 * time.Minute

// newRenderStep returns the deferred [Render] of c.ControlPlanes[index].
func (c Cluster) newRenderStep(index int, allHops []Cluster) upgrade.Step {
	build := func(n Node) upgrade.Step { return Render{n} }
	return c.newInspectingStep(index, allHops, inspectForUpgrade, build)
}

// newInspectingStep returns a deferred step for c.ControlPlanes[index] that needs an inspection of that node.
//
// Before it delegates, it inspects that node and all later ones concurrently. The first such step therefore rejects the
// problems of all nodes before any change, and the others find their inspections in the cache. If an entry is missing
// or has expired, as after a resume or between slow ticks, the node is inspected again.
func (c Cluster) newInspectingStep(index int, allHops []Cluster, mode inspectionMode, build func(Node) upgrade.Step) upgrade.Step {
	template := build(c.newNode(c.ControlPlanes[index]))
	spec := c.newDeferredSpec("", template, func(ctx context.Context, s upgrade.State) (upgrade.Step, string, error) {
		nodes, err := c.listOrderedNodes(ctx, s)
		if len(nodes) == 0 {
			return nil, "", err
		}
		var pending []Node
		for _, m := range c.ControlPlanes[index:] {
			pending = append(pending, findNode(nodes, m.Name))
		}
		// In a plan, the preflight has inspected all nodes. A step that has begun needs only its own node.
		if !s.Planning && len(s.Attempts) == 0 {
			_, errs := inspectNodes(ctx, s, pending, mode)
			err = addEditsOfOtherHops(ctx, s, allHops, errors.Join(errs...))
		}
		return build(pending[0]), "", err
	})
	spec.ObserveTimeout = inspectionTimeout
	return steputil.NewStep(spec)
}

// inspectNodes inspects nodes concurrently. It returns the plan and the error of each, prefixed with the node's name.
func inspectNodes(ctx context.Context, s upgrade.State, nodes []Node, mode inspectionMode) ([]nodePlan, []error) {
	plans, errs := make([]nodePlan, len(nodes)), make([]error, len(nodes))
	var group sync.WaitGroup
	for i, n := range nodes {
		group.Go(func() {
			plan, err := n.inspectCached(ctx, s, mode)
			plans[i], errs[i] = plan, wrapWithName(n.Name, err)
		})
	}
	group.Wait()
	return plans, errs
}

// addEditsOfOtherHops extends an error that rejects an edit in one hop to the edits of all hops, so that the operator
// can resolve them at once. It returns any other error unchanged.
func addEditsOfOtherHops(ctx context.Context, s upgrade.State, allHops []Cluster, err error) error {
	if len(allHops) == 1 || !errors.Is(err, ReasonLocalEdit) {
		return err
	}
	if hops, hopsErr := skipPassedHops(ctx, allHops); hopsErr == nil {
		if extended := inspectHops(ctx, s, hops); errors.Is(extended, ReasonLocalEdit) && ctx.Err() == nil {
			return extended
		}
	}
	return err
}

// inspectHops returns the errors of all control-plane nodes in the first hop that has any. If they include a rejected
// edit, it adds the edits that only later hops reject, because only those hops replace the edited pod.
func inspectHops(ctx context.Context, s upgrade.State, hops []Cluster) (err error) {
	reported := sets.New[string]()
	for _, hop := range hops {
		hasEarlierError := err != nil
		if hasEarlierError && !errors.Is(err, ReasonLocalEdit) {
			break
		}
		nodes, orderErr := hop.listOrderedNodes(ctx, s)
		plans, errs := inspectNodes(ctx, s, nodes, inspectInAdvance)
		for i, n := range nodes {
			var unreported []edit
			for _, e := range plans[i].edits {
				if name := addPrefix(n.Name, e.name()); e.disposition == editRejected && !reported.Has(name) {
					reported.Insert(name)
					unreported = append(unreported, e)
				}
			}
			if hasEarlierError {
				errs[i] = wrapWithName(n.Name, reportEdits(unreported).Err())
			}
		}
		err = errors.Join(err, orderErr, errors.Join(errs...))
	}
	return err
}

// newCheckAheadSteps returns steps that run before the first change of the run, and detect what would fail in this hop.
func (c Cluster) newCheckAheadSteps(allHops []Cluster) (steps []upgrade.Step) {
	build := func(n Node) upgrade.Step { return checkAheadStep{n} }
	for index := range c.ControlPlanes {
		steps = append(steps, c.newInspectingStep(index, allHops, inspectInAdvance, build))
	}
	return steps
}

// checkAheadStep renders the manifests of a later hop, pulls its images, and checks that its binaries accept them.
type checkAheadStep struct{ node Node }

func (a checkAheadStep) Name() string         { return a.node.formatStepName(checkAheadStepName) }
func (checkAheadStep) Timeout() time.Duration { return PullImages{}.Timeout() }

func (a checkAheadStep) Next(ctx context.Context, s upgrade.State) (decision upgrade.Decision, err error) {
	plan, err := a.node.inspectCached(ctx, s, inspectInAdvance)
	if err == nil {
		decision, err = a.node.pullImages(ctx, s, plan)
	}
	return decision, wrapWithName(a.node.Name, err)
}
