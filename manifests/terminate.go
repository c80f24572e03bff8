package manifests

import (
	"context"
	"sync"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// Terminate sends SIGTERM to container c of the static pod that m defines, and returns when it has exited. It kills the
// process after the pod's grace period or, like [Swap], as soon as a kube-apiserver has only watches left.
// A running kubelet restarts the container, so stop the kubelet first to keep it down.
func Terminate(ctx context.Context, node Node, m Manifest, c Container) error {
	if m.data == nil {
		return upgrade.BadInput("Terminate: m is the zero Manifest; use Parse")
	}
	graceSeconds, flags := *applyDefaults(m.Pod()).Spec.TerminationGracePeriodSeconds, parseAPIServerFlags(m)
	return useRuntime(node, func(r runtimeClient) error {
		ctx, cancel := context.WithCancel(ctx)
		var signalling sync.WaitGroup
		defer func() { cancel(); signalling.Wait() }()
		signalling.Go(func() { // The call blocks until the process exits. If it fails, the process is killed at killTime.
			_, _ = r.service.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.ID, Timeout: graceSeconds})
		})
		killTime, hasDrained := time.Now().Add(time.Duration(graceSeconds)*time.Second), false
		for {
			if running, err := r.isStillRunning(ctx, c); err != nil || !running {
				return err
			}
			if !hasDrained && c.Name == apiServerContainer {
				log, _ := readLog(ctx, r.node.Host, c) // An unreadable log counts as not drained.
				if hasDrained = isDrained(flags, log); hasDrained {
					killTime = time.Now().Add(sendQueueTimeout)
				}
			}
			if time.Now().After(killTime) || hasDrained && areSendQueuesEmpty(ctx, r.node.Host, parseSecurePort(flags)) {
				_, err := r.service.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.ID})
				return err
			}
			if err := syncutil.Sleep(ctx, startPollInterval); err != nil {
				return err
			}
		}
	})
}
