package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Import is a step like [Restore] for the keys of another kind of store. Package migrate uses it for etcd. It first
// compresses the keys into an unlinked file in [os.TempDir], and checks them before it calls StopServers.
type Import struct {
	Store *Store
	// Source names the origin of the keys in the step's name.
	Source string
	// ReadKeys is called once for each attempt, and for a plan.
	ReadKeys KeyReader
	// StopServers, MinRevision and KinePollInterval have the same meaning as in [Restore].
	StopServers      func(context.Context) error
	MinRevision      int64
	KinePollInterval time.Duration
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (i Import) Name() string { return fmt.Sprintf(importNameFormat, i.Source, i.Store) }

// Timeout implements [upgrade.TimeoutProvider].
func (i Import) Timeout() time.Duration { return cmp.Or(i.TimeLimit, defaultStepTimeout) }

// ObserveTimeout implements [upgrade.SlowObserver], because Preview reads every key.
func (i Import) ObserveTimeout() time.Duration { return i.Timeout() }

func (i Import) validate() error {
	if i.ReadKeys == nil {
		return upgrade.BadInput("Import.ReadKeys is required")
	}
	return errors.Join(i.Store.validate("Import.Store"), validateRevision("Import.MinRevision", i.MinRevision),
		validateLoadFields("Import", i.StopServers, i.TimeLimit, i.KinePollInterval, 0))
}

// Next implements [upgrade.Step].
func (i Import) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := i.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	_, wasAttempted := s.Attempt(loadActionID)
	description, err := i.Store.findCompletedLoad(ctx, wasAttempted, func(ctx context.Context, c *session) (string, error) {
		revision, marker, err := c.queryRestoreMarker(ctx)
		if marker != importMarkerPrefix+s.RunID {
			return "", err
		}
		return fmt.Sprintf("%s contains the keys of %s; bumped to revision %d", i.Store, i.Source, revision), nil
	})
	if err != nil {
		return upgrade.Decision{}, err
	}
	if description != "" {
		return upgrade.Done("%s", description), nil
	}
	load := func(ctx context.Context, stopServers contextFunc) error {
		request := i.newRequest(ctx)
		request.marker, request.afterVerify = importMarkerPrefix+s.RunID, stopServers
		_, err := request.run(ctx)
		return err
	}
	return loadAction{step: i, target: i.Store, stopServers: i.StopServers, load: load}.propose(ctx, s)
}

// Preview implements [upgrade.Previewer]. It reads every key, to check that the engine can store it.
func (i Import) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	decision, err := i.Next(ctx, s)
	if err != nil || decision.IsDone() {
		return nil, err
	}
	if err := i.newRequest(ctx).checkBackup(ctx); err != nil {
		return nil, err
	}
	return []upgrade.Action{decision.Action}, nil
}

func (i Import) newRequest(ctx context.Context) restoreRequest {
	return restoreRequest{
		target: i.Store, minRevision: i.MinRevision, kinePollInterval: i.KinePollInterval,
		writeInput: func(output io.Writer) error { return encodeKeys(ctx, output, i.ReadKeys) },
	}
}
