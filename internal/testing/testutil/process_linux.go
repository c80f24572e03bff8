package testutil

import "syscall"

// NewParentDeathAttributes makes the kernel kill a child when the test process exits, for example after a timeout.
func NewParentDeathAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
