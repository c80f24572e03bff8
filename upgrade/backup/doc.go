// Package backup continuously backs up etcd or kine to an archive, and exports its state at a revision or a time.
//
// A [Writer] stores a base, and then every change of its [Source]. [Export] turns a point of the archive into an ordinary
// etcd snapshot or datastore backup. Package archive lists, verifies and prunes the archive.
package backup
