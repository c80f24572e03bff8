package eviction

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// ClassifiedPod is a pod on an unhealthy node, and whether it may be rescheduled without proof.
type ClassifiedPod struct {
	Pod *corev1.Pod
	// Stateless means that a replacement can safely run while this pod is still running.
	Stateless bool
	// Message explains why the pod is not stateless.
	Message string

	// tolerations omits those that the DefaultTolerationSeconds admission plugin adds.
	tolerations []corev1.Toleration
}

// ClassifyPod determines whether a pod is stateless: it belongs to a ReplicaSet outside a Recreate
// Deployment, and has no resource claim and no volume that outlives it, such as a claim or a hostPath.
// rs is the pod's ReplicaSet and deployment is that ReplicaSet's Deployment. Each is nil if it does not exist.
func ClassifyPod(pod *corev1.Pod, rs *appsv1.ReplicaSet, deployment *appsv1.Deployment) ClassifiedPod {
	if pod == nil {
		return ClassifiedPod{}
	}
	c := ClassifiedPod{Pod: pod, Message: explainStateful(pod)}
	switch {
	case c.Message != "":
	case rs == nil || !metav1.IsControlledBy(pod, rs):
		if pod.DeletionTimestamp == nil {
			c.Message = "its ReplicaSet does not exist"
		}
	case kubeutil.IsControlledBy(rs, "Deployment") && (deployment == nil || !metav1.IsControlledBy(rs, deployment)):
		c.Message = "its Deployment does not exist"
	case deployment != nil && deployment.Spec.Strategy.Type == appsv1.RecreateDeploymentStrategyType:
		c.Message = "its Deployment's strategy is Recreate"
	case rs.Spec.Template.Spec.NodeName != "":
		c.Message = "its template sets nodeName"
	default:
		// Only the template distinguishes an explicit toleration of 300 seconds from the default one.
		explicit := slices.DeleteFunc(slices.Clone(pod.Spec.Tolerations), isDefaultToleration)
		c.tolerations = slices.Concat(rs.Spec.Template.Spec.Tolerations, explicit)
	}
	c.Stateless = c.Message == ""
	return c
}

// explainStateful returns why the Pod object alone shows that the pod is not stateless, or "".
func explainStateful(pod *corev1.Pod) string {
	owner := metav1.GetControllerOfNoCopy(pod)
	switch {
	case owner == nil:
		return "it has no controller"
	case owner.Kind != "ReplicaSet" || owner.APIVersion != appsv1.SchemeGroupVersion.String():
		return "it belongs to a " + owner.Kind
	case len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil:
		return "it has a resource claim"
	}
	for _, v := range pod.Spec.Volumes {
		if !isPodScoped(v) {
			return "its volume " + v.Name + " is persistent"
		}
	}
	return ""
}

func isDefaultToleration(t corev1.Toleration) bool {
	return (t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeUnreachable) && t.Operator == corev1.TolerationOpExists &&
		t.Effect == corev1.TaintEffectNoExecute && t.TolerationSeconds != nil && *t.TolerationSeconds == 300
}

// needsRescheduling reports whether the pod should run on another node, and has no replacement yet.
// A ReplicaSet replaces a stateless pod as soon as it is terminating.
func (c ClassifiedPod) needsRescheduling() bool {
	return c.Pod != nil && !kubeutil.IsDaemonSetOrMirrorPod(c.Pod) && !kubeutil.IsPodTerminated(c.Pod) &&
		(!c.Stateless || c.Pod.DeletionTimestamp == nil)
}

// isEvictable reports whether the pod is stateless and not yet evicted, and its toleration has expired.
func (c ClassifiedPod) isEvictable(isUnreachable bool, downFor time.Duration) bool {
	limit, isUnlimited := kubeutil.TolerationDuration(c.tolerations, kubeutil.NewUnhealthyTaint(isUnreachable))
	return c.Stateless && c.needsRescheduling() && !isUnlimited && downFor >= limit
}

// isSafeToDelete reports whether the Pod object may be removed while its containers may still be running.
func (c ClassifiedPod) isSafeToDelete(downFor time.Duration) bool {
	switch {
	case c.Pod == nil || kubeutil.IsPodTerminated(c.Pod):
		return true
	case kubeutil.IsControlledBy(c.Pod, "DaemonSet"):
		return len(kubeutil.ListClaimNames(c.Pod)) == 0 // It gets no replacement, but its claims would be released.
	}
	return c.Stateless && (!c.needsRescheduling() || c.isEvictable(true, downFor))
}

// podOwners holds a pod's ReplicaSet and that ReplicaSet's Deployment. Each is nil if it does not exist.
type podOwners struct {
	replicaSet *appsv1.ReplicaSet
	deployment *appsv1.Deployment
}

// classifyPods calls [ClassifyPod] for each pod. It reads the owners once for each ReplicaSet.
func classifyPods(ctx context.Context, client kubernetes.Interface, pods []*corev1.Pod) ([]ClassifiedPod, error) {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrency)
	byReplicaSet, byPod := map[string]*podOwners{}, make([]*podOwners, len(pods))
	for i, pod := range pods {
		if explainStateful(pod) != "" {
			byPod[i] = new(podOwners)
			continue
		}
		key := pod.Namespace + "/" + metav1.GetControllerOfNoCopy(pod).Name
		if byReplicaSet[key] == nil {
			owners := new(podOwners)
			byReplicaSet[key] = owners
			group.Go(func() error { return owners.read(ctx, client, pod) })
		}
		byPod[i] = byReplicaSet[key]
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	classified := make([]ClassifiedPod, len(pods))
	for i, pod := range pods {
		classified[i] = ClassifyPod(pod, byPod[i].replicaSet, byPod[i].deployment)
	}
	return classified, nil
}

func (o *podOwners) read(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod) (err error) {
	o.replicaSet, err = getController(ctx, pod, client.AppsV1().ReplicaSets(pod.Namespace).Get)
	if o.replicaSet != nil && kubeutil.IsControlledBy(o.replicaSet, "Deployment") {
		o.deployment, err = getController(ctx, o.replicaSet, client.AppsV1().Deployments(pod.Namespace).Get)
	}
	return err
}

// getController returns the object that child's controller reference names, or nil if it does not exist.
func getController[T any](
	ctx context.Context, child metav1.Object, get func(context.Context, string, metav1.GetOptions) (*T, error),
) (*T, error) {
	ref := metav1.GetControllerOfNoCopy(child)
	owner, err := get(ctx, ref.Name, metav1.GetOptions{})
	return kubeutil.IgnoreNotFound(owner, err, ref.Kind+" "+child.GetNamespace()+"/"+ref.Name)
}
