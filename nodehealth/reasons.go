package nodehealth

import "github.com/quorate-go/quorate/upgrade"

// Reasons that describe a node.
const (
	// ReasonNodeNotReady means that the kubelet reports the Ready condition as False. Read the condition's message and
	// the kubelet's log.
	ReasonNodeNotReady upgrade.Reason = "NodeNotReady"
	// ReasonNodeUnreachable means that the node's heartbeats have stopped. The machine may be powered off, or
	// partitioned and still running: check it.
	ReasonNodeUnreachable upgrade.Reason = "NodeUnreachable"
	// ReasonNodeNeverJoined means that no kubelet has posted a status for this Node. Check the kubelet's log, or
	// delete the Node.
	ReasonNodeNeverJoined upgrade.Reason = "NodeNeverJoined"
	// ReasonNodeReturning means that heartbeats have resumed, but the Ready condition is still Unknown. Wait for the
	// kubelet to post its status.
	ReasonNodeReturning upgrade.Reason = "NodeReturning"
	// ReasonNodeFlapping means that the node repeatedly leaves and enters Ready. Check its network, load and container
	// runtime.
	ReasonNodeFlapping upgrade.Reason = "NodeFlapping"
	// ReasonNodeUnderPressure means that the node is low on memory, disk or process IDs, or has no pod network. Free
	// the resource, or fix the network.
	ReasonNodeUnderPressure upgrade.Reason = "NodeUnderPressure"
	// ReasonNodeCordoned means that the node is unschedulable. Uncordon it if its maintenance is over.
	ReasonNodeCordoned upgrade.Reason = "NodeCordoned"
	// ReasonHeartbeatOverdue means that the Ready condition is True, but the Lease is not being renewed. If this
	// persists, check the node and the controller manager.
	ReasonHeartbeatOverdue upgrade.Reason = "HeartbeatOverdue"
	// ReasonAwaitingHeartbeat means that the node has sent no heartbeat since it was restarted or fenced. If this
	// persists, read the kubelet's log.
	ReasonAwaitingHeartbeat upgrade.Reason = "AwaitingHeartbeat"
	// ReasonNodeVersionDiffers means that the kubelet does not report the expected version. Check which binary it
	// runs.
	ReasonNodeVersionDiffers upgrade.Reason = "NodeVersionDiffers"
	// ReasonNoSuchNode means that no Node has this name. Check the name, or wait for the kubelet to register.
	ReasonNoSuchNode upgrade.Reason = "NoSuchNode"
	// ReasonNodesUnreadable means that listing the nodes, their Leases or their pods failed. Check the apiserver and
	// the client's permissions.
	ReasonNodesUnreadable upgrade.Reason = "NodesUnreadable"
	// ReasonAccessDenied means that the apiserver denies the client's request. Grant the permissions listed in
	// docs/eviction.md and docs/nodehealth.md.
	ReasonAccessDenied upgrade.Reason = "AccessDenied"
)

// Reasons why Kubernetes has not rescheduled a pod.
const (
	// ReasonPodsStranded means that pods are still bound to a node that is down, so their status is stale. Restore the
	// node, or fence it.
	ReasonPodsStranded upgrade.Reason = "PodsStranded"
	// ReasonEvictionPaused means that the controller manager has stopped evicting because too many nodes are down.
	// Restore the nodes, or fence them.
	ReasonEvictionPaused upgrade.Reason = "EvictionPaused"
	// ReasonEvictionPending means that the controller manager has not yet tainted the node or deleted the pod. If this
	// persists, check the controller manager.
	ReasonEvictionPending upgrade.Reason = "EvictionPending"
	// ReasonTolerated means that the pod's toleration of the not-ready or unreachable taint has not expired. Wait, or
	// shorten the toleration.
	ReasonTolerated upgrade.Reason = "Tolerated"
	// ReasonTerminationUnconfirmed means that the pod is deleted, but no kubelet has confirmed that it stopped.
	// Restore the node, or fence it.
	ReasonTerminationUnconfirmed upgrade.Reason = "TerminationUnconfirmed"
	// ReasonStatefulSetPod means that the StatefulSet creates no replacement until this pod is confirmed stopped.
	// Restore the node, or fence it.
	ReasonStatefulSetPod upgrade.Reason = "StatefulSetPod"
	// ReasonDaemonSetPod means that the pod belongs to a DaemonSet and is never rescheduled. Restore the node, or
	// delete the Node.
	ReasonDaemonSetPod upgrade.Reason = "DaemonSetPod"
	// ReasonMirrorPod means that the pod mirrors a static pod and is never rescheduled. Restore the node, or delete
	// the Node.
	ReasonMirrorPod upgrade.Reason = "MirrorPod"
	// ReasonVolumeAttached means that a volume is still attached to the node. Wait for its driver to detach it; if the
	// node is dead, fence it.
	ReasonVolumeAttached upgrade.Reason = "VolumeAttached"
)
