package etcdutil_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func newUpgrade(tb testing.TB, e *etcdtest.Cluster, release string) etcdutil.Upgrade {
	return etcdutil.Upgrade{
		Cluster: newCluster(tb, e), To: must(skew.ParseEtcd(release))(tb),
		Available: func(ctx context.Context, _ etcdutil.Member, release skew.Version) error {
			_, err := testbin.Etcd(release.String()).Build(ctx)
			return err
		},
		Restart: func(ctx context.Context, member etcdutil.Member, release skew.Version) error {
			m := e.Member(member.Name)
			m.Kill()
			m.Version = release.String()
			return m.Launch(ctx)
		},
	}
}

func assertVersion(t *testing.T, e *etcdtest.Cluster, release string) {
	t.Helper()
	h := assertSteadyState(t, newCluster(t, e), e.Members()...)
	for _, m := range h.Members {
		assertEqual(t, "release of "+m.Name, release, m.Version)
	}
	assertEqual(t, "cluster version", release[:3], h.ClusterVersion)
}

func TestUpgrade_EachMinorFromMinimumPatch(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, StableLeader: true, Version: testbin.Etcd35Early})
	assertNoWritesLost := startLoad(t, e)
	assertError(t, runSteps(t, newUpgrade(t, e, testbin.Etcd36)), upgrade.Invalid, skew.ReasonEtcdPatchTooOld)
	assertEqual(t, "actions", []string{"acquire", "restart", "move", "restart", "release"},
		recordActionVerbs(t, newUpgrade(t, e, testbin.Etcd35)))
	assertError(t, runSteps(t, newUpgrade(t, e, testbin.Etcd37)), upgrade.Invalid, skew.ReasonMinorSkipped)

	var pointsOfNoReturn []bool
	for _, a := range must(newPipeline(newUpgrade(t, e, testbin.Etcd36)).Plan(t.Context()))(t).Steps[0].Actions {
		pointsOfNoReturn = append(pointsOfNoReturn, a.PointOfNoReturn)
	}
	assertEqual(t, "points of no return", []bool{false, false, true}, pointsOfNoReturn)
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step { return []upgrade.Step{newUpgrade(t, e, testbin.Etcd36)} },
		Done:  func(t *testing.T) { assertVersion(t, e, testbin.Etcd36) },
	})
	steptest.Rollback(t, steptest.World{
		Steps:  func() []upgrade.Step { return []upgrade.Step{newUpgrade(t, e, testbin.Etcd37)} },
		Done:   func(t *testing.T) { t.Fatal("expected the run to fail") },
		Undone: func(t *testing.T, left *upgrade.Left) { assertContains(t, left.NoReturn, "with "+testbin.Etcd37) },
	})
	assertVersion(t, e, testbin.Etcd37)
	assertNoWritesLost(e.Member("m1"))
}

func TestUpgrade_RollsBackAfterFailure(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, Version: testbin.Etcd35})
	assertNoWritesLost := startLoad(t, e)
	step := newUpgrade(t, e, testbin.Etcd36)
	restart, restartCount := step.Restart, 0
	step.Restart = func(ctx context.Context, m etcdutil.Member, release skew.Version) error {
		if restartCount++; restartCount == 2 {
			e.Member(m.Name).Kill()
			return errors.New("the new version does not start")
		}
		return restart(ctx, m, release)
	}
	assertError(t, runSteps(t, step), upgrade.Failed, etcdutil.ReasonHookFailed)
	assertVersion(t, e, testbin.Etcd35)
	assertNoWritesLost(e.Member("m1"))
}

func TestUpgrade_RequiresBothVersions(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3})
	for _, missing := range []string{testbin.Etcd36, testbin.Etcd37} {
		step := newUpgrade(t, e, testbin.Etcd37)
		step.Available = func(_ context.Context, m etcdutil.Member, release skew.Version) error {
			if m.Name == "m3" && release.String() == missing {
				return errors.New("not in the image")
			}
			return nil
		}
		step.Restart = func(context.Context, etcdutil.Member, skew.Version) error { return errors.New("restarted") }
		err := runSteps(t, step)
		assertError(t, err, upgrade.Invalid, etcdutil.ReasonReleaseUnavailable)
		assertContains(t, err.Error(), "m3", missing)
	}
	assertVersion(t, e, testbin.Etcd36)
}

func TestUpgrade_SingleMemberRollsBackDuringOutage(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Version: testbin.Etcd35Early})
	step := newUpgrade(t, e, testbin.Etcd35)
	assertContains(t, must(newPipeline(step).Plan(t.Context()))(t).String(), "OUTAGE")
	restart := step.Restart
	step.Restart = func(ctx context.Context, m etcdutil.Member, release skew.Version) error {
		if release == step.To {
			e.Member(m.Name).Kill()
			return nil // The new version never starts.
		}
		return restart(ctx, m, release)
	}
	p := newPipeline(step)
	tickUntil(t, p, etcdutil.ReasonRestarting)
	testutil.NoError(t, p.Abort(t.Context()))
	assertError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
	assertVersion(t, e, testbin.Etcd35Early)

	steptest.Rollback(t, steptest.World{
		Steps:  func() []upgrade.Step { return []upgrade.Step{newUpgrade(t, e, testbin.Etcd35)} },
		Done:   func(t *testing.T) { t.Fatal("expected the run to fail") },
		Undone: func(t *testing.T, _ *upgrade.Left) { assertVersion(t, e, testbin.Etcd35Early) },
	})
}

func TestUpgrade_CompletesRestartAfterPointOfNoReturn(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	step := newUpgrade(t, e, testbin.Etcd37)
	restart, fixed := step.Restart, false
	step.Restart = func(ctx context.Context, m etcdutil.Member, release skew.Version) error {
		if !fixed {
			e.Member(m.Name).Kill()
			return errors.New("the unit is masked")
		}
		return restart(ctx, m, release)
	}
	p := newPipeline(step)
	err := p.Run(t.Context())
	assertError(t, err, upgrade.NeedsOperator, etcdutil.ReasonHookFailed)
	fixed = true
	assertError(t, p.Run(t.Context()), upgrade.Failed, etcdutil.ReasonHookFailed)
	assertEqual(t, "release", testbin.Etcd37, assertSteadyState(t, newCluster(t, e), e.Members()...).Members[0].Version)
}
