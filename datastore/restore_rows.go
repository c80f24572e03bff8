package datastore

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"unicode/utf8"
)

// liveRowSet selects the rows that a restore loads: the latest row of each key that is not deleted.
//
// Superseded rows must not be loaded. Kine compacts only above its compact revision, so it would never remove them,
// and such a row would become its key's value again once a later tombstone was compacted.
type liveRowSet struct {
	sourceEngine, targetEngine Engine
	// idByKey holds the id of each live key's latest row.
	idByKey map[string]int64
	// errorByKey holds the reason why targetEngine cannot store a key's latest row.
	errorByKey map[string]error
}

func newLiveRowSet(sourceEngine, targetEngine Engine) *liveRowSet {
	return &liveRowSet{
		sourceEngine: sourceEngine, targetEngine: targetEngine, idByKey: map[string]int64{}, errorByKey: map[string]error{},
	}
}

// addRow records r as the latest row of its key, or removes the key if r is a tombstone.
// It must be called in ascending id order. It always returns nil, and has the signature of a row visitor.
func (s *liveRowSet) addRow(r *row) error {
	key := string(r.name())
	if !r.blobs[nameBlob].valid || key == compactKey {
		return nil
	}
	delete(s.errorByKey, key)
	if r.isTombstone() {
		delete(s.idByKey, key)
		return nil
	}
	s.idByKey[key] = r.id
	if err := s.checkRow(r); err != nil {
		s.errorByKey[key] = err
	}
	return nil
}

// filterRows returns an iterator over the live rows of next, followed by extraRows.
func (s *liveRowSet) filterRows(next rowIterator, extraRows []*row) rowIterator {
	var isExhausted bool
	return func() (*row, error) {
		for !isExhausted {
			r, err := next()
			if err != nil || (r != nil && s.idByKey[string(r.name())] == r.id) {
				return r, err
			}
			isExhausted = r == nil
		}
		if len(extraRows) == 0 {
			return nil, nil
		}
		r := extraRows[0]
		extraRows = extraRows[1:]
		return r, nil
	}
}

const (
	mysqlMaxKeySize   = 630
	mysqlMaxValueSize = 1<<24 - 1
	// postgresMaxKeySize is the largest uncompressed key that fits, with the index's other columns, in a B-tree entry
	// of 2704 bytes.
	postgresMaxKeySize = 2676
)

// checkRow returns an error if the target engine's kine schema cannot store r.
func (s *liveRowSet) checkRow(r *row) error {
	if s.targetEngine == SQLite {
		return nil
	}
	isMySQL := s.targetEngine == MySQL
	for i, column := range integerColumns {
		n, isRevision := r.integers[i].Int64, strings.HasSuffix(column, "_revision")
		if (isRevision && n < 0 && isMySQL) || (!isRevision && (n < math.MinInt32 || n > math.MaxInt32)) {
			return fmt.Errorf("%s = %d is out of the column's range", column, n)
		}
	}
	switch key := r.name(); {
	case isMySQL && bytes.ContainsFunc(key, func(c rune) bool { return c >= utf8.RuneSelf }):
		return errors.New("the key is not ASCII")
	case isMySQL && len(key) > mysqlMaxKeySize:
		return fmt.Errorf("the key has %d bytes; the limit is %d", len(key), mysqlMaxKeySize)
	case isMySQL && max(len(r.blobs[valueBlob].data), len(r.blobs[oldValueBlob].data)) > mysqlMaxValueSize:
		return fmt.Errorf("the value has more than %d bytes", mysqlMaxValueSize)
	case isMySQL:
		return nil
	case s.sourceEngine == PostgreSQL: // The source stored the key, so even a long one compresses well enough.
		return nil
	case !utf8.Valid(key) || slices.Contains(key, 0):
		return errors.New("the key is not UTF-8, or contains a NUL byte")
	case len(key) > postgresMaxKeySize:
		return fmt.Errorf("the key has %d bytes; the limit is %d", len(key), postgresMaxKeySize)
	default:
		return nil
	}
}

// checkStorable returns an error that names the first key that target cannot store. Call it after the last addRow.
func (s *liveRowSet) checkStorable(target *Store) error {
	if s.targetEngine == MySQL {
		s.recordMySQLCollisions()
	}
	if len(s.errorByKey) == 0 {
		return nil
	}
	key := slices.Min(slices.Collect(maps.Keys(s.errorByKey)))
	cause := fmt.Errorf("cannot store the key %.300q: %w (affected keys: %d)", key, s.errorByKey[key], len(s.errorByKey))
	return target.newError(ReasonDoesNotFit, cause).Unapplied()
}

// recordMySQLCollisions finds keys that are equal under the collation of kine.name in MySQL, such as those of two Roles
// whose names differ in case. One object would shadow the other.
func (s *liveRowSet) recordMySQLCollisions() {
	keyByFoldedKey := map[string]string{} // It has only the few keys that folding changes.
	for key := range s.idByKey {
		foldedKey := strings.ToLower(strings.TrimRight(key, " "))
		if foldedKey == key {
			continue
		}
		other, ok := keyByFoldedKey[foldedKey]
		if _, isLive := s.idByKey[foldedKey]; isLive {
			other, ok = foldedKey, true
		}
		if ok {
			s.errorByKey[max(key, other)] = fmt.Errorf("the key differs from %.300q only in case or trailing spaces", min(key, other))
		}
		keyByFoldedKey[foldedKey] = key
	}
}
