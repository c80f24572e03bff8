package etcdutil_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/hostfault"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func newRestore(t testing.TB, e *etcdtest.Cluster, snapshot string) etcdutil.Restore {
	r := etcdutil.Restore{Cluster: newCluster(t, e), Snapshot: snapshot, NoAPIServers: true}
	for _, m := range e.Members() {
		r.Members = append(r.Members, etcdutil.RestoreMember{Name: m.Name, PeerURL: m.PeerURL, DataDir: m.DataDir})
	}
	r.Start = func(ctx context.Context, m etcdutil.RestoreMember) error { return e.Member(m.Name).Launch(ctx) }
	return r
}

func TestRestore_AfterQuorumLossRaisesRevision(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3}, func(t *testing.T, e *etcdtest.Cluster) {
		c, m, snapshot := newCluster(t, e), e.Members(), filepath.Join(t.TempDir(), "etcd.db")
		client := m[0].Client()
		must(client.Put(t.Context(), "key", "saved"))(t)
		mustRunSteps(t, etcdutil.Lock{Cluster: c}, etcdutil.Snapshot{Cluster: c, Path: snapshot}) // The snapshot contains a lock.
		watched := must(client.Put(t.Context(), "key", "unsaved"))(t).Header.Revision
		before := assertSteadyState(t, c, m...)

		m[1].Kill()
		m[2].Kill()
		testutil.NoError(t, os.RemoveAll(m[2].DataDir))
		status := tickUntil(t, newPipeline(newRestore(t, e, snapshot)), etcdutil.ReasonStillRunning)
		assertContains(t, status.Message, strings.TrimPrefix(m[0].PeerURL, "http://"))
		m[0].Kill()

		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step { return []upgrade.Step{newRestore(t, e, snapshot)} },
			Done: func(t *testing.T) {
				assertEqual(t, "the cluster ID is new", true, assertSteadyState(t, c, m...).ClusterID != before.ClusterID)
			},
		})
		resp := must(client.Get(t.Context(), "key"))(t)
		assertEqual(t, "value", "saved", string(resp.Kvs[0].Value))
		assertEqual(t, "the library's keys", nil, m[0].ListKeys("/quorate/"))
		assertEqual(t, "the revision exceeds the watched one", true, resp.Header.Revision > watched)
		resumed := <-client.Watch(t.Context(), "key", clientv3.WithRev(watched))
		assertEqual(t, "a resumed watch must list again", true, errors.Is(resumed.Err(), rpctypes.ErrCompacted))
		assertEqual(t, "old databases kept", 1,
			len(must(filepath.Glob(filepath.Join(m[0].DataDir, "member.before-*", "snap", "db")))(t)))
		assertEqual(t, "files on the machine that had lost its disk", []string{"member"}, listFileNames(t, m[2].DataDir))
	})
}

func TestSnapshotAndRestore_RetryAfterConnectionErrors(t *testing.T) {
	e, snapshot := startEtcd(t, etcdtest.Options{Size: 1}), filepath.Join(t.TempDir(), "etcd.db")
	m, connection := e.Member("m1"), new(hostfault.FlakyConnection)
	must(m.Client().Put(t.Context(), "key", "saved"))(t)
	testutil.NoError(t, connection.Run(t, etcdutil.Snapshot{
		Cluster: newCluster(t, e), Host: connection.Wrap(host.Local()), Path: snapshot,
	}))
	must(m.Client().Put(t.Context(), "key", "unsaved"))(t)
	m.Kill()
	restore := newRestore(t, e, snapshot)
	restore.SnapshotHost, restore.Members[0].Host = connection.Wrap(host.Local()), connection.Wrap(host.Local())
	testutil.NoError(t, connection.Run(t, restore))
	assertEqual(t, "value", "saved", string(must(m.Client().Get(t.Context(), "key"))(t).Kvs[0].Value))
}

// unreachableHost returns err from every call that a restore makes first.
type unreachableHost struct {
	host.Host
	err error
}

func (c unreachableHost) Dial(context.Context, string, string) (net.Conn, error) { return nil, c.err }

func (c unreachableHost) Stat(context.Context, string) (host.File, error) { return host.File{}, c.err }

func (c unreachableHost) ReadDir(context.Context, string) ([]host.File, error) { return nil, c.err }

// fullDiskHost fails to create directories with ENOSPC.
type fullDiskHost struct{ host.Host }

func (fullDiskHost) MkdirAll(_ context.Context, path string) error {
	return &os.PathError{Op: "mkdir", Path: path, Err: syscall.ENOSPC}
}

func TestRestore_ChangesNothingUntilPreconditionsHold(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 2})
	m, snapshot := e.Members(), filepath.Join(t.TempDir(), "etcd.db")
	mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: snapshot})
	m[0].Kill()
	r := newRestore(t, e, snapshot)
	r.Members = r.Members[:1]
	assertContains(t, tickUntil(t, newPipeline(r), etcdutil.ReasonStillRunning).Message, "m2") // m2 is not in r.Members.
	m[1].Kill()

	r = newRestore(t, e, snapshot+".part")
	isComplete := must(os.ReadFile(snapshot))(t)
	testutil.NoError(t, os.WriteFile(r.Snapshot, isComplete[:len(isComplete)/2], 0o600))
	assertError(t, runSteps(t, r), upgrade.Invalid, etcdutil.ReasonBadSnapshot)

	r = newRestore(t, e, snapshot)
	r.Members[1].DataDir = snapshot // A regular file.
	assertError(t, runSteps(t, r), upgrade.Invalid, upgrade.ReasonBadInput)

	r = newRestore(t, e, snapshot)
	r.Members[1].Host = fullDiskHost{host.Local()}
	assertError(t, runSteps(t, r), upgrade.Failed, etcdutil.ReasonHookFailed)

	r = newRestore(t, e, snapshot)
	apiserver := must(net.Listen("tcp", testutil.ReserveAddress(t)))(t)
	fenced := false
	r.NoAPIServers, r.APIServers = false, []etcdutil.Server{{Address: apiserver.Addr().String()}}
	tickUntil(t, newPipeline(r), etcdutil.ReasonStillRunning)
	testutil.NoError(t, apiserver.Close())
	for _, hostErr := range []error{os.ErrDeadlineExceeded, syscall.ECONNREFUSED} {
		r.Retired = []etcdutil.Server{{
			Address: "lost:2380", Host: unreachableHost{host.Local(), hostErr},
			Fenced: func(context.Context) (bool, error) { return fenced, nil },
		}}
		assertContains(t, tickUntil(t, newPipeline(r), etcdutil.ReasonStillRunning).Message, "cannot confirm")
	}
	for _, member := range m {
		assertEqual(t, "files of "+member.Name, []string{"member"}, listFileNames(t, member.DataDir))
	}

	// The step waits for an unreachable machine.
	fenced, r.Members[1].Host = true, unreachableHost{host.Local(), upgrade.Errorf(upgrade.Transient, "LinkDown", "no route")}
	p := newPipeline(r)
	tickUntil(t, p, "LinkDown")

	// An abort after the swap has begun could leave members of two different clusters.
	r.Members[1].Host, r.Start = nil, nil
	p.Steps = []upgrade.Step{r}
	tickUntil(t, p, etcdutil.ReasonUnreachable)
	assertError(t, p.Abort(t.Context()), upgrade.Invalid, upgrade.ReasonTooLate)
	m[0].Start()
	m[1].Start()
	testutil.NoError(t, p.Run(t.Context()))
	assertSteadyState(t, newCluster(t, e), m...)
}
