package archive_test

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/archivetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestPrune_Retention(t *testing.T) {
	t.Parallel()
	original := newMemoryStore()
	writer := openWriter(t, original)
	for revision := int64(10); revision <= 40; revision += 10 {
		writeBase(t, writer, revision, nil)
		appendSegment(t, writer, revision+1, revision+10)
	}
	// It is now second 50.
	for retention, expectedOldest := range map[archive.Retention]int64{
		{BaseCount: 1}:                           40,
		{BaseCount: 3}:                           20,
		{BaseCount: 9}:                           10,
		{MaxAge: time.Second}:                    40,
		{MaxAge: 20 * time.Second}:               30,
		{MaxAge: 21 * time.Second}:               20,
		{MaxAge: time.Hour}:                      10,
		{MaxAge: time.Second, BaseCount: 2}:      30,
		{MaxAge: 21 * time.Second, BaseCount: 1}: 20,
	} {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(computeTime(50)))
			store := original.clone()
			preview := testutil.Must(archive.Archive{Store: store}.PreviewPrune(t.Context(), retention))
			testutil.ExpectEqual(t, "objects after PreviewPrune", original.listObjects(), store.listObjects())
			result := testutil.Must(archive.Archive{Store: store}.Prune(t.Context(), retention))
			testutil.ExpectEqual(t, "preview", result, preview)
			testutil.ExpectEqual(t, fmt.Sprintf("oldest base for %+v", retention), expectedOldest, result.Oldest.Revision)
			testutil.ExpectEqual(t, "deleted bases", int(expectedOldest/10-1), result.DeletedBases)
			expectState(t, openArchive(store), archive.Target{Revision: expectedOldest + 1}, formatState(expectedOldest+1))
			_, err := openArchive(store).Select(t.Context(), archive.Target{Revision: expectedOldest - 1})
			archivetest.ExpectError(t, "a pruned revision", archive.ReasonNoPoint, err)
		})
	}
	for _, retention := range []archive.Retention{{}, {MaxAge: -1, BaseCount: 1}, {BaseCount: -1}} {
		_, err := openArchive(original).Prune(t.Context(), retention)
		archivetest.ExpectError(t, fmt.Sprintf("%+v", retention), upgrade.ReasonBadInput, err)
	}
}

func TestPrune_CrashAfterEachWrite(t *testing.T) {
	t.Parallel()
	original, retention := newSample(t), archive.Retention{BaseCount: 1}
	expectedObjects := []string{original.bases[1].Object, "index/000000000007.000000000007.floor", "index/000000000007.base"}
	for _, sequence := range []int{2, 7, 8, 9, 10, 11} { // Entry 2 is the attachment of revision 16.
		expectedObjects = append(expectedObjects, formatEntryName(sequence))
	}
	for writeLimit, isInterrupted := 1, true; isInterrupted; writeLimit++ {
		store, writeCount := original.clone(), 0
		store.afterWrite = func(string, string) error {
			if writeCount++; writeCount == writeLimit {
				return errInjected
			}
			return nil
		}
		a := openArchive(store)
		_, err := a.Prune(t.Context(), retention)
		isInterrupted, store.afterWrite = errors.Is(err, errInjected), nil
		expectIntact(t, a)
		expectState(t, a, archive.Target{}, formatState(20))
		expectAttachment(t, a, archive.Target{Revision: 16}, "old keys")
		testutil.Must(a.Prune(t.Context(), retention))
		testutil.ExpectEqual(t, fmt.Sprint("objects after a crash at write ", writeLimit), expectedObjects, store.listObjects())
	}
}

func TestPrune_DuringUploadOfBase(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	a, writer := openArchive(store), openWriter(t, store)
	writeBase(t, writer, 20, nil)
	store.afterWrite = func(string, string) error { // The content is stored, and no entry refers to it yet.
		store.afterWrite = nil
		if err := writer.Append(t.Context(), newRecords(21, 24), nil); err != nil {
			return err
		}
		_, err := a.Prune(t.Context(), archive.Retention{BaseCount: 1})
		return err
	}
	writeBase(t, writer, 22, nil)
	// The segment that precedes the base in the log holds revisions 23 and 24.
	result := testutil.Must(a.Prune(t.Context(), archive.Retention{BaseCount: 1}))
	testutil.ExpectEqual(t, "oldest base", 22, result.Oldest.Revision)
	expectIntact(t, a)
	expectState(t, a, archive.Target{}, formatState(24))
}

func TestPrune_KeepsPreviousLineageUntilSecondBase(t *testing.T) {
	t.Parallel()
	store := newMemoryStore()
	writer := openWriter(t, store)
	writeBase(t, writer, 10, nil)
	writeBase(t, writer, 1, &archive.Break{Kind: archive.NewLineage, Reason: "the source is empty"})
	prune := func() int {
		return testutil.Must(archive.Archive{Store: store}.Prune(t.Context(), archive.Retention{BaseCount: 1})).DeletedBases
	}
	testutil.ExpectEqual(t, "deleted bases", 0, prune())
	appendSegment(t, writer, 2, 3)
	writeBase(t, writer, 3, nil)
	testutil.ExpectEqual(t, "deleted bases after the lineage's second base", 2, prune())
}
