package replace

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// The types and reasons in this file are those that Cluster API's KubeadmControlPlane sets on a Machine.
const (
	conditionEtcdMember = "EtcdMemberHealthy"

	reasonHealthy          = "Healthy"
	reasonNotHealthy       = "NotHealthy"
	reasonRunning          = "Running"
	reasonProvisioning     = "Provisioning"
	reasonDoesNotExist     = "DoesNotExist"
	reasonFailed           = "Failed"
	reasonDeleting         = "Deleting"
	reasonInspectionFailed = "InspectionFailed"
	reasonConnectionDown   = "ConnectionDown"
)

var podConditions = []struct{ conditionType, component string }{
	{"APIServerPodHealthy", "kube-apiserver"},
	{"ControllerManagerPodHealthy", "kube-controller-manager"},
	{"SchedulerPodHealthy", "kube-scheduler"},
	{"EtcdPodHealthy", "etcd"},
}

// Conditions returns the conditions of a Machine with the given generation, with the types and reasons of Cluster API's
// KubeadmControlPlane: EtcdMemberHealthy, APIServerPodHealthy, ControllerManagerPodHealthy, SchedulerPodHealthy and
// EtcdPodHealthy. What could not be read is Unknown. meta.SetStatusCondition adds the transition time.
func (o Observation) Conditions(machineName string, generation int64) []metav1.Condition {
	evaluate := func(conditionType string, evaluateMachine func(Machine) metav1.Condition) (c metav1.Condition) {
		switch machine, err := findMachine(o.machines, machineName); {
		case !o.hasEtcd && !o.hasObjects:
			c = newCondition(metav1.ConditionUnknown, reasonConnectionDown, "The cluster is unreachable")
		case err != nil:
			c = newCondition(metav1.ConditionUnknown, reasonInspectionFailed, "The Machine is not part of the control plane")
		case machine.IsDeleting:
			c = newCondition(metav1.ConditionFalse, reasonDeleting, "The Machine is being deleted")
		default:
			c = evaluateMachine(machine)
		}
		c.Type, c.ObservedGeneration = conditionType, generation
		return c
	}
	conditions := []metav1.Condition{evaluate(conditionEtcdMember, o.evaluateMember)}
	for _, pod := range podConditions {
		evaluatePod := func(m Machine) metav1.Condition { return o.evaluatePod(m, pod.component) }
		conditions = append(conditions, evaluate(pod.conditionType, evaluatePod))
	}
	return conditions
}

func newCondition(status metav1.ConditionStatus, reason, message string) metav1.Condition {
	return metav1.Condition{Status: status, Reason: reason, Message: message}
}

// evaluateMember converts the findings about the machine's member. A learner is not healthy, because it cannot serve.
func (o Observation) evaluateMember(machine Machine) metav1.Condition {
	if !o.hasEtcd {
		return newCondition(metav1.ConditionUnknown, reasonInspectionFailed, "etcd is unreachable")
	}
	member, err := o.findMemberOfMachine(machine)
	switch {
	case err != nil:
		return newCondition(metav1.ConditionUnknown, reasonInspectionFailed, err.Error())
	case member.ID == 0 && machine.NodeName == "":
		return newCondition(metav1.ConditionUnknown, reasonInspectionFailed, "Waiting for the Machine's Node")
	case member.ID == 0:
		return newCondition(metav1.ConditionFalse, reasonNotHealthy, "Node "+machine.NodeName+" has no etcd member")
	}
	var problems []string
	for _, finding := range o.etcd.Findings() {
		// An alarm and a lost quorum are findings about the cluster, in which no member can serve writes.
		isRelevant := finding.Subject == "etcd" || strings.HasSuffix(finding.Subject, member.String())
		if isRelevant && (finding.Severity.AtLeast(upgrade.Unknown) || member.Learner && finding.Subject != "etcd") {
			problems = append(problems, "* "+string(finding.Reason)+": "+finding.Message)
		}
	}
	if len(problems) > 0 {
		return newCondition(metav1.ConditionFalse, reasonNotHealthy, strings.Join(problems, "\n"))
	}
	return newCondition(metav1.ConditionTrue, reasonHealthy, "")
}

func (o Observation) evaluatePod(machine Machine, component string) metav1.Condition {
	node := o.findNode(machine.NodeName)
	pod, _ := findStaticPod(o.pods, component, machine.NodeName)
	switch {
	case !o.hasObjects:
		return newCondition(metav1.ConditionUnknown, reasonInspectionFailed, "The Nodes and pods could not be read")
	case node == nil:
		return newCondition(metav1.ConditionUnknown, reasonInspectionFailed, "Waiting for the Machine's Node")
	case kubeutil.ReadyCondition(node).Status == corev1.ConditionUnknown: // The pod's status is stale.
		return newCondition(metav1.ConditionUnknown, reasonInspectionFailed, "Node "+node.Name+" is unreachable")
	case pod == nil:
		return newCondition(metav1.ConditionFalse, reasonDoesNotExist, "The pod does not exist")
	case kubeutil.IsPodReady(pod):
		return newCondition(metav1.ConditionTrue, reasonRunning, "")
	case kubeutil.IsPodTerminated(pod) || slices.ContainsFunc(pod.Status.ContainerStatuses, hasCrashed):
		return newCondition(metav1.ConditionFalse, reasonFailed, "Pod "+pod.Name+" has a container that exited")
	}
	return newCondition(metav1.ConditionFalse, reasonProvisioning, "Pod "+pod.Name+" is not Ready")
}

// hasCrashed reports whether the container has exited and is not running again.
func hasCrashed(status corev1.ContainerStatus) bool {
	return status.State.Terminated != nil || status.State.Waiting != nil && status.LastTerminationState.Terminated != nil
}
