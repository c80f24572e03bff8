package archive_test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/archivetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// simulation drives a writer with a source whose state is the concatenation of its changes, and remembers every state.
type simulation struct {
	t       *testing.T
	random  *rand.Rand
	store   *memoryStore
	options archive.WriterOptions
	writer  *archive.Writer

	current modelPoint
	// points are the states that the archive must restore, in order.
	points []modelPoint
	// unsent are the changes that the source has made and the writer has not yet appended.
	unsent []archive.Record
}

type modelPoint struct {
	archive.Position
	state string
}

func (s *simulation) changeSource() {
	for range 1 + s.random.IntN(3) {
		data := fmt.Sprint(s.random.IntN(1000), ",")
		s.current.Revision, s.current.Time, s.current.state = s.current.Revision+1, s.current.Time.Add(time.Second), s.current.state+data
		s.points = append(s.points, s.current)
		s.unsent = append(s.unsent, archive.Record{Revision: s.current.Revision, Time: s.current.Time, Data: []byte(data)})
	}
}

// retry calls attempt until it succeeds. Writes fail at random, before or after they take effect.
func (s *simulation) retry(attempt func() error) {
	injectFault := func(method, _ string) error {
		if (method == "Create" || method == "Delete") && s.random.IntN(8) == 0 {
			return errInjected
		}
		return nil
	}
	s.store.beforeCall, s.store.afterWrite = injectFault, injectFault
	err := attempt()
	for errors.Is(err, archive.ReasonUnavailable) {
		err = attempt()
	}
	s.store.beforeCall, s.store.afterWrite = nil, nil
	testutil.NoError(s.t, err)
}

func (s *simulation) appendUnsent() {
	s.retry(func() error {
		s.changeSource() // A retry has more records than the attempt before it.
		return s.writer.Append(s.t.Context(), s.unsent, nil)
	})
	s.unsent = nil
}

func (s *simulation) writeBase(cause *archive.Break, duringUpload func()) {
	point := s.current
	testutil.Must(s.writer.WriteBase(s.t.Context(), func(output io.Writer) (archive.BaseInfo, error) {
		duringUpload()
		_, err := io.WriteString(output, point.state)
		return archive.BaseInfo{Revision: point.Revision, Time: point.Time, Break: cause}, err
	}))
}

// startChain skips revisions, or restores the source to a lower one.
func (s *simulation) startChain(kind archive.BreakKind) {
	s.current.Revision += 2
	if kind == archive.NewLineage {
		s.current.Lineage, s.current.Revision = s.current.Lineage+1, 1+s.random.Int64N(s.current.Revision)
	}
	s.current.Time, s.current.state = s.current.Time.Add(time.Minute), fmt.Sprint(kind, s.random.Int(), ":")
	s.points = append(s.points, s.current)
	s.writeBase(&archive.Break{Kind: kind}, func() {})
}

// replaceWriter abandons the writer, possibly after a write whose outcome it does not know.
func (s *simulation) replaceWriter() {
	previous := s.writer
	s.retry(func() (err error) {
		if s.changeSource(); previous != nil && s.writer == previous {
			_ = previous.Append(s.t.Context(), s.unsent, nil)
		}
		s.writer, err = archive.OpenWriter(s.t.Context(), s.store, s.options)
		return err
	})
	s.unsent = s.unsent[len(s.unsent)-int(s.current.Revision-s.writer.Head().Revision):]
	s.changeSource()
	err := previous.Append(s.t.Context(), s.unsent, nil)
	archivetest.ExpectError(s.t, "Append of the replaced writer", archive.ReasonOtherWriter, err)
	s.appendUnsent()
}

func (s *simulation) prune() {
	var result archive.PruneResult
	retention := archive.Retention{BaseCount: 1 + s.random.IntN(4)}
	s.retry(func() (err error) {
		result, err = archive.Archive{Store: s.store}.Prune(s.t.Context(), retention)
		return err
	})
	for s.points[0].Time.Before(result.Oldest.Time) {
		s.points = s.points[1:]
	}
}

func (s *simulation) runOperation() {
	switch s.random.IntN(16) {
	case 0: // The base is behind the log.
		s.changeSource()
		s.writeBase(nil, s.appendUnsent)
	case 1: // The base is ahead of the log.
		s.changeSource()
		s.writeBase(nil, func() {})
		s.appendUnsent()
	case 2:
		s.startChain(archive.Gap)
	case 3:
		s.startChain(archive.NewLineage)
	case 4:
		s.replaceWriter()
	case 5:
		s.prune()
	default:
		s.appendUnsent()
	}
}

func TestArchive_RestoresEveryRetainedPoint(t *testing.T) {
	t.Parallel()
	for seed := range uint64(25) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			s := &simulation{
				t: t, random: rand.New(rand.NewPCG(seed, 0)), store: newMemoryStore(),
				options: archive.WriterOptions{Source: "test", Plaintext: true, TakeoverDelay: -1},
				current: modelPoint{Position: archive.Position{Time: startTime}},
			}
			s.writer = testutil.Must(archive.OpenWriter(t.Context(), s.store, s.options))
			s.startChain(archive.NewLineage)
			for range 40 {
				s.runOperation()
			}
			a := archive.Archive{Store: s.store}
			testutil.ExpectEqual(t, "last good point", s.current.Position, expectIntact(t, a).LastGood)
			expectState(t, a, archive.Target{}, s.current.state)
			for _, point := range s.points {
				expectState(t, a, archive.Target{Lineage: point.Lineage, Revision: point.Revision}, point.state)
				expectState(t, a, archive.Target{Time: point.Time}, point.state)
			}
		})
	}
}
