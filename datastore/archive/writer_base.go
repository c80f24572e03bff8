package archive

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// BaseInfo describes the content of a base.
type BaseInfo struct {
	// Revision is the last change that the base contains.
	Revision int64 `json:"revision"`
	// Time is a time at which the source had reached Revision. The default is the end of the upload.
	Time time.Time `json:"time"`
	// Metadata is not encrypted. If the base starts a chain, it also becomes [Head.Metadata].
	Metadata map[string]string `json:"metadata,omitempty"`
	// Break starts a new chain, so that Append continues after Revision. Without it the base only shortens restores, and
	// Append continues where it was. If [Head.NeedsBase] is set, the base starts a chain in either case.
	Break *Break `json:"break,omitempty"`
	// MayLackChanges declares that a change at or below Revision can commit after the base was read. [Point.AllRecords]
	// then includes every record that was appended during the upload. It is not stored.
	MayLackChanges bool `json:"-"`
}

// Base is a stored base.
type Base struct {
	BaseInfo
	// Object is the name of its content in the store.
	Object string `json:"object"`
	// Size is the number of stored bytes.
	Size int64 `json:"size"`
}

func (b *baseHeader) export() Base {
	return Base{BaseInfo{Revision: b.Revision, Time: b.Time, Metadata: b.Metadata, Break: b.Break}, b.Object, b.Content.Size}
}

// WriteBase streams the output of writeContent to the store, and then adds it to the log as a base. If writeContent
// fails, it returns that error. Append can be called during the upload, unless the base starts a chain.
func (w *Writer) WriteBase(ctx context.Context, writeContent func(io.Writer) (BaseInfo, error)) (Base, error) {
	if writeContent == nil {
		return Base{}, upgrade.BadInput("Writer.WriteBase: writeContent is required")
	}
	if err := w.baseLock.lock(ctx); err != nil {
		return Base{}, classifyError(w.store, err)
	}
	defer w.baseLock.unlock()
	if err := w.withLog(ctx, func(logState) error { return w.checkFence(ctx) }); err != nil {
		return Base{}, err
	}
	base, err := w.uploadBase(ctx, writeContent)
	if err != nil {
		return Base{}, err
	}
	isReferenced := false
	err = w.withLog(ctx, func(state logState) error {
		state, err := w.applyBase(state, base)
		if err != nil {
			return err
		}
		if err := createMarker(ctx, w.store, markerBase, w.nextSequence()); err != nil {
			return err
		}
		isReferenced = true
		return w.commit(ctx, &entry{header: header{Kind: kindBase, Base: base}}, state)
	})
	if err != nil {
		if !isReferenced {
			_ = w.store.Delete(ctx, base.Object) // Otherwise Prune deletes it.
		}
		return Base{}, err
	}
	return base.export(), nil
}

var errUploadEnded = errors.New("the upload has ended")

func (w *Writer) uploadBase(ctx context.Context, writeContent func(io.Writer) (BaseInfo, error)) (*baseHeader, error) {
	startSequence := w.nextSequence()
	object := formatBaseName(startSequence, rand.Text())
	reader, writer := io.Pipe()
	defer writer.CloseWithError(errUploadEnded) // writeContent may panic.
	uploaded := make(chan error, 1)
	go func() {
		uploaded <- w.store.Create(ctx, object, reader)
		reader.CloseWithError(errUploadEnded)
	}()
	var info BaseInfo
	buffered := bufio.NewWriterSize(writer, 256<<10)
	content, err := encodeContent(buffered, w.options.Recipients, func(output io.Writer) (err error) {
		info, err = writeContent(output)
		return err
	})
	flushErr := buffered.Flush() // It repeats the error of any earlier write, however writeContent has wrapped that.
	writer.CloseWithError(errors.Join(err, flushErr))
	if uploadErr := <-uploaded; flushErr != nil || err == nil && uploadErr != nil {
		if uploadErr == nil {
			uploadErr = flushErr
		}
		return nil, classifyError(w.store, uploadErr)
	} else if err != nil {
		return nil, err
	}
	if info.Time.IsZero() {
		info.Time = time.Now()
	}
	base := &baseHeader{
		Object: object, Content: content, Revision: info.Revision, Time: info.Time.UTC(),
		Metadata: maps.Clone(info.Metadata), Break: info.Break,
	}
	if info.MayLackChanges {
		base.ReplayFrom = startSequence
	}
	return base, nil
}

// applyBase returns the state of the log after base, and sets base.ReplayFrom and base.Break.
func (w *Writer) applyBase(state logState, base *baseHeader) (logState, error) {
	if base.Break == nil && state.NeedsBase != "" {
		base.Break = &Break{Kind: Gap, Reason: state.NeedsBase}
	}
	if base.ReplayFrom == 0 || base.Break != nil {
		base.ReplayFrom = w.nextSequence()
	}
	switch {
	case base.Revision <= 0:
		return state, upgrade.BadInput("BaseInfo.Revision must be positive, got %d", base.Revision)
	case base.Break != nil && base.Break.Kind != Gap && base.Break.Kind != NewLineage:
		return state, upgrade.BadInput("Break.Kind must be %q or %q, got %q", Gap, NewLineage, base.Break.Kind)
	case base.Break != nil:
		state = w.startChain(state, base)
	case base.Revision < max(state.Revision, state.BaseRevision):
		sequence, found := w.findSegment(base.Revision)
		if !found || base.Revision < state.BaseRevision {
			return state, upgrade.Errorf(upgrade.Transient, upgrade.ReasonUnclassified,
				"the base at revision %d is too old for the archive, which is at revision %d", base.Revision,
				max(state.Revision, state.BaseRevision)).WithHint("take another base")
		}
		base.ReplayFrom = min(base.ReplayFrom, sequence)
	}
	state.BaseSequence, state.BaseRevision, state.BaseTime = w.nextSequence(), base.Revision, base.Time
	return state, nil
}

func (w *Writer) startChain(state logState, base *baseHeader) logState {
	// A revision that has decreased proves another history, whatever the caller reports.
	if base.Revision < max(state.Revision, state.BaseRevision) {
		base.Break = &Break{Kind: NewLineage, Reason: base.Break.Reason}
	}
	if base.Break.Kind == NewLineage || state.Lineage == 0 {
		state.Lineage++
	}
	if state.Chain == 0 {
		base.Break = nil
	}
	state.Chain, state.Recipients, state.NeedsBase = w.nextSequence(), w.options.digestRecipients(), ""
	state.Revision, state.Time, state.Metadata = base.Revision, base.Time, base.Metadata
	return state
}
