package etcdutil

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	// lockSubject is the subject of errors about the lock.
	lockSubject = "the cluster lock"
	// unreadableRunID is the run ID reported for a lock whose value is corrupt. [BreakLock] accepts it.
	unreadableRunID = "unreadable"
)

// Holder identifies the run that holds the cluster lock. It is the cause of an error with [ReasonLocked].
type Holder struct {
	// RunID must remain the first field, because newReleaseAction compares the prefix of the JSON value.
	RunID    string    `json:"runID"`
	Pipeline string    `json:"pipeline,omitempty"`
	Host     string    `json:"host,omitempty"`
	Since    time.Time `json:"since"`
}

// Error describes the holder.
func (h *Holder) Error() string {
	run := fmt.Sprintf("run %s of pipeline %q", h.RunID, h.Pipeline)
	if h.Host != "" { // The lock of package k3s stores no host.
		run += " on " + h.Host
	}
	return fmt.Sprintf("%s has held the cluster lock since %s", run, h.Since.UTC().Format(time.RFC3339))
}

func (h *Holder) isRun(runID string) bool { return h != nil && h.RunID == runID }

func newLockedError(holder *Holder) error {
	return newBlockedError(ReasonLocked, "%w", holder).WithHint("let that run finish, or resume it. " +
		"If it was killed and has no journal, or if the lock comes from a restored snapshot, " +
		"break the lock with `etcd unlock " + holder.RunID + "` or etcdutil.BreakLock")
}

// Lock is a step that acquires the cluster lock and holds it until the run ends. The lock does not expire. A run that
// resumes after a crash still holds it, and any other run waits until it is released or [BreakLock] is called.
type Lock struct {
	Cluster *Cluster
}

// Name implements [upgrade.Step].
func (Lock) Name() string { return stepLock }

// Next implements [upgrade.Step].
func (l Lock) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return l.Cluster.TakeLock(ctx, s)
}

// Cleanup implements [upgrade.Cleaner].
func (l Lock) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return l.Cluster.ReleaseLock(ctx, s)
}

// TakeLock acquires the cluster lock for a custom step. It returns Done if the run holds the lock, and an action that
// acquires the lock if it is free. It fails with [ReasonLocked] if another run holds the lock, and with
// [upgrade.ReasonLockLost] if this run's lock was broken.
//
// Call it in Next after the step's guards, which then run again under the lock. Also call [Cluster.ReleaseLock] in the
// step's Cleanup method and [Cluster.CheckLock] in its CheckLock method.
//
//	if d, err := c.TakeLock(ctx, s); err != nil || !d.IsDone() {
//		return d, err
//	}
func (c *Cluster) TakeLock(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	h, err := c.observeWithQuorum(ctx, s, Health.HasQuorum)
	switch {
	case err != nil:
		return upgrade.Decision{}, err
	case h.Lock.isRun(s.RunID):
		return confirmLock(h, s, upgrade.Done("this run holds the cluster lock")), nil
	}
	return c.proposeAcquire(h, s)
}

// proposeUnderLock proposes action if the run holds the lock, and otherwise proposes to acquire the lock.
func (c *Cluster) proposeUnderLock(h Health, s upgrade.State, action upgrade.Action) (upgrade.Decision, error) {
	if !h.Lock.isRun(s.RunID) {
		return c.proposeAcquire(h, s)
	}
	d, err := h.proposeAction(action)
	return confirmLock(h, s, d), err
}

// confirmLock returns next, unless the step's acquire request has no recorded success. In that case it first records
// that the run holds the lock, so that a lock that is broken later is distinguishable from one that was never acquired.
func confirmLock(h Health, s upgrade.State, next upgrade.Decision) upgrade.Decision {
	if acquire, ok := s.Attempt(actionLock); ok && acquire.Outcome != upgrade.OutcomeReturned && !s.Planning {
		next, _ = h.proposeAction(upgrade.Action{ID: actionLock, Summary: "record that this run holds the cluster lock"})
	}
	return next
}

func (c *Cluster) proposeAcquire(h Health, s upgrade.State) (upgrade.Decision, error) {
	switch {
	case c.hasTakenLock(h, s):
		return upgrade.Decision{}, newLockLostError(s.RunID, h.Lock)
	case h.Lock != nil:
		return upgrade.Decision{}, newLockedError(h.Lock)
	case h.hasAlarm(AlarmNoSpace):
		return upgrade.Decision{}, newBlockedError(ReasonNoSpace,
			"cannot acquire the cluster lock while the NOSPACE alarm is active").WithHint(hintNoSpace)
	}
	return h.proposeAction(upgrade.Action{
		ID: actionLock, Summary: "acquire the cluster lock", Repeatable: true, Timeout: c.writeTimeout(),
		Run: func(ctx context.Context) error { return c.acquireLock(ctx, h.selectGateway(), s) },
	})
}

// acquireLock creates lockKey if it does not exist. It also succeeds if the run already holds the lock.
func (c *Cluster) acquireLock(ctx context.Context, gateway Member, s upgrade.State) error {
	if s.RunID == "" {
		return upgrade.BadInput("State.RunID is required to acquire the cluster lock")
	}
	hostname, _ := os.Hostname() // The name is informational.
	value, err := json.Marshal(Holder{
		RunID: s.RunID, Pipeline: s.Pipeline, Host: hostname, Since: s.Now.UTC().Truncate(time.Second),
	})
	if err != nil {
		return err
	}
	return c.callMember(gateway, func(conn *memberConn) error {
		isFree := clientv3.Compare(clientv3.CreateRevision(lockKey), "=", 0)
		resp, err := conn.kv.Txn(ctx).If(isFree).
			Then(clientv3.OpPut(lockKey, string(value))).Else(clientv3.OpGet(lockKey)).Commit()
		if err != nil || resp.Succeeded {
			return err
		}
		if holder := decodeHolder((*clientv3.GetResponse)(resp.Responses[0].GetResponseRange())); !holder.isRun(s.RunID) {
			return newLockedError(holder)
		}
		return nil
	})
}

// ReleaseLock implements Cleanup for a step that calls [Cluster.TakeLock]. Only the step that acquired the lock
// releases it, so the Cleanup of every later step runs under the lock.
//
// It sends the delete transaction without reading the lock first. The transaction compares the run ID, so it cannot
// delete another run's lock. etcd orders it after any in-flight acquire request, and applies it once the cluster is
// available again, even if the caller has exited.
func (c *Cluster) ReleaseLock(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	acquire, ok := s.Attempt(actionLock)
	if !ok {
		return upgrade.Done("this step did not acquire the cluster lock"), nil
	}
	if err := c.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	last, _ := findLatestAttempt(s, actionLock, actionUnlock)
	if last.ID == actionLock && acquire.Outcome != upgrade.OutcomeNotApplied {
		return upgrade.Do(c.newReleaseAction(s.RunID, c.listLockEndpoints(s))), nil
	}
	h, err := c.observeWithQuorum(ctx, s, Health.HasQuorum)
	switch {
	case err != nil:
		return upgrade.Decision{}, err
	// An acquire request with an unknown outcome may still be in flight. Only a committed release is ordered after it.
	case !h.Lock.isRun(s.RunID) && (acquire.Outcome != upgrade.OutcomeUnknown || s.Returned(actionUnlock)):
		return upgrade.Done("the cluster lock is released"), nil
	}
	return h.proposeAction(c.newReleaseAction(s.RunID, h.selectGateway().listEndpoints()))
}

// newReleaseAction returns the action that deletes the lock, in a single request, if the run runID holds it.
func (c *Cluster) newReleaseAction(runID string, endpoints []endpoint) upgrade.Action {
	prefix := `{"runID":` + string(encodeJSON(runID))
	return upgrade.Action{
		ID: actionUnlock, Summary: "release the cluster lock", Repeatable: true, Timeout: c.writeTimeout(),
		Run: func(ctx context.Context) error {
			return c.deleteLock(ctx, endpoints,
				clientv3.Compare(clientv3.Value(lockKey), ">", prefix),
				clientv3.Compare(clientv3.Value(lockKey), "<", clientv3.GetPrefixRangeEnd(prefix)))
		},
	}
}

// deleteLock deletes lockKey if all conditions hold, through the first of endpoints that responds.
func (c *Cluster) deleteLock(ctx context.Context, endpoints []endpoint, conditions ...clientv3.Cmp) error {
	_, err := callAnyEndpoint(ctx, c, endpoints, func(ctx context.Context, conn *memberConn) (*clientv3.TxnResponse, error) {
		return conn.kv.Txn(ctx).If(conditions...).Then(clientv3.OpDelete(lockKey)).Commit()
	})
	if err != nil {
		return classifyCallError(err, lockSubject)
	}
	return nil
}

// fetchLock reads lockKey linearizably, through the first of endpoints that responds.
func (c *Cluster) fetchLock(ctx context.Context, endpoints []endpoint, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), c.config.Timeout)
	defer cancel()
	resp, err := callAnyEndpoint(ctx, c, endpoints, func(ctx context.Context, conn *memberConn) (*clientv3.GetResponse, error) {
		return conn.kv.Get(ctx, lockKey, opts...)
	})
	if err != nil {
		return nil, classifyCallError(err, lockSubject)
	}
	return resp, nil
}

// ObserveLock returns the holder of the cluster lock, or nil if the lock is free.
func ObserveLock(ctx context.Context, c *Cluster) (*Holder, error) {
	h, err := c.observeWithQuorum(ctx, upgrade.State{}, Health.HasQuorum)
	if err != nil {
		return nil, err
	}
	return h.Lock, nil
}

// BreakLock deletes the cluster lock if the run runID holds it. It returns nil if the lock is free, and fails with
// [ReasonLocked] if another run holds it.
//
// First make sure that the run's process has exited, and check for changes that it left incomplete. A run that is
// still alive starts no further action, but an action in flight can still take effect.
func BreakLock(ctx context.Context, c *Cluster, runID string) error {
	if runID = trimValue(runID); runID == "" {
		return upgrade.BadInput("BreakLock: runID is required")
	}
	h, err := c.observeWithQuorum(ctx, upgrade.State{}, Health.HasQuorum)
	if err != nil {
		return err
	}
	endpoints := h.selectGateway().listEndpoints()
	resp, err := c.fetchLock(ctx, endpoints)
	if err != nil || len(resp.Kvs) == 0 {
		return err
	}
	if holder := decodeHolder(resp); !holder.isRun(runID) {
		return newLockedError(holder)
	}
	ctx, cancel := context.WithTimeout(ctx, c.writeTimeout())
	defer cancel()
	// Compare the revision rather than the value's prefix, so that a corrupt value can be deleted too.
	return c.deleteLock(ctx, endpoints, clientv3.Compare(clientv3.ModRevision(lockKey), "=", resp.Kvs[0].ModRevision))
}

// readLockHolder reads lockKey through this member. It retries once if the leader changes during the read.
func (conn *memberConn) readLockHolder(ctx context.Context, opts ...clientv3.OpOption) (*Holder, error) {
	resp, err := conn.kv.Get(ctx, lockKey, opts...)
	if errors.Is(err, rpctypes.ErrLeaderChanged) {
		resp, err = conn.kv.Get(ctx, lockKey, opts...)
	}
	if err != nil {
		return nil, err
	}
	return decodeHolder(resp), nil
}

// decodeHolder returns nil if the lock is free. A corrupt value counts as a lock of the run unreadableRunID.
func decodeHolder(resp *clientv3.GetResponse) *Holder {
	if len(resp.Kvs) == 0 {
		return nil
	}
	var holder Holder
	if json.Unmarshal(resp.Kvs[0].Value, &holder) != nil || holder.RunID == "" {
		return &Holder{RunID: unreadableRunID}
	}
	return &holder
}
