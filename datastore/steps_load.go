package datastore

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// loadAction is the single action of Restore and Move, which stops the servers and loads the target.
type loadAction struct {
	step interface {
		upgrade.Step
		upgrade.TimeoutProvider
	}
	// source is nil for a Restore.
	source, target *Store
	stopServers    contextFunc
	// load must call its stopServers argument after its own checks and before it modifies target.
	load func(ctx context.Context, stopServers contextFunc) error
}

// propose checks the action's preconditions and returns the decision to run it.
func (a loadAction) propose(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	// If a client remained connected after StopServers, wait for it to disconnect instead of calling the hook repeatedly.
	if attempt, _ := s.Attempt(loadActionID); attempt.Err != nil && attempt.Err.Reason == ReasonInUse {
		checkSessions := func(ctx context.Context, c *session) error { return c.checkNoOtherSession(ctx) }
		for _, store := range []*Store{a.target, a.source} {
			if store == nil {
				continue
			}
			err := cmp.Or(store.checkRemovedSQLiteFileNotOpen(ctx), store.withSession(ctx, AccessInspect, checkSessions))
			if errors.Is(err, ReasonInUse) {
				return upgrade.Decision{}, err
			}
		}
	}
	if err := a.target.checkRestorePrivileges(ctx); err != nil {
		return upgrade.Decision{}, err
	}
	return upgrade.Do(upgrade.Action{
		ID: loadActionID, Summary: "stop the servers and " + a.step.Name(), Repeatable: true, Timeout: a.step.Timeout(),
		Outage: "the Kubernetes API, until the servers are started again", Run: a.run,
	}), nil
}

func (a loadAction) run(ctx context.Context) error {
	var wasHookCalled bool
	err := a.load(ctx, func(ctx context.Context) error {
		if err := a.target.checkSQLiteWritable(ctx); err != nil {
			return err
		}
		wasHookCalled = true
		upgrade.Progress(ctx, "stopping the servers")
		return steputil.ClassifyHookError(ctx, a.stopServers(ctx), upgrade.ReasonStepFailed, "stopping the servers")
	})
	if err == nil {
		return nil
	}
	e := *upgrade.AsError(err)
	switch {
	case e.Reason == ReasonNotEmpty:
		// An earlier attempt may have committed late. The step's Next determines whether the data is this run's.
		e.Class = upgrade.Transient
	case !wasHookCalled || !e.NotApplied:
		return err
	}
	// Stopping the servers is an effect of the action, even if the database is unchanged.
	e.NotApplied = e.NotApplied && !wasHookCalled
	return &e
}

// validateLoadFields validates the fields that Restore and Move share. typeName qualifies the field names.
func validateLoadFields(typeName string, stopServers contextFunc, timeLimit, kinePollInterval, idleTimeout time.Duration) error {
	if stopServers == nil {
		return upgrade.BadInput("%s.StopServers is required: no apiserver may keep running across a restore", typeName)
	}
	return errors.Join(
		validateNonNegative(typeName+".TimeLimit", timeLimit),
		validateNonNegative(typeName+".KinePollInterval", kinePollInterval),
		validateNonNegative(typeName+".IdleTimeout", idleTimeout),
	)
}
