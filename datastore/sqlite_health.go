package datastore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"syscall"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

type sqliteDialect struct{}

// lookupReason matches SQLite's messages, because its drivers have no common error type.
func (sqliteDialect) lookupReason(err error) upgrade.Reason {
	switch text := err.Error(); {
	case errors.Is(err, fs.ErrNotExist):
		return ReasonNoDatabase
	case errors.Is(err, fs.ErrPermission), containsAny(text, "unable to open database file"):
		return ReasonDenied
	case containsAny(text, "no such table", "no such column"):
		return ReasonNoTable
	case errors.Is(err, syscall.ENOSPC), containsAny(text, "disk is full"):
		return ReasonDiskFull
	case containsAny(text, "is locked"):
		return ReasonLocked
	case containsAny(text, "readonly database"):
		return ReasonReadOnly
	case containsAny(text, "not a database", "malformed"):
		return ReasonCorrupt
	default:
		return ""
	}
}

func (sqliteDialect) hints() dialectHints {
	return dialectHints{
		denied:        "run as the user that owns the database file and its directory",
		rebuildOutage: "writes to the Kubernetes API, while the database is rebuilt",
		indexOutage:   "writes to the Kubernetes API, while the index is built",
		sessionViews:  "the processes that have the file open",
		readOnly:      "make the database file and its directory writable",
		bloated:       hintReclaimPrefix + "which blocks writes; kine 0.14.15 and later also reclaim the space on start",
	}
}

func (sqliteDialect) listIndexes() []index {
	return listKineIndexes(index{
		name: "kine_id_compact_rev_key_with_prev_revision_index", columns: "id,name,prev_revision",
		predicate: "name != '" + compactKey + "' AND prev_revision != 0", isOptional: true,
	})
}

// newQueryScope runs all queries in one transaction, so SQLite's uninterruptible wait for a lock occurs at most once.
func (sqliteDialect) newQueryScope(lockTimeout, _ time.Duration) queryScope {
	return queryScope{begin: []string{formatBusyTimeoutPragma(lockTimeout), "BEGIN"}, end: []string{"ROLLBACK"}}
}

func formatBusyTimeoutPragma(timeout time.Duration) string {
	return fmt.Sprintf("PRAGMA busy_timeout = %d", timeout.Milliseconds())
}

func (sqliteDialect) listServerProbes(o *observer) []probe {
	return []probe{{"the file", o.probeSQLiteFile}}
}

func (sqliteDialect) listTableProbes(o *observer) []probe {
	return []probe{
		o.newIndexProbe(`
			SELECT "unique", COALESCE((SELECT group_concat(name) FROM (SELECT name FROM pragma_index_info(i.name) ORDER BY seqno)), '')
			FROM pragma_index_list('kine') AS i WHERE NOT partial`),
		{"the type of the keys", func(ctx context.Context) error {
			return o.queryRow(ctx, `SELECT type = 'INTEGER' FROM pragma_table_info('kine') WHERE name = 'name'`, &o.IntegerNames)
		}},
		{"the sequence", func(ctx context.Context) error {
			var lastID int64
			err := o.queryRow(ctx, `SELECT seq FROM sqlite_sequence WHERE name = 'kine'`, &lastID)
			o.IDs.Next, o.IDs.Limit = max(lastID, o.Revision)+1, math.MaxInt64
			return ignoreNoRows(err)
		}},
	}
}

const sqlitePathQuery = `SELECT file FROM pragma_database_list WHERE name = 'main'`

func (o *observer) probeSQLiteFile(ctx context.Context) error {
	var path, journalMode, lockingMode string
	err := o.queryRow(ctx, `SELECT sqlite_version(), (`+sqlitePathQuery+`), journal_mode, locking_mode,
			page_count * page_size, freelist_count * page_size
		FROM pragma_journal_mode, pragma_locking_mode, pragma_page_count, pragma_freelist_count, pragma_page_size`,
		&o.Version, &path, &journalMode, &lockingMode, &o.Size.Total, &o.Size.Unused)
	if err != nil {
		return err
	}
	// The driver opens an unused WAL database as immutable, which hides its journal mode. It signals that by setting
	// locking_mode to exclusive.
	o.Server.NoWAL = journalMode != "wal" && lockingMode != "exclusive" && o.Size.Total > 0
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.Mode()&0o222 == 0 {
		o.Server.ReadOnly = formatSetting("the file's mode", info.Mode())
	}
	if wal, err := os.Stat(path + walSuffix); err == nil {
		o.Size.WAL = wal.Size()
	}
	o.PreservedLogs = listPreservedLogs(path)
	if lockingMode == "exclusive" {
		o.unlockedFile = &fileVersion{path, info.ModTime()}
	}
	return nil
}

// fileVersion detects modifications of a file by its modification time.
type fileVersion struct {
	path    string
	modTime time.Time
}

func (v *fileVersion) hasChanged() bool {
	info, err := os.Stat(v.path)
	return err != nil || !info.ModTime().Equal(v.modTime)
}

// probeSQLiteIntegrity reads every page, because a corrupt page fails only the queries that access it.
func (o *observer) probeSQLiteIntegrity(ctx context.Context) error {
	deadline, _ := ctx.Deadline()
	timeout := time.Until(deadline) * 9 / 10
	if o.Server.NoWAL { // The read blocks every write, including the renewal of leases.
		timeout = min(timeout, o.opts.RenewDeadline/10)
	}
	checkCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var result string
	err := o.queryRow(checkCtx, `PRAGMA quick_check(1)`, &result)
	switch {
	case err == nil && result == "ok":
		return nil
	case err != nil && checkContext(checkCtx) != nil && !errors.Is(ctx.Err(), context.Canceled):
		return upgrade.Errorf(upgrade.Transient, ReasonIntegrityUnknown,
			"quick_check did not read %s within %s", formatSize(o.Size.Total), timeout.Round(time.Millisecond)).
			WithHint("increase HealthOptions.Timeout and enable the write-ahead log, or set SkipIntegrityCheck")
	case o.unlockedFile != nil && o.unlockedFile.hasChanged():
		return upgrade.Errorf(upgrade.Transient, ReasonIntegrityUnknown, "another process modified the file during quick_check").
			WithHint("run the check again")
	case err != nil:
		return err
	default:
		return o.newError(ReasonCorrupt, fmt.Errorf("quick_check reports: %s", result))
	}
}
