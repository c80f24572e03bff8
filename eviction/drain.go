package eviction

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// requestInterval is the time between eviction requests for a pod whose budget allows no disruption.
	requestInterval = 30 * time.Second
	// maxReturningBytes and maxNotSurgedBytes keep memoReturning and memoNotSurged within the size limit of a memo.
	maxReturningBytes = 12 << 10
	maxNotSurgedBytes = 3 << 10
)

// Drain cordons a node, evicts its pods and waits for their volumes to detach.
// DaemonSet and mirror pods stay. Any number of drains may run concurrently.
//
// It cordons only when it observes no blocker. It rejects the blockers that waiting cannot
// resolve and waits for the others, naming each pod and budget. On an unreachable node it
// evicts what the budgets allow, and reports the pods as abandoned. Its Undo is [Uncordon].
//
// If the client may patch nodes/status, it also sets the Node conditions DrainInProgress and Drained.
type Drain struct {
	Client kubernetes.Interface
	Node   string
	// Owner identifies the cordon, which stays until every owner that drained the node has run
	// [Uncordon]. The default is the pipeline's name, which survives a crash even if the journal
	// does not. Pipelines without a name share one owner, whose cordon stays while another of
	// their runs that drained the node is active.
	Owner string
	// TimeLimit is the step's timeout. Zero means [upgrade.Pipeline.StepTimeout].
	TimeLimit time.Duration
	Options   DrainOptions
}

// Name implements [upgrade.Step].
func (d Drain) Name() string { return stepDrain + d.Node }

// Timeout implements [upgrade.TimeoutProvider].
func (d Drain) Timeout() time.Duration { return d.TimeLimit }

// Undo implements [upgrade.Undoer]. It does not move evicted pods back.
func (d Drain) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return Uncordon{Client: d.Client, Node: d.Node, Owner: d.Owner}.Next(ctx, s)
}

// Cleanup implements [upgrade.Cleaner]. It leaves the cordon, but cancels the surges and ends DrainInProgress
// if the drain was interrupted. For the default owner, it also lets any later [Uncordon] remove the cordon.
func (d Drain) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	claim, done := newCordonClaim(d.Owner, s), upgrade.Done("")
	if claim.runID == "" && (s.Returned(actionSetConditions) || s.Returned(actionUncordon)) {
		return done, nil
	}
	_, hasSurged := s.Attempt(actionSurge)
	node, err := kubeutil.GetNode(ctx, d.Client, d.Node)
	switch {
	case node == nil && claim.runID == "" && !hasSurged:
		return done, nil // An unavailable apiserver must not block the run's end for an advisory condition.
	case node == nil:
		return done, err
	case hasSurged:
		if decision, err := restoreReleasedPods(ctx, d.Client, node, claim); err != nil || !decision.IsDone() {
			return decision, err
		}
	}
	update, summary := claim.newInterruption(node), "set the condition DrainInProgress of node "+d.Node+" to False"
	switch {
	case claim.hasEntry(node):
		update.annotations = jsonObject{runsAnnotation: joinAnnotation(claim.listOtherRuns(node))}
		summary = "remove this run from the annotation " + runsAnnotation
	case update.conditionReason == "" || isConditionPatchRejected(s, actionDeregister):
		return done, nil
	}
	return upgrade.Do(update.newAction(d.Client, node, actionDeregister, summary)), nil
}

// Preview implements [upgrade.Previewer].
func (d Drain) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	o, plan, err := d.observeAndPlan(ctx, s)
	if err != nil {
		return nil, err
	}
	if err := plan.Findings.Err(); err != nil {
		return nil, err
	}
	var actions []upgrade.Action
	if claim := newCordonClaim(d.Owner, s); !claim.isProtected(o.Node) {
		actions = append(actions, newCordonAction(d.Client, o.Node, claim))
	}
	for _, pp := range plan.Pods {
		switch summary := d.formatSummary(kubeutil.ObjectKey(pp.Pod)); {
		case pp.isSurged:
			actions = append(actions, upgrade.Action{Summary: summary + " after its replacement is available"})
		case pp.Fate == DispositionEvict || pp.Fate == DispositionHeld || pp.Fate == DispositionQueued:
			actions = append(actions, upgrade.Action{Summary: summary})
		}
	}
	return actions, nil
}

// Next implements [upgrade.Step].
func (d Drain) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return kubeutil.FailOnPermissionDenied(ctx, d.Client, s, func() (upgrade.Decision, error) { return d.decide(ctx, s) })
}

func (d Drain) decide(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	o, plan, err := d.observeAndPlan(ctx, s)
	hasStarted := len(s.Attempts) > 0
	switch {
	case hasStarted && errors.Is(err, nodehealth.ReasonNoSuchNode):
		return upgrade.Done("node %s was deleted during its drain; any pods left on it are abandoned", d.Node), nil
	case err != nil:
		return upgrade.Decision{}, err
	}

	claim, blocker := newCordonClaim(d.Owner, s), plan.Findings.Err()
	switch {
	case !hasStarted && CordonedBy(o.Node, claim.owner):
		// An earlier run of this owner set the cordon. The runner undoes only a step that has attempted an action.
		return upgrade.Do(newCordonAction(d.Client, o.Node, claim)), nil
	case claim.isProtected(o.Node) && plan.isComplete():
		return d.finish(ctx, s, o, plan)
	case !hasStarted && upgrade.ClassOf(blocker) == upgrade.Invalid:
		return upgrade.Decision{}, blocker
	case !hasStarted && blocker != nil:
		wait := upgrade.Wait(upgrade.AsError(blocker).Reason, "the drain cannot start yet: %v", blocker)
		return wait.WakeOn(d.newWakeFunc(o, plan)), nil
	case len(plan.SelectPods(DispositionRejected)) > 0:
		return upgrade.Decision{}, upgrade.AfterChange(blocker)
	case !claim.isProtected(o.Node):
		return upgrade.Do(newCordonAction(d.Client, o.Node, claim)), nil
	case len(plan.surgeBatches) > 0:
		return upgrade.Do(d.newSurgeAction(s, o, plan)), nil
	case len(plan.SelectPods(DispositionEvict)) > 0:
		return upgrade.Do(d.newEvictAction(actionEvict, s, o, plan, DispositionEvict)), nil
	case isRequestDue(s, plan):
		return upgrade.Do(d.newEvictAction(actionRequestEviction, s, o, plan, DispositionHeld)), nil
	}
	return waitForPods(s, plan).WakeOn(d.newWakeFunc(o, plan)), nil
}

// isRequestDue reports whether to request the eviction of the pods that their budgets block. The apiserver
// rejects such a request, but an admission webhook receives it first, and may then move the pod.
func isRequestDue(s upgrade.State, plan DrainPlan) bool {
	if len(plan.SelectPods(DispositionHeld)) == 0 {
		return false
	}
	if last, ok := s.Attempt(actionRequestEviction); ok {
		return s.Now.Sub(last.Started) > requestInterval
	}
	return s.Now.Sub(s.Started) > requestInterval ||
		slices.ContainsFunc(plan.Pods, func(pp PodPlan) bool { return pp.Fate == DispositionHeld && pp.budget.neverAllows() })
}

func (d Drain) observeAndPlan(ctx context.Context, s upgrade.State) (DrainObservation, DrainPlan, error) {
	rules, err := d.Options.compile()
	if err = cmp.Or(err, newCordonClaim(d.Owner, s).validate()); err != nil {
		return DrainObservation{}, DrainPlan{}, err
	}
	// After the first action the drain waits for a budget whatever blocks it, so the cause is not read.
	o, err := observeDrain(ctx, d.Client, d.Node, rules, len(s.Attempts) == 0)
	if err != nil {
		return DrainObservation{}, DrainPlan{}, err
	}
	o.newestPodTime, _ = time.Parse(time.RFC3339, getEvictionMemo(s)[memoNewestPod]) // If zero, new pods are evicted too.
	return o, rules.buildPlan(o), nil
}

func (d Drain) formatSummary(pods string) string {
	if d.Options.BreakBudgets {
		return "delete " + pods
	}
	return "evict " + pods
}

// getEvictionMemo returns the memo of the drain's first eviction, which later ones repeat, or nil before it.
func getEvictionMemo(s upgrade.State) map[string]string {
	for _, a := range s.Attempts {
		if a.ID == actionEvict || a.ID == actionRequestEviction || a.ID == actionSurge {
			return a.Memo
		}
	}
	return nil
}

// getOrCreateEvictionMemo records what later observations cannot show, because the pods will have been deleted.
func getOrCreateEvictionMemo(s upgrade.State, o DrainObservation, plan DrainPlan) map[string]string {
	if memo := getEvictionMemo(s); memo != nil {
		return memo
	}
	newest := slices.MaxFunc(o.Pods, func(a, b *corev1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	memo := map[string]string{memoNewestPod: newest.CreationTimestamp.UTC().Format(time.RFC3339)}
	storeNames := func(key string, names []string, maxBytes int) {
		for limit := len(names); limit > 0; limit /= 2 {
			if memo[key] = kubeutil.JoinNames(names, limit); len(memo[key]) <= maxBytes {
				return
			}
		}
	}
	storeNames(memoReturning, listKeys(plan.listReturningPods()), maxReturningBytes)
	storeNames(memoNotSurged, plan.notSurged, maxNotSurgedBytes)
	return memo
}

func (d Drain) newEvictAction(id string, s upgrade.State, o DrainObservation, plan DrainPlan, disposition PodDisposition) upgrade.Action {
	pods := plan.SelectPods(disposition)
	return upgrade.Action{
		ID: id, Summary: d.formatSummary(joinKeys(pods, 5)), Repeatable: true, Memo: getOrCreateEvictionMemo(s, o, plan),
		Run: func(ctx context.Context) error {
			return runBatch(pods, func(pod *corev1.Pod) error { return d.removePod(ctx, pod) })
		},
	}
}

func (d Drain) removePod(ctx context.Context, pod *corev1.Pod) error {
	var graceSeconds *int64
	if seconds := int64(math.Ceil(d.Options.GracePeriod.Seconds())); seconds > 0 {
		graceSeconds = &seconds
	}
	if d.Options.BreakBudgets {
		return deletePod(ctx, d.Client, pod, graceSeconds)
	}
	return evictPod(ctx, d.Client, pod, graceSeconds)
}

// waitForPods returns a Wait that groups the remaining pods by what they wait for.
func waitForPods(s upgrade.State, plan DrainPlan) upgrade.Decision {
	reason, podsByCause := ReasonPodsLeaving, map[string][]*corev1.Pod{}
	for _, pp := range plan.Pods {
		var cause string
		switch {
		case pp.Fate == DispositionHeld:
			reason, cause = ReasonBudgetInUse, pp.Message
		case pp.Fate == DispositionSurge:
			if cause = pp.Message; reason == ReasonPodsLeaving {
				reason = ReasonReplacementPending
			}
		case pp.Fate != DispositionLeaving:
			continue
		case pp.Pod.DeletionTimestamp == nil:
			cause = "not completed"
		default:
			cause = "terminating"
		}
		podsByCause[cause] = append(podsByCause[cause], pp.Pod)
	}
	var parts []string
	for cause, pods := range podsByCause {
		parts = append(parts, cause+": "+joinKeys(pods, 5))
	}
	slices.Sort(parts)
	if last, _ := s.Attempt(actionRequestEviction); last.Err != nil && reason == ReasonBudgetInUse {
		parts = append(parts, "last response: "+last.Err.Message)
	}
	return upgrade.Wait(reason, "%s", strings.Join(parts, "; "))
}

// finish decides for a drain that has no pod left to evict: it waits for the volumes, and then updates the conditions.
func (d Drain) finish(ctx context.Context, s upgrade.State, o DrainObservation, plan DrainPlan) (upgrade.Decision, error) {
	update := nodeUpdate{conditionReason: conditionCompleted, conditionMessage: newCordonClaim(d.Owner, s).String()}
	summary := "set the condition Drained of node " + d.Node + " to True"
	if plan.Unreachable || len(plan.SelectPods(DispositionAbandoned)) > 0 {
		update.conditionReason, summary = conditionIncomplete, "set the condition DrainInProgress of node "+d.Node+" to False"
	}
	decision := upgrade.Done("%s", d.describeResult(s, o, plan))
	// Without a condition from the cordon, the client may not patch the status or the cordon is someone else's.
	// An overdue step may start no action, and an advisory condition must not fail a drain that is complete.
	current := getDrainCondition(o.Node).Reason
	if current != "" && current != update.conditionReason && !s.Overdue && !isConditionPatchRejected(s, actionSetConditions) {
		decision = upgrade.Do(update.newAction(d.Client, o.Node, actionSetConditions, summary))
	}
	if plan.Unreachable || d.Options.SkipVolumeWait {
		return decision, nil
	}
	return waitForDetach(ctx, d.Client, s, o.Node, o.Pods, decision)
}

func (d Drain) describeResult(s upgrade.State, o DrainObservation, plan DrainPlan) string {
	message := "node " + d.Node + " is drained"
	if plan.Unreachable {
		message = "node " + d.Node + " is cordoned, but unreachable"
	}
	for _, pp := range plan.Pods {
		if pp.Fate == DispositionAbandoned {
			message += fmt.Sprintf("; pod %s is abandoned and may still be running (%s)", kubeutil.ObjectKey(pp.Pod), pp.Message)
		}
	}
	if plan.Unreachable && len(o.Node.Status.VolumesAttached) > 0 {
		message += "; its volumes are still attached"
	}
	if returning := getEvictionMemo(s)[memoReturning]; returning != "" {
		message += "; warning: " + returningMessage + returning
	}
	if notSurged := getEvictionMemo(s)[memoNotSurged]; notSurged != "" {
		message += "; warning: " + notSurgedMessage + notSurged
	}
	return message
}
