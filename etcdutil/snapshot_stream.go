package etcdutil

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/quorate-go/quorate/upgrade"
)

// progressInterval is the number of received bytes between progress events.
const progressInterval = 64 << 20

// WriteSnapshot writes a snapshot of the cluster to output. It selects the source as [Snapshot] does, and needs a quorum.
// The output is complete and its digest is verified only if the error is nil.
func WriteSnapshot(ctx context.Context, c *Cluster, output io.Writer) (file SnapshotFile, err error) {
	if output == nil {
		return file, upgrade.BadInput("WriteSnapshot: output must not be nil")
	}
	_, source, err := c.selectSnapshotSource(ctx, upgrade.State{}, false)
	if err != nil {
		return file, err
	}
	err = c.callMember(source, func(conn *memberConn) error {
		streamCtx, cancel := context.WithCancel(ctx)
		defer cancel()
		content, err := conn.openSnapshot(streamCtx, cancel, source)
		if err != nil {
			return err
		}
		content.onVerified = func(verified SnapshotFile) error {
			file = verified
			return nil
		}
		if _, err = io.Copy(output, content); err != nil && !errors.Is(err, content.err) {
			return upgrade.Errorf(upgrade.Failed, ReasonSnapshotNotSaved, "write the snapshot: %w", err)
		}
		return err
	})
	if err != nil {
		return SnapshotFile{}, cmp.Or(ctx.Err(), err)
	}
	return file, nil
}

// selectSnapshotSource observes the cluster and returns the member to take a snapshot of. It prefers a serving voter,
// then a follower to keep the load off the leader, then the highest applied index.
func (c *Cluster) selectSnapshotSource(ctx context.Context, s upgrade.State, allowStale bool) (Health, Member, error) {
	hasServingFollower := func(h Health) bool { return len(h.listServingVoters(h.Leader)) > 0 }
	h, err := c.observeForStep(ctx, s, probeRound{isSufficient: hasServingFollower})
	if err != nil {
		return h, Member{}, err
	}
	if !h.HasQuorum() && !allowStale {
		return h, Member{}, h.newNoQuorumError()
	}
	return h, slices.MaxFunc(h.Members, func(a, b Member) int {
		return cmp.Or(compareBools(a.isServingVoter(), b.isServingVoter()), compareBools(a.ID != h.Leader, b.ID != h.Leader),
			cmp.Compare(a.AppliedIndex, b.AppliedIndex))
	}), nil
}

// openSnapshot starts a snapshot stream from source. It calls cancel, which must end ctx, if the member stops sending.
func (conn *memberConn) openSnapshot(ctx context.Context, cancel context.CancelFunc, source Member) (*snapshotReader, error) {
	idleTimeout := 5 * conn.cluster.config.Timeout
	idleTimer := time.AfterFunc(idleTimeout, cancel)
	defer idleTimer.Stop()
	if source.isServingVoter() { // A linearizable read ensures that the snapshot has every acknowledged write.
		if _, err := conn.readLockHolder(ctx); err != nil {
			return nil, err
		}
	}
	stream, err := conn.maintenance.Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return nil, err
	}
	var received int64
	return &snapshotReader{receiveChunk: func() ([]byte, error) {
		idleTimer.Reset(idleTimeout)
		resp, err := stream.Recv()
		idleTimer.Stop()
		blob := resp.GetBlob()
		if received += int64(len(blob)); received%progressInterval < int64(len(blob)) {
			upgrade.Progress(ctx, "%s of %s", formatSize(received), formatSize(received+int64(resp.RemainingBytes)))
		}
		return blob, err
	}}, nil
}

// snapshotReader reads a snapshot stream. It returns io.EOF only if the digest is valid, so that host.Host.WriteFile
// never publishes a corrupt snapshot.
type snapshotReader struct {
	receiveChunk func() ([]byte, error)
	// onVerified is called after the digest is verified. If it returns an error, Read returns that instead of io.EOF.
	onVerified func(SnapshotFile) error
	pending    []byte
	verifier   snapshotVerifier
	err        error
}

func (r *snapshotReader) Read(p []byte) (int, error) {
	for len(r.pending) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.pending, r.err = r.receiveChunk()
		_, _ = r.verifier.Write(r.pending)
		if errors.Is(r.err, io.EOF) {
			if file, err := r.verifier.verifyDigest(); err != nil {
				r.err = upgrade.Errorf(upgrade.Transient, ReasonBadSnapshot, "received a corrupt snapshot: %w", err)
			} else if err := r.onVerified(file); err != nil {
				r.err = err
			}
		}
	}
	n := copy(p, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}
