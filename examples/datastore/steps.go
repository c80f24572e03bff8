package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/migrate"
)

// assumeStopped is the hook in which an installer would stop the servers. Here the operator must have stopped them.
func assumeStopped(context.Context) error { return nil }

func writeBackup(ctx context.Context, store *datastore.Store, file string) error {
	return runStep(ctx, datastore.Backup{Store: store, Path: file, Replace: *replace, TimeLimit: *timeout}, nil)
}

func compactHistory(ctx context.Context, store *datastore.Store, _ string) error {
	step := datastore.Compact{Store: store, MinAge: *minAge, MinRetain: *minRetain, ReclaimSpace: *reclaim, TimeLimit: *timeout}
	return runStep(ctx, step, nil)
}

func repairSchema(ctx context.Context, store *datastore.Store, _ string) error {
	return runStep(ctx, datastore.RepairSchema{Store: store, TimeLimit: *timeout}, nil)
}

func migrateToEtcd(ctx context.Context, store *datastore.Store, file string) error {
	step := migrate.ToEtcd{Store: store, Path: file, Online: *online, TimeLimit: *timeout}
	if *online {
		return runStep(ctx, step, nil)
	}
	step.StopServers = assumeStopped
	return runStep(ctx, step, func(ctx context.Context) error { return datastore.CheckUnused(ctx, store) })
}

func migrateFromEtcd(ctx context.Context, store *datastore.Store, file string) error {
	step := migrate.FromEtcd{Snapshot: file, Store: store, MinRevision: *minRevision, TimeLimit: *timeout, StopServers: assumeStopped}
	return runStep(ctx, step, func(ctx context.Context) error {
		if *dryRun { // A plan reports a failed preview, but does not fail.
			if _, err := step.Preview(ctx, upgrade.State{}); err != nil {
				return err
			}
		}
		return datastore.CheckTarget(ctx, store)
	})
}

func restoreBackup(ctx context.Context, store *datastore.Store, file string) error {
	step := datastore.Restore{Store: store, Backup: file, MinRevision: *minRevision, TimeLimit: *timeout, StopServers: assumeStopped}
	return runStep(ctx, step, func(ctx context.Context) error {
		if *dryRun {
			// The step has already checked the clock, and unlike CheckRestore it honors --min-revision.
			if err := datastore.CheckRestore(ctx, store, file); !errors.Is(err, datastore.ReasonClockBehind) {
				return err
			}
		}
		return datastore.CheckTarget(ctx, store)
	})
}

// runStep calls Next and preflight first, to fail immediately on an error that a pipeline would retry, such as an
// unreachable server.
func runStep(ctx context.Context, step upgrade.Step, preflight func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(*timeout, time.Hour))
	defer cancel()
	_, err := step.Next(ctx, upgrade.State{})
	if err == nil && preflight != nil {
		err = preflight(ctx)
	}
	if err != nil {
		return err
	}
	return cli.Execute(ctx, upgrade.Pipeline{Name: "datastore", Steps: []upgrade.Step{step}}, *dryRun)
}
