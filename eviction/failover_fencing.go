package eviction

import (
	"cmp"
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// Machine identifies the machine of a Node. The name alone is not enough, because it can be reused.
type Machine struct {
	Name       string
	UID        types.UID
	ProviderID string
}

func getMachine(node *corev1.Node) Machine {
	return Machine{Name: node.Name, UID: node.UID, ProviderID: node.Spec.ProviderID}
}

// Proof is the result of a [Fencer]. The zero value proves nothing.
type Proof struct {
	// Machine is the machine that was examined. It must equal the Fencer's argument.
	Machine Machine
	// Off means that the machine is powered off now.
	Off bool
	// StaysOff means that nothing will start the machine automatically.
	// It is false for a machine that is rebooting.
	StaysOff bool
	// Evidence describes the source of this result. It is written to Events, so it must contain no secret.
	Evidence string
}

// Fencer queries whether a machine is powered off and will stay off. It must change nothing,
// and return when ctx ends. It is called often, and concurrently for different machines.
type Fencer func(ctx context.Context, m Machine) (Proof, error)

// ConfirmDestroyed is a [Fencer] for a caller that has itself destroyed the machine and verified
// the result. It returns a valid proof for any machine, so never use it in a [Failover].
func ConfirmDestroyed(_ context.Context, m Machine) (Proof, error) {
	return Proof{Machine: m, Off: true, StaysOff: true, Evidence: "the caller confirms that it is destroyed"}, nil
}

// Fencing holds the caller's functions that query and power off machines.
type Fencing struct {
	// IsOff provides the proof without which only stateless pods are rescheduled.
	// An error from it, or from CanLose, blocks a step but does not fail it.
	IsOff Fencer
	// PowerOff, if set, powers off an unreachable machine. It must be idempotent. A nil result is
	// not proof: IsOff is queried afterwards. An error without a class fails the step;
	// a [Failover] retries after a minute.
	PowerOff func(ctx context.Context, m Machine) error
	// Self names the node on which the caller runs, which is never fenced. PowerOff
	// requires it; outside the cluster, use a name that no node has.
	Self string
	// CanLose returns an error if etcd needs the machine for its quorum. Without
	// it, no control-plane node is ever powered off.
	CanLose func(ctx context.Context, m Machine) error
	// Timeout bounds each call of these functions. The default is 10 seconds.
	Timeout time.Duration
}

func (f Fencing) validate() error {
	switch {
	case f.Timeout < 0:
		return upgrade.BadInput("Fencing.Timeout must not be negative, got %v", f.Timeout)
	case f.PowerOff != nil && f.IsOff == nil:
		return upgrade.BadInput("Fencing.IsOff is required when Fencing.PowerOff is set, to verify the result")
	case f.PowerOff != nil && f.Self == "":
		return upgrade.BadInput("Fencing.Self is required when Fencing.PowerOff is set, to protect the caller's own node")
	case f.Self != "":
		return kubeutil.ValidateNodeName(f.Self)
	}
	return nil
}

func (f Fencing) timeout() time.Duration { return cmp.Or(f.Timeout, 10*time.Second) }

// callHook calls one of the caller's functions, bounded by f.Timeout.
func (f Fencing) callHook(ctx context.Context, m Machine, hook func(context.Context, Machine) error) error {
	ctx, cancel := context.WithTimeout(ctx, f.timeout())
	defer cancel()
	return steputil.RemoveHookOutput(hook(ctx, m))
}

// queryFencer calls IsOff. The proof is zero if IsOff is nil or fails.
func (f Fencing) queryFencer(ctx context.Context, m Machine) (Proof, error) {
	if f.IsOff == nil {
		return Proof{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, f.timeout())
	defer cancel()
	proof, err := f.IsOff(ctx, m)
	if err != nil {
		return Proof{}, steputil.RemoveHookOutput(err)
	}
	return proof, nil
}

// explainUnproven returns why the result of queryFencer does not prove that m is powered off, or "" if it does.
func (f Fencing) explainUnproven(m Machine, proof Proof, fencerErr error) string {
	switch {
	case f.IsOff == nil:
		return "no fencer is configured"
	case fencerErr != nil:
		return "the fencer failed: " + fencerErr.Error()
	case !proof.Off:
		return "the fencer does not report the machine as off"
	case !proof.StaysOff:
		return "the machine is off, but may start again"
	case proof.Machine != m:
		return "the fencer's proof is for another machine"
	}
	return ""
}

// proveOff queries the fencer and returns its evidence, or an error if m is not proven to be powered off.
func (f Fencing) proveOff(ctx context.Context, m Machine) (string, error) {
	proof, err := f.queryFencer(ctx, m)
	if cause := f.explainUnproven(m, proof, err); cause != "" {
		return "", newNotProvenOffError(m.Name, cause)
	}
	return cmp.Or(proof.Evidence, "confirmed by the fencer"), nil
}

// checkQuorum calls CanLose, if it is set.
func (f Fencing) checkQuorum(ctx context.Context, m Machine) error {
	if f.CanLose == nil {
		return nil
	}
	return f.callHook(ctx, m, f.CanLose)
}

// checkFenceAllowed returns an error if m must not be fenced. quorumErr is the result of checkQuorum.
func (f Fencing) checkFenceAllowed(m Machine, quorumErr error) error {
	switch {
	case m.Name == f.Self:
		return newBlockedError(ReasonOwnNode, m.Name, "the caller runs on this node, so it is never fenced",
			"run a second instance on another node")
	case quorumErr != nil:
		return newQuorumError(m.Name, quorumErr.Error())
	}
	return nil
}

// checkPowerOffAllowed is checkFenceAllowed for a machine that may still be running.
// It also requires CanLose for a control-plane node.
func (f Fencing) checkPowerOffAllowed(m Machine, isControlPlane bool, quorumErr error) error {
	if err := f.checkFenceAllowed(m, quorumErr); err != nil || f.CanLose != nil || !isControlPlane {
		return err
	}
	return newQuorumError(m.Name, "it is a control-plane node, and Fencing.CanLose is not set")
}

func newQuorumError(node, cause string) error {
	return newBlockedError(ReasonFencingRisksQuorum, node, "etcd may need this node for its quorum: "+cause,
		"restore the other members, or set Fencing.CanLose")
}

func newNotProvenOffError(node, cause string) error {
	return newBlockedError(ReasonNotProvenOff, node, cause,
		"restore the machine, or power it off permanently so that a fencer can prove it")
}

func newBlockedError(reason upgrade.Reason, node, message, hint string) error {
	return &upgrade.Error{Class: upgrade.Blocked, Reason: reason, Subject: "node " + node, Message: message, Hint: hint, NotApplied: true}
}
