package etcdutil

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/quorate-go/quorate/upgrade"
)

// hashTimeout bounds the comparison of hashes, for which each member reads its entire database.
const hashTimeout = time.Minute

// HealthOptions are the options of [ObserveHealth].
type HealthOptions struct {
	// CompareHashes requests a [Hash] from every serving voter. Each reads its entire database for it. The timeout is
	// one minute, in addition to [Config.Timeout].
	CompareHashes bool
	// SkipHTTP omits the HTTP requests to each member. [Health.ClusterVersion], and the quota of a 3.5 member, are then
	// unknown.
	SkipHTTP bool
}

// ObserveHealth queries all members concurrently. It takes at most one [Config.Timeout], however many members are
// unreachable. It needs no quorum, and fails only if no voter responds or the endpoints belong to different clusters.
func ObserveHealth(ctx context.Context, c *Cluster, opts HealthOptions) (Health, error) {
	h, err := c.probeCluster(ctx, probeRound{withHTTP: !opts.SkipHTTP})
	if err == nil && opts.CompareHashes && !h.Kine {
		c.fetchHashes(ctx, &h)
	}
	return h, cmp.Or(err, ctx.Err())
}

// probeRound holds the options and the results of one probe of every member.
type probeRound struct {
	// withHTTP also fetches what only HTTP provides: the cluster version, and the quota of a 3.5 member.
	withHTTP bool
	// known are endpoints to probe in addition to seeds.
	known knownEndpoints
	// isSufficient, if set, ends the round early. Members that have not responded by then count as unreachable.
	isSufficient func(Health) bool
	// removed are endpoints that are probed only if takeRequiredEndpoints returns them.
	// The default is the removals that the Cluster has sent.
	removed map[endpoint]ID

	seeds   []endpoint
	results map[endpoint]probeResult
}

// probeCluster probes the configured and known endpoints, and then the client URLs in each member list as it arrives.
// All probes share one timeout. Only this goroutine accesses round.results.
func (c *Cluster) probeCluster(ctx context.Context, round probeRound) (Health, error) {
	if err := c.validate(); err != nil {
		return Health{}, err
	}
	if known := c.loadKnownEndpoints(); known.clusterID != 0 {
		round.known = round.known.merge(known)
	}
	round.seeds, round.results = c.seeds, map[endpoint]probeResult{}
	if round.removed == nil {
		round.removed = c.listRemovedEndpoints(upgrade.State{})
	}
	roundCtx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	var probes sync.WaitGroup
	defer probes.Wait()
	defer cancel()
	updates, done := make(chan probeResult), make(chan struct{})
	defer close(done)
	report := func(result probeResult) {
		select {
		case updates <- result:
		case <-done:
		}
	}
	startProbes := func(endpoints []endpoint) {
		for _, e := range endpoints {
			if _, started := round.results[e]; !started && round.removed[e] == 0 {
				round.results[e] = probeResult{endpoint: e}
				probes.Go(func() { report(c.probeEndpoint(roundCtx, e, round.withHTTP, report)) })
			}
		}
	}
	startProbes(slices.Concat(c.seeds, round.known.endpoints))
	startProbes(round.takeRequiredEndpoints(Health{}))
	for {
		result := <-updates
		round.results[result.endpoint] = result
		h, err := round.buildHealth()
		for _, m := range h.filterMembers(func(m Member) bool { return m.Endpoint == "" }) {
			startProbes(parseAdvertisedURLs(m.ClientURLs))
		}
		startProbes(round.takeRequiredEndpoints(h))
		if h.HasQuorum() && round.known.clusterID == 0 && c.config.User != "" {
			c.storeKnownEndpoints(h.listKnownEndpoints()) // The probe of a learner requests its token from a voter.
		}
		if !round.isComplete(h, err) {
			continue
		}
		if ctx.Err() != nil {
			return Health{}, ctx.Err()
		}
		if h.HasQuorum() {
			c.storeKnownEndpoints(h.listKnownEndpoints())
		}
		return h, err
	}
}

func (r probeRound) listPending() []probeResult {
	return slices.DeleteFunc(slices.Collect(maps.Values(r.results)), func(p probeResult) bool { return p.isFinal })
}

// isComplete reports whether the round can end with h and err, without waiting for the pending probes.
func (r probeRound) isComplete(h Health, err error) bool {
	pending := r.listPending()
	isSeedWithoutStatus := func(p probeResult) bool { return p.status == nil && slices.Contains(r.seeds, p.endpoint) }
	switch {
	case len(pending) == 0:
		return true
	case err != nil:
		return false
	case h.ClusterID != r.known.clusterID && slices.ContainsFunc(pending, isSeedWithoutStatus):
		return false // The first observation waits for every seed, because one may belong to another cluster.
	}
	return !slices.ContainsFunc(h.Members, Member.isStartedButNotServing) || r.isSufficient != nil && r.isSufficient(h)
}

func (m Member) isStartedButNotServing() bool {
	return m.State != MemberServing && m.State != MemberUnstarted
}

// buildHealth combines the results received so far. The member list, the lock and the alarms come from the most
// up-to-date member: a serving one if there is any, and then the one with the highest Raft term and applied index.
func (r probeRound) buildHealth() (Health, error) {
	id, err := r.resolveClusterID()
	if err != nil {
		return Health{}, err
	}
	results := slices.DeleteFunc(slices.Collect(maps.Values(r.results)), func(p probeResult) bool {
		return p.status == nil || p.clusterID() != id
	})
	slices.SortFunc(results, func(a, b probeResult) int {
		return cmp.Or(compareBools(b.serving, a.serving), cmp.Compare(b.status.RaftTerm, a.status.RaftTerm),
			cmp.Compare(b.status.RaftAppliedIndex, a.status.RaftAppliedIndex),
			cmp.Compare(a.endpoint.String(), b.endpoint.String()))
	})
	i := slices.IndexFunc(results, func(p probeResult) bool { return len(p.members) > 0 })
	if i < 0 {
		return Health{}, r.newNoMemberListError()
	}
	best := results[i]
	h := Health{ClusterID: id, Kine: best.isKine(), Lock: best.lock, LockUnknown: best.lockReadDenied, Alarms: best.parseAlarms()}
	// A member that is already downgraded to 3.5 has no DowngradeInfo, so use the most up-to-date one that does.
	for _, p := range slices.Backward(results) {
		if downgrade := p.status.GetDowngradeInfo(); downgrade != nil {
			h.DowngradeTo = ""
			if downgrade.Enabled {
				h.DowngradeTo = extractSeries(downgrade.TargetVersion)
			}
		}
	}
	if best.serving {
		h.Leader = ID(best.status.Leader)
	}
	for _, listed := range best.members {
		h.Members = append(h.Members, r.buildMember(listed, results, best))
	}
	for _, p := range results { // An upgrade only raises the cluster version, so the highest is the latest.
		if cmp.Or(len(p.clusterVersion)-len(h.ClusterVersion), strings.Compare(p.clusterVersion, h.ClusterVersion)) > 0 {
			h.ClusterVersion = p.clusterVersion
		}
	}
	slices.SortFunc(h.Members, func(a, b Member) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	slices.SortFunc(h.Alarms, func(a, b Alarm) int { return cmp.Or(cmp.Compare(a.Member, b.Member), cmp.Compare(a.Type, b.Type)) })
	return h, nil
}

// resolveClusterID returns the cluster ID that the seeds report or, if none has responded, the known one.
func (r probeRound) resolveClusterID() (ID, error) {
	var first probeResult
	for _, e := range r.seeds {
		switch p := r.results[e]; {
		case p.status == nil:
		case first.status == nil:
			first = p
		case p.clusterID() != first.clusterID():
			return 0, upgrade.Errorf(upgrade.Invalid, ReasonClusterMismatch, "%s belongs to etcd cluster %s, but %s belongs to %s",
				first.endpoint, first.clusterID(), e, p.clusterID()).Unapplied().WithHint("use the endpoints of one cluster only")
		}
	}
	if first.status == nil {
		return r.known.clusterID, nil
	}
	return first.clusterID(), nil
}

// newNoMemberListError explains for each seed why it returned no member list.
func (r probeRound) newNoMemberListError() error {
	var errs []error
	for _, e := range r.seeds {
		isLearner := newBlockedError(ReasonUnreachable, "a learner cannot list the members").WithHint("use the endpoint of a voter")
		errs = append(errs, cmp.Or(r.results[e].err, isLearner).On(e.String()))
	}
	return errors.Join(errs...)
}

// buildMember combines an entry of the member list of best with that member's own result.
func (r probeRound) buildMember(listed *pb.Member, results []probeResult, best probeResult) Member {
	m := Member{
		ID: ID(listed.ID), Name: listed.Name, PeerURLs: listed.PeerURLs, ClientURLs: listed.ClientURLs, Learner: listed.IsLearner,
	}
	i := slices.IndexFunc(results, func(p probeResult) bool { return p.memberID() == m.ID })
	switch {
	case i < 0 && m.Name == "":
		m.State = MemberUnstarted
		return m
	case i < 0:
		m.State, m.Err = MemberUnreachable, r.newUnreachableError(m)
		return m
	}
	p := results[i]
	m.State, m.Err = MemberStalled, p.err
	switch {
	case p.serving && p.members == nil && !m.Learner:
		m.Err = newBlockedError(ReasonStalled, "member has not yet applied its promotion")
	case p.serving:
		m.State = MemberServing
		m.MemberListDiffers = p.members != nil && !maps.Equal(mapLearnerFlags(p.members), mapLearnerFlags(best.members))
	}
	m.Endpoint, m.Version, m.Leader, m.Term = p.endpoint.String(), p.status.Version, ID(p.status.Leader), p.status.RaftTerm
	m.StorageVersion = extractSeries(p.status.StorageVersion)
	m.CommitIndex, m.AppliedIndex, m.Revision = p.status.RaftIndex, p.status.RaftAppliedIndex, p.status.GetHeader().GetRevision()
	m.DBSize, m.DBSizeInUse, m.Quota = p.status.DbSize, p.status.DbSizeInUse, cmp.Or(p.status.DbSizeQuota, p.quota)
	return m
}

// newUnreachableError explains why m did not respond at its advertised client URLs.
func (r probeRound) newUnreachableError(m Member) *upgrade.Error {
	for _, e := range parseAdvertisedURLs(m.ClientURLs) {
		if p := r.results[e]; p.status != nil {
			return newBlockedError(ReasonUnreachable, "%s responds as member %s of cluster %s", e, p.memberID(), p.clusterID())
		} else if p.err != nil {
			return p.err
		}
	}
	return newBlockedError(ReasonUnreachable, "no response at %q", strings.Join(m.ClientURLs, ",")).
		WithHint("add an endpoint at which the member is reachable")
}

// mapLearnerFlags maps each member's ID to whether it is a learner.
func mapLearnerFlags(members []*pb.Member) map[uint64]bool {
	isLearner := map[uint64]bool{}
	for _, m := range members {
		isLearner[m.ID] = m.IsLearner
	}
	return isLearner
}

// fetchHashes sets the Hash of each serving voter, at the highest revision that all of them have reached.
func (c *Cluster) fetchHashes(ctx context.Context, h *Health) {
	h.HashesRequested = true
	if !h.HasQuorum() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, hashTimeout)
	defer cancel()
	voters := h.listServingVoters(0)
	revision := slices.MinFunc(voters, func(a, b Member) int { return cmp.Compare(a.Revision, b.Revision) }).Revision
	forEachConcurrently(h.Members, func(i int, m Member) {
		if !m.isServingVoter() {
			return
		}
		_ = c.callMember(m, func(conn *memberConn) error { // Findings reports a missing hash.
			resp, err := conn.maintenance.HashKV(ctx, &pb.HashKVRequest{Revision: revision})
			if err == nil {
				h.Members[i].Hash = &Hash{Sum: resp.Hash, CompactRevision: resp.CompactRevision, Revision: revision}
			}
			return err
		})
	})
}
