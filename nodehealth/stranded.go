package nodehealth

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// listStrandedPods returns the unterminated pods of downNodes, sorted by node, namespace and name.
func listStrandedPods(o Observation, downNodes map[string]*corev1.Node, pausedZones map[string]string) []StrandedPod {
	type claimKey struct{ namespace, name string }
	type attachmentKey struct{ node, volume string }
	volumeByClaim, isAttached := map[claimKey]string{}, map[attachmentKey]bool{}
	for _, claim := range o.Claims {
		if claim != nil {
			volumeByClaim[claimKey{claim.Namespace, claim.Name}] = claim.Spec.VolumeName
		}
	}
	for _, a := range o.Attachments {
		if a != nil && a.Spec.Source.PersistentVolumeName != nil {
			isAttached[attachmentKey{a.Spec.NodeName, *a.Spec.Source.PersistentVolumeName}] = true
		}
	}

	pods := []StrandedPod{}
	for _, pod := range o.Pods {
		if pod == nil || downNodes[pod.Spec.NodeName] == nil || kubeutil.IsPodTerminated(pod) {
			continue
		}
		node := downNodes[pod.Spec.NodeName]
		causes := []Cause{explainNotDeleted(pod, node, pausedZones, o.Time)}
		if kubeutil.IsControlledBy(pod, "StatefulSet") {
			causes = append(causes, Cause{
				ReasonStatefulSetPod, "the StatefulSet creates no replacement until the pod is confirmed stopped",
			})
		}
		for _, claim := range kubeutil.ListClaimNames(pod) {
			if volume := volumeByClaim[claimKey{pod.Namespace, claim}]; isAttached[attachmentKey{node.Name, volume}] {
				message := "volume " + volume + " of claim " + claim + " is still attached to the node"
				causes = append(causes, Cause{ReasonVolumeAttached, message})
			}
		}
		pods = append(pods, StrandedPod{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Node: node.Name, Causes: causes})
	}
	slices.SortFunc(pods, func(a, b StrandedPod) int {
		if byNode := strings.Compare(a.Node, b.Node); byNode != 0 {
			return byNode
		}
		return cmp.Or(strings.Compare(a.Namespace, b.Namespace), strings.Compare(a.Name, b.Name))
	})
	return pods
}

// explainNotDeleted returns why Kubernetes has not removed the Pod object.
func explainNotDeleted(pod *corev1.Pod, node *corev1.Node, pausedZones map[string]string, now time.Time) Cause {
	switch {
	case kubeutil.IsMirrorPod(pod):
		return Cause{ReasonMirrorPod, "a static pod is never rescheduled"}
	case kubeutil.IsControlledBy(pod, "DaemonSet"):
		return Cause{ReasonDaemonSetPod, "a DaemonSet pod is never rescheduled"}
	case pod.DeletionTimestamp != nil:
		return Cause{ReasonTerminationUnconfirmed, "the pod is deleted, but no kubelet has confirmed that it stopped"}
	}
	expected := kubeutil.NewUnhealthyTaint(kubeutil.ReadyCondition(node).Status != corev1.ConditionFalse)
	limit, isUnlimited := kubeutil.TolerationDuration(pod.Spec.Tolerations, expected)
	taint, tolerates := kubeutil.FindTaint(node, expected.Key), "the pod tolerates "+expected.Key
	switch {
	case isUnlimited:
		return Cause{ReasonTolerated, tolerates + " indefinitely"}
	case taint == nil:
		if message, ok := pausedZones[getZone(node)]; ok {
			return Cause{ReasonEvictionPaused, message}
		}
		return Cause{ReasonEvictionPending, "the controller manager has not tainted the node yet"}
	case taint.TimeAdded == nil:
		return Cause{ReasonTolerated, tolerates + " for " + limit.String()}
	case now.Before(taint.TimeAdded.Add(limit)):
		return Cause{ReasonTolerated, tolerates + " until " + formatTime(taint.TimeAdded.Add(limit))}
	}
	return Cause{ReasonEvictionPending, "the toleration has expired, but the controller manager has not deleted the pod yet"}
}
