package kubeadm

import (
	"context"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// prepareRevert returns Done when the node has the old images, and their binaries accept the reverted manifests.
func (n Node) prepareRevert(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	config, err := parseUpgradeConfig(n.Config, skew.Version{})
	if err != nil {
		return upgrade.Decision{}, err
	}
	pods, err := n.observeStaticPods(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	pull := manifests.Pull{Node: n.staticPods(pods.info), NeverPull: config.Node.ImagePullPolicy == "Never"}
	uncommitted := map[string]manifests.Manifest{}
	for _, pod := range emulatingPods {
		file, err := pods.dir.Find(pod)
		if err != nil {
			return upgrade.Decision{}, err
		}
		reverted, err := removeEmulation(pod, file.Manifest)
		if err != nil {
			return upgrade.Decision{}, err
		}
		if isUncommitted(file.Manifest) {
			uncommitted[pod], pull.Images = file.Manifest, append(pull.Images, reverted.Images()...)
		}
	}
	if len(uncommitted) == 0 {
		return upgrade.Done("not needed"), nil
	}
	decision, err := pull.Next(ctx, s)
	if err != nil || !decision.IsDone() {
		return decision, err
	}
	return decision, n.checkRevertStartup(ctx, pods.info, uncommitted)
}

// newRevertSwaps returns the swaps of the apiserver and then of the controllers. The apiserver is first, because the
// scheduler cannot become ready without it. The controllers may be newer binaries meanwhile, as they emulate its version.
func (n Node) newRevertSwaps(onlyIfUnready bool) []upgrade.Step {
	name := revertServerStepName
	if onlyIfUnready {
		name = revertUnreadyStepName
	}
	return []upgrade.Step{
		revertSwap{node: n, name: name, pods: []string{apiServer}, onlyIfUnready: onlyIfUnready},
		revertSwap{node: n, name: revertControllersStepName, pods: []string{controllerManager, scheduler}},
	}
}

// revertSwap is the step that returns static pods to their old images. A failure of a later step does not roll it back.
type revertSwap struct {
	node Node
	name string
	pods []string
	// onlyIfUnready skips the step if the node's apiserver is ready.
	onlyIfUnready bool
}

func (r revertSwap) Name() string         { return r.node.formatStepName(r.name) }
func (revertSwap) Timeout() time.Duration { return manifests.Swap{}.Timeout() }

func (r revertSwap) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	swap, err := r.buildSwap(ctx, s)
	if err != nil || len(swap.Pods) == 0 {
		return upgrade.Done("not needed"), err
	}
	decision, err := r.node.callSwap(ctx, s, swap, manifests.Swap.Next)
	if err == nil && decision.IsDone() && len(s.Attempts) > 0 {
		decision = keepChanges(s, decision)
	}
	return decision, err
}

func (r revertSwap) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	swap, err := r.buildSwap(ctx, s)
	if err != nil || len(swap.Pods) == 0 {
		return upgrade.Done("not needed"), err
	}
	return r.node.callSwap(ctx, s, swap, manifests.Swap.Undo)
}

func (r revertSwap) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	swap, err := r.buildSwap(ctx, s)
	if err != nil || len(swap.Pods) == 0 {
		return nil, err
	}
	return swap.Preview(ctx, s)
}

// staysUnready reports whether the node's apiserver fails every probe for some seconds, so that one transient failure
// does not stop a serving apiserver without its guards. It reports false if ctx ends first.
func (n Node) staysUnready(ctx context.Context) bool {
	const minUnreadyDuration, probeInterval = 3 * time.Second, 500 * time.Millisecond
	for start := time.Now(); time.Since(start) < minUnreadyDuration; {
		if _, err := n.connectToReadyAPIServer(ctx); err == nil || syncutil.Sleep(ctx, probeInterval) != nil {
			return false
		}
	}
	return ctx.Err() == nil
}

// buildSwap returns a swap without pods if the step is skipped. The swap itself skips a pod that is already reverted.
func (r revertSwap) buildSwap(ctx context.Context, s upgrade.State) (manifests.Swap, error) {
	n := r.node
	info, err := observeCached(n.cache, s, "locate "+n.Name, inspectionTTL, func() (nodeInfo, error) {
		pods, err := n.observeStaticPods(ctx)
		return pods.info, err
	})
	if err != nil {
		return manifests.Swap{}, err
	}
	if r.onlyIfUnready && len(s.Attempts) == 0 && !n.staysUnready(ctx) {
		return manifests.Swap{}, ctx.Err()
	}
	swap := manifests.Swap{Node: n.staticPods(info), BackupDir: n.StateDir, Independent: true, NeverPull: true}
	for _, pod := range r.pods {
		swap.Pods = append(swap.Pods, manifests.Replacement{
			Name: pod, New: func(current manifests.Manifest) (manifests.Manifest, error) { return removeEmulation(pod, current) },
			Check: func(ctx context.Context, _ manifests.Pod) error { return n.checkRevertedVersion(ctx, pod) },
		})
	}
	if r.pods[0] == apiServer && !n.LeaveFirewall {
		swap.Pods[0].BeforeStop = func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			return n.rejectConnections(s, info.Address), nil
		}
	}
	return swap, nil
}

// checkRevertedVersion fails unless the process of pod reports the minor version in its image tag, if that has one.
func (n Node) checkRevertedVersion(ctx context.Context, pod string) error {
	info, dir, err := n.discoverNode(ctx)
	if err != nil {
		return err
	}
	file, err := dir.Find(pod)
	if err != nil {
		return err
	}
	if n.To = parseImageVersion(file.Manifest, pod).Series(); n.To.IsZero() {
		return nil
	}
	return n.checkVersion(ctx, info, pod)
}
