package k3s

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package.
const (
	// ReasonWrongBinary means that a binary has an unexpected checksum, architecture or version.
	// Provide the correct file.
	ReasonWrongBinary upgrade.Reason = "K3sWrongBinary"
	// ReasonServerNotServing means that a server is not ready at its own address, or runs an unexpected version.
	// Check the log of its service.
	ReasonServerNotServing upgrade.Reason = "K3sServerNotServing"
	// ReasonServerUnlisted means that a control-plane Node, an apiserver or an etcd member is missing from Upgrade.Servers.
	// Add it there, or remove it from the cluster.
	ReasonServerUnlisted upgrade.Reason = "K3sServerUnlisted"
	// ReasonTrustChanged means that a server restarted with different CAs or service account keys.
	// Load the previous files with k3s certificate rotate-ca, and restart it.
	ReasonTrustChanged upgrade.Reason = "K3sTrustChanged"
	// ReasonHookFailed means that the restart of a service, or the hook Upgrade.Install, failed.
	// Check its error and the log of the service.
	ReasonHookFailed upgrade.Reason = "K3sHookFailed"
	// ReasonWrongDatastore means that the cluster does not write to the datastore that is given or configured.
	// Correct Upgrade.Datastore or the server's configuration.
	ReasonWrongDatastore upgrade.Reason = "K3sWrongDatastore"
	// ReasonBootstrapConflict means that a server's file is newer than its copy in the bootstrap data, so the server
	// would not start again. Move the file away, and restart the server.
	ReasonBootstrapConflict upgrade.Reason = "K3sBootstrapConflict"
	// ReasonRotationPending means that a server's next start replaces its CAs or keys with those in the bootstrap data.
	// Restart every machine at its current version first.
	ReasonRotationPending upgrade.Reason = "K3sRotationPending"
	// ReasonDataDirUnusable means that a data directory is too full for the new release, or is mounted with noexec.
	// Free disk space, or remount it.
	ReasonDataDirUnusable upgrade.Reason = "K3sDataDirUnusable"
	// ReasonPodNotStarted means that a pod in kube-system, or a static pod of RKE2, has not started after a restart.
	// Make the release's images available.
	ReasonPodNotStarted upgrade.Reason = "K3sPodNotStarted"
	// ReasonLocked means that another run holds the cluster lock. Let that run finish, or resume it.
	// Call [BreakLock] only if it can never be resumed.
	ReasonLocked upgrade.Reason = "K3sLocked"
)
