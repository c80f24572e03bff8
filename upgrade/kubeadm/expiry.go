package kubeadm

import (
	"context"
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// snapshotRetention limits how long a snapshot preserves Secrets that have since been deleted from the cluster.
const snapshotRetention = 30 * 24 * time.Hour

// scheduleExpiry arranges the deletion of this run's snapshots after snapshotRetention, in two independent ways:
// by a later run, which reads expiryFile, and by systemd-tmpfiles, in case no later run comes.
func (n Node) scheduleExpiry(ctx context.Context, s upgrade.State) error {
	expiry := s.Now.Add(snapshotRetention).UTC().Format(time.RFC3339)
	directory := path.Join(n.StateDir, s.RunID)
	if err := n.writeFiles(ctx, directory, map[string][]byte{expiryFile: []byte(expiry + "\n")}); err != nil {
		return err
	}
	return n.writeTmpfilesRule(ctx, directory)
}

// deleteExpiredSnapshots proposes each deletion once, and then returns done with a warning for each that failed.
func (n Node) deleteExpiredSnapshots(ctx context.Context, s upgrade.State, done upgrade.Decision) (upgrade.Decision, error) {
	deletions, err := n.listSnapshotDeletions(ctx, s)
	for _, deletion := range deletions {
		attempt, _ := s.Attempt(deletion.ID)
		if attempt.Err == nil {
			return upgrade.Do(deletion), nil
		}
		done.Message += fmt.Sprintf("; warning: could not %s: %v", deletion.Summary, attempt.Err)
	}
	return done, err
}

// listSnapshotDeletions returns an action for each other run in StateDir whose expiryFile has a time in the past.
func (n Node) listSnapshotDeletions(ctx context.Context, s upgrade.State) (deletions []upgrade.Action, err error) {
	entries, err := n.host().ReadDir(ctx, n.StateDir)
	if err != nil && !host.Answered(err) {
		return nil, err
	}
	for _, entry := range entries {
		if !entry.Mode.IsDir() || entry.Name == s.RunID {
			continue
		}
		directory := path.Join(n.StateDir, entry.Name)
		text, err := host.ReadFile(ctx, n.host(), path.Join(directory, expiryFile), maxFileSize)
		if err != nil && !host.Answered(err) {
			return nil, err
		}
		if expiry, err := time.Parse(time.RFC3339, strings.TrimSpace(string(text))); err == nil && s.Now.After(expiry) {
			deletions = append(deletions, upgrade.Action{
				ID: deleteSnapshotAction + entry.Name, Summary: "delete the expired snapshot in " + directory, Repeatable: true,
				Run: func(ctx context.Context) error { return n.deleteSnapshots(ctx, directory) },
			})
		}
	}
	return deletions, nil
}

// deleteSnapshots deletes the snapshots of all hops in runDirectory, and the run's tmpfiles rule. It keeps the other
// files, because an operator may have restored etcd into the directory. It deletes expiryFile last, so that a later
// run completes an interrupted deletion.
func (n Node) deleteSnapshots(ctx context.Context, runDirectory string) error {
	entries, err := n.host().ReadDir(ctx, runDirectory)
	files := selectSnapshotFiles(runDirectory, entries)
	for _, entry := range entries {
		if _, parseErr := skew.ParseKubernetes(entry.Name); err == nil && parseErr == nil && entry.Mode.IsDir() {
			hopDirectory := path.Join(runDirectory, entry.Name)
			var hopEntries []host.File
			hopEntries, err = n.host().ReadDir(ctx, hopDirectory)
			files = append(files, selectSnapshotFiles(hopDirectory, hopEntries)...)
		}
	}
	for _, file := range append(files, getTmpfilesRulePath(runDirectory), path.Join(runDirectory, expiryFile)) {
		if err == nil {
			err = n.host().RemoveAll(ctx, file)
		}
	}
	if err != nil {
		return upgrade.Errorf(upgrade.Transient, upgrade.AsError(err).Reason, "%w", err)
	}
	return nil
}

// selectSnapshotFiles returns the paths of the snapshot and of its partial copies, which an interrupted transfer leaves.
func selectSnapshotFiles(directory string, entries []host.File) (paths []string) {
	for _, entry := range entries {
		if destination, _ := atomicfile.ParseTemporaryName(entry.Name); entry.Name == snapshotFile || destination == snapshotFile {
			paths = append(paths, path.Join(directory, entry.Name))
		}
	}
	return paths
}
