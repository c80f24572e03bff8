package etcdutil_test

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// interruptingHost returns a connection error when it writes etcd.db. It does so after reading the content or, if
// published is set, after the rename.
type interruptingHost struct {
	host.Host
	published bool
}

func (i interruptingHost) WriteFile(ctx context.Context, path string, content io.Reader, options host.WriteOptions) (err error) {
	switch {
	case filepath.Base(path) != "etcd.db":
		return i.Host.WriteFile(ctx, path, content, options)
	case i.published:
		err = i.Host.WriteFile(ctx, path, content, options)
	default:
		_, err = io.Copy(io.Discard, content)
	}
	return errors.Join(err, upgrade.Errorf(upgrade.Transient, "LinkDown", "the connection broke"))
}

func TestSnapshot_ResumeNeverReplacesAnotherFile(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	for _, test := range []struct{ published, otherRun, otherReplaces bool }{
		{published: true}, {otherRun: true}, {otherRun: true, otherReplaces: true},
		{published: true, otherRun: true, otherReplaces: true},
	} {
		directory := t.TempDir()
		step := etcdutil.Snapshot{
			Cluster: newCluster(t, e), Path: filepath.Join(directory, "etcd.db"),
			Host: interruptingHost{host.Local(), test.published},
		}
		p := newPipeline(step)
		tickUntil(t, p, "LinkDown")
		putValue(t, e, "later")
		if test.otherRun {
			mustRunSteps(t, etcdutil.Snapshot{Cluster: step.Cluster, Path: step.Path, Replace: test.otherReplaces})
		}
		expected := must(etcdutil.VerifySnapshot(t.Context(), nil, step.Path))(t)
		putValue(t, e, "latest")
		step.Host = nil
		p.Steps = []upgrade.Step{step}
		if err := p.Run(t.Context()); test.otherRun {
			assertError(t, err, upgrade.Failed, etcdutil.ReasonSnapshotExists)
		} else {
			testutil.NoError(t, err)
		}
		assertEqual(t, "snapshot", expected, must(etcdutil.VerifySnapshot(t.Context(), nil, step.Path))(t))
		assertEqual(t, "files", []string{"etcd.db"}, listFileNames(t, directory))
	}
}

func TestSnapshot_RemovesFilesOfKilledRuns(t *testing.T) {
	e, directory := startEtcd(t, etcdtest.Options{}), t.TempDir()
	partial := must(os.ReadFile(saveValue(t, e, "secret")))(t)[:4096]
	createFile := func(name string, content []byte, age time.Duration) {
		testutil.NoError(t, os.WriteFile(filepath.Join(directory, name), content, 0o600))
		testutil.NoError(t, os.Chtimes(filepath.Join(directory, name), time.Time{}, time.Now().Add(-age)))
	}
	createFile(".monday.db.1.tmp", partial, 24*time.Hour)
	createFile(".notes.2.tmp", []byte("no snapshot"), 24*time.Hour)
	createFile(".running.db.3.tmp", partial, 0)
	mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: filepath.Join(directory, "tuesday.db")})
	expected := []string{".notes.2.tmp", ".running.db.3.tmp", "tuesday.db"}
	assertEqual(t, "files", expected, listFileNames(t, directory))

	p := newPipeline(etcdutil.Snapshot{
		Cluster: newCluster(t, e), Path: filepath.Join(directory, "etcd.db"), Host: interruptingHost{Host: host.Local()},
	})
	tickUntil(t, p, "LinkDown")
	createFile(".etcd.db.4.tmp", partial, 0)
	testutil.NoError(t, p.Abandon(t.Context()))
	assertEqual(t, "the abandoned run failed", true, p.Run(t.Context()) != nil)
	assertEqual(t, "files after Abandon", expected, listFileNames(t, directory))
}
