package manifests_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

func TestSwap_UndoRollsBackDependentThatHasNotServed(t *testing.T) {
	n := getSharedCluster(t).Node("w2")
	server, store := startStaticPod(t, n, "dependent-server"), startStaticPod(t, n, "dependent-store")
	swap := server.newSwap(addRevisionAnnotation)
	swap.Pods = append(swap.Pods, store.newSwap(addRevisionAnnotation).Pods...)
	swap.Pods[0].NoReturn = func(_ context.Context, served bool) (string, error) {
		if served {
			return "it has served", nil
		}
		return "", nil
	}
	swap.Pods[1].NoReturn = func(context.Context, bool) (string, error) { return "", nil }
	swap.Pods[1].Check = func(context.Context, manifests.Pod) error {
		return upgrade.Errorf(upgrade.Failed, upgrade.ReasonStepFailed, "its data is stale")
	}

	err := upgrade.Run(t.Context(), swap)
	assertFailed(t, err, upgrade.ReasonStepFailed, "its data is stale")
	if left, ok := errors.AsType[*upgrade.Left](err); ok && left.NoReturn != "" {
		t.Errorf("the rollback stopped at: %s", left.NoReturn)
	}
	server.assertRestored(t)
	store.assertRestored(t)
}
