package backup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// writerRun is the state of one call of Writer.Run or Writer.Save.
type writerRun struct {
	Writer
	queue *changeQueue
	// log is nil until openArchive has succeeded.
	log atomic.Pointer[archive.Writer]
	// newestBase is nil until a base has been stored or listed.
	newestBase atomic.Pointer[archive.Base]
	// nextBaseTime delays a base after a failed one. Bases are never concurrent.
	nextBaseTime time.Time
	// stop ends the run with an error.
	stop context.CancelCauseFunc

	startTime     time.Time
	statusChanged chan struct{}
	// callbackLock serializes OnStatus and OnBase.
	callbackLock sync.Mutex
	errorsLock   sync.Mutex
	errors       [taskCount]error
}

func newWriterRun(w Writer) *writerRun {
	return &writerRun{Writer: w, queue: newChangeQueue(), startTime: time.Now(), statusChanged: make(chan struct{}, 1)}
}

func (r *writerRun) run(callerCtx context.Context) error {
	ctx, stop := context.WithCancelCause(callerCtx)
	defer stop(nil)
	r.stop = stop
	var tasks sync.WaitGroup
	tasks.Go(func() { r.reportStatus(ctx) })
	if r.start(ctx) {
		tasks.Go(func() { r.followSource(ctx) })
		tasks.Go(func() { r.uploadChanges(ctx) })
		tasks.Go(func() { r.repeat(ctx, taskAttachments, r.refreshAttachments) })
		tasks.Go(func() { r.repeat(ctx, taskPrune, r.newPruneTask()) })
	}
	tasks.Wait()
	closeErr := r.closeArchive(ctx)
	if cause := context.Cause(ctx); !errors.Is(cause, context.Cause(callerCtx)) {
		return cause
	}
	return closeErr
}

// start opens the archive and stores the attachments. It returns false if the run has ended.
func (r *writerRun) start(ctx context.Context) bool {
	stopIfPermanent := func(err error) error {
		if isPermanent(err) {
			r.stop(err)
		}
		return err
	}
	if r.retry(ctx, taskSource, func() error { return stopIfPermanent(r.openArchive(ctx)) }) {
		// An attachment that is temporarily unavailable must not prevent the backup of the data.
		r.recordResult(ctx, taskAttachments, r.storeAttachments(ctx))
	}
	return ctx.Err() == nil
}

func isPermanent(err error) bool {
	class := upgrade.ClassOf(err)
	return err != nil && class != upgrade.Transient && class != upgrade.Blocked
}

// openArchive checks the source and the attachments first, so that a misconfigured writer does not replace a working one.
func (r *writerRun) openArchive(ctx context.Context) error {
	if err := r.forEachAttachment(ctx, func(context.Context, string, []byte) error { return nil }); isPermanent(err) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*callTimeout+max(0, r.TakeoverDelay))
	defer cancel()
	if err := r.Source.check(ctx); err != nil {
		return err
	}
	log, err := archive.OpenWriter(ctx, r.Store, r.buildArchiveOptions())
	if err != nil {
		return err
	}
	r.queue.reset(log.Head())
	r.log.Store(log)
	return nil
}

// closeArchive stores the queued changes and closes the log, even if ctx has ended.
func (r *writerRun) closeArchive(ctx context.Context) error {
	log := r.log.Load()
	if log == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGracePeriod)
	defer cancel()
	if err := r.flushQueue(ctx); err != nil {
		return fmt.Errorf("the changes after revision %d are not stored: %w", log.Head().Revision, err)
	}
	_ = log.Close(ctx) // The archive is valid without it.
	return nil
}

// followSource fills the queue, and starts a new chain whenever the source cannot continue the current one.
func (r *writerRun) followSource(ctx context.Context) {
	if reason := r.log.Load().Head().NeedsBase; reason != "" {
		r.startChain(ctx, archive.Break{Kind: archive.Gap, Reason: reason})
	}
	for failingSince := time.Now(); ctx.Err() == nil; {
		sessionStart := time.Now()
		err := r.runSession(ctx)
		if r.queue.readState().syncTime.After(sessionStart) {
			failingSince = time.Now()
		}
		r.recordResult(ctx, taskSource, err)
		_ = syncutil.Sleep(ctx, syncutil.ComputePollInterval(time.Since(failingSince)))
		if lost, isLost := errors.AsType[*historyError](err); isLost {
			r.startChain(ctx, lost.Break)
		}
	}
}

// runSession follows the source until an error. It stores periodic bases meanwhile; see storeBaseIfDue.
func (r *writerRun) runSession(ctx context.Context) error {
	var bases sync.WaitGroup
	defer bases.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	sink := &sessionSink{changeQueue: r.queue, onFirstConfirmation: func() {
		r.recordResult(ctx, taskSource, nil)
		bases.Go(func() { r.repeat(ctx, taskBase, r.storeBaseIfDue) })
	}}
	return r.Source.followChanges(ctx, r.queue.readState().end, sink)
}

// sessionSink calls onFirstConfirmation when the source has proved that it continues the chain, and is up to date.
type sessionSink struct {
	*changeQueue
	once                sync.Once
	onFirstConfirmation func()
}

func (s *sessionSink) confirm(checkTime time.Time) {
	s.changeQueue.confirm(checkTime)
	s.once.Do(s.onFirstConfirmation)
}

// uploadChanges empties the queue, at most once in each FlushInterval.
func (r *writerRun) uploadChanges(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.queue.added:
		}
		nextFlush := time.Now().Add(r.FlushInterval)
		r.retry(ctx, taskUpload, func() error { return r.flushQueue(ctx) })
		_ = syncutil.Sleep(ctx, time.Until(nextFlush))
	}
}

// flushQueue appends segments until one is not full.
func (r *writerRun) flushQueue(ctx context.Context) error {
	for {
		records, metadata, isFull := r.queue.peekSegment()
		callCtx, cancel := context.WithTimeout(ctx, callTimeout)
		err := r.log.Load().Append(callCtx, records, metadata)
		cancel()
		if err != nil {
			return err
		}
		if r.queue.removeDurable(len(records)); !isFull {
			return nil
		}
	}
}

// refreshAttachments also checks for another writer, which the writer of an idle source would not notice otherwise.
func (r *writerRun) refreshAttachments(ctx context.Context) error {
	callCtx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := r.log.Load().Check(callCtx); err != nil {
		return err
	}
	return r.storeAttachments(ctx)
}

func (r *writerRun) storeAttachments(ctx context.Context) error {
	return r.forEachAttachment(ctx, r.log.Load().Attach)
}

// forEachAttachment reads each attachment and passes it to use. One that fails does not affect the others.
func (r *writerRun) forEachAttachment(ctx context.Context, use func(ctx context.Context, name string, content []byte) error) error {
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(r.Attachments)) {
		callCtx, cancel := context.WithTimeout(ctx, callTimeout)
		content, err := r.Attachments[name](callCtx)
		if err == nil {
			err = use(callCtx, name, content)
		}
		cancel()
		if err != nil {
			errs = append(errs, fmt.Errorf("attachment %q: %w", name, err))
		}
	}
	return errors.Join(errs...)
}

// retry calls attempt until it succeeds, and returns false if ctx ends first.
func (r *writerRun) retry(ctx context.Context, t task, attempt func() error) bool {
	for start := time.Now(); ctx.Err() == nil; {
		err := attempt()
		if r.recordResult(ctx, t, err); err == nil {
			return true
		}
		_ = syncutil.Sleep(ctx, syncutil.ComputePollInterval(time.Since(start)))
	}
	return false
}

// repeat calls attempt after every RefreshInterval, until ctx ends.
func (r *writerRun) repeat(ctx context.Context, t task, attempt func(context.Context) error) {
	for syncutil.Sleep(ctx, r.RefreshInterval) == nil {
		r.recordResult(ctx, t, attempt(ctx))
	}
}
