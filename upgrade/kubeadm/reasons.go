package kubeadm

import (
	"github.com/quorate-go/quorate/upgrade"
)

// Reasons of the errors and events of this package.
const (
	// ReasonKubeadmFailed means that kubeadm could not be run or exited with an error. The message ends with its output.
	ReasonKubeadmFailed upgrade.Reason = "KubeadmFailed"
	// ReasonNotControlPlane means that the machine is not a kubeadm control-plane node. Run as root on such a node.
	ReasonNotControlPlane upgrade.Reason = "NotControlPlane"
	// ReasonLocalEdit means that a manifest, an add-on or the kubelet's configuration has a setting that kubeadm would
	// not write. Move it into kubeadm's configuration, keep it, or discard it by name.
	ReasonLocalEdit upgrade.Reason = "LocalEdit"
	// ReasonEtcdDataChanged means that the new etcd would start, or has started, with different data than the old one.
	// Keep the edits that set its data directory, or correct etcd.local.dataDir.
	ReasonEtcdDataChanged upgrade.Reason = "EtcdDataChanged"
	// ReasonDiskLow means that a file system has too little free space for the snapshot or for etcd's restart.
	// Free disk space.
	ReasonDiskLow upgrade.Reason = "DiskLow"
	// ReasonWrongVersion means that a process reports a version that does not match its image tag. Replace the image.
	ReasonWrongVersion upgrade.Reason = "WrongVersionRunning"
	// ReasonKeyMismatch means that a CA or a renewed certificate does not match its private key.
	// Restore the file that the error names.
	ReasonKeyMismatch upgrade.Reason = "CertificateKeyMismatch"
	// ReasonHookFailed means that a hook of a rollout returned an error. Fix the cause and run again.
	ReasonHookFailed upgrade.Reason = "RolloutHookFailed"
	// ReasonGateShut means that the script of a rollout's gate exits with an error, so the gate is closed.
	// The rollout continues when the script succeeds.
	ReasonGateShut upgrade.Reason = "RolloutGateShut"
	// ReasonFirewallFailed means that nft could not add the rule that rejects new connections before an apiserver stops.
	// The upgrade continues, but those connections can fail. Install nftables.
	ReasonFirewallFailed upgrade.Reason = "FirewallFailed"
	// ReasonWrongInventory means that the listed machines do not match the cluster's nodes or their roles.
	// Correct the list or the kubeconfig.
	ReasonWrongInventory upgrade.Reason = "WrongInventory"
	// ReasonNodeNotReturned means that a node has not rebooted, or is not healthy after its reboot. The run keeps the
	// cluster lock. Repair or reboot the machine and run again, or abort the run.
	ReasonNodeNotReturned upgrade.Reason = "NodeNotReturned"
	// ReasonCannotSign means that a certificate cannot be renewed, because its CA's key is absent, its CA has expired or
	// differs between the nodes, or the nodes' clocks differ. Fix what the error names.
	ReasonCannotSign upgrade.Reason = "CannotSignCertificate"
	// ReasonWindowClosed means that the maintenance window is closed. The run continues when it opens.
	ReasonWindowClosed upgrade.Reason = "MaintenanceWindowClosed"
	// ReasonPeerDown means that another node is unhealthy, so the rollout does not disrupt the next one.
	// Restore the unhealthy node.
	ReasonPeerDown upgrade.Reason = "RolloutPeerDown"
	// ReasonHasQuorum means that etcd has a quorum, so a restore would discard writes that are not lost.
	// To do that on purpose, set Restore.RollBack. To add the missing nodes, use Restore.Rejoin.
	ReasonHasQuorum upgrade.Reason = "EtcdHasQuorum"
	// ReasonSourceUnusable means that the source of a restore is missing, or does not fit the nodes' etcd version or
	// encryption keys. Follow the hint, or choose another source.
	ReasonSourceUnusable upgrade.Reason = "RestoreSourceUnusable"
)
