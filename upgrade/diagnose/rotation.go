package diagnose

import (
	"fmt"
	"maps"
	"slices"

	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/upgrade"
)

// checkRotations reports each credential that is in rotation. That is critical only for an upgrade.
func (o Observation) checkRotations() []fault {
	states := map[string]rotationstate.State{}
	for _, m := range o.machines {
		for _, credential := range m.rotations {
			states[credential] = ""
		}
	}
	for _, node := range o.nodes.Nodes {
		maps.Copy(states, rotationstate.ListOnNode(node))
	}
	var faults []fault
	for _, credential := range slices.Sorted(maps.Keys(states)) {
		f := upgrade.Finding{
			Severity: upgrade.Warning, Reason: upgrade.ReasonRotationInProgress, Subject: "rotation of " + credential,
			Message: "the rotation is in progress, and prevents an upgrade", Hint: "complete or revert the rotation",
		}
		if state := states[credential]; state != "" {
			f.Message = fmt.Sprintf("the rotation is in the state %q, and prevents an upgrade", state)
			if state != rotationstate.Started {
				f.Hint = "if no run is active, run the unfinished phase again"
			}
		}
		if o.upgrade.hasTarget() {
			f.Severity, f.Class = upgrade.Critical, upgrade.Invalid
		}
		faults = append(faults, newFault(LayerUpgrade, "", f))
	}
	return faults
}
