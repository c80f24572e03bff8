package datastore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Gate is a step that completes when the store is healthy. It waits while a problem may be transient, such as an outage
// or a lock, and fails immediately on a permanent one, such as a wrong password or token. Warnings do not block it.
type Gate struct {
	Store   *Store
	Options HealthOptions
	// Label is appended to the step's name, to distinguish several gates in one pipeline. An example is "before cp2".
	Label string
	// AcceptRisks lists the reasons of findings to treat as warnings, such as [ReasonDenied] for an account that cannot
	// see the server's transactions. It has no effect while the kine table cannot be read.
	AcceptRisks []upgrade.Reason
	// TimeLimit is the step's timeout. The default is the pipeline's StepTimeout.
	TimeLimit time.Duration
}

// permanentReasons are the reasons on which a Gate fails instead of waiting.
var permanentReasons = []upgrade.Reason{
	ReasonTLS, ReasonCredentials, ReasonNoDatabase, ReasonNoTable, ReasonCorrupt, ReasonBootstrapMissing,
	ReasonTokenMismatch, ReasonRevisionWentBack, ReasonIDsRunningOut, ReasonIndexMissing, ReasonCollation, ReasonUnsupported,
}

// Name implements [upgrade.Step].
func (g Gate) Name() string { return strings.TrimSpace(fmt.Sprintf(gateNameFormat, g.Store, g.Label)) }

// Timeout implements [upgrade.TimeoutProvider].
func (g Gate) Timeout() time.Duration { return g.TimeLimit }

// Next implements [upgrade.Step].
func (g Gate) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	return g.checkHealth(ctx, "Gate", permanentReasons)
}

// WaitHealthy is a step that waits until the store is healthy, even for problems on which a [Gate] fails. Use it after
// starting kine, when the table may not exist yet. It has the fields of Gate.
type WaitHealthy Gate

// Name implements [upgrade.Step].
func (w WaitHealthy) Name() string {
	return strings.TrimSpace(fmt.Sprintf(waitHealthyNameFormat, w.Store, w.Label))
}

// Timeout implements [upgrade.TimeoutProvider].
func (w WaitHealthy) Timeout() time.Duration { return w.TimeLimit }

// Next implements [upgrade.Step].
func (w WaitHealthy) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	return Gate(w).checkHealth(ctx, "WaitHealthy", nil)
}

// checkHealth fails on a finding with one of fatalReasons. typeName qualifies the field names in validation errors.
func (g Gate) checkHealth(ctx context.Context, typeName string, fatalReasons []upgrade.Reason) (upgrade.Decision, error) {
	if err := errors.Join(g.Store.validate(typeName+".Store"), validateNonNegative(typeName+".TimeLimit", g.TimeLimit)); err != nil {
		return upgrade.Decision{}, err
	}
	health, err := ObserveHealth(ctx, g.Store, g.Options)
	if err != nil {
		return upgrade.Decision{}, err
	}
	findings, wasTableRead := health.Findings(), health.Revision > 0
	var blocking upgrade.Findings
	for i, finding := range findings {
		switch {
		case !finding.Severity.AtLeast(upgrade.Unknown):
		case slices.Contains(g.AcceptRisks, finding.Reason) && wasTableRead:
			findings[i].Severity = upgrade.Warning
		case slices.Contains(fatalReasons, finding.Reason) || finding.Reason == upgrade.ReasonBadInput:
			findings[i].Class = upgrade.Failed
			return upgrade.Decision{}, findings[i : i+1].Err()
		default:
			blocking = append(blocking, finding)
		}
	}
	if len(blocking) == 0 {
		return findings.Decide()
	}
	// A Wait message must be stable between polls, and a finding's Message contains ages and counters.
	return upgrade.Wait(blocking[0].Reason, "%s is not healthy; %s", g.Store, blocking[0].Hint), nil
}
