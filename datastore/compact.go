package datastore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultCompactMinRetain = 1000
	// The number of revisions in a batch adapts to compactionSettings.batchDuration, within these bounds.
	minCompactBatchSize, maxCompactBatchSize = 50, 100_000
	compactBatchTimeout                      = time.Minute
	// maxIDsPerStatement keeps an IN list within the memory limit of MySQL's range optimizer.
	maxIDsPerStatement = 5000
	// rowCost is the size of a value whose deletion takes about as long as that of a row's index entries.
	rowCost = 4 << 10
)

// compactionSettings holds the parts of a compaction that differ between engines.
type compactionSettings struct {
	// setUp is executed once in each session, and the others for each batch. beforeWrite begins its transaction.
	setUp, beforeRead, afterRead, beforeWrite, afterWrite []string
	// shouldPrefetch selects the next batch in a second session, while the first deletes the current one.
	shouldPrefetch bool
	// primaryKeyHint follows the table's name, and keeps the planner from scanning an index on name for GROUP BY.
	primaryKeyHint string
	// batchDuration is the intended duration of a batch's transaction.
	batchDuration time.Duration
	// minPause, if set, is the minimum time between two transactions. After a long one, the pause is half its duration.
	minPause time.Duration
	// maxBatchCost, if set, limits the bytes of a batch's values, plus rowCost for each row. The duration of one batch
	// does not predict that of the next if the sizes of the values change.
	maxBatchCost int64
}

// compactor holds the state of a running compaction.
type compactor struct {
	*session
	compactionSettings
	targetRevision, batchSize int64
	nextWriteTime             time.Time
	// prefetcher, unless it is nil, selects nextBatch.
	prefetcher *compactor
	nextBatch  *compactionBatch
}

// compactionBatch holds the rows to delete in order to raise the compact revision.
type compactionBatch struct {
	from, to int64
	// size is the compactor's batchSize with which to was chosen.
	size int64
	// Of the rows in [from, to], obsoleteCount are deleted and retainedIDs are not.
	obsoleteCount int64
	retainedIDs   []int64
	// olderIDs are the rows below from that are deleted.
	olderIDs []int64
}

// compactTo raises the compact revision to targetRevision. A kine that compacts concurrently is tolerated.
func (c *session) compactTo(ctx context.Context, targetRevision int64) error {
	settings, err := c.dialect.queryCompactionSettings(ctx, c)
	if err == nil {
		err = c.exec(ctx, settings.setUp...)
	}
	newCompactor := func(c *session) *compactor {
		return &compactor{session: c, compactionSettings: settings, targetRevision: targetRevision, batchSize: minCompactBatchSize}
	}
	compactor := newCompactor(c)
	if err == nil && settings.shouldPrefetch {
		var extraSession *session
		if extraSession, err = c.connectExtraSession(ctx, settings.setUp...); extraSession != nil {
			defer extraSession.close()
			compactor.prefetcher = newCompactor(extraSession)
		}
	}
	lastReportTime := time.Now()
	for revision := int64(-1); err == nil && revision < targetRevision; {
		if revision, err = compactor.runBatchWithRetry(ctx); err == nil && time.Since(lastReportTime) >= progressInterval {
			lastReportTime = time.Now()
			upgrade.Progress(ctx, "compacted to revision %d of %d", revision, targetRevision)
		}
	}
	return err
}

// runBatchWithRetry retries after a lock timeout or a deadlock, which the attempts of a stalled kine can cause.
func (c *compactor) runBatchWithRetry(ctx context.Context) (compactRevision int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, compactBatchTimeout)
	defer cancel()
	for {
		compactRevision, err = c.runBatch(ctx)
		if err = c.classifyError(ctx, err, ReasonQueryFailed); !errors.Is(err, ReasonLocked) {
			return compactRevision, err
		}
		_ = c.exec(ctx, "ROLLBACK") // SQLite has no transaction if BEGIN has failed.
		if syncutil.Sleep(ctx, syncutil.MinPollInterval) != nil {
			return 0, err
		}
	}
}

// runBatch compacts the next revisions, and returns the compact revision. It selects the rows before it takes a lock:
// only a compaction changes old rows, and commitBatch detects any other compaction.
func (c *compactor) runBatch(ctx context.Context) (int64, error) {
	from, err := c.queryCompactRevision(ctx)
	if err != nil || from >= c.targetRevision {
		return from, err
	}
	batch := c.nextBatch
	if c.nextBatch = nil; batch == nil || batch.from != from {
		if batch, err = c.selectBatch(ctx, from); err != nil {
			return 0, err
		}
	}
	if c.prefetcher != nil && batch.to < c.targetRevision {
		var prefetch sync.WaitGroup
		defer prefetch.Wait()
		c.prefetcher.batchSize = c.batchSize
		prefetch.Go(func() { c.prefetchBatch(ctx, batch.to) })
	}
	err = runSequentially(
		func() error { return syncutil.Sleep(ctx, time.Until(c.nextWriteTime)) },
		func() error { return c.exec(ctx, c.beforeWrite...) },
	)
	if err != nil {
		return 0, err
	}
	return c.commitBatch(ctx, batch)
}

// prefetchBatch sets nextBatch. The result does not depend on whether the previous batch has committed: that batch
// retains the row at from, and the deletion of an older row is idempotent. After an error the prefetcher is not used
// again, and the first session repeats the queries.
func (c *compactor) prefetchBatch(ctx context.Context, from int64) {
	batch, err := c.prefetcher.selectBatch(ctx, from)
	if err != nil {
		c.prefetcher.close() // This ends its transaction.
		c.prefetcher = nil
		return
	}
	c.nextBatch = batch
}

func (c *compactor) selectBatch(ctx context.Context, from int64) (*compactionBatch, error) {
	batch := &compactionBatch{from: from}
	return batch, runSequentially(
		func() error { return c.exec(ctx, c.beforeRead...) },
		func() error { return c.selectRange(ctx, batch) },
		func() error { return c.selectRows(ctx, batch) },
		func() error { return c.exec(ctx, c.afterRead...) },
	)
}

// selectRange sets batch.to and batch.size.
func (c *compactor) selectRange(ctx context.Context, batch *compactionBatch) error {
	var firstID int64
	err := c.queryRow(ctx, fmt.Sprintf("SELECT COALESCE(MIN(id), %[1]d) FROM kine WHERE id > %[1]d", batch.from), &firstID)
	for size := c.batchSize; err == nil; size /= 2 {
		if batch.size, batch.to = size, min(firstID+size, c.targetRevision); c.maxBatchCost == 0 || size == 0 {
			break
		}
		var cost int64
		err = c.queryRow(ctx, fmt.Sprintf(`SELECT COALESCE(SUM(%d + COALESCE(LENGTH(value), 0) + COALESCE(LENGTH(old_value), 0)), 0)
			FROM kine WHERE id > %d AND id <= %d`, rowCost, batch.from, batch.to), &cost)
		if cost <= c.maxBatchCost {
			break
		}
	}
	return err
}

func (b *compactionBatch) formatCondition() string {
	return fmt.Sprintf("id >= %d AND id <= %d AND name <> '%s'", b.from, b.to, compactKey)
}

// selectRows retains the last row of each key in the batch, unless that row is a tombstone. A tombstone at batch.to
// remains for a watch that starts there, and belongs to the next batch too.
//
// Unlike kine's statement, it never follows prev_revision to a row of another key.
func (c *compactor) selectRows(ctx context.Context, batch *compactionBatch) error {
	query := fmt.Sprintf(`
		SELECT row_count, last_id, tombstone_id,
			COALESCE((SELECT id FROM kine WHERE id = previous_id AND name = key_name AND previous_id < %d), 0)
		FROM (SELECT name AS key_name, COUNT(*) AS row_count, MAX(id) AS last_id, MIN(prev_revision) AS previous_id,
				MAX(CASE WHEN deleted <> 0 THEN id ELSE 0 END) AS tombstone_id
			FROM kine %s WHERE %s GROUP BY name) AS batch_keys`, batch.from, c.primaryKeyHint, batch.formatCondition())
	var rowCount, lastID, tombstoneID, previousID int64
	var tombstoneIDs []int64
	err := c.forEachRow(ctx, query, func() error {
		if lastID == tombstoneID && lastID < batch.to {
			batch.obsoleteCount, tombstoneIDs = batch.obsoleteCount+rowCount, append(tombstoneIDs, lastID)
			return nil
		}
		batch.obsoleteCount, batch.retainedIDs = batch.obsoleteCount+rowCount-1, append(batch.retainedIDs, lastID)
		if previousID > 0 {
			batch.olderIDs = append(batch.olderIDs, previousID)
		}
		return nil
	}, &rowCount, &lastID, &tombstoneID, &previousID)
	if err != nil {
		return err
	}
	return c.selectRowsOfDeletedKeys(ctx, batch, tombstoneIDs)
}

// selectRowsOfDeletedKeys selects every older row by its name, because one that remained would become the key's value.
func (c *compactor) selectRowsOfDeletedKeys(ctx context.Context, batch *compactionBatch, tombstoneIDs []int64) error {
	for chunk := range slices.Chunk(tombstoneIDs, maxIDsPerStatement) {
		// CROSS JOIN fixes the join order in SQLite.
		ids, err := c.queryIDs(ctx, fmt.Sprintf(`SELECT older.id FROM kine AS tombstone CROSS JOIN kine AS older
			WHERE tombstone.id IN (%s) AND older.name = tombstone.name AND older.id + 0 < %d`, joinIDs(chunk), batch.from))
		if err != nil {
			return err
		}
		batch.olderIDs = append(batch.olderIDs, ids...)
	}
	return nil
}

// commitBatch deletes the rows and raises the compact revision, unless that revision is no longer batch.from.
func (c *compactor) commitBatch(ctx context.Context, batch *compactionBatch) (int64, error) {
	updatedCount, err := c.execAndCountRows(ctx, fmt.Sprintf(
		`UPDATE kine SET prev_revision = %d WHERE name = '%s' AND COALESCE(prev_revision, 0) = %d`, batch.to, compactKey, batch.from))
	if err != nil {
		return 0, err
	}
	if updatedCount == 0 {
		return c.rollBackStaleBatch(ctx, batch.from)
	}
	startTime := time.Now()
	if err := c.deleteRows(ctx, batch); err != nil {
		return 0, err
	}
	if err := c.exec(ctx, "COMMIT"); err != nil {
		return 0, err
	}
	duration := max(time.Since(startTime), 1)
	if c.minPause > 0 {
		c.nextWriteTime = time.Now().Add(max(c.minPause, duration/2))
	}
	idealSize := batch.size * int64(c.batchDuration) / int64(duration)
	c.batchSize = max(min(idealSize, batch.size*3/2, maxCompactBatchSize), minCompactBatchSize)
	return batch.to, c.exec(ctx, c.afterWrite...)
}

// deleteRows deletes by range, which is faster than by id. The row count detects a row that selectRows has not seen.
func (c *compactor) deleteRows(ctx context.Context, batch *compactionBatch) error {
	if batch.obsoleteCount > 0 {
		statement := "DELETE FROM kine WHERE " + batch.formatCondition()
		if len(batch.retainedIDs) > 0 {
			statement += " AND id NOT IN (" + joinIDs(batch.retainedIDs) + ")"
		}
		deletedCount, err := c.execAndCountRows(ctx, statement)
		if err != nil {
			return err
		}
		if deletedCount != batch.obsoleteCount {
			return upgrade.Errorf(upgrade.Transient, ReasonSourceChanged,
				"revisions %d to %d were modified during their compaction: expected to delete %d rows, got %d",
				batch.from, batch.to, batch.obsoleteCount, deletedCount).WithHint("the batch was rolled back; run the step again")
		}
	}
	slices.Sort(batch.olderIDs)
	for chunk := range slices.Chunk(batch.olderIDs, maxIDsPerStatement) {
		if err := c.exec(ctx, "DELETE FROM kine WHERE id IN ("+joinIDs(chunk)+")"); err != nil {
			return err
		}
	}
	return nil
}

// rollBackStaleBatch returns the compact revision that another compaction has set.
func (c *compactor) rollBackStaleBatch(ctx context.Context, from int64) (int64, error) {
	if err := c.exec(ctx, "ROLLBACK"); err != nil {
		return 0, err
	}
	revision, err := c.queryCompactRevision(ctx)
	if err == nil && revision == from {
		return 0, c.newError(ReasonNoTable, errors.New("the table has no row "+compactKey))
	}
	return revision, err
}

func (c *session) execAndCountRows(ctx context.Context, statement string) (int64, error) {
	result, err := c.conn.ExecContext(ctx, statement)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// queryIDs returns the results of query in ascending order.
func (c *session) queryIDs(ctx context.Context, query string) (ids []int64, err error) {
	var id int64
	err = c.forEachRow(ctx, query, func() error { ids = append(ids, id); return nil }, &id)
	slices.Sort(ids)
	return ids, err
}

func joinIDs(ids []int64) string {
	literals := make([]string, len(ids))
	for i, id := range ids {
		literals[i] = strconv.FormatInt(id, 10)
	}
	return strings.Join(literals, ",")
}
