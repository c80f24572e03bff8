package diagnose

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// checkLeaderLeases reports a controller-manager or scheduler whose leader Lease is stale.
func (o Observation) checkLeaderLeases() []fault {
	// A failover takes the lease duration, 15 seconds by default, plus a process restart.
	const maxLeaseAge = time.Minute
	var faults []fault
	now := o.estimateClusterTime()
	for _, lease := range o.leases {
		component, renewTime := skew.Component(lease.Name), kubeutil.LeaseRenewTime(lease)
		if (component == skew.ControllerManager || component == skew.Scheduler) && now.Sub(renewTime) > maxLeaseAge {
			faults = append(faults, newFault(LayerControllers, "", upgrade.Finding{
				Severity: upgrade.Critical, Reason: ReasonNoLeader, Subject: lease.Name,
				Message: "no instance has renewed the leader Lease since " + formatTime(renewTime),
				Hint:    "read the component's log on each control-plane machine",
			}).asSymptom(scopeCluster).withAffectedLayers(listAffectedLayers(LayerControllers)...))
		}
	}
	return faults
}

// checkNodes classifies the findings of package nodehealth, and checks the control-plane label.
func (o Observation) checkNodes() []fault {
	var faults []fault
	for _, f := range newFaults(LayerNodes, "", o.nodeHealth.Findings()...) {
		node, isSingleNode := o.nodeHealth.Node(strings.TrimPrefix(f.Subject, "node "))
		f.Node = node.Name
		switch {
		case f.Reason == nodehealth.ReasonPodsStranded:
			f = f.asSymptom(scopeInstance)
			f.Layer = LayerPods
		case f.Reason == nodehealth.ReasonNodeCordoned && node.State.Down():
			continue
		case f.Reason == nodehealth.ReasonNodeCordoned, f.Reason == nodehealth.ReasonNodeUnderPressure:
		case isSingleNode:
			f = f.asSymptom(scopeInstance).withAffectedLayers(listAffectedLayers(LayerNodes)...)
		default:
			f = f.asSymptom(scopeCluster)
		}
		if o.upgrade.ControlPlaneOnly && !node.ControlPlane {
			f = f.withMaxSeverity(upgrade.Warning)
		}
		faults = append(faults, f)
	}
	hasStaticAPIServer := slices.ContainsFunc(o.systemPods, func(pod *corev1.Pod) bool {
		return identifyComponent(pod) == skew.APIServer && kubeutil.IsMirrorPod(pod)
	})
	nodes := o.nodeHealth.Nodes
	if hasStaticAPIServer && len(nodes) > 0 && !slices.ContainsFunc(nodes, func(n nodehealth.Node) bool { return n.ControlPlane }) {
		faults = append(faults, newFault(LayerNodes, "", upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonNoControlPlaneNode, Subject: "nodes",
			Message: "no node has a control-plane label, so selectors on that label match nothing",
			Hint:    "add the label " + kubeutil.ControlPlaneLabel + " to the control-plane nodes",
		}).withAffectedLayers(LayerPods))
	}
	return faults
}

// checkSystemPods reports the containers in kube-system that cannot start or are crash-looping.
// Pods with the same container name and waiting reason share one fault.
func (o Observation) checkSystemPods() []fault {
	type failure struct{ container, reason string }
	podsByFailure := map[failure][]*corev1.Pod{}
	for _, pod := range o.systemPods {
		for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			waiting := status.State.Waiting
			if waiting != nil && waiting.Reason != "" && waiting.Reason != "ContainerCreating" && waiting.Reason != "PodInitializing" {
				key := failure{status.Name, waiting.Reason}
				podsByFailure[key] = append(podsByFailure[key], pod)
			}
		}
	}
	var faults []fault
	for key, pods := range podsByFailure {
		var podNames []string
		commonNode := pods[0].Spec.NodeName
		for _, pod := range pods {
			if podNames = append(podNames, pod.Name); pod.Spec.NodeName != commonNode {
				commonNode = ""
			}
		}
		faults = append(faults, newFault(LayerPods, commonNode, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonSystemPodFailing, Subject: "container " + key.container,
			Message: key.reason + " in " + kubeutil.JoinNames(podNames, 5),
			Hint:    "kubectl -n kube-system describe pod " + slices.Min(podNames),
		}).asSymptom(scopeInstance))
	}
	return faults
}

func (o Observation) checkBudgets() []fault {
	return newFaults(LayerUpgrade, "", eviction.JudgeBudgets(o.budgetPods, o.budgets, o.time)...)
}
