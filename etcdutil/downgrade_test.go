package etcdutil_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func newDowngrade(tb testing.TB, e *etcdtest.Cluster, release string) etcdutil.Downgrade {
	return etcdutil.Downgrade(newUpgrade(tb, e, release))
}

func TestDowngrade_EachMinorUnderLoad(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, Version: testbin.Etcd37})
	assertNoWritesLost := startLoad(t, e)
	assertError(t, runSteps(t, newDowngrade(t, e, testbin.Etcd35)), upgrade.Invalid, skew.ReasonMinorSkipped)
	assertError(t, runSteps(t, newDowngrade(t, e, testbin.Etcd36Early)), upgrade.Invalid, skew.ReasonEtcdPatchTooOld)
	assertContains(t, must(newPipeline(newDowngrade(t, e, testbin.Etcd36)).Plan(t.Context()))(t).String(),
		"enable the downgrade to 3.6", "with "+testbin.Etcd36)

	for _, release := range []string{testbin.Etcd36, testbin.Etcd35} {
		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step { return []upgrade.Step{newDowngrade(t, e, release)} },
			Done:  func(t *testing.T) { assertVersion(t, e, release) },
		})
		assertEqual(t, "actions of a repeated run", nil, recordActionVerbs(t, newDowngrade(t, e, release)))
	}
	// The cluster version rises only if the downgrade has ended, which 3.5 does not report.
	mustRunSteps(t, newUpgrade(t, e, testbin.Etcd36))
	assertVersion(t, e, testbin.Etcd36)
	assertNoWritesLost(e.Member("m1"))
}

func TestDowngrade_RollsBack(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Version: testbin.Etcd37})
	assertRolledBack := func(t *testing.T) {
		assertEqual(t, "enabled downgrade", "", assertSteadyState(t, newCluster(t, e), e.Members()...).DowngradeTo)
		mustRunSteps(t, newUpgrade(t, e, testbin.Etcd37)) // It only waits for the cluster version.
	}
	step := newDowngrade(t, e, testbin.Etcd36)
	restart := step.Restart
	step.Restart = func(ctx context.Context, m etcdutil.Member, release skew.Version) error {
		if release == step.To {
			e.Member(m.Name).Kill()
			return errors.New("the old version does not start")
		}
		return restart(ctx, m, release)
	}
	assertError(t, runSteps(t, step), upgrade.Failed, etcdutil.ReasonHookFailed)
	assertEqual(t, "release", testbin.Etcd37, e.Member("m1").Version)
	assertRolledBack(t)

	steptest.Rollback(t, steptest.World{
		Steps: func() []upgrade.Step { return []upgrade.Step{newDowngrade(t, e, testbin.Etcd36)} },
		Done:  func(t *testing.T) { t.Fatal("expected the run to fail") },
		Undone: func(t *testing.T, _ *upgrade.Left) {
			assertEqual(t, "release", testbin.Etcd37, e.Member("m1").Version)
			assertRolledBack(t)
		},
	})
}

func TestDowngrade_AfterUnfinishedUpgrade(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, Version: testbin.Etcd36})
	upgraded := e.Member("m2")
	upgraded.Kill()
	upgraded.Version = testbin.Etcd37
	upgraded.Start()
	mustRunSteps(t, newDowngrade(t, e, testbin.Etcd36))
	assertVersion(t, e, testbin.Etcd36)
}
