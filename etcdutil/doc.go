// Package etcdutil inspects and changes an etcd cluster without losing its quorum. It supports etcd 3.5, 3.6 and 3.7.
//
// [New] creates a [Cluster] from a [Config], which [KubeadmConfig] and [K3sConfig] can read from a control-plane node.
// [ObserveHealth] queries every member. [Health.Findings], [JudgeStop], [JudgeAdd] and [JudgeRemove] are pure
// functions that evaluate its result.
//
// Each change is a step for [upgrade.Run] or an [upgrade.Pipeline]:
//
//	err := upgrade.Run(ctx,
//		etcdutil.Snapshot{Cluster: c, Path: "/var/backups/before-removal.db"},
//		etcdutil.Remove{Cluster: c, Member: "cp1"},
//	)
//
// The other steps are [Add], [Replace], [MoveLeader], [Defragment], [RecoverSpace], [Upgrade] and [Restore].
//
// A step that stops, defragments, adds or removes a member first acquires the cluster's [Lock], and the run holds it
// until it ends. [RecoverSpace] and [Restore] are the exceptions, because they cannot write to etcd.
package etcdutil
