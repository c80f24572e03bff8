package eviction

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// EvictStateless evicts the stateless pods of a node that is not Ready, so that their ReplicaSets
// create replacements. The pods stay Terminating until the kubelet returns. The step applies
// no grace period and no mass outage threshold; [JudgeFailover] does.
//
// A pod that is still Ready is evicted within its budget. Any other pod is deleted,
// as Kubernetes would do later, because its budget already counts it as disrupted.
type EvictStateless struct {
	Client kubernetes.Interface
	Target Target
	// DownFor is how long the node has been down. Pods with a longer toleration stay.
	DownFor time.Duration
}

// Name implements [upgrade.Step].
func (e EvictStateless) Name() string { return stepEvictStateless + e.Target.Node }

// Next implements [upgrade.Step].
func (e EvictStateless) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return e.Target.resolveAndDecide(ctx, e.Client, Fencing{}, s, e.decide)
}

func (e EvictStateless) decide(ctx context.Context, s upgrade.State, t resolvedTarget) (upgrade.Decision, error) {
	if t.node == nil {
		return t.decideWithoutNode(s)
	}
	if kubeutil.ReadyCondition(t.node).Status == corev1.ConditionTrue {
		return upgrade.Done("node %s is Ready, so its pods stay", e.Target.Node), nil
	}
	isUnreachable := kubeutil.IsKubeletNotReporting(t.node)
	pods, err := e.listEvictablePods(ctx, isUnreachable)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if len(pods) == 0 {
		return upgrade.Done("node %s has no stateless pod left to evict", e.Target.Node), nil
	}
	if isUnreachable {
		if d, err := t.waitForMissedHeartbeat(ctx, s); err != nil || !d.IsDone() {
			return d, err
		}
	}
	return upgrade.Do(t.newAction(actionEvict, "evict "+joinKeys(pods, 5), func(ctx context.Context) error {
		if err := t.verifyStillDown(ctx, isUnreachable); err != nil {
			return err
		}
		return t.removePods(ctx, pods, "StatelessPodsEvicted", "Evicted", "the node is not Ready", func(pod *corev1.Pod) error {
			if !isUnreachable && kubeutil.IsPodReady(pod) {
				return evictPod(ctx, e.Client, pod, nil)
			}
			return deletePod(ctx, e.Client, pod, nil)
		})
	})), nil
}

func (e EvictStateless) listEvictablePods(ctx context.Context, isUnreachable bool) ([]*corev1.Pod, error) {
	pods, _, err := kubeutil.ListPods(ctx, e.Client, e.Target.Node)
	if err != nil {
		return nil, err
	}
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })
	classified, err := classifyPods(ctx, e.Client, pods)
	var evictable []*corev1.Pod
	for _, c := range classified {
		if c.isEvictable(isUnreachable, e.DownFor) {
			evictable = append(evictable, c.Pod)
		}
	}
	return evictable, err
}

// verifyStillDown is verifyStillDead for a node that may be renewing its Lease while it reports NotReady.
func (t resolvedTarget) verifyStillDown(ctx context.Context, isUnreachable bool) error {
	if isUnreachable {
		return t.verifyStillDead(ctx)
	}
	node, err := kubeutil.GetNode(ctx, t.client, t.machine.Name)
	if err == nil && node != nil && kubeutil.ReadyCondition(node).Status == corev1.ConditionTrue {
		return t.newAliveError()
	}
	return err
}
