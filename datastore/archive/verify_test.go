package archive_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/archivetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func flipBit(content []byte, offset int) []byte {
	content = bytes.Clone(content)
	content[offset] ^= 1
	return content
}

// expectDefects verifies with and without the identity, and restores the last good point.
func expectDefects(t *testing.T, store archive.Store, lastGood int64, expected ...string) {
	t.Helper()
	for _, a := range []archive.Archive{openArchive(store), {Store: store}} {
		report, err := a.Verify(t.Context())
		archivetest.ExpectError(t, "Verify", archive.ReasonCorrupt, err)
		var actual []string
		for _, defect := range report.Defects {
			actual = append(actual, fmt.Sprint(defect.Object, " ", defect.Problem))
		}
		testutil.ExpectEqual(t, "defects", expected, actual)
		testutil.ExpectEqual(t, "last good revision", lastGood, report.LastGood.Revision)
	}
	expectState(t, openArchive(store), archive.Target{Revision: lastGood}, formatState(lastGood))
}

func TestVerify_IntactArchive(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	expected := archive.Report{
		Defects: []archive.Defect{}, LastGood: archive.Position{Lineage: 1, Revision: 20, Time: computeTime(20)},
		BaseCount: 2, SegmentCount: 5,
	}
	testutil.ExpectEqual(t, "report without an identity", expected, expectIntact(t, archive.Archive{Store: store}))
	expected.Decoded = true
	testutil.ExpectEqual(t, "report", expected, expectIntact(t, openArchive(store)))
}

func TestVerify_FailsWithoutBase(t *testing.T) {
	t.Parallel()
	store := newMemoryStore()
	openWriter(t, store)
	_, err := openArchive(store).Verify(t.Context())
	archivetest.ExpectError(t, "Verify", archive.ReasonNoPoint, err)
}

func TestVerify_NamesCorruptEntry(t *testing.T) {
	t.Parallel()
	original, other := newSample(t), newSample(t)
	// The second base makes the end restorable without the entries before it.
	for sequence, lastGood := range map[int]int64{1: 20, 3: 20, 5: 20, 7: 16, 9: 16, 10: 18} {
		name := formatEntryName(sequence)
		content := original.objects[name]
		for fault, test := range map[string]struct {
			content []byte
			problem archive.Problem
		}{
			"deleted":          {nil, archive.Missing},
			"empty":            {[]byte{}, archive.Truncated},
			"truncated header": {content[:50], archive.Truncated},
			"truncated end":    {content[:len(content)-1], archive.Truncated},
			"altered header":   {flipBit(content, 50), archive.Altered},
			"altered end":      {flipBit(content, len(content)-2), archive.Altered},
			"extended":         {slices.Concat(content, []byte{0}), archive.Altered},
			"another entry":    {original.objects[formatEntryName(6)], archive.Reordered},
			"another archive":  {other.objects[name], archive.Altered},
		} {
			if fault == "another archive" && (sequence == 3 || sequence == 7) {
				continue // The other base's content would be a second defect.
			}
			t.Run(fmt.Sprint(sequence, "/", fault), func(t *testing.T) {
				store := original.clone()
				if store.objects[name] = test.content; test.content == nil {
					delete(store.objects, name)
				}
				expectDefects(t, store, lastGood, fmt.Sprint(name, " ", test.problem))
				if lastGood < 20 {
					_, err := restoreState(t.Context(), openArchive(store), archive.Target{})
					archivetest.ExpectError(t, "the latest point", archive.ReasonCorrupt, err)
					if err != nil && !strings.Contains(err.Error(), name) {
						t.Errorf("expected the error to name %s, got %v", name, err)
					}
				}
			})
		}
	}
}

func TestVerify_NamesSwappedSegments(t *testing.T) {
	t.Parallel()
	store, first, second := newSample(t), formatEntryName(9), formatEntryName(10)
	store.objects[first], store.objects[second] = store.objects[second], store.objects[first]
	expectDefects(t, store, 16, first+" reordered", second+" reordered")
}

func TestVerify_NamesCorruptBase(t *testing.T) {
	t.Parallel()
	original := newSample(t)
	name := original.bases[1].Object
	content := original.objects[name]
	for _, test := range []struct {
		content []byte
		problem archive.Problem
	}{
		{nil, archive.Missing},
		{content[:10], archive.Truncated},
		{content[:len(content)-1], archive.Truncated},
		{flipBit(content, 40), archive.Altered},
		{flipBit(content, len(content)-1), archive.Altered},
		{original.objects[original.bases[0].Object], ""},
	} {
		store := original.clone()
		if store.objects[name] = test.content; test.content == nil {
			delete(store.objects, name)
		}
		if test.problem != "" {
			expectDefects(t, store, 20, fmt.Sprint(name, " ", test.problem))
		}
		// The older base restores the same points, so Prune must keep it.
		testutil.Must(archive.Archive{Store: store}.Prune(t.Context(), archive.Retention{BaseCount: 1}))
		expectState(t, openArchive(store), archive.Target{}, formatState(20))
		expectAttachment(t, openArchive(store), archive.Target{}, "new keys")
	}
}

func TestVerify_NamesMissingMarkerAndTail(t *testing.T) {
	t.Parallel()
	original := newSample(t)
	writeBase(t, openWriter(t, original), 30, &archive.Break{Kind: archive.Gap, Reason: "compacted"})

	store, marker := original.clone(), "index/000000000013.base"
	delete(store.objects, marker)
	expectDefects(t, store, 20, marker+" missing")
	_, err := openArchive(store).Select(t.Context(), archive.Target{})
	archivetest.ExpectError(t, "the latest point", archive.ReasonCorrupt, err)

	store = original.clone()
	for sequence := 10; sequence <= 13; sequence++ {
		delete(store.objects, formatEntryName(sequence))
	}
	expectDefects(t, store, 18, formatEntryName(10)+" missing")
}

// No change of one bit may go unreported, or yield another state.
func TestVerify_DetectsBitFlipAtEveryOffset(t *testing.T) {
	t.Parallel()
	store := newMemoryStore()
	writeSample(t, store, archive.WriterOptions{Source: "test", Plaintext: true})
	a, name := archive.Archive{Store: store}, formatEntryName(10)
	content := store.objects[name]
	for offset := range content {
		store.objects[name] = flipBit(content, offset)
		_, err := restoreState(t.Context(), a, archive.Target{})
		archivetest.ExpectError(t, fmt.Sprint("offset ", offset), archive.ReasonCorrupt, err)
	}
}

// disconnectingStore breaks the connection while it sends one object.
type disconnectingStore struct {
	archive.Store
	name string
}

func (s disconnectingStore) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	object, err := s.Store.Open(ctx, name)
	if err != nil || name != s.name {
		return object, err
	}
	content, err := io.ReadAll(object)
	broken := io.MultiReader(bytes.NewReader(content[:len(content)-1]), iotest.ErrReader(io.ErrUnexpectedEOF))
	return io.NopCloser(broken), errors.Join(err, object.Close())
}

func TestVerify_BrokenConnectionIsNotCorruption(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	for _, name := range []string{formatEntryName(7), formatEntryName(9), store.bases[1].Object} {
		a := openArchive(disconnectingStore{store, name})
		_, err := a.Verify(t.Context())
		archivetest.ExpectError(t, "Verify with "+name, archive.ReasonUnavailable, err)
		_, err = restoreState(t.Context(), a, archive.Target{})
		archivetest.ExpectError(t, "Read with "+name, archive.ReasonUnavailable, err)
	}
}

func TestVerify_ConcurrentPruneIsNotCorruption(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	isPruned := false
	store.beforeCall = func(_, name string) error {
		if name == store.bases[0].Object && !isPruned {
			isPruned = true
			testutil.Must(openArchive(store).Prune(t.Context(), archive.Retention{BaseCount: 1}))
		}
		return nil
	}
	testutil.ExpectEqual(t, "bases", 1, expectIntact(t, openArchive(store)).BaseCount)
}
