package kubeadm

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// etcdStorage holds the node's paths of a member's data. A path that is not in a hostPath volume is empty.
type etcdStorage struct {
	dataDirectory, walDirectory string
	// configFile is set if etcd reads a file, which overrides its flags.
	configFile string
}

func locateEtcdStorage(m manifests.Manifest) etcdStorage {
	pod := m.Pod()
	container, flags := podflags.FindContainer(pod, etcd), podflags.Parse(pod, etcd)
	getSetting := func(flag string) string {
		variable := "ETCD_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
		index := slices.IndexFunc(container.Env, func(v corev1.EnvVar) bool { return v.Name == variable })
		if flags[flag] == "" && index >= 0 {
			return container.Env[index].Value
		}
		return flags[flag]
	}
	data := getSetting("data-dir")
	return etcdStorage{
		dataDirectory: resolveHostPath(pod, container, data),
		walDirectory:  resolveHostPath(pod, container, cmp.Or(getSetting("wal-dir"), path.Join(data, "member/wal"))),
		configFile:    getSetting("config-file"),
	}
}

// resolveHostPath returns the node's path for a path in the container, through the innermost mount.
func resolveHostPath(pod *corev1.Pod, container corev1.Container, containerPath string) (hostPath string) {
	longest := -1
	for _, mount := range container.VolumeMounts {
		mountPath := path.Clean(mount.MountPath)
		rest, ok := strings.CutPrefix(path.Clean(containerPath)+"/", strings.TrimSuffix(mountPath, "/")+"/")
		if !ok || len(mountPath) <= longest {
			continue
		}
		longest, hostPath = len(mountPath), ""
		for _, volume := range pod.Spec.Volumes {
			if volume.Name == mount.Name && volume.HostPath != nil {
				hostPath = path.Join(volume.HostPath.Path, mount.SubPath, rest)
			}
		}
	}
	return hostPath
}

// checkEtcdStorage rejects a manifest with which the member would start with different data, whatever the cause.
func checkEtcdStorage(current, target manifests.Manifest) error {
	from, to := locateEtcdStorage(current), locateEtcdStorage(target)
	var problem string
	switch {
	case from.dataDirectory != to.dataDirectory:
		problem = fmt.Sprintf("the data directory on the node is %q, and would become %q", from.dataDirectory, to.dataDirectory)
	case from.walDirectory != to.walDirectory:
		problem = fmt.Sprintf("the WAL directory on the node is %q, and would become %q", from.walDirectory, to.walDirectory)
	case from.configFile != to.configFile:
		problem = fmt.Sprintf("--config-file is %q, and would become %q", from.configFile, to.configFile)
	case from.configFile != "" || from.dataDirectory == "":
		// The manifest does not show which mount holds the data, so every mount must keep its host path.
		container := podflags.FindContainer(current.Pod(), etcd)
		for _, mount := range container.VolumeMounts {
			before := resolveHostPath(current.Pod(), container, mount.MountPath)
			if after := resolveHostPath(target.Pod(), podflags.FindContainer(target.Pod(), etcd), mount.MountPath); before != after {
				problem = fmt.Sprintf("the data may be under %s, which is %q on the node and would become %q", mount.MountPath,
					before, after)
			}
		}
	}
	if problem == "" {
		return nil
	}
	return upgrade.Invalidf(ReasonEtcdDataChanged, "%s", problem).On(etcd).
		WithHint("keep the edits that set etcd's data directory, or set etcd.local.dataDir in kubeadm-config to the directory in use")
}
