package kubeutil

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"
)

// FindEmbeddedEtcdMember returns the name of the etcd member that k3s or RKE2 removes when node is deleted, or "".
func FindEmbeddedEtcdMember(node *corev1.Node) string {
	if node == nil || node.DeletionTimestamp != nil {
		return ""
	}
	return cmp.Or(node.Annotations["etcd.k3s.cattle.io/node-name"], node.Annotations["etcd.rke2.cattle.io/node-name"])
}
