package etcdutil_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// waitForHealth returns the first observation that satisfies the condition.
func waitForHealth(t *testing.T, c *etcdutil.Cluster, condition func(etcdutil.Health) bool) (h etcdutil.Health) {
	t.Helper()
	etcdtest.WaitUntil(t, "the expected health", func(context.Context) (err error) {
		if h, err = etcdutil.ObserveHealth(t.Context(), c, etcdutil.HealthOptions{}); err == nil && !condition(h) {
			err = errors.New("cluster version " + h.ClusterVersion + "; " + h.Findings().String())
		}
		return err
	})
	return h
}

func TestFindings_HintAtRestoreWithoutQuorum(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3})
	c := newCluster(t, e)
	assertSteadyState(t, c, e.Members()...)
	e.Member("m2").Kill()
	e.Member("m3").Kill()
	findings := waitForStates(t, c, map[string]string{"m1": "stalled", "m2": "unreachable", "m3": "unreachable"}).Findings()
	assertEqual(t, "finding count", 4, len(findings))
	for _, f := range findings {
		assertContains(t, f.Hint, "etcdutil.Restore")
	}
}

func TestUpgrade_RejectsEnabledDowngrade(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Version: testbin.Etcd36})
	c := newCluster(t, e)
	sendDowngrade := func(action clientv3.DowngradeAction, alreadyDone error) {
		etcdtest.WaitUntil(t, "the downgrade call", func(ctx context.Context) error {
			if _, err := e.Member("m1").Client().Downgrade(ctx, action, "3.5"); !errors.Is(err, alreadyDone) {
				return err
			}
			return nil
		})
	}
	sendDowngrade(clientv3.DowngradeEnable, rpctypes.ErrDowngradeInProcess)
	h := waitForHealth(t, c, func(h etcdutil.Health) bool { return h.DowngradeTo == "3.5" })
	assertEqual(t, "the downgrade is a finding", true, h.Findings().Has(etcdutil.ReasonDowngrading))
	assertError(t, runSteps(t, newUpgrade(t, e, testbin.Etcd36)), upgrade.Invalid, etcdutil.ReasonDowngrading)
	sendDowngrade(clientv3.DowngradeCancel, rpctypes.ErrNoInflightDowngrade)
	mustRunSteps(t, newUpgrade(t, e, testbin.Etcd36))
}

// k3s and RKE2 serve HTTP on a separate port.
func TestObserveHealth_ClusterVersionWithoutHTTP(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{
		Version: testbin.Etcd35, Flags: []string{"--listen-client-http-urls=http://" + testutil.ReserveAddress(t)},
	})
	assertEqual(t, "cluster version of 3.5", "", assertSteadyState(t, newCluster(t, e), e.Members()...).ClusterVersion)
	mustRunSteps(t, newUpgrade(t, e, testbin.Etcd36))
	waitForHealth(t, newCluster(t, e), func(h etcdutil.Health) bool { return h.ClusterVersion == "3.6" })
	mustRunSteps(t, newUpgrade(t, e, testbin.Etcd37))
	waitForHealth(t, newCluster(t, e), func(h etcdutil.Health) bool { return h.ClusterVersion == "3.7" })
}

func TestJudgeAdd_AgreesWithEtcdWhileVoterIsDown(t *testing.T) {
	t.Parallel()
	for version, accepted := range map[string]bool{testbin.Etcd35Early: false, testbin.Etcd36Early: false, testbin.Etcd36: true} {
		t.Run(version, func(t *testing.T) {
			e := etcdtest.Start(t, etcdtest.Options{Size: 4, Version: version})
			c := newCluster(t, e)
			assertSteadyState(t, c, e.Members()...)
			e.Member("m4").Kill()
			h := waitForStates(t, c, map[string]string{"m1": "serving", "m2": "serving", "m3": "serving", "m4": "unreachable"})
			if accepted {
				testutil.NoError(t, etcdutil.JudgeAdd(h))
				etcdtest.WaitUntil(t, "etcd to accept a learner", func(ctx context.Context) error {
					_, err := e.Member("m1").Client().MemberAddAsLearner(ctx, []string{e.NewMember().PeerURL})
					if !errors.Is(err, rpctypes.ErrTooManyLearners) {
						return err
					}
					return nil
				})
				return
			}
			assertError(t, etcdutil.JudgeAdd(h), upgrade.Blocked, etcdutil.ReasonRefused)
			assertContains(t, etcdutil.JudgeAdd(h).Error(), "m4")
		})
	}
}

func TestObserveHealth_DeniedLockIsUnknown(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Flags: []string{"--bcrypt-cost=4"}})
	must(e.Member("m1").Client().UserAdd(t.Context(), "guest", "password"))(t)
	e.EnableAuth("password")
	guest := must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(), User: "guest", Password: "password"}))(t)
	h := waitForHealth(t, guest, etcdutil.Health.HasQuorum)
	assertEqual(t, "the lock is unknown", true, h.LockUnknown && h.Findings().Has(etcdutil.ReasonDenied))
	tickUntil(t, newPipeline(etcdutil.Lock{Cluster: guest}), etcdutil.ReasonDenied)
}

func TestRecoverSpace_RejectsCorruptingRelease(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{
		Size: 2, Version: testbin.Etcd35Early, Flags: []string{"--quota-backend-bytes=2097152", "--backend-batch-limit=4"},
	})
	e.FillQuota(func(int) string { return "key" })
	c := newCluster(t, e)
	waitForHealth(t, c, func(h etcdutil.Health) bool { return strings.Contains(h.Findings().String(), "NOSPACE") })
	assertError(t, runSteps(t, etcdutil.RecoverSpace{Cluster: c}), upgrade.Invalid, skew.ReasonKnownBadRelease)
	mustRunSteps(t, etcdutil.RecoverSpace{Cluster: c, AllowCorruptionRisk: true})
}
