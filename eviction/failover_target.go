package eviction

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// apiRequestsTimeout is the part of an action's timeout for apiserver requests, in addition to Fencing.Timeout.
const apiRequestsTimeout = 20 * time.Second

// Target identifies a node that is presumed dead. Only Node is required.
type Target struct {
	Node string
	// UID, if set, prevents a step from acting on a later Node of the same name.
	// The default is the UID that the step first observes.
	UID types.UID
	// Heartbeat, if set, is the renewTime of the node's Lease, which the caller has observed to be
	// overdue. A different renewTime blocks the step. By default the step polls the
	// Lease itself, and acts after 15 consecutive seconds without a renewal.
	Heartbeat time.Time
}

// resolvedTarget is a Target together with its Node, as one call of Next observes it.
type resolvedTarget struct {
	client  kubernetes.Interface
	fencing Fencing
	machine Machine
	// node is nil if the Node is deleted. isReplaced means that a Node with another UID then took its name.
	node       *corev1.Node
	isReplaced bool
	// heartbeat is the overdue renewTime. It is valid once waitForMissedHeartbeat has returned Done.
	heartbeat time.Time
}

// resolveAndDecide implements Next for the steps that have a Target. It validates the input, reads the Node and calls decide.
func (t Target) resolveAndDecide(
	ctx context.Context, client kubernetes.Interface, fencing Fencing, s upgrade.State,
	decide func(context.Context, upgrade.State, resolvedTarget) (upgrade.Decision, error),
) (upgrade.Decision, error) {
	if err := cmp.Or(kubeutil.ValidateClientAndNode(client, t.Node), fencing.validate()); err != nil {
		return upgrade.Decision{}, err
	}
	target := resolvedTarget{client: client, fencing: fencing, machine: Machine{Name: t.Node, UID: t.UID}, heartbeat: t.Heartbeat}
	if len(s.Attempts) > 0 {
		memo := s.Attempts[0].Memo
		target.machine.UID, target.machine.ProviderID = cmp.Or(t.UID, types.UID(memo[memoUID])), memo[memoProviderID]
	}
	d, err := kubeutil.FailOnPermissionDenied(ctx, client, s, func() (upgrade.Decision, error) {
		resolved, err := target.readNode(ctx)
		if err != nil {
			return upgrade.Decision{}, err
		}
		return decide(ctx, s, resolved)
	})
	// A failed poll resets a running timer. If the error persists, the next call returns it.
	if timer := loadHeartbeatTimer(s); upgrade.ClassOf(err) == upgrade.Transient && timer.renewTime != "" && !timer.isExpired {
		return target.storeHeartbeatTimer(heartbeatTimer{}), nil
	}
	return d, err
}

// readNode returns a copy of t with the current Node.
func (t resolvedTarget) readNode(ctx context.Context) (resolvedTarget, error) {
	node, err := kubeutil.GetNode(ctx, t.client, t.machine.Name)
	switch {
	case node == nil:
	case cmp.Or(t.machine.UID, node.UID) == node.UID:
		t.node, t.machine = node, getMachine(node)
	default:
		t.isReplaced = true
	}
	return t, err
}

// decideWithoutNode decides for a step whose Node does not exist.
// An unknown name without a UID or an earlier attempt is probably mistyped, so it is an error.
func (t resolvedTarget) decideWithoutNode(s upgrade.State) (upgrade.Decision, error) {
	if t.machine.UID == "" && len(s.Attempts) == 0 {
		return upgrade.Decision{}, newNoSuchNodeError(t.machine.Name)
	}
	return upgrade.Done("node %s no longer exists", t.machine.Name), nil
}

func (t resolvedTarget) newAliveError() error {
	return newBlockedError(ReasonNodeAlive, t.machine.Name, "the node has sent a heartbeat since it was presumed dead",
		"if a fencer reported it as off, fix the fencer")
}

// verifyStillDead reads the Node and its Lease again. It fails if the kubelet has reported, or the Node was replaced.
func (t resolvedTarget) verifyStillDead(ctx context.Context) error {
	node, err := kubeutil.GetNode(ctx, t.client, t.machine.Name)
	if err != nil {
		return err
	}
	if node != nil && getMachine(node) != t.machine {
		return newBlockedError(ReasonNodeReplaced, node.Name, "the name now belongs to another machine", "observe the cluster again")
	}
	// A kubelet that reconnects may post its status before it renews its Lease.
	if node != nil && t.node != nil && kubeutil.IsKubeletNotReporting(t.node) && !kubeutil.IsKubeletNotReporting(node) {
		return t.newAliveError()
	}
	lease, err := kubeutil.GetLease(ctx, t.client, t.machine.Name)
	if renewTime := kubeutil.LeaseRenewTime(lease); err == nil && !renewTime.IsZero() && !renewTime.Equal(t.heartbeat) {
		return t.newAliveError()
	}
	return err
}

// newAction returns an action whose memo identifies the machine, even after its Node is deleted.
func (t resolvedTarget) newAction(id, summary string, run func(context.Context) error) upgrade.Action {
	return upgrade.Action{
		ID: id, Summary: summary, Repeatable: true, Run: run,
		Memo: map[string]string{memoUID: string(t.machine.UID), memoProviderID: t.machine.ProviderID},
	}
}

type (
	// justifiedFunc makes a destructive change, and records justification in its Event.
	justifiedFunc func(ctx context.Context, justification string) error
	// proposeFunc checks the preconditions of a destructive change, and proposes it as an action.
	proposeFunc func(ctx context.Context, id, summary string, run justifiedFunc) (upgrade.Decision, error)
)

// proposeWithProof is the [proposeFunc] that requires proof. It queries the fencer now, and again
// when the action runs. The action reads the Lease after that, because a fencer may be slow.
func (t resolvedTarget) proposeWithProof(ctx context.Context, id, summary string, run justifiedFunc) (upgrade.Decision, error) {
	if err := t.fencing.checkFenceAllowed(t.machine, t.fencing.checkQuorum(ctx, t.machine)); err != nil {
		return upgrade.Decision{}, err
	}
	if _, err := t.fencing.proveOff(ctx, t.machine); err != nil {
		return upgrade.Decision{}, err
	}
	action := t.newAction(id, summary, func(ctx context.Context) error {
		evidence, err := t.fencing.proveOff(ctx, t.machine)
		if err != nil {
			return err
		}
		if err := t.verifyStillDead(ctx); err != nil {
			return err
		}
		return run(ctx, "the machine is off and stays off: "+evidence)
	})
	action.Timeout = t.fencing.timeout() + apiRequestsTimeout
	return upgrade.Do(action), nil
}

// recordEvent creates a Kubernetes Event for a change that has been made. The change is never
// repeated to record it, so the request gets shutdownGracePeriod to finish if ctx ends.
func (t resolvedTarget) recordEvent(ctx context.Context, reason, message string) error {
	ctx, cancel := syncutil.WithGracePeriod(ctx, shutdownGracePeriod)
	defer cancel()
	now, machine := metav1.Now(), t.machine
	_, err := t.client.CoreV1().Events(metav1.NamespaceDefault).Create(ctx, &corev1.Event{
		Name:           "quorate." + strings.ToLower(rand.Text()),
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: machine.Name, UID: machine.UID},
		Type:           corev1.EventTypeNormal, Reason: reason, Message: fmt.Sprintf("%.1000s", redact.String(message)),
		Source: corev1.EventSource{Component: fieldManager}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	if err != nil {
		// The error is not wrapped, so that a denied Event does not fail a step whose change was permitted.
		return fmt.Errorf("record the Event %s for node %s: %s", reason, machine.Name, err.Error())
	}
	return nil
}
