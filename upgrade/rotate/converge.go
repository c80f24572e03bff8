package rotate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const (
	maxConcurrentMachines = 32
	// maxListedNames is the number of files or objects that a message names.
	maxListedNames = 10
	// maxConvergeAttempts ends a step whose changes another writer keeps reverting.
	maxConvergeAttempts = 20
	convergeTimeout     = 5 * time.Minute
)

// change is one difference between the observed and the desired state.
type change struct {
	// subject names what changes. It is stored in the journal.
	subject string
	apply   func(ctx context.Context) error
}

// newConvergeStep returns a step that applies the result of listChanges, in order, until that is empty. It has no Undo.
// The name is an imperative phrase. listChanges is not called in a plan, where the record may not exist yet.
func newConvergeStep(name string, listChanges func(ctx context.Context) ([]change, error)) upgrade.Step {
	next := func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		action := upgrade.Action{ID: convergeAction, Summary: name, Repeatable: true, PointOfNoReturn: true, Timeout: convergeTimeout}
		if s.Planning {
			return upgrade.Do(action), nil
		}
		changes, err := listChanges(ctx)
		if err != nil || len(changes) == 0 {
			return upgrade.Done("verified"), err
		}
		names := joinSubjects(changes)
		if last, _ := s.Attempt(convergeAction); last.Outcome == upgrade.OutcomeReturned && last.Count >= maxConvergeAttempts {
			return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, upgrade.ReasonStepFailed, "still unchanged after %d attempts: %s",
				last.Count, names).WithHint("stop any other process that writes these, then run again")
		}
		action.Summary = "update " + names
		action.Run = func(ctx context.Context) error { return steputil.WrapHookError(applyChanges(ctx, changes)) }
		return upgrade.Do(action), nil
	}
	return steputil.NewStep(steputil.StepSpec{Name: name, Next: next, AfterChange: true, ObserveTimeout: convergeTimeout})
}

// newCheckStep returns a step that calls check until it returns nil or an error that ends the run.
func newCheckStep(name string, check func(ctx context.Context) error) upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: name, ObserveTimeout: convergeTimeout,
		Next: func(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
			return upgrade.Done("verified"), check(ctx)
		},
	})
}

// newVerifyStep is like [newCheckStep] for the effect of earlier steps, so it does not call verify in a plan.
func newVerifyStep(name string, verify func(ctx context.Context) error) upgrade.Step {
	return upgrade.Wrap(newCheckStep(name, verify), func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
		if s.Planning {
			return upgrade.Wait(upgrade.ReasonProgressing, "depends on the earlier steps"), nil
		}
		decision, err := call(ctx, s)
		return decision, upgrade.AfterChange(err)
	})
}

// forEachMachine calls visit concurrently, and joins the errors, each prefixed with its machine's name.
func forEachMachine(machines []kubeadm.Machine, visit func(kubeadm.Machine) error) error {
	errs := make([]error, len(machines))
	var group errgroup.Group
	group.SetLimit(maxConcurrentMachines)
	for i, m := range machines {
		group.Go(func() error {
			if err := visit(m); err != nil {
				errs[i] = fmt.Errorf("%s: %w", m.Name, err)
			}
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(errs...))
}

// collectChanges calls listChanges concurrently. If any machine has changes, it returns one change that applies them,
// in order on each machine and concurrently across the machines.
func collectChanges(machines []kubeadm.Machine, listChanges func(kubeadm.Machine) ([]change, error)) ([]change, error) {
	var mu sync.Mutex
	var subjects []string
	byMachine := map[string][]change{}
	err := forEachMachine(machines, func(m kubeadm.Machine) error {
		changes, err := listChanges(m)
		mu.Lock()
		defer mu.Unlock()
		byMachine[m.Name] = changes
		if len(changes) > 0 {
			subjects = append(subjects, m.Name+" ("+joinSubjects(changes)+")")
		}
		return err
	})
	if err != nil || len(subjects) == 0 {
		return nil, err
	}
	return []change{{kubeutil.JoinNames(subjects, maxListedNames), func(ctx context.Context) error {
		return forEachMachine(machines, func(m kubeadm.Machine) error { return applyChanges(ctx, byMachine[m.Name]) })
	}}}, nil
}

func applyChanges(ctx context.Context, changes []change) error {
	for _, c := range changes {
		if err := c.apply(ctx); err != nil {
			return err
		}
	}
	return nil
}

func joinSubjects(changes []change) string {
	subjects := make([]string, len(changes))
	for i, c := range changes {
		subjects[i] = c.subject
	}
	slices.Sort(subjects)
	return kubeutil.JoinNames(slices.Compact(subjects), maxListedNames)
}
