package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// An upgrade is found from its run directories alone, because its journal may be elsewhere or be lost. A run directory
// has the manifests that were rendered for each hop, and a copy of each manifest before and after it was swapped.

// manifestCopyPattern matches the name of such a copy. The suffix is the start of its SHA-256.
var manifestCopyPattern = regexp.MustCompile(`-[0-9a-f]{12}\.yaml$`)

// recordedUpgrade is the upgrade to before which a restore returns.
type recordedUpgrade struct {
	From    string    `json:"from"`
	To      string    `json:"to"`
	Started time.Time `json:"started"`
	// Node has the snapshot at the path Snapshot.
	Node     string `json:"node"`
	Snapshot string `json:"snapshot"`
}

// savedManifest is a manifest with the version in its image tag.
type savedManifest struct {
	manifests.File
	version skew.Version
}

func newSavedManifest(file manifests.File) savedManifest {
	return savedManifest{file, parseImageRelease(getImage(file.Manifest, file.Manifest.Pod().Name))}
}

// recordedRun is the run directory of an upgrade on one node.
type recordedRun struct {
	id      string
	started time.Time
	// from and to are the apiserver's versions before the run, and in the last manifest that the run has rendered.
	from, to skew.Version
	// originals maps each pod that the run has swapped to its manifest before the run.
	originals map[string]savedManifest
	// snapshot is the path of the first hop's snapshot, or is empty if this node does not have it.
	snapshot string
}

func (run recordedRun) isUpgrade() bool { return run.to.Compare(run.from) > 0 }

// findRecordedUpgrade returns the last upgrade, and sets the OldManifests and Images of nodes. If each node was upgraded
// by its own run, the snapshot is that of the first run.
func findRecordedUpgrade(ctx context.Context, nodes []inspectedNode) (*recordedUpgrade, error) {
	runs := make([][]recordedRun, len(nodes))
	var latest recordedRun
	for i, n := range nodes {
		if n.IsWiped {
			return nil, newUnrecordedError("%s is wiped, so it has no manifests from before the upgrade", n.Name)
		}
		var err error
		if runs[i], err = n.listRecordedRuns(ctx); err != nil {
			return nil, wrapWithName(n.Name, err)
		}
		for _, run := range runs[i] {
			if run.isUpgrade() && run.started.After(latest.started) {
				latest = run
			}
		}
	}
	if latest.id == "" {
		return nil, upgrade.Invalidf(ReasonSourceUnusable, "no node has the record of an upgrade in %s", nodes[0].StateDir).
			WithHint("use the state directory of the upgrade")
	}
	first := latest
	for i := range nodes {
		for index, run := range slices.Backward(runs[i]) {
			if run.isUpgrade() && run.to == latest.to {
				nodes[i].selectOldManifests(runs[i][index:])
				if len(nodes[i].OldManifests) > 0 && run.started.Before(first.started) { // A reverted run does not count.
					first = run
				}
				break
			}
		}
	}
	return describeRecordedUpgrade(nodes, runs, first)
}

// describeRecordedUpgrade checks that every node can return to before first, and locates the snapshot of that run.
func describeRecordedUpgrade(nodes []inspectedNode, runs [][]recordedRun, first recordedRun) (*recordedUpgrade, error) {
	result := &recordedUpgrade{From: first.from.String(), To: first.to.String(), Started: first.started}
	for i, n := range nodes {
		if parseImageRelease(n.Images[apiServer]) != first.from {
			return nil, newUnrecordedError("%s has no manifests of %s in %s", n.Name, first.from, n.StateDir)
		}
		for _, run := range runs[i] {
			if run.id == first.id && run.snapshot != "" && (result.Node == "" || run.snapshotPrecedes(result.Snapshot)) {
				result.Node, result.Snapshot = n.Name, run.snapshot
			}
		}
	}
	switch {
	case !slices.ContainsFunc(nodes, func(n inspectedNode) bool { return len(n.OldManifests) > 0 }):
		return nil, upgrade.Invalidf(ReasonSourceUnusable, "every node already has its manifests from before the upgrade from %s to %s",
			first.from, first.to).WithHint("to restore only the data, use the snapshot in " + path.Join(nodes[0].StateDir, first.id))
	case result.Node == "":
		return nil, upgrade.Invalidf(ReasonSourceUnusable, "no node has the snapshot of run %s, which upgraded %s to %s",
			first.id, first.from, first.to).WithHint("a snapshot is deleted after 30 days; restore from a backup")
	}
	return result, nil
}

// snapshotPrecedes reports whether run.snapshot belongs to an earlier hop than the snapshot at other.
func (run recordedRun) snapshotPrecedes(other string) bool {
	hop, err := skew.ParseKubernetes(path.Base(path.Dir(run.snapshot)))
	otherHop, otherErr := skew.ParseKubernetes(path.Base(path.Dir(other)))
	return err == nil && (otherErr != nil || hop.Compare(otherHop) < 0) // The last hop has no directory of its own.
}

func newUnrecordedError(format string, args ...any) error {
	return upgrade.Invalidf(ReasonSourceUnusable, format, args...).
		WithHint("power that node off and list it as fenced; afterwards wipe it, and let it rejoin")
}

// selectOldManifests sets OldManifests and Images from runs[0]. A later run supplies a pod only if it has upgraded it,
// as the commit of a reversible upgrade does with etcd.
func (n *inspectedNode) selectOldManifests(runs []recordedRun) {
	n.OldManifests = map[string]string{}
	for _, pod := range controlPlanePodNames {
		file, _ := n.dir.Find(pod)
		current := newSavedManifest(file)
		for index, run := range runs {
			original, found := run.originals[pod]
			if !found || index > 0 && original.version.AtLeast(current.version) {
				continue
			}
			if !isSameExceptMembership(original.Manifest, current.Manifest) {
				n.OldManifests[pod], n.Images[pod] = original.Path, getImage(original.Manifest, pod)
			}
			break
		}
	}
}

// isSameExceptMembership ignores the flags with which an earlier restore has added a member.
func isSameExceptMembership(a, b manifests.Manifest) bool {
	normalize := func(pod *corev1.Pod) { setInitialCluster(pod, "") }
	a, errA := a.Edit(normalize)
	b, errB := b.Edit(normalize)
	return errA == nil && errB == nil && a.Equivalent(b)
}

// listRecordedRuns returns the runs in StateDir that have rendered an apiserver, oldest first.
func (n inspectedNode) listRecordedRuns(ctx context.Context) (runs []recordedRun, err error) {
	entries, err := n.host().ReadDir(ctx, n.StateDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		if !entry.Mode.IsDir() {
			continue
		}
		run, err := n.readRecordedRun(ctx, entry.Name)
		if err != nil {
			return nil, err
		}
		if !run.to.IsZero() {
			runs = append(runs, run)
		}
	}
	slices.SortFunc(runs, func(a, b recordedRun) int { return a.started.Compare(b.started) })
	return runs, nil
}

func (n inspectedNode) readRecordedRun(ctx context.Context, id string) (recordedRun, error) {
	run, directory := recordedRun{id: id, originals: map[string]savedManifest{}}, path.Join(n.StateDir, id)
	entries, err := n.host().ReadDir(ctx, directory)
	if err != nil {
		return run, err
	}
	hopDirectories, isRendered := []string{directory}, map[string]bool{}
	for _, entry := range entries {
		if _, err := skew.ParseKubernetes(entry.Name); err == nil && entry.Mode.IsDir() {
			hopDirectories = append(hopDirectories, path.Join(directory, entry.Name))
		}
	}
	for _, hopDirectory := range hopDirectories {
		if err := run.addHop(ctx, n.host(), hopDirectory, isRendered); err != nil {
			return run, err
		}
	}
	for _, entry := range entries {
		if !manifestCopyPattern.MatchString(entry.Name) {
			continue
		}
		saved, err := readSavedManifest(ctx, n.host(), path.Join(directory, entry.Name))
		if err != nil {
			return run, err
		}
		// The original has the lowest version. If a swap has kept the version, it is the copy that was not rendered.
		pod := saved.Manifest.Pod().Name
		other, found := run.originals[pod]
		if order := saved.version.Compare(other.version); !found || order < 0 || order == 0 && isRendered[other.Manifest.SHA256()] {
			run.originals[pod] = saved
		}
	}
	run.from = cmp.Or(run.originals[apiServer].version, parseImageRelease(n.Images[apiServer]))
	return run, nil
}

// addHop updates run from the files of one hop, and adds the digests of its rendered manifests to isRendered.
func (run *recordedRun) addHop(ctx context.Context, h host.Host, directory string, isRendered map[string]bool) error {
	hop := recordedRun{snapshot: path.Join(directory, snapshotFile)}
	if exists, err := hasFile(ctx, h, hop.snapshot); err != nil {
		return err
	} else if exists && (run.snapshot == "" || hop.snapshotPrecedes(run.snapshot)) {
		run.snapshot = hop.snapshot
	}
	entries, err := h.ReadDir(ctx, path.Join(directory, renderedDirectory))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		pod := strings.TrimSuffix(entry.Name, ".yaml")
		if !slices.Contains(controlPlanePodNames, pod) {
			continue
		}
		rendered, err := readSavedManifest(ctx, h, path.Join(directory, renderedDirectory, entry.Name))
		if err != nil {
			return err
		}
		isRendered[rendered.Manifest.SHA256()] = true
		if pod == apiServer && rendered.version.Compare(run.to) > 0 {
			run.to = rendered.version
		}
		if run.started.IsZero() || entry.ModTime.Before(run.started) {
			run.started = entry.ModTime
		}
	}
	return nil
}

// readSavedManifest reads a manifest in a run directory. It verifies the digest in the name of a copy.
func readSavedManifest(ctx context.Context, h host.Host, name string) (savedManifest, error) {
	text, err := host.ReadFile(ctx, h, name, manifests.MaxSize)
	if err != nil && !host.Answered(err) {
		return savedManifest{}, err
	}
	m, err := manifests.Parse(text)
	if err != nil || manifestCopyPattern.MatchString(name) && !strings.HasSuffix(name, m.SHA256()[:12]+".yaml") {
		return savedManifest{}, upgrade.Invalidf(manifests.ReasonBackupDamaged, "the saved manifest is missing or was modified").
			On(name).WithHint("restore the file or, if its run is not the last upgrade, remove that run's directory")
	}
	return newSavedManifest(manifests.File{Path: name, Manifest: m}), nil
}

// revertManifest returns the manifest of pod from before the upgrade. It first keeps current in the run directory.
func (n restoreNode) revertManifest(
	ctx context.Context, s upgrade.State, pod string, current manifests.Manifest,
) (manifests.Manifest, error) {
	old, err := readSavedManifest(ctx, n.host(), n.OldManifests[pod])
	if err == nil && !isSameExceptMembership(old.Manifest, current) {
		err = n.writeFiles(ctx, path.Join(n.runDir(s), replacedDirectory), map[string][]byte{pod + ".yaml": current.Bytes()})
	}
	return old.Manifest, err
}

// newForgetUpgradeStep returns the step that removes the markers with which a later upgrade would skip kubeadm.
func (r Restore) newForgetUpgradeStep() upgrade.Step {
	const summary = "remove the records that the upgrade has finished"
	return r.newStep(restoreStepSpec{
		name:    forgetUpgradeStepName,
		preview: func(restorePlan) []upgrade.Action { return previewIf(r.BeforeUpgrade, summary) },
		next: func(_ context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			switch {
			case !r.BeforeUpgrade:
				return upgrade.Done("not needed"), nil
			case s.Returned(applyAction):
				return upgrade.Done("the upgrade to %s can be repeated", plan.Upgrade.To), nil
			}
			return upgrade.Do(upgrade.Action{ID: applyAction, Summary: summary, Repeatable: true, Run: func(ctx context.Context) error {
				return forEachNode(plan.Nodes, func(_ int, n restoreNode) error { return n.removeFinishedFiles(ctx) })
			}}), nil
		},
	})
}

// removeFinishedFiles removes the markers of the releases above the one that the node returns to.
func (n restoreNode) removeFinishedFiles(ctx context.Context) error {
	entries, err := n.host().ReadDir(ctx, n.StateDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		release, isMarker := strings.CutPrefix(entry.Name, finishedFilePrefix)
		if version, _ := skew.ParseKubernetes(release); isMarker && version.Release().Compare(parseImageRelease(n.Images[apiServer])) > 0 {
			err = cmp.Or(err, n.host().RemoveAll(ctx, path.Join(n.StateDir, entry.Name)))
		}
	}
	return err
}
