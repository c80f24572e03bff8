// Package sqlite is the SQLite driver for package datastore. It uses modernc.org/sqlite, which does not need cgo.
//
// Two SQLite libraries in one process release each other's POSIX file locks. A program that embeds kine with another
// SQLite library must pass a pool of that library to [datastore.FromDB] instead.
package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"modernc.org/sqlite"
	lib "modernc.org/sqlite/lib"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/atomicfile"
)

// Driver opens SQLite files.
type Driver struct{}

// Engine returns [datastore.SQLite].
func (Driver) Engine() datastore.Engine { return datastore.SQLite }

// Connector implements [datastore.Driver]. It ignores the endpoint's parameters, because some of them modify the file.
func (Driver) Connector(ctx context.Context, e datastore.Endpoint, access datastore.Access) (driver.Connector, error) {
	if access == datastore.AccessCreate {
		if err := createPrivateFile(e.DSN()); err != nil {
			return nil, err
		}
	}
	// SQLite creates the -wal and -shm files next to the target of a symbolic link.
	path, err := filepath.EvalSymlinks(e.DSN())
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(err, fmt.Errorf("%s is not a regular file", path))
	}
	switch {
	case access == datastore.AccessWrite || access == datastore.AccessCreate:
		return newConnector(path, "mode=rw"), nil
	case !isUnusedWALDatabase(ctx, path):
		return newConnector(path, "mode=ro"), nil
	case access == datastore.AccessInspect:
		// Without immutable=1, SQLite would create the -wal and -shm files. The locking mode only signals to the health
		// check that the journal mode is hidden.
		return newConnector(path, "mode=ro&immutable=1&_pragma=locking_mode(exclusive)"), nil
	default:
		// A long read needs locks, because kine may start during it. Only a read-write connection removes the -wal and
		// -shm files when it closes.
		return newConnector(path, "mode=rw&_pragma=query_only(1)"), nil
	}
}

// createPrivateFile creates path with mode 0600 unless it exists. SQLite would create it world-readable.
func createPrivateFile(path string) error {
	if err := atomicfile.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return f.Close()
}

// isUnusedWALDatabase reports whether the database is in WAL mode but has no -wal file, which means that no process has
// it open. SQLite cannot open such a database with nolock=1, which is the test. Reading the header directly is unsafe:
// closing that descriptor would release the POSIX locks of this process's other connections.
func isUnusedWALDatabase(ctx context.Context, path string) bool {
	if _, err := os.Stat(path + "-wal"); err == nil {
		return false
	}
	conn, err := newConnector(path, "mode=ro&nolock=1&_pragma=schema_version").Connect(ctx)
	if err == nil {
		_ = conn.Close()
	}
	sqliteErr, ok := errors.AsType[*sqlite.Error](err)
	return ok && sqliteErr.Code() == lib.SQLITE_CANTOPEN
}

// connector is a [driver.Connector] whose value is a file: URI.
type connector string

func newConnector(path, parameters string) connector {
	u := url.URL{Scheme: "file", Path: "/" + strings.TrimPrefix(filepath.ToSlash(path), "/"), RawQuery: parameters}
	return connector(u.String())
}

func (c connector) Connect(context.Context) (driver.Conn, error) { return c.Driver().Open(string(c)) }
func (connector) Driver() driver.Driver                          { return &sqlite.Driver{} }
