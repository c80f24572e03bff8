package backup

import (
	"context"
	"errors"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
)

const statusInterval = time.Second

// Status is the progress of a [Writer].
type Status struct {
	// Revision is the last durable revision, or 0 if there is none yet. Lineage is the one that it belongs to.
	Revision int64 `json:"revision"`
	Lineage  int   `json:"lineage"`
	// Age is the time since the writer received Revision. It grows while the source is idle.
	Age time.Duration `json:"age"`
	// Lag is the time since the archive was last known to have every acknowledged write. It stays near one second while
	// the backup works, even if the source is idle, so alert on it. Before the first base it is the time since the start.
	Lag time.Duration `json:"lag"`
	// BaseRevision and BaseTime are those of the newest base.
	BaseRevision int64     `json:"baseRevision"`
	BaseTime     time.Time `json:"baseTime,omitzero"`
	// BufferedBytes is the size of the changes that wait for the store. It is at most 64 MiB.
	BufferedBytes int64 `json:"bufferedBytes"`
	// Err has the errors that the writer is currently retrying.
	Err error `json:"-"`
}

// task is an activity of a run that fails and recovers independently of the others.
type task int

const (
	taskSource task = iota
	taskUpload
	taskBase
	taskAttachments
	taskPrune
	taskCount
)

// recordResult publishes the result of a task's latest attempt. It stops the run if another writer has taken over.
func (r *writerRun) recordResult(ctx context.Context, t task, err error) {
	if errors.Is(err, archive.ReasonOtherWriter) {
		r.stop(err)
	}
	if ctx.Err() != nil {
		return
	}
	r.errorsLock.Lock()
	defer r.errorsLock.Unlock()
	r.errors[t] = err
	notify(r.statusChanged)
}

// reportStatus calls OnStatus until ctx ends.
func (r *writerRun) reportStatus(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.statusChanged:
		case <-time.After(statusInterval):
		}
		if r.OnStatus != nil {
			r.callbackLock.Lock()
			r.OnStatus(r.buildStatus())
			r.callbackLock.Unlock()
		}
	}
}

func (r *writerRun) buildStatus() Status {
	queue := r.queue.readState()
	status := Status{Lag: time.Since(r.startTime), BufferedBytes: queue.size}
	if !queue.syncTime.IsZero() {
		status.Lag = time.Since(queue.syncTime)
	}
	if log := r.log.Load(); log != nil && log.Head().Lineage > 0 {
		head := log.Head()
		status.Revision, status.Lineage, status.Age = head.Revision, head.Lineage, max(0, time.Since(head.Time))
		status.BaseRevision, status.BaseTime = head.BaseRevision, head.BaseTime
	}
	r.errorsLock.Lock()
	defer r.errorsLock.Unlock()
	status.Err = errors.Join(r.errors[:]...)
	return status
}
