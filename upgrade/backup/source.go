package backup

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
)

// Source is a datastore to back up, such as the result of [Etcd] or [Kine].
type Source interface {
	// name returns the archive's name for this kind of source.
	name() string
	// check returns nil if the source can be backed up now. A Writer retries an error that is Transient or Blocked.
	check(ctx context.Context) error
	// writeBase writes a full backup. Its revision and metadata are a valid position for followChanges.
	writeBase(ctx context.Context, output io.Writer) (archive.BaseInfo, error)
	// isBaseOutdated reports whether the source differs from the base with this metadata in a way that changes do not record.
	isBaseOutdated(ctx context.Context, metadata map[string]string) (bool, error)
	// followChanges passes every change after start to sink, until an error. The error is a *historyError if the source
	// does not continue the history at start. While it runs, it must notice if the source is replaced.
	followChanges(ctx context.Context, start position, sink changeSink) error
}

// position is a point in a source's history.
type position struct {
	revision int64
	// metadata lets the source resume, and recognize its own history. It is stored without encryption.
	metadata map[string]string
}

// changeSink receives the changes of a source.
type changeSink interface {
	// add takes ownership of record, whose revision must not be below an earlier one. metadata is that of the position after
	// it. add blocks while the buffer is full.
	add(ctx context.Context, record archive.Record, metadata map[string]string) error
	// confirm states that every write that the source acknowledged before checkTime has been added.
	// A source calls it at least once a second while it is up to date.
	confirm(checkTime time.Time)
}

// historyError means that the changes after a position are unavailable, so a new base is needed.
type historyError struct{ archive.Break }

func newHistoryError(kind archive.BreakKind, format string, args ...any) *historyError {
	return &historyError{archive.Break{Kind: kind, Reason: fmt.Sprintf(format, args...)}}
}

func (e *historyError) Error() string { return e.Reason }
