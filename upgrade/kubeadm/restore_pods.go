package kubeadm

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// A restore stops a pod by moving its manifest into stoppedDirectory, so that it stays stopped across a reboot, and a
// later run finds the manifest without the journal.

const (
	// etcdGracePeriod lets etcd flush its WAL. Without a quorum it would spend 7 seconds on a leadership transfer.
	etcdGracePeriod = time.Second
	podPollInterval = 200 * time.Millisecond
)

func (n restoreNode) stoppedPath(name string) string {
	return path.Join(n.Info.ManifestDir, stoppedDirectory, name)
}

// observeManifests returns the manifest directory with the stopped pods' manifests added, and the control-plane pods
// whose manifests are active.
func (n restoreNode) observeManifests(ctx context.Context) (dir manifests.Dir, activePods []string, err error) {
	if dir, err = manifests.ObserveDir(ctx, n.staticPods(n.Info)); err != nil {
		return dir, nil, err
	}
	dir.Files = slices.DeleteFunc(dir.Files, func(f manifests.File) bool { return path.Base(f.Path) == recoveryPod+".yaml" })
	stopped, err := manifests.ObserveDir(ctx, manifests.Node{Host: n.host(), ManifestDir: n.stoppedPath("")})
	if err != nil && !errors.Is(err, manifests.ReasonManifestMissing) {
		return dir, nil, err
	}
	for _, pod := range controlPlanePodNames {
		if _, err := dir.Find(pod); !errors.Is(err, manifests.ReasonManifestMissing) {
			activePods = append(activePods, pod)
		} else if file, err := stopped.Find(pod); err == nil {
			dir.Files = append(dir.Files, file)
		}
	}
	return dir, activePods, nil
}

// listLivePods returns the sandboxes of the named pods that are up or have a running container, in the order of names.
func (n restoreNode) listLivePods(ctx context.Context, names ...string) (live []manifests.Pod, err error) {
	pods, err := manifests.ObservePods(ctx, n.staticPods(n.Info))
	for _, name := range names {
		for _, pod := range pods {
			isNamed := pod.Name == name+"-"+n.Name || name == recoveryPod && strings.HasPrefix(pod.Name, recoveryPod)
			if isNamed && (pod.Up || hasRunningContainer(pod)) {
				live = append(live, pod)
			}
		}
	}
	return live, err
}

func hasRunningContainer(pod manifests.Pod) bool {
	return slices.ContainsFunc(pod.Containers, func(c manifests.Container) bool { return c.Running })
}

// stopSandboxes stops the named pods, whose manifests have been removed.
func (n restoreNode) stopSandboxes(ctx context.Context, names ...string) error {
	pods, err := n.listLivePods(ctx, names...)
	for _, pod := range pods {
		var gracePeriod time.Duration
		if pod.Name == etcd+"-"+n.Name {
			gracePeriod = etcdGracePeriod
		}
		err = cmp.Or(err, manifests.StopPod(ctx, n.staticPods(n.Info), pod, gracePeriod))
	}
	return err
}

// stopControlPlane stops the node's control-plane pods. It restarts the kubelet, which would otherwise not start them
// again if it has not reached an apiserver since its own start: it defers the cleanup of removed pods until then.
func (n restoreNode) stopControlPlane(ctx context.Context) error {
	dir, activePods, err := n.observeManifests(ctx)
	if err != nil {
		return err
	}
	for _, pod := range activePods {
		file, err := dir.Find(pod)
		if err != nil {
			return err
		}
		if err := n.writeFiles(ctx, n.stoppedPath(""), map[string][]byte{path.Base(file.Path): file.Manifest.Bytes()}); err != nil {
			return err
		}
		if err := n.host().RemoveAll(ctx, file.Path); err != nil {
			return err
		}
	}
	if err := n.removeRecoveryPod(ctx); err != nil { // A run whose journal was lost may have left it.
		return err
	}
	// The pods stop first. A kubelet whose cache still has the old sandbox fails to start the pod, and backs off for 10 seconds.
	if err := n.stopSandboxes(ctx, controlPlanePodNames...); err != nil {
		return err
	}
	return n.restartKubelet(ctx)
}

func (n Node) restartKubelet(ctx context.Context) error {
	return steputil.ClassifyHookError(ctx, n.RestartKubelet(ctx, n.machine()), ReasonHookFailed, "the hook to restart the kubelet")
}

// manifestEdit returns the manifest with which a stopped pod starts.
type manifestEdit func(stopped manifests.Manifest) (manifests.Manifest, error)

// activateManifest moves the manifest of pod back into the manifest directory, with edit applied if it is not nil.
// It is idempotent.
func (n restoreNode) activateManifest(ctx context.Context, pod string, edit manifestEdit) error {
	dir, activePods, err := n.observeManifests(ctx)
	if err != nil {
		return err
	}
	file, err := dir.Find(pod)
	if err != nil {
		return upgrade.AfterChange(err)
	}
	desired, name := file.Manifest, path.Base(file.Path)
	if edit != nil {
		if desired, err = edit(file.Manifest); err != nil {
			return upgrade.AfterChange(err)
		}
	}
	if isActive := slices.Contains(activePods, pod); !isActive || !desired.Equivalent(file.Manifest) {
		if isActive {
			err = n.stopControlPlane(ctx)
		}
		if err == nil {
			err = n.host().WriteFile(ctx, path.Join(n.Info.ManifestDir, name), bytes.NewReader(desired.Bytes()), host.WriteOptions{})
		}
		if err != nil {
			return err
		}
	}
	return n.removeStoppedManifest(ctx, name)
}

// removeStoppedManifest also removes stoppedDirectory if that becomes empty.
func (n restoreNode) removeStoppedManifest(ctx context.Context, name string) error {
	if err := n.host().RemoveAll(ctx, n.stoppedPath(name)); err != nil {
		return err
	}
	entries, err := n.host().ReadDir(ctx, n.stoppedPath(""))
	if err == nil && len(entries) == 0 {
		return n.host().RemoveAll(ctx, n.stoppedPath(""))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// startPod activates the manifest of pod, or the one from before the upgrade. edit may be nil.
func (n restoreNode) startPod(ctx context.Context, s upgrade.State, pod string, edit manifestEdit) error {
	return n.activateManifest(ctx, pod, func(m manifests.Manifest) (_ manifests.Manifest, err error) {
		if n.OldManifests[pod] != "" {
			if m, err = n.revertManifest(ctx, s, pod, m); err != nil {
				return m, err
			}
		}
		if edit == nil {
			return m, nil
		}
		return edit(m)
	})
}

func (r Restore) newPullStep() upgrade.Step {
	return r.newStep(restoreStepSpec{
		name: pullStepName, timeout: manifests.Pull{}.Timeout(),
		next: func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			for _, n := range plan.Nodes {
				pull := manifests.Pull{Node: n.staticPods(n.Info), Images: slices.Sorted(maps.Values(n.Images))}
				if d, err := pull.Next(ctx, s); err != nil || !d.IsDone() {
					d.Action.Summary = addPrefix(n.Name, d.Action.Summary)
					return d, wrapWithName(n.Name, err)
				}
			}
			return upgrade.Done("the images are on the nodes"), nil
		},
	})
}

func isNotMember(n restoreNode) bool { return !n.IsMember }

func (r Restore) describeStop(plan restorePlan) []upgrade.Action {
	nodes := plan.selectNodes(isNotMember)
	if len(nodes) == 0 {
		return nil
	}
	action := upgrade.Action{
		ID: applyAction, Summary: "stop the control plane on " + strings.Join(listRestoreNames(nodes), ", "),
		Repeatable: true, Timeout: steputil.DefaultHookTimeout,
		// A rollback must not start the members of an old cluster beside the current one.
		PointOfNoReturn: r.Rejoin,
	}
	if !r.Rejoin {
		action.Outage = "the API is down until etcd is restored; workloads keep running"
	}
	return []upgrade.Action{action}
}

func (r Restore) newStopStep() upgrade.Step {
	return r.newStep(restoreStepSpec{name: stopControlPlaneStepName, preview: r.describeStop, next: r.decideStop, undo: undoStop})
}

func (r Restore) decideStop(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
	nodes := plan.selectNodes(isNotMember)
	if len(nodes) == 0 {
		return upgrade.Done("not needed"), nil
	}
	if _, hasBegun := s.Attempt(applyAction); !hasBegun {
		if err := r.checkBeforeStop(ctx, s, plan); err != nil {
			return upgrade.Decision{}, err
		}
	}
	if s.Returned(applyAction) {
		isLive := make([]bool, len(nodes))
		if err := forEachNode(nodes, func(index int, n restoreNode) error {
			pods, err := n.listLivePods(ctx, controlPlanePodNames...)
			isLive[index] = len(pods) > 0
			return err
		}); err != nil || !slices.Contains(isLive, true) {
			return upgrade.Done("no control-plane pod runs on %s", strings.Join(listRestoreNames(nodes), ", ")), err
		}
	}
	action := r.describeStop(plan)[0]
	action.Run = func(ctx context.Context) error {
		return upgrade.AfterChange(forEachNode(nodes, func(_ int, n restoreNode) error { return n.stopControlPlane(ctx) }))
	}
	return upgrade.Do(action), nil
}

// checkBeforeStop checks the fenced machines, and repeats the check of the quorum, which may have returned while the
// source was read. For a survivor that loses nothing, because its data is read after the stop.
func (r Restore) checkBeforeStop(ctx context.Context, s upgrade.State, plan restorePlan) error {
	if r.Rejoin {
		return checkStillNotMembers(ctx, plan.seed(), plan.selectNodes(isNotMember))
	}
	source, err := loadSourceRecord(s)
	if err != nil {
		return err
	}
	fenced := listFencedServers(plan.seed(), slices.Concat(plan.FencedMembers, source.FencedMembers))
	if err := checkFenced(ctx, fenced); err != nil || r.Survivor {
		return err
	}
	health, _, err := r.observeOldCluster(ctx, plan.Nodes)
	if err != nil {
		return err
	}
	return r.checkQuorum(health)
}

// undoStop starts the pods that were active. It does not wait until they are ready: they may not have been before.
func undoStop(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
	if !s.Returned(revertAction) {
		return upgrade.Do(upgrade.Action{
			ID: revertAction, Summary: "start the old control plane", Repeatable: true, Timeout: steputil.DefaultHookTimeout,
			Run: func(ctx context.Context) error {
				return forEachNode(plan.Nodes, func(_ int, n restoreNode) error {
					for _, pod := range slices.Backward(n.ActivePods) {
						if err := n.activateManifest(ctx, pod, nil); err != nil {
							return err
						}
					}
					return n.restartKubelet(ctx)
				})
			},
		}), nil
	}
	for _, n := range plan.Nodes {
		for _, pod := range n.ActivePods {
			if live, err := n.listLivePods(ctx, pod); err != nil || len(live) == 0 {
				return upgrade.Wait(manifests.ReasonPodStarting, "%s: the kubelet has not started %s", n.Name, pod).After(podPollInterval), err
			}
		}
	}
	return upgrade.Done("the old control plane has been started on its old data"), nil
}

// newStartStep returns the step that starts pods on a node, or on the seed if nodeName is empty.
func (r Restore) newStartStep(nodeName string, pods ...string) upgrade.Step {
	name := startControllersStepName
	if pods[0] == apiServer {
		name = startAPIServerStepName
	}
	describe := func(n restoreNode) string { return "start " + strings.Join(pods, " and ") + " on " + n.Name }
	return r.newNodeStep(nodeName, nodeStepSpec{
		name:    name,
		preview: func(n restoreNode) []upgrade.Action { return previewIf(!n.IsMember, describe(n)) },
		next: func(ctx context.Context, s upgrade.State, n restoreNode) (upgrade.Decision, error) {
			dir, activePods, err := n.observeManifests(ctx)
			if err != nil {
				return upgrade.Decision{}, err
			}
			isStopped := func(pod string) bool { return !slices.Contains(activePods, pod) }
			if _, hasBegun := s.Attempt(applyAction); hasBegun && !s.Returned(applyAction) || slices.ContainsFunc(pods, isStopped) {
				action := upgrade.Action{ID: applyAction, Summary: describe(n), Repeatable: true}
				action.Run = func(ctx context.Context) (err error) {
					for _, pod := range pods {
						err = cmp.Or(err, n.startPod(ctx, s, pod, nil))
					}
					return err
				}
				return upgrade.Do(action), nil
			}
			return n.waitForPods(ctx, dir, pods)
		},
	})
}

func (n restoreNode) waitForPods(ctx context.Context, dir manifests.Dir, pods []string) (upgrade.Decision, error) {
	for _, pod := range pods {
		file, err := dir.Find(pod)
		if err == nil {
			err = manifests.ProbePod(ctx, n.staticPods(n.Info), n.Name, file.Manifest)
		}
		if upgrade.ClassOf(err) == upgrade.Blocked {
			finding := upgrade.FindingOf(upgrade.Info, err)
			return upgrade.Wait(finding.Reason, "%s: %s", n.Name, finding.Message).After(podPollInterval), nil
		} else if err != nil {
			return upgrade.Decision{}, err
		}
	}
	return upgrade.Done("ready on %s: %s", n.Name, strings.Join(pods, ", ")), nil
}
