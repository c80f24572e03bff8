package etcdutil_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// putValue writes "key" through the first member, and returns the revision.
func putValue(t *testing.T, e *etcdtest.Cluster, value string) (revision int64) {
	t.Helper()
	etcdtest.WaitUntil(t, "a write", func(ctx context.Context) error {
		response, err := e.Member("m1").Client().Put(ctx, "key", value)
		if err == nil {
			revision = response.Header.Revision
		}
		return err
	})
	return revision
}

// saveValue returns a snapshot in which "key" has the value, and then overwrites the key with "unsaved".
func saveValue(t *testing.T, e *etcdtest.Cluster, value string) (snapshot string) {
	t.Helper()
	snapshot = filepath.Join(t.TempDir(), "etcd.db")
	putValue(t, e, value)
	mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: snapshot})
	putValue(t, e, "unsaved")
	return snapshot
}

// stopMembers stops every member. SIGTERM makes it flush what it has acknowledged.
func stopMembers(e *etcdtest.Cluster) {
	var group sync.WaitGroup
	for _, m := range e.Members() {
		group.Go(m.Stop)
	}
	group.Wait()
}

func assertValue(t *testing.T, e *etcdtest.Cluster, expected string) {
	t.Helper()
	for _, m := range e.Members() {
		assertEqual(t, "keys of "+m.Name, []string{"key=" + expected}, m.ListKeys("key"))
	}
}

// tickUntilStaged ticks until the member has staged data, and returns its staging directory.
func tickUntilStaged(t *testing.T, p upgrade.Pipeline, m *etcdtest.Member) string {
	t.Helper()
	for {
		if status := p.Tick(t.Context()); status.Phase != upgrade.PhaseRunning {
			t.Fatalf("expected a running restore, got %+v", status)
		}
		if staged := must(filepath.Glob(filepath.Join(m.DataDir, "restore-*", "data")))(t); len(staged) > 0 {
			return filepath.Dir(staged[0])
		}
	}
}

func TestRestore_RevisionExceedsEveryEarlierOne(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	m := e.Member("m1")
	snapshots := map[string]string{"monday": saveValue(t, e, "monday"), "tuesday": saveValue(t, e, "tuesday")}
	for _, round := range []struct {
		value    string
		loseDisk bool
		bump     uint64
	}{
		{value: "tuesday"}, {value: "monday"}, {value: "monday", loseDisk: true},
		{value: "restored", loseDisk: true}, {value: "restored", loseDisk: true},
		{value: "monday", bump: 1 << 59}, {value: "monday"}, // The revision is ahead of the clock.
	} {
		if snapshots[round.value] == "" {
			snapshots[round.value] = saveValue(t, e, round.value)
		}
		seen := putValue(t, e, "unsaved")
		m.Kill()
		if round.loseDisk {
			testutil.NoError(t, os.RemoveAll(m.DataDir))
		}
		restore := newRestore(t, e, snapshots[round.value])
		restore.RevisionBump = round.bump
		mustRunSteps(t, restore)
		assertValue(t, e, round.value)
		if revision := putValue(t, e, "unsaved"); revision <= seen || revision < int64(round.bump) {
			t.Fatalf("%+v: expected a revision above %d, got %d", round, seen, revision)
		}
		response := <-m.Client().Watch(t.Context(), "key", clientv3.WithRev(seen+1))
		assertEqual(t, "a resumed watch is compacted", true, errors.Is(response.Err(), rpctypes.ErrCompacted))
	}
}

func TestRestore_ReportsWrongDataDir(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	m, snapshot := e.Member("m1"), saveValue(t, e, "saved")
	m.Stop()
	mustRunSteps(t, newRestore(t, e, snapshot))
	putValue(t, e, "unsaved")
	m.Stop()

	restore := newRestore(t, e, snapshot)
	restore.Members[0].DataDir = t.TempDir()
	p := newPipeline(restore)
	assertError(t, p.Run(t.Context()), upgrade.NeedsOperator, etcdutil.ReasonRestoreIncomplete)
	assertValue(t, e, "unsaved")

	m.Stop()
	m.DataDir = restore.Members[0].DataDir
	m.Start()
	testutil.NoError(t, p.Run(t.Context()))
	assertValue(t, e, "saved")
}

// renameRejectingHost rejects the rename of a member's live directory.
type renameRejectingHost struct{ host.Host }

func (r renameRejectingHost) Rename(ctx context.Context, from, to string) error {
	if filepath.Base(from) == "member" {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: os.ErrPermission}
	}
	return r.Host.Rename(ctx, from, to)
}

func TestRestore_RestagesDeletedData(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 2})
	m2, snapshot := e.Member("m2"), saveValue(t, e, "saved")
	stopMembers(e)
	restore := newRestore(t, e, snapshot)
	restore.Members[1].Host = renameRejectingHost{host.Local()}
	p := newPipeline(restore)
	staging := tickUntilStaged(t, p, m2)
	testutil.NoError(t, os.RemoveAll(staging))
	assertError(t, p.Run(t.Context()), upgrade.NeedsOperator, etcdutil.ReasonRestoreIncomplete)

	testutil.NoError(t, os.RemoveAll(staging)) // Now m1 has the new data in place.
	p.Steps = []upgrade.Step{newRestore(t, e, snapshot)}
	testutil.NoError(t, p.Run(t.Context()))
	assertValue(t, e, "saved")
	members := assertSteadyState(t, newCluster(t, e), e.Members()...).Members
	assertEqual(t, "revision of m2", members[0].Revision, members[1].Revision)
}

func TestRestore_RejectsSecondRestore(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	m, first, second := e.Member("m1"), saveValue(t, e, "first"), saveValue(t, e, "second")
	m.Stop()
	restore := newRestore(t, e, first)
	restore.Start = nil
	p := newPipeline(restore)
	staging := tickUntilStaged(t, p, m)
	err := runSteps(t, newRestore(t, e, second))
	assertError(t, err, upgrade.Failed, etcdutil.ReasonLocked)
	assertContains(t, upgrade.AsError(err).Hint, staging)
	tickUntil(t, p, etcdutil.ReasonUnreachable) // The data is in place, and no member runs yet.
	assertError(t, runSteps(t, newRestore(t, e, second)), upgrade.Failed, etcdutil.ReasonLocked)
	m.Start()
	testutil.NoError(t, p.Run(t.Context()))
	assertValue(t, e, "first")
}

func TestRestore_ChecksSnapshotMembers(t *testing.T) {
	source, target := startEtcd(t, etcdtest.Options{}), etcdtest.Start(t, etcdtest.Options{})
	restore := newRestore(t, target, saveValue(t, source, "saved"))
	stopMembers(target)
	p := newPipeline(restore)
	assertContains(t, tickUntil(t, p, etcdutil.ReasonStillRunning).Message, source.Member("m1").PeerAddress)
	assertEqual(t, "old directories", nil, must(filepath.Glob(filepath.Join(target.Member("m1").DataDir, "member.before-*")))(t))

	restore.IgnoreSnapshotMembers = true
	p.Steps = []upgrade.Step{restore}
	testutil.NoError(t, p.Run(t.Context()))
	assertValue(t, target, "saved")
}

func TestRestore_ResolvesAlarms(t *testing.T) {
	options := etcdtest.Options{Flags: []string{"--quota-backend-bytes=2097152", "--backend-batch-limit=4"}}
	runOnEachMinor(t, options, func(t *testing.T, e *etcdtest.Cluster) {
		m, snapshot := e.Member("m1"), filepath.Join(t.TempDir(), "etcd.db")
		e.FillQuota(func(int) string { return "key" })
		etcdtest.WaitUntil(t, "a CORRUPT alarm", func(ctx context.Context) error {
			_, err := etcdserverpb.NewMaintenanceClient(m.Client().ActiveConnection()).Alarm(ctx, &etcdserverpb.AlarmRequest{
				Action: etcdserverpb.AlarmRequest_ACTIVATE, MemberID: 1, Alarm: etcdserverpb.AlarmType_CORRUPT,
			})
			return err
		})
		mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: snapshot, AllowStale: true})
		m.Kill()
		mustRunSteps(t, newRestore(t, e, snapshot))
		assertEqual(t, "alarms", nil, assertSteadyState(t, newCluster(t, e), m).Alarms)
		must(m.Client().Put(t.Context(), "key", strings.Repeat("x", 1<<19)))(t)
	})
}

func TestRestore_RejectsOlderMinor(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Version: testbin.Etcd36})
	m := e.Member("m1")
	etcdtest.WaitUntil(t, "the cluster version", func(ctx context.Context) error {
		h, err := etcdutil.ObserveHealth(ctx, newCluster(t, e), etcdutil.HealthOptions{})
		if err == nil && h.ClusterVersion != "3.6" {
			err = errors.New("cluster version is " + h.ClusterVersion)
		}
		return err
	})
	p := newPipeline(newRestore(t, e, saveValue(t, e, "saved")))
	m.Stop()
	m.Version = testbin.Etcd35
	err := p.Run(t.Context())
	assertError(t, err, upgrade.NeedsOperator, etcdutil.ReasonRestoreIncomplete)
	assertContains(t, err.Error(), "the snapshot is from etcd 3.6")

	m.Stop()
	m.Version = testbin.Etcd37
	m.Start()
	testutil.NoError(t, p.Run(t.Context()))
	assertValue(t, e, "saved")
}

// The restored log is compacted, so a new member must get the data as a Raft snapshot.
func TestRestore_ClusterRestartsAndGrows(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster) {
		m1, snapshot := e.Member("m1"), saveValue(t, e, "saved")
		m1.Kill()
		mustRunSteps(t, newRestore(t, e, snapshot))
		m1.Stop()
		m1.Start()
		mustRunSteps(t, etcdutil.Add{Cluster: newCluster(t, e, m1), New: describeNewMember(e.NewMember())})
		assertValue(t, e, "saved")
	})
}
