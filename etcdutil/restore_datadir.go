package etcdutil

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// A restore works inside the data directory, which is often a mount point and so cannot be renamed:
//
//	member/                       the live data
//	member.before-RUNID/          the old data, after the swap
//	restore-RUNID/                the staging directory; it excludes other restores until the run ends
//	restore-RUNID/.quorate-*      the database while it is built, on one member of this machine
//	restore-RUNID/partial/member/ the new data while it is written
//	restore-RUNID/data/member/    the new data once it is complete

const (
	// databaseFileName is relative to liveDirectoryName.
	databaseFileName = "snap/db"
	maxManifestSize  = 1 << 20
	// walHeaderSize covers the checksum and metadata records at the start of a WAL file.
	walHeaderSize = 128
)

// directoryState is an observation of a member's data directory.
type directoryState struct {
	// isStaged and isSwapped report whether the run's data is in the staging directory or in the live directory.
	isStaged, isSwapped bool
	stagedManifest      restoreManifest
	// previousRevision is the initial revision of the live data if an earlier restore created it, and otherwise 0.
	previousRevision int64
}

func (m RestoreMember) hasFile(ctx context.Context, name string) (bool, error) {
	_, err := m.Host.Stat(ctx, path.Join(m.DataDir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// listDirectory returns the entries of a directory below DataDir, or none if it does not exist.
func (m RestoreMember) listDirectory(ctx context.Context, name string) ([]host.File, error) {
	files, err := m.Host.ReadDir(ctx, path.Join(m.DataDir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return files, err
}

// inspectDirectory observes the data directory. It returns an error if the restore cannot proceed on this machine.
func (m RestoreMember) inspectDirectory(
	ctx context.Context, runID string, cluster initialCluster,
) (state directoryState, err error) {
	defer func() {
		if host.Answered(err) {
			err = upgrade.BadInput("RestoreMember.DataDir: %w", err).On("member " + m.Name)
		}
	}()
	if state.isSwapped, err = m.hasClusterData(ctx, liveDirectoryName, cluster); err != nil || state.isSwapped {
		return state, err
	}
	if state.isStaged, err = m.hasClusterData(ctx, stagedDataPath(runID), cluster); err != nil {
		return state, err
	}
	if !state.isStaged { // A run with staged data owns the directory, and any competing run fails.
		if err := m.checkUnclaimed(ctx, runID); err != nil {
			return state, err
		}
	}
	if state.stagedManifest, err = m.readManifest(ctx, stagedDataPath(runID)); err != nil {
		return state, err
	}
	previous, err := m.readManifest(ctx, liveDirectoryName)
	if err != nil {
		return state, err
	}
	state.previousRevision = previous.Revision
	return state, m.checkWALLocation(ctx)
}

// checkUnclaimed returns an error if another run has a staging directory. An empty one belongs to a run that is
// making the same check. To break the tie, the lower run ID waits (Blocked) and the higher one fails.
func (m RestoreMember) checkUnclaimed(ctx context.Context, runID string) error {
	files, err := m.listDirectory(ctx, ".")
	for _, f := range files {
		match := stagingPattern.FindStringSubmatch(f.Name)
		if match == nil || match[1] == runID {
			continue
		}
		content, err := m.listDirectory(ctx, f.Name)
		if err != nil {
			return err
		}
		class := upgrade.Failed
		if len(content) == 0 && runID < match[1] {
			class = upgrade.Blocked
		}
		hint := "resume or abandon that run; if its process has exited and it has no journal, remove " +
			path.Join(m.DataDir, f.Name) + " on each member"
		return upgrade.Errorf(class, ReasonLocked, "run %s is restoring into %s", match[1], m.DataDir).
			On("member " + m.Name).WithHint(hint)
	}
	return err
}

// checkWALLocation rejects a member that uses --wal-dir, because its old WAL would corrupt the restored data.
func (m RestoreMember) checkWALLocation(ctx context.Context) error {
	hasData, err := m.hasFile(ctx, path.Join(liveDirectoryName, "snap"))
	if err != nil || !hasData {
		return err
	}
	if hasWAL, err := m.hasFile(ctx, path.Join(liveDirectoryName, "wal")); err != nil || hasWAL {
		return err
	}
	return upgrade.BadInput("RestoreMember.DataDir %s has a database but no WAL; --wal-dir is not supported", m.DataDir).
		WithHint("move the data and WAL directories elsewhere, and start the member without --wal-dir")
}

// hasClusterData reports whether directory, relative to DataDir, contains a database and a WAL with the member's
// ID in cluster.
func (m RestoreMember) hasClusterData(ctx context.Context, directory string, cluster initialCluster) (bool, error) {
	header, err := m.readWALHeader(ctx, directory)
	if err != nil || !bytes.Contains(header, cluster.encodeMetadata(m.Name)) {
		return false, err
	}
	return m.hasFile(ctx, path.Join(directory, databaseFileName))
}

// readWALHeader returns the start of the first WAL file in directory, relative to DataDir, or nil if it has none.
func (m RestoreMember) readWALHeader(ctx context.Context, directory string) ([]byte, error) {
	files, err := m.listDirectory(ctx, path.Join(directory, "wal"))
	index := slices.IndexFunc(files, func(f host.File) bool { return strings.HasSuffix(f.Name, ".wal") })
	if err != nil || index < 0 {
		return nil, err
	}
	wal, err := m.Host.Open(ctx, path.Join(m.DataDir, directory, "wal", files[index].Name))
	if err != nil {
		return nil, err
	}
	defer wal.Close()
	return io.ReadAll(io.LimitReader(wal, walHeaderSize))
}

// readManifest returns the manifest in a directory below DataDir. A missing or corrupt one is the zero value.
func (m RestoreMember) readManifest(ctx context.Context, directory string) (manifest restoreManifest, err error) {
	data, err := host.ReadFile(ctx, m.Host, path.Join(m.DataDir, directory, manifestFileName), maxManifestSize)
	if err != nil && !host.Answered(err) {
		return manifest, err
	}
	if json.Unmarshal(data, &manifest) != nil {
		return restoreManifest{}, nil
	}
	return manifest, nil
}

// claimDirectory creates the staging directory, or empties it. It checks for other runs after the creation, so at
// most one of two concurrent claims succeeds.
func (m RestoreMember) claimDirectory(ctx context.Context, runID string) error {
	if err := m.createDataDirectory(ctx); err != nil {
		return err
	}
	staging := path.Join(m.DataDir, stagingDirectoryName(runID))
	if err := m.Host.MkdirAll(ctx, staging); err != nil {
		return err
	}
	if err := m.checkUnclaimed(ctx, runID); err != nil {
		return err
	}
	files, err := m.Host.ReadDir(ctx, staging)
	for _, f := range files {
		err = errors.Join(err, m.Host.RemoveAll(ctx, path.Join(staging, f.Name)))
	}
	if err != nil {
		return err
	}
	return m.Host.MkdirAll(ctx, m.locatePartialData(runID))
}

// createDataDirectory creates DataDir if it is missing, with the owner of its parent.
func (m RestoreMember) createDataDirectory(ctx context.Context) error {
	if exists, err := m.hasFile(ctx, "."); err != nil || exists {
		return err
	}
	if err := m.Host.MkdirAll(ctx, m.DataDir); err != nil {
		return err
	}
	return ignoreRejection(copyOwner(ctx, m.Host, path.Dir(path.Clean(m.DataDir)), m.DataDir))
}

// ignoreRejection returns nil if the host rejected an optional operation. It keeps connection errors.
func ignoreRejection(err error) error {
	if host.Answered(err) {
		return nil
	}
	return err
}

// dataFile is a file of a member's data. Its name is relative to liveDirectoryName.
type dataFile struct {
	name    string
	content io.Reader
}

// locatePartialData returns the absolute path of the directory in which the new data is written.
func (m RestoreMember) locatePartialData(runID string) string {
	return path.Join(m.DataDir, stagingDirectoryName(runID), partialDirectoryName)
}

func (m RestoreMember) writePartialData(ctx context.Context, runID string, files []dataFile) error {
	for _, f := range files {
		name := path.Join(m.locatePartialData(runID), liveDirectoryName, f.name)
		if err := m.Host.MkdirAll(ctx, path.Dir(name)); err != nil {
			return err
		}
		if err := m.Host.WriteFile(ctx, name, f.content, host.WriteOptions{}); err != nil {
			return err
		}
	}
	return nil
}

// publishPartialData gives the new data the owner of the old data, and renames its directory to stagedDataPath.
// The rename comes last, so stagedDataPath never contains incomplete data.
func (m RestoreMember) publishPartialData(ctx context.Context, runID string) error {
	partial := m.locatePartialData(runID)
	hasOldData, err := m.hasFile(ctx, liveDirectoryName)
	switch {
	case err != nil:
	case hasOldData:
		err = copyOwner(ctx, m.Host, path.Join(m.DataDir, liveDirectoryName), partial)
	default: // The caller may write to a directory that it does not own, such as a volume. It then runs etcd itself.
		err = ignoreRejection(copyOwner(ctx, m.Host, m.DataDir, partial))
	}
	if err != nil {
		return err
	}
	return m.Host.Rename(ctx, partial, path.Dir(path.Join(m.DataDir, stagedDataPath(runID))))
}

// swapData renames the live directory to backupDirectoryName, and then the staged data to the live directory.
// It is idempotent: a missing live directory means that an interrupted call has made the first rename. The staged
// data is checked first, so the old data is never moved without a replacement.
func (m RestoreMember) swapData(ctx context.Context, runID string, cluster initialCluster) error {
	if swapped, err := m.hasClusterData(ctx, liveDirectoryName, cluster); err != nil || swapped {
		return err
	}
	staged, live := path.Join(m.DataDir, stagedDataPath(runID)), path.Join(m.DataDir, liveDirectoryName)
	if _, err := m.Host.Stat(ctx, staged); err != nil {
		return fmt.Errorf("checking the staged data: %w", err)
	}
	backup := path.Join(m.DataDir, backupDirectoryName(runID))
	if err := m.Host.Rename(ctx, live, backup); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return m.Host.Rename(ctx, staged, live)
}
