package eviction

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/upgrade"
)

// Policy configures the remediation of nodes that are down. The zero value
// evicts stateless pods after a minute, and does nothing else.
type Policy struct {
	// Grace is how long a node must be observed not Ready before its stateless
	// pods are evicted or it is powered off. The default is 60 seconds.
	Grace time.Duration
	// BrakePercent is the unhealthy threshold: the percentage of the nodes in the cluster, or in one
	// zone, at which two or more nodes that are down count as a mass outage. The default is 50.
	// In a mass outage, only nodes that are proven to be powered off are remediated.
	BrakePercent int
	// DeleteAfter, if set, deletes Nodes that have been unreachable for this long. See [DeleteNode].
	DeleteAfter time.Duration
	Fencing     Fencing
}

func (p Policy) validate() error {
	switch {
	case p.Grace < 0:
		return upgrade.BadInput("Policy.Grace must not be negative, got %v", p.Grace)
	case p.DeleteAfter < 0:
		return upgrade.BadInput("Policy.DeleteAfter must not be negative, got %v", p.DeleteAfter)
	case p.BrakePercent < 0 || p.BrakePercent > 100:
		return upgrade.BadInput("Policy.BrakePercent must be in [0, 100], got %d", p.BrakePercent)
	}
	return p.Fencing.validate()
}

func (p Policy) gracePeriod() time.Duration { return cmp.Or(p.Grace, time.Minute) }

// RemediationKind names the step that implements a [Remediation].
type RemediationKind string

// The values of RemediationKind.
const (
	RemediationEvictStateless RemediationKind = "EvictStateless"
	RemediationPowerOff       RemediationKind = "PowerOff"
	RemediationFence          RemediationKind = "Fence"
	RemediationUnfence        RemediationKind = "Unfence"
	RemediationDeleteNode     RemediationKind = "DeleteNode"
)

// Remediation is one step to run for one node.
type Remediation struct {
	Kind   RemediationKind
	Target Target
	// DownFor is how long the node has been observed to be down.
	DownFor time.Duration
}

// Step returns the step that applies the remediation, or nil if Kind is unknown.
// The step checks the Node, its Lease and the proof again.
func (r Remediation) Step(client kubernetes.Interface, f Fencing) upgrade.Step {
	switch r.Kind {
	case RemediationEvictStateless:
		return EvictStateless{Client: client, Target: r.Target, DownFor: r.DownFor}
	case RemediationPowerOff:
		return PowerOff{Client: client, Target: r.Target, Fencing: f}
	case RemediationFence:
		return Fence{Client: client, Target: r.Target, Fencing: f}
	case RemediationUnfence:
		return Unfence{Client: client, Node: r.Target.Node}
	case RemediationDeleteNode:
		return DeleteNode{Client: client, Target: r.Target, Fencing: f, DownFor: r.DownFor}
	}
	return nil
}

// Plan is the result of [JudgeFailover].
type Plan struct {
	// Remediations are due now. They are sorted by node name.
	Remediations []Remediation
	// Holds has a finding for each remediation that is withheld, with the reason.
	Holds upgrade.Findings
	// MassOutageNodes lists the nodes held with [ReasonMassOutage]. Their grace period restarts when the outage ends.
	MassOutageNodes []types.UID
}
