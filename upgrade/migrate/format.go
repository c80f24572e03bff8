package migrate

// The strings in this file are stored in journals. They must not change without a migration.
const (
	toEtcdNameFormat = "convert %s to the etcd snapshot %s"
	// snapshotSourceFormat is a part of the name of FromEtcd.
	snapshotSourceFormat = "the etcd snapshot %s"
	convertActionID      = "convert"
)
