package kubeadm_test

import (
	"fmt"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

func ExampleNode_Steps() {
	node := kubeadm.Node{Options: kubeadm.Options{To: skew.Version{Major: 1, Minor: 34, Patch: 3}, StateDir: "/var/lib/installer"}}
	for _, step := range node.Steps() {
		fmt.Println(step.Name())
	}
	// Output:
	// preflight for v1.34.3
	// render the manifests
	// pull the images
	// lock the cluster
	// snapshot etcd
	// swap etcd to its minimum patch
	// check etcd's members
	// renew the certificates
	// swap apiserver and etcd
	// swap controller-manager and scheduler
	// finish with kubeadm
}
