package datastore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"sync/atomic"

	"github.com/quorate-go/quorate/upgrade"
)

// Access is the access mode of a connection.
type Access int

// The access modes.
const (
	// AccessInspect is for a few short reads. It creates no file, not even a temporary one.
	AccessInspect Access = iota
	// AccessRead is for a long, consistent read.
	AccessRead
	// AccessWrite is for modifying an existing database.
	AccessWrite
	// AccessCreate is for a database that may not exist. It connects to the server without selecting the endpoint's
	// database. For SQLite, it creates the file.
	AccessCreate
)

// Driver connects to one engine. The subpackages postgres, mysql and sqlite implement it.
type Driver interface {
	Engine() Engine
	// Connector returns a connector for a single call. Its connections must not block after ctx is done, which happens
	// no later than the end of that call.
	Connector(ctx context.Context, endpoint Endpoint, access Access) (driver.Connector, error)
}

// PoolerDetector is an optional interface of a [Driver] that can detect a connection pooler, such as PgBouncer.
type PoolerDetector interface {
	// IsPooled reports whether the peer of conn is a pooler.
	IsPooled(ctx context.Context, conn *sql.Conn) (bool, error)
}

// Copier is an optional interface of a [Driver] that has a bulk load that is faster than INSERT.
type Copier interface {
	// Copy inserts into table each row that next returns, until next returns nil.
	Copy(ctx context.Context, conn *sql.Conn, table string, columns []string, next func() ([]any, error)) error
}

// Store is a kine database. Every call opens and closes its own connection, so a Store needs no Close method and a
// stale connection cannot hide a failover. It is safe for concurrent use.
type Store struct {
	endpoint Endpoint
	dialect  dialect
	// Exactly one of driver and callerPool is set, by Open and FromDB respectively.
	driver     Driver
	callerPool *sql.DB
	// usesFallback is set once the server has accepted the credentials of endpoint.fallback.
	usesFallback *atomic.Bool
}

// Open returns the store at endpoint, using the first of drivers that supports its engine. It does not connect.
func Open(endpoint Endpoint, drivers ...Driver) (*Store, error) {
	if endpoint.dsn == nil {
		return nil, upgrade.BadInput("Open: endpoint must be a result of ParseEndpoint, got %s", endpoint)
	}
	dialect := lookupDialect(endpoint.Engine)
	for _, d := range drivers {
		if d != nil && d.Engine() == endpoint.Engine && dialect != nil {
			return &Store{endpoint: endpoint, dialect: dialect, driver: d, usesFallback: new(atomic.Bool)}, nil
		}
	}
	return nil, upgrade.BadInput("Open: drivers contains no driver for engine %q", endpoint.Engine).
		WithHint("import datastore/" + string(endpoint.Engine) + " and pass its Driver to Open")
}

// FromDB returns a store that uses the caller's connection pool. Every call takes one connection and then discards it,
// so that no session setting remains in the pool.
func FromDB(db *sql.DB, engine Engine) (*Store, error) {
	dialect := lookupDialect(engine)
	switch {
	case db == nil:
		return nil, upgrade.BadInput("FromDB: db must not be nil")
	case dialect == nil:
		return nil, upgrade.BadInput("FromDB: engine must be %q, %q or %q, got %q", SQLite, PostgreSQL, MySQL, engine)
	}
	return &Store{endpoint: Endpoint{Engine: engine}, dialect: dialect, callerPool: db, usesFallback: new(atomic.Bool)}, nil
}

// String returns the store's name, without the password. The result is part of stored step names.
func (s *Store) String() string {
	switch {
	case !s.isInitialized():
		return "no datastore"
	case s.callerPool != nil:
		return string(s.endpoint.Engine) + " datastore"
	default:
		return s.endpoint.String()
	}
}

func (s *Store) isInitialized() bool { return s != nil && s.dialect != nil }

// dialect contains the SQL and the error codes that differ between engines.
type dialect interface {
	healthDialect
	backupDialect
	repairDialect
	// lookupReason maps an error of the engine, from any driver, to a reason. It returns "" for other errors.
	lookupReason(err error) upgrade.Reason
}

// lookupDialect returns nil for an unknown engine.
func lookupDialect(engine Engine) dialect {
	switch engine {
	case SQLite:
		return sqliteDialect{}
	case PostgreSQL:
		return postgresDialect{}
	case MySQL:
		return mysqlDialect{}
	default:
		return nil
	}
}
