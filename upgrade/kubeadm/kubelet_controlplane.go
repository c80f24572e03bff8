package kubeadm

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// configHashAnnotation holds the kubelet's hash of a static pod's manifest.
const configHashAnnotation = "kubernetes.io/config.hash"

// newControlPlaneKubeletSteps returns the steps that replace the kubelet of a control-plane node. They have the same
// guards as a swap, because a kubelet of another minor version can restart the static pods.
func (c Cluster) newControlPlaneKubeletSteps(m Machine) []upgrade.Step {
	n, batch := c.newNode(m), []Machine{m}
	register := registerStep{c.rolling(), n}
	deregister := deregisterStep{c.rolling(), n, addPrefix(c.hopPrefix(), register.Name())}
	deferredDeregister := c.newDeferredCleaner("", deregister, c.resolveIfOutdated(m, deregister))
	install := c.newInstallStep(m, func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		return c.rolling().guardNodeStop(ctx, s, m.Name)
	})
	return slices.Concat(c.newAdmissionSteps(batch), []upgrade.Step{
		c.newDrainStep(m, len(batch)),
		deferredDeregister,
		install,
		c.newWaitReadyStep(m, len(batch), install),
		c.newFollowUpStep(m, install, waitStaticPodsStep{c, n}),
		c.newFollowUpStep(m, deferredDeregister, register),
		c.newUncordonStep(m),
	}, c.newGateSteps(batch))
}

// waitStaticPodsStep waits until each static pod runs with the new kubelet's hash, and the control plane is healthy.
// A health check alone could pass on the old pods, which the kubelet would then restart while the next node is down.
type waitStaticPodsStep struct {
	cluster Cluster
	node    Node
}

func (w waitStaticPodsStep) Name() string { return w.node.formatStepName(waitStaticPodsStepName) }

func (w waitStaticPodsStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return w.node.withPlan(ctx, s, func(plan nodePlan) (upgrade.Decision, error) { return w.decide(ctx, s, plan.Node) })
}

func (w waitStaticPodsStep) decide(ctx context.Context, s upgrade.State, info nodeInfo) (upgrade.Decision, error) {
	n := w.node
	var desired corev1.PodList
	request := w.cluster.Client.CoreV1().RESTClient().Get().Resource("nodes").Name(n.Name).SubResource("proxy").Suffix("pods")
	if err := request.Do(ctx).Into(&desired); err != nil {
		return upgrade.Decision{}, fmt.Errorf("read the kubelet's /pods: %w", err)
	}
	sandboxes, err := manifests.ObservePods(ctx, n.staticPods(info))
	if err != nil {
		return upgrade.Decision{}, err
	}
	dir, err := manifests.ObserveDir(ctx, n.staticPods(info))
	if err != nil {
		return upgrade.Decision{}, err
	}
	for _, component := range []string{etcd, apiServer, controllerManager, scheduler} {
		if _, err := dir.Find(component); err != nil && component == etcd {
			continue // etcd is external.
		}
		if !runsDesiredPod(component, component+"-"+n.Name, desired.Items, sandboxes) {
			return upgrade.Wait(manifests.ReasonPodStarting, "%s is not running under the new kubelet yet", component), nil
		}
	}
	if err := w.cluster.rolling().checkControlPlane(ctx, s, ""); err != nil {
		return upgrade.Decision{}, err
	}
	return upgrade.Done("the control plane is healthy"), nil
}

// runsDesiredPod reports whether the container runs in exactly one sandbox of the pod, and that has the desired hash.
func runsDesiredPod(containerName, podName string, desired []corev1.Pod, sandboxes []manifests.Pod) bool {
	var runningHashes []string
	for _, sandbox := range sandboxes {
		if container, _ := sandbox.Latest(containerName); container.Running && sandbox.Name == podName {
			runningHashes = append(runningHashes, sandbox.Hash)
		}
	}
	return len(runningHashes) == 1 && slices.ContainsFunc(desired, func(pod corev1.Pod) bool {
		return pod.Name == podName && pod.Annotations[configHashAnnotation] == runningHashes[0]
	})
}
