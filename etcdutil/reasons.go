package etcdutil

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package. Their values are stored in journals.
const (
	// ReasonUnreachable means that an etcd endpoint did not respond. Check the process and the network.
	ReasonUnreachable upgrade.Reason = "EtcdUnreachable"
	// ReasonTLS means that one side rejected the other's certificate, or does not use TLS.
	// Check the CA, the client certificate and the URL's scheme.
	ReasonTLS upgrade.Reason = "EtcdTLSFailed"
	// ReasonDenied means that etcd rejected the credentials, or that the user lacks the root role. Correct the credentials.
	ReasonDenied upgrade.Reason = "EtcdAccessDenied"
	// ReasonCallFailed means that an etcd request failed with an unknown outcome. The step observes again and retries.
	ReasonCallFailed upgrade.Reason = "EtcdCallFailed"
	// ReasonRefused means that etcd's own checks rejected a change, as they do for 5 seconds after a member starts.
	// The step retries.
	ReasonRefused upgrade.Reason = "EtcdRefused"
	// ReasonClusterMismatch means that the endpoints belong to different clusters. Use the endpoints of one cluster only.
	ReasonClusterMismatch upgrade.Reason = "EtcdClusterMismatch"
	// ReasonKine means that the endpoint is kine, which has no members. Use package datastore.
	ReasonKine upgrade.Reason = "EtcdIsKine"
	// ReasonNoQuorum means that no member can serve a linearizable read.
	// Start the failed voters; if a majority is permanently lost, run Restore.
	ReasonNoQuorum upgrade.Reason = "EtcdNoQuorum"
	// ReasonQuorumAtRisk means that a change would leave too few serving voters. Fix or remove the failed voters first.
	ReasonQuorumAtRisk upgrade.Reason = "EtcdQuorumAtRisk"
	// ReasonFaultTolerance reports how many more voters can fail. Three serving voters tolerate one failure.
	ReasonFaultTolerance upgrade.Reason = "EtcdFaultTolerance"
	// ReasonStalled means that a member reports its status but cannot serve reads. Check its disk and peer connections.
	ReasonStalled upgrade.Reason = "EtcdMemberStalled"
	// ReasonUnstarted means that a member was added but has never started. Start it or remove it.
	ReasonUnstarted upgrade.Reason = "EtcdMemberUnstarted"
	// ReasonLagging means that a member's applied index is behind the leader. Wait, or check its disk and network.
	ReasonLagging upgrade.Reason = "EtcdMemberLagging"
	// ReasonLearner means that the cluster has a learner, so no other can be added. Complete its join or remove it.
	ReasonLearner upgrade.Reason = "EtcdLearnerPresent"
	// ReasonDisagreement means that members report different leaders or member lists.
	// If it persists, replace the member that differs.
	ReasonDisagreement upgrade.Reason = "EtcdMembersDisagree"
	// ReasonNoSuchMember means that no member has the given ID, name or peer URL. Check the member list.
	ReasonNoSuchMember upgrade.Reason = "EtcdNoSuchMember"
	// ReasonAmbiguous means that several members match. Specify the member's ID.
	ReasonAmbiguous upgrade.Reason = "EtcdMemberAmbiguous"
	// ReasonLastVoter means that the member to remove is the only voter. Add another voter first.
	ReasonLastVoter upgrade.Reason = "EtcdLastVoter"
	// ReasonPeerURLTaken means that another member has the peer URL. Remove that member first, or use another URL.
	ReasonPeerURLTaken upgrade.Reason = "EtcdPeerURLTaken"
	// ReasonNoCandidate means that there is no serving voter to transfer the leadership to. Wait for one to join or recover.
	ReasonNoCandidate upgrade.Reason = "EtcdNoLeaderCandidate"
	// ReasonLocked means that another run holds the cluster lock, or is restoring into the same data directory.
	// Let it finish or resume it; break the lock only if its runner has stopped permanently.
	ReasonLocked upgrade.Reason = "EtcdLocked"
	// ReasonNoSpace means that the NOSPACE alarm is active and writes fail. Run RecoverSpace.
	ReasonNoSpace upgrade.Reason = "EtcdNoSpace"
	// ReasonQuotaLow means that a database exceeds 80% of its quota. Compact and defragment, or raise the quota.
	ReasonQuotaLow upgrade.Reason = "EtcdQuotaLow"
	// ReasonCorrupt means that members have different data.
	// Stop the member that differs, disarm any alarm and replace the member; or restore a snapshot.
	ReasonCorrupt upgrade.Reason = "EtcdCorrupt"
	// ReasonHashUnknown means that the members' key-value hashes could not be compared. Retry the check.
	ReasonHashUnknown upgrade.Reason = "EtcdHashUnknown"
	// ReasonQuotaFull means that live keys fill the quota, so a compaction frees too little. Delete keys or raise the quota.
	ReasonQuotaFull upgrade.Reason = "EtcdQuotaFull"
	// ReasonDiskFull means that a member's disk has too little free space for a defragmentation. Free disk space.
	ReasonDiskFull upgrade.Reason = "EtcdDiskFull"
	// ReasonDefragmentFailed means that etcd could not defragment a member. Check the member's disk and log.
	ReasonDefragmentFailed upgrade.Reason = "EtcdDefragmentFailed"
	// ReasonNodeWithoutMember means that a node should run an etcd member but has none. Complete its join, or delete the node.
	ReasonNodeWithoutMember upgrade.Reason = "EtcdNodeWithoutMember"
	// ReasonMemberWithoutNode means that a member belongs to no node. Remove it, unless its machine is still joining.
	ReasonMemberWithoutNode upgrade.Reason = "EtcdMemberWithoutNode"
	// ReasonHookFailed means that a caller's hook, or an operation on a member's machine, failed. Fix the wrapped error.
	ReasonHookFailed upgrade.Reason = "EtcdHookFailed"
	// ReasonReleaseUnavailable means that a member's machine lacks the target version, or the running version that a
	// rollback needs. Install both.
	ReasonReleaseUnavailable upgrade.Reason = "EtcdReleaseUnavailable"
	// ReasonRestarting means that a restarted member is not yet serving with the expected version.
	// If it persists, read the member's log.
	ReasonRestarting upgrade.Reason = "EtcdRestarting"
	// ReasonStillRunning means that an old member or an apiserver is not confirmed to be stopped, so the restore waits.
	// Stop or fence it.
	ReasonStillRunning upgrade.Reason = "EtcdNotProvenStopped"
	// ReasonRestoreIncomplete means that not every member uses the restored data. Fix the cause and resume the run.
	ReasonRestoreIncomplete upgrade.Reason = "EtcdRestoreIncomplete"
	// ReasonMixedVersions means that members run different versions. Finish the upgrade.
	ReasonMixedVersions upgrade.Reason = "EtcdMixedVersions"
	// ReasonDowngrading means that a downgrade is enabled, which keeps the cluster version from rising.
	// Finish it, or run etcdctl downgrade cancel.
	ReasonDowngrading upgrade.Reason = "EtcdDowngradeEnabled"
	// ReasonBadSnapshot means that a file is not a complete and valid etcd snapshot. Use another file.
	ReasonBadSnapshot upgrade.Reason = "EtcdBadSnapshot"
	// ReasonSnapshotExists means that a file exists at the snapshot's path.
	// Choose another path, remove the file, or set Replace if it is a snapshot.
	ReasonSnapshotExists upgrade.Reason = "EtcdSnapshotExists"
	// ReasonSnapshotNotSaved means that a snapshot could not be written. Check the path and the free disk space.
	ReasonSnapshotNotSaved upgrade.Reason = "EtcdSnapshotNotSaved"
)
