package etcdutil

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"io"
	"path"

	bolt "go.etcd.io/bbolt"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/upgrade/host"
)

// SnapshotContent describes the data in a snapshot.
type SnapshotContent struct {
	SnapshotFile
	Revision int64 `json:"revision"`
	// ClusterVersion is the version of the cluster that wrote the data, such as "3.6.0".
	ClusterVersion string `json:"clusterVersion,omitempty"`
	// Members have only ID, Name and PeerURLs.
	Members []Member `json:"members"`
}

// InspectSnapshot is like [VerifySnapshot], but also reads every page of the database, in a local temporary file.
// If visit is not nil, it is called for each stored change in revision order, with a nil value for a deletion.
// It must not retain its arguments.
func InspectSnapshot(ctx context.Context, h host.Host, path string, visit func(key, value []byte)) (SnapshotContent, error) {
	database, err := etcddb.CreateScratchFile("")
	if err != nil {
		return SnapshotContent{}, err
	}
	defer database.Close()
	file, err := copySnapshot(ctx, database, defaultToLocalHost(h), trimPath(path))
	if err == nil {
		err = database.Truncate(file.Size - sha256.Size)
	}
	if err != nil {
		return SnapshotContent{}, err
	}
	var summary databaseSummary
	err = database.View(func(tx *bolt.Tx) (err error) {
		if summary, err = summarizeDatabase(ctx, tx); err != nil || visit == nil {
			return err
		}
		return tx.Bucket(etcddb.BucketKeys).ForEach(func(recordKey, record []byte) error {
			if key := findField(record, fieldKey); len(key) > 0 && etcddb.IsTombstone(recordKey) {
				visit(key, nil)
			} else if len(key) > 0 {
				visit(key, findField(record, fieldValue))
			}
			return ctx.Err()
		})
	})
	if err != nil {
		return SnapshotContent{}, cmp.Or(ctx.Err(), newBadSnapshotError(path, err))
	}
	return SnapshotContent{file, summary.revision, summary.clusterVersion, summary.members}, nil
}

// The numbers of the fields that are read from etcd's protobuf messages.
const (
	fieldKey, fieldValue = 1, 5 // mvccpb.KeyValue
	fieldRecordData      = 3    // walpb.Record
	fieldClusterID       = 2    // etcdserverpb.Metadata
)

// findField returns the content of a bytes field, or the encoding of a varint field. A missing field is empty.
func findField(message []byte, field protowire.Number) []byte {
	for len(message) > 0 {
		number, wireType, length := protowire.ConsumeField(message)
		if length < 0 {
			break
		}
		if number == field {
			value := message[protowire.SizeTag(number):length]
			if wireType == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			return value
		}
		message = message[length:]
	}
	return []byte{}
}

// InspectDataDir is like [InspectSnapshot] for the database of a member that is not serving, which can lag behind its
// WAL. h is the member's machine, or nil for this one. The result has no SnapshotFile.
func InspectDataDir(ctx context.Context, h host.Host, dataDir string) (content SnapshotContent, err error) {
	name := path.Join(dataDir, liveDirectoryName, databaseFileName)
	input, err := defaultToLocalHost(h).Open(ctx, name)
	if err != nil {
		return content, classifyFileError(err)
	}
	defer input.Close()
	defer context.AfterFunc(ctx, func() { _ = input.Close() })()
	database, err := etcddb.CreateScratchFile("")
	if err != nil {
		return content, err
	}
	defer database.Close()
	if _, err := io.Copy(database, input); err != nil {
		return content, cmp.Or(ctx.Err(), err)
	}
	if err := database.View(func(tx *bolt.Tx) error {
		summary, err := summarizeDatabase(ctx, tx)
		content = SnapshotContent{Revision: summary.revision, ClusterVersion: summary.clusterVersion, Members: summary.members}
		return err
	}); err != nil {
		return content, cmp.Or(ctx.Err(), newBadSnapshotError(name, err))
	}
	return content, nil
}

// ReadClusterID returns the cluster ID in a member's WAL, or 0 if dataDir has no readable WAL.
// h is the member's machine, or nil for this one.
func ReadClusterID(ctx context.Context, h host.Host, dataDir string) (ID, error) {
	header, err := RestoreMember{Host: defaultToLocalHost(h), DataDir: dataDir}.readWALHeader(ctx, liveDirectoryName)
	if err != nil {
		return 0, err
	}
	// The first two frames are the checksum and the metadata. encodeWAL describes a frame.
	var record []byte
	for range 2 {
		if len(header) < 8 {
			return 0, nil
		}
		frame := binary.LittleEndian.Uint64(header)
		length, padding := frame&(1<<56-1), frame>>56&7
		if length+padding > uint64(len(header)-8) {
			return 0, nil
		}
		record, header = header[8:8+length], header[8+length+padding:]
	}
	id, _ := protowire.ConsumeVarint(findField(findField(record, fieldRecordData), fieldClusterID))
	return ID(id), nil
}
