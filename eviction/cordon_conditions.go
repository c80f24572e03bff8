package eviction

import (
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/upgrade"
)

// The Node conditions of KEP-5683. k8s.io/api names them from v0.37, but every apiserver stores them.
//
// They are advisory: no step decides by them, and a drain that may not patch nodes/status
// proceeds without them. As in that KEP, the last writer wins.
const (
	nodeDrainInProgress corev1.NodeConditionType = "DrainInProgress"
	nodeDrained         corev1.NodeConditionType = "Drained"
)

func isOwnCondition(c corev1.NodeCondition) bool {
	return (c.Type == nodeDrainInProgress || c.Type == nodeDrained) && strings.HasPrefix(c.Reason, conditionReasonPrefix)
}

// getDrainCondition returns a condition that a [Drain] has set, or the zero value.
// Both conditions have the same reason and message.
func getDrainCondition(node *corev1.Node) corev1.NodeCondition {
	if i := slices.IndexFunc(node.Status.Conditions, isOwnCondition); i >= 0 {
		return node.Status.Conditions[i]
	}
	return corev1.NodeCondition{}
}

// newInterruption returns the update that ends DrainInProgress if this claim has set it, and an empty update otherwise.
func (c cordonClaim) newInterruption(node *corev1.Node) nodeUpdate {
	if current := getDrainCondition(node); current.Reason == conditionStarted && strings.HasPrefix(current.Message, c.String()) {
		return nodeUpdate{conditionReason: conditionIncomplete, conditionMessage: current.Message}
	}
	return nodeUpdate{}
}

// isConditionPatchRejected reports whether a step that still observes outdated conditions should stop
// proposing the action. The second attempt covers a denial by an apiserver that was starting.
func isConditionPatchRejected(s upgrade.State, actionID string) bool {
	attempt, _ := s.Attempt(actionID)
	return attempt.Outcome == upgrade.OutcomeReturned && attempt.Count >= 2
}

// patchConditions applies the update's conditions and returns the current node. It sends
// no request if nothing changes. An error status other than a conflict is ignored,
// so that a denial or a failing admission webhook blocks no cordon and no uncordon.
func (u nodeUpdate) patchConditions(ctx context.Context, client kubernetes.Interface, node *corev1.Node) (*corev1.Node, error) {
	conditions := slices.Clone(node.Status.Conditions)
	switch current := getDrainCondition(node); {
	case u.removesConditions && current.Reason != "":
		conditions = slices.DeleteFunc(conditions, isOwnCondition)
	case u.conditionReason != "" && (current.Reason != u.conditionReason || current.Message != u.conditionMessage):
		conditions = u.setCondition(conditions, nodeDrainInProgress, u.conditionReason == conditionStarted)
		conditions = u.setCondition(conditions, nodeDrained, u.conditionReason == conditionCompleted)
	default:
		return node, nil
	}
	// A merge patch replaces the whole list. The resource version protects the kubelet's conditions.
	patch := jsonObject{"metadata": jsonObject{"resourceVersion": node.ResourceVersion}, "status": jsonObject{"conditions": conditions}}
	patched, err := sendMergePatch(ctx, client, node.Name, patch, "status")
	if _, isStatus := errors.AsType[*apierrors.StatusError](err); isStatus && !apierrors.IsConflict(err) {
		return node, nil
	}
	return patched, err
}

func (u nodeUpdate) setCondition(conditions []corev1.NodeCondition, kind corev1.NodeConditionType, isTrue bool) []corev1.NodeCondition {
	now := metav1.Now()
	condition := corev1.NodeCondition{
		Type: kind, Status: corev1.ConditionFalse, Reason: u.conditionReason, Message: u.conditionMessage,
		LastHeartbeatTime: now, LastTransitionTime: now,
	}
	if isTrue {
		condition.Status = corev1.ConditionTrue
	}
	i := slices.IndexFunc(conditions, func(c corev1.NodeCondition) bool { return c.Type == kind })
	if i < 0 {
		return append(conditions, condition)
	}
	if conditions[i].Status == condition.Status {
		condition.LastTransitionTime = conditions[i].LastTransitionTime
	}
	conditions[i] = condition
	return conditions
}
