package backup_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"filippo.io/age"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/backup"
)

var errOutage = errors.New("store is unavailable")

// faultyStore fails every call during an outage, and counts the objects that it creates.
type faultyStore struct {
	archive.Directory
	isDown       atomic.Bool
	createdCount atomic.Int64
}

func (s *faultyStore) Create(ctx context.Context, name string, content io.Reader) error {
	if s.isDown.Load() {
		return errOutage
	}
	s.createdCount.Add(1)
	return s.Directory.Create(ctx, name, content)
}

func (s *faultyStore) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	if s.isDown.Load() {
		return nil, errOutage
	}
	return s.Directory.Open(ctx, name)
}

// etcdFixture is an etcd cluster and an encrypted archive for it.
type etcdFixture struct {
	testing.TB
	etcd     *etcdtest.Cluster
	client   *clientv3.Client
	store    *faultyStore
	identity *age.X25519Identity
	archive  archive.Archive
}

func newEtcdFixture(tb testing.TB, options etcdtest.Options) *etcdFixture {
	f := &etcdFixture{
		TB: tb, etcd: etcdtest.Start(tb, options), identity: testutil.Must(age.GenerateX25519Identity()),
		store: &faultyStore{Directory: archive.Directory(tb.TempDir())},
	}
	f.client = f.etcd.Client()
	f.archive = archive.Archive{Store: f.store.Directory, Identities: []age.Identity{f.identity}}
	return f
}

// newStableEtcdFixture is for tests that depend on the number of bases. It waits until etcd has set its storage version,
// because a change of that value makes a running writer store another base.
func newStableEtcdFixture(tb testing.TB, options etcdtest.Options) *etcdFixture {
	f := newEtcdFixture(tb, options)
	f.etcd.WaitForStorageVersion()
	return f
}

func newEtcdCluster(e *etcdtest.Cluster) *etcdutil.Cluster {
	// Writer.Save does not retry an observation that has timed out.
	return testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(), TLS: e.TLS(), Timeout: 10 * time.Second}))
}

// newWriter returns a writer with short intervals.
func (f *etcdFixture) newWriter() backup.Writer {
	return backup.Writer{
		Source: backup.Etcd(newEtcdCluster(f.etcd)), Store: f.store, Recipients: []age.Recipient{f.identity.Recipient()},
		FlushInterval: 20 * time.Millisecond, RefreshInterval: 200 * time.Millisecond, TakeoverDelay: -1,
	}
}

// put returns the revision of the write.
func (f *etcdFixture) put(key, value string, options ...clientv3.OpOption) int64 {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Context(), etcdtest.Timeout)
	defer cancel()
	response, err := f.client.Put(ctx, key, value, options...)
	testutil.NoError(f, err)
	return response.Header.Revision
}

// writerHandle controls a Writer that runs in a goroutine.
type writerHandle struct {
	testing.TB
	cancel context.CancelFunc
	// wait returns the result of Run.
	wait   func() error
	status atomic.Pointer[backup.Status]
}

func startWriter(tb testing.TB, w backup.Writer) *writerHandle {
	ctx, cancel := context.WithCancel(tb.Context())
	result := make(chan error, 1)
	h := &writerHandle{TB: tb, cancel: cancel, wait: sync.OnceValue(func() error { return <-result })}
	h.status.Store(&backup.Status{})
	w.OnStatus = func(status backup.Status) { h.status.Store(&status) }
	go func() { result <- w.Run(ctx) }()
	tb.Cleanup(func() { _ = h.wait() })
	return h
}

func (h *writerHandle) stop() {
	h.Helper()
	h.cancel()
	testutil.NoError(h, h.wait())
}

func (h *writerHandle) waitForStatus(description string, matches func(backup.Status) bool) (status backup.Status) {
	h.Helper()
	etcdtest.WaitUntil(h, description, func(context.Context) error {
		if status = *h.status.Load(); !matches(status) {
			return fmt.Errorf("status is %+v", status)
		}
		return nil
	})
	return status
}

func (h *writerHandle) waitForRevision(revision int64) backup.Status {
	h.Helper()
	return h.waitForStatus(fmt.Sprint("durable revision ", revision), func(s backup.Status) bool { return s.Revision >= revision })
}

// keyState is everything that etcd reports about a key.
type keyState struct {
	Value                                       string
	CreateRevision, ModRevision, Version, Lease int64
}

// readKeys returns all keys at a revision, or at the current one if it is 0.
func readKeys(tb testing.TB, client *clientv3.Client, revision int64) map[string]keyState {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), etcdtest.Timeout)
	defer cancel()
	response, err := client.Get(ctx, "", clientv3.WithFromKey(), clientv3.WithRev(revision))
	testutil.NoError(tb, err)
	keys := map[string]keyState{}
	for _, kv := range response.Kvs {
		keys[string(kv.Key)] = keyState{string(kv.Value), kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease}
	}
	return keys
}

func (f *etcdFixture) exportFile(target archive.Target) (path string, point *archive.Point) {
	f.Helper()
	path = filepath.Join(f.TempDir(), "etcd.db")
	point, err := backup.ExportFile(f.Context(), f.archive, target, path)
	testutil.NoError(f, err)
	return path, point
}

// listBreaks returns the kind of each chain's break, which is empty for the first chain.
func (f *etcdFixture) listBreaks() (kinds []archive.BreakKind) {
	f.Helper()
	listing, err := f.archive.List(f.Context())
	testutil.NoError(f, err)
	for _, chain := range listing.Chains {
		var kind archive.BreakKind
		if cause := chain.Bases[0].Break; cause != nil {
			kind = cause.Kind
		}
		kinds = append(kinds, kind)
	}
	return kinds
}

// restoreWithEtcdutl restores a snapshot as the only member, without a revision bump.
func restoreWithEtcdutl(tb testing.TB, m *etcdtest.Member, snapshot string) {
	tb.Helper()
	m.Kill()
	m.DataDir = filepath.Join(tb.TempDir(), "data")
	output, err := exec.CommandContext(tb.Context(), testbin.Etcdutl(m.Version).Path(tb), "snapshot", "restore", snapshot,
		"--data-dir", m.DataDir, "--name", m.Name, "--initial-cluster", m.Name+"="+m.PeerURL,
		"--initial-advertise-peer-urls", m.PeerURL).CombinedOutput()
	if err != nil {
		tb.Fatalf("etcdutl: %v\n%s", err, output)
	}
	m.Start()
	m.WaitUntilReady()
}

// restoreCluster replaces the data of all members with a snapshot.
func restoreCluster(tb testing.TB, e *etcdtest.Cluster, snapshot string) {
	tb.Helper()
	restore := etcdutil.Restore{
		Cluster: newEtcdCluster(e), Snapshot: snapshot, NoAPIServers: true, IgnoreSnapshotMembers: true,
		Start: func(ctx context.Context, m etcdutil.RestoreMember) error { return e.Member(m.Name).Launch(ctx) },
	}
	for _, m := range e.Members() {
		m.Kill()
		restore.Members = append(restore.Members, etcdutil.RestoreMember{Name: m.Name, PeerURL: m.PeerURL, DataDir: m.DataDir})
	}
	ctx, cancel := context.WithTimeout(tb.Context(), etcdtest.Timeout)
	defer cancel()
	testutil.NoError(tb, upgrade.Run(ctx, restore))
}

func (f *etcdFixture) exportKeys(target archive.Target) map[string]keyState {
	f.Helper()
	path, _ := f.exportFile(target)
	return readSnapshot(f, path).keys
}

func (f *etcdFixture) readRevision() (revision int64) {
	f.Helper()
	etcdtest.WaitUntil(f, "a linearizable read", func(ctx context.Context) error {
		response, err := f.client.Get(ctx, "revision")
		if err == nil {
			revision = response.Header.Revision
		}
		return err
	})
	return revision
}

// waitForExit returns the result of a writer that is expected to fail. It cancels the writer after a timeout.
func (h *writerHandle) waitForExit() error {
	defer time.AfterFunc(etcdtest.Timeout, h.cancel).Stop()
	return h.wait()
}
