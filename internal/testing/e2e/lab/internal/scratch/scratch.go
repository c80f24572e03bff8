// Package scratch tracks the directory and the control groups that a lab creates
// outside its namespaces, so that a later process can remove them.
package scratch

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// cgroupList is the file in a scratch directory that names its control groups.
const cgroupList = "cgroups"

// New makes a directory in parent, which is in use while the returned file or
// a copy of it is open. It first removes those that are no longer in use.
func New(parent string) (*os.File, error) {
	if err := os.MkdirAll(parent, 0o755); err != nil {
		return nil, err
	}
	all, err := lockDirectory(parent, 0)
	if err != nil {
		return nil, err
	}
	defer all.Close()
	names, err := all.Readdirnames(0)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if stale, err := lockDirectory(filepath.Join(parent, name), syscall.LOCK_NB); err == nil {
			_ = Remove(stale.Name()) // A stale directory of another run must not fail this one.
			_ = stale.Close()
		}
	}
	dir, err := os.MkdirTemp(parent, "")
	if err != nil {
		return nil, err
	}
	return lockDirectory(dir, 0)
}

func lockDirectory(dir string, flags int) (*os.File, error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|flags); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// RecordCgroups records control groups that are to be removed with dir.
func RecordCgroups(dir string, cgroups []string) error {
	return os.WriteFile(filepath.Join(dir, cgroupList), []byte(strings.Join(cgroups, "\n")), 0o600)
}

// Remove removes dir and its control groups, whose processes have been killed.
func Remove(dir string) error {
	list, err := os.ReadFile(filepath.Join(dir, cgroupList))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := RemoveCgroups(strings.Fields(string(list))); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

// RemoveCgroups removes trees of control groups, waiting for their killed processes to end.
func RemoveCgroups(roots []string) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		var busy error
		for _, dir := range slices.Backward(listSubgroups(roots)) {
			if err := syscall.Rmdir(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
				busy = &fs.PathError{Op: "remove control group", Path: dir, Err: err}
				// A frozen process cannot exit. Only the freezer controller has this file.
				_ = os.WriteFile(filepath.Join(dir, "freezer.state"), []byte("THAWED"), 0)
			}
		}
		if busy == nil || time.Now().After(deadline) {
			return busy
		}
	}
}

func listSubgroups(roots []string) (dirs []string) {
	for _, root := range roots {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	return dirs
}
