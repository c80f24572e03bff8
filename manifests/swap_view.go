package manifests

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// revisionKind identifies which of a swap's manifests a file contains.
type revisionKind int

const (
	// revisionForeign means that another writer has modified or deleted the file.
	revisionForeign revisionKind = iota
	revisionOriginal
	// revisionInterim is the original manifest plus interimAnnotation.
	revisionInterim
	revisionTarget
)

// swapView is one observation of a swap whose backups are written. It lasts for one call of Next or Undo.
type swapView struct {
	swap    Swap
	runtime runtimeClient
	state   upgrade.State
	dir     Dir
	pods    []*swapPod
	// isRollback selects the original manifests as desired, and the action IDs with undoPrefix.
	isRollback bool
}

// swapPod is a [Replacement] with its observed state.
type swapPod struct {
	Replacement
	path             string
	original, target Manifest

	file   File
	onDisk revisionKind
	// shadowedErr is set if a second file defines the same pod.
	shadowedErr error
	// sandboxes are all of the pod's sandboxes in the runtime, including stopped ones.
	sandboxes []Pod
}

// observe reads the backups, the manifest directory and the runtime's sandboxes.
func (w Swap) observe(ctx context.Context, r runtimeClient, s upgrade.State) (*swapView, error) {
	backup, _ := s.Attempt(actionBackUp)
	dir, err := ObserveDir(ctx, r.node)
	if err != nil {
		return nil, err
	}
	v := &swapView{swap: w, runtime: r, state: s, dir: dir}
	for _, replacement := range w.Pods {
		memo := strings.SplitN(backup.Memo[replacement.Name], " ", 3)
		if len(memo) < 3 {
			continue // The pod was already up to date.
		}
		p := &swapPod{Replacement: replacement, path: path.Join(dir.Path, memo[2])}
		if p.original, err = w.readBackup(ctx, r.node.Host, s, p.Name, memo[0]); err != nil {
			return nil, err
		}
		if p.target, err = w.readBackup(ctx, r.node.Host, s, p.Name, memo[1]); err != nil {
			return nil, err
		}
		p.classifyFile(dir, s)
		sandboxes, err := r.listPods(ctx, p.Name+"-")
		if err != nil {
			return nil, err
		}
		nodeName := backup.Memo[memoNodeName]
		if nodeName == "" {
			nodeName = dir.NodeName(sandboxes)
		}
		p.sandboxes = slices.DeleteFunc(sandboxes, func(sandbox Pod) bool {
			return sandbox.Name != p.Name+"-"+nodeName || sandbox.Namespace != p.original.namespace()
		})
		v.pods = append(v.pods, p)
	}
	return v, nil
}

// classifyFile sets p.file, p.onDisk and p.shadowedErr.
func (p *swapPod) classifyFile(dir Dir, s upgrade.State) {
	if _, err := dir.Find(p.Name); errors.Is(err, ReasonManifestShadowed) {
		p.shadowedErr = err
	}
	index := slices.IndexFunc(dir.Files, func(f File) bool { return f.Path == p.path })
	if index < 0 {
		return
	}
	p.file = dir.Files[index]
	_, started := s.Attempt(actionStart + p.Name)
	_, restored := s.Attempt(undoPrefix + actionStart + p.Name)
	// If the original and the target are identical, only the journal can tell which of them the file represents.
	representsTarget := p.isRestartOnly() && started && !restored
	switch found := p.file.Manifest; {
	case found.SHA256() == p.original.SHA256() && !representsTarget:
		p.onDisk = revisionOriginal
	case found.SHA256() == p.target.SHA256():
		p.onDisk = revisionTarget
	case found.interimID() != "":
		if interim, err := p.original.withInterimID(found.interimID()); err == nil && interim.SHA256() == found.SHA256() {
			p.onDisk = revisionInterim
		}
	}
}

func (p *swapPod) isRestartOnly() bool { return p.original.SHA256() == p.target.SHA256() }

func (p *swapPod) describeOutage() string { return p.Name + " restarts on this node" }

func (p *swapPod) newFileChangedError() error {
	return upgrade.Errorf(upgrade.Failed, host.ReasonFileChanged, "another writer modified the manifest during the swap").
		On(p.path).WithHint("review that change, which was not overwritten, then start a new run")
}

// liveSandboxes returns the sandboxes that the kubelet has not finished stopping.
func (p *swapPod) liveSandboxes() []Pod {
	return slices.DeleteFunc(slices.Clone(p.sandboxes), func(s Pod) bool { return !s.isLive() })
}

// findSourceManifest returns the manifest from which the kubelet created sandbox. For an interim revision it returns
// the original, which has the same spec.
func (v *swapView) findSourceManifest(p *swapPod, sandbox Pod) Manifest {
	if start, ok := v.state.Attempt(actionStart + p.Name); ok && isCreatedBy(start, sandbox) {
		return p.target
	}
	return p.original
}

// isCreatedBy reports whether sandbox results from the manifest that the attempt start wrote: it is not an interim
// revision, and did not exist before. The kubelet's hash cannot tell, because a rollback restores the old hash.
func isCreatedBy(start upgrade.Attempt, sandbox Pod) bool {
	return sandbox.Annotations[interimAnnotation] == start.Memo[memoInterimID] &&
		!slices.Contains(strings.Fields(start.Memo[memoOldSandboxes]), sandbox.ID)
}

func (v *swapView) desiredRevision(p *swapPod) (Manifest, revisionKind) {
	if v.isRollback {
		return p.original, revisionOriginal
	}
	return p.target, revisionTarget
}

// formatActionID returns the ID of p's action with the given prefix, in the current direction.
func (v *swapView) formatActionID(prefix string, p *swapPod) string {
	if v.isRollback {
		return undoPrefix + prefix + p.Name
	}
	return prefix + p.Name
}

func (v *swapView) findAttempt(prefix string, p *swapPod) (upgrade.Attempt, bool) {
	return v.state.Attempt(v.formatActionID(prefix, p))
}

// hasAttemptedStop reports whether the swap may have changed a manifest.
func hasAttemptedStop(s upgrade.State) bool {
	return slices.ContainsFunc(s.Attempts, func(a upgrade.Attempt) bool { return strings.HasPrefix(a.ID, actionStop) })
}

// recordSummaries has the summary of each record action, as a format for the pod's name.
var recordSummaries = map[string]string{
	recordDrained:   "record that %s has drained its requests",
	recordStopped:   "record that %s has stopped",
	recordUnmounted: "record that the volumes of %s are unmounted",
	recordCleanedUp: "record that the kubelet has cleaned up %s",
	recordExited:    "record that a container of %s has exited",
	recordServed:    "record that %s has passed its probes",
	recordChecked:   "record that %s has passed its health check",
}

// proposeRecord returns an action that only stores value, and the current time, in the journal.
func (v *swapView) proposeRecord(prefix string, p *swapPod, value string) upgrade.Decision {
	return upgrade.Do(upgrade.Action{
		ID:      v.formatActionID(prefix, p),
		Summary: fmt.Sprintf(recordSummaries[prefix], p.Name),
		Memo:    map[string]string{memoValue: value},
	})
}

// findRecord is like findAttempt, but reports false unless the attempt has stored value.
func (v *swapView) findRecord(prefix string, p *swapPod, value string) (upgrade.Attempt, bool) {
	attempt, ok := v.findAttempt(prefix, p)
	return attempt, ok && attempt.Memo[memoValue] == value
}

func (m Manifest) interimID() string { return m.pod.Annotations[interimAnnotation] }

// withInterimID returns m with interimAnnotation set to id, or removed if id is empty.
func (m Manifest) withInterimID(id string) (Manifest, error) {
	edited, err := m.Edit(func(pod *corev1.Pod) {
		if delete(pod.Annotations, interimAnnotation); id != "" {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, interimAnnotation, id)
		}
	})
	if err != nil {
		return edited, fmt.Errorf("set annotation %s on %s: %w", interimAnnotation, m.pod.Name, err)
	}
	return edited, nil
}
