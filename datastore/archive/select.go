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

// Target selects a point. The zero value selects the latest one.
type Target struct {
	// Revision selects the state at that revision.
	Revision int64
	// Time selects the last revision that the writer had observed by that time. It excludes Revision.
	Time time.Time
	// Lineage restricts the selection. It is required if several lineages contain Revision.
	Lineage int
}

// Validate checks the fields without reading an archive.
func (t Target) Validate() error {
	switch {
	case t.Revision < 0:
		return upgrade.BadInput("Target.Revision must not be negative, got %d", t.Revision)
	case t.Lineage < 0:
		return upgrade.BadInput("Target.Lineage must not be negative, got %d", t.Lineage)
	case t.Revision != 0 && !t.Time.IsZero():
		return upgrade.BadInput("Target.Revision and Target.Time are mutually exclusive")
	}
	return nil
}

func (t Target) isLatest() bool { return t.Revision == 0 && t.Time.IsZero() }

// precedes reports whether a change with this revision and time is after the target.
func (t Target) precedes(revision int64, observed time.Time) bool {
	return t.Revision != 0 && revision > t.Revision || !t.Time.IsZero() && observed.After(t.Time)
}

func (t Target) describe() string {
	text := "point"
	if t.Revision != 0 {
		text = fmt.Sprint("revision ", t.Revision)
	} else if !t.Time.IsZero() {
		text = "point at " + formatTime(t.Time)
	}
	if t.Lineage != 0 {
		text += fmt.Sprint(" in lineage ", t.Lineage)
	}
	return text
}

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

// Select returns the point for target. It reads headers and at most one segment, so it does not verify the point.
//
// It fails with [ReasonNoPoint] for a target before the oldest base, in a gap, or above the last revision. A time after
// the last record selects the latest point, because an idle source writes nothing; check [Point.Time].
func (a Archive) Select(ctx context.Context, target Target) (*Point, error) {
	var selected *Point
	err := a.Read(ctx, target, func(point *Point) error {
		selected = point
		return nil
	})
	return selected, err
}

// Read calls restore with the point that [Archive.Select] returns. If restore fails because the point's base is corrupt,
// Read calls it again with the same point from an older base, if there is one. It returns the error of restore unchanged.
func (a Archive) Read(ctx context.Context, target Target, restore func(*Point) error) error {
	if err := target.Validate(); err != nil {
		return err
	}
	c, err := a.readCatalog(ctx)
	if err != nil {
		return classifyError(a.Store, err)
	}
	point, err := a.selectPoint(ctx, c, target)
	if err != nil {
		return classifyError(a.Store, err)
	}
	err = restore(point)
	for _, older := range slices.Backward(c.baseEntries) {
		if err == nil || !point.isBaseCorrupt.Load() {
			break
		}
		if older.Sequence >= point.base.Sequence || older.State.Chain != point.base.State.Chain {
			continue
		}
		fallback, selectErr := a.resolvePoint(ctx, c, older, Target{Revision: point.Revision})
		if selectErr != nil || fallback.Revision != point.Revision {
			break
		}
		fallback.target, fallback.attachments, fallback.nextChain = target, point.attachments, point.nextChain
		point, err = fallback, restore(fallback)
	}
	return err
}

func (a Archive) selectPoint(ctx context.Context, c *catalog, target Target) (*Point, error) {
	if target.Revision != 0 {
		return a.selectRevision(ctx, c, target)
	}
	base := findNewestBase(c.baseEntries, target)
	if base == nil {
		return nil, a.newNoPointError(c, target)
	}
	point, err := a.resolvePoint(ctx, c, base, target)
	if err != nil {
		return nil, err
	}
	return point, a.checkChainEnd(target, point)
}

// selectRevision searches every lineage, because revisions can repeat.
func (a Archive) selectRevision(ctx context.Context, c *catalog, target Target) (*Point, error) {
	var selected *Point
	var firstDefect error
	for _, bases := range slices.Backward(c.groupByChain()) {
		base := findNewestBase(bases, target)
		if base == nil || selected != nil && selected.Lineage == base.State.Lineage {
			continue
		}
		point, err := a.resolvePoint(ctx, c, base, target)
		switch {
		case isDefect(err):
			if firstDefect == nil {
				firstDefect = err
			}
		case err != nil:
			return nil, err
		case point.Revision == target.Revision && selected != nil:
			return nil, upgrade.Invalidf(ReasonNoPoint, "lineages %d and %d both contain revision %d", point.Lineage,
				selected.Lineage, target.Revision).On(a.Store.String()).WithHint("select a lineage, or a time")
		case point.Revision == target.Revision && firstDefect != nil:
			return nil, firstDefect // The newer lineage may contain the revision too.
		case point.Revision == target.Revision:
			selected = point
		}
	}
	if selected != nil {
		return selected, nil
	} else if firstDefect != nil {
		return nil, firstDefect
	}
	return nil, a.newNoPointError(c, target)
}

func (a Archive) newNoPointError(c *catalog, target Target) error {
	if len(c.defects) > 0 { // A corrupt base may be the one for target.
		return c.defects[slices.Max(slices.Collect(maps.Keys(c.defects)))]
	}
	return upgrade.Invalidf(ReasonNoPoint, "the archive contains no %s", target.describe()).On(a.Store.String()).
		WithHint("list the archive, and select a point in one of its ranges")
}

func findNewestBase(bases []*entry, target Target) *entry {
	for _, base := range slices.Backward(bases) {
		if (target.Lineage == 0 || target.Lineage == base.State.Lineage) && !target.precedes(base.Base.Revision, base.Base.Time) {
			return base
		}
	}
	return nil
}

// checkChainEnd fails if point is the closest one to a target without a revision only because its chain ends there.
func (a Archive) checkChainEnd(target Target, previous *Point) error {
	next := previous.nextChain
	switch {
	case next == nil || target.Lineage != 0 && target.Lineage != next.Lineage:
		return nil
	case target.isLatest(): // The next chain has no base in the catalog.
		return &Defect{Object: formatMarkerName(markerBase, next.Chain), Problem: Missing}
	case !target.Time.After(previous.Time):
		return nil
	}
	return upgrade.Invalidf(ReasonNoPoint, "the archive has a gap at %s", formatTime(target.Time)).On(a.Store.String()).
		WithHint(fmt.Sprintf("the last point before it is revision %d of lineage %d, at %s",
			previous.Revision, previous.Lineage, formatTime(previous.Time)))
}

// resolvePoint returns the last point of base's chain that is not after target.
func (a Archive) resolvePoint(ctx context.Context, c *catalog, base *entry, target Target) (*Point, error) {
	point := &Point{
		Source: base.State.Source, Lineage: base.State.Lineage, Revision: base.Base.Revision, Time: base.Base.Time,
		Base: base.Base.export(), archive: a, base: base, target: target, attachments: base.State.Attachments,
		chainLimit: c.findChainLimit(base),
	}
	before, after, err := a.searchLog(ctx, base.Base.ReplayFrom, min(point.chainLimit, c.tail)+1, func(e *entry) bool {
		return e.State.Chain != base.State.Chain || target.precedes(e.State.Revision, e.State.Time)
	})
	if err != nil && !isDefect(err) {
		return nil, err
	}
	if before != nil {
		point.advance(before, before.State.Revision, before.State.Time)
	}
	switch {
	case target.Revision == point.Revision:
	case err != nil:
		return nil, err
	case after == nil:
	case after.State.Chain != base.State.Chain:
		point.nextChain = &after.State
	case after.Kind == kindSegment:
		if err := point.advanceIntoSegment(ctx, after.Sequence); err != nil {
			return nil, err
		}
	}
	return point, nil
}

// searchLog returns the adjacent entries in [low, high) between which isAfter becomes true. Either is nil at that end of
// the range. A corrupt entry counts as after, and is returned as the error.
func (a Archive) searchLog(ctx context.Context, low, high uint64, isAfter func(*entry) bool) (before, after *entry, err error) {
	for low < high {
		middle := low + (high-low)/2
		e, readErr := readHeader(ctx, a.Store, middle)
		switch {
		case readErr != nil && !isDefect(readErr):
			return nil, nil, readErr
		case readErr != nil || isAfter(e):
			high, after, err = middle, e, readErr
		default:
			low, before = middle+1, e
		}
	}
	return before, after, err
}

// advance moves the point to a revision that e or an earlier entry holds.
func (p *Point) advance(e *entry, revision int64, observed time.Time) {
	p.attachments = e.State.Attachments
	if revision > p.Revision {
		p.Revision, p.Time, p.last = revision, observed, e
	}
}

// advanceIntoSegment moves the point over the records of a segment whose last record is after the target.
func (p *Point) advanceIntoSegment(ctx context.Context, sequence uint64) error {
	segment, err := readEntry(ctx, p.archive.Store, sequence)
	if err != nil {
		return err
	}
	records, err := p.archive.decodeSegment(segment)
	if err != nil {
		return err
	}
	for _, record := range records {
		if p.target.precedes(record.Revision, record.Time) {
			break
		}
		p.advance(segment, record.Revision, record.Time)
	}
	// A revision without a record has the state of the one before it.
	p.advance(segment, p.target.Revision, p.Time)
	return nil
}

// wrapDefect classifies err. If it is a [Defect], the hint names goodRevision.
func (p *Point) wrapDefect(err error, goodRevision int64) error {
	err = classifyError(p.archive.Store, err)
	if classified, ok := errors.AsType[*upgrade.Error](err); ok && isDefect(err) {
		classified.Hint = fmt.Sprintf("it follows revision %d; %s", goodRevision, classified.Hint)
	}
	return err
}
