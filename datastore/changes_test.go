package datastore_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// changeLog is a continuous backup in memory. Its store has no kine: the tests insert rows with explicit ids, in the
// orders in which PostgreSQL and MySQL can commit them.
type changeLog struct {
	sqliteStore
	base, cursor []byte
	// baseRevision is the origin of the offsets that the methods take.
	baseRevision int64
	changes      []datastore.Changes
}

func newChangeLog(t *testing.T) *changeLog {
	l := &changeLog{sqliteStore: newPopulatedStore(t)}
	l.exec("UPDATE kine SET old_value = NULL") // A continuous backup omits the column.
	l.baseRevision = l.readRevision()
	l.writeBase()
	return l
}

func (l *changeLog) writeBase() {
	var base bytes.Buffer
	_, cursor, err := datastore.WriteBase(l.t.Context(), l.Store, &base)
	testutil.NoError(l.t, err)
	l.base, l.cursor, l.changes = base.Bytes(), cursor, nil
}

// insert commits a row with a key of its own at each offset. value is an SQL expression.
func (l *changeLog) insert(value string, offsets ...int) {
	var rows []string
	for _, offset := range offsets {
		rows = append(rows, fmt.Sprintf("(%d, '/key/%d', 1, 0, 0, 0, 0, %s, NULL)", l.baseRevision+int64(offset), offset, value))
	}
	l.exec("PRAGMA synchronous = OFF; INSERT INTO kine VALUES " + strings.Join(rows, ", "))
}

func (l *changeLog) fill(offset int) {
	l.exec(fmt.Sprintf("INSERT INTO kine VALUES (%d, 'gap-%[1]d', 0, 1, 0, 0, 0, NULL, NULL)", l.baseRevision+int64(offset)))
}

func (l *changeLog) setCompactRevision(offset int) {
	l.exec(fmt.Sprintf("UPDATE kine SET prev_revision = %d WHERE name = 'compact_rev_key'", l.baseRevision+int64(offset)))
}

// follow polls until a poll finds no row. Each poll resumes from the encoded cursor.
func (l *changeLog) follow() error {
	errPolled := errors.New("polled")
	for hasData := true; hasData; {
		err := datastore.FollowChanges(l.t.Context(), l.Store, l.cursor, func(changes datastore.Changes) error {
			l.changes, l.cursor, hasData = append(l.changes, changes), changes.Cursor, len(changes.Data) > 0
			return errPolled
		})
		if !errors.Is(err, errPolled) {
			return err
		}
	}
	return nil
}

func (l *changeLog) mustFollow() {
	l.t.Helper()
	testutil.NoError(l.t, l.follow())
}

// expireMissingIDs dates the cursor's missing ranges to 1970, and polls.
func (l *changeLog) expireMissingIDs() {
	l.cursor = regexp.MustCompile(`"time":\d+`).ReplaceAll(l.cursor, []byte(`"time":1`))
	l.mustFollow()
}

func iterateChanges(all []datastore.Changes) iter.Seq2[datastore.Changes, error] {
	return func(yield func(datastore.Changes, error) bool) {
		for _, changes := range all {
			if !yield(changes, nil) {
				return
			}
		}
	}
}

func (l *changeLog) merge(revision int64) (*bytes.Buffer, error) {
	var output bytes.Buffer
	_, err := datastore.MergeChanges(l.t.Context(), &output, bytes.NewReader(l.base), iterateChanges(l.changes), revision)
	return &output, err
}

// assertMerged checks that the merged backup restores the source's live rows up to offset.
func (l *changeLog) assertMerged(offset int) {
	l.t.Helper()
	revision := l.baseRevision + int64(offset)
	backup, err := l.merge(revision)
	testutil.NoError(l.t, err)
	target := newSQLiteStore(l.t)
	testutil.Must(datastore.RestoreBackupFrom(l.t.Context(), target.Store, backup))
	expected := l.selectRows(fmt.Sprintf("deleted = 0 AND name <> 'compact_rev_key' AND id <= %d", revision))
	if diff := cmp.Diff(expected, target.selectLiveRows()); diff != "" {
		l.t.Errorf("rows up to offset %d (-source +restored):\n%.3000s", offset, diff)
	}
}

func TestMergeChanges_RowsCommitOutOfOrder(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			l := newChangeLog(t)
			const rowCount = 40
			baseIndex, baseOffset, lastOffset := random.IntN(10), 0, 0
			var uncommitted []int
			for i := 0; i < rowCount || len(uncommitted) > 0; i++ {
				if i < rowCount {
					uncommitted = append(uncommitted, i+1)
				}
				for len(uncommitted) > 0 && random.IntN(2) == 0 {
					index := random.IntN(len(uncommitted))
					offset := uncommitted[index]
					uncommitted = slices.Delete(uncommitted, index, index+1)
					switch random.IntN(8) {
					case 0:
						continue // The id remains unused.
					case 1:
						l.fill(offset)
					default:
						l.insert("randomblob(8)", offset)
					}
					lastOffset = max(lastOffset, offset)
				}
				if i == baseIndex {
					l.writeBase()
					baseOffset = lastOffset
				} else if random.IntN(2) == 0 {
					l.mustFollow()
				}
			}
			l.mustFollow()
			for _, offset := range []int{baseOffset, baseOffset + random.IntN(lastOffset-baseOffset), lastOffset} {
				l.assertMerged(offset)
			}
		})
	}
}

func TestMergeChanges_BaseOverlapsChanges(t *testing.T) {
	l := newChangeLog(t)
	l.insert("x'00'", 1, 3)
	var base bytes.Buffer
	_, _, err := datastore.WriteBase(t.Context(), l.Store, &base)
	testutil.NoError(t, err)
	l.base = base.Bytes() // The cursor remains that of the earlier base.
	l.insert("x'00'", 2, 4)
	l.mustFollow()
	l.assertMerged(3)
}

func TestFollowChanges_History(t *testing.T) {
	// Each case starts after rows 1, 2 and 4 and the fill row 5 have been read.
	for name, test := range map[string]struct {
		change   func(*changeLog)
		expected upgrade.Reason
	}{
		"compaction of rows that were read": {change: func(l *changeLog) { l.setCompactRevision(2) }},
		"compaction of an id that may be in use": {
			change: func(l *changeLog) { l.setCompactRevision(3) }, expected: datastore.ReasonHistoryLost,
		},
		"compaction of a permanently unused id": {change: func(l *changeLog) { l.expireMissingIDs(); l.setCompactRevision(5) }},
		"fill row after the timeout":            {change: func(l *changeLog) { l.expireMissingIDs(); l.fill(3) }},
		"late row after the timeout": {
			change: func(l *changeLog) { l.expireMissingIDs(); l.insert("x'00'", 3) }, expected: datastore.ReasonHistoryLost,
		},
		"compaction of rows that were never read": {
			change: func(l *changeLog) {
				l.insert("x'00'", 3)
				l.mustFollow()
				l.insert("x'00'", 7)
				l.setCompactRevision(6)
			}, expected: datastore.ReasonHistoryLost,
		},
		"last row lost": {
			change:   func(l *changeLog) { l.exec("DELETE FROM kine WHERE id = (SELECT MAX(id) FROM kine)") },
			expected: datastore.ReasonHistoryDiverged,
		},
		"fill row replaced": {
			change: func(l *changeLog) {
				l.exec("DELETE FROM kine WHERE id = (SELECT MAX(id) FROM kine)")
				l.insert("x'00'", 5, 6)
			},
			expected: datastore.ReasonHistoryDiverged,
		},
		"another history with the same fill row": {
			change: func(l *changeLog) { l.exec("UPDATE kine SET value = x'ff' WHERE name = '/key/4'") }, expected: datastore.ReasonHistoryDiverged,
		},
		"file replaced by a restore": {
			change:   func(l *changeLog) { testutil.NoError(l.t, os.Rename(newPopulatedStore(l.t).path, l.path)) },
			expected: datastore.ReasonHistoryDiverged,
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newChangeLog(t)
			l.insert("x'00'", 1, 2, 4)
			l.fill(5)
			l.mustFollow()
			test.change(l)
			if test.expected != "" {
				assertReason(t, l.follow(), test.expected)
				return
			}
			l.insert("x'00'", 6)
			l.mustFollow()
			l.assertMerged(6)
		})
	}
}

func TestFollowChanges_LateRowAndReorderWindow(t *testing.T) {
	const value = "zeroblob(7 << 20)"
	l := newChangeLog(t)
	l.insert(value, 1, 3, 5, 6, 7)
	l.mustFollow()
	l.insert("x'00'", 2) // 28 MiB follow it.
	l.insert(value, 8, 9)
	l.mustFollow()
	for _, changes := range l.changes {
		if len(changes.Data) > 8<<20 {
			t.Errorf("one poll returned %d bytes", len(changes.Data))
		}
	}
	backup, err := l.merge(0)
	testutil.NoError(t, err)
	path := filepath.Join(t.TempDir(), "merged.kine")
	testutil.NoError(t, os.WriteFile(path, backup.Bytes(), 0o600))
	if actual, expected := testutil.Must(datastore.VerifyBackup(t.Context(), path)).Rows,
		testutil.Must(datastore.WriteBackupTo(t.Context(), l.Store, new(bytes.Buffer), datastore.BackupOptions{})).Rows; actual != expected {
		t.Errorf("the merged backup has %d rows, expected %d", actual, expected)
	}
	l.insert("x'00'", 4) // 35 MiB follow it.
	assertReason(t, l.follow(), datastore.ReasonHistoryLost)
}

func TestFollowChanges_BoundsMissingRanges(t *testing.T) {
	l := newChangeLog(t)
	var evenOffsets []int
	for i := range 300 {
		evenOffsets = append(evenOffsets, 2*i+2)
	}
	l.insert("x'00'", evenOffsets...)
	l.mustFollow()
	l.insert("x'00'", 1) // The oldest range has not been forgotten.
	l.mustFollow()
	for range 2 {
		l.expireMissingIDs()
		l.mustFollow()
	}
	if len(l.cursor) > 16<<10 {
		t.Errorf("the cursor has %d bytes", len(l.cursor))
	}
	l.assertMerged(600)
}

// The cursor and the changes are stored in archives, so every later release must read them.
func TestChanges_Format1(t *testing.T) {
	const cursor = `{"revision":3,"offset":33,"keyRowID":3,"keyRowSHA256":"%x","missing":[{"first":2,"last":2,"offset":16,"time":%d}]}`
	const row2 = "\x02\x01\x02\x01\x00\x00\x01\x00\x01\x78\x03/b\x02v\x00"
	const row3 = "\x03\x01\x02\x01\x00\x00\x01\x00\x01\x00\x03/c\x01\x00"
	l := newChangeLog(t)
	l.exec(`DELETE FROM kine; INSERT INTO kine VALUES (1, '/a', 1, 0, 0, 0, 0, x'', NULL), (3, '/c', 1, 0, NULL, 0, 0, x'', NULL)`)
	l.writeBase()
	l.baseRevision, l.cursor = 0, fmt.Appendf(nil, cursor, sha256.Sum256([]byte(row3)), time.Now().Add(time.Hour).Unix())
	l.exec(`INSERT INTO kine VALUES (2, '/b', 1, 0, NULL, 0, 60, x'76', NULL)`)
	l.mustFollow()
	testutil.ExpectEqual(t, "Changes.Data", "\x01\x03"+row2, string(l.changes[0].Data))
	l.assertMerged(3)
}

func TestMergeChanges_InvalidInput(t *testing.T) {
	l := newChangeLog(t)
	l.insert("x'00'", 1, 2)
	l.mustFollow()
	for _, revision := range []int64{-1, l.baseRevision - 1, l.baseRevision + 3} {
		_, err := l.merge(revision)
		assertReason(t, err, upgrade.ReasonBadInput)
	}
	valid := l.changes[0]
	for expected, data := range map[upgrade.Reason][]byte{
		datastore.ReasonBackupDamaged: valid.Data[:len(valid.Data)-1], datastore.ReasonBackupFormat: {2},
	} {
		l.changes = []datastore.Changes{{Data: data}}
		_, err := l.merge(0)
		assertReason(t, err, expected)
	}
	l.changes = []datastore.Changes{valid, valid}
	_, err := l.merge(0)
	assertReason(t, err, datastore.ReasonBackupDamaged)
	l.changes = nil
	for _, size := range []int{0, 10, len(l.base) / 2, len(l.base) - 1} {
		truncated := *l
		truncated.base = l.base[:size]
		_, err := truncated.merge(0)
		assertReason(t, err, datastore.ReasonBackupDamaged)
	}
	for _, cursor := range []string{"", "{}", `{"revision":5,"missing":[{"first":3,"last":2}]}`} {
		l.cursor = []byte(cursor)
		assertReason(t, l.follow(), upgrade.ReasonBadInput)
	}
}
