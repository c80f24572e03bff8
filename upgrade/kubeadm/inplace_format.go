package kubeadm

// The step names of [Kubelet] that no other recipe has. They are stored in journals, and must not change.
const (
	kubeletPreflightStepName = "preflight for kubelet "
	kubeletLockStepName      = "lock the cluster for the kubelet"
	checkCordonStepName      = "check that the node is cordoned"
)
