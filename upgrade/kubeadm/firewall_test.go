package kubeadm

import (
	"context"
	"os/exec"
	"testing"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// noProgramsHost is a machine on which no program is installed.
type noProgramsHost struct{ host.Host }

func (noProgramsHost) Run(context.Context, host.Command) ([]byte, error) {
	return nil, exec.ErrNotFound
}

func TestNode_RejectConnectionsWarnsOnceWithoutNft(t *testing.T) {
	n := Node{Host: noProgramsHost{}}
	step := steputil.NewStep(steputil.StepSpec{Name: "firewall", Next: func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
		if decision := n.rejectConnections(s, "[2001:db8::1]:6443"); !decision.IsDone() {
			return decision, nil
		}
		return n.acceptConnections(s), nil
	}})
	warningCount := 0
	err := upgrade.Pipeline{Steps: []upgrade.Step{step}, OnEvent: func(e upgrade.Event) {
		if e.Reason == ReasonFirewallFailed {
			warningCount++
		}
	}}.Run(t.Context())
	if err != nil || warningCount != 1 {
		t.Errorf("got error %v and %d warnings, expected success and 1 warning", err, warningCount)
	}
}
