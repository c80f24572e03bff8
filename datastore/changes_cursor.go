package datastore

import (
	"cmp"
	"database/sql"
	"encoding/json"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	// reorderWindowSize is the largest number of bytes of rows with higher ids that may precede a late row. It bounds
	// the memory of [MergeChanges], and is part of the stored format.
	reorderWindowSize = 32 << 20
	// lateRowTimeout is how long an id may be missing before it is presumed to be permanently unused.
	lateRowTimeout = time.Minute
	// maxMissingRangeCount bounds the size of a cursor and of the query for late rows.
	maxMissingRangeCount = 128
)

// logCursor describes the rows of the kine table that have been read.
//
// PostgreSQL and MySQL allocate an id before its row commits, so a snapshot can have a row and lack a lower one. Kine
// fills the id of a failed insert, but not if it restarts first. A reader therefore can neither ignore a missing id nor
// wait for it. It reads on, and polls the missing ids for late rows.
type logCursor struct {
	// Revision is the highest id that has been read.
	Revision int64 `json:"revision"`
	// Offset is the total encoded size of the rows that have been read.
	Offset int64 `json:"offset"`
	// KeyRowID is the highest id of a row that is not a fill row. With its digest, it identifies the store's history;
	// a fill row is the same in every store.
	KeyRowID     int64  `json:"keyRowID"`
	KeyRowSHA256 string `json:"keyRowSHA256"`
	// Missing lists the ids below Revision that have not been read, in ascending order.
	Missing []missingRange `json:"missing,omitempty"`

	// keyRow is the result of encodeIdentity for KeyRowID, if that row has been read since the cursor was decoded.
	keyRow []byte
}

// missingRange is an inclusive range of ids.
type missingRange struct {
	First int64 `json:"first"`
	Last  int64 `json:"last"`
	// Offset and UnixTime are those at which the range was found.
	Offset   int64 `json:"offset"`
	UnixTime int64 `json:"time"`
	// IsExpired is true once a late row in the range is no longer accepted. Such a row then means lost history.
	IsExpired bool `json:"expired,omitempty"`
}

func decodeCursor(data []byte) (*logCursor, error) {
	c := new(logCursor)
	isValid := json.Unmarshal(data, c) == nil && c.Revision > 0
	var previousID int64
	for _, missing := range c.Missing {
		isValid = isValid && previousID < missing.First && missing.First <= missing.Last && missing.Last < c.Revision
		previousID = missing.Last
	}
	if !isValid {
		return nil, upgrade.BadInput("cursor must be a result of WriteBase or FollowChanges, got %.100q", data)
	}
	return c, nil
}

func (c *logCursor) encode() []byte {
	if c.keyRow != nil {
		c.KeyRowSHA256 = hashEncodedRow(c.keyRow)
	}
	data, _ := json.Marshal(c) // It has only numbers and strings.
	return data
}

// encodeIdentity appends the columns of r that never change and that [FollowChanges] reads.
func (r *row) encodeIdentity(buffer []byte) []byte {
	identity := *r
	identity.blobs[oldValueBlob] = blob{}
	if string(r.name()) == compactKey {
		identity.integers[prevRevisionColumnIndex] = sql.NullInt64{}
	}
	return identity.encode(buffer)
}

// appendRow records a row above Revision. If that makes too many missing ranges, it forgets the oldest.
func (c *logCursor) appendRow(r *row, encodedSize int, now time.Time) {
	if r.id > c.Revision+1 {
		c.Missing = append(c.Missing, missingRange{First: c.Revision + 1, Last: r.id - 1, Offset: c.Offset, UnixTime: now.Unix()})
		if len(c.Missing) > maxMissingRangeCount {
			c.Missing = c.Missing[1:]
		}
	}
	c.Revision, c.Offset = r.id, c.Offset+int64(encodedSize)
	if !r.isFill() {
		c.KeyRowID, c.keyRow = r.id, r.encodeIdentity(c.keyRow[:0])
	}
}

// canAppend reports whether appendRow can record id without forgetting a range that has not expired.
func (c *logCursor) canAppend(id int64) bool {
	return id == c.Revision+1 || len(c.Missing) < maxMissingRangeCount || c.Missing[0].IsExpired
}

// findMissingRange returns the index of the range that contains id.
func (c *logCursor) findMissingRange(id int64) (index int, isMissing bool) {
	i, _ := slices.BinarySearchFunc(c.Missing, id, func(m missingRange, id int64) int { return cmp.Compare(m.Last, id) })
	return i, i < len(c.Missing) && c.Missing[i].First <= id
}

// removeMissingID removes id, which must be missing, and reports whether its range had expired.
func (c *logCursor) removeMissingID(id int64) (wasExpired bool) {
	i, _ := c.findMissingRange(id)
	below, above := c.Missing[i], c.Missing[i]
	below.Last, above.First = id-1, id+1
	parts := slices.DeleteFunc([]missingRange{below, above}, func(m missingRange) bool { return m.First > m.Last })
	c.Missing = slices.Replace(c.Missing, i, i+1, parts...)
	return below.IsExpired
}

// expireRanges must be called directly after a snapshot, taken after snapshotTime, has shown the ids to be still missing.
// With a zero snapshotTime, ranges expire only by reorderWindowSize.
func (c *logCursor) expireRanges(snapshotTime time.Time) {
	for i, m := range c.Missing {
		if c.Offset-m.Offset > reorderWindowSize || snapshotTime.Sub(time.Unix(m.UnixTime, 0)) > lateRowTimeout {
			c.Missing[i].IsExpired = true
		}
	}
}

// findCompleteRevision returns the highest revision at or below which no late row will be delivered.
func (c *logCursor) findCompleteRevision() int64 {
	if i := slices.IndexFunc(c.Missing, func(m missingRange) bool { return !m.IsExpired }); i >= 0 {
		return c.Missing[i].First - 1
	}
	return c.Revision
}

// baseScanner derives the cursor of a backup from its rows.
type baseScanner struct {
	cursor          logCursor
	compactRevision int64
	startTime       time.Time
	buffer          []byte
}

// addRow clears r's old_value, so that r has the size that it would have as a change. It returns the encoding of r,
// which is valid until the next call.
func (s *baseScanner) addRow(r *row) []byte {
	r.blobs[oldValueBlob].data, r.blobs[oldValueBlob].valid = r.blobs[oldValueBlob].data[:0], false
	s.buffer = r.encode(s.buffer[:0])
	if string(r.name()) == compactKey {
		s.compactRevision = max(s.compactRevision, r.integers[prevRevisionColumnIndex].Int64)
	}
	s.cursor.appendRow(r, len(s.buffer), s.startTime)
	return s.buffer
}

// buildCursor omits the ids that are missing because of compaction.
func (s *baseScanner) buildCursor() *logCursor {
	c := &s.cursor
	c.Missing = slices.DeleteFunc(c.Missing, func(m missingRange) bool { return m.Last <= s.compactRevision })
	if len(c.Missing) > 0 {
		c.Missing[0].First = max(c.Missing[0].First, s.compactRevision+1)
	}
	c.expireRanges(s.startTime)
	return c
}
