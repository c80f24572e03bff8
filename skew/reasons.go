package skew

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package.
const (
	// ReasonVersionUnreadable means that a string is not a Kubernetes or etcd version. Use the form v1.34.3 or 3.6.5.
	ReasonVersionUnreadable upgrade.Reason = "VersionUnreadable"
	// ReasonVersionUnknown means that a component's version could not be read, so its skew was not checked.
	// Make the component reachable.
	ReasonVersionUnknown upgrade.Reason = "VersionUnknown"
	// ReasonComponentTooNew means that a component is newer than the skew policy allows. Upgrade the apiservers first.
	ReasonComponentTooNew upgrade.Reason = "ComponentTooNew"
	// ReasonComponentTooOld means that a component is, or would be, older than the skew policy allows.
	// Upgrade that component first.
	ReasonComponentTooOld upgrade.Reason = "ComponentTooOld"
	// ReasonMinorSkipped means that the target is more than one minor ahead. Upgrade one minor at a time.
	ReasonMinorSkipped upgrade.Reason = "MinorSkipped"
	// ReasonVersionDowngrade means that the target is older than the running version.
	// Check the target; to return to an older minor, restore a backup.
	ReasonVersionDowngrade upgrade.Reason = "VersionDowngrade"
	// ReasonNotReversible means that an apiserver may store, or has stored, objects that the previous minor cannot read.
	// Remove the alpha setting that the message names, or upgrade without emulation; after that, only a restore leads back.
	ReasonNotReversible upgrade.Reason = "NotReversible"
	// ReasonPreReleaseTarget means that the target is an alpha, beta or release candidate.
	// Choose a stable release, or set [Policy.AllowPreRelease].
	ReasonPreReleaseTarget upgrade.Reason = "PreReleaseTarget"
	// ReasonKubeadmSkew means that this kubeadm cannot install the target. Install the kubeadm of the target version.
	ReasonKubeadmSkew upgrade.Reason = "KubeadmSkew"
	// ReasonEtcdPatchTooOld means that a member is below the patch that etcd requires before the next minor.
	// Upgrade every member to that patch first.
	ReasonEtcdPatchTooOld upgrade.Reason = "EtcdPatchTooOld"
	// ReasonKnownBadRelease means that a release has a known defect. Use the release that fixes it.
	ReasonKnownBadRelease upgrade.Reason = "KnownBadRelease"
	// ReasonFlagRemoved means that a component has a flag or flag value with which the target does not start. Remove it.
	ReasonFlagRemoved upgrade.Reason = "FlagRemoved"
	// ReasonGateRejected means that a component sets a feature gate that the target has removed or has
	// locked to the opposite value, or disables a gate that an enabled gate depends on. Change the setting.
	ReasonGateRejected upgrade.Reason = "GateRejected"
	// ReasonEndOfLife means that upstream no longer patches a Kubernetes minor. Upgrade to a supported one.
	ReasonEndOfLife upgrade.Reason = "EndOfLife"
	// ReasonNewerThanTables means that a release is newer than the built-in tables, so only the general rules
	// apply. Update the library, or read the release notes and set [Policy.AllowUnknownVersion].
	ReasonNewerThanTables upgrade.Reason = "NewerThanTables"
)
