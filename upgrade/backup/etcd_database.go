package backup

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"slices"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/quorate-go/quorate/internal/etcddb"
)

const (
	// unknownLeaseTTL is the TTL in seconds of a lease that had ended before the writer could read it.
	unknownLeaseTTL = 60
)

// writeDatabase fills an empty database, and returns its size.
func (m *etcdMerge) writeDatabase(ctx context.Context, db *bolt.DB) (size int64, err error) {
	if err := db.Update(m.copyOtherBuckets); err != nil {
		return 0, err
	}
	leaseTTLs, err := m.writeKeys(ctx, db)
	if err != nil {
		return 0, err
	}
	if err := m.writeLeases(db, leaseTTLs); err != nil {
		return 0, err
	}
	err = db.View(func(tx *bolt.Tx) error {
		size = tx.Size()
		return nil
	})
	return size, err
}

// copyOtherBuckets creates the base's buckets, copies all but the keys and the leases, and records the compaction.
func (m *etcdMerge) copyOtherBuckets(tx *bolt.Tx) error {
	err := m.base.ForEach(func(name []byte, source *bolt.Bucket) error {
		bucket, err := tx.CreateBucket(name)
		if err != nil || bytes.Equal(name, etcddb.BucketKeys) || bytes.Equal(name, etcddb.BucketLeases) {
			return err
		}
		return source.ForEach(bucket.Put)
	})
	if err != nil {
		return err
	}
	meta, revision := tx.Bucket(etcddb.BucketMeta), etcddb.EncodeRevision(m.revision)
	return cmp.Or(meta.Put(etcddb.ScheduledCompactionKey, revision), meta.Put(etcddb.FinishedCompactionKey, revision))
}

// writeKeys writes the retained changes. It returns the TTLs of their leases by ID, with 0 where no change has one.
func (m *etcdMerge) writeKeys(ctx context.Context, db *bolt.DB) (map[int64]int64, error) {
	leaseTTLs := map[int64]int64{}
	keys := etcddb.BucketAppender{DB: db, Bucket: etcddb.BucketKeys}
	appendIfRetained := func(change etcdChange, kv *mvccpb.KeyValue) error {
		if !m.isRetained(change, kv) {
			return nil
		}
		if kv.Lease != 0 {
			leaseTTLs[kv.Lease] = cmp.Or(change.leaseTTL, leaseTTLs[kv.Lease])
		}
		return keys.Append(change.recordKey, change.encoded)
	}
	if err := m.base.forEachChange(ctx, appendIfRetained); err != nil {
		return nil, err
	}
	if err := m.spool.forEach(ctx, appendIfRetained); err != nil {
		return nil, err
	}
	return leaseTTLs, keys.Flush()
}

// writeLeases writes the leases that have keys. A watch does not show whether any other lease still exists.
func (m *etcdMerge) writeLeases(db *bolt.DB, leaseTTLs map[int64]int64) error {
	leases := etcddb.BucketAppender{DB: db, Bucket: etcddb.BucketLeases}
	baseLeases := m.base.Bucket(etcddb.BucketLeases)
	inKeyOrder := func(a, b int64) int { return cmp.Compare(uint64(a), uint64(b)) }
	for _, id := range slices.SortedFunc(maps.Keys(leaseTTLs), inKeyOrder) {
		ttl := leaseTTLs[id]
		if ttl == 0 && baseLeases != nil {
			var err error
			if ttl, _, err = etcddb.DecodeLease(baseLeases.Get(etcddb.EncodeLeaseKey(id))); err != nil {
				return err
			}
		}
		if err := leases.Append(etcddb.EncodeLeaseKey(id), etcddb.EncodeLease(id, cmp.Or(ttl, unknownLeaseTTL))); err != nil {
			return err
		}
	}
	return leases.Flush()
}
