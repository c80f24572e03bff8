package datastore_test

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// controlPlane is a kube-apiserver on kine.
type controlPlane struct {
	api        *lab.APIServer
	kine       *kinetest.Kine
	configMaps typed.ConfigMapInterface
}

func (d *database) startControlPlane() controlPlane {
	kine := d.startKine()
	api := lab.StartAPIServer(d.tb, lab.APIServerOptions{EtcdServers: []string{kine.URL}})
	return controlPlane{api, kine, api.Client().CoreV1().ConfigMaps("kube-system")}
}

func (c controlPlane) stop() {
	c.api.Stop()
	c.kine.Stop()
}

// listConfigMaps returns the test's ConfigMaps at revision, or at the latest revision if it is 0.
func (c controlPlane) listConfigMaps(t *testing.T, revision int64) *corev1.ConfigMapList {
	opts := metav1.ListOptions{LabelSelector: "test"}
	if revision > 0 {
		opts.ResourceVersion, opts.ResourceVersionMatch = strconv.FormatInt(revision, 10), metav1.ResourceVersionMatchExact
	}
	return testutil.Must(c.configMaps.List(t.Context(), opts))
}

func newConfigMap(name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"test": ""}},
		BinaryData: map[string][]byte{"bytes": {0, 0xff, '\r', '\n'}},
	}
}

// startWorkload creates, updates and deletes ConfigMaps until stop is called. It returns after the first 30 iterations.
func (c controlPlane) startWorkload(t *testing.T, prefix string) (stop func()) {
	ctx := context.Background()
	stopCtx, cancel := context.WithCancel(ctx)
	started, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		for i := 0; stopCtx.Err() == nil; i++ {
			object, err := c.configMaps.Create(ctx, newConfigMap(fmt.Sprint(prefix, "-", i)), metav1.CreateOptions{})
			if err == nil && i%2 == 0 {
				object.Data = map[string]string{"updated": "é"}
				_, err = c.configMaps.Update(ctx, object, metav1.UpdateOptions{})
			}
			if err == nil && i%3 == 0 {
				err = c.configMaps.Delete(ctx, object.Name, metav1.DeleteOptions{})
			}
			if err != nil {
				t.Errorf("writing: %v", err)
				return
			}
			if i == 30 {
				close(started)
			}
		}
	}()
	stop = func() { cancel(); <-done }
	t.Cleanup(stop)
	select {
	case <-started:
	case <-done:
		t.FailNow()
	}
	return stop
}

// assertClusterState checks that the control plane lists the expected objects, and that writes and watches work.
func (c controlPlane) assertClusterState(t *testing.T, expected []corev1.ConfigMap, name string) {
	t.Helper()
	actual := c.listConfigMaps(t, 0)
	if diff := cmp.Diff(expected, actual.Items); diff != "" || len(expected) < 20 {
		t.Fatalf("%s: %d objects (-before +after):\n%s", name, len(expected), diff)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	watcher := testutil.Must(c.configMaps.Watch(ctx, metav1.ListOptions{LabelSelector: "test", ResourceVersion: actual.ResourceVersion}))
	defer watcher.Stop()
	created := testutil.Must(c.configMaps.Create(ctx, newConfigMap("watched-"+name), metav1.CreateOptions{}))
	updated := testutil.Must(c.configMaps.Update(ctx, func() *corev1.ConfigMap {
		old := expected[0].DeepCopy()
		old.Data = map[string]string{"on": name}
		return old
	}(), metav1.UpdateOptions{}))
	for _, event := range []watch.Event{{Type: watch.Added, Object: created}, {Type: watch.Modified, Object: updated}} {
		if diff := cmp.Diff(event, <-watcher.ResultChan()); diff != "" {
			t.Fatalf("%s: watch: %s", name, diff)
		}
	}
}

// One cluster is restored from SQLite into each other engine in turn and back into SQLite, and is finally moved.
func TestRestore_ClusterAcrossAllEngines(t *testing.T) {
	t.Parallel()
	d := newDatabase(t, sqliteKind)
	cluster := d.startControlPlane()
	for _, kind := range append(serverKinds[:3:3], sqliteKind) {
		stop := cluster.startWorkload(t, "on-"+string(d.kind))
		d.assertFindings(lenientOptions)
		backup, info := d.writeBackup()
		stop()
		expected := cluster.listConfigMaps(t, info.Revision).Items

		d = newDatabase(t, kind)
		testutil.Must(0, upgrade.Run(t.Context(),
			datastore.Restore{Store: d.Store, Backup: backup, StopServers: func(context.Context) error {
				cluster.stop()
				return nil
			}}))
		cluster = d.startControlPlane()
		cluster.assertClusterState(t, expected, string(kind))
	}

	var expected []corev1.ConfigMap
	stop, target := cluster.startWorkload(t, "moving"), newDatabase(t, serverKinds[0])
	testutil.Must(0, upgrade.Run(t.Context(),
		datastore.Gate{Store: d.Store, Options: lenientOptions},
		datastore.Move{From: d.Store, To: target.Store, Path: filepath.Join(t.TempDir(), "backup"),
			StopServers: func(context.Context) error {
				if expected == nil {
					stop()
					expected = cluster.listConfigMaps(t, 0).Items
					cluster.stop()
				}
				return nil
			}},
		datastore.WaitHealthy{Store: target.Store, Options: lenientOptions},
	))
	target.startControlPlane().assertClusterState(t, expected, "moved")
}
