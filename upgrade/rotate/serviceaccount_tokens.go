package rotate

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const (
	// tokenReloadPeriod is how long Kubernetes' client libraries cache the content of a token file.
	tokenReloadPeriod = time.Minute
	// staleTokensMetric counts the requests with a pod's token that the kubelet replaced more than ten minutes ago.
	staleTokensMetric = "serviceaccount_stale_tokens_total"
	projectedDir      = "/volumes/kubernetes.io~projected/"
)

// newTokenFilesStep returns the step that waits until the kubelets have replaced every token file, and records that time.
func (r Rotation) newTokenFilesStep() upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: tokenFilesStepName, ObserveTimeout: convergeTimeout, AfterChange: true,
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			if s.Planning || s.Returned(recordTimeAction) {
				return upgrade.Done("no token file has the retired key"), nil
			}
			if pods, err := r.listPodsWithRetiredTokens(ctx); err != nil || len(pods) > 0 {
				return upgrade.Wait(ReasonCredentialInUse, "these pods still have a token of the retired key: %s",
					kubeutil.JoinNames(pods, maxListedNames)), err
			}
			return upgrade.Do(upgrade.Action{ID: recordTimeAction, Summary: "record the time", Repeatable: true}), nil
		},
	})
}

// newTokenReloadStep returns the step that waits until tokenReloadPeriod has passed since the files were replaced.
func (r Rotation) newTokenReloadStep() upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: tokenReloadStepName, ObserveTimeout: convergeTimeout, Timeout: convergeTimeout,
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			recorded, _ := s.ForStep(tokenFilesStepName).Attempt(recordTimeAction)
			if remaining := tokenReloadPeriod - s.Now.Sub(recorded.Started); remaining > 0 || s.Planning {
				return upgrade.Wait(upgrade.ReasonProgressing, "clients cache a token file for %s", tokenReloadPeriod).
					After(max(remaining, 0)), nil
			}
			secrets, err := r.listRetiredSecrets(ctx)
			if names := secrets.listInUse(); len(names) > 0 {
				return upgrade.Done("warning: replace these token Secrets before the retired key is dropped: %s",
					kubeutil.JoinNames(names, maxListedNames)), nil
			}
			return upgrade.Done("the clients' caches have expired"), err
		},
	})
}

// newTokenProofSteps returns the steps that fail if anything in the cluster depends on the retired key.
func (r Rotation) newTokenProofSteps() []upgrade.Step {
	verify := newVerifyStep(verifyTokensStepName, func(ctx context.Context) error {
		pods, podsErr := r.listPodsWithRetiredTokens(ctx)
		secrets, err := r.listRetiredSecrets(ctx)
		switch names := secrets.listInUse(); {
		case podsErr != nil || err != nil:
			return errors.Join(podsErr, err)
		case len(pods) > 0:
			return upgrade.Errorf(upgrade.Failed, ReasonCredentialInUse, "these pods have a token of the retired key: %s",
				kubeutil.JoinNames(pods, maxListedNames)).WithHint("restart their kubelets or delete the pods, then run again")
		case len(names) > 0:
			return upgrade.Errorf(upgrade.Failed, ReasonCredentialInUse, "these token Secrets have the retired key: %s",
				kubeutil.JoinNames(names, maxListedNames)).
				WithHint("give each holder a new Secret and delete the old one, or remove data.token to have it signed again")
		}
		return nil
	})
	return []upgrade.Step{verify, r.newStaleTokensStep()}
}

// listPodsWithRetiredTokens reads every projected token on every node.
func (r Rotation) listPodsWithRetiredTokens(ctx context.Context) (names []string, err error) {
	keys, keysErr := r.loadSigningKeys(ctx)
	client, err := r.Connect(ctx)
	if err := errors.Join(keysErr, err); err != nil {
		return nil, err
	}
	var mu sync.Mutex
	err = forEachMachine(r.listMachines(), func(m kubeadm.Machine) error {
		pods, _, err := kubeutil.ListPods(ctx, client, m.Name)
		if err != nil {
			return err
		}
		mounts, err := listProjectedMounts(ctx, m.Host)
		for _, pod := range pods {
			var ids []string
			if err == nil && !kubeutil.IsPodTerminated(pod) {
				ids, err = readTokenKeyIDs(ctx, m.Host, pod, mounts)
			}
			if slices.Contains(ids, keys.retired.id) {
				mu.Lock()
				names = append(names, kubeutil.ObjectKey(pod))
				mu.Unlock()
			}
		}
		return err
	})
	return names, err
}

// listProjectedMounts returns the directory of each mounted projected volume, by "POD-UID/VOLUME".
// The mount table shows it whatever the kubelet's --root-dir is.
func listProjectedMounts(ctx context.Context, h host.Host) (map[string]string, error) {
	table, err := h.Run(ctx, host.Command{Path: "cat", Args: []string{"/proc/mounts"}})
	mounts := map[string]string{}
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		directory, _ := strconv.Unquote(`"` + fields[1] + `"`) // The table has octal escapes.
		if podDirectory, volume, isProjected := strings.Cut(directory, projectedDir); isProjected {
			mounts[path.Base(podDirectory)+"/"+volume] = directory
		}
	}
	return mounts, err
}

// readTokenKeyIDs returns the key ID of each of the pod's projected tokens. A missing token is an error while the pod runs.
func readTokenKeyIDs(ctx context.Context, h host.Host, pod *corev1.Pod, mounts map[string]string) (ids []string, err error) {
	for _, volume := range pod.Spec.Volumes {
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			if source.ServiceAccountToken == nil {
				continue
			}
			token, err := []byte(nil), fs.ErrNotExist
			if directory := mounts[string(pod.UID)+"/"+volume.Name]; directory != "" {
				token, err = host.ReadFile(ctx, h, path.Join(directory, source.ServiceAccountToken.Path), pki.MaxFileSize)
			}
			switch {
			case err == nil:
				ids = append(ids, parseTokenKeyID(token))
			case !errors.Is(err, fs.ErrNotExist) || isVolumeInUse(pod, volume.Name):
				return nil, fmt.Errorf("read the token in volume %s of pod %s: %w", volume.Name, kubeutil.ObjectKey(pod), err)
			}
		}
	}
	return ids, nil
}

// isVolumeInUse reports whether the pod runs, and a container mounts the volume. A kubelet sets up no other volume.
func isVolumeInUse(pod *corev1.Pod, volume string) bool {
	return pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil &&
		slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(c corev1.Container) bool {
			return slices.ContainsFunc(c.VolumeMounts, func(mount corev1.VolumeMount) bool { return mount.Name == volume })
		})
}

// newStaleTokensStep returns the step that detects a program that never reloads its token file. The apiservers have
// restarted during the rotation, so their counters are usually 0. Otherwise they must not change for tokenReloadPeriod.
func (r Rotation) newStaleTokensStep() upgrade.Step {
	next := func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		count, err := r.countStaleTokenRequests(ctx)
		first, isRecorded := s.Attempt(recordTimeAction)
		switch {
		case err != nil || count == "0":
			return upgrade.Done("no request has used a stale token"), err
		case !isRecorded:
			return upgrade.Do(upgrade.Action{
				ID: recordTimeAction, Summary: "record " + staleTokensMetric, Repeatable: true, Memo: map[string]string{countMemo: count},
			}), nil
		case first.Memo[countMemo] != count:
			return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, ReasonCredentialInUse,
				"a pod does not reload its token file: %s changed from %s to %s", staleTokensMetric, first.Memo[countMemo], count).
				WithHint("restart the pods that the audit annotation authentication.k8s.io/stale-token names, and run again within an hour")
		case s.Since(first.Started) < tokenReloadPeriod:
			return upgrade.Wait(upgrade.ReasonProgressing, "watching %s for %s", staleTokensMetric, tokenReloadPeriod).After(5 * time.Second), nil
		}
		return upgrade.Done("no request has used a stale token for %s", tokenReloadPeriod), nil
	}
	return steputil.NewStep(steputil.StepSpec{Name: staleTokensStepName, Timeout: convergeTimeout, Next: next})
}

// countStaleTokenRequests returns the sum of staleTokensMetric over all apiservers, in decimal.
func (r Rotation) countStaleTokenRequests(ctx context.Context) (string, error) {
	var total atomic.Int64
	err := forEachMachine(r.ControlPlanes, func(m kubeadm.Machine) error {
		n, err := observeKeyNode(ctx, m)
		if err != nil {
			return err
		}
		sample, err := n.fetchMetric(ctx, staleTokensMetric)
		if err != nil {
			return err
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(sample), 64)
		if err != nil {
			return upgrade.BadInput("the apiserver does not report the metric %s", staleTokensMetric)
		}
		total.Add(int64(value))
		return nil
	})
	return strconv.FormatInt(total.Load(), 10), err
}
