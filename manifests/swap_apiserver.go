package manifests

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const apiServerContainer = "kube-apiserver"

// sendQueueTimeout bounds the wait for clients to acknowledge a drained apiserver's last responses.
const sendQueueTimeout = 2 * time.Second

// requestsDrainedPattern matches the line that kube-apiserver logs, as text or JSON, once it has stopped listening and
// has finished its last non-watch request. The line is absent if ResourceQuota admission is disabled.
// The pattern is anchored, so that a logged request cannot forge it.
var requestsDrainedPattern = regexp.MustCompile(`^(I\d{4} [\d:.]+ +\d+ controller\.go:\d+\] Shutting down quota evaluator|` +
	`\{"ts":[\d.]+,"caller":"resourcequota/controller\.go:\d+","msg":"Shutting down quota evaluator"(,"v":0)?\})$`)

// auditFlushedPattern matches the line that kube-apiserver logs, with --v=1 or higher, once its audit backends have
// delivered their last events. They begin to shut down only after the requests have drained.
var auditFlushedPattern = regexp.MustCompile(
	`^(I\d{4} [\d:.]+ +\d+ genericapiserver\.go:\d+\] "\[graceful-termination\] audit backend shutdown completed"|` +
		`\{"ts":[\d.]+,"caller":"server/genericapiserver\.go:\d+",` +
		`"msg":"\[graceful-termination\] audit backend shutdown completed","v":1\})$`)

// proposeForceStop returns the next action towards killing a terminating kube-apiserver that has only watches left,
// which would keep it running for its whole grace period. It reports false if there is no such action now.
func (v *swapView) proposeForceStop(ctx context.Context, p *swapPod, sandbox Pod) (upgrade.Decision, bool) {
	c, _ := sandbox.Latest(apiServerContainer)
	if !c.Running {
		return upgrade.Decision{}, false
	}
	node, flags := v.runtime.node, parseAPIServerFlags(v.findSourceManifest(p, sandbox))
	processID := c.ID + " " + c.Started.Format(time.RFC3339Nano)
	drained, ok := v.findRecord(recordDrained, p, processID)
	if !ok {
		log, _ := readLog(ctx, node.Host, c) // An unreadable log counts as not drained.
		return v.proposeRecord(recordDrained, p, processID), isDrained(flags, log)
	}
	if stop, ok := v.findRecord(actionForceStop, p, processID); ok && (stop.Outcome == upgrade.OutcomeReturned || stop.Err != nil) {
		return upgrade.Decision{}, false
	}
	if v.state.Now.Sub(drained.Started) < sendQueueTimeout && !areSendQueuesEmpty(ctx, node.Host, parseSecurePort(flags)) {
		return upgrade.Decision{}, false
	}
	return upgrade.Do(upgrade.Action{
		ID:         v.formatActionID(actionForceStop, p),
		Summary:    "force-stop the old " + p.Name + ", which has only watches left",
		Memo:       map[string]string{memoValue: processID},
		Repeatable: true,
		Run: func(ctx context.Context) error {
			return useRuntime(node, func(r runtimeClient) error {
				if running, err := r.isStillRunning(ctx, c); err != nil || !running {
					return err
				}
				_, err := r.service.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.ID})
				return err
			})
		},
	}), true
}

// parseAPIServerFlags returns the flags of the manifest's kube-apiserver container.
func parseAPIServerFlags(m Manifest) skew.Flags {
	for _, c := range m.pod.Spec.Containers {
		if c.Name == apiServerContainer {
			return skew.ParseFlags(slices.Concat(c.Command, c.Args))
		}
	}
	return nil
}

// isDrained reports whether log shows that killing an apiserver with these flags loses no request or audit event.
func isDrained(flags skew.Flags, log []string) bool {
	return slices.ContainsFunc(log, requestsDrainedPattern.MatchString) &&
		(!batchesAuditEvents(flags) || slices.ContainsFunc(log, auditFlushedPattern.MatchString))
}

// batchesAuditEvents reports whether an audit backend may hold events in memory.
// The webhook batches by default, and the log does not.
func batchesAuditEvents(flags skew.Flags) bool {
	isBlocking := func(mode string) bool { return mode == "blocking" || mode == "blocking-strict" }
	return flags["audit-webhook-config-file"] != "" && !isBlocking(flags["audit-webhook-mode"]) ||
		flags["audit-log-path"] != "" && !isBlocking(cmp.Or(flags["audit-log-mode"], "blocking"))
}

func parseSecurePort(flags skew.Flags) int {
	port, _ := strconv.Atoi(cmp.Or(flags["secure-port"], "6443"))
	return port
}

// areSendQueuesEmpty reports whether the clients of a local port have acknowledged all data that was sent to them.
func areSendQueuesEmpty(ctx context.Context, h host.Host, port int) bool {
	// Without IPv6 the second file is missing, and cat still prints the first one.
	table, _ := h.Run(ctx, host.Command{Path: "cat", Args: []string{"/proc/net/tcp", "/proc/net/tcp6"}})
	for line := range strings.Lines(string(table)) {
		// The columns are: slot, local address, remote address, state, send and receive queues.
		columns := strings.Fields(line)
		const established = "01"
		if len(columns) > 4 && strings.HasSuffix(columns[1], fmt.Sprintf(":%04X", port)) &&
			columns[3] == established && !strings.HasPrefix(columns[4], "00000000:") {
			return false
		}
	}
	return len(table) > 0
}
