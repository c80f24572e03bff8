package datastore

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

const postgresDisableTimeouts = `SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0`

// buildSnapshotStatements turns off row_security, so that a policy that would hide rows causes an error. It turns off
// enable_sort, so that rows stream from the primary key without temporary files.
func (postgresDialect) buildSnapshotStatements(context.Context) []string {
	return []string{`BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; ` + postgresDisableTimeouts +
		`; SET LOCAL row_security = off; SET LOCAL enable_sort = off; SET LOCAL jit = off`}
}

func (postgresDialect) buildCreateDatabaseStatements(name string) []string {
	return []string{`CREATE DATABASE "` + strings.ReplaceAll(name, `"`, `""`) + `"`}
}

func (postgresDialect) checkPrivileges(ctx context.Context, c *session, databaseExists bool) error {
	var isReadOnly, canCreateDatabase, canCreateTable, canDropTable bool
	var role, schema string
	err := c.queryRow(ctx, `
		SELECT current_setting('transaction_read_only')::bool, rolcreatedb OR rolsuper,
			COALESCE(has_schema_privilege((SELECT oid FROM pg_namespace WHERE nspname = current_schema()), 'CREATE'), false),
			COALESCE((SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass('kine')), true),
			quote_ident(rolname), quote_ident(COALESCE(current_schema(), 'public'))
		FROM pg_roles WHERE rolname = current_user`,
		&isReadOnly, &canCreateDatabase, &canCreateTable, &canDropTable, &role, &schema)
	switch {
	case err != nil:
		return err
	case isReadOnly:
		return c.newError(ReasonReadOnly, errors.New("the server is a standby, or its transactions are read-only")).Unapplied()
	case !databaseExists && !canCreateDatabase:
		return c.newPrivilegeError("the database does not exist, and the account lacks CREATEDB",
			"create the database with OWNER "+role)
	case databaseExists && !canCreateTable:
		return c.newPrivilegeError("the account lacks CREATE on the schema "+schema,
			"in this database, run GRANT USAGE, CREATE ON SCHEMA "+schema+" TO "+role)
	case databaseExists && !canDropTable:
		return c.newPrivilegeError("the account does not own the table kine, which a restore replaces",
			"in this database, run ALTER TABLE kine OWNER TO "+role)
	default:
		return nil
	}
}

// countOtherSessions needs no privilege: pg_stat_activity lists every session, and hides only their details.
func (postgresDialect) countOtherSessions(ctx context.Context, c *session) (sessionCount int, err error) {
	if err := c.exec(ctx, `SELECT pg_stat_clear_snapshot()`); err != nil {
		return 0, err
	}
	err = c.queryRow(ctx, `SELECT COUNT(*) FROM pg_stat_activity
		WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL AND leader_pid IS NULL`,
		&sessionCount)
	return sessionCount, err
}

// restore runs in a single transaction.
func (d postgresDialect) restore(ctx context.Context, r *restorer) error {
	return runSequentially(
		func() error {
			// Select lz4 if it is available: the default TOAST compression would dominate the restore's duration.
			return r.exec(ctx, `BEGIN ISOLATION LEVEL READ COMMITTED; `+postgresDisableTimeouts,
				`SELECT set_config(name, 'lz4', true) FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)`)
		},
		func() error { return r.dropEmptyTable(ctx, `LOCK TABLE kine`) },
		func() error {
			return r.exec(ctx, `CREATE TABLE kine (id BIGSERIAL, name text COLLATE "C", created INTEGER, deleted INTEGER,
				create_revision BIGINT, prev_revision BIGINT, lease INTEGER, value bytea, old_value bytea)`)
		},
		func() error {
			formatPlaceholder := func(position int) string { return "$" + strconv.Itoa(position) }
			return r.loadRows(ctx, "kine", insertConfig{maxRowsPerStatement: 500, formatPlaceholder: formatPlaceholder})
		},
		func() error { return r.exec(ctx, `ALTER TABLE kine ADD PRIMARY KEY (id)`) },
		func() error { return r.createIndexes(ctx, d.listIndexes()) },
		func() error {
			return r.exec(ctx, fmt.Sprintf(`SELECT setval(pg_get_serial_sequence('kine', 'id'), %d)`, r.bumpedRevision),
				`ANALYZE kine (id, name, deleted, prev_revision)`)
		},
		func() error { return r.checkBeforeCommit(ctx) },
		func() error { return r.exec(ctx, "COMMIT") },
	)
}
