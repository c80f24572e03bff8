package etcddb

import (
	"context"
	"fmt"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// ForEachRecord calls visit for each put and deletion in a database, in revision order. kv refers to encoded, and both
// are valid until tx ends.
func ForEachRecord(ctx context.Context, tx *bolt.Tx, visit func(recordKey, encoded []byte, kv *mvccpb.KeyValue) error) error {
	return tx.Bucket(BucketKeys).ForEach(func(recordKey, encoded []byte) error {
		kv, err := DecodeKeyValue(encoded)
		switch {
		case err != nil:
			return fmt.Errorf("revision %d: %w", DecodeRevision(recordKey), err)
		case len(kv.Key) == 0: // A restore raises the revision with an empty record.
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		}
		return visit(recordKey, encoded, kv)
	})
}
