package manifests

import (
	"slices"

	"github.com/aymanbagabas/go-udiff"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

// diffManifests returns a unified diff of two manifests with normalised formatting. Environment variables and probe
// headers often contain credentials, so the diff shows only whether their values change.
func diffManifests(from, to Manifest) string {
	oldValues := map[[2]string]string{}
	before := formatMasked(from, func(container string, variable corev1.EnvVar) string {
		oldValues[[2]string{container, variable.Name}] = variable.Value
		return "(hidden)"
	})
	after := formatMasked(to, func(container string, variable corev1.EnvVar) string {
		if old, ok := oldValues[[2]string{container, variable.Name}]; ok && old != variable.Value {
			return "(hidden, changed)"
		}
		return "(hidden)"
	})
	return udiff.Unified(from.pod.Name+" (current)", to.pod.Name+" (new)", before, after)
}

func formatMasked(m Manifest, mask func(container string, variable corev1.EnvVar) string) string {
	pod := m.Pod()
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for i, variable := range container.Env {
			if variable.Value != "" {
				container.Env[i].Value = mask(container.Name, variable)
			}
		}
		for _, probe := range listProbes(&container) {
			if request := probe.HTTPGet; request != nil {
				for i, header := range request.HTTPHeaders {
					request.HTTPHeaders[i].Value = mask(container.Name, corev1.EnvVar{Name: "header " + header.Name, Value: header.Value})
				}
			}
		}
	}
	text, _ := yaml.Marshal(pod) // A decoded Pod can be encoded.
	return string(text)
}
