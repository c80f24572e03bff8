package etcdutil_test

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const lockKey = "/quorate/lock"

func TestLock_PersistsUntilBroken(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster) {
		c := newCluster(t, e)
		// There is no transferee, so this run waits while it holds the lock. It is then no longer ticked.
		abandoned := newPipeline(etcdutil.Lock{Cluster: c}, etcdutil.MoveLeader{Cluster: c})
		tickUntil(t, abandoned, etcdutil.ReasonNoCandidate)
		e.Member("m1").Stop()
		e.Member("m1").Start()

		second := newPipeline(etcdutil.Lock{Cluster: c})
		status := tickUntil(t, second, etcdutil.ReasonLocked)
		holder, ok := errors.AsType[*etcdutil.Holder](status.Err)
		if !ok {
			t.Fatalf("expected an error that wraps a Holder, got %v", status.Err)
		}
		assertEqual(t, "holder", holder, must(etcdutil.ObserveLock(t.Context(), c))(t))
		assertEqual(t, "its pipeline and host", []string{"test", must(os.Hostname())(t)}, []string{holder.Pipeline, holder.Host})

		assertError(t, etcdutil.BreakLock(t.Context(), c, "another"), upgrade.Blocked, etcdutil.ReasonLocked)
		testutil.NoError(t, etcdutil.BreakLock(t.Context(), c, holder.RunID))
		testutil.NoError(t, etcdutil.BreakLock(t.Context(), c, holder.RunID))
		tickUntil(t, second, upgrade.ReasonSucceeded)
		assertSteadyState(t, c, e.Members()...)

		// The run whose lock was broken must not delete another lock. BreakLock deletes even a corrupt one.
		must(e.Client().Put(t.Context(), lockKey, "not JSON"))(t)
		testutil.NoError(t, abandoned.Abort(t.Context()))
		assertError(t, abandoned.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
		testutil.NoError(t, etcdutil.BreakLock(t.Context(), c, must(etcdutil.ObserveLock(t.Context(), c))(t).RunID))
		assertSteadyState(t, c, e.Members()...)
	})
}

func TestLock_IsReleasedAfterAnyCrash(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	steptest.Run(t, func(t *testing.T) steptest.World {
		free := func(t *testing.T) { assertSteadyState(t, newCluster(t, e), e.Members()...) }
		return steptest.World{
			Steps:  func() []upgrade.Step { return []upgrade.Step{etcdutil.Lock{Cluster: newCluster(t, e)}} },
			Done:   free,
			Undone: func(t *testing.T, _ *upgrade.Left) { free(t) },
		}
	})
}

func TestDefragment_InterruptOnSingleMemberReleasesLock(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster) {
		m := e.Member("m1")
		e.FragmentDatabases(10)
		// An unread snapshot stream holds a read transaction open, which blocks the defragmentation.
		cc := must(grpc.NewClient(strings.TrimPrefix(m.ClientURL, "http://"),
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithInitialWindowSize(1<<17)))(t)
		defer cc.Close()
		must(must(pb.NewMaintenanceClient(cc).Snapshot(t.Context(), &pb.SnapshotRequest{}))(t).Recv())(t)

		ctx, interrupt := context.WithCancel(t.Context())
		ended := make(chan error, 1)
		c := newCluster(t, e)
		go func() { ended <- upgrade.Run(ctx, etcdutil.Defragment{Cluster: c}) }()
		etcdtest.WaitUntil(t, "the defragmentation to begin", func(context.Context) error {
			copies, _ := filepath.Glob(filepath.Join(m.DataDir, "member", "snap", "db.tmp.*"))
			if len(copies) == 0 {
				return errors.New("no temporary database exists")
			}
			return nil
		})
		interrupt()
		assertError(t, <-ended, upgrade.Transient, upgrade.ReasonPaused)
		testutil.NoError(t, cc.Close())
		assertDefragmented(t, e)
	})
}

func TestLock_IsReleasedAfterOnlyEndpointIsRemoved(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Flags: []string{"--strict-reconfig-check=false"}})
	old, newMember, path := e.Member("m1"), e.NewMember(), filepath.Join(t.TempDir(), "etcd.db")
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step {
			c := newCluster(t, e, old)
			return []upgrade.Step{
				etcdutil.Lock{Cluster: c}, etcdutil.Add{Cluster: c, New: describeNewMember(newMember)},
				etcdutil.Remove{Cluster: c, Member: old.Name}, etcdutil.Snapshot{Cluster: c, Path: path},
			}
		},
		Done: func(t *testing.T) { assertSteadyState(t, newCluster(t, e, newMember), newMember) },
	})
}

func TestLock_IsReleasedAfterRestore(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c, m, path := newCluster(t, e), e.Member("m1"), filepath.Join(t.TempDir(), "etcd.db")
	stop := upgrade.Func("stop etcd", func(context.Context) error { m.Kill(); return nil })
	mustRunSteps(t, etcdutil.Lock{Cluster: c}, etcdutil.Snapshot{Cluster: c, Path: path}, stop, newRestore(t, e, path))
	assertSteadyState(t, c, m)
}

func TestReleaseLock_KeepsLockOfSimilarRunID(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c, client := newCluster(t, e), e.Client()
	s := upgrade.State{RunID: "run1"}
	acquire := must(c.TakeLock(t.Context(), s))(t).Action
	s.Attempts = []upgrade.Attempt{{ID: acquire.ID, Memo: acquire.Memo, Outcome: upgrade.OutcomeUnknown}}
	for holder, expectedCount := range map[string]int64{"run": 1, "run0": 1, "run1": 0, "run10": 1, "run2": 1} {
		must(client.Put(t.Context(), lockKey, string(must(json.Marshal(etcdutil.Holder{RunID: holder}))(t))))(t)
		testutil.NoError(t, must(c.ReleaseLock(t.Context(), s))(t).Action.Run(t.Context()))
		assertEqual(t, "locks of "+holder, expectedCount, must(client.Get(t.Context(), lockKey))(t).Count)
	}
}
