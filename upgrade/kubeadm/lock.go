package kubeadm

import (
	"context"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

// Lock is the step that acquires the cluster's [etcdutil.Lock] and holds it until the run ends.
// It does nothing if the node is already upgraded.
type Lock struct{ Node Node }

// Name implements [upgrade.Step].
func (l Lock) Name() string { return l.Node.formatStepName(lockStepName) }

// Next implements [upgrade.Step].
func (l Lock) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	plan, client, err := l.Node.loadPlanAndEtcdClient(ctx, s)
	if err != nil || plan.Finished {
		return upgrade.Done("not needed"), err
	}
	decision, err := client.TakeLock(ctx, s)
	if err == nil && decision.IsDone() {
		err = checkNoRotation(ctx, l.Node.machine())
	}
	return decision, err
}

// Cleanup implements [upgrade.Cleaner].
func (l Lock) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	_, client, err := l.Node.loadPlanAndEtcdClient(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return client.ReleaseLock(ctx, s)
}

// CheckLock implements [upgrade.LockHolder].
func (l Lock) CheckLock(ctx context.Context, s upgrade.State) error {
	_, client, err := l.Node.loadPlanAndEtcdClient(ctx, s)
	if err != nil {
		return err
	}
	return client.CheckLock(ctx, s)
}

func (n Node) loadPlanAndEtcdClient(ctx context.Context, s upgrade.State) (nodePlan, *etcdutil.Cluster, error) {
	plan, err := n.loadPlan(ctx, s)
	if err != nil {
		return plan, nil, err
	}
	client, err := n.newEtcdClient(ctx, plan.Etcd.Etcd)
	return plan, client, err
}
