package kubeadm

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// defaultNodeStepTimeout is the timeout of a step in a [Pass] that has none of its own.
const defaultNodeStepTimeout = 10 * time.Minute

// Pass is one visit to each node. With the zero options, its steps may stop anything on a control-plane node: they run
// once the other nodes are healthy, the node is deregistered from the load balancer, and its etcd member is a follower.
// The node is registered again when the whole control plane is healthy.
//
// A failure undoes the steps on all visited nodes in reverse order, up to the latest point of no return.
type Pass struct {
	// Name prefixes the names of the pass's steps in the journal. It must be unique in a pipeline.
	Name string
	// ControlPlane and Worker return the steps for one node, which run as a branch of an [upgrade.Together]. They are
	// called repeatedly, and must return the same steps each time. If one is nil, those nodes are not visited.
	// A step without a timeout of its own has ten minutes.
	ControlPlane, Worker func(Machine) []upgrade.Step

	// Drain drains each node before its steps, and uncordons it after them, when it is Ready.
	Drain bool
	// KeepLeader omits the leadership transfer. Set it if the steps stop etcd only with [Rolling.RestartSteps], which
	// transfers the leadership itself, or not at all.
	KeepLeader bool
	// Online declares that the steps stop neither the apiserver nor etcd. The node then stays in the load balancer.
	// It implies KeepLeader.
	Online bool
	// Commit makes the end of each visit a point of no return, so that a failure undoes only the current visit.
	Commit bool

	// verifiesReadiness means that the steps themselves wait until the node is Ready.
	verifiesReadiness bool
	// resolve, if set, returns the pass that applies to a control-plane node. The node is skipped if that has no steps.
	resolve func(ctx context.Context, s upgrade.State, m Machine) (Pass, error)
}

// PassSteps returns the steps of one pass. They require [Rolling.Steps] earlier in their pipeline.
func (r Rolling) PassSteps(pass Pass) (steps []upgrade.Step) {
	if err := r.validatePass(pass); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	r.cache, r.readiness = new(observationCache), newReadinessCache(r.listMachines())
	if pass.Drain {
		steps = append(steps, r.newCheckDrainsStep(pass))
	}
	if pass.ControlPlane != nil || pass.resolve != nil {
		order := orderStep{rolling: r, name: addPrefix(pass.Name, orderStepName)}
		steps = append(steps, order)
		for index := range r.ControlPlanes {
			steps = append(steps, r.newSlotStep(pass, order, index))
		}
	}
	if pass.Worker != nil {
		for _, batch := range r.listBatches() {
			steps = append(steps, r.newBatchStep(pass, batch))
		}
	}
	return steps
}

func (r Rolling) validatePass(pass Pass) error {
	switch {
	case pass.Name == "":
		return upgrade.BadInput("Pass.Name is required")
	case pass.ControlPlane == nil && pass.Worker == nil && pass.resolve == nil:
		return upgrade.BadInput("Pass.ControlPlane or Pass.Worker is required in pass %q", pass.Name)
	case pass.Drain && r.Client == nil:
		return upgrade.BadInput("Rolling.Client is required, because pass %q drains the nodes", pass.Name)
	}
	return cmp.Or(r.Validate(), validateNodeSteps(r.ControlPlanes, pass.ControlPlane), validateNodeSteps(r.Workers, pass.Worker))
}

// validateNodeSteps reports an invalid step of any machine now, and not when the run reaches that machine.
func validateNodeSteps(machines []Machine, build func(Machine) []upgrade.Step) error {
	if build == nil {
		return nil
	}
	for _, m := range machines {
		// Without attempts, Cleanup validates the branch and calls no step.
		if _, err := (upgrade.Together{Lanes: [][]upgrade.Step{build(m)}}).Cleanup(context.Background(), upgrade.State{}); err != nil {
			return wrapWithName(m.Name, err)
		}
	}
	return nil
}

// newFinalSteps returns the gate and the commit after a visit to batch.
func (r Rolling) newFinalSteps(pass Pass, batch []Machine) []upgrade.Step {
	steps := r.newGateSteps(gateStepName+strings.Join(listNames(batch), ", "), batch)
	if !pass.Commit {
		return steps
	}
	return append(steps, steputil.NewStep(steputil.StepSpec{
		Name: commitStepName,
		Next: func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			if s.Returned(commitAction) {
				return upgrade.Done("finished"), nil
			}
			return upgrade.Do(upgrade.Action{
				ID: commitAction, Summary: "record the visit as finished", Repeatable: true, PointOfNoReturn: true,
			}), nil
		},
	}))
}

// newSlotStep returns the step that visits the control-plane node at index in the order.
func (r Rolling) newSlotStep(pass Pass, order orderStep, index int) upgrade.Step {
	name := addPrefix(pass.Name, formatSlotName(controlPlanePrefix, index, len(r.ControlPlanes)))
	return r.newVisitStep(name, func(ctx context.Context, s upgrade.State) ([]upgrade.Step, string, error) {
		machines, err := order.listMachines(ctx, s)
		if err != nil {
			return nil, "", err
		}
		m, pass := machines[index], pass
		if pass.resolve != nil {
			if pass, err = pass.resolve(ctx, s, m); err != nil || pass.ControlPlane == nil {
				return nil, m.Name, err
			}
		}
		var steps []upgrade.Step
		if pass.Drain {
			steps = append(steps, checkNodesStep{r, checkNodesStepName + m.Name, []Machine{m}})
		}
		steps = append(steps, r.wrapInDrain(pass, m, r.wrapInGuards(pass, m, pass.ControlPlane(m)))...)
		return append(steps, r.newFinalSteps(pass, []Machine{m})...), m.Name, nil
	})
}

// newBatchStep returns the step that visits the workers of batch concurrently.
func (r Rolling) newBatchStep(pass Pass, batch []Machine) upgrade.Step {
	names := strings.Join(listNames(batch), ", ")
	visit := r.newVisitStep(addPrefix(pass.Name, names), func(context.Context, upgrade.State) ([]upgrade.Step, string, error) {
		together := upgrade.Together{Title: workersStepName, TimeLimit: upgrade.NoTimeout, Concurrent: len(batch) > 1}
		for _, m := range batch {
			// Each node has its own Together, so that its steps' names need not differ from those of the other nodes.
			lane := addDefaultTimeouts(r.wrapInDrain(pass, m, pass.Worker(m)))
			together.Lanes = append(together.Lanes, []upgrade.Step{
				upgrade.Together{Title: m.Name, Node: m.Name, TimeLimit: upgrade.NoTimeout, Lanes: [][]upgrade.Step{lane}},
			})
		}
		steps := []upgrade.Step{checkNodesStep{r, checkNodesStepName + names, batch}, together}
		return append(steps, r.newFinalSteps(pass, batch)...), "", nil
	})
	if len(batch) > 1 {
		return visit
	}
	return withNodeName(visit, names)
}

// wrapInGuards puts the steps of a control-plane node between its deregistration and its registration.
func (r Rolling) wrapInGuards(pass Pass, m Machine, steps []upgrade.Step) []upgrade.Step {
	if len(r.ControlPlanes) == 1 || pass.Online { // Deregistering the only apiserver would disconnect its kubelet.
		r.TakeOut, r.PutBack = nil, nil
	}
	register := registerStep{r, Node{Host: m.Host, Name: m.Name}}
	before := []upgrade.Step{deregisterStep{r, register.node, register.Name()}}
	if !pass.Online && !pass.KeepLeader {
		before = append(before, steputil.NewStep(steputil.StepSpec{
			Name: guardStepName,
			Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
				return r.guardNodeStop(ctx, s, m.Name)
			},
		}))
	}
	verify := steputil.NewStep(steputil.StepSpec{
		Name: verifyStepName,
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			return upgrade.Done("the control plane is healthy"), r.checkControlPlane(ctx, s, "")
		},
	})
	return slices.Concat(before, steps, []upgrade.Step{verify, register})
}

func addDefaultTimeouts(steps []upgrade.Step) []upgrade.Step {
	steps = slices.Clone(steps)
	for i, step := range steps {
		if provider, ok := step.(upgrade.TimeoutProvider); !ok || provider.Timeout() == 0 {
			steps[i] = upgrade.WithTimeout(step, defaultNodeStepTimeout)
		}
	}
	return steps
}
