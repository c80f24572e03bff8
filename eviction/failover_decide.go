package eviction

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// staleNodeAge is how long a node must be unreachable before it stops counting as a control-plane member
	// and, if it has no pods to reschedule, towards Policy.BrakePercent. The Nodes of replaced
	// machines would otherwise block remediations permanently.
	staleNodeAge = time.Hour
	// maxObservedDowntime bounds the part of Policy.DeleteAfter that this process must have observed itself.
	// The rest is taken from the Ready condition, so that a restart does not reset the whole period.
	maxObservedDowntime = 10 * time.Minute
)

// JudgeFailover plans the remediations for the nodes that are down, have missed a heartbeat or have
// returned. It is a pure function: it checks which of the policy's functions are set, but calls none.
func JudgeFailover(o FailoverObservation, p Policy) (Plan, error) {
	if err := p.validate(); err != nil {
		return Plan{}, err
	}
	planner := failoverPlanner{FailoverObservation: o, policy: p, zones: map[string]*nodeCount{}}
	planner.countNodes()
	for _, n := range o.Report.Nodes {
		if u, ok := planner.findUnhealthy(n); ok {
			planner.planNode(n, u)
		}
	}
	planner.plan.Holds = planner.plan.Holds.Sorted()
	return planner.plan, nil
}

type nodeCount struct{ total, down int }

func (c *nodeCount) add(isDown bool) {
	c.total++
	if isDown {
		c.down++
	}
}

// failoverPlanner holds the state of one call of [JudgeFailover].
type failoverPlanner struct {
	FailoverObservation
	policy Policy
	plan   Plan

	cluster, controlPlane nodeCount
	zones                 map[string]*nodeCount
	// isStoppingMember means that a control-plane machine is being powered off, which no quorum check reflects yet.
	isStoppingMember bool
}

// hasStoppedHeartbeats reports whether the node's kubelet has stopped renewing its Lease, or has never created one.
// The fencer is queried only for such nodes.
func hasStoppedHeartbeats(n nodehealth.Node) bool {
	hasNoLease := n.State == nodehealth.StateNeverJoined && n.Renewed.IsZero() && n.DownFor >= kubeutil.HeartbeatTimeout(nil)
	return n.State == nodehealth.StateUnreachable || n.Heartbeat == nodehealth.HeartbeatMissed || hasNoLease
}

func getReportedMachine(n nodehealth.Node) Machine {
	return Machine{Name: n.Name, UID: n.UID, ProviderID: n.ProviderID}
}

func (p *failoverPlanner) findUnhealthy(n nodehealth.Node) (UnhealthyNode, bool) {
	u := p.UnhealthyNodes[n.Name]
	return u, u.Node != nil && u.Node.UID == n.UID
}

// explainUnproven returns why the machine is not proven to be powered off, or "" if it is.
func (p *failoverPlanner) explainUnproven(n nodehealth.Node, u UnhealthyNode) string {
	if !hasStoppedHeartbeats(n) {
		return "the kubelet still sends heartbeats"
	}
	return p.policy.Fencing.explainUnproven(getReportedMachine(n), u.Proof, u.FencerErr)
}

// isOutageExplained reports whether the node is down for a known cause, so that it does not indicate a mass outage.
func (p *failoverPlanner) isOutageExplained(n nodehealth.Node) bool {
	u, ok := p.findUnhealthy(n)
	return ok && (p.explainUnproven(n, u) == "" || p.isStale(n) && !slices.ContainsFunc(u.Pods, ClassifiedPod.needsRescheduling))
}

// isStale reports whether the Node probably has no machine any more.
func (p *failoverPlanner) isStale(n nodehealth.Node) bool {
	return n.State == nodehealth.StateNeverJoined || n.State == nodehealth.StateUnreachable && p.Report.Time.Sub(n.Since) > staleNodeAge
}

func (p *failoverPlanner) countNodes() {
	for _, n := range p.Report.Nodes {
		isDown := n.State.Down() || hasStoppedHeartbeats(n)
		if n.ControlPlane {
			if !p.isStale(n) {
				p.controlPlane.add(isDown)
			}
			p.isStoppingMember = p.isStoppingMember || p.UnhealthyNodes[n.Name].PoweringOff
		}
		if p.zones[n.Zone] == nil {
			p.zones[n.Zone] = &nodeCount{}
		}
		if !p.isOutageExplained(n) {
			p.cluster.add(isDown)
			p.zones[n.Zone].add(isDown)
		}
	}
}

// checkMassOutage returns an error if the node's cluster or zone has reached Policy.BrakePercent.
func (p *failoverPlanner) checkMassOutage(n nodehealth.Node) error {
	if p.isOutageExplained(n) {
		return nil
	}
	threshold := cmp.Or(p.policy.BrakePercent, 50)
	checkScope := func(count nodeCount, scope string) error {
		if count.down < 2 || count.down*100 < count.total*threshold {
			return nil
		}
		message := fmt.Sprintf("mass outage: %d of %d nodes in %s are down and not proven off, and the threshold is %d%%",
			count.down, count.total, scope, threshold)
		return newBlockedError(ReasonMassOutage, n.Name, message, "check the network; nodes that a fencer proves off are still fenced")
	}
	if err := checkScope(p.cluster, "the cluster"); err != nil || n.Zone == "" {
		return err
	}
	return checkScope(*p.zones[n.Zone], "zone "+n.Zone)
}

func (p *failoverPlanner) planNode(n nodehealth.Node, u UnhealthyNode) {
	if isFenced(u.Node) && !hasStoppedHeartbeats(n) && hasReturned(u.Node, n.Renewed) {
		p.addRemediation(RemediationUnfence, n)
		return
	}
	if IsRebooting(u.Node, p.Report.Time) { // A fencer can observe a machine as off in the middle of a power cycle.
		message := "the node is being rebooted, and is not remediated before " + u.Node.Annotations[RebootAnnotation]
		p.addHold(upgrade.Info, newBlockedError(ReasonRebooting, n.Name, message, ""))
		return
	}
	unprovenCause := p.explainUnproven(n, u)
	if unprovenCause == "" {
		err := p.checkFenceAllowed(n, u)
		if err == nil {
			p.planFence(n, u)
			return
		}
		p.addHold(upgrade.Critical, err)
	}
	if n.State.Down() {
		p.planWithoutFence(n, u, unprovenCause)
	}
}

// IsRebooting reports whether the node has a [RebootAnnotation] that is still in effect at the given time.
func IsRebooting(node *corev1.Node, at time.Time) bool {
	deadline, err := time.Parse(time.RFC3339, node.Annotations[RebootAnnotation])
	return err == nil && at.Before(deadline)
}

// checkFenceAllowed returns an error if a node that is proven off must still not be fenced.
// If etcd would have no quorum without the node, yet the apiserver responds, the proof is wrong.
func (p *failoverPlanner) checkFenceAllowed(n nodehealth.Node, u UnhealthyNode) error {
	fencing, members := p.policy.Fencing, p.controlPlane
	if p.isStale(n) {
		members.add(true) // countNodes has left it out, but it counts for its own fence.
	}
	err := fencing.checkFenceAllowed(getReportedMachine(n), u.QuorumErr)
	if err != nil || fencing.CanLose != nil || !runsEtcd(u) || 2*members.down < members.total {
		return err
	}
	return newQuorumError(n.Name, fmt.Sprintf("it runs an etcd member, and only %d of %d control-plane nodes are up",
		members.total-members.down, members.total))
}

func runsEtcd(u UnhealthyNode) bool {
	_, hasRole := u.Node.Labels["node-role.kubernetes.io/etcd"]
	return hasRole || slices.ContainsFunc(u.Pods, func(c ClassifiedPod) bool {
		return c.Pod != nil && kubeutil.IsMirrorPod(c.Pod) && c.Pod.Labels["component"] == "etcd"
	})
}

func (p *failoverPlanner) planFence(n nodehealth.Node, u UnhealthyNode) {
	taint := findOutOfServiceTaint(u.Node)
	isLeft := func(c ClassifiedPod) bool { return c.Pod != nil && needsForceDelete(c.Pod, taint) }
	switch {
	case taint == nil || slices.ContainsFunc(u.Pods, isLeft):
		p.addRemediation(RemediationFence, n)
	case p.isDeletionDue(n):
		p.planDeletion(n, u)
	}
}

// isDeletionDue reports whether the node has been unreachable for Policy.DeleteAfter.
func (p *failoverPlanner) isDeletionDue(n nodehealth.Node) bool {
	delay := p.policy.DeleteAfter
	return delay > 0 && n.State.Down() && n.State != nodehealth.StateNotReady &&
		p.Report.Time.Sub(n.Since) >= delay && n.DownFor >= max(p.policy.gracePeriod(), min(delay, maxObservedDowntime))
}

// planWithoutFence plans for a node that is down but may still be running.
// unprovenCause is empty if the node is proven off but must not be fenced.
func (p *failoverPlanner) planWithoutFence(n nodehealth.Node, u UnhealthyNode, unprovenCause string) {
	evictable, tolerating, stateful := partitionPods(n, u.Pods)
	needsProof := len(stateful) > 0 && unprovenCause != ""
	if needsProof {
		p.addHold(upgrade.Warning, newNotProvenOffError(n.Name, unprovenCause+", so these pods stay: "+kubeutil.JoinNames(stateful, 10)))
	}
	if len(tolerating) > 0 {
		message := "the tolerations of these pods have not expired: " + kubeutil.JoinNames(tolerating, 10)
		p.addHold(upgrade.Info, newBlockedError(nodehealth.ReasonTolerated, n.Name, message, ""))
	}

	needsPowerOff := needsProof && p.policy.Fencing.PowerOff != nil &&
		n.State == nodehealth.StateUnreachable && u.FencerErr == nil && !u.PoweringOff
	if len(evictable) == 0 && !needsPowerOff && !p.isDeletionDue(n) {
		return
	}
	if err := p.checkMassOutage(n); err != nil {
		p.addHold(upgrade.Critical, err)
		p.plan.MassOutageNodes = append(p.plan.MassOutageNodes, n.UID)
		return
	}
	// The grace period restarts when a mass outage ends, so that the last nodes to reconnect keep their pods.
	grace := p.policy.gracePeriod()
	if n.DownFor < grace || !u.LastMassOutage.IsZero() && p.Report.Time.Sub(u.LastMassOutage) < grace {
		p.addHold(upgrade.Info, newBlockedError(ReasonGracePeriod, n.Name, fmt.Sprintf("the grace period of %v has not ended", grace), ""))
		return
	}
	if len(evictable) > 0 {
		p.addRemediation(RemediationEvictStateless, n)
	}
	if needsPowerOff {
		p.planPowerOff(n, u)
	} else if len(evictable) == 0 {
		p.planDeletionWithoutProof(n, u, unprovenCause)
	}
}

// partitionPods names the pods that need rescheduling, grouped by whether and why they must stay.
func partitionPods(n nodehealth.Node, pods []ClassifiedPod) (evictable, tolerating, stateful []string) {
	for _, c := range pods {
		switch {
		case !c.needsRescheduling():
		case !c.Stateless:
			stateful = append(stateful, kubeutil.ObjectKey(c.Pod)+" ("+c.Message+")")
		case c.isEvictable(n.State != nodehealth.StateNotReady, n.DownFor):
			evictable = append(evictable, kubeutil.ObjectKey(c.Pod))
		default:
			tolerating = append(tolerating, kubeutil.ObjectKey(c.Pod))
		}
	}
	return evictable, tolerating, stateful
}

func (p *failoverPlanner) planPowerOff(n nodehealth.Node, u UnhealthyNode) {
	err := p.policy.Fencing.checkPowerOffAllowed(getReportedMachine(n), n.ControlPlane, u.QuorumErr)
	if err == nil && n.ControlPlane && p.isStoppingMember {
		err = newQuorumError(n.Name, "another control-plane machine is being powered off")
	}
	if err != nil {
		p.addHold(upgrade.Critical, err)
		return
	}
	p.isStoppingMember = p.isStoppingMember || n.ControlPlane
	p.addRemediation(RemediationPowerOff, n)
}

func (p *failoverPlanner) planDeletionWithoutProof(n nodehealth.Node, u UnhealthyNode, unprovenCause string) {
	err := p.policy.Fencing.checkFenceAllowed(getReportedMachine(n), u.QuorumErr)
	switch {
	case unprovenCause == "": // planNode has already added the hold.
	case err != nil:
		p.addHold(upgrade.Warning, err)
	case isStatefulNode(u.Node) || !areSafeToDelete(u.Pods, n.DownFor):
		message := unprovenCause + ", so the Node is not deleted: it has more than stateless pods"
		p.addHold(upgrade.Warning, newNotProvenOffError(n.Name, message))
	default:
		p.planDeletion(n, u)
	}
}

// planDeletion never deletes a Node that has an embedded etcd member, because a failover holds no cluster lock.
func (p *failoverPlanner) planDeletion(n nodehealth.Node, u UnhealthyNode) {
	if member := kubeutil.FindEmbeddedEtcdMember(u.Node); member != "" {
		p.addHold(upgrade.Warning, newEmbeddedMemberError(n.Name, member))
		return
	}
	p.addRemediation(RemediationDeleteNode, n)
}

func (p *failoverPlanner) addRemediation(kind RemediationKind, n nodehealth.Node) {
	target := Target{Node: n.Name, UID: n.UID, Heartbeat: n.Renewed}
	p.plan.Remediations = append(p.plan.Remediations, Remediation{Kind: kind, Target: target, DownFor: n.DownFor})
}

func (p *failoverPlanner) addHold(severity upgrade.Severity, cause error) {
	p.plan.Holds = append(p.plan.Holds, upgrade.FindingOf(severity, cause))
}
