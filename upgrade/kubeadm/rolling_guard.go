package kubeadm

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

// checkControlPlane returns nil if every apiserver except that of exceptNode is ready, and every etcd member is
// healthy. This is stricter than the quorum requires. It checks nothing in a plan.
func (r Rolling) checkControlPlane(ctx context.Context, s upgrade.State, exceptNode string) error {
	if s.Planning {
		return nil
	}
	err := r.checkOtherAPIServers(ctx, exceptNode)
	if err == nil {
		_, err = r.observeHealthyEtcd(ctx)
	}
	return wrapPeerDown(err)
}

func wrapPeerDown(err error) error {
	if err == nil {
		return nil
	}
	return upgrade.Errorf(upgrade.Blocked, ReasonPeerDown, "control plane health check failed: %w", err).
		WithHint("restore the failed kube-apiserver or etcd member; the step retries until its timeout")
}

// checkOtherAPIServers queries /readyz of every apiserver except that of exceptNode.
func (r Rolling) checkOtherAPIServers(ctx context.Context, exceptNode string) error {
	others := slices.DeleteFunc(slices.Clone(r.ControlPlanes), func(m Machine) bool { return m.Name == exceptNode })
	return forEachMachine(others, func(m Machine) error {
		_, err := r.newNode(m).connectToReadyAPIServer(ctx)
		return err
	})
}

// guardNodeStop returns Done if the rest of the control plane is healthy, and the node's etcd member may stop.
func (r Rolling) guardNodeStop(ctx context.Context, s upgrade.State, nodeName string) (upgrade.Decision, error) {
	if err := r.checkControlPlane(ctx, s, nodeName); err != nil {
		return upgrade.Decision{}, err
	}
	client, health, err := r.connectToEtcdWithQuorum(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return prepareMemberStop(ctx, s, client, health, nodeName)
}

// prepareMemberStop returns Done if [etcdutil.JudgeStop] allows the member with the given name to stop. It first
// transfers the member's leadership, unless the remaining voters are no quorum, and so could not keep a leader.
func prepareMemberStop(
	ctx context.Context, s upgrade.State, client *etcdutil.Cluster, health etcdutil.Health, name string,
) (upgrade.Decision, error) {
	index := slices.IndexFunc(health.Members, func(member etcdutil.Member) bool { return member.Name == name })
	if index < 0 { // kubeadm names each member after its node, so etcd is external.
		return upgrade.Done(""), nil
	}
	id := health.Members[index].ID
	switch verdict, err := etcdutil.JudgeStop(health, id); {
	case err != nil:
		return upgrade.Decision{}, err
	case verdict == etcdutil.StopOutage:
		return upgrade.Done("etcd has %d voter(s), so the API is down while member %s is stopped", len(health.Voters()), name), nil
	case health.Leader != id:
		return upgrade.Done(""), nil
	}
	return etcdutil.MoveLeader{Cluster: client, From: name}.Next(ctx, s)
}
