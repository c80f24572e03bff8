package datastore_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// runExample runs examples/datastore on d, and fails the test unless it succeeds.
func (d *database) runExample(args ...string) {
	d.tb.Helper()
	cmd := exec.CommandContext(d.tb.Context(), testbin.Example(d.tb, "datastore"), append(args, "--endpoint", d.endpoint)...)
	output, err := cmd.CombinedOutput()
	if d.tb.Logf("datastore %s:\n%s", args[0], output); err != nil {
		d.tb.Fatal(err)
	}
}

// The provider aesgcm authenticates a value together with its key.
const encryptionConfiguration = `{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [
	{"resources": ["secrets"], "providers": [{"aesgcm": {"keys": [{"name": "test", "secret": "MDEyMzQ1Njc4OWFiY2RlZg=="}]}}]}]}`

// startEncryptingControlPlane starts an apiserver that encrypts Secrets. kine is nil on etcd.
func startEncryptingControlPlane(t *testing.T, kine *kinetest.Kine, etcdServers []string, args ...string) controlPlane {
	path := filepath.Join(t.TempDir(), "encryption.json")
	testutil.NoError(t, os.WriteFile(path, []byte(encryptionConfiguration), 0o600))
	api := lab.StartAPIServer(t, lab.APIServerOptions{EtcdServers: etcdServers, Args: append(args, "--encryption-provider-config="+path)})
	return controlPlane{api, kine, api.Client().CoreV1().ConfigMaps("kube-system")}
}

// listObjects returns the complete objects of resources that neither the workload nor a restart modifies.
func (c controlPlane) listObjects(t *testing.T) map[string][]any {
	objects := map[string][]any{}
	for _, path := range []string{
		"/api/v1/namespaces", "/api/v1/secrets", "/api/v1/namespaces/kube-public/events", "/api/v1/services",
		"/apis/rbac.authorization.k8s.io/v1/clusterroles", "/apis/scheduling.k8s.io/v1/priorityclasses",
	} {
		var list struct{ Items []any }
		body := testutil.Must(c.api.Client().Discovery().RESTClient().Get().AbsPath(path).DoRaw(t.Context()))
		if err := json.Unmarshal(body, &list); err != nil || len(list.Items) == 0 {
			t.Fatalf("%s: expected objects, got %v and %.200s", path, err, body)
		}
		objects[path] = list.Items
	}
	return objects
}

func (c controlPlane) fetchRevision(t *testing.T) int64 {
	return testutil.Must(strconv.ParseInt(c.listConfigMaps(t, 0).ResourceVersion, 10, 64))
}

// assertWorkloadEvents reads the events of startWorkload, in their exact order, up to the creation of the ConfigMap "end".
func assertWorkloadEvents(t *testing.T, watcher watch.Interface, prefix string) {
	var actual, expected []string
	for event := range watcher.ResultChan() {
		object, isConfigMap := event.Object.(*corev1.ConfigMap)
		if !isConfigMap {
			t.Fatalf("the watch failed: %v", event.Object)
		}
		if object.Name != "end" {
			actual = append(actual, fmt.Sprint(event.Type, " ", object.Name))
			continue
		}
		for i := 0; len(expected) < len(actual); i++ {
			for _, operation := range []struct {
				eventType watch.EventType
				period    int
			}{{watch.Added, 1}, {watch.Modified, 2}, {watch.Deleted, 3}} {
				if i%operation.period == 0 {
					expected = append(expected, fmt.Sprint(operation.eventType, " ", prefix, "-", i))
				}
			}
		}
		testutil.ExpectEqual(t, "events", expected, actual)
		t.Logf("the watch delivered %d events", len(actual))
		return
	}
	t.Fatalf("the watch ended after %d events", len(actual))
}

// cureStall checks that a single check finds the stall, and compacts under a workload and a watch.
func (c controlPlane) cureStall(t *testing.T, d *database) {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	d.waitForFinding(lenientOptions, datastore.ReasonCompactionStalled, true)
	const backlogQuery = `SELECT id, name, value FROM kine WHERE name LIKE '/registry/backlog/%' AND ` + kinetest.LiveRowsCondition
	expectedObjects, expectedRows := c.listObjects(t), d.queryFormattedRows(backlogQuery+" ORDER BY id")
	opts := metav1.ListOptions{LabelSelector: "test", ResourceVersion: c.listConfigMaps(t, 0).ResourceVersion}
	watcher := testutil.Must(c.configMaps.Watch(ctx, opts))
	defer watcher.Stop()

	stop := c.startWorkload(t, "workload")
	d.runExample("compact", "--min-retain", "40", "--reclaim")
	stop()
	testutil.Must(c.configMaps.Create(ctx, newConfigMap("end"), metav1.CreateOptions{}))
	assertWorkloadEvents(t, watcher, "workload")
	testutil.ExpectEqual(t, "objects after the compaction", expectedObjects, c.listObjects(t))
	testutil.ExpectEqual(t, "live rows", expectedRows, d.queryFormattedRows(backlogQuery+" ORDER BY id"))
	testutil.ExpectEqual(t, "rows of the backlog", backlogKeyCount, d.countBacklog())
	if findings := datastore.Check(ctx, d.Store, lenientOptions); findings.Has(datastore.ReasonCompactionStalled) {
		t.Errorf("after the compaction: %s", findings)
	}
}

// migrateTo stops c, and checks that the control plane that start returns has the same objects and a higher revision.
func (c controlPlane) migrateTo(t *testing.T, name string, start func() controlPlane) controlPlane {
	expectedObjects, expectedConfigMaps, revision := c.listObjects(t), c.listConfigMaps(t, 0).Items, c.fetchRevision(t)
	if c.api.Stop(); c.kine != nil {
		c.kine.Stop()
	}
	next := start()
	testutil.ExpectEqual(t, "objects on "+name, expectedObjects, next.listObjects(t))
	if nextRevision := next.fetchRevision(t); nextRevision <= revision {
		t.Errorf("the revision on %s is %d, expected more than %d", name, nextRevision, revision)
	}
	next.assertClusterState(t, expectedConfigMaps, name)
	return next
}

// A cluster whose compaction has stalled is cured under load, and is then migrated to etcd and back.
func TestCompactAndMigrate_Cluster_Long(t *testing.T) {
	t.Parallel()
	forEachKind(t, allKinds, func(t *testing.T, d *database) {
		const eventKey, eventTTL = "/registry/events/kube-public/event", 3660 // The apiserver adds a minute to its TTL.
		ctx := t.Context()
		d.startKine().Stop()
		d.insertBacklog(5000, "'value'")
		kine := d.startKine("--compact-timeout", "1ns")
		kine.PutBootstrap(t, "token")
		cluster := startEncryptingControlPlane(t, kine, []string{kine.URL}, "--etcd-compaction-interval=1s")
		core := cluster.api.Client().CoreV1()
		secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "secret"}, StringData: map[string]string{"key": "value"}}
		testutil.Must(core.Secrets("kube-public").Create(ctx, secret, metav1.CreateOptions{}))
		event := &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: "event"}, InvolvedObject: corev1.ObjectReference{Namespace: "kube-public"}}
		testutil.Must(core.Events("kube-public").Create(ctx, event, metav1.CreateOptions{}))
		cluster.cureStall(t, d)

		etcd := etcdtest.Start(t, etcdtest.Options{})
		etcdCluster := testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: etcd.Endpoints()}))
		cluster = cluster.migrateTo(t, "etcd", func() controlPlane {
			snapshot, member := filepath.Join(t.TempDir(), "converted.db"), etcd.Members()[0]
			d.runExample("to-etcd", snapshot)
			member.Kill()
			testutil.NoError(t, upgrade.Run(ctx, etcdutil.Restore{
				Cluster: etcdCluster, Snapshot: snapshot, NoAPIServers: true,
				Members: []etcdutil.RestoreMember{{Name: member.Name, PeerURL: member.PeerURL, DataDir: member.DataDir}},
				Start:   func(ctx context.Context, _ etcdutil.RestoreMember) error { return member.Launch(ctx) },
			}))
			return startEncryptingControlPlane(t, nil, etcd.Endpoints())
		})
		leaseID := clientv3.LeaseID(testutil.Must(etcd.Client().Get(ctx, eventKey)).Kvs[0].Lease)
		testutil.ExpectEqual(t, "the TTL in etcd", eventTTL, testutil.Must(etcd.Client().TimeToLive(ctx, leaseID)).GrantedTTL)

		target := newDatabase(t, d.kind)
		cluster.migrateTo(t, "kine", func() controlPlane {
			snapshot := filepath.Join(t.TempDir(), "etcd.db")
			testutil.NoError(t, upgrade.Run(ctx, etcdutil.Snapshot{Cluster: etcdCluster, Path: snapshot}))
			target.runExample("from-etcd", snapshot)
			kine = target.startKine()
			return startEncryptingControlPlane(t, kine, []string{kine.URL})
		})
		testutil.ExpectEqual(t, "the TTL in kine", eventTTL, testutil.Must(kine.Client.Get(ctx, eventKey)).Kvs[0].Lease)
		opts := lenientOptions
		opts.Token = "token"
		target.assertFindings(opts)
	})
}
