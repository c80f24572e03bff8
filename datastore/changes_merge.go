package datastore

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// MergeChanges writes to output an ordinary backup of the store at revision, or after the last of changes if revision
// is 0. base is the output of [WriteBase], and changes yields the results of [FollowChanges] in order, from the base's
// cursor or from an earlier one.
//
// It reads past revision while a row at or below revision may still follow. Its time is linear in the size of its
// inputs, and its memory is bounded.
func MergeChanges(
	ctx context.Context, output io.Writer, base io.Reader, changes iter.Seq2[Changes, error], revision int64,
) (BackupInfo, error) {
	err := errors.Join(validateNotNil("output", output), validateNotNil("base", base), validateNonNegative("revision", revision))
	if err != nil {
		return BackupInfo{}, err
	}
	if changes == nil {
		return BackupInfo{}, upgrade.BadInput("changes must not be nil")
	}
	writer, err := newBackupWriter(namedWriter{streamName, output}, BackupInfo{})
	if err != nil {
		return BackupInfo{}, err
	}
	defer writer.stopCompressor()
	m := &merger{writer: writer, targetRevision: cmp.Or(revision, math.MaxInt64)}
	err = runSequentially(
		func() error { return m.addBase(ctx, base) },
		func() error { return m.addAllChanges(ctx, changes) },
		func() error {
			if revision > m.readRevision {
				return upgrade.BadInput("revision must be at most %d, the last one of changes, got %d", m.readRevision, revision)
			}
			return m.flush(0)
		},
	)
	if err != nil {
		return BackupInfo{}, err
	}
	return writer.writeTrailer()
}

// merger writes rows in ascending id order, although late rows arrive out of order.
type merger struct {
	writer         *backupWriter
	targetRevision int64
	baseCursor     *logCursor
	// readRevision is the highest id of the inputs so far. completeRevision is as in logCursor.findCompleteRevision.
	readRevision, completeRevision int64
	// window holds the rows with the highest ids, in ascending order. windowSize is their total size.
	window     []encodedRow
	windowSize int
}

type encodedRow struct {
	id   int64
	data []byte
}

func (m *merger) addBase(ctx context.Context, input io.Reader) error {
	base, err := openBackupStream(ctx, input)
	if err != nil {
		return err
	}
	var scanner baseScanner
	err = base.verify(ctx, func(r *row) error {
		rowCopy := *r // The reader compares its own row with the summary.
		return m.addRow(encodedRow{r.id, bytes.Clone(scanner.addRow(&rowCopy))})
	})
	if err != nil {
		return err
	}
	if m.targetRevision < base.info.Revision {
		return upgrade.BadInput("revision must be at least %d, that of base, got %d", base.info.Revision, m.targetRevision)
	}
	m.writer.info.Engine, m.writer.info.Time = base.info.Engine, base.info.Time
	m.baseCursor = scanner.buildCursor()
	m.readRevision, m.completeRevision = base.info.Revision, m.baseCursor.findCompleteRevision()
	return nil
}

func (m *merger) addAllChanges(ctx context.Context, allChanges iter.Seq2[Changes, error]) error {
	if m.completeRevision >= m.targetRevision {
		return nil
	}
	input := bufio.NewReader(nil)
	for changes, err := range allChanges {
		if err = cmp.Or(err, ctx.Err()); err == nil && len(changes.Data) > 0 {
			input.Reset(bytes.NewReader(changes.Data))
			err = (&backupReader{name: streamName}).classifyError(m.addChanges(input, changes.Time))
		}
		if err != nil || m.completeRevision >= m.targetRevision {
			return err
		}
	}
	return nil
}

// addChanges decodes one [Changes.Data].
func (m *merger) addChanges(input *bufio.Reader, changesTime time.Time) error {
	if version, _ := input.ReadByte(); version != changesFormatVersion {
		return upgrade.Invalidf(ReasonBackupFormat, "Changes.Data has format version %d; this library version reads %d",
			version, changesFormatVersion).WithHint("use the library version that wrote it, or a newer one")
	}
	completeRevision, err := binary.ReadUvarint(input)
	if err != nil {
		return fmt.Errorf("the changes after revision %d: %w", m.readRevision, err)
	}
	m.completeRevision = max(m.completeRevision, int64(completeRevision))
	var r row
	for {
		if _, err := input.Peek(1); err != nil {
			return nil // A bytes.Reader fails only at its end.
		}
		if err := r.decode(input); err != nil {
			return fmt.Errorf("the changes after revision %d: %w", m.readRevision, err)
		}
		m.readRevision = max(m.readRevision, r.id)
		_, isMissingInBase := m.baseCursor.findMissingRange(r.id)
		if r.id > m.targetRevision || (r.id <= m.baseCursor.Revision && !isMissingInBase) {
			continue
		}
		m.writer.info.Time = changesTime.UTC()
		if err := m.addRow(encodedRow{r.id, r.encode(make([]byte, 0, r.size()+64))}); err != nil {
			return err
		}
	}
}

func (m *merger) addRow(r encodedRow) error {
	i, isDuplicate := len(m.window), false
	if i > 0 && r.id <= m.window[i-1].id {
		i, isDuplicate = slices.BinarySearchFunc(m.window, r.id, func(r encodedRow, id int64) int { return cmp.Compare(r.id, id) })
	}
	if isDuplicate || r.id <= m.writer.info.Revision {
		return fmt.Errorf("revision %d is repeated or out of order", r.id)
	}
	m.window, m.windowSize = slices.Insert(m.window, i, r), m.windowSize+len(r.data)
	return m.flush(reorderWindowSize)
}

// flush writes the rows with the lowest ids until at most maxWindowSize bytes remain.
func (m *merger) flush(maxWindowSize int) error {
	for m.windowSize > maxWindowSize {
		r := m.window[0]
		m.window[0] = encodedRow{}
		m.window, m.windowSize = m.window[1:], m.windowSize-len(r.data)
		if err := m.writer.writeEncodedRow(r.id, r.data); err != nil {
			return err
		}
	}
	return nil
}
