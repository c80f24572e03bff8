package eviction

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// maxListedAttachments is the number of VolumeAttachments up to which a drain lists them all.
// It also bounds memoAttachments.
const maxListedAttachments = 200

// computeAttachmentNames returns the names of the VolumeAttachments of the CSI volumes in the node's status.
// The API has no field selector for the attachments of one node.
func computeAttachmentNames(node *corev1.Node) (names []string) {
	volumes := slices.Clone(node.Status.VolumesInUse)
	for _, v := range node.Status.VolumesAttached {
		volumes = append(volumes, v.Name)
	}
	for _, volume := range volumes {
		if id, isCSI := strings.CutPrefix(string(volume), "kubernetes.io/csi/"); isCSI {
			driver, handle, _ := strings.Cut(id, "^")
			names = append(names, fmt.Sprintf("csi-%x", sha256.Sum256([]byte(handle+driver+node.Name))))
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// newCordonMemo records the node's attachments. It returns nil if the node is already cordoned: an
// earlier drain may have evicted pods, and a volume leaves the node's status before it is detached.
func newCordonMemo(node *corev1.Node) map[string]string {
	names := computeAttachmentNames(node)
	if node.Spec.Unschedulable || len(names) > maxListedAttachments {
		return nil
	}
	return map[string]string{memoAttachments: strings.Join(names, " ")}
}

// listAttachments returns a list that includes the node's VolumeAttachments. In a large cluster it requests them by name.
func listAttachments(
	ctx context.Context, client kubernetes.Interface, s upgrade.State, node *corev1.Node,
) (*storagev1.VolumeAttachmentList, error) {
	api := client.StorageV1().VolumeAttachments()
	cordon, _ := s.Attempt(actionCordon)
	recorded, isRecorded := cordon.Memo[memoAttachments]
	if !isRecorded {
		return api.List(ctx, metav1.ListOptions{})
	}
	list, err := api.List(ctx, metav1.ListOptions{Limit: maxListedAttachments})
	if err != nil || list.Continue == "" {
		return list, err
	}
	list.Items = nil
	names := append(strings.Fields(recorded), computeAttachmentNames(node)...)
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		matching, err := api.List(ctx, kubeutil.SelectByName(name, ""))
		if err != nil {
			return nil, err
		}
		list.Items = append(list.Items, matching.Items...)
	}
	return list, nil
}

// waitForDetach returns a Wait while the node has a volume attached that none of remainingPods uses, and then next.
func waitForDetach(
	ctx context.Context, client kubernetes.Interface, s upgrade.State,
	node *corev1.Node, remainingPods []*corev1.Pod, next upgrade.Decision,
) (upgrade.Decision, error) {
	inUse, err := listAttachableVolumes(ctx, client, remainingPods)
	if err != nil {
		return upgrade.Decision{}, err
	}
	list, err := listAttachments(ctx, client, s, node)
	if err != nil {
		return upgrade.Decision{}, fmt.Errorf("list VolumeAttachments: %w", err)
	}
	var attached []string
	for _, a := range list.Items {
		volume := a.Spec.Source.PersistentVolumeName
		if a.Spec.NodeName == node.Name && volume != nil && !slices.Contains(inUse, *volume) {
			attached = append(attached, *volume)
		}
	}
	// iSCSI and Fibre Channel volumes appear only in the node's status, under names that cannot be mapped to a claim.
	if len(attached) == 0 && len(inUse) == 0 {
		for _, v := range node.Status.VolumesAttached {
			attached = append(attached, string(v.Name))
		}
	}
	if len(attached) == 0 {
		return next, nil
	}
	onDetach := kubeutil.Trigger{
		Watch: client.StorageV1().VolumeAttachments().Watch, Options: metav1.ListOptions{ResourceVersion: list.ResourceVersion},
		Predicate: func(e watch.Event) bool {
			a, ok := e.Object.(*storagev1.VolumeAttachment)
			return ok && e.Type == watch.Deleted && a.Spec.NodeName == node.Name
		},
	}
	wait := upgrade.Wait(nodehealth.ReasonVolumeAttached, "still attached to node %s: %s", node.Name, kubeutil.JoinNames(attached, 10))
	return wait.WakeOn(kubeutil.NewWakeFunc(onDetach, kubeutil.NewNodeTrigger(client, node))), nil
}

// listAttachableVolumes returns the PersistentVolumes of the running pods, and their inline volumes that may be attached.
func listAttachableVolumes(ctx context.Context, client kubernetes.Interface, pods []*corev1.Pod) ([]string, error) {
	var volumes []string
	for _, pod := range pods {
		if kubeutil.IsPodTerminated(pod) {
			continue
		}
		for _, v := range pod.Spec.Volumes {
			if v.PersistentVolumeClaim == nil && v.Ephemeral == nil && v.HostPath == nil && !isPodScoped(v) {
				volumes = append(volumes, kubeutil.ObjectKey(pod)+"/"+v.Name)
			}
		}
		for _, name := range kubeutil.ListClaimNames(pod) {
			claim, err := client.CoreV1().PersistentVolumeClaims(pod.Namespace).Get(ctx, name, metav1.GetOptions{})
			if claim, err = kubeutil.IgnoreNotFound(claim, err, "claim "+pod.Namespace+"/"+name); err != nil {
				return nil, err
			}
			if claim != nil {
				volumes = append(volumes, claim.Spec.VolumeName)
			}
		}
	}
	return volumes, nil
}

// isPodScoped reports whether the volume's type stores no data that outlives the pod.
func isPodScoped(v corev1.Volume) bool {
	return v.EmptyDir != nil || v.ConfigMap != nil || v.Secret != nil || v.Projected != nil || v.DownwardAPI != nil || v.Image != nil
}
