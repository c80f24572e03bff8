package diagnose

import (
	"context"
	"net"
	"slices"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"

	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// The names of kubeadm's ConfigMaps in kube-system.
const (
	kubeadmConfigMap = "kubeadm-config"
	kubeletConfigMap = "kubelet-config"
	proxyConfigMap   = "kube-proxy"
)

// apiObjects holds what was read from the Kubernetes API.
type apiObjects struct {
	nodes      nodehealth.Observation
	nodeHealth nodehealth.Report
	// nodesRead distinguishes a cluster without nodes from a failed list.
	nodesRead bool
	// systemPods and leases are those of kube-system.
	systemPods []*corev1.Pod
	leases     []*coordinationv1.Lease
	// configMaps maps the name of each of kubeadm's ConfigMaps to its configuration document.
	configMaps map[string]string
	// configMapsRead distinguishes a ConfigMap that does not exist from a failed read.
	configMapsRead  bool
	clusterConfig   clusterConfiguration
	storedResources []storedResource
	tokens          []tokenSignature
	// masterSelectorUsers names the objects that select nodes only by masterLabel.
	masterSelectorUsers []string
	budgets             []*policyv1.PodDisruptionBudget
	// budgetPods includes every pod in the namespaces of budgets.
	budgetPods  []*corev1.Pod
	failedReads []failedRead
}

// observeAPI probes the kubeconfig's endpoint and, if that responds, fills in o.apiObjects. conn may be nil.
func (o *observer) observeAPI(ctx context.Context, conn *connection) {
	if conn == nil {
		return
	}
	o.endpoint = &apiServer{}
	if o.cluster.Config != nil {
		o.endpoint.address = o.cluster.Config.Host
	}
	if o.endpoint.fetchVersion(ctx, conn); !o.endpoint.hasResponded() {
		return
	}
	client := conn.client
	var tasks sync.WaitGroup
	startRead := func(resource string, failureSeverity upgrade.Severity, read func() error) {
		tasks.Go(func() {
			if err := read(); err != nil {
				o.mu.Lock()
				defer o.mu.Unlock()
				o.failedReads = append(o.failedReads, failedRead{resource, failureSeverity, err})
			}
		})
	}
	tasks.Go(func() { o.endpoint.fetchReadiness(ctx, conn) })
	tasks.Go(func() { o.endpoint.fetchSigningKeys(ctx, conn) })
	startRead("nodes", upgrade.Unknown, func() (err error) {
		o.nodes, err = nodehealth.Observe(ctx, client, nodehealth.Options{})
		o.nodeHealth, o.nodesRead = nodehealth.Judge(o.nodes), err == nil
		return err
	})
	startRead("pods in kube-system", upgrade.Unknown, func() (err error) {
		o.systemPods, err = listAll[corev1.Pod](ctx, client.CoreV1().Pods(metav1.NamespaceSystem).List, "")
		return err
	})
	startRead("the Leases in kube-system", upgrade.Unknown, func() (err error) {
		o.leases, err = listAll[coordinationv1.Lease](ctx, client.CoordinationV1().Leases(metav1.NamespaceSystem).List, "")
		return err
	})
	startRead("token Secrets", upgrade.Warning, func() error { return o.readTokens(ctx, client) })
	startRead("workload node selectors", upgrade.Warning, func() error { return o.readMasterSelectors(ctx, conn) })
	startRead("the apiserver addresses", upgrade.Warning, func() error { return o.discoverAPIServers(ctx, client) })
	if o.upgrade.hasTarget() {
		startRead("kubeadm's ConfigMaps", upgrade.Unknown, func() error { return o.readConfigMaps(ctx, client) })
		startRead("objects of removed APIs", upgrade.Unknown, func() error { return o.readStoredResources(ctx, conn) })
		if !o.upgrade.ControlPlaneOnly && !o.upgrade.SkipBudgets {
			startRead("disruption budgets", upgrade.Unknown, func() error { return o.readBudgets(ctx, client) })
		}
	}
	tasks.Wait()
	if o.upgrade.hasTarget() && !o.directProbeSucceeded.Load() {
		o.endpoint.fetchDeprecatedAPIs(ctx, conn, o.upgrade.To)
	}
}

func (o *observer) readConfigMaps(ctx context.Context, client kubernetes.Interface) error {
	o.configMaps = map[string]string{}
	dataKeys := map[string]string{kubeadmConfigMap: "ClusterConfiguration", kubeletConfigMap: "kubelet", proxyConfigMap: "config.conf"}
	var proxyErr error
	for name, key := range dataKeys {
		switch configMap, err := client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, name, metav1.GetOptions{}); {
		case err == nil:
			o.configMaps[name] = configMap.Data[key]
		case name == proxyConfigMap && apierrors.IsForbidden(err): // A kubelet may read the other two.
			proxyErr = err
		case !apierrors.IsNotFound(err):
			return err
		}
	}
	o.configMapsRead, o.clusterConfig = true, parseClusterConfiguration(o.configMaps[kubeadmConfigMap])
	return proxyErr
}

func (o *observer) readBudgets(ctx context.Context, client kubernetes.Interface) (err error) {
	o.budgets, err = listAll[policyv1.PodDisruptionBudget](ctx, client.PolicyV1().PodDisruptionBudgets(metav1.NamespaceAll).List, "")
	if err != nil || len(o.budgets) == 0 {
		return err
	}
	namespace := o.budgets[0].Namespace
	if slices.ContainsFunc(o.budgets, func(b *policyv1.PodDisruptionBudget) bool { return b.Namespace != namespace }) {
		namespace = metav1.NamespaceAll
	}
	o.budgetPods, err = listAll[corev1.Pod](ctx, client.CoreV1().Pods(namespace).List, "")
	return err
}

// listFunc is the List method of a typed client.
type listFunc[L runtime.Object] = func(context.Context, metav1.ListOptions) (L, error)

// listAll returns the items of all pages of a collection. fieldSelector may be empty.
func listAll[T any, L runtime.Object](ctx context.Context, listPage listFunc[L], fieldSelector string) ([]*T, error) {
	listPager := pager.New(func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) { return listPage(ctx, opts) })
	list, _, err := listPager.List(ctx, metav1.ListOptions{FieldSelector: fieldSelector})
	if err != nil {
		return nil, err
	}
	var items []*T
	err = meta.EachListItem(list, func(item runtime.Object) error {
		items = append(items, any(item).(*T))
		return nil
	})
	return items, err
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// findNodeByAddress returns the name of the node that has the host in hostPort, or "".
func (o apiObjects) findNodeByAddress(hostPort string) string {
	host, _, _ := net.SplitHostPort(hostPort)
	for _, node := range o.nodes.Nodes {
		if slices.ContainsFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Address == host }) {
			return node.Name
		}
	}
	return ""
}

// isKubeadmCluster reports whether kubeadm will perform the upgrade.
func (o Observation) isKubeadmCluster() bool {
	_, hasConfigMap := o.configMaps[kubeadmConfigMap]
	return hasConfigMap || !o.upgrade.Kubeadm.IsZero()
}
