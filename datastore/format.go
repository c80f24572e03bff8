package datastore

// The strings in this file are stored in journals, backups, databases or file names. They must not change without a
// migration. The same holds for the Reason values and for the JSON tags of [BackupInfo], [Health] and logCursor.

// Step names, as format strings.
const (
	gateNameFormat        = "check %s %s"
	waitHealthyNameFormat = "wait for %s %s"
	backupNameFormat      = "back up %s to %s"
	restoreNameFormat     = "restore %s into %s"
	compactNameFormat     = "compact %s"
	repairNameFormat      = "repair the schema of %s"
	importNameFormat      = "import %s into %s"
	moveNameFormat        = "move %s to %s"
)

// Action IDs.
const (
	backupActionID          = "backup"
	loadActionID            = "load"
	compactActionID         = "compact"
	reclaimActionID         = "reclaim"
	repairColumnsActionID   = "columns"
	repairIndexActionPrefix = "index "
)

// compactTargetMemoKey holds the revision to which a compaction is to run.
const compactTargetMemoKey = "target"

// The first line of a backup file is backupMagic followed by backupFormatVersion.
const (
	backupMagic         = "quorate kine backup "
	backupFormatVersion = 1
)

// changesFormatVersion is the first byte of [Changes.Data].
const changesFormatVersion = 1

const (
	// restoreMarkerPrefix starts the old_value of a restored compact_rev_key row.
	restoreMarkerPrefix = "quorate restore "
	// importMarkerPrefix, followed by the run's ID, is that old_value after an import.
	importMarkerPrefix = "quorate import "
	// mysqlStagingTable is the table that a restore into MySQL loads. Kine ignores it, and the next restore drops it.
	mysqlStagingTable = "kine_quorate_restore"
	// preservedLogInfix separates the name of an orphaned SQLite log from the time at which a restore renamed it.
	preservedLogInfix = ".orphaned-"
)
