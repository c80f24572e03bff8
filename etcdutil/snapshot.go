package etcdutil

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// databaseActionTimeout bounds an action on an entire database of etcd's maximum recommended size.
const databaseActionTimeout = 30 * time.Minute

// Snapshot is a step that saves the cluster's data to a file with mode 0600. The source is a voter that has just served
// a linearizable read. The file appears at Path only when it is complete and its digest is verified.
// If Path already exists, the step fails with [ReasonSnapshotExists], unless Replace applies.
type Snapshot struct {
	Cluster *Cluster
	// Path is the output file. Missing parent directories are created.
	Path string
	// Host is the machine on which the file is written. The default is this machine.
	Host host.Host
	// Replace permits overwriting an earlier snapshot at Path. No other kind of file is ever overwritten.
	Replace bool
	// AllowStale permits a snapshot without a quorum. The source is then the responding member with the highest applied
	// index, and the snapshot may lack acknowledged writes.
	AllowStale bool
	// TimeLimit is the step's timeout. The default is 30 minutes.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (p Snapshot) Name() string { return stepSnapshotPrefix + trimPath(p.Path) }

// Timeout implements [upgrade.TimeoutProvider].
func (p Snapshot) Timeout() time.Duration { return cmp.Or(p.TimeLimit, databaseActionTimeout) }

// Next implements [upgrade.Step].
func (p Snapshot) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	p.Host, p.Path = defaultToLocalHost(p.Host), trimPath(p.Path)
	if err := validatePath("Snapshot.Path", p.Path); err != nil {
		return upgrade.Decision{}, err
	}
	if p.Path == "" || strings.HasSuffix(p.Path, "/") {
		return upgrade.Decision{}, upgrade.BadInput("Snapshot.Path must be the path of a file, got %q", p.Path)
	}
	attempt, tried := s.Attempt(actionSnapshot)
	switch file, err := p.Host.Stat(ctx, p.Path); {
	case err == nil && !file.Mode.IsRegular():
		return upgrade.Decision{}, upgrade.BadInput("Snapshot.Path %q is not a regular file", p.Path)
	case !tried:
	case err == nil && attempt.Outcome == upgrade.OutcomeReturned:
		return p.removeTemporaryFiles(ctx, s, actionRemoveReceipt, upgrade.Done("saved and verified %s", formatSize(file.Size)))
	case err == nil && !p.Replace: // An attempt with an unknown outcome may have written the file.
		return upgrade.Do(upgrade.Action{
			ID: actionSnapshot, Summary: "verify that the file is this run's snapshot", Memo: attempt.Memo,
			Repeatable: true, Timeout: p.Timeout(),
			Run: func(ctx context.Context) error { return p.verifyOwnSnapshot(ctx, s.RunID) },
		}), nil
	case err != nil && !matchesAny(err, fs.ErrNotExist, syscall.ENOTDIR):
		return upgrade.Decision{}, err
	}
	if err := p.checkWritable(ctx); err != nil {
		return upgrade.Decision{}, err
	}
	h, source, err := p.Cluster.selectSnapshotSource(ctx, s, p.AllowStale)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return h.proposeAction(upgrade.Action{
		ID: actionSnapshot, Summary: "save a snapshot of " + source.String(), Repeatable: true, Timeout: p.Timeout(),
		Run: func(ctx context.Context) error {
			return p.Cluster.callMember(source, func(conn *memberConn) error { return p.saveSnapshot(ctx, conn, source, s.RunID) })
		},
	})
}

// Undo implements [upgrade.Undoer]. It removes the temporary files of a killed attempt, and keeps a complete snapshot.
func (p Snapshot) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return p.removeTemporaryFiles(ctx, s, actionUnstage, upgrade.Done("a completed snapshot is kept"))
}

// Cleanup implements [upgrade.Cleaner]. It removes the temporary files of a run that ends without a rollback.
func (p Snapshot) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return p.removeTemporaryFiles(ctx, s, actionCleanDirectory, upgrade.Done("no temporary file remains"))
}

func (p Snapshot) saveSnapshot(ctx context.Context, conn *memberConn, source Member, runID string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	content, err := conn.openSnapshot(ctx, cancel, source)
	if err != nil {
		return err
	}
	content.onVerified = func(file SnapshotFile) error {
		if err := p.checkWritable(ctx); err != nil || p.Replace { // A file may have been created during the transfer.
			return err
		}
		receipt := strings.NewReader(runID + " " + file.Digest)
		return p.classifyWriteError(p.Host.WriteFile(ctx, p.receiptPath(), receipt, host.WriteOptions{}))
	}
	if err = p.Host.MkdirAll(ctx, path.Dir(filepath.ToSlash(p.Path))); err == nil {
		err = p.Host.WriteFile(ctx, p.Path, content, host.WriteOptions{})
	}
	if err == nil {
		_, err = VerifySnapshot(ctx, p.Host, p.Path)
	}
	if content.err != nil && !errors.Is(content.err, io.EOF) {
		return content.err
	}
	return p.classifyWriteError(err)
}

func (p Snapshot) classifyWriteError(err error) error {
	if host.Answered(err) {
		return upgrade.Errorf(upgrade.Failed, ReasonSnapshotNotSaved, "%w", err).On(p.Path).
			WithHint("check the path and the free disk space")
	}
	return err
}
