package inplace

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/background"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

func newJournal(client kubernetes.Interface, name string) kubejournal.ConfigMap {
	owner := metav1.OwnerReference{APIVersion: "lab.test/v1", Kind: "Owner", Name: name, UID: "owner-uid"}
	return kubejournal.ConfigMap{Client: client, Namespace: "default", Name: name, Owner: owner}
}

func newRunner(t *testing.T, leaseDuration time.Duration) *background.Runner {
	runner := &background.Runner{LeaseDuration: leaseDuration}
	t.Cleanup(runner.Close)
	return runner
}

// pollUntil polls with a context that ends after each call, as that of a hook does.
func pollUntil(
	t *testing.T, r *background.Runner, journal kubejournal.ConfigMap, run func(context.Context) error, expected upgrade.Reason,
) {
	t.Helper()
	lab.WaitUntil(t, "reason "+string(expected), func(ctx context.Context) error {
		if status := r.Poll(ctx, journal, run); status.Reason != expected || status.Phase.Ended() != (status.RequeueAfter == 0) {
			return fmt.Errorf("the status is %+v", status)
		}
		return nil
	})
}

func testRunnerRunsInOneReplica(t *testing.T, m *managementCluster) {
	journal := newJournal(m.Client(), "handover")
	var isOpen atomic.Bool
	var actionCount, activeCount, callCount atomic.Int32
	run := func(ctx context.Context) error {
		defer activeCount.Add(-1)
		if callCount.Add(1); activeCount.Add(1) > 1 {
			t.Error("two replicas run at the same time")
		}
		return upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{
			upgrade.Func("count", func(context.Context) error {
				actionCount.Add(1)
				return nil
			}),
			upgrade.Gate("gate", func(context.Context) (upgrade.Findings, error) {
				if !isOpen.Load() {
					return nil, upgrade.Errorf(upgrade.Blocked, "GateClosed", "the gate is closed")
				}
				return nil, nil
			}),
		}}.Run(ctx)
	}
	// The Lease outlasts a stall of a loaded machine.
	first, second := newRunner(t, 30*time.Second), newRunner(t, 30*time.Second)
	pollUntil(t, first, journal, run, "GateClosed")
	pollUntil(t, second, journal, run, "GateClosed")
	lease := testutil.Must(m.Client().CoordinationV1().Leases("default").Get(t.Context(), journal.Name, metav1.GetOptions{}))
	testutil.ExpectEqual(t, "owners of the Lease", []metav1.OwnerReference{journal.Owner}, lease.OwnerReferences)

	first.Close()
	isOpen.Store(true)
	pollUntil(t, first, journal, run, upgrade.ReasonSucceeded) // The second replica takes over without another Poll.
	pollUntil(t, second, journal, run, upgrade.ReasonSucceeded)
	second.Close()
	testutil.ExpectEqual(t, "actions and calls of run", []int32{1, 2}, []int32{actionCount.Load(), callCount.Load()})
}

func testRunnerReportsErrors(t *testing.T, m *managementCluster) {
	runner, journal := newRunner(t, 3*time.Second), newJournal(m.Client(), "errors")
	pollUntil(t, runner, journal, nil, upgrade.ReasonBadInput)
	pollUntil(t, runner, newJournal(m.Client(), "unused"), func(context.Context) error { return nil }, upgrade.ReasonBadInput)
	pollUntil(t, runner, journal, func(context.Context) error {
		return upgrade.Errorf(upgrade.Blocked, "ClusterUnreachable", "connection refused")
	}, "ClusterUnreachable")
	failure := upgrade.Errorf(upgrade.Failed, "DiskFull", "the disk is full")
	// The step has no action: if the short Lease were lost during one, the next attempt would wait for the action's timeout.
	failingStep := upgrade.Gate("fail", func(context.Context) (upgrade.Findings, error) { return nil, failure })
	pipeline := upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{failingStep}}
	pollUntil(t, runner, journal, pipeline.Run, failure.Reason)
	status := newRunner(t, 0).Poll(t.Context(), journal, pipeline.Run)
	if status.Phase != upgrade.PhaseFailed || !errors.Is(status.Err, failure.Reason) {
		t.Errorf("Poll() of another replica = %+v, expected the failure", status)
	}

	// This account may use the journal, but not its Lease.
	const name = "without-leases"
	m.runKubectl(t, "create", "serviceaccount", name)
	m.runKubectl(t, "create", "role", name, "--verb=*", "--resource=configmaps")
	m.runKubectl(t, "create", "rolebinding", name, "--role", name, "--serviceaccount", "default:"+name)
	config := m.RESTConfig()
	config.BearerToken = m.createToken(t, "default", name)
	restricted := newJournal(kubernetes.NewForConfigOrDie(config), name)
	lab.WaitUntil(t, "the missing permission", func(ctx context.Context) error {
		status := runner.Poll(ctx, restricted, pipeline.Run)
		if status.Err == nil || upgrade.AsError(status.Err).Hint != "grant get, create and update on Leases in namespace default" {
			return fmt.Errorf("the status is %+v", status)
		}
		return nil
	})
}
