package kubeadm

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	kubeletRestartTimeout = 3 * time.Minute
	kubeletPollInterval   = 200 * time.Millisecond
)

// RestartKubeletStep returns a step for a [Pass] that calls RestartKubelet for m. It is done when the apiserver reaches
// a new kubelet process, and that process has renewed the node's Lease. Running containers are not affected.
func (r Rolling) RestartKubeletStep(m Machine) upgrade.Step {
	action := getKubeletHook(r.RestartKubelet).newAction(m, restartKubeletAction, "restart the kubelet of "+m.Name)
	return steputil.NewStep(steputil.StepSpec{
		Name: addPrefix(m.Name, restartKubeletStepName), Node: m.Name,
		Timeout: kubeletRestartTimeout, Preview: steputil.NewStaticPreview(action),
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			client, err := r.Connect(ctx)
			if err != nil {
				return upgrade.Decision{}, err
			}
			if last, _ := s.Attempt(restartKubeletAction); last.Outcome == upgrade.OutcomeReturned {
				return verifyKubeletRestart(ctx, client, m.Name, last.Memo[startTimeKey])
			}
			restart := action
			if started, err := fetchKubeletStartTime(ctx, client, m.Name); err == nil { // A restart may be what fixes an error.
				restart.Memo = map[string]string{startTimeKey: formatUnixMilli(started)}
			}
			return upgrade.Do(restart), ctx.Err()
		},
	})
}

// getKubeletHook returns the value of a RestartKubelet field or, if that is nil, its default.
func getKubeletHook(restartKubelet Hook) Hook {
	if restartKubelet == nil {
		return ShellOnNode("systemctl restart kubelet")
	}
	return restartKubelet
}

func formatUnixMilli(t time.Time) string { return strconv.FormatInt(t.UnixMilli(), 10) }

func verifyKubeletRestart(ctx context.Context, client kubernetes.Interface, nodeName, oldStartTime string) (upgrade.Decision, error) {
	wait := func(format string, args ...any) (upgrade.Decision, error) {
		return upgrade.Wait(upgrade.ReasonProgressing, format, args...).After(kubeletPollInterval), ctx.Err()
	}
	started, err := fetchKubeletStartTime(ctx, client, nodeName)
	if err != nil {
		return wait("%v", err)
	}
	if formatUnixMilli(started) == oldStartTime {
		return wait("the old kubelet of %s is still running", nodeName)
	}
	lease, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(ctx, nodeName, metav1.GetOptions{})
	if err != nil {
		return upgrade.Decision{}, fmt.Errorf("read the Lease of %s: %w", nodeName, err)
	}
	if renewed := lease.Spec.RenewTime; renewed == nil || !renewed.After(started) { // Both times are by the node's clock.
		return wait("the new kubelet of %s has not renewed its Lease yet", nodeName)
	}
	return upgrade.Done("the new kubelet of %s has renewed its Lease", nodeName), nil
}

// fetchKubeletStartTime reads the start time of the kubelet's process from its smallest metrics endpoint.
func fetchKubeletStartTime(ctx context.Context, client kubernetes.Interface, nodeName string) (time.Time, error) {
	body, err := client.CoreV1().RESTClient().Get().Resource("nodes").Name(nodeName).SubResource("proxy").
		Suffix("metrics", "slis").MaxRetries(0).Timeout(apiRequestTimeout).DoRaw(ctx)
	if err != nil {
		return time.Time{}, fmt.Errorf("read /metrics/slis of the kubelet of %s: %w", nodeName, err)
	}
	for line := range strings.Lines(string(body)) {
		if value, ok := strings.CutPrefix(line, "process_start_time_seconds "); ok {
			seconds, err := strconv.ParseFloat(strings.TrimSpace(value), 64)
			return time.UnixMilli(int64(seconds * 1000)), err
		}
	}
	return time.Time{}, fmt.Errorf("the kubelet of %s does not report process_start_time_seconds", nodeName)
}
