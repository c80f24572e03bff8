package backup

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/quorate-go/quorate/datastore/archive"
)

const (
	// maxQueueSize limits the bytes that wait for the store. Beyond it the changes wait in the source's own history.
	maxQueueSize = 64 << 20
	// maxSegmentSize limits the bytes of a segment with more than one record.
	maxSegmentSize = 4 << 20
	// queuedRecordOverhead approximates the memory of a queuedRecord and its map, without their content.
	queuedRecordOverhead = 512
)

type queuedRecord struct {
	archive.Record
	metadata map[string]string
	size     int64
	// confirmedAt becomes the queue's syncTime when this record is durable.
	confirmedAt time.Time
}

// changeQueue holds the records that are not yet durable. It has one producer and one consumer.
type changeQueue struct {
	capacity *semaphore.Weighted
	// added has a value if a record has been added since the consumer last received from it.
	added chan struct{}

	mu      sync.Mutex
	records []queuedRecord
	size    int64
	// end is the position after the last added record, and endTime is that record's time.
	end     position
	endTime time.Time
	// syncTime is the latest time before which every acknowledged write is known to be durable.
	syncTime time.Time
}

func newChangeQueue() *changeQueue {
	return &changeQueue{capacity: semaphore.NewWeighted(maxQueueSize), added: make(chan struct{}, 1)}
}

// reset moves an empty queue to the head of the archive.
func (q *changeQueue) reset(head archive.Head) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.end, q.endTime = position{head.Revision, head.Metadata}, head.Time
	if q.syncTime.IsZero() && head.Time.Before(time.Now()) {
		q.syncTime = head.Time
	}
}

func (q *changeQueue) add(ctx context.Context, record archive.Record, metadata map[string]string) error {
	size := queuedRecordOverhead + cap(record.Data)
	for _, value := range metadata {
		size += len(value)
	}
	queued := queuedRecord{Record: record, metadata: metadata, size: min(int64(size), maxQueueSize)}
	if err := q.capacity.Acquire(ctx, queued.size); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	// The archive searches by time, so times must not decrease when the wall clock is stepped back.
	if queued.Time = queued.Time.Round(0); queued.Time.Before(q.endTime) {
		queued.Time = q.endTime
	}
	if queued.Revision == q.end.revision && queued.Time.Equal(q.endTime) { // A repeated revision needs a later time.
		queued.Time = queued.Time.Add(time.Nanosecond)
	}
	q.records, q.size = append(q.records, queued), q.size+queued.size
	q.end, q.endTime = position{record.Revision, metadata}, queued.Time
	notify(q.added)
	return nil
}

func (q *changeQueue) confirm(checkTime time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.records) == 0 {
		q.syncTime = checkTime
	} else {
		q.records[len(q.records)-1].confirmedAt = checkTime
	}
}

// peekSegment returns the oldest records that fit a segment, and the metadata of the last one.
func (q *changeQueue) peekSegment() (records []archive.Record, metadata map[string]string, isFull bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var size int64
	for _, queued := range q.records {
		if size += queued.size; size > maxSegmentSize && len(records) > 0 {
			return records, metadata, true
		}
		records, metadata = append(records, queued.Record), queued.metadata
	}
	return records, metadata, false
}

// removeDurable removes the oldest count records.
func (q *changeQueue) removeDurable(count int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, queued := range q.records[:count] {
		q.capacity.Release(queued.size)
		q.size -= queued.size
		if !queued.confirmedAt.IsZero() {
			q.syncTime = queued.confirmedAt
		}
	}
	clear(q.records[:count])
	q.records = q.records[count:]
}

// queueState is a consistent copy of the fields of a changeQueue.
type queueState struct {
	size     int64
	end      position
	syncTime time.Time
}

func (q *changeQueue) readState() queueState {
	q.mu.Lock()
	defer q.mu.Unlock()
	return queueState{q.size, q.end, q.syncTime}
}

// notify sends to a channel with a capacity of 1, unless it is full.
func notify(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
