package eviction

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// DeleteNode deletes a Node whose machine is permanently gone, and all its pods.
// It never deletes a later Node of the same name, and waits while the node sends heartbeats.
//
// It requires proof from Fencing.IsOff, unless the node is an unreachable worker
// with no volumes and only stateless and DaemonSet pods. A caller that has
// destroyed the machine passes [ConfirmDestroyed]:
//
//	eviction.DeleteNode{
//		Client:  client,
//		Target:  eviction.Target{Node: "cp1"},
//		Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed},
//	}
//
// It first fences a node that has volumes, as [Fence] does, because Kubernetes
// takes six minutes to detach volumes from a deleted Node.
type DeleteNode struct {
	Client  kubernetes.Interface
	Target  Target
	Fencing Fencing
	// DownFor is how long the node has been down. Proof is required if a pod's toleration is longer.
	DownFor time.Duration
	// CanRemoveMember returns nil if etcd keeps its quorum without the named member. It is required for a k3s or RKE2
	// server with embedded etcd, whose member is removed with its Node. The run must hold etcd's cluster lock.
	// DeleteNode of package k3s provides both.
	CanRemoveMember func(ctx context.Context, member string) error
}

// Name implements [upgrade.Step].
func (n DeleteNode) Name() string { return stepDeleteNode + n.Target.Node }

// Preview implements [upgrade.Previewer].
func (n DeleteNode) Preview(context.Context, upgrade.State) ([]upgrade.Action, error) {
	actions := []upgrade.Action{{Summary: n.Name() + " and its pods", PointOfNoReturn: true}}
	return actions, kubeutil.ValidateClientAndNode(n.Client, n.Target.Node)
}

// Next implements [upgrade.Step].
func (n DeleteNode) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return n.Target.resolveAndDecide(ctx, n.Client, n.Fencing, s, n.decide)
}

func (n DeleteNode) decide(ctx context.Context, s upgrade.State, t resolvedTarget) (upgrade.Decision, error) {
	if t.isReplaced {
		return upgrade.Done("node %s is deleted, and a new Node has its name", n.Target.Node), nil
	}
	allPods, _, err := kubeutil.ListPods(ctx, n.Client, n.Target.Node)
	if err != nil {
		return upgrade.Decision{}, err
	}
	pods := slices.DeleteFunc(slices.Clone(allPods), isForceDeleted)
	if t.node == nil && len(pods) == 0 {
		return upgrade.Done("node %s and its pods are deleted", n.Target.Node), nil
	}
	if d, err := t.waitForMissedHeartbeat(ctx, s); err != nil || !d.IsDone() {
		return d, err
	}
	if err := n.checkMemberRemoval(ctx, t.node); err != nil {
		return upgrade.Decision{}, err
	}
	needsProof, err := n.isProofRequired(ctx, t, pods)
	if err != nil {
		return upgrade.Decision{}, err
	}
	propose := t.proposeWithoutProof
	if needsProof {
		propose = t.proposeWithProof
	}

	// The Node is deleted before its pods. Otherwise DaemonSets would create new pods on it.
	if t.node == nil {
		return t.proposeForceDelete(ctx, pods, propose)
	}
	if len(t.node.Status.VolumesAttached) > 0 {
		if d, err := t.decideFence(ctx, s, allPods); err != nil || !d.IsDone() {
			return d, err
		}
	}
	d, err := propose(ctx, actionDeleteNode, n.Name(), t.deleteNode)
	if err == nil && t.node.DeletionTimestamp != nil {
		finalizers := kubeutil.JoinNames(t.node.Finalizers, 5)
		return upgrade.Wait(upgrade.ReasonProgressing, "node %s still has finalizers: %s", n.Target.Node, finalizers), nil
	}
	d.Action.PointOfNoReturn = true
	return d, err
}

func newEmbeddedMemberError(node, member string) *upgrade.Error {
	return upgrade.Invalidf(ReasonNodeHasEtcdMember, "deleting the Node would remove the etcd member %s", member).
		On("node " + node).WithHint("use k3s.DeleteNode, which checks the quorum under the cluster lock")
}

func (n DeleteNode) checkMemberRemoval(ctx context.Context, node *corev1.Node) error {
	member := kubeutil.FindEmbeddedEtcdMember(node)
	switch {
	case member == "":
		return nil
	case n.CanRemoveMember == nil:
		return newEmbeddedMemberError(node.Name, member)
	}
	return n.CanRemoveMember(ctx, member)
}

// isProofRequired reports whether the deletion must rest on the fencer's proof.
// It is also true whenever there is one, so that the Event records the evidence.
func (n DeleteNode) isProofRequired(ctx context.Context, t resolvedTarget, pods []*corev1.Pod) (bool, error) {
	if t.node != nil && (!kubeutil.IsKubeletNotReporting(t.node) || isStatefulNode(t.node)) {
		return true, nil
	}
	if _, err := n.Fencing.proveOff(ctx, t.machine); err == nil {
		return true, nil
	}
	classified, err := classifyPods(ctx, n.Client, pods)
	return !areSafeToDelete(classified, n.DownFor), err
}

func (t resolvedTarget) deleteNode(ctx context.Context, justification string) error {
	opts := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(t.machine.UID))}
	if err := t.client.CoreV1().Nodes().Delete(ctx, t.machine.Name, opts); !isDeleted(err) {
		return fmt.Errorf("delete node %s: %w", t.machine.Name, err)
	}
	return t.recordEvent(ctx, "NodeDeleted", "Deleted the Node, because "+justification)
}

// proposeWithoutProof is the [proposeFunc] for a node that has only pods that are safe to delete.
func (t resolvedTarget) proposeWithoutProof(ctx context.Context, id, summary string, run justifiedFunc) (upgrade.Decision, error) {
	action := t.newAction(id, summary, func(ctx context.Context) error {
		if err := t.verifyStillDead(ctx); err != nil {
			return err
		}
		return run(ctx, "the node is unreachable and had only stateless pods")
	})
	return upgrade.Do(action), t.fencing.checkFenceAllowed(t.machine, t.fencing.checkQuorum(ctx, t.machine))
}

// isStatefulNode reports whether the Node itself, regardless of its pods, requires proof before its deletion.
func isStatefulNode(node *corev1.Node) bool {
	return kubeutil.IsControlPlane(node) || len(node.Status.VolumesAttached) > 0
}

func areSafeToDelete(pods []ClassifiedPod, downFor time.Duration) bool {
	return !slices.ContainsFunc(pods, func(c ClassifiedPod) bool { return !c.isSafeToDelete(downFor) })
}
