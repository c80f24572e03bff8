package archive_test

import (
	"context"
	"errors"
	"iter"
	"testing"
	"testing/synctest"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// synctest.Test fails if a goroutine that reads ahead outlives the iteration.
func TestPoint_RecordsEndWithErrorAfterCancellation(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const lastRevision = 100 // This exceeds the number of prefetched entries.
		store := newMemoryStore()
		writer := openWriter(t, store)
		writeBase(t, writer, 1, nil)
		for revision := int64(2); revision <= lastRevision; revision++ {
			appendSegment(t, writer, revision, revision)
		}
		point := testutil.Must(openArchive(store).Select(t.Context(), archive.Target{}))
		for name, listRecords := range map[string]func(context.Context) iter.Seq2[archive.Record, error]{
			"Records": point.Records, "AllRecords": point.AllRecords,
		} {
			for _, err := range listRecords(t.Context()) {
				testutil.NoError(t, err)
				break
			}
			ctx, cancel := context.WithCancel(t.Context())
			var lastErr error
			for _, lastErr = range listRecords(ctx) {
				cancel()
			}
			if cancel(); !errors.Is(lastErr, context.Canceled) {
				t.Errorf("%s ended with error %v, expected %v", name, lastErr, context.Canceled)
			}
		}
	})
}
