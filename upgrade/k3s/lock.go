package k3s

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// BreakLock releases the lock of a cluster with an SQL datastore, if the run runID holds it.
// The caller must ensure that this run has stopped
// permanently. BreakLock returns nil if the lock is free. If another run holds it, BreakLock changes nothing and fails
// with [ReasonLocked]. Every error with that reason wraps an [*etcdutil.Holder], as those of the lock in etcd do.
func BreakLock(ctx context.Context, client kubernetes.Interface, runID string) error {
	if client == nil {
		return upgrade.BadInput("BreakLock: client is required")
	}
	if runID = textutil.Trim(runID); runID == "" {
		return upgrade.BadInput("BreakLock: runID is required")
	}
	lock := clusterLock{client}
	switch configMap, err := lock.fetchConfigMap(ctx); {
	case err != nil || configMap == nil:
		return err
	case !isHeldBy(configMap, runID):
		return newLockedError(configMap)
	default:
		return lock.deleteConfigMap(ctx, configMap)
	}
}

// locker is the cluster lock of one type of datastore.
type locker interface {
	Next(context.Context, upgrade.State) (upgrade.Decision, error)
	Cleanup(context.Context, upgrade.State) (upgrade.Decision, error)
	CheckLock(context.Context, upgrade.State) error
	// checkFree returns an error while any run holds the lock.
	checkFree(context.Context) error
	breakLock(ctx context.Context, runID string) error
}

// lockStep acquires the lock of the cluster's datastore, and holds it until the run ends.
type lockStep struct{ *recipe }

func (lockStep) Name() string { return stepLock }

func (l lockStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	selected, err := l.selectBackend(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return selected.newLock().Next(ctx, s)
}

func (l lockStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	selected, err := l.selectBackend(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return selected.newLock().Cleanup(ctx, s)
}

// CheckLock implements [upgrade.LockHolder].
func (l lockStep) CheckLock(ctx context.Context, s upgrade.State) error {
	selected, err := l.selectBackend(ctx)
	if err != nil {
		return err
	}
	return selected.newLock().CheckLock(ctx, s)
}

// checkFree blocks while any run holds the lock. It precedes the backup, which would become stale during that wait.
func (l lockStep) checkFree(ctx context.Context) (upgrade.Findings, error) {
	selected, err := l.selectBackend(ctx)
	if err != nil {
		return nil, err
	}
	return nil, selected.newLock().checkFree(ctx)
}

// clusterLock is the step that locks a cluster with an SQL datastore.
// The lock is held while its ConfigMap exists, and never expires.
type clusterLock struct{ client kubernetes.Interface }

func (clusterLock) Name() string { return stepLock }

func (l clusterLock) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	configMap, err := l.fetchConfigMap(ctx)
	if err == nil {
		err = checkNotLost(configMap, s)
	}
	switch attempt, isAttempted := s.Attempt(actionLock); {
	case err != nil:
		return upgrade.Decision{}, err
	case configMap == nil:
		return upgrade.Do(l.newAcquireAction(s)), nil
	case !isHeldBy(configMap, s.RunID):
		return upgrade.Decision{}, newLockedError(configMap)
	case isAttempted && attempt.Outcome != upgrade.OutcomeReturned:
		// The create succeeded but its outcome was lost. checkNotLost needs
		// the outcome to distinguish a broken lock from one that was never acquired.
		return upgrade.Do(upgrade.Action{ID: actionLock, Summary: "record that this run holds the cluster lock"}), nil
	}
	return upgrade.Done("this run holds the cluster lock"), nil
}

// CheckLock implements [upgrade.LockHolder].
func (l clusterLock) CheckLock(ctx context.Context, s upgrade.State) error {
	configMap, err := l.fetchConfigMap(ctx)
	if err != nil {
		return err
	}
	return checkNotLost(configMap, s)
}

func (l clusterLock) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	configMap, err := l.fetchConfigMap(ctx)
	if err != nil || !isHeldBy(configMap, s.RunID) {
		return upgrade.Done("the cluster lock is released"), err
	}
	return upgrade.Do(upgrade.Action{
		ID: actionUnlock, Summary: "release the cluster lock", Repeatable: true,
		Run: func(ctx context.Context) error { return l.deleteConfigMap(ctx, configMap) },
	}), nil
}

func (l clusterLock) checkFree(ctx context.Context) error {
	configMap, err := l.fetchConfigMap(ctx)
	if err != nil || configMap == nil {
		return err
	}
	return newLockedError(configMap)
}

func (l clusterLock) breakLock(ctx context.Context, runID string) error {
	return BreakLock(ctx, l.client, runID)
}

func (l clusterLock) newAcquireAction(s upgrade.State) upgrade.Action {
	return upgrade.Action{
		ID: actionLock, Summary: "acquire the cluster lock", Repeatable: true,
		Run: func(ctx context.Context) error {
			configMap := &corev1.ConfigMap{Name: lockName, Data: map[string]string{lockKeyRunID: s.RunID, lockKeyPipeline: s.Pipeline}}
			_, err := l.configMaps().Create(ctx, configMap, metav1.CreateOptions{})
			return err
		},
	}
}

func (l clusterLock) configMaps() typedcorev1.ConfigMapInterface {
	return l.client.CoreV1().ConfigMaps(metav1.NamespaceSystem)
}

// fetchConfigMap returns nil if the lock is free.
func (l clusterLock) fetchConfigMap(ctx context.Context) (*corev1.ConfigMap, error) {
	configMap, err := l.configMaps().Get(ctx, lockName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return configMap, err
}

// deleteConfigMap has a UID precondition, so that it cannot delete a lock that another run has acquired since the read.
func (l clusterLock) deleteConfigMap(ctx context.Context, configMap *corev1.ConfigMap) error {
	return l.configMaps().Delete(ctx, lockName, metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(configMap.UID))})
}

func isHeldBy(configMap *corev1.ConfigMap, runID string) bool {
	return configMap != nil && configMap.Data[lockKeyRunID] == runID
}

// checkNotLost fails if the run has acquired the lock and configMap, which may be nil, shows that it no longer holds it.
func checkNotLost(configMap *corev1.ConfigMap, s upgrade.State) error {
	switch {
	case isHeldBy(configMap, s.RunID) || !s.ForStep(stepLock).Returned(actionLock):
		return nil
	case configMap == nil:
		return steputil.NewLockLostError(s.RunID, nil)
	}
	return steputil.NewLockLostError(s.RunID, decodeHolder(configMap))
}

func decodeHolder(configMap *corev1.ConfigMap) *etcdutil.Holder {
	return &etcdutil.Holder{
		RunID: configMap.Data[lockKeyRunID], Pipeline: configMap.Data[lockKeyPipeline], Since: configMap.CreationTimestamp.Time,
	}
}

func newLockedError(configMap *corev1.ConfigMap) error {
	holder := decodeHolder(configMap)
	return upgrade.Errorf(upgrade.Blocked, ReasonLocked, "%w", holder).
		WithHint("let that run finish, or resume it; if it cannot be resumed, call k3s.BreakLock with the run ID " + holder.RunID)
}
