package manifests_test

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// lossyHost fails every third TCP dial with an unclassified error. With every second, a starting pod's probe watch
// would get each successful dial, and the observation that follows it each failed one.
type lossyHost struct {
	host.Host
	dialCount atomic.Int64
}

func (l *lossyHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if network == "tcp" && l.dialCount.Add(1)%3 == 1 {
		return nil, errors.New("dropped")
	}
	return l.Host.Dial(ctx, network, address)
}

// newSwapWithLossyProbe returns a swap to a revision that probes the kubelet's health port through a lossyHost.
func (p staticPod) newSwapWithLossyProbe() manifests.Swap {
	swap := p.newSwap(func(pod *corev1.Pod) {
		addRevisionAnnotation(pod)
		pod.Spec.Containers[0].ReadinessProbe.ProbeHandler = corev1.ProbeHandler{
			HTTPGet: &corev1.HTTPGetAction{Host: "127.0.0.1", Port: intstr.FromInt32(10248), Path: "/healthz"},
		}
	})
	swap.Node.Host = &lossyHost{Host: swap.Node.Host}
	return swap
}

// runSwapThenFail runs the swap and a step that fails, and returns the point of no return at which the rollback stopped.
func runSwapThenFail(t *testing.T, swap manifests.Swap, beforeFailure func()) string {
	t.Helper()
	err := upgrade.Run(t.Context(), swap, upgrade.Func("fail", func(context.Context) error {
		beforeFailure()
		return upgrade.Errorf(upgrade.Failed, upgrade.ReasonStepFailed, "injected failure").Unapplied()
	}))
	left, ok := errors.AsType[*upgrade.Left](err)
	if !ok || left.Step != "fail" {
		t.Fatalf("got %v, expected the injected failure", err)
	}
	return left.NoReturn
}

func testRollbackCallsGuardDespiteDroppedProbes(t *testing.T, p staticPod) {
	swap, blockedCallsLeft := p.newSwapWithLossyProbe(), 0
	swap.Pods[0].Guard = func(context.Context, upgrade.State) (upgrade.Decision, error) {
		if blockedCallsLeft == 0 {
			return upgrade.Done(""), nil
		}
		blockedCallsLeft--
		p.assertSwapped(t)
		return upgrade.Wait("NoQuorum", "another member is down"), nil
	}
	if at := runSwapThenFail(t, swap, func() { blockedCallsLeft = 4 }); at != "" {
		t.Errorf("the rollback stopped at: %s", at)
	}
	if p.assertRestored(t); blockedCallsLeft > 0 {
		t.Errorf("the pod was stopped although the guard would block %d more calls", blockedCallsLeft)
	}
}

func testNoReturnErrorBlocksRollback(t *testing.T, p staticPod) {
	swap, callCount := p.newSwapWithLossyProbe(), 0
	swap.Pods[0].NoReturn = func(context.Context, bool) (string, error) {
		if callCount++; callCount < 4 {
			return "", errors.New("request timed out")
		}
		return "its data is too new", nil
	}
	if runSwapThenFail(t, swap, func() {}) == "" {
		t.Error("the rollback did not stop")
	}
	p.assertSwapped(t)
}
