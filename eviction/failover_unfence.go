package eviction

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// Unfence removes the taint and the annotation of a [Fence], once the node has sent a heartbeat and
// its old pods and attachments are removed. It leaves an out-of-service taint that someone else has set.
//
// It does not wait for Ready, because the taint may be what keeps the network plugin's pod off the node.
type Unfence struct {
	Client kubernetes.Interface
	Node   string
}

// Name implements [upgrade.Step].
func (u Unfence) Name() string { return stepUnfence + u.Node }

// Next implements [upgrade.Step].
func (u Unfence) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return Target{Node: u.Node}.resolveAndDecide(ctx, u.Client, Fencing{}, s, u.decide)
}

func (u Unfence) decide(ctx context.Context, s upgrade.State, t resolvedTarget) (upgrade.Decision, error) {
	if t.node == nil || !isFenced(t.node) {
		return upgrade.Done("node %s is not fenced", u.Node), nil
	}
	lease, err := kubeutil.GetLease(ctx, u.Client, u.Node)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if !hasReturned(t.node, kubeutil.LeaseRenewTime(lease)) {
		return upgrade.Wait(nodehealth.ReasonAwaitingHeartbeat, "node %s has sent no heartbeat since it was fenced", u.Node), nil
	}
	unfence := upgrade.Do(t.newAction(actionUnfence, u.Name(), t.removeFence))
	taint := findOutOfServiceTaint(t.node)
	if taint == nil || !isFenceTaint(*taint) {
		return unfence, nil // Only the annotation is left.
	}

	pods, resourceVersion, err := kubeutil.ListPods(ctx, u.Client, u.Node)
	if err != nil {
		return upgrade.Decision{}, err
	}
	oldPods := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		_, toleratesTaint := kubeutil.TolerationDuration(pod.Spec.Tolerations, taint)
		return kubeutil.IsMirrorPod(pod) || kubeutil.IsPodTerminated(pod) || hasBypassedFence(pod, taint) ||
			toleratesTaint && pod.DeletionTimestamp == nil
	})
	if len(oldPods) > 0 {
		return upgrade.Wait(ReasonPodsLeaving, "node %s has returned, but still has old pods: %s", u.Node, joinKeys(oldPods, 10)).
			WakeOn(kubeutil.NewWakeFunc(newPodsGoneTrigger(u.Client, u.Node, resourceVersion, oldPods))), nil
	}
	return waitForDetach(ctx, u.Client, s, t.node, pods, unfence)
}

func (t resolvedTarget) removeFence(ctx context.Context) error {
	taints := slices.DeleteFunc(slices.Clone(t.node.Spec.Taints), isFenceTaint)
	if err := patchNode(ctx, t.client, t.node, jsonObject{fenceAnnotation: nil}, jsonObject{"taints": taints}); err != nil {
		return err
	}
	return t.recordEvent(ctx, "Unfenced", "Back in service: the node has returned, and its old pods and attachments are removed")
}

func isFenced(node *corev1.Node) bool {
	return node.Annotations[fenceAnnotation] != "" || slices.ContainsFunc(node.Spec.Taints, isFenceTaint)
}

// hasReturned reports whether a fenced node has renewed its Lease since the fence, and its kubelet is reporting.
func hasReturned(node *corev1.Node, renewTime time.Time) bool {
	return !kubeutil.IsKubeletNotReporting(node) && !renewTime.IsZero() &&
		renewTime.Format(time.RFC3339Nano) != node.Annotations[fenceAnnotation]
}
