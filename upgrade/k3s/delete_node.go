package k3s

import (
	"context"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/upgrade"
)

// DeleteNode deletes the Node of a server with embedded etcd whose machine is permanently gone. k3s then removes the
// server's etcd member, so the run holds the cluster lock, and waits until etcd keeps its quorum without that member.
// Client, Target and Fencing are those of [eviction.DeleteNode].
type DeleteNode struct {
	Client  kubernetes.Interface
	Target  eviction.Target
	Fencing eviction.Fencing
	// Etcd needs the endpoint of another server. See [etcdutil.K3sConfig].
	Etcd *etcdutil.Cluster
}

// Steps returns the steps of the deletion, or one [upgrade.Reject] step if Etcd is nil.
func (d DeleteNode) Steps() []upgrade.Step {
	if d.Etcd == nil {
		return []upgrade.Step{upgrade.Reject(upgrade.BadInput("DeleteNode.Etcd is required"))}
	}
	return []upgrade.Step{etcdutil.Lock{Cluster: d.Etcd}, eviction.DeleteNode{
		Client: d.Client, Target: d.Target, Fencing: d.Fencing,
		CanRemoveMember: func(ctx context.Context, member string) error {
			return k3sconfig.CheckMemberRemoval(ctx, d.Etcd, member)
		},
	}}
}
