package eviction

// The strings in this file are stored in journals or in the cluster, and must not change. See docs/formats.md.

// CordonAnnotation lists the owners of a cordon, separated by commas. It is
// written in the same patch as spec.unschedulable.
const CordonAnnotation = "quorate.io/cordoned-by"

// RebootAnnotation marks a node that is being rebooted. Its value is the RFC 3339 time until which [Failover] leaves the
// node alone. A value that cannot be parsed has no effect.
const RebootAnnotation = "quorate.io/rebooting-until"

// Marks on a Node.
const (
	// runsAnnotation lists the active runs that share defaultOwner, each as RUNID@PIDSCOPE/PID/PROCESSID.
	// The process identifies the entry of a run that was killed.
	runsAnnotation = "quorate.io/cordon-runs"
	// fenceAnnotation holds the last renewTime of a fenced node's Lease before the fence.
	fenceAnnotation = "quorate.io/fenced-after"
	// fenceTaintValue is the value of the out-of-service taint that [Fence] sets.
	fenceTaintValue = "quorate"
	// defaultOwner owns the cordons of pipelines without a name.
	defaultOwner = "quorate"
	// fieldManager is the field manager of every patch, and the source of every Event.
	fieldManager = "quorate"
)

// Marks on a pod that a surge has released from its ReplicaSet.
const (
	// surgeHashAnnotation holds the value of the pod's removed label pod-template-hash.
	surgeHashAnnotation = "quorate.io/surge-template-hash"
	// surgeOwnerAnnotation holds the drain's owner, escaped as in [CordonAnnotation].
	surgeOwnerAnnotation = "quorate.io/surged-by"
)

// Reasons of the Node conditions DrainInProgress and Drained. The prefix distinguishes them from another writer's.
const (
	conditionReasonPrefix = "QuorateDrain"
	conditionStarted      = conditionReasonPrefix + "Started"
	conditionCompleted    = conditionReasonPrefix + "Completed"
	conditionIncomplete   = conditionReasonPrefix + "Incomplete"
)

// Step names, each followed by the node's name.
const (
	stepDrain          = "drain node "
	stepUncordon       = "uncordon node "
	stepEvictStateless = "evict the stateless pods of node "
	stepPowerOff       = "power off node "
	stepFence          = "fence node "
	stepUnfence        = "unfence node "
	stepDeleteNode     = "delete node "
)

// Action IDs.
const (
	actionCordon          = "cordon"
	actionEvict           = "evict"
	actionRequestEviction = "request eviction"
	actionSurge           = "surge"
	actionRestorePods     = "restore pods"
	actionSetConditions   = "set conditions"
	actionUncordon        = "uncordon"
	actionDeregister      = "deregister"

	actionRecordHeartbeat = "listen"
	actionPowerOff        = "power-off"
	actionTaint           = "taint"
	actionForceDelete     = "release"
	actionUnfence         = "unfence"
	actionDeleteNode      = "delete"
)

// Memo keys of a drain.
const (
	// memoAttachments, in the cordon's memo, holds the result of [computeAttachmentNames] before any eviction.
	memoAttachments = "attachments"
	// memoNewestPod is the creation time of the node's newest pod at the first eviction.
	memoNewestPod = "newest"
	// memoReturning names the pods whose replacements may start on the node.
	memoReturning = "returning"
	// memoNotSurged names the pods of Deployments that cannot be surged, each with the cause.
	memoNotSurged = "notSurged"
)

// Memo keys of the steps for dead nodes. [heartbeatTimer] describes all but the first two.
const (
	memoUID        = "uid"
	memoProviderID = "providerID"
	memoRenewTime  = "heartbeat"
	memoTimerStart = "since"
	memoLastPoll   = "looked"
	memoLongGap    = "late"
	memoExpired    = "missed"
	// memoTrue is the value of a flag that is set. An unset flag has no key.
	memoTrue = "yes"
)
