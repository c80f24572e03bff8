package kubeutil

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

// ControlPlaneLabel marks the Node of a control-plane machine.
const ControlPlaneLabel = "node-role.kubernetes.io/control-plane"

// ReadyCondition returns the node's Ready condition. It is the zero value if the node has none.
func ReadyCondition(node *corev1.Node) corev1.NodeCondition {
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeReady {
			return c
		}
	}
	return corev1.NodeCondition{}
}

// IsKubeletNotReporting reports whether the node's Ready condition is Unknown or absent.
// A kubelet posts only True or False.
func IsKubeletNotReporting(node *corev1.Node) bool {
	status := ReadyCondition(node).Status
	return status != corev1.ConditionTrue && status != corev1.ConditionFalse
}

// IsControlPlane reports whether the node has a control-plane or etcd role label of kubeadm, k3s or RKE.
func IsControlPlane(node *corev1.Node) bool {
	for _, role := range []string{"control-plane", "controlplane", "master", "etcd"} {
		if _, ok := node.Labels["node-role.kubernetes.io/"+role]; ok {
			return true
		}
	}
	return false
}

// FindTaint returns the node's NoExecute taint with the given key, or nil.
func FindTaint(node *corev1.Node, key string) *corev1.Taint {
	for i, t := range node.Spec.Taints {
		if t.Key == key && t.Effect == corev1.TaintEffectNoExecute {
			return &node.Spec.Taints[i]
		}
	}
	return nil
}

// LeaseRenewTime returns spec.renewTime, which is on the kubelet's clock, or the zero time if lease is nil.
func LeaseRenewTime(lease *coordinationv1.Lease) time.Time {
	if lease == nil || lease.Spec.RenewTime == nil {
		return time.Time{}
	}
	return lease.Spec.RenewTime.UTC()
}

// LeaseDuration returns spec.leaseDurationSeconds, or the kubelet's default if it is unset.
// The kubelet renews the Lease every quarter of this duration.
func LeaseDuration(lease *coordinationv1.Lease) time.Duration {
	if lease == nil || lease.Spec.LeaseDurationSeconds == nil || *lease.Spec.LeaseDurationSeconds <= 0 {
		return 40 * time.Second
	}
	return time.Duration(*lease.Spec.LeaseDurationSeconds) * time.Second
}

// HeartbeatTimeout returns how long after a renewal the next one counts as missed: 1.5 renewal intervals.
func HeartbeatTimeout(lease *coordinationv1.Lease) time.Duration { return LeaseDuration(lease) * 3 / 8 }

// ObjectKey returns "namespace/name".
func ObjectKey(object metav1.Object) string { return object.GetNamespace() + "/" + object.GetName() }

// IsPodReady reports whether the pod's Ready condition is true.
func IsPodReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// IsPodTerminated reports whether the pod's phase is Succeeded or Failed.
func IsPodTerminated(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// IsMirrorPod reports whether the pod is the API object of a static pod.
func IsMirrorPod(pod *corev1.Pod) bool {
	_, ok := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return ok
}

// IsControlledBy reports whether the object's controller is of the given kind.
func IsControlledBy(object metav1.Object, kind string) bool {
	owner := metav1.GetControllerOfNoCopy(object)
	return owner != nil && owner.Kind == kind
}

// IsDaemonSetOrMirrorPod reports whether the pod is tied to its node, so that it is never rescheduled.
func IsDaemonSetOrMirrorPod(pod *corev1.Pod) bool {
	return IsMirrorPod(pod) || IsControlledBy(pod, "DaemonSet")
}

// ListClaimNames returns the names of the pod's PersistentVolumeClaims, ephemeral ones included.
func ListClaimNames(pod *corev1.Pod) []string {
	var claims []string
	for i := range pod.Spec.Volumes {
		switch v := &pod.Spec.Volumes[i]; {
		case v.PersistentVolumeClaim != nil:
			claims = append(claims, v.PersistentVolumeClaim.ClaimName)
		case v.Ephemeral != nil:
			claims = append(claims, pod.Name+"-"+v.Name)
		}
	}
	return claims
}

// ToleratesTaint is Toleration.ToleratesTaint with the operators Lt and Gt, which a
// pod can have only where they are enabled. It logs nothing.
func ToleratesTaint(t *corev1.Toleration, taint *corev1.Taint) bool {
	return t.ToleratesTaint(klog.Logger{}, taint, true)
}

// TolerationDuration returns how long the tolerations keep a pod on a node with a NoExecute
// taint. As in Kubernetes, the first matching toleration applies.
func TolerationDuration(tolerations []corev1.Toleration, taint *corev1.Taint) (limit time.Duration, isUnlimited bool) {
	const maxSeconds = 100 * 365 * 24 * 60 * 60 // Larger values could overflow a Duration.
	for i := range tolerations {
		if t := &tolerations[i]; ToleratesTaint(t, taint) {
			if t.TolerationSeconds == nil || *t.TolerationSeconds > maxSeconds {
				return 0, true
			}
			return time.Duration(max(*t.TolerationSeconds, 0)) * time.Second, false
		}
	}
	return 0, false
}

// NewUnhealthyTaint returns the NoExecute taint that Kubernetes gives a node which is not Ready.
func NewUnhealthyTaint(unreachable bool) *corev1.Taint {
	if unreachable {
		return &corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoExecute}
	}
	return &corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoExecute}
}

// JoinNames sorts and joins names. Those beyond limit are summarized as "and N more".
func JoinNames(names []string, limit int) string {
	names = slices.Sorted(slices.Values(names))
	if len(names) <= limit {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:limit], ", "), len(names)-limit)
}

// OwnsField reports whether an entry of managedFields covers a field of the given name.
func OwnsField(entry metav1.ManagedFieldsEntry, field string) bool {
	return entry.FieldsV1 != nil && bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte(`"f:`+field+`"`))
}
