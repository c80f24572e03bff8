package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// minFreeBytes is the disk space that must remain free: etcd preallocates two WAL files of 64 MB when it starts.
const minFreeBytes = 256 << 20

// inspectionMode tells an inspection whether the earlier hops of the run have been completed.
type inspectionMode string

const (
	// inspectForUpgrade inspects a node whose upgrade to this release is next. All checks apply.
	inspectForUpgrade inspectionMode = "for upgrade"
	// inspectInAdvance inspects a node before the earlier hops have run. If the cluster is still more than one minor
	// version behind, it omits the dry run, which kubeadm would reject, and the check of etcd's version skew.
	inspectInAdvance inspectionMode = "in advance"
)

// inspectCached is [Node.inspect] through the recipe's cache.
func (n Node) inspectCached(ctx context.Context, s upgrade.State, mode inspectionMode) (nodePlan, error) {
	if s.Planning { // A plan runs no hop.
		mode = inspectInAdvance
	}
	key := fmt.Sprintf("inspect %s %s %s", n.Name, n.targetVersion(), mode)
	return observeCached(n.cache, s, key, inspectionTTL, func() (nodePlan, error) { return n.inspect(ctx, s, mode) })
}

// inspect computes the node's plan, and returns an error if the upgrade would fail or lose a setting. It writes only
// to scratch directories. If it rejects an edit, the returned plan still holds all edits.
func (n Node) inspect(ctx context.Context, s upgrade.State, mode inspectionMode) (nodePlan, error) {
	config, err := n.parseConfig()
	if err != nil {
		return nodePlan{}, err
	}
	info, dir, err := n.discoverNode(ctx)
	if err != nil {
		return nodePlan{}, err
	}
	in, err := n.readInputs(ctx, info, dir, config)
	if err != nil {
		return nodePlan{}, err
	}
	awaitsEarlierHop := false
	if mode == inspectInAdvance && n.hop.hasPrevious {
		if awaitsEarlierHop, err = n.isClusterTooOld(ctx, in); err != nil {
			return nodePlan{}, err
		}
	}

	// The dry run is slow, so it runs concurrently. A finished node needs it only if its manifests change again.
	var (
		group     sync.WaitGroup
		dryRun    dryRunResult
		dryRunErr error
	)
	runDryRun := func() { dryRun, dryRunErr = n.dryRunFinish(ctx, s, in) }
	if !awaitsEarlierHop && !in.isFinished {
		group.Go(runDryRun)
	}
	plan, err := n.inspectStaticPods(ctx, s, in, awaitsEarlierHop)
	group.Wait()
	if err == nil && in.isFinished && !plan.Finished {
		runDryRun()
	}

	plan.edits, plan.restartsKubelet = append(plan.edits, dryRun.kubeletEdits...), dryRun.restartsKubelet
	if err := cmp.Or(errors.Join(reportEdits(plan.edits).Err(), err), dryRunErr); err != nil {
		return plan, err
	}
	if patch := formatKubeletPatch(dryRun.kubeletEdits); patch != nil {
		plan.KeepsKubeletEdits, plan.files[kubeletPatchFile] = true, patch
	}
	return plan, nil
}

// isClusterTooOld reports whether kubeadm-config or any apiserver is more than one minor version behind the target.
func (n Node) isClusterTooOld(ctx context.Context, in renderInputs) (bool, error) {
	minMinor := n.To.Minor - 1
	if recorded, err := skew.ParseKubernetes(getString(in.cluster, "kubernetesVersion")); err == nil && recorded.Minor < minMinor {
		return true, nil
	}
	servers, err := n.observeAPIServers(ctx, in.node)
	return slices.ContainsFunc(servers, func(server skew.Instance) bool { return server.Version.Minor < minMinor }), err
}

// inspectStaticPods is the part of [Node.inspect] that covers the static pods, the add-ons and their images.
// If an edit is rejected, it skips the remaining checks and returns no error: the caller reports all edits together.
func (n Node) inspectStaticPods(ctx context.Context, s upgrade.State, in renderInputs, awaitsEarlierHop bool) (nodePlan, error) {
	plan, err := newNodePlan(ctx, in)
	if err != nil {
		return plan, err
	}
	targets, err := n.renderTargets(ctx, s, in, in.listPods())
	if err != nil {
		return plan, err
	}
	health, err := n.inspectEtcd(ctx, &plan, targets)
	if err != nil {
		return plan, err
	}
	plan.addTargets(targets, in.isFinished)
	if !reportEdits(plan.edits).Healthy() {
		return plan, nil
	}

	if target, ok := targets.target[etcd]; ok {
		if err := checkEtcdStorage(targets.current[etcd], target); err != nil {
			return plan, err
		}
	}
	if err := checkKeptRepository(ctx, in, plan.edits); err != nil {
		return plan, err
	}
	// A patch version that is too old is no error yet: the swap of EtcdPatch updates it, and CheckEtcd checks again.
	skewFindings := slices.DeleteFunc(n.checkEtcdSkew(health, plan), func(f upgrade.Finding) bool {
		return f.Reason == skew.ReasonEtcdPatchTooOld
	})
	if err := skewFindings.Err(); err != nil && !awaitsEarlierHop {
		return plan, err
	}
	if n.Reversible {
		if err := n.makeReversible(ctx, &plan, in, targets); err != nil {
			return plan, err
		}
	}
	if !plan.changesPods() {
		plan.Images = nil
		return plan, nil
	}

	running, err := n.fetchAPIServerVersion(ctx, in.node)
	if err != nil {
		return plan, err
	}
	plan.ChangesMinor = !n.Reversible && (running.Series() != n.To.Series() || isUncommitted(targets.current[apiServer]))
	if err := n.checkDiskSpace(ctx, health, locateEtcdStorage(targets.current[etcd]).dataDirectory); err != nil {
		return plan, err
	}
	missing, err := manifests.MissingImages(ctx, n.staticPods(in.node), plan.Images...)
	if err != nil || len(missing) > 0 {
		return plan, err // PullImages checks the startup instead.
	}
	plan.StartupChecked = true
	return plan, n.checkStartup(ctx, s, plan)
}

// newNodePlan returns a plan with the fields that do not depend on the rendered manifests.
func newNodePlan(ctx context.Context, in renderInputs) (nodePlan, error) {
	nodes := in.client.CoreV1().Nodes()
	node, err := nodes.Get(ctx, in.node.Name, metav1.GetOptions{})
	if err != nil {
		return nodePlan{}, fmt.Errorf("read Node %s: %w", in.node.Name, err)
	}
	controlPlanes, err := nodes.List(ctx, metav1.ListOptions{LabelSelector: kubeutil.ControlPlaneLabel, ResourceVersion: "0"})
	if err != nil {
		return nodePlan{}, fmt.Errorf("list the control-plane nodes: %w", err)
	}
	plan := nodePlan{
		Node: in.node, Verb: in.verb, Changes: map[string]manifestChange{}, CRISocket: node.Annotations[socketAnnotation],
		EditsChecked: true, HasPeers: len(controlPlanes.Items) > 1, NeverPull: in.options().ImagePullPolicy == "Never",
	}
	if ptr.Deref(in.options().CertificateRenewal, true) {
		plan.CertificatesDir = getCertificatesDirectory(in.cluster)
	}
	return plan, nil
}

// addTargets sets the plan's changes, images, files and edits from the rendered targets.
func (p *nodePlan) addTargets(targets renderedTargets, isFinished bool) {
	p.files = targets.files
	replaced := slices.Collect(maps.Keys(targets.target))
	for pod, target := range targets.target {
		if current := targets.current[pod]; !target.Equivalent(current) {
			p.Changes[pod] = manifestChange{From: current.SHA256(), To: target.SHA256()}
			p.Images = slices.Concat(p.Images, current.Images(), target.Images())
		}
	}
	if p.Finished = isFinished && !p.changesPods(); !p.Finished {
		for name, addon := range targets.addons {
			replaced, p.Images = append(replaced, name), append(p.Images, addon.image)
		}
	}
	p.Images = slices.Compact(slices.Sorted(slices.Values(p.Images)))
	// A component that is not replaced loses no edit. Only its kept edits remain, because they must be recorded.
	p.edits = slices.DeleteFunc(targets.edits, func(e edit) bool {
		return !slices.Contains(replaced, e.component) && e.disposition != editKept
	})
}

// checkDiskSpace checks the free space for the snapshot in StateDir, and for etcd's restart in etcdDataDir if it is set.
func (n Node) checkDiskSpace(ctx context.Context, health etcdutil.Health, etcdDataDir string) error {
	var databaseBytes int64
	for _, member := range health.Members {
		databaseBytes = max(databaseBytes, member.DBSize)
	}
	if err := n.checkFreeBytes(ctx, n.StateDir, databaseBytes+minFreeBytes, "the etcd snapshot"); err != nil || etcdDataDir == "" {
		return err
	}
	return n.checkFreeBytes(ctx, etcdDataDir, minFreeBytes, "etcd's restart")
}

// checkFreeBytes checks the file system of directory or, if that does not exist yet, of its nearest existing parent.
func (n Node) checkFreeBytes(ctx context.Context, directory string, requiredBytes int64, purpose string) error {
	free, err := n.host().FreeSpace(ctx, directory)
	for parent := directory; errors.Is(err, fs.ErrNotExist) && parent != path.Dir(parent); {
		parent = path.Dir(parent)
		free, err = n.host().FreeSpace(ctx, parent)
	}
	if err == nil && free < uint64(requiredBytes) {
		return upgrade.Invalidf(ReasonDiskLow, "%d MiB are free, but %s needs %d MiB", free>>20, purpose, requiredBytes>>20).
			On(directory).WithHint("free disk space on this file system")
	}
	return err
}
