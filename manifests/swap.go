package manifests

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/upgrade"
)

// Swap is a step that replaces static pods. It is done when each new process passes its own health check.
// Neither the swap nor its rollback needs an apiserver.
//
// Swap stops the pods in the order of Pods, and then starts them together. To stop a pod, it adds an annotation to
// the current manifest. The kubelet terminates the old process and delays this interim revision for several seconds,
// during which Swap writes the new manifest. A valid manifest is therefore always on disk, and the kubelet restarts
// the pods by itself if the run is abandoned.
//
// A kube-apiserver finishes its non-watch requests. Swap force-stops it once its log shows that only watches remain
// and that all batched audit events are delivered. Without those log lines, it gets its full grace period.
type Swap struct {
	Node Node
	// Pods lists each pod before its dependencies: kube-apiserver, then etcd.
	Pods []Replacement
	// Independent declares that no pod depends on another. The pods then stop concurrently, except that a pod with
	// BeforeStop still waits for the preceding pods.
	Independent bool
	// BackupDir is an absolute path on the node, outside the manifest directory. The old and new manifests are kept
	// in one subdirectory per run.
	BackupDir string
	// Label, such as the new version, is appended to the step's name, so that a journal can distinguish two swaps of
	// the same pods.
	Label string
	// StartTimeout is how long a new process may take to become healthy. The default is 4 minutes.
	StartTimeout time.Duration
	// NeverPull makes a missing image an error instead of pulling it.
	NeverPull bool
}

// Replacement is one pod of a [Swap].
type Replacement struct {
	// Name is the manifest's metadata.name.
	Name string
	// New returns the manifest that replaces current. See [SetImage] and [Use]. If the two are
	// [Manifest.Equivalent], the pod is skipped.
	New func(current Manifest) (Manifest, error)
	// Restart stops and starts the pod even if its manifest does not change, for example because it would hang while
	// another pod of the swap is down. New may then be nil.
	Restart bool
	// Guard, if set, has the contract of a step's Next. It is called before every stop, and no pod of the swap is
	// stopped until it returns Done. In a rollback it is called only while this pod is healthy.
	Guard func(ctx context.Context, s upgrade.State) (upgrade.Decision, error)
	// BeforeStop, if set, is like Guard, but is called only when this pod is the next to stop: all guards have
	// passed, and the preceding pods have stopped.
	BeforeStop func(ctx context.Context, s upgrade.State) (upgrade.Decision, error)
	// Check, if set, is an additional health check of the new revision, called once its probes pass. A transient,
	// blocked or unclassified error is retried until StartTimeout. Check is required for a pod without a probe.
	Check func(ctx context.Context, pod Pod) error
	// NoReturn, if set, is called before the new revision is rolled back. served reports whether that revision has
	// ever passed its probes. A non-empty result is the reason to keep it. An error means that the result is
	// unknown, and blocks the rollback while the pod is healthy.
	NoReturn func(ctx context.Context, served bool) (string, error)
}

// SetImage returns a [Replacement.New] that sets the image of the container that has the pod's name, or else of the
// first container.
func SetImage(image string) func(Manifest) (Manifest, error) {
	return func(current Manifest) (Manifest, error) {
		return current.Edit(func(pod *corev1.Pod) {
			if containers := pod.Spec.Containers; len(containers) > 0 {
				index := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == pod.Name })
				containers[max(0, index)].Image = image
			}
		})
	}
}

// Use returns a [Replacement.New] that installs text byte for byte.
func Use(text []byte) func(Manifest) (Manifest, error) {
	return func(Manifest) (Manifest, error) { return Parse(text) }
}

// Name implements [upgrade.Step].
func (w Swap) Name() string {
	names := make([]string, len(w.Pods))
	for i, p := range w.Pods {
		names[i] = p.Name
	}
	return strings.TrimSuffix(swapStepPrefix+strings.Join(names, ", ")+swapLabelSeparator+w.Label, swapLabelSeparator)
}

// Timeout implements [upgrade.TimeoutProvider]. Each phase of the swap has a shorter timeout of its own.
func (w Swap) Timeout() time.Duration { return 30*time.Minute + w.StartTimeout }

// Next implements [upgrade.Step].
func (w Swap) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return withRuntime(w.Node, func(r runtimeClient) (upgrade.Decision, error) {
		if !s.Returned(actionBackUp) {
			return w.prepare(ctx, r, s)
		}
		v, err := w.observe(ctx, r, s)
		if err != nil {
			return upgrade.Decision{}, err
		}
		for _, p := range v.pods {
			if p.onDisk == revisionForeign {
				return upgrade.Decision{}, p.newFileChangedError()
			}
		}
		if d, err := v.converge(ctx, v.pods); err != nil || !d.IsDone() {
			return d, err
		}
		return upgrade.Done("%s", strings.Join(v.describeResults(v.pods), "; ")), nil
	})
}

// Preview implements [upgrade.Previewer].
func (w Swap) Preview(ctx context.Context, _ upgrade.State) ([]upgrade.Action, error) {
	pods, _, err := w.planChanges(ctx)
	var actions []upgrade.Action
	for _, p := range pods {
		actions = append(actions, upgrade.Action{
			Summary:         fmt.Sprintf("stop %s and start it from %s", p.Name, p.target.formatImages()),
			Outage:          p.describeOutage(),
			PointOfNoReturn: p.NoReturn != nil,
			Diff:            diffManifests(p.original, p.target),
		})
	}
	return actions, err
}

// describeResults returns one message for each of pods, which have converged.
func (v *swapView) describeResults(pods []*swapPod) []string {
	format := "%s is healthy with %s"
	if v.isRollback {
		format = "%s is rolled back to %s"
	}
	messages := make([]string, len(pods))
	for i, p := range pods {
		desired, _ := v.desiredRevision(p)
		messages[i] = fmt.Sprintf(format, p.Name, desired.formatImages())
	}
	return messages
}
