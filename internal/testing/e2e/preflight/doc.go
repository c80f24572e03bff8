// Package preflight compares the upgrade checks of package diagnose with what
// the target's kubeadm, kubelet, kube-apiserver and etcd do.
package preflight
