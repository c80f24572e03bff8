// Package etcd_test runs etcdutil's fault-injection suites on disks that fill up. Mounting them needs root.
package etcd_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/etcdsoak"
	"github.com/quorate-go/quorate/internal/testing/soak"
)

// mountDisk implements etcdsoak.DiskFactory with a tmpfs, which it fills by shrinking it to its used size.
func mountDisk(t *testing.T) (string, func() func()) {
	const initialSize = "size=1g"
	dir := t.TempDir()
	if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, initialSize); err != nil {
		t.Fatalf("mounting a tmpfs needs root: %v", err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	if err := os.WriteFile(filepath.Join(dir, "ballast"), []byte("A size of 0 would mean no limit."), 0o600); err != nil {
		t.Fatal(err)
	}
	resize := func(size string) error { return syscall.Mount("", dir, "", syscall.MS_REMOUNT, size) }
	return dir, func() func() {
		var err error
		for range 1000 { // The remount fails if a file has grown since Statfs.
			var usage syscall.Statfs_t
			if err = syscall.Statfs(dir, &usage); err == nil {
				err = resize(fmt.Sprint("nr_blocks=", usage.Blocks-usage.Bfree))
			}
			if err == nil {
				break
			}
		}
		if err != nil {
			t.Fatal(err)
		}
		return func() {
			if err := resize(initialSize); err != nil {
				t.Error(err)
			}
		}
	}
}

func runSuite(t *testing.T, name string, setup func(*testing.T, *rand.Rand) soak.Fixture) {
	t.Parallel()
	// Each member's WAL uses 128 MiB of memory on a tmpfs.
	soak.Run(t, soak.Campaign{Name: name, Schedules: 12, DefaultSchedules: 1, Parallel: 3, Setup: setup})
}

func TestSoakSnapshot(t *testing.T) {
	runSuite(t, "snapshot-full-disk", etcdsoak.NewSnapshotSetup(mountDisk))
}
func TestSoakDefragment(t *testing.T) {
	runSuite(t, "defragment-full-disk", etcdsoak.NewDefragmentSetup(mountDisk))
}
func TestSoakRestore(t *testing.T) {
	runSuite(t, "restore-full-disk", etcdsoak.NewRestoreSetup(mountDisk))
}
