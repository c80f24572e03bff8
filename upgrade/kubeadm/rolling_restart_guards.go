package kubeadm

import (
	"context"
	"strings"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func (p restartStep) addAPIServerGuards(replacement *manifests.Replacement, node controlPlanePods) {
	r, n := p.rolling, p.node
	replacement.Guard = func(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
		return upgrade.Done(""), wrapPeerDown(r.checkOtherAPIServers(ctx, n.Name))
	}
	if len(r.ControlPlanes) > 1 && r.TakeOut == nil && !r.LeaveFirewall {
		replacement.BeforeStop = func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			return n.rejectConnections(s, node.info.Address), nil
		}
	}
}

// addMemberGuards adds the guards and the check of [Node.newMemberReplacement]. The version may change, and a rollback
// always restores the old manifest.
func (p restartStep) addMemberGuards(replacement *manifests.Replacement, s upgrade.State, node controlPlanePods) {
	build := func(ctx context.Context) (manifests.Replacement, error) {
		plan, err := p.rolling.locateMember(ctx, node)
		return p.node.newMemberReplacement(s, nodePlan{Etcd: plan}, func(skew.Version) bool { return true }), err
	}
	wrapGuard := func(selectGuard func(manifests.Replacement) upgrade.StepFunc) upgrade.StepFunc {
		return func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			if s.Phase == upgrade.PhaseRollingBack && !p.node.mayRunPod(ctx, node.info, etcd) {
				return upgrade.Done(""), nil // Stopping a member that is down cannot reduce availability.
			}
			member, err := build(ctx)
			if err != nil {
				return upgrade.Decision{}, err
			}
			return selectGuard(member)(ctx, s)
		}
	}
	replacement.Guard = wrapGuard(func(member manifests.Replacement) upgrade.StepFunc { return member.Guard })
	replacement.BeforeStop = wrapGuard(func(member manifests.Replacement) upgrade.StepFunc { return member.BeforeStop })
	replacement.Check = func(ctx context.Context, sandbox manifests.Pod) error {
		member, err := build(ctx)
		if err != nil {
			return err
		}
		return member.Check(ctx, sandbox)
	}
}

// mayRunPod reports false only if the runtime confirms that the container of a static pod is not running.
func (n Node) mayRunPod(ctx context.Context, info nodeInfo, pod string) bool {
	container, err := n.findRunningContainer(ctx, info, pod)
	return container.Running || err != nil
}

// findRunningContainer returns the running container of a static pod, or the zero Container.
func (n Node) findRunningContainer(ctx context.Context, info nodeInfo, pod string) (manifests.Container, error) {
	sandboxes, err := manifests.ObservePods(ctx, n.staticPods(info))
	for _, sandbox := range sandboxes {
		if container, _ := sandbox.Latest(pod); container.Running && sandbox.Name == pod+"-"+info.Name {
			return container, err
		}
	}
	return manifests.Container{}, err
}

// locateMember returns the ID of the node's etcd member, and endpoints that remain reachable while it is stopped.
func (r Rolling) locateMember(ctx context.Context, node controlPlanePods) (etcdPlan, error) {
	plan := etcdPlan{Etcd: parseEtcdFlags(node.server)}
	file, err := node.dir.Find(etcd)
	if err != nil {
		return plan, err
	}
	_, health, err := r.connectToEtcdWithQuorum(ctx)
	if err == nil {
		err = plan.setMember(health, file.Manifest)
	}
	return plan, err
}

// setMember sets Member to the member that manifest defines, and adds the other voters to the endpoints.
func (p *etcdPlan) setMember(health etcdutil.Health, manifest manifests.Manifest) error {
	peerURL, _, _ := strings.Cut(podflags.Parse(manifest.Pod(), etcd)["initial-advertise-peer-urls"], ",")
	member, err := health.Find(peerURL)
	if err != nil {
		return err
	}
	p.Member = member.ID
	for _, voter := range health.Voters() { // The other voters remain reachable while this member is stopped.
		if voter.ID != member.ID {
			p.Endpoints = append(p.Endpoints, voter.Endpoint)
		}
	}
	return nil
}
