// Package datastore checks, backs up and restores the SQL databases in which k3s, RKE2 and k0s store a cluster through
// kine: PostgreSQL, MySQL, MariaDB and SQLite. It connects to the database directly, because kine's own health check
// always reports SERVING.
//
// Parse the value of --datastore-endpoint, and open it with the drivers that you want to link:
//
//	endpoint, err := datastore.ParseEndpoint(text, datastore.EndpointOptions{})
//	store, err := datastore.Open(endpoint, postgres.Driver{}, mysql.Driver{}, sqlite.Driver{})
//	findings := datastore.Check(ctx, store, datastore.HealthOptions{})
//
// [FromDB] accepts an existing *sql.DB instead. This package links no driver.
//
// [Check] combines [ObserveHealth] and [Health.Findings]. [WriteBackup], [VerifyBackup] and [RestoreBackup] use one
// file format for every engine. A restore bumps the revision above any that a client has seen.
//
// [WriteBackupTo] and [RestoreBackupFrom] use streams instead of files. [WriteBase], [FollowChanges] and [MergeChanges]
// are the primitives of a continuous backup, which package upgrade/backup runs.
//
// The pipeline steps are [WaitHealthy], [Gate], [Backup], [Restore], [Move], [Compact] and [RepairSchema].
package datastore
