package etcdutil_test

import (
	"math/rand/v2"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/etcdsoak"
	"github.com/quorate-go/quorate/internal/testing/soak"
)

// runSuite runs a fault-injection suite. The suites that fill real disks need root, and are in internal/testing/e2e/etcd.
func runSuite(t *testing.T, name string, schedules int, setup func(*testing.T, *rand.Rand) soak.Fixture) {
	t.Parallel()
	soak.Run(t, soak.Campaign{Name: name, Schedules: schedules, DefaultSchedules: 1, Parallel: etcdsoak.MaxClusters, Setup: setup})
}

func TestSoakReplace(t *testing.T)   { runSuite(t, "replace", 70, etcdsoak.NewReplaceFixture) }
func TestSoakUpgrade(t *testing.T)   { runSuite(t, "upgrade", 50, etcdsoak.NewUpgradeFixture) }
func TestSoakDowngrade(t *testing.T) { runSuite(t, "downgrade", 50, etcdsoak.NewDowngradeFixture) }
func TestSoakAdd(t *testing.T)       { runSuite(t, "add", 50, etcdsoak.NewAddFixture) }
func TestSoakRemove(t *testing.T)    { runSuite(t, "remove", 130, etcdsoak.NewRemoveFixture) }
func TestSoakHandover(t *testing.T)  { runSuite(t, "handover", 100, etcdsoak.NewMoveLeaderFixture) }
func TestSoakDefragment(t *testing.T) {
	runSuite(t, "defragment", 30, etcdsoak.NewDefragmentSetup(nil))
}
func TestSoakRecoverSpace(t *testing.T) {
	runSuite(t, "recover-space", 30, etcdsoak.NewRecoverSpaceFixture)
}
func TestSoakSnapshot(t *testing.T) { runSuite(t, "snapshot", 100, etcdsoak.NewSnapshotSetup(nil)) }
func TestSoakRestore(t *testing.T)  { runSuite(t, "restore", 130, etcdsoak.NewRestoreSetup(nil)) }
func TestSoakSecondRestore(t *testing.T) {
	runSuite(t, "second-restore", 60, etcdsoak.NewSecondRestoreFixture)
}
