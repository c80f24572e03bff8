package sqlservers

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strings"
	"sync"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib" // Registers the driver "pgx".
	"github.com/moby/moby/api/types/container"
	"github.com/testcontainers/testcontainers-go"
	tcexec "github.com/testcontainers/testcontainers-go/exec"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Kind is a database product.
type Kind string

// The supported products.
const (
	PostgreSQL Kind = "postgres"
	MySQL      Kind = "mysql"
	MariaDB    Kind = "mariadb"
)

// Password is the password of the administrator: postgres or root.
const Password = "admin-s3cret"

// Options describes a server. The zero value is a small one that keeps its data in memory.
type Options struct {
	// Args are added to the server's command line.
	Args []string
	// OnDisk stores the data on disk instead of a tmpfs, for benchmarks.
	OnDisk bool
	// DataDirectory, which requires OnDisk, is a host directory in which the data persists after the server stops.
	DataDirectory string
	// StandbyOf makes the server a streaming standby of another PostgreSQL server.
	StandbyOf *Server
	// Files maps absolute paths in the container to world-readable contents.
	Files map[string][]byte
	// PreStartScript is a shell script that runs just before the server. The data is in /tmp/data.
	PreStartScript string
}

// Server is a running database server.
type Server struct {
	Kind Kind
	// Address is its host and port on loopback.
	Address string
	// Stop removes the server and its data.
	Stop func()

	container testcontainers.Container
}

// The same scripts start the official images and the one built from packages.
var productByKind = map[Kind]struct{ image, adminUser, initScript, serverCommand string }{
	PostgreSQL: {
		image: "postgres:17", adminUser: "postgres",
		initScript: `echo "$PGPASSWORD" >/tmp/password
			initdb -D /tmp/data -U postgres --pwfile /tmp/password -A scram-sha-256 -E UTF8 --locale C --no-sync`,
		serverCommand: `postgres -D /tmp/data -h 127.0.0.1 -p "$PGPORT" -k /tmp -c jit=off`, // The image lacks LLVM, which a costly query would load.
	},
	MySQL: {
		image: "mysql:8.4", adminUser: "root",
		initScript:    `mysqld --no-defaults --initialize-insecure --datadir=/tmp/data`,
		serverCommand: `mysqld ` + mysqlFlags + ` --mysqlx=OFF --secure-file-priv=NULL`,
	},
	MariaDB: {
		image: "mariadb:11.4", adminUser: "root",
		initScript: `mariadb-install-db --no-defaults --datadir=/tmp/data --skip-test-db --skip-name-resolve ` +
			`--auth-root-authentication-method=normal`,
		serverCommand: `mariadbd ` + mysqlFlags,
	},
}

const (
	mysqlFlags = `--no-defaults --datadir=/tmp/data --socket=/tmp/mysql.sock --pid-file=/tmp/mysql.pid --bind-address=127.0.0.1 ` +
		`--port="$PGPORT" --server-id="$PGPORT" --skip-name-resolve --init-file=/accounts.sql`
	mysqlAccountsSQL = "SET sql_log_bin = 0;\nDROP USER IF EXISTS 'root'@'127.0.0.1';\n" +
		"CREATE USER IF NOT EXISTS 'root'@'%' IDENTIFIED BY '" + Password + "';\nGRANT ALL ON *.* TO 'root'@'%' WITH GRANT OPTION;\n"
)

// Start runs a server, and waits until its administrator can connect.
func (d *Docker) Start(ctx context.Context, kind Kind, opts Options) (*Server, error) {
	if _, ok := productByKind[kind]; !ok {
		return nil, fmt.Errorf("unknown server kind %q", kind)
	}
	if opts.DataDirectory != "" {
		const nobodyID = 65534
		if err := errors.Join(os.MkdirAll(opts.DataDirectory, 0o700), os.Chown(opts.DataDirectory, nobodyID, nobodyID)); err != nil {
			return nil, err
		}
	}
	// Otherwise testcontainers-go would create a bridge network, which the private daemon does not support.
	provider, err := testcontainers.NewDockerProvider(testcontainers.WithDefaultBridgeNetwork("host"),
		testcontainers.WithLogger(log.New(io.Discard, "", 0)))
	if err != nil {
		return nil, err
	}
	address, releaseAddress, err := testutil.ClaimAddress()
	if err != nil {
		return nil, err
	}
	s := &Server{Kind: kind, Address: address}
	_, port, _ := net.SplitHostPort(address)
	s.container, err = provider.RunContainer(ctx, d.newContainerRequest(kind, port, opts))
	s.Stop = sync.OnceFunc(func() {
		_ = testcontainers.TerminateContainer(s.container, testcontainers.StopTimeout(0))
		releaseAddress()
	})
	if err == nil {
		err = s.waitUntilReady(ctx)
	}
	if err != nil {
		s.Stop()
		return nil, fmt.Errorf("starting %s: %w", kind, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.servers = append(d.servers, s)
	return s, nil
}

func (d *Docker) newContainerRequest(kind Kind, port string, opts Options) testcontainers.ContainerRequest {
	product := productByKind[kind]
	initScript := product.initScript
	if opts.StandbyOf != nil {
		initScript = `pg_basebackup -D /tmp/data --write-recovery-conf --checkpoint fast --no-sync -d postgres://postgres@` +
			opts.StandbyOf.Address
	}
	if opts.DataDirectory != "" {
		initScript = `if [ -z "$(ls /tmp/data)" ]; then ` + initScript + `; fi`
	}
	newFile := func(path, content string) testcontainers.ContainerFile {
		return testcontainers.ContainerFile{Reader: strings.NewReader(content), ContainerFilePath: path, FileMode: 0o644}
	}
	files := []testcontainers.ContainerFile{newFile("/accounts.sql", mysqlAccountsSQL)}
	for path, content := range opts.Files {
		files = append(files, newFile(path, string(content)))
	}
	script := initScript + "\n" + opts.PreStartScript + "\n" + fmt.Sprintf(supervisorScript, product.serverCommand)
	return testcontainers.ContainerRequest{
		Image:      cmp.Or(os.Getenv("QUORATE_"+strings.ToUpper(string(kind))+"_IMAGE"), d.image, product.image),
		User:       "nobody",
		Entrypoint: []string{"sh", "-ec", script, "sh"},
		Cmd:        opts.Args,
		Env:        map[string]string{"PGHOST": "/tmp", "PGPORT": port, "PGUSER": "postgres", "PGPASSWORD": Password},
		Files:      files,
		HostConfigModifier: func(config *container.HostConfig) {
			config.NetworkMode, config.ShmSize = "host", 1<<30
			if opts.DataDirectory != "" {
				config.Binds = []string{opts.DataDirectory + ":/tmp/data"}
			}
			if !opts.OnDisk {
				config.Tmpfs = map[string]string{"/tmp": "mode=1777,size=" + tmpfsSize}
			}
		},
	}
}

func (s *Server) waitUntilReady(ctx context.Context) error {
	db := s.DB("")
	defer db.Close()
	containerCtx, markExited := context.WithCancel(ctx)
	defer markExited()
	err := waitUntil(containerCtx, "the server to accept connections", func(ctx context.Context) error {
		if state, err := s.container.State(ctx); err == nil && !state.Running {
			markExited()
		}
		return db.PingContext(ctx)
	})
	if err == nil {
		return nil
	}
	var output []byte
	if logs, err := s.container.Logs(ctx); err == nil {
		defer logs.Close()
		output, _ = io.ReadAll(logs)
	}
	return fmt.Errorf("%w\n%s", err, output)
}

// Endpoint returns the administrator's --datastore-endpoint for a database, which kine will create.
func (s *Server) Endpoint(database string) string {
	return s.EndpointAs(productByKind[s.Kind].adminUser, Password, database)
}

// EndpointAs is like Endpoint, for the given account.
func (s *Server) EndpointAs(user, password, database string) string {
	if s.Kind == PostgreSQL {
		return fmt.Sprintf("postgres://%s:%s@%s/%s", user, password, s.Address, database)
	}
	return fmt.Sprintf("mysql://%s:%s@tcp(%s)/%s", user, password, s.Address, database)
}

// DB returns a new administrator pool for database, or for the server if database is empty. The pool keeps no idle
// connections. The caller must close it.
func (s *Server) DB(database string) *sql.DB {
	var db *sql.DB
	if s.Kind == PostgreSQL {
		db, _ = sql.Open("pgx", s.Endpoint(cmp.Or(database, "postgres"))) // Open does not parse the DSN, so it cannot fail.
	} else {
		config := mysql.NewConfig()
		config.User, config.Passwd, config.Addr, config.DBName = "root", Password, s.Address, database
		config.TLSConfig, config.Logger = "preferred", &mysql.NopLogger{}
		connector, _ := mysql.NewConnector(config) // The configuration is constant and valid.
		db = sql.OpenDB(connector)
	}
	db.SetMaxIdleConns(0)
	return db
}

// RunScript runs a shell script in the server's container. PostgreSQL's client programs connect as the administrator by
// default; those of MySQL and MariaDB need -uroot -S/tmp/mysql.sock.
func (s *Server) RunScript(ctx context.Context, script string) (string, error) {
	code, reader, err := s.container.Exec(ctx, []string{"sh", "-ec", script}, tcexec.Multiplexed())
	if err != nil {
		return "", err
	}
	output, err := io.ReadAll(reader)
	if code != 0 {
		err = fmt.Errorf("%s: exit status %d\n%s", script, code, output)
	}
	return string(output), err
}
