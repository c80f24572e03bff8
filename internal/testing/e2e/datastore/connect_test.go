package datastore_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestCheck_DistinguishesConnectionErrors(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		d.assertFindings(lenientOptions, datastore.ReasonNoDatabase)
		d.execOnServer("CREATE DATABASE " + d.name) // This fails if the check has created the database.
		d.assertFindings(lenientOptions, datastore.ReasonNoTable)
		d.exec("CREATE TABLE kine (id int)")
		d.assertFindings(lenientOptions, datastore.ReasonNoTable)

		d.Store = openStore(strings.Replace(d.endpoint, d.server.Address, testutil.ReserveAddress(t), 1))
		d.assertFindings(lenientOptions, datastore.ReasonUnreachable)

		d.Store = openStore(strings.Replace(d.endpoint, sqlservers.Password, "hunter2", 1))
		formatted := fmt.Sprintf("%#v", d.assertFindings(lenientOptions, datastore.ReasonCredentials))
		if strings.Contains(formatted, "hunter2") {
			t.Errorf("findings contain the password: %s", formatted)
		}
	})
}

// The database name has a hyphen and upper-case letters, which kine converts to lower case only for PostgreSQL. On
// PostgreSQL the account also cannot connect to the database "postgres".
func TestCheck_RestrictedAccountAndSpecialCharacters(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		d = openServerDatabase(t, d.server, d.selectByEngine("k3s-db", "K3s-DB"))
		d.createAccount("restricted")
		d.execOnServer(d.selectByEngine("ALTER ROLE restricted PASSWORD", "ALTER USER restricted IDENTIFIED BY")+" 'p@ss/w:rd%'",
			d.selectByEngine("", "GRANT PROCESS ON *.* TO restricted"))
		endpointFor017 := d.server.EndpointAs("restricted", d.selectByEngine("p%40ss%2Fw:rd%25", "p@ss/w:rd%"), "K3s-DB")
		d.endpoint = strings.ReplaceAll(endpointFor017, "%", "%25")
		d.startKine()
		d.Store = openStore(d.endpoint)
		d.assertFindings(lenientOptions)
		d.writeBackup()
		d.Store = openStore(endpointFor017)
		d.assertFindings(lenientOptions, datastore.ReasonEndpointEncoding)
		d.Store = openStore(strings.Replace(d.endpoint, "w:rd", "wrong", 1))
		d.assertFindings(lenientOptions, datastore.ReasonCredentials)
	})
}

func TestCheck_PostgresWithoutTLSUsesOneConnection(t *testing.T) {
	t.Parallel()
	d := newServerDatabase(t, startServer(t, sqlservers.PostgreSQL, sqlservers.Options{})).initialize()
	p := d.startProxy(0, "")
	d.Store = openStore(strings.Replace(p.endpoint, "sslmode=disable", "sslmode=prefer", 1))
	d.assertFindings(lenientOptions)
	testutil.ExpectEqual(t, "connections", 1, p.connectionCount.Load())
	d.Store = openStore(strings.Replace(p.endpoint, "sslmode=disable", "sslmode=require", 1))
	d.assertFindings(lenientOptions, datastore.ReasonTLS)
}

// Kine detects CockroachDB by the result of version().
func TestCheck_RejectsCockroachDB(t *testing.T) {
	t.Parallel()
	d := newDatabase(t, sqlservers.PostgreSQL).initialize()
	d.exec(`CREATE FUNCTION public.version() RETURNS text LANGUAGE sql AS $$ SELECT 'CockroachDB CCL v25.2.0' $$`,
		"ALTER DATABASE "+d.name+" SET search_path = public, pg_catalog")
	d.assertFindings(lenientOptions, datastore.ReasonUnsupported)
	assertReason(t, d.restoreBackup(format1Backup), datastore.ReasonUnsupported)
}

func TestBackup_FrozenServer(t *testing.T) {
	d := newDatabase(t, sqlservers.MariaDB).initialize()
	directory := t.TempDir()
	step := datastore.Backup{Store: d.Store, Path: filepath.Join(directory, "backup"), IdleTimeout: time.Second}
	action := testutil.Must(step.Next(t.Context(), upgrade.State{})).Action
	testutil.Must(0, d.server.Freeze(t.Context()))
	defer func() { testutil.Must(0, d.server.Restart(t.Context())) }()
	err := action.Run(t.Context())
	if !errors.Is(err, datastore.ReasonTimeout) || upgrade.ClassOf(err) != upgrade.Failed || len(testutil.Must(os.ReadDir(directory))) > 0 {
		t.Errorf("expected a failure with reason Timeout and no file, got %v", err)
	}
}

func TestIdleTimeout_ServerStopsMidway(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		assertIdleTimeout := func(err error) {
			t.Helper()
			if !errors.Is(err, datastore.ReasonTimeout) || !strings.Contains(err.Error(), "no data received") {
				t.Errorf("expected an idle timeout, got %v", err)
			}
		}
		d.initialize().insertRows(200, d.buildObjectExpression("new"), "NULL")
		p := d.startProxy(0, "")
		p.stallAfterBytes.Store(200 << 10)
		_, err := datastore.WriteBackup(t.Context(), p.Store, filepath.Join(t.TempDir(), "backup"),
			datastore.BackupOptions{IdleTimeout: 2 * time.Second})
		assertIdleTimeout(err)

		p = newDatabase(t, d.kind).startProxy(0, "ANALYZE")
		step := datastore.Restore{Store: p.Store, Backup: format1Backup, StopServers: noopStopServers, IdleTimeout: 2 * time.Second}
		assertIdleTimeout(testutil.Must(step.Next(t.Context(), upgrade.State{})).Action.Run(t.Context()))
	})
}

func TestCheck_TLSFilesMatchKine(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(_ *testing.T, d *database) {
		file := func(name string) string { return filepath.Join(certificateDirectory, name) }
		files := datastore.TLSFiles{CA: file("ca.crt"), Cert: file("client.crt"), Key: file("client.key")}
		d.endpoint = d.createAccount("client")
		d.execOnServer(d.selectByEngine("", "ALTER USER client REQUIRE X509"), d.selectByEngine("", "GRANT PROCESS ON *.* TO client"))
		d.startKine("--ca-file", files.CA, "--cert-file", files.Cert, "--key-file", files.Key)

		d.Store = openStoreWithTLS(d.endpoint, files)
		d.assertFindings(lenientOptions)
		d.Store = openStoreWithTLS(d.endpoint, datastore.TLSFiles{CA: files.CA})
		if d.kind == sqlservers.PostgreSQL {
			d.assertFindings(lenientOptions, datastore.ReasonTLS)
		} else {
			d.assertFindings(lenientOptions, datastore.ReasonCredentials) // The server's error does not mention the certificate.
		}
		d.Store = openStoreWithTLS(strings.Replace(d.endpoint, "127.0.0.1", "localhost", 1), files)
		d.assertFindings(lenientOptions, datastore.ReasonTLS)
		files.CA = file("other-ca.crt")
		d.Store = openStoreWithTLS(d.endpoint, files)
		d.assertFindings(lenientOptions, datastore.ReasonTLS)
		if d.kind != sqlservers.PostgreSQL {
			d.startKine("--ca-file", files.CA, "--cert-file", files.Cert, "--key-file", files.Key, "--skip-verify")
			endpoint := testutil.Must(datastore.ParseEndpoint(d.endpoint, datastore.EndpointOptions{TLS: files, InsecureSkipVerify: true}))
			d.Store = testutil.Must(datastore.Open(endpoint, mysql.Driver{}))
			d.assertFindings(lenientOptions)
		}
	})
}

func TestCheck_TimesOutOnUnresponsiveServer(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		p := d.initialize().startProxy(0, "SELECT 1")
		findings := datastore.Check(t.Context(), p.Store, datastore.HealthOptions{Timeout: 3 * time.Second})
		kinetest.AssertFindings(t, findings, datastore.ReasonTimeout)
		if p.connectionCount.Load() != 1 {
			t.Errorf("expected 1 connection, got %d", p.connectionCount.Load())
		}
	})
}

// The server responds to the example's preflight, and stops responding during the backup or restore.
func TestExample_TimesOutOnUnresponsiveServer(t *testing.T) {
	t.Parallel()
	program := testbin.Example(t, "datastore")
	forEachKind(t, serverKinds[:2], func(t *testing.T, d *database) {
		const timeout = 5 * time.Second
		run := func(p *proxy, args ...string) {
			output, err := exec.CommandContext(t.Context(), program,
				append(args, "--endpoint", p.endpoint, "--timeout", timeout.String())...).CombinedOutput()
			if err == nil || !strings.Contains(string(output), "deadline exceeded") {
				t.Errorf("%s: %v\n%s", args[0], err, output)
			}
		}
		var commands sync.WaitGroup
		d.initialize()
		for p, args := range map[*proxy][]string{
			d.startProxy(0, "ORDER BY id"):                       {"backup", filepath.Join(t.TempDir(), "backup")},
			newDatabase(t, d.kind).startProxy(0, "CREATE TABLE"): {"restore", format1Backup},
		} {
			commands.Go(func() { run(p, args...) })
		}
		commands.Wait()
	})
}

// The MySQL driver reads all remaining rows when a result set is closed.
func TestWriteBackup_FailureSkipsRemainingRows(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds[:2], func(t *testing.T, d *database) {
		d.initialize().insertRows(200, d.buildObjectExpression("new"), "NULL")
		d.exec(`UPDATE kine SET id = 0 WHERE id = 1`)
		p := d.startProxy(0, "")
		p.stallAfterBytes.Store(200 << 10)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := datastore.WriteBackup(ctx, p.Store, filepath.Join(t.TempDir(), "backup"), datastore.BackupOptions{})
		if err == nil || !strings.Contains(err.Error(), "must be positive") || ctx.Err() != nil {
			t.Errorf("expected an error about the id before the deadline, got %v (context error: %v)", err, ctx.Err())
		}
	})
}

func TestCheck_HighLatency(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		d.Store = d.initialize().startProxy(20*time.Millisecond, "").Store
		findings := d.assertFindings(datastore.HealthOptions{Timeout: time.Minute, RenewDeadline: 400 * time.Millisecond},
			datastore.ReasonSlow)
		if findings.Healthy() {
			t.Errorf("expected a critical finding, got %s", findings)
		}
	})
}

func TestCheck_MissingPrivilegeIsUnknown(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		d.endpoint = d.createAccount("plain")
		d.Store = openStore(d.endpoint)
		d.initialize()
		holdSession(t, d.db, "BEGIN", "SELECT 1 FROM kine")
		if findings := d.assertFindings(lenientOptions, datastore.ReasonDenied); findings.Healthy() {
			t.Errorf("expected an unhealthy result, got %s", findings)
		}
		d.execOnServer(d.selectByEngine("GRANT pg_read_all_stats TO plain", "GRANT PROCESS ON *.* TO plain"))
		d.assertFindings(lenientOptions)
		d.exec(d.selectByEngine("REVOKE SELECT ON kine FROM plain", "REVOKE SELECT ON "+d.name+".* FROM plain"))
		d.assertFindings(lenientOptions, datastore.ReasonDenied)
	})
}

func TestCheck_AccountConnectionLimit(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(_ *testing.T, d *database) {
		d.Store = openStore(d.createAccount("limited"))
		d.initialize()
		d.exec(d.selectByEngine("GRANT pg_read_all_data, pg_read_all_stats TO limited", "GRANT PROCESS ON *.* TO limited"))
		d.assertFindings(lenientOptions)
		d.execOnServer(d.selectByEngine("ALTER ROLE limited CONNECTION LIMIT 1", "ALTER USER limited WITH MAX_USER_CONNECTIONS 1"))
		d.assertFindings(lenientOptions, datastore.ReasonConnections)
		if d.kind != sqlservers.MySQL { // In MySQL, a limit of 0 means unlimited.
			d.execOnServer(d.selectByEngine("ALTER ROLE limited CONNECTION LIMIT 0", "ALTER USER limited WITH MAX_USER_CONNECTIONS -1"))
			d.assertFindings(lenientOptions, datastore.ReasonConnections)
		}
	})
}
