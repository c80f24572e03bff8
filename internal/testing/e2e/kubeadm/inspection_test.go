package kubeadm_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// observedHost calls onDryRun before each "kubeadm upgrade apply --dry-run", which an inspection runs once.
type observedHost struct {
	host.Host
	onDryRun func(context.Context) error
}

func (h observedHost) Run(ctx context.Context, command host.Command) ([]byte, error) {
	if strings.HasPrefix(strings.Join(command.Args, " "), "upgrade apply --dry-run") {
		if err := h.onDryRun(ctx); err != nil {
			return nil, err
		}
	}
	return h.Host.Run(ctx, command)
}

// testConcurrentInspection edits the kubelet configuration of both control-plane nodes. Each node's dry run waits until
// the other's has started, so sequential inspections would time out.
func testConcurrentInspection(t *testing.T, c *lab.Cluster) {
	const kubeletConfig = "/var/lib/kubelet/config.yaml"
	recipe := newClusterRecipe(t, c, map[string]bool{})
	started := []chan struct{}{make(chan struct{}), make(chan struct{})}
	for i, setting := range []string{"containerLogMaxFiles: 9\n", "maxPods: 99\n"} {
		n := c.Node(recipe.ControlPlanes[i].Name)
		replaceFile(t, n, kubeletConfig, n.ReadFile(t, kubeletConfig)+setting)
		signalStart := sync.OnceFunc(func() { close(started[i]) })
		recipe.ControlPlanes[i].Host = observedHost{n.Host(), func(ctx context.Context) error {
			signalStart()
			select {
			case <-started[1-i]:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}}
	}
	err := upgrade.Pipeline{Steps: recipe.Steps(), OnEvent: func(e upgrade.Event) {
		if e.Kind == upgrade.EventActing && strings.Contains(e.Step, "render") {
			t.Errorf("unexpected action before the rejection: %s", e)
		}
	}}.Run(t.Context())
	if !errors.Is(err, kubeadm.ReasonLocalEdit) {
		t.Fatalf("the run ended with %v, expected %s", err, kubeadm.ReasonLocalEdit)
	}
	expectContains(t, err.Error(), "cp1: kubelet:containerLogMaxFiles", "cp2: kubelet:maxPods")
}
