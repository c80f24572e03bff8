package backup

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// replacedSource is replaced by another history just before its second base. Its stream takes a minute to notice.
// A real server cannot be restored at exactly that point.
type replacedSource struct {
	etcdSource
	baseCount atomic.Int64
}

func (s *replacedSource) currentHistory() string { return fmt.Sprint(min(s.baseCount.Load(), 2)) }

func (*replacedSource) check(context.Context) error { return nil }

func (s *replacedSource) isBaseOutdated(context.Context, map[string]string) (bool, error) {
	return s.baseCount.Load() == 1, nil
}

func (s *replacedSource) writeBase(context.Context, io.Writer) (archive.BaseInfo, error) {
	s.baseCount.Add(1)
	return archive.BaseInfo{Revision: 1, Metadata: map[string]string{"history": s.currentHistory()}}, nil
}

func (s *replacedSource) followChanges(ctx context.Context, start position, sink changeSink) error {
	for s.currentHistory() == start.metadata["history"] && ctx.Err() == nil {
		sink.confirm(time.Now())
		_ = syncutil.Sleep(ctx, 700*time.Millisecond)
	}
	_ = syncutil.Sleep(ctx, time.Minute)
	return newHistoryError(archive.NewLineage, "restored")
}

func TestWriter_DiscardsPeriodicBaseOfAnotherHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		defer cancel()
		var bases []string
		testutil.NoError(t, Writer{
			Source: &replacedSource{}, Store: archive.Directory(t.TempDir()), Plaintext: true,
			OnBase: func(base archive.Base) { bases = append(bases, fmt.Sprint(base.Metadata, base.Break)) },
		}.Run(ctx))
		testutil.ExpectEqual(t, "bases", []string{"map[history:1] <nil>", "map[history:2] &{lineage restored}"}, bases)
	})
}
