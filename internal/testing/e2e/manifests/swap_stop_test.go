package manifests_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// metricsOnlySwap is a swap whose fixed delay never elapses, so that only the kubelet's metrics end its wait.
// It prevents the two cases in which a swap ignores them: a renewed interim revision, and a stop without a baseline.
type metricsOnlySwap struct{ manifests.Swap }

func (w metricsOnlySwap) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	s.Attempts = slices.Clone(s.Attempts)
	for index, attempt := range s.Attempts {
		if strings.HasPrefix(attempt.ID, "gone ") || strings.HasPrefix(attempt.ID, "stop ") {
			s.Attempts[index].Started = s.Now
		}
	}
	d, err := w.Swap.Next(ctx, s)
	if err == nil && strings.HasPrefix(d.Action.ID, "stop ") && d.Action.Memo["volumesUnmounted"] == "" {
		return upgrade.Wait("NoBaseline", "the kubelet's metrics were not read"), nil
	}
	return d, err
}

func TestSwap_ObservesKubeletCleanup(t *testing.T) {
	n := getSharedCluster(t).Node("cp1")
	node := manifests.Node{Host: n.Host()}
	var written time.Time
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	err := upgrade.Pipeline{
		Steps: []upgrade.Step{metricsOnlySwap{manifests.Swap{Node: node, BackupDir: "/var/backups", Pods: []manifests.Replacement{
			{Name: scheduler, New: manifests.Use(editManifest(t, n, scheduler, addRevisionAnnotation).Bytes())},
		}}}},
		OnEvent: func(e upgrade.Event) {
			if strings.HasPrefix(e.Message, "start "+scheduler) {
				written = time.Now()
			}
		},
	}.Run(ctx)
	if err != nil {
		t.Fatal(err)
	}
	pods, err := manifests.ObservePods(ctx, node)
	if err != nil {
		t.Fatal(err)
	}
	const kubeletBackOff = 10 * time.Second
	if !slices.ContainsFunc(pods, func(pod manifests.Pod) bool {
		c, _ := pod.Latest(scheduler)
		return c.Running && c.Started.After(written) && c.Started.Sub(written) < kubeletBackOff
	}) {
		t.Errorf("no scheduler started within %s of %s: %+v", kubeletBackOff, written, pods)
	}
}

func TestSwap_StopsIndependentPodsConcurrently(t *testing.T) {
	n := getSharedCluster(t).Node("w2")
	first, second := startStaticPod(t, n, "independent-first"), startStaticPod(t, n, "independent-second")
	swap := first.newSwap(addRevisionAnnotation)
	swap.Independent, swap.Pods = true, append(swap.Pods, second.newSwap(addRevisionAnnotation).Pods...)
	paused := true
	n.Pause(t, "kubelet") // The first pod cannot terminate before the second one's stop begins.
	err := upgrade.Pipeline{Steps: []upgrade.Step{swap}, OnEvent: func(e upgrade.Event) {
		if e.Kind == upgrade.EventWaiting && paused {
			if text := n.ReadFile(t, second.path()); !strings.Contains(text, "quorate.io/interim") {
				t.Errorf("the swap waits before it has stopped %s: %s", second.name, e.Message)
			}
			paused = false
			n.Resume(t, "kubelet")
		}
	}}.Run(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	first.assertSwapped(t)
	second.assertSwapped(t)
}
