package kubeadm

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Pods identifies a group of static pods that are swapped together. Its value is part of the step's name.
type Pods string

// The groups of pods, in upgrade order.
const (
	// EtcdPatch updates the node's etcd member to [Options.EtcdPatchImage], if its patch version is too old for an
	// upgrade to etcd's next minor version. The apiserver is stopped before it and restarted with the same manifest.
	EtcdPatch Pods = "etcd to its minimum patch"
	// Servers are the apiserver and the etcd member. The apiserver stops first, because etcd would otherwise wait for
	// its watch streams and block the kubelet. The member stops under the cluster lock, if the quorum allows it.
	Servers Pods = "apiserver and etcd"
	// Controllers are the controller-manager and the scheduler. One whose manifest does not change is restarted if its
	// kubeconfig has been renewed since it started.
	Controllers Pods = "controller-manager and scheduler"
)

// Swap is the step that replaces a group of the node's static pods with [manifests.Swap].
// A rollback keeps a new etcd member that is healthy, and an apiserver of a newer minor version that has been ready.
type Swap struct {
	Node Node
	Pods Pods
}

// Name implements [upgrade.Step].
func (p Swap) Name() string { return p.Node.formatStepName(swapStepName + string(p.Pods)) }

// Timeout implements [upgrade.TimeoutProvider].
func (Swap) Timeout() time.Duration { return manifests.Swap{}.Timeout() }

// Next implements [upgrade.Step].
func (p Swap) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return p.delegate(ctx, s, manifests.Swap.Next)
}

// Undo implements [upgrade.Undoer].
func (p Swap) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return p.delegate(ctx, s, manifests.Swap.Undo)
}

// Cleanup implements [upgrade.Cleaner]. It releases the lock that the swap acquires in a pipeline without a [Lock].
func (p Swap) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return Lock{p.Node}.Cleanup(ctx, s)
}

// Preview implements [upgrade.Previewer].
func (p Swap) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	swap, plan, err := p.buildSwap(ctx, s)
	if err != nil || len(swap.Pods) == 0 {
		return nil, err
	}
	actions, err := swap.Preview(ctx, s)
	stopsEtcd := slices.ContainsFunc(swap.Pods, func(pod manifests.Replacement) bool { return pod.Name == etcd })
	if err != nil || len(actions) == 0 || !stopsEtcd {
		return actions, err
	}
	_, health, err := p.Node.observeEtcd(ctx, plan.Etcd.Etcd)
	last := len(actions) - 1
	if verdict, _ := etcdutil.JudgeStop(health, plan.Etcd.Member); verdict == etcdutil.StopOutage {
		actions[last].Outage = fmt.Sprintf("etcd has only %d voter(s), so the whole API is down until this member has restarted",
			len(health.Voters()))
	} else if health.Leader == plan.Etcd.Member {
		actions = slices.Insert(actions, last, upgrade.Action{Summary: "transfer etcd's leadership", Outage: leaderTransferOutage})
	}
	return actions, err
}

// delegate calls method on the [manifests.Swap].
func (p Swap) delegate(ctx context.Context, s upgrade.State, method stepMethod[manifests.Swap]) (upgrade.Decision, error) {
	swap, _, err := p.buildSwap(ctx, s)
	if err != nil || len(swap.Pods) == 0 {
		return upgrade.Done("not needed"), err
	}
	return p.Node.callSwap(ctx, s, swap, method)
}

// callSwap calls method on swap. When that has ended, it first removes the firewall rule.
func (n Node) callSwap(
	ctx context.Context, s upgrade.State, swap manifests.Swap, method stepMethod[manifests.Swap],
) (upgrade.Decision, error) {
	decision, err := method(swap, ctx, s)
	hasEnded := err == nil && (decision.IsDone() || decision.Verdict == upgrade.VerdictNoReturn)
	if removal := n.acceptConnections(s); hasEnded && !removal.IsDone() {
		return removal, nil
	}
	return decision, err
}

// buildSwap returns the swap of the pods in the group that must be replaced or restarted. It may have no pods.
func (p Swap) buildSwap(ctx context.Context, s upgrade.State) (manifests.Swap, nodePlan, error) {
	n := p.Node
	plan, err := n.loadPlan(ctx, s)
	swap := manifests.Swap{
		Node: n.staticPods(plan.Node), BackupDir: n.StateDir, NeverPull: plan.NeverPull, Independent: p.Pods == Controllers,
	}
	switch {
	case err != nil:
	case p.Pods == EtcdPatch:
		swap.Pods = n.selectEtcdPatch(s, plan)
	case p.Pods == Servers:
		swap.Pods = n.selectServers(ctx, s, plan)
	case p.Pods == Controllers:
		swap.Pods, err = n.selectControllers(ctx, s, plan)
	default:
		err = upgrade.BadInput("Swap.Pods must be EtcdPatch, Servers or Controllers, got %q", p.Pods)
	}
	if len(swap.Pods) > 0 && swap.Pods[0].Name == apiServer && plan.HasPeers && !n.LeaveFirewall {
		swap.Pods[0].BeforeStop = func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			return n.rejectConnections(s, plan.Node.Address), nil
		}
	}
	return swap, plan, err
}

// selectEtcdPatch returns the replacements for [EtcdPatch], in stop order.
func (n Node) selectEtcdPatch(s upgrade.State, plan nodePlan) []manifests.Replacement {
	if !plan.patchesEtcd() {
		return nil
	}
	member := n.newMemberReplacement(s, plan, func(running skew.Version) bool {
		minimum, _ := n.Policy.MinimumEtcdVersion(running)
		return running.Series().String() == plan.Etcd.Series && running.AtLeast(minimum.Version)
	})
	member.New = func(current manifests.Manifest) (manifests.Manifest, error) {
		if err := plan.checkManifestUnchanged(etcd, current); err != nil {
			return current, err
		}
		return manifests.SetImage(plan.Etcd.PatchImage)(current)
	}
	return []manifests.Replacement{{Name: apiServer, Restart: true}, member}
}

// selectServers returns the replacements for [Servers], in stop order. If only etcd changes, the apiserver is restarted.
func (n Node) selectServers(ctx context.Context, s upgrade.State, plan nodePlan) []manifests.Replacement {
	_, serverChanges := plan.Changes[apiServer]
	_, etcdChanges := plan.Changes[etcd]
	if !serverChanges && !etcdChanges {
		return nil
	}
	server := manifests.Replacement{Name: apiServer, Restart: true}
	if serverChanges {
		server = n.newComponentReplacement(ctx, s, plan, apiServer)
	}
	if plan.ChangesMinor {
		server.NoReturn = func(ctx context.Context, wasReady bool) (string, error) {
			if running, err := n.fetchAPIServerVersion(ctx, plan.Node); !wasReady || err == nil && running.Minor < n.To.Minor {
				return "", nil
			}
			return "it has been ready, and an older minor version may be unable to read the objects that it has written", nil
		}
	}
	if !etcdChanges {
		return []manifests.Replacement{server}
	}
	member := n.newMemberReplacement(s, plan, func(running skew.Version) bool {
		target, err := skew.ParseEtcd(plan.Etcd.To)
		return err != nil || running.Series() == target.Series() // To is empty if the image does not change.
	})
	member.New = n.newManifestLoader(ctx, s, plan, etcd)
	return []manifests.Replacement{server, member}
}

// newComponentReplacement returns the replacement of a Kubernetes component, which must then report the target version.
func (n Node) newComponentReplacement(ctx context.Context, s upgrade.State, plan nodePlan, pod string) manifests.Replacement {
	return manifests.Replacement{
		Name: pod, New: n.newManifestLoader(ctx, s, plan, pod),
		Check: func(ctx context.Context, _ manifests.Pod) error { return n.checkVersion(ctx, plan.Node, pod) },
	}
}

// newManifestLoader returns the [manifests.Replacement.New] that replaces the inspected manifest with the rendered one.
func (n Node) newManifestLoader(
	ctx context.Context, s upgrade.State, plan nodePlan, pod string,
) func(manifests.Manifest) (manifests.Manifest, error) {
	return func(current manifests.Manifest) (manifests.Manifest, error) {
		if err := plan.checkManifestUnchanged(pod, current); err != nil {
			return current, err
		}
		target, err := n.loadTargetManifest(ctx, s, plan, pod)
		if err == nil && !plan.EditsChecked {
			err = n.checkUnmergedEdits(pod, current, target)
		}
		return target, err
	}
}
