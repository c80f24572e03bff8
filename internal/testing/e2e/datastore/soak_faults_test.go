package datastore_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// tmpfs is the mount point of a file system of 32 MiB.
type tmpfs string

func mountTmpfs(t *testing.T) tmpfs {
	dir := t.TempDir()
	if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=32m"); err != nil {
		t.Fatalf("mounting a tmpfs, which requires root: %v", err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	return tmpfs(dir)
}

const fillerFileName = "filler"

// fillUp writes a filler file so that about freeBytes remain free.
func (d tmpfs) fillUp(t *testing.T, freeBytes int) (free func()) {
	path := filepath.Join(string(d), fillerFileName)
	if err := os.WriteFile(path, make([]byte, 33<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("expected ENOSPC, got %v", err)
	}
	testutil.Must(0, os.Truncate(path, max(testutil.Must(os.Stat(path)).Size()-int64(freeBytes), 0)))
	return func() { testutil.Must(0, os.Remove(path)) }
}

func (env *soakEnvironment) listFaults() []soak.Fault {
	faults := []soak.Fault{
		{Name: "full disk under the backup", Inject: func(t *testing.T) func() {
			env.wasDiskFilled = true
			return env.backupDisk.fillUp(t, env.random.IntN(env.dataSize/8))
		}},
		{Name: "kine killed", MaxDuration: time.Second, Inject: env.killKine},
	}
	for _, s := range env.selectDatabases(true) {
		faults = append(faults, env.newDiskFullFault(s, "full disk under the database",
			func() int { return env.random.IntN(2) * env.random.IntN(env.dataSize) }))
	}
	if env.target.kind == sqliteKind {
		partialSpaceFault := env.newDiskFullFault(env.target, "disk fills during the restore",
			func() int { return env.dataSize/2 + env.random.IntN(env.dataSize/4) })
		faults = append(faults, partialSpaceFault, partialSpaceFault)
	}
	if env.server == nil {
		return faults
	}
	return slices.Concat(faults, env.listNetworkFaults(), []soak.Fault{
		env.newServerFault("server killed", env.server.Kill),
		env.newServerFault("server killed", env.server.Kill), // Listed twice to double its probability.
		env.newServerFault("server restarted", env.server.ShutDown),
		env.newServerFault("full disk under the database", func(ctx context.Context) error {
			env.wasDiskFilled = true
			return env.server.FillDisk(ctx, env.random.IntN(env.dataSize))
		}),
	})
}

func (env *soakEnvironment) newDiskFullFault(s *soakDatabase, name string, freeBytes func() int) soak.Fault {
	return soak.Fault{Name: name, Inject: func(t *testing.T) func() {
		env.wasDiskFilled, env.isServerFaultActive = true, true
		free := s.disk.fillUp(t, freeBytes())
		return func() { free(); env.isServerFaultActive = false }
	}}
}

func (env *soakEnvironment) killKine(*testing.T) (heal func()) {
	env.mu.Lock()
	defer env.mu.Unlock()
	env.kine.Stop()
	return func() {
		env.mu.Lock()
		defer env.mu.Unlock()
		if !env.isStopped {
			env.kine = env.source.startKine()
		}
	}
}

func (env *soakEnvironment) newServerFault(name string, inject func(context.Context) error) soak.Fault {
	return soak.Fault{Name: name, MaxDuration: time.Second, Inject: func(t *testing.T) func() {
		ctx := context.WithoutCancel(t.Context())
		env.isServerFaultActive = true
		env.stopUnmanagedKine() // Whether it reconnects to the target in time would be a race.
		if err := inject(ctx); err != nil {
			t.Error(err)
		}
		return func() {
			// MySQL and MariaDB retry a write to a full disk only after a minute.
			if env.wasDiskFilled && env.server.Kind != sqlservers.PostgreSQL {
				testutil.Must(0, env.server.Kill(ctx))
			}
			testutil.Must(0, env.server.Restart(ctx))
			env.isServerFaultActive = false
		}
	}}
}

// listNetworkFaults returns faults of the proxies. A connection reset stays armed until traffic triggers it.
func (env *soakEnvironment) listNetworkFaults() []soak.Fault {
	newProxyFault := func(name string, maxDuration time.Duration, inject, heal func(*proxy)) soak.Fault {
		return soak.Fault{Name: name, MaxDuration: maxDuration, Inject: func(*testing.T) func() {
			all := func(f func(*proxy)) {
				for _, s := range env.selectDatabases(false) {
					f(s.proxy)
				}
			}
			all(inject)
			return func() { all(heal) }
		}}
	}
	newResetInjector := func(limit int) func(*proxy) {
		return func(p *proxy) { p.resetAfterBytes.Store(1 + int64(env.random.IntN(limit))) }
	}
	noop := func(*proxy) {}
	return []soak.Fault{
		newProxyFault("connection reset during transfer", time.Millisecond, newResetInjector(env.dataSize/4), noop),
		newProxyFault("connection reset early", time.Millisecond, newResetInjector(2000), noop),
		newProxyFault("delayed commit", time.Millisecond,
			func(p *proxy) { p.commitDelay.Store(1 + env.random.Int64N(int64(500*time.Millisecond))) }, noop),
		newProxyFault("partition", time.Second,
			func(p *proxy) { env.isServerFaultActive = true; p.partition.Lock() },
			func(p *proxy) { env.isServerFaultActive = false; p.partition.Unlock() }),
	}
}
