package archive_test

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestPoint_AllRecordsYieldsLateChanges(t *testing.T) {
	ctx, store, startTime := t.Context(), archive.Directory(t.TempDir()), time.Now()
	writer := testutil.Must(archive.OpenWriter(ctx, store, archive.WriterOptions{Source: "test", Plaintext: true}))
	appendRecord := func(revision int64, second time.Duration, data string) error {
		return writer.Append(ctx, []archive.Record{{Revision: revision, Time: startTime.Add(second * time.Second), Data: []byte(data)}}, nil)
	}
	testutil.Must(writer.WriteBase(ctx, func(io.Writer) (archive.BaseInfo, error) {
		return archive.BaseInfo{Revision: 1, Time: startTime}, nil
	}))
	testutil.NoError(t, appendRecord(2, 1, "before the base"))
	testutil.Must(writer.WriteBase(ctx, func(io.Writer) (archive.BaseInfo, error) {
		info := archive.BaseInfo{Revision: 5, Time: startTime.Add(2 * time.Second), MayLackChanges: true}
		return info, appendRecord(5, 2, "during the base")
	}))
	testutil.NoError(t, appendRecord(5, 3, "late"))
	if appendRecord(5, 3, "repeated") == nil {
		t.Error("Append accepted a record with the previous revision and time")
	}
	testutil.NoError(t, appendRecord(6, 4, "after the point"))

	for target, expected := range map[archive.Target][]string{
		{Revision: 5}:                          {"during the base", "late", "after the point"},
		{Time: startTime.Add(3 * time.Second)}: {"during the base", "late"},
	} {
		var actual []string
		for record, err := range testutil.Must(archive.Archive{Store: store}.Select(ctx, target)).AllRecords(ctx) {
			testutil.NoError(t, err)
			actual = append(actual, string(record.Data))
		}
		testutil.ExpectEqual(t, "records", expected, actual)
	}

	point := testutil.Must(archive.Archive{Store: store}.Select(ctx, archive.Target{Revision: 5}))
	const lateSegment = 6
	testutil.NoError(t, store.Delete(ctx, formatEntryName(lateSegment)))
	var lastErr error
	for _, lastErr = range point.AllRecords(ctx) {
		if lastErr != nil {
			break
		}
	}
	if _, ok := errors.AsType[*archive.Defect](lastErr); !ok {
		t.Errorf("AllRecords without the segment of a late change ended with %v, expected a defect", lastErr)
	}
}
