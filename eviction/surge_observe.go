package eviction

import (
	"cmp"
	"context"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// surgeObservation holds the objects on which a surge depends. The zero value surges no pod.
type surgeObservation struct {
	replicaSets map[types.UID]*appsv1.ReplicaSet
	// replicaSetOptions selects replicaSets, at the resource version of their list.
	replicaSetOptions metav1.ListOptions
	// replicas holds the pods that each ReplicaSet controls, if it has a released pod on the node.
	replicas    map[types.UID][]*corev1.Pod
	deployments map[types.UID]*appsv1.Deployment
	// hashServices are the Services whose selector includes hashLabel.
	hashServices []*corev1.Service
	// sharedClaims holds the keys of the PersistentVolumeClaims that several nodes can mount.
	sharedClaims map[string]bool
}

// readSurge sets o.surge for toEvict. The number of requests does not depend on the number of pods.
// It reads the ReplicaSets of released pods even if isEnabled is false, so that any drain can finish a surge.
func (o *DrainObservation) readSurge(ctx context.Context, client kubernetes.Interface, toEvict []*corev1.Pod, isEnabled bool) error {
	var released, candidates []*corev1.Pod
	for _, pod := range toEvict {
		switch {
		case isReleased(pod):
			released = append(released, pod)
		case isEnabled && isSurgeCandidate(pod):
			candidates = append(candidates, pod)
		}
	}
	pods := slices.Concat(released, candidates)
	if len(pods) == 0 {
		return nil
	}
	s := &o.surge
	s.replicaSets, s.replicaSetOptions = map[types.UID]*appsv1.ReplicaSet{}, selectByHash(pods)
	version, err := kubeutil.ForEachItem(ctx, "ReplicaSets", client.AppsV1().ReplicaSets(getCommonNamespace(pods)).List,
		s.replicaSetOptions, func(set *appsv1.ReplicaSet) { s.replicaSets[set.UID] = set })
	if err != nil {
		return err
	}
	s.replicaSetOptions.ResourceVersion = version
	if err := s.readReplicas(ctx, client, released); err != nil {
		return err
	}
	return s.readConstraints(ctx, client, candidates)
}

// isSurgeCandidate reports whether the pod is a Ready pod of a Deployment. Evicting an unready pod causes no downtime.
func isSurgeCandidate(pod *corev1.Pod) bool {
	return kubeutil.IsControlledBy(pod, "ReplicaSet") && pod.Labels[hashLabel] != "" && kubeutil.IsPodReady(pod)
}

// selectByHash returns options that select at least the ReplicaSets of pods, and the pods that those control.
func selectByHash(pods []*corev1.Pod) metav1.ListOptions {
	var hashes []string
	for _, pod := range pods {
		hashes = append(hashes, cmp.Or(pod.Labels[hashLabel], pod.Annotations[surgeHashAnnotation]))
	}
	if hashes = slices.Compact(slices.Sorted(slices.Values(hashes))); len(hashes) > maxListedPods {
		return metav1.ListOptions{LabelSelector: hashLabel}
	}
	return metav1.ListOptions{LabelSelector: hashLabel + " in (" + strings.Join(hashes, ",") + ")"}
}

func (s *surgeObservation) readReplicas(ctx context.Context, client kubernetes.Interface, released []*corev1.Pod) error {
	if len(released) == 0 {
		return nil
	}
	s.replicas = map[types.UID][]*corev1.Pod{}
	list := client.CoreV1().Pods(getCommonNamespace(released)).List
	_, err := kubeutil.ForEachItem(ctx, "replacement pods", list, selectByHash(released), func(pod *corev1.Pod) {
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && pod.DeletionTimestamp == nil && !kubeutil.IsPodTerminated(pod) {
			s.replicas[owner.UID] = append(s.replicas[owner.UID], pod)
		}
	})
	return err
}

// readConstraints reads the objects that decide whether the candidates can be surged.
func (s *surgeObservation) readConstraints(ctx context.Context, client kubernetes.Interface, candidates []*corev1.Pod) error {
	if len(candidates) == 0 {
		return nil
	}
	s.deployments, s.sharedClaims = map[types.UID]*appsv1.Deployment{}, map[string]bool{}
	core, namespace, all := client.CoreV1(), getCommonNamespace(candidates), metav1.ListOptions{}
	_, err := kubeutil.ForEachItem(ctx, "Deployments", client.AppsV1().Deployments(namespace).List, all,
		func(d *appsv1.Deployment) { s.deployments[d.UID] = d })
	// A ReplicaSet that has a released pod has passed the check of the Services.
	isUnchecked := func(pod *corev1.Pod) bool { return s.replicas[getReplicaSetUID(pod)] == nil }
	if err == nil && slices.ContainsFunc(candidates, isUnchecked) {
		_, err = kubeutil.ForEachItem(ctx, "Services", core.Services(namespace).List, all, func(service *corev1.Service) {
			if service.Spec.Selector[hashLabel] != "" {
				s.hashServices = append(s.hashServices, service)
			}
		})
	}
	withClaims := slices.DeleteFunc(slices.Clone(candidates), func(pod *corev1.Pod) bool { return kubeutil.ListClaimNames(pod) == nil })
	if err == nil && len(withClaims) > 0 {
		list := core.PersistentVolumeClaims(getCommonNamespace(withClaims)).List
		_, err = kubeutil.ForEachItem(ctx, "PersistentVolumeClaims", list, all, func(claim *corev1.PersistentVolumeClaim) {
			modes := claim.Spec.AccessModes
			s.sharedClaims[kubeutil.ObjectKey(claim)] = slices.Contains(modes, corev1.ReadWriteMany) ||
				slices.Equal(modes, []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany})
		})
	}
	return err
}

// newReplacementTrigger returns a trigger that fires when the ReplicaSet of one of pods gains an available replica,
// or has all of them. The first lets the next replacement start while slower ones are still starting.
func (s surgeObservation) newReplacementTrigger(client kubernetes.Interface, pods []*corev1.Pod) kubeutil.Trigger {
	availableCounts := map[types.UID]int32{}
	for _, pod := range pods {
		uid := getReplicaSetUID(pod)
		availableCounts[uid] = s.replicaSets[uid].Status.AvailableReplicas
	}
	return kubeutil.Trigger{
		Watch: client.AppsV1().ReplicaSets(getCommonNamespace(pods)).Watch, Options: s.replicaSetOptions,
		Predicate: func(e watch.Event) bool {
			set, ok := e.Object.(*appsv1.ReplicaSet)
			if !ok {
				return false
			}
			previous, isAwaited := availableCounts[set.UID]
			if !isAwaited {
				return false
			}
			current := set.Status.AvailableReplicas
			availableCounts[set.UID] = current
			return e.Type == watch.Deleted || current > previous || int(current) >= getDesiredReplicas(set.Spec.Replicas)
		},
	}
}
