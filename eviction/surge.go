package eviction

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// A surge releases a pod from its ReplicaSet by removing the label pod-template-hash. The ReplicaSet then creates a
// replacement, while the pod stays in its Services and counts as healthy in its budget. That budget therefore allows
// the eviction once the replacement is Ready, even with maxUnavailable 0.
//
// Raising spec.replicas would not do that, because such a budget grows with the replica count. It would also conflict
// with autoscalers and with tools that reconcile the Deployment.

const (
	hashLabel = appsv1.DefaultDeploymentUniqueLabelKey
	// evictionHedgeDelay is how long a surge waits for one eviction before it starts the next.
	evictionHedgeDelay = 150 * time.Millisecond
)

// getReplicaSetUID returns the UID of the ReplicaSet that owns the pod, as its controller or not, or "".
func getReplicaSetUID(pod *corev1.Pod) types.UID {
	for _, owner := range pod.OwnerReferences {
		if owner.Kind == "ReplicaSet" && owner.APIVersion == appsv1.SchemeGroupVersion.String() {
			return owner.UID
		}
	}
	return ""
}

// isReleased reports whether a surge has released the pod from its ReplicaSet.
func isReleased(pod *corev1.Pod) bool {
	return pod.Annotations[surgeHashAnnotation] != "" && metav1.GetControllerOfNoCopy(pod) == nil && getReplicaSetUID(pod) != ""
}

// releasePod makes the pod's ReplicaSet replace it. The ReplicaSet remains an owner, for garbage collection.
func releasePod(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod, owner string) error {
	annotations := jsonObject{surgeHashAnnotation: pod.Labels[hashLabel], surgeOwnerAnnotation: escapeOwner(owner)}
	return patchMembership(ctx, client, pod, nil, annotations)
}

// restorePod reverts releasePod. The ReplicaSet then deletes its excess pod, an unready one first.
func restorePod(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod) error {
	annotations := jsonObject{surgeHashAnnotation: nil, surgeOwnerAnnotation: nil}
	return patchMembership(ctx, client, pod, new(pod.Annotations[surgeHashAnnotation]), annotations)
}

// patchMembership sets hashLabel, or removes it if hash is nil, together with the controller reference and annotations.
func patchMembership(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod, hash *string, annotations jsonObject) error {
	patch, err := json.Marshal(jsonObject{"metadata": jsonObject{
		"uid": pod.UID, "labels": jsonObject{hashLabel: hash}, "annotations": annotations,
		"ownerReferences": []jsonObject{{"uid": getReplicaSetUID(pod), "controller": hash != nil}},
	}})
	if err != nil {
		return err
	}
	opts := metav1.PatchOptions{FieldManager: fieldManager}
	_, err = client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, opts)
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("patch pod %s: %w", kubeutil.ObjectKey(pod), err)
	}
	return nil
}

// surgeBatch is the work that one action does for one ReplicaSet.
type surgeBatch struct {
	toEvict, toRelease []*corev1.Pod
	// headroom is the number of pods that maxSurge allows to be released before any eviction.
	headroom int
}

// run releases a pod whenever maxSurge allows it, and starts no request after a failure or batchTimeout.
//
// The apiserver delays by 500 ms each eviction that conflicts with another write to its budget. Evictions therefore
// start in sequence, but one that takes longer than evictionHedgeDelay does not delay the next.
func (b surgeBatch) run(evict, release func(*corev1.Pod) error) error {
	var mu sync.Mutex
	var hasFailed atomic.Bool
	start := time.Now()
	mayStart := func() bool { return !hasFailed.Load() && time.Since(start) < batchTimeout }
	releaseAllowed := func(evictedCount int) (err error) {
		mu.Lock()
		defer mu.Unlock()
		for b.headroom += evictedCount; err == nil && b.headroom > 0 && len(b.toRelease) > 0 && mayStart(); {
			err, b.toRelease, b.headroom = release(b.toRelease[0]), b.toRelease[1:], b.headroom-1
		}
		return err
	}
	if err := releaseAllowed(0); err != nil {
		return err
	}
	var group errgroup.Group
	for i := 0; i < len(b.toEvict) && mayStart(); i++ {
		returned := make(chan struct{})
		group.Go(func() (err error) {
			defer close(returned)
			if err = evict(b.toEvict[i]); err == nil {
				err = releaseAllowed(1)
			}
			if err != nil {
				hasFailed.Store(true)
			}
			return err
		})
		select {
		case <-returned:
		case <-time.After(evictionHedgeDelay):
		}
	}
	return group.Wait()
}

// newSurgeAction returns the action that evicts the released pods whose replacements are available, and releases others.
func (d Drain) newSurgeAction(s upgrade.State, o DrainObservation, plan DrainPlan) upgrade.Action {
	var toEvict, toRelease []*corev1.Pod
	for _, batch := range plan.surgeBatches {
		toEvict, toRelease = append(toEvict, batch.toEvict...), append(toRelease, batch.toRelease...)
	}
	var summaries []string
	if len(toEvict) > 0 {
		summaries = append(summaries, d.formatSummary(joinKeys(toEvict, 5)))
	}
	if len(toRelease) > 0 {
		summaries = append(summaries, "request replacements for "+joinKeys(toRelease, 5))
	}
	owner := newCordonClaim(d.Owner, s).owner
	return upgrade.Action{
		ID: actionSurge, Summary: strings.Join(summaries, "; "), Repeatable: true, Memo: getOrCreateEvictionMemo(s, o, plan),
		Run: func(ctx context.Context) error {
			return runBatch(plan.surgeBatches, func(batch surgeBatch) error {
				return batch.run(
					func(pod *corev1.Pod) error { return d.removePod(ctx, pod) },
					func(pod *corev1.Pod) error { return releasePod(ctx, d.Client, pod, owner) },
				)
			})
		},
	}
}

// restoreReleasedPods proposes to restore the pods on the node that the claim's owner has released and not evicted.
// It returns Done if there are none, or if another run of that owner is still draining the node.
func restoreReleasedPods(ctx context.Context, client kubernetes.Interface, node *corev1.Node, claim cordonClaim) (upgrade.Decision, error) {
	if claim.owner == defaultOwner && len(claim.listOtherRuns(node)) > 0 {
		return upgrade.Done(""), nil
	}
	pods, _, err := kubeutil.ListPods(ctx, client, node.Name)
	if err != nil && !kubeutil.IsPermissionDenied(err) { // A client that may not list pods has released none.
		return upgrade.Decision{}, err
	}
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool {
		return !isReleased(pod) || pod.DeletionTimestamp != nil || pod.Annotations[surgeOwnerAnnotation] != escapeOwner(claim.owner)
	})
	if len(pods) == 0 {
		return upgrade.Done(""), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: actionRestorePods, Summary: "cancel the replacement of " + joinKeys(pods, 5), Repeatable: true,
		Run: func(ctx context.Context) error {
			return runBatch(pods, func(pod *corev1.Pod) error { return restorePod(ctx, client, pod) })
		},
	}), nil
}
