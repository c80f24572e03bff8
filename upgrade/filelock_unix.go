//go:build unix

package upgrade

import (
	"errors"
	"os"
	"syscall"
)

// lockFile creates and locks the file at path. It fails with [ReasonJournalBusy] if the file is already locked.
func lockFile(path string) (*os.File, error) { return openLocked(path, os.O_CREATE) }

// lockJournalFile takes the write lock, which is a lock on the journal file itself. It fails with [ReasonJournalBusy] if
// a save has replaced the file between the open and the lock.
func lockJournalFile(path string) (*os.File, error) {
	f, err := openLocked(path, 0)
	if err != nil {
		return nil, err
	}
	locked, lockedErr := f.Stat()
	current, currentErr := os.Stat(path)
	if err = errors.Join(lockedErr, currentErr); err == nil && !os.SameFile(locked, current) {
		err = newJournalBusyError(errJournalChanged)
	}
	if err != nil {
		unlockFile(f)
		return nil, err
	}
	return f, nil
}

func openLocked(path string, flags int) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|flags, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		_ = f.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			return nil, newJournalBusyError(errJournalLocked)
		}
		return nil, &os.PathError{Op: "flock", Path: path, Err: err}
	}
	return f, nil
}

// unlockFile unlocks explicitly. Close alone leaves the lock held while a
// child process shares the descriptor, which it does between fork and exec.
func unlockFile(f *os.File) {
	_ = syscall.Flock(int(f.Fd()), syscall.LOCK_UN)
	_ = f.Close()
}
