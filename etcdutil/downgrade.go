package etcdutil

import (
	"cmp"
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Downgrade is a step that returns a cluster to etcd's previous minor version, and loses no write. It enables the
// downgrade through etcd's API, waits until every member has converted its storage, and then restarts the members as
// [Upgrade] does. The step applies [skew.Policy.CheckEtcdDowngrade].
//
// On a failure it restarts the members with their previous versions, and cancels the downgrade if it has enabled it.
// Run a [Snapshot] step first.
type Downgrade struct {
	Cluster *Cluster
	// To is the target version. It must include the patch version.
	To     skew.Version
	Policy skew.Policy
	// Available has the contract of [Upgrade.Available].
	Available func(ctx context.Context, m Member, release skew.Version) error
	// Restart has the contract of [Upgrade.Restart]. It must omit the flags that release does not have.
	Restart func(ctx context.Context, m Member, release skew.Version) error
	// TimeLimit is the timeout for all members together. The default is the pipeline's StepTimeout.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (d Downgrade) Name() string { return stepDowngradePrefix + d.To.String() }

// Timeout implements [upgrade.TimeoutProvider].
func (d Downgrade) Timeout() time.Duration { return d.TimeLimit }

// Next implements [upgrade.Step].
func (d Downgrade) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	restarter := Upgrade(d)
	if err := restarter.validate("Downgrade"); err != nil {
		return upgrade.Decision{}, err
	}
	h, err := d.Cluster.observeForStep(ctx, s, probeRound{withHTTP: true})
	if last, ok := restarter.findUnfinishedRestart(h, s); ok {
		return restarter.completeRestart(h, err, s, last, actionRestartPrefix, d.To)
	}
	var decision upgrade.Decision
	if err == nil {
		decision, err = d.decideNextAction(ctx, h, s)
	}
	if _, hasBegun := findLatestAttempt(s, actionEnableDowngrade, actionRestartPrefix); hasBegun {
		err = upgrade.AfterChange(err)
	}
	return decision, err
}

// decideNextAction requires that no restart is in progress.
func (d Downgrade) decideNextAction(ctx context.Context, h Health, s upgrade.State) (upgrade.Decision, error) {
	restarter, series := Upgrade(d), d.To.Series().String()
	if err := cmp.Or(h.checkConsistent(), checkAllServing(h.Members)); err != nil {
		return upgrade.Decision{}, err
	}
	pending := restarter.listOutdatedMembers(h)
	if len(pending) == 0 {
		// A 3.5 member does not report an enabled downgrade, but unlike later versions it reports a failed request.
		_, hasRestarted := findLatestAttempt(s, actionRestartPrefix)
		if h.DowngradeTo == series || hasRestarted && !s.Returned(actionEndDowngrade) {
			return d.proposeRequest(h, s, actionEndDowngrade, "end the downgrade", pb.DowngradeRequest_CANCEL)
		}
		return upgrade.Done("all %d members are serving with version %s", len(h.Members), d.To), nil
	}
	if h.DowngradeTo != "" && h.DowngradeTo != series {
		return upgrade.Decision{}, h.checkNoDowngrade()
	}
	if err := d.Policy.CheckEtcdDowngrade(h.Instances(), d.To).Err(); err != nil {
		return upgrade.Decision{}, err
	}
	if err := restarter.checkAvailable(ctx, pending); err != nil {
		return upgrade.Decision{}, err
	}
	newer := d.listNewerMembers(h)
	// After an unfinished upgrade, a member of the older minor version keeps the cluster version from rising.
	if h.DowngradeTo == "" && (len(newer) == len(h.Members) || h.ClusterVersion != series && len(newer) > 0) {
		return d.proposeRequest(h, s, actionEnableDowngrade, d.describeEnable(), pb.DowngradeRequest_ENABLE)
	}
	isUnconverted := func(m Member) bool { return m.StorageVersion != series || h.ClusterVersion != series }
	if slices.ContainsFunc(newer, isUnconverted) {
		return newWaitDecision(s, newBlockedError(ReasonDowngrading, "waiting for the storage version of every member to become %s", series))
	}
	return restarter.proposeRestart(h, s, pending[0], restarter.describeRestart(h, pending[0]), d.To)
}

func (d Downgrade) describeEnable() string {
	return "enable the downgrade to " + d.To.Series().String()
}

// listNewerMembers returns the members that run a later minor version than the target.
func (d Downgrade) listNewerMembers(h Health) []Member {
	return h.filterMembers(func(m Member) bool {
		version, _ := skew.ParseEtcd(m.Version)
		return version.Minor > d.To.Minor
	})
}

// proposeRequest proposes a request to etcd's downgrade API. h must have a quorum.
func (d Downgrade) proposeRequest(
	h Health, s upgrade.State, id, summary string, action pb.DowngradeRequest_DowngradeAction,
) (upgrade.Decision, error) {
	voter := h.listServingVoters(0)[0]
	send := func(ctx context.Context) error {
		return d.Cluster.callMember(voter, func(conn *memberConn) error {
			_, err := conn.maintenance.Downgrade(ctx, &pb.DowngradeRequest{Action: action, Version: d.To.Series().String()})
			switch {
			case matchesAny(err, rpctypes.ErrDowngradeInProcess, rpctypes.ErrNoInflightDowngrade):
				return nil // The observation was stale, and the request is not needed.
			case matchesAny(err, rpctypes.ErrInvalidDowngradeTargetVersion, rpctypes.Error(rpctypes.ErrGRPCClusterVersionUnavailable)):
				return newBlockedError(ReasonRefused, "the cluster version does not allow the downgrade yet: %w", err)
			}
			return err
		})
	}
	return d.Cluster.proposeUnderLock(h, s, upgrade.Action{ID: id, Summary: summary, Repeatable: true, Run: send})
}

// Preview implements [upgrade.Previewer].
func (d Downgrade) Preview(ctx context.Context, s upgrade.State) (actions []upgrade.Action, err error) {
	if decision, err := d.Next(ctx, s); err != nil || decision.IsDone() {
		return nil, err
	}
	h, err := d.Cluster.observeWithQuorum(ctx, s, nil)
	if h.DowngradeTo == "" && len(d.listNewerMembers(h)) == len(h.Members) {
		actions = append(actions, upgrade.Action{Summary: d.describeEnable()})
	}
	for _, m := range Upgrade(d).listOutdatedMembers(h) {
		actions = append(actions, Upgrade(d).describeRestart(h, m))
	}
	return actions, err
}

// Undo implements [upgrade.Undoer]. It cancels the downgrade last, because that needs a quorum.
func (d Downgrade) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	decision, err := Upgrade(d).Undo(ctx, s)
	enable, wasEnabled := s.Attempt(actionEnableDowngrade)
	if err != nil || !decision.IsDone() || !wasEnabled || enable.Outcome == upgrade.OutcomeNotApplied && enable.Count == 1 {
		return decision, err
	}
	h, err := d.Cluster.observeWithQuorum(ctx, s, nil)
	if err == nil && (h.DowngradeTo != "" || !s.Returned(actionCancelDowngrade)) {
		return d.proposeRequest(h, s, actionCancelDowngrade, "cancel the downgrade", pb.DowngradeRequest_CANCEL)
	}
	return upgrade.Done("%s, and the downgrade is cancelled", decision.Message), err
}

// Cleanup implements [upgrade.Cleaner], as [Upgrade.Cleanup] does.
func (d Downgrade) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return Upgrade(d).Cleanup(ctx, s)
}
