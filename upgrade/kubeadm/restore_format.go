package kubeadm

// This file holds the strings that a restore stores in journals, in backups and on nodes. They must not change.

// The format of a bundle. Every other entry is a file of the node, with its path relative to the root directory.
const (
	bundleVersion            = 1
	bundleHeaderEntry        = "quorate/bundle.json"
	bundleConfigurationEntry = "quorate/ClusterConfiguration.yaml"
)

// Step names of a restore. Those that end in a space are followed by the source or by a node's name.
const (
	inspectNodesStepName      = "inspect the nodes to "
	exportStepName            = "export the snapshot"
	verifySourceStepName      = "verify the snapshot"
	rebuildStepName           = "rebuild the wiped nodes"
	stopControlPlaneStepName  = "stop the control plane"
	readSurvivorsStepName     = "read the surviving members"
	deregisterFencedStepName  = "deregister the fenced nodes"
	registerNodeStepName      = "register with the load balancer"
	restoreEtcdStepName       = "restore etcd"
	forgetUpgradeStepName     = "forget the upgrade"
	expireLeadersStepName     = "release the leader leases"
	keepDataStepName          = "keep the old data"
	joinStepName              = "join etcd"
	startAPIServerStepName    = "start the apiserver"
	startControllersStepName  = "start the controllers"
	restartKubeletsStepName   = "restart the kubelets"
	markControlPlanesStepName = "label the control-plane nodes"
	verifyClusterStepName     = "verify the cluster"
)

// Action IDs of a restore.
const (
	// recordAction only saves its memo.
	recordAction       = "record"
	applyAction        = "apply"
	revertAction       = "revert"
	removeCopiesAction = "remove copies"
)

// recordKey is the memo key of a restore's records. Its value is JSON.
const recordKey = "record"

// Names that a restore uses on a node.
const (
	// stoppedDirectory, in the manifest directory, holds the manifests of the stopped pods. The kubelet ignores it.
	stoppedDirectory = ".quorate-stopped"
	// recoveryPod, with a random suffix, is the static pod that runs a surviving member on a copy of its data.
	recoveryPod = "quorate-recovery"
	// workDirectory, in the run directory, holds that copy and the snapshot. It is removed when the run ends.
	workDirectory = "restore"
	// revisionFile, in workDirectory, holds the revision of a surviving member.
	revisionFile = "revision"
	// replacedDirectory, in the run directory, keeps the manifests that a return to an older release has replaced.
	replacedDirectory = "replaced"
	// memberDirectory holds a member's data in its data directory. It is kept with oldMemberSuffix and the run ID.
	memberDirectory = "member"
	oldMemberSuffix = ".before-"
)
