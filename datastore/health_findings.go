package datastore

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	hintReadOnly    = "point the endpoint at the primary, or make the database writable"
	hintConnections = "increase the limit, or limit each server's pool with --datastore-max-open-connections"
	hintLocked      = "find the session or process that holds the lock, and terminate it"
	hintMigrate     = "take a backup, then run `datastore repair` or the step RepairSchema; " +
		"or start one server with KINE_SCHEMA_MIGRATION=2; either rewrites the table"
	// hintRepairPrefix precedes the equivalent SQL statement.
	hintRepairPrefix = "run `datastore repair` or the step RepairSchema, or execute "
	// hintReclaimPrefix precedes the engine's caveat.
	hintReclaimPrefix = "run `datastore compact --reclaim` or the step Compact with ReclaimSpace, "
	hintSingleWriter  = "use a single primary whose ids increase by exactly 1"
	hintCompaction    = "run `datastore compact` or the step Compact; " +
		`for the cause, search kine's log for "Compact failed"; if a batch exceeds --compact-timeout (default 5s), ` +
		"increase it or decrease --compact-batch-size; if no compaction is attempted, check the apiserver's --etcd-compaction-interval"
)

// roundTripsPerRenewal is an upper estimate of the database round trips for one lease renewal through kine: a read, an
// update and the subsequent poll, each prepared and then executed.
const roundTripsPerRenewal = 10

// Findings evaluates the sample and returns its problems, most severe first.
func (h Health) Findings() upgrade.Findings {
	e := &healthEvaluator{
		Health: h, opts: h.Options.withDefaults(), findings: slices.Clone(h.Failures), dialect: lookupDialect(h.Engine),
	}
	if e.dialect == nil || (h.Revision == 0 && h.Failures.Healthy()) {
		e.addFinding(upgrade.Unknown, upgrade.ReasonBadInput, "use a Health that ObserveHealth has returned",
			"the Health has no observation: Engine is %q and Revision is %d", h.Engine, h.Revision)
		return e.findings.Sorted()
	}
	e.checkEndpoint()
	e.checkServer()
	e.checkLatency()
	e.checkSessions()
	e.checkRevisions()
	e.checkCompaction()
	e.checkSchema()
	e.checkSize()
	e.checkBootstrap()
	return e.findings.Sorted()
}

type healthEvaluator struct {
	Health
	opts     HealthOptions
	dialect  dialect
	findings upgrade.Findings
}

func (e *healthEvaluator) addFinding(severity upgrade.Severity, reason upgrade.Reason, hint, format string, args ...any) {
	e.findings = append(e.findings, upgrade.Finding{
		Severity: severity, Reason: reason, Subject: e.Store, Message: fmt.Sprintf(format, args...), Hint: hint,
	})
}

func selectSeverity(isCritical bool) upgrade.Severity {
	if isCritical {
		return upgrade.Critical
	}
	return upgrade.Warning
}

func (e *healthEvaluator) checkEndpoint() {
	if e.EndpointTrimmed {
		e.addFinding(upgrade.Warning, ReasonEndpointUntidy, "check that the endpoint in kine's configuration has none",
			"the endpoint is surrounded by quotes or white space, which kine would not remove")
	}
	if e.EndpointRequiresKine017 {
		e.addFinding(upgrade.Warning, ReasonEndpointEncoding,
			"for kine 0.18, write each % of the endpoint as %25, or choose a password that needs no percent sign",
			"the endpoint requires kine 0.17 or earlier, because kine 0.18 applies an additional percent-decoding")
	}
}

func (e *healthEvaluator) checkServer() {
	if e.Server.SnapshotIsolation {
		e.addFinding(upgrade.Warning, ReasonSnapshotIsolation,
			"set innodb_snapshot_isolation = OFF, or use kine 0.17.6 or later, which retries the compaction",
			"innodb_snapshot_isolation is on, so a concurrent write makes a compaction fail with error 1020")
	}
	for _, path := range e.PreservedLogs {
		e.addFinding(upgrade.Warning, ReasonLogPreserved,
			"rename it to the previous database's path plus -wal or -journal, or delete it",
			"a restore preserved the previous database's log as %s", path)
	}
	switch {
	case e.Server.Replica:
		e.addFinding(upgrade.Critical, ReasonReplica, "point the endpoint at the primary", "the server is a replica")
	case e.Server.ReadOnly != "":
		e.addFinding(upgrade.Critical, ReasonReadOnly, e.dialect.hints().readOnly, "the database is read-only: %s", e.Server.ReadOnly)
	}
	switch {
	case e.IDs.NonSequential != "":
		e.addFinding(upgrade.Critical, ReasonMultiMaster, hintSingleWriter, "ids do not increase by 1: %s", e.IDs.NonSequential)
	case e.Server.MultiMaster != "":
		e.addFinding(upgrade.Warning, ReasonMultiMaster, hintSingleWriter, "the server is a member of %s", e.Server.MultiMaster)
	}
	if e.Server.NoWAL {
		e.addFinding(upgrade.Warning, ReasonNoWAL, "add ?_journal_mode=WAL&_busy_timeout=30000&_txlock=immediate to kine's endpoint",
			"the write-ahead log is disabled, so every reader, including a backup, blocks writes")
	}
}

func (e *healthEvaluator) checkLatency() {
	renewalTime := roundTripsPerRenewal*e.Latency.RoundTrip + e.Latency.Read + e.Latency.Write
	// Leader election uses half of the renew deadline as the timeout of each request.
	if deadline := e.opts.RenewDeadline; renewalTime >= deadline/10 {
		e.addFinding(selectSeverity(renewalTime >= deadline/2), ReasonSlow,
			"reduce the network latency to the database, or the database's load",
			"the round-trip time is %s, so renewing a leader lease takes about %s; the renew deadline is %s",
			e.Latency.RoundTrip.Round(100*time.Microsecond), renewalTime.Round(time.Millisecond), deadline)
	}
}

func (e *healthEvaluator) checkSessions() {
	sessions, sessionViews := e.Sessions, e.dialect.hints().sessionViews
	if sessions.Limit > 0 && sessions.Used*5 >= sessions.Limit*4 {
		e.addFinding(selectSeverity(sessions.Used >= sessions.Limit), ReasonConnections, hintConnections,
			"%d of %d connections are in use", sessions.Used, sessions.Limit)
	}
	if sessions.OldestTransaction > e.opts.MaxTransactionAge {
		e.addFinding(upgrade.Warning, ReasonLongTransaction, "find the transaction in "+sessionViews+", and terminate it",
			"a transaction has been open for %s, which prevents reclaiming the space of compacted rows",
			sessions.OldestTransaction.Round(time.Second))
	}
	switch hint := hintLocked + "; see " + sessionViews; {
	case e.findings.Has(ReasonLocked): // A probe has already reported the lock.
	case sessions.TableLocked:
		e.addFinding(upgrade.Critical, ReasonLocked, hint, "a lock on the kine table blocks writes")
	case sessions.LongestLockWait >= e.opts.RenewDeadline/5:
		e.addFinding(upgrade.Critical, ReasonLocked, hint, "a session has waited %s for a lock",
			sessions.LongestLockWait.Round(time.Second))
	}
}

func (e *healthEvaluator) checkRevisions() {
	if e.Revision > 0 && e.Revision < e.PreviousRevision {
		e.addFinding(upgrade.Critical, ReasonRevisionWentBack,
			"a restore or a failover lost writes; restart every apiserver, because their watch caches are ahead of the database",
			"the revision decreased from %d to %d", e.PreviousRevision, e.Revision)
	}
	ids := e.IDs
	if e.isSequenceBehind() {
		e.addFinding(upgrade.Critical, ReasonSequenceBehind,
			hintRepairPrefix+"SELECT setval(pg_get_serial_sequence('kine', 'id'), MAX(id)) FROM kine",
			"the sequence's next value is %d, but the table's highest id is %d", ids.Next, e.Revision)
	}
	if len(ids.Narrow) > 0 {
		remainingCount := max(ids.Limit-max(e.Revision, ids.Next-1), 0)
		severity, reason := upgrade.Warning, ReasonNarrowIDs
		if remainingCount < ids.Limit/20 {
			severity, reason = upgrade.Critical, ReasonIDsRunningOut
		}
		e.addFinding(severity, reason, hintMigrate,
			"writes will fail after %d more revisions; limited to 32 bits: %s", remainingCount, strings.Join(ids.Narrow, ", "))
	}
}

func (e *healthEvaluator) checkCompaction() {
	c := e.Compaction
	if c == nil {
		return
	}
	const (
		// requestInterval is the default of the apiserver's --etcd-compaction-interval. If kine's own compaction timer
		// is enabled, it may have a longer interval.
		requestInterval    = 5 * time.Minute
		maxMissedIntervals = 3
	)
	switch lag := e.Revision - c.Revision; {
	case !c.DueSince.IsZero() && e.Time.Sub(c.DueSince) >= maxMissedIntervals*e.opts.CompactInterval:
		e.addFinding(upgrade.Critical, ReasonCompactionStalled, hintCompaction,
			"the compact revision has been %d for %s, and is %d revisions behind", c.Revision,
			e.Time.Sub(c.DueSince).Round(time.Second), lag)
	case c.PendingRequestCount > maxMissedIntervals*max(int64(e.opts.CompactInterval/requestInterval), 1):
		e.addFinding(upgrade.Critical, ReasonCompactionStalled, hintCompaction,
			"the compact revision is %d, %d revisions behind, and the apiserver's last %d compaction requests are incomplete",
			c.Revision, lag, c.PendingRequestCount)
	case lag > e.opts.MaxCompactionLag:
		e.addFinding(upgrade.Warning, ReasonCompactionBehind, hintCompaction, "compaction is %d revisions behind", lag)
	}
}

func (e *healthEvaluator) checkSchema() {
	if e.WrongCollation != "" {
		e.addFinding(upgrade.Critical, ReasonCollation, hintMigrate,
			"kine.name has the collation %s, which does not sort by bytes, so kine 0.16.3 and later omit keys from lists", e.WrongCollation)
	}
	if e.IntegerNames {
		e.addFinding(upgrade.Warning, ReasonNameType, "run `datastore repair` or the step RepairSchema, which does not rewrite the table",
			"kine.name has the type INTEGER, so after a restart of kine 0.16.3 or later some Events never expire")
	}
	for _, index := range e.dialect.listIndexes() {
		if !slices.Contains(e.MissingIndexes, index.name) {
			continue
		}
		consequence := "queries slow down as the table grows"
		if index.isUnique {
			consequence = "two conflicting writes can both succeed"
			if e.Engine == PostgreSQL { // Kine's INSERT has ON CONFLICT (name, prev_revision), which requires the index.
				consequence = "every write fails in kine 0.17.8 and later, and " + consequence + " in earlier releases"
			}
		}
		e.addFinding(selectSeverity(index.isUnique), ReasonIndexMissing, hintRepairPrefix+index.buildCreateStatement(),
			"index %s is missing, so %s", index.name, consequence)
	}
}

func (e *healthEvaluator) checkSize() {
	size := e.Size
	if size.Total > e.opts.MaxSize {
		e.addFinding(upgrade.Warning, ReasonLarge, "check that compaction is running, and look for resources with a growing object count",
			"the data size is %s, above the threshold of %s", formatSize(size.Total), formatSize(e.opts.MaxSize))
	}
	if size.Unused > e.opts.MaxWaste && size.Unused > size.Total/2 {
		e.addFinding(upgrade.Warning, ReasonBloated, e.dialect.hints().bloated,
			"%s of %s are unused", formatSize(size.Unused), formatSize(size.Total))
	}
	if size.WAL > e.opts.MaxWaste {
		e.addFinding(upgrade.Warning, ReasonWALLarge,
			"terminate long-running readers, then restart kine or run PRAGMA wal_checkpoint(TRUNCATE); never delete the -wal file",
			"the write-ahead log is %s, and the database is %s", formatSize(size.WAL), formatSize(size.Total))
	}
}

func formatSize(byteCount int64) string {
	if byteCount < 1<<20 {
		return fmt.Sprintf("%.1f KiB", float64(byteCount)/(1<<10))
	}
	return fmt.Sprintf("%.1f MiB", float64(byteCount)/(1<<20))
}

func (e *healthEvaluator) checkBootstrap() {
	bootstrap := e.Bootstrap
	if bootstrap == nil {
		return
	}
	if bootstrap.Keys == 0 && e.opts.K3s {
		e.addFinding(upgrade.Critical, ReasonBootstrapMissing,
			"check that this is the cluster's database; a new server would generate new certificate authorities",
			"the database contains no k3s bootstrap data")
	}
	if bootstrap.Locked {
		e.addFinding(upgrade.Critical, ReasonBootstrapLocked, "wait for the first server to start; if it has failed, start it again",
			"the k3s bootstrap data is empty, which indicates that a server is initializing the cluster")
	}
	if bootstrap.Keys > 1 { // K3s logs a warning, and uses the value that its token decrypts.
		e.addFinding(upgrade.Warning, ReasonBootstrapDoubled,
			"servers have started with different tokens; take a backup, then delete the key that does not belong to this cluster",
			"the database contains %d sets of k3s bootstrap data", bootstrap.Keys)
	}
	if bootstrap.TokenMismatch {
		e.addFinding(upgrade.Critical, ReasonTokenMismatch,
			"use the token that the cluster had when this data was written; k3s does not start with any other",
			"the token does not decrypt the k3s bootstrap data")
	}
}
