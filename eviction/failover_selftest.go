package eviction

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// leasePollInterval is how often [Fencing.SelfTest] reads the Lease of a Ready node that is reported as off.
const leasePollInterval = 500 * time.Millisecond

// SelfTest queries IsOff for every node except Self, so that a broken fencer is found before a node dies.
// It changes nothing, and so cannot test the permission to power off.
//
// A finding is critical if IsOff fails for a Ready node, or reports a node as off that keeps sending heartbeats.
// A failure for any other node is a warning, because that node's outage may include its BMC.
func (f Fencing) SelfTest(ctx context.Context, client kubernetes.Interface) (upgrade.Findings, error) {
	if f.IsOff == nil {
		return nil, upgrade.BadInput("Fencing.IsOff is required, got nil")
	}
	if err := errors.Join(f.validate(), kubeutil.ValidateClient(client)); err != nil {
		return nil, err
	}
	listCtx, cancel := context.WithTimeout(ctx, observeTimeout)
	defer cancel()
	nodes, err := client.CoreV1().Nodes().List(listCtx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	results := make([]upgrade.Findings, len(nodes.Items))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrency)
	for index := range nodes.Items {
		if node := &nodes.Items[index]; node.Name != f.Self {
			group.Go(func() (err error) {
				results[index], err = f.testNode(groupCtx, client, node)
				return err
			})
		}
	}
	if err := errors.Join(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	return slices.Concat(results...).Sorted(), nil
}

func (f Fencing) testNode(ctx context.Context, client kubernetes.Interface, node *corev1.Node) (upgrade.Findings, error) {
	machine := getMachine(node)
	proof, fencerErr := f.queryFencer(ctx, machine)
	if fencerErr == nil && !proof.Off {
		return nil, nil
	}
	isAlive := kubeutil.ReadyCondition(node).Status == corev1.ConditionTrue
	if isAlive && fencerErr == nil { // A node stays Ready for some time after it has lost power.
		var err error
		if isAlive, err = waitForHeartbeat(ctx, client, node.Name); err != nil || !isAlive {
			return nil, err
		}
		proof, fencerErr = f.queryFencer(ctx, machine) // The machine may have booted since the first query.
	}
	finding := upgrade.Finding{
		Reason: ReasonNodeAlive, Class: upgrade.NeedsOperator, Hint: "check that the fencer addresses this node's machine",
		Message: "the node sends heartbeats, but the fencer reports it as off: " + redact.String(proof.Evidence),
	}
	switch {
	case fencerErr != nil:
		finding = upgrade.FindingOf(upgrade.Warning, fencerErr)
		finding.Reason = ReasonFencerFailed
	case !isAlive || !proof.Off:
		return nil, nil
	}
	if finding.Subject = "node " + node.Name; isAlive {
		finding.Severity = upgrade.Critical
	}
	return upgrade.Findings{finding}, nil
}

// waitForHeartbeat reports whether the node renews its Lease within its heartbeat timeout.
func waitForHeartbeat(ctx context.Context, client kubernetes.Interface, nodeName string) (bool, error) {
	first, err := kubeutil.GetLease(ctx, client, nodeName)
	if err != nil || first == nil {
		return false, err
	}
	for deadline := time.Now().Add(kubeutil.HeartbeatTimeout(first)); time.Now().Before(deadline); {
		if err := syncutil.Sleep(ctx, leasePollInterval); err != nil {
			return false, err
		}
		latest, err := kubeutil.GetLease(ctx, client, nodeName)
		if err != nil || latest == nil {
			return false, err
		}
		if !kubeutil.LeaseRenewTime(latest).Equal(kubeutil.LeaseRenewTime(first)) {
			return true, nil
		}
	}
	return false, nil
}
