// Package manifests_test swaps static pods under real kubelets.
package manifests_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/hostfault"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const manifestDir = "/etc/kubernetes/manifests/"

// staticPod is a test pod that runs pause and probes it with pause -v.
type staticPod struct {
	node                *lab.Node
	name, text          string
	originalContainerID string
}

func startStaticPod(t *testing.T, n *lab.Node, name string) staticPod {
	t.Helper()
	p := staticPod{node: n, name: name, text: fmt.Sprintf(`# A comment that a rollback must restore.
apiVersion: v1
kind: Pod
metadata: {name: %s, namespace: kube-system}
spec:
  hostNetwork: true
  containers:
  - {name: main, image: %q, readinessProbe: {exec: {command: [pause, -v]}, periodSeconds: 5, timeoutSeconds: 15}}
`, name, lab.PauseImage)}
	n.WriteFile(t, p.path(), p.text)
	lab.WaitUntil(t, name, func(context.Context) error {
		if p.originalContainerID = p.findRunningContainerID(t); p.originalContainerID == "" {
			return errors.New("the container is not running")
		}
		return nil
	})
	return p
}

func (p staticPod) path() string { return manifestDir + p.name + ".yaml" }

func (p staticPod) findRunningContainerID(t *testing.T) string {
	t.Helper()
	pods, err := manifests.ObservePods(t.Context(), manifests.Node{Host: p.node.Host()})
	if err != nil {
		t.Fatal(err)
	}
	for _, pod := range pods {
		if c, _ := pod.Latest("main"); c.Running && pod.Name == p.name+"-"+p.node.Name {
			return c.ID
		}
	}
	return ""
}

func (p staticPod) newSwap(change func(*corev1.Pod)) manifests.Swap {
	return manifests.Swap{Node: manifests.Node{Host: p.node.Host()}, BackupDir: "/var/backups", Pods: []manifests.Replacement{{
		Name: p.name, New: func(m manifests.Manifest) (manifests.Manifest, error) { return m.Edit(change) },
	}}}
}

var revisedAnnotations = map[string]string{"revision": "two"}

func addRevisionAnnotation(pod *corev1.Pod) { pod.Annotations = revisedAnnotations }

func setMissingCommand(pod *corev1.Pod) { pod.Spec.Containers[0].Command = []string{"no-such-program"} }

func (p staticPod) assertSwapped(t *testing.T) {
	t.Helper()
	text := p.node.ReadFile(t, p.path())
	if id := p.findRunningContainerID(t); id == "" || id == p.originalContainerID || !strings.Contains(text, "revision: two") ||
		strings.Contains(text, "quorate") {
		t.Errorf("expected a new container and the target manifest, got container %q (was %q) and:\n%s", id, p.originalContainerID, text)
	}
}

func (p staticPod) assertRestored(t *testing.T) {
	t.Helper()
	if text := p.node.ReadFile(t, p.path()); p.findRunningContainerID(t) == "" || text != p.text {
		t.Errorf("expected a running container and the original manifest, got container %q and:\n%s", p.findRunningContainerID(t), text)
	}
}

func (p staticPod) newStepFixture() steptest.World {
	return steptest.World{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{manifests.Pull{Node: manifests.Node{Host: p.node.Host()}, Images: []string{lab.PauseImage}},
				p.newSwap(addRevisionAnnotation)}
		},
		Invariant: func(t *testing.T) {
			if _, err := manifests.Parse([]byte(p.node.ReadFile(t, p.path()))); err != nil {
				t.Error(err)
			}
		},
		Done:   p.assertSwapped,
		Undone: func(t *testing.T, _ *upgrade.Left) { p.assertRestored(t) },
	}
}

func assertFailed(t *testing.T, err error, reason upgrade.Reason, expectedText string) {
	t.Helper()
	if upgrade.ClassOf(err) != upgrade.Failed || !errors.Is(err, reason) || !strings.Contains(err.Error(), expectedText) {
		t.Errorf("got %v, expected a Failed error with reason %s that contains %q", err, reason, expectedText)
	}
}

// runSwap runs swap, and calls onFirstWait, if set, once the first manifest has been written.
func runSwap(t *testing.T, swap manifests.Swap, onFirstWait func()) error {
	t.Helper()
	return upgrade.Pipeline{Steps: []upgrade.Step{swap}, OnEvent: func(e upgrade.Event) {
		if t.Log(e); e.Kind == upgrade.EventWaiting && onFirstWait != nil {
			onFirstWait()
			onFirstWait = nil
		}
	}}.Run(t.Context())
}

func TestSwap(t *testing.T) {
	c := getSharedCluster(t)
	n, worker := c.Node("cp1"), c.Node("w1")
	runPodTest := func(t *testing.T, name string, n *lab.Node, test func(*testing.T, staticPod)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, startStaticPod(t, n, strings.ToLower(strings.ReplaceAll(name, " ", "-"))))
		})
	}
	t.Run("with an apiserver", func(t *testing.T) {
		runPodTest(t, "resumes after crashes", n, func(t *testing.T, p staticPod) { steptest.Forward(t, p.newStepFixture()) })
		runPodTest(t, "a crash loop fails early", n, func(t *testing.T, p staticPod) {
			assertFailed(t, runSwap(t, p.newSwap(setMissingCommand), nil), manifests.ReasonCrashLoop, "no-such-program")
			p.assertRestored(t)
		})
		runPodTest(t, "rollback survives connection loss", n, func(t *testing.T, p staticPod) {
			connection, swap := new(hostfault.FlakyConnection), p.newSwap(setMissingCommand)
			swap.Node.Host = connection.Wrap(swap.Node.Host)
			assertFailed(t, connection.Run(t, swap), manifests.ReasonCrashLoop, "no-such-program")
			p.assertRestored(t)
		})
		runPodTest(t, "a dropped probe skips no guard", n, testRollbackCallsGuardDespiteDroppedProbes)
		runPodTest(t, "a NoReturn error blocks rollback", n, testNoReturnErrorBlocksRollback)
		runPodTest(t, "a pod that never becomes healthy", n, func(t *testing.T, p staticPod) {
			swap := p.newSwap(func(pod *corev1.Pod) { pod.Spec.Containers[0].ReadinessProbe.Exec.Command = []string{"no-such-probe"} })
			swap.StartTimeout = 25 * time.Second
			pipeline := upgrade.Pipeline{Steps: []upgrade.Step{swap}, Journal: new(upgrade.MemoryJournal)}
			for pipeline.Tick(t.Context()).Phase == upgrade.PhaseRunning {
				time.Sleep(500 * time.Millisecond)
			}
			pipeline.Steps = []upgrade.Step{p.newSwap(addRevisionAnnotation)} // The rollback gets the default StartTimeout.
			assertFailed(t, pipeline.Run(t.Context()), manifests.ReasonPodStarting, "not healthy within 25s")
			p.assertRestored(t)
		})
		runPodTest(t, "a concurrent edit is kept", n, func(t *testing.T, p staticPod) {
			externalEdit := p.text + "  priority: 7\n"
			assertFailed(t, runSwap(t, p.newSwap(addRevisionAnnotation), func() { n.WriteFile(t, p.path(), externalEdit) }),
				host.ReasonFileChanged, p.path())
			if text := n.ReadFile(t, p.path()); text != externalEdit {
				t.Errorf("the external edit was overwritten with:\n%s", text)
			}
		})
		runPodTest(t, "a running interim revision is stopped too", n, func(t *testing.T, p staticPod) {
			pipeline := upgrade.Pipeline{Steps: []upgrade.Step{p.newSwap(addRevisionAnnotation)}, Journal: new(upgrade.MemoryJournal)}
			for pipeline.Tick(t.Context()).Message != "stop "+p.name {
				time.Sleep(50 * time.Millisecond)
			}
			old := p.originalContainerID
			lab.WaitUntil(t, "the abandoned pod", func(context.Context) error {
				if p.originalContainerID = p.findRunningContainerID(t); p.originalContainerID == "" || p.originalContainerID == old {
					return errors.New("the interim revision has not started")
				}
				return nil
			})
			if err := pipeline.Run(t.Context()); err != nil {
				t.Fatal(err)
			}
			p.assertSwapped(t)
		})
		runPodTest(t, "mirror pods", n, func(t *testing.T, p staticPod) { testMirror(t, c, p) })

		t.Run("a stuck kubelet", func(t *testing.T) {
			t.Parallel()
			p := startStaticPod(t, worker, "stuck")
			swap := p.newSwap(addRevisionAnnotation)
			swap.Node.KubeletPatience = 3 * time.Second
			worker.Pause(t, "kubelet")
			assertFailed(t, runSwap(t, swap, nil), manifests.ReasonKubeletStuck, "did not stop stuck")
			p.assertRestored(t)

			restarts := 0
			swap.Node.KubeletPatience = 20 * time.Second
			swap.Node.RestartKubelet = func(context.Context) error { restarts++; worker.Restart(t, "kubelet"); return nil }
			if err := runSwap(t, swap, nil); err != nil || restarts == 0 {
				t.Fatalf("got %v after %d restarts", err, restarts)
			}
			p.assertSwapped(t)
		})
	})

	t.Run("without an apiserver", func(t *testing.T) {
		n.PowerOff(t)
		t.Cleanup(func() { n.PowerOn(t) })
		ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
		defer cancel()
		_, err := manifests.WaitHashChange(ctx, manifests.Mirror{Client: c.Client().CoreV1(), Pod: "etcd", Node: "cp1"}, "old")
		if !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "cannot get the mirror pod") {
			t.Errorf("got %v without an apiserver, expected a timeout that names the failed request", err)
		}
		runPodTest(t, "crashes in rollback", worker, func(t *testing.T, p staticPod) { steptest.Rollback(t, p.newStepFixture()) })
	})
}

func testMirror(t *testing.T, c *lab.Cluster, p staticPod) {
	mirror := manifests.Mirror{Client: c.Client().CoreV1(), Pod: p.name, Node: p.node.Name}
	if err := upgrade.Run(t.Context(), manifests.WaitMirror{Mirror: mirror,
		Revision: manifests.Revision{Image: lab.PauseImage}}); err != nil {
		t.Fatal(err)
	}
	old, err := manifests.MirrorHash(t.Context(), mirror)
	if err != nil {
		t.Fatal(err)
	}

	// A status update is not a new revision, and the old pod's readiness must not count.
	c.Kubectl(t, "-n=kube-system", "patch", "pod", p.name+"-cp1", "--subresource=status", "-p", `{"status":{"message":"changed"}}`)
	for _, expected := range []manifests.Revision{{ExcludedHash: old}, {Annotations: revisedAnnotations}, {Image: "other"}} {
		status := upgrade.Pipeline{Steps: []upgrade.Step{manifests.WaitMirror{Mirror: mirror, Revision: expected}},
			Journal: new(upgrade.MemoryJournal)}.Tick(t.Context())
		if status.Reason != manifests.ReasonMirrorPending || !strings.Contains(status.Message, old) {
			t.Errorf("waiting for %+v gave %+v", expected, status)
		}
	}

	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{p.newSwap(addRevisionAnnotation),
				manifests.WaitMirror{Mirror: mirror, Revision: manifests.Revision{ExcludedHash: old, Annotations: revisedAnnotations}}}
		},
		Done: p.assertSwapped,
	})
	if hash, err := manifests.WaitHashChange(t.Context(), mirror, old); err != nil || hash == old || len(hash) != 32 {
		t.Errorf("the hash went from %s to %s: %v", old, hash, err)
	}
}
