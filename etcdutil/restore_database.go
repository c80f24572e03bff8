package etcdutil

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"

	bolt "go.etcd.io/bbolt"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/quorate-go/quorate/internal/etcddb"
)

// databaseSummary holds the values that a restore reads from a snapshot's database.
type databaseSummary struct {
	revision       int64
	clusterVersion string
	peerURLs       []string
	members        []Member
	// oldIDs are the IDs of the members and of the removed members, in hexadecimal.
	oldIDs []string
	// lockRevisions are the keys of etcddb.BucketKeys at which lockKey was written or deleted.
	lockRevisions [][]byte
}

// summarizeDatabase reads every page of the database. It must succeed before the database is opened for writing,
// because bbolt then reads the pages in a separate goroutine, whose panic cannot be recovered.
func summarizeDatabase(ctx context.Context, tx *bolt.Tx) (summary databaseSummary, err error) {
	if summary.revision, err = etcddb.ReadRevision(tx); err != nil {
		return summary, err
	}
	lockPrefix := protoMessage{}.appendBytes(1, []byte(lockKey)) // The first field of an mvccpb.KeyValue is its key.
	err = tx.ForEach(func(name []byte, bucket *bolt.Bucket) error {
		var previous []byte
		return bucket.ForEach(func(key, value []byte) error {
			if bytes.Compare(key, previous) <= 0 {
				return fmt.Errorf("database is corrupt: the keys of bucket %q are out of order", name)
			}
			previous = key
			switch {
			case bytes.Equal(name, etcddb.BucketKeys):
				if bytes.HasPrefix(value, lockPrefix) {
					summary.lockRevisions = append(summary.lockRevisions, slices.Clone(key))
				}
			case bytes.Equal(name, etcddb.BucketCluster) && string(key) == "clusterVersion":
				summary.clusterVersion = string(value)
			case bytes.Equal(name, etcddb.BucketMembers):
				var member storedMember
				if err := json.Unmarshal(value, &member); err != nil {
					return fmt.Errorf("database is corrupt: member %q: %w", key, err)
				}
				summary.peerURLs = append(summary.peerURLs, member.PeerURLs...)
				summary.members = append(summary.members, Member{ID: ID(member.ID), Name: member.Name, PeerURLs: member.PeerURLs})
				fallthrough
			case bytes.Equal(name, etcddb.BucketRemovedMembers):
				summary.oldIDs = append(summary.oldIDs, string(key))
			}
			return ctx.Err()
		})
	})
	return summary, err
}

// rewriteDatabase gives a snapshot's database the members of cluster and the current revision revision, and deletes
// the lock. It keeps a NOSPACE alarm, which the restore resolves once the members are serving.
func rewriteDatabase(tx *bolt.Tx, summary databaseSummary, cluster initialCluster, revision int64) error {
	keys, meta := tx.Bucket(etcddb.BucketKeys), tx.Bucket(etcddb.BucketMeta)
	// An alarm's key is an etcdserverpb.AlarmMember, whose last field is its type.
	noSpaceSuffix := protoMessage{}.appendVarint(2, uint64(pb.AlarmType_NOSPACE))
	errs := []error{
		// The empty record sets the current revision. etcd runs the compaction when it starts.
		keys.Put(etcddb.EncodeRevision(revision), nil),
		meta.Put(etcddb.ScheduledCompactionKey, etcddb.EncodeRevision(revision)),
		meta.Put([]byte("consistent_index"), binary.BigEndian.AppendUint64(nil, cluster.lastIndex())),
		meta.Put([]byte("term"), binary.BigEndian.AppendUint64(nil, initialTerm)),
		deleteKeys(tx.Bucket(etcddb.BucketMembers), func([]byte) bool { return true }),
		deleteKeys(tx.Bucket(etcddb.BucketRemovedMembers), func([]byte) bool { return true }),
		// A CORRUPT alarm means that the old members had different data. The new members have identical data.
		deleteKeys(tx.Bucket(etcddb.BucketAlarms), func(key []byte) bool { return !bytes.HasSuffix(key, noSpaceSuffix) }),
	}
	for _, key := range summary.lockRevisions {
		errs = append(errs, keys.Delete(key))
	}
	members, err := tx.CreateBucketIfNotExists(etcddb.BucketMembers)
	if err != nil {
		return err
	}
	for _, m := range cluster.members {
		errs = append(errs, members.Put([]byte(ID(m.ID).String()), encodeJSON(m)))
	}
	removed, err := tx.CreateBucketIfNotExists(etcddb.BucketRemovedMembers)
	if err != nil {
		return err
	}
	for _, id := range cluster.removedIDs {
		errs = append(errs, removed.Put([]byte(id), []byte("removed")))
	}
	return cmp.Or(errs...)
}

// deleteKeys deletes the matching keys of a bucket, which may be nil.
func deleteKeys(bucket *bolt.Bucket, matches func(key []byte) bool) error {
	if bucket == nil {
		return nil
	}
	var keys [][]byte
	err := bucket.ForEach(func(key, _ []byte) error {
		if matches(key) {
			keys = append(keys, key)
		}
		return nil
	})
	for _, key := range keys {
		err = cmp.Or(err, bucket.Delete(key))
	}
	return err
}
