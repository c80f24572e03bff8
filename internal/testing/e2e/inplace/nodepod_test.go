package inplace

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/nodepod"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// The termination messages of stubKubelet, and two values that stand for other behaviors.
const (
	successResult  = `{"succeeded":true}`
	failureResult  = `{"failure":{"class":"Invalid","reason":"DiskLow","message":"the disk is full"}}`
	operatorResult = `{"failure":{"class":"NeedsOperator","reason":"KubeadmFailed","message":"kubeadm has failed"}}`
	keepRunning    = ""
	rejectPod      = "reject"
)

// stubKubelet posts the status of a Node at lab.New, and of its pod.
type stubKubelet struct {
	client   kubernetes.Interface
	nodeName string

	mu      sync.Mutex
	result  string
	podUIDs map[types.UID]bool
}

func startStubKubelet(t *testing.T, client kubernetes.Interface, nodeName string) *stubKubelet {
	k := &stubKubelet{client: client, nodeName: nodeName, podUIDs: map[types.UID]bool{}}
	testutil.Must(client.CoreV1().Nodes().Create(t.Context(), &corev1.Node{Name: nodeName}, metav1.CreateOptions{}))
	k.postHeartbeat(t.Context())
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { wait.UntilWithContext(t.Context(), k.syncPod, 200*time.Millisecond) })
	running.Go(func() { wait.UntilWithContext(t.Context(), k.postHeartbeat, time.Second) })
	return k
}

func (k *stubKubelet) postHeartbeat(ctx context.Context) {
	const format = `{"status":{"nodeInfo":{"kubeletVersion":%q},"conditions":[{"type":"Ready","status":"True","lastHeartbeatTime":%q}]}}`
	_, _ = k.client.CoreV1().Nodes().PatchStatus(ctx, k.nodeName, fmt.Appendf(nil, format, lab.New, time.Now().Format(time.RFC3339)))
}

func (k *stubKubelet) fetchPod(ctx context.Context) (*corev1.Pod, error) {
	return k.client.CoreV1().Pods("kube-system").Get(ctx, "quorate-"+k.nodeName, metav1.GetOptions{})
}

// syncPod ignores errors, because it is repeated.
func (k *stubKubelet) syncPod(ctx context.Context) {
	pod, err := k.fetchPod(ctx)
	if err == nil && pod.DeletionTimestamp != nil { // A kubelet completes a graceful deletion.
		options := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &pod.UID}}
		_ = k.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)
		return
	}
	if err != nil || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.podUIDs[pod.UID] = true
	switch k.result {
	case keepRunning:
		pod.Status.Phase = corev1.PodRunning
	case rejectPod:
		pod.Status.Phase, pod.Status.Reason = corev1.PodFailed, "OutOfpods"
	default:
		state := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Message: k.result}}
		pod.Status.Phase, pod.Status.ContainerStatuses = corev1.PodSucceeded, []corev1.ContainerStatus{{Name: "recipe", State: state}}
	}
	_, _ = k.client.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{})
}

func (k *stubKubelet) setResult(result string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.result = result
}

func (k *stubKubelet) countPods() int {
	k.mu.Lock()
	defer k.mu.Unlock()
	return len(k.podUIDs)
}

func (k *stubKubelet) newStep() nodepod.Run {
	return nodepod.Run{Client: k.client, Node: k.nodeName, Title: "test", Image: extensionImage, StateDir: "/var/lib/quorate"}
}

func (k *stubKubelet) buildSteps() []upgrade.Step { return []upgrade.Step{k.newStep()} }

func (k *stubKubelet) expectNoPod(t *testing.T) {
	t.Helper()
	if _, err := k.fetchPod(t.Context()); !apierrors.IsNotFound(err) {
		t.Errorf("get pod: %v, expected NotFound", err)
	}
}

func expectError(t *testing.T, err error, class upgrade.Class, reason upgrade.Reason) {
	t.Helper()
	if !errors.Is(err, reason) || upgrade.ClassOf(err) != class {
		t.Errorf("expected class %s and reason %s, got %s: %v", class, reason, upgrade.ClassOf(err), err)
	}
}

func testRunResumesAfterCrash(t *testing.T, m *managementCluster) {
	k := startStubKubelet(t, m.Client(), "crash")
	k.setResult(successResult)
	steptest.Forward(t, steptest.World{Steps: k.buildSteps, Done: func(t *testing.T) {
		k.expectNoPod(t)
		testutil.ExpectEqual(t, "pod count", 1, k.countPods())
	}})
}

func testRunReportsFailures(t *testing.T, m *managementCluster) {
	k := startStubKubelet(t, m.Client(), "failures")
	withoutImage, withoutNode := k.newStep(), k.newStep()
	withoutImage.Image, withoutNode.Node = "", "missing"
	expectError(t, upgrade.Run(t.Context(), withoutImage), upgrade.Invalid, upgrade.ReasonBadInput)
	expectError(t, upgrade.Run(t.Context(), withoutNode), upgrade.Invalid, nodehealth.ReasonNoSuchNode)
	k.expectNoPod(t)

	// Each run replaces the pod that the previous one has left.
	for result, expected := range map[string]upgrade.Reason{
		failureResult: "DiskLow", "no result": nodepod.ReasonNodePodFailed,
		"{}": nodepod.ReasonNodePodFailed, rejectPod: nodepod.ReasonNodePodFailed,
	} {
		k.setResult(result)
		expectError(t, upgrade.Run(t.Context(), k.newStep()), upgrade.Failed, expected)
	}

	k.setResult(operatorResult)
	pipeline := upgrade.Pipeline{Steps: k.buildSteps(), Journal: new(upgrade.MemoryJournal)}
	expectError(t, pipeline.Run(t.Context()), upgrade.NeedsOperator, "KubeadmFailed")
	k.setResult(successResult)
	m.runKubectl(t, "delete", "pod", "--namespace=kube-system", "quorate-"+k.nodeName)
	testutil.NoError(t, pipeline.Run(t.Context()))
	k.expectNoPod(t)
}

func testRunWaitsForPodOfAbortedRun(t *testing.T, m *managementCluster) {
	k := startStubKubelet(t, m.Client(), "abort")
	tickUntil := func(pipeline upgrade.Pipeline, phase upgrade.Phase, reason upgrade.Reason) {
		t.Helper()
		lab.WaitUntil(t, "phase "+string(phase), func(ctx context.Context) error {
			if status := pipeline.Tick(ctx); status.Phase != phase || status.Reason != reason || k.countPods() == 0 {
				return fmt.Errorf("the status is %+v", status)
			}
			return nil
		})
	}
	first := upgrade.Pipeline{Steps: k.buildSteps(), Journal: new(upgrade.MemoryJournal)}
	second := upgrade.Pipeline{Steps: k.buildSteps(), Journal: new(upgrade.MemoryJournal)}
	tickUntil(first, upgrade.PhaseRunning, nodepod.ReasonNodePodActive)
	tickUntil(second, upgrade.PhaseRunning, nodepod.ReasonNodePodActive)
	findings := testutil.Must(eviction.CheckDrains(t.Context(), k.client, []string{k.nodeName}, eviction.DrainOptions{}))
	testutil.NoError(t, findings.Err()) // A drain waits for the pod, and does not reject it as a bare pod.
	testutil.NoError(t, first.Abort(t.Context()))
	tickUntil(first, upgrade.PhaseCleaningUp, nodepod.ReasonNodePodActive)
	testutil.ExpectEqual(t, "pod count while the first is running", 1, k.countPods())
	k.setResult(successResult)
	tickUntil(first, upgrade.PhaseFailed, upgrade.ReasonAborted)
	testutil.NoError(t, second.Run(t.Context()))
	testutil.ExpectEqual(t, "pod count", 2, k.countPods())
}

// newSequence returns a Sequence whose ListNodes returns nothing once a pod has started, as for a completed change.
func newSequence(kubelets ...*stubKubelet) nodepod.Sequence {
	template := kubelets[0].newStep()
	template.Node = ""
	return nodepod.Sequence{Template: template, ListNodes: func(context.Context) (names []string, _ error) {
		for _, k := range kubelets {
			if k.countPods() > 0 {
				return nil, nil
			}
			names = append(names, k.nodeName)
		}
		return names, nil
	}}
}

func testSequenceResumesAfterCrash(t *testing.T, m *managementCluster) {
	first, second := startStubKubelet(t, m.Client(), "sequence-1"), startStubKubelet(t, m.Client(), "sequence-2")
	first.setResult(successResult)
	second.setResult(successResult)
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step { return []upgrade.Step{newSequence(first, second)} },
		Invariant: func(t *testing.T) {
			if _, err := second.fetchPod(t.Context()); err == nil {
				first.expectNoPod(t)
			}
		},
		Done: func(t *testing.T) {
			second.expectNoPod(t)
			testutil.ExpectEqual(t, "pod counts", []int{1, 1}, []int{first.countPods(), second.countPods()})
		},
	})
}

func testSequenceStopsAtFailure(t *testing.T, m *managementCluster) {
	first, second := startStubKubelet(t, m.Client(), "stop-1"), startStubKubelet(t, m.Client(), "stop-2")
	sequence := newSequence(first, second)
	expectError(t, upgrade.Run(t.Context(), nodepod.Sequence{Template: sequence.Template}), upgrade.Invalid, upgrade.ReasonBadInput)
	first.setResult(failureResult)
	expectError(t, upgrade.Run(t.Context(), sequence), upgrade.Failed, "DiskLow")
	second.expectNoPod(t)
}

func TestSoak(t *testing.T) {
	soak.Run(t, soak.Campaign{Name: "nodepod", Schedules: 6, Setup: func(t *testing.T, _ *rand.Rand) soak.Fixture {
		server := startAPIServer(t)
		var kubelets []*stubKubelet
		for _, name := range []string{"w1", "w2", "w3"} {
			k := startStubKubelet(t, server.Client(), name)
			k.setResult(successResult)
			kubelets = append(kubelets, k)
		}
		return soak.Fixture{
			Steps:   func() []upgrade.Step { return []upgrade.Step{newSequence(kubelets[1:]...), kubelets[0].newStep()} },
			Actions: 7, Secrets: []string{server.RESTConfig().BearerToken},
			Faults: []soak.Fault{{Name: "apiserver crash", Inject: func(t *testing.T) func() {
				server.Stop()
				return func() { server.Restart(t, lab.New) }
			}}},
			CheckResult: func(t *testing.T, err error) {
				for _, k := range kubelets {
					if err != nil { // The next run replaces the pod of an aborted one.
						testutil.NoError(t, upgrade.Run(t.Context(), k.newStep()))
					} else if k.countPods() != 1 {
						t.Errorf("a successful run has started %d pods on %s, expected 1", k.countPods(), k.nodeName)
					}
					k.expectNoPod(t)
				}
			},
		}
	}})
}
