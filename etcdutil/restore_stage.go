package etcdutil

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"
	"path"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// defaultRevisionBump is the increase if the clock is unusable. It exceeds one week at 1,500 writes per second.
	defaultRevisionBump = 1_000_000_000
	maxRevisionBump     = 1 << 60
	// maxRevision leaves space below the largest int64 for maxRevisionBump and for the cluster's writes.
	maxRevision = 1 << 62
	// minValidYear is the threshold below which the clock counts as unset.
	minValidYear = 2026
)

// decodeManifestMemo returns the manifest of a swap, or the zero value if its memo has none.
func decodeManifestMemo(swap upgrade.Attempt) (manifest restoreManifest) {
	_ = json.Unmarshal([]byte(swap.Memo[memoManifest]), &manifest)
	return manifest
}

// chooseRevision returns a revision above any that the cluster has had. known is the highest revision recorded in the
// snapshot or the data directories.
//
// The revision is the Unix time in microseconds. etcd cannot commit a million revisions per second, so a cluster's
// revision stays below the clock. The next restore therefore starts above it, even if every disk was lost and its
// snapshot is older. If the clock is unset or not above known, the result is known plus bump or defaultRevisionBump.
func chooseRevision(known int64, bump uint64, now time.Time) int64 {
	if now.Year() < minValidYear || now.UnixMicro() <= known {
		return known + int64(cmp.Or(bump, defaultRevisionBump))
	}
	return max(now.UnixMicro(), known+int64(bump))
}

// stagingJob writes the restored data to the staging directories of Members.
type stagingJob struct {
	Restore
	runID   string
	cluster initialCluster
	// manifest has the digest and the revision if an earlier action has fixed them.
	manifest restoreManifest
	// previousRevision is the highest revision at which an earlier restore started one of the members.
	previousRevision int64
	now              time.Time
}

func (j stagingJob) stageMembers(ctx context.Context) error {
	// Claim the directories in a fixed order, so that two concurrent runs contend only for the first one.
	byName := func(a, b RestoreMember) int { return cmp.Compare(a.Name, b.Name) }
	for _, m := range slices.SortedFunc(slices.Values(j.Members), byName) {
		if err := m.claimDirectory(ctx, j.runID); err != nil {
			return classifyStagingError(err, "member "+m.Name)
		}
	}
	localIndex := slices.IndexFunc(j.Members, func(m RestoreMember) bool { return m.Host == host.Local() })
	database, output, err := j.createDatabaseFile(localIndex)
	if err != nil {
		return classifyStagingError(err, j.Snapshot)
	}
	defer database.Close()
	manifest, databaseSize, err := j.buildDatabase(ctx, database, output)
	if err != nil {
		return classifyStagingError(err, j.Snapshot)
	}
	upgrade.Progress(ctx, "copying %s to %d members", formatSize(databaseSize), len(j.Members))
	if err := j.forEachMember(func(i int, m RestoreMember) error {
		files := []dataFile{
			{"snap/" + j.cluster.raftSnapshotName(), bytes.NewReader(j.cluster.encodeRaftSnapshot())},
			{"wal/" + walFileName, bytes.NewReader(j.cluster.encodeWAL(m.Name))},
			{manifestFileName, bytes.NewReader(encodeJSON(manifest))},
		}
		if i != localIndex {
			files = append(files, dataFile{databaseFileName, io.NewSectionReader(database, 0, databaseSize)})
		}
		return classifyStagingError(m.writePartialData(ctx, j.runID, files), "member "+m.Name)
	}); err != nil {
		return err
	}
	return j.forEachMember(func(i int, m RestoreMember) (err error) {
		if i == localIndex {
			err = database.MoveTo(path.Join(m.locatePartialData(j.runID), liveDirectoryName, databaseFileName))
		}
		if err == nil {
			err = m.publishPartialData(ctx, j.runID)
		}
		return classifyStagingError(err, "member "+m.Name)
	})
}

// createDatabaseFile returns the file in which the database is built, and a writer to it. The file later becomes the
// database of j.Members[localIndex], which saves a copy. localIndex is negative if no member is on this machine.
func (j stagingJob) createDatabaseFile(localIndex int) (*etcddb.ScratchFile, io.Writer, error) {
	if localIndex < 0 {
		database, err := etcddb.CreateScratchFile("")
		return database, database, err
	}
	database, err := etcddb.CreateNamedScratchFile(path.Join(j.Members[localIndex].DataDir, stagingDirectoryName(j.runID)))
	if err != nil {
		return nil, nil, err
	}
	return database, atomicfile.NewWritebackWriter(database.File), nil
}

// classifyStagingError fails the step if a host rejected an operation. An error that has a class keeps it, and a
// connection error is retried.
func classifyStagingError(err error, subject string) error {
	if _, classified := errors.AsType[*upgrade.Error](err); classified {
		e := *upgrade.AsError(err)
		e.NotApplied = false // The staging directories exist, and Undo must remove them.
		return &e
	}
	if !host.Answered(err) {
		return err
	}
	return upgrade.Errorf(upgrade.Failed, ReasonHookFailed, "%w", err).On(subject).
		WithHint("check the path, its permissions and the free disk space")
}

// buildDatabase copies the snapshot into database, through output, and rewrites it for the new cluster.
// It returns the completed manifest and the size of the database, and sets j.cluster.removedIDs.
func (j *stagingJob) buildDatabase(
	ctx context.Context, database *etcddb.ScratchFile, output io.Writer,
) (restoreManifest, int64, error) {
	manifest := j.manifest
	upgrade.Progress(ctx, "reading %s", j.Snapshot)
	file, err := j.copySnapshot(ctx, output)
	if err != nil {
		return manifest, 0, err
	}
	if manifest.Digest != "" && manifest.Digest != file.Digest {
		return manifest, 0, upgrade.Errorf(upgrade.Failed, ReasonBadSnapshot,
			"snapshot digest changed from %s to %s during the run", manifest.Digest, file.Digest).On(j.Snapshot)
	}
	if err := database.Truncate(file.Size - sha256.Size); err != nil {
		return manifest, 0, err
	}
	var summary databaseSummary
	err = database.View(func(tx *bolt.Tx) (err error) {
		summary, err = summarizeDatabase(ctx, tx)
		return err
	})
	if j.ClusterID != 0 {
		j.cluster.removedIDs = summary.oldIDs
		for _, id := range j.RemovedIDs {
			j.cluster.removedIDs = append(j.cluster.removedIDs, id.String())
		}
	}
	known := max(summary.revision, j.previousRevision)
	if err == nil && known <= maxRevision {
		manifest.Revision = cmp.Or(manifest.Revision, chooseRevision(known, j.RevisionBump, j.now))
		err = database.Update(func(tx *bolt.Tx) error {
			return rewriteDatabase(tx, summary, j.cluster, manifest.Revision)
		})
	}
	switch {
	case ctx.Err() != nil || host.Answered(err):
		return manifest, 0, cmp.Or(ctx.Err(), err)
	case err != nil:
		return manifest, 0, newBadSnapshotError(j.Snapshot, err)
	case known > maxRevision:
		return manifest, 0, upgrade.BadInput("revision %d exceeds %d, and cannot be raised without an overflow", known,
			int64(maxRevision))
	}
	manifest.Digest, manifest.ClusterVersion, manifest.PeerURLs = file.Digest, summary.clusterVersion, summary.peerURLs
	databaseSize, err := database.Seek(0, io.SeekEnd)
	return manifest, databaseSize, err
}
