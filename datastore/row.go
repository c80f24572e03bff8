package datastore

import (
	"bufio"
	"bytes"
	"database/sql"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"

	"github.com/quorate-go/quorate/upgrade"
)

// maxValueSize is the maximum size in bytes of a key or value in a backup. It is MySQL's limit, and several times the
// size of the largest object that an apiserver accepts.
const maxValueSize = 16 << 20

// row is a row of the kine table. Its buffers are reused from one row to the next.
type row struct {
	id int64
	// integers are the values of integerColumns.
	integers [len(integerColumns)]sql.NullInt64
	// blobs is indexed by nameBlob, valueBlob and oldValueBlob.
	blobs [3]blob
}

var integerColumns = [...]string{"created", "deleted", "create_revision", "prev_revision", "lease"}

// Indexes of integerColumns.
const (
	createdColumnIndex = iota
	deletedColumnIndex
	createRevisionColumnIndex
	prevRevisionColumnIndex
	leaseColumnIndex
)

const (
	nameBlob = iota
	valueBlob
	oldValueBlob
)

// rowIntegers holds the values of integerColumns.
type rowIntegers [len(integerColumns)]int64

// newRow returns a row without a NULL. Its old_value is empty.
func newRow(id int64, name, value []byte, integers rowIntegers) *row {
	r := &row{id: id, blobs: [3]blob{nameBlob: {name, true}, valueBlob: {value, true}, oldValueBlob: {nil, true}}}
	for i, n := range integers {
		r.integers[i] = sql.NullInt64{Int64: n, Valid: true}
	}
	return r
}

// newFillRow returns a tombstone like those with which kine fills unused ids.
func newFillRow(id int64) *row {
	return newRow(id, fmt.Append(nil, fillKeyPrefix, id), nil, rowIntegers{deletedColumnIndex: 1})
}

// blob is a nullable byte string. Drivers do not consistently distinguish NULL from empty in a []byte.
type blob struct {
	data  []byte
	valid bool
}

// Scan implements [sql.Scanner].
func (b *blob) Scan(src any) error {
	b.data, b.valid = b.data[:0], src != nil
	switch src := src.(type) {
	case nil:
	case []byte:
		b.data = append(b.data, src...)
	case string:
		b.data = append(b.data, src...)
	case int64: // Old kine releases declared SQLite's name column as INTEGER.
		b.data = strconv.AppendInt(b.data, src, 10)
	default:
		return fmt.Errorf("a key or value has the unsupported type %T", src)
	}
	if len(b.data) > maxValueSize {
		return upgrade.Errorf(upgrade.Failed, ReasonDoesNotFit, "a value has %d bytes; the limit is %d", len(b.data), maxValueSize).
			WithHint("delete the object from the cluster, and wait until it is compacted")
	}
	return nil
}

// scanTargets returns the arguments of [sql.Rows.Scan], in the order of kineColumns.
func (r *row) scanTargets() []any {
	n := &r.integers
	return []any{&r.id, &r.blobs[nameBlob], &n[0], &n[1], &n[2], &n[3], &n[4], &r.blobs[valueBlob], &r.blobs[oldValueBlob]}
}

// appendValues appends a copy of the row to the arguments of a statement, in the order of kineColumns.
func (r *row) appendValues(values []any) []any {
	var name any
	if r.blobs[nameBlob].valid {
		name = string(r.name())
	}
	values = append(values, r.id, name)
	for _, n := range r.integers {
		value, _ := n.Value()
		values = append(values, value)
	}
	for _, b := range r.blobs[valueBlob:] {
		var value any
		if b.valid {
			value = append([]byte{}, b.data...)
		}
		values = append(values, value)
	}
	return values
}

func (r *row) name() []byte { return r.blobs[nameBlob].data }

func (r *row) isTombstone() bool { return r.integers[deletedColumnIndex].Int64 != 0 }

// isFill reports whether r is one of the tombstones with which kine fills unused ids.
func (r *row) isFill() bool {
	return r.isTombstone() && bytes.HasPrefix(r.name(), []byte(fillKeyPrefix))
}

func (r *row) size() int {
	return len(r.name()) + len(r.blobs[valueBlob].data) + len(r.blobs[oldValueBlob].data)
}

// encode appends the id, the integers and the blobs to buffer. A NULL is encoded as one zero byte.
func (r *row) encode(buffer []byte) []byte {
	buffer = binary.AppendUvarint(buffer, uint64(r.id))
	for _, n := range r.integers {
		if n.Valid {
			buffer = binary.AppendVarint(append(buffer, 1), n.Int64)
		} else {
			buffer = append(buffer, 0)
		}
	}
	for _, b := range r.blobs {
		if b.valid {
			buffer = append(binary.AppendUvarint(buffer, uint64(len(b.data))+1), b.data...)
		} else {
			buffer = append(buffer, 0)
		}
	}
	return buffer
}

// decode overwrites r with the next row of input, whose id must be greater than r's.
func (r *row) decode(input *bufio.Reader) error {
	id, err := binary.ReadUvarint(input)
	if err != nil {
		return err
	}
	if id <= uint64(r.id) || id >= math.MaxInt64 {
		return fmt.Errorf("id %d is out of order or out of range; the previous id is %d", id, r.id)
	}
	r.id = int64(id)
	for i := range r.integers {
		n := &r.integers[i]
		presenceByte, err := input.ReadByte()
		if *n = (sql.NullInt64{Valid: presenceByte != 0}); n.Valid {
			n.Int64, err = binary.ReadVarint(input)
		}
		if err != nil {
			return err
		}
	}
	for i := range r.blobs {
		b := &r.blobs[i]
		sizePlusOne, err := binary.ReadUvarint(input)
		if err != nil {
			return err
		}
		if sizePlusOne > maxValueSize+1 {
			return fmt.Errorf("a value has %d bytes; the limit is %d", sizePlusOne-1, maxValueSize)
		}
		size := max(int(sizePlusOne)-1, 0)
		b.data, b.valid = slices.Grow(b.data[:0], size)[:size], sizePlusOne > 0
		if _, err := io.ReadFull(input, b.data); err != nil {
			return err
		}
	}
	return nil
}
