package etcdutil_test

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/json"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// readSnapshotRevision returns a snapshot's revision according to etcdutl.
func readSnapshotRevision(t *testing.T, path string) int64 {
	t.Helper()
	var status struct{ Revision int64 }
	cmd := exec.CommandContext(t.Context(), testbin.Etcdutl(testbin.Etcd37).Path(t), "snapshot", "status", path, "-w=json")
	testutil.NoError(t, json.Unmarshal(must(cmd.Output())(t), &status))
	return status.Revision
}

func listFileNames(t *testing.T, dir string) []string {
	var names []string
	for _, entry := range must(os.ReadDir(dir))(t) {
		names = append(names, entry.Name())
	}
	return names
}

func TestSnapshot_UsesUpToDateMember(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3, Links: true}, func(t *testing.T, e *etcdtest.Cluster) {
		m, path := e.Members(), filepath.Join(t.TempDir(), "new dir", "etcd.db")
		m[0].Isolate()
		var revision int64
		etcdtest.WaitUntil(t, "a write", func(ctx context.Context) error {
			resp, err := m[1].Client().Put(ctx, "key", "value")
			if err == nil {
				revision = resp.Header.Revision
			}
			return err
		})
		c := newCluster(t, e, m[0])
		mustRunSteps(t, etcdutil.Snapshot{Cluster: c, Path: path})
		assertEqual(t, "revision", revision, readSnapshotRevision(t, path))
		assertEqual(t, "mode", fs.FileMode(0o600), must(os.Stat(path))(t).Mode())

		m[1].Kill()
		testutil.NoError(t, os.Remove(path))
		tickUntil(t, newPipeline(etcdutil.Snapshot{Cluster: c, Path: path}), etcdutil.ReasonNoQuorum)
		mustRunSteps(t, etcdutil.Snapshot{Cluster: c, Path: path, AllowStale: true})
		assertEqual(t, "revision of the most advanced member", revision, readSnapshotRevision(t, path))
	})
}

func TestSnapshot_ReplaceResumesAfterAnyCrash(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	steptest.Run(t, func(t *testing.T) steptest.World {
		path := filepath.Join(t.TempDir(), "etcd.db")
		mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: path})
		revision := must(e.Member("m1").Client().Put(t.Context(), "key", "value"))(t).Header.Revision
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{etcdutil.Snapshot{Cluster: newCluster(t, e), Path: path, Replace: true}}
			},
			Done: func(t *testing.T) { assertEqual(t, "revision", revision, readSnapshotRevision(t, path)) },
		}
	})
}

// corruptingConn changes one byte of the test's value in the data that it reads.
type corruptingConn struct{ net.Conn }

func (g corruptingConn) Read(p []byte) (int, error) {
	n, err := g.Conn.Read(p)
	if i := bytes.Index(p[:n], []byte("zzzzzzzz")); i >= 0 {
		p[i] = 'y'
	}
	return n, err
}

func TestSnapshot_RejectsCorruptData(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	must(e.Client().Put(t.Context(), "key", strings.Repeat("z", 1000)))(t)
	var fixed atomic.Bool
	c := must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(),
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil || fixed.Load() {
				return conn, err
			}
			return corruptingConn{conn}, nil
		}}))(t)
	dir := t.TempDir()
	path := filepath.Join(dir, "etcd.db")
	mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: path})
	previous := must(etcdutil.VerifySnapshot(t.Context(), nil, path))(t)
	must(e.Client().Put(t.Context(), "today", ""))(t)
	assertError(t, runSteps(t, etcdutil.Snapshot{Cluster: c, Path: path}), upgrade.Failed, etcdutil.ReasonSnapshotExists)
	p := newPipeline(etcdutil.Snapshot{Cluster: c, Path: path, Replace: true})
	tickUntil(t, p, etcdutil.ReasonBadSnapshot)
	assertEqual(t, "the old file", previous, must(etcdutil.VerifySnapshot(t.Context(), nil, path))(t))

	testutil.NoError(t, os.WriteFile(filepath.Join(dir, ".etcd.db.123.tmp"), []byte("left by a killed run"), 0o600))
	fixed.Store(true)
	testutil.NoError(t, p.Run(t.Context()))
	assertEqual(t, "files", []string{"etcd.db"}, listFileNames(t, dir))

	fixed.Store(false)
	p = newPipeline(etcdutil.Snapshot{Cluster: c, Path: path, Replace: true})
	tickUntil(t, p, etcdutil.ReasonBadSnapshot)
	testutil.NoError(t, os.WriteFile(filepath.Join(dir, ".etcd.db.456.tmp"), []byte("left by a killed run"), 0o600))
	testutil.NoError(t, p.Abort(t.Context()))
	assertError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
	assertEqual(t, "files after an abort", []string{"etcd.db"}, listFileNames(t, dir))
	fixed.Store(true)

	valid := must(os.ReadFile(path))(t)
	var zipped bytes.Buffer
	archive := zip.NewWriter(&zipped)
	must(must(archive.Create("etcd.db"))(t).Write(valid))(t)
	testutil.NoError(t, archive.Close())
	for expected, content := range map[string][]byte{
		"empty":                nil,
		"truncated":            valid[:len(valid)/2],
		"data directory":       valid[:len(valid)-32],
		"invalid archive":      zipped.Bytes()[:zipped.Len()/2],
		"not an etcd snapshot": bytes.Repeat([]byte("text\n"), 100),
		"match its digest":     bytes.Replace(valid, []byte("zz"), []byte("zy"), 1),
	} {
		testutil.NoError(t, os.WriteFile(path, content, 0o600))
		_, err := etcdutil.VerifySnapshot(t.Context(), nil, path)
		assertError(t, err, upgrade.Invalid, etcdutil.ReasonBadSnapshot)
		assertContains(t, err.Error(), expected)
		if expected != "match its digest" {
			assertError(t, runSteps(t, etcdutil.Snapshot{Cluster: c, Path: path, Replace: true}), upgrade.Failed,
				etcdutil.ReasonSnapshotExists)
		}
	}
	assertError(t, runSteps(t, etcdutil.Snapshot{Cluster: c, Path: dir}), upgrade.Invalid, upgrade.ReasonBadInput)
	assertError(t, runSteps(t, etcdutil.Snapshot{Cluster: c, Path: filepath.Join(path, "below a file")}), upgrade.Failed,
		etcdutil.ReasonSnapshotNotSaved)
}
