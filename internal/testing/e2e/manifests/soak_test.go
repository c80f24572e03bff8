package manifests_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

const podSecret = "correct-horse-battery"

func TestSoak(t *testing.T) {
	c := getSharedCluster(t)
	idleNodes := make(chan *lab.Node, len(c.Workers()))
	for _, n := range c.Workers() {
		idleNodes <- n
	}
	soak.Run(t, soak.Campaign{Name: "swap", Schedules: 24, DefaultSchedules: 2, Parallel: cap(idleNodes),
		Setup: func(t *testing.T, r *rand.Rand) soak.Fixture {
			n := <-idleNodes
			t.Cleanup(func() { idleNodes <- n })
			return newSwapFixture(t, c, n, r)
		}})
}

// swapFixture is one or two pods whose command lines contain their names and revisions.
type swapFixture struct {
	node              *lab.Node
	names             []string
	originalManifests map[string]string
	// targetCrashes means that the last pod's new revision cannot start.
	targetCrashes bool
	// guardOpensAt is when the last pod's guard begins to return Done.
	guardOpensAt time.Time
	// edited means that another writer has labelled the first pod, and editedDuringSwap that this followed the first stop.
	stopAttempted, edited, editedDuringSwap bool
	// rebooted and newRunStarted allow a process to start after the run has ended.
	rebooted, newRunStarted bool
	// kubeletRestarted allows two processes: a restarted kubelet starts the current manifest before it kills the old pod.
	kubeletRestarted bool
}

func formatManifest(name, program, revision string) string {
	return fmt.Sprintf(`# Revision %[3]s.
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, namespace: kube-system, annotations: {revision: %[3]s}}
spec:
  hostNetwork: true
  containers:
  - name: main
    image: %[4]q
    command: [%[2]s, %[1]s, %[3]s, --password=%[5]s]
    readinessProbe: {exec: {command: [pause, -v]}, periodSeconds: 2, timeoutSeconds: 15}
`, name, program, revision, lab.PauseImage, podSecret)
}

func newSwapFixture(t *testing.T, c *lab.Cluster, n *lab.Node, r *rand.Rand) soak.Fixture {
	w := &swapFixture{node: n, originalManifests: map[string]string{}, targetCrashes: r.IntN(5) == 0}
	node := manifests.Node{Host: n.Host(), RestartKubelet: func(context.Context) error {
		return n.Command(t.Context(),
			"systemctl", "restart", "kubelet").Run()
	}}
	id := fmt.Sprintf("soak-%08x", r.Uint32())
	swap := manifests.Swap{Node: node, BackupDir: "/var/" + id}
	for i := range 1 + r.IntN(2) {
		name := fmt.Sprint(id, "-", i)
		w.names, w.originalManifests[name] = append(w.names, name), formatManifest(name, "pause", "one")
		swap.Pods = append(swap.Pods, manifests.Replacement{Name: name, New: manifests.Use([]byte(formatManifest(name, "pause", "two")))})
		n.WriteFile(t, manifestDir+name+".yaml", w.originalManifests[name])
	}
	// A failed removal is harmless, because the next fixture uses other names.
	t.Cleanup(func() { _ = n.Command(context.Background(), "sh", "-c", "rm "+manifestDir+id+"-*").Run() })
	for _, name := range w.names {
		w.waitForRevision(t, name, "one")
	}

	last := &swap.Pods[len(swap.Pods)-1]
	if w.targetCrashes {
		last.New = manifests.Use([]byte(formatManifest(last.Name, "no-such-program", "two")))
	}
	w.guardOpensAt = time.Now().Add(time.Duration(r.IntN(3)) * time.Second)
	last.Guard = func(context.Context, upgrade.State) (upgrade.Decision, error) {
		if time.Now().Before(w.guardOpensAt) {
			return upgrade.Wait("NotYet", "the guard is closed"), nil
		}
		return upgrade.Done(""), nil
	}
	mirror := manifests.WaitMirror{Mirror: manifests.Mirror{Client: c.Client().CoreV1(), Pod: last.Name, Node: n.Name},
		Revision: manifests.Revision{Annotations: revisedAnnotations}}
	mirror.EvenIfUnready = w.targetCrashes // The swap itself must detect the crash.
	fixture := soak.Fixture{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{manifests.Pull{Node: node, Images: []string{lab.PauseImage}}, swap, mirror}
		},
		Actions: 1 + 2*len(w.names), Faults: w.buildFaults(t, swap.BackupDir, r), Secrets: []string{podSecret}, MayFail: w.targetCrashes,
		BeforeAction: func(t *testing.T, _ string, a upgrade.Action) {
			stops := strings.HasPrefix(a.ID, "stop ")
			if w.stopAttempted = w.stopAttempted || stops; stops && time.Now().Before(w.guardOpensAt) {
				t.Errorf("%s, while a guard is closed", a.Summary)
			}
		},
		Invariant: w.checkInvariant, CheckResult: w.checkResult,
	}
	if !w.targetCrashes {
		fixture.PrepareNewRun = func(*testing.T) { w.newRunStarted = true }
	}
	return fixture
}

func (w *swapFixture) buildFaults(t *testing.T, backups string, r *rand.Rand) []soak.Fault {
	n := w.node
	faults := []soak.Fault{
		{Name: "frozen kubelet", MaxDuration: 8 * time.Second, Inject: func(t *testing.T) func() {
			n.Pause(t, "kubelet")
			return func() { w.kubeletRestarted = true; n.Restart(t, "kubelet") }
		}},
		{Name: "stopped runtime", MaxDuration: 4 * time.Second, Inject: func(t *testing.T) func() {
			n.Stop(t, "containerd")
			return func() { n.Start(t, "containerd") }
		}},
		{Name: "partition", MaxDuration: 5 * time.Second, Inject: func(t *testing.T) func() {
			n.Partition(t)
			return func() { n.EndPartition(t) }
		}},
		{Name: "edited manifest", Inject: func(t *testing.T) func() {
			pod := w.readManifest(t, w.names[0])
			pod.Labels, w.edited, w.editedDuringSwap = map[string]string{"edited": "externally"}, true, w.stopAttempted
			text, err := yaml.Marshal(pod)
			if err != nil {
				t.Fatal(err)
			}
			n.WriteFile(t, manifestDir+pod.Name+".yaml", string(text))
			return func() {}
		}},
	}
	if r.IntN(2) == 0 { // A tmpfs would not survive a power-off.
		return append(faults, soak.Fault{Name: "node loss", Inject: func(t *testing.T) func() {
			n.PowerOff(t)
			w.rebooted = true
			return func() { n.PowerOn(t) }
		}})
	}
	n.Run(t, "sh", "-c", `mkdir "$0" && mount -t tmpfs -o size=256k tmpfs "$0"`, backups)
	return append(faults, soak.Fault{Name: "full disk", Inject: func(t *testing.T) func() {
		filler := path.Join(backups, "filler")
		n.Run(t, "sh", "-c", `! cat /dev/zero >"$0"`, filler)
		return func() { n.Run(t, "rm", filler) }
	}})
}

// readManifest fails the test unless the pod's file exists and is complete.
func (w *swapFixture) readManifest(t *testing.T, name string) (pod corev1.Pod) {
	t.Helper()
	text := w.node.ReadFile(t, manifestDir+name+".yaml")
	if err := yaml.UnmarshalStrict([]byte(text), &pod); err != nil || pod.Name != name || len(pod.Spec.Containers) != 1 {
		t.Fatalf("the manifest of %s is corrupt: %v\n%s", name, err, text)
	}
	return pod
}

// listRunningRevisions returns the revision of each of the pod's processes, from the node's process table.
func (w *swapFixture) listRunningRevisions(t *testing.T, name string) (revisions []string) {
	t.Helper()
	for line := range strings.Lines(w.node.Run(t, "ps", "-eo", "args")) {
		if args := strings.Fields(line); len(args) > 2 && args[0] == "pause" && args[1] == name {
			revisions = append(revisions, args[2])
		}
	}
	return revisions
}

func (w *swapFixture) waitForRevision(t *testing.T, name, revision string) {
	t.Helper()
	lab.WaitUntil(t, name, func(context.Context) error {
		if diff := cmp.Diff([]string{revision}, w.listRunningRevisions(t, name)); diff != "" {
			return errors.New(diff)
		}
		return nil
	})
}

func (w *swapFixture) checkInvariant(t *testing.T) {
	if !w.node.IsOn() {
		return
	}
	for i, name := range w.names {
		if pod := w.readManifest(t, name); i == 0 && w.editedDuringSwap && !w.newRunStarted && pod.Labels["edited"] == "" {
			t.Errorf("the external edit of %s was overwritten", name)
		}
		if running := w.listRunningRevisions(t, name); len(running) > 1 &&
			(!w.kubeletRestarted || len(slices.Compact(slices.Clone(running))) > 1) {
			t.Errorf("%s has two live copies: %v", name, running)
		}
	}
}

func (w *swapFixture) checkResult(t *testing.T, err error) {
	w.checkInvariant(t)
	if w.targetCrashes && err == nil {
		t.Error("a pod that cannot start was reported as healthy")
	}
	for i, name := range w.names {
		text, expected := w.node.ReadFile(t, manifestDir+name+".yaml"), "one"
		switch {
		case i == 0 && w.edited, w.newRunStarted && err != nil:
			continue // The manifest was not written by this swap.
		case err == nil:
			expected = "two"
		}
		if diff := cmp.Diff(formatManifest(name, "pause", expected), text); diff != "" {
			t.Errorf("the run ended with %v, and left in the manifest of %s (-expected +got):\n%s", err, name, diff)
			continue
		}
		if running := w.listRunningRevisions(t, name); !w.rebooted && !w.newRunStarted && !cmp.Equal(running, []string{expected}) {
			t.Errorf("the run ended before %s ran revision %s: %v", name, expected, running)
		}
		w.waitForRevision(t, name, expected)
	}
}
