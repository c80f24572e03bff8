// Package postgres is the PostgreSQL driver for package datastore. Like kine, it uses github.com/jackc/pgx/v5, which
// also reads the PG* environment variables.
package postgres

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/upgrade"
)

// Driver connects to PostgreSQL.
type Driver struct{}

// Engine returns [datastore.PostgreSQL].
func (Driver) Engine() datastore.Engine { return datastore.PostgreSQL }

// Connector implements [datastore.Driver]. Unlike kine, it connects to the database "postgres" only for
// [datastore.AccessCreate].
func (Driver) Connector(ctx context.Context, e datastore.Endpoint, access datastore.Access) (driver.Connector, error) {
	config, err := pgx.ParseConfig(e.DSN())
	if err != nil {
		return nil, wrapConfigError(err)
	}
	if access == datastore.AccessCreate {
		config.Database = "postgres"
	}
	// Both modes use unnamed statements, which leave no state in a pooler's server connection. DescribeExec costs an
	// additional round trip, but receives rows in the binary format.
	config.DefaultQueryExecMode = pgx.QueryExecModeDescribeExec
	if access == datastore.AccessInspect {
		config.DefaultQueryExecMode = pgx.QueryExecModeExec
	}
	if dialer := e.Dialer(); dialer != nil { // The dialer also resolves the names.
		config.DialFunc = dialer.Dial
		config.LookupFunc = func(_ context.Context, name string) ([]string, error) { return []string{name}, nil }
	}
	// After a timeout, pgx sends a cancel request from a background goroutine. With an unresponsive server that goroutine
	// would outlive the call, so all sockets are tied to ctx.
	dial := config.DialFunc
	config.DialFunc = func(dialCtx context.Context, network, address string) (net.Conn, error) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		conn, err := dial(dialCtx, network, address)
		if err == nil {
			context.AfterFunc(ctx, func() { _ = conn.Close() })
		}
		return conn, err
	}
	if slices.ContainsFunc(config.Fallbacks, func(f *pgconn.FallbackConfig) bool { return f.TLSConfig == nil }) {
		config.DialFunc = (&reusingDialer{dial: config.DialFunc}).dialOrReuse
		return optionalTLSConnector{stdlib.GetConnector(*config)}, nil
	}
	return stdlib.GetConnector(*config), nil
}

// optionalTLSConnector is used when pgx falls back to plaintext, as with its default sslmode=prefer. It removes "server
// refused TLS" from the errors of the connection attempts, because that is then never the cause of the failure.
type optionalTLSConnector struct{ driver.Connector }

func (c optionalTLSConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	attempts, ok := errors.AsType[joinedError](err)
	if !ok {
		return conn, err
	}
	relevantErrs := slices.DeleteFunc(slices.Clone(attempts.Unwrap()), func(err error) bool {
		return strings.Contains(err.Error(), "refused TLS")
	})
	return nil, cmp.Or(errors.Join(relevantErrs...), err)
}

type joinedError interface {
	error
	Unwrap() []error
}

// wrapConfigError keeps the cause from an error of pgx.ParseConfig and removes the URL, which may contain a password.
func wrapConfigError(err error) error {
	text := err.Error()
	cause := errors.New("invalid datastore endpoint: pgx cannot parse the URL")
	if _, detail, ok := strings.CutLast(text, "`: "); ok && !strings.Contains(text, "failed to parse as") {
		cause = errors.New(detail)
	}
	reason := upgrade.ReasonBadInput
	if strings.Contains(cause.Error(), "TLS") {
		reason = datastore.ReasonTLS
	}
	return upgrade.Invalidf(reason, "%w", cause).
		WithHint("check the endpoint's parameters and the paths of the TLS files")
}

var _ datastore.Copier = Driver{}

// Copy implements [datastore.Copier] with COPY in the binary format.
func (Driver) Copy(ctx context.Context, conn *sql.Conn, table string, columns []string, next func() ([]any, error)) error {
	return conn.Raw(func(raw any) error {
		c, ok := raw.(*stdlib.Conn)
		if !ok {
			return fmt.Errorf("expected a pgx connection, got %T", raw)
		}
		_, err := c.Conn().CopyFrom(ctx, pgx.Identifier{table}, columns, pgx.CopyFromFunc(next))
		return err
	})
}

var _ datastore.PoolerDetector = Driver{}

// IsPooled implements [datastore.PoolerDetector]. A pooler generates its own cancellation key, whose process ID differs
// from the backend's.
func (Driver) IsPooled(ctx context.Context, conn *sql.Conn) (isPooled bool, err error) {
	var backendPID uint32
	if err := conn.QueryRowContext(ctx, `SELECT pg_backend_pid()`).Scan(&backendPID); err != nil {
		return false, err
	}
	err = conn.Raw(func(raw any) error {
		c, ok := raw.(*stdlib.Conn)
		isPooled = ok && c.Conn().PgConn().PID() != backendPID
		return nil
	})
	return isPooled, err
}
