package etcdutil

import (
	"path"
	"regexp"
)

// The strings in this file are stored in journals, in etcd or on the members' machines. A run that was started by an
// earlier release must be able to resume, so their values must not change. The same applies to the values in
// reasons.go and to the JSON tags of [Holder].

// Step names.
const (
	stepAddPrefix       = "add etcd member "
	stepDefragment      = "defragment etcd"
	stepDowngradePrefix = "downgrade etcd to "
	stepLock            = "lock etcd"
	stepMoveLeader      = "move etcd leadership" // Followed by " from FROM" and " to TO" if they are set.
	stepRecoverSpace    = "recover etcd from NOSPACE"
	stepRemovePrefix    = "remove etcd member "
	stepReplaceFormat   = "replace etcd member %s with %s"
	stepRestorePrefix   = "restore etcd from "
	stepSnapshotPrefix  = "snapshot etcd to "
	stepUpgradePrefix   = "upgrade etcd to "
)

// Action IDs. A prefix is followed by a member ID.
const (
	actionLock   = "etcd-lock"
	actionUnlock = "etcd-unlock"

	actionAdd           = "add"
	actionStart         = "start"
	actionStop          = "stop"
	actionPromote       = "promote"
	actionRemoveLearner = "withdraw"
	actionRemove        = "remove"
	actionMoveLeader    = "move-leader"
	// actionRecordTarget only writes a memo: the old member of a Replace, or the snapshot's digest of a Restore.
	actionRecordTarget = "choose"

	actionDefragmentPrefix = "defragment "
	actionDisarm           = "disarm"
	actionTestWrite        = "test-write"

	actionRestartPrefix = "restart "
	actionRevertPrefix  = "revert "

	actionEnableDowngrade = "enable-downgrade"
	actionEndDowngrade    = "end-downgrade"
	actionCancelDowngrade = "cancel-downgrade"

	actionSnapshot       = "snapshot"
	actionRemoveReceipt  = "remove-receipt"
	actionCleanDirectory = "clean-directory"

	actionStage              = "stage"
	actionSwap               = "swap"
	actionUnstage            = "unstage"
	actionReleaseDirectories = "release-directories"
)

func defragmentActionID(m Member) string { return actionDefragmentPrefix + m.ID.String() }

// Memo keys. IDs are hexadecimal, and lists are comma-separated.
const (
	memoCluster          = "cluster"            // The cluster ID.
	memoEndpoints        = "endpoints"          // The members' client URLs.
	memoMember           = "member"             // The ID of the action's member.
	memoName             = "name"               // The name of the restarted member.
	memoPeers            = "peers"              // Its peer URLs or, for actionStart, --initial-cluster.
	memoFromVersion      = "from"               // Its version before the restart.
	memoOutage           = "outage"             // restartOutage, if the restart causes one.
	memoDown             = "down"               // The state of the replaced member, if it was not serving.
	memoRemovedID        = "departing"          // The ID of the removed member.
	memoRemovedEndpoints = "departingEndpoints" // Its client URLs.
	memoDigest           = "digest"             // The snapshot's digest.
	memoManifest         = "manifest"           // The restoreManifest as JSON.
	memoRestored         = "restored"           // The configured endpoints of the restored cluster.
)

// restartOutage is the value of memoOutage, and the Outage of its action.
const restartOutage = "etcd has no quorum until the member is back"

// Keys in etcd.
const (
	// lockKey is the cluster lock. Its value is a [Holder] as JSON.
	lockKey = "/quorate/lock"
	// testKey is written and deleted to test writes, and deleted to commit a Raft entry.
	testKey = "/quorate/write-test"
)

// receiptSuffix ends the name of a snapshot's receipt, which contains "RUNID DIGEST". The receipt is written just
// before the snapshot is published, so that a resumed run can distinguish its own snapshot from another run's.
const receiptSuffix = ".quorate-receipt"

// clusterTokenPrefix and the run ID form the cluster token, from which a restore derives the member and cluster IDs.
const clusterTokenPrefix = "quorate-"

// Names in a member's data directory. restore_datadir.go describes the layout.
const (
	liveDirectoryName    = "member"
	partialDirectoryName = "partial"
	// manifestFileName is the file in liveDirectoryName that contains a restoreManifest. etcd ignores it.
	manifestFileName = "quorate-restore.json"
)

// stagingPattern matches the result of stagingDirectoryName, and captures the run ID.
var stagingPattern = regexp.MustCompile(`^restore-([A-Z2-7]{26})$`)

func stagingDirectoryName(runID string) string { return "restore-" + runID }

func stagedDataPath(runID string) string {
	return path.Join(stagingDirectoryName(runID), "data", liveDirectoryName)
}

func backupDirectoryName(runID string) string { return liveDirectoryName + ".before-" + runID }

// restoreManifest describes restored data. It is stored with the data, and in the memo of actionSwap.
type restoreManifest struct {
	// Revision is the revision at which the restored cluster starts.
	Revision int64 `json:"revision"`
	// Digest, ClusterVersion and PeerURLs are those of the snapshot.
	Digest         string   `json:"digest"`
	ClusterVersion string   `json:"clusterVersion,omitempty"`
	PeerURLs       []string `json:"peerURLs,omitempty"`
}
