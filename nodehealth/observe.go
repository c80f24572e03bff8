package nodehealth

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// maxPerNodeLists is the number of down nodes up to which one pod list per node is cheaper than one for the cluster.
	maxPerNodeLists = 20
	pageSize        = 1000
)

// Observation is the input of [Judge]. The slices have the types that informers'
// listers return, and this package never modifies their objects.
type Observation struct {
	// Time is when the objects were read.
	Time  time.Time
	Nodes []*corev1.Node
	// Leases outside the namespace kube-node-lease are ignored.
	Leases []*coordinationv1.Lease
	// Pods must include the pods of the nodes that are down. Other pods are ignored.
	Pods []*corev1.Pod
	// Claims and Attachments are optional. They show which volumes of those pods are still attached.
	Claims      []*corev1.PersistentVolumeClaim
	Attachments []*storagev1.VolumeAttachment

	// timers is set by [History.Record].
	timers map[types.UID]nodeTimers
}

// Findings is shorthand for Judge(o).Findings().
func (o Observation) Findings() upgrade.Findings { return Judge(o).Findings() }

// Options configures [Observe].
type Options struct {
	// History, if set, records the observation. See [History.Record].
	History *History
	// SkipPods reads only Nodes and Leases.
	SkipPods bool
	// Timeout bounds the whole observation. The default is two minutes.
	Timeout time.Duration
}

// Observe reads the Nodes, their Leases, and the pods and volumes of the nodes that are down.
func Observe(ctx context.Context, client kubernetes.Interface, opts Options) (Observation, error) {
	if err := kubeutil.ValidateClient(client); err != nil {
		return Observation{}, err
	}
	if opts.Timeout < 0 {
		return Observation{}, upgrade.BadInput("Options.Timeout must not be negative, got %v", opts.Timeout)
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(opts.Timeout, 2*time.Minute))
	defer cancel()

	var o Observation
	if err := o.readNodes(ctx, client); err != nil {
		opts.History.ResetTimers()
		return Observation{}, newUnreadableError(err)
	}
	o = opts.History.Record(o)
	if opts.SkipPods {
		return o, nil
	}
	isDown := map[string]bool{}
	for _, node := range Judge(o).Nodes {
		if node.State.Down() {
			isDown[node.Name] = true
		}
	}
	if err := o.readPods(ctx, client, isDown); err != nil {
		return Observation{}, newUnreadableError(err)
	}
	if err := o.readVolumes(ctx, client, isDown); err != nil {
		return Observation{}, newUnreadableError(err)
	}
	return o, nil
}

func newUnreadableError(err error) error {
	return &upgrade.Error{
		Class: upgrade.Transient, Reason: ReasonNodesUnreadable, Cause: err, NotApplied: true,
		Hint: "check that the apiserver is reachable and that the user may list this resource",
	}
}

func (o *Observation) readNodes(ctx context.Context, client kubernetes.Interface) (err error) {
	o.Nodes, err = listMatching(ctx, "nodes", client.CoreV1().Nodes().List, func(node *corev1.Node) bool {
		node.ManagedFields, node.Status.Images = nil, nil // These make up most of a Node's size.
		return true
	})
	if err != nil {
		return err
	}
	leases := client.CoordinationV1().Leases(corev1.NamespaceNodeLease)
	o.Leases, err = listMatching(ctx, "node Leases", leases.List, func(*coordinationv1.Lease) bool { return true })
	o.Time = time.Now()
	return err
}

func (o *Observation) readPods(ctx context.Context, client kubernetes.Interface, isDown map[string]bool) (err error) {
	if len(isDown) > maxPerNodeLists {
		o.Pods, err = listMatching(ctx, "pods", client.CoreV1().Pods("").List, func(pod *corev1.Pod) bool {
			pod.ManagedFields = nil
			return isDown[pod.Spec.NodeName]
		})
		return err
	}
	for _, node := range slices.Sorted(maps.Keys(isDown)) {
		pods, _, err := kubeutil.ListPods(ctx, client, node)
		if err != nil {
			return err
		}
		o.Pods = append(o.Pods, pods...)
	}
	return nil
}

func (o *Observation) readVolumes(ctx context.Context, client kubernetes.Interface, isDown map[string]bool) (err error) {
	isMounted := map[string]bool{}
	for _, pod := range o.Pods {
		for _, claim := range kubeutil.ListClaimNames(pod) {
			isMounted[pod.Namespace+"/"+claim] = true
		}
	}
	if len(isMounted) == 0 {
		return nil
	}
	o.Claims, err = listMatching(ctx, "PersistentVolumeClaims", client.CoreV1().PersistentVolumeClaims("").List,
		func(claim *corev1.PersistentVolumeClaim) bool { return isMounted[kubeutil.ObjectKey(claim)] })
	if err != nil {
		return err
	}
	o.Attachments, err = listMatching(ctx, "VolumeAttachments", client.StorageV1().VolumeAttachments().List,
		func(attachment *storagev1.VolumeAttachment) bool { return isDown[attachment.Spec.NodeName] })
	return err
}

// listMatching returns the items of a paginated list for which keep returns true. keep may modify the item.
func listMatching[T any, L runtime.Object](
	ctx context.Context, resource string, list func(context.Context, metav1.ListOptions) (L, error), keep func(*T) bool,
) (items []*T, err error) {
	_, err = kubeutil.ForEachItem(ctx, resource, list, metav1.ListOptions{Limit: pageSize}, func(item *T) {
		if keep(item) {
			items = append(items, item)
		}
	})
	return items, err
}

// indexLeases returns the node Leases by node name.
func (o *Observation) indexLeases() map[string]*coordinationv1.Lease {
	leases := make(map[string]*coordinationv1.Lease, len(o.Leases))
	for _, lease := range o.Leases {
		if lease != nil && lease.Namespace == corev1.NamespaceNodeLease {
			leases[lease.Name] = lease
		}
	}
	return leases
}
