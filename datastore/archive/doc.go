// Package archive stores base backups and a log of changes, compressed with zstd and encrypted with age, in a [Store].
// It does not interpret their content. Package upgrade/backup connects it to etcd and kine.
//
// A [Writer] appends bases, segments of records, and attachments. An [Archive] lists, verifies and prunes them, and
// selects the base and the records for a revision or a time.
//
// A chain is a base and the consecutive changes after it, with any number of later bases. A [Break] starts a new chain.
// A lineage is a sequence of chains in which a revision number always identifies the same state.
//
// Revisions, times, sizes and metadata are not encrypted. Encryption does not authenticate the writer: whoever has the
// public key and write access to the store can write a valid archive.
package archive
