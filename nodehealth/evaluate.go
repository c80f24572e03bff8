package nodehealth

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// Judge evaluates an observation: it classifies each node and explains each stranded pod. It is a pure function.
func Judge(o Observation) Report {
	leases := o.indexLeases()
	var latestWrite time.Time
	for _, lease := range leases {
		latestWrite = maxTime(latestWrite, getLeaseWriteTime(lease))
	}
	report := Report{Time: o.Time, Nodes: make([]Node, 0, len(o.Nodes))}
	downNodes := map[string]*corev1.Node{}
	for _, node := range o.Nodes {
		if node == nil {
			continue
		}
		n := evaluateNode(node, leases[node.Name], o.timers[node.UID], latestWrite)
		if n.State.Down() {
			downNodes[n.Name] = node
		}
		report.Nodes = append(report.Nodes, n)
	}
	slices.SortFunc(report.Nodes, func(a, b Node) int { return strings.Compare(a.Name, b.Name) })

	pausedZones := findPausedZones(o.Nodes)
	report.Paused = slices.Compact(slices.Sorted(maps.Values(pausedZones)))
	report.Stranded = listStrandedPods(o, downNodes, pausedZones)
	return report
}

// evaluateNode classifies one node. latestWrite is the latest write to any node's Lease, on the apiserver's clock.
func evaluateNode(node *corev1.Node, lease *coordinationv1.Lease, timers nodeTimers, latestWrite time.Time) Node {
	ready := kubeutil.ReadyCondition(node)
	n := Node{
		Name: node.Name, UID: node.UID, ProviderID: node.Spec.ProviderID, Zone: getZone(node),
		Version: node.Status.NodeInfo.KubeletVersion, ControlPlane: kubeutil.IsControlPlane(node),
		Since: ready.LastTransitionTime.UTC(), DownFor: timers.notReadyFor,
		Heartbeat: evaluateHeartbeat(lease, timers, latestWrite), Renewed: kubeutil.LeaseRenewTime(lease),
		Cordoned: node.Spec.Unschedulable, Flapping: timers.transitionCount >= flapThreshold,
		Pressure: listPressureConditions(node),
	}
	leaseStatus := "the node has no Lease"
	if !n.Renewed.IsZero() {
		leaseStatus = "the Lease was last renewed at " + formatTime(n.Renewed)
	}
	isUnknown := kubeutil.IsKubeletNotReporting(node)
	switch {
	case ready.Status == "" || ready.Reason == "NodeStatusNeverUpdated":
		n.State, n.Since, n.Evidence = StateNeverJoined, node.CreationTimestamp.UTC(), "no kubelet has posted a status"
	case isUnknown && n.Heartbeat == HeartbeatCurrent && (timers.isRenewing || getLeaseWriteTime(lease).After(n.Since)):
		n.State, n.Evidence = StateReturning, "the Ready condition is Unknown, but the Lease has been renewed since"
	case isUnknown:
		n.State, n.Evidence = StateUnreachable, "the Ready condition is Unknown; "+leaseStatus
	case lease != nil && timers.sinceRenewal >= kubeutil.LeaseDuration(lease)*5/4:
		// With the default duration this is 50 s, the controller manager's node-monitor-grace-period.
		n.State, n.Since = StateUnreachable, n.Renewed
		n.Evidence = "the Ready condition is stale: other nodes send heartbeats, but " + leaseStatus
	case ready.Status == corev1.ConditionFalse:
		n.State, n.Evidence = StateNotReady, "the kubelet reports: "+cmp.Or(ready.Message, ready.Reason, "no reason")
	case n.Heartbeat == HeartbeatMissed:
		n.State, n.Evidence = StateReady, "the Ready condition is True, but "+leaseStatus
	default:
		n.State, n.Evidence = StateReady, "the kubelet reports Ready"
	}
	return n
}

// evaluateHeartbeat prefers the timers of a [History]. Without them it compares the Lease's write time
// with that of the other nodes. It never uses spec.renewTime, because a node's clock can be hours off.
func evaluateHeartbeat(lease *coordinationv1.Lease, timers nodeTimers, latestWrite time.Time) Heartbeat {
	switch writeTime := getLeaseWriteTime(lease); {
	case timers.isRenewing:
		return HeartbeatCurrent
	case lease != nil && timers.sinceRenewal >= kubeutil.HeartbeatTimeout(lease):
		return HeartbeatMissed
	case writeTime.IsZero():
		return HeartbeatUnknown
	case latestWrite.Sub(writeTime) > kubeutil.LeaseDuration(lease):
		return HeartbeatMissed
	}
	return HeartbeatCurrent
}

// getLeaseWriteTime returns the last renewal on the apiserver's clock, or the zero time if managedFields lacks it.
func getLeaseWriteTime(lease *coordinationv1.Lease) time.Time {
	if lease == nil {
		return time.Time{}
	}
	for _, entry := range lease.ManagedFields {
		if entry.Time != nil && kubeutil.OwnsField(entry, "renewTime") {
			return entry.Time.Time
		}
	}
	return time.Time{}
}

func listPressureConditions(node *corev1.Node) []string {
	var names []string
	for _, c := range node.Status.Conditions {
		switch c.Type {
		case corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeNetworkUnavailable:
			if c.Status == corev1.ConditionTrue {
				names = append(names, string(c.Type))
			}
		}
	}
	slices.Sort(names)
	return names
}
