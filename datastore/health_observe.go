package datastore

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// Check calls [ObserveHealth] and returns [Health.Findings]. It reports invalid arguments as a finding.
func Check(ctx context.Context, store *Store, opts HealthOptions) upgrade.Findings {
	health, err := ObserveHealth(ctx, store, opts)
	if err != nil {
		return upgrade.Findings{upgrade.FindingOf(upgrade.Unknown, err)}
	}
	return health.Findings()
}

// ObserveHealth samples store over one connection. On PostgreSQL and MySQL it reads only indexes and catalogs. It
// creates nothing, and returns within [HealthOptions.Timeout].
//
// It returns an error only for invalid arguments. Connection and query errors are reported in [Health.Failures].
func ObserveHealth(ctx context.Context, store *Store, opts HealthOptions) (Health, error) {
	if err := errors.Join(store.validate("store"), opts.validate()); err != nil {
		return Health{}, err
	}
	opts = opts.withDefaults()
	ctx, cancel := context.WithTimeout(ctx, opts.Timeout)
	defer cancel()

	o := &observer{opts: opts, Health: Health{
		Store: store.String(), Engine: store.endpoint.Engine, Time: time.Now(),
		Options: opts.sanitize(), EndpointTrimmed: store.endpoint.wasTrimmed,
	}}
	access := AccessInspect
	if opts.WriteProbe {
		access = AccessWrite
	}
	var err error
	if o.session, err = store.connect(ctx, access); err != nil {
		o.recordFailure("", err)
	} else {
		defer o.close()
		o.EndpointRequiresKine017 = store.endpoint.requiresKine017 && !store.usesFallback.Load()
		o.runAllProbes(ctx)
	}
	o.inheritState(opts.Previous)
	return o.Health, nil
}

// healthDialect is the engine-specific part of a health check.
type healthDialect interface {
	// newQueryScope returns the statements that set the server-side timeouts.
	newQueryScope(lockTimeout, statementTimeout time.Duration) queryScope
	// listServerProbes returns probes that do not access the kine table, and therefore work while it is locked.
	listServerProbes(o *observer) []probe
	listTableProbes(o *observer) []probe
	listIndexes() []index
	hints() dialectHints
}

// queryScope holds the statements to execute before and after a series of queries.
type queryScope struct {
	begin, end []string
	// afterError makes the transaction usable again after a failed query.
	afterError []string
}

// dialectHints holds the hints that differ between engines.
type dialectHints struct {
	// denied, readOnly and bloated are the hints for the reasons of those names.
	denied, readOnly, bloated string
	// sessionViews names where an operator can list the database's sessions.
	sessionViews string
	// rebuildOutage and indexOutage describe what is unavailable, if anything, while the table or an index is built.
	rebuildOutage, indexOutage string
}

// probe populates a part of a Health.
type probe struct {
	// subject completes the prefix "checking SUBJECT" of a failure's message.
	subject string
	run     contextFunc
}

// observer populates a Health through one session.
type observer struct {
	*session
	Health
	opts  HealthOptions
	scope queryScope
	// isSessionBroken is true after an error that makes further queries pointless.
	isSessionBroken bool
	// hasNameIndex is true if a key can be looked up without a table scan.
	hasNameIndex bool
	// unlockedFile is set if a SQLite database is read without locks, because no other process had it open.
	unlockedFile *fileVersion
}

func (o *observer) runAllProbes(ctx context.Context) {
	o.scope = o.dialect.newQueryScope(computeLockTimeout(ctx), max(o.opts.Timeout, time.Millisecond))
	beginScope := func(ctx context.Context) error { return o.exec(ctx, o.scope.begin...) }
	if !o.runProbes(ctx, probe{"session timeouts", beginScope}) {
		return
	}
	o.runProbes(ctx, probe{"latency", o.probeRoundTrip})
	o.runProbes(ctx, o.dialect.listServerProbes(o)...)
	if o.runProbes(ctx, probe{"the kine table", o.probeTable}) {
		o.runProbes(ctx, o.dialect.listTableProbes(o)...)
		o.runProbes(ctx, probe{"compaction", o.probeCompaction}, probe{"bootstrap data", o.probeBootstrap})
		if o.opts.WriteProbe {
			o.runProbes(ctx, probe{"writes", o.probeWrite})
		}
		if o.Engine == SQLite && !o.opts.SkipIntegrityCheck {
			o.runProbes(ctx, probe{"integrity", o.probeSQLiteIntegrity})
		}
	}
	if !o.isSessionBroken {
		// Closing would also end the transaction, but a pooler would then discard its server connection.
		_ = o.exec(ctx, o.scope.end...)
	}
}

// sessionBreakingReasons are the reasons after which the remaining probes are skipped.
var sessionBreakingReasons = []upgrade.Reason{ReasonUnreachable, ReasonTimeout, ReasonLocked, ReasonCorrupt, ReasonHotJournal}

// runProbes runs probes in order, records their failures, and reports whether all succeeded.
func (o *observer) runProbes(ctx context.Context, probes ...probe) bool {
	ok := !o.isSessionBroken
	for _, p := range probes {
		if o.isSessionBroken {
			break
		}
		if err := p.run(ctx); err != nil {
			err = o.classifyError(ctx, err, ReasonQueryFailed)
			o.recordFailure(p.subject, err)
			o.isSessionBroken = slices.Contains(sessionBreakingReasons, upgrade.AsError(err).Reason) ||
				ctx.Err() != nil || o.exec(ctx, o.scope.afterError...) != nil
			ok = false
		}
	}
	return ok
}

func (o *observer) recordFailure(subject string, err error) {
	finding := upgrade.FindingOf(upgrade.Critical, err)
	finding.Class = "" // An operator can fix any of these problems while a pipeline waits.
	switch finding.Reason {
	case ReasonDenied, ReasonQueryFailed, ReasonIntegrityUnknown, upgrade.ReasonPaused:
		finding.Severity = upgrade.Unknown
	}
	if subject != "" {
		finding.Message = "checking " + subject + ": " + finding.Message
	}
	o.Failures = append(o.Failures, finding)
}

// probeRoundTrip repeats its measurement only while the result is high, to filter out a single outlier.
func (o *observer) probeRoundTrip(ctx context.Context) error {
	for range 3 {
		start := time.Now()
		if err := o.exec(ctx, "SELECT 1"); err != nil {
			return err
		}
		if elapsed := time.Since(start); o.Latency.RoundTrip == 0 || elapsed < o.Latency.RoundTrip {
			o.Latency.RoundTrip = elapsed
		}
		if o.Latency.RoundTrip < o.opts.RenewDeadline/1000 {
			break
		}
	}
	return nil
}

// probeTable verifies that the table has kine's columns, and reads the revision.
func (o *observer) probeTable(ctx context.Context) (err error) {
	if err := o.forEachRow(ctx, "SELECT "+kineColumns+" FROM kine WHERE 1 = 0", nil); err != nil {
		return err
	}
	start := time.Now()
	if o.Revision, err = o.queryRevision(ctx); err != nil {
		return err
	}
	o.Latency.Read = time.Since(start)
	if o.Revision == 0 {
		return o.newError(ReasonNoTable, errEmptyTable)
	}
	return nil
}

func (o *observer) requireNameIndex() error {
	if o.hasNameIndex {
		return nil
	}
	return upgrade.Errorf(upgrade.Blocked, ReasonQueryFailed, "skipped to avoid a table scan: no index on kine.name was found").
		WithHint("create the missing indexes")
}

func (o *observer) probeCompaction(ctx context.Context) error {
	if err := o.requireNameIndex(); err != nil {
		return err
	}
	revision, err := o.queryCompactRevision(ctx)
	if err != nil {
		return err
	}
	compaction := Compaction{Revision: revision}
	// The apiserver records each request in a row, and continues to do so because kine never reports a failed compaction.
	var id int64
	err = o.forEachRow(ctx, `SELECT id FROM kine WHERE name = '`+compactRequestKey+`'`, func() error {
		if id-compaction.Revision > o.opts.CompactMinRetain {
			compaction.PendingRequestCount++
		}
		return nil
	}, &id)
	if err == nil {
		o.Compaction = &compaction
	}
	return err
}

// probeWrite updates a row that kine writes only when it creates the table. An INSERT would consume a revision even if
// it were rolled back.
func (o *observer) probeWrite(ctx context.Context) error {
	if err := o.requireNameIndex(); err != nil {
		return err
	}
	if o.Engine == SQLite {
		// SQLite ignores busy_timeout when a read transaction is upgraded to a write transaction.
		if err := o.exec(ctx, "ROLLBACK", "BEGIN"); err != nil {
			return err
		}
	}
	start := time.Now()
	err := o.exec(ctx, `UPDATE kine SET lease = lease WHERE name = '`+healthKey+`'`, "COMMIT")
	if err == nil {
		o.Latency.Write, o.scope.end = time.Since(start), nil // COMMIT has ended the transaction.
	}
	return err
}

// newIndexProbe takes a query that returns (is unique, comma-separated columns) for each usable index.
func (o *observer) newIndexProbe(query string) probe {
	return probe{"indexes", func(ctx context.Context) error {
		var existing []index
		var scanned index
		appendIndex := func() error { existing = append(existing, scanned); return nil }
		if err := o.forEachRow(ctx, query, appendIndex, &scanned.isUnique, &scanned.columns); err != nil {
			return err
		}
		o.hasNameIndex = slices.ContainsFunc(existing, index.startsWithName)
		for _, expected := range o.dialect.listIndexes() {
			if !expected.isOptional && !slices.ContainsFunc(existing, expected.isSatisfiedBy) {
				o.MissingIndexes = append(o.MissingIndexes, expected.name)
			}
		}
		return nil
	}}
}

// newIDRangeProbe takes a query that returns (name, maximum value) for each column or sequence that holds a revision.
func (o *observer) newIDRangeProbe(query string) probe {
	return probe{"the range of ids", func(ctx context.Context) error {
		var name string
		var maxValue int64
		return o.forEachRow(ctx, query, func() error {
			if o.IDs.Limit == 0 || maxValue < o.IDs.Limit {
				o.IDs.Limit = maxValue
			}
			if maxValue <= math.MaxUint32 {
				o.IDs.Narrow = append(o.IDs.Narrow, name)
			}
			return nil
		}, &name, &maxValue)
	}}
}

// recordConnectionUsage keeps the pair with the highest ratio of used to limit. A limit below 1 means unlimited.
func (o *observer) recordConnectionUsage(used, limit int64) {
	if s := &o.Sessions; limit > 0 && (s.Limit == 0 || used*s.Limit > s.Used*limit) {
		s.Used, s.Limit = used, limit
	}
}

func secondsToDuration(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second))
}

func formatSetting(name string, value any) string { return fmt.Sprintf("%s = %v", name, value) }
