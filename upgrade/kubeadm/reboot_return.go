package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	returnPollInterval = 500 * time.Millisecond
	// failedStartTimeout is how long a machine may stay up after [Reboot.Start] has failed or was interrupted.
	failedStartTimeout = time.Minute
)

// errSameBoot means that the machine responds, and has not rebooted.
var errSameBoot = errors.New("the machine still has its old boot ID")

// recordBaseline proposes to save the boot ID, and the containers of the DaemonSet pods that are Ready.
func (b nodeReboot) recordBaseline(ctx context.Context) (upgrade.Decision, error) {
	bootID, err := b.readBootID(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	containers, err := b.listDaemonSetContainers(ctx)
	memo := map[string]string{bootIDKey: bootID}
	for daemonSet, containerID := range containers {
		if containerID != "" {
			memo[daemonSet] = containerID
		}
	}
	return upgrade.Do(upgrade.Action{ID: baselineAction, Summary: "record the boot ID", Memo: memo, Repeatable: true}), err
}

// listDaemonSetContainers maps the NAMESPACE/NAME of each DaemonSet that has a pod on the node to the end of that pod's
// first container ID, or to "" if the pod is not Ready.
func (b nodeReboot) listDaemonSetContainers(ctx context.Context) (map[string]string, error) {
	const idLength = 12
	pods, _, err := kubeutil.ListPods(ctx, b.Rolling.Client, b.machine.Name)
	containers := map[string]string{}
	for _, pod := range pods {
		if !kubeutil.IsControlledBy(pod, "DaemonSet") {
			continue
		}
		key := pod.Namespace + "/" + metav1.GetControllerOf(pod).Name
		if statuses := pod.Status.ContainerStatuses; kubeutil.IsPodReady(pod) && len(statuses) > 0 {
			containers[key] = statuses[0].ContainerID[max(0, len(statuses[0].ContainerID)-idLength):]
		} else if containers[key] == "" {
			containers[key] = ""
		}
	}
	return containers, err
}

// awaitReturn is done when the node has returned and its mark is removed. It stops for the operator after TimeLimit,
// because a failure would release the lock, and another run could then stop a second node.
func (b nodeReboot) awaitReturn(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	name, start := b.machine.Name, s.ForStep(rebootStepName)
	if s.Returned(unmarkAction) {
		return upgrade.Done("%s has returned with a new boot ID", name), nil
	}
	baseline, _ := start.Attempt(baselineAction)
	err := b.checkReturned(ctx, s, baseline.Memo)
	if err == nil {
		return upgrade.Do(b.newMarkAction(unmarkAction, nil)), nil
	}
	timeout := b.TimeLimit
	if last, _ := start.Attempt(rebootAction); last.Outcome != upgrade.OutcomeReturned && errors.Is(err, errSameBoot) {
		cause := errors.New("the runner stopped during the call")
		if last.Err != nil {
			cause = last.Err
		}
		timeout, err = min(timeout, failedStartTimeout), fmt.Errorf("%w, and the hook to reboot it failed: %w", err, cause)
	}
	if s.Since(s.Started) > timeout {
		return upgrade.Decision{}, upgrade.Errorf(upgrade.NeedsOperator, ReasonNodeNotReturned,
			"%s has not returned from its reboot within %s: %s", name, timeout, err.Error()).
			WithHint("repair or reboot the machine and run again, or abort the run; the run never reboots it a second time")
	}
	return upgrade.Wait(upgrade.ReasonProgressing, "%v", kubeutil.RemoveLocalPort(err)).After(returnPollInterval), nil
}

// checkReturned returns nil if the machine has rebooted, and everything that baseline lists runs again.
func (b nodeReboot) checkReturned(ctx context.Context, s upgrade.State, baseline map[string]string) error {
	bootID, err := b.readBootID(ctx)
	switch {
	case err != nil:
		return fmt.Errorf("the machine does not respond: %w", err)
	case bootID == baseline[bootIDKey]:
		return errSameBoot
	}
	if b.isControlPlane { // This is first, because Client may have no other apiserver.
		if err := b.Rolling.checkControlPlane(ctx, s, ""); err != nil {
			return err
		}
	}
	if err := checkKubeletReporting(ctx, b.Rolling.Client, b.machine, true); err != nil {
		return err
	}
	containers, err := b.listDaemonSetContainers(ctx)
	// A pod's status can predate the reboot, so only a new container counts. A pod that was not Ready before need not be.
	maps.DeleteFunc(containers, func(daemonSet, containerID string) bool {
		return baseline[daemonSet] == "" || containerID != "" && containerID != baseline[daemonSet]
	})
	if err == nil && len(containers) > 0 {
		err = fmt.Errorf("the pods of these DaemonSets are not Ready yet: %s", strings.Join(slices.Sorted(maps.Keys(containers)), ", "))
	}
	return err
}

// checkKubeletReporting returns nil if the Node has the machine's current boot ID, and its heartbeat is not overdue.
func checkKubeletReporting(ctx context.Context, client kubernetes.Interface, m Machine, mustBeReady bool) error {
	bootID, err := readBootID(ctx, m.Host)
	if err != nil {
		return err
	}
	switch node, err := kubeutil.GetNode(ctx, client, m.Name); {
	case err != nil:
		return err
	case node == nil || node.Status.NodeInfo.BootID != bootID:
		return errors.New("the kubelet has not posted its status since the machine booted")
	case mustBeReady && kubeutil.ReadyCondition(node).Status != corev1.ConditionTrue:
		return fmt.Errorf("the node is not Ready: %s", kubeutil.ReadyCondition(node).Message)
	}
	lease, err := kubeutil.GetLease(ctx, client, m.Name)
	if err != nil {
		return err
	}
	now, err := pki.ReadClock(ctx, m.Host) // The kubelet writes renewTime by this clock.
	if err == nil && now.Sub(kubeutil.LeaseRenewTime(lease)) > kubeutil.HeartbeatTimeout(lease) {
		err = errors.New("the kubelet has not renewed its Lease yet")
	}
	return err
}
