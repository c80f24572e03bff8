package datastore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// KeyValue is the current state of a key.
type KeyValue struct {
	Key, Value                  []byte
	CreateRevision, ModRevision int64
	// TTL is the time to live in seconds, or 0 if the key does not expire. Kine restarts it whenever it starts.
	TTL int64
}

// readKeysIdleTimeout allows for the scan of a large backlog, during which no key is visited.
const readKeysIdleTimeout = 10 * time.Minute

// selectLiveKeys selects the rows that kine serves as keys, without those that kine keeps for itself. It reads the ids
// first: in one statement, MySQL would scan a key's history for each of its rows, or sort the values.
func selectLiveKeys(ctx context.Context, c *session, scan func(query string) error) error {
	ids, err := c.queryIDs(ctx, `SELECT MAX(id) FROM kine GROUP BY name`)
	if err != nil {
		return err
	}
	for chunk := range slices.Chunk(ids, maxIDsPerStatement) {
		err := scan(fmt.Sprintf(`SELECT %s FROM kine
			WHERE id IN (%s) AND COALESCE(deleted, 0) = 0 AND name NOT IN ('%s', '%s', '%s') ORDER BY id`,
			changeColumns, joinIDs(chunk), compactKey, compactRequestKey, healthKey))
		if err != nil {
			return err
		}
	}
	return nil
}

// ReadKeys calls visit for each key of one snapshot, in ascending order of ModRevision, and returns the snapshot's
// revision. It omits kine's own keys. The slices of a KeyValue are valid only during the call.
func ReadKeys(ctx context.Context, store *Store, visit func(KeyValue) error) (revision int64, err error) {
	if err := store.validate("store"); err != nil {
		return 0, err
	}
	if visit == nil {
		return 0, upgrade.BadInput("visit must not be nil")
	}
	var visitErr error
	revision, err = store.scanSelectedRows(ctx, selectLiveKeys, "read", readKeysIdleTimeout, func(r *row) error {
		kv := KeyValue{
			Key: r.name(), Value: r.blobs[valueBlob].data, ModRevision: r.id,
			CreateRevision: r.integers[createRevisionColumnIndex].Int64, TTL: max(r.integers[leaseColumnIndex].Int64, 0),
		}
		if r.integers[createdColumnIndex].Int64 != 0 || kv.CreateRevision == 0 {
			kv.CreateRevision = r.id
		}
		visitErr = visit(kv)
		return visitErr
	})
	if visitErr != nil {
		return 0, visitErr
	}
	return revision, err
}

// KeyReader calls visit for each key of a store, in strictly ascending order of ModRevision, and returns the store's
// revision. It must stop and return the error if visit fails.
type KeyReader func(ctx context.Context, visit func(KeyValue) error) (revision int64, err error)

// encodeKeys writes a backup of the keys. Its last row is above their store's revision and above every key.
func encodeKeys(ctx context.Context, output io.Writer, readKeys KeyReader) error {
	writer, err := newBackupWriter(output, BackupInfo{Time: time.Now().UTC()})
	if err != nil {
		return err
	}
	defer writer.stopCompressor()
	revision, err := readKeys(ctx, func(kv KeyValue) error {
		if err := kv.validate(writer.info.Revision); err != nil {
			return err
		}
		return writer.writeRow(kv.buildRow())
	})
	if err != nil {
		return err
	}
	if err := validateRevision("the source's revision", revision); err != nil {
		return err
	}
	if writer.info.Rows == 0 {
		return upgrade.BadInput("the source has no key").WithHint("check that it is the cluster's data")
	}
	if err := writer.writeRow(newFillRow(max(revision, writer.info.Revision) + 1)); err != nil {
		return err
	}
	_, err = writer.writeTrailer()
	return err
}

func (kv KeyValue) validate(previousRevision int64) error {
	switch {
	case kv.ModRevision <= previousRevision || kv.ModRevision > maxRevision:
		return upgrade.BadInput("the ModRevision of %.300q must be in (%d, %d], got %d", kv.Key, previousRevision, maxRevision, kv.ModRevision)
	case max(len(kv.Key), len(kv.Value)) > maxValueSize:
		return upgrade.Errorf(upgrade.Failed, ReasonDoesNotFit, "%.300q has %d bytes; the limit is %d", kv.Key, len(kv.Value), maxValueSize).
			WithHint("delete the key from the source")
	default:
		return errors.Join(validateNonNegative("KeyValue.CreateRevision", kv.CreateRevision), validateNonNegative("KeyValue.TTL", kv.TTL))
	}
}

// buildRow returns a row that refers to no earlier one.
func (kv KeyValue) buildRow() *row {
	integers := rowIntegers{createRevisionColumnIndex: kv.CreateRevision, leaseColumnIndex: kv.TTL}
	if kv.CreateRevision == kv.ModRevision {
		integers[createdColumnIndex], integers[createRevisionColumnIndex] = 1, 0
	}
	return newRow(kv.ModRevision, kv.Key, kv.Value, integers)
}
