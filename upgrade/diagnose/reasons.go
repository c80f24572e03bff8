package diagnose

import "github.com/quorate-go/quorate/upgrade"

// Reasons about machines.
const (
	// ReasonArtifactMissing means that a machine lacks an image or executable that a static pod,
	// the upgrade or its rollback requires. Pull or install it.
	ReasonArtifactMissing upgrade.Reason = "ArtifactMissing"
	// ReasonArtifactBroken means that a file is not executable, or that an image cannot run the
	// command in its manifest. Reinstall the file, or use another image.
	ReasonArtifactBroken upgrade.Reason = "ArtifactBroken"
	// ReasonMachineUnreachable means that the connection to a machine failed. Check its power and network.
	ReasonMachineUnreachable upgrade.Reason = "MachineUnreachable"
	// ReasonMachineForeign means that an unnamed machine is a node of another cluster, and was not checked.
	// Check the kubeconfig's context.
	ReasonMachineForeign upgrade.Reason = "MachineForeign"
	// ReasonKubeletDown means that the kubelet's health check failed. Restart the kubelet and read its log.
	ReasonKubeletDown upgrade.Reason = "KubeletDown"
	// ReasonStaticPodNotStarted means that the kubelet has not started a container for a manifest.
	// If this persists, restart the kubelet.
	ReasonStaticPodNotStarted upgrade.Reason = "StaticPodNotStarted"
	// ReasonStaticPodExited means that a static pod's container has exited. The message has the last lines of its log.
	ReasonStaticPodExited upgrade.Reason = "StaticPodExited"
)

// Reasons about the control plane.
const (
	// ReasonAPIServerDown means that an apiserver does not respond. Check its process, its kubelet and the datastore.
	ReasonAPIServerDown upgrade.Reason = "APIServerDown"
	// ReasonAPIServerNotReady means that an apiserver's /readyz fails. The message names the failed checks.
	ReasonAPIServerNotReady upgrade.Reason = "APIServerNotReady"
	// ReasonAPIUnavailable means that the server in the kubeconfig does not respond.
	// Check the apiservers and the load balancer.
	ReasonAPIUnavailable upgrade.Reason = "APIUnavailable"
	// ReasonNoLeader means that the leader Lease of the controller-manager or scheduler has not been
	// renewed for a minute. Read the component's logs.
	ReasonNoLeader upgrade.Reason = "ControllerWithoutLeader"
	// ReasonNoControlPlaneNode means that apiservers run as static pods, but no node has a control-plane label.
	// Label their nodes.
	ReasonNoControlPlaneNode upgrade.Reason = "NoControlPlaneNode"
	// ReasonSystemPodFailing means that a pod in kube-system cannot start or is crash-looping. Read its events and log.
	ReasonSystemPodFailing upgrade.Reason = "SystemPodFailing"
)

// Reasons about certificates and keys.
const (
	// ReasonCertificateExpired means that a certificate has expired or is not yet valid.
	// Check the clock, renew the certificate, and restart the processes that use it.
	ReasonCertificateExpired upgrade.Reason = "CertificateExpired"
	// ReasonCertificateExpiring means that a certificate expires within 30 days.
	// Renew it, and restart the processes that use it.
	ReasonCertificateExpiring upgrade.Reason = "CertificateExpiring"
	// ReasonCertificateUntrusted means that a certificate is not signed by the expected CA,
	// or lacks a required subject alternative name. Reissue it.
	ReasonCertificateUntrusted upgrade.Reason = "CertificateUntrusted"
	// ReasonCertificateUnreadable means that a certificate, key or kubeconfig is missing or cannot be parsed.
	// Restore the file.
	ReasonCertificateUnreadable upgrade.Reason = "CertificateUnreadable"
	// ReasonCertificateUnsuitable means that a certificate does not match its key, or lacks a required
	// extended key usage or subject. Reissue it.
	ReasonCertificateUnsuitable upgrade.Reason = "CertificateUnsuitable"
	// ReasonCertificateNotLoaded means that a process still uses the certificate from before a renewal.
	// Restart the process.
	ReasonCertificateNotLoaded upgrade.Reason = "CertificateNotLoaded"
	// ReasonCADiffers means that servers have different keys for the same CA.
	// Copy the cluster's CA to the server that differs, and reissue that server's certificates.
	ReasonCADiffers upgrade.Reason = "CADiffers"
	// ReasonSigningKeyDiffers means that servers have different service-account keys, and reject each
	// other's tokens. Copy the same keys to every server.
	ReasonSigningKeyDiffers upgrade.Reason = "SigningKeyDiffers"
	// ReasonCredentialsRejected means that an apiserver responds to the kubeconfig's credentials with
	// 401 Unauthorized. Generate a new kubeconfig.
	ReasonCredentialsRejected upgrade.Reason = "CredentialsRejected"
	// ReasonTokenStale means that no current service-account key verifies the token in a Secret.
	// Recreate the Secret, and restart the pods that use it.
	ReasonTokenStale upgrade.Reason = "TokenSecretStale"
)

// Reasons about upgrades, and about the observation itself.
const (
	// ReasonRemovedAPIRequested means that a client has requested an API that the target does not serve.
	// Find the client in the audit log.
	ReasonRemovedAPIRequested upgrade.Reason = "RemovedAPIRequested"
	// ReasonRemovedAPIStored means that objects are stored in an API version that the target cannot decode.
	// Export and delete them before the upgrade.
	ReasonRemovedAPIStored upgrade.Reason = "RemovedAPIStored"
	// ReasonUpgradeUncommitted means that a reversible upgrade is in progress, which prevents any other upgrade.
	// Commit it with an ordinary upgrade to the same minor version, or revert it.
	ReasonUpgradeUncommitted upgrade.Reason = "UpgradeUncommitted"
	// ReasonCgroupV1 means that a machine uses cgroup v1, on which the target's kubelet does not start.
	// Migrate it to cgroup v2, or set failCgroupV1: false in the kubelet-config ConfigMap.
	ReasonCgroupV1 upgrade.Reason = "CgroupV1"
	// ReasonRuntimeOutdated means that a container runtime lacks a CRI call that a later kubelet will require.
	// Upgrade the runtime.
	ReasonRuntimeOutdated upgrade.Reason = "RuntimeOutdated"
	// ReasonMasterSelector means that an object selects nodes only by the deprecated master label.
	// Select the control-plane label instead.
	ReasonMasterSelector upgrade.Reason = "MasterLabelSelected"
	// ReasonNotChecked means that a check was skipped because its input could not be read.
	// The message names the input and the error.
	ReasonNotChecked upgrade.Reason = "NotChecked"
)
