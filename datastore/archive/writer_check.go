package archive

import (
	"context"
	"errors"
	"io/fs"
	"time"
)

// contentCheckInterval limits how often Check opens a base or an attachment, for which a store may send much data.
const contentCheckInterval = 10 * time.Minute

// Check looks for changes that others have made to the store. Call it periodically. It uploads nothing, except to
// complete a write that has failed.
//
// It returns an error with [ReasonOtherWriter] if the writer was replaced, which an idle writer learns in no other way.
// If the newest base was deleted, [Writer.Head] stops reporting it, and [Writer.Attach] stores each attachment again.
// Attach also replaces an attachment that is corrupt or missing.
func (w *Writer) Check(ctx context.Context) error {
	return w.withLog(ctx, func(state logState) error {
		if err := w.checkFence(ctx); err != nil {
			return err
		}
		if err := w.checkAttachments(ctx, state); err != nil || state.BaseSequence == w.lostBase.Load() {
			return err
		}
		err := w.checkBase(ctx, state.BaseSequence)
		if isDefect(err) {
			w.lostBase.Store(state.BaseSequence)
			clear(w.attachmentDigests)
			return nil
		}
		return err
	})
}

func (w *Writer) checkFence(ctx context.Context) error {
	object, err := w.store.Open(ctx, formatEntryName(w.nextSequence()))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	_ = object.Close()
	return w.markFenced()
}

// checkAttachments forgets the digest of each attachment that cannot be read back.
func (w *Writer) checkAttachments(ctx context.Context, state logState) error {
	if time.Since(w.attachmentCheckTime) < contentCheckInterval {
		return nil
	}
	for name, ref := range state.Attachments {
		if _, err := readAttachment(ctx, w.store, ref); isDefect(err) {
			delete(w.attachmentDigests, name)
		} else if err != nil {
			return err
		}
	}
	w.attachmentCheckTime = time.Now()
	return nil
}

// checkBase returns a [Defect] if the entry of a base is corrupt, or its content is missing.
func (w *Writer) checkBase(ctx context.Context, sequence uint64) error {
	e, err := readHeader(ctx, w.store, sequence)
	if err != nil || e.Base == nil || time.Since(w.baseObjectCheckTime) < contentCheckInterval {
		return err
	}
	object, err := openObject(ctx, w.store, e.Base.Object)
	if err != nil {
		return err
	}
	w.baseObjectCheckTime = time.Now()
	return object.Close()
}
