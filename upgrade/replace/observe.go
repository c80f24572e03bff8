package replace

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/upgrade"
)

// clusterState is one observation of etcd and of the control-plane Nodes.
type clusterState struct {
	etcd etcdutil.Health
	// nodes includes the old and the new Node even if they lack the control-plane label.
	nodes []corev1.Node
}

// observeEtcd fails if etcd has no quorum, because the member list may then be stale.
func observeEtcd(ctx context.Context, etcd *etcdutil.Cluster) (etcdutil.Health, error) {
	health, err := etcdutil.ObserveHealth(ctx, etcd, etcdutil.HealthOptions{SkipHTTP: true})
	if err != nil {
		return health, err
	}
	return health, checkQuorum(health)
}

func checkQuorum(health etcdutil.Health) error {
	if health.HasQuorum() {
		return nil
	}
	return upgrade.Errorf(upgrade.Blocked, etcdutil.ReasonNoQuorum, "etcd has no quorum").
		WithHint("restart the failed voters or restore a snapshot; a membership change requires a quorum")
}

func (r Replacement) observeCluster(ctx context.Context) (clusterState, error) {
	health, err := observeEtcd(ctx, r.Etcd)
	if err != nil {
		return clusterState{}, err
	}
	nodes, err := listNodes(ctx, r.Client, r.Old, r.New)
	return clusterState{etcd: health, nodes: nodes}, err
}

// listNodes returns the control-plane Nodes, and those of extraNames that exist.
func listNodes(ctx context.Context, client kubernetes.Interface, extraNames ...string) ([]corev1.Node, error) {
	nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: kubeutil.ControlPlaneLabel})
	if err != nil {
		return nil, err
	}
	observed := clusterState{nodes: nodes.Items}
	for _, name := range extraNames {
		if name == "" || observed.findNode(name) != nil {
			continue
		}
		if node, err := kubeutil.GetNode(ctx, client, name); err != nil {
			return nil, err
		} else if node != nil {
			observed.nodes = append(observed.nodes, *node)
		}
	}
	return observed.nodes, nil
}

// checkNoRotation rejects a replacement during a rotation, because the new machine would lack the rotation's keys.
func (c clusterState) checkNoRotation() error {
	var credentials []string
	for _, node := range c.nodes {
		credentials = slices.AppendSeq(credentials, maps.Keys(rotationstate.ListOnNode(&node)))
	}
	return rotationstate.NewError(credentials)
}

// findNode returns nil if the Node does not exist.
func (c clusterState) findNode(name string) *corev1.Node {
	if i := slices.IndexFunc(c.nodes, func(node corev1.Node) bool { return node.Name == name }); i >= 0 {
		return &c.nodes[i]
	}
	return nil
}

// findMemberOfNode matches by nodeName and, if the Node exists, by its addresses.
func (c clusterState) findMemberOfNode(nodeName string) (etcdutil.Member, error) {
	return c.etcd.MemberOf(etcdutil.Node{Name: nodeName, Addresses: c.listAddresses(nodeName)})
}

// listAddresses returns the addresses of the Node, or none if it does not exist.
func (c clusterState) listAddresses(nodeName string) (addresses []string) {
	if node := c.findNode(nodeName); node != nil {
		for _, address := range node.Status.Addresses {
			addresses = append(addresses, address.Address)
		}
	}
	return addresses
}

// findNodeOfMember returns the name of a Node other than excludedNode to which member belongs, or "".
func (c clusterState) findNodeOfMember(member etcdutil.Member, excludedNode string) string {
	for _, node := range c.nodes {
		if candidate, err := c.findMemberOfNode(node.Name); err == nil && candidate.ID == member.ID && node.Name != excludedNode {
			return node.Name
		}
	}
	return ""
}

func listControlPlanePods(ctx context.Context, client kubernetes.Interface) ([]corev1.Pod, error) {
	pods, err := client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "tier=control-plane"})
	if err != nil {
		return nil, err
	}
	return pods.Items, nil
}

func isNodeReady(node *corev1.Node) bool {
	return node != nil && kubeutil.ReadyCondition(node).Status == corev1.ConditionTrue
}

func isHealthyVoter(member etcdutil.Member) bool {
	return member.State == etcdutil.MemberServing && !member.Learner
}
