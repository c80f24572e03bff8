package manifests

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	hashAnnotation = "kubernetes.io/config.hash"
	// mirrorTimeout bounds one request, because an apiserver hangs while its etcd is down.
	mirrorTimeout = 5 * time.Second
)

// Mirror identifies the mirror pod of a static pod.
type Mirror struct {
	// Client is typically a clientset's CoreV1().
	Client corev1client.PodsGetter
	// Namespace is kube-system by default.
	Namespace string
	// Pod is the manifest's metadata.name, and Node the node's name.
	Pod, Node string
}

// Revision selects the expected revision of a static pod. An empty field matches any value.
type Revision struct {
	// The kubelet's hash of the pod must equal Hash, and must differ from ExcludedHash.
	Hash, ExcludedHash string
	// Image must be the image of one of the containers.
	Image string
	// Annotations must be a subset of the pod's annotations.
	Annotations map[string]string
}

func (m Mirror) podName() string { return m.Pod + "-" + strings.ToLower(m.Node) }

func (m Mirror) podClient() corev1client.PodInterface {
	return m.Client.Pods(cmp.Or(m.Namespace, metav1.NamespaceSystem))
}

func (m Mirror) fetchPod(ctx context.Context) (*corev1.Pod, error) {
	switch {
	case m.Client == nil:
		return nil, upgrade.BadInput("Mirror.Client is required")
	case m.Pod == "" || m.Node == "":
		return nil, upgrade.BadInput("Mirror.Pod and Mirror.Node are required, got %q and %q", m.Pod, m.Node)
	}
	ctx, cancel := context.WithTimeout(ctx, mirrorTimeout)
	defer cancel()
	pod, err := m.podClient().Get(ctx, m.podName(), metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, upgrade.Errorf(upgrade.Transient, ReasonMirrorPending, "the mirror pod does not exist").On(m.podName())
	case err != nil:
		return nil, upgrade.Errorf(upgrade.Transient, ReasonMirrorPending, "cannot get the mirror pod: %w", err).On(m.podName())
	case pod.Annotations[corev1.MirrorPodAnnotationKey] == "":
		return nil, upgrade.BadInput("not a mirror pod: annotation %s is missing", corev1.MirrorPodAnnotationKey).On(m.podName())
	}
	return pod, nil
}

// waitForUpdate blocks until pod changes or ctx ends.
func (m Mirror) waitForUpdate(ctx context.Context, pod *corev1.Pod) error {
	watch, err := m.podClient().Watch(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("metadata.name", pod.Name).String(), ResourceVersion: pod.ResourceVersion,
	})
	if err != nil {
		return err
	}
	defer watch.Stop()
	select {
	case <-ctx.Done():
	case event := <-watch.ResultChan():
		if _, ok := event.Object.(*corev1.Pod); !ok {
			return fmt.Errorf("the watch of pod %s was closed", pod.Name)
		}
	}
	return nil
}

// MirrorHash returns the kubelet's hash of a static pod, from one read of its mirror pod.
// The hash is not a digest of the file, and a rollback restores the old hash.
func MirrorHash(ctx context.Context, m Mirror) (string, error) {
	pod, err := m.fetchPod(ctx)
	if err != nil {
		return "", err
	}
	return pod.Annotations[hashAnnotation], nil
}

// WaitHashChange returns the mirror pod's hash once it differs from old. This shows that the kubelet has read the
// manifest, not that the pod is running. It retries while the apiserver is unavailable, until ctx ends or for ten minutes.
func WaitHashChange(ctx context.Context, m Mirror, old string) (string, error) {
	var hash string
	err := upgrade.Run(ctx, WaitMirror{Mirror: m, Revision: Revision{ExcludedHash: old}, EvenIfUnready: true, observedHash: &hash})
	return hash, err
}

// WaitMirror is a step that waits until the mirror pod has the expected revision and is Ready in the same observation.
// It retries while the apiserver is unavailable.
type WaitMirror struct {
	Mirror   Mirror
	Revision Revision
	// EvenIfUnready skips the Ready condition.
	EvenIfUnready bool
	// TimeLimit is the step's timeout. The default is the pipeline's StepTimeout.
	TimeLimit time.Duration

	observedHash *string
}

// Name implements [upgrade.Step].
func (w WaitMirror) Name() string {
	name := waitMirrorStepPrefix + w.Mirror.podName()
	if expected := cmp.Or(w.Revision.Hash, w.Revision.Image); expected != "" {
		return name + waitMirrorSeparator + expected
	}
	return name
}

// Timeout implements [upgrade.TimeoutProvider].
func (w WaitMirror) Timeout() time.Duration { return w.TimeLimit }

// Next implements [upgrade.Step].
func (w WaitMirror) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	pod, err := w.Mirror.fetchPod(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	hash := pod.Annotations[hashAnnotation]
	if mismatch := w.describeMismatch(pod, hash); mismatch != "" {
		return upgrade.Wait(ReasonMirrorPending, "%s has hash %s, but %s", pod.Name, hash, mismatch).
			WakeOn(func(ctx context.Context) error { return w.Mirror.waitForUpdate(ctx, pod) }), nil
	}
	if w.observedHash != nil {
		*w.observedHash = hash
	}
	return upgrade.Done("%s has hash %s", pod.Name, hash), nil
}

// describeMismatch returns how pod differs from the expected state, or "" if it matches.
func (w WaitMirror) describeMismatch(pod *corev1.Pod, hash string) string {
	expected := w.Revision
	for _, key := range slices.Sorted(maps.Keys(expected.Annotations)) {
		if pod.Annotations[key] != expected.Annotations[key] {
			return fmt.Sprintf("annotation %s does not have the expected value", key)
		}
	}
	switch {
	case hash == expected.ExcludedHash:
		return "the hash has not changed"
	case expected.Hash != "" && hash != expected.Hash:
		return "the expected hash is " + expected.Hash
	case expected.Image != "" && !slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		return c.Image == expected.Image
	}):
		return "no container has image " + expected.Image
	case pod.DeletionTimestamp != nil:
		return "it is being deleted"
	case !w.EvenIfUnready && !slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	}):
		return "it is not Ready"
	}
	return ""
}
