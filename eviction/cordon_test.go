package eviction_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestUncordon_RemovesCordonOfEndedRun(t *testing.T) {
	cluster := newFakeCluster(nodetest.NewNode("n", statusReady))
	drain, uncordon := eviction.Drain{Client: cluster, Node: "n"}, eviction.Uncordon{Client: cluster, Node: "n"}
	ctx, cancel := context.WithCancel(t.Context())
	interrupt := upgrade.Func("interrupt", func(ctx context.Context) error { cancel(); return ctx.Err() })
	if err := upgrade.Run(ctx, drain, interrupt, uncordon); !errors.Is(err, context.Canceled) {
		t.Fatalf("Run = %v, expected the cancellation", err)
	}
	cluster.expect(t, "QuorateDrainCompleted cordoned node quorate.io/cordoned-by")
	if err := errors.Join(upgrade.Run(t.Context(), drain), upgrade.Run(t.Context(), uncordon)); err != nil {
		t.Fatal(err)
	}
	cluster.expect(t, "node")
}

func TestUncordon_IgnoresOnlyRunsWhoseProcessHasExited(t *testing.T) {
	exited := exec.CommandContext(t.Context(), os.Args[0], "-test.list=^$")
	testutil.NoError(t, exited.Run())
	scope, hostname := syncutil.CurrentProcess().PIDScope, testutil.Must(os.Hostname())
	bootID, _, _ := strings.Cut(scope, " ")
	for name, c := range map[string]struct {
		scope     string
		pid       int
		hasExited bool
	}{
		"exited process":                      {scope, exited.Process.Pid, true},
		"earlier process with this PID":       {scope, os.Getpid(), true},
		"running process":                     {scope, os.Getppid(), false},
		"other container, PID unused here":    {bootID + " pid:[1]", exited.Process.Pid, false},
		"other container, same PID":           {bootID + " pid:[1]", os.Getpid(), false},
		"same host name instead of PID scope": {hostname, exited.Process.Pid, false},
		"malformed entry":                     {scope + "/extra", exited.Process.Pid, false},
	} {
		t.Run(name, func(t *testing.T) {
			cluster := newFakeCluster(nodetest.Modify(nodetest.NewNode("n", statusReady), func(n *corev1.Node) {
				n.Spec.Unschedulable = true
				n.Annotations = map[string]string{
					eviction.CordonAnnotation: "quorate", "quorate.io/cordon-runs": fmt.Sprintf("RUN@%s/%d/x", c.scope, c.pid),
				}
			}))
			drain, uncordon := eviction.Drain{Client: cluster, Node: "n"}, eviction.Uncordon{Client: cluster, Node: "n"}
			testutil.NoError(t, upgrade.Run(t.Context(), drain, uncordon))
			if c.hasExited && scope != "" { // Only Linux has a PID scope.
				cluster.expect(t, "node")
			} else {
				cluster.expect(t, "QuorateDrainCompleted cordoned node quorate.io/cordon-runs quorate.io/cordoned-by")
			}
		})
	}
}

// Commit 27a4e7f stored the default owner without the annotation quorate.io/cordon-runs, and set no conditions.
func TestUncordon_RemovesReleasedCordon(t *testing.T) {
	cluster := newFakeCluster(nodetest.Modify(nodetest.NewNode("n", statusReady), func(n *corev1.Node) {
		n.Spec.Unschedulable, n.Annotations = true, map[string]string{"quorate.io/cordoned-by": "quorate"}
	}))
	testutil.NoError(t, upgrade.Run(t.Context(), eviction.Uncordon{Client: cluster, Node: "n"}))
	cluster.expect(t, "node")
}

// The drain's status patch succeeds and its cordon does not, so only the conditions are left to undo.
func TestDrain_RollbackRemovesConditionsWithoutCordon(t *testing.T) {
	cluster := newReadyCluster()
	cluster.PrependReactor("patch", "nodes", func(a clienttesting.Action) (bool, runtime.Object, error) {
		return a.GetSubresource() == "", nil, errors.New("connection reset")
	})
	p := upgrade.Pipeline{Name: "drain", Steps: buildDrainSteps(cluster), Journal: new(upgrade.MemoryJournal)}
	p.Tick(t.Context())
	cluster.expect(t, "QuorateDrainStarted agent node web")
	testutil.NoError(t, p.Abort(t.Context()))
	if err := p.Run(t.Context()); !errors.Is(err, upgrade.ReasonAborted) {
		t.Errorf("Run = %v, expected an abort", err)
	}
	cluster.expect(t, "agent node web")
}
