package eviction

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// PodDisposition is what a drain currently does with a pod.
type PodDisposition string

// The values of PodDisposition.
const (
	// DispositionEvict means that the pod can be evicted now.
	DispositionEvict PodDisposition = "Evict"
	// DispositionHeld means that the pod's PodDisruptionBudget blocks its eviction for now.
	DispositionHeld PodDisposition = "Held"
	// DispositionSurge means that the pod is evicted after its replacement is available. See [DrainOptions.Surge].
	DispositionSurge PodDisposition = "Surge"
	// DispositionQueued means that the pod waits for pods with a lower [Rule.Order].
	DispositionQueued PodDisposition = "Queued"
	// DispositionLeaving means that the drain waits for the pod to terminate or complete.
	DispositionLeaving PodDisposition = "Leaving"
	// DispositionRejected means that the drain cannot evict the pod. A finding gives the reason.
	DispositionRejected PodDisposition = "Refused"
	// DispositionSkip means that the pod stays on the node.
	DispositionSkip PodDisposition = "Stays"
	// DispositionAbandoned means that the drain no longer waits for the pod, which may still be running.
	DispositionAbandoned PodDisposition = "Abandoned"
)

// PodPlan is the entry of one pod in a [DrainPlan].
type PodPlan struct {
	Pod *corev1.Pod
	// Fate is the pod's disposition.
	Fate PodDisposition
	// Message explains why a pod is skipped, waited for or abandoned.
	Message string

	order int
	// budget is the budget that the pod's eviction decrements, or nil.
	budget *budget
	// isSurged means that the pod's replacement must be available before its eviction.
	isSurged bool
}

// DrainPlan is the remaining work of a drain.
type DrainPlan struct {
	// Unreachable means that the kubelet is not reporting, so it cannot confirm that a pod has stopped.
	Unreachable bool
	// Pods holds every pod on the node, sorted by namespace and name.
	Pods []PodPlan
	// Findings names the pods and budgets that block the drain. It is healthy if the drain can finish.
	Findings upgrade.Findings

	surgeBatches []surgeBatch
	// notSurged names the pods of Deployments that cannot be surged, each with the cause.
	notSurged []string
}

// SelectPods returns the pods that have one of the dispositions.
func (p DrainPlan) SelectPods(dispositions ...PodDisposition) []*corev1.Pod {
	var pods []*corev1.Pod
	for _, pp := range p.Pods {
		if slices.Contains(dispositions, pp.Fate) {
			pods = append(pods, pp.Pod)
		}
	}
	return pods
}

func (p DrainPlan) isComplete() bool {
	return len(p.SelectPods(DispositionSkip, DispositionAbandoned)) == len(p.Pods)
}

// JudgeDrain plans a drain: it assigns a disposition to each pod. It is a pure function.
func JudgeDrain(o DrainObservation, opts DrainOptions) (DrainPlan, error) {
	rules, err := opts.compile()
	switch {
	case err != nil:
		return DrainPlan{}, err
	case o.Node == nil:
		return DrainPlan{}, upgrade.BadInput("DrainObservation.Node is required, got nil")
	case slices.Contains(o.Pods, nil) || slices.Contains(o.BudgetPods, nil):
		return DrainPlan{}, upgrade.BadInput("DrainObservation.Pods and BudgetPods must not contain nil")
	}
	return rules.buildPlan(o), nil
}

func (r drainRules) buildPlan(o DrainObservation) DrainPlan {
	p := DrainPlan{Unreachable: kubeutil.IsKubeletNotReporting(o.Node)}
	index := budgetIndex{}
	if !r.BreakBudgets {
		index = indexBudgets(o.Budgets)
	}
	for _, pod := range o.Pods {
		p.Pods = append(p.Pods, r.planPod(pod, o, p.Unreachable))
	}
	slices.SortFunc(p.Pods, func(a, b PodPlan) int {
		return cmp.Or(strings.Compare(a.Pod.Namespace, b.Pod.Namespace), strings.Compare(a.Pod.Name, b.Pod.Name))
	})
	// Each pass changes only the pods that are still DispositionEvict.
	p.rejectUnsafeEvictions(r.DrainOptions, o)
	p.selectSurgePods(o.surge, index, "node "+o.Node.Name)
	if !p.Unreachable {
		p.Findings = append(p.Findings, r.checkBudgets(index, p.listBudgetedPods(index), o)...)
	}
	p.assignBudgets(index)
	p.holdSurgePods(o.surge)
	p.scheduleEvictions()
	p.planSurgeBatches(o.surge)
	p.Findings = append(p.Findings, reportReturningPods("node "+o.Node.Name, p.listReturningPods())...)
	if abandoned := p.SelectPods(DispositionAbandoned); len(abandoned) > 0 {
		p.Findings = append(p.Findings, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonPodsAbandoned, Subject: "node " + o.Node.Name,
			Message: "these pods are abandoned and may still be running: " + joinKeys(abandoned, maxListedPods),
			Hint:    "fence the node before relying on their termination",
		})
	}
	p.Findings = p.Findings.Sorted()
	return p
}

// checkBudgets returns the findings for the budgets of toEvict. WaitForBudgets lowers them to warnings.
func (r drainRules) checkBudgets(index budgetIndex, toEvict []*corev1.Pod, o DrainObservation) upgrade.Findings {
	findings := index.evaluate(toEvict, o)
	for i, f := range findings {
		if r.WaitForBudgets && f.Reason != ReasonBudgetsOverlap {
			findings[i].Severity, findings[i].Class = upgrade.Warning, ""
		}
	}
	return findings
}

// planPod returns the pod's disposition without regard to budgets or to other pods.
func (r drainRules) planPod(pod *corev1.Pod, o DrainObservation, isUnreachable bool) PodPlan {
	rule, source := r.findRule(pod)
	pp := PodPlan{Pod: pod, Fate: DispositionEvict, order: rule.Order}
	isTerminating, mustComplete := pod.DeletionTimestamp != nil, rule.Behavior == BehaviorWaitCompleted
	switch {
	case rule.Behavior == BehaviorSkip:
		pp.Fate, pp.Message = DispositionSkip, source
	case mustComplete && kubeutil.IsPodTerminated(pod):
		pp.Fate, pp.Message = DispositionSkip, "completed"
	case (isTerminating || mustComplete) && isUnreachable:
		pp.Fate, pp.Message = DispositionAbandoned, "the node is unreachable"
	case isTerminating && r.AbandonAfter > 0 && o.Time.Sub(pod.DeletionTimestamp.Time) > r.AbandonAfter:
		pp.Fate, pp.Message = DispositionAbandoned, "still terminating after AbandonAfter"
	case isTerminating:
		pp.Fate, pp.Message = DispositionLeaving, "terminating"
	case mustComplete:
		pp.Fate, pp.Message = DispositionLeaving, "must complete: "+source
	case o.hasBypassedCordon(pod):
		pp.Fate, pp.Message = DispositionAbandoned, "created on the node despite the cordon"
	}
	return pp
}

const returningMessage = "the cordon does not keep the replacements of these pods off the node: "

func reportReturningPods(subject string, pods []*corev1.Pod) upgrade.Findings {
	if len(pods) == 0 {
		return nil
	}
	return upgrade.Findings{{
		Severity: upgrade.Warning, Reason: ReasonPodsMayReturn, Subject: subject,
		Message: returningMessage + joinKeys(pods, maxListedPods),
		Hint:    "remove the toleration or nodeName from the pod template, or scale the workload down",
	}}
}

// listReturningPods returns the pods that the drain removes, and whose controllers can recreate them on the node.
func (p DrainPlan) listReturningPods() []*corev1.Pod {
	removed := p.SelectPods(DispositionEvict, DispositionHeld, DispositionQueued, DispositionLeaving)
	return slices.DeleteFunc(removed, func(pod *corev1.Pod) bool {
		// The scheduler's binding has no field manager, so a manager of nodeName bypassed the scheduler.
		setsNodeName := slices.ContainsFunc(pod.ManagedFields, func(e metav1.ManagedFieldsEntry) bool {
			return kubeutil.OwnsField(e, "nodeName")
		})
		return metav1.GetControllerOfNoCopy(pod) == nil || kubeutil.IsPodTerminated(pod) || !setsNodeName && !toleratesCordon(pod)
	})
}

func toleratesCordon(pod *corev1.Pod) bool {
	cordon := &corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}
	return slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return kubeutil.ToleratesTaint(&t, cordon) })
}

// hasBypassedCordon reports whether the pod was created on the cordoned node after the first eviction.
// Evicting such pods would never end. It compares only timestamps from the apiserver's clock.
func (o DrainObservation) hasBypassedCordon(pod *corev1.Pod) bool {
	if o.newestPodTime.IsZero() || !o.Node.Spec.Unschedulable || !pod.CreationTimestamp.After(o.newestPodTime) {
		return false
	}
	if toleratesCordon(pod) {
		return true
	}
	// The scheduler observes a cordon within schedulerLag, so a later pod must have set spec.nodeName itself.
	const schedulerLag = 5 * time.Second
	cordonTime := getCordonManager(o.Node).Time
	return cordonTime != nil && pod.CreationTimestamp.Sub(cordonTime.Time) > schedulerLag
}

// rejectUnsafeEvictions rejects the evictions that lose a pod, its data or a responder's notification, unless opts allow them.
func (p *DrainPlan) rejectUnsafeEvictions(opts DrainOptions, o DrainObservation) {
	var bare, withEmptyDir, withResponders []string
	hasEmptyDir := func(v corev1.Volume) bool { return v.EmptyDir != nil }
	for i := range p.Pods {
		pp := &p.Pods[i]
		if pp.Fate != DispositionEvict || kubeutil.IsPodTerminated(pp.Pod) {
			continue
		}
		key := kubeutil.ObjectKey(pp.Pod)
		if !opts.DeleteBarePods && metav1.GetControllerOfNoCopy(pp.Pod) == nil && !isReleased(pp.Pod) {
			pp.Fate, bare = DispositionRejected, append(bare, key)
		}
		if !opts.DeleteEmptyDirData && slices.ContainsFunc(pp.Pod.Spec.Volumes, hasEmptyDir) {
			pp.Fate, withEmptyDir = DispositionRejected, append(withEmptyDir, key)
		}
		// On an unreachable node, a responder can no longer reach the pod.
		if names := o.responders[pp.Pod.UID]; names != "" && !opts.IgnoreEvictionResponders && !p.Unreachable {
			pp.Fate, withResponders = DispositionRejected, append(withResponders, key+" ("+names+")")
		}
	}
	addFinding := func(pods []string, reason upgrade.Reason, message, hint string) {
		if len(pods) > 0 {
			p.Findings = append(p.Findings, upgrade.Finding{
				Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: reason, Subject: "node " + o.Node.Name,
				Message: message + kubeutil.JoinNames(pods, maxListedPods), Hint: hint,
			})
		}
	}
	addFinding(bare, ReasonBarePod, "no controller would recreate ", "move the pods yourself, or allow the deletion of bare pods")
	addFinding(withEmptyDir, ReasonEmptyDirData, "eviction would delete the emptyDir data of ",
		"save the data, or allow the deletion of emptyDir data")
	addFinding(withResponders, ReasonEvictionResponders, "eviction would bypass the evictionResponders of ",
		"have the responders move the pods, or set IgnoreEvictionResponders")
}

// assignBudgets sets each pod's budget, and removes from eviction the pods whose budgets will never allow it.
func (p *DrainPlan) assignBudgets(index budgetIndex) {
	for i := range p.Pods {
		pp := &p.Pods[i]
		if pp.Fate != DispositionEvict {
			continue
		}
		switch enforced := index.listEnforced(pp.Pod); {
		case len(enforced) == 0:
		case p.Unreachable && (len(enforced) > 1 || getAllowedDisruptions(enforced[0].PodDisruptionBudget) == 0):
			// The pod itself counts as unhealthy in its budget, so waiting would never end.
			pp.Fate = DispositionAbandoned
			pp.Message = "the node is unreachable, and PodDisruptionBudget " + joinKeys(enforced, maxListedPods) + " blocks the eviction"
		case len(enforced) > 1:
			pp.Fate = DispositionRejected
		default:
			pp.budget = enforced[0]
		}
	}
}

// scheduleEvictions limits the evictions to the lowest remaining order, and to each budget's allowed disruptions.
func (p *DrainPlan) scheduleEvictions() {
	lowestOrder := math.MaxInt
	for _, pp := range p.Pods {
		if pp.Fate != DispositionSkip && pp.Fate != DispositionAbandoned {
			lowestOrder = min(lowestOrder, pp.order)
		}
	}
	evictionCount := map[*budget]int{}
	for i := range p.Pods {
		switch pp := &p.Pods[i]; {
		case pp.Fate != DispositionEvict && pp.Fate != DispositionSurge:
		case pp.order > lowestOrder:
			pp.Fate, pp.Message = DispositionQueued, ""
		case pp.budget == nil || pp.Fate == DispositionSurge:
		case evictionCount[pp.budget] < getAllowedDisruptions(pp.budget.PodDisruptionBudget):
			evictionCount[pp.budget]++
		default:
			pp.Fate, pp.Message = DispositionHeld, "blocked by PodDisruptionBudget "+kubeutil.ObjectKey(pp.budget)
		}
	}
}
