package nodehealth

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// State classifies a node's health.
type State string

// The values of State.
const (
	// StateReady means that the kubelet reports Ready.
	StateReady State = "Ready"
	// StateNotReady means that the kubelet reports the Ready condition as False.
	StateNotReady State = "NotReady"
	// StateUnreachable means that heartbeats have stopped. The machine may still be running.
	StateUnreachable State = "Unreachable"
	// StateReturning means that heartbeats have resumed but the Ready condition is still Unknown.
	StateReturning State = "Returning"
	// StateNeverJoined means that no kubelet has ever reported for the Node.
	StateNeverJoined State = "NeverJoined"
)

// Down reports whether the state is NotReady, Unreachable or NeverJoined.
func (s State) Down() bool {
	return s == StateNotReady || s == StateUnreachable || s == StateNeverJoined
}

// Heartbeat is the state of a node's Lease.
type Heartbeat string

// The values of Heartbeat.
const (
	// HeartbeatUnknown means that the Lease is missing, or has no write time from the apiserver.
	HeartbeatUnknown Heartbeat = "Unknown"
	// HeartbeatCurrent means that the Lease is being renewed.
	HeartbeatCurrent Heartbeat = "Current"
	// HeartbeatMissed means that a renewal is overdue. That alone does not make a node dead.
	HeartbeatMissed Heartbeat = "Missed"
)

// Node is the evaluation of one node.
type Node struct {
	Name         string    `json:"name"`
	UID          types.UID `json:"uid"`
	ProviderID   string    `json:"providerID,omitempty"`
	Zone         string    `json:"zone,omitempty"`
	Version      string    `json:"version,omitempty"`
	ControlPlane bool      `json:"controlPlane,omitempty"`

	State State `json:"state"`
	// Since is when the state began, on the clock of the component that reported it.
	Since time.Time `json:"since"`
	// Evidence describes the observation from which State follows.
	Evidence  string    `json:"evidence"`
	Heartbeat Heartbeat `json:"heartbeat"`
	// Renewed is the Lease's last renewal, on the node's clock.
	Renewed time.Time `json:"renewed,omitzero"`
	// DownFor is how long a [History] has observed that the Ready condition is not True.
	DownFor time.Duration `json:"-"`

	Cordoned bool `json:"cordoned,omitempty"`
	// Flapping is detected only with a [History].
	Flapping bool `json:"flapping,omitempty"`
	// Pressure lists the pressure and NetworkUnavailable conditions that are True, such as DiskPressure.
	Pressure []string `json:"pressure,omitempty"`
}

// Status returns the state and its qualifiers, such as "Ready,Cordoned".
func (n Node) Status() string {
	parts := append([]string{string(n.State)}, n.Pressure...)
	if n.State == StateReady && n.Heartbeat == HeartbeatMissed {
		parts = append(parts, "HeartbeatOverdue")
	}
	if n.Flapping {
		parts = append(parts, "Flapping")
	}
	if n.Cordoned {
		parts = append(parts, "Cordoned")
	}
	return strings.Join(parts, ",")
}

// StrandedPod is a pod on a node that is down. Its status is stale.
type StrandedPod struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid"`
	Node      string    `json:"node"`
	// Causes lists why Kubernetes has not rescheduled the pod. It is never empty.
	Causes []Cause `json:"causes"`
}

// Cause is one reason why a pod has not been rescheduled.
type Cause struct {
	Reason  upgrade.Reason `json:"reason"`
	Message string         `json:"message"`
}

// Report is the evaluation of a cluster. Its slices are sorted by name.
type Report struct {
	Time     time.Time     `json:"time"`
	Nodes    []Node        `json:"nodes"`
	Stranded []StrandedPod `json:"stranded"`
	// Paused explains in which zones the controller manager has stopped evicting.
	Paused []string `json:"evictionPaused,omitempty"`
}

// Node returns the evaluation of the named node, and whether the report has it.
func (r Report) Node(name string) (Node, bool) {
	i, ok := slices.BinarySearchFunc(r.Nodes, name, func(n Node, name string) int { return strings.Compare(n.Name, name) })
	if !ok {
		return Node{}, false
	}
	return r.Nodes[i], true
}

// Findings returns the report's problems. The stranded pods of a node share one finding.
func (r Report) Findings() upgrade.Findings {
	var findings upgrade.Findings
	for _, n := range r.Nodes {
		findings = append(findings, n.Findings()...)
	}
	for _, message := range r.Paused {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonEvictionPaused, Subject: "cluster", Message: message,
			Hint: "restore the nodes, or fence those that are powered off",
		})
	}
	byNode := map[string][]string{}
	for _, pod := range r.Stranded {
		reasons := make([]string, len(pod.Causes))
		for i, c := range pod.Causes {
			reasons[i] = string(c.Reason)
		}
		byNode[pod.Node] = append(byNode[pod.Node], pod.Namespace+"/"+pod.Name+" ("+strings.Join(reasons, ", ")+")")
	}
	for _, node := range slices.Sorted(maps.Keys(byNode)) {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonPodsStranded, Subject: "node " + node,
			Message: "the status of these pods is stale: " + kubeutil.JoinNames(byNode[node], 10),
			Hint:    "restore the node, or fence it once it is proven to be powered off",
		})
	}
	return findings.Sorted()
}

// Findings returns the node's problems.
func (n Node) Findings() upgrade.Findings {
	var findings upgrade.Findings
	add := func(severity upgrade.Severity, reason upgrade.Reason, message, hint string) {
		findings = append(findings, upgrade.Finding{
			Severity: severity, Reason: reason, Subject: "node " + n.Name, Message: message, Hint: hint,
		})
	}
	describe := func(state string) string {
		return fmt.Sprintf("%s since %s: %s", state, formatTime(n.Since), n.Evidence)
	}
	switch n.State {
	case StateNotReady:
		add(upgrade.Critical, ReasonNodeNotReady, describe("not ready"), "read the kubelet's log on the node")
	case StateUnreachable:
		add(upgrade.Critical, ReasonNodeUnreachable, describe("unreachable"),
			"check the machine's power, network and kubelet; its pods may still be running")
	case StateNeverJoined:
		add(upgrade.Critical, ReasonNodeNeverJoined, describe("waiting to join"),
			"read the kubelet's log, or delete the Node if its machine does not exist")
	case StateReturning:
		add(upgrade.Warning, ReasonNodeReturning, n.Evidence, "wait for the kubelet to post its status")
	case StateReady:
		if n.Heartbeat == HeartbeatMissed {
			add(upgrade.Warning, ReasonHeartbeatOverdue, n.Evidence, "if this persists, check the node and the controller manager")
		}
	}
	if n.Flapping {
		add(upgrade.Warning, ReasonNodeFlapping, "the node repeatedly leaves and enters Ready",
			"check its network, load and container runtime")
	}
	if len(n.Pressure) > 0 {
		add(upgrade.Warning, ReasonNodeUnderPressure, "the node reports "+strings.Join(n.Pressure, ", "),
			"free the resource, or fix the pod network")
	}
	if n.Cordoned {
		add(upgrade.Warning, ReasonNodeCordoned, "the node is cordoned and accepts no new pods",
			"if its maintenance is over: kubectl uncordon "+n.Name)
	}
	return findings
}

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }
