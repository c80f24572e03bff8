package etcdutil_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func assertDefragmented(t *testing.T, e *etcdtest.Cluster) {
	t.Helper()
	for _, m := range assertSteadyState(t, newCluster(t, e), e.Members()...).Members {
		if m.DBSize > 2<<20 {
			t.Fatalf("%s still has a database of %d bytes", m, m.DBSize)
		}
	}
}

func TestDefragment_ProcessesFragmentedMembersLeaderLast(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3, StableLeader: true}, func(t *testing.T, e *etcdtest.Cluster) {
		c := newCluster(t, e)
		assertEqual(t, "actions without free pages", nil, recordActionVerbs(t, etcdutil.Defragment{Cluster: c}))
		e.FragmentDatabases(10)
		full := func(_ context.Context, m etcdutil.Member) (uint64, error) { return uint64(m.DBSizeInUse) - 1, nil }
		tickUntil(t, newPipeline(etcdutil.Defragment{Cluster: c, FreeSpace: full}), etcdutil.ReasonDiskFull)

		leader := e.Leader()
		plan := must(newPipeline(etcdutil.Defragment{Cluster: c}).Plan(t.Context()))(t)
		assertContains(t, plan.Steps[0].Actions[3].Summary, "defragment "+leader.Name, "free disk space unknown")

		// An unresponsive member may still be running a defragmentation.
		pausedMember := e.Followers()[0]
		pausedMember.Pause()
		tickUntil(t, newPipeline(etcdutil.Defragment{Cluster: newDefaultCluster(t, e)}), etcdutil.ReasonUnreachable)
		pausedMember.Resume()

		assertNoWritesLost := startLoad(t, e)
		assertEqual(t, "actions", []string{"acquire", "defragment", "move", "defragment", "release"},
			recordActionVerbs(t, etcdutil.Defragment{Cluster: c}))
		assertNoWritesLost(leader)
		assertDefragmented(t, e)
	})
}

func TestDefragment_ResumesAfterAnyCrash(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3})
	e.FragmentDatabases(10)
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step { return []upgrade.Step{etcdutil.Defragment{Cluster: newCluster(t, e)}} },
		Done:  func(t *testing.T) { assertDefragmented(t, e) },
	})
}

func TestDefragment_RejectsCorruptingRelease(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 2, Version: testbin.Etcd35Early})
	e.FragmentDatabases(4)
	step := etcdutil.Defragment{Cluster: newCluster(t, e), MinReclaim: 1 << 20}
	assertError(t, runSteps(t, step), upgrade.Invalid, skew.ReasonKnownBadRelease)
	step.AllowCorruptionRisk = true
	mustRunSteps(t, step)
	assertDefragmented(t, e)
}

func TestDefragment_FailsAndUnlocksOnDiskError(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster) {
		e.FragmentDatabases(2)
		c, dir := newCluster(t, e), filepath.Join(e.Member("m1").DataDir, "member", "snap")
		testutil.NoError(t, os.Rename(dir, dir+".moved")) // The database stays open, but etcd cannot create its copy.
		err := runSteps(t, etcdutil.Defragment{Cluster: c, MinReclaim: 1})
		assertError(t, err, upgrade.Failed, etcdutil.ReasonDefragmentFailed)
		assertContains(t, err.Error(), "m1", "no such file")
		assertSteadyState(t, c, e.Members()...)
	})
}

func TestRecoverSpace_RestoresWritesOrReportsFullQuota(t *testing.T) {
	options := etcdtest.Options{Size: 3, Flags: []string{"--quota-backend-bytes=4194304", "--backend-batch-limit=4"}}
	runOnEachMinor(t, options, func(t *testing.T, e *etcdtest.Cluster) {
		c, m := newCluster(t, e), e.Members()
		e.FillQuota(func(int) string { return "one key" })
		tickUntil(t, newPipeline(etcdutil.Lock{Cluster: c}), etcdutil.ReasonNoSpace)
		h := assertSteadyState(t, c, m...)
		assertEqual(t, "quota", 4<<20, h.Members[0].Quota)
		assertError(t, h.Findings().Err(), upgrade.Blocked, etcdutil.ReasonNoSpace)
		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step { return []upgrade.Step{etcdutil.RecoverSpace{Cluster: newCluster(t, e)}} },
			Done:  func(t *testing.T) { assertDefragmented(t, e) },
		})
		assertEqual(t, "the live key", 64<<10, len(must(m[0].Client().Get(t.Context(), "one key"))(t).Kvs[0].Value))

		// A defragmentation frees the pages that bbolt has copied, and their number depends on how etcd batched the
		// writes. Each round adds at least one value, and 64 values fill the quota.
		var err error
		for round := 0; round < 64 && err == nil; round++ {
			e.FillQuota(func(i int) string { return fmt.Sprint("live/", round, "/", i) })
			err = runSteps(t, etcdutil.RecoverSpace{Cluster: c})
		}
		assertError(t, err, upgrade.Failed, etcdutil.ReasonQuotaFull)

		// An unavailable member does not keep the others read-only.
		must(m[0].Client().Delete(t.Context(), "live/", clientv3.WithPrefix()))(t)
		m[2].Kill()
		var messages []string
		p := newPipeline(etcdutil.RecoverSpace{Cluster: c})
		p.OnEvent = func(event upgrade.Event) { messages = append(messages, event.Message) }
		testutil.NoError(t, p.Run(t.Context()))
		assertContains(t, strings.Join(messages, "\n"), "can raise the alarm again: m3")
		must(m[1].Client().Put(t.Context(), "key", "value"))(t)
	})
}

func TestRecoverSpace_DefragmentsLateMember(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, Flags: []string{"--quota-backend-bytes=2097152", "--backend-batch-limit=4"}})
	e.FillQuota(func(int) string { return "one key" })
	lateMember := e.Followers()[0]
	lateMember.WaitUntilReady()
	lateMember.Stop()
	p := newPipeline(etcdutil.RecoverSpace{Cluster: newCluster(t, e)})
	p.OnEvent = func(event upgrade.Event) {
		if event.Kind == upgrade.EventActing && strings.HasPrefix(event.Message, "disarm") {
			lateMember.Start()
			lateMember.WaitUntilReady()
		}
	}
	testutil.NoError(t, p.Run(t.Context()))
	must(lateMember.Client().Put(t.Context(), "key", "value"))(t)
}
