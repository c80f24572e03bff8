package manifests

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

const noAPIObjects = "a static pod cannot refer to API objects"

// validator collects a pod's validation errors. They never quote arguments or environment values, which can be secret.
type validator struct {
	pod  *corev1.Pod
	errs field.ErrorList
	// volumes and containers are the names seen so far.
	volumes, containers []string
}

func validatePod(pod *corev1.Pod) field.ErrorList {
	v := validator{pod: applyDefaults(pod.DeepCopy())}
	meta, spec := field.NewPath("metadata"), field.NewPath("spec")
	v.addInvalid(meta.Child("name"), v.pod.Name, validation.IsDNS1123Subdomain(v.pod.Name))
	v.addInvalid(meta.Child("namespace"), v.pod.Namespace, validation.IsDNS1123Label(v.pod.Namespace))
	v.errs = append(v.errs, metavalidation.ValidateLabels(v.pod.Labels, meta.Child("labels"))...)
	v.errs = append(v.errs, apivalidation.ValidateAnnotations(v.pod.Annotations, meta.Child("annotations"))...)

	s := v.pod.Spec
	requireOneOf(&v, spec.Child("restartPolicy"), s.RestartPolicy, "Always", "OnFailure", "Never")
	requireOneOf(&v, spec.Child("dnsPolicy"), s.DNSPolicy, "ClusterFirst", "ClusterFirstWithHostNet", "Default", "None")
	v.forbidIf(spec.Child("containers"), len(s.Containers) == 0, "must have at least one container")
	v.forbidIf(spec.Child("ephemeralContainers"), len(s.EphemeralContainers) > 0, "a static pod cannot have ephemeral containers")
	v.forbidIf(spec.Child("serviceAccountName"), s.ServiceAccountName != "" || s.DeprecatedServiceAccount != "", noAPIObjects)
	v.forbidIf(spec.Child("imagePullSecrets"), len(s.ImagePullSecrets) > 0, noAPIObjects)
	v.forbidIf(spec.Child("resourceClaims"), len(s.ResourceClaims) > 0, noAPIObjects)
	for i, volume := range s.Volumes {
		v.validateVolume(spec.Child("volumes").Index(i), volume)
	}
	for i := range s.InitContainers {
		v.validateContainer(spec.Child("initContainers").Index(i), &s.InitContainers[i])
	}
	for i := range s.Containers {
		v.validateContainer(spec.Child("containers").Index(i), &s.Containers[i])
	}
	return v.errs
}

func (v *validator) validateVolume(path *field.Path, volume corev1.Volume) {
	v.validateUniqueName(path, volume.Name, &v.volumes)
	v.forbidIf(path, refersToAPIObject(volume.VolumeSource), noAPIObjects)
	if hostPath := volume.HostPath; hostPath != nil {
		v.forbidIf(path.Child("hostPath", "path"), hostPath.Path == "" || slices.Contains(strings.Split(hostPath.Path, "/"), ".."),
			fmt.Sprintf(`must be non-empty and must not contain "..", got %q`, hostPath.Path))
		requireOneOf(v, path.Child("hostPath", "type"), *hostPath.Type,
			"", "DirectoryOrCreate", "Directory", "FileOrCreate", "File", "Socket", "CharDevice", "BlockDevice")
	}
}

// refersToAPIObject reports whether the kubelet needs the API to mount a volume.
func refersToAPIObject(source corev1.VolumeSource) bool {
	var secret *corev1.LocalObjectReference
	switch {
	case source.Secret != nil, source.ConfigMap != nil, source.PersistentVolumeClaim != nil, source.CSI != nil,
		source.Ephemeral != nil, source.Glusterfs != nil, source.AzureFile != nil:
		return true
	case source.Projected != nil:
		return slices.ContainsFunc(source.Projected.Sources, func(p corev1.VolumeProjection) bool { return p.DownwardAPI == nil })
	case source.CephFS != nil:
		secret = source.CephFS.SecretRef
	case source.Cinder != nil:
		secret = source.Cinder.SecretRef
	case source.FlexVolume != nil:
		secret = source.FlexVolume.SecretRef
	case source.ISCSI != nil:
		secret = source.ISCSI.SecretRef
	case source.RBD != nil:
		secret = source.RBD.SecretRef
	case source.ScaleIO != nil:
		secret = source.ScaleIO.SecretRef
	case source.StorageOS != nil:
		secret = source.StorageOS.SecretRef
	}
	return secret != nil && secret.Name != ""
}

func (v *validator) validateContainer(path *field.Path, c *corev1.Container) {
	v.validateUniqueName(path, c.Name, &v.containers)
	v.forbidIf(path.Child("image"), c.Image == "" || strings.ContainsAny(c.Image, " \t\r\n\"'"),
		fmt.Sprintf("must be non-empty and must not contain white space or quotes, got %q", c.Image))
	requireOneOf(v, path.Child("imagePullPolicy"), c.ImagePullPolicy, "Always", "IfNotPresent", "Never")
	v.forbidIf(path.Child("envFrom"), len(c.EnvFrom) > 0, noAPIObjects)
	for i, env := range c.Env {
		from := env.ValueFrom
		v.forbidIf(path.Child("env").Index(i).Child("name"), env.Name == "", "must not be empty")
		v.forbidIf(path.Child("env").Index(i), from != nil && (from.SecretKeyRef != nil || from.ConfigMapKeyRef != nil), noAPIObjects)
	}
	mounted := map[string]bool{}
	for i, mount := range c.VolumeMounts {
		itemPath := path.Child("volumeMounts").Index(i)
		if !slices.Contains(v.volumes, mount.Name) {
			v.errs = append(v.errs, field.NotFound(itemPath.Child("name"), mount.Name))
		}
		v.forbidIf(itemPath.Child("mountPath"), mount.MountPath == "" || mounted[mount.MountPath],
			fmt.Sprintf("must be non-empty and unique, got %q", mount.MountPath))
		mounted[mount.MountPath] = true
	}
	for i, port := range c.Ports {
		itemPath := path.Child("ports").Index(i)
		v.addInvalid(itemPath.Child("containerPort"), port.ContainerPort, validation.IsValidPortNum(int(port.ContainerPort)))
		requireOneOf(v, itemPath.Child("protocol"), port.Protocol, "TCP", "UDP", "SCTP")
		v.forbidIf(itemPath.Child("hostPort"), v.pod.Spec.HostNetwork && port.HostPort != port.ContainerPort,
			fmt.Sprintf("must equal containerPort %d if hostNetwork is true, got %d", port.ContainerPort, port.HostPort))
		if port.Name != "" {
			v.addInvalid(itemPath.Child("name"), port.Name, validation.IsValidPortName(port.Name))
		}
	}
	for name, request := range c.Resources.Requests {
		limit, limited := c.Resources.Limits[name]
		v.forbidIf(path.Child("resources", "requests").Key(string(name)), request.Sign() < 0 || limited && request.Cmp(limit) > 0,
			"must be between 0 and the limit, got "+request.String())
	}
	for _, probe := range listProbes(c) {
		handlers := []bool{probe.Exec != nil, probe.HTTPGet != nil, probe.TCPSocket != nil, probe.GRPC != nil}
		handlers = slices.DeleteFunc(handlers, func(set bool) bool { return !set })
		v.forbidIf(path, len(handlers) != 1, fmt.Sprintf("a probe must have exactly one handler, got %d", len(handlers)))
		if probe.HTTPGet != nil {
			requireOneOf(v, path.Child("httpGet", "scheme"), probe.HTTPGet.Scheme, "HTTP", "HTTPS")
		}
	}
}

func (v *validator) validateUniqueName(path *field.Path, name string, seen *[]string) {
	v.addInvalid(path.Child("name"), name, validation.IsDNS1123Label(name))
	if slices.Contains(*seen, name) {
		v.errs = append(v.errs, field.Duplicate(path.Child("name"), name))
	}
	*seen = append(*seen, name)
}

func (v *validator) addInvalid(path *field.Path, value any, messages []string) {
	for _, message := range messages {
		v.errs = append(v.errs, field.Invalid(path, value, message))
	}
}

func (v *validator) forbidIf(path *field.Path, condition bool, detail string) {
	if condition {
		v.errs = append(v.errs, field.Forbidden(path, detail))
	}
}

func requireOneOf[T ~string](v *validator, path *field.Path, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		v.errs = append(v.errs, field.NotSupported(path, value, allowed))
	}
}
