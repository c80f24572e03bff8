package backup

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/etcddb"
)

const (
	// heartbeatInterval is the period of the linearizable read that shows whether the watch is up to date.
	heartbeatInterval = 500 * time.Millisecond
	// maxStalledHeartbeats limits the consecutive heartbeats at which the cluster is ahead and the watch has sent nothing.
	maxStalledHeartbeats = 120
)

func (s etcdSource) followChanges(ctx context.Context, start position, sink changeSink) error {
	return s.connect(ctx, func(c etcdConnection) error {
		w := &etcdWatch{etcdConnection: c, sink: sink, revision: start.revision, leases: leaseCache{}}
		return w.run(ctx, start.metadata)
	})
}

// etcdWatch follows the changes of all keys on one member.
type etcdWatch struct {
	etcdConnection
	sink   changeSink
	leases leaseCache
	// revision is the last one that was added to sink, and keyspace is the digest at it.
	revision int64
	keyspace *keyspaceDigest
	// events are those of an incomplete revision, which continues in the next fragment.
	events []*mvccpb.Event
	// heartbeatRevision is the cluster's revision at or after heartbeatTime, or 0 once the watch has reached it.
	heartbeatRevision int64
	heartbeatTime     time.Time
	stalledHeartbeats int
}

func (w *etcdWatch) run(ctx context.Context, metadata map[string]string) error {
	var receiver sync.WaitGroup
	defer receiver.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if err := w.readHeartbeat(ctx); err != nil { // This also obtains the token for the stream.
		return err
	}
	// The watch is created before the history is verified. If the member is replaced in between, the watch fails.
	stream, err := w.createWatch(ctx, cancel)
	if err != nil {
		return err
	}
	if err := w.verifyHistory(ctx, metadata); err != nil {
		return err
	}
	responses := make(chan *pb.WatchResponse)
	var receiveErr error
	receiver.Go(func() {
		defer close(responses)
		receiveErr = receiveResponses(ctx, stream, responses)
	})
	heartbeats := time.NewTicker(heartbeatInterval)
	defer heartbeats.Stop()
	for err == nil {
		if w.heartbeatRevision != 0 && w.revision >= w.heartbeatRevision {
			w.sink.confirm(w.heartbeatTime)
			w.heartbeatRevision = 0
		}
		select {
		case <-heartbeats.C:
			err = w.readHeartbeat(ctx)
		case response, isOpen := <-responses:
			if !isOpen {
				return receiveErr
			}
			err = w.handleResponse(ctx, response)
			w.stalledHeartbeats = 0
		}
	}
	return err
}

// createWatch returns when the member has created the watch. It calls cancel, which must end ctx, after a timeout.
func (w *etcdWatch) createWatch(ctx context.Context, cancel context.CancelCauseFunc) (pb.Watch_WatchClient, error) {
	defer time.AfterFunc(requestTimeout, func() { cancel(context.DeadlineExceeded) }).Stop()
	stream, err := pb.NewWatchClient(w.conn).Watch(clientv3.WithRequireLeader(ctx), acceptLargeResponses)
	if err != nil {
		return nil, err
	}
	request := &pb.WatchCreateRequest{Key: allKeys, RangeEnd: allKeys, StartRevision: w.revision + 1, Fragment: true}
	// Recv returns the cause of a failed Send.
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}})
	response, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	return stream, w.checkCanceled(response)
}

func receiveResponses(ctx context.Context, stream pb.Watch_WatchClient, responses chan<- *pb.WatchResponse) error {
	for {
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		select {
		case responses <- response:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// verifyHistory sets w.keyspace, and returns a *historyError unless the cluster had the archive's keys at w.revision.
func (w *etcdWatch) verifyHistory(ctx context.Context, metadata map[string]string) (err error) {
	if id := w.health.ClusterID.String(); id != metadata[metadataCluster] {
		return newHistoryError(archive.NewLineage, "etcd's cluster ID has changed from %s to %s", metadata[metadataCluster], id)
	}
	w.keyspace, err = w.scanKeyspace(ctx, w.revision)
	switch {
	case errors.Is(err, rpctypes.ErrCompacted):
		return w.newCompactedError()
	case errors.Is(err, rpctypes.ErrFutureRev):
		return newHistoryError(archive.NewLineage, "etcd's revision is below %d, so it was restored", w.revision)
	case err == nil && w.keyspace.String() != metadata[metadataKeyspace]:
		return newHistoryError(archive.NewLineage, "etcd has other keys at revision %d, so it was restored", w.revision)
	}
	return err
}

func (w *etcdWatch) newCompactedError() error {
	return newHistoryError(archive.Gap, "etcd has compacted the changes after revision %d, or was restored", w.revision)
}

func (w *etcdWatch) checkCanceled(response *pb.WatchResponse) error {
	switch {
	case response.CompactRevision != 0:
		return w.newCompactedError()
	case response.Canceled:
		return fmt.Errorf("etcd has canceled the watch: %s", response.CancelReason)
	}
	return nil
}

// readHeartbeat fails if the member has lost its quorum or stopped responding, which a watch alone does not show.
func (w *etcdWatch) readHeartbeat(ctx context.Context) error {
	startTime := time.Now()
	response, err := w.readRange(ctx, &pb.RangeRequest{Key: allKeys, CountOnly: true}, requestTimeout)
	switch {
	case err != nil:
		return err
	case w.heartbeatRevision == 0:
		w.heartbeatRevision, w.heartbeatTime = response.GetHeader().GetRevision(), startTime
	case w.stalledHeartbeats == maxStalledHeartbeats:
		return newHistoryError(archive.Gap, "etcd is at revision %d, but its watch has no changes after revision %d",
			w.heartbeatRevision, w.revision)
	default:
		w.stalledHeartbeats++
	}
	return nil
}

// handleResponse adds each complete revision to the sink.
func (w *etcdWatch) handleResponse(ctx context.Context, response *pb.WatchResponse) error {
	receiveTime := time.Now()
	if err := w.checkCanceled(response); err != nil {
		return err
	}
	if err := w.leases.refresh(ctx, pb.NewLeaseClient(w.conn), response.Events); err != nil {
		return err
	}
	for _, event := range response.Events {
		if len(w.events) > 0 && event.Kv.ModRevision != w.events[0].Kv.ModRevision {
			if err := w.addRevision(ctx, receiveTime); err != nil {
				return err
			}
		}
		w.events = append(w.events, event)
	}
	if response.Fragment || len(w.events) == 0 {
		return nil
	}
	return w.addRevision(ctx, receiveTime)
}

// addRevision converts w.events to a record.
func (w *etcdWatch) addRevision(ctx context.Context, receiveTime time.Time) error {
	record := archive.Record{Revision: w.events[0].Kv.ModRevision, Time: receiveTime}
	if record.Revision != w.revision+1 { // Every revision has an event, except those that a restore skips.
		return newHistoryError(archive.Gap, "etcd's revision has jumped from %d to %d", w.revision, record.Revision)
	}
	for i, event := range w.events {
		isTombstone := event.Type == clientv3.EventTypeDelete
		w.keyspace.apply(event.Kv, isTombstone)
		record.Data = etcdChange{
			recordKey: etcddb.EncodeRecordKey(record.Revision, int64(i), isTombstone),
			encoded:   etcddb.EncodeKeyValue(event.Kv, isTombstone),
			leaseTTL:  w.leases[event.Kv.Lease].ttl,
		}.appendTo(record.Data)
	}
	w.revision, w.events = record.Revision, nil
	return w.sink.add(ctx, record, map[string]string{
		metadataCluster: w.health.ClusterID.String(), metadataKeyspace: w.keyspace.String(),
	})
}
