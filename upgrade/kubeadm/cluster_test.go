package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestCluster_ListBatchesStartsWithCanary(t *testing.T) {
	c := Cluster{MaxUnavailable: 2, Workers: []Machine{{Name: "a"}, {Name: "b"}, {Name: "c"}, {Name: "d"}}}
	var actual [][]string
	for _, batch := range c.rolling().listBatches() {
		actual = append(actual, listNames(batch))
	}
	if diff := cmp.Diff([][]string{{"a"}, {"b", "c"}, {"d"}}, actual); diff != "" {
		t.Error(diff)
	}
}

// newValidCluster returns a Cluster that passes validation. Its client and machines cannot be used.
func newValidCluster(controlPlaneCount int) Cluster {
	c := Cluster{Client: new(kubernetes.Clientset), Options: Options{To: target, StateDir: "/state"}}
	for i := range controlPlaneCount {
		c.ControlPlanes = append(c.ControlPlanes, Machine{Name: fmt.Sprint("cp", i+1), Host: noProgramsHost{}})
	}
	return c
}

func TestCluster_SingleControlPlaneIsNotDeregistered(t *testing.T) {
	for controlPlaneCount, expectedCount := range map[int]int{1: 0, 2: 2} {
		c := newValidCluster(controlPlaneCount)
		c.TakeOut, c.PutBack, c.InstallKubelet = noopHook, noopHook, noopHook
		// With this state the step needs no cluster: a plan skips the health check, and an attempt the version check.
		state := upgrade.State{Planning: true, Attempts: []upgrade.Attempt{{ID: "earlier"}}}
		actionCount := 0
		for _, step := range c.Steps() {
			if name := step.Name(); strings.HasPrefix(name, "cp") && strings.HasSuffix(name, deregisterStepName) {
				decision, err := step.Next(t.Context(), state)
				if testutil.NoError(t, err); decision.Verdict == upgrade.VerdictDo {
					actionCount++
				}
			}
		}
		if actionCount != expectedCount {
			t.Errorf("%d of %d nodes are deregistered, expected %d", actionCount, controlPlaneCount, expectedCount)
		}
	}
}

func TestCluster_InvalidFieldSavesNothing(t *testing.T) {
	for expected, change := range map[string]func(*Cluster){
		"Cluster.ControlPlanes must not be empty":    func(c *Cluster) { *c = Cluster{} },
		"MaxUnavailable must be in [0, 500], got -1": func(c *Cluster) { c.MaxUnavailable = -1 },
		"PodSelector":   func(c *Cluster) { c.Drain.PodSelector = "==" },
		"absolute path": func(c *Cluster) { c.StateDir = "state" },
	} {
		c, journal := newValidCluster(1), new(upgrade.MemoryJournal)
		change(&c)
		err := upgrade.Pipeline{Steps: c.Steps(), Journal: journal}.Run(t.Context())
		data, _, _ := journal.Load(t.Context())
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) || len(data) > 0 {
			t.Errorf("got %v and the journal %q; expected %q and no journal", err, data, expected)
		}
	}
}

// uncheckedDeregisterStep is a deregisterStep without the health check of the control plane.
type uncheckedDeregisterStep struct{ deregisterStep }

func (u uncheckedDeregisterStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	s.Planning = true
	return u.deregisterStep.Next(ctx, s)
}

func TestDeregisterStep_NodeIsRegisteredAfterEveryOutcome(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		isRegistered := true
		c := Rolling{
			TakeOut: func(context.Context, Machine) error { isRegistered = false; return nil },
			PutBack: func(context.Context, Machine) error { isRegistered = true; return nil },
		}
		expectRegistered := func(t *testing.T) {
			if !isRegistered {
				t.Error("the node is still deregistered")
			}
		}
		register := registerStep{c, Node{Name: "cp1"}}
		deregister := uncheckedDeregisterStep{deregisterStep{c, register.node, register.Name()}}
		return steptest.World{
			Steps:  func() []upgrade.Step { return []upgrade.Step{deregister, commitPatchStep{}, register} },
			Done:   expectRegistered,
			Undone: func(t *testing.T, _ *upgrade.Left) { expectRegistered(t) },
		}
	})
}
