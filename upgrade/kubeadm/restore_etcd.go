package kubeadm

import (
	"context"
	"io"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

func (r Restore) newRestoreEtcdStep() upgrade.Step {
	delegate := func(method stepMethod[etcdutil.Restore]) planFunc {
		return func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			restore, err := buildEtcdRestore(ctx, s, plan)
			if err != nil {
				return upgrade.Decision{}, err
			}
			return method(restore, ctx, s)
		}
	}
	return r.newStep(restoreStepSpec{
		name: restoreEtcdStepName, timeout: databaseTimeout,
		next: delegate(etcdutil.Restore.Next), undo: delegate(etcdutil.Restore.Undo), cleanup: delegate(etcdutil.Restore.Cleanup),
		preview: func(plan restorePlan) []upgrade.Action {
			return []upgrade.Action{{
				Summary:     "restore etcd on " + plan.seed().Name + " at a higher revision, and keep the old data as member.before-RUNID",
				ForwardOnly: true,
			}}
		},
	})
}

// buildEtcdRestore returns the step that restores etcd on the seed alone. It confirms that every other server has stopped.
func buildEtcdRestore(ctx context.Context, s upgrade.State, plan restorePlan) (restore etcdutil.Restore, err error) {
	source, err := loadSourceRecord(s)
	if err != nil {
		return restore, err
	}
	seed, fencedMembers := plan.seed(), slices.Concat(plan.FencedMembers, source.FencedMembers)
	restore = etcdutil.Restore{
		Snapshot: source.Path, Digest: source.Digest, TimeLimit: databaseTimeout,
		Members: []etcdutil.RestoreMember{{Name: seed.MemberName, PeerURL: seed.PeerURL, Host: seed.host(), DataDir: seed.DataDir}},
		Retired: listFencedServers(seed, fencedMembers), IgnoreSnapshotMembers: true, // The source's step has checked them.
		Start: func(ctx context.Context, _ etcdutil.RestoreMember) error {
			return classifyStartError(seed.startPod(ctx, s, etcd, nil))
		},
	}
	restore.ClusterID, restore.RemovedIDs = source.ClusterID, plan.OldMemberIDs
	for _, n := range plan.Nodes {
		restore.APIServers = append(restore.APIServers, etcdutil.Server{Address: n.Info.Address, Host: n.host()})
		restore.Retired = append(restore.Retired, etcdutil.Server{Address: n.PeerURL, Host: n.host()})
	}
	var hostErr error
	if restore.SnapshotHost, hostErr = source.findHost(plan); hostErr != nil { // It does not matter once the data is staged.
		restore.OpenSnapshot = func(context.Context) (io.ReadCloser, error) { return nil, hostErr }
	}
	restore.Cluster, err = seed.connectToEtcd(ctx)
	return restore, err
}

// classifyStartError marks a connection error as transient. Package etcdutil fails a step if its hook's error has no class.
func classifyStartError(err error) error {
	if err = classifyWorkError(err); err != nil && upgrade.AsError(err).Reason == upgrade.ReasonUnclassified {
		return upgrade.Errorf(upgrade.Transient, ReasonPeerDown, "%w", err)
	}
	return err
}

// restoreLockStep acquires the cluster lock as soon as etcd has a quorum, and holds it until the run ends.
type restoreLockStep struct{ restore Restore }

func (restoreLockStep) Name() string { return lockStepName }

func (l restoreLockStep) connect(ctx context.Context, s upgrade.State) (*etcdutil.Cluster, error) {
	plan, err := l.restore.loadPlan(ctx, s)
	if err != nil {
		return nil, err
	}
	return plan.seed().connectToEtcd(ctx)
}

func (l restoreLockStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Planning && !l.restore.Rejoin {
		return upgrade.Do(upgrade.Action{ID: applyAction, Summary: "acquire the cluster lock"}), nil
	}
	client, err := l.connect(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return client.TakeLock(ctx, s)
}

func (l restoreLockStep) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	client, err := l.connect(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return client.ReleaseLock(ctx, s)
}

func (l restoreLockStep) CheckLock(ctx context.Context, s upgrade.State) error {
	client, err := l.connect(ctx, s)
	if err != nil {
		return err
	}
	return client.CheckLock(ctx, s)
}

// newKeepDataStep returns the step that renames the data of a node's old member, so that it joins with an empty directory.
func (r Restore) newKeepDataStep(nodeName string) upgrade.Step {
	return r.newNodeStep(nodeName, nodeStepSpec{
		name: keepDataStepName,
		preview: func(n restoreNode) []upgrade.Action {
			return previewIf(n.HasData && !n.IsMember, "keep the old data as member.before-RUNID")
		},
		next: func(ctx context.Context, s upgrade.State, n restoreNode) (upgrade.Decision, error) {
			live := path.Join(n.DataDir, memberDirectory)
			if n.IsMember {
				return upgrade.Done("not needed"), nil
			}
			if exists, err := hasFile(ctx, n.host(), live); err != nil || !exists {
				return upgrade.Done("%s is ready for a new member", n.DataDir), err
			}
			kept := live + oldMemberSuffix + s.RunID
			return upgrade.Do(upgrade.Action{
				ID: applyAction, Summary: "keep the old data as " + kept, Repeatable: true, PointOfNoReturn: true,
				Run: func(ctx context.Context) error { return classifyWorkError(n.host().Rename(ctx, live, kept)) },
			}), nil
		},
	})
}

// newJoinStep returns the step that adds a node's member as a learner, and promotes it.
func (r Restore) newJoinStep(nodeName string) upgrade.Step {
	delegate := func(method stepMethod[etcdutil.Add]) planFunc {
		return func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			n, found := plan.findNode(nodeName)
			if !found && len(s.Attempts) == 0 {
				return upgrade.Done("not needed"), nil
			}
			client, err := plan.seed().connectToEtcd(ctx)
			if err != nil {
				return upgrade.Decision{}, err
			}
			if !found {
				return removeFencedLearner(ctx, s, client, plan.fencedPeerURLs[nodeName])
			}
			return method(etcdutil.Add{Cluster: client, New: n.describeNewMember(s)}, ctx, s)
		}
	}
	return r.newStep(restoreStepSpec{
		name: addPrefix(nodeName, joinStepName), nodeName: nodeName, timeout: databaseTimeout,
		next: delegate(etcdutil.Add.Next), cleanup: delegate(etcdutil.Add.Cleanup),
		preview: func(plan restorePlan) []upgrade.Action {
			n, found := plan.findNode(nodeName)
			return previewIf(found && !n.IsMember, "add the member as a learner, and promote it when it has caught up")
		},
	})
}

// removeFencedLearner removes the learner of a node that was fenced during its join, as etcd allows only one learner.
func removeFencedLearner(ctx context.Context, s upgrade.State, client *etcdutil.Cluster, peerURL string) (upgrade.Decision, error) {
	d, err := etcdutil.Add{Cluster: client, New: etcdutil.Newcomer{PeerURL: peerURL}}.Undo(ctx, s)
	if d.Verdict == upgrade.VerdictNoReturn {
		d = upgrade.Done("warning: the node is fenced, but %s", d.Message)
	}
	return d, err
}

func (n restoreNode) describeNewMember(s upgrade.State) etcdutil.Newcomer {
	return etcdutil.Newcomer{
		Name: n.MemberName, PeerURL: n.PeerURL,
		Start: func(ctx context.Context, join etcdutil.Join) error {
			return classifyStartError(n.startPod(ctx, s, etcd, func(m manifests.Manifest) (manifests.Manifest, error) {
				return m.Edit(func(pod *corev1.Pod) { setInitialCluster(pod, join.InitialCluster) })
			}))
		},
		Stop: func(ctx context.Context) error { return classifyStartError(n.stopControlPlane(ctx)) },
	}
}

// setInitialCluster makes etcd's pod join initialCluster if it has no data. It then never bootstraps a new cluster.
func setInitialCluster(pod *corev1.Pod, initialCluster string) {
	setContainerFlag(findComponentContainer(pod), "initial-cluster", initialCluster)
	setContainerFlag(findComponentContainer(pod), "initial-cluster-state", "existing")
}
