package datastore

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// changesPoll reads one snapshot, and advances cursor.
type changesPoll struct {
	*session
	cursor    *logCursor
	rowLimit  int
	startTime time.Time

	compactRevision int64
	encodedRows     []byte
	rowCount        int
	// hasMore is true if the next poll can read further rows of this snapshot.
	hasMore bool
	// isBlocked is true if a new row was left unread, because the changes are full or too many ids are missing.
	isBlocked bool
}

func (p *changesPoll) run(ctx context.Context) error {
	return runSequentially(
		func() error { return p.exec(ctx, p.dialect.buildSnapshotStatements(ctx)...) },
		func() error { return p.checkNotCompacted(ctx) },
		func() error { return p.checkSameHistory(ctx) },
		func() error { return p.readLateRows(ctx) },
		func() error {
			if p.hasMore { // A new row may depend on a late row that has not been read.
				p.cursor.expireRanges(time.Time{})
				return nil
			}
			defer p.cursor.expireRanges(p.startTime)
			return p.readNewRows(ctx)
		},
		func() error { return p.exec(ctx, "ROLLBACK") },
	)
}

func newHistoryError(reason upgrade.Reason, format string, args ...any) error {
	return upgrade.Errorf(upgrade.Failed, reason, format, args...).WithHint("take a new base backup")
}

// checkNotCompacted fails if compaction may have deleted a row that has not been read.
func (p *changesPoll) checkNotCompacted(ctx context.Context) (err error) {
	revision := p.cursor.findCompleteRevision()
	if p.compactRevision, err = p.queryCompactRevision(ctx); err != nil || p.compactRevision <= revision {
		return err
	}
	// A restore by this package marks its revision as compacted, in a new row.
	var compactRowID int64
	if err := p.queryRow(ctx, `SELECT id FROM kine WHERE name = '`+compactKey+`'`, &compactRowID); err != nil {
		return err
	}
	if compactRowID > p.cursor.Revision {
		return newHistoryError(ReasonHistoryDiverged, "the store was restored after revision %d", p.cursor.Revision)
	}
	return newHistoryError(ReasonHistoryLost, "the store was compacted to revision %d, and had been read only up to %d",
		p.compactRevision, revision)
}

// checkSameHistory fails if the last rows that were read have changed, as after a restore from a dump or a failover to
// a replica that was behind.
func (p *changesPoll) checkSameHistory(ctx context.Context) error {
	c := p.cursor
	var hasKeyRow, hasLastRow bool
	err := p.scanChanges(ctx, fmt.Sprintf("id IN (%d, %d)", c.KeyRowID, c.Revision), func(r *row) error {
		isKeyRow := r.id == c.KeyRowID && hashEncodedRow(r.encodeIdentity(nil)) == c.KeyRowSHA256
		hasKeyRow = hasKeyRow || isKeyRow
		hasLastRow = hasLastRow || (r.id == c.Revision && (isKeyRow || r.isFill()))
		return nil
	})
	switch {
	case err != nil || (hasKeyRow && hasLastRow):
		return err
	case c.KeyRowID <= p.compactRevision:
		return newHistoryError(ReasonHistoryLost, "compaction may have deleted revision %d, which identifies the store's history", c.KeyRowID)
	default:
		return newHistoryError(ReasonHistoryDiverged, "revision %d is missing or has changed, so the store was restored", c.Revision)
	}
}

func (p *changesPoll) readLateRows(ctx context.Context) error {
	ids, err := p.queryLateIDs(ctx)
	if err != nil || len(ids) == 0 {
		return err
	}
	if len(ids) > p.rowLimit {
		ids, p.hasMore = ids[:p.rowLimit], true
	}
	return p.scanChanges(ctx, "id IN ("+joinIDs(ids)+") ORDER BY id", func(r *row) error {
		if p.isFull() {
			return nil
		}
		switch isExpired := p.cursor.removeMissingID(r.id); {
		case !isExpired:
			p.cursor.Offset += int64(p.addRow(r))
		case !r.isFill():
			return newHistoryError(ReasonHistoryLost, "revision %d was committed long after the revisions that follow it", r.id)
		}
		return nil
	})
}

// queryLateIDs returns the missing ids that now exist, in ascending order. The query has no ORDER BY, with which the
// planner might scan the entire primary key.
func (p *changesPoll) queryLateIDs(ctx context.Context) ([]int64, error) {
	if len(p.cursor.Missing) == 0 {
		return nil, nil
	}
	var conditions []string
	for _, m := range p.cursor.Missing {
		conditions = append(conditions, fmt.Sprintf("id BETWEEN %d AND %d", m.First, m.Last))
	}
	return p.queryIDs(ctx, "SELECT id FROM kine WHERE "+strings.Join(conditions, " OR "))
}

func (p *changesPoll) readNewRows(ctx context.Context) error {
	var receivedCount int
	err := p.scanChanges(ctx, fmt.Sprintf("id > %d ORDER BY id LIMIT %d", p.cursor.Revision, p.rowLimit), func(r *row) error {
		receivedCount++
		if p.isBlocked = p.isBlocked || p.isFull() || !p.cursor.canAppend(r.id); !p.isBlocked {
			p.cursor.appendRow(r, p.addRow(r), p.startTime)
		}
		return nil
	})
	p.hasMore = p.hasMore || (receivedCount == p.rowLimit && !p.isBlocked)
	return err
}

// isFull is called for each received row, and records whether the row is left for the next poll.
func (p *changesPoll) isFull() bool {
	isFull := len(p.encodedRows) >= maxChangesSize
	p.hasMore = p.hasMore || isFull
	return isFull
}

func (p *changesPoll) addRow(r *row) (encodedSize int) {
	previousSize := len(p.encodedRows)
	p.encodedRows = r.encode(p.encodedRows)
	p.rowCount++
	return len(p.encodedRows) - previousSize
}

// scanChanges calls visit for each row that matches condition. The row is valid only during the call.
func (p *changesPoll) scanChanges(ctx context.Context, condition string, visit func(*row) error) error {
	var r row
	return p.forEachRow(ctx, "SELECT "+changeColumns+" FROM kine WHERE "+condition, func() error { return visit(&r) }, r.scanTargets()...)
}
