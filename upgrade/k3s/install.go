package k3s

import (
	"cmp"
	"context"
	"fmt"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// previousPath is where the swap keeps the old binary.
func (m machine) previousPath() string { return m.Path + previousFileSuffix }

// installRelease installs the new release and restarts the machine. It derives its progress from
// the installed binary and the running version, because a crash can lose the outcome of either action.
func (m machine) installRelease(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	done := upgrade.Done("%s runs %s", m.Name, m.To)
	if s.Returned(actionRestart) {
		return done, m.verifyUpgraded(ctx, s)
	}
	isInstalled, err := m.checkInstalled(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	baseline, oldVersion, newVersion := m.loadBaseline(s), m.loadOldVersion(s), m.loadNewVersion(s)
	_, isRestartAttempted := s.Attempt(actionRestart)
	// If only the digest differs, the old process reports the target version too, so the version proves no restart.
	isRebuild := baseline[memoNewDigest] != baseline[memoOldDigest] && oldVersion.Matches(newVersion)
	action := m.markForwardOnly(m.newRestartAction(actionRestart), oldVersion, baseline[memoEtcdVersion])
	switch {
	case !isInstalled:
		// This action is already forward-only, because a crash or a reboot after it starts the new binary.
		action = m.markForwardOnly(m.newInstallAction(s), oldVersion, baseline[memoEtcdVersion])
	case !isRebuild && m.checkReadyAtVersion(ctx, newVersion) == nil:
		return done, m.verifyUpgraded(ctx, s)
	case isRestartAttempted && !m.isRunningVersion(ctx, oldVersion):
		// The earlier attempt has stopped the process. The other guards may need this very apiserver.
		return upgrade.Do(action), m.checkMemberNotNeeded(ctx)
	}
	return m.proposeDisruption(ctx, s, action)
}

// checkInstalled reports whether the machine has the new release. It fails if the machine has neither that nor the old one.
func (m machine) checkInstalled(ctx context.Context, s upgrade.State) (bool, error) {
	baseline := m.loadBaseline(s)
	oldIdentity, newIdentity := baseline[memoOldDigest], baseline[memoNewDigest]
	if m.Install != nil && oldIdentity != newIdentity && !s.Returned(actionSwap) {
		return false, nil // An interrupted hook may have installed the binary, and not the other files.
	}
	switch installed, err := m.fetchInstalledIdentity(ctx); {
	case err != nil || installed == newIdentity:
		return true, err
	case m.Install != nil:
		return false, upgrade.Errorf(upgrade.Failed, ReasonWrongBinary,
			"%s on %s has version %s after Upgrade.Install, expected %s", m.Path, m.Name, installed, m.To)
	case installed != oldIdentity:
		return false, upgrade.Errorf(upgrade.Failed, host.ReasonFileChanged, "%s on %s was replaced by another process", m.Path, m.Name)
	}
	return false, nil
}

func (m machine) previewInstall(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	version, err := m.fetchVersionIfReady(ctx)
	if err != nil || version.Matches(m.To) {
		return nil, err
	}
	member, err := m.observeMember(ctx)
	restart, etcdVersion := m.newRestartAction(actionRestart), ""
	if member != nil {
		outage, _ := member.checkStop()
		restart.Outage, etcdVersion = cmp.Or(restart.Outage, outage), member.Version
	}
	return []upgrade.Action{m.markForwardOnly(m.newInstallAction(s), version, etcdVersion), restart}, err
}

// undoInstall rolls back an upgrade whose actions were not forward-only.
func (m machine) undoInstall(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	baseline, oldVersion := m.loadBaseline(s), m.loadOldVersion(s)
	_, isInstallAttempted := s.Attempt(actionSwap)
	_, isRestartAttempted := s.Attempt(actionRestart)
	switch {
	case baseline[memoOldDigest] == baseline[memoNewDigest]:
		return upgrade.Done("the new binary was installed on %s before this run, and is kept", m.Name), nil
	case !isInstallAttempted && !isRestartAttempted: // The step has only transferred etcd's leadership.
		return upgrade.Done("%s is unchanged", m.Name), nil
	case s.Returned(actionUndoRestart):
		if err := m.verifyServing(ctx, s, oldVersion); err != nil {
			return upgrade.Decision{}, err
		}
		return m.waitForHeartbeatAt(ctx, s, oldVersion)
	}
	if decision, err := m.restoreOldRelease(ctx, s); err != nil || !decision.IsDone() {
		return decision, err
	}
	if !isRestartAttempted && m.isRunningVersion(ctx, oldVersion) {
		return upgrade.Done("%s still runs %s", m.Name, oldVersion), nil
	}
	return upgrade.Do(m.newRestartAction(actionUndoRestart)), m.checkSafeToRestartInRollback(ctx)
}

// restoreOldRelease returns Done once the machine has the release of its baseline again.
func (m machine) restoreOldRelease(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	baseline := m.loadBaseline(s)
	oldIdentity := baseline[memoOldDigest]
	// A release that is newer than bundledEtcdMinors may have a newer etcd than predicted.
	oldEtcd, _ := skew.ParseEtcd(baseline[memoEtcdVersion])
	if member, _ := m.observeMember(ctx); member != nil && !oldEtcd.IsZero() {
		if storage, _ := skew.ParseEtcd(member.StorageVersion); storage.Minor > oldEtcd.Minor {
			return upgrade.NoReturn("etcd on %s has converted its data to %s, which %s cannot read", m.Name, storage, oldEtcd), nil
		}
	}
	if m.Install != nil && !s.Returned(actionUndoSwap) {
		version, err := skew.ParseKubernetes(oldIdentity)
		return upgrade.Do(m.newInstallHookAction(actionUndoSwap, version)), err
	}
	switch installed, err := m.fetchInstalledIdentity(ctx); {
	case err != nil || installed == oldIdentity:
		return upgrade.Done("the old release is installed"), err
	case m.Install != nil:
		return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, ReasonWrongBinary,
			"%s on %s has version %s after Upgrade.Install, expected %s", m.Path, m.Name, installed, oldIdentity)
	case installed != baseline[memoNewDigest]:
		return upgrade.Decision{}, m.newModifiedFileError(m.Path, oldIdentity)
	}
	return upgrade.Do(upgrade.Action{
		ID: actionUndoSwap, Summary: "restore the old binary on " + m.Name, Repeatable: true,
		Run: func(ctx context.Context) error { return m.Host.Rename(ctx, m.previousPath(), m.Path) },
	}), m.verifyFileDigest(ctx, m.previousPath(), oldIdentity)
}

// markForwardOnly marks action as forward-only if it can start a newer minor version of Kubernetes than oldVersion, or
// of etcd than oldEtcdVersion, which is empty without a member. Either may migrate the datastore.
// The summary then names the backup, because the error of every later halt quotes that summary.
func (m machine) markForwardOnly(action upgrade.Action, oldVersion skew.Version, oldEtcdVersion string) upgrade.Action {
	oldEtcd, err := skew.ParseEtcd(oldEtcdVersion)
	upgradesEtcd := err == nil && oldEtcd.Minor < findBundledEtcd(m.To).Minor
	action.ForwardOnly = oldVersion.Minor < m.To.Minor || upgradesEtcd
	if action.ForwardOnly {
		component := ""
		if oldVersion.Minor == m.To.Minor {
			component = " of etcd"
		}
		action.Summary += fmt.Sprintf("; restore the datastore before starting an older minor version%s: "+
			"the backup is %s, the token is in %s", component, m.BackupPath, m.tokenBackupPath())
	}
	return action
}

func (m machine) newInstallHookAction(id string, version skew.Version) upgrade.Action {
	return m.newHookAction(upgrade.Action{
		ID: id, Summary: fmt.Sprintf("install the files of %s on %s", version, m.Name),
		Run: func(ctx context.Context) error { return m.Install(ctx, m.Machine, version) },
	})
}

// newInstallAction returns the action that calls Upgrade.Install, or else renames the staged binary to Path. It keeps
// the old binary as a hard link instead of renaming it, so that Path is a complete binary at all times.
func (m machine) newInstallAction(s upgrade.State) upgrade.Action {
	if m.Install != nil {
		return m.newInstallHookAction(actionSwap, m.To)
	}
	return upgrade.Action{
		ID: actionSwap, Repeatable: true,
		Summary: fmt.Sprintf("swap %s on %s, keeping the old binary as %s", m.Path, m.Name, m.previousPath()),
		Run: func(ctx context.Context) error {
			if err := m.verifyFileDigest(ctx, m.stagedPath(s), m.loadBaseline(s)[memoNewDigest]); err != nil {
				return err
			}
			if err := m.Host.RemoveAll(ctx, m.previousPath()); err != nil {
				return err
			}
			if _, err := m.Host.Run(ctx, host.Command{Path: "ln", Args: []string{m.Path, m.previousPath()}}); err != nil {
				return err
			}
			return m.Host.Rename(ctx, m.stagedPath(s), m.Path)
		},
	}
}

func (m machine) verifyFileDigest(ctx context.Context, filePath, expected string) error {
	actual, err := m.computeDigest(ctx, filePath)
	if err == nil && actual != expected {
		return m.newModifiedFileError(filePath, expected)
	}
	return err
}

func (m machine) newModifiedFileError(filePath, expectedDigest string) error {
	return upgrade.Errorf(upgrade.Failed, ReasonWrongBinary, "%s on %s is missing or modified", filePath, m.Name).
		Unapplied().WithHint("restore the file, with SHA-256 " + expectedDigest)
}
