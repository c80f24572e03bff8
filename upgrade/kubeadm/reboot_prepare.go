package kubeadm

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// markMargin extends the deadline in [eviction.RebootAnnotation] by the time between its write and the reboot.
	markMargin = 5 * time.Minute
	// apiServerStopTimeout covers the apiserver's grace period.
	apiServerStopTimeout = 2 * time.Minute
	// restoreTimeout is how long a failed run retries to restart the kubelet of a node that does not respond.
	restoreTimeout = time.Minute
)

// prepareNode returns Done if the node may go down now.
//
// A control-plane node first stops its kubelet and its apiserver. The load balancer hooks affect only new connections.
// The apiserver's shutdown moves the open ones to other nodes, and removes it from the Service "kubernetes".
func (b nodeReboot) prepareNode(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	r, name := b.Rolling, b.machine.Name
	node, err := kubeutil.GetNode(ctx, r.Client, name)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if deadline := s.Now.Add(b.TimeLimit); node != nil && !eviction.IsRebooting(node, deadline) {
		return upgrade.Do(b.newMarkAction(markAction, deadline.Add(markMargin).UTC().Format(time.RFC3339))), nil
	}
	if !b.isControlPlane || len(r.ControlPlanes) == 1 {
		return upgrade.Done(""), nil
	}
	if err := r.checkControlPlane(ctx, s, name); err != nil {
		return upgrade.Decision{}, err
	}
	n := r.newNode(b.machine)
	pods, err := n.observeStaticPods(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	server, err := n.findRunningContainer(ctx, pods.info, apiServer)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if !server.Running && s.Returned(stopAPIServerAction) {
		return r.guardNodeStop(ctx, s, name)
	}
	return upgrade.Do(upgrade.Action{
		ID: stopAPIServerAction, Summary: "stop the kubelet and " + apiServer, Repeatable: true, Timeout: apiServerStopTimeout,
		Run: func(ctx context.Context) error {
			if err := b.controlKubelet(ctx, "stop"); err != nil || !server.Running {
				return err
			}
			if r.TakeOut == nil && !r.LeaveFirewall { // The rule expires by itself, and the reboot deletes its table.
				if rejection := n.rejectConnections(upgrade.State{}, pods.info.Address); !rejection.IsDone() {
					_ = rejection.Action.Run(ctx) // Without the rule, only a connection during the shutdown can fail.
				}
			}
			return manifests.Terminate(ctx, n.staticPods(pods.info), pods.server, server)
		},
	}), nil
}

func (b nodeReboot) controlKubelet(ctx context.Context, verb string) error {
	_, err := b.machine.Host.Run(ctx, host.Command{Path: "systemctl", Args: []string{verb, "kubelet"}})
	if host.Answered(err) {
		return upgrade.Errorf(upgrade.Failed, manifests.ReasonKubeletStuck, "%s the kubelet: %w", verb, err)
	}
	return err
}

// newMarkAction returns the action that sets [eviction.RebootAnnotation], or removes it if deadline is nil.
func (b nodeReboot) newMarkAction(id string, deadline any) upgrade.Action {
	name := b.machine.Name
	summary := "mark " + name + " as rebooting"
	if deadline == nil {
		summary = "remove the reboot mark from " + name
	}
	return upgrade.Action{ID: id, Summary: summary, Repeatable: true, Run: func(ctx context.Context) error {
		patch, err := json.Marshal(object{"metadata": object{"annotations": object{eviction.RebootAnnotation: deadline}}})
		if err != nil {
			return err
		}
		node, err := b.Rolling.Client.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
		if _, err = kubeutil.IgnoreNotFound(node, err, "node "+name); err != nil {
			return fmt.Errorf("patch annotation %s: %w", eviction.RebootAnnotation, err)
		}
		return nil
	}}
}

// restoreNode reverts [nodeReboot.prepareNode] if the run ends before the node has returned. Both changes also end by
// themselves, at the next boot and at the deadline, so it abandons them after restoreTimeout.
func (b nodeReboot) restoreNode(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.ForStep(awaitReturnStepName).Returned(unmarkAction) {
		return upgrade.Done(""), nil
	}
	isPending := func(changeID, revertID string) bool {
		_, wasChanged := s.Attempt(changeID)
		revert, wasAttempted := s.Attempt(revertID)
		return wasChanged && revert.Outcome != upgrade.OutcomeReturned && (!wasAttempted || s.Since(revert.First) < restoreTimeout)
	}
	switch {
	case isPending(stopAPIServerAction, startKubeletAction):
		return upgrade.Do(upgrade.Action{
			ID: startKubeletAction, Summary: "start the kubelet", Repeatable: true,
			Run: func(ctx context.Context) error { return b.controlKubelet(ctx, "start") },
		}), nil
	case isPending(markAction, unmarkAction):
		return upgrade.Do(b.newMarkAction(unmarkAction, nil)), nil
	}
	return upgrade.Done(""), nil
}
