package eviction

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// observeTimeout bounds an observation whose context has a later deadline, or none.
const observeTimeout = time.Minute

// DrainObservation is the input of [JudgeDrain].
type DrainObservation struct {
	Time time.Time
	Node *corev1.Node
	// Pods are the pods on the node.
	Pods    []*corev1.Pod
	Budgets []*policyv1.PodDisruptionBudget
	// BudgetPods are the pods, on any node, of the budgets that allow no disruption.
	// They distinguish [ReasonBudgetInUse] from [ReasonBudgetUnmet].
	BudgetPods []*corev1.Pod

	// newestPodTime is the creation time of the node's newest pod at the first eviction.
	newestPodTime time.Time
	// podsVersion and budgetsVersion are the resource versions of the lists, at which watches start.
	podsVersion, budgetsVersion string
	// responders holds the names in each pod's spec.evictionResponders.
	responders map[types.UID]string
	// webhooks names the eviction webhook of each namespace that has one.
	webhooks map[string]string
	surge    surgeObservation
}

// ObserveDrain reads the objects from which [JudgeDrain] determines whether
// a node can be drained, or which pods a drain has left on it.
func ObserveDrain(ctx context.Context, client kubernetes.Interface, node string, opts DrainOptions) (DrainObservation, error) {
	rules, err := opts.compile()
	if err != nil {
		return DrainObservation{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, observeTimeout)
	defer cancel()
	return observeDrain(ctx, client, node, rules, true)
}

// observeDrain reads BudgetPods and webhooks, which explain why a budget blocks, only if includeCauses is set.
func observeDrain(
	ctx context.Context, client kubernetes.Interface, name string, rules drainRules, includeCauses bool,
) (DrainObservation, error) {
	if err := kubeutil.ValidateClientAndNode(client, name); err != nil {
		return DrainObservation{}, err
	}
	node, err := kubeutil.GetNode(ctx, client, name)
	if err != nil {
		return DrainObservation{}, err
	}
	if node == nil {
		return DrainObservation{}, newNoSuchNodeError(name)
	}
	o := DrainObservation{Time: time.Now(), Node: node}
	if err := o.readPods(ctx, client, name); err != nil {
		return DrainObservation{}, err
	}
	toEvict := rules.buildPlan(o).SelectPods(DispositionEvict, DispositionQueued)
	if err := o.readSurge(ctx, client, toEvict, rules.Surge); err != nil || len(toEvict) == 0 || rules.BreakBudgets {
		return o, err
	}
	if err := o.readBudgets(ctx, client, toEvict); err != nil || !includeCauses {
		return o, err
	}
	index := indexBudgets(o.Budgets)
	if err := o.readBudgetPods(ctx, client, index, toEvict); err != nil {
		return DrainObservation{}, err
	}
	err = o.readWebhooks(ctx, client, index, toEvict)
	return o, err
}

// readBudgets sets o.Budgets to a list that includes the budgets of toEvict.
func (o *DrainObservation) readBudgets(ctx context.Context, client kubernetes.Interface, toEvict []*corev1.Pod) error {
	budgets, err := client.PolicyV1().PodDisruptionBudgets(getCommonNamespace(toEvict)).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("list PodDisruptionBudgets: %w", err)
	}
	o.budgetsVersion = budgets.ResourceVersion
	for i := range budgets.Items {
		o.Budgets = append(o.Budgets, &budgets.Items[i])
	}
	return nil
}

// readBudgetPods sets o.BudgetPods, with one request for each budget that blocks one of toEvict.
func (o *DrainObservation) readBudgetPods(
	ctx context.Context, client kubernetes.Interface, index budgetIndex, toEvict []*corev1.Pod,
) error {
	isRead := map[*budget]bool{}
	for _, pod := range toEvict {
		enforced := index.listEnforced(pod)
		if len(enforced) != 1 || isRead[enforced[0]] || getAllowedDisruptions(enforced[0].PodDisruptionBudget) > 0 {
			continue
		}
		isRead[enforced[0]] = true
		list, err := client.CoreV1().Pods(pod.Namespace).List(ctx, metav1.ListOptions{LabelSelector: enforced[0].selector.String()})
		if err != nil {
			return fmt.Errorf("list the pods of PodDisruptionBudget %s: %w", kubeutil.ObjectKey(enforced[0]), err)
		}
		for i := range list.Items {
			o.BudgetPods = append(o.BudgetPods, &list.Items[i])
		}
	}
	return nil
}

// readWebhooks sets o.webhooks, if one of toEvict has a budget that never allows an eviction.
func (o *DrainObservation) readWebhooks(
	ctx context.Context, client kubernetes.Interface, index budgetIndex, toEvict []*corev1.Pod,
) (err error) {
	isNeverAllowed := func(pod *corev1.Pod) bool { return slices.ContainsFunc(index.listEnforced(pod), (*budget).neverAllows) }
	if slices.ContainsFunc(toEvict, isNeverAllowed) {
		o.webhooks, err = readEvictionWebhooks(ctx, client)
	}
	return err
}

func newNoSuchNodeError(name string) error {
	return upgrade.Errorf(upgrade.Invalid, nodehealth.ReasonNoSuchNode, "node %s does not exist", name).
		WithHint("check the name with kubectl get nodes").Unapplied()
}

// getCommonNamespace returns the namespace that all pods share, or metav1.NamespaceAll.
func getCommonNamespace(pods []*corev1.Pod) string {
	if len(pods) == 0 || slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return pod.Namespace != pods[0].Namespace }) {
		return metav1.NamespaceAll
	}
	return pods[0].Namespace
}

// newWakeFunc returns a function that blocks until the drain can make progress: a blocking budget
// allows an eviction, the replacements of a surge are available, or the last terminating pod has been removed.
func (d Drain) newWakeFunc(o DrainObservation, plan DrainPlan) func(context.Context) error {
	isBlocking, blocksUnready := map[types.UID]bool{}, map[types.UID]bool{}
	for _, pp := range plan.Pods {
		if pp.Fate == DispositionHeld {
			isBlocking[pp.budget.UID] = true
			blocksUnready[pp.budget.UID] = blocksUnready[pp.budget.UID] || !kubeutil.IsPodReady(pp.Pod)
		}
	}
	var triggers []kubeutil.Trigger
	if surging := plan.SelectPods(DispositionSurge); len(surging) > 0 {
		triggers = append(triggers, o.surge.newReplacementTrigger(d.Client, surging))
	}
	switch {
	case len(isBlocking) == 0 && len(triggers) == 0:
		return kubeutil.NewWakeFunc(newPodsGoneTrigger(d.Client, d.Node, o.podsVersion, plan.SelectPods(DispositionLeaving)))
	case len(isBlocking) == 0:
		return kubeutil.NewWakeFunc(triggers...)
	}
	return kubeutil.NewWakeFunc(append(triggers, kubeutil.Trigger{
		Watch:   d.Client.PolicyV1().PodDisruptionBudgets(getCommonNamespace(plan.SelectPods(DispositionHeld))).Watch,
		Options: metav1.ListOptions{ResourceVersion: o.budgetsVersion},
		Predicate: func(e watch.Event) bool {
			b, ok := e.Object.(*policyv1.PodDisruptionBudget)
			return ok && isBlocking[b.UID] &&
				(e.Type == watch.Deleted || getAllowedDisruptions(b) > 0 || blocksUnready[b.UID] && allowsUnreadyEviction(b))
		},
	})...)
}
