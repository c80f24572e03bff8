package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// defaultStepTimeout is the default TimeLimit of Backup, Restore and Move.
const defaultStepTimeout = time.Hour

// Backup is a step that calls [WriteBackup]. A rollback keeps the file.
type Backup struct {
	Store *Store
	// Path is the file to write. Its parent directory is created if necessary.
	Path string
	// Replace allows overwriting a backup that another run has written.
	Replace bool
	// IdleTimeout is [BackupOptions.IdleTimeout]. When it expires, the step fails without a retry.
	IdleTimeout time.Duration
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (b Backup) Name() string { return fmt.Sprintf(backupNameFormat, b.Store, b.Path) }

// Timeout implements [upgrade.TimeoutProvider].
func (b Backup) Timeout() time.Duration { return cmp.Or(b.TimeLimit, defaultStepTimeout) }

// Next implements [upgrade.Step].
func (b Backup) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	err := errors.Join(b.Store.validate("Backup.Store"), validatePath("Backup.Path", b.Path),
		validateNonNegative("Backup.TimeLimit", b.TimeLimit), validateNonNegative("Backup.IdleTimeout", b.IdleTimeout))
	if err != nil {
		return upgrade.Decision{}, err
	}
	if info, ok := findRunBackup(b.Path, s.RunID); ok {
		return upgrade.Done("%s contains %s", b.Path, info), nil
	}
	opts := BackupOptions{Replace: b.Replace, IdleTimeout: b.IdleTimeout}
	if err := checkDestination(b.Path, opts, s.RunID); err != nil {
		return upgrade.Decision{}, err
	}
	if _, err := b.Store.fetchRevision(ctx); err != nil {
		return upgrade.Decision{}, err
	}
	return upgrade.Do(upgrade.Action{
		ID: backupActionID, Summary: b.Name(), Repeatable: true, Timeout: b.Timeout(),
		Run: func(ctx context.Context) error {
			_, err := writeBackup(ctx, b.Store, b.Path, opts, s.RunID)
			if errors.Is(err, errIdleTimeout) {
				failure := upgrade.AsError(err).Unapplied()
				failure.Class = upgrade.Failed
				return failure
			}
			return err
		},
	}), nil
}

// findRunBackup reports whether path is a backup that the run with runID has written.
func findRunBackup(path, runID string) (BackupInfo, bool) {
	info, err := readBackupInfo(path)
	return info, err == nil && runID != "" && info.Run == runID
}
