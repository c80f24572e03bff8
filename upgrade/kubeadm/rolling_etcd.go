package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

// etcdHedgeDelay is how long a control-plane node has to report etcd's health before the next node is queried too.
const etcdHedgeDelay = 2 * time.Second

// connectToEtcdWithQuorum connects to etcd through the first control-plane node that observes a quorum. The queries are hedged, so
// neither an unresponsive node nor one with a partitioned member can prevent a run from releasing the cluster lock.
func (r Rolling) connectToEtcdWithQuorum(ctx context.Context) (*etcdutil.Cluster, etcdutil.Health, error) {
	type queryResult struct {
		client *etcdutil.Cluster
		health etcdutil.Health
		err    error
	}
	results := make([]queryResult, len(r.ControlPlanes))
	queryCtx, cancelQueries := context.WithCancel(ctx)
	defer cancelQueries()
	var queries sync.WaitGroup
	for i, m := range r.ControlPlanes {
		returned := make(chan struct{})
		queries.Go(func() {
			defer close(returned)
			result := &results[i]
			if result.client, result.health, result.err = r.newNode(m).discoverEtcd(queryCtx); result.err == nil && result.health.HasQuorum() {
				cancelQueries()
			}
		})
		select {
		case <-returned:
		case <-queryCtx.Done():
		case <-time.After(etcdHedgeDelay):
		}
		if queryCtx.Err() != nil {
			break
		}
	}
	queries.Wait()

	var errs []error
	for i, result := range results {
		if result.err == nil && result.health.HasQuorum() {
			return result.client, result.health, nil
		}
		errs = append(errs, wrapWithName(r.ControlPlanes[i].Name, cmp.Or(result.err, result.health.Findings().Err())))
	}
	return nil, etcdutil.Health{}, cmp.Or(ctx.Err(), errors.Join(errs...))
}

// observeHealthyEtcd is like [Rolling.connectToEtcdWithQuorum], but returns an error unless every member is healthy.
func (r Rolling) observeHealthyEtcd(ctx context.Context) (etcdutil.Health, error) {
	_, health, err := r.connectToEtcdWithQuorum(ctx)
	if err != nil {
		return health, err
	}
	return health, health.Findings().Err()
}

// discoverEtcd observes etcd with the flags in the apiserver's current manifest, so it does not need [Render].
func (n Node) discoverEtcd(ctx context.Context) (*etcdutil.Cluster, etcdutil.Health, error) {
	pods, err := n.observeStaticPods(ctx)
	if err != nil {
		return nil, etcdutil.Health{}, err
	}
	return n.observeEtcd(ctx, parseEtcdFlags(pods.server))
}

// clusterLockStep holds the cluster lock from before the first inspection until the run ends.
type clusterLockStep struct {
	rolling Rolling
	// lastClient is the client of the last CheckLock, which the runner calls before every action.
	lastClient *atomic.Pointer[etcdutil.Cluster]
}

func newClusterLockStep(r Rolling) clusterLockStep {
	return clusterLockStep{r, new(atomic.Pointer[etcdutil.Cluster])}
}

func (clusterLockStep) Name() string { return lockStepName }

func (l clusterLockStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return l.delegate(ctx, s, (*etcdutil.Cluster).TakeLock)
}

func (l clusterLockStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return l.delegate(ctx, s, (*etcdutil.Cluster).ReleaseLock)
}

func (l clusterLockStep) delegate(ctx context.Context, s upgrade.State, method stepMethod[*etcdutil.Cluster]) (upgrade.Decision, error) {
	client, _, err := l.rolling.connectToEtcdWithQuorum(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return method(client, ctx, s)
}

// CheckLock implements [upgrade.LockHolder]. It queries the control-plane nodes only if the last client fails.
func (l clusterLockStep) CheckLock(ctx context.Context, s upgrade.State) error {
	if client := l.lastClient.Swap(nil); client != nil {
		if err := client.CheckLock(ctx, s); err == nil || errors.Is(err, upgrade.ReasonLockLost) {
			l.lastClient.Store(client)
			return err
		}
	}
	client, _, err := l.rolling.connectToEtcdWithQuorum(ctx)
	if err != nil {
		return err
	}
	l.lastClient.Store(client)
	return client.CheckLock(ctx, s)
}
