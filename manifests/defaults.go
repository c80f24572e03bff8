package manifests

import (
	"cmp"
	"path"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// applyDefaults sets, in place, the defaults that the kubelet applies before it hashes a pod, and returns pod.
// A default that is missing here causes an unnecessary restart, never a skipped one.
func applyDefaults(pod *corev1.Pod) *corev1.Pod {
	pod.Namespace = cmp.Or(pod.Namespace, "default")
	pod.Status = corev1.PodStatus{}
	spec := &pod.Spec
	spec.DNSPolicy = cmp.Or(spec.DNSPolicy, corev1.DNSClusterFirst)
	spec.RestartPolicy = cmp.Or(spec.RestartPolicy, corev1.RestartPolicyAlways)
	spec.SchedulerName = cmp.Or(spec.SchedulerName, corev1.DefaultSchedulerName)
	spec.SecurityContext = cmp.Or(spec.SecurityContext, &corev1.PodSecurityContext{})
	spec.EnableServiceLinks = cmp.Or(spec.EnableServiceLinks, new(true))
	spec.TerminationGracePeriodSeconds = cmp.Or(spec.TerminationGracePeriodSeconds,
		new(int64(corev1.DefaultTerminationGracePeriodSeconds)))
	for i := range spec.Volumes {
		source := &spec.Volumes[i].VolumeSource
		if *source == (corev1.VolumeSource{}) {
			source.EmptyDir = &corev1.EmptyDirVolumeSource{}
		}
		if source.HostPath != nil {
			source.HostPath.Type = cmp.Or(source.HostPath.Type, new(corev1.HostPathUnset))
		}
	}
	for _, containers := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			applyContainerDefaults(&containers[i], spec.HostNetwork)
		}
	}
	return pod
}

func applyContainerDefaults(c *corev1.Container, hostNetwork bool) {
	c.TerminationMessagePath = cmp.Or(c.TerminationMessagePath, corev1.TerminationMessagePathDefault)
	c.TerminationMessagePolicy = cmp.Or(c.TerminationMessagePolicy, corev1.TerminationMessageReadFile)
	name, _, hasDigest := strings.Cut(path.Base(c.Image), "@")
	if _, tag, _ := strings.Cut(name, ":"); tag == "latest" || tag == "" && !hasDigest {
		c.ImagePullPolicy = cmp.Or(c.ImagePullPolicy, corev1.PullAlways)
	}
	c.ImagePullPolicy = cmp.Or(c.ImagePullPolicy, corev1.PullIfNotPresent)
	for i := range c.Ports {
		port := &c.Ports[i]
		port.Protocol = cmp.Or(port.Protocol, corev1.ProtocolTCP)
		if hostNetwork {
			port.HostPort = cmp.Or(port.HostPort, port.ContainerPort)
		}
	}
	for _, env := range c.Env {
		if env.ValueFrom != nil && env.ValueFrom.FieldRef != nil {
			env.ValueFrom.FieldRef.APIVersion = cmp.Or(env.ValueFrom.FieldRef.APIVersion, "v1")
		}
	}
	for name, limit := range c.Resources.Limits {
		if c.Resources.Requests == nil {
			c.Resources.Requests = corev1.ResourceList{}
		}
		if _, ok := c.Resources.Requests[name]; !ok {
			c.Resources.Requests[name] = limit
		}
	}
	for _, probe := range listProbes(c) {
		probe.TimeoutSeconds, probe.PeriodSeconds = cmp.Or(probe.TimeoutSeconds, 1), cmp.Or(probe.PeriodSeconds, 10)
		probe.SuccessThreshold, probe.FailureThreshold = cmp.Or(probe.SuccessThreshold, 1), cmp.Or(probe.FailureThreshold, 3)
		if get := probe.HTTPGet; get != nil {
			get.Path, get.Scheme = cmp.Or(get.Path, "/"), cmp.Or(get.Scheme, corev1.URISchemeHTTP)
		}
	}
}

// listProbes returns the probes that c defines, in order of preference: readiness, startup, liveness.
func listProbes(c *corev1.Container) []*corev1.Probe {
	var probes []*corev1.Probe
	for _, probe := range []*corev1.Probe{c.ReadinessProbe, c.StartupProbe, c.LivenessProbe} {
		if probe != nil {
			probes = append(probes, probe)
		}
	}
	return probes
}
