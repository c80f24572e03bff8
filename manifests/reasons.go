package manifests

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package.
const (
	// ReasonManifestInvalid means that the kubelet would reject a manifest and stop its pod. Correct the named field.
	ReasonManifestInvalid upgrade.Reason = "ManifestInvalid"
	// ReasonManifestShadowed means that two files define the same pod, so the kubelet alternates between them.
	// Move one out of the manifest directory.
	ReasonManifestShadowed upgrade.Reason = "ManifestShadowed"
	// ReasonExplicitUID means that a manifest sets metadata.uid, so changed flags would not restart the pod.
	// Remove the field.
	ReasonExplicitUID upgrade.Reason = "ManifestHasUID"
	// ReasonManifestMissing means that no file in the manifest directory defines the pod. Check the name and the directory.
	ReasonManifestMissing upgrade.Reason = "ManifestMissing"
	// ReasonNoHealthCheck means that a pod has no probe, so a swap cannot verify it. Add one, or set Replacement.Check.
	ReasonNoHealthCheck upgrade.Reason = "NoHealthCheck"
	// ReasonBackupDamaged means that a swap's backup of a manifest is missing or corrupt. Restore the file.
	ReasonBackupDamaged upgrade.Reason = "ManifestBackupDamaged"
	// ReasonWriteFailed means that a manifest or its backup could not be written. Check the free space and the permissions.
	ReasonWriteFailed upgrade.Reason = "ManifestWriteFailed"
	// ReasonRuntimeUnreachable means that a call to the container runtime failed. Check the service and its socket.
	ReasonRuntimeUnreachable upgrade.Reason = "RuntimeUnreachable"
	// ReasonImageMissing means that an image is not on the node and cannot be pulled.
	// Import it, or fix the node's access to the registry.
	ReasonImageMissing upgrade.Reason = "ImageMissing"
	// ReasonStartupRejected means that a new manifest's binary rejects a setting, or that a hostPath cannot be mounted.
	// Correct the setting that the error names.
	ReasonStartupRejected upgrade.Reason = "StartupRejected"
	// ReasonStartupUnchecked means that the container of a startup check did not run to completion.
	// If this persists, read the container runtime's log.
	ReasonStartupUnchecked upgrade.Reason = "StartupUnchecked"
	// ReasonPodStopping means that a static pod's old revision is still terminating. No action is needed.
	ReasonPodStopping upgrade.Reason = "PodStopping"
	// ReasonPodStarting means that a static pod's new process is not healthy yet. If this persists, read its log.
	ReasonPodStarting upgrade.Reason = "PodStarting"
	// ReasonCrashLoop means that a static pod's process keeps exiting. The error contains the last lines of its log.
	ReasonCrashLoop upgrade.Reason = "CrashLoop"
	// ReasonKubeletStuck means that the kubelet does not react to a changed manifest. Restart it, or set Node.RestartKubelet.
	ReasonKubeletStuck upgrade.Reason = "KubeletStuck"
	// ReasonMirrorPending means that a mirror pod does not have the expected revision, or is not Ready.
	// If this persists, check the kubelet.
	ReasonMirrorPending upgrade.Reason = "MirrorPending"
)
