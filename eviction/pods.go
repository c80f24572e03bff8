package eviction

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// maxConcurrency bounds the concurrent requests of one action.
	maxConcurrency = 16
	// batchTimeout is how long one action keeps starting requests, so that a low rate limit does not block a reconciler.
	batchTimeout = 5 * time.Second
	// shutdownGracePeriod is how long a request that must not be dropped may outlast its context.
	shutdownGracePeriod = 2 * time.Second
)

// runBatch calls process concurrently for the items, and joins the errors.
// It skips the items that it has not started within batchTimeout, so the caller must observe again.
func runBatch[T any](items []T, process func(T) error) error {
	var group errgroup.Group
	group.SetLimit(maxConcurrency)
	errs, start := make([]error, len(items)), time.Now()
	for i, item := range items {
		if time.Since(start) > batchTimeout {
			break
		}
		group.Go(func() error {
			errs[i] = process(item)
			return nil
		})
	}
	_ = group.Wait() // The errors are in errs.
	return errors.Join(errs...)
}

// newDeleteOptions returns options with a UID precondition, which protects a later pod of the same name.
func newDeleteOptions(pod *corev1.Pod, graceSeconds *int64) metav1.DeleteOptions {
	return metav1.DeleteOptions{GracePeriodSeconds: graceSeconds, Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
}

// isDeleted reports whether the result of a deletion with a UID precondition means that nothing is left to delete.
func isDeleted(err error) bool {
	return err == nil || apierrors.IsNotFound(err) || apierrors.IsConflict(err)
}

func deletePod(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod, graceSeconds *int64) error {
	if err := client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, newDeleteOptions(pod, graceSeconds)); !isDeleted(err) {
		return fmt.Errorf("delete pod %s: %w", kubeutil.ObjectKey(pod), err)
	}
	return nil
}

func evictPod(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod, graceSeconds *int64) error {
	eviction := &policyv1.Eviction{Namespace: pod.Namespace, Name: pod.Name, DeleteOptions: new(newDeleteOptions(pod, graceSeconds))}
	var err error
	if api, _ := client.PolicyV1().RESTClient().(*rest.RESTClient); api != nil {
		err = postEviction(ctx, api, eviction)
	} else { // The fake clientset has no REST client.
		err = client.PolicyV1().Evictions(pod.Namespace).Evict(ctx, eviction)
	}
	if isDeleted(err) {
		return nil
	}
	if cause, ok := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); ok {
		err = errors.New(cause.Message)
	}
	return upgrade.Errorf(upgrade.Blocked, ReasonEvictionRefused, "evict pod %s: %w", kubeutil.ObjectKey(pod), err)
}

// postEviction sends one eviction request, which gets shutdownGracePeriod to finish if ctx ends.
// The apiserver first decrements the budget's disruptionsAllowed and then deletes the pod.
// A request dropped between the two blocks the budget for two minutes.
func postEviction(ctx context.Context, api *rest.RESTClient, eviction *policyv1.Eviction) error {
	// Wait for the rate limiter here, so that only a request already sent gets the grace period.
	if limiter := api.GetRateLimiter(); limiter != nil {
		if err := limiter.Wait(ctx); err != nil {
			return err
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := syncutil.WithGracePeriod(ctx, shutdownGracePeriod)
	defer cancel()
	// The typed client would retry ten times on Retry-After, which takes 100 s.
	return api.Post().AbsPath("/api/v1").Namespace(eviction.Namespace).Resource("pods").Name(eviction.Name).
		SubResource("eviction").Body(eviction).MaxRetries(0).Throttle(nil).Do(ctx).Error()
}

// newPodsGoneTrigger returns a trigger that fires when all of pods have been removed or have completed.
func newPodsGoneTrigger(client kubernetes.Interface, node, resourceVersion string, pods []*corev1.Pod) kubeutil.Trigger {
	remaining := map[types.UID]bool{}
	for _, pod := range pods {
		remaining[pod.UID] = true
	}
	return kubeutil.Trigger{
		Watch: client.CoreV1().Pods("").Watch, Options: kubeutil.SelectByNode(node, resourceVersion),
		Predicate: func(e watch.Event) bool {
			pod, ok := e.Object.(*corev1.Pod)
			if ok && (e.Type == watch.Deleted || pod.DeletionTimestamp == nil && kubeutil.IsPodTerminated(pod)) {
				delete(remaining, pod.UID)
			}
			return len(remaining) == 0
		},
	}
}

// listKeys returns "namespace/name" for each object.
func listKeys[T metav1.Object](objects []T) []string {
	keys := make([]string, len(objects))
	for i, object := range objects {
		keys[i] = kubeutil.ObjectKey(object)
	}
	return keys
}

// joinKeys lists up to limit objects for a message.
func joinKeys[T metav1.Object](objects []T, limit int) string {
	return kubeutil.JoinNames(listKeys(objects), limit)
}
