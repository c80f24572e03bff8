package datastore

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

type postgresDialect struct{}

// sqlStateError is implemented by the server errors of PostgreSQL drivers.
type sqlStateError interface {
	error
	SQLState() string
}

func (postgresDialect) lookupReason(err error) upgrade.Reason {
	serverErr, ok := errors.AsType[sqlStateError](err)
	if !ok {
		return ""
	}
	switch serverErr.SQLState() {
	case "28000":
		// pg_hba.conf may require TLS or a client certificate. "no encryption" in the message does not imply that,
		// because a server without TLS rejects a host with the same words.
		if strings.Contains(err.Error(), "certificate") {
			return ReasonTLS
		}
		return ReasonCredentials
	case "28P01":
		return ReasonCredentials
	case "3D000":
		return ReasonNoDatabase
	case "42P01", "42703":
		return ReasonNoTable
	case "42501":
		return ReasonDenied
	case "25006":
		return ReasonReadOnly
	case "53100":
		return ReasonDiskFull
	case "53300":
		return ReasonConnections
	case "55P03", "40P01":
		return ReasonLocked
	case "57014":
		return ReasonTimeout
	case "08000", "08003", "08006", "57P01", "57P02", "57P03":
		return ReasonUnreachable
	case "22003", "22021", "54000":
		return ReasonDoesNotFit
	default:
		return ReasonQueryFailed
	}
}

// rejectCockroachDB detects CockroachDB as kine does. It has different catalogs and no transactional schema changes.
func (c *session) rejectCockroachDB(ctx context.Context) error {
	var version string
	err := c.queryRow(ctx, `SELECT version()`, &version)
	if err != nil || !strings.Contains(strings.ToLower(version), "cockroachdb") {
		return err
	}
	return upgrade.Invalidf(ReasonUnsupported, "the server is CockroachDB, which this library does not support").
		WithHint("check and back it up with CockroachDB's tools")
}

func (postgresDialect) hints() dialectHints {
	return dialectHints{
		denied: "use kine's account, or grant SELECT on kine and kine_id_seq; " +
			"to see other accounts' sessions, GRANT pg_read_all_stats",
		rebuildOutage: "the Kubernetes API, while the table is rebuilt",
		sessionViews:  "pg_stat_activity and pg_prepared_xacts",
		readOnly:      hintReadOnly,
		bloated:       hintReclaimPrefix + "which locks the table; or run VACUUM kine, and check autovacuum",
	}
}

func (postgresDialect) listIndexes() []index {
	return listKineIndexes(index{name: "kine_list_query_index", columns: "name,id DESC,deleted", isOptional: true})
}

// newQueryScope uses transaction-local settings, so that a pooler cannot leak them into kine's sessions.
func (postgresDialect) newQueryScope(lockTimeout, statementTimeout time.Duration) queryScope {
	return queryScope{
		begin: []string{fmt.Sprintf(`BEGIN ISOLATION LEVEL READ COMMITTED;
			SET LOCAL lock_timeout = %d; SET LOCAL statement_timeout = %d;
			SET LOCAL enable_seqscan = off; SET LOCAL jit = off; SAVEPOINT probe`,
			lockTimeout.Milliseconds(), min(statementTimeout, time.Hour).Milliseconds())},
		afterError: []string{"ROLLBACK TO probe"},
		end:        []string{"ROLLBACK"},
	}
}

func (postgresDialect) listServerProbes(o *observer) []probe {
	return []probe{{"the server's role", o.probePostgresRole}, {"sessions", o.probePostgresSessions}}
}

func (postgresDialect) listTableProbes(o *observer) []probe {
	return []probe{
		o.newIndexProbe(`
			SELECT indisunique, array_to_string(ARRAY(
				SELECT attname FROM unnest(indkey) WITH ORDINALITY AS k(num, position)
				JOIN pg_attribute ON attrelid = indrelid AND attnum = num ORDER BY position), ',')
			FROM pg_index WHERE indrelid = 'kine'::regclass AND indisvalid AND indpred IS NULL`),
		o.newIDRangeProbe(`
			SELECT attname::text, CASE attlen WHEN 2 THEN 32767 WHEN 4 THEN 2147483647 ELSE 9223372036854775807 END
			FROM pg_attribute WHERE attrelid = 'kine'::regclass AND attname IN ('id', 'create_revision', 'prev_revision')
			UNION ALL SELECT 'the sequence', seqmax FROM pg_sequence WHERE seqrelid = pg_get_serial_sequence('kine', 'id')::regclass
			ORDER BY 1`),
		{"the sequence", o.probePostgresSequence},
		{"the collation", o.probePostgresCollation},
		{"size", o.probePostgresSize},
	}
}

// probePostgresCollation compares the order of sample keys under the collation of kine.name, which the UNION inherits,
// with their byte order.
func (o *observer) probePostgresCollation(ctx context.Context) error {
	return o.queryRow(ctx, `
		SELECT CASE WHEN array_agg(name ORDER BY name) = array_agg(name ORDER BY name COLLATE "C")
			THEN '' ELSE pg_collation_for(MIN(name)) END
		FROM (SELECT name FROM kine WHERE false
			UNION ALL
			SELECT unnest(ARRAY['/a-b', '/a.b', '/a/', '/a/10', '/a/9', '/a/B', '/a/a', '/a/z', '/a0', '/a:', '/a_', '/ab'])) AS samples`,
		&o.WrongCollation)
}

func (o *observer) probePostgresRole(ctx context.Context) error {
	var isReadOnly bool
	var server, account, database struct{ used, limit int64 }
	err := o.queryRow(ctx, `
		SELECT current_setting('server_version'), pg_is_in_recovery(), current_setting('transaction_read_only')::bool,
			COUNT(*), current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
				- COALESCE(current_setting('reserved_connections', true)::int, 0),
			COUNT(*) FILTER (WHERE usesysid = r.oid), MIN(CASE WHEN rolsuper THEN -1 ELSE rolconnlimit END),
			COUNT(*) FILTER (WHERE datid = d.oid), MIN(CASE WHEN rolsuper THEN -1 ELSE datconnlimit END)
		FROM pg_stat_get_activity(NULL), pg_roles r, pg_database d
		WHERE rolname = session_user AND datname = current_database() AND datid IS NOT NULL AND usesysid IS NOT NULL`,
		&o.Version, &o.Server.Replica, &isReadOnly,
		&server.used, &server.limit, &account.used, &account.limit, &database.used, &database.limit)
	if isReadOnly {
		o.Server.ReadOnly = formatSetting("transaction_read_only", "on")
	}
	o.recordConnectionUsage(server.used, server.limit)
	o.recordConnectionUsage(account.used, account.limit)
	o.recordConnectionUsage(database.used, database.limit)
	return err
}

func (o *observer) probePostgresSessions(ctx context.Context) error {
	var oldestSeconds, lockWaitSeconds float64
	var hiddenCount int
	err := o.queryRow(ctx, `
		WITH this_db AS (SELECT oid FROM pg_database WHERE datname = current_database())
		SELECT COALESCE(EXTRACT(epoch FROM clock_timestamp() - LEAST(MIN(xact_start),
				(SELECT MIN(prepared) FROM pg_prepared_xact() JOIN this_db ON dbid = this_db.oid))), 0)::float8,
			COALESCE(EXTRACT(epoch FROM clock_timestamp() - MIN(query_start) FILTER (WHERE wait_event_type = 'Lock')), 0)::float8,
			COUNT(*) FILTER (WHERE query = '<insufficient privilege>'),
			EXISTS (SELECT FROM pg_lock_status() l JOIN this_db ON database = this_db.oid WHERE relation = to_regclass('kine') AND granted
				AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
				AND NOT EXISTS (SELECT FROM pg_stat_get_activity(l.pid) WHERE usesysid IS NULL))
		FROM pg_stat_get_activity(NULL) JOIN this_db ON datid = this_db.oid
		WHERE pid <> pg_backend_pid() AND usesysid IS NOT NULL`,
		&oldestSeconds, &lockWaitSeconds, &hiddenCount, &o.Sessions.TableLocked)
	o.Sessions.OldestTransaction, o.Sessions.LongestLockWait = secondsToDuration(oldestSeconds), secondsToDuration(lockWaitSeconds)
	if err == nil && hiddenCount > 0 {
		return o.newError(ReasonDenied, errors.New("this account cannot see the transactions of other accounts in this database"))
	}
	return err
}

func (o *observer) probePostgresSequence(ctx context.Context) error {
	var quotedName string
	var increment, cache int64
	err := o.queryRow(ctx, `SELECT seqrelid::regclass::text, seqincrement, seqcache FROM pg_sequence
		WHERE seqrelid = pg_get_serial_sequence('kine', 'id')::regclass`, &quotedName, &increment, &cache)
	if err != nil {
		return fmt.Errorf("finding the sequence of kine.id: %w", err)
	}
	switch {
	case increment != 1:
		o.IDs.NonSequential = formatSetting("the sequence's INCREMENT", increment)
	case cache != 1:
		o.IDs.NonSequential = formatSetting("the sequence's CACHE", cache)
	}
	// The sequence is read after the revision, so concurrent writes cannot make it appear to be behind.
	return o.queryRow(ctx, `SELECT last_value + is_called::int FROM `+quotedName, &o.IDs.Next)
}

func (o *observer) probePostgresSize(ctx context.Context) error {
	var liveRowCount, deadRowCount float64
	err := o.queryRow(ctx, `SELECT pg_total_relation_size(t), pg_stat_get_live_tuples(t)::float8, pg_stat_get_dead_tuples(t)::float8
		FROM CAST('kine' AS regclass) AS t`, &o.Size.Total, &liveRowCount, &deadRowCount)
	if deadRowCount > 0 {
		o.Size.Unused = int64(float64(o.Size.Total) * deadRowCount / (liveRowCount + deadRowCount))
	}
	return err
}
