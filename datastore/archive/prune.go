package archive

import (
	"context"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
)

// Retention selects the points that [Archive.Prune] keeps: those that either field keeps, and always the latest one.
// At least one field is required.
type Retention struct {
	// MaxAge keeps every point of this period before now.
	MaxAge time.Duration
	// BaseCount keeps this many of the newest bases, and every point after the oldest of them.
	BaseCount int
}

// Validate checks the fields.
func (r Retention) Validate() error {
	switch {
	case r.MaxAge < 0:
		return upgrade.BadInput("Retention.MaxAge must not be negative, got %v", r.MaxAge)
	case r.BaseCount < 0:
		return upgrade.BadInput("Retention.BaseCount must not be negative, got %d", r.BaseCount)
	case r == Retention{}:
		return upgrade.BadInput("Retention.MaxAge or Retention.BaseCount is required")
	}
	return nil
}

// PruneResult describes what [Archive.Prune] has deleted.
type PruneResult struct {
	// Oldest is the oldest retained base. It is zero if the archive has no base.
	Oldest         Base `json:"oldest,omitzero"`
	DeletedBases   int  `json:"deletedBases"`
	DeletedEntries int  `json:"deletedEntries"`
}

// Prune deletes what no retained point needs. It first reads the oldest base that it would keep, and keeps an older one
// if that is corrupt. If it is interrupted, the archive is valid, and the next call completes the deletion.
func (a Archive) Prune(ctx context.Context, retention Retention) (PruneResult, error) {
	result, err := a.prune(ctx, retention, a.Store)
	return result, classifyError(a.Store, err)
}

// PreviewPrune returns what [Archive.Prune] would, and changes nothing.
func (a Archive) PreviewPrune(ctx context.Context, retention Retention) (PruneResult, error) {
	result, err := a.prune(ctx, retention, dryRunStore{a.Store})
	return result, classifyError(a.Store, err)
}

// dryRunStore discards writes.
type dryRunStore struct{ Store }

func (dryRunStore) Create(context.Context, string, io.Reader) error { return nil }
func (dryRunStore) Delete(context.Context, ...string) error         { return nil }

func (a Archive) prune(ctx context.Context, retention Retention, store Store) (result PruneResult, err error) {
	if err := retention.Validate(); err != nil {
		return result, err
	}
	c, err := a.readCatalog(ctx)
	if err != nil || len(c.baseEntries) == 0 {
		return result, err
	}
	retained, err := a.selectRetainedBases(ctx, c, retention)
	if err != nil {
		return result, err
	}
	result.Oldest = retained[0].Base.export()
	limit := c.floor()
	if len(retained) < len(c.baseEntries) {
		limit = floor{base: retained[0].Sequence, entry: retained[0].Base.ReplayFrom}
		if err := createMarker(ctx, store, markerFloor, limit.base, limit.entry); err != nil {
			return result, err
		}
	} else if len(c.floors) == 0 || retained[0].Sequence != limit.base {
		return result, nil
	}
	if result.DeletedBases, err = deleteBases(ctx, store, retained); err != nil {
		return result, err
	}
	if result.DeletedEntries, err = deleteEntries(ctx, store, c.fences, limit); err != nil {
		return result, err
	}
	return result, deleteMarkers(ctx, store, c.index, limit)
}

// selectRetainedBases returns a suffix of c.baseEntries that is not empty.
func (a Archive) selectRetainedBases(ctx context.Context, c *catalog, retention Retention) ([]*entry, error) {
	bases := c.baseEntries
	first := max(0, len(bases)-max(1, retention.BaseCount))
	if retention.MaxAge > 0 {
		// The base before the first one inside the period holds the state at the start of the period.
		cutoff := time.Now().Add(-retention.MaxAge)
		if i := slices.IndexFunc(bases, func(base *entry) bool { return base.Base.Time.After(cutoff) }); i >= 0 {
			first = min(first, max(0, i-1))
		}
	}
	// A source that has lost its data starts a new lineage. That must not delete the history which could restore it.
	if last := len(bases) - 1; last > 0 && bases[last].State.Lineage != bases[last-1].State.Lineage {
		first = min(first, last-1)
	}
	for ; first > 0; first-- {
		if err := a.verifyBase(ctx, bases[first].Base, false); err == nil {
			break
		} else if !isDefect(err) {
			return nil, err
		}
	}
	return bases[first:], nil
}

// deleteBases deletes the content of pruned bases and of abandoned uploads. A writer uploads one base at a time, so an
// upload that started before the oldest retained base was committed is not in progress.
func deleteBases(ctx context.Context, store Store, retained []*entry) (int, error) {
	names, err := store.List(ctx, basesDirectory)
	if err != nil {
		return 0, err
	}
	var unused []string
	for _, name := range names {
		object := basesDirectory + "/" + name
		if destination, isTemporary := atomicfile.ParseTemporaryName(name); isTemporary { // A killed upload to a Directory.
			name = destination
		}
		prefix, id, _ := strings.Cut(name, ".")
		start := parseSequence(prefix)
		if basesDirectory+"/"+name == formatBaseName(start, id) && start <= retained[0].Sequence &&
			!slices.ContainsFunc(retained, func(base *entry) bool { return base.Base.Object == object }) {
			unused = append(unused, object)
		}
	}
	return len(unused), store.Delete(ctx, unused...)
}

// deleteEntries deletes the entries below limit, except fences and the attachments that are current at limit.
func deleteEntries(ctx context.Context, store Store, fences []uint64, limit floor) (deletedCount int, err error) {
	first, err := readHeader(ctx, store, limit.entry)
	if err != nil {
		return 0, err
	}
	isNeeded := map[uint64]bool{}
	for _, sequence := range fences {
		isNeeded[sequence] = true
	}
	for _, ref := range first.State.Attachments {
		isNeeded[ref.Sequence] = true
	}
	walkErr := walkLog(ctx, store, slices.Sort, func(sequences []uint64) bool {
		var names []string
		for _, sequence := range sequences {
			if sequence < limit.entry && !isNeeded[sequence] {
				names = append(names, formatEntryName(sequence))
			}
		}
		if err = store.Delete(ctx, names...); err != nil {
			return false
		}
		deletedCount += len(names)
		return sequences[len(sequences)-1] < limit.entry
	})
	if walkErr != nil {
		return deletedCount, walkErr
	}
	return deletedCount, err
}

func deleteMarkers(ctx context.Context, store Store, markers index, limit floor) error {
	var names []string
	for _, sequence := range markers.bases {
		if sequence < limit.base {
			names = append(names, formatMarkerName(markerBase, sequence))
		}
	}
	for _, older := range markers.floors {
		if older.base < limit.base {
			names = append(names, formatMarkerName(markerFloor, older.base, older.entry))
		}
	}
	return store.Delete(ctx, names...)
}

// verifyBase reads a base and checks its digest. If decode is true, it also decrypts and decompresses it.
func (a Archive) verifyBase(ctx context.Context, base *baseHeader, decode bool) error {
	reader, err := openBase(ctx, a.Store, base)
	if err != nil {
		return err
	}
	defer reader.Close()
	if !decode {
		return reader.verifyDigest()
	}
	if err := reader.startDecoding(a); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, reader)
	return err
}
