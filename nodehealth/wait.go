package nodehealth

import (
	"cmp"
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// WaitReady waits until a node is Ready and has sent a heartbeat after the step
// started. A Ready condition left by a kubelet that has since stopped proves nothing.
// Put it directly after the step that restarts the node or its kubelet.
//
// It records the last heartbeat and waits for a different one, so it compares no clocks.
// It also waits for a Node that has not registered yet, and for an unavailable apiserver.
type WaitReady struct {
	Client kubernetes.Interface
	Node   string
	// Version, if set, is the version that the kubelet must report. v1.34 accepts
	// any patch, v1.34.3 any vendor's build of that release, and v1.34.3+k3s1 only that one.
	Version skew.Version
	// TimeLimit is the step's timeout. Zero means [upgrade.Pipeline.StepTimeout].
	TimeLimit time.Duration
}

// statusDelay is how long a starting kubelet is given to post NotReady after its first Lease renewal.
const statusDelay = 2 * time.Second

// Name implements [upgrade.Step].
func (w WaitReady) Name() string {
	if w.Version.IsZero() {
		return waitReadyStepPrefix + w.Node
	}
	return waitReadyStepPrefix + w.Node + " at " + w.Version.String()
}

// NodeName implements [upgrade.NodeNamer].
func (w WaitReady) NodeName() string { return w.Node }

// Timeout implements [upgrade.TimeoutProvider].
func (w WaitReady) Timeout() time.Duration { return w.TimeLimit }

// Preview implements [upgrade.Previewer]. The step changes nothing, so it has no actions.
func (w WaitReady) Preview(context.Context, upgrade.State) ([]upgrade.Action, error) {
	return nil, w.validate()
}

func (w WaitReady) validate() error {
	if _, err := skew.ParseKubernetes(w.Version.String()); err != nil && !w.Version.IsZero() {
		return upgrade.BadInput("WaitReady.Version must be a Kubernetes version, got %.80s", w.Version)
	}
	return kubeutil.ValidateClientAndNode(w.Client, w.Node)
}

// Next implements [upgrade.Step].
func (w WaitReady) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := w.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	return kubeutil.FailOnPermissionDenied(ctx, w.Client, s, func() (upgrade.Decision, error) { return w.decide(ctx, s) })
}

func (w WaitReady) decide(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	node, err := kubeutil.GetNode(ctx, w.Client, w.Node)
	if err != nil {
		return upgrade.Decision{}, err
	}
	lease, err := kubeutil.GetLease(ctx, w.Client, w.Node)
	if err != nil {
		return upgrade.Decision{}, err
	}
	current := map[string]string{memoLease: kubeutil.LeaseRenewTime(lease).Format(time.RFC3339Nano)}
	if node != nil {
		current[memoStatus] = formatTime(kubeutil.ReadyCondition(node).LastHeartbeatTime.Time)
	}
	baseline, hasBaseline := s.Attempt(actionBaseline)
	switch {
	case !hasBaseline:
		summary := "record the last heartbeat of node " + w.Node
		return upgrade.Do(upgrade.Action{ID: actionBaseline, Summary: summary, Memo: current, Repeatable: true}), nil
	case node == nil:
		return upgrade.Wait(ReasonNoSuchNode, "node %s has not registered", w.Node).After(time.Second), nil
	}

	triggers := []kubeutil.Trigger{kubeutil.NewNodeTrigger(w.Client, node)}
	decision := w.checkStatus(node)
	switch {
	case !decision.IsDone():
	case current[memoStatus] != baseline.Memo[memoStatus]:
		return decision, nil
	case lease != nil && current[memoLease] != baseline.Memo[memoLease]:
		// The kubelet posts an unchanged status only every five minutes, so a Lease renewal must suffice.
		renewal, isRecorded := s.Attempt(actionRenewal)
		if !isRecorded {
			summary := "record the Lease renewal of node " + w.Node
			return upgrade.Do(upgrade.Action{ID: actionRenewal, Summary: summary, Repeatable: true}), nil
		}
		remaining := statusDelay - s.Now.Sub(renewal.First)
		if remaining <= 0 || remaining > statusDelay { // It is larger if the clock was set back.
			return decision, nil
		}
		decision = upgrade.Wait(ReasonAwaitingHeartbeat, "node %s may still post a new status", w.Node).After(remaining)
	default:
		if lease != nil {
			leases := w.Client.CoordinationV1().Leases(corev1.NamespaceNodeLease)
			triggers = append(triggers, kubeutil.Trigger{
				Watch: leases.Watch, Options: kubeutil.SelectByName(w.Node, lease.ResourceVersion),
			})
		}
		decision = upgrade.Wait(ReasonAwaitingHeartbeat, "node %s has sent no heartbeat since its restart", w.Node)
	}
	return decision.WakeOn(kubeutil.NewWakeFunc(triggers...)), nil
}

// checkStatus returns Done if the node's status is Ready at w.Version, however old that status is, and Wait otherwise.
func (w WaitReady) checkStatus(node *corev1.Node) upgrade.Decision {
	n := evaluateNode(node, nil, nodeTimers{}, time.Time{})
	version, _ := skew.ParseKubernetes(n.Version) // An invalid version is zero, which matches nothing.
	switch {
	case n.State == StateNotReady:
		return upgrade.Wait(ReasonNodeNotReady, "node %s is not ready: %s", n.Name, n.Evidence)
	case n.State != StateReady:
		return upgrade.Wait(ReasonAwaitingHeartbeat, "node %s is not posting its status", n.Name)
	case !w.Version.IsZero() && !version.Matches(w.Version):
		return upgrade.Wait(ReasonNodeVersionDiffers, "node %s reports %s, expected %s", n.Name, cmp.Or(n.Version, "no version"), w.Version)
	}
	return upgrade.Done("node %s is Ready at %s and has sent a new heartbeat", w.Node, n.Version)
}
