package eviction

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// maxListedPods bounds the names in a finding. It is the kubelet's default maxPods, so all pods of a node fit.
	maxListedPods = 110
	// podStartupTimeout is how long a new pod may be unready before it counts as unhealthy.
	podStartupTimeout = 2 * time.Minute
)

// JudgeBudgets reports the PodDisruptionBudgets that would block the drain of any node, and
// names the pods that each one blocks. It is a pure function. pods must contain every pod
// in the budgets' namespaces. Pods that a drain skips are never reported as blocked.
//
// A budget that allows no disruption only while its pods are being replaced yields a warning.
func JudgeBudgets(pods []*corev1.Pod, budgets []*policyv1.PodDisruptionBudget, now time.Time) upgrade.Findings {
	pods = slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return pod == nil })
	toEvict := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName == "" || kubeutil.IsDaemonSetOrMirrorPod(pod) || pod.Labels[drainLabel] == "skip"
	})
	return indexBudgets(budgets).evaluate(toEvict, DrainObservation{Time: now, BudgetPods: pods})
}

// budget is a PodDisruptionBudget with its selector parsed.
type budget struct {
	*policyv1.PodDisruptionBudget
	selector labels.Selector
}

// budgetIndex holds budgets by namespace.
type budgetIndex map[string][]*budget

func indexBudgets(budgets []*policyv1.PodDisruptionBudget) budgetIndex {
	index := budgetIndex{}
	for _, b := range budgets {
		if b == nil {
			continue
		}
		// As in the apiserver, an invalid selector matches nothing.
		if selector, err := metav1.LabelSelectorAsSelector(b.Spec.Selector); err == nil {
			index[b.Namespace] = append(index[b.Namespace], &budget{b, selector})
		}
	}
	return index
}

// listMatching returns the budgets whose selector matches the pod.
func (index budgetIndex) listMatching(pod *corev1.Pod) []*budget {
	var matching []*budget
	for _, b := range index[pod.Namespace] {
		if b.selector.Matches(labels.Set(pod.Labels)) {
			matching = append(matching, b)
		}
	}
	return matching
}

// listEnforced returns the budgets that the apiserver enforces when the pod is evicted.
// If there is more than one, it rejects the eviction.
func (index budgetIndex) listEnforced(pod *corev1.Pod) []*budget {
	if pod.DeletionTimestamp != nil || pod.Status.Phase == corev1.PodPending || kubeutil.IsPodTerminated(pod) {
		return nil
	}
	matching := index.listMatching(pod)
	if len(matching) == 1 && !kubeutil.IsPodReady(pod) && allowsUnreadyEviction(matching[0].PodDisruptionBudget) {
		return nil
	}
	return matching
}

// allowsUnreadyEviction applies spec.unhealthyPodEvictionPolicy as the apiserver does.
func allowsUnreadyEviction(b *policyv1.PodDisruptionBudget) bool {
	if policy := b.Spec.UnhealthyPodEvictionPolicy; policy != nil && *policy == policyv1.AlwaysAllow {
		return true
	}
	return b.Status.CurrentHealthy >= b.Status.DesiredHealthy && b.Status.DesiredHealthy > 0
}

// getAllowedDisruptions returns status.disruptionsAllowed, or 0 if the status is stale.
func getAllowedDisruptions(b *policyv1.PodDisruptionBudget) int {
	if b.Status.ObservedGeneration < b.Generation {
		return 0
	}
	return max(int(b.Status.DisruptionsAllowed), 0)
}

// evaluate returns a finding for each budget that blocks one of toEvict. It uses o.BudgetPods to find the cause.
func (index budgetIndex) evaluate(toEvict []*corev1.Pod, o DrainObservation) upgrade.Findings {
	blockedPods, overlaps := map[*budget][]string{}, map[string][]string{}
	for _, pod := range toEvict {
		name := kubeutil.ObjectKey(pod) + " on " + pod.Spec.NodeName
		switch enforced := index.listEnforced(pod); {
		case len(enforced) > 1:
			budgets := joinKeys(enforced, maxListedPods)
			overlaps[budgets] = append(overlaps[budgets], name)
		case len(enforced) == 1 && getAllowedDisruptions(enforced[0].PodDisruptionBudget) == 0:
			blockedPods[enforced[0]] = append(blockedPods[enforced[0]], name)
		}
	}
	unready := map[*budget][]*corev1.Pod{}
	for _, pod := range o.BudgetPods {
		if len(blockedPods) > 0 && !kubeutil.IsPodTerminated(pod) && (pod.DeletionTimestamp != nil || !kubeutil.IsPodReady(pod)) {
			for _, b := range index.listMatching(pod) {
				unready[b] = append(unready[b], pod)
			}
		}
	}

	var findings upgrade.Findings
	for budgets, pods := range overlaps {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: ReasonBudgetsOverlap, Subject: "budgets " + budgets,
			Message: "the apiserver does not evict a pod that has more than one budget: " + kubeutil.JoinNames(pods, maxListedPods),
			Hint:    "narrow the selectors so that each pod has one budget",
		})
	}
	for b, pods := range blockedPods {
		f := b.explainBlock(unready[b], o.Time)
		if webhook := o.webhooks[b.Namespace]; webhook != "" && f.Reason == ReasonBudgetNeverAllows {
			f.Severity, f.Class, f.Hint = upgrade.Warning, "", ""
			f.Message += ", but the admission webhook " + webhook + " may move its pods on request"
		}
		f.Subject = "budget " + kubeutil.ObjectKey(b)
		f.Message += "; it blocks " + kubeutil.JoinNames(pods, maxListedPods)
		findings = append(findings, f)
	}
	return findings.Sorted()
}

// getSyncError returns why the disruption controller cannot compute the budget's status, or "".
// The controller then leaves status.observedGeneration unchanged.
func (b *budget) getSyncError() string {
	c := meta.FindStatusCondition(b.Status.Conditions, policyv1.DisruptionAllowedCondition)
	if c == nil || c.Reason != policyv1.SyncFailedReason {
		return ""
	}
	return c.Message
}

// neverAllows reports whether the budget allows no disruption even when all its pods are healthy.
func (b *budget) neverAllows() bool {
	if syncError := b.getSyncError(); syncError != "" {
		return strings.Contains(syncError, "does not implement the scale subresource")
	}
	s := b.Status
	return s.ObservedGeneration >= b.Generation && s.ExpectedPods > 0 && s.DesiredHealthy >= s.ExpectedPods
}

// explainBlock returns why the budget allows no disruption, given its unready pods. The finding has no subject.
func (b *budget) explainBlock(unready []*corev1.Pod, now time.Time) upgrade.Finding {
	unhealthy := slices.DeleteFunc(slices.Clone(unready), func(pod *corev1.Pod) bool { return isTerminatingOrStarting(pod, now) })
	const syncFailed = "the disruption controller cannot compute its status: "
	switch s, syncError := b.Status, b.getSyncError(); {
	case syncError != "" && b.neverAllows():
		return upgrade.Finding{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: ReasonBudgetNeverAllows, Message: syncFailed + syncError,
			Hint: "use an integer minAvailable, which needs no scale subresource",
		}
	case syncError != "":
		return upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonBudgetUnmet, Message: syncFailed + syncError,
			Hint: "check the owners of the budget's pods, or use an integer minAvailable",
		}
	case s.ObservedGeneration < b.Generation:
		return upgrade.Finding{
			Severity: upgrade.Unknown, Reason: ReasonBudgetStale, Message: "status.observedGeneration is older than the spec",
			Hint: "if this persists, check that the controller manager is running",
		}
	case b.neverAllows():
		return upgrade.Finding{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: ReasonBudgetNeverAllows,
			Message: fmt.Sprintf("it requires %d healthy pods of %d, so it never allows an eviction", s.DesiredHealthy, s.ExpectedPods),
			Hint:    "add a replica or relax the budget; if an operator moves the pod during a drain, set DrainOptions.WaitForBudgets",
		}
	case len(unhealthy) == 0 && len(unready)+len(s.DisruptedPods) > 0:
		return upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonBudgetInUse, Message: "it allows no disruption until its new pods are Ready",
		}
	}
	message := fmt.Sprintf("it has %d healthy pods and must keep %d", b.Status.CurrentHealthy, b.Status.DesiredHealthy)
	if len(unhealthy) > 0 {
		message += " (unhealthy: " + joinKeys(unhealthy, 10) + ")"
	}
	return upgrade.Finding{
		Severity: upgrade.Critical, Reason: ReasonBudgetUnmet, Message: message,
		Hint: "fix the unhealthy pods, or allow their eviction by setting the budget's unhealthyPodEvictionPolicy to AlwaysAllow",
	}
}

// isTerminatingOrStarting reports whether an unready pod is being deleted, or is new and shows no failure.
func isTerminatingOrStarting(pod *corev1.Pod, now time.Time) bool {
	if pod.DeletionTimestamp != nil {
		return true
	}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
			return false
		}
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		waiting, terminated := c.State.Waiting, c.State.Terminated
		if c.RestartCount > 0 || terminated != nil && terminated.ExitCode != 0 ||
			waiting != nil && waiting.Reason != "ContainerCreating" && waiting.Reason != "PodInitializing" {
			return false
		}
	}
	return now.Sub(pod.CreationTimestamp.Time) < podStartupTimeout
}
