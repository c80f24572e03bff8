package kubeadm

import (
	"context"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestVisitStep_EventsNameTheResolvedNode(t *testing.T) {
	visit := Rolling{}.newVisitStep("visit", func(context.Context, upgrade.State) ([]upgrade.Step, string, error) {
		return []upgrade.Step{upgrade.Func("own step", func(context.Context) error { return nil })}, "cp2", nil
	})
	var events []string
	testutil.NoError(t, upgrade.Pipeline{Steps: []upgrade.Step{visit}, OnEvent: func(e upgrade.Event) {
		events = append(events, string(e.Kind)+" "+e.Node)
	}}.Run(t.Context()))
	testutil.ExpectEqual(t, "events", []string{"acting cp2", "done cp2"}, events)
}

func TestNode_EveryStepNamesTheNode(t *testing.T) {
	for _, step := range (Node{Name: "cp1"}).Steps() {
		if namer, ok := step.(upgrade.NodeNamer); !ok || namer.NodeName() != "cp1" {
			t.Errorf("step %q does not name node cp1", step.Name())
		}
	}
}
