package datastore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
)

// The suffixes of the log files that SQLite creates next to a database.
const (
	walSuffix     = "-wal"
	journalSuffix = "-journal"
)

// resolveSQLitePath returns the path of the database file without reading the file. It returns "" for other engines.
func (s *Store) resolveSQLitePath(ctx context.Context) (path string, err error) {
	switch {
	case s.endpoint.Engine != SQLite:
		return "", nil
	case s.callerPool != nil:
		err = s.callerPool.QueryRowContext(ctx, `PRAGMA database_list`).Scan(new(int), new(string), &path)
		return path, s.classifyError(ctx, err, ReasonUnreachable)
	}
	if resolved, err := filepath.EvalSymlinks(s.endpoint.DSN()); err == nil {
		return resolved, nil
	}
	return s.endpoint.DSN(), nil
}

func isNonEmptyFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Size() > 0
}

// hasRollbackJournal returns false for a caller's pool: resolving the path needs a connection, and the pool's only
// connection may be in use.
func (s *Store) hasRollbackJournal(ctx context.Context) bool {
	if s.callerPool != nil {
		return false
	}
	path, _ := s.resolveSQLitePath(ctx)
	return path != "" && isNonEmptyFile(path+journalSuffix)
}

// findOrphanedLogs returns the logs of a database that has been moved, deleted or truncated. They can contain its latest
// commits, and SQLite deletes them as soon as any connection reads an empty database at path.
func findOrphanedLogs(path string) (logs []string) {
	info, err := os.Stat(path)
	isMissing := errors.Is(err, fs.ErrNotExist) && path != ""
	if (isMissing || (err == nil && info.Size() == 0)) && isNonEmptyFile(path+walSuffix) {
		logs = append(logs, path+walSuffix)
	}
	// The rollback journal of an empty file belongs to an interrupted first transaction, and contains no data.
	if isMissing && isNonEmptyFile(path+journalSuffix) {
		logs = append(logs, path+journalSuffix)
	}
	return logs
}

// checkNoOrphanedLog must be called before a connection reads the database, which would delete an orphaned log.
func (s *Store) checkNoOrphanedLog(ctx context.Context) error {
	path, err := s.resolveSQLitePath(ctx)
	if logs := findOrphanedLogs(path); len(logs) > 0 {
		return s.newError(ReasonNoDatabase, fmt.Errorf("the file is missing or empty, but its log %s exists", logs[0])).
			WithHint("if the database was moved, move the log with it; kine would delete the log and create an empty cluster")
	}
	return err
}

// checkRemovedSQLiteFileNotOpen returns ReasonInUse if another process has a moved, deleted or truncated database open.
// It does not check an existing database, whose users SQLite's own locks detect.
func (s *Store) checkRemovedSQLiteFileNotOpen(ctx context.Context) error {
	path, err := s.resolveSQLitePath(ctx)
	if path == "" || isNonEmptyFile(path) {
		return err
	}
	return retryWhileInUse(ctx, func() error {
		if countOpenDescriptors(path) > 0 {
			return s.newInUseError()
		}
		return nil
	})
}

// preserveOrphanedLogs renames the logs that SQLite would delete when the restore creates a new database.
func (s *Store) preserveOrphanedLogs(ctx context.Context) error {
	if err := s.checkRemovedSQLiteFileNotOpen(ctx); err != nil {
		return err
	}
	path, err := s.resolveSQLitePath(ctx)
	for _, logPath := range findOrphanedLogs(path) {
		preservedPath := logPath + preservedLogInfix + time.Now().UTC().Format("20060102T150405.000000000Z")
		if err := atomicfile.Rename(logPath, preservedPath); err != nil {
			return s.classifyError(ctx, err, ReasonDenied)
		}
		upgrade.Progress(ctx, "preserved the previous database's log as %s", preservedPath)
	}
	return err
}

// listPreservedLogs returns the files that preserveOrphanedLogs has renamed for the database at path.
func listPreservedLogs(path string) (logs []string) {
	if path == "" {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Dir(path))
	for _, entry := range entries {
		suffix, ok := strings.CutPrefix(entry.Name(), filepath.Base(path))
		if ok && (strings.HasPrefix(suffix, walSuffix+preservedLogInfix) || strings.HasPrefix(suffix, journalSuffix+preservedLogInfix)) {
			logs = append(logs, path+suffix)
		}
	}
	return logs
}

// countOpenDescriptors counts other processes' file descriptors for the database at path or its write-ahead log. It
// returns 0 without /proc.
//
// The restore's exclusive lock already detects every process that uses the write-ahead log. This function also detects
// an idle kine in rollback-journal mode, which holds no lock, and a kine whose file was moved or deleted.
func countOpenDescriptors(path string) (count int) {
	ownPrefix := "/proc/" + strconv.Itoa(os.Getpid()) + "/"
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor)
		if strings.HasPrefix(descriptor, ownPrefix) || !strings.Contains(target, filepath.Base(path)) {
			continue
		}
		// Compare inodes and not paths, because the process may be in another mount namespace.
		openInfo, err := os.Stat(descriptor)
		if err == nil && slices.ContainsFunc([]string{path, path + walSuffix}, func(file string) bool {
			info, err := os.Stat(file)
			return target == file+" (deleted)" || (err == nil && os.SameFile(info, openInfo))
		}) {
			count++
		}
	}
	return count
}

// checkSQLiteWritable verifies that a restore can write the database and its journal, and creates the parent directory.
// It also rolls back a hot journal, which prevented the read-only checks from seeing whether the file contains a cluster.
func (s *Store) checkSQLiteWritable(ctx context.Context) error {
	path, err := s.resolveSQLitePath(ctx)
	if path == "" {
		return err
	}
	if err := atomicfile.Prepare(path); err != nil || !isNonEmptyFile(path) {
		return s.classifyError(ctx, err, ReasonDenied)
	}
	c, err := s.connect(ctx, AccessWrite)
	if err != nil {
		return err
	}
	err = s.classifyError(ctx, c.exec(ctx, formatBusyTimeoutPragma(0), "BEGIN IMMEDIATE", "ROLLBACK"), ReasonQueryFailed)
	c.close()
	if err != nil && !errors.Is(err, ReasonLocked) {
		return err
	}
	return s.checkNoCluster(ctx)
}
