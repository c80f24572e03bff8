package archive

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const maxVerifyAttempts = 3

// Report is the result of [Archive.Verify].
type Report struct {
	// Defects is empty if the archive is intact.
	Defects []Defect `json:"defects"`
	// LastGood is the latest point that can be restored. It is zero if there is none.
	LastGood     Position `json:"lastGood,omitzero"`
	BaseCount    int      `json:"baseCount"`
	SegmentCount int      `json:"segmentCount"`
	// Decoded is false if some content was checked only against its digest, because there was no identity.
	Decoded bool `json:"decoded"`
}

// Position identifies a point. Pass its Lineage and Revision in a [Target].
type Position struct {
	Lineage  int       `json:"lineage"`
	Revision int64     `json:"revision"`
	Time     time.Time `json:"time"`
}

// Verify reads every retained object, and checks its digest and its position in the log. With identities, it also decrypts
// and decompresses it. If there are defects, it returns the complete report and an error with [ReasonCorrupt].
// An archive without a base fails with [ReasonNoPoint].
//
// It cannot detect that the last entries of the log were deleted. Compare [Report.LastGood] with the writer's [Head].
func (a Archive) Verify(ctx context.Context) (Report, error) {
	for attempt := 1; ; attempt++ {
		c, err := a.readCatalog(ctx)
		v := &verifier{archive: a, report: Report{Defects: []Defect{}, Decoded: true}}
		if err == nil {
			err = v.verifyLog(ctx, c)
		}
		if err := v.recordDefect(err); err != nil {
			return Report{}, classifyError(a.Store, err)
		}
		if len(v.report.Defects) == 0 && v.report.BaseCount == 0 {
			return v.report, classifyError(a.Store, a.newNoPointError(c, Target{}))
		} else if len(v.report.Defects) == 0 {
			return v.report, nil
		}
		// If the floor has moved, a concurrent Prune may have deleted the missing objects.
		current, err := readIndex(ctx, a.Store)
		if err != nil || c == nil || current.floor() == c.floor() || attempt == maxVerifyAttempts {
			return v.report, v.newCorruptError()
		}
	}
}

type verifier struct {
	archive Archive
	report  Report
	// previous is the preceding entry, or nil if that is corrupt.
	previous *entry
	progress
	// beforePrevious is the progress before previous was applied.
	beforePrevious progress
	// beforeBlame is set if previous did not link to its predecessor, and is the progress from before that was recorded.
	beforeBlame *progress
}

// progress is what is restorable from the entries read so far.
type progress struct {
	lastGood Position
	// chain is the ID of the chain that an intact base restores up to the current entry, or 0.
	chain uint64
	// lastCorrupt is the sequence number of the last corrupt entry.
	lastCorrupt uint64
}

// recordDefect adds err to the report if it is a [Defect], and otherwise returns it.
func (v *verifier) recordDefect(err error) error {
	defect, ok := errors.AsType[*Defect](err)
	if !ok {
		return err
	}
	v.report.Defects = append(v.report.Defects, *defect)
	return nil
}

func (v *verifier) verifyLog(ctx context.Context, c *catalog) (err error) {
	next := c.floor().entry
	walkErr := walkLog(ctx, v.archive.Store, slices.Sort, func(sequences []uint64) bool {
		first, last := max(next, sequences[0]), min(c.tail, sequences[len(sequences)-1])
		if first > last {
			return first <= c.tail
		}
		v.recordMissing(next, first-1)
		for result := range scanLog(ctx, v.archive.Store, first, last) {
			if err = v.verifyEntry(ctx, c, result); err != nil {
				return false
			}
		}
		next = last + 1
		if v.archive.OnProgress != nil {
			v.archive.OnProgress(next-c.floor().entry, c.tail+1-c.floor().entry)
		}
		return true
	})
	if err := errors.Join(walkErr, err); err != nil {
		return err
	}
	v.report.LastGood = v.lastGood
	return v.verifyTail(ctx, c)
}

// verifyTail detects deleted entries at the end of the log, as far as a later marker proves that they existed.
func (v *verifier) verifyTail(ctx context.Context, c *catalog) error {
	proven := slices.Max(slices.Concat(c.bases, c.fences, []uint64{1})) - 1
	if proven <= c.tail {
		return nil
	}
	tail, err := findTail(ctx, v.archive.Store) // A writer may have appended since the catalog was read.
	if err == nil {
		v.recordMissing(tail+1, proven)
	}
	return err
}

func (v *verifier) recordMissing(first, last uint64) {
	if first > last {
		return
	}
	defect := Defect{Object: formatEntryName(first), Problem: Missing}
	if last > first {
		defect.Detail = fmt.Sprintf("so are the %d entries after it", last-first)
	}
	v.report.Defects = append(v.report.Defects, defect)
	v.markCorrupt(last)
}

func (v *verifier) markCorrupt(sequence uint64) {
	v.previous, v.beforeBlame, v.chain, v.lastCorrupt = nil, nil, 0, sequence
}

func (v *verifier) verifyEntry(ctx context.Context, c *catalog, result fetchResult) error {
	e, err := result.entry, result.err
	if err == nil {
		err = v.verifyPayload(e)
	}
	if err != nil {
		v.markCorrupt(result.sequence)
		return v.recordDefect(err)
	}
	v.verifyLink(e)
	v.previous, v.beforePrevious = e, v.progress
	if e.Sequence == c.floor().entry {
		if err := v.verifyOldAttachments(ctx, e); err != nil {
			return err
		}
	}
	if e.Kind == kindBase && e.Sequence >= c.floor().base {
		if err := v.recordDefect(v.verifyBase(ctx, c, e)); err != nil {
			return err
		}
	}
	if v.chain != 0 && v.chain == e.State.Chain && e.State.Revision > v.lastGood.Revision {
		v.lastGood = Position{Lineage: e.State.Lineage, Revision: e.State.Revision, Time: e.State.Time}
	}
	return nil
}

// canDecode reports whether the content can be decoded, and records in the report if it cannot.
func (v *verifier) canDecode(info payloadInfo) bool {
	canDecode := info.Plaintext || len(v.archive.Identities) > 0
	v.report.Decoded = v.report.Decoded && canDecode
	return canDecode
}

func (v *verifier) verifyPayload(e *entry) (err error) {
	switch e.Kind {
	case kindSegment:
		if v.report.SegmentCount++; v.canDecode(e.Payload) {
			_, err = v.archive.decodeSegment(e)
		}
	case kindAttachment:
		if v.canDecode(e.Payload) {
			_, err = v.archive.decodePayload(e)
		}
	}
	return err
}

// verifyLink blames the previous entry if e does not link to it. An entry from another archive breaks two consecutive
// links, so the second one withdraws the blame for the first.
func (v *verifier) verifyLink(e *entry) {
	err, beforeBlame := e.checkLink(v.previous), v.beforeBlame
	if v.beforeBlame = nil; err == nil {
		return
	}
	if beforeBlame != nil {
		acquitted := formatEntryName(v.previous.Sequence - 1)
		v.report.Defects = slices.DeleteFunc(v.report.Defects, func(d Defect) bool { return d.Object == acquitted })
		v.progress = *beforeBlame
	} else {
		v.beforeBlame, v.progress = new(v.progress), v.beforePrevious
	}
	v.chain, v.lastCorrupt = 0, v.previous.Sequence
	_ = v.recordDefect(err)
}

// verifyOldAttachments checks the attachments that Prune has kept from before first.
func (v *verifier) verifyOldAttachments(ctx context.Context, first *entry) error {
	for _, name := range slices.Sorted(maps.Keys(first.State.Attachments)) {
		e, err := readAttachment(ctx, v.archive.Store, first.State.Attachments[name])
		if err == nil {
			err = v.verifyPayload(e)
		}
		if err := v.recordDefect(err); err != nil {
			return err
		}
	}
	return nil
}

func (v *verifier) verifyBase(ctx context.Context, c *catalog, e *entry) error {
	v.report.BaseCount++
	if _, isIndexed := slices.BinarySearch(c.bases, e.Sequence); !isIndexed {
		return newDefect(formatMarkerName(markerBase, e.Sequence), Missing, "create it as an empty object")
	}
	if err := v.archive.verifyBase(ctx, e.Base, v.canDecode(e.Base.Content)); err != nil {
		return err
	}
	if v.chain != e.State.Chain || e.Base.Revision > v.lastGood.Revision {
		v.lastGood = Position{Lineage: e.State.Lineage, Revision: e.Base.Revision, Time: e.Base.Time}
	}
	if e.Base.ReplayFrom > v.lastCorrupt {
		v.chain = e.State.Chain
	}
	return nil
}

func (v *verifier) newCorruptError() error {
	err := &upgrade.Error{
		Class: upgrade.Failed, Reason: ReasonCorrupt, Subject: v.archive.Store.String(), Cause: &v.report.Defects[0],
		Hint: "no point can be restored; take a new base",
	}
	if good := v.report.LastGood; good.Revision > 0 {
		err.Hint = fmt.Sprintf("the last good point is revision %d of lineage %d, at %s",
			good.Revision, good.Lineage, formatTime(good.Time))
	}
	return err
}
