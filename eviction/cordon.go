package eviction

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// Uncordon removes the cordon and the Node conditions that a [Drain] with the same owner set.
// The node stays cordoned, and the step's result says so, if another owner or run has
// drained it too or if the cordon is not a Drain's. It also cancels the owner's unfinished surges.
type Uncordon struct {
	Client kubernetes.Interface
	Node   string
	// Owner must equal [Drain.Owner], and has the same default.
	Owner string
}

// Name implements [upgrade.Step].
func (u Uncordon) Name() string { return stepUncordon + u.Node }

// Preview implements [upgrade.Previewer].
func (u Uncordon) Preview(context.Context, upgrade.State) ([]upgrade.Action, error) {
	actions := []upgrade.Action{{Summary: u.Name() + ", unless the cordon is someone else's"}}
	return actions, kubeutil.ValidateClientAndNode(u.Client, u.Node)
}

// Next implements [upgrade.Step].
func (u Uncordon) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := kubeutil.ValidateClientAndNode(u.Client, u.Node); err != nil {
		return upgrade.Decision{}, err
	}
	return kubeutil.FailOnPermissionDenied(ctx, u.Client, s, func() (upgrade.Decision, error) {
		node, err := kubeutil.GetNode(ctx, u.Client, u.Node)
		switch {
		case err != nil:
			return upgrade.Decision{}, err
		case node == nil:
			return upgrade.Done("node %s does not exist", u.Node), nil
		}
		if decision, err := restoreReleasedPods(ctx, u.Client, node, newCordonClaim(u.Owner, s)); err != nil || !decision.IsDone() {
			return decision, err
		}
		return u.decide(s, node), nil
	})
}

func (u Uncordon) decide(s upgrade.State, node *corev1.Node) upgrade.Decision {
	propose := func(summary string, update nodeUpdate) upgrade.Decision {
		return upgrade.Do(update.newAction(u.Client, node, actionUncordon, summary))
	}
	claim := newCordonClaim(u.Owner, s)
	owner, owners, otherRuns := escapeOwner(claim.owner), listCordonOwners(node), claim.listOtherRuns(node)
	otherOwners := strings.Join(slices.DeleteFunc(slices.Clone(owners), func(o string) bool { return o == owner }), ",")
	isSharedWithRuns := claim.owner == defaultOwner && len(otherRuns) > 0
	removal := nodeUpdate{removesConditions: true, annotations: jsonObject{CordonAnnotation: nil, runsAnnotation: nil}}

	switch {
	case isSharedWithRuns && claim.runID != "" && claim.isRecorded(node):
		update := claim.newInterruption(node)
		update.annotations = jsonObject{runsAnnotation: joinAnnotation(otherRuns)}
		return propose("leave the cordon of node "+u.Node+" to the other runs", update)
	case isSharedWithRuns:
		return upgrade.Done("node %s stays cordoned by the runs %s", u.Node, strings.Join(otherRuns, ", "))
	case slices.Contains(owners, owner) && otherOwners == "":
		removal.spec = jsonObject{"unschedulable": nil}
		return propose(u.Name(), removal)
	case slices.Contains(owners, owner):
		update := cordonClaim{owner: claim.owner}.newInterruption(node)
		update.annotations = jsonObject{CordonAnnotation: otherOwners, runsAnnotation: joinAnnotation(otherRuns)}
		return propose("leave the cordon of node "+u.Node+" to "+otherOwners, update)
	case slices.Contains(splitAnnotation(node, CordonAnnotation), owner):
		return propose("remove the annotation of an earlier cordon from node "+u.Node, removal)
	}

	message := "node " + u.Node + " is schedulable"
	if node.Spec.Unschedulable {
		message = "node " + u.Node + " stays cordoned by " + cmp.Or(otherOwners, "someone else")
	}
	if len(owners) == 0 && getDrainCondition(node).Reason != "" {
		if !isConditionPatchRejected(s, actionUncordon) {
			return propose("remove the drain conditions from node "+u.Node, nodeUpdate{removesConditions: true})
		}
		message += "; warning: its drain conditions remain, because the apiserver rejects the patch of nodes/status"
	}
	return upgrade.Done("%s", message)
}

// CordonedBy reports whether a [Drain] with this owner holds the node's cordon.
func CordonedBy(node *corev1.Node, owner string) bool {
	return node != nil && slices.Contains(listCordonOwners(node), escapeOwner(owner))
}

// listCordonOwners returns the escaped owners of the node's cordon, or nil if no [Drain] holds it.
func listCordonOwners(node *corev1.Node) []string {
	// The annotation survives "kubectl uncordon" and a later "kubectl cordon", so the field manager decides.
	if !node.Spec.Unschedulable || cmp.Or(getCordonManager(node).Manager, fieldManager) != fieldManager {
		return nil
	}
	return splitAnnotation(node, CordonAnnotation)
}

// getCordonManager returns the managedFields entry of spec.unschedulable, which records who set it and when.
func getCordonManager(node *corev1.Node) metav1.ManagedFieldsEntry {
	for _, entry := range node.ManagedFields {
		if kubeutil.OwnsField(entry, "unschedulable") {
			return entry
		}
	}
	return metav1.ManagedFieldsEntry{}
}

// newCordonAction returns the action that cordons the node and adds claim to the cordon's owners.
func newCordonAction(client kubernetes.Interface, node *corev1.Node, claim cordonClaim) upgrade.Action {
	owners, runs := append(listCordonOwners(node), escapeOwner(claim.owner)), claim.listOtherRuns(node)
	slices.Sort(owners)
	if claim.runID != "" {
		runs = append(runs, claim.formatEntry())
	}
	action := nodeUpdate{
		conditionReason: conditionStarted, conditionMessage: claim.String(),
		annotations: jsonObject{CordonAnnotation: joinAnnotation(slices.Compact(owners)), runsAnnotation: joinAnnotation(runs)},
		spec:        jsonObject{"unschedulable": true},
	}.newAction(client, node, actionCordon, "cordon node "+node.Name)
	action.Memo = newCordonMemo(node)
	return action
}

type jsonObject = map[string]any

// nodeUpdate is a change to a node's drain conditions, annotations and spec. Zero fields change nothing.
type nodeUpdate struct {
	conditionReason, conditionMessage string
	removesConditions                 bool
	annotations, spec                 jsonObject
}

// newAction returns an action that applies the update, provided that the node has not changed since it was read.
//
// The status and the spec cannot be patched in one request. The conditions go first, because
// steps decide by the cordon: after a crash between the two, the same action is proposed again.
func (u nodeUpdate) newAction(client kubernetes.Interface, node *corev1.Node, id, summary string) upgrade.Action {
	return upgrade.Action{ID: id, Summary: summary, Repeatable: true, Run: func(ctx context.Context) error {
		node, err := u.patchConditions(ctx, client, node)
		if err != nil || u.annotations == nil {
			return err
		}
		return patchNode(ctx, client, node, u.annotations, u.spec)
	}}
}

// patchNode changes annotations and spec atomically, provided that the node has not changed since it was read.
func patchNode(ctx context.Context, client kubernetes.Interface, node *corev1.Node, annotations, spec jsonObject) error {
	patch := jsonObject{"metadata": jsonObject{"resourceVersion": node.ResourceVersion, "annotations": annotations}}
	if spec != nil {
		patch["spec"] = spec
	}
	_, err := sendMergePatch(ctx, client, node.Name, patch)
	return err
}

func sendMergePatch(
	ctx context.Context, client kubernetes.Interface, name string, patch jsonObject, subresources ...string,
) (*corev1.Node, error) {
	data, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	opts := metav1.PatchOptions{FieldManager: fieldManager}
	node, err := client.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, data, opts, subresources...)
	if err != nil {
		return nil, fmt.Errorf("patch node %s: %w", name, err)
	}
	return node, nil
}
