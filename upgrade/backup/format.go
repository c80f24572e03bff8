package backup

// The strings in this file are stored in archives, so their values must not change.

// The archive's names for the sources.
const (
	sourceEtcd = "etcd"
	sourceKine = "kine"
)

// metadataCursor is the key of the unencrypted metadata of kine's bases and segments. Its value is datastore's cursor.
const metadataCursor = "cursor"

// The keys of the unencrypted metadata of etcd's bases and segments.
const (
	// metadataCluster is the cluster ID in hexadecimal.
	metadataCluster = "cluster"
	// metadataKeyspace is the keyspaceDigest at the last revision.
	metadataKeyspace = "keyspace"
	// metadataConfiguration is a digest of what a base contains but the changes do not. Only bases have it.
	metadataConfiguration = "configuration"
)
