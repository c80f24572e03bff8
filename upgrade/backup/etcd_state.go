package backup

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"slices"

	bolt "go.etcd.io/bbolt"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/quorate-go/quorate/internal/etcddb"
)

// keyHash identifies a key in an index whose size does not depend on the length of the keys.
type keyHash [16]byte

func hashKey(key []byte) keyHash {
	sum := sha256.Sum256(key)
	return keyHash(sum[:len(keyHash{})])
}

// keyspaceDigest is an incremental digest of all live keys, with their values, revisions and leases.
//
// A cluster ID and a revision do not identify a history: a cluster that is restored with the same peer URLs has the same
// ID, and reaches the same revision again with other data. The writer therefore resumes only if this digest matches.
type keyspaceDigest struct {
	entries map[keyHash]uint64
	sum     uint64
	buffer  []byte
}

func newKeyspaceDigest() *keyspaceDigest { return &keyspaceDigest{entries: map[keyHash]uint64{}} }

func (d *keyspaceDigest) apply(kv *mvccpb.KeyValue, isTombstone bool) {
	key := hashKey(kv.Key)
	d.sum -= d.entries[key]
	if isTombstone {
		delete(d.entries, key)
		return
	}
	d.buffer = append(d.buffer[:0], key[:]...)
	for _, field := range []int64{kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease} {
		d.buffer = binary.BigEndian.AppendUint64(d.buffer, uint64(field))
	}
	d.buffer = append(d.buffer, kv.Value...)
	entry := sha256.Sum256(d.buffer)
	d.entries[key] = binary.BigEndian.Uint64(entry[:])
	d.sum += d.entries[key]
}

// String returns a hash of the sum. The result is stored without encryption, and the difference between two plain sums
// would let a reader of the archive test guesses of one value. Half of the hash suffices to detect a difference.
func (d *keyspaceDigest) String() string {
	sum := sha256.Sum256(binary.BigEndian.AppendUint64(nil, d.sum))
	return hex.EncodeToString(sum[:sha256.Size/2])
}

// maxResidentSize is the number of bytes that a scan of a snapshot reads before it releases the mapped pages.
const maxResidentSize = 16 << 20

// snapshotView is a read transaction on a snapshot in a scratch file.
type snapshotView struct {
	*bolt.Tx
	file *etcddb.ScratchFile
}

// forEachChange calls visit for each put and deletion, in revision order.
func (v snapshotView) forEachChange(ctx context.Context, visit func(etcdChange, *mvccpb.KeyValue) error) error {
	residentSize := 0
	return etcddb.ForEachRecord(ctx, v.Tx, func(recordKey, encoded []byte, kv *mvccpb.KeyValue) error {
		if residentSize += len(encoded); residentSize > maxResidentSize {
			v.file.ReleasePages(v.Tx)
			residentSize = 0
		}
		return visit(etcdChange{recordKey: recordKey, encoded: encoded}, kv)
	})
}

// The bounds of a page of scanKeyspace. etcd counts all remaining keys for each page, so small pages are slow. But it
// limits a page only by its number of keys, and holds it in memory, so the limit is that of Kubernetes' own clients.
const (
	targetPageSize   = 8 << 20
	maxPageSize      = 32 << 20
	initialPageLimit = 16
	maxPageLimit     = 500
)

// scanKeyspace returns the digest of the keys at revision.
func (c etcdConnection) scanKeyspace(ctx context.Context, revision int64) (*keyspaceDigest, error) {
	digest := newKeyspaceDigest()
	request := &pb.RangeRequest{Key: allKeys, RangeEnd: allKeys, Revision: revision, Limit: initialPageLimit}
	for {
		sizeLimit := grpc.MaxCallRecvMsgSize(maxPageSize)
		if request.Limit == 1 {
			sizeLimit = acceptLargeResponses
		}
		page, err := c.readRange(ctx, request, pageTimeout, sizeLimit)
		if status.Code(err) == codes.ResourceExhausted && request.Limit > 1 { // The values are larger than the previous ones.
			request.Limit = max(1, request.Limit/16)
			continue
		} else if err != nil {
			return nil, err
		}
		pageSize := 1
		for _, kv := range page.Kvs {
			digest.apply(kv, false)
			pageSize += len(kv.Key) + len(kv.Value)
		}
		if !page.More || len(page.Kvs) == 0 {
			return digest, nil
		}
		request.Key = append(slices.Clip(page.Kvs[len(page.Kvs)-1].Key), 0)
		request.Limit = max(1, min(4*request.Limit, maxPageLimit, request.Limit*targetPageSize/int64(pageSize)))
	}
}
