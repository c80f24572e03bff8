package datastore

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	// maxBatchSize is the size in bytes at which no further row is added to an INSERT statement.
	maxBatchSize = 1 << 20
	// rowCountStep is the preferred divisor of a statement's row count, so that few distinct statements are prepared.
	rowCountStep = 25
)

// insertConfig configures the INSERT statements for a driver that is not a [Copier].
type insertConfig struct {
	maxRowsPerStatement int
	// formatPlaceholder returns the placeholder of the argument at position, which starts at 1.
	formatPlaceholder func(position int) string
	// extraSessions execute statements concurrently with the restorer's own session.
	extraSessions []*session
	// omitOldValues stores NULL as each key's old_value. Kine reads it only for a watch above the compact revision.
	omitOldValues bool
}

func formatQuestionMark(int) string { return "?" }

func (config insertConfig) buildStatement(table string, valueCount int) string {
	var statement strings.Builder
	fmt.Fprintf(&statement, "INSERT INTO %s (%s) VALUES (", table, kineColumns)
	for i := range valueCount {
		switch {
		case i%kineColumnCount != 0:
			statement.WriteString(",")
		case i > 0:
			statement.WriteString("),(")
		}
		statement.WriteString(config.formatPlaceholder(i + 1))
	}
	return statement.String() + ")"
}

// isReusable reports whether later batches are likely to have the same valueCount.
func isReusable(valueCount int) bool { return valueCount%(rowCountStep*kineColumnCount) == 0 }

// insertBatches executes one statement for each batch. It keeps the reusable ones prepared.
func (config insertConfig) insertBatches(ctx context.Context, c *session, table string, batches <-chan []any) error {
	statementByValueCount := map[int]*sql.Stmt{}
	defer func() {
		for _, statement := range statementByValueCount {
			_ = statement.Close()
		}
	}()
	for values := range batches {
		var err error
		statement := statementByValueCount[len(values)]
		if statement == nil && isReusable(len(values)) {
			if statement, err = c.conn.PrepareContext(ctx, config.buildStatement(table, len(values))); err != nil {
				return err
			}
			statementByValueCount[len(values)] = statement
		}
		if statement != nil {
			_, err = statement.ExecContext(ctx, values...)
		} else {
			_, err = c.conn.ExecContext(ctx, config.buildStatement(table, len(values)), values...)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readBatch returns the arguments of the next statement. hasMore is false once next is exhausted.
func (config insertConfig) readBatch(next rowIterator) (values []any, hasMore bool, err error) {
	for size := 0; len(values) < config.maxRowsPerStatement*kineColumnCount && size < maxBatchSize; {
		row, err := next()
		if row == nil || err != nil {
			return values, false, err
		}
		values, size = row.appendValues(values), size+row.size()
		if size >= maxBatchSize*7/8 && isReusable(len(values)) {
			break
		}
	}
	return values, true, nil
}

// loadRows loads the backup's live rows into table, followed by the rows that bump the revision.
func (r *restorer) loadRows(ctx context.Context, table string, config insertConfig) error {
	err := r.file.readRows(ctx, "restored", func(next rowIterator) error {
		if config.omitOldValues {
			next = omitOldValues(next)
		}
		marker := cmp.Or(r.request.marker, formatRestoreMarker(r.file.info))
		next = r.liveRows.filterRows(next, newBumpRows(marker, r.bumpedRevision))
		copier, ok := r.driver.(Copier)
		if !ok {
			return r.insertRows(ctx, table, config, next)
		}
		var values []any
		return copier.Copy(ctx, r.conn, table, strings.Split(kineColumns, ", "), func() ([]any, error) {
			row, err := next()
			if row == nil || err != nil {
				return nil, err
			}
			values = row.appendValues(values[:0])
			return values, nil
		})
	})
	if err == nil {
		upgrade.Progress(ctx, "loaded %d keys; finalizing the table", len(r.liveRows.idByKey))
	}
	return err
}

// omitOldValues returns copies, because the backup's reader verifies its last row after it has returned it.
func omitOldValues(next rowIterator) rowIterator {
	var copied row
	return func() (*row, error) {
		r, err := next()
		if r == nil {
			return nil, err
		}
		copied = *r
		copied.blobs[oldValueBlob] = blob{}
		return &copied, err
	}
}

// insertRows decodes the next batch while the database executes the previous one. Statements use ctx and not groupCtx,
// because canceling one after an error would close the connection that must run the cleanup.
func (r *restorer) insertRows(ctx context.Context, table string, config insertConfig, next rowIterator) error {
	group, groupCtx := errgroup.WithContext(ctx)
	batches := make(chan []any)
	for _, c := range append([]*session{r.session}, config.extraSessions...) {
		group.Go(func() error { return config.insertBatches(ctx, c, table, batches) })
	}
	group.Go(func() error {
		defer close(batches)
		for {
			values, hasMore, err := config.readBatch(next)
			if err != nil || len(values) == 0 {
				return err
			}
			select {
			case batches <- values:
			case <-groupCtx.Done():
				return groupCtx.Err()
			}
			if !hasMore {
				return nil
			}
		}
	})
	return group.Wait()
}
