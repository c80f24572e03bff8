package k3s

import (
	"context"
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestClusterLock_BrokenLockPreventsActions(t *testing.T) {
	lock := clusterLock{fake.NewClientset()}
	runAction := upgrade.Func("run an action", func(context.Context) error { return errors.New("the action started") })
	reacquire := upgrade.Wrap(runAction, func(ctx context.Context, s upgrade.State, _ upgrade.StepFunc) (upgrade.Decision, error) {
		return lock.Next(ctx, s)
	})
	for _, lastStep := range []upgrade.Step{runAction, reacquire} {
		journal := new(upgrade.MemoryJournal)
		breakLock := upgrade.Func("break the lock", func(ctx context.Context) error {
			status, err := upgrade.Inspect(ctx, journal)
			return errors.Join(err, BreakLock(ctx, lock.client, status.RunID))
		})
		err := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{lock, breakLock, lastStep}}.Run(t.Context())
		if configMap, _ := lock.fetchConfigMap(t.Context()); !errors.Is(err, upgrade.ReasonLockLost) || configMap != nil {
			t.Errorf("expected reason LockLost and a free lock, got %v and %v", err, configMap)
		}
	}
}

func TestBreakLock_ReportsOtherHolder(t *testing.T) {
	expected := etcdutil.Holder{RunID: "first", Pipeline: "upgrade", Since: time.Unix(1e9, 0)}
	lock := clusterLock{fake.NewClientset(&corev1.ConfigMap{
		Namespace: metav1.NamespaceSystem, Name: "quorate-lock", CreationTimestamp: metav1.NewTime(expected.Since),
		Data: map[string]string{"runID": expected.RunID, "pipeline": expected.Pipeline},
	})}
	err := BreakLock(t.Context(), lock.client, "second")
	if holder, ok := errors.AsType[*etcdutil.Holder](err); !errors.Is(err, ReasonLocked) || !ok || *holder != expected {
		t.Errorf("BreakLock() = %v, expected reason %s with holder %+v", err, ReasonLocked, expected)
	}
	if configMap, err := lock.fetchConfigMap(t.Context()); err != nil || !isHeldBy(configMap, expected.RunID) {
		t.Errorf("lock = %v, %v, expected it to be unchanged", configMap, err)
	}
}
