package backup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// progressInterval is the number of revisions between progress events.
	progressInterval = 100_000
)

// exportEtcd writes the snapshot at point. It writes nothing until it has read and verified all input.
//
// The result has only the latest version of each key. With the whole history it could exceed etcd's quota.
func exportEtcd(ctx context.Context, point *archive.Point, output io.Writer) error {
	base, baseSize, err := downloadBase(ctx, point)
	if err != nil {
		return err
	}
	defer base.Close()
	if point.Revision == point.Base.Revision {
		return etcddb.CopyWithContext(ctx, output, io.NewSectionReader(base, 0, baseSize))
	}
	database, err := etcddb.CreateScratchFile("")
	if err != nil {
		return err
	}
	defer database.Close()
	var databaseSize int64
	err = base.View(func(baseTx *bolt.Tx) error {
		merge := &etcdMerge{base: snapshotView{baseTx, base}, latestPuts: map[keyHash]latestPut{}}
		defer merge.spool.close()
		if err := merge.readPoint(ctx, point); err != nil {
			return err
		}
		upgrade.Progress(ctx, "writing %d keys", len(merge.latestPuts))
		return database.UseDatabase(true, func(db *bolt.DB) (err error) {
			databaseSize, err = merge.writeDatabase(ctx, db)
			return err
		})
	})
	if err != nil {
		return classifyMergeError(ctx, point, err)
	}
	_ = base.Close() // This frees its disk space and page cache for the output.
	return database.WriteSnapshot(ctx, output, databaseSize)
}

// classifyMergeError attributes an error that is not from the archive, the context or a file to the content.
func classifyMergeError(ctx context.Context, point *archive.Point, err error) error {
	_, isClassified := errors.AsType[*upgrade.Error](err)
	_, isFileError := errors.AsType[*fs.PathError](err)
	if isClassified || isFileError || ctx.Err() != nil {
		return err
	}
	return upgrade.Errorf(upgrade.Failed, archive.ReasonCorrupt, "base %s or the changes after it are invalid: %w",
		point.Base.Object, err)
}

func downloadBase(ctx context.Context, point *archive.Point) (*etcddb.ScratchFile, int64, error) {
	upgrade.Progress(ctx, "reading the base at revision %d", point.Base.Revision)
	content, err := point.OpenBase(ctx)
	if err != nil {
		return nil, 0, err
	}
	defer content.Close()
	base, err := etcddb.CreateScratchFile("")
	if err != nil {
		return nil, 0, err
	}
	if err := etcddb.CopyWithContext(ctx, base, content); err != nil {
		_ = base.Close()
		return nil, 0, err
	}
	size, err := base.Seek(0, io.SeekCurrent)
	return base, size, err
}

// etcdMerge finds the changes, in a base and after it, that a compaction at the last revision would keep.
type etcdMerge struct {
	base snapshotView
	// spool holds the changes after the base.
	spool changeSpool
	// latestPuts has an entry for each live key, and liveSpoolSize is the sum of their spoolSize.
	latestPuts    map[keyHash]latestPut
	liveSpoolSize int64
	revision      int64
}

type latestPut struct {
	revision int64
	// spoolSize is the size of the put in the spool, or 0 if it is in the base.
	spoolSize int64
}

func (m *etcdMerge) readPoint(ctx context.Context, point *archive.Point) (err error) {
	if m.revision, err = etcddb.ReadRevision(m.base.Tx); err != nil {
		return err
	}
	if m.revision != point.Base.Revision {
		return fmt.Errorf("the base is at revision %d, expected %d", m.revision, point.Base.Revision)
	}
	if err := m.base.forEachChange(ctx, func(change etcdChange, kv *mvccpb.KeyValue) error {
		m.indexChange(change, kv, 0)
		return nil
	}); err != nil {
		return err
	}
	for record, err := range point.Records(ctx) {
		if err != nil {
			return err
		}
		if err := m.addRevision(ctx, record); err != nil {
			return fmt.Errorf("revision %d: %w", record.Revision, err)
		}
		if count := m.revision - point.Base.Revision; count%progressInterval == 0 {
			upgrade.Progress(ctx, "read %d of %d revisions", count, point.Revision-point.Base.Revision)
		}
	}
	if m.revision != point.Revision {
		return fmt.Errorf("the changes end at revision %d, expected %d", m.revision, point.Revision)
	}
	return nil
}

func (m *etcdMerge) indexChange(change etcdChange, kv *mvccpb.KeyValue, spoolSize int64) {
	key := hashKey(kv.Key)
	m.liveSpoolSize -= m.latestPuts[key].spoolSize
	if change.isTombstone() {
		delete(m.latestPuts, key)
		return
	}
	m.latestPuts[key] = latestPut{change.revision(), spoolSize}
	m.liveSpoolSize += spoolSize
}

func (m *etcdMerge) addRevision(ctx context.Context, record archive.Record) error {
	if record.Revision != m.revision+1 || len(record.Data) == 0 {
		return fmt.Errorf("expected the changes of revision %d", m.revision+1)
	}
	m.revision = record.Revision
	for data, index := record.Data, int64(0); len(data) > 0; index++ {
		change, rest, err := consumeChange(data)
		if err != nil {
			return err
		}
		kv, err := etcddb.DecodeKeyValue(change.encoded)
		if err != nil || !bytes.Equal(change.recordKey, etcddb.EncodeRecordKey(m.revision, index, change.isTombstone())) {
			return etcddb.ErrMalformed
		}
		offset := m.spool.size
		if err := m.spool.add(change); err != nil {
			return err
		}
		m.indexChange(change, kv, m.spool.size-offset)
		data = rest
	}
	return m.spool.compactIfDue(ctx, m.liveSpoolSize, m.isRetained)
}

// isRetained is true for the latest put of a live key. As in etcd, it is also true for a deletion at the last revision,
// because etcdutl takes a snapshot's revision from its last record.
func (m *etcdMerge) isRetained(change etcdChange, kv *mvccpb.KeyValue) bool {
	return change.revision() == m.revision || m.latestPuts[hashKey(kv.Key)].revision == change.revision()
}
