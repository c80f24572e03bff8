package diagnose

import (
	"context"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Preflight is a read-only step that is done when nothing blocks an upgrade. It fails
// on a permanent problem, such as a skipped minor or a removed flag, and waits while
// a component is unhealthy. Warnings do not block it.
type Preflight struct {
	Cluster Cluster
	Upgrade Upgrade
	// CheckTimeout is the [Options.Timeout] of each observation.
	CheckTimeout time.Duration
}

// Name implements [upgrade.Step].
func (p Preflight) Name() string { return preflightStepPrefix + p.Upgrade.To.String() }

// Next observes the cluster once. Its error lists the root causes and omits their symptoms.
func (p Preflight) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	if !p.Upgrade.hasTarget() {
		return upgrade.Decision{}, upgrade.BadInput("Preflight.Upgrade.To is required")
	}
	observation, err := Observe(ctx, p.Cluster, Options{Upgrade: p.Upgrade, Timeout: p.CheckTimeout})
	if err != nil {
		return upgrade.Decision{}, err
	}
	var rootCauses upgrade.Findings
	for _, f := range observation.Report().Findings {
		if f.CausedBy == 0 {
			rootCauses = append(rootCauses, f.Finding)
		}
	}
	return rootCauses.Decide()
}
