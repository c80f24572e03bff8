package datastore

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// repairDialect is the engine-specific part of [Compact] and [RepairSchema].
type repairDialect interface {
	queryCompactionSettings(ctx context.Context, c *session) (compactionSettings, error)
	// reclaimSpace rebuilds the table.
	reclaimSpace(ctx context.Context, c *session) error
	// buildColumnRepair returns the statements that fix the columns' types, the collation and the sequence, if health needs that.
	buildColumnRepair(health Health) []string
	// replaceIndex creates an index, in place of any unusable index with its name.
	replaceIndex(ctx context.Context, c *session, missing index) error
}

const (
	// serverBatchDuration can be long, because a compaction locks no row that a write needs.
	serverBatchDuration = 200 * time.Millisecond
	// repairLockTimeout limits the time for which a statement that waits for a table lock blocks all later queries.
	repairLockTimeout = 2 * time.Second
)

// queryCompactionSettings keeps each transaction short, because it blocks all writes. A blocked writer polls for the
// lock every 25 ms during its first 128 ms, and every 50 ms until 228 ms. The pause spans two polls, because one can
// collide with another writer. The checkpoint blocks no writer, so it runs during the pause.
func (sqliteDialect) queryCompactionSettings(ctx context.Context, c *session) (compactionSettings, error) {
	settings := compactionSettings{
		setUp: []string{"PRAGMA cache_size = -65536"}, beforeWrite: []string{"BEGIN IMMEDIATE"}, primaryKeyHint: "NOT INDEXED",
		batchDuration: 40 * time.Millisecond, minPause: 55 * time.Millisecond, maxBatchCost: 16 << 20,
	}
	var journalMode string
	if err := c.exec(ctx, formatBusyTimeoutPragma(repairLockTimeout)); err != nil {
		return settings, err
	}
	err := c.queryRow(ctx, "PRAGMA journal_mode", &journalMode)
	if journalMode == "wal" { // A power failure can then lose the last batches, but cannot corrupt the file.
		settings.setUp = append(settings.setUp, "PRAGMA synchronous = NORMAL", "PRAGMA wal_autocheckpoint = 0")
		settings.afterWrite = []string{"PRAGMA wal_checkpoint(PASSIVE)"}
	}
	return settings, err
}

// reclaimSpace also runs a checkpoint, without which the file would not shrink.
func (sqliteDialect) reclaimSpace(ctx context.Context, c *session) error {
	if err := c.exec(ctx, formatBusyTimeoutPragma(repairLockTimeout), "VACUUM"); err != nil {
		return err
	}
	var isBusy bool
	err := c.queryRow(ctx, "PRAGMA wal_checkpoint(TRUNCATE)", &isBusy, new(int), new(int))
	if isBusy {
		upgrade.Progress(ctx, "a long read has delayed the checkpoint, so the file shrinks only at kine's next one")
	}
	return err
}

// buildColumnRepair edits the table's definition in place, as kine's schema migration does. Unlike that migration, it
// makes a running kine reload the schema, and converts the keys that the old type has stored as numbers.
func (sqliteDialect) buildColumnRepair(health Health) []string {
	if !health.IntegerNames {
		return nil
	}
	return []string{
		formatBusyTimeoutPragma(repairLockTimeout), "BEGIN IMMEDIATE", "PRAGMA writable_schema = ON",
		`UPDATE sqlite_schema SET sql = replace(sql, 'name INTEGER', 'name TEXT') WHERE type = 'table' AND name = 'kine'`,
		"PRAGMA writable_schema = RESET",
		"CREATE VIEW kine_quorate_reload AS SELECT 1", "DROP VIEW kine_quorate_reload", // These increase the schema version.
		`UPDATE kine SET name = CAST(name AS TEXT) WHERE name < ''`, // Numbers sort before text.
		"COMMIT",
	}
}

func (sqliteDialect) replaceIndex(ctx context.Context, c *session, missing index) error {
	return c.exec(ctx, formatBusyTimeoutPragma(repairLockTimeout),
		"BEGIN IMMEDIATE", "DROP INDEX IF EXISTS "+missing.name, missing.buildCreateStatement(), "COMMIT")
}

var postgresRepairSettings = fmt.Sprintf("SET LOCAL lock_timeout = %d; %s", repairLockTimeout.Milliseconds(), postgresDisableTimeouts)

func (postgresDialect) queryCompactionSettings(context.Context, *session) (compactionSettings, error) {
	begin := []string{"BEGIN ISOLATION LEVEL READ COMMITTED; " + postgresRepairSettings +
		"; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"}
	return compactionSettings{
		beforeRead: begin, afterRead: []string{"COMMIT"}, beforeWrite: begin, shouldPrefetch: true, batchDuration: serverBatchDuration,
	}, nil
}

// execOutsidePostgresTransaction executes statements that a transaction does not allow. A lockTimeout of 0 is unlimited.
func (c *session) execOutsidePostgresTransaction(ctx context.Context, lockTimeout time.Duration, statements ...string) error {
	defer func() { _ = c.exec(ctx, "RESET lock_timeout; RESET statement_timeout") }() // A pooler reuses the session.
	settings := fmt.Sprintf("SET lock_timeout = %d; SET statement_timeout = 0", lockTimeout.Milliseconds())
	return c.exec(ctx, append([]string{settings}, statements...)...)
}

// reclaimSpace checks the table's file, because VACUUM only warns if the account does not own the table.
func (postgresDialect) reclaimSpace(ctx context.Context, c *session) error {
	const fileQuery = `SELECT pg_relation_filenode('kine')::bigint`
	var oldFile, newFile int64
	err := runSequentially(
		func() error { return c.queryRow(ctx, fileQuery, &oldFile) },
		func() error {
			return c.execOutsidePostgresTransaction(ctx, repairLockTimeout, "VACUUM (FULL, ANALYZE) kine")
		},
		func() error { return c.queryRow(ctx, fileQuery, &newFile) },
	)
	if err == nil && newFile == oldFile {
		return c.newPrivilegeError("the account does not own the table kine, so VACUUM has skipped it", "use kine's account")
	}
	return err
}

// buildColumnRepair does what kine's schema migrations do, in one transaction and with one rewrite of the table.
func (postgresDialect) buildColumnRepair(health Health) []string {
	if len(health.IDs.Narrow) == 0 && health.WrongCollation == "" && !health.isSequenceBehind() {
		return nil
	}
	var clauses []string
	if len(health.IDs.Narrow) > 0 {
		clauses = append(clauses, "ALTER id TYPE BIGINT, ALTER create_revision TYPE BIGINT, ALTER prev_revision TYPE BIGINT")
	}
	if health.WrongCollation != "" {
		clauses = append(clauses, `ALTER name TYPE TEXT COLLATE "C"`)
	}
	lockingStatement := "LOCK TABLE kine IN EXCLUSIVE MODE" // No row may be inserted while the sequence is set.
	if len(clauses) > 0 {
		lockingStatement = "ALTER TABLE kine " + strings.Join(clauses, ", ")
	}
	return []string{
		"BEGIN ISOLATION LEVEL READ COMMITTED; " + postgresRepairSettings, lockingStatement,
		`DO $$ DECLARE sequence text := pg_get_serial_sequence('kine', 'id'); BEGIN
			EXECUTE format('ALTER SEQUENCE %s AS BIGINT NO MAXVALUE', sequence);
			EXECUTE format('SELECT setval(%L, MAX(id)) FROM kine HAVING MAX(id) >= (SELECT last_value FROM %s)', sequence, sequence);
		END $$`,
		"ANALYZE kine (id, name, deleted, prev_revision)", "COMMIT",
	}
}

// replaceIndex blocks no query, not even while it waits for older transactions, so it has no lock timeout. A build that
// fails or is interrupted leaves an invalid index, which a check reports as missing and the next attempt drops.
func (postgresDialect) replaceIndex(ctx context.Context, c *session, missing index) error {
	dropIndex := "DROP INDEX CONCURRENTLY IF EXISTS " + missing.name
	createIndex := strings.Replace(missing.buildCreateStatement(), "INDEX", "INDEX CONCURRENTLY", 1)
	err := c.execOutsidePostgresTransaction(ctx, 0, dropIndex, createIndex)
	if isUniqueViolation(err) { // No later attempt can succeed.
		_ = c.execOutsidePostgresTransaction(ctx, repairLockTimeout, dropIndex)
	}
	return err
}

var mysqlRepairSettings = fmt.Sprintf("%s, autocommit = 1, lock_wait_timeout = %[2]d, innodb_lock_wait_timeout = %[2]d",
	mysqlDisableTimeouts, repairLockTimeout/time.Second)

func (mysqlDialect) queryCompactionSettings(context.Context, *session) (compactionSettings, error) {
	return compactionSettings{
		setUp:       []string{mysqlRepairSettings, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"},
		beforeWrite: []string{"START TRANSACTION"}, primaryKeyHint: "FORCE INDEX (PRIMARY)",
		shouldPrefetch: true, batchDuration: serverBatchDuration,
	}, nil
}

// reclaimSpace avoids OPTIMIZE TABLE, which reports a failure as an ordinary result.
func (mysqlDialect) reclaimSpace(ctx context.Context, c *session) error {
	err := c.exec(ctx, mysqlRepairSettings, "ALTER TABLE kine FORCE, ALGORITHM = INPLACE, LOCK = NONE")
	// An online rebuild also replays the writes that the unique index has rejected, and has a limited log of writes.
	if err != nil && containsAny(err.Error(), "Error 1062", "Error 1799") {
		return upgrade.Errorf(upgrade.Transient, ReasonQueryFailed, "concurrent writes have interrupted the rebuild of the table").
			WithHint("run the step during a period of lower load")
	}
	return err
}

func (mysqlDialect) buildColumnRepair(health Health) []string {
	if len(health.IDs.Narrow) == 0 {
		return nil
	}
	return []string{mysqlRepairSettings,
		`ALTER TABLE kine MODIFY id BIGINT UNSIGNED AUTO_INCREMENT, MODIFY create_revision BIGINT UNSIGNED, MODIFY prev_revision BIGINT UNSIGNED`}
}

func (mysqlDialect) replaceIndex(ctx context.Context, c *session, missing index) error {
	var columnCount int
	err := c.queryRow(ctx, `SELECT COUNT(*) FROM information_schema.STATISTICS
		WHERE `+mysqlKineTableCondition+` AND INDEX_NAME = '`+missing.name+`'`, &columnCount)
	if err != nil {
		return err
	}
	// An invisible index still enforces uniqueness, so one statement must replace it.
	statement := "ALTER TABLE kine "
	if columnCount > 0 {
		statement += "DROP INDEX " + missing.name + ", "
	}
	statement += fmt.Sprintf("ADD %s %s (%s)", missing.sqlKeyword(), missing.name, missing.columns)
	// If the definition is the same, the server keeps the old index and its visibility.
	makeVisible := fmt.Sprintf(
		"ALTER TABLE kine /*!80003 ALTER INDEX %[1]s VISIBLE */ /*M!100600 ALTER INDEX %[1]s NOT IGNORED */", missing.name)
	return c.exec(ctx, mysqlRepairSettings, statement, makeVisible)
}
