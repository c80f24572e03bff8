package nodepod

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// nodePath is the PATH in which the node's programs are looked up. The image's own PATH would not find them.
const nodePath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin"

func (r Run) formatPodName() string {
	if name := podNamePrefix + r.Node; len(name) <= validation.DNS1123SubdomainMaxLength {
		return name
	}
	return fmt.Sprintf("%s%x", podNamePrefix, sha256.Sum256([]byte(r.Node)))
}

// newPod returns a pod that needs nothing from the API, so the kubelet can restart its container while that is down.
func (r Run) newPod(owner string) *corev1.Pod {
	var args []string
	for _, arg := range r.Args {
		args = append(args, strings.ReplaceAll(arg, "$", "$$")) // The kubelet expands $(NAME), and reduces $$ to $.
	}
	const stateVolume, temporaryVolume = "state", "tmp"
	pod := &corev1.Pod{
		Namespace: metav1.NamespaceSystem, Name: r.formatPodName(), Annotations: map[string]string{ownerAnnotation: owner},
		// An eviction would interrupt the program, so the drains of Cluster API and of package eviction wait instead.
		Labels: map[string]string{"cluster.x-k8s.io/drain": "wait-completed"},
		Spec: corev1.PodSpec{
			NodeName: r.Node, HostPID: true, HostNetwork: true, DNSPolicy: corev1.DNSDefault,
			RestartPolicy: corev1.RestartPolicyOnFailure, PriorityClassName: "system-node-critical",
			Tolerations:                  []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
			Volumes: []corev1.Volume{
				{Name: stateVolume, HostPath: &corev1.HostPathVolumeSource{Path: r.StateDir, Type: new(corev1.HostPathDirectoryOrCreate)}},
				{Name: temporaryVolume, EmptyDir: &corev1.EmptyDirVolumeSource{}}, // A minimal image has no /tmp.
			},
			Containers: []corev1.Container{{
				Name: containerName, Image: r.Image, ImagePullPolicy: corev1.PullIfNotPresent, Args: args,
				Env:             []corev1.EnvVar{{Name: "PATH", Value: nodePath}, {Name: nodeVariable, Value: r.Node}},
				VolumeMounts:    []corev1.VolumeMount{{Name: stateVolume, MountPath: r.StateDir}, {Name: temporaryVolume, MountPath: "/tmp"}},
				SecurityContext: &corev1.SecurityContext{Privileged: new(true), RunAsUser: new(int64(0))},
			}},
		},
	}
	if r.EditSpec != nil {
		r.EditSpec(&pod.Spec)
	}
	return pod
}

func getContainerStatus(pod *corev1.Pod) corev1.ContainerStatus {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == containerName {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

// describeActivePod returns what a pod that has not ended is doing.
func describeActivePod(pod *corev1.Pod) string {
	status := getContainerStatus(pod)
	text := "pod " + pod.Name + " is " + string(cmp.Or(pod.Status.Phase, corev1.PodPending))
	if waiting := status.State.Waiting; waiting != nil {
		text += ": " + waiting.Reason
	}
	if failure, _ := decodeResult(status.LastTerminationState); failure != nil {
		text += "; its last attempt reported: " + failure.Error()
	}
	return text
}
