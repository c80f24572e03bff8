//go:build unix

package process

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

// watchdogScript reads a process group ID from standard input, and exits when it reads a second line. It kills the
// group if standard input reaches EOF first, which happens when this process dies, or after $1 seconds, which covers
// this process being suspended. It reaps its own children, because this process may be PID 1.
const watchdogScript = `read -r group || exit 0; exec 3<&0
sleep "$1" & timer=$!
{ read -r _ <&3 || kill -KILL -"$group"; kill -KILL $timer; } &
if wait $timer; then kill -KILL -"$group" $!; wait; exit 124; fi
wait`

// exitTimedOut is the status with which watchdogScript exits after its timeout.
const exitTimedOut = 124

// runWatched is [exec.Cmd.Run] under a watchdog. On a system without /bin/sh, cmd runs without one.
func runWatched(ctx context.Context, cmd *exec.Cmd) error {
	timeoutSeconds := math.MaxInt32
	if deadline, ok := ctx.Deadline(); ok {
		timeoutSeconds = int(min(max(time.Until(deadline)/time.Second+1, 1), math.MaxInt32))
	}
	watchdog := exec.Command("/bin/sh", "-c", watchdogScript, "quorate-watchdog", strconv.Itoa(timeoutSeconds))
	watchdog.Dir, watchdog.Env = "/", []string{"PATH=/usr/bin:/bin:" + os.Getenv("PATH")}
	watchdog.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // It must survive a signal to this process's group.
	input, err := watchdog.StdinPipe()
	if err != nil {
		return err
	}
	// The caller's thread may have entered another PID namespace, in which cmd.Process.Pid would mean another process.
	started := make(chan error)
	go func() { started <- watchdog.Start() }()
	switch err := <-started; {
	case errors.Is(err, fs.ErrNotExist):
		return cmd.Run()
	case err != nil:
		return fmt.Errorf("start the watchdog of %s: %s", cmd.Path, err.Error()) // The cause must not pass for cmd's.
	}

	if err = cmd.Start(); err == nil {
		_, writeErr := fmt.Fprintln(input, cmd.Process.Pid)
		if writeErr != nil {
			_ = cmd.Cancel()
			writeErr = fmt.Errorf("the watchdog of %s exited prematurely", cmd.Path)
		}
		err = cmp.Or(writeErr, cmd.Wait())
		_, _ = fmt.Fprintln(input) // This fails only if the watchdog has already exited.
	}
	_ = input.Close()
	if exit, ok := errors.AsType[*exec.ExitError](watchdog.Wait()); ok && exit.ExitCode() == exitTimedOut {
		return fmt.Errorf("%s: %w", cmd.Path, context.DeadlineExceeded)
	}
	return err
}
