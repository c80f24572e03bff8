package etcdutil

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	summaryTestWrite = "write through each voter"
	// maxQuotaPercent is the maximum size of a defragmented database, in percent of its quota. Above it the alarm
	// would be raised again immediately.
	maxQuotaPercent = 95
)

// RecoverSpace is a step that recovers a cluster from the NOSPACE alarm. It compacts all history, defragments the
// voters one at a time, checks that they are below their quotas, disarms the alarm and writes through each voter.
// If live keys fill the quota, it fails with [ReasonQuotaFull]. If the alarm is not active, it only tests a write.
//
// The alarm prevents writing the cluster lock, so the step neither acquires nor checks it. It is safe to run
// concurrently with another run: it stops no process and changes no membership, and a member still votes during its
// defragmentation.
type RecoverSpace struct {
	Cluster *Cluster
	// FreeSpace is as for [Defragment].
	FreeSpace FreeSpace
	// AllowCorruptionRisk is as for [Defragment].
	AllowCorruptionRisk bool
	// TimeLimit is the step's timeout. The default is 2 hours.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (RecoverSpace) Name() string { return stepRecoverSpace }

// Timeout implements [upgrade.TimeoutProvider].
func (r RecoverSpace) Timeout() time.Duration { return cmp.Or(r.TimeLimit, defaultRollingTimeout) }

// Next implements [upgrade.Step].
func (r RecoverSpace) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	h, err := r.Cluster.observeForStep(ctx, s, probeRound{withHTTP: true})
	if err == nil {
		err = h.checkConsistent()
	}
	if err == nil {
		// Wait for a member whose defragmentation may still be running, but not for one whose process has exited.
		err = checkAllServing(h.filterMembers(func(m Member) bool {
			a, ok := s.Attempt(defragmentActionID(m))
			return ok && a.Outcome == upgrade.OutcomeUnknown && !isConnectionRefused(m.newNotServingError())
		}))
	}
	if err != nil {
		return upgrade.Decision{}, err
	}
	hasAlarm, pending := h.hasAlarm(AlarmNoSpace), h.listUndefragmented(s)
	switch {
	case !hasAlarm && s.Returned(actionTestWrite):
		return newRecoveredDecision(h), nil
	case !hasAlarm:
		return h.proposeAction(r.newTestWriteAction(h))
	case len(pending) > 0:
		if err := checkDefragmentSafe(h, pending, r.AllowCorruptionRisk); err != nil {
			return upgrade.Decision{}, err
		}
		action, err := r.Cluster.newDefragmentAction(ctx, h, pending[0], r.FreeSpace, compactHistory)
		if err != nil {
			return upgrade.Decision{}, err
		}
		if action.ID != actionMoveLeader {
			action.Summary, action.PointOfNoReturn = "compact the history and "+action.Summary, true
		}
		return h.proposeAction(action)
	}
	for _, m := range h.listServingVoters(0) {
		if m.Quota > 0 && m.DBSize > m.Quota/100*maxQuotaPercent || m.Quota == 0 && h.hasRaisedAlarmAgain(s, m) {
			return upgrade.Decision{}, newQuotaFullError(m)
		}
	}
	return h.proposeAction(r.newDisarmAction(h))
}

// newRecoveredDecision returns Done. Its message names each voter that is not serving, and so was not verified.
func newRecoveredDecision(h Health) upgrade.Decision {
	largest := h.findLargestDatabase()
	decision := upgrade.Done("writes succeed; the largest database is %s, %d%% of its quota",
		formatSize(largest.DBSize), 100*largest.DBSize/cmp.Or(largest.Quota, defaultQuota))
	if unavailable := h.listUnavailableVoters(); len(unavailable) > 0 {
		decision.Message += "; warning: unavailable voters can raise the alarm again: " + formatMembers(unavailable)
	}
	return decision
}

// hasRaisedAlarmAgain reports whether m has the alarm although the step defragmented it and then disarmed the alarm.
// If the quota is unknown, this is the evidence that live keys fill it. A member that was defragmented only after the
// disarm, because it was unavailable before, does not count.
func (h Health) hasRaisedAlarmAgain(s upgrade.State, m Member) bool {
	last, _ := findLatestAttempt(s, defragmentActionID(m), actionDisarm)
	return last.ID == actionDisarm && s.Returned(actionDisarm) &&
		slices.Contains(h.Alarms, Alarm{Member: m.ID, Type: AlarmNoSpace})
}

func newQuotaFullError(m Member) error {
	return upgrade.Errorf(upgrade.Failed, ReasonQuotaFull, "live keys use %s and fill the quota", formatSize(m.DBSize)).
		On(m.subject()).WithHint("delete keys, which the alarm permits, or raise --quota-backend-bytes; then run the recovery again")
}

// compactHistory compacts to the current revision, and waits until the member has applied that to its database.
// It also succeeds if the revision is already compacted.
func compactHistory(ctx context.Context, conn *memberConn) error {
	resp, err := conn.kv.Get(ctx, testKey)
	if err != nil {
		return err
	}
	_, err = conn.kv.Compact(ctx, resp.Header.Revision, clientv3.WithCompactPhysical())
	if !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	return nil
}

func (r RecoverSpace) newDisarmAction(h Health) upgrade.Action {
	return upgrade.Action{
		ID: actionDisarm, Summary: "disarm the NOSPACE alarm", Repeatable: true, Timeout: r.Cluster.writeTimeout(),
		Run: func(ctx context.Context) error {
			return r.Cluster.callMember(h.selectGateway(), func(conn *memberConn) error {
				for _, alarm := range h.Alarms {
					request := &pb.AlarmRequest{
						Action: pb.AlarmRequest_DEACTIVATE, MemberID: uint64(alarm.Member), Alarm: pb.AlarmType_NOSPACE,
					}
					if _, err := conn.maintenance.Alarm(ctx, request); err != nil {
						return err
					}
				}
				return nil
			})
		},
	}
}

func (r RecoverSpace) newTestWriteAction(h Health) upgrade.Action {
	return upgrade.Action{
		ID: actionTestWrite, Summary: summaryTestWrite, Repeatable: true, Timeout: r.Cluster.writeTimeout(),
		Run: func(ctx context.Context) error {
			for _, m := range h.listServingVoters(0) { // Each member checks its own quota.
				err := r.Cluster.callMember(m, func(conn *memberConn) error {
					if _, err := conn.kv.Put(ctx, testKey, ""); err != nil {
						return err
					}
					_, err := conn.kv.Delete(ctx, testKey)
					return err
				})
				if err != nil {
					return err
				}
			}
			return nil
		},
	}
}
