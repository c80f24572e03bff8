package replace

// The strings in this file are stored in journals or in the cluster, and must not change. See docs/formats.md.

// Step names. %s is the name of the old Node or, in stepWaitForNewMachine, of the new one.
const (
	stepIdentify           = "identify the old machine"
	stepRemoveIfDown       = "remove the etcd member of %s if it is down"
	stepWaitForNewMachine  = "wait for the control plane on %s"
	stepTransferLeadership = "move etcd leadership off %s"
	stepDeregister         = "take the apiserver of %s out of service"
	stepRemoveMember       = "remove the etcd member of %s"
	stepDeleteMachine      = "delete machine %s"
	stepDeleteNode         = "delete node %s"

	stepProvision = "provision the new machine"
	// provisionedName stands for the new Node's name in the steps of a replacement that provisions its machine.
	provisionedName    = "the new machine"
	stepAddProvisioned = "add the etcd member of " + provisionedName

	// These and stepRemoveMember are the steps of [ControlPlane.RemovalSteps]. %s is [Machine.Name].
	stepIdentifyMachine   = "identify machine %s"
	stepRemoveLaterMember = "remove an etcd member that %s has added since"
)

// Action IDs.
const (
	actionRecordIdentity = "note"
	actionRecordDown     = "down"
	actionCreateBinding  = "bind kubelet client"
	actionDeregister     = "hook"
	actionRegister       = "put-back"
	actionDeleteMachine  = "hook"
	actionProvision      = "provision"
	actionStopJoin       = "stop join"
	actionRecordNew      = "record new machine"
)

// The memo of actionRecordIdentity.
const (
	memoMemberID = "member"
	memoNodeUID  = "node"
)

// The memo of actionRecordNew.
const (
	memoNodeName = "nodeName"
	memoPeerURL  = "peerURL"
)

// memoMemberIDs, in the memo of actionProvision, lists the etcd members before the first attempt.
const memoMemberIDs = "members"

// cordonOwner does not depend on the run, so that any later run can remove a leftover cordon.
const cordonOwner = "machine replacement"
