package rotate

import (
	"context"
	"strings"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const kubernetesDir = "/etc/kubernetes"

// The names of kubeadm's static pods.
const (
	apiServer         = "kube-apiserver"
	controllerManager = "kube-controller-manager"
	scheduler         = "kube-scheduler"
	etcd              = "etcd"
)

// node is one observation of a control-plane machine's files.
type node struct {
	kubeadm.Machine
	certificatesDir string
	// address is the host and port of the node's own apiserver.
	address string
	// flags holds the flags of each static pod that the node has.
	flags map[string]skew.Flags
}

// observeNode ignores an error in etcd's client certificate, so that a run can repair a pair that it has half replaced.
func observeNode(ctx context.Context, m kubeadm.Machine) (node, error) {
	observed, err := kubeadm.ObserveControlPlane(ctx, m)
	if observed.Client == nil {
		return node{}, err
	}
	n := node{m, observed.CertificatesDir, strings.TrimPrefix(observed.Config.Host, "https://"), map[string]skew.Flags{}}
	for _, pod := range []string{apiServer, controllerManager, scheduler, etcd} {
		if file, err := observed.Manifests.Find(pod); err == nil {
			n.flags[pod] = podflags.Parse(file.Manifest.Pod(), pod)
		}
	}
	return n, nil
}
