package manifests

import (
	"cmp"
	"context"
	"time"

	"github.com/quorate-go/quorate/upgrade/host"
)

// Node is a machine with a kubelet. The zero value is the local machine, with the default paths of kubeadm and containerd.
type Node struct {
	// Host provides access to the machine. The default is [host.Local].
	Host host.Host
	// ManifestDir is the kubelet's staticPodPath. The default is /etc/kubernetes/manifests.
	ManifestDir string
	// RuntimeEndpoint is the CRI socket. The default is unix:///run/containerd/containerd.sock.
	RuntimeEndpoint string
	// RestartKubelet is called if the kubelet does not react to a changed manifest. If it is nil, the swap fails instead.
	// Set it for control-plane pods: a kubelet that has not reached an apiserver since its own start replaces no static pod.
	RestartKubelet func(ctx context.Context) error
	// KubeletPatience is the timeout for the kubelet to react to a changed manifest. The default is 30 seconds, which
	// covers a kubelet that misses the file event and relies on its periodic rescan.
	KubeletPatience time.Duration
}

func (n Node) withDefaults() Node {
	if n.Host == nil {
		n.Host = host.Local()
	}
	n.ManifestDir = cmp.Or(n.ManifestDir, "/etc/kubernetes/manifests")
	n.RuntimeEndpoint = cmp.Or(n.RuntimeEndpoint, "unix:///run/containerd/containerd.sock")
	n.KubeletPatience = cmp.Or(n.KubeletPatience, 30*time.Second)
	return n
}
