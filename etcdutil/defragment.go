package etcdutil

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// By default a member is defragmented if that frees defaultMinReclaim bytes and 1/reclaimDivisor of its database.
	defaultMinReclaim, reclaimDivisor = 8 << 20, 5
	// defaultRollingTimeout bounds a step that processes every member's database.
	defaultRollingTimeout = 2 * time.Hour
)

// FreeSpace returns the available bytes of the file system that holds the data of m, as [host.Host.FreeSpace] does.
type FreeSpace func(ctx context.Context, m Member) (uint64, error)

// Defragment is a step that defragments the voters one at a time, and only while all voters are serving. The leader
// is last, and transfers its leadership first. A member serves no client requests during its defragmentation.
type Defragment struct {
	Cluster *Cluster
	// MinReclaim is the minimum number of free bytes in a member's database for it to be defragmented.
	// The default is 20% of the database, and at least 8 MiB.
	MinReclaim int64
	// FreeSpace, if set, makes the step wait until a member's disk has space for the copy of the database that etcd
	// writes. If it is nil, each action's summary states that the free space is unknown.
	FreeSpace FreeSpace
	// AllowCorruptionRisk permits etcd versions that can corrupt a member if it receives a Raft snapshot during its
	// defragmentation.
	AllowCorruptionRisk bool
	// TimeLimit is the step's timeout. The default is 2 hours.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (Defragment) Name() string { return stepDefragment }

// Timeout implements [upgrade.TimeoutProvider].
func (d Defragment) Timeout() time.Duration { return cmp.Or(d.TimeLimit, defaultRollingTimeout) }

// Next implements [upgrade.Step].
func (d Defragment) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	h, pending, err := d.listPendingMembers(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if len(pending) == 0 {
		return upgrade.Done("no member needs defragmentation; the largest database is %s",
			formatSize(h.findLargestDatabase().DBSize)), nil
	}
	action, err := d.Cluster.newDefragmentAction(ctx, h, pending[0], d.FreeSpace, nil)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return d.Cluster.proposeUnderLock(h, s, action)
}

// listPendingMembers observes the cluster, and returns the members that remain to be defragmented, in order.
func (d Defragment) listPendingMembers(ctx context.Context, s upgrade.State) (Health, []Member, error) {
	if d.MinReclaim < 0 {
		return Health{}, nil, upgrade.BadInput("Defragment.MinReclaim must not be negative, got %d", d.MinReclaim)
	}
	h, err := d.Cluster.observeWithQuorum(ctx, s, nil)
	if err != nil {
		return h, nil, err
	}
	// A defragmentation continues after its caller times out or exits. That member is not serving, so this waits for it.
	if err := cmp.Or(h.checkConsistent(), checkAllServing(h.Voters())); err != nil {
		return h, nil, err
	}
	pending := slices.DeleteFunc(h.listUndefragmented(s), func(m Member) bool {
		return m.DBSize-m.DBSizeInUse < cmp.Or(d.MinReclaim, max(defaultMinReclaim, m.DBSize/reclaimDivisor))
	})
	if err := checkDefragmentSafe(h, pending, d.AllowCorruptionRisk); err != nil {
		return h, nil, err
	}
	return h, pending, nil
}

// checkDefragmentSafe rejects members whose version has [skew.DefectDefragCorrupts], unless allowRisk is set.
func checkDefragmentSafe(h Health, members []Member, allowRisk bool) error {
	for _, m := range members {
		version, _ := skew.ParseEtcd(m.Version) // An unknown version has no known defect.
		if !allowRisk && len(h.Voters()) > 1 && (skew.Policy{}).HasDefect(version, skew.DefectDefragCorrupts) {
			return upgrade.Errorf(upgrade.Invalid, skew.ReasonKnownBadRelease,
				"etcd %s can corrupt a member that receives a Raft snapshot during a defragmentation", m.Version).
				On(m.subject()).Unapplied().WithHint("upgrade to the latest patch release first, or set AllowCorruptionRisk")
		}
	}
	return nil
}

// Preview implements [upgrade.Previewer].
func (d Defragment) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	h, pending, err := d.listPendingMembers(ctx, s)
	var actions []upgrade.Action
	for _, m := range pending {
		if len(h.Voters()) > 1 {
			actions = append(actions, h.previewTransfer(m)...)
		}
		actions = append(actions, h.describeDefragment(m, d.FreeSpace))
	}
	return actions, err
}

// Cleanup implements [upgrade.Cleaner].
func (d Defragment) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return d.Cluster.ReleaseLock(ctx, s)
}

// listUndefragmented returns the serving voters that the step has not defragmented, with the leader last.
func (h Health) listUndefragmented(s upgrade.State) []Member {
	isDone := func(m Member) bool { return s.Returned(defragmentActionID(m)) }
	return h.sortLeaderLast(slices.DeleteFunc(h.listServingVoters(0), isDone))
}

func (h Health) findLargestDatabase() Member {
	return slices.MaxFunc(h.Members, func(a, b Member) int { return cmp.Compare(a.DBSize, b.DBSize) })
}

func (h Health) describeDefragment(m Member, free FreeSpace) upgrade.Action {
	a := upgrade.Action{
		ID: defragmentActionID(m), Repeatable: true, Timeout: databaseActionTimeout,
		Summary: fmt.Sprintf("defragment %s: %s, with %s in use", m, formatSize(m.DBSize), formatSize(m.DBSizeInUse)),
	}
	if free == nil {
		a.Summary += "; free disk space unknown"
	}
	if len(h.listServingVoters(m.ID)) == 0 {
		a.Outage = "etcd is unavailable during the defragmentation"
	}
	return a
}

// newDefragmentAction returns the action that defragments m or, while m is the leader, a leadership transfer.
// If prepare is not nil, it runs on the connection to m before the defragmentation.
func (c *Cluster) newDefragmentAction(
	ctx context.Context, h Health, m Member, free FreeSpace, prepare func(context.Context, *memberConn) error,
) (upgrade.Action, error) {
	if free != nil {
		available, err := free(ctx, m)
		if err != nil {
			return upgrade.Action{}, newBlockedError(ReasonDiskFull, "reading the free disk space: %w", err).On(m.subject())
		}
		// etcd fills the pages of the copy to 90%, and the WAL grows during the defragmentation.
		if required := m.DBSizeInUse + m.DBSizeInUse/4; available < uint64(required) {
			return upgrade.Action{}, newBlockedError(ReasonDiskFull, "not enough free disk space for a copy of the database").
				On(m.subject()).WithHint("make " + formatSize(required) + " available")
		}
	}
	if m.ID == h.Leader && len(h.listServingVoters(m.ID)) > 0 {
		return c.newTransferAction(h, m.ID, 0)
	}
	action := h.describeDefragment(m, free)
	action.Run = func(ctx context.Context) error {
		return c.callMember(m, func(conn *memberConn) error {
			if prepare != nil {
				if err := prepare(ctx, conn); err != nil {
					return err
				}
			}
			_, err := conn.maintenance.Defragment(ctx, &pb.DefragmentRequest{})
			// etcd returns I/O errors with the code Unknown.
			if result, ok := status.FromError(err); ok && result.Code() == codes.Unknown {
				return upgrade.Errorf(upgrade.Failed, ReasonDefragmentFailed, "%s", result.Message()).
					On(m.subject()).WithHint("check the member's disk and log")
			}
			return err
		})
	}
	return action, nil
}
