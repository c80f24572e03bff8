package workload

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package.
const (
	// ReasonNoCredentials means that a Secret of the cluster cannot be read.
	// Wait until it is created, or allow the controller to get it.
	ReasonNoCredentials upgrade.Reason = "WorkloadCredentialsMissing"
	// ReasonUnreachable means that a request to the cluster's API timed out or failed.
	// Check its load balancer, its apiservers and the kubeconfig.
	ReasonUnreachable upgrade.Reason = "WorkloadUnreachable"
	// ReasonNoEtcdPods means that the cluster has no kubeadm etcd pod. Connect to its etcd with etcdutil.New instead.
	ReasonNoEtcdPods upgrade.Reason = "WorkloadHasNoEtcdPods"
)
