package datastore_test

import (
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// lenientOptions has long timeouts, so that an overloaded test machine is not reported as a slow database.
var lenientOptions = datastore.HealthOptions{Timeout: time.Minute, RenewDeadline: 10 * time.Minute}

func TestObserveHealth_NoFindingsUnderLoad(t *testing.T) {
	t.Parallel()
	f := newSQLiteStore(t)
	kine := f.startKine()
	kine.PutBootstrap(t, "secret")
	stop := kine.StartWrites(t)
	opts := lenientOptions
	opts.Token = "secret"
	for range 10 {
		h := testutil.Must(datastore.ObserveHealth(t.Context(), f.Store, opts))
		kinetest.AssertFindings(t, h.Findings())
		opts.Previous = &h
	}
	stop()

	before := kine.MustPut(t, "/a", "1")
	opts.WriteProbe = true
	h := testutil.Must(datastore.ObserveHealth(t.Context(), f.Store, opts))
	kinetest.AssertFindings(t, h.Findings())
	if after := kine.MustPut(t, "/a", "2"); h.Latency.Write == 0 || h.Revision != before || after != before+1 {
		t.Errorf("revisions %d, %d and %d around a write probe of %s", before, h.Revision, after, h.Latency.Write)
	}
}

func TestCheck_SQLiteFindings(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		setup    func(f sqliteStore, opts *datastore.HealthOptions)
		expected []upgrade.Reason
	}{
		"no connections": {func(sqliteStore, *datastore.HealthOptions) {}, nil},
		"no file": {
			func(f sqliteStore, _ *datastore.HealthOptions) { testutil.Must(0, os.Remove(f.path)) },
			listReasons(datastore.ReasonNoDatabase),
		},
		"empty file": {
			func(f sqliteStore, _ *datastore.HealthOptions) { testutil.Must(0, os.Truncate(f.path, 0)) },
			listReasons(datastore.ReasonNoTable),
		},
		"empty table":             {newExecSetup("DELETE FROM kine"), listReasons(datastore.ReasonNoTable)},
		"another program's table": {newExecSetup("DROP TABLE kine; CREATE TABLE kine (id)"), listReasons(datastore.ReasonNoTable)},
		"not a database": {func(f sqliteStore, _ *datastore.HealthOptions) {
			testutil.Must(0, os.WriteFile(f.path, []byte(strings.Repeat("text\n", 100)), 0o600))
		}, listReasons(datastore.ReasonCorrupt)},
		"read-only": {
			func(f sqliteStore, _ *datastore.HealthOptions) { testutil.Must(0, os.Chmod(f.path, 0o400)) },
			listReasons(datastore.ReasonReadOnly),
		},
		"WAL disabled":  {newExecSetup("PRAGMA journal_mode = DELETE"), listReasons(datastore.ReasonNoWAL)},
		"missing index": {newExecSetup("DROP INDEX kine_prev_revision_index"), listReasons(datastore.ReasonIndexMissing)},
		"renamed index": {newExecSetup("DROP INDEX kine_name_index; CREATE INDEX mine ON kine (name)"), nil},
		"no index on name": {
			newExecSetup("DROP INDEX kine_name_index; DROP INDEX kine_name_id_index; DROP INDEX kine_name_prev_revision_uindex"),
			listReasons(datastore.ReasonIndexMissing, datastore.ReasonQueryFailed),
		},
		"compaction behind": {
			newExecSetup("INSERT INTO kine (id, name) SELECT MAX(id) + 200000, '/a' FROM kine"),
			listReasons(datastore.ReasonCompactionBehind),
		},
		"compaction up to date": {newExecSetup(`INSERT INTO kine (id, name) SELECT MAX(id) + 200000, '/a' FROM kine;
			UPDATE kine SET prev_revision = prev_revision + 199000 WHERE name = 'compact_rev_key'`), nil},
		"slow": {
			func(_ sqliteStore, o *datastore.HealthOptions) { o.RenewDeadline = time.Microsecond }, listReasons(datastore.ReasonSlow),
		},
		"large": {
			func(f sqliteStore, o *datastore.HealthOptions) { f.insertRows(1000); o.MaxSize = 1 << 20 }, listReasons(datastore.ReasonLarge),
		},
		"many free pages": {func(f sqliteStore, o *datastore.HealthOptions) {
			f.insertRows(1000)
			f.exec("DELETE FROM kine WHERE name LIKE '/fill/%'")
			o.MaxWaste = 1 << 20
		}, listReasons(datastore.ReasonBloated)},
		"large WAL due to a reader": {func(f sqliteStore, o *datastore.HealthOptions) {
			f.holdConnection("BEGIN; SELECT COUNT(*) FROM kine")
			f.insertRows(1000)
			o.MaxWaste = 1 << 20
		}, listReasons(datastore.ReasonWALLarge)},
		"locked": {func(f sqliteStore, _ *datastore.HealthOptions) {
			f.holdConnection("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
		}, listReasons(datastore.ReasonLocked)},
		"locked against writes": {func(f sqliteStore, o *datastore.HealthOptions) {
			f.holdConnection("BEGIN IMMEDIATE")
			o.WriteProbe = true
		}, listReasons(datastore.ReasonLocked)},
		"revision decreased": {func(_ sqliteStore, o *datastore.HealthOptions) {
			o.Previous = &datastore.Health{Revision: math.MaxInt64}
		}, listReasons(datastore.ReasonRevisionWentBack)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, opts := newPopulatedStore(t), lenientOptions
			c.setup(f, &opts)
			kinetest.AssertFindings(t, f.checkHealth(opts), c.expected...)
		})
	}
}

func listReasons(reasons ...upgrade.Reason) []upgrade.Reason { return reasons }

func newExecSetup(text string) func(sqliteStore, *datastore.HealthOptions) {
	return func(f sqliteStore, _ *datastore.HealthOptions) { f.exec(text) }
}

func TestCheckAndWriteBackup_DoNotModifyUnusedDatabase(t *testing.T) {
	t.Parallel()
	f := newPopulatedStore(t)
	dir := filepath.Dir(f.path)
	before, modTime := readDirectoryContents(dir), testutil.Must(os.Stat(dir)).ModTime()
	kinetest.AssertFindings(t, f.checkHealth(lenientOptions))
	kinetest.AssertFindings(t, datastore.Check(t.Context(), openStore("sqlite://"+dir+"/db/typo.db"), lenientOptions),
		datastore.ReasonNoDatabase)
	if !testutil.Must(os.Stat(dir)).ModTime().Equal(modTime) {
		t.Error("the directory's modification time changed, so the check created a file")
	}
	testutil.Must(datastore.WriteBackup(t.Context(), f.Store, filepath.Join(t.TempDir(), "backup"), datastore.BackupOptions{}))
	if !maps.Equal(before, readDirectoryContents(dir)) {
		t.Error("the backup modified the database's directory")
	}
}

func TestObserveHealth_StalledCompactionAcrossSamples(t *testing.T) {
	t.Parallel()
	f, opts := newPopulatedStore(t), lenientOptions
	assertNextSample := func(minutes time.Duration, expected ...upgrade.Reason) {
		t.Helper()
		h := testutil.Must(datastore.ObserveHealth(t.Context(), f.Store, opts))
		kinetest.AssertFindings(t, h.Findings(), expected...)
		if !h.Compaction.DueSince.IsZero() {
			h.Compaction.DueSince = h.Compaction.DueSince.Add(-minutes * time.Minute)
		}
		opts.Previous = new(datastore.Health)
		testutil.Must(0, json.Unmarshal(testutil.Must(json.Marshal(h)), opts.Previous))
	}
	assertNextSample(60) // An idle cluster has nothing to compact.
	f.exec("INSERT INTO kine (id, name) SELECT MAX(id) + 9000, '/a' FROM kine")
	assertNextSample(8)
	assertNextSample(8)
	assertNextSample(8, datastore.ReasonCompactionStalled)
	f.exec("UPDATE kine SET prev_revision = prev_revision + 1000 WHERE name = 'compact_rev_key'")
	assertNextSample(60)
	opts.CompactMinRetain = 8000
	assertNextSample(60)
}

// Kine reports success for a compaction that has timed out.
func TestGate_StalledCompactionInOneSample(t *testing.T) {
	t.Parallel()
	for timeout, isStalled := range map[string]bool{"1ns": true, "1m": false} {
		f, opts := newSQLiteStore(t), lenientOptions
		opts.CompactMinRetain = 2
		kine := kinetest.Start(t, kinetest.SQLite(f.path), "--compact-timeout", timeout, "--compact-min-retain", "2")
		var revision int64
		for version := range int64(6) { // Each iteration simulates one cycle of the apiserver's compactor.
			kine.MustPut(t, "/a", "1")
			response := testutil.Must(kine.Client.Txn(t.Context()).If(clientv3.Compare(clientv3.Version("compact_rev_key"), "=", version)).
				Then(clientv3.OpPut("compact_rev_key", fmt.Sprint(revision))).Else(clientv3.OpGet("compact_rev_key")).Commit())
			if revision > 0 {
				testutil.Must(kine.Client.Compact(t.Context(), revision))
			}
			revision = response.Header.Revision
		}
		decision := testutil.Must(datastore.Gate{Store: f.Store, Options: opts}.Next(t.Context(), upgrade.State{}))
		if (decision.Reason == datastore.ReasonCompactionStalled) != isStalled || (decision.IsDone()) == isStalled {
			t.Errorf("with --compact-timeout %s: got %+v", timeout, decision)
		}
	}
}

func TestObserveHealth_RevisionDecreaseAcrossOutage(t *testing.T) {
	t.Parallel()
	f, opts := newPopulatedStore(t), lenientOptions
	opts.Previous = &datastore.Health{Revision: math.MaxInt64}
	outage := testutil.Must(datastore.ObserveHealth(t.Context(), newSQLiteStore(t).Store, opts))
	opts.Previous = &outage
	kinetest.AssertFindings(t, f.checkHealth(opts), datastore.ReasonRevisionWentBack)
}

func TestObserveHealth_BootstrapData(t *testing.T) {
	t.Parallel()
	f := newSQLiteStore(t)
	kine := f.startKine()
	assertFindings := func(token string, expected ...upgrade.Reason) {
		t.Helper()
		opts := lenientOptions
		opts.Token, opts.K3s = token, true
		h := testutil.Must(datastore.ObserveHealth(t.Context(), f.Store, opts))
		findings := h.Findings()
		kinetest.AssertFindings(t, findings, expected...)
		if formatted := fmt.Sprint(string(testutil.Must(json.Marshal(h))), findings); strings.Contains(formatted, "hunter") {
			t.Errorf("output contains the token: %s", formatted)
		}
	}
	assertFindings("", datastore.ReasonBootstrapMissing)
	kine.MustPut(t, fmt.Sprintf("/bootstrap/%.6x", sha256.Sum256([]byte("hunter:2"))), "")
	assertFindings("hunter:2", datastore.ReasonBootstrapLocked)
	key := kine.PutBootstrap(t, "hunter:2")
	assertFindings("")
	assertFindings("hunter:2")
	assertFindings("K10" + strings.Repeat("ab", 32) + "::server:hunter:2\r\n")
	assertFindings("hunter3", datastore.ReasonTokenMismatch)
	second := kine.PutBootstrap(t, "hunter3")
	assertFindings("hunter3", datastore.ReasonBootstrapDoubled)
	assertFindings("hunter4", datastore.ReasonBootstrapDoubled, datastore.ReasonTokenMismatch)
	gate := datastore.Gate{Store: f.Store, Options: lenientOptions}
	gate.Options.Token = "hunter3"
	testutil.Must(0, upgrade.Run(t.Context(), gate))
	f.exec("INSERT INTO kine (name, deleted) VALUES ('" + second + "', 1)")
	assertFindings("hunter:2")
	f.exec("UPDATE kine SET value = 'x' || value WHERE name = '" + key + "'")
	assertFindings("hunter:2", datastore.ReasonTokenMismatch)
}

func TestCheck_WarnsAboutQuotedEndpoint(t *testing.T) {
	t.Parallel()
	store := openStore(`"` + kinetest.SQLite(newPopulatedStore(t).path) + `"`)
	kinetest.AssertFindings(t, datastore.Check(t.Context(), store, lenientOptions), datastore.ReasonEndpointUntidy)
}

func TestCheck_UnresponsiveServer(t *testing.T) {
	t.Parallel()
	unresponsiveListener := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer unresponsiveListener.Close()
	for _, form := range []string{"postgres://u:hunter2@%s/d", "mysql://u:hunter2@tcp(%s)/d"} {
		findings := datastore.Check(t.Context(), openStore(fmt.Sprintf(form, unresponsiveListener.Addr())),
			datastore.HealthOptions{Timeout: 200 * time.Millisecond})
		kinetest.AssertFindings(t, findings, datastore.ReasonUnreachable)
		if strings.Contains(fmt.Sprintf("%#v", findings), "hunter2") {
			t.Errorf("findings contain the password: %#v", findings)
		}
	}
}

// By default pgx requests TLS, and continues in plaintext if the server does not support it.
func TestCheck_PlaintextFallbackFailureIsNotTLSError(t *testing.T) {
	t.Parallel()
	listener := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			const tlsRequestSize = 8
			if n, _ := conn.Read(make([]byte, 1024)); n == tlsRequestSize {
				_, _ = conn.Write([]byte("N"))
			}
			_ = conn.Close()
		}
	}()
	for mode, expected := range map[string]upgrade.Reason{"prefer": datastore.ReasonUnreachable, "require": datastore.ReasonTLS} {
		store := openStore(fmt.Sprintf("postgres://u@%s/d?sslmode=%s", listener.Addr(), mode))
		kinetest.AssertFindings(t, datastore.Check(t.Context(), store, lenientOptions), expected)
	}
}

func TestFromDB_LeavesNoSessionSettings(t *testing.T) {
	t.Parallel()
	f := newSQLiteStore(t)
	db := testutil.Must(sql.Open("sqlite", f.path+"?_pragma=busy_timeout(77777)"))
	defer db.Close()
	db.SetMaxOpenConns(1)
	store := testutil.Must(datastore.FromDB(db, datastore.SQLite))
	testutil.Must(datastore.RestoreBackup(t.Context(), store, format1Backup))
	kinetest.AssertFindings(t, datastore.Check(t.Context(), store, lenientOptions))
	var timeout int
	if testutil.Must(0, db.QueryRow("PRAGMA busy_timeout").Scan(&timeout)); timeout != 77777 {
		t.Errorf("expected the pool's busy_timeout to remain 77777, got %d", timeout)
	}
	f.assertRestoredFrom(newPopulatedStore(t))
}

func TestCheck_InvalidInputIsNotHealthy(t *testing.T) {
	t.Parallel()
	store := newSQLiteStore(t).Store
	for name, findings := range map[string]upgrade.Findings{
		"nil store":   datastore.Check(t.Context(), nil, lenientOptions),
		"zero store":  datastore.Check(t.Context(), &datastore.Store{}, lenientOptions),
		"timeout":     datastore.Check(t.Context(), store, datastore.HealthOptions{Timeout: -1}),
		"token":       datastore.Check(t.Context(), store, datastore.HealthOptions{Token: "K10abc::server:"}),
		"zero sample": datastore.Health{}.Findings(),
	} {
		if findings.Healthy() || !findings.Has(upgrade.ReasonBadInput) {
			t.Errorf("%s: %s", name, findings)
		}
	}
	_, err := datastore.Open(datastore.Endpoint{Engine: datastore.MySQL}, nil)
	assertReason(t, err, upgrade.ReasonBadInput)
	_, err = datastore.Open(testutil.Must(datastore.ParseEndpoint("mysql://", datastore.EndpointOptions{})), nil)
	assertReason(t, err, upgrade.ReasonBadInput)
	_, err = datastore.FromDB(nil, datastore.MySQL)
	assertReason(t, err, upgrade.ReasonBadInput)
}

func TestHealth_FindingsAtThresholds(t *testing.T) {
	narrow := func(next int64) datastore.IDs {
		return datastore.IDs{Next: next, Limit: 1<<31 - 1, Narrow: []string{"id"}}
	}
	for _, c := range []struct {
		h        datastore.Health
		expected string
	}{
		{datastore.Health{Latency: datastore.Latency{RoundTrip: 99 * time.Millisecond}}, ""},
		{datastore.Health{Latency: datastore.Latency{RoundTrip: 100 * time.Millisecond}}, "warning DatastoreSlow"},
		{datastore.Health{Latency: datastore.Latency{Write: 5 * time.Second}}, "critical DatastoreSlow"},
		{datastore.Health{Sessions: datastore.Sessions{Used: 79, Limit: 100}}, ""},
		{datastore.Health{Sessions: datastore.Sessions{Used: 80, Limit: 100}}, "warning DatastoreConnectionsLow"},
		{datastore.Health{Sessions: datastore.Sessions{Used: 100, Limit: 100}}, "critical DatastoreConnectionsLow"},
		{datastore.Health{Sessions: datastore.Sessions{LongestLockWait: time.Second}}, ""},
		{datastore.Health{Sessions: datastore.Sessions{LongestLockWait: 2 * time.Second}}, "critical DatastoreLocked"},
		{datastore.Health{IDs: narrow(2_000_000_000)}, "warning KineIDsNarrow"},
		{datastore.Health{IDs: narrow(2_100_000_000)}, "critical KineIDsRunningOut"},
		{datastore.Health{MissingIndexes: []string{"kine_name_index"}}, "warning KineIndexMissing"},
		{datastore.Health{MissingIndexes: []string{"kine_name_prev_revision_uindex"}}, "critical KineIndexMissing"},
		{datastore.Health{Size: datastore.Size{Total: 4 << 30, Unused: 1 << 30}}, ""},
		{datastore.Health{Size: datastore.Size{Total: 4 << 20, Unused: 3 << 20}}, ""},
	} {
		c.h.Engine, c.h.Revision = datastore.MySQL, 1
		var actual string
		for _, f := range c.h.Findings() {
			actual += fmt.Sprint(f.Severity, " ", f.Reason)
		}
		if actual != c.expected {
			t.Errorf("%+v: got %q, expected %q", c.h, actual, c.expected)
		}
	}
}

func TestFindings_MissingUniqueIndexStopsWritesOnPostgreSQLOnly(t *testing.T) {
	for _, engine := range []datastore.Engine{datastore.PostgreSQL, datastore.MySQL, datastore.SQLite} {
		health := datastore.Health{Engine: engine, Revision: 1, MissingIndexes: []string{"kine_name_prev_revision_uindex"}}
		findings := health.Findings().String()
		if strings.Contains(findings, "every write fails") != (engine == datastore.PostgreSQL) {
			t.Errorf("%s: unexpected findings %s", engine, findings)
		}
	}
}
