package manifests

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/upgrade/host"
)

// hostPathModes has the file type that each hostPath type requires.
var hostPathModes = map[corev1.HostPathType]fs.FileMode{
	corev1.HostPathDirectory: fs.ModeDir, corev1.HostPathDirectoryOrCreate: fs.ModeDir,
	corev1.HostPathFile: 0, corev1.HostPathFileOrCreate: 0,
	corev1.HostPathSocket:  fs.ModeSocket,
	corev1.HostPathCharDev: fs.ModeDevice | fs.ModeCharDevice, corev1.HostPathBlockDev: fs.ModeDevice,
}

// checkHostPaths rejects a mounted hostPath volume that would fail the kubelet's type check. pod is defaulted.
func checkHostPaths(ctx context.Context, h host.Host, pod *corev1.Pod) error {
	for _, volume := range pod.Spec.Volumes {
		if volume.HostPath == nil || len(findMounts(pod, volume.Name)) == 0 {
			continue
		}
		hostPath, hostPathType := volume.HostPath.Path, *volume.HostPath.Type
		expected, typed := hostPathModes[hostPathType]
		if !typed {
			continue
		}
		file, err := h.Stat(ctx, hostPath)
		if errors.Is(err, fs.ErrNotExist) && hostPathType == corev1.HostPathFileOrCreate {
			_, err = h.Stat(ctx, path.Dir(hostPath)) // The kubelet creates the file, but not its directory.
		}
		switch {
		case errors.Is(err, fs.ErrNotExist) && hostPathType == corev1.HostPathDirectoryOrCreate:
		case err != nil && !host.Answered(err):
			return err
		case err != nil:
			return newStartupRejectedError(pod.Name, "the kubelet cannot mount volume %s of hostPath type %s: %w",
				volume.Name, hostPathType, err)
		case file.Mode.Type() != expected:
			return newStartupRejectedError(pod.Name, "the kubelet cannot mount volume %s of hostPath type %s: %s has mode %s",
				volume.Name, hostPathType, hostPath, file.Mode)
		}
	}
	return nil
}

// findMounts returns a volume's mounts by the name of the container.
func findMounts(pod *corev1.Pod, volume string) map[string]corev1.VolumeMount {
	mounts := map[string]corev1.VolumeMount{}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, mount := range c.VolumeMounts {
			if mount.Name == volume {
				mounts[c.Name] = mount
			}
		}
	}
	return mounts
}

// buildTrialMounts returns the container's mounts, read-only and with existing
// sources only, because a runtime creates a missing source. unavailable lists the
// mount paths in which the real pod may find files that the trial does not.
func buildTrialMounts(
	ctx context.Context, h host.Host, pod *corev1.Pod, spec corev1.Container, line commandLine, current []*cri.Mount,
) (mounts []*cri.Mount, unavailable []string, err error) {
	for _, mount := range spec.VolumeMounts {
		// Parse has verified that the volume exists.
		volume := pod.Spec.Volumes[slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
		mountPath, source := path.Join("/", mount.MountPath), ""
		fromKubelet := volume.HostPath == nil || mount.SubPathExpr != ""
		if fromKubelet || hasOtherWriter(pod, spec.Name, mount.Name) || line.overlapsEtcdData(mountPath) {
			unavailable = append(unavailable, mountPath)
		}
		switch index := slices.IndexFunc(current, func(m *cri.Mount) bool { return path.Clean(m.GetContainerPath()) == mountPath }); {
		case line.overlapsEtcdData(mountPath), fromKubelet && index < 0:
			continue
		case fromKubelet:
			source = current[index].GetHostPath()
		default:
			source = path.Join(volume.HostPath.Path, mount.SubPath)
		}
		switch _, err := h.Stat(ctx, source); {
		case errors.Is(err, fs.ErrNotExist) && !fromKubelet && *volume.HostPath.Type == corev1.HostPathFileOrCreate:
			source = "/dev/null"
		case errors.Is(err, fs.ErrNotExist):
			continue
		case err != nil:
			return nil, nil, err
		}
		mounts = append(mounts, &cri.Mount{ContainerPath: mountPath, HostPath: source, Readonly: true})
	}
	return mounts, unavailable, nil
}

func hasOtherWriter(pod *corev1.Pod, container, volume string) bool {
	for name, mount := range findMounts(pod, volume) {
		if name != container && !mount.ReadOnly {
			return true
		}
	}
	return false
}

// overlapsEtcdData reports whether a mount may hold any of etcd's data.
func (c commandLine) overlapsEtcdData(mountPath string) bool {
	if c.binaryName() != "etcd" {
		return false
	}
	if !path.IsAbs(c.findEtcdSetting("data-dir")) || c.findEtcdSetting("config-file") != "" {
		return true // It may be in any mount.
	}
	return slices.ContainsFunc([]string{c.findEtcdSetting("data-dir"), c.findEtcdSetting("wal-dir")}, func(directory string) bool {
		return directory != "" && (containsPath(mountPath, directory) || containsPath(directory, mountPath))
	})
}
