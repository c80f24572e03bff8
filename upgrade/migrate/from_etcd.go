package migrate

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/upgrade"
)

// FromEtcd is a step that loads the keys of an etcd snapshot into a new or empty kine database, atomically, as
// [datastore.Restore] does. Take the snapshot after the apiservers have stopped, because later writes are not migrated.
// StopServers runs too late for that; it guards the target, as in a restore.
//
// It omits the keys that describe etcd itself, and etcd's users and roles. If one transaction has modified several keys,
// all but the first get a new revision, because kine has one key in each. The apiserver makes no such transaction.
// A compressed snapshot is decompressed to an unlinked temporary file in $TMPDIR or else /var/tmp.
type FromEtcd struct {
	// Snapshot is the path of the snapshot, which may be compressed as for [etcdutil.VerifySnapshot].
	Snapshot string
	Store    *datastore.Store
	// StopServers, MinRevision and KinePollInterval have the same meaning as in [datastore.Restore].
	StopServers      func(context.Context) error
	MinRevision      int64
	KinePollInterval time.Duration
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (f FromEtcd) Name() string { return f.newImport().Name() }

// Timeout implements [upgrade.TimeoutProvider].
func (f FromEtcd) Timeout() time.Duration { return f.newImport().Timeout() }

// ObserveTimeout implements [upgrade.SlowObserver].
func (f FromEtcd) ObserveTimeout() time.Duration { return f.newImport().ObserveTimeout() }

// Next implements [upgrade.Step].
func (f FromEtcd) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if err := f.validate(); err != nil {
		return upgrade.Decision{}, err
	}
	return f.newImport().Next(ctx, s)
}

// Preview implements [upgrade.Previewer]. It reads the snapshot, and checks that the engine can store every key.
func (f FromEtcd) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	if err := f.validate(); err != nil {
		return nil, err
	}
	return f.newImport().Preview(ctx, s)
}

func (f FromEtcd) validate() error {
	switch {
	case f.Snapshot == "":
		return upgrade.BadInput("FromEtcd.Snapshot is required")
	case f.Store == nil:
		return upgrade.BadInput("FromEtcd.Store is required")
	case f.StopServers == nil:
		return upgrade.BadInput("FromEtcd.StopServers is required: no apiserver may keep running across a migration")
	default:
		return nil
	}
}

func (f FromEtcd) newImport() datastore.Import {
	return datastore.Import{
		Store: f.Store, Source: fmt.Sprintf(snapshotSourceFormat, f.Snapshot), ReadKeys: f.readKeys, StopServers: f.StopServers,
		MinRevision: f.MinRevision, KinePollInterval: f.KinePollInterval, TimeLimit: f.TimeLimit,
	}
}

func (f FromEtcd) readKeys(ctx context.Context, visit func(datastore.KeyValue) error) (revision int64, err error) {
	err = viewSnapshot(ctx, f.Snapshot, func(scratch *etcddb.ScratchFile, tx *bolt.Tx) (err error) {
		if revision, err = etcddb.ReadRevision(tx); err != nil {
			return err
		}
		reader := &snapshotReader{scratch: scratch, tx: tx}
		if err := reader.indexLiveKeys(ctx); err != nil {
			return err
		}
		upgrade.Progress(ctx, "converting %d keys at revision %d", len(reader.pendingIndexes), revision)
		return reader.forEachLiveKey(ctx, revision, visit)
	})
	if _, isClassified := errors.AsType[*upgrade.Error](err); err == nil || isClassified || ctx.Err() != nil {
		return revision, err
	}
	return 0, upgrade.Invalidf(etcdutil.ReasonBadSnapshot, "%w", err).On(f.Snapshot).WithHint("use another snapshot")
}

// isEtcdStateKey is true for the apiserver's compaction record, whose name kine reserves; for this library's lock; and
// for the records in which k3s and RKE2 keep the state of embedded etcd.
func isEtcdStateKey(key []byte) bool {
	return string(key) == "compact_rev_key" || slices.ContainsFunc(
		[]string{"/quorate/", "k3s/apiaddresses", "k3s/etcd/", "rke2/apiaddresses", "rke2/etcd/"},
		func(prefix string) bool { return bytes.HasPrefix(key, []byte(prefix)) })
}

// releaseInterval is the number of bytes after which the pages that have been read are released.
const releaseInterval = 16 << 20

// snapshotReader selects the live keys of a snapshot's database.
type snapshotReader struct {
	scratch *etcddb.ScratchFile
	tx      *bolt.Tx
	// pendingIndexes has, in ascending order, the record index of the last put of each live key that is yet to be visited.
	pendingIndexes []int
	residentSize   int
}

func (r *snapshotReader) indexLiveKeys(ctx context.Context) error {
	indexByKey := map[string]int{}
	err := r.forEachRecord(ctx, func(index int, isTombstone bool, kv *mvccpb.KeyValue) error {
		if isTombstone {
			delete(indexByKey, string(kv.Key))
		} else if !isEtcdStateKey(kv.Key) {
			indexByKey[string(kv.Key)] = index
		}
		return nil
	})
	r.pendingIndexes = slices.Sorted(maps.Values(indexByKey))
	return err
}

func (r *snapshotReader) forEachRecord(ctx context.Context, visit func(index int, isTombstone bool, kv *mvccpb.KeyValue) error) error {
	index := -1
	return etcddb.ForEachRecord(ctx, r.tx, func(recordKey, encoded []byte, kv *mvccpb.KeyValue) error {
		if r.residentSize += len(encoded); r.residentSize > releaseInterval {
			r.residentSize = 0
			r.scratch.ReleasePages(r.tx)
		}
		index++
		return visit(index, etcddb.IsTombstone(recordKey), kv)
	})
}

// forEachLiveKey visits the keys in ascending order of their new revisions. A second pass, if necessary, visits the keys
// that shared a revision, and numbers them from above snapshotRevision.
func (r *snapshotReader) forEachLiveKey(ctx context.Context, snapshotRevision int64, visit func(datastore.KeyValue) error) error {
	var lastRevision int64
	for pass := 0; len(r.pendingIndexes) > 0; pass++ {
		indexes := r.pendingIndexes
		r.pendingIndexes = nil
		err := r.forEachRecord(ctx, func(index int, _ bool, kv *mvccpb.KeyValue) error {
			if len(indexes) == 0 || index != indexes[0] {
				return nil
			}
			if indexes = indexes[1:]; pass == 0 && kv.ModRevision <= lastRevision {
				r.pendingIndexes = append(r.pendingIndexes, index)
				return nil
			}
			if pass > 0 {
				kv.ModRevision = max(lastRevision, snapshotRevision) + 1
			}
			lastRevision = kv.ModRevision
			ttl, err := r.readTTL(kv.Lease)
			if err != nil {
				return err
			}
			return visit(datastore.KeyValue{
				Key: kv.Key, Value: kv.Value, CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, TTL: ttl,
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// readTTL returns the time that etcd would give the lease after a restart, within the range of kine's column.
func (r *snapshotReader) readTTL(leaseID int64) (int64, error) {
	leases := r.tx.Bucket(etcddb.BucketLeases)
	if leaseID == 0 || leases == nil {
		return 0, nil
	}
	ttl, remainingTTL, err := etcddb.DecodeLease(leases.Get(etcddb.EncodeLeaseKey(leaseID)))
	return min(max(cmp.Or(remainingTTL, ttl), 1), math.MaxInt32), err
}
