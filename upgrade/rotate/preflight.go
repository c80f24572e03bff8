package rotate

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// newPreflightStep returns the step that rejects a run that cannot finish. Its name ties the journal to the phase.
func (r Rotation) newPreflightStep() upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: fmt.Sprintf(preflightStepFormat, r.Phase, joinCredentials(r.Credentials)), ObserveTimeout: convergeTimeout,
		Next: func(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
			for _, check := range []func(context.Context) error{r.checkTransitions, r.checkInventory, r.checkCredentials} {
				if err := check(ctx); err != nil {
					return upgrade.Decision{}, err
				}
			}
			return upgrade.Done("the inventory has every node, and the phase can run"), nil
		},
	})
}

// checkInventory rejects a Node that is not listed, because it would not receive the new credential.
func (r Rotation) checkInventory(ctx context.Context) error {
	client, err := r.Connect(ctx)
	if err != nil {
		return err
	}
	isListed := map[string]bool{}
	for _, m := range r.listMachines() {
		isListed[m.Name] = true
	}
	var unlisted []string
	_, err = kubeutil.ForEachNode(ctx, client, func(node *corev1.Node) {
		if !isListed[node.Name] {
			unlisted = append(unlisted, node.Name)
		}
	})
	if err != nil || len(unlisted) == 0 {
		return err
	}
	return upgrade.Invalidf(kubeadm.ReasonWrongInventory, "ControlPlanes and Workers must list every node, but lack %s",
		kubeutil.JoinNames(unlisted, maxListedNames))
}

// checkTransitions rejects a phase that cannot follow a credential's state, and a Start during another rotation.
func (r Rotation) checkTransitions(ctx context.Context) error {
	for _, credential := range r.Credentials {
		record, err := r.loadRecord(ctx, credential)
		if err == nil {
			err = checkTransition(credential, record.State, r.Phase)
		}
		if err != nil {
			return err
		}
	}
	if r.Phase != Start {
		return nil
	}
	for _, m := range r.ControlPlanes {
		names, err := rotationstate.ListOnHost(ctx, m.Host)
		others := slices.DeleteFunc(names, func(name string) bool { return slices.Contains(r.Credentials, Credential(name)) })
		if err := errors.Join(err, rotationstate.NewError(others)); err != nil {
			return err
		}
	}
	return nil
}

func checkTransition(credential Credential, state rotationstate.State, phase Phase) error {
	allowedPhases := map[rotationstate.State][]Phase{
		"":                       {Start},
		rotationstate.Starting:   {Start, Revert},
		rotationstate.Started:    {Start, Complete, Revert},
		rotationstate.Completing: {Complete},
		rotationstate.Reverting:  {Revert},
	}[state]
	switch {
	case slices.Contains(allowedPhases, phase):
		return nil
	case state == "":
		return upgrade.BadInput("Rotation.Phase is %s, but no rotation of %s is in progress", phase, credential)
	}
	return upgrade.Invalidf(upgrade.ReasonRotationInProgress, "Rotation.Phase is %s, but the rotation of %s is %s", phase, credential, state).
		WithHint(fmt.Sprintf("run the phase %s again until it succeeds", allowedPhases[0]))
}

func (r Rotation) checkCredentials(ctx context.Context) error {
	var errs []error
	for _, credential := range r.Credentials {
		record, err := r.loadRecord(ctx, credential)
		if p := findProcedure(credential); err == nil {
			err = p.check(ctx, r.restrictTo(p), credential, record.State == "")
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
