package diagnose

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// masterLabel is the deprecated predecessor of the control-plane label.
	masterLabel = "node-role.kubernetes.io/master"
	// masterLabelRemovalMinor is the minor whose kubeadm removes masterLabel from the nodes.
	masterLabelRemovalMinor = 24
)

// requiresMasterLabel reports whether spec can be scheduled only on nodes that have masterLabel.
func requiresMasterLabel(spec corev1.PodSpec) bool {
	if _, ok := spec.NodeSelector[masterLabel]; ok {
		return true
	}
	if spec.Affinity == nil || spec.Affinity.NodeAffinity == nil {
		return false
	}
	// Terms are alternatives, so every term must require the label.
	selector := spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	isAlternative := func(term corev1.NodeSelectorTerm) bool {
		return !slices.ContainsFunc(term.MatchExpressions, func(r corev1.NodeSelectorRequirement) bool {
			return r.Key == masterLabel && (r.Operator == corev1.NodeSelectorOpExists || r.Operator == corev1.NodeSelectorOpIn)
		})
	}
	return selector != nil && len(selector.NodeSelectorTerms) > 0 && !slices.ContainsFunc(selector.NodeSelectorTerms, isAlternative)
}

// listMasterWorkloads returns "KIND NAMESPACE/NAME" for each listed workload whose pod template requires masterLabel.
func listMasterWorkloads[T any, L runtime.Object](
	ctx context.Context, kind string, listPage listFunc[L], getPodSpec func(*T) corev1.PodSpec,
) (names []string, err error) {
	workloads, err := listAll[T](ctx, listPage, "")
	for _, workload := range workloads {
		if requiresMasterLabel(getPodSpec(workload)) {
			names = append(names, kind+" "+kubeutil.ObjectKey(any(workload).(metav1.Object)))
		}
	}
	return names, err
}

// readMasterSelectors fills in o.masterSelectorUsers from the lists that succeed, and returns the first error.
func (o *observer) readMasterSelectors(ctx context.Context, conn *connection) error {
	apps := conn.client.AppsV1()
	reads := []func() ([]string, error){
		func() ([]string, error) {
			return listMasterWorkloads(ctx, "Deployment", apps.Deployments(metav1.NamespaceAll).List,
				func(w *appsv1.Deployment) corev1.PodSpec { return w.Spec.Template.Spec })
		},
		func() ([]string, error) {
			return listMasterWorkloads(ctx, "DaemonSet", apps.DaemonSets(metav1.NamespaceAll).List,
				func(w *appsv1.DaemonSet) corev1.PodSpec { return w.Spec.Template.Spec })
		},
		func() ([]string, error) {
			return listMasterWorkloads(ctx, "StatefulSet", apps.StatefulSets(metav1.NamespaceAll).List,
				func(w *appsv1.StatefulSet) corev1.PodSpec { return w.Spec.Template.Spec })
		},
		func() ([]string, error) {
			return listMasterWorkloads(ctx, "CronJob", conn.client.BatchV1().CronJobs(metav1.NamespaceAll).List,
				func(w *batchv1.CronJob) corev1.PodSpec { return w.Spec.JobTemplate.Spec.Template.Spec })
		},
		func() ([]string, error) { return listMasterBGPPeers(ctx, conn) },
	}
	names, errs := make([][]string, len(reads)), make([]error, len(reads))
	var tasks sync.WaitGroup
	for i, read := range reads {
		tasks.Go(func() { names[i], errs[i] = read() })
	}
	tasks.Wait()
	o.masterSelectorUsers = slices.Concat(names...)
	return cmp.Or(errs...)
}

// listMasterBGPPeers returns Calico's BGPPeers that select only by masterLabel, which is common for route reflectors.
func listMasterBGPPeers(ctx context.Context, conn *connection) (names []string, err error) {
	request := conn.newGetRequest("/apis/crd.projectcalico.org/v1/bgppeers")
	if request == nil {
		return nil, nil
	}
	var peers struct {
		Items []struct {
			Metadata struct{ Name string }
			Spec     struct{ NodeSelector, PeerSelector string }
		}
	}
	err = ignoreNotFound(fetchJSON(ctx, request, &peers))
	for _, peer := range peers.Items {
		if slices.ContainsFunc([]string{peer.Spec.NodeSelector, peer.Spec.PeerSelector}, func(selector string) bool {
			return strings.Contains(selector, masterLabel) && !strings.Contains(selector, kubeutil.ControlPlaneLabel)
		}) {
			names = append(names, "BGPPeer "+peer.Metadata.Name)
		}
	}
	return names, err
}

func (o Observation) checkMasterSelectors() []fault {
	isLabelInUse := slices.ContainsFunc(o.nodes.Nodes,
		func(node *corev1.Node) bool { return metav1.HasLabel(node.ObjectMeta, masterLabel) })
	severity, labelStatus := upgrade.Warning, "which no node has"
	if isLabelInUse {
		labelStatus = "which is deprecated"
		if o.isKubeadmCluster() && (o.upgrade.To.Minor == masterLabelRemovalMinor ||
			includesMinor(o.upgrade.Via, masterLabelRemovalMinor)) {
			severity, labelStatus = upgrade.Critical, "which this upgrade removes"
		}
	}
	var faults []fault
	for _, name := range o.masterSelectorUsers {
		faults = append(faults, newFault(LayerUpgrade, "", upgrade.Finding{
			Severity: severity, Class: upgrade.Invalid, Reason: ReasonMasterSelector, Subject: name,
			Message: "the node selector requires the label " + masterLabel + ", " + labelStatus,
			Hint:    "select the label " + kubeutil.ControlPlaneLabel + " instead",
		}))
	}
	return faults
}
