package datastore

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	changesPollInterval = 100 * time.Millisecond
	changesPollTimeout  = 20 * time.Second
	// maxFollowerConnectionAge bounds the time for which a connection to a former primary can hide a failover.
	maxFollowerConnectionAge = 30 * time.Second
	// maxChangesSize is the size in bytes at which no further row is added to a [Changes].
	maxChangesSize     = 4 << 20
	maxChangesRowCount = 2000
	// changeColumns omits old_value, which repeats an earlier row and which a restored store never serves.
	changeColumns = "id, name, created, deleted, create_revision, prev_revision, lease, value, NULL"
)

// Changes holds the rows that one poll of [FollowChanges] has found.
type Changes struct {
	// Time is when the poll ended, by the wall clock. Every row was committed before it.
	Time time.Time
	// SyncTime is a time before which every committed row has been read. It is zero if rows remain to be read.
	SyncTime time.Time
	// Revision is the highest id that has been read. It does not increase if the poll has found only rows that were
	// committed after a row with a higher id.
	Revision int64
	// Data holds the rows, for [MergeChanges]. It contains Secrets. It is empty if there was no new row.
	Data []byte
	// Cursor lets [FollowChanges] continue after these rows. It contains no key and no value.
	Cursor []byte
}

// WriteBase writes a backup to output, as [WriteBackupTo] does, and returns the cursor for the changes that follow it.
// Like those changes, it omits the column old_value.
func WriteBase(ctx context.Context, store *Store, output io.Writer) (info BackupInfo, cursor []byte, err error) {
	if err := errors.Join(store.validate("store"), validateNotNil("output", output)); err != nil {
		return BackupInfo{}, nil, err
	}
	scanner := baseScanner{startTime: time.Now()}
	prepareRow := func(r *row) { scanner.addRow(r) }
	if info, err = store.encodeBackup(ctx, namedWriter{streamName, output}, 0, "", prepareRow); err != nil {
		return BackupInfo{}, nil, err
	}
	return info, scanner.buildCursor().encode(), nil
}

// FollowChanges polls store ten times per second for the rows after cursor, and calls handle with the result of each
// poll. No transaction is open while handle runs. It needs only the SELECT privilege.
//
// It returns the first error of handle, ctx or the database. After [ReasonHistoryLost] or [ReasonHistoryDiverged]
// only a new [WriteBase] can continue. After any other error, call it again with the last cursor.
func FollowChanges(ctx context.Context, store *Store, cursor []byte, handle func(Changes) error) error {
	if err := store.validate("store"); err != nil {
		return err
	}
	if handle == nil {
		return upgrade.BadInput("handle must not be nil")
	}
	position, err := decodeCursor(cursor)
	if err != nil {
		return err
	}
	f := &follower{store: store, cursor: position, rowLimit: maxChangesRowCount / 32}
	defer f.disconnect()
	for {
		startTime := time.Now()
		changes, hasMore, err := f.poll(ctx)
		if err == nil {
			err = handle(changes)
		}
		if err == nil && !hasMore {
			err = syncutil.Sleep(ctx, changesPollInterval-time.Since(startTime))
		}
		if err != nil {
			return err
		}
	}
}

// follower holds the state of [FollowChanges]. It is unusable after an error.
type follower struct {
	store  *Store
	cursor *logCursor
	// session is nil before the first poll and after disconnect.
	session     *session
	connectTime time.Time
	// rowLimit adapts to the size of the rows, so that the server sends few rows that exceed maxChangesSize.
	rowLimit int
}

func (f *follower) disconnect() {
	if f.session != nil {
		f.session.close()
		f.session = nil
	}
}

// connect opens a session that outlives pollCtx, unless pollCtx ends first.
func (f *follower) connect(ctx, pollCtx context.Context) error {
	sessionCtx, cancelSession := context.WithCancel(ctx)
	defer context.AfterFunc(pollCtx, cancelSession)()
	c, err := f.store.connect(sessionCtx, AccessRead)
	if err != nil {
		cancelSession()
		if ctx.Err() == nil && pollCtx.Err() != nil {
			return f.store.newError(ReasonUnreachable, pollCtx.Err())
		}
		return err
	}
	c.cancel = cancelSession // sessionCtx is the parent of the session's own context.
	f.session, f.connectTime = c, time.Now()
	return nil
}

// poll reads one snapshot. hasMore is true if the snapshot had more rows than fit in changes.
func (f *follower) poll(ctx context.Context) (changes Changes, hasMore bool, err error) {
	pollCtx, cancel := context.WithTimeout(ctx, changesPollTimeout)
	defer cancel()
	if f.session == nil {
		if err := f.connect(ctx, pollCtx); err != nil {
			return Changes{}, false, err
		}
	}
	p := &changesPoll{session: f.session, cursor: f.cursor, rowLimit: f.rowLimit, startTime: time.Now()}
	if err := p.run(pollCtx); err != nil {
		return Changes{}, false, f.store.classifyError(pollCtx, err, ReasonQueryFailed)
	}
	// A connection to SQLite would go on reading a file that has been replaced.
	if f.store.endpoint.Engine == SQLite || time.Since(f.connectTime) > maxFollowerConnectionAge {
		f.disconnect()
	}
	if len(p.encodedRows) >= maxChangesSize {
		f.rowLimit = p.rowCount + 1
	} else if p.hasMore {
		f.rowLimit = min(2*f.rowLimit, maxChangesRowCount)
	}
	changes = Changes{Time: time.Now().UTC(), Revision: f.cursor.Revision, Cursor: f.cursor.encode()}
	if !p.hasMore && !p.isBlocked {
		changes.SyncTime = p.startTime
	}
	if len(p.encodedRows) > 0 {
		header := binary.AppendUvarint([]byte{changesFormatVersion}, uint64(f.cursor.findCompleteRevision()))
		changes.Data = slices.Concat(header, p.encodedRows)
	}
	return changes, p.hasMore, nil
}
