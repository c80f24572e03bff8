package kubeadm

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// selectControllers returns the controllers that [Swap] replaces: those whose
// manifests change, and those that must restart to load a renewed kubeconfig.
func (n Node) selectControllers(ctx context.Context, s upgrade.State, plan nodePlan) ([]manifests.Replacement, error) {
	var pods []manifests.Replacement
	for _, pod := range []string{controllerManager, scheduler} {
		if _, changes := plan.Changes[pod]; changes {
			pods = append(pods, n.newComponentReplacement(ctx, s, plan, pod))
		} else if restart, err := n.needsRestart(ctx, s, plan, pod); err != nil {
			return nil, err
		} else if restart {
			pods = append(pods, manifests.Replacement{Name: pod, Restart: true})
		}
	}
	return pods, nil
}

// needsRestart reports whether this run renews the kubeconfig of pod, or it has been
// renewed since the process started, for example by a run that was rolled back.
func (n Node) needsRestart(ctx context.Context, s upgrade.State, plan nodePlan, pod string) (bool, error) {
	// The memo of the swap's backup action has a key for each selected pod. Once it exists, the selection must not change.
	for _, attempt := range s.Attempts {
		if attempt.Memo[controllerManager] != "" || attempt.Memo[scheduler] != "" {
			return attempt.Memo[pod] != "", nil
		}
	}
	if plan.renewsCertificates() {
		if hasKey, err := pki.HasCAKey(ctx, n.host(), path.Join(plan.CertificatesDir, pki.ClusterCA)); hasKey || err != nil {
			return hasKey, err
		}
	}
	kubeconfig, err := n.host().Stat(ctx, path.Join(path.Dir(adminKubeconfigPath), strings.TrimPrefix(pod, "kube-")+".conf"))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	sandboxes, err := manifests.ObservePods(ctx, n.staticPods(plan.Node))
	return slices.ContainsFunc(sandboxes, func(sandbox manifests.Pod) bool {
		container, _ := sandbox.Latest(pod)
		return sandbox.Name == pod+"-"+plan.Node.Name && container.Running && container.Started.Before(kubeconfig.ModTime)
	}), err
}
