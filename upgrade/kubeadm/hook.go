package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// Hook is a function that the caller supplies for an operation on one machine. It must be idempotent, and a call times
// out after ten minutes. An error fails the step, unless its [upgrade.Class] requests a retry or the operator.
type Hook func(ctx context.Context, m Machine) error

// ShellOnNode returns a hook that runs script with sh on the node, with the node's name in the variable NODE.
// It returns nil for a blank script. The script's output is written to this process's standard error with credentials
// masked, and never to an error or the journal.
func ShellOnNode(script string) Hook {
	if strings.TrimSpace(script) == "" {
		return nil
	}
	return func(ctx context.Context, m Machine) error {
		command := host.Command{Path: "sh", Args: []string{"-ec", script}, Env: []string{"NODE=" + m.Name}}
		outputPrefix := fmt.Sprintf("%.80s", m.Name) // For a gate, Name lists a whole batch.
		return steputil.RunHook(ctx, m.Host, command, outputPrefix)
	}
}

// ShellHere is like [ShellOnNode], but runs script on the local machine.
func ShellHere(script string) Hook {
	hook := ShellOnNode(script)
	if hook == nil {
		return nil
	}
	return func(ctx context.Context, m Machine) error {
		return hook(ctx, Machine{Name: m.Name, Host: host.Local()})
	}
}

// ShellGate returns a [Cluster.Gate] that is closed until script succeeds on the local machine. NODE holds the names of
// the batch, separated by spaces. It returns nil for a blank script.
func ShellGate(script string) func(ctx context.Context, nodes []string) (upgrade.Findings, error) {
	hook := ShellHere(script)
	if hook == nil {
		return nil
	}
	return func(ctx context.Context, nodes []string) (upgrade.Findings, error) {
		err := hook(ctx, Machine{Name: strings.Join(nodes, " ")})
		if _, ok := errors.AsType[*host.ExitError](err); ok {
			err = upgrade.Errorf(upgrade.Blocked, ReasonGateShut, "%w", err)
		}
		return nil, err
	}
}

// newAction returns the action that calls the hook for m.
func (h Hook) newAction(m Machine, id, summary string) upgrade.Action {
	return steputil.NewHookAction(
		upgrade.Action{ID: id, Summary: summary, Run: func(ctx context.Context) error { return h(ctx, m) }},
		steputil.HookPolicy{FailureReason: ReasonHookFailed, Subject: "the hook to " + summary})
}
