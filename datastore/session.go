package datastore

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// session is a single connection to a Store.
type session struct {
	*Store
	conn *sql.Conn
	// privatePool owns conn, unless conn comes from Store.callerPool.
	privatePool *sql.DB
	// cancel cancels the context that was passed to [Driver.Connector], which closes the driver's sockets.
	cancel context.CancelFunc
}

// connect opens a session, which the caller must close. Its errors are classified.
func (s *Store) connect(ctx context.Context, access Access) (*session, error) {
	pemErr, err := s.endpoint.tls.check(ctx)
	if err != nil {
		return nil, s.classifyError(ctx, err, ReasonTLS)
	}
	if err := s.checkNoOrphanedLog(ctx); err != nil {
		return nil, err
	}
	primary, fallback := s.endpoint, s.endpoint.fallback
	if s.usesFallback.Load() {
		primary, fallback = *fallback, nil
	}
	c, err := s.dial(ctx, primary, access)
	if fallback != nil && errors.Is(err, ReasonCredentials) {
		c, err = s.dial(ctx, *fallback, access)
		if err == nil || errors.Is(err, ReasonNoDatabase) {
			s.usesFallback.Store(true)
		}
	}
	if pemErr != nil && errors.Is(err, ReasonTLS) {
		return nil, upgrade.Invalidf(ReasonTLS, "%w", pemErr).On(s.String()).
			WithHint("save the file as plain PEM; kine cannot read it either")
	}
	return c, err
}

// extraSessionTimeout limits the wait for an extra session. A pooler in session mode queues a client instead of rejecting it.
const extraSessionTimeout = 5 * time.Second

// connectExtraSession opens an [AccessWrite] session that only makes a call faster, and executes setUp in it. It returns
// nil if the server has no free connection, and for a caller's pool, which may be limited to one connection.
func (s *Store) connectExtraSession(ctx context.Context, setUp ...string) (*session, error) {
	if s.callerPool != nil {
		return nil, nil
	}
	ctx, cancel := context.WithCancel(ctx) // A deadline would also end the open session.
	timer := time.AfterFunc(extraSessionTimeout, cancel)
	c, err := s.connect(ctx, AccessWrite)
	if err == nil {
		err = c.exec(ctx, setUp...)
	}
	hasTimedOut := !timer.Stop()
	if err == nil && !hasTimedOut {
		c.cancel = cancel // This also cancels the session's own context.
		return c, nil
	}
	if c != nil {
		c.close()
	}
	cancel()
	if hasTimedOut || errors.Is(err, ReasonConnections) {
		return nil, nil
	}
	return nil, err
}

func (s *Store) dial(ctx context.Context, endpoint Endpoint, access Access) (*session, error) {
	c := &session{Store: s}
	err := s.classifyError(ctx, c.open(ctx, endpoint, access), ReasonUnreachable)
	if err == nil && endpoint.Engine == PostgreSQL {
		err = s.classifyError(ctx, c.rejectCockroachDB(ctx), ReasonQueryFailed)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *session) open(ctx context.Context, endpoint Endpoint, access Access) (err error) {
	ctx, c.cancel = context.WithCancel(ctx)
	if c.callerPool == nil {
		connector, err := c.driver.Connector(ctx, endpoint, access)
		if err != nil {
			return err
		}
		c.privatePool = sql.OpenDB(connector)
	}
	c.conn, err = cmp.Or(c.callerPool, c.privatePool).Conn(ctx)
	return err
}

// close closes the connection, which rolls back an open transaction.
func (c *session) close() {
	if c.conn != nil {
		discardConn(c.conn)
	}
	if c.privatePool != nil {
		_ = c.privatePool.Close()
	}
	c.cancel()
}

// discardConn closes the underlying connection instead of returning it to its pool.
func discardConn(conn *sql.Conn) {
	_ = conn.Raw(func(any) error { return driver.ErrBadConn })
}

// exec executes statements in order, and stops at the first error.
func (c *session) exec(ctx context.Context, statements ...string) error {
	for _, statement := range statements {
		if _, err := c.conn.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

// queryRow scans the first row of query into dest.
func (c *session) queryRow(ctx context.Context, query string, dest ...any) error {
	return c.conn.QueryRowContext(ctx, query).Scan(dest...)
}

// forEachRow scans each row of query into dest and then calls visit.
func (c *session) forEachRow(ctx context.Context, query string, visit func() error, dest ...any) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	rows, err := c.conn.QueryContext(ctx, query)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		err := rows.Scan(dest...)
		if err == nil {
			err = visit()
		}
		if err != nil {
			cancel() // Otherwise rows.Close would read all remaining rows.
			return err
		}
	}
	return rows.Err()
}

// queryRevision returns the highest id, or 0 if the table is empty.
func (c *session) queryRevision(ctx context.Context) (revision int64, err error) {
	err = c.queryRow(ctx, `SELECT COALESCE((SELECT MAX(id) FROM kine), 0)`, &revision)
	return revision, err
}

// queryCompactRevision avoids MAX(prev_revision), for which the query planner might scan the index on that column.
func (c *session) queryCompactRevision(ctx context.Context) (compactRevision int64, err error) {
	var revision int64
	err = c.forEachRow(ctx, `SELECT COALESCE(prev_revision, 0) FROM kine WHERE name = '`+compactKey+`'`, func() error {
		compactRevision = max(compactRevision, revision)
		return nil
	}, &revision)
	return compactRevision, err
}

// FetchRevision returns the highest id of the kine table, or 0 if the table is empty.
func FetchRevision(ctx context.Context, store *Store) (int64, error) {
	if err := store.validate("store"); err != nil {
		return 0, err
	}
	return store.fetchRevision(ctx)
}

// fetchRevision calls queryRevision in a new session.
func (s *Store) fetchRevision(ctx context.Context) (revision int64, err error) {
	err = s.withSession(ctx, AccessInspect, func(ctx context.Context, c *session) (err error) {
		revision, err = c.queryRevision(ctx)
		return err
	})
	return revision, err
}

// withSession runs a few short queries in a new session, with client-side and server-side timeouts.
func (s *Store) withSession(ctx context.Context, access Access, runQueries func(context.Context, *session) error) error {
	const timeout = 20 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	c, err := s.connect(ctx, access)
	if err != nil {
		return err
	}
	defer c.close()
	scope := s.dialect.newQueryScope(computeLockTimeout(ctx), timeout)
	if err = c.exec(ctx, scope.begin...); err == nil {
		err = s.classifyError(ctx, runQueries(ctx, c), ReasonQueryFailed)
		_ = c.exec(ctx, scope.end...)
	}
	return s.classifyError(ctx, err, ReasonQueryFailed)
}

// withWriteSession runs long statements in a new session. It cancels them if the server stops responding.
func (s *Store) withWriteSession(ctx context.Context, run func(context.Context, *session) error) error {
	return s.runWithWatchdog(ctx, 0, s.isResponding, func(ctx context.Context) error {
		c, err := s.connect(ctx, AccessWrite)
		if err != nil {
			return err
		}
		defer c.close()
		return s.classifyError(ctx, run(ctx, c), ReasonQueryFailed)
	})
}

// computeLockTimeout returns 2 seconds, or a quarter of the time until ctx's deadline if that is less. A lock is then
// reported as ReasonLocked and not as a generic timeout.
func computeLockTimeout(ctx context.Context) time.Duration {
	timeout := 2 * time.Second
	if deadline, ok := ctx.Deadline(); ok {
		timeout = max(min(timeout, time.Until(deadline)/4), time.Millisecond)
	}
	return timeout
}

func ignoreNoRows(err error) error {
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	}
	return err
}
