package datastore

import (
	"context"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// maxRevision leaves room in an int64 for the bump and for later writes.
const maxRevision int64 = 1 << 62

// computeBumpedRevision returns the initial revision of a restored store: now as Unix time in microseconds.
//
// No datastore commits a million writes per second, so a store's revision never catches up with the clock. The result
// therefore exceeds every revision since any earlier restore, regardless of which backup that restore loaded. If the
// backup's revision is ahead of the clock, it is increased by the backup's age in microseconds instead.
func computeBumpedRevision(info BackupInfo, now time.Time, minRevision int64) (int64, error) {
	ageMicroseconds := now.UnixMicro() - info.Time.UnixMicro()
	switch {
	case info.Revision > maxRevision:
		return 0, upgrade.Invalidf(ReasonDoesNotFit, "the backup's revision must be at most %d, got %d", maxRevision, info.Revision).
			WithHint("use another backup")
	case ageMicroseconds < 0 && minRevision == 0:
		return 0, upgrade.Errorf(upgrade.Blocked, ReasonClockBehind,
			"the local clock is earlier than the backup's time, %s", info.Time.Format(time.RFC3339)).Unapplied().
			WithHint("correct the clock, from which the restored revision is derived; " +
				"if the backup's time is wrong, set Restore.MinRevision")
	}
	const bumpRowCount = 2
	return max(now.UnixMicro(), info.Revision+max(ageMicroseconds, bumpRowCount), minRevision), nil
}

// formatRestoreMarker returns the old_value of a restored compact_rev_key row. Kine never reads, changes or deletes it.
func formatRestoreMarker(info BackupInfo) string { return restoreMarkerPrefix + info.LastRowSHA256 }

// newBumpRows returns the last two rows of a restored table: a compactKey row that marks revision as compacted, and a
// fill row at revision.
func newBumpRows(marker string, revision int64) []*row {
	compactRow := newRow(revision-1, []byte(compactKey), nil, rowIntegers{createdColumnIndex: 1, prevRevisionColumnIndex: revision})
	compactRow.blobs[oldValueBlob].data = []byte(marker)
	return []*row{compactRow, newFillRow(revision)}
}

// queryRestoreMarker returns the compact revision and the last restore's marker, which is empty if there was no restore.
func (c *session) queryRestoreMarker(ctx context.Context) (compactRevision int64, marker string, err error) {
	var oldValue blob
	err = c.queryRow(ctx, `SELECT COALESCE(prev_revision, 0), old_value FROM kine WHERE name = '`+compactKey+`'`,
		&compactRevision, &oldValue)
	return compactRevision, string(oldValue.data), ignoreNoRows(err)
}
