package backup

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/upgrade"
)

// Kine returns the source for the SQL database of kine. It needs only the SELECT privilege, and works while kine is down.
//
// On PostgreSQL and MySQL the writer keeps a connection, which a restore or a move counts as a client of that database.
func Kine(store *datastore.Store) Source { return kineSource{store} }

type kineSource struct{ store *datastore.Store }

func (kineSource) name() string { return sourceKine }

func (s kineSource) check(ctx context.Context) error {
	_, err := datastore.FetchRevision(ctx, s.store)
	return err
}

// isBaseOutdated returns false, because the changes record everything that a restore loads.
func (kineSource) isBaseOutdated(context.Context, map[string]string) (bool, error) { return false, nil }

func (s kineSource) writeBase(ctx context.Context, output io.Writer) (archive.BaseInfo, error) {
	info, cursor, err := datastore.WriteBase(ctx, s.store, output)
	return archive.BaseInfo{
		Revision: info.Revision, Time: time.Now(), Metadata: map[string]string{metadataCursor: string(cursor)}, MayLackChanges: true,
	}, err
}

func (s kineSource) followChanges(ctx context.Context, start position, sink changeSink) error {
	err := datastore.FollowChanges(ctx, s.store, []byte(start.metadata[metadataCursor]), func(changes datastore.Changes) error {
		if len(changes.Data) > 0 {
			record := archive.Record{Revision: changes.Revision, Time: changes.Time, Data: changes.Data}
			if err := sink.add(ctx, record, map[string]string{metadataCursor: string(changes.Cursor)}); err != nil {
				return err
			}
		}
		if !changes.SyncTime.IsZero() {
			sink.confirm(changes.SyncTime)
		}
		return nil
	})
	switch {
	case errors.Is(err, datastore.ReasonHistoryLost):
		return newHistoryError(archive.Gap, "%v", upgrade.AsError(err).Cause)
	case errors.Is(err, datastore.ReasonHistoryDiverged):
		return newHistoryError(archive.NewLineage, "%v", upgrade.AsError(err).Cause)
	default:
		return err
	}
}

func exportKine(ctx context.Context, point *archive.Point, output io.Writer) error {
	base, err := point.OpenBase(ctx)
	if err != nil {
		return err
	}
	defer base.Close()
	changes := func(yield func(datastore.Changes, error) bool) {
		for record, err := range point.AllRecords(ctx) {
			if !yield(datastore.Changes{Time: record.Time, Revision: record.Revision, Data: record.Data}, err) {
				return
			}
		}
	}
	_, err = datastore.MergeChanges(ctx, output, base, changes, point.Revision)
	return err
}
