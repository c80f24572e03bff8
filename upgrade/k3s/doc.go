// Package k3s upgrades a k3s or RKE2 cluster, on embedded etcd, SQLite or an SQL server.
//
//	steps := k3s.Upgrade{
//		To:         version,
//		Binaries:   []k3s.Binary{{Path: "k3s", SHA256: digest}},
//		Config:     config,
//		Servers:    []k3s.Machine{{Name: "s1", Host: s1}, {Name: "s2", Host: s2}},
//		Drivers:    []datastore.Driver{mysql.Driver{}},
//		BackupPath: "/var/backups/k3s.backup",
//	}.Steps()
//	err := upgrade.Pipeline{Steps: steps, Journal: upgrade.FileJournal("k3s.json")}.Run(ctx)
//
// The recipe reads the paths, the token and the datastore from each machine's own configuration. It checks and backs up
// the datastore first, and verifies each server before it changes the next one. A failed upgrade is rolled back,
// unless it is to a newer minor version of Kubernetes or of the embedded etcd.
//
// The package is tested with kine, etcd and kube-apiserver, not with k3s or RKE2 themselves. See docs/k3s.md.
package k3s
