package eviction

import "github.com/quorate-go/quorate/upgrade"

// Reasons of a drain.
const (
	// ReasonBudgetsOverlap means that several PodDisruptionBudgets select one pod, so the apiserver rejects its
	// eviction. Narrow their selectors.
	ReasonBudgetsOverlap upgrade.Reason = "BudgetsOverlap"
	// ReasonBudgetNeverAllows means that a PodDisruptionBudget allows no disruption even when all its pods are
	// healthy. Add a replica or relax the budget.
	ReasonBudgetNeverAllows upgrade.Reason = "BudgetNeverAllows"
	// ReasonBudgetUnmet means that a PodDisruptionBudget allows no disruption because pods are unhealthy or missing.
	// Fix them, or set unhealthyPodEvictionPolicy to AlwaysAllow.
	ReasonBudgetUnmet upgrade.Reason = "BudgetUnmet"
	// ReasonBudgetInUse means that a PodDisruptionBudget allows no disruption while its pods are being replaced. Wait
	// for the replacements.
	ReasonBudgetInUse upgrade.Reason = "BudgetInUse"
	// ReasonBudgetStale means that a PodDisruptionBudget's status is older than its spec. If this persists, check the
	// controller manager.
	ReasonBudgetStale upgrade.Reason = "BudgetStale"
	// ReasonBarePod means that no controller would recreate the pod. Move it yourself, or set DeleteBarePods.
	ReasonBarePod upgrade.Reason = "BarePod"
	// ReasonEmptyDirData means that evicting the pod would delete its emptyDir data. Save the data, or set
	// DeleteEmptyDirData.
	ReasonEmptyDirData upgrade.Reason = "EmptyDirData"
	// ReasonEvictionResponders means that a pod has spec.evictionResponders, which an eviction would bypass. Have them
	// move the pod, or set IgnoreEvictionResponders.
	ReasonEvictionResponders upgrade.Reason = "EvictionResponders"
	// ReasonEvictionRefused means that the apiserver or an admission webhook rejected an eviction. It is retried; read
	// the message if this persists.
	ReasonEvictionRefused upgrade.Reason = "EvictionRefused"
	// ReasonPodsLeaving means that pods have not yet terminated or completed. If this persists, check their finalizers
	// and the kubelet.
	ReasonPodsLeaving upgrade.Reason = "PodsLeaving"
	// ReasonReplacementPending means that a surge waits for all replicas of a ReplicaSet to be available. If this
	// persists, add capacity or quota, fix the unready pods, or drain without Surge.
	ReasonReplacementPending upgrade.Reason = "ReplacementPending"
	// ReasonSurgeSkipped means that a Deployment's pod cannot run beside its replacement, so it is evicted first. Remove
	// the cause that the message names, or accept the disruption.
	ReasonSurgeSkipped upgrade.Reason = "SurgeSkipped"
	// ReasonPodsMayReturn means that pods tolerate the cordon or set spec.nodeName, so their replacements can start on
	// the drained node. Change their template, or scale them down.
	ReasonPodsMayReturn upgrade.Reason = "PodsMayReturn"
	// ReasonPodsAbandoned means that a drain stopped waiting for pods that may still be running. Fence the node before
	// relying on their termination.
	ReasonPodsAbandoned upgrade.Reason = "PodsAbandoned"
)

// Reasons of a failover.
const (
	// ReasonGracePeriod means that the node has been down for less than Policy.Grace. Wait for the grace period to
	// end.
	ReasonGracePeriod upgrade.Reason = "GracePeriod"
	// ReasonRebooting means that the node has RebootAnnotation, so its outage is planned. Wait until it returns or the
	// annotation's time has passed, or remove the annotation.
	ReasonRebooting upgrade.Reason = "NodeRebooting"
	// ReasonNotProvenOff means that no Fencer has proven that the machine is powered off and will stay off. Power it
	// off and set Fencing.IsOff, or restore the machine.
	ReasonNotProvenOff upgrade.Reason = "NotProvenOff"
	// ReasonFencerFailed means that a fencer could not read or change a machine's power state, which is therefore
	// unknown. Check the address and the credentials of the BMC, and the network to it.
	ReasonFencerFailed upgrade.Reason = "FencerFailed"
	// ReasonNodeAlive means that the node has not missed a heartbeat, or has sent one since it was considered dead. If
	// a Fencer reported it as off, fix the Fencer.
	ReasonNodeAlive upgrade.Reason = "NodeAlive"
	// ReasonMassOutage means that the share of nodes that are down has reached Policy.BrakePercent, which suggests a
	// network failure. Fix the network, or prove that the machines are off.
	ReasonMassOutage upgrade.Reason = "MassOutage"
	// ReasonOwnNode means that the node is Fencing.Self, on which the caller runs. Run a second instance on another
	// node.
	ReasonOwnNode upgrade.Reason = "OwnNode"
	// ReasonFencingRisksQuorum means that etcd may need the node for its quorum. Restore the other members, or set
	// Fencing.CanLose.
	ReasonFencingRisksQuorum upgrade.Reason = "FencingRisksQuorum"
	// ReasonNodeHasEtcdMember means that k3s or RKE2 would remove an etcd member with the Node. Use k3s.DeleteNode.
	ReasonNodeHasEtcdMember upgrade.Reason = "NodeHasEtcdMember"
	// ReasonNodeReplaced means that the name now belongs to a Node with another UID or provider ID. Observe the
	// cluster again.
	ReasonNodeReplaced upgrade.Reason = "NodeReplaced"
)
