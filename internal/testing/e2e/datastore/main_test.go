// Package datastore_test tests package datastore on real PostgreSQL, MySQL and MariaDB.
//
// Tests that change server-wide settings or read server-wide counters do not run in parallel.
package datastore_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"database/sql"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

const sqliteKind sqlservers.Kind = "sqlite"

var (
	serverKinds = []sqlservers.Kind{sqlservers.PostgreSQL, sqlservers.MySQL, sqlservers.MariaDB}
	allKinds    = append([]sqlservers.Kind{sqliteKind}, serverKinds...)

	docker        *sqlservers.Docker
	sharedServers = map[sqlservers.Kind]func() (*sqlservers.Server, error){}
	// certificateDirectory contains the key pairs of the shared servers, their CA, an unrelated CA and a client.
	certificateDirectory string

	// lenientOptions has long timeouts, so that an overloaded test machine is not reported as a slow database.
	lenientOptions = datastore.HealthOptions{Timeout: time.Minute, RenewDeadline: 10 * time.Minute}
)

func TestMain(m *testing.M) {
	// The tests are not CPU-bound, so their parallelism exceeds the number of cores.
	testutil.Must(0, flag.Set("test.parallel", "6"))
	docker = testutil.Must(sqlservers.Connect(context.Background()))
	defer docker.Close()
	certificateDirectory = testutil.Must(os.MkdirTemp("", "certificates"))
	defer os.RemoveAll(certificateDirectory)

	ca := issueCertificate("ca", nil)
	issueCertificate("other-ca", nil)
	issueCertificate("server", ca)
	issueCertificate("client", ca)
	files := map[string][]byte{}
	for _, name := range []string{"ca.crt", "server.crt", "server.key"} {
		files["/"+name] = testutil.Must(os.ReadFile(filepath.Join(certificateDirectory, name)))
	}
	for _, kind := range serverKinds {
		opts := sqlservers.Options{
			Files: files, Args: []string{"--ssl-ca=/ca.crt", "--ssl-cert=/server.crt", "--ssl-key=/server.key", "--max-connections=300"},
		}
		if kind == sqlservers.PostgreSQL {
			opts.Args = []string{
				"--ssl=on", "--ssl-ca-file=/ca.crt", "--ssl-cert-file=/server.crt", "--ssl-key-file=/tmp/key", "--max-connections=300",
			}
			opts.PreStartScript = `install -m 600 /server.key /tmp/key
				sed -i -e '1i hostssl all client all cert' -e '1i host all client all reject' \
					-e '1i host postgres restricted all reject' /tmp/data/pg_hba.conf`
		}
		sharedServers[kind] = sync.OnceValues(func() (*sqlservers.Server, error) { return docker.Start(context.Background(), kind, opts) })
	}
	m.Run()
}

type keyPair struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// issueCertificate writes NAME.crt and NAME.key. If parent is nil, it issues a self-signed CA.
func issueCertificate(name string, parent *keyPair) *keyPair {
	self := &keyPair{key: testutil.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), certificate: &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour), IsCA: parent == nil, BasicConstraintsValid: true,
	}}
	if parent == nil {
		parent = self
	}
	for extension, block := range map[string]*pem.Block{
		".crt": {
			Type: "CERTIFICATE", Bytes: testutil.Must(x509.CreateCertificate(rand.Reader,
				self.certificate, parent.certificate, self.key.Public(), parent.key)),
		},
		".key": {Type: "PRIVATE KEY", Bytes: testutil.Must(x509.MarshalPKCS8PrivateKey(self.key))},
	} {
		testutil.Must(0, os.WriteFile(filepath.Join(certificateDirectory, name+extension), pem.EncodeToMemory(block), 0o600))
	}
	return self
}

func openStoreWithTLS(endpoint string, files datastore.TLSFiles) *datastore.Store {
	e := testutil.Must(datastore.ParseEndpoint(endpoint, datastore.EndpointOptions{TLS: files}))
	return testutil.Must(datastore.Open(e, postgres.Driver{}, mysql.Driver{}, sqlite.Driver{}))
}

func openStore(endpoint string) *datastore.Store {
	return openStoreWithTLS(endpoint, datastore.TLSFiles{})
}

// database is a test database. It does not exist until kine or a restore creates it.
type database struct {
	*datastore.Store
	tb             testing.TB
	kind           sqlservers.Kind
	server         *sqlservers.Server
	name, endpoint string
	db             *sql.DB
}

var databaseCounter atomic.Int64

func newDatabase(tb testing.TB, kind sqlservers.Kind) *database {
	tb.Helper()
	if kind == sqliteKind {
		return openSQLiteDatabase(tb, filepath.Join(tb.TempDir(), "state.db"))
	}
	server, err := sharedServers[kind]()
	if err != nil {
		tb.Fatal(err)
	}
	return newServerDatabase(tb, server)
}

func openSQLiteDatabase(tb testing.TB, path string) *database {
	d := &database{
		tb: tb, kind: sqliteKind, name: path, endpoint: kinetest.SQLite(path),
		db: testutil.Must(sql.Open("sqlite", path+"?_pragma=busy_timeout(60000)")),
	}
	d.db.SetMaxIdleConns(0)
	d.Store = openStore(d.endpoint)
	tb.Cleanup(func() { _ = d.db.Close() })
	return d
}

func newServerDatabase(tb testing.TB, server *sqlservers.Server) *database {
	return openServerDatabase(tb, server, fmt.Sprint("k3s", databaseCounter.Add(1)))
}

func openServerDatabase(tb testing.TB, server *sqlservers.Server, name string) *database {
	d := &database{tb: tb, kind: server.Kind, server: server, name: name, endpoint: server.Endpoint(name), db: server.DB(name)}
	d.Store = openStore(d.endpoint)
	tb.Cleanup(func() { _ = d.db.Close() })
	return d
}

func startServer(tb testing.TB, kind sqlservers.Kind, opts sqlservers.Options) *sqlservers.Server {
	tb.Helper()
	server, err := docker.Start(tb.Context(), kind, opts)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(server.Stop)
	return server
}

// forEachKind runs a parallel subtest for each kind, with a new database.
func forEachKind(t *testing.T, kinds []sqlservers.Kind, test func(*testing.T, *database)) {
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			test(t, newDatabase(t, kind))
		})
	}
}

func (d *database) startKine(args ...string) *kinetest.Kine {
	return kinetest.Start(d.tb, d.endpoint, args...)
}

// initialize runs kine to create the database and store one object.
func (d *database) initialize() *database {
	kine := d.startKine()
	defer kine.Stop()
	kine.MustPut(d.tb, "/registry/configmaps/a/b", "1")
	return d
}

// selectByEngine returns forPostgres for PostgreSQL, and forMySQL otherwise.
func (d *database) selectByEngine(forPostgres, forMySQL string) string {
	if d.kind == sqlservers.PostgreSQL {
		return forPostgres
	}
	return forMySQL
}

// holdSession executes the non-empty statements in a session that stays open until release is called.
func holdSession(tb testing.TB, db *sql.DB, statements ...string) (release func()) {
	tb.Helper()
	conn := testutil.Must(db.Conn(context.Background()))
	release = func() { _ = conn.Close() }
	tb.Cleanup(release)
	for _, statement := range statements {
		if statement == "" {
			continue
		}
		if _, err := conn.ExecContext(context.Background(), statement); err != nil {
			tb.Fatalf("%.200s: %v", statement, err)
		}
	}
	return release
}

func (d *database) exec(statements ...string) {
	d.tb.Helper()
	holdSession(d.tb, d.db, statements...)()
}

// execOnServer executes statements as the administrator, without selecting d's database.
func (d *database) execOnServer(statements ...string) {
	d.tb.Helper()
	db := d.server.DB("")
	defer db.Close()
	holdSession(d.tb, db, statements...)()
}

func (d *database) queryInt(query string) (n int64) {
	d.tb.Helper()
	if err := d.db.QueryRow(query).Scan(&n); err != nil {
		d.tb.Fatalf("%s: %v", query, err)
	}
	return n
}

// hasTable reports whether the kine table exists.
func (d *database) hasTable() bool {
	if d.kind == sqliteKind {
		_, err := os.Stat(d.name)
		return err == nil && d.queryInt(`SELECT COUNT(*) FROM sqlite_schema WHERE name = 'kine'`) > 0
	}
	err := d.db.QueryRow(`SELECT COUNT(*) FROM kine`).Scan(new(int))
	if err != nil && !strings.Contains(err.Error(), "not exist") && !strings.Contains(err.Error(), "n't exist") &&
		!strings.Contains(err.Error(), "Unknown database") {
		d.tb.Fatal(err)
	}
	return err == nil
}

// createAccount creates the database and an account with all privileges on it and no global ones. It returns the
// account's endpoint.
func (d *database) createAccount(name string) string {
	if d.kind == sqlservers.PostgreSQL {
		d.execOnServer("CREATE ROLE "+name+" LOGIN PASSWORD 'hunter2'", `CREATE DATABASE "`+d.name+`" OWNER `+name)
	} else {
		d.execOnServer("CREATE USER "+name+" IDENTIFIED BY 'hunter2'", "CREATE DATABASE `"+d.name+"`",
			"GRANT ALL ON `"+d.name+"`.* TO "+name)
	}
	return d.server.EndpointAs(name, "hunter2", d.name)
}

// buildSeries returns a FROM clause whose column i counts from 1 to rowCount.
func (d *database) buildSeries(rowCount int) string {
	switch d.kind {
	case sqliteKind:
		return fmt.Sprintf(`(WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < %d) SELECT i FROM s)`, rowCount)
	case sqlservers.PostgreSQL:
		return fmt.Sprintf(`generate_series(1, %d) AS i`, rowCount)
	default:
		return fmt.Sprintf(`(WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 199)
			SELECT 1 + a.n + 200 * b.n + 40000 * c.n AS i FROM s a, s b, s c WHERE c.n <= %[1]d DIV 40000) AS s
			WHERE i <= %[1]d ORDER BY i`,
			rowCount)
	}
}

// insertRows inserts rowCount rows. value and oldValue are SQL expressions, in which i is the row's number.
func (d *database) insertRows(rowCount int, value, oldValue string) {
	d.tb.Helper()
	d.exec(fmt.Sprintf(`INSERT INTO kine (name, created, deleted, create_revision, prev_revision, lease, value, old_value)
		SELECT concat('/registry/pods/default/pod-', 1000000 + i), 0, 0, 3, i, 0, %s, %s FROM %s`, value, oldValue, d.buildSeries(rowCount)))
	if d.kind == sqlservers.MySQL || d.kind == sqlservers.MariaDB {
		d.exec(`ALTER TABLE kine AUTO_INCREMENT = 1`) // INSERT ... SELECT reserves more ids than it uses.
	}
	d.exec(fmt.Sprintf(`UPDATE kine SET prev_revision = %d WHERE name = 'compact_rev_key'`, d.queryInt(`SELECT MAX(id) FROM kine`)))
}

func (d *database) assertFindings(opts datastore.HealthOptions, expected ...upgrade.Reason) upgrade.Findings {
	d.tb.Helper()
	findings := datastore.Check(d.tb.Context(), d.Store, opts)
	kinetest.AssertFindings(d.tb, findings, expected...)
	return findings
}

// waitForFinding polls until the presence of a finding with reason equals isPresent. It executes statements before each poll.
func (d *database) waitForFinding(opts datastore.HealthOptions, reason upgrade.Reason, isPresent bool, statements ...string) {
	d.tb.Helper()
	lab.WaitUntil(d.tb, fmt.Sprintf("finding %s to be present: %t", reason, isPresent), func(context.Context) error {
		d.exec(statements...)
		// InnoDB refreshes INNODB_TRX only after 100 ms without a reader.
		time.Sleep(200 * time.Millisecond)
		if findings := datastore.Check(d.tb.Context(), d.Store, opts); findings.Has(reason) != isPresent {
			return fmt.Errorf("got %s", findings)
		}
		return nil
	})
}

// waitForInt polls until query returns expected.
func (d *database) waitForInt(query string, expected int64) {
	d.tb.Helper()
	lab.WaitUntil(d.tb, query, func(ctx context.Context) error {
		var actual int64
		if err := d.db.QueryRowContext(ctx, query).Scan(&actual); err != nil || actual != expected {
			return errors.Join(err, fmt.Errorf("got %d, expected %d", actual, expected))
		}
		return nil
	})
}

func noopStopServers(context.Context) error { return nil }

func assertReason(t *testing.T, err error, expected upgrade.Reason) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Errorf("got %v, expected %s", err, expected)
	}
}
