package kubeadm

// This file holds the strings that are stored in journals and on nodes. A run that an earlier release started must
// remain resumable, so they must not change. The same applies to the JSON tags of nodePlan, the values of [Pods] and
// the reasons. docs/formats.md describes the formats.

// Step names, without the prefixes for hop, slot and node. Those that end in a space are followed by a release or by
// node names.
const (
	preflightStepName        = "preflight for "
	hopPreflightStepName     = "check the cluster before "
	checkAheadStepName       = "check the manifests and images in advance"
	orderStepName            = "order the control-plane nodes"
	renderStepName           = "render the manifests"
	pullStepName             = "pull the images"
	lockStepName             = "lock the cluster"
	snapshotStepName         = "snapshot etcd"
	swapStepName             = "swap "
	commitPatchStepName      = "keep the patch"
	checkEtcdStepName        = "check etcd's members"
	renewStepName            = "renew the certificates"
	finishStepName           = "finish with kubeadm"
	deregisterStepName       = "take out of service"
	registerStepName         = "put back in service"
	checkNodesStepName       = "check the nodes before "
	batchStepName            = "upgrade "
	configureKubeletStepName = "configure the kubelet"
	installKubeletStepName   = "install the kubelet"
	waitStaticPodsStepName   = "wait for the static pods"
	gateStepName             = "gate after "
	windowStepName           = "wait for the maintenance window"
	checkMachinesStepName    = "check the machines"
	workersStepName          = "workers"
	commitStepName           = "commit the visit"
	checkDrainsStepName      = "check the drains"
	noRotationStepName       = "check that no rotation is in progress"
	patchStepName            = "patch the node"
	rebootStepName           = "start the reboot"
	awaitReturnStepName      = "wait for the node"
	renderChangeStepName     = "render the manifests of configuration "
	uploadStepName           = "update kubeadm-config"
	checkPKIStepName         = "check the certificates and CAs"
	rescueStepName           = "replace the expired certificates of "
	handshakeStepName        = "verify the new certificates"
	leasesStepName           = "wait for the controllers' leases"
	guardStepName            = "check the quorum"
	verifyStepName           = "verify the control plane"
	restartStepName          = "restart "
	undoRestartStepName      = "after a rollback, restart "
	restartKubeletStepName   = "restart the kubelet"
)

// Prefixes of step names.
const (
	etcdPatchPrefix      = "etcd patch"
	controlPlanePrefix   = "control plane"
	skippedKubeletPrefix = "skipped kubelet"
	renewPassName        = "renewal"
	reconfigurePassName  = "reconfiguration"
	rebootPassName       = "reboot"
)

// Action IDs.
const (
	orderAction             = "order"
	renderAction            = "render"
	renewAction             = "renew"
	rejectConnectionsAction = "refuse connections"
	acceptConnectionsAction = "admit connections"
	recordRevisionAction    = "record etcd revision"
	commitPatchAction       = "keep"
	finishAction            = "finish"
	restoreSocketAction     = "restore socket"
	deregisterAction        = "take out"
	registerAction          = "put back"
	configureKubeletAction  = "configure"
	installKubeletAction    = "install"
	undoRegisterAction      = "deregister again"
	commitAction            = "commit"
	patchAction             = "patch"
	baselineAction          = "record baseline"
	markAction              = "mark"
	unmarkAction            = "unmark"
	stopAPIServerAction     = "stop apiserver"
	startKubeletAction      = "start kubelet"
	rebootAction            = "reboot"
	uploadAction            = "upload"
	restoreConfigAction     = "restore"
	armAction               = "arm"
	restartKubeletAction    = "restart"
	// deleteSnapshotAction is followed by the ID of the expired run.
	deleteSnapshotAction = "delete expired "
)

// Memo keys.
const (
	// orderKey holds the names of the control-plane nodes in upgrade order, separated by spaces.
	orderKey = "nodes"
	// nodePlanKey holds a nodePlan as JSON.
	nodePlanKey = "work"
	// issuedAtKey holds the node's Unix time at the certificate renewal. Older journals lack it.
	issuedAtKey = "issuedAt"
	// revisionKey and clusterIDKey hold the etcd member's revision and cluster ID from before its restart.
	revisionKey  = "revision"
	clusterIDKey = "cluster"
	// socketKey holds the CRI socket annotation that a worker's Node had before kubeadm ran.
	socketKey = "socket"
	// startTimeKey holds the Unix time in milliseconds at which the kubelet's process had started, before its restart.
	startTimeKey = "startTime"
	// bootIDKey holds the boot ID before a reboot. The memo's other keys are those of listDaemonSetContainers.
	bootIDKey = "bootID"
	// changeKey holds a configChange as JSON.
	changeKey = "change"
)

// Names of a reversible upgrade and its revert. Package podflags has the annotations of the manifests.
const (
	// reversibleSuffix follows the release in the name of the preflight.
	reversibleSuffix = ", reversible"

	revertPassName            = "revert"
	revertPreflightStepName   = "preflight for the revert"
	revertRecheckStepName     = "check the versions under the lock"
	prepareRevertStepName     = "check the old images"
	revertUnreadyStepName     = "revert an unready apiserver"
	revertServerStepName      = "revert the apiserver"
	revertControllersStepName = "revert the controller-manager and scheduler"

	keepChangesAction = "keep changes"
)

// Names in a run directory.
const (
	snapshotFile = "etcd.db"
	// expiryFile holds the time after which a later run deletes this run's snapshots.
	expiryFile        = "expires"
	upgradeConfigFile = "upgrade.json"
	patchesDirectory  = "patches"
	// renderedDirectory holds the target manifests as POD.yaml, initConfigFile and kubeletPatchFile.
	renderedDirectory = "rendered"
	// initConfigFile is the kubeadm configuration from which the manifests were rendered.
	initConfigFile = "kubeadm.yaml"
	// previousConfigFile, in renderedDirectory, is the ClusterConfiguration from before a reconfiguration.
	previousConfigFile = "previous-cluster-configuration.yaml"
	// The kept edits of the kubelet and CoreDNS are passed to kubeadm as patches, so that it writes each object once.
	kubeletPatchFile = "kubeletconfiguration+merge.json"
	coreDNSPatchFile = "corednsdeployment+json.json"
)

// Other names on a node.
const (
	// finishedFilePrefix, followed by the release, names a file in the state directory that holds the kubeadm verb
	// with which the node's upgrade finished.
	finishedFilePrefix = "finished-"
	// keptEditsFile is outside the state directory, so that callers with different state directories share it.
	keptEditsFile = "/etc/kubernetes/quorate-kept-edits.json"
	// tmpfilesRuleFormat is the name of a run's systemd-tmpfiles configuration. The argument is the run ID.
	tmpfilesRuleFormat = "quorate-%s.conf"
	// rebootMarkerPrefix, followed by the run ID, names a file that exists from the request of a reboot until the boot.
	rebootMarkerPrefix = "/run/quorate-reboot-"
	// firewallTable is the family and name of the nftables table that exists during a swap.
	firewallTable = "inet quorate"
)
