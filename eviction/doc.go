// Package eviction drains healthy nodes, and recovers the pods and volumes of dead ones.
//
// [Drain] cordons a node and evicts its pods within their PodDisruptionBudgets.
// It first checks that it can finish. [Uncordon] removes only that cordon:
//
//	err := upgrade.Run(ctx,
//		eviction.Drain{Client: client, Node: "worker-1"},
//		upgrade.Func("patch the kernel", patch),
//		eviction.Uncordon{Client: client, Node: "worker-1"},
//	)
//
// [Failover] is a controller for dead nodes. It evicts stateless pods after a grace period.
// It deletes other pods only when the caller's [Fencer] proves that the machine is powered
// off and will stay off, because a partitioned machine still writes to its volumes.
// Its parts can be used separately: the pure function [JudgeFailover], and the steps
// [EvictStateless], [PowerOff], [Fence], [Unfence] and [DeleteNode].
package eviction
