package datastore_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/upgrade"
)

const soakToken = "token-s3cret"

// Each engine runs one schedule at a time, because the faults affect its entire server.
func TestSoak_BackupRestoreAndMove(t *testing.T) {
	var engines sync.WaitGroup
	for _, kind := range allKinds {
		engines.Go(func() {
			setup := func(t *testing.T, r *rand.Rand) soak.Fixture { return newSoakEnvironment(t, r, kind).newFixture() }
			soak.Run(t, soak.Campaign{Name: string(kind), Schedules: 100, DefaultSchedules: 2, Setup: setup})
		})
	}
	engines.Wait()
}

// soakEnvironment has a source database to which kine writes, and a target database. At least one uses the engine under
// test, and any other is a SQLite file.
type soakEnvironment struct {
	t              *testing.T
	random         *rand.Rand
	source, target *soakDatabase
	server         *sqlservers.Server // nil for SQLite
	backupDisk     tmpfs
	backupPath     string
	usesMove       bool
	dataSize       int
	// existingTargetRows is set if the target already contains a cluster.
	existingTargetRows []string

	// Only the test's goroutine uses these.
	unmanagedKine       *kinetest.Kine // a kine on the target that StopServers does not stop
	isServerFaultActive bool
	wasDiskFilled       bool
	// requiredWriteCount is the number of writes that were acknowledged before the backup started.
	requiredWriteCount int

	mu          sync.Mutex
	kine        *kinetest.Kine
	isStopped   bool
	ackedWrites []ackedWrite
	writer      sync.WaitGroup
}

// soakDatabase is a database with the store that the steps use, which is subject to faults.
type soakDatabase struct {
	*database
	store *datastore.Store
	proxy *proxy // for a server
	disk  tmpfs  // for SQLite
}

type ackedWrite struct {
	key      string
	revision int64
}

func newSoakDatabase(t *testing.T, kind sqlservers.Kind) *soakDatabase {
	if kind == sqliteKind {
		s := &soakDatabase{disk: mountTmpfs(t)}
		s.database = openSQLiteDatabase(t, filepath.Join(string(s.disk), "state.db"))
		s.store = s.Store
		return s
	}
	s := &soakDatabase{database: newDatabase(t, kind)}
	s.proxy = s.startProxy(0, "")
	s.store = s.proxy.Store
	t.Cleanup(func() { s.execOnServer("DROP DATABASE IF EXISTS " + s.name + s.selectByEngine(" WITH (FORCE)", "")) })
	return s
}

func newSoakEnvironment(t *testing.T, r *rand.Rand, kind sqlservers.Kind) *soakEnvironment {
	pair := [][2]sqlservers.Kind{{kind, kind}, {kind, kind}, {sqliteKind, kind}, {kind, sqliteKind}}[r.IntN(4)]
	env := &soakEnvironment{
		t: t, random: r, source: newSoakDatabase(t, pair[0]), target: newSoakDatabase(t, pair[1]),
		backupDisk: mountTmpfs(t), usesMove: r.IntN(2) == 0,
	}
	env.backupPath = filepath.Join(string(env.backupDisk), "cluster.kine")
	for _, s := range env.selectDatabases(false) {
		env.server = s.server
	}
	loadKineSchema(t, env.target.kind)

	rows := []int{30, 300, 900}[r.IntN(3)]
	env.dataSize = rows * 4096
	env.source.initialize().insertRows(rows, env.source.buildObjectExpression("new"), env.source.buildObjectExpression("old"))
	switch r.IntN(8) {
	case 0:
		env.existingTargetRows = env.target.initialize().selectAllRows()
	case 1, 2:
		env.unmanagedKine = env.target.startKine()
	case 3:
		env.target.startKine().Stop()
	}
	t.Logf("%d rows from %s to %s; move: %t, target not empty: %t, unmanaged kine: %t",
		rows, pair[0], pair[1], env.usesMove, env.existingTargetRows != nil, env.unmanagedKine != nil)
	env.kine = env.source.startKine()
	env.kine.PutBootstrap(t, soakToken)
	env.ackedWrites = []ackedWrite{{"/registry/soak/first", env.kine.MustPut(t, "/registry/soak/first", "1")}}
	env.writer.Go(env.writeKeysUntilStopped)
	t.Cleanup(func() { _ = env.stopServers(t.Context()) })
	return env
}

// selectDatabases returns the SQLite databases if isSQLite is true, and the others otherwise.
func (env *soakEnvironment) selectDatabases(isSQLite bool) (found []*soakDatabase) {
	for _, s := range []*soakDatabase{env.source, env.target} {
		if (s.kind == sqliteKind) == isSQLite {
			found = append(found, s)
		}
	}
	return found
}

// writeKeysUntilStopped creates keys sequentially until stopServers is called.
func (env *soakEnvironment) writeKeysUntilStopped() {
	for i := 0; ; i++ {
		env.mu.Lock()
		kine, stopped := env.kine, env.isStopped
		env.mu.Unlock()
		if stopped {
			return
		}
		key := fmt.Sprint("/registry/soak/", i)
		ctx, cancel := context.WithTimeout(context.Background(), 500*time.Millisecond)
		if revision, err := kine.Put(ctx, key, "1"); err == nil {
			env.mu.Lock()
			env.ackedWrites = append(env.ackedWrites, ackedWrite{key, revision})
			env.mu.Unlock()
		}
		cancel()
		time.Sleep(10 * time.Millisecond)
	}
}

func (env *soakEnvironment) stopServers(context.Context) error {
	env.mu.Lock()
	env.isStopped = true
	env.kine.Stop()
	_ = env.kine.Client.Close()
	env.mu.Unlock()
	env.writer.Wait()
	return nil
}

func (env *soakEnvironment) listAckedWrites() []ackedWrite {
	env.mu.Lock()
	defer env.mu.Unlock()
	return env.ackedWrites
}

func (env *soakEnvironment) buildSteps() []upgrade.Step {
	opts := lenientOptions
	opts.Token = soakToken
	steps := []upgrade.Step{datastore.Gate{Store: env.source.store, Options: opts}}
	if env.usesMove {
		steps = append(steps, datastore.Move{
			From: env.source.store, To: env.target.store, Path: env.backupPath, StopServers: env.stopServers,
		})
	} else {
		steps = append(steps, datastore.Backup{Store: env.source.store, Path: env.backupPath},
			datastore.Restore{Store: env.target.store, Backup: env.backupPath, StopServers: env.stopServers})
	}
	return append(steps, datastore.WaitHealthy{Store: env.target.store, Options: opts})
}

func (env *soakEnvironment) newFixture() soak.Fixture {
	actions := 2
	if env.usesMove {
		actions = 1
	}
	var loadCount int
	return soak.Fixture{
		Steps: env.buildSteps, Actions: actions, Faults: env.listFaults(),
		Secrets: []string{sqlservers.Password, soakToken}, MayFail: env.existingTargetRows != nil,
		BeforeAction: func(_ *testing.T, _ string, a upgrade.Action) {
			if a.ID == "backup" && env.requiredWriteCount == 0 {
				env.requiredWriteCount = len(env.listAckedWrites())
			}
			if a.ID == "load" {
				loadCount++
			}
		},
		Invariant: func(t *testing.T) {
			env.checkBackup()
			if !env.isServerFaultActive && env.checkTarget() && env.unmanagedKine != nil {
				t.Error("a cluster was restored under a running kine")
			}
			if loadCount > 0 {
				env.stopUnmanagedKine() // Simulate an operator who stops it.
			}
		},
		CheckResult: env.checkResult,
		Timeout:     3 * time.Minute,
	}
}

func (env *soakEnvironment) stopUnmanagedKine() {
	if env.unmanagedKine != nil {
		env.unmanagedKine.Stop()
		env.unmanagedKine = nil
	}
}

func (env *soakEnvironment) checkResult(t *testing.T, err error) {
	_ = env.stopServers(t.Context())
	env.stopUnmanagedKine()
	env.waitForDisconnection()
	backedUp, restored := env.checkBackup(), env.checkTarget()
	switch {
	case err == nil:
		if !backedUp || !restored {
			t.Fatalf("the run succeeded; backed up: %t, restored: %t", backedUp, restored)
		}
	case errors.Is(err, upgrade.ReasonAborted):
	case env.existingTargetRows != nil && errors.Is(err, datastore.ReasonNotEmpty):
	case env.wasDiskFilled && (errors.Is(err, datastore.ReasonBackupFile) || errors.Is(err, datastore.ReasonDiskFull)):
	default:
		t.Fatalf("the run failed on a transient fault, or with an unexpected reason: %v", err)
	}
	if env.existingTargetRows != nil || !backedUp {
		return
	}
	if !restored { // The failed run must not prevent another restore.
		env.target.mustRestore(env.backupPath)
		if !env.checkTarget() {
			t.Fatal("the target is empty after a second restore")
		}
	}
	last := env.target.queryInt("SELECT MAX(id) FROM kine")
	if next := env.target.startKine().MustPut(t, "/next", "1"); next != last+1 {
		t.Errorf("the next write got revision %d, expected %d + 1", next, last)
	}
}
