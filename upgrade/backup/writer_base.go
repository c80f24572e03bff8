package backup

import (
	"context"
	"io"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/syncutil"
)

const (
	// baseStallTimeout bounds the time in which a base makes no progress. It includes a source's copy to a scratch file.
	baseStallTimeout = 15 * time.Minute
	// maxBaseBackoff limits the delay after a failed base, which is twice its duration to limit the load on the source.
	maxBaseBackoff = 5 * time.Minute
	// pruneTimeout bounds one call of Prune, which reads a base. The next call continues the deletion.
	pruneTimeout = time.Hour
)

// startChain stores the queued changes of the current chain, and then a base that starts a new one.
func (r *writerRun) startChain(ctx context.Context, cause archive.Break) {
	if r.waitForQueue(ctx, func(q queueState) bool { return q.size == 0 }) != nil {
		return
	}
	r.retry(ctx, taskBase, func() error {
		_, err := r.storeBase(ctx, &cause)
		if err == nil {
			r.queue.reset(r.log.Load().Head())
			r.recordResult(ctx, taskSource, nil)
		}
		return err
	})
}

// storeBaseIfDue adds a base to the current chain. ctx must end with the session that follows the source.
func (r *writerRun) storeBaseIfDue(ctx context.Context) error {
	isDue, err := r.isBaseDue(ctx)
	if isDue {
		_, err = r.storeBase(ctx, nil)
	}
	return err
}

func (r *writerRun) isBaseDue(ctx context.Context) (bool, error) {
	head := r.log.Load().Head()
	if head.Revision > head.BaseRevision && time.Since(head.BaseTime).Abs() >= r.BaseInterval {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if r.newestBase.Load() == nil {
		listing, err := archive.Archive{Store: r.Store}.List(ctx)
		if err != nil {
			return false, err
		}
		for _, chain := range listing.Chains {
			r.newestBase.Store(&chain.Bases[len(chain.Bases)-1])
		}
	}
	base := r.newestBase.Load()
	if base == nil || base.Revision != head.BaseRevision { // The newest base is corrupt or missing.
		return true, nil
	}
	return r.Source.isBaseOutdated(ctx, base.Metadata)
}

// storeBase stores a base, which starts a new chain if cause is set.
//
// A base that continues a chain must belong to its history, although the source could be restored at any time. It is
// therefore committed only if the session that was following the source before the base has confirmed it afterwards.
func (r *writerRun) storeBase(ctx context.Context, cause *archive.Break) (archive.Base, error) {
	if err := syncutil.Sleep(ctx, time.Until(r.nextBaseTime)); err != nil {
		return archive.Base{}, err
	}
	startTime := time.Now()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stallTimer := time.AfterFunc(baseStallTimeout, cancel)
	defer stallTimer.Stop()
	base, err := r.log.Load().WriteBase(ctx, func(output io.Writer) (archive.BaseInfo, error) {
		info, err := r.Source.writeBase(ctx, &observedWriter{output, func() { stallTimer.Reset(baseStallTimeout) }})
		if info.Break = cause; err != nil || cause != nil {
			return info, err
		}
		endTime := time.Now()
		return info, r.waitForQueue(ctx, func(q queueState) bool { return q.syncTime.After(endTime) })
	})
	if err != nil {
		r.nextBaseTime = time.Now().Add(min(2*time.Since(startTime), maxBaseBackoff))
		return base, err
	}
	r.newestBase.Store(&base)
	if r.OnBase != nil {
		r.callbackLock.Lock()
		defer r.callbackLock.Unlock()
		r.OnBase(base)
	}
	return base, nil
}

func (r *writerRun) waitForQueue(ctx context.Context, isReached func(queueState) bool) error {
	for !isReached(r.queue.readState()) {
		if err := syncutil.Sleep(ctx, syncutil.MinPollInterval); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// newPruneTask returns a function that applies Retention once for each base.
func (r *writerRun) newPruneTask() func(context.Context) error {
	var prunedBaseTime time.Time
	return func(ctx context.Context) error {
		baseTime := r.log.Load().Head().BaseTime
		if r.Retention == (archive.Retention{}) || baseTime.Equal(prunedBaseTime) {
			return nil
		}
		ctx, cancel := context.WithTimeout(ctx, pruneTimeout)
		defer cancel()
		_, err := archive.Archive{Store: r.Store}.Prune(ctx, r.Retention)
		if err == nil {
			prunedBaseTime = baseTime
		}
		return err
	}
}

// observedWriter calls onWrite before each write.
type observedWriter struct {
	output  io.Writer
	onWrite func()
}

func (w *observedWriter) Write(p []byte) (int, error) {
	w.onWrite()
	return w.output.Write(p)
}
