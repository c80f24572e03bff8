package kubeadm

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/skew"
)

// caDirectories are mounted by kubeadm if they exist on the node, each as a volume named after its path.
var caDirectories = []string{
	"/etc/ca-certificates", "/etc/pki/ca-trust", "/etc/pki/tls/certs", "/usr/share/ca-certificates", "/usr/local/share/ca-certificates",
}

// renamedEtcdFlags maps the flags that kubeadm sets for etcd 3.5 to their equivalents in later versions.
var renamedEtcdFlags = map[string]string{
	"--experimental-initial-corrupt-check=true":        "--feature-gates=InitialCorruptCheck=true",
	"--experimental-watch-progress-notify-interval=5s": "--watch-progress-notify-interval=5s",
}

// isGeneratedByKubeadm reports whether a difference comes from kubeadm itself: from an earlier release,
// from its join, or from the node's file system. It covers the manifests of 1.33 and later.
// release is the version for which kubeadm wrote the current manifest, or zero.
// TestManifestComparison_UntouchedManifests checks it against manifests that the real kubeadm binaries rendered.
func isGeneratedByKubeadm(e edit, current settings, release skew.Version) bool {
	switch e.name() {
	case etcd + ":--initial-cluster", etcd + ":--initial-cluster-state":
		return true // Written by join, and ignored by a member that has data.
	case controllerManager + ":" + volumePrefix + "flexvolume-dir":
		return e.configured == nil && release.Minor < 36
	}
	if e.setting == portPrefix+"probe-port" {
		return e.current == nil // Added in 1.34.
	}
	if strings.HasPrefix(e.setting, volumePrefix) && (e.current == nil || e.configured == nil) {
		return (e.component == apiServer || e.component == controllerManager) && (isCAVolume(e.current) || isCAVolume(e.configured))
	}
	if !strings.HasPrefix(e.setting, flagPrefix) {
		return false
	}
	currentFlags, configuredFlags := formatFlags(e.current), formatFlags(e.configured)
	for oldFlag, newFlag := range renamedEtcdFlags {
		isDropped := e.configured == nil && slices.Equal(currentFlags, []string{oldFlag})
		isAdded := e.current == nil && slices.Equal(configuredFlags, []string{newFlag}) && current[getFlagName(oldFlag)] != nil
		if e.component == etcd && (isDropped || isAdded) {
			return true
		}
	}
	// Up to 1.34, kubeadm sorts the values of a repeated flag.
	return slices.Equal(currentFlags, slices.Sorted(slices.Values(configuredFlags)))
}

func isCAVolume(setting any) bool {
	volume := asObject(asObject(setting)["volume"])
	directory, _ := asObject(volume["hostPath"])["path"].(string)
	return slices.Contains(caDirectories, directory) && volume["name"] == strings.ReplaceAll(directory[1:], "/", "-")
}

func formatFlags(flags any) (texts []string) {
	for _, flag := range asList(flags) {
		texts = append(texts, fmt.Sprint(flag))
	}
	return texts
}
