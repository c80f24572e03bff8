package datastore

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

const mysqlDisableTimeouts = `SET SESSION net_write_timeout = 3600, net_read_timeout = 3600, sql_select_limit = 18446744073709551615
	/*!80003 , max_execution_time = 0 */ /*M! , max_statement_time = 0 */`

const mysqlLoadSettings = mysqlDisableTimeouts + `, sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1`

func (mysqlDialect) buildSnapshotStatements(context.Context) []string {
	return []string{mysqlDisableTimeouts, `SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ`, `START TRANSACTION READ ONLY`}
}

func quoteMySQLIdentifier(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

func (mysqlDialect) buildCreateDatabaseStatements(name string) []string {
	return []string{"CREATE DATABASE " + quoteMySQLIdentifier(name)}
}

// checkPrivileges executes statements on a nonexistent table. The server checks privileges and read-only settings before
// it looks up the table, so this covers roles and wildcard grants, and modifies nothing.
func (mysqlDialect) checkPrivileges(ctx context.Context, c *session, databaseExists bool) error {
	table := "kine_quorate_absent"
	if !databaseExists {
		table = quoteMySQLIdentifier(c.endpoint.Database) + "." + table
	}
	// A rename needs ALTER, DROP, CREATE and INSERT.
	statements := []string{"RENAME TABLE " + table + " TO " + table + "2", "SELECT 1 FROM " + table}
	if databaseExists && c.exec(ctx, "SELECT 1 FROM kine WHERE 1 = 0") == nil {
		statements = append(statements, "LOCK TABLES "+table+" WRITE")
	}
	for _, statement := range statements {
		err := c.classifyError(ctx, c.exec(ctx, statement), ReasonQueryFailed)
		switch {
		case errors.Is(err, ReasonDenied) || errors.Is(err, ReasonCredentials):
			return c.newPrivilegeError("the account lacks a privilege that a restore needs: "+upgrade.AsError(err).Cause.Error(),
				"grant ALL on the database, or SELECT, INSERT, CREATE, ALTER, DROP and LOCK TABLES")
		case err != nil && !errors.Is(err, ReasonNoTable) && !errors.Is(err, ReasonNoDatabase):
			return err
		}
	}
	return c.checkSessionsVisible(ctx)
}

func (mysqlDialect) countOtherSessions(ctx context.Context, c *session) (sessionCount int, err error) {
	err = c.queryRow(ctx, `SELECT COUNT(*) FROM information_schema.PROCESSLIST
		WHERE DB = DATABASE() AND ID <> CONNECTION_ID() AND USER <> 'system user'`, &sessionCount)
	if err != nil || sessionCount > 0 {
		return sessionCount, err
	}
	return 0, c.checkMySQLProcessList(ctx)
}

// checkSessionsVisible returns an error if the account cannot see every session, and therefore could not verify
// exclusive access after the servers have stopped.
func (c *session) checkSessionsVisible(ctx context.Context) error {
	if c.endpoint.Engine != MySQL {
		return nil
	}
	return retryWhileInUse(ctx, func() error { return c.checkMySQLProcessList(ctx) })
}

// checkMySQLProcessList fails if the process list omits a session. Without the PROCESS privilege, the list contains
// only this account's sessions.
func (c *session) checkMySQLProcessList(ctx context.Context) error {
	err := c.queryRow(ctx, `SELECT COUNT(*) FROM information_schema.INNODB_TRX`, new(int))
	if err == nil || c.dialect.lookupReason(err) != ReasonDenied {
		return err
	}
	var visibleCount int64
	if err := c.queryRow(ctx, `SELECT COUNT(*) FROM information_schema.PROCESSLIST`, &visibleCount); err != nil {
		return err
	}
	status, err := c.queryMySQLVariables(ctx, mysqlConnectionCountQuery)
	if err == nil && status.parseInt("threads_connected") > visibleCount {
		return c.newError(ReasonDenied, errors.New("other accounts are connected, and this account cannot see which database they use")).
			WithHint("GRANT PROCESS ON *.* to the account")
	}
	return err
}

// restore loads a staging table and renames it, because MySQL cannot roll back CREATE TABLE. The rename fails if kine has
// created its own table in the meantime.
func (d mysqlDialect) restore(ctx context.Context, r *restorer) error {
	// The indexes are part of CREATE TABLE, because adding them later would read every value again.
	var indexes []string
	for _, index := range d.listIndexes() {
		indexes = append(indexes, fmt.Sprintf("%s %s (%s)", index.sqlKeyword(), index.name, index.columns))
	}
	const dropStaging = `DROP TABLE IF EXISTS ` + mysqlStagingTable
	err := runSequentially(
		func() error {
			return r.exec(ctx, mysqlLoadSettings, dropStaging,
				`CREATE TABLE `+mysqlStagingTable+` (id BIGINT UNSIGNED AUTO_INCREMENT, name VARCHAR(630) CHARACTER SET ascii,
					created INTEGER, deleted INTEGER, create_revision BIGINT UNSIGNED, prev_revision BIGINT UNSIGNED, lease INTEGER,
					value MEDIUMBLOB, old_value MEDIUMBLOB, PRIMARY KEY (id), `+strings.Join(indexes, ", ")+`) ENGINE = InnoDB`)
		},
		func() error { return r.loadMySQLRows(ctx) },
		func() error { return r.exec(ctx, `ANALYZE TABLE `+mysqlStagingTable) },
		func() error { return r.checkBeforeCommit(ctx) },
		func() error { return r.dropEmptyTable(ctx, `LOCK TABLES kine WRITE`) },
		func() error { return r.exec(ctx, `UNLOCK TABLES`, `RENAME TABLE `+mysqlStagingTable+` TO kine`) },
	)
	if err != nil {
		_ = r.exec(ctx, `UNLOCK TABLES`, dropStaging)
	}
	return err
}

// loadMySQLRows uses autocommit, because only the rename makes the rows visible to kine. A second connection keeps the
// server busy while the first waits for the disk; further connections only lower the page fill factor.
//
// The old values are half of a typical table, and InnoDB writes each byte four times, so they are omitted.
func (r *restorer) loadMySQLRows(ctx context.Context) error {
	config := insertConfig{maxRowsPerStatement: 1000, formatPlaceholder: formatQuestionMark, omitOldValues: true}
	if r.file.info.Bytes > maxBatchSize {
		extraSession, err := r.connectExtraSession(ctx, mysqlLoadSettings)
		if err != nil {
			return err
		}
		if extraSession != nil {
			defer extraSession.close()
			config.extraSessions = []*session{extraSession}
		}
	}
	return r.loadRows(ctx, mysqlStagingTable, config)
}
