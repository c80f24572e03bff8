package atomicfile

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"unsafe"
)

// Package syscall lacks these constants, or has a wrong value on some architectures.
const (
	openTmpfile     = 0x400000 | syscall.O_DIRECTORY // O_TMPFILE
	atSymlinkFollow = 0x400                          // AT_SYMLINK_FOLLOW
	atFDCWD         = -100                           // AT_FDCWD
)

// openAnonymousFile opens a file without a name, on the file system of unusedPath.
//
// inotify reports writes to such a file as "#INODE" in the directory in which it was opened, and a kubelet that watches
// that directory would log an error for each. The file is therefore opened in a directory created at unusedPath.
func openAnonymousFile(unusedPath string) (*os.File, error) {
	if err := os.Mkdir(unusedPath, 0o700); err != nil {
		return nil, err
	}
	defer os.Remove(unusedPath)
	file, err := os.OpenFile(unusedPath, os.O_RDWR|openTmpfile, 0o600)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(formatDescriptorPath(file)); err != nil { // /proc is not mounted.
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// linkAnonymousFile creates path as a hard link to file. [os.Link] would not follow the symbolic link in /proc.
func linkAnonymousFile(file *os.File, path string) error {
	source, sourceErr := syscall.BytePtrFromString(formatDescriptorPath(file))
	target, targetErr := syscall.BytePtrFromString(path)
	if err := errors.Join(sourceErr, targetErr); err != nil {
		return err
	}
	workingDirectory := atFDCWD
	for {
		_, _, errno := syscall.Syscall6(syscall.SYS_LINKAT, uintptr(workingDirectory), uintptr(unsafe.Pointer(source)),
			uintptr(workingDirectory), uintptr(unsafe.Pointer(target)), atSymlinkFollow, 0)
		if errno == 0 {
			return nil
		}
		if errno != syscall.EINTR {
			return &os.PathError{Op: "link", Path: path, Err: errno}
		}
	}
}

func formatDescriptorPath(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }
