package datastore_test

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestRestore_BumpsAboveEveryEarlierRevision(t *testing.T) {
	t.Parallel()
	forEachKind(t, allKinds, func(t *testing.T, d *database) {
		kine := d.startKine()
		kine.MustPut(t, "/registry/updated", "monday")
		kine.MustPut(t, "/registry/deleted", "monday")
		older, _ := d.writeBackup()
		olderKeys := kine.List(t, 0)
		kine.MustPut(t, "/registry/updated", "tuesday")
		kine.MustDelete(t, "/registry/deleted")
		newer, _ := d.writeBackup()
		newerKeys := kine.List(t, 0)
		seenRevision := kine.MustPut(t, "/registry/lost", "1")

		stop := func(context.Context) error { kine.Stop(); return nil }
		apply := func(expectedKeys map[string]string, newStep func(target *datastore.Store) upgrade.Step) {
			t.Helper()
			target := newDatabase(t, d.kind)
			testutil.Must(0, upgrade.Run(t.Context(), newStep(target.Store)))
			d, kine = target, target.startKine("--compact-min-retain", "0")
			seenRevision = kine.AssertBumped(t, seenRevision, expectedKeys)
		}
		restore := func(backup string) func(*datastore.Store) upgrade.Step {
			return func(target *datastore.Store) upgrade.Step {
				return datastore.Restore{Store: target, Backup: backup, StopServers: stop}
			}
		}
		apply(newerKeys, restore(newer))
		apply(olderKeys, restore(older))
		apply(newerKeys, restore(newer))
		apply(newerKeys, func(target *datastore.Store) upgrade.Step {
			return datastore.Move{From: d.Store, To: target, Path: filepath.Join(t.TempDir(), "backup"), StopServers: stop}
		})

		// Compaction continues from the bumped revision, and no earlier value of a deleted key reappears.
		kine.MustDelete(t, "/registry/updated")
		revision := kine.MustPut(t, "/last", "1")
		testutil.Must(kine.Client.Compact(t.Context(), revision))
		compactRevision := d.queryInt(`SELECT prev_revision FROM kine WHERE name = 'compact_rev_key'`)
		if keys := kine.List(t, 0); len(keys) != 1 || compactRevision != revision {
			t.Errorf("expected only the health key at compact revision %d, got %v at %d", revision, keys, compactRevision)
		}
	})
}
