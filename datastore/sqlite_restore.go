package datastore

import (
	"context"
	"os"
	"slices"
)

func (sqliteDialect) buildSnapshotStatements(ctx context.Context) []string {
	return []string{formatBusyTimeoutPragma(computeLockTimeout(ctx)), "BEGIN"}
}

func (sqliteDialect) buildCreateDatabaseStatements(string) []string { return nil }

// checkPrivileges does nothing, because SQLite has no accounts. [Store.checkSQLiteWritable] checks file permissions.
func (sqliteDialect) checkPrivileges(context.Context, *session, bool) error { return nil }

func (sqliteDialect) countOtherSessions(ctx context.Context, c *session) (int, error) {
	var path string
	if err := c.queryRow(ctx, `PRAGMA database_list`, new(int), new(string), &path); err != nil {
		return 0, err
	}
	if _, err := os.Stat(path); err != nil {
		return 0, err
	}
	return countOpenDescriptors(path), nil
}

// restore runs in a single transaction, under an exclusive lock.
func (d sqliteDialect) restore(ctx context.Context, r *restorer) error {
	err := r.exec(ctx, formatBusyTimeoutPragma(computeLockTimeout(ctx)),
		`PRAGMA locking_mode = EXCLUSIVE`, `PRAGMA synchronous = FULL`, `BEGIN EXCLUSIVE`)
	if err != nil && d.lookupReason(err) == ReasonLocked {
		return r.newInUseError()
	}
	if err != nil {
		return err
	}
	config := insertConfig{maxRowsPerStatement: 25, formatPlaceholder: formatQuestionMark}
	// Each index that is built after the load costs a scan of the table. Rows arrive roughly in the order of the indexes
	// on revisions, so those are cheaper to maintain during the load.
	nameIndexes := slices.DeleteFunc(d.listIndexes(), func(i index) bool { return !i.startsWithName() })
	revisionIndexes := slices.DeleteFunc(d.listIndexes(), index.startsWithName)
	return runSequentially(
		func() error { return r.dropEmptyTable(ctx) },
		func() error {
			return r.exec(ctx, `CREATE TABLE kine (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, created INTEGER, deleted INTEGER,
				create_revision INTEGER, prev_revision INTEGER, lease INTEGER, value BLOB, old_value BLOB)`)
		},
		func() error { return r.createIndexes(ctx, revisionIndexes) },
		func() error { return r.loadRows(ctx, "kine", config) },
		func() error { return r.createIndexes(ctx, nameIndexes) },
		func() error { return r.checkBeforeCommit(ctx) },
		func() error { return r.exec(ctx, "COMMIT") },
		func() error {
			_ = r.exec(ctx, `PRAGMA journal_mode = WAL`) // The restore is complete, and kine also sets this mode.
			return nil
		},
	)
}
