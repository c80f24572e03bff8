package k3s

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// checkSafeToStop returns Done if the machine may be stopped now: every other server is ready, those before it pass
// verifyUpgraded, the run holds the cluster lock, the datastore is healthy, and the machine would start again.
func (m machine) checkSafeToStop(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	servers, err := discoverAll(ctx, m.servers)
	if err != nil {
		return upgrade.Decision{}, err
	}
	tokenSource := servers[0] // An agent has no server token.
	for _, other := range servers {
		switch {
		case other.Name == m.Name:
			tokenSource = m
		case other.loadBaseline(s) != nil:
			err = other.verifyUpgraded(ctx, s)
		default:
			_, err = other.fetchVersionIfReady(ctx)
		}
		if err != nil {
			return upgrade.Decision{}, err
		}
	}
	if decision, err := (lockStep{m.recipe}).Next(ctx, s); err != nil || !decision.IsDone() {
		return decision, err
	}
	if !m.isServer { // This fails if the agent's configuration has become invalid.
		if _, err := m.rediscover(ctx); err != nil {
			return upgrade.Decision{}, err
		}
	}
	return tokenSource.checkDatastore(ctx, s)
}

// proposeDisruption proposes action, which stops the machine or lets a crash start its new release, if that is safe now.
// It first transfers etcd's leadership away from the machine, unless the other voters could not keep a leader.
func (m machine) proposeDisruption(ctx context.Context, s upgrade.State, action upgrade.Action) (upgrade.Decision, error) {
	if decision, err := m.checkSafeToStop(ctx, s); err != nil || !decision.IsDone() {
		return decision, err
	}
	member, err := m.observeMember(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	outage, err := member.checkStop()
	if err != nil {
		return upgrade.Decision{}, err
	}
	if member != nil && outage == "" && member.health.Leader == member.ID {
		transfer := etcdutil.MoveLeader{Cluster: member.cluster, From: member.ID.String()}
		if decision, err := transfer.Next(ctx, s); err != nil || !decision.IsDone() {
			return decision, err
		}
	}
	if action.ID == actionRestart && action.Outage == "" {
		action.Outage = outage
	}
	return upgrade.Do(action), nil
}

// checkMemberNotNeeded returns an error if the machine's etcd member serves and the quorum depends on it.
// If no member responds, or this one does not serve, a restart cannot harm the quorum.
func (m machine) checkMemberNotNeeded(ctx context.Context) error {
	name, err := m.readMemberName(ctx)
	if err != nil || name == "" {
		return err
	}
	selected, err := m.selectBackend(ctx)
	b, isEtcd := selected.(etcdBackend)
	if !isEtcd {
		return err
	}
	health, _ := b.observeHealth(ctx)
	for _, member := range health.Members {
		if member.Name == name && member.State == etcdutil.MemberServing {
			_, err = etcdutil.JudgeStop(health, member.ID)
		}
	}
	return cmp.Or(err, ctx.Err())
}

// checkSafeToRestartInRollback returns nil if a restart cannot reduce the API's availability to zero: the machine is
// an agent, every other server is ready, or this server is not ready itself. etcd must not need its member either.
func (m machine) checkSafeToRestartInRollback(ctx context.Context) error {
	if !m.isServer {
		return nil
	}
	if err := m.checkMemberNotNeeded(ctx); err != nil {
		return err
	}
	for _, other := range m.servers {
		if other.Name == m.Name {
			continue
		}
		other, otherErr := other.discover(ctx)
		if otherErr == nil {
			_, otherErr = other.fetchVersionIfReady(ctx)
		}
		if otherErr != nil {
			if _, ownErr := fetchWithRetry(ctx, m.fetchVersionIfReady); ownErr != nil {
				return ctx.Err() // A probe that was canceled does not show that the server is down.
			}
			return otherErr
		}
	}
	return ctx.Err()
}

// verifyServing returns nil if the machine, its etcd member and its static pods are ready, at the expected version.
func (m machine) verifyServing(ctx context.Context, s upgrade.State, expected skew.Version) error {
	if err := m.checkReadyAtVersion(ctx, expected); err != nil {
		return err
	}
	if err := m.checkStaticPods(ctx, s, expected); err != nil {
		return err
	}
	member, err := m.observeMember(ctx)
	if member != nil && (member.State != etcdutil.MemberServing || member.Learner) {
		return m.newNotServingError("its etcd member %s is not a serving voter", member.Name)
	}
	return err
}

// verifyUpgraded returns nil if the machine serves at the target version, with the CAs and keys of its baseline.
func (m machine) verifyUpgraded(ctx context.Context, s upgrade.State) error {
	if err := m.verifyServing(ctx, s, m.loadNewVersion(s)); err != nil {
		return err
	}
	digests, err := m.fetchTrustDigests(ctx)
	if err != nil {
		return err
	}
	baseline := m.loadBaseline(s)
	changed := slices.DeleteFunc(slices.Sorted(maps.Keys(digests)), func(name string) bool { return digests[name] == baseline[name] })
	if len(changed) > 0 {
		return upgrade.Errorf(upgrade.Failed, ReasonTrustChanged, "the server restarted with different %s",
			strings.Join(changed, ", ")).
			On(m.Name).WithHint("load the previous files into the datastore with k3s certificate rotate-ca, and restart the server; " +
			"do not copy them into server/tls, because the server then does not start")
	}
	return nil
}
