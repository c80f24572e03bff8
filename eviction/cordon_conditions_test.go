package eviction_test

import (
	"errors"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestDrain_SucceedsIfStatusPatchesFail(t *testing.T) {
	cluster := newFakeCluster(nodetest.NewNode("n", statusReady), newPod("web", "ReplicaSet"))
	cluster.PrependReactor("patch", "nodes", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return action.GetSubresource() == "status", nil, apierrors.NewInternalError(errors.New("failed calling webhook"))
	})
	drain := eviction.Drain{Client: cluster, Node: "n", TimeLimit: time.Minute}
	testutil.NoError(t, upgrade.Run(t.Context(), drain, eviction.Uncordon{Client: cluster, Node: "n"}))
	cluster.expect(t, "node")
}

func TestDrain_IsDoneWithoutConditionIfOverdue(t *testing.T) {
	cluster := newFakeCluster(nodetest.NewNode("n", statusReady))
	drain := eviction.Drain{Client: cluster, Node: "n", Owner: "test"}
	state := upgrade.State{Now: time.Now(), Started: time.Now(), RunID: "run", Phase: upgrade.PhaseRunning}
	cordon := testutil.Must(drain.Next(t.Context(), state))
	testutil.NoError(t, cordon.Action.Run(t.Context()))
	state.Attempts = []upgrade.Attempt{{ID: cordon.Action.ID, Outcome: upgrade.OutcomeReturned}}

	for _, state.Overdue = range []bool{false, true} {
		if decision := testutil.Must(drain.Next(t.Context(), state)); decision.IsDone() != state.Overdue {
			t.Errorf("with Overdue = %t, got the decision %+v", state.Overdue, decision)
		}
	}
}
