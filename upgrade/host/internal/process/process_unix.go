//go:build unix

package process

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

// setNewSession makes cancellation kill all of cmd's children. A process group alone would not do: the kernel stops a
// background group that prompts on the terminal, so it would hang instead of failing.
func setNewSession(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error {
		err := syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		if errors.Is(err, syscall.ESRCH) {
			return os.ErrProcessDone
		}
		return err
	}
}
