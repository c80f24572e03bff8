package kubeadm

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// maxReportedNames limits each list of nodes in the report.
const maxReportedNames = 10

// apiFunc is a [planFunc] that also takes a client of the seed's apiserver.
type apiFunc func(context.Context, upgrade.State, restorePlan, kubernetes.Interface) (upgrade.Decision, error)

func withSeedClient(decide apiFunc) planFunc {
	return func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
		client, err := plan.seed().newClientset(ctx, plan.seed().Info)
		if err != nil {
			return upgrade.Decision{}, err
		}
		return decide(ctx, s, plan, client)
	}
}

// newDeregisterStep returns the step that calls TakeOut for the fenced control-plane nodes.
func (r Restore) newDeregisterStep() upgrade.Step {
	listActions := func(restorePlan) (actions []upgrade.Action) {
		for _, m := range r.ControlPlanes {
			if r.TakeOut != nil && r.isFenced(m.Name) {
				actions = append(actions, r.TakeOut.newAction(m, deregisterAction+" "+m.Name, "deregister "+m.Name))
			}
		}
		return actions
	}
	return r.newStep(restoreStepSpec{
		name: deregisterFencedStepName, preview: listActions,
		next: func(_ context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			actions := listActions(plan)
			if index := slices.IndexFunc(actions, func(a upgrade.Action) bool { return !s.Returned(a.ID) }); index >= 0 {
				return upgrade.Do(actions[index]), nil
			}
			if len(actions) == 0 {
				return upgrade.Done("not needed"), nil
			}
			return upgrade.Done("the fenced nodes are deregistered"), nil
		},
	})
}

// newRegisterStep returns the step that calls PutBack for a node, or for the seed if nodeName is empty.
func (r Restore) newRegisterStep(nodeName string) upgrade.Step {
	return r.newNodeStep(nodeName, nodeStepSpec{
		name:    registerNodeStepName,
		preview: func(n restoreNode) []upgrade.Action { return previewIf(r.PutBack != nil, "register "+n.Name) },
		next: func(_ context.Context, s upgrade.State, n restoreNode) (upgrade.Decision, error) {
			switch {
			case r.PutBack == nil:
				return upgrade.Done("not needed"), nil
			case s.Returned(registerAction):
				return upgrade.Done("%s is registered", n.Name), nil
			}
			return upgrade.Do(r.PutBack.newAction(n.machine(), registerAction, "register "+n.Name)), nil
		},
	})
}

// leaderLeases maps the name of each leader-election Lease in the restored data to its resource version.
type leaderLeases map[string]string

// newReleaseLeadersStep returns the step that deletes the restored leader leases. Their holders have been stopped, and a
// new leader would wait 15 seconds for them to expire.
func (r Restore) newReleaseLeadersStep() upgrade.Step {
	const summary = "delete the restored leases of the controller-manager and the scheduler"
	return r.newStep(restoreStepSpec{
		name:    expireLeadersStepName,
		preview: func(restorePlan) []upgrade.Action { return previewIf(!r.Rejoin, summary) },
		next: withSeedClient(func(
			ctx context.Context, s upgrade.State, _ restorePlan, client kubernetes.Interface,
		) (upgrade.Decision, error) {
			if r.Rejoin {
				return upgrade.Done("not needed"), nil
			}
			if s.Returned(applyAction) {
				return upgrade.Done("no restored lease delays a new leader"), nil
			}
			leases, restored := client.CoordinationV1().Leases(metav1.NamespaceSystem), leaderLeases{}
			if _, err := loadRecord(s, applyAction, &restored); err != nil {
				return upgrade.Decision{}, err
			}
			for _, name := range []string{controllerManager, scheduler} {
				if lease, err := leases.Get(ctx, name, metav1.GetOptions{}); err == nil {
					restored[name] = lease.ResourceVersion
				} else if !apierrors.IsNotFound(err) {
					return upgrade.Decision{}, fmt.Errorf("read Lease %s: %w", name, err)
				}
			}
			action := newRecordAction(applyAction, summary, restored)
			action.Run = func(ctx context.Context) error {
				for name := range restored {
					// An admission webhook may reject the deletion. The lease then expires.
					if err := leases.Delete(ctx, name, metav1.DeleteOptions{}); err != nil && apierrors.ReasonForError(err) == "" {
						return fmt.Errorf("delete Lease %s: %w", name, err)
					}
				}
				return nil
			}
			return upgrade.Do(action), nil
		}),
	})
}

// listKubeletMachines returns the machines whose kubelets must have seen the restored data.
func (r Restore) listKubeletMachines(plan restorePlan) (machines []Machine) {
	for _, n := range plan.selectNodes(isNotMember) {
		machines = append(machines, n.machine())
	}
	if r.Rejoin {
		return machines
	}
	return append(machines, r.excludeFenced(r.Workers)...)
}

// newRestartKubeletsStep returns the step that restarts the kubelets, so that each registers its Node and drops the pods
// that the restored data does not have. It is done when each has renewed its Lease since.
func (r Restore) newRestartKubeletsStep() upgrade.Step {
	describe := func(plan restorePlan) []upgrade.Action {
		names := listNames(r.listKubeletMachines(plan))
		return previewIf(len(names) > 0, "restart the kubelets of "+kubeutil.JoinNames(names, maxReportedNames))
	}
	return r.newStep(restoreStepSpec{
		name: restartKubeletsStepName, preview: describe,
		next: withSeedClient(func(
			ctx context.Context, s upgrade.State, plan restorePlan, client kubernetes.Interface,
		) (upgrade.Decision, error) {
			machines := r.listKubeletMachines(plan)
			if len(machines) == 0 {
				return upgrade.Done("not needed"), nil
			}
			if s.Returned(applyAction) {
				return waitForLeases(ctx, s, client, listNames(machines))
			}
			return upgrade.Do(upgrade.Action{
				ID: applyAction, Summary: describe(plan)[0].Summary, Repeatable: true, Timeout: steputil.DefaultHookTimeout,
				Run: func(ctx context.Context) error {
					err := forEachMachine(machines, func(m Machine) error { return r.newNode(m).restartKubelet(ctx) })
					if err != nil && ctx.Err() == nil { // A retry would restart every kubelet again.
						return upgrade.Errorf(upgrade.Failed, ReasonHookFailed, "%w", err).
							WithHint("the control plane is running; fix each node or add it to Restore.Fenced, and run again")
					}
					return err
				},
			}), nil
		}),
	})
}

// waitForLeases records the current revision, and is then done when the Lease of each node is newer than that.
func waitForLeases(ctx context.Context, s upgrade.State, client kubernetes.Interface, nodeNames []string) (upgrade.Decision, error) {
	revisions := map[string]uint64{}
	listVersion, err := kubeutil.ForEachItem(ctx, "leases", client.CoordinationV1().Leases(corev1.NamespaceNodeLease).List,
		metav1.ListOptions{}, func(lease *coordinationv1.Lease) { revisions[lease.Name] = parseResourceVersion(lease.ResourceVersion) })
	if err != nil {
		return upgrade.Decision{}, err
	}
	var restartVersion string
	if found, err := loadRecord(s, recordAction, &restartVersion); err != nil || !found {
		return upgrade.Do(newRecordAction(recordAction, "record the revision after the restart", listVersion)), err
	}
	pending := slices.DeleteFunc(nodeNames, func(name string) bool { return revisions[name] > parseResourceVersion(restartVersion) })
	if len(pending) > 0 {
		return upgrade.Wait(upgrade.ReasonProgressing, "these kubelets have not renewed their Leases: %s",
			kubeutil.JoinNames(pending, maxReportedNames)).After(time.Second), nil
	}
	return upgrade.Done("every restarted kubelet has renewed its Lease"), nil
}

// parseResourceVersion returns etcd's revision, or 0.
func parseResourceVersion(text string) uint64 {
	revision, _ := strconv.ParseUint(text, 10, 64)
	return revision
}

// newMarkStep returns the step that gives kubeadm's labels and taint to a control-plane node that has a new name.
func (r Restore) newMarkStep() upgrade.Step {
	return r.newStep(restoreStepSpec{
		name: markControlPlanesStepName,
		preview: func(plan restorePlan) []upgrade.Action {
			return previewIf(slices.ContainsFunc(plan.Nodes, isWiped), "label and taint each new Node like the other control-plane nodes")
		},
		next: withSeedClient(func(
			ctx context.Context, _ upgrade.State, plan restorePlan, client kubernetes.Interface,
		) (upgrade.Decision, error) {
			nodes, err := listNodes(ctx, client)
			if err != nil {
				return upgrade.Decision{}, err
			}
			for _, n := range plan.Nodes {
				switch node := nodes[n.Name]; {
				case node == nil:
					return upgrade.Wait(upgrade.ReasonProgressing, "%s has not registered its Node", n.Name), nil
				case !kubeutil.IsControlPlane(node):
					return upgrade.Do(upgrade.Action{
						ID: applyAction + " " + n.Name, Summary: "mark " + n.Name + " as a control-plane node", Repeatable: true,
						Run: func(ctx context.Context) error {
							_, err := client.CoreV1().Nodes().Update(ctx, markControlPlane(node, nodes), metav1.UpdateOptions{})
							return err
						},
					}), nil
				}
			}
			return upgrade.Done("each Node has its label"), nil
		}),
	})
}

// markControlPlane returns node with the control-plane label, and with the taint and the load balancer exclusion if
// another control-plane node has them.
func markControlPlane(node *corev1.Node, nodes map[string]*corev1.Node) *corev1.Node {
	node = node.DeepCopy()
	metav1.SetMetaDataLabel(&node.ObjectMeta, kubeutil.ControlPlaneLabel, "")
	for other := range maps.Values(nodes) {
		if value, isExcluded := other.Labels[corev1.LabelNodeExcludeBalancers]; isExcluded && kubeutil.IsControlPlane(other) {
			node.Labels[corev1.LabelNodeExcludeBalancers] = value
		}
		if taint := kubeutil.FindTaint(other, kubeutil.ControlPlaneLabel); taint != nil && kubeutil.FindTaint(node, taint.Key) == nil {
			node.Spec.Taints = append(node.Spec.Taints, *taint)
		}
	}
	return node
}

// newVerifyClusterStep returns the last step. Its message reports what was lost, and what remains for the operator.
func (r Restore) newVerifyClusterStep() upgrade.Step {
	return r.newStep(restoreStepSpec{
		name: verifyClusterStepName, observeTimeout: databaseTimeout,
		preview: func(restorePlan) []upgrade.Action {
			return previewIf(true, "check etcd and the leaders, and read every Secret")
		},
		next: withSeedClient(func(
			ctx context.Context, s upgrade.State, plan restorePlan, client kubernetes.Interface,
		) (upgrade.Decision, error) {
			_, health, err := plan.seed().observeEtcd(ctx, plan.seed().Etcd)
			if err == nil {
				err = health.Findings().Err()
			}
			if err := cmp.Or(err, checkLeaders(ctx, s, client)); err != nil {
				return upgrade.Decision{}, err
			}
			secrets := client.CoreV1().Secrets(metav1.NamespaceAll)
			if _, err := kubeutil.ForEachItem(ctx, "secrets", secrets.List, metav1.ListOptions{}, func(*corev1.Secret) {}); err != nil {
				return upgrade.Decision{}, err
			}
			report, err := r.listReportItems(ctx, s, plan, client)
			summary := fmt.Sprintf("etcd has %d voters, and all Secrets are readable", len(health.Voters()))
			if len(health.Voters()) == 1 {
				summary = "etcd has only one voter, and all Secrets are readable"
			}
			return upgrade.Done("%s", strings.Join(append([]string{summary}, report...), "; ")), err
		}),
	})
}

// checkLeaders returns nil if each leader lease of the restored data has been acquired again.
func checkLeaders(ctx context.Context, s upgrade.State, client kubernetes.Interface) error {
	var restored leaderLeases
	if _, err := loadRecord(s.ForStep(expireLeadersStepName), applyAction, &restored); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(restored)) {
		lease, err := client.CoordinationV1().Leases(metav1.NamespaceSystem).Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && lease.ResourceVersion == restored[name] {
			return upgrade.Errorf(upgrade.Blocked, upgrade.ReasonProgressing, "%s has no leader yet", name)
		} else if err != nil {
			return fmt.Errorf("read Lease %s: %w", name, err)
		}
	}
	return nil
}

func (r Restore) listReportItems(
	ctx context.Context, s upgrade.State, plan restorePlan, client kubernetes.Interface,
) ([]string, error) {
	if r.Rejoin {
		return nil, nil
	}
	source, err := loadSourceRecord(s)
	if err != nil {
		return nil, err
	}
	items := []string{r.describeLoss(plan, source)}
	var unlisted, newer []string
	restarted, server := listNames(r.listKubeletMachines(plan)), parseImageRelease(plan.seed().Images[apiServer])
	if _, err := kubeutil.ForEachNode(ctx, client, func(node *corev1.Node) {
		if !slices.Contains(restarted, node.Name) && !r.isFenced(node.Name) {
			unlisted = append(unlisted, node.Name)
		}
		if version, _ := skew.ParseKubernetes(node.Status.NodeInfo.KubeletVersion); !server.IsZero() && version.Minor > server.Minor {
			newer = append(newer, node.Name)
		}
	}); err != nil {
		return nil, err
	}
	attachments, err := client.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return nil, fmt.Errorf("list volumeattachments: %w", err)
	}
	warnIf := func(isNeeded bool, format string, args ...any) {
		if isNeeded {
			items = append(items, "warning: "+fmt.Sprintf(format, args...))
		}
	}
	fenced := slices.Compact(slices.Sorted(slices.Values(slices.Concat(plan.FencedMembers, source.FencedMembers))))
	warnIf(len(fenced) > 0, "the old members at %s are fenced, so rejoin or replace their nodes", strings.Join(fenced, ", "))
	// An old member learns that it has been removed only from a member with its cluster ID, at an address that it knows.
	warnIf(len(fenced) > 0 && (source.ClusterID == 0 || !plan.seed().HasData && !source.ListsSeed),
		"they could form a second cluster, so wipe them before they start")
	warnIf(len(unlisted) > 0, "restart the kubelets of %s, or delete the Nodes that no longer exist",
		kubeutil.JoinNames(unlisted, maxReportedNames))
	warnIf(len(newer) > 0, "the kubelets of %s are newer than the apiserver, so install %s on them",
		kubeutil.JoinNames(newer, maxReportedNames), server)
	warnIf(len(attachments.Items) > 0, "compare the VolumeAttachments with the storage system, which was not restored")
	return items, nil
}
