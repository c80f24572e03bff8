package replace

import (
	"cmp"
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// ControlPlane describes the control plane of a cluster with stacked etcd, for a provider that leaves the creation, the
// drain and the deletion of its machines to Cluster API.
type ControlPlane struct {
	Client kubernetes.Interface
	Etcd   *etcdutil.Cluster
	// Machines must list every control-plane machine, including those that are being provisioned or deleted.
	Machines []Machine
}

// Machine holds the fields of a Cluster API Machine from which its Node and its etcd member are found.
type Machine struct {
	// Name is the name of the Machine object.
	Name string
	// NodeName is status.nodeRef.name, which is empty until the Node has registered.
	NodeName string
	// Addresses are those of status.addresses. They identify the member of a machine that has no Node.
	Addresses []string
	// IsDeleting reports whether the Machine has a deletion timestamp.
	IsDeleting bool
}

// Validate checks the fields, without contacting the cluster.
func (c ControlPlane) Validate() error {
	switch {
	case kubeutil.ValidateClient(c.Client) != nil:
		return upgrade.BadInput("ControlPlane.Client is required")
	case c.Etcd == nil:
		return upgrade.BadInput("ControlPlane.Etcd is required")
	}
	for index, m := range c.Machines {
		isDuplicate := func(other Machine) bool {
			return other.Name == m.Name || m.NodeName != "" && other.NodeName == m.NodeName
		}
		if m.Name == "" || slices.ContainsFunc(c.Machines[:index], isDuplicate) {
			return upgrade.BadInput("ControlPlane.Machines[%d] must have a unique Name and a unique or empty NodeName, got %q and %q",
				index, m.Name, m.NodeName)
		}
	}
	return nil
}

// Observation is the state of a [ControlPlane] at one time. The zero value stands for a cluster that is unreachable.
type Observation struct {
	clusterState
	machines []Machine
	pods     []corev1.Pod
	// hasEtcd and hasObjects report whether etcd, and the Nodes and pods, were read.
	hasEtcd, hasObjects bool
}

// Observe reads etcd's health, the Nodes and the control-plane pods. If it returns an error, the observation is
// still valid: it reports what could not be read as unknown.
func (c ControlPlane) Observe(ctx context.Context) (Observation, error) {
	if err := c.Validate(); err != nil {
		return Observation{}, err
	}
	o := Observation{machines: slices.Clone(c.Machines)}
	var nodeNames []string
	for _, m := range c.Machines {
		nodeNames = append(nodeNames, m.NodeName)
	}
	var etcdErr, apiErr error
	o.etcd, etcdErr = etcdutil.ObserveHealth(ctx, c.Etcd, etcdutil.HealthOptions{SkipHTTP: true})
	if o.nodes, apiErr = listNodes(ctx, c.Client, nodeNames...); apiErr == nil {
		o.pods, apiErr = listControlPlanePods(ctx, c.Client)
	}
	o.hasEtcd, o.hasObjects = etcdErr == nil, apiErr == nil
	return o, errors.Join(etcdErr, apiErr)
}

// JudgeRemediation returns nil if the machine can be deleted now: etcd keeps its quorum without it, another machine has a
// ready control plane, and neither a rotation nor the deletion of another machine is in progress. An error of class
// [upgrade.Blocked] defers the remediation. One of class [upgrade.Invalid], as for the only machine, does not resolve itself.
func (o Observation) JudgeRemediation(machineName string) error {
	if _, err := o.judgeRemoval(machineName); err != nil {
		return err
	}
	for _, other := range o.machines {
		if other.IsDeleting && other.Name != machineName {
			return upgrade.Errorf(upgrade.Blocked, ReasonControlPlaneAtRisk, "machine %s is being deleted", other.Name).
				Unapplied().WithHint("wait until it is deleted")
		}
	}
	return nil
}

// judgeRemoval returns the machine's member, or the zero Member if it certainly has none.
// It fails unless the cluster can do without the machine.
func (o Observation) judgeRemoval(machineName string) (etcdutil.Member, error) {
	if !o.hasEtcd || !o.hasObjects {
		return etcdutil.Member{}, upgrade.Errorf(upgrade.Blocked, ReasonControlPlaneAtRisk,
			"the state of the control plane could not be read").Unapplied().WithHint("see the error of ControlPlane.Observe")
	}
	machine, err := findMachine(o.machines, machineName)
	if err := cmp.Or(err, checkQuorum(o.etcd)); err != nil {
		return etcdutil.Member{}, err
	}
	if err := o.checkNoRotation(); err != nil { // Cluster API would create a machine that lacks the rotation's keys.
		blocked := *upgrade.AsError(err)
		blocked.Class = upgrade.Blocked
		return etcdutil.Member{}, &blocked
	}
	member, err := o.findMemberOfMachine(machine)
	switch {
	case err != nil:
	case member.ID == 0:
		err = o.checkAllMembersMatched(machine)
	default:
		err = etcdutil.JudgeRemove(o.etcd, member.ID)
	}
	return member, cmp.Or(err, o.checkOtherControlPlane(machine))
}

func findMachine(machines []Machine, name string) (Machine, error) {
	if index := slices.IndexFunc(machines, func(m Machine) bool { return m.Name == name }); index >= 0 {
		return machines[index], nil
	}
	return Machine{}, upgrade.BadInput("ControlPlane.Machines has no machine named %q", name)
}

// findMemberOfMachine returns the zero Member if none matches. An address can be reused, so a member that has the name
// of another machine's Node does not match, and one that matches several machines is an error.
func (o Observation) findMemberOfMachine(machine Machine) (etcdutil.Member, error) {
	member, isNamed, err := o.matchMember(machine)
	if errors.Is(err, etcdutil.ReasonNoSuchMember) {
		return etcdutil.Member{}, nil
	} else if err != nil || isNamed {
		return member, err
	}
	for _, other := range o.machines {
		switch candidate, isNamed, _ := o.matchMember(other); {
		case other.Name == machine.Name || candidate.ID != member.ID:
		case isNamed:
			return etcdutil.Member{}, nil
		default:
			err = upgrade.Errorf(upgrade.Blocked, ReasonUnknownMachine, "%s matches the addresses of both machine %s and machine %s",
				member, machine.Name, other.Name).Unapplied().WithHint("wait for a Node to register, or remove the member")
		}
	}
	return member, err
}

// matchMember matches by the name of the machine's Node, and otherwise by the addresses of the machine and its Node.
func (o Observation) matchMember(machine Machine) (member etcdutil.Member, isNamed bool, err error) {
	// k3s removes the member that the Node's annotation names when Cluster API deletes the Node, without any check.
	if name := kubeutil.FindEmbeddedEtcdMember(o.findNode(machine.NodeName)); name != "" {
		if index := slices.IndexFunc(o.etcd.Members, func(m etcdutil.Member) bool { return m.Name == name }); index >= 0 {
			return o.etcd.Members[index], true, nil
		}
	}
	if member, err = o.etcd.MemberOf(etcdutil.Node{Name: machine.NodeName}); err == nil {
		return member, true, nil
	}
	addresses := slices.Concat(machine.Addresses, o.listAddresses(machine.NodeName))
	member, err = o.etcd.MemberOf(etcdutil.Node{Name: machine.NodeName, Addresses: addresses})
	return member, false, err
}

// checkAllMembersMatched proves that machine has no member: each belongs to another machine.
func (o Observation) checkAllMembersMatched(machine Machine) error {
	isMatched := map[etcdutil.ID]bool{}
	for _, other := range o.machines {
		member, _, _ := o.matchMember(other)
		isMatched[member.ID] = true
	}
	for _, member := range o.etcd.Members {
		if !isMatched[member.ID] {
			return upgrade.Errorf(upgrade.Blocked, ReasonUnknownMachine,
				"no etcd member matches machine %s, and %s belongs to no other machine", machine.Name, member).
				Unapplied().WithHint("set Machine.Addresses, or remove that member")
		}
	}
	return nil
}

// checkOtherControlPlane returns nil if another machine that is not being deleted has a ready control plane.
func (o Observation) checkOtherControlPlane(machine Machine) error {
	if slices.ContainsFunc(o.machines, func(other Machine) bool {
		node := o.findNode(other.NodeName)
		// A k3s server that runs only etcd lacks the label.
		isReady := findUnreadyComponent(node, o.pods) == "" && metav1.HasLabel(node.ObjectMeta, kubeutil.ControlPlaneLabel)
		return other.Name != machine.Name && !other.IsDeleting && isReady
	}) {
		return nil
	}
	return upgrade.Errorf(upgrade.Blocked, ReasonControlPlaneAtRisk,
		"no machine that would remain after %s has a Ready Node and Ready control-plane pods", machine.Name).
		Unapplied().WithHint("add or fix another machine first")
}
