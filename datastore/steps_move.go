package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
)

// Move is a step that migrates a cluster's data from one store to another, between any two engines. It calls
// StopServers, backs up From and restores the backup into To. It never modifies From. The caller adds steps that point
// the servers at To and start them.
type Move struct {
	From, To *Store
	// Path is the backup file to write. It is kept after the move.
	Path string
	// StopServers, KinePollInterval and IdleTimeout have the same meaning as in [Restore].
	StopServers      func(context.Context) error
	KinePollInterval time.Duration
	IdleTimeout      time.Duration
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (m Move) Name() string { return fmt.Sprintf(moveNameFormat, m.From, m.To) }

// Timeout implements [upgrade.TimeoutProvider].
func (m Move) Timeout() time.Duration { return cmp.Or(m.TimeLimit, defaultStepTimeout) }

// Next implements [upgrade.Step].
func (m Move) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	err := errors.Join(m.From.validate("Move.From"), m.To.validate("Move.To"), validatePath("Move.Path", m.Path),
		validateLoadFields("Move", m.StopServers, m.TimeLimit, m.KinePollInterval, m.IdleTimeout))
	if err != nil {
		return upgrade.Decision{}, err
	}
	info, wasAttempted := findRunBackup(m.Path, s.RunID)
	description, err := m.To.findCompletedRestore(ctx, info, wasAttempted)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if description != "" {
		if err := m.checkSourceUnchanged(ctx, info, upgrade.NeedsOperator); err != nil {
			return upgrade.Decision{}, err
		}
		return upgrade.Done("%s", description), nil
	}
	if err := checkDestination(m.Path, BackupOptions{}, s.RunID); err != nil {
		return upgrade.Decision{}, err
	}
	err = m.From.withSession(ctx, AccessInspect, func(ctx context.Context, c *session) error {
		if _, err := c.queryRevision(ctx); err != nil {
			return err
		}
		return c.checkSessionsVisible(ctx)
	})
	if err != nil {
		return upgrade.Decision{}, err
	}
	load := func(ctx context.Context, stopServers contextFunc) error { return m.load(ctx, stopServers, s.RunID) }
	return loadAction{step: m, source: m.From, target: m.To, stopServers: m.StopServers, load: load}.propose(ctx, s)
}

func (m Move) load(ctx context.Context, stopServers contextFunc, runID string) error {
	if err := atomicfile.Prepare(m.Path); err != nil {
		return newFileError(m.Path, err)
	}
	// Before the outage starts, verify that every row is readable and that the target can store it.
	liveRows := newLiveRowSet(m.From.endpoint.Engine, m.To.endpoint.Engine)
	err := runSequentially(
		func() error { return m.From.scanRows(ctx, "checked", m.IdleTimeout, liveRows.addRow) },
		func() error { return liveRows.checkStorable(m.To) },
		func() error { return stopServers(ctx) },
		func() error { return m.From.checkUnused(ctx) },
	)
	if err != nil {
		return err
	}
	// Each attempt takes a new backup, because the servers may have run since the previous attempt.
	info, err := writeBackup(ctx, m.From, m.Path, BackupOptions{IdleTimeout: m.IdleTimeout}, runID)
	if err != nil {
		return err
	}
	_, err = restoreRequest{
		target: m.To, path: m.Path, expectedLastRowSHA256: info.LastRowSHA256,
		kinePollInterval: m.KinePollInterval, idleTimeout: m.IdleTimeout,
		beforeCommit: func(ctx context.Context) error { return m.checkSourceUnchanged(ctx, info, upgrade.Transient) },
	}.run(ctx)
	return err
}

// checkSourceUnchanged returns an error of the given class if the source's revision differs from the backup's. Before
// the commit a retry fixes that. After the commit the target is not empty, so an operator is needed.
func (m Move) checkSourceUnchanged(ctx context.Context, info BackupInfo, class upgrade.Class) error {
	revision, err := m.From.fetchRevision(ctx)
	if err != nil || revision == info.Revision {
		return err
	}
	return upgrade.Errorf(class, ReasonSourceChanged, "the source was modified after its backup at revision %d", info.Revision).
		On(m.From.String()).WithHint("a server is still writing to the source; stop it, drop the target's kine table and run again")
}
