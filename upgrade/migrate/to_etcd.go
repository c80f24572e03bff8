package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// etcd's default limits, which kine does not have.
const (
	defaultEtcdQuota       = 2 << 30
	defaultEtcdRequestSize = 1536 << 10
)

// ToEtcd is a step that stops the servers and writes the keys of a kine database as an etcd snapshot, which etcd 3.5 to
// 3.7 can restore. It never modifies the database. The caller adds the steps that restore the snapshot and start the servers.
//
// The snapshot's revision is the Unix time in microseconds, as after a restore, and is marked as compacted. Keys with the
// same time to live share a lease. The snapshot is built in an unlinked temporary file in $TMPDIR or else /var/tmp.
type ToEtcd struct {
	Store *datastore.Store
	// Path is the snapshot to write. It must not exist. It contains the cluster's Secrets.
	Path string
	// StopServers must return only after every kine and apiserver of the cluster has stopped, and must be idempotent.
	// The step then waits until the database has no other client, and checks that it has not changed during the conversion.
	StopServers func(context.Context) error
	// Online converts a running database instead, for a rehearsal. Exactly one of StopServers and Online must be set.
	Online bool
	// TimeLimit is the step's timeout. The default is 1 hour.
	TimeLimit time.Duration
}

// Name implements [upgrade.Step].
func (t ToEtcd) Name() string { return fmt.Sprintf(toEtcdNameFormat, t.Store, t.Path) }

// Timeout implements [upgrade.TimeoutProvider].
func (t ToEtcd) Timeout() time.Duration { return cmp.Or(t.TimeLimit, time.Hour) }

// Next implements [upgrade.Step].
func (t ToEtcd) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	switch {
	case t.Store == nil:
		return upgrade.Decision{}, upgrade.BadInput("ToEtcd.Store is required")
	case t.Path == "":
		return upgrade.Decision{}, upgrade.BadInput("ToEtcd.Path is required")
	case t.Online == (t.StopServers != nil):
		return upgrade.Decision{}, upgrade.BadInput("exactly one of ToEtcd.StopServers and ToEtcd.Online must be set")
	case t.TimeLimit < 0:
		return upgrade.Decision{}, upgrade.BadInput("ToEtcd.TimeLimit must not be negative, got %s", t.TimeLimit)
	}
	output, isWritten, err := observeOutput(s, t.Path)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if isWritten {
		return upgrade.Done("%s is an etcd snapshot of %s", t.Path, t.Store), nil
	}
	if _, err := datastore.FetchRevision(ctx, t.Store); err != nil {
		return upgrade.Decision{}, err
	}
	action := upgrade.Action{
		ID: convertActionID, Summary: "write the snapshot", Repeatable: true, Timeout: t.Timeout(),
		Run: func(ctx context.Context) error { return t.convert(ctx, output) },
	}
	if !t.Online {
		action.Summary, action.Outage = "stop the servers and write the snapshot", "the Kubernetes API, until the servers are started again"
	}
	return upgrade.Do(action), nil
}

func (t ToEtcd) convert(ctx context.Context, output outputFile) error {
	if err := output.prepare(); err != nil {
		return err
	}
	scratch, err := etcddb.CreateScratchFile("")
	if err != nil {
		return classifyFileError(t.Path, err)
	}
	defer scratch.Close()
	if err := checkHasKey(ctx, t.Store); err != nil {
		return err
	}
	if t.Online {
		return output.write(ctx, func(file io.Writer) error {
			_, err := writeSnapshot(ctx, t.Store, scratch, file)
			return err
		})
	}
	// A missing privilege must be found before the outage.
	if err := datastore.CheckUnused(ctx, t.Store); err != nil && !errors.Is(err, datastore.ReasonInUse) {
		return err
	}
	err = t.stopAndConvert(ctx, scratch, output)
	if classified, ok := errors.AsType[*upgrade.Error](err); ok && classified.NotApplied {
		applied := *classified
		applied.NotApplied = false // Stopping the servers is an effect of the action.
		return &applied
	}
	return err
}

func (t ToEtcd) stopAndConvert(ctx context.Context, scratch *etcddb.ScratchFile, output outputFile) error {
	upgrade.Progress(ctx, "stopping the servers")
	if err := t.StopServers(ctx); err != nil {
		return steputil.ClassifyHookError(ctx, err, upgrade.ReasonStepFailed, "stopping the servers")
	}
	if err := datastore.CheckUnused(ctx, t.Store); err != nil {
		return err
	}
	return output.write(ctx, func(file io.Writer) error {
		sourceRevision, err := writeSnapshot(ctx, t.Store, scratch, file)
		if err != nil {
			return err
		}
		if revision, err := datastore.FetchRevision(ctx, t.Store); err != nil || revision == sourceRevision {
			return err
		}
		return upgrade.Errorf(upgrade.Transient, datastore.ReasonSourceChanged, "the database was modified after revision %d",
			sourceRevision).On(t.Store.String()).WithHint("stop the server that is still writing")
	})
}

// checkHasKey rejects a database on which kine has started, but which no cluster has used.
func checkHasKey(ctx context.Context, store *datastore.Store) error {
	errFound := errors.New("the database has a key")
	_, err := datastore.ReadKeys(ctx, store, func(datastore.KeyValue) error { return errFound })
	switch {
	case errors.Is(err, errFound):
		return nil
	case err != nil:
		return err
	default:
		return upgrade.Errorf(upgrade.Failed, datastore.ReasonNoTable, "the database has no key").On(store.String()).Unapplied().
			WithHint("check that this is the cluster's database")
	}
}

func writeSnapshot(
	ctx context.Context, store *datastore.Store, scratch *etcddb.ScratchFile, output io.Writer,
) (sourceRevision int64, err error) {
	b := &databaseBuilder{leaseTTLs: map[int64]bool{}}
	err = scratch.UseDatabase(true, func(db *bolt.DB) error {
		b.keys = etcddb.BucketAppender{DB: db, Bucket: etcddb.BucketKeys}
		if sourceRevision, err = datastore.ReadKeys(ctx, store, b.addKey); err != nil {
			return err
		}
		return b.finish(max(time.Now().UnixMicro(), sourceRevision+1))
	})
	if err != nil {
		return 0, err
	}
	b.reportSummary(ctx, sourceRevision)
	return sourceRevision, scratch.WriteSnapshot(ctx, output, b.size)
}

// databaseBuilder fills an empty bbolt database.
type databaseBuilder struct {
	keys etcddb.BucketAppender
	// leaseTTLs is the set of times to live. As in kine, each is also the ID of its lease.
	leaseTTLs                   map[int64]bool
	keyCount, largestRecordSize int
	size                        int64
}

func (b *databaseBuilder) addKey(kv datastore.KeyValue) error {
	if kv.TTL > 0 {
		b.leaseTTLs[kv.TTL] = true
	}
	record := etcddb.EncodeKeyValue(&mvccpb.KeyValue{
		Key: kv.Key, Value: kv.Value, CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Lease: kv.TTL,
		Version: 1, // Kine does not count a key's versions.
	}, false)
	b.keyCount, b.largestRecordSize = b.keyCount+1, max(b.largestRecordSize, len(record))
	return b.keys.Append(etcddb.EncodeRevision(kv.ModRevision), record)
}

// finish writes the leases, and sets the current and the compact revision. etcd creates the other buckets when it starts.
func (b *databaseBuilder) finish(revision int64) error {
	encodedRevision := etcddb.EncodeRevision(revision)
	leases := etcddb.BucketAppender{DB: b.keys.DB, Bucket: etcddb.BucketLeases}
	meta := etcddb.BucketAppender{DB: b.keys.DB, Bucket: etcddb.BucketMeta}
	errs := []error{
		b.keys.Append(encodedRevision, nil), // As in etcdutl, an empty record sets the current revision.
		meta.Append(etcddb.FinishedCompactionKey, encodedRevision),
		meta.Append(etcddb.ScheduledCompactionKey, encodedRevision),
	}
	for _, ttl := range slices.Sorted(maps.Keys(b.leaseTTLs)) {
		errs = append(errs, leases.Append(etcddb.EncodeLeaseKey(ttl), etcddb.EncodeLease(ttl, ttl)))
	}
	return cmp.Or(append(errs, b.keys.Flush(), leases.Flush(), meta.Flush(), b.keys.DB.View(func(tx *bolt.Tx) error {
		b.size = tx.Size()
		return nil
	}))...)
}

func (b *databaseBuilder) reportSummary(ctx context.Context, sourceRevision int64) {
	message := fmt.Sprintf("converted %d keys at revision %d into %.1f MiB", b.keyCount, sourceRevision, float64(b.size)/(1<<20))
	if b.size > defaultEtcdQuota/2 {
		message += "; that is more than half of etcd's default quota, so raise --quota-backend-bytes"
	}
	if b.largestRecordSize > defaultEtcdRequestSize {
		message += fmt.Sprintf("; a value has %d bytes, so raise --max-request-bytes to allow its update", b.largestRecordSize)
	}
	upgrade.Progress(ctx, "%s", message)
}
