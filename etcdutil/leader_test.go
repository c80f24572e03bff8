package etcdutil_test

import (
	"context"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestMoveLeader_TransfersOnlyToServingVoter(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3, StableLeader: true}, func(t *testing.T, e *etcdtest.Cluster) {
		old, followers := e.Leader(), e.Followers()
		c := newCluster(t, e, followers[0]) // The leader is not among the endpoints.
		mustRunSteps(t, etcdutil.MoveLeader{Cluster: c, To: followers[1].PeerURL})
		assertEqual(t, "leader", followers[1].Name, e.Leader().Name)

		status := newPipeline(etcdutil.MoveLeader{Cluster: c, From: old.Name}).Tick(t.Context())
		assertEqual(t, "phase if From is a follower", upgrade.PhaseSucceeded, status.Phase)

		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step { return []upgrade.Step{etcdutil.MoveLeader{Cluster: newCluster(t, e)}} },
			Done:  func(t *testing.T) { assertEqual(t, "the leader has changed", true, e.Leader() != followers[1]) },
		})

		leader, followers := e.Leader(), e.Followers()
		followers[0].Kill()
		tickUntil(t, newPipeline(etcdutil.MoveLeader{Cluster: c, To: followers[0].Name}), etcdutil.ReasonNoCandidate)
		mustRunSteps(t, etcdutil.MoveLeader{Cluster: c, From: leader.Name})
		assertEqual(t, "leader", followers[1].Name, e.Leader().Name)
		assertError(t, runSteps(t, etcdutil.MoveLeader{Cluster: c, To: "nobody"}), upgrade.Invalid, etcdutil.ReasonNoSuchMember)
	})
}

func TestMoveLeader_RetriesAfterLeaderChange(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, StableLeader: true})
	c, followers := newCluster(t, e), e.Followers()
	step := etcdutil.MoveLeader{Cluster: c, To: followers[0].Name}
	var stale upgrade.Decision
	etcdtest.WaitUntil(t, "a proposal", func(context.Context) (err error) {
		stale, err = step.Next(t.Context(), upgrade.State{})
		return err
	})
	mustRunSteps(t, etcdutil.MoveLeader{Cluster: c, To: followers[1].Name})
	assertError(t, stale.Action.Run(t.Context()), upgrade.Blocked, etcdutil.ReasonRefused)
	mustRunSteps(t, step)
	assertEqual(t, "leader", followers[0].Name, e.Leader().Name)
}
