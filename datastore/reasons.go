package datastore

import "github.com/quorate-go/quorate/upgrade"

// Reasons about endpoints and connections.
const (
	// ReasonNotSQL means that the endpoint refers to etcd, NATS or another non-SQL backend. Use that backend's tools.
	ReasonNotSQL upgrade.Reason = "DatastoreNotSQL"
	// ReasonEndpointUntidy means that the endpoint is surrounded by quotes or white space, which kine does not trim.
	// Remove them from kine's configuration.
	ReasonEndpointUntidy upgrade.Reason = "DatastoreEndpointUntidy"
	// ReasonEndpointEncoding means that the endpoint works with kine 0.17 but not with 0.18, which percent-decodes it.
	// Write each % as %25 when you upgrade kine.
	ReasonEndpointEncoding upgrade.Reason = "DatastoreEndpointEncoding"
	// ReasonUnsupported means that the server is CockroachDB. Use CockroachDB's tools.
	ReasonUnsupported upgrade.Reason = "DatastoreUnsupported"
	// ReasonUnreachable means that no database server responds at the address. Check the server and the network.
	ReasonUnreachable upgrade.Reason = "DatastoreUnreachable"
	// ReasonTimeout means that the connection succeeded but a query timed out. Check the server's load and locks.
	ReasonTimeout upgrade.Reason = "DatastoreTimeout"
	// ReasonTLS means that a TLS file is invalid or the handshake failed. Check the certificates, the host name and the
	// server's TLS settings.
	ReasonTLS upgrade.Reason = "DatastoreTLS"
	// ReasonCredentials means that authentication failed. Check the user name, the password and the hosts from which
	// the account may connect.
	ReasonCredentials upgrade.Reason = "DatastoreCredentials"
	// ReasonNoDatabase means that the database or file does not exist. Check the name, because kine would create an
	// empty cluster.
	ReasonNoDatabase upgrade.Reason = "DatastoreMissing"
	// ReasonNoTable means that the kine table is missing or empty. Check the database name.
	ReasonNoTable upgrade.Reason = "KineTableMissing"
	// ReasonDenied means that the account lacks a privilege that a probe or an operation needs. Grant the privilege.
	ReasonDenied upgrade.Reason = "DatastorePrivilegeMissing"
	// ReasonCorrupt means that SQLite cannot read the file or one of its pages. Restore a backup to a new file.
	ReasonCorrupt upgrade.Reason = "DatastoreCorrupt"
	// ReasonHotJournal means that an interrupted SQLite transaction has not been rolled back. Run the killed restore
	// again, or start kine.
	ReasonHotJournal upgrade.Reason = "SQLiteHotJournal"
	// ReasonDiskFull means that the database's disk is full. Free space on the disk, or enlarge it.
	ReasonDiskFull upgrade.Reason = "DatastoreDiskFull"
	// ReasonQueryFailed means that a statement failed with an error that has no specific reason. Read the database's
	// message.
	ReasonQueryFailed upgrade.Reason = "DatastoreQueryFailed"
)

// Reasons about health.
const (
	// ReasonReadOnly means that the server or file is read-only. Use the primary, or make it writable.
	ReasonReadOnly upgrade.Reason = "DatastoreReadOnly"
	// ReasonReplica means that the server is a replica. Use the primary.
	ReasonReplica upgrade.Reason = "DatastoreReplica"
	// ReasonSlow means that database latency uses a significant part of the leader lease's renew deadline. Reduce the
	// network latency or the load.
	ReasonSlow upgrade.Reason = "DatastoreSlow"
	// ReasonCompactionBehind means that many revisions are not compacted. Run the step Compact, and search kine's
	// log for compaction errors.
	ReasonCompactionBehind upgrade.Reason = "KineCompactionBehind"
	// ReasonCompactionStalled means that compaction is due but has made no progress for three intervals. Run the step
	// Compact, and read kine's log.
	ReasonCompactionStalled upgrade.Reason = "KineCompactionStalled"
	// ReasonNarrowIDs means that revisions are stored as 32-bit integers. Run the step RepairSchema.
	ReasonNarrowIDs upgrade.Reason = "KineIDsNarrow"
	// ReasonIDsRunningOut means that less than 5% of the 32-bit revision range remains. Run the step
	// RepairSchema now.
	ReasonIDsRunningOut upgrade.Reason = "KineIDsRunningOut"
	// ReasonSequenceBehind means that the sequence's next id already exists, for example after a manual copy. Run the
	// step RepairSchema.
	ReasonSequenceBehind upgrade.Reason = "KineSequenceBehind"
	// ReasonIndexMissing means that one of kine's indexes is missing or unusable. Run the step RepairSchema.
	ReasonIndexMissing upgrade.Reason = "KineIndexMissing"
	// ReasonCollation means that PostgreSQL does not sort kine's keys by bytes, so lists omit keys. Run the step
	// RepairSchema.
	ReasonCollation upgrade.Reason = "KineCollationWrong"
	// ReasonNameType means that SQLite compares a key that looks like a number as a number, so kine omits keys when it
	// restarts their time to live. Run the step RepairSchema.
	ReasonNameType upgrade.Reason = "KineNameTypeWrong"
	// ReasonSnapshotIsolation means that MariaDB's innodb_snapshot_isolation can make kine's compaction fail. Disable
	// it, or upgrade kine.
	ReasonSnapshotIsolation upgrade.Reason = "MariaDBSnapshotIsolation"
	// ReasonIntegrityUnknown means that SQLite's quick_check did not complete. Increase the timeout, or check again.
	ReasonIntegrityUnknown upgrade.Reason = "SQLiteIntegrityUnknown"
	// ReasonLogPreserved means that a restore has renamed the log of the previous SQLite database. Move it to that
	// database, or delete it.
	ReasonLogPreserved upgrade.Reason = "SQLiteLogPreserved"
	// ReasonMultiMaster means that row ids do not increase by 1, or several servers accept writes. Use a single primary
	// with an increment of 1.
	ReasonMultiMaster upgrade.Reason = "DatastoreMultiMaster"
	// ReasonConnections means that the connection limit is reached or nearly reached. Increase the limit, or limit
	// kine's pool.
	ReasonConnections upgrade.Reason = "DatastoreConnectionsLow"
	// ReasonLongTransaction means that a long-running transaction prevents reclaiming the space of deleted rows.
	// Terminate it.
	ReasonLongTransaction upgrade.Reason = "DatastoreLongTransaction"
	// ReasonLocked means that a lock blocks reads or writes. Terminate the session that holds it.
	ReasonLocked upgrade.Reason = "DatastoreLocked"
	// ReasonLarge means that the table exceeds HealthOptions.MaxSize. Check compaction, and look for resources with a
	// growing object count.
	ReasonLarge upgrade.Reason = "DatastoreLarge"
	// ReasonBloated means that most of the table's space is unused. Rebuild the table during a period of low load.
	ReasonBloated upgrade.Reason = "DatastoreBloated"
	// ReasonWALLarge means that SQLite's write-ahead log exceeds HealthOptions.MaxWaste. Terminate long-running
	// readers, then run a checkpoint.
	ReasonWALLarge upgrade.Reason = "SQLiteWALLarge"
	// ReasonNoWAL means that SQLite's write-ahead log is disabled, so readers block writers. Add _journal_mode=WAL to
	// the endpoint.
	ReasonNoWAL upgrade.Reason = "SQLiteWALOff"
	// ReasonBootstrapMissing means that the k3s bootstrap data is missing, so a new server would generate new CAs.
	// Check that this is the cluster's database.
	ReasonBootstrapMissing upgrade.Reason = "K3sBootstrapMissing"
	// ReasonBootstrapDoubled means that the database contains several sets of k3s bootstrap data. Determine which token
	// belongs to the cluster.
	ReasonBootstrapDoubled upgrade.Reason = "K3sBootstrapDoubled"
	// ReasonBootstrapLocked means that a k3s server is initializing the cluster and has not stored its bootstrap data
	// yet. Wait, or start that server again.
	ReasonBootstrapLocked upgrade.Reason = "K3sBootstrapLocked"
	// ReasonTokenMismatch means that the token does not decrypt the bootstrap data. Use the token with which the data
	// was written.
	ReasonTokenMismatch upgrade.Reason = "K3sTokenMismatch"
	// ReasonRevisionWentBack means that the revision has decreased since the previous sample, so writes were lost.
	// Restart every server of the cluster.
	ReasonRevisionWentBack upgrade.Reason = "KineRevisionWentBack"
)

// Reasons about backups and restores.
const (
	// ReasonBackupDamaged means that the file is truncated, corrupt or not a backup. Use another copy.
	ReasonBackupDamaged upgrade.Reason = "DatastoreBackupDamaged"
	// ReasonBackupFormat means that a newer release wrote the backup. Use that release.
	ReasonBackupFormat upgrade.Reason = "DatastoreBackupFormat"
	// ReasonBackupExists means that a file already exists at the backup's path. Use another path.
	ReasonBackupExists upgrade.Reason = "DatastoreBackupExists"
	// ReasonBackupFile means that the backup file cannot be read or written. Check the path, its permissions and the
	// free disk space.
	ReasonBackupFile upgrade.Reason = "DatastoreBackupFileUnavailable"
	// ReasonNotEmpty means that the target of a restore contains cluster data. Restore into a new database or file.
	ReasonNotEmpty upgrade.Reason = "DatastoreNotEmpty"
	// ReasonInUse means that another client is connected to a database that needs exclusive access. Stop every server
	// and client.
	ReasonInUse upgrade.Reason = "DatastoreInUse"
	// ReasonDoesNotFit means that a key or value exceeds a limit of the target engine or the backup format. Delete the
	// object, or use another engine.
	ReasonDoesNotFit upgrade.Reason = "DatastoreRowDoesNotFit"
	// ReasonClockBehind means that the local clock, from which a restore derives its revision, is earlier than the
	// backup's time. Correct the clock.
	ReasonClockBehind upgrade.Reason = "DatastoreClockBehind"
	// ReasonHistoryLost means that the store no longer has every change after a cursor, usually because of
	// compaction. Take a new base backup.
	ReasonHistoryLost upgrade.Reason = "KineHistoryLost"
	// ReasonHistoryDiverged means that the store does not continue the history of a cursor, because it was restored or
	// has failed over to a replica that was behind. Take a new base backup.
	ReasonHistoryDiverged upgrade.Reason = "KineHistoryDiverged"
	// ReasonSourceChanged means that the source of a move was modified after its backup. Stop the servers, empty the
	// target and move again.
	ReasonSourceChanged upgrade.Reason = "DatastoreSourceChanged"
)
