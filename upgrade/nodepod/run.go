package nodepod

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultTimeLimit = time.Hour
	// maxReplacedPodCount is how often a pod that the kubelet has rejected or evicted is replaced.
	maxReplacedPodCount = 3
)

// Run is the step that runs a program in a privileged pod on a node, and waits for the result that it reports with
// [Serve]. The program's error becomes the step's, with its reason and hint.
//
// The pod is in kube-system, and a node has one at a time. It is deleted after a success. After a failure it stays, with
// its log, until the next Run on that node. Its creation is a point of no return, because the step cannot undo the program.
type Run struct {
	Client kubernetes.Interface
	Node   string
	// Title says what the program does, as in "upgrade the kubelet". It is part of the step's name.
	Title string
	// Image has the program as its entry point. Args are its arguments, and are not expanded. They must hold no secret.
	// The environment variable NODE has the node's name.
	Image string
	Args  []string
	// StateDir is a directory on the node that the container mounts at the same path, for an [upgrade.FileJournal].
	StateDir string
	// EditSpec, if set, changes the pod before it is created, for example to add image pull secrets or resource requests.
	EditSpec func(*corev1.PodSpec)
	// TimeLimit is the step's timeout. The default is one hour.
	TimeLimit time.Duration

	// actionPrefix distinguishes the actions of the runs in a [Sequence].
	actionPrefix string
}

// Name implements [upgrade.Step].
func (r Run) Name() string { return fmt.Sprintf(stepRun, r.Title, r.Node) }

// NodeName returns the node that the step's events concern.
func (r Run) NodeName() string { return r.Node }

// Timeout implements [upgrade.TimeoutProvider].
func (r Run) Timeout() time.Duration { return cmp.Or(r.TimeLimit, defaultTimeLimit) }

func (r Run) validate() error {
	return cmp.Or(r.validateTemplate(), kubeutil.ValidateNodeName(r.Node))
}

// validateTemplate validates every field except Node.
func (r Run) validateTemplate() error {
	switch {
	case strings.TrimSpace(r.Title) == "":
		return upgrade.BadInput("Run.Title is required")
	case r.Image == "" || strings.ContainsAny(r.Image, " \t\r\n"):
		return upgrade.BadInput("Run.Image must be an image reference, got %q", r.Image)
	case !path.IsAbs(r.StateDir) || path.Clean(r.StateDir) == "/":
		return upgrade.BadInput("Run.StateDir must be an absolute path below the root directory, got %q", r.StateDir)
	case r.TimeLimit < 0:
		return upgrade.BadInput("Run.TimeLimit must not be negative, got %v", r.TimeLimit)
	}
	return kubeutil.ValidateClient(r.Client)
}

func (r Run) pods() corev1client.PodInterface { return r.Client.CoreV1().Pods(metav1.NamespaceSystem) }

func (r Run) formatOwner(s upgrade.State) string { return s.RunID + "/" + r.actionPrefix + r.Name() }

// hasSucceeded reports whether the step has observed the program's success. The pod may no longer exist.
func (r Run) hasSucceeded(s upgrade.State) bool {
	_, ok := s.Attempt(r.actionPrefix + actionDeleteDone)
	return ok
}

// fetchPod returns the node's pod, or nil. isOwn reports whether this step of this run has created it.
func (r Run) fetchPod(ctx context.Context, s upgrade.State) (pod *corev1.Pod, isOwn bool, err error) {
	pod, err = r.pods().Get(ctx, r.formatPodName(), metav1.GetOptions{})
	pod, err = kubeutil.IgnoreNotFound(pod, err, "pod "+r.formatPodName())
	return pod, pod != nil && pod.Annotations[ownerAnnotation] == r.formatOwner(s), err
}

// Next implements [upgrade.Step].
func (r Run) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := r.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	pod, isOwn, err := r.fetchPod(ctx, s)
	switch {
	case err != nil:
		return upgrade.Decision{}, err
	case r.hasSucceeded(s) && (!isOwn || pod.DeletionTimestamp != nil || s.Overdue):
		return upgrade.Done("the program has succeeded"), nil
	case pod == nil:
		return r.proposeCreation(ctx, s)
	case !metav1.HasAnnotation(pod.ObjectMeta, ownerAnnotation):
		return upgrade.Decision{}, upgrade.Errorf(upgrade.Blocked, ReasonNodePodFailed, "pod %s lacks the annotation %s",
			pod.Name, ownerAnnotation).WithHint("delete or rename that pod")
	case !kubeutil.IsPodTerminated(pod) && !isOwn:
		return upgrade.Wait(ReasonNodePodActive, "pod %s belongs to %s", pod.Name, pod.Annotations[ownerAnnotation]), nil
	case !kubeutil.IsPodTerminated(pod) || pod.DeletionTimestamp != nil:
		return upgrade.Wait(ReasonNodePodActive, "%s", describeActivePod(pod)), nil
	case !isOwn:
		return r.proposeDeletion(actionDeleteEnded, pod), nil
	}
	return r.evaluateEndedPod(s, pod)
}

func (r Run) evaluateEndedPod(s upgrade.State, pod *corev1.Pod) (upgrade.Decision, error) {
	failure, isReported := decodeResult(getContainerStatus(pod).State)
	switch deletion, _ := s.Attempt(r.actionPrefix + actionDeleteEnded); {
	case pod.Status.Phase == corev1.PodFailed && deletion.Count-deletion.Failures < maxReplacedPodCount:
		return r.proposeDeletion(actionDeleteEnded, pod), nil
	case pod.Status.Phase == corev1.PodFailed:
		return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, ReasonNodePodFailed, "pod %s has failed: %s: %s",
			pod.Name, pod.Status.Reason, pod.Status.Message)
	case !isReported:
		return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, ReasonNodePodFailed, "pod %s has exited without a result", pod.Name).
			WithHint("check that the image's entry point calls nodepod.Serve")
	case failure == nil && s.Overdue:
		return upgrade.Done("the program has succeeded"), nil
	case failure == nil:
		return r.proposeDeletion(actionDeleteDone, pod), nil
	case failure.Class == upgrade.NeedsOperator:
		failure.Hint = strings.TrimPrefix(failure.Hint+"; to resume, delete pod "+kubeutil.ObjectKey(pod), "; ")
	default:
		failure.Class = upgrade.Failed
	}
	return upgrade.Decision{}, failure
}

func (r Run) describeCreation() upgrade.Action {
	return upgrade.Action{
		ID: r.actionPrefix + actionCreate, Summary: "create privileged pod " + r.formatPodName() + " from " + r.Image,
		Repeatable: true, PointOfNoReturn: true,
	}
}

func (r Run) proposeCreation(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if node, err := kubeutil.GetNode(ctx, r.Client, r.Node); err != nil {
		return upgrade.Decision{}, err
	} else if node == nil {
		return upgrade.Decision{}, upgrade.Invalidf(nodehealth.ReasonNoSuchNode, "node %s does not exist", r.Node)
	}
	action := r.describeCreation()
	action.Run = func(ctx context.Context) error {
		_, err := r.pods().Create(ctx, r.newPod(r.formatOwner(s)), metav1.CreateOptions{})
		switch {
		case apierrors.IsInvalid(err):
			return upgrade.Invalidf(ReasonNodePodFailed, "%w", err)
		case apierrors.IsForbidden(err):
			return upgrade.Errorf(upgrade.Blocked, ReasonNodePodFailed, "%w", err).Unapplied().
				WithHint("allow this client to create privileged pods in kube-system")
		}
		return err
	}
	return upgrade.Do(action), nil
}

func (r Run) proposeDeletion(actionID string, pod *corev1.Pod) upgrade.Decision {
	return upgrade.Do(upgrade.Action{
		ID: r.actionPrefix + actionID, Repeatable: true,
		Summary: "delete pod " + pod.Name + " in phase " + string(pod.Status.Phase),
		Run: func(ctx context.Context) error {
			// The resource version keeps a pod that has just started from being deleted as pending.
			preconditions := &metav1.Preconditions{UID: &pod.UID, ResourceVersion: &pod.ResourceVersion}
			if err := r.pods().Delete(ctx, pod.Name, metav1.DeleteOptions{Preconditions: preconditions}); !apierrors.IsNotFound(err) {
				return err
			}
			return nil
		},
	})
}

// Preview implements [upgrade.Previewer].
func (r Run) Preview(context.Context, upgrade.State) ([]upgrade.Action, error) {
	return []upgrade.Action{r.describeCreation()}, r.validate()
}

// Cleanup implements [upgrade.Cleaner]. After a timeout or an abort, it deletes a pod that has not started, and waits for
// one that has: interrupting the program could leave the node partially changed, with the cluster lock held.
func (r Run) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if r.hasSucceeded(s) {
		return upgrade.Done(""), nil
	}
	switch pod, isOwn, err := r.fetchPod(ctx, s); {
	case err != nil || !isOwn || kubeutil.IsPodTerminated(pod):
		return upgrade.Done(""), err
	case pod.Status.Phase != corev1.PodPending:
		return upgrade.Wait(ReasonNodePodActive, "%s; delete it to interrupt its program", describeActivePod(pod)), nil
	case pod.DeletionTimestamp == nil:
		return r.proposeDeletion(actionDeletePending, pod), nil
	}
	return upgrade.Done("the pod never started, and is being deleted"), nil
}
