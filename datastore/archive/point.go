package archive

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"iter"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Point is a state of the source: a base, and the records after it up to Revision.
type Point struct {
	// Source is [WriterOptions.Source].
	Source   string `json:"source"`
	Lineage  int    `json:"lineage"`
	Revision int64  `json:"revision"`
	// Time is that of the last record, or of the base if there is no record.
	Time time.Time `json:"time"`
	Base Base      `json:"base"`

	archive Archive
	target  Target
	// last is the last entry to read, or nil if the point is the base.
	base, last  *entry
	attachments map[string]attachmentRef
	// chainLimit is a sequence number above every entry of the chain.
	chainLimit uint64
	// nextChain is the state at the start of the next chain, if the target is after the end of the point's chain.
	nextChain     *logState
	isBaseCorrupt atomic.Bool
}

// OpenBase streams the content of the base. The content is verified only when a read returns [io.EOF], so read it to the
// end before you publish a result.
func (p *Point) OpenBase(ctx context.Context) (io.ReadCloser, error) {
	classify := func(err error) error {
		if isDefect(err) {
			p.isBaseCorrupt.Store(true)
		}
		return classifyError(p.archive.Store, err)
	}
	reader, err := openBase(ctx, p.archive.Store, p.base.Base)
	if err != nil {
		return nil, classify(err)
	}
	if err := reader.startDecoding(p.archive); err != nil {
		_ = reader.Close()
		return nil, classify(err)
	}
	reader.classify = classify
	return reader, nil
}

// Records yields the records above Base.Revision up to Revision, in order. It verifies each segment before it yields
// from it, and ends after an error. The caller may retain a record's Data, which keeps its whole segment in memory.
func (p *Point) Records(ctx context.Context) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		if p.last == nil {
			return
		}
		revision := p.Base.Revision
		for decoded := range p.decodeLog(ctx, p.last.Sequence, p.Base.Revision) {
			if decoded.err != nil {
				yield(Record{}, p.wrapDefect(decoded.err, revision))
				return
			}
			for _, record := range decoded.records {
				if record.Revision > revision && record.Revision <= p.Revision {
					if revision = record.Revision; !yield(record, nil) {
						return
					}
				}
			}
			if revision == p.Revision { // p.last may be a later entry without records.
				return
			}
		}
	}
}

// AllRecords is like Records, for a source whose changes can commit out of order. It also yields records that the base
// may contain, records that repeat a revision, and records after Revision, up to the target's time or the end of the
// chain. A corrupt entry after Revision is an error too, because it may hold a late change: stop once none can follow.
func (p *Point) AllRecords(ctx context.Context) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		revision := p.Base.Revision
		for decoded := range p.decodeLog(ctx, p.chainLimit-1, 0) {
			if decoded.entry != nil && decoded.entry.State.Chain != p.base.State.Chain {
				return
			}
			if decoded.err != nil {
				yield(Record{}, p.wrapDefect(decoded.err, revision))
				return
			}
			for _, record := range decoded.records {
				if revision = max(revision, record.Revision); p.target.precedes(0, record.Time) || !yield(record, nil) {
					return
				}
			}
		}
	}
}

// decodedEntry is the result of [Point.decodeEntry]. entry is nil if it could not be fetched.
type decodedEntry struct {
	entry   *entry
	records []Record
	err     error
}

// decodeLog yields the entries from the base's first one up to the sequence number last, and ends after an error.
// It decodes the next entry while the caller processes the current one.
func (p *Point) decodeLog(ctx context.Context, last uint64, afterRevision int64) iter.Seq[decodedEntry] {
	return readAhead(ctx, func(ctx context.Context, yield func(decodedEntry) bool) {
		var previous *entry
		for result := range scanLog(ctx, p.archive.Store, p.base.Base.ReplayFrom, last) {
			records, err := p.decodeEntry(result, previous, afterRevision)
			if !yield(decodedEntry{result.entry, records, err}) || err != nil {
				return
			}
			previous = result.entry
		}
	})
}

// decodeEntry verifies an entry's position in the log, and returns its records unless none is above afterRevision.
func (p *Point) decodeEntry(result fetchResult, previous *entry, afterRevision int64) ([]Record, error) {
	if result.err != nil {
		return nil, result.err
	}
	e := result.entry
	if err := e.checkLink(previous); err != nil {
		return nil, err
	}
	if e.Kind != kindSegment || e.State.Revision <= afterRevision {
		return nil, nil
	}
	return p.archive.decodeSegment(e)
}

// Attachment returns the version of an attachment that was current at the point. If the point has none with that name,
// the error matches [fs.ErrNotExist].
func (p *Point) Attachment(ctx context.Context, name string) ([]byte, error) {
	ref, exists := p.attachments[name]
	if !exists {
		return nil, upgrade.Invalidf(ReasonNoPoint, "revision %d has no attachment %q: %w", p.Revision, name, fs.ErrNotExist).
			On(p.archive.Store.String())
	}
	target := p.target
	if p.nextChain != nil { // The next chain's writer stores its attachments before its base.
		target = Target{Revision: p.Revision}
	}
	for {
		e, err := readAttachment(ctx, p.archive.Store, ref)
		if err != nil {
			return nil, classifyError(p.archive.Store, err)
		}
		isAfterPoint := ref.Sequence > p.base.Base.ReplayFrom && target.precedes(ref.Revision+1, ref.Time)
		if !isAfterPoint || e.Replaces == nil || e.Replaces.Sequence >= ref.Sequence {
			content, err := p.archive.decodePayload(e)
			return content, classifyError(p.archive.Store, err)
		}
		ref = *e.Replaces
	}
}

func readAttachment(ctx context.Context, store Store, ref attachmentRef) (*entry, error) {
	e, err := readEntry(ctx, store, ref.Sequence)
	if err == nil && e.Payload.SHA256 != ref.SHA256 {
		return nil, newDefect(e.name(), Altered, "it is not the attachment that later entries refer to")
	}
	return e, err
}

// baseReader reads the object of a base, and verifies its digest at the end.
type baseReader struct {
	*storeReader
	base *baseHeader
	// stored reads the object through digester, and content decodes stored.
	stored, content io.Reader
	digester        *digester
	classify        func(error) error
}

func openBase(ctx context.Context, store Store, base *baseHeader) (*baseReader, error) {
	object, err := openObject(ctx, store, base.Object)
	if err != nil {
		return nil, err
	}
	r := &baseReader{storeReader: object, base: base, digester: newDigester(), classify: func(err error) error { return err }}
	r.stored = io.TeeReader(object, r.digester)
	return r, nil
}

func (r *baseReader) startDecoding(a Archive) error {
	compressed, err := a.decrypt(r.base.Object, r.base.Content, r.stored)
	if err != nil {
		// A corrupt age header is indistinguishable from a wrong identity, except by the digest.
		if len(a.Identities) > 0 {
			if digestErr := r.verifyDigest(); digestErr != nil {
				return digestErr
			}
		}
		return err
	}
	decompressor := newDecompressor()
	r.content = decompressor
	return decompressor.Reset(compressed)
}

func (r *baseReader) Read(p []byte) (int, error) {
	n, err := r.content.Read(p)
	if err == nil {
		return n, nil
	}
	if digestErr := r.verifyDigest(); digestErr != nil {
		return n, r.classify(digestErr)
	}
	if errors.Is(err, io.EOF) {
		return n, io.EOF
	}
	return n, r.classify(newDefect(r.base.Object, Altered, "it cannot be decoded: %v", err))
}

// verifyDigest reads the rest of the object.
func (r *baseReader) verifyDigest() error {
	if r.err == nil {
		_, _ = io.Copy(io.Discard, r.stored) // storeReader records the error.
	}
	if r.err != nil {
		return r.err
	}
	return r.base.Content.check(r.base.Object, r.digester.size, r.digester.digest())
}
