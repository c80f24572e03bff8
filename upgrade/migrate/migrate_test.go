package migrate_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/migrate"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func newSQLiteStore(t *testing.T) (store *datastore.Store, endpoint string) {
	endpoint = kinetest.SQLite(filepath.Join(t.TempDir(), "state.db"))
	return testutil.Must(datastore.Open(testutil.Must(datastore.ParseEndpoint(endpoint, datastore.EndpointOptions{})), sqlite.Driver{})), endpoint
}

func noopStopServers(context.Context) error { return nil }

// listKeys describes every key in the ranges of the tests. lookupTTL maps a lease ID to its TTL.
func listKeys(t *testing.T, client *clientv3.Client, lookupTTL func(int64) int64) map[string]string {
	keys := map[string]string{}
	for _, prefix := range []string{"/registry/test/", "/bootstrap/"} {
		for _, kv := range testutil.Must(client.Get(t.Context(), prefix, clientv3.WithPrefix())).Kvs {
			keys[string(kv.Key)] = fmt.Sprintf("created %d, modified %d, TTL %d: %q", kv.CreateRevision, kv.ModRevision, lookupTTL(kv.Lease), kv.Value)
		}
	}
	return keys
}

func listKineKeys(t *testing.T, kine *kinetest.Kine) map[string]string {
	return listKeys(t, kine.Client, func(leaseID int64) int64 { return leaseID })
}

func listEtcdKeys(t *testing.T, client *clientv3.Client) map[string]string {
	return listKeys(t, client, func(leaseID int64) int64 {
		return testutil.Must(client.TimeToLive(t.Context(), clientv3.LeaseID(leaseID))).GrantedTTL
	})
}

func listKeyNames(t *testing.T, store *datastore.Store) (names []string) {
	t.Helper()
	_, err := datastore.ReadKeys(t.Context(), store, func(kv datastore.KeyValue) error {
		names = append(names, string(kv.Key))
		return nil
	})
	testutil.NoError(t, err)
	return names
}

func TestToEtcd_EveryEtcdReleaseRestoresSnapshot(t *testing.T) {
	t.Parallel()
	store, endpoint := newSQLiteStore(t)
	kine, snapshot := kinetest.Start(t, endpoint), filepath.Join(t.TempDir(), "etcd.db")
	kine.PutBootstrap(t, "token")
	for _, key := range []string{"updated", "deleted", "recreated", "updated"} {
		kine.MustPut(t, "/registry/test/"+key, "\x00\xff"+key)
	}
	kine.MustDelete(t, "/registry/test/recreated")
	kine.MustPut(t, "/registry/test/recreated", "again")
	testutil.Must(kine.Client.Txn(t.Context()).If(clientv3.Compare(clientv3.ModRevision("/registry/test/event"), "=", 0)).
		Then(clientv3.OpPut("/registry/test/event", "1", clientv3.WithLease(3660))).Commit())
	lastRevision := kine.MustDelete(t, "/registry/test/deleted")
	expected := listKineKeys(t, kine)
	stopKine := func(context.Context) error { kine.Stop(); return nil }
	testutil.NoError(t, upgrade.Run(t.Context(), migrate.ToEtcd{Store: store, Path: snapshot, StopServers: stopKine}))

	for _, version := range []string{testbin.Etcd35, testbin.Etcd36, testbin.Etcd37} {
		t.Run(version, func(t *testing.T) {
			m := etcdtest.Start(t, etcdtest.Options{Version: version}).Members()[0]
			m.Kill()
			m.DataDir = filepath.Join(t.TempDir(), "data")
			output, err := exec.CommandContext(t.Context(), testbin.Etcdutl(version).Path(t), "snapshot", "restore", snapshot, "--data-dir",
				m.DataDir, "--name", m.Name, "--initial-cluster", m.Name+"="+m.PeerURL, "--initial-advertise-peer-urls", m.PeerURL).CombinedOutput()
			if err != nil {
				t.Fatalf("etcdutl: %v\n%s", err, output)
			}
			m.Start()
			m.WaitUntilReady()
			testutil.ExpectEqual(t, "keys", expected, listEtcdKeys(t, m.Client()))
			all := testutil.Must(m.Client().Get(t.Context(), "", clientv3.WithFromKey(), clientv3.WithCountOnly()))
			testutil.ExpectEqual(t, "the number of keys", int64(len(expected)), all.Count)
			if _, err := m.Client().Get(t.Context(), "/", clientv3.WithRev(lastRevision)); !errors.Is(err, rpctypes.ErrCompacted) {
				t.Errorf("a read at kine's last revision: expected ErrCompacted, got %v", err)
			}
			testutil.Must(m.Client().Revoke(t.Context(), 3660))
			testutil.ExpectEqual(t, "keys after the lease has ended", len(expected)-1, len(listEtcdKeys(t, m.Client())))
		})
	}
}

func TestFromEtcd_KineServesKeys(t *testing.T) {
	t.Parallel()
	ctx, etcd := t.Context(), etcdtest.Start(t, etcdtest.Options{})
	client, lease := etcd.Client(), testutil.Must(etcd.Client().Grant(t.Context(), 3660))
	for _, operation := range []clientv3.Op{
		clientv3.OpPut("/bootstrap/0123", "data"), clientv3.OpPut("/registry/test/event", "1", clientv3.WithLease(lease.ID)),
		clientv3.OpPut("/registry/test/updated", "1"), clientv3.OpPut("/registry/test/updated", "\x00\xff"),
		clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut("/transaction/a", "a"), clientv3.OpPut("/transaction/b", "b")}, nil),
		clientv3.OpPut("compact_rev_key", "3"), clientv3.OpPut("k3s/apiaddresses", "[]"), clientv3.OpPut("/quorate/lock", "{}"),
		clientv3.OpPut("/registry/test/deleted", "1"), clientv3.OpDelete("/registry/test/deleted"),
	} {
		testutil.Must(client.Do(ctx, operation))
	}
	snapshot := filepath.Join(t.TempDir(), "etcd.db")
	store, endpoint := newSQLiteStore(t)
	testutil.NoError(t, upgrade.Run(ctx,
		etcdutil.Snapshot{Cluster: testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: etcd.Endpoints()})), Path: snapshot},
		migrate.FromEtcd{Snapshot: snapshot, Store: store, StopServers: noopStopServers}))

	testutil.ExpectEqual(t, "key names",
		[]string{"/bootstrap/0123", "/registry/test/event", "/registry/test/updated", "/transaction/a", "/transaction/b"},
		listKeyNames(t, store))
	kine := kinetest.Start(t, endpoint)
	testutil.ExpectEqual(t, "keys", listEtcdKeys(t, client), listKineKeys(t, kine))
	kine.AssertBumped(t, testutil.Must(client.Get(ctx, "/")).Header.Revision, kine.List(t, 0))
	kine.MustPut(t, "/transaction/b", "updated")
	kine.MustDelete(t, "/registry/test/updated")
}

// newPopulatedStore returns a store that no kine uses.
func newPopulatedStore(t *testing.T) *datastore.Store {
	store, endpoint := newSQLiteStore(t)
	kine := kinetest.Start(t, endpoint)
	defer kine.Stop()
	kine.MustPut(t, "/registry/test/key", "1")
	return store
}

func TestSteps_ResumeAfterCrash(t *testing.T) {
	t.Parallel()
	store := newPopulatedStore(t)
	steptest.Run(t, func(t *testing.T) steptest.World {
		snapshot := filepath.Join(t.TempDir(), "etcd.db")
		target, _ := newSQLiteStore(t)
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{
					migrate.ToEtcd{Store: store, Path: snapshot, StopServers: noopStopServers},
					migrate.FromEtcd{Snapshot: snapshot, Store: target, StopServers: noopStopServers},
				}
			},
			Done: func(t *testing.T) {
				testutil.ExpectEqual(t, "keys", []string{"/registry/test/key"}, listKeyNames(t, target))
			},
		}
	})
}

func TestFromEtcd_RejectsTargetOfEarlierRun(t *testing.T) {
	t.Parallel()
	snapshot := filepath.Join(t.TempDir(), "etcd.db")
	target, _ := newSQLiteStore(t)
	stopCount := 0
	step := migrate.FromEtcd{Snapshot: snapshot, Store: target, StopServers: func(context.Context) error { stopCount++; return nil }}
	testutil.NoError(t, upgrade.Run(t.Context(), migrate.ToEtcd{Store: newPopulatedStore(t), Path: snapshot, Online: true}, step))
	if err := upgrade.Run(t.Context(), step); !errors.Is(err, datastore.ReasonNotEmpty) {
		t.Errorf("got %v, expected %s", err, datastore.ReasonNotEmpty)
	}
	testutil.ExpectEqual(t, "calls of StopServers", 1, stopCount)
}

func TestToEtcd_WritesNoSnapshotWhileKineRuns(t *testing.T) {
	t.Parallel()
	store, endpoint := newSQLiteStore(t)
	kinetest.Start(t, endpoint).MustPut(t, "/registry/test/key", "1")
	step := migrate.ToEtcd{Store: store, Path: filepath.Join(t.TempDir(), "etcd.db"), StopServers: noopStopServers}
	err := testutil.Must(step.Next(t.Context(), upgrade.State{})).Action.Run(t.Context())
	if _, statErr := os.Stat(step.Path); !errors.Is(err, datastore.ReasonInUse) || !errors.Is(statErr, os.ErrNotExist) {
		t.Errorf("expected %s and no file, got %v and %v", datastore.ReasonInUse, err, statErr)
	}
}

func TestSteps_RejectInput(t *testing.T) {
	t.Parallel()
	missingStore, _ := newSQLiteStore(t)
	existing, unused := filepath.Join(t.TempDir(), "existing"), filepath.Join(t.TempDir(), "unused")
	testutil.NoError(t, os.WriteFile(existing, []byte("text"), 0o600))
	rejectStop := func(context.Context) error { t.Error("StopServers was called"); return nil }
	emptyStore, endpoint := newSQLiteStore(t)
	kinetest.Start(t, endpoint).Stop()
	readNoKeys := func(context.Context, func(datastore.KeyValue) error) (int64, error) { return 1, nil }
	for _, test := range []struct {
		step     upgrade.Step
		expected upgrade.Reason
	}{
		{migrate.ToEtcd{}, upgrade.ReasonBadInput},
		{migrate.ToEtcd{Store: missingStore, Path: unused}, upgrade.ReasonBadInput},
		{migrate.ToEtcd{Store: missingStore, Path: unused, Online: true}, datastore.ReasonNoDatabase},
		{migrate.ToEtcd{Store: missingStore, Path: existing, Online: true}, datastore.ReasonBackupExists},
		{migrate.ToEtcd{Store: emptyStore, Path: unused, StopServers: rejectStop}, datastore.ReasonNoTable},
		{datastore.Import{Store: missingStore, ReadKeys: readNoKeys, StopServers: rejectStop}, upgrade.ReasonBadInput},
		{migrate.FromEtcd{Store: missingStore, StopServers: rejectStop}, upgrade.ReasonBadInput},
		{migrate.FromEtcd{Snapshot: existing, StopServers: rejectStop}, upgrade.ReasonBadInput},
		{migrate.FromEtcd{Snapshot: existing, Store: missingStore}, upgrade.ReasonBadInput},
		{migrate.FromEtcd{Snapshot: existing, Store: missingStore, StopServers: rejectStop}, etcdutil.ReasonBadSnapshot},
	} {
		if err := upgrade.Run(t.Context(), test.step); !errors.Is(err, test.expected) {
			t.Errorf("%+v: got %v, expected %s", test.step, err, test.expected)
		}
	}
	testutil.ExpectEqual(t, "the existing file", "text", string(testutil.Must(os.ReadFile(existing))))
	if _, err := os.Stat(unused); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a rejected step wrote its output: %v", err)
	}
}
