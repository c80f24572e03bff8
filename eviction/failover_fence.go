package eviction

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// Fence releases the pods and volumes of a dead node, given proof that its machine is powered
// off and will stay off. It sets the out-of-service taint, force-deletes the node's pods,
// and waits for Kubernetes to detach its volumes. Mirror pods stay, as do pods
// whose tolerations name that taint.
//
// It checks the proof and the Lease again before the taint and before each batch of pods.
type Fence struct {
	Client  kubernetes.Interface
	Target  Target
	Fencing Fencing
}

// Name implements [upgrade.Step].
func (f Fence) Name() string { return stepFence + f.Target.Node }

// Next implements [upgrade.Step].
func (f Fence) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if f.Fencing.IsOff == nil {
		return upgrade.Decision{}, upgrade.BadInput("Fence.Fencing.IsOff is required, got nil")
	}
	return f.Target.resolveAndDecide(ctx, f.Client, f.Fencing, s, f.decide)
}

func (f Fence) decide(ctx context.Context, s upgrade.State, t resolvedTarget) (upgrade.Decision, error) {
	if t.node == nil {
		return t.decideWithoutNode(s)
	}
	pods, _, err := kubeutil.ListPods(ctx, f.Client, f.Target.Node)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return t.decideFence(ctx, s, pods)
}

// Undo implements [upgrade.Undoer]. It unfences the node only if the node has returned.
func (f Fence) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	d, err := Unfence{Client: f.Client, Node: f.Target.Node}.Next(ctx, s)
	if err == nil && d.Reason == nodehealth.ReasonAwaitingHeartbeat {
		return upgrade.NoReturn("node %s has not returned, so it stays fenced", f.Target.Node), nil
	}
	return d, err
}

// decideFence returns the next decision of a fence, given all pods on the node.
func (t resolvedTarget) decideFence(ctx context.Context, s upgrade.State, pods []*corev1.Pod) (upgrade.Decision, error) {
	name, taint := t.machine.Name, findOutOfServiceTaint(t.node)
	toDelete := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !needsForceDelete(pod, taint) })
	if taint != nil && len(toDelete) == 0 {
		done := upgrade.Done("node %s is fenced: its pods are deleted and its volumes are detached", name)
		return waitForDetach(ctx, t.client, s, t.node, pods, done)
	}
	if d, err := t.waitForMissedHeartbeat(ctx, s); err != nil || !d.IsDone() {
		return d, err
	}
	if taint == nil {
		return t.proposeWithProof(ctx, actionTaint, "mark node "+name+" out of service", t.addFenceTaint)
	}
	return t.proposeForceDelete(ctx, toDelete, t.proposeWithProof)
}

func (t resolvedTarget) addFenceTaint(ctx context.Context, justification string) error {
	taints := append(slices.Clone(t.node.Spec.Taints), corev1.Taint{
		Key: corev1.TaintNodeOutOfService, Value: fenceTaintValue, Effect: corev1.TaintEffectNoExecute, TimeAdded: new(metav1.Now()),
	})
	annotations := jsonObject{fenceAnnotation: t.heartbeat.Format(time.RFC3339Nano)}
	if err := patchNode(ctx, t.client, t.node, annotations, jsonObject{"taints": taints}); err != nil {
		return err
	}
	return t.recordEvent(ctx, "Fenced", "Marked out of service, because "+justification)
}

// proposeForceDelete proposes to delete one batch of pods with a grace period of zero.
func (t resolvedTarget) proposeForceDelete(ctx context.Context, pods []*corev1.Pod, propose proposeFunc) (upgrade.Decision, error) {
	batch := pods[:min(len(pods), maxConcurrency)]
	return propose(ctx, actionForceDelete, "force-delete "+joinKeys(batch, 5), func(ctx context.Context, justification string) error {
		return t.removePods(ctx, batch, "PodsReleased", "Force-deleted", justification, func(pod *corev1.Pod) error {
			return deletePod(ctx, t.client, pod, new(int64(0)))
		})
	})
}

// removePods calls remove for each pod, and records one Event that names the pods for which it succeeded.
func (t resolvedTarget) removePods(
	ctx context.Context, pods []*corev1.Pod, eventReason, verb, justification string, remove func(*corev1.Pod) error,
) error {
	var mu sync.Mutex
	var removed []*corev1.Pod
	err := runBatch(pods, func(pod *corev1.Pod) error {
		err := remove(pod)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			removed = append(removed, pod)
		}
		return err
	})
	if len(removed) == 0 {
		return err
	}
	return errors.Join(err, t.recordEvent(ctx, eventReason, verb+" "+joinKeys(removed, maxConcurrency)+", because "+justification))
}

func findOutOfServiceTaint(node *corev1.Node) *corev1.Taint {
	return kubeutil.FindTaint(node, corev1.TaintNodeOutOfService)
}

// isFenceTaint reports whether [Fence] has set the taint.
func isFenceTaint(t corev1.Taint) bool {
	return t.Key == corev1.TaintNodeOutOfService && t.Value == fenceTaintValue
}

// needsForceDelete reports whether a fence still has to delete the pod. taint is nil until the node has one.
func needsForceDelete(pod *corev1.Pod, taint *corev1.Taint) bool {
	switch {
	case pod.DeletionTimestamp != nil:
		return !isForceDeleted(pod)
	case kubeutil.IsMirrorPod(pod) || kubeutil.IsPodTerminated(pod) || hasBypassedFence(pod, taint):
		return false
	}
	return !slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return t.Key == corev1.TaintNodeOutOfService })
}

// isForceDeleted reports whether only finalizers keep the pod. The apiserver first sets the deletion
// timestamp and then removes the pod, so one without finalizers is left by an interrupted request.
func isForceDeleted(pod *corev1.Pod) bool {
	return pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0 && len(pod.Finalizers) > 0
}

// hasBypassedFence reports whether the pod was bound to the node despite the taint, and never started.
// Deleting it would only make its controller create another.
func hasBypassedFence(pod *corev1.Pod, taint *corev1.Taint) bool {
	if taint == nil || pod.Status.StartTime != nil {
		return false
	}
	return kubeutil.IsDaemonSetOrMirrorPod(pod) || taint.TimeAdded != nil && !pod.CreationTimestamp.Before(taint.TimeAdded)
}
