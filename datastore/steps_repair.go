package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// RepairSchema is a step that fixes 32-bit revisions, a wrong collation or type of the keys, a sequence that is behind, and
// missing indexes. It changes no object, and has no undo. Kine may keep running, but its queries wait while the table is
// rewritten, and on SQLite its writes wait while an index is built. The account must own the table.
type RepairSchema struct {
	Store *Store
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (r RepairSchema) Name() string { return fmt.Sprintf(repairNameFormat, r.Store) }

// Timeout implements [upgrade.TimeoutProvider].
func (r RepairSchema) Timeout() time.Duration { return cmp.Or(r.TimeLimit, defaultStepTimeout) }

// Next implements [upgrade.Step].
func (r RepairSchema) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	actions, err := r.Preview(ctx, s)
	switch {
	case err != nil:
		return upgrade.Decision{}, err
	case len(actions) == 0:
		return upgrade.Done("%s needs no schema repair", r.Store), nil
	case s.Returned(actions[0].ID):
		return upgrade.Decision{}, r.Store.newError(ReasonQueryFailed, fmt.Errorf("the statements to %s had no effect", actions[0].Summary))
	default:
		return upgrade.Do(actions[0]), nil
	}
}

// Preview implements [upgrade.Previewer].
func (r RepairSchema) Preview(ctx context.Context, _ upgrade.State) (actions []upgrade.Action, err error) {
	if err := errors.Join(r.Store.validate("RepairSchema.Store"), validateNonNegative("RepairSchema.TimeLimit", r.TimeLimit)); err != nil {
		return nil, err
	}
	health, err := r.Store.observeSchema(ctx)
	if err != nil {
		return nil, err
	}
	appendAction := func(id, summary, outage string, run func(context.Context, *session) error) {
		actions = append(actions, upgrade.Action{
			ID: id, Summary: summary, Repeatable: true, Timeout: r.Timeout(), Outage: outage,
			Run: func(ctx context.Context) error { return r.Store.withWriteSession(ctx, run) },
		})
	}
	dialect := r.Store.dialect
	if statements := dialect.buildColumnRepair(health); len(statements) > 0 {
		outage := "the Kubernetes API, while the table is locked"
		if health.IntegerNames { // SQLite's only column repair does not rewrite the table.
			outage = ""
		}
		appendAction(repairColumnsActionID, describeColumnRepair(health), outage,
			func(ctx context.Context, c *session) error { return c.exec(ctx, statements...) })
	}
	for _, index := range dialect.listIndexes() {
		if slices.Contains(health.MissingIndexes, index.name) {
			appendAction(repairIndexActionPrefix+index.name, "create the index "+index.name, dialect.hints().indexOutage,
				func(ctx context.Context, c *session) error { return c.createMissingIndex(ctx, index) })
		}
	}
	return actions, nil
}

func describeColumnRepair(health Health) string {
	var changes []string
	if len(health.IDs.Narrow) > 0 {
		changes = append(changes, "widen "+strings.Join(health.IDs.Narrow, ", ")+" to 64 bits")
	}
	if health.WrongCollation != "" {
		changes = append(changes, "sort kine.name by bytes")
	}
	if health.IntegerNames {
		changes = append(changes, "change the type of kine.name to TEXT")
	}
	if health.isSequenceBehind() {
		changes = append(changes, "advance the sequence")
	}
	return strings.Join(changes, "; ")
}

// observeSchema runs the probes of a health check that concern the table. Unlike a check, it fails if one of them does.
func (s *Store) observeSchema(ctx context.Context) (Health, error) {
	o := new(observer)
	err := s.withSession(ctx, AccessInspect, func(ctx context.Context, c *session) error {
		o.session = c
		for _, p := range append([]probe{{run: o.probeTable}}, s.dialect.listTableProbes(o)...) {
			if err := p.run(ctx); err != nil {
				return err
			}
		}
		return nil
	})
	return o.Health, err
}

func (c *session) createMissingIndex(ctx context.Context, missing index) error {
	err := c.dialect.replaceIndex(ctx, c, missing)
	if isUniqueViolation(err) {
		return c.newError(ReasonIndexMissing, err).
			WithHint("conflicting writes have already succeeded; take a backup and restore it, which keeps each key's latest row")
	}
	return err
}

func isUniqueViolation(err error) bool {
	return err != nil && containsAny(err.Error(), "UNIQUE constraint failed", "SQLSTATE 23505", "Error 1062")
}
