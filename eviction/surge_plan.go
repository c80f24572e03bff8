package eviction

import (
	"cmp"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const notSurgedMessage = "these pods of Deployments are evicted without a surge: "

func getDesiredReplicas(replicas *int32) int { return int(ptr.Deref(replicas, 1)) }

// findDeployment returns the Deployment of a surge candidate, or nil.
func (s surgeObservation) findDeployment(pod *corev1.Pod) *appsv1.Deployment {
	set := s.replicaSets[getReplicaSetUID(pod)]
	if set == nil || !isSurgeCandidate(pod) {
		return nil
	}
	if owner := metav1.GetControllerOfNoCopy(set); owner != nil {
		return s.deployments[owner.UID]
	}
	return nil
}

// computeMaxSurge returns the number of extra pods that the Deployment's strategy allows.
func computeMaxSurge(d *appsv1.Deployment) int {
	strategy := d.Spec.Strategy.RollingUpdate
	if strategy == nil {
		return 0
	}
	// The apiserver validates and defaults maxSurge. An error yields 0.
	count, _ := intstr.GetScaledValueFromIntOrPercent(strategy.MaxSurge, max(getDesiredReplicas(d.Spec.Replicas), 1), true)
	return count
}

// findObstacle returns why the pod of a Deployment cannot be surged, or "".
func (s surgeObservation) findObstacle(pod *corev1.Pod, d *appsv1.Deployment, index budgetIndex) string {
	switch {
	case d.Spec.Strategy.Type == appsv1.RecreateDeploymentStrategyType:
		return "the strategy is Recreate"
	case computeMaxSurge(d) == 0:
		return "maxSurge is 0"
	case d.Spec.Template.Spec.NodeName != "" || toleratesCordon(pod):
		return "the replacement can start on the same node"
	}
	for _, v := range pod.Spec.Volumes {
		isShared := v.NFS != nil || v.PersistentVolumeClaim != nil && s.sharedClaims[pod.Namespace+"/"+v.PersistentVolumeClaim.ClaimName]
		if !isShared && !isPodScoped(v) && v.Ephemeral == nil && v.CSI == nil && v.HostPath == nil {
			return "volume " + v.Name + " cannot be mounted on two nodes"
		}
	}
	for _, claim := range pod.Spec.ResourceClaims {
		if claim.ResourceClaimName != nil {
			return "ResourceClaim " + *claim.ResourceClaimName + " is already allocated"
		}
	}
	for _, service := range s.hashServices {
		if service.Namespace == pod.Namespace && labels.SelectorFromSet(service.Spec.Selector).Matches(labels.Set(pod.Labels)) {
			return "Service " + service.Name + " selects by " + hashLabel
		}
	}
	for _, b := range index.listMatching(pod) {
		requirements, _ := b.selector.Requirements()
		if slices.ContainsFunc(requirements, func(r labels.Requirement) bool { return r.Key() == hashLabel }) {
			return "PodDisruptionBudget " + b.Name + " selects by " + hashLabel
		}
	}
	return ""
}

// selectSurgePods sets isSurged for each pod that is evicted only after its replacement is available.
func (p *DrainPlan) selectSurgePods(s surgeObservation, index budgetIndex, subject string) {
	for i := range p.Pods {
		pp := &p.Pods[i]
		if pp.Fate != DispositionEvict || p.Unreachable {
			continue
		}
		if isReleased(pp.Pod) {
			pp.isSurged = kubeutil.IsPodReady(pp.Pod) && s.replicaSets[getReplicaSetUID(pp.Pod)] != nil
		} else if d := s.findDeployment(pp.Pod); d != nil {
			obstacle := s.findObstacle(pp.Pod, d, index)
			if pp.isSurged = obstacle == ""; !pp.isSurged {
				p.notSurged = append(p.notSurged, kubeutil.ObjectKey(pp.Pod)+" ("+obstacle+")")
			}
		}
	}
	if len(p.notSurged) > 0 {
		p.Findings = append(p.Findings, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonSurgeSkipped, Subject: subject,
			Message: notSurgedMessage + kubeutil.JoinNames(p.notSurged, maxListedPods),
			Hint:    "remove the cause, or accept that the pod stops before its replacement is Ready",
		})
	}
}

// listBudgetedPods returns the pods to evict, except those whose budget will allow it after a surge by one pod.
func (p DrainPlan) listBudgetedPods(index budgetIndex) []*corev1.Pod {
	var pods []*corev1.Pod
	for _, pp := range p.Pods {
		enforced := index.listEnforced(pp.Pod)
		isAllowedBySurge := pp.isSurged && len(enforced) == 1 && enforced[0].getSyncError() == "" &&
			enforced[0].Status.ObservedGeneration >= enforced[0].Generation &&
			enforced[0].Status.CurrentHealthy >= enforced[0].Status.DesiredHealthy
		if pp.Fate == DispositionEvict && !isAllowedBySurge {
			pods = append(pods, pp.Pod)
		}
	}
	return pods
}

// countMissingReplicas returns how many more available pods the ReplicaSet needs. Its status alone
// would not do, because that counts a released pod until the controller has observed the release.
func (s surgeObservation) countMissingReplicas(set *appsv1.ReplicaSet) int {
	readyCount := 0
	for _, pod := range s.replicas[set.UID] {
		if kubeutil.IsPodReady(pod) {
			readyCount++
		}
	}
	return getDesiredReplicas(set.Spec.Replicas) - min(readyCount, int(set.Status.AvailableReplicas))
}

// holdSurgePods withholds from eviction each surged pod that is not yet released, and one released pod for each
// missing replica. It ignores the released pods of other nodes, so concurrent drains cannot rely on the same pod.
func (p *DrainPlan) holdSurgePods(s surgeObservation) {
	heldCount := map[types.UID]int{}
	for i := range p.Pods {
		pp := &p.Pods[i]
		if !pp.isSurged || pp.Fate != DispositionEvict {
			continue
		}
		set := s.replicaSets[getReplicaSetUID(pp.Pod)]
		if isReleased(pp.Pod) {
			if heldCount[set.UID] >= s.countMissingReplicas(set) {
				continue
			}
			heldCount[set.UID]++
		}
		pp.Fate, pp.Message = DispositionSurge, "waiting for ReplicaSet "+kubeutil.ObjectKey(set)+" to be available"+s.explainDelay(set)
	}
}

// explainDelay returns, in parentheses, why a pod of the ReplicaSet is not starting. It returns "" if none has failed.
func (s surgeObservation) explainDelay(set *appsv1.ReplicaSet) string {
	for _, c := range set.Status.Conditions {
		if c.Type == appsv1.ReplicaSetReplicaFailure && c.Status == corev1.ConditionTrue {
			return fmt.Sprintf(" (%s: %s)", c.Reason, c.Message)
		}
	}
	for _, pod := range s.replicas[set.UID] {
		for _, c := range pod.Status.Conditions {
			if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
				return fmt.Sprintf(" (pod %s is not scheduled: %s)", pod.Name, cmp.Or(c.Message, c.Reason))
			}
		}
		for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			if w := c.State.Waiting; w != nil && w.Reason != "ContainerCreating" && w.Reason != "PodInitializing" {
				return fmt.Sprintf(" (pod %s: %s)", pod.Name, w.Reason)
			}
		}
	}
	return ""
}

// planSurgeBatches sets p.surgeBatches to the evictions and releases that can start now.
func (p *DrainPlan) planSurgeBatches(s surgeObservation) {
	var order []types.UID
	podsBySet := map[types.UID][]PodPlan{}
	for _, pp := range p.Pods {
		if uid := getReplicaSetUID(pp.Pod); pp.isSurged {
			if podsBySet[uid] = append(podsBySet[uid], pp); len(podsBySet[uid]) == 1 {
				order = append(order, uid)
			}
		}
	}
	for _, uid := range order {
		var batch surgeBatch
		var maxSurge, releasedCount int
		for _, pp := range podsBySet[uid] {
			switch {
			case isReleased(pp.Pod):
				if releasedCount++; pp.Fate == DispositionEvict {
					batch.toEvict = append(batch.toEvict, pp.Pod)
				}
			case pp.Fate == DispositionSurge:
				batch.toRelease, maxSurge = append(batch.toRelease, pp.Pod), computeMaxSurge(s.findDeployment(pp.Pod))
			}
		}
		batch.headroom = maxSurge - releasedCount
		batch.toRelease = batch.toRelease[:min(len(batch.toRelease), max(batch.headroom+len(batch.toEvict), 0))]
		if len(batch.toEvict)+len(batch.toRelease) > 0 {
			p.surgeBatches = append(p.surgeBatches, batch)
		}
	}
}
