package archive_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

var (
	errInjected = errors.New("injected failure")
	identity    = testutil.Must(age.GenerateX25519Identity())
	startTime   = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
)

// memoryStore is a Store with fault injection.
type memoryStore struct {
	lock       sync.Mutex
	objects    map[string][]byte
	callCounts map[string]int
	// beforeCall and afterWrite, if set, can fail a call before and after it takes effect.
	beforeCall, afterWrite func(method, name string) error
}

func newMemoryStore() *memoryStore {
	return &memoryStore{objects: map[string][]byte{}, callCounts: map[string]int{}}
}

func (s *memoryStore) String() string { return "memory" }

func (s *memoryStore) call(ctx context.Context, method, name string, apply func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if s.beforeCall != nil {
		if err := s.beforeCall(method, name); err != nil {
			return err
		}
	}
	s.lock.Lock()
	s.callCounts[method]++
	err := apply()
	s.lock.Unlock()
	if err == nil && s.afterWrite != nil && (method == "Create" || method == "Delete") {
		return s.afterWrite(method, name)
	}
	return err
}

func (s *memoryStore) Create(ctx context.Context, name string, content io.Reader) error {
	data, err := io.ReadAll(content)
	if err != nil {
		return err
	}
	return s.call(ctx, "Create", name, func() error {
		if _, exists := s.objects[name]; exists {
			return fs.ErrExist
		}
		s.objects[name] = data
		return nil
	})
}

func (s *memoryStore) Open(ctx context.Context, name string) (object io.ReadCloser, err error) {
	err = s.call(ctx, "Open", name, func() error {
		data, exists := s.objects[name]
		if !exists {
			return fs.ErrNotExist
		}
		object = io.NopCloser(bytes.NewReader(data))
		return nil
	})
	return object, err
}

func (s *memoryStore) List(ctx context.Context, directory string) ([]string, error) {
	names := map[string]bool{}
	err := s.call(ctx, "List", directory, func() error {
		for name := range s.objects {
			if rest, isInside := strings.CutPrefix(name, directory+"/"); isInside {
				child, _, _ := strings.Cut(rest, "/")
				names[child] = true
			}
		}
		return nil
	})
	return slices.Collect(maps.Keys(names)), err
}

// Delete is not atomic, as in a real store.
func (s *memoryStore) Delete(ctx context.Context, names ...string) error {
	for _, name := range names {
		if err := s.call(ctx, "Delete", name, func() error { delete(s.objects, name); return nil }); err != nil {
			return err
		}
	}
	return nil
}

func (s *memoryStore) clone() *memoryStore {
	clone := newMemoryStore()
	clone.objects = maps.Clone(s.objects)
	return clone
}

func (s *memoryStore) listObjects() []string { return slices.Sorted(maps.Keys(s.objects)) }

func formatEntryName(sequence int) string {
	return fmt.Sprintf("log/%06d/%03d/%012d", sequence/1e6, sequence/1000%1000, sequence)
}

func newOptions() archive.WriterOptions {
	return archive.WriterOptions{Source: "test", Recipients: []age.Recipient{identity.Recipient()}, TakeoverDelay: -1}
}

func openWriter(tb testing.TB, store archive.Store) *archive.Writer {
	tb.Helper()
	writer, err := archive.OpenWriter(tb.Context(), store, newOptions())
	testutil.NoError(tb, err)
	return writer
}

func openArchive(store archive.Store) archive.Archive {
	return archive.Archive{Store: store, Identities: []age.Identity{identity}}
}

// The source of most tests has one change in each second. Its state at revision N is "1,2,...,N,".

func computeTime(revision int64) time.Time {
	return startTime.Add(time.Duration(revision) * time.Second)
}

func formatState(revision int64) string {
	var state strings.Builder
	for _, record := range newRecords(1, revision) {
		state.Write(record.Data)
	}
	return state.String()
}

func newRecords(first, last int64) (records []archive.Record) {
	for revision := first; revision <= last; revision++ {
		records = append(records, archive.Record{Revision: revision, Time: computeTime(revision), Data: fmt.Append(nil, revision, ",")})
	}
	return records
}

func newBaseWriter(revision int64, cause *archive.Break) func(io.Writer) (archive.BaseInfo, error) {
	return func(output io.Writer) (archive.BaseInfo, error) {
		_, err := io.WriteString(output, formatState(revision))
		return archive.BaseInfo{Revision: revision, Time: computeTime(revision), Break: cause}, err
	}
}

func writeBase(tb testing.TB, writer *archive.Writer, revision int64, cause *archive.Break) archive.Base {
	tb.Helper()
	base, err := writer.WriteBase(tb.Context(), newBaseWriter(revision, cause))
	testutil.NoError(tb, err)
	return base
}

func appendSegment(tb testing.TB, writer *archive.Writer, first, last int64) {
	tb.Helper()
	testutil.NoError(tb, writer.Append(tb.Context(), newRecords(first, last), nil))
}

// restoreState returns the concatenation of the base and the records.
func restoreState(ctx context.Context, a archive.Archive, target archive.Target) (string, error) {
	var state strings.Builder
	err := a.Read(ctx, target, func(point *archive.Point) error {
		state.Reset()
		base, err := point.OpenBase(ctx)
		if err != nil {
			return err
		}
		defer base.Close()
		if _, err := io.Copy(&state, base); err != nil {
			return err
		}
		for record, err := range point.Records(ctx) {
			if err != nil {
				return err
			}
			state.Write(record.Data)
		}
		return nil
	})
	return state.String(), err
}

func expectState(tb testing.TB, a archive.Archive, target archive.Target, expected string) {
	tb.Helper()
	if actual, err := restoreState(tb.Context(), a, target); err != nil || actual != expected {
		tb.Errorf("%+v: expected %q, got %q and error %v", target, expected, actual, err)
	}
}

func expectIntact(tb testing.TB, a archive.Archive) archive.Report {
	tb.Helper()
	report, err := a.Verify(tb.Context())
	if err != nil {
		tb.Errorf("Verify: %v: %+v", err, report.Defects)
	}
	return report
}

// sample is an archive with these entries:
//
//	1 open           5 segment 13-14   9 segment 17-18
//	2 attachment     6 segment 15-16  10 segment 19-20
//	3 base at 10     7 base at 16     11 close
//	4 segment 11-12  8 attachment
type sample struct {
	*memoryStore
	bases [2]archive.Base
}

func writeSample(tb testing.TB, store archive.Store, options archive.WriterOptions) (bases [2]archive.Base) {
	writer, err := archive.OpenWriter(tb.Context(), store, options)
	testutil.NoError(tb, err)
	testutil.NoError(tb, writer.Attach(tb.Context(), "pki", []byte("old keys")))
	bases[0] = writeBase(tb, writer, 10, nil)
	for first := int64(11); first < 20; first += 2 {
		if first == 17 {
			bases[1] = writeBase(tb, writer, 16, nil)
			testutil.NoError(tb, writer.Attach(tb.Context(), "pki", []byte("new keys")))
		}
		appendSegment(tb, writer, first, first+1)
	}
	testutil.NoError(tb, writer.Close(tb.Context()))
	return bases
}

func newSample(tb testing.TB) sample {
	store := newMemoryStore()
	return sample{store, writeSample(tb, store, newOptions())}
}

func expectAttachment(tb testing.TB, a archive.Archive, target archive.Target, expected string) {
	tb.Helper()
	point, err := a.Select(tb.Context(), target)
	testutil.NoError(tb, err)
	if actual, err := point.Attachment(tb.Context(), "pki"); err != nil || string(actual) != expected {
		tb.Errorf("%+v: expected the attachment %q, got %q and error %v", target, expected, actual, err)
	}
}
