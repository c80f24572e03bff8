package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// defaultCompactMinAge is the minimum age of the history that kine's own compaction retains.
const defaultCompactMinAge = 5 * time.Minute

// Compact is a step that does kine's compaction in short transactions, while kine runs. It cures
// [ReasonCompactionStalled] and [ReasonCompactionBehind]. It changes no live key, and has no undo.
//
// By default it compacts to the revision that the apiserver last requested, which every kine has long since delivered to
// its watchers. If the store has no recent request, it compacts the revisions that are older than MinAge.
type Compact struct {
	Store *Store
	// MinRetain is the number of recent revisions that are never compacted. The default is 1,000, as in kine.
	MinRetain int64
	// MinAge, if set, takes the place of the apiserver's request. Rows have no timestamp, so the step reads the revision and
	// then waits for this long. It must exceed the delay of every kine's watch. The default is 5 minutes.
	MinAge time.Duration
	// ReclaimSpace rebuilds the table afterwards, to return its unused space to the file system. That needs free space
	// for the remaining rows. It blocks writes on SQLite, and all queries on PostgreSQL.
	ReclaimSpace bool
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (c Compact) Name() string { return fmt.Sprintf(compactNameFormat, c.Store) }

// Timeout implements [upgrade.TimeoutProvider].
func (c Compact) Timeout() time.Duration { return cmp.Or(c.TimeLimit, defaultStepTimeout) }

// compactionPlan is the range of revisions to compact, and the delay that must precede it.
type compactionPlan struct {
	compactRevision, targetRevision int64
	delay                           time.Duration
}

// Next implements [upgrade.Step].
func (c Compact) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	actions, compactRevision, err := c.listActions(ctx, s)
	switch {
	case err != nil:
		return upgrade.Decision{}, err
	case len(actions) > 0:
		return upgrade.Do(actions[0]), nil
	default:
		return upgrade.Done("%s is compacted to revision %d", c.Store, compactRevision), nil
	}
}

// Preview implements [upgrade.Previewer].
func (c Compact) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	actions, _, err := c.listActions(ctx, s)
	return actions, err
}

func (c Compact) listActions(ctx context.Context, s upgrade.State) (actions []upgrade.Action, compactRevision int64, err error) {
	err = errors.Join(c.Store.validate("Compact.Store"), validateNonNegative("Compact.MinRetain", c.MinRetain),
		validateNonNegative("Compact.MinAge", c.MinAge), validateNonNegative("Compact.TimeLimit", c.TimeLimit))
	if err != nil {
		return nil, 0, err
	}
	plan, err := c.fetchPlan(ctx)
	if err != nil {
		return nil, 0, err
	}
	// The first target is kept, because the writes of a running cluster would move it forever.
	attempt, _ := s.Attempt(compactActionID)
	if firstTarget, err := strconv.ParseInt(attempt.Memo[compactTargetMemoKey], 10, 64); err == nil {
		plan.targetRevision = min(plan.targetRevision, firstTarget)
	}
	if _, hasReclaimStarted := s.Attempt(reclaimActionID); plan.compactRevision < plan.targetRevision && !hasReclaimStarted {
		actions = append(actions, upgrade.Action{
			ID: compactActionID, Repeatable: true, Timeout: c.Timeout(),
			Summary: fmt.Sprintf("compact from revision %d to %d", plan.compactRevision, plan.targetRevision),
			Memo:    map[string]string{compactTargetMemoKey: strconv.FormatInt(plan.targetRevision, 10)},
			Run:     func(ctx context.Context) error { return c.compact(ctx, plan) },
		})
	}
	if c.ReclaimSpace && !s.Returned(reclaimActionID) {
		actions = append(actions, c.newReclaimAction())
	}
	return actions, plan.compactRevision, nil
}

func (c Compact) fetchPlan(ctx context.Context) (plan compactionPlan, err error) {
	err = c.Store.withSession(ctx, AccessInspect, func(ctx context.Context, s *session) error {
		revision, err := s.queryRevision(ctx)
		if err != nil {
			return err
		}
		if plan.compactRevision, err = s.queryCompactRevision(ctx); err != nil {
			return err
		}
		// The apiserver writes one row in each interval, and requests the revision of its previous row.
		var requestID, requestedRevision int64
		err = s.queryRow(ctx, `SELECT id, COALESCE(prev_revision, 0) FROM kine
			WHERE id = (SELECT MAX(id) FROM kine WHERE name = '`+compactRequestKey+`')`, &requestID, &requestedRevision)
		plan.targetRevision = revision - cmp.Or(c.MinRetain, defaultCompactMinRetain)
		// An apiserver that no longer requests compactions has left its last request far behind.
		hasRecentRequest := requestedRevision > 0 && revision-requestID <= defaultMaxCompactionLag
		if hasRecentRequest && c.MinAge == 0 {
			plan.targetRevision = min(plan.targetRevision, requestedRevision)
		} else {
			plan.delay = cmp.Or(c.MinAge, defaultCompactMinAge)
		}
		return ignoreNoRows(err)
	})
	return plan, err
}

func (c Compact) compact(ctx context.Context, plan compactionPlan) error {
	if plan.delay > 0 {
		upgrade.Progress(ctx, "waiting %s, the minimum age, for every kine to read past revision %d",
			plan.delay, plan.targetRevision)
		if err := syncutil.Sleep(ctx, plan.delay); err != nil {
			return err
		}
	}
	return c.Store.withWriteSession(ctx, func(ctx context.Context, s *session) error {
		return s.compactTo(ctx, plan.targetRevision)
	})
}

func (c Compact) newReclaimAction() upgrade.Action {
	return upgrade.Action{
		ID: reclaimActionID, Summary: "rebuild the table", Repeatable: true, Timeout: c.Timeout(),
		Outage: c.Store.dialect.hints().rebuildOutage,
		Run:    func(ctx context.Context) error { return c.Store.withWriteSession(ctx, c.Store.dialect.reclaimSpace) },
	}
}
