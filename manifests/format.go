package manifests

// The strings in this file are stored in journals or on nodes. Changing one breaks the resumption of existing runs.

// The prefixes of step names. A Pull's action IDs have pullPrefix too, followed by the image.
const (
	swapStepPrefix       = "swap "
	swapLabelSeparator   = " to "
	pullPrefix           = "pull "
	waitMirrorStepPrefix = "wait for mirror pod "
	waitMirrorSeparator  = " at "
)

// actionBackUp is the ID of a swap's first action. Its memo has memoNodeName and, under the name of each pod that
// changes, "ORIGINAL_SHA256 TARGET_SHA256 FILE_NAME".
const actionBackUp = "back up"

// The ID of every other action of a swap is one of these prefixes and the pod's name. In a rollback, undoPrefix
// precedes it.
const (
	undoPrefix = "undo "

	actionStop           = "stop "
	actionRenewInterim   = "mark again "
	actionForceStop      = "end "
	actionStart          = "start "
	actionRestartKubelet = "restart kubelet for "

	// These actions change nothing. They record an observation and its time.
	recordDrained   = "drained "
	recordStopped   = "gone "
	recordUnmounted = "unmounted "
	recordCleanedUp = "released "
	recordExited    = "exited "
	recordServed    = "served "
	recordChecked   = "checked "
)

// The memo keys of a swap's actions.
const (
	memoNodeName = "/node"
	// memoValue identifies what a record or a force stop applies to, such as a container ID.
	memoValue = "of"
	// memoOldSandboxes and memoInterimID belong to actionStart: the IDs of the sandboxes that existed before it, and
	// the interimAnnotation of the manifest that it wrote.
	memoOldSandboxes = "before"
	memoInterimID    = "mark"
	// memoVolumesUnmounted and memoCgroupsDestroyed are the kubelet's counters before the swap's first actionStop.
	memoVolumesUnmounted = "volumesUnmounted"
	memoCgroupsDestroyed = "cgroupsDestroyed"
)

// backupFileFormat is the name of a manifest's copy, from the pod's name and the manifest's SHA-256.
const backupFileFormat = "%s-%.12s.yaml"

const (
	// interimAnnotation changes a manifest's hash, so that the kubelet treats it as a new pod.
	interimAnnotation = "quorate.io/interim"
	// trialLabel marks a container of CheckStartup, which is not part of the pod whose sandbox it uses.
	trialLabel = "quorate.io/startup-check"
	// trialPrefix begins the name of such a container and of its log file.
	trialPrefix = "quorate-startup-check-"
)
