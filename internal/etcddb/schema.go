// Package etcddb describes the bbolt database of etcd 3.5 to 3.7, and holds copies of one in scratch files.
package etcddb

import (
	"encoding/binary"
	"errors"

	bolt "go.etcd.io/bbolt"
)

// The buckets of etcd's database.
var (
	BucketKeys           = []byte("key")
	BucketMeta           = []byte("meta")
	BucketLeases         = []byte("lease")
	BucketAlarms         = []byte("alarm")
	BucketCluster        = []byte("cluster")
	BucketMembers        = []byte("members")
	BucketRemovedMembers = []byte("members_removed")
)

// The keys of BucketMeta that hold revisions.
var (
	ScheduledCompactionKey = []byte("scheduledCompactRev")
	FinishedCompactionKey  = []byte("finishedCompactRev")
)

// revisionLength is the length of an encoded revision: main revision, '_', sub revision.
const revisionLength = 17

// EncodeRevision returns the key in BucketKeys of the first put of a revision.
func EncodeRevision(revision int64) []byte { return EncodeRecordKey(revision, 0, false) }

// EncodeRecordKey returns the key in BucketKeys of the change with the index subRevision in its transaction.
func EncodeRecordKey(revision, subRevision int64, isTombstone bool) []byte {
	key := binary.BigEndian.AppendUint64(make([]byte, 0, revisionLength+1), uint64(revision))
	key = binary.BigEndian.AppendUint64(append(key, '_'), uint64(subRevision))
	if isTombstone {
		return append(key, 't')
	}
	return key
}

// DecodeRevision returns the main revision of an encoded revision, or 0 if data is too short.
func DecodeRevision(data []byte) int64 {
	if len(data) < revisionLength {
		return 0
	}
	return int64(binary.BigEndian.Uint64(data))
}

// IsTombstone reports whether a key of BucketKeys is that of a deletion.
func IsTombstone(recordKey []byte) bool { return len(recordKey) > revisionLength }

// ReadRevision returns the revision at which etcd would start on the database.
func ReadRevision(tx *bolt.Tx) (int64, error) {
	keys, meta := tx.Bucket(BucketKeys), tx.Bucket(BucketMeta)
	if keys == nil || meta == nil {
		return 0, errors.New(`database lacks etcd's bucket "key" or "meta"`)
	}
	lastKey, _ := keys.Cursor().Last()
	return max(1, DecodeRevision(lastKey),
		DecodeRevision(meta.Get(ScheduledCompactionKey)), DecodeRevision(meta.Get(FinishedCompactionKey))), nil
}
