package datastore_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// assertRejectedBeforeStop checks CheckRestore, Restore and Move, and returns the hint.
func (d *database) assertRejectedBeforeStop(source *database, reason upgrade.Reason, expectedText string) string {
	d.tb.Helper()
	ctx := d.tb.Context()
	backup, _ := source.writeBackup()
	stop := func(context.Context) error { return errors.New("unexpected call of StopServers") }
	var err error
	for _, err = range []error{
		datastore.CheckRestore(ctx, d.Store, backup),
		upgrade.Run(ctx, datastore.Restore{Store: d.Store, Backup: backup, StopServers: stop}),
		upgrade.Run(ctx, datastore.Move{From: source.Store, To: d.Store, Path: filepath.Join(d.tb.TempDir(), "backup"), StopServers: stop}),
	} {
		if !errors.Is(err, reason) || !strings.Contains(err.Error(), expectedText) {
			d.tb.Fatalf("expected %s and %q, got %v", reason, expectedText, err)
		}
	}
	return upgrade.AsError(err).Hint
}

func TestRestore_PostgresPrivilegesBeforeStop(t *testing.T) {
	t.Parallel()
	source, d := newDatabase(t, sqliteKind).initialize(), newDatabase(t, sqlservers.PostgreSQL)
	d.execOnServer("CREATE ROLE granted LOGIN PASSWORD 'hunter2'")
	d.Store = openStore(d.server.EndpointAs("granted", "hunter2", d.name))
	d.assertRejectedBeforeStop(source, datastore.ReasonDenied, "CREATEDB")

	d.execOnServer("CREATE DATABASE "+d.name, "GRANT ALL ON DATABASE "+d.name+" TO granted")
	applyHint := func(hint string) { d.exec(strings.TrimPrefix(hint, "in this database, run ")) }
	applyHint(d.assertRejectedBeforeStop(source, datastore.ReasonDenied, "CREATE on the schema public"))

	d.startKine().Stop() // The administrator owns this table.
	d.exec("GRANT ALL ON kine TO granted")
	applyHint(d.assertRejectedBeforeStop(source, datastore.ReasonDenied, "does not own"))

	d.execOnServer("ALTER ROLE granted SET default_transaction_read_only = on")
	d.assertRejectedBeforeStop(source, datastore.ReasonReadOnly, "read-only")
	d.execOnServer("ALTER ROLE granted RESET default_transaction_read_only")
	d.mustRestore(format1Backup)
}

func TestRestore_MySQLPrivilegesBeforeStop(t *testing.T) {
	source := newDatabase(t, sqliteKind).initialize()
	for _, kind := range serverKinds[1:] {
		t.Run(string(kind), func(t *testing.T) {
			d := newDatabase(t, kind)
			const privileges = "SELECT, INSERT, CREATE, ALTER, DROP, LOCK TABLES"
			d.execOnServer("CREATE USER granted IDENTIFIED BY 'hunter2'", "GRANT "+privileges+" ON "+d.name+".* TO granted")
			d.Store = openStore(d.server.EndpointAs("granted", "hunter2", d.name))
			release := holdSession(t, d.server.DB(""))
			d.assertRejectedBeforeStop(source, datastore.ReasonDenied, "cannot see which database")
			release()
			d.execOnServer("GRANT PROCESS ON *.* TO granted")

			withoutPrivilege := func(privilege string) {
				d.execOnServer("REVOKE " + privilege + " ON " + d.name + ".* FROM granted")
				d.assertRejectedBeforeStop(source, datastore.ReasonDenied, "denied")
				d.execOnServer("GRANT " + privilege + " ON " + d.name + ".* TO granted")
			}
			withoutPrivilege("CREATE") // The database does not exist yet.
			testutil.Must(0, datastore.CheckTarget(t.Context(), d.Store))
			d.startKine().Stop()
			for privilege := range strings.SplitSeq(privileges, ", ") {
				withoutPrivilege(privilege)
			}
			d.execOnServer("SET GLOBAL read_only = 1")
			defer d.execOnServer("SET GLOBAL read_only = 0")
			d.assertRejectedBeforeStop(source, datastore.ReasonReadOnly, "read-only")
			d.execOnServer("SET GLOBAL read_only = 0")
			d.mustRestore(format1Backup)
		})
	}
}

func TestRestore_KeyThatDoesNotFitBeforeStop(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		keys, longestKey := []string{"/registry/configmaps/a/B", "/registry/configmaps/a/b ", "/registry/clusterroles/é"}, newRandomKey(630)
		if d.kind == sqlservers.PostgreSQL {
			keys, longestKey = []string{"/registry/\xff", "/registry/\x00a"}, newRandomKey(2676)
		}
		source := newDatabase(t, sqliteKind).initialize()
		kine := source.startKine()
		for _, key := range append(keys, longestKey+"x") {
			kine.MustPut(t, key, "1")
			d.assertRejectedBeforeStop(source, datastore.ReasonDoesNotFit, fmt.Sprintf("%.300q", key))
			kine.MustDelete(t, key) // Apply the hint.
		}
		d.assertFindings(lenientOptions, datastore.ReasonNoDatabase)

		kine.MustPut(t, longestKey, "1")
		backup, _ := source.writeBackup()
		d.mustRestore(backup)
		if diff := cmp.Diff(source.selectLiveRows(), d.selectLiveRows()); diff != "" {
			t.Error(diff)
		}
	})
}

// newRandomKey returns an incompressible key of size bytes.
func newRandomKey(size int) string {
	key := "/"
	for len(key) < size {
		key += rand.Text()
	}
	return key[:size]
}

func TestRestore_ThroughPgBouncer(t *testing.T) {
	t.Parallel()
	for _, poolMode := range []string{"session", "transaction"} {
		t.Run(poolMode, func(t *testing.T) {
			t.Parallel()
			d := newDatabase(t, sqlservers.PostgreSQL)
			d.startKine().Stop()
			pooler := d.server.StartPgBouncer(t, poolMode)
			pooled := openServerDatabase(t, pooler, d.name)
			// Like a stopped kine, these clients leave idle connections in the pool.
			var clients []*pgconn.PgConn
			for range 3 {
				client := testutil.Must(pgconn.Connect(t.Context(), pooled.endpoint))
				testutil.Must(client.Exec(t.Context(), "BEGIN").ReadAll())
				clients = append(clients, client)
			}
			for _, client := range clients {
				testutil.Must(client.Exec(t.Context(), "COMMIT").ReadAll())
				testutil.Must(0, client.Close(t.Context()))
			}
			err := d.restoreBackup(format1Backup)
			if !errors.Is(err, datastore.ReasonInUse) || strings.Contains(err.Error(), "endpoint is a connection pooler") ||
				!strings.Contains(upgrade.AsError(err).Hint, "PgBouncer") {
				t.Errorf("a direct restore: got %v", err)
			}

			var isPoolerNamed bool
			testutil.Must(0, upgrade.Pipeline{
				Name: "restore",
				Steps: []upgrade.Step{
					datastore.Restore{Store: pooled.Store, Backup: format1Backup, StopServers: noopStopServers, TimeLimit: 3 * time.Minute},
				},
				OnEvent: func(e upgrade.Event) {
					if strings.Contains(e.String(), "endpoint is a connection pooler") && !isPoolerNamed {
						isPoolerNamed = true
						console := testutil.Must(pgconn.Connect(t.Context(), pooler.Endpoint("pgbouncer")))
						defer console.Close(t.Context())
						testutil.Must(console.Exec(t.Context(), "RECONNECT").ReadAll()) // Apply the hint.
					}
				},
			}.Run(t.Context()))
			if rows := d.selectLiveRows(); !isPoolerNamed || len(rows) != 4 {
				t.Errorf("expected an event that names the pooler and 4 rows, got %t and %v", isPoolerNamed, rows)
			}
		})
	}
}
