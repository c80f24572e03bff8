package hosttest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade/host"
)

// callerDirVariable makes the test binary act as the caller of [RunCallerFailures], in the named directory.
const callerDirVariable = "QUORATE_HOSTTEST_CALLER_DIR"

// longRunningScript writes its PID to the file pid, and that of a child to the file child. Both ignore SIGTERM,
// SIGHUP and SIGPIPE, and run for five minutes.
const longRunningScript = "trap '' TERM HUP PIPE; sleep 300 & echo $! >child; echo $$ >pid; exec sleep 300"

// RunCallerFailures tests that a program does not outlive a caller that is killed, or suspended past its deadline.
// It must be the first statement of a top-level test, which it runs again in a child process as that caller.
//
// setUp runs only in the test's process, and may set environment variables. newHost runs only in the caller, and must
// return a Host that shares this machine's files and processes, and whose own timeouts exceed two minutes.
func RunCallerFailures(t *testing.T, setUp func(), newHost func() host.Host) {
	if dir := os.Getenv(callerDirVariable); dir != "" {
		fixture{T: t, h: newHost(), dir: dir}.actAsCaller()
		return
	}
	setUp()
	testPattern := "-test.run=^" + regexp.QuoteMeta(t.Name()) + "$"
	for name, signal := range map[string]string{"SIGKILL": "KILL", "SIGSTOP": "STOP"} {
		t.Run(name, func(t *testing.T) {
			f := fixture{T: t, h: host.Local(), dir: t.TempDir()}
			f.writeFile("signal", signal)
			caller := exec.CommandContext(t.Context(), os.Args[0], testPattern)
			caller.Env = append(os.Environ(), callerDirVariable+"="+f.dir)
			var output strings.Builder
			caller.Stdout, caller.Stderr = &output, &output
			f.requireNoError(caller.Start())
			t.Cleanup(func() {
				if _ = caller.Wait(); t.Failed() {
					t.Logf("the caller's output:\n%s", output.String())
				}
			})
			f.waitUntil("[ -s pid ]")
			f.runShell(defineRunning + fmt.Sprintf("running pid && running child && kill -%s %d", signal, caller.Process.Pid))
			f.waitUntil("! running pid && ! running child")
			f.runShell(defineRunning + "running daemon && kill $pid")
			if signal == "STOP" {
				f.runShell(fmt.Sprint("kill -CONT ", caller.Process.Pid))
				f.requireNoError(caller.Wait())
			}
		})
	}
}

// actAsCaller starts a daemon from a program that exits, and then runs longRunningScript.
func (f fixture) actAsCaller() {
	ctx := f.Context()
	if f.readFile("signal") == "STOP" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 15*time.Second)
		defer cancel()
	}
	_, err := f.h.Run(ctx, f.newShellCommand("sleep 300 >/dev/null 2>&1 & echo $! >daemon"))
	f.requireNoError(err)
	_, err = f.h.Run(ctx, f.newShellCommand(longRunningScript))
	f.assertErrorIs("Run", err, context.DeadlineExceeded)
}
