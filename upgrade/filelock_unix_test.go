//go:build unix

package upgrade

import (
	"path/filepath"
	"syscall"
	"testing"
)

// The duplicate descriptor stands in for the copy that a forked child holds until its exec.
func TestUnlockFile_WithSharedDescriptor(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal.lock")
	f, err := lockFile(path)
	if err != nil {
		t.Fatal(err)
	}
	duplicate, err := syscall.Dup(int(f.Fd()))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Close(duplicate) }()
	unlockFile(f)
	if f, err = lockFile(path); err != nil {
		t.Fatal(err)
	}
	unlockFile(f)
}
