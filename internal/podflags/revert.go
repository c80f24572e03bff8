package podflags

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/skew"
)

// The annotations of a static pod in a reversible upgrade. They are stored in manifests, and must not change.
const (
	// RevertImageAnnotation holds the image from before the upgrade.
	RevertImageAnnotation = "quorate.io/revert-image"
	// RevertVersionAnnotation holds the version of that image. It has no patch if the image's tag does not tell it.
	RevertVersionAnnotation = "quorate.io/revert-version"
)

// ParseRevertVersion returns the version to which a revert returns pod, or zero if pod is in no reversible upgrade.
func ParseRevertVersion(pod *corev1.Pod) skew.Version {
	version, err := skew.ParseKubernetes(pod.Annotations[RevertVersionAnnotation])
	if err != nil {
		return skew.Version{}
	}
	return version
}
