package backup

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// SetMinSpoolCompactionSize lets small exports compact their spool. Call it before any test starts.
func SetMinSpoolCompactionSize(size int64) { minSpoolCompactionSize = size }

// EncodeEtcdPut returns the data of the record of a revision that has one put.
func EncodeEtcdPut(kv *mvccpb.KeyValue) []byte {
	return etcdChange{recordKey: etcddb.EncodeRevision(kv.ModRevision), encoded: etcddb.EncodeKeyValue(kv, false)}.appendTo(nil)
}

func TestChangeQueue_BlocksWhenFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		queue, data := newChangeQueue(), make([]byte, 1<<20-queuedRecordOverhead)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() {
			for revision := int64(1); queue.add(ctx, archive.Record{Revision: revision, Data: data}, nil) == nil; {
				revision++
			}
		}()
		synctest.Wait()
		testutil.ExpectEqual(t, "last revision of a full queue", 64, queue.readState().end.revision)
		records, _, isFull := queue.peekSegment()
		testutil.ExpectEqual(t, "the segment is full", true, isFull)
		queue.removeDurable(len(records))
		synctest.Wait()
		testutil.ExpectEqual(t, "last revision after one segment", 68, queue.readState().end.revision)
	})
}

func TestChangeQueue_ConfirmsOnlyDurableRecords(t *testing.T) {
	queue, now := newChangeQueue(), time.Now()
	testutil.NoError(t, queue.add(t.Context(), archive.Record{Revision: 1, Time: now}, nil))
	testutil.NoError(t, queue.add(t.Context(), archive.Record{Revision: 2, Time: now.Add(-time.Hour)}, nil))
	queue.confirm(now)
	records, _, _ := queue.peekSegment()
	testutil.ExpectEqual(t, "time after the clock was stepped back", now, records[1].Time)
	queue.removeDurable(1)
	testutil.ExpectEqual(t, "sync time with one record queued", time.Time{}, queue.readState().syncTime)
	queue.removeDurable(1)
	testutil.ExpectEqual(t, "sync time of the empty queue", now, queue.readState().syncTime)
}

// A writer resumes on the digests that an earlier release has stored, so this value must not change.
func TestKeyspaceDigest_IsStable(t *testing.T) {
	digest := newKeyspaceDigest()
	digest.apply(&mvccpb.KeyValue{Key: []byte("key"), Value: []byte("old"), CreateRevision: 2, ModRevision: 2, Version: 1}, false)
	digest.apply(&mvccpb.KeyValue{Key: []byte("deleted"), CreateRevision: 3, ModRevision: 3, Version: 1}, false)
	digest.apply(&mvccpb.KeyValue{Key: []byte("key"), Value: []byte("new"), CreateRevision: 2, ModRevision: 4, Version: 2, Lease: 7}, false)
	digest.apply(&mvccpb.KeyValue{Key: []byte("deleted")}, true)
	testutil.ExpectEqual(t, "digest", "e4239207468cabf3e5aa98eccb1aa434", digest.String())
}

// FuzzConsumeChange also compares the codec with etcd's own.
func FuzzConsumeChange(f *testing.F) {
	f.Add(EncodeEtcdPut(&mvccpb.KeyValue{Key: []byte("key"), Value: []byte("value"), ModRevision: 7, Lease: -1}), int64(-1))
	f.Add([]byte{0xff}, int64(0))
	f.Fuzz(func(t *testing.T, data []byte, number int64) {
		change, _, err := consumeChange(data)
		if err == nil {
			_, err = etcddb.DecodeKeyValue(change.encoded)
		}
		if err != nil && !errors.Is(err, etcddb.ErrMalformed) {
			t.Errorf("expected etcddb.ErrMalformed, got %v", err)
		}
		kv := &mvccpb.KeyValue{Key: data, Value: data, CreateRevision: number, ModRevision: 2, Version: 3, Lease: number}
		encoded := testutil.Must(kv.Marshal())
		if !bytes.Equal(encoded, etcddb.EncodeKeyValue(testutil.Must(etcddb.DecodeKeyValue(encoded)), false)) {
			t.Errorf("%v does not round-trip", kv)
		}
	})
}

func TestEtcdMerge_CompactsSpoolOnlyIfHalfIsSuperseded(t *testing.T) {
	const keyCount, valueSize = 20, 1000 // One put exceeds the tests' minSpoolCompactionSize.
	merge := &etcdMerge{latestPuts: map[keyHash]latestPut{}, revision: 1000}
	defer merge.spool.close()
	var compactions []int
	for i := range 4 * keyCount {
		previousFile := merge.spool.file
		kv := &mvccpb.KeyValue{Key: []byte{byte(i % keyCount)}, Value: make([]byte, valueSize), ModRevision: merge.revision + 1}
		testutil.NoError(t, merge.addRevision(t.Context(), archive.Record{Revision: kv.ModRevision, Data: EncodeEtcdPut(kv)}))
		if previousFile != nil && merge.spool.file != previousFile {
			compactions = append(compactions, i+1)
			testutil.ExpectEqual(t, "size after a compaction", merge.liveSpoolSize, merge.spool.size)
		}
	}
	testutil.ExpectEqual(t, "numbers of puts at the compactions", []int{2 * keyCount, 3 * keyCount, 4 * keyCount}, compactions)
}
