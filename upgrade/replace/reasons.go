package replace

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package.
const (
	// ReasonUnknownMachine means that the old machine's etcd member cannot be identified.
	// Check Replacement.Old, or set Replacement.OldMember. For a ControlPlane, set the Addresses of every Machine.
	ReasonUnknownMachine upgrade.Reason = "MachineUnknown"
	// ReasonOldMemberDown means that the old machine's etcd member is not a healthy voter although its Node is Ready.
	// If it does not recover within 15 seconds, it is removed before the new member joins.
	ReasonOldMemberDown upgrade.Reason = "OldMemberDown"
	// ReasonSuccessorNotReady means that the new machine's Node, etcd member or control-plane pods are not ready,
	// or that its apiserver cannot call the kubelet. The old machine is kept until that is fixed.
	ReasonSuccessorNotReady upgrade.Reason = "SuccessorNotReady"
	// ReasonMachineNotDiscovered means that Replacement.Discover has not returned the new machine yet, or that the machine
	// has no etcd member from which its peer URL could be read. If that persists, check the infrastructure provider.
	ReasonMachineNotDiscovered upgrade.Reason = "MachineNotDiscovered"
	// ReasonControlPlaneAtRisk means that no other machine has a ready control plane, or that another machine is being
	// deleted. Wait for that deletion, or fix another machine first.
	ReasonControlPlaneAtRisk upgrade.Reason = "ControlPlaneAtRisk"
	// ReasonMachineNotGone means that the deletion of the old machine is not confirmed yet.
	// If that persists, check the infrastructure provider.
	ReasonMachineNotGone upgrade.Reason = "MachineNotGone"
)
