package archive

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Writer appends to an archive. It is safe for concurrent use, and buffers nothing: what a call has written is durable
// when it returns nil.
//
// It does not retry. After an error with [ReasonUnavailable] the write may still take effect, and the next call completes
// it first. Repeat the call; [Writer.Append] then skips the records that are already stored.
type Writer struct {
	store   Store
	options WriterOptions
	id      string
	// last is the last durable entry.
	last atomic.Pointer[entry]
	// lostBase is the sequence number of a base that Check has found to be deleted, or 0.
	lostBase atomic.Uint64
	// baseLock serializes WriteBase, on which Prune relies to recognize abandoned uploads.
	baseLock contextMutex

	// logLock guards the remaining fields.
	logLock contextMutex
	// pending is an entry whose write has an unknown outcome.
	pending *entry
	// isRetry is true if the last Append failed.
	isRetry bool
	// stopErr is the result of every call after the writer was fenced or closed.
	stopErr             error
	recentSegments      []segmentStart
	attachmentDigests   map[string]string
	baseObjectCheckTime time.Time
	attachmentCheckTime time.Time
}

// Head is the durable end of an archive.
type Head struct {
	// NeedsBase is empty if Append can continue the chain. Otherwise it is the reason why the next write must be a base.
	NeedsBase string
	// Lineage counts from 1. It is 0 if the archive has no base.
	Lineage int
	// Revision, Time and Metadata are those of the last segment, or else of the base that started the chain.
	// Append continues after Revision.
	Revision int64
	Time     time.Time
	Metadata map[string]string
	// BaseRevision and BaseTime are those of the newest base. They are zero if [Writer.Check] has found it deleted, in
	// which case nothing can be restored until the next base.
	BaseRevision int64
	BaseTime     time.Time
}

// Head returns the durable end of the archive. It does not block.
func (w *Writer) Head() Head {
	state := w.last.Load().State
	if state.BaseSequence == w.lostBase.Load() {
		state.BaseRevision, state.BaseTime = 0, time.Time{}
	}
	return Head{
		NeedsBase: state.NeedsBase, Lineage: state.Lineage, Revision: state.Revision, Time: state.Time,
		Metadata: maps.Clone(state.Metadata), BaseRevision: state.BaseRevision, BaseTime: state.BaseTime,
	}
}

// Append stores records as one segment, of at most 1 GiB. They must be all the changes after [Head.Revision] up to the
// last record, with increasing revisions. Without records, it stores nothing. A record may repeat the previous revision
// if its time is later; only [Point.AllRecords] yields it.
//
// metadata is what a later writer needs to resume after these records, and is not encrypted. Nil keeps the previous value.
func (w *Writer) Append(ctx context.Context, records []Record, metadata map[string]string) error {
	if len(records) == 0 {
		return nil
	}
	return w.withLog(ctx, func(state logState) error {
		if w.isRetry {
			for len(records) > 0 && !records[0].follows(state.Revision, state.Time) {
				records = records[1:]
			}
			if len(records) == 0 {
				w.isRetry = false
				return nil
			}
		}
		if err := validateRecords(state, records); err != nil {
			return err
		}
		segment, err := newEntry(kindSegment, w.options.Recipients, encodeRecords(records))
		if err != nil {
			return err
		}
		last := records[len(records)-1]
		state.Revision, state.Time = last.Revision, last.Time.UTC()
		if metadata != nil {
			state.Metadata = maps.Clone(metadata)
		}
		err = w.commit(ctx, segment, state)
		w.isRetry = w.pending != nil
		return err
	})
}

func validateRecords(state logState, records []Record) error {
	if state.NeedsBase != "" {
		return upgrade.BadInput("Writer.Append needs a base first: %s", state.NeedsBase)
	}
	revision, observed := state.Revision, state.Time
	for i, record := range records {
		if !record.follows(revision, observed) {
			return upgrade.BadInput("records[%d].Revision must be above %d, got %d", i, revision, record.Revision)
		}
		if !time.Unix(0, record.Time.UnixNano()).Equal(record.Time) {
			return upgrade.BadInput("records[%d].Time must be between the years 1678 and 2262, got %v", i, record.Time)
		}
		revision, observed = record.Revision, record.Time
	}
	return nil
}

// Attach stores a file that a restore needs besides the data, such as a cluster's PKI, unless this writer has already
// stored the same content under name. It applies to the points from now on, so call it before the first base.
func (w *Writer) Attach(ctx context.Context, name string, content []byte) error {
	if name == "" {
		return upgrade.BadInput("Writer.Attach: name is required")
	}
	return w.withLog(ctx, func(state logState) error {
		digest := computeDigest(content)
		if w.attachmentDigests[name] == digest {
			return nil
		}
		attachment, err := newEntry(kindAttachment, w.options.Recipients, content)
		if err != nil {
			return err
		}
		if previous, exists := state.Attachments[name]; exists {
			attachment.Replaces = &previous
		}
		attachments := map[string]attachmentRef{}
		maps.Copy(attachments, state.Attachments)
		attachments[name] = attachmentRef{
			Sequence: w.nextSequence(), SHA256: attachment.Payload.SHA256, Revision: state.Revision, Time: time.Now().UTC(),
		}
		state.Attachments = attachments
		delete(w.attachmentDigests, name) // A failed commit may still take effect.
		if err := w.commit(ctx, attachment, state); err != nil {
			return err
		}
		w.attachmentDigests[name] = digest
		return nil
	})
}

// Close records that the writer has stopped. The next writer then starts without a delay, and [Archive.Verify] can
// detect the loss of the last segment. The archive is valid without it.
func (w *Writer) Close(ctx context.Context) error {
	return w.withLog(ctx, func(state logState) error {
		err := w.commit(ctx, &entry{header: header{Kind: kindClose}}, state)
		w.stopErr = upgrade.BadInput("the archive's writer is closed")
		return err
	})
}

// withLog calls update with logLock held, after it has completed the pending entry.
func (w *Writer) withLog(ctx context.Context, update func(logState) error) error {
	if err := w.logLock.lock(ctx); err != nil {
		return classifyError(w.store, err)
	}
	defer w.logLock.unlock()
	err := w.stopErr
	if err == nil && w.pending != nil {
		err = w.writePending(ctx)
	}
	if err == nil {
		err = update(w.last.Load().State)
	}
	return classifyError(w.store, err)
}

func (w *Writer) nextSequence() uint64 { return w.last.Load().Sequence + 1 }

// commit appends e, after which the log has the given state.
func (w *Writer) commit(ctx context.Context, e *entry, state logState) error {
	e.Format, e.Sequence, e.Previous, e.Writer, e.State = formatVersion, w.nextSequence(), w.last.Load().digest, w.id, state
	w.pending = e
	return w.writePending(ctx)
}

func (w *Writer) writePending(ctx context.Context) error {
	e := w.pending
	encoded, err := e.encode()
	if err != nil {
		w.pending = nil
		return err
	}
	err = w.store.Create(ctx, e.name(), bytes.NewReader(encoded))
	if errors.Is(err, fs.ErrExist) { // Either an earlier attempt has succeeded, or another writer has taken over.
		var stored *entry
		if stored, err = readEntry(ctx, w.store, e.Sequence); isDefect(err) || err == nil && stored.digest != e.digest {
			return w.markFenced()
		}
	}
	if err != nil {
		return err
	}
	w.trackSegments(e)
	w.pending, e.payload = nil, nil
	w.last.Store(e)
	return nil
}

func (w *Writer) markFenced() error {
	w.stopErr = w.newOtherWriterError("another writer has taken over the archive")
	return w.stopErr
}

// segmentStart is a segment's sequence number and the log's revision before it.
type segmentStart struct {
	sequence      uint64
	afterRevision int64
}

// maxRecentSegments covers the upload of a base that takes nine hours, at two segments a second.
const maxRecentSegments = 1 << 16

// trackSegments updates recentSegments for e, which is about to become the last entry.
func (w *Writer) trackSegments(e *entry) {
	switch {
	case e.Kind == kindSegment:
		w.recentSegments = append(w.recentSegments, segmentStart{e.Sequence, w.last.Load().State.Revision})
		w.recentSegments = w.recentSegments[max(0, len(w.recentSegments)-maxRecentSegments):]
	case e.State.Chain == e.Sequence:
		w.recentSegments, w.isRetry = nil, false
	}
}

// findSegment returns the sequence number of the recent segment that holds the first change after revision.
func (w *Writer) findSegment(revision int64) (sequence uint64, found bool) {
	for _, segment := range slices.Backward(w.recentSegments) {
		if segment.afterRevision <= revision {
			return segment.sequence, true
		}
	}
	return 0, false
}

// contextMutex is a mutex whose lock is bounded by a context. It is a channel with a capacity of 1.
type contextMutex chan struct{}

func (m contextMutex) lock(ctx context.Context) error {
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m contextMutex) unlock() { <-m }
