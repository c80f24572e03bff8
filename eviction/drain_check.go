package eviction

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// CheckDrains reports what would block a [Drain] of any of the nodes with these options. It changes nothing.
// Call it before the first change of an operation that drains them later.
//
// It lists the cluster's nodes, pods and budgets once, so it sends no request per node.
func CheckDrains(ctx context.Context, client kubernetes.Interface, nodes []string, opts DrainOptions) (upgrade.Findings, error) {
	rules, err := opts.compile()
	if err != nil {
		return nil, err
	}
	if err := kubeutil.ValidateClient(client); err != nil || len(nodes) == 0 {
		return nil, err
	}
	nodesByName := map[string]*corev1.Node{}
	if _, err := kubeutil.ForEachNode(ctx, client, func(node *corev1.Node) { nodesByName[node.Name] = node }); err != nil {
		return nil, err
	}
	cluster := DrainObservation{Time: time.Now()}
	if err := cluster.readPods(ctx, client, ""); err != nil {
		return nil, err
	}
	podsByNode := map[string][]*corev1.Pod{}
	for _, pod := range cluster.Pods {
		podsByNode[pod.Spec.NodeName] = append(podsByNode[pod.Spec.NodeName], pod)
	}

	// The returning pods of all nodes are reported in one finding.
	isReturningFinding := func(f upgrade.Finding) bool { return f.Reason == ReasonPodsMayReturn }
	var findings upgrade.Findings
	var toEvict, returning []*corev1.Pod
	for _, name := range slices.Compact(slices.Sorted(slices.Values(nodes))) {
		if nodesByName[name] == nil {
			return nil, newNoSuchNodeError(name)
		}
		plan := rules.buildPlan(DrainObservation{
			Time: cluster.Time, Node: nodesByName[name], Pods: podsByNode[name], responders: cluster.responders,
		})
		findings = append(findings, slices.DeleteFunc(plan.Findings, isReturningFinding)...)
		returning = append(returning, plan.listReturningPods()...)
		if !plan.Unreachable {
			toEvict = append(toEvict, plan.SelectPods(DispositionEvict, DispositionQueued)...)
		}
	}
	findings = append(findings, reportReturningPods("drains", returning)...)
	evictionFindings, err := rules.checkEvictions(ctx, client, cluster, toEvict)
	if err != nil {
		return nil, err
	}
	return append(findings, evictionFindings...).Sorted(), nil
}

// checkEvictions returns the findings for the surges and budgets of toEvict. cluster.Pods holds the pods of all nodes.
func (r drainRules) checkEvictions(
	ctx context.Context, client kubernetes.Interface, cluster DrainObservation, toEvict []*corev1.Pod,
) (upgrade.Findings, error) {
	if err := cluster.readSurge(ctx, client, toEvict, r.Surge); err != nil || len(toEvict) == 0 {
		return nil, err
	}
	if !r.BreakBudgets {
		if err := cluster.readBudgets(ctx, client, toEvict); err != nil {
			return nil, err
		}
	}
	index := indexBudgets(cluster.Budgets)
	var plan DrainPlan
	for _, pod := range toEvict {
		plan.Pods = append(plan.Pods, PodPlan{Pod: pod, Fate: DispositionEvict})
	}
	plan.selectSurgePods(cluster.surge, index, "drains")
	toEvict = plan.listBudgetedPods(index)
	if err := cluster.readWebhooks(ctx, client, index, toEvict); err != nil {
		return nil, err
	}
	cluster.BudgetPods = cluster.Pods
	return append(plan.Findings, r.checkBudgets(index, toEvict, cluster)...), nil
}
