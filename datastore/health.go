package datastore

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const defaultMaxCompactionLag = 100_000

// HealthOptions configures a health check. The zero value selects safe defaults.
type HealthOptions struct {
	// Timeout bounds the entire check. The default is 10 seconds.
	Timeout time.Duration `json:"timeout,omitempty"`
	// Previous is an earlier sample of the same store. It enables the detection of a revision decrease and of stalled
	// compaction. Each sample carries that state forward, so the interval between samples may be short.
	Previous *Health `json:"-"`
	// K3s declares that the cluster is k3s or RKE2, so the store must contain bootstrap data.
	K3s bool `json:"k3s,omitempty"`
	// Token is the k3s server token, in its full or short form. It must decrypt the bootstrap data. It implies K3s.
	Token string `json:"-"`
	// WriteProbe also commits an UPDATE that changes no value and consumes no revision.
	WriteProbe bool `json:"writeProbe,omitempty"`
	// SkipIntegrityCheck omits SQLite's quick_check, the only part of a check that reads the entire database.
	// A corrupt page is then not detected.
	SkipIntegrityCheck bool `json:"skipIntegrityCheck,omitempty"`

	// RenewDeadline is the control plane's --leader-elect-renew-deadline. The default is 10 seconds, as in Kubernetes.
	RenewDeadline time.Duration `json:"renewDeadline,omitempty"`
	// CompactInterval is the interval between compactions. The default is 5 minutes.
	CompactInterval time.Duration `json:"compactInterval,omitempty"`
	// CompactMinRetain is kine's --compact-min-retain, the number of recent revisions that are never compacted.
	// The default is 1,000.
	CompactMinRetain int64 `json:"compactMinRetain,omitempty"`
	// MaxCompactionLag is the warning threshold for the number of uncompacted revisions. The default is 100,000.
	MaxCompactionLag int64 `json:"maxCompactionLag,omitempty"`
	// MaxTransactionAge is the warning threshold for the age of an open transaction. The default is 1 minute.
	MaxTransactionAge time.Duration `json:"maxTransactionAge,omitempty"`
	// MaxSize is the warning threshold for [Size.Total], in bytes. The default is 8 GiB.
	MaxSize int64 `json:"maxSize,omitempty"`
	// MaxWaste is the warning threshold for [Size.Unused] and for [Size.WAL], in bytes. The default is 256 MiB.
	MaxWaste int64 `json:"maxWaste,omitempty"`
}

func (o HealthOptions) validate() error {
	err := errors.Join(
		validateNonNegative("HealthOptions.Timeout", o.Timeout),
		validateNonNegative("HealthOptions.RenewDeadline", o.RenewDeadline),
		validateNonNegative("HealthOptions.CompactInterval", o.CompactInterval),
		validateNonNegative("HealthOptions.MaxTransactionAge", o.MaxTransactionAge),
		validateNonNegative("HealthOptions.CompactMinRetain", o.CompactMinRetain),
		validateNonNegative("HealthOptions.MaxCompactionLag", o.MaxCompactionLag),
		validateNonNegative("HealthOptions.MaxSize", o.MaxSize),
		validateNonNegative("HealthOptions.MaxWaste", o.MaxWaste),
	)
	if err == nil && o.Token != "" {
		_, err = parseTokenPassword(o.Token)
	}
	return err
}

func (o HealthOptions) withDefaults() HealthOptions {
	o.Timeout = cmp.Or(o.Timeout, 10*time.Second)
	o.RenewDeadline = cmp.Or(o.RenewDeadline, 10*time.Second)
	o.CompactInterval = cmp.Or(o.CompactInterval, 5*time.Minute)
	o.CompactMinRetain = cmp.Or(o.CompactMinRetain, defaultCompactMinRetain)
	o.MaxCompactionLag = cmp.Or(o.MaxCompactionLag, defaultMaxCompactionLag)
	o.MaxTransactionAge = cmp.Or(o.MaxTransactionAge, time.Minute)
	o.MaxSize = cmp.Or(o.MaxSize, 8<<30)
	o.MaxWaste = cmp.Or(o.MaxWaste, 256<<20)
	return o
}

// sanitize returns the options to store in a sample: without the token and the previous sample.
func (o HealthOptions) sanitize() HealthOptions {
	o.K3s, o.Token, o.Previous = o.K3s || o.Token != "", "", nil
	return o
}

// Health is one sample of a store's state. It contains no secret and round-trips through JSON. A field that could not
// be read is zero or nil, and Failures has the cause.
type Health struct {
	// Store is the result of [Store.String].
	Store   string    `json:"store"`
	Engine  Engine    `json:"engine"`
	Version string    `json:"version,omitempty"`
	Time    time.Time `json:"time"`
	// Options holds the thresholds for [Health.Findings]. Its Token and Previous are empty.
	Options HealthOptions `json:"options"`
	// Failures has a finding for a failed connection and for each failed probe.
	Failures upgrade.Findings `json:"failures,omitempty"`
	// EndpointTrimmed is true if [ParseEndpoint] removed quotes or white space.
	EndpointTrimmed bool `json:"untidyEndpoint,omitempty"`
	// EndpointRequiresKine017 is true if kine 0.18 would decode the endpoint's percent signs differently. See [Decoding].
	EndpointRequiresKine017 bool `json:"endpointRequiresKine017,omitempty"`

	// Revision is the highest id in the kine table.
	Revision int64 `json:"revision"`
	// PreviousRevision is the Revision of the most recent earlier sample that could read the table.
	PreviousRevision int64 `json:"earlierRevision,omitempty"`

	Latency    Latency     `json:"latency"`
	Server     Server      `json:"server"`
	Sessions   Sessions    `json:"sessions"`
	IDs        IDs         `json:"ids"`
	Size       Size        `json:"size"`
	Compaction *Compaction `json:"compaction,omitempty"`
	Bootstrap  *Bootstrap  `json:"bootstrap,omitempty"`
	// MissingIndexes lists the indexes of kine for which the table has no usable equivalent.
	MissingIndexes []string `json:"missingIndexes,omitempty"`
	// WrongCollation is the PostgreSQL collation of kine.name, if that collation does not sort by bytes.
	WrongCollation string `json:"wrongCollation,omitempty"`
	// IntegerNames is true if SQLite's kine.name has the type INTEGER, as it has if kine 0.16.2 or earlier created it.
	IntegerNames bool `json:"integerNames,omitempty"`
	// PreservedLogs lists the paths to which a restore has renamed the logs of a previous SQLite database.
	PreservedLogs []string `json:"preservedLogs,omitempty"`
}

// String returns a one-line summary of the sample.
func (h Health) String() string {
	text := fmt.Sprintf("%s: version %s, revision %d", h.Store, h.Version, h.Revision)
	if h.Compaction != nil {
		text += fmt.Sprintf(", compacted to %d", h.Compaction.Revision)
	}
	return fmt.Sprintf("%s, %s, round trip %s", text, formatSize(h.Size.Total), h.Latency.RoundTrip.Round(time.Microsecond))
}

func (h Health) isSequenceBehind() bool { return h.IDs.Next > 0 && h.IDs.Next <= h.Revision }

// Latency holds the store's response times.
type Latency struct {
	// RoundTrip is the minimum duration of up to three SELECT 1 statements.
	RoundTrip time.Duration `json:"roundTrip"`
	// Read is the duration of the query for the revision.
	Read time.Duration `json:"read"`
	// Write is the duration of the write probe.
	Write time.Duration `json:"write,omitempty"`
}

// Server holds the server's role and settings.
type Server struct {
	Replica bool `json:"replica,omitempty"`
	// ReadOnly is the setting that disables writes, if any, as "name = value".
	ReadOnly string `json:"readOnly,omitempty"`
	// MultiMaster describes the multi-primary replication system to which the server belongs, if any.
	MultiMaster string `json:"multiMaster,omitempty"`
	// NoWAL is true if SQLite uses a rollback journal instead of a write-ahead log.
	NoWAL bool `json:"noWAL,omitempty"`
	// SnapshotIsolation is true if MariaDB's innodb_snapshot_isolation is on.
	SnapshotIsolation bool `json:"snapshotIsolation,omitempty"`
}

// Sessions describes the server's connections, transactions and locks.
type Sessions struct {
	// Used and Limit are the connection count and limit of the server, the database or the account, whichever has the
	// highest utilization. Used includes the check's own connection.
	Used  int64 `json:"used"`
	Limit int64 `json:"limit"`
	// OldestTransaction is the age of the oldest open transaction.
	OldestTransaction time.Duration `json:"oldestTransaction"`
	// LongestLockWait is the longest time for which any session has been waiting for a lock.
	LongestLockWait time.Duration `json:"longestLockWait"`
	// TableLocked is true if a session holds a table lock that blocks writes.
	TableLocked bool `json:"tableLocked,omitempty"`
}

// IDs describes the allocation of row ids, which kine uses as revisions.
type IDs struct {
	// Next is the id of the next inserted row.
	Next int64 `json:"next"`
	// Limit is the highest revision that the revision columns and the sequence can hold.
	Limit int64 `json:"limit"`
	// Narrow lists the revision columns, and the sequence, if they have at most 32 bits.
	Narrow []string `json:"narrow,omitempty"`
	// NonSequential is the setting that prevents ids from increasing by exactly 1, if any, as "name = value".
	NonSequential string `json:"uneven,omitempty"`
}

// Size is the store's disk usage, in bytes.
type Size struct {
	// Total is the size of the table and its indexes. For SQLite it is the size of the database.
	Total int64 `json:"total"`
	// Unused is the part of Total in free pages. For PostgreSQL it is an estimate from the number of dead rows.
	Unused int64 `json:"unused"`
	// WAL is the size of SQLite's write-ahead log.
	WAL int64 `json:"wal,omitempty"`
}

// Compaction describes the progress of kine's compaction.
type Compaction struct {
	// Revision is the compact revision.
	Revision int64 `json:"revision"`
	// DueSince is the time of the first sample that had this Revision and more than one batch of compactable revisions.
	DueSince time.Time `json:"dueSince,omitzero"`
	// PendingRequestCount is the number of compaction requests of the apiserver whose ids exceed Revision by more than
	// [HealthOptions.CompactMinRetain].
	PendingRequestCount int64 `json:"pendingRequestCount,omitempty"`
}

// Bootstrap describes k3s's bootstrap data, which holds the cluster's encrypted certificate authorities.
type Bootstrap struct {
	// Keys is the number of live keys under /bootstrap/.
	Keys int `json:"keys"`
	// TokenMismatch is true if [HealthOptions.Token] decrypts none of the values.
	TokenMismatch bool `json:"tokenMismatch,omitempty"`
	// Locked is true if a value is empty. A k3s server writes an empty value as a lock during its first start.
	Locked bool `json:"locked,omitempty"`
}

// inheritState sets the fields that span samples. A failed sample still forwards PreviousRevision, because a failover
// that loses writes usually starts with an outage.
func (h *Health) inheritState(previous *Health) {
	if previous == nil {
		previous = &Health{}
	}
	h.PreviousRevision = cmp.Or(previous.Revision, previous.PreviousRevision)
	const compactBatchSize = 1000
	if h.Compaction == nil || h.Revision-h.Compaction.Revision-compactBatchSize <= h.Options.CompactMinRetain {
		return
	}
	h.Compaction.DueSince = h.Time
	if c := previous.Compaction; c != nil && c.Revision == h.Compaction.Revision && !c.DueSince.IsZero() {
		h.Compaction.DueSince = c.DueSince
	}
}
