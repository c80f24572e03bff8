package etcdutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	summaryStart = "start the restored members"
	// earlyVerificationTimeout bounds the verification in Next, which must finish within one observation.
	earlyVerificationTimeout = 20 * time.Second
)

// Restore is a step that creates a new cluster from a snapshot. It needs no quorum, etcdutl or etcdctl. All members get
// the same verified database, with a new cluster ID and without the snapshot's lock. Each member's old data remains in
// its data directory as member.before-RUNID, and the new files have the same owner.
//
// The restored cluster starts at a revision above any that a client has seen. That revision is marked compacted, so
// every watcher must list again. The step is done when the endpoints serve the new cluster ID at that revision, and a
// write through each member has succeeded.
//
// The cluster lock is unavailable during a restore. Instead the step waits until every old member and apiserver is
// confirmed to be stopped, and fails with [ReasonLocked] if another restore is using a data directory. It replaces no
// data until the new data is staged on every machine. From then on the run cannot be aborted.
type Restore struct {
	// Cluster has the client endpoints of the restored members. Its credentials must be valid for the snapshot's users.
	Cluster *Cluster
	// Snapshot is the file's path on SnapshotHost. The file may be compressed with gzip, or be a zip archive of one file.
	Snapshot string
	// SnapshotHost is the machine that has the file. The default is this machine.
	SnapshotHost host.Host
	// OpenSnapshot, if set, supplies the snapshot instead of a file, and Snapshot is only its name in the journal and in
	// messages. It is called once to verify the snapshot and again to stage it, and must return the same bytes each time.
	OpenSnapshot func(ctx context.Context) (io.ReadCloser, error)
	// Digest, if set, is the snapshot's [SnapshotFile.Digest] from an earlier verification. The step then reads the
	// snapshot only once, and fails if it has another digest.
	Digest string
	// Members are the members of the restored cluster. No process may listen at their peer URLs.
	Members []RestoreMember
	// Retired are the old members that are not in Members, identified by their peer addresses.
	// Any other member that the snapshot lists is dialled from the Host of Members[0].
	Retired []Server
	// IgnoreSnapshotMembers skips the check that members listed only in the snapshot are stopped.
	// Set it to restore a separate copy of a running cluster, for example to test a backup.
	IgnoreSnapshotMembers bool
	// APIServers are all the apiservers that use this etcd cluster.
	APIServers []Server
	// NoAPIServers confirms that APIServers is intentionally empty.
	NoAPIServers bool
	// ClusterID, if set, is used instead of a new cluster ID, and the snapshot's members are recorded as removed. Set it to
	// the old ID, from [ReadClusterID], if a fenced member may start again: etcd ignores the peers of another cluster,
	// but a member of the same cluster exits as soon as it reaches a restored member at one of its old peers' URLs.
	ClusterID ID
	// RemovedIDs are old members that the snapshot may not list. With ClusterID they are recorded as removed too.
	RemovedIDs []ID
	// RevisionBump, if set, is the minimum amount by which the new revision exceeds those of the snapshot and of the
	// previous restore. The new revision is at least the Unix time in microseconds, so this is needed only if another
	// tool has raised the revision above that.
	RevisionBump uint64
	// Start starts a member on its restored data. It is called for all members concurrently, and must be idempotent.
	// If it is nil, the step waits for the members to be started externally.
	Start func(ctx context.Context, m RestoreMember) error
	// TimeLimit is the step's timeout. The default is 2 hours.
	TimeLimit time.Duration
}

// RestoreMember is a member of a restored cluster.
type RestoreMember struct {
	Name string
	// PeerURL is the member's peer URL, or a comma-separated list of them.
	PeerURL string
	// Host is the member's machine. The default is this machine.
	Host host.Host
	// DataDir is the absolute path of the member's data directory. A separate --wal-dir is not supported.
	DataDir string
}

// Name implements [upgrade.Step].
func (r Restore) Name() string { return stepRestorePrefix + trimPath(r.Snapshot) }

// Timeout implements [upgrade.TimeoutProvider].
func (r Restore) Timeout() time.Duration { return cmp.Or(r.TimeLimit, defaultRollingTimeout) }

// Next implements [upgrade.Step].
func (r Restore) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	r = r.normalize()
	if err := r.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	cluster := newInitialCluster(r.Members, s.RunID)
	cluster.id = cmp.Or(r.ClusterID, cluster.id)
	if s.Returned(actionSwap) {
		return r.startAndVerify(ctx, s, cluster)
	}
	directories := make([]directoryState, len(r.Members))
	if err := r.forEachMember(func(i int, m RestoreMember) (err error) {
		directories[i], err = m.inspectDirectory(ctx, s.RunID, cluster)
		return err
	}); err != nil {
		return upgrade.Decision{}, err
	}
	if _, isRecorded := s.Attempt(actionRecordTarget); !isRecorded {
		return r.proposeRecordDigest(ctx, s)
	}
	return r.stageOrSwap(ctx, s, cluster, directories)
}

// proposeRecordDigest verifies the snapshot, so that an invalid one is rejected before the old cluster must stop.
// If that exceeds earlyVerificationTimeout, it records no digest, and only the staging verifies the snapshot.
func (r Restore) proposeRecordDigest(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	timeoutCtx, cancel := context.WithTimeout(ctx, earlyVerificationTimeout)
	defer cancel()
	var err error
	file := SnapshotFile{Digest: r.Digest}
	if file.Digest == "" {
		file, err = r.copySnapshot(timeoutCtx, io.Discard)
	}
	if timeoutCtx.Err() != nil {
		err = ctx.Err()
	}
	if err == nil && s.Planning {
		err = r.checkStopped(ctx, nil)
	}
	if err != nil {
		return upgrade.Decision{}, err
	}
	return upgrade.Do(upgrade.Action{
		ID: actionRecordTarget, Summary: "record the snapshot's digest", Memo: map[string]string{memoDigest: file.Digest},
	}), nil
}

// copySnapshot decompresses the snapshot into output, and verifies it.
func (r Restore) copySnapshot(ctx context.Context, output io.Writer) (SnapshotFile, error) {
	if r.OpenSnapshot == nil {
		return copySnapshot(ctx, output, defaultToLocalHost(r.SnapshotHost), r.Snapshot)
	}
	input, err := r.OpenSnapshot(ctx)
	if err != nil {
		return SnapshotFile{}, classifyFileError(err)
	}
	if input == nil {
		return SnapshotFile{}, upgrade.BadInput("Restore.OpenSnapshot returned a nil reader and no error")
	}
	return copySnapshotStream(ctx, output, input, 0, r.Snapshot)
}

// selectUnstagedMembers returns the members that need staging, and the manifest to stage them with.
//
// All members must get identical data. Before the swap begins, any missing or inconsistent copy restages every member
// with a new revision. After it begins, some members may already have the data, so the others get the revision that
// the swap recorded.
func (r Restore) selectUnstagedMembers(s upgrade.State, directories []directoryState) ([]RestoreMember, restoreManifest, error) {
	if swap, hasSwapBegun := s.Attempt(actionSwap); hasSwapBegun {
		var unstaged []RestoreMember
		for i, d := range directories {
			if !d.isStaged && !d.isSwapped {
				unstaged = append(unstaged, r.Members[i])
			}
		}
		manifest := decodeManifestMemo(swap)
		if len(unstaged) > 0 && manifest.Revision == 0 {
			return nil, manifest, newIncompleteError("staged data is missing").On("member " + unstaged[0].Name).
				WithHint("abandon the run, and restore again")
		}
		return unstaged, manifest, nil
	}
	manifest := directories[0].stagedManifest
	needsStaging := func(d directoryState) bool {
		return !d.isStaged || d.stagedManifest.Revision != manifest.Revision || manifest.Revision <= d.previousRevision
	}
	if s.Returned(actionStage) && !slices.ContainsFunc(directories, needsStaging) {
		return nil, manifest, nil
	}
	record, _ := s.Attempt(actionRecordTarget)
	return r.Members, restoreManifest{Digest: record.Memo[memoDigest]}, nil
}

// stageOrSwap proposes to stage the data until every member has it, and then to swap it with the live data.
func (r Restore) stageOrSwap(
	ctx context.Context, s upgrade.State, cluster initialCluster, directories []directoryState,
) (upgrade.Decision, error) {
	unstaged, manifest, err := r.selectUnstagedMembers(s, directories)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if slices.ContainsFunc(directories, func(d directoryState) bool { return !d.isSwapped }) {
		if err := r.checkStopped(ctx, manifest.PeerURLs); err != nil {
			return upgrade.Decision{}, err
		}
	}
	if len(unstaged) > 0 {
		action := r.describeStaging()
		job := stagingJob{Restore: r, runID: s.RunID, cluster: cluster, manifest: manifest, now: s.Now}
		job.Members = unstaged
		for _, d := range directories {
			job.previousRevision = max(job.previousRevision, d.previousRevision)
		}
		action.Run = job.stageMembers
		return upgrade.Do(action), nil
	}
	return upgrade.Do(r.newMemberAction(r.describeSwap(s.RunID, manifest), func(ctx context.Context, m RestoreMember) error {
		err := m.swapData(ctx, s.RunID, cluster)
		if !host.Answered(err) {
			return err
		}
		return newIncompleteError("%w", err).On("member " + m.Name).
			WithHint("do not start any member; fix the cause and resume the run")
	})), nil
}

func (r Restore) describeStaging() upgrade.Action {
	return upgrade.Action{
		ID: actionStage, Summary: fmt.Sprintf("stage the restored data on %d members", len(r.Members)),
		Repeatable: true, Timeout: r.Timeout(),
	}
}

func (r Restore) describeSwap(runID string, manifest restoreManifest) upgrade.Action {
	return upgrade.Action{
		ID: actionSwap, Summary: "swap in the restored data, and keep the old data as " + backupDirectoryName(cmp.Or(runID, "RUNID")),
		ForwardOnly: true, Outage: "all writes since the snapshot are lost",
		Memo: map[string]string{memoRestored: r.Cluster.String(), memoManifest: string(encodeJSON(manifest))},
	}
}

// newMemberAction returns a with a Run function that calls run for all members concurrently.
func (r Restore) newMemberAction(a upgrade.Action, run func(context.Context, RestoreMember) error) upgrade.Action {
	a.Repeatable, a.Timeout = true, databaseActionTimeout
	a.Run = func(ctx context.Context) error {
		return r.forEachMember(func(_ int, m RestoreMember) error { return run(ctx, m) })
	}
	return a
}

// forEachMember calls run for all members concurrently.
func (r Restore) forEachMember(run func(int, RestoreMember) error) error {
	errs := make([]error, len(r.Members))
	forEachConcurrently(r.Members, func(i int, m RestoreMember) { errs[i] = run(i, m) })
	return errors.Join(errs...)
}

// normalize returns a copy of r with trimmed names and paths, and with the default hosts.
func (r Restore) normalize() Restore {
	r.Snapshot, r.Members = trimPath(r.Snapshot), slices.Clone(r.Members)
	for i, m := range r.Members {
		r.Members[i] = RestoreMember{
			Name: trimValue(m.Name), PeerURL: m.PeerURL, Host: defaultToLocalHost(m.Host), DataDir: trimPath(m.DataDir),
		}
	}
	return r
}

func (r Restore) validate() error {
	switch {
	case r.Snapshot == "":
		return upgrade.BadInput("Restore.Snapshot is required")
	case r.OpenSnapshot != nil && r.SnapshotHost != nil:
		return upgrade.BadInput("only one of Restore.OpenSnapshot and Restore.SnapshotHost may be set")
	case len(r.Members) == 0:
		return upgrade.BadInput("Restore.Members must contain at least one member")
	case (len(r.APIServers) == 0) != r.NoAPIServers:
		return upgrade.BadInput("exactly one of Restore.APIServers and Restore.NoAPIServers must be set, got %d servers and %t",
			len(r.APIServers), r.NoAPIServers)
	case r.RevisionBump > maxRevisionBump:
		return upgrade.BadInput("Restore.RevisionBump must be at most %d, got %d", uint64(maxRevisionBump), r.RevisionBump)
	}
	isUsed := map[string]bool{}
	for i, m := range r.Members {
		field := fmt.Sprintf("Restore.Members[%d]", i)
		peers, err := Newcomer{Name: m.Name, PeerURL: m.PeerURL}.validate()
		if err != nil {
			return upgrade.AsError(err).On(field)
		}
		switch err := validatePath(field+".DataDir", m.DataDir); {
		case err != nil:
			return err
		case m.Name == "":
			return upgrade.BadInput("%s.Name is required", field)
		case !path.IsAbs(m.DataDir):
			return upgrade.BadInput("%s.DataDir must be an absolute path, got %q", field, m.DataDir)
		}
		uniqueValues := []string{"Name " + m.Name}
		for _, peer := range peers {
			uniqueValues = append(uniqueValues, "PeerURL "+peer.String())
		}
		if m.Host == host.Local() {
			uniqueValues = append(uniqueValues, "DataDir "+path.Clean(m.DataDir))
		}
		for _, value := range uniqueValues {
			if isUsed[value] {
				return upgrade.BadInput("%s.%s is already used by another member", field, value)
			}
			isUsed[value] = true
		}
	}
	return r.Cluster.validate()
}

// Preview implements [upgrade.Previewer].
func (r Restore) Preview(_ context.Context, s upgrade.State) ([]upgrade.Action, error) {
	if err := r.normalize().validate(); err != nil {
		return nil, err
	}
	return []upgrade.Action{
		r.describeStaging(), r.describeSwap(s.RunID, restoreManifest{}), {Summary: summaryStart}, {Summary: summaryTestWrite},
	}, nil
}

// Undo implements [upgrade.Undoer]. It removes the staged data.
func (r Restore) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return r.removeStaging(ctx, s, actionUnstage, "the old data is unchanged")
}

// Cleanup implements [upgrade.Cleaner]. It removes the staging directories, which exclude other restores.
func (r Restore) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return r.removeStaging(ctx, s, actionReleaseDirectories, "no staging directory remains")
}

// removeStaging returns Done only if every machine confirms that it has no staging directory.
func (r Restore) removeStaging(ctx context.Context, s upgrade.State, actionID, doneMessage string) (upgrade.Decision, error) {
	r = r.normalize()
	if r.forEachMember(func(_ int, m RestoreMember) error {
		exists, err := m.hasFile(ctx, stagingDirectoryName(s.RunID))
		if exists {
			return fs.ErrExist
		}
		return err
	}) == nil {
		return upgrade.Done("%s", doneMessage), nil
	}
	action := upgrade.Action{ID: actionID, Summary: "remove the staging directories"}
	return upgrade.Do(r.newMemberAction(action, func(ctx context.Context, m RestoreMember) error {
		return m.Host.RemoveAll(ctx, path.Join(m.DataDir, stagingDirectoryName(s.RunID)))
	})), nil
}
