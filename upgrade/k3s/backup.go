package k3s

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/k3sbootstrap"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const backupTimeout = time.Hour

// newBackupStep returns the step that backs up Upgrade.Datastore, or else the datastore in the servers' configuration.
func (r *recipe) newBackupStep() upgrade.Step {
	if r.Datastore != nil {
		return datastore.Backup{Store: r.Datastore, Path: r.BackupPath}
	}
	bind := func(method func(backupStep, context.Context, upgrade.State) (upgrade.Decision, error)) upgrade.StepFunc {
		return func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			selected, err := r.selectBackend(ctx)
			if err != nil {
				return upgrade.Decision{}, err
			}
			return method(selected.newBackupStep(), ctx, s)
		}
	}
	return steputil.NewStep(steputil.StepSpec{
		Name: fmt.Sprintf(stepBackUp, r.BackupPath), Timeout: backupTimeout,
		Next: bind(backupStep.Next), Undo: bind(backupStep.Undo), Cleanup: bind(backupStep.Cleanup),
	})
}

func (r *recipe) tokenBackupPath() string { return r.BackupPath + tokenBackupSuffix }

// backUpToken saves the token with which the first server starts, which is needed to use a restored datastore.
func (r *recipe) backUpToken(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	server, err := r.servers[0].discover(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	token, _, err := server.installation.ReadToken(ctx, server.Host)
	if err != nil {
		return upgrade.Decision{}, err
	}
	backupPath := r.tokenBackupPath()
	switch saved, err := host.ReadFile(ctx, host.Local(), backupPath, maxServerFileSize); {
	case err == nil && k3sbootstrap.ExtractPassword(strings.TrimSpace(string(saved))) == k3sbootstrap.ExtractPassword(token):
		return upgrade.Done("%s contains the token", backupPath), nil
	case err == nil:
		return upgrade.Decision{}, newBackupExistsError("%s already exists with different content", backupPath)
	case !errors.Is(err, fs.ErrNotExist):
		return upgrade.Decision{}, fmt.Errorf("read the token backup: %w", err)
	}
	return upgrade.Do(upgrade.Action{
		ID: actionBackUpToken, Summary: "save the server token to " + backupPath, Repeatable: true,
		Run: func(ctx context.Context) error {
			return host.Local().WriteFile(ctx, backupPath, strings.NewReader(token+"\n"), host.WriteOptions{})
		},
	}), nil
}

func newBackupExistsError(format, filePath string) error {
	return upgrade.Invalidf(datastore.ReasonBackupExists, format, filePath).WithHint("choose another Upgrade.BackupPath")
}
