package upgrade

import (
	"errors"
	"os"
	"syscall"
)

const errSharingViolation = syscall.Errno(32)

// lockFile creates and locks the file at path. It fails with [ReasonJournalBusy] if the file is already locked.
func lockFile(path string) (*os.File, error) {
	name, err := syscall.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	const noShareMode = 0
	handle, err := syscall.CreateFile(name, syscall.GENERIC_WRITE, noShareMode, nil,
		syscall.OPEN_ALWAYS, syscall.FILE_ATTRIBUTE_NORMAL, 0)
	if errors.Is(err, errSharingViolation) {
		return nil, newJournalBusyError(errJournalLocked)
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(handle), path), nil
}

func unlockFile(f *os.File) { _ = f.Close() }

// lockJournalFile takes the write lock. It uses a separate file, because Windows cannot replace a file that is open.
func lockJournalFile(path string) (*os.File, error) { return lockFile(path + ".write.lock") }
