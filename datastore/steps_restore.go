package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Restore is a step that verifies a backup, calls StopServers, and restores as [RestoreBackup] does. It does not call
// StopServers if the file is corrupt, the store contains a cluster, the account lacks a privilege or the engine cannot
// store a key. The caller adds a step that starts the servers again.
type Restore struct {
	Store *Store
	// Backup is the path of the file to restore.
	Backup string
	// StopServers must return only after every kine and apiserver of the cluster has stopped. It is required, and must
	// be idempotent because it is called before each attempt.
	StopServers func(context.Context) error
	// MinRevision is a lower bound for the restored revision. Set it above every revision that a client has seen if
	// this machine's clock, or the clock of the backup or of an earlier restore, is wrong.
	MinRevision int64
	// KinePollInterval is kine's --datastore-poll-interval. The restore waits about twice that long for a running kine
	// to reconnect. The default and minimum is 1 second.
	KinePollInterval time.Duration
	// IdleTimeout is how long the server may be unresponsive before an attempt is canceled. The default is 1 minute.
	IdleTimeout time.Duration
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (r Restore) Name() string { return fmt.Sprintf(restoreNameFormat, r.Backup, r.Store) }

// Timeout implements [upgrade.TimeoutProvider].
func (r Restore) Timeout() time.Duration { return cmp.Or(r.TimeLimit, defaultStepTimeout) }

func (r Restore) validate() error {
	return errors.Join(r.Store.validate("Restore.Store"), validatePath("Restore.Backup", r.Backup),
		validateRevision("Restore.MinRevision", r.MinRevision),
		validateLoadFields("Restore", r.StopServers, r.TimeLimit, r.KinePollInterval, r.IdleTimeout))
}

// Next implements [upgrade.Step].
func (r Restore) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := r.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	info, err := readBackupInfo(r.Backup)
	if err != nil {
		return upgrade.Decision{}, err
	}
	// An attempt exists only if this run has found the store empty, so an earlier restore is not taken for this run's.
	_, wasAttempted := s.Attempt(loadActionID)
	if description, err := r.Store.findCompletedRestore(ctx, info, wasAttempted); err != nil {
		return upgrade.Decision{}, err
	} else if description != "" {
		return upgrade.Done("%s", description), nil
	}
	if _, err := computeBumpedRevision(info, time.Now(), r.MinRevision); err != nil {
		return upgrade.Decision{}, err
	}
	return loadAction{step: r, target: r.Store, stopServers: r.StopServers, load: r.load}.propose(ctx, s)
}

func (r Restore) load(ctx context.Context, stopServers contextFunc) error {
	_, err := restoreRequest{
		target: r.Store, path: r.Backup, afterVerify: stopServers,
		minRevision: r.MinRevision, kinePollInterval: r.KinePollInterval, idleTimeout: r.IdleTimeout,
	}.run(ctx)
	return err
}
