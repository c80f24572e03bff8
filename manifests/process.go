package manifests

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/upgrade"
)

// failureLogLineCount is the number of log lines with which [ProbePod] explains an exit.
const failureLogLineCount = 3

// StopPod stops a sandbox through the container runtime. Its containers are killed if they outlast gracePeriod.
// Remove the pod's manifest first, or the kubelet starts it again. That alone is not sufficient during an outage: a
// kubelet that has not reached an apiserver since it started does not stop the pod of a removed manifest.
func StopPod(ctx context.Context, node Node, pod Pod, gracePeriod time.Duration) error {
	return useRuntime(node, func(r runtimeClient) error {
		ctx, cancel := context.WithTimeout(ctx, gracePeriod+runtimeTimeout)
		defer cancel()
		for _, c := range pod.runningContainers() {
			request := &cri.StopContainerRequest{ContainerId: c.ID, Timeout: int64(gracePeriod.Seconds())}
			if _, err := r.service.StopContainer(ctx, request); err != nil && status.Code(err) != codes.NotFound {
				return r.newUnreachableError(err)
			}
		}
		_, err := r.service.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: pod.ID})
		if err != nil && status.Code(err) != codes.NotFound {
			return r.newUnreachableError(err)
		}
		return nil
	})
}

// ProbePod returns nil if the pod of m runs on the node named nodeName, and its containers pass their probes.
// If a container has exited, the error has [ReasonCrashLoop] and ends with its log. It needs no apiserver.
func ProbePod(ctx context.Context, node Node, nodeName string, m Manifest) error {
	return useRuntime(node, func(r runtimeClient) error {
		name := m.pod.Name + "-" + nodeName
		pods, err := r.listPods(ctx, name)
		if err != nil {
			return err
		}
		pods = slices.DeleteFunc(pods, func(p Pod) bool { return p.Name != name || !p.isLive() })
		if len(pods) == 0 {
			return upgrade.Errorf(upgrade.Blocked, ReasonPodStarting, "the kubelet has not started %s", m.pod.Name)
		}
		pod := pods[len(pods)-1]
		for _, spec := range m.pod.Spec.Containers {
			if c, _ := pod.Latest(spec.Name); c.Exited {
				log, _ := LogTail(ctx, node, c, failureLogLineCount)
				return upgrade.Errorf(upgrade.Blocked, ReasonCrashLoop, "%s exited with status %d: %s", c.Name, c.ExitCode, cmp.Or(log, c.Message))
			}
		}
		if err := r.probePod(ctx, m, pod); err != nil {
			return upgrade.Errorf(upgrade.Blocked, ReasonPodStarting, "%s is not ready: %w", m.pod.Name, err)
		}
		return nil
	})
}
