package etcdutil

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// observeForStep observes the cluster for a step. It also probes the endpoints in the run's memos, so that a resumed
// run finds the cluster after the members at the configured endpoints have been removed.
func (c *Cluster) observeForStep(ctx context.Context, s upgrade.State, round probeRound) (Health, error) {
	if err := c.validate(); err != nil {
		return Health{}, err
	}
	var stepClusterID ID
	round.known, stepClusterID = c.readEndpointMemos(s)
	round.removed = c.listRemovedEndpoints(s)
	h, err := c.probeCluster(ctx, round)
	switch {
	case err != nil:
		return h, err
	case h.Kine:
		return h, newKineError()
	case stepClusterID != 0 && stepClusterID != h.ClusterID:
		return h, upgrade.Errorf(upgrade.NeedsOperator, ReasonClusterMismatch,
			"the step began on etcd cluster %s, but the endpoints belong to cluster %s", stepClusterID, h.ClusterID).
			Unapplied().WithHint("resume with the original endpoints, or delete the journal if that cluster no longer exists")
	}
	return h, nil
}

// observeWithQuorum is observeForStep for a step that needs an up-to-date member list and lock holder. It fails
// without a quorum, or if the lock cannot be read. isSufficient is as in [probeRound], and may be nil.
func (c *Cluster) observeWithQuorum(ctx context.Context, s upgrade.State, isSufficient func(Health) bool) (Health, error) {
	h, err := c.observeForStep(ctx, s, probeRound{isSufficient: isSufficient})
	if err == nil && !h.HasQuorum() {
		err = h.newNoQuorumError()
	}
	if err == nil && h.LockUnknown {
		err = classifyCallError(rpctypes.ErrPermissionDenied, lockSubject)
	}
	return h, err
}

// readEndpointMemos returns the endpoints that the run has recorded for this cluster, and the cluster ID that this step
// has recorded, or 0. It ignores attempts from before the run restored the cluster, which changed the cluster ID.
func (c *Cluster) readEndpointMemos(s upgrade.State) (known knownEndpoints, stepClusterID ID) {
	attempts := slices.Concat(s.RunAttempts(), s.Attempts)
	var restoreTime time.Time
	for _, a := range attempts {
		if endpoints, ok := a.Memo[memoRestored]; ok && endpoints == c.String() {
			restoreTime = a.Started
		}
	}
	isRelevant := func(a upgrade.Attempt) bool {
		return parseMemoID(a, memoCluster) != 0 && !a.Started.Before(restoreTime)
	}
	for _, a := range s.Attempts {
		if isRelevant(a) {
			stepClusterID = parseMemoID(a, memoCluster)
		}
	}
	// A run may involve several clusters. Without a recorded ID, this one is identified by a configured endpoint.
	known.clusterID = stepClusterID
	for _, a := range attempts {
		if !isRelevant(a) {
			continue
		}
		recorded := knownEndpoints{parseMemoID(a, memoCluster), parseAdvertisedURLs(strings.Split(a.Memo[memoEndpoints], ","))}
		if recorded.clusterID == known.clusterID ||
			known.clusterID == 0 && slices.ContainsFunc(recorded.endpoints, c.isIdentifiedBy) {
			known = known.merge(recorded)
		}
	}
	return known, stepClusterID
}

// isIdentifiedBy reports whether a cluster with a member at e must be c. With a custom dialer a loopback address
// identifies nothing, because each dialer may lead to a different machine.
func (c *Cluster) isIdentifiedBy(e endpoint) bool {
	return slices.Contains(c.seeds, e) && (c.dialsDirectly || !e.isLoopback())
}

// proposeAction proposes a, and adds the cluster ID and the members' endpoints to its memo.
func (h Health) proposeAction(a upgrade.Action) (upgrade.Decision, error) {
	memo := map[string]string{
		memoCluster:   h.ClusterID.String(),
		memoEndpoints: strings.Join(formatURLs(h.listKnownEndpoints().endpoints), ","),
	}
	maps.Copy(memo, a.Memo)
	a.Memo = memo
	return upgrade.Do(a), nil
}

// parseMemoID returns the ID in a.Memo[key], or 0 if it is missing or invalid.
func parseMemoID(a upgrade.Attempt, key string) ID {
	var id ID
	if id.UnmarshalText([]byte(a.Memo[key])) != nil {
		return 0
	}
	return id
}

// newWaitDecision converts a Blocked or Transient cause to a Wait decision, and returns any other as an error.
// Pipeline.Run then polls every 250 ms. For Pipeline.Tick the interval grows with the step's duration.
func newWaitDecision(s upgrade.State, cause error) (upgrade.Decision, error) {
	if upgrade.ClassOf(cause) != upgrade.Blocked && upgrade.ClassOf(cause) != upgrade.Transient {
		return upgrade.Decision{}, cause
	}
	f := upgrade.FindingOf(upgrade.Info, cause)
	if f.Subject != "" {
		f.Message = f.Subject + ": " + f.Message
	}
	return upgrade.Wait(f.Reason, "%s", f.Message).
		After(syncutil.ComputePollInterval(s.Now.Sub(s.Started))).
		WakeOn(func(ctx context.Context) error { return syncutil.Sleep(ctx, 250*time.Millisecond) }), nil
}

// newHookAction returns action with hook as its Run function. An error of the hook that has no class fails the step.
func newHookAction(action upgrade.Action, subject string, hook func(context.Context) error) upgrade.Action {
	action.Run = hook
	return steputil.NewHookAction(action, steputil.HookPolicy{FailureReason: ReasonHookFailed, Subject: subject})
}

// findLatestAttempt returns the step's most recent attempt whose action ID starts with one of prefixes.
func findLatestAttempt(s upgrade.State, prefixes ...string) (upgrade.Attempt, bool) {
	for _, a := range slices.Backward(s.Attempts) {
		if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(a.ID, prefix) }) {
			return a, true
		}
	}
	return upgrade.Attempt{}, false
}
