package datastore

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

type mysqlDialect struct{}

// The error number is parsed from the message: the driver's error has no accessor method, and this package must not
// import the driver.
var mysqlErrorNumberPattern = regexp.MustCompile(`\bError (\d+)(?: \(\w{5}\))?: `)

func (mysqlDialect) lookupReason(err error) upgrade.Reason {
	match := mysqlErrorNumberPattern.FindStringSubmatch(err.Error())
	if match == nil {
		return ""
	}
	// Many MySQL errors embed the operating system's error, as an errno or as text.
	if containsAny(err.Error(), "No space left", "error 28 ", "errno: 28 ") {
		return ReasonDiskFull
	}
	switch match[1] {
	case "1021", "1114", "3675":
		return ReasonDiskFull
	case "3159":
		return ReasonTLS
	case "1044", "1045", "1130", "1698", "1820", "1862", "3118", "4151":
		return ReasonCredentials
	case "1049":
		return ReasonNoDatabase
	case "1146", "1054":
		return ReasonNoTable
	case "1142", "1143", "1227":
		return ReasonDenied
	case "1036", "1290", "1792", "1836", "1874":
		return ReasonReadOnly
	case "1040", "1203", "1226":
		return ReasonConnections
	case "1205", "1213":
		return ReasonLocked
	case "1969", "3024":
		return ReasonTimeout
	case "1047", "1053", "1927":
		return ReasonUnreachable
	case "1062", "1264", "1366", "1406", "3988":
		return ReasonDoesNotFit
	default:
		return ReasonQueryFailed
	}
}

func (mysqlDialect) hints() dialectHints {
	return dialectHints{
		denied: "use kine's account, or grant SELECT on kine; " +
			"to see transactions and other accounts' sessions, GRANT PROCESS ON *.*",
		sessionViews: "information_schema.INNODB_TRX and SHOW PROCESSLIST",
		readOnly:     hintReadOnly,
		bloated:      hintReclaimPrefix + "during a period of low load",
	}
}

func (mysqlDialect) listIndexes() []index { return listKineIndexes() }

// newQueryScope also disables the cache of table statistics, which lasts a day by default, and selects the system time
// zone, in which INNODB_TRX reports its timestamps.
func (mysqlDialect) newQueryScope(lockTimeout, statementTimeout time.Duration) queryScope {
	statementTimeout = min(statementTimeout, time.Hour)
	return queryScope{begin: []string{fmt.Sprintf(
		`SET SESSION lock_wait_timeout = %[1]d, innodb_lock_wait_timeout = %[1]d, autocommit = 1, time_zone = 'SYSTEM'
		/*!80003 , information_schema_stats_expiry = 0, max_execution_time = %[2]d */ /*M! , max_statement_time = %.3[3]f */`,
		max(lockTimeout/time.Second, 1), statementTimeout.Milliseconds(), statementTimeout.Seconds())}}
}

func (mysqlDialect) listServerProbes(o *observer) []probe {
	return []probe{
		{"the server's settings", o.probeMySQLSettings},
		{"sessions", o.probeMySQLSessions},
		{"transactions and replication", o.probeMySQLTransactions},
	}
}

const mysqlKineTableCondition = `TABLE_SCHEMA = DATABASE() AND TABLE_NAME = 'kine'`

func (mysqlDialect) listTableProbes(o *observer) []probe {
	return []probe{
		o.newIndexProbe(`
			SELECT MAX(NON_UNIQUE) = 0, GROUP_CONCAT(COLUMN_NAME ORDER BY SEQ_IN_INDEX) FROM information_schema.STATISTICS
			WHERE ` + mysqlKineTableCondition + ` AND COLUMN_NAME IS NOT NULL
				/*!80003 AND IS_VISIBLE = 'YES' */ /*M!100600 AND IGNORED = 'NO' */
			GROUP BY INDEX_NAME`),
		o.newIDRangeProbe(`
			SELECT COLUMN_NAME, IF(DATA_TYPE = 'bigint', 9223372036854775807, IF(COLUMN_TYPE LIKE '%unsigned%', 4294967295, 2147483647))
			FROM information_schema.COLUMNS
			WHERE ` + mysqlKineTableCondition + ` AND COLUMN_NAME IN ('id', 'create_revision', 'prev_revision') ORDER BY 1`),
		{"size", o.probeMySQLSize},
	}
}

// mysqlVariables merges the results of SHOW statements. Unlike SELECT @@name, SHOW ignores unknown names.
func (c *session) queryMySQLVariables(ctx context.Context, queries ...string) (mysqlVariables, error) {
	values := mysqlVariables{}
	var name, value string
	storeValue := func() error { values[strings.ToLower(name)] = value; return nil }
	for _, query := range queries {
		if err := c.forEachRow(ctx, query, storeValue, &name, &value); err != nil {
			return nil, err
		}
	}
	return values, nil
}

// mysqlVariables maps the lower-case names of system and status variables to their values.
type mysqlVariables map[string]string

// parseInt returns 0 for a missing or non-numeric variable.
func (v mysqlVariables) parseInt(name string) int64 {
	n, _ := strconv.ParseInt(v[name], 10, 64)
	return n
}

const mysqlConnectionCountQuery = `SHOW GLOBAL STATUS LIKE 'Threads_connected'`

func (o *observer) probeMySQLSettings(ctx context.Context) error {
	v, err := o.queryMySQLVariables(ctx, mysqlConnectionCountQuery, `SHOW VARIABLES WHERE Variable_name IN ('version', 'max_connections',
		'read_only', 'super_read_only', 'innodb_read_only', 'transaction_read_only', 'tx_read_only', 'auto_increment_increment',
		'auto_increment_offset', 'wsrep_on', 'group_replication_group_name', 'group_replication_single_primary_mode',
		'innodb_snapshot_isolation')`)
	if err != nil {
		return err
	}
	o.Version, o.Server.SnapshotIsolation = v["version"], v["innodb_snapshot_isolation"] == "ON"
	o.recordConnectionUsage(v.parseInt("threads_connected"), v.parseInt("max_connections"))
	for _, name := range []string{"tx_read_only", "transaction_read_only", "read_only", "super_read_only", "innodb_read_only"} {
		if v[name] != "" && v[name] != "OFF" {
			o.Server.ReadOnly = formatSetting(name, v[name])
		}
	}
	for _, name := range []string{"auto_increment_offset", "auto_increment_increment"} {
		if v.parseInt(name) > 1 {
			o.IDs.NonSequential = formatSetting(name, v[name])
		}
	}
	switch {
	case v["wsrep_on"] == "ON":
		o.Server.MultiMaster = "a Galera cluster"
	case v["group_replication_group_name"] != "" && v["group_replication_single_primary_mode"] == "OFF":
		o.Server.MultiMaster = "a multi-primary replication group"
	}
	return nil
}

// probeMySQLSessions reads the process list, in which an account always sees its own sessions.
func (o *observer) probeMySQLSessions(ctx context.Context) error {
	var used, limit int64
	var lockWaitSeconds float64
	err := o.queryRow(ctx, `
		SELECT COALESCE(SUM(USER = SUBSTRING_INDEX(USER(), '@', 1)), 0), @@max_user_connections,
			COALESCE(MAX(IF(DB = DATABASE() AND STATE LIKE 'Waiting for %lock', TIME, 0)), 0),
			COALESCE(MAX(USER = 'system user' AND (COMMAND LIKE 'Slave%' OR STATE LIKE '%source%' OR STATE LIKE '%master%')), 0)
		FROM information_schema.PROCESSLIST`, &used, &limit, &lockWaitSeconds, &o.Server.Replica)
	o.recordConnectionUsage(used, limit)
	o.Sessions.LongestLockWait = secondsToDuration(lockWaitSeconds)
	return err
}

// probeMySQLTransactions requires the PROCESS privilege. Its failure also signals that probeMySQLSessions saw only
// this account's sessions.
func (o *observer) probeMySQLTransactions(ctx context.Context) error {
	var oldestSeconds, lockWaitSeconds float64
	err := o.queryRow(ctx, `
		SELECT COALESCE(MAX(TIMESTAMPDIFF(SECOND, trx_started, NOW())), 0),
			COALESCE(MAX(IF(DB = DATABASE(), TIMESTAMPDIFF(SECOND, trx_wait_started, NOW()), 0)), 0)
		FROM information_schema.INNODB_TRX LEFT JOIN information_schema.PROCESSLIST ON ID = trx_mysql_thread_id`,
		&oldestSeconds, &lockWaitSeconds)
	o.Sessions.OldestTransaction = secondsToDuration(oldestSeconds)
	o.Sessions.LongestLockWait = max(o.Sessions.LongestLockWait, secondsToDuration(lockWaitSeconds))
	return err
}

func (o *observer) probeMySQLSize(ctx context.Context) error {
	var autoIncrement int64
	err := o.queryRow(ctx, `SELECT DATA_LENGTH + INDEX_LENGTH + DATA_FREE, DATA_FREE, COALESCE(AUTO_INCREMENT, 0)
		FROM information_schema.TABLES WHERE `+mysqlKineTableCondition, &o.Size.Total, &o.Size.Unused, &autoIncrement)
	// The statistics may be stale, but InnoDB never allocates an id below the highest existing one.
	o.IDs.Next = max(autoIncrement, o.Revision+1)
	return err
}
