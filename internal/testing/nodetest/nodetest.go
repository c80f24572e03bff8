// Package nodetest builds the Nodes, Leases and Pods of tests.
package nodetest

import (
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/upgrade"
)

// Epoch returns the creation time of all objects that this package builds.
func Epoch() time.Time { return time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC) }

// NewNode returns a node whose Ready condition has had the given status since the epoch.
func NewNode(name string, ready corev1.ConditionStatus) *corev1.Node {
	at := metav1.NewTime(Epoch())
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID("uid-" + name), CreationTimestamp: at, Labels: map[string]string{}},
		Spec:       corev1.NodeSpec{ProviderID: "test://" + name},
		Status: corev1.NodeStatus{
			NodeInfo:   corev1.NodeSystemInfo{KubeletVersion: "v1.34.3"},
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready, LastTransitionTime: at, LastHeartbeatTime: at}},
		},
	}
}

// NewLease returns a node's Lease, whose renewTime is renewed.
func NewLease(node string, renewed time.Time) *coordinationv1.Lease {
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: node, Namespace: corev1.NamespaceNodeLease},
		Spec: coordinationv1.LeaseSpec{
			HolderIdentity: &node, LeaseDurationSeconds: new(int32(40)), RenewTime: &metav1.MicroTime{Time: renewed},
		},
	}
}

// NewPod returns a Ready pod in the default namespace, labelled app=NAME, with the default
// tolerations. Its controller has the given kind and the pod's name. If kind is empty, it has no controller.
func NewPod(name, node, kind string) *corev1.Pod {
	at := metav1.NewTime(Epoch())
	pod := &corev1.Pod{
		Name: name, Namespace: "default", UID: types.UID("uid-" + name), CreationTimestamp: at, Labels: map[string]string{"app": name},
		Spec: corev1.PodSpec{
			NodeName: node, Containers: []corev1.Container{{Name: "main", Image: "pause"}},
			Tolerations: []corev1.Toleration{NewToleration(corev1.TaintNodeNotReady, 300), NewToleration(corev1.TaintNodeUnreachable, 300)},
		},
		Status: corev1.PodStatus{
			Phase: corev1.PodRunning, StartTime: &at,
			Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
		},
	}
	if kind != "" {
		pod.OwnerReferences = NewOwnerReferences(kind, name)
	}
	return pod
}

// NewOwnerReferences returns the reference to a controller, whose UID is "KIND-NAME".
func NewOwnerReferences(kind, name string) []metav1.OwnerReference {
	return []metav1.OwnerReference{
		{APIVersion: "apps/v1", Kind: kind, Name: name, UID: types.UID(kind + "-" + name), Controller: new(true)},
	}
}

// NewToleration returns a toleration of a NoExecute taint for the given seconds.
func NewToleration(key string, seconds int64) corev1.Toleration {
	return corev1.Toleration{
		Key: key, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: &seconds,
	}
}

// NewClaimVolume returns a volume for a claim.
func NewClaimVolume(name string) corev1.Volume {
	return corev1.Volume{
		Name:         name,
		VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}},
	}
}

// Modify applies the changes to object, and returns it.
func Modify[T any](object *T, changes ...func(*T)) *T {
	for _, change := range changes {
		change(object)
	}
	return object
}

// SummarizeFindings returns "subject: Reason" for each finding.
func SummarizeFindings(findings upgrade.Findings) []string {
	var lines []string
	for _, f := range findings {
		lines = append(lines, fmt.Sprintf("%s: %s", f.Subject, string(f.Reason)))
	}
	return lines
}
