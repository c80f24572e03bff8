package eviction

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
)

// FailoverObservation is the input of [JudgeFailover]. [Failover.Observe] returns one.
type FailoverObservation struct {
	// Report must come from an observation recorded in a [nodehealth.History].
	Report nodehealth.Report
	// UnhealthyNodes holds, by name, the nodes that are down, returning or fenced, or have missed a heartbeat.
	// A node that is absent here gets no remediation, but still counts towards [Policy.BrakePercent].
	UnhealthyNodes map[string]UnhealthyNode
}

// UnhealthyNode holds the details of one node that may need a remediation.
type UnhealthyNode struct {
	Node *corev1.Node
	Pods []ClassifiedPod
	// Proof and FencerErr are the results of [Fencing.IsOff], and QuorumErr is that of [Fencing.CanLose].
	Proof                Proof
	FencerErr, QuorumErr error
	// PoweringOff means that [Fencing.PowerOff] was called for the machine within the last minute.
	PoweringOff bool
	// LastMassOutage is the time of the last report for which [Plan.MassOutageNodes] listed the node.
	LastMassOutage time.Time
}

// recordSample reads the Nodes and Leases, and records them in the history.
func (f *Failover) recordSample(ctx context.Context, cache cacheFunc) (nodehealth.Observation, error) {
	if cache == nil {
		return nodehealth.Observe(ctx, f.Client, nodehealth.Options{History: &f.history, SkipPods: true})
	}
	f.sampleMu.Lock()
	defer f.sampleMu.Unlock()
	sample, err := cache()
	if err != nil {
		f.history.ResetTimers()
		return nodehealth.Observation{}, err
	}
	return f.history.Record(sample), nil
}

// observe also updates f.nodes. The caller must hold f.reconcileMu.
func (f *Failover) observe(ctx context.Context, cache cacheFunc) (FailoverObservation, error) {
	sample, err := f.recordSample(ctx, cache)
	if err != nil {
		return FailoverObservation{}, err
	}
	o := FailoverObservation{Report: nodehealth.Judge(sample), UnhealthyNodes: map[string]UnhealthyNode{}}
	states := map[types.UID]*nodeState{}
	var due []*nodeState
	for _, node := range sample.Nodes {
		if node == nil {
			continue
		}
		n, _ := o.Report.Node(node.Name)
		// A returning node keeps its state, and with it its grace period, because it may come back NotReady.
		if n.State == nodehealth.StateReady && !hasStoppedHeartbeats(n) && !isFenced(node) {
			continue
		}
		state := cmp.Or(f.nodes[node.UID], &nodeState{})
		if hasStoppedHeartbeats(n) && !state.renewTime.Equal(n.Renewed) {
			state.inspectedAt = time.Time{} // A proof from before the last heartbeat is invalid.
		}
		state.Node, state.renewTime, states[node.UID] = node, n.Renewed, state
		if sample.Time.Sub(state.inspectedAt) >= resyncInterval {
			due = append(due, state)
		}
	}
	f.nodes = states

	// In a mass outage one batch cannot inspect all nodes, so the least recently inspected go first.
	slices.SortStableFunc(due, func(a, b *nodeState) int { return a.inspectedAt.Compare(b.inspectedAt) })
	err = runBatch(due, func(state *nodeState) error {
		n, _ := o.Report.Node(state.Node.Name)
		return f.inspectNode(ctx, state, n, sample.Time)
	})
	for _, state := range states {
		if !state.inspectedAt.IsZero() {
			state.PoweringOff = sample.Time.Sub(state.poweredOffAt) < powerOffRetryInterval
			o.UnhealthyNodes[state.Node.Name] = state.UnhealthyNode
		}
	}
	return o, err
}

// inspectNode queries the fencer, classifies the node's pods, and stores the results in state.
func (f *Failover) inspectNode(ctx context.Context, state *nodeState, n nodehealth.Node, now time.Time) error {
	fencing, machine := f.Policy.Fencing, getReportedMachine(n)
	ctx, cancel := context.WithTimeout(ctx, observeTimeout+2*fencing.timeout())
	defer cancel()
	state.inspectedAt = time.Time{}
	result := UnhealthyNode{Node: state.Node, LastMassOutage: state.LastMassOutage}
	if hasStoppedHeartbeats(n) {
		result.Proof, result.FencerErr = fencing.queryFencer(ctx, machine)
		result.QuorumErr = fencing.checkQuorum(ctx, machine)
	}
	pods, _, err := kubeutil.ListPods(ctx, f.Client, n.Name)
	if err != nil {
		return err
	}
	// A fence deletes stateless and stateful pods alike, so it need not wait for their owners to be read.
	willBeFenced := fencing.explainUnproven(machine, result.Proof, result.FencerErr) == "" &&
		fencing.checkPowerOffAllowed(machine, n.ControlPlane, result.QuorumErr) == nil
	cached := map[types.UID]ClassifiedPod{}
	for _, p := range state.Pods {
		cached[p.Pod.UID] = p
	}
	var unclassified []*corev1.Pod
	for _, pod := range pods {
		switch p := cached[pod.UID]; {
		case p.Stateless: // EvictStateless classifies the pod again before it evicts it.
			p.Pod = pod
			result.Pods = append(result.Pods, p)
		case willBeFenced:
			result.Pods = append(result.Pods, ClassifiedPod{Pod: pod, Message: "not classified, because the machine was proven off"})
		default:
			unclassified = append(unclassified, pod)
		}
	}
	classified, err := classifyPods(ctx, f.Client, unclassified)
	if err != nil {
		return err
	}
	result.Pods = append(result.Pods, classified...)
	state.UnhealthyNode, state.inspectedAt = result, now
	return nil
}
