package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// CheckTarget returns the error with which [RestoreBackup] would currently reject store, or nil. It modifies nothing.
func CheckTarget(ctx context.Context, store *Store) error {
	if err := store.validate("store"); err != nil {
		return err
	}
	if err := store.checkNoCluster(ctx); err != nil {
		return err
	}
	if err := store.checkRestorePrivileges(ctx); err != nil {
		return err
	}
	if err := store.checkRemovedSQLiteFileNotOpen(ctx); err != nil {
		return err
	}
	if err := store.checkUnused(ctx); !isTableAbsent(err) {
		return err
	}
	return nil
}

// isTableAbsent reports whether err means that there is no kine table. That includes a hot journal: a read-only
// connection cannot roll back a killed restore, and the restore checks the table again after the rollback.
func isTableAbsent(err error) bool {
	return errors.Is(err, ReasonNoDatabase) || errors.Is(err, ReasonNoTable) || errors.Is(err, ReasonHotJournal)
}

// checkNoCluster returns ReasonNotEmpty if the store contains cluster data. It modifies nothing.
func (s *Store) checkNoCluster(ctx context.Context) error {
	_, err := s.findCompletedRestore(ctx, BackupInfo{}, false)
	return err
}

// checkTableEmpty returns ReasonNotEmpty if the table has any row other than those that kine writes on its first start.
func (c *session) checkTableEmpty(ctx context.Context) error {
	const query = `SELECT 1 FROM kine WHERE name IS NULL OR name NOT IN ('` + compactKey + `', '` + healthKey + `') LIMIT 1`
	if err := c.queryRow(ctx, query, new(int)); err != nil {
		return ignoreNoRows(err)
	}
	return upgrade.Errorf(upgrade.Failed, ReasonNotEmpty, "the target database is not empty").Unapplied().
		WithHint("restore into a new database or file; or stop the servers, then back up and drop this database")
}

// findCompletedRestore returns a description of the restore if wasAttempted is true and the store contains the backup
// that info describes. It returns "" for an empty or absent table, and ReasonNotEmpty for any other data.
func (s *Store) findCompletedRestore(ctx context.Context, info BackupInfo, wasAttempted bool) (description string, err error) {
	return s.findCompletedLoad(ctx, wasAttempted,
		func(ctx context.Context, c *session) (string, error) { return c.describeRestore(ctx, info) })
}

// findCompletedLoad is findCompletedRestore for the data for which describe returns a description.
func (s *Store) findCompletedLoad(
	ctx context.Context, wasAttempted bool, describe func(context.Context, *session) (string, error),
) (description string, err error) {
	err = s.withSession(ctx, AccessInspect, func(ctx context.Context, c *session) (err error) {
		// The marker is read second, so a restore that commits between the queries is not mistaken for other data.
		notEmptyErr := c.checkTableEmpty(ctx)
		if !wasAttempted || (notEmptyErr != nil && !errors.Is(notEmptyErr, ReasonNotEmpty)) {
			return notEmptyErr
		}
		if description, err = describe(ctx, c); description != "" {
			return nil
		}
		return cmp.Or(err, notEmptyErr)
	})
	if isTableAbsent(err) {
		return "", nil
	}
	if description != "" {
		path, _ := s.resolveSQLitePath(ctx) // It has just succeeded in withSession.
		for _, logPath := range listPreservedLogs(path) {
			description += "; the previous database's log is preserved as " + logPath
		}
	}
	return description, err
}

// describeRestore returns "" unless the table was restored from the backup that info describes. A restore is atomic, so
// its marker proves that every row was loaded.
func (c *session) describeRestore(ctx context.Context, info BackupInfo) (string, error) {
	revision, marker, err := c.queryRestoreMarker(ctx)
	if marker == formatRestoreMarker(info) {
		return fmt.Sprintf("%s contains %s; bumped to revision %d", c.Store, info, revision), nil
	}
	if err != nil || marker != "" {
		return "", err
	}
	// The run may have been started by the first release, which loaded the rows unchanged and wrote no marker.
	var lastRow row
	err = c.queryRow(ctx, fmt.Sprintf("SELECT %s FROM kine WHERE id = %d", kineColumns, info.Revision), lastRow.scanTargets()...)
	if err == nil && hashEncodedRow(lastRow.encode(nil)) == info.LastRowSHA256 {
		return fmt.Sprintf("%s contains %s; the revision was not bumped, so restart every client that has a watch", c.Store, info), nil
	}
	return "", ignoreNoRows(err)
}

// checkRestorePrivileges returns an error if the server would deny a statement of the restore. It modifies nothing.
func (s *Store) checkRestorePrivileges(ctx context.Context) error {
	if s.endpoint.Engine == SQLite {
		return nil
	}
	check := func(access Access) error {
		return s.withSession(ctx, access, func(ctx context.Context, c *session) error {
			return s.dialect.checkPrivileges(ctx, c, access != AccessCreate)
		})
	}
	err := check(AccessInspect)
	if errors.Is(err, ReasonNoDatabase) && s.callerPool == nil {
		if err = check(AccessCreate); errors.Is(err, ReasonCredentials) {
			return wrapCreateDatabaseError(err)
		}
	}
	return err
}

func (s *Store) newPrivilegeError(message, hint string) error {
	return s.newError(ReasonDenied, errors.New(message)).Unapplied().WithHint(hint)
}

func wrapCreateDatabaseError(err error) error {
	e := upgrade.AsError(err).WithHint("create the database manually, and restore again")
	e.Message = "the database does not exist, and cannot be created"
	return e
}

// CheckUnused returns [ReasonInUse] if another client, such as kine, is connected to store, and [ReasonDenied] if the
// account cannot see every client.
func CheckUnused(ctx context.Context, store *Store) error {
	if err := store.validate("store"); err != nil {
		return err
	}
	err := store.withSession(ctx, AccessInspect, func(ctx context.Context, c *session) error { return c.checkSessionsVisible(ctx) })
	if err != nil {
		return err
	}
	return store.checkUnused(ctx)
}

// checkUnused calls waitForExclusiveAccess in a new session.
func (s *Store) checkUnused(ctx context.Context) error {
	return s.withSession(ctx, AccessInspect, func(ctx context.Context, c *session) error { return c.waitForExclusiveAccess(ctx) })
}

// waitForExclusiveAccess closes the idle connections of the caller's pool, and returns ReasonInUse if the database still
// has another session after a short wait.
func (c *session) waitForExclusiveAccess(ctx context.Context) error {
	if c.callerPool != nil {
		for range c.callerPool.Stats().Idle {
			if idleConn, err := c.callerPool.Conn(ctx); err == nil {
				discardConn(idleConn)
			}
		}
	}
	return retryWhileInUse(ctx, func() error { return c.checkNoOtherSession(ctx) })
}

// retryWhileInUse retries check for about two seconds, because a server lists a closed connection for a short time. The
// limit is a number of attempts, so the period is longer on an overloaded machine.
func retryWhileInUse(ctx context.Context, check func() error) error {
	err := check()
	for delay := 15 * time.Millisecond; delay < time.Second; delay *= 2 {
		isRetryable := errors.Is(err, ReasonInUse) || errors.Is(err, ReasonDenied)
		if !isRetryable || syncutil.Sleep(ctx, delay) != nil {
			break
		}
		// If ctx has expired, the previous error is more informative than the timeout.
		if nextErr := check(); nextErr == nil || checkContext(ctx) == nil {
			err = nextErr
		}
	}
	return err
}

func (c *session) checkNoOtherSession(ctx context.Context) error {
	sessionCount, err := c.dialect.countOtherSessions(ctx, c)
	if err != nil || sessionCount == 0 {
		return err
	}
	if detector, ok := c.driver.(PoolerDetector); ok {
		if isPooled, _ := detector.IsPooled(ctx, c.conn); isPooled { // After an error, the generic message applies.
			return upgrade.Errorf(upgrade.Blocked, ReasonInUse, "the endpoint is a connection pooler, such as PgBouncer, and the database "+
				"has other sessions; the pooler's idle connections cannot be distinguished from those of a running kine").On(c.String()).
				WithHint("once every server has stopped, run RECONNECT on PgBouncer's admin console, or restart the pooler")
		}
	}
	return c.newInUseError()
}

func (s *Store) newInUseError() error {
	hint := "stop every server of the cluster and any other client; see " + s.dialect.hints().sessionViews
	if s.endpoint.Engine != SQLite {
		hint += "; a connection pooler, such as PgBouncer or ProxySQL, must close its idle connections too"
	}
	return upgrade.Errorf(upgrade.Blocked, ReasonInUse, "the database is in use by another client").On(s.String()).WithHint(hint)
}
