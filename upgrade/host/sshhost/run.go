package sshhost

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"regexp"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/internal/process"
)

const (
	// notFoundLine is the script's first line of output if the program does not exist. Otherwise that line is empty.
	notFoundLine = "not-found\n"
	// cancelGracePeriod is how long a cancelled call waits for its remote processes to exit.
	cancelGracePeriod = 5 * time.Second
)

// sudoHoldScript runs the second part of [buildRunScript] in a subshell, and exits only after the client has received both
// delimiters and closed standard input. When sudo logs I/O, it discards the output that it has not yet passed on at the
// exit of its child, and still returns the child's status.
//
// The process group's leader is sudo, the shell's parent. A shell reports a signal as a status above 128, so such a
// status becomes a signal again. The shell's own message about that signal is discarded.
const sudoHoldScript = `quorate_leaders="$$ $PPID"; ` +
	`{ ( exec 2>&4 4>&-; quorate_pid=$(PATH=$quorate_path; exec sh -c 'echo $PPID'); %s ); quorate_status=$?; } 4>&2 2>/dev/null; ` +
	`printf %%s "$quorate_delimiter"; printf %%s "$quorate_delimiter" >&2; while read -r quorate_next; do :; done; ` +
	`[ $quorate_status -le 128 ] || [ $quorate_status -gt 192 ] || kill -KILL $$; exit $quorate_status`

var assignmentPattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*=`)

// Run implements [host.Host]. It never starts the program twice.
//
// The machine kills the program's process group when ctx ends, when the connection closes, and when it has received no
// heartbeat for [Options.Timeout]. After a lost connection, Run waits for up to that timeout before it returns
// [ReasonSSHLinkLost], so that a retry cannot overlap the first attempt.
func (h *Host) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	setup, start, err := buildRunScript(cmd)
	if err != nil {
		return nil, err
	}
	s, err := retryOnConnectionLoss(ctx, h, func(conn *connection) (*script, error) { return conn.openShell(ctx) })
	if err != nil {
		return nil, fmt.Errorf("%s: %w", cmd.Path, err)
	}
	defer s.Close()
	if s.conn.usesSudo() {
		start = fmt.Sprintf(sudoHoldScript, start)
	} else {
		start = `quorate_leaders=$$ quorate_pid=$$; ` + start
	}
	if err := s.sendScript(ctx, "quorate_delimiter="+quote(s.delimiter)+"; "+setup+start); err != nil {
		return nil, fmt.Errorf("%s: %w", cmd.Path, err)
	}
	switch firstLine, err := s.readLine(ctx); {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", cmd.Path, s.diagnoseEarlyExit(ctx, "the shell exited before the program started"))
	case firstLine == notFoundLine && strings.Contains(cmd.Path, "/"):
		return nil, &fs.PathError{Op: "exec", Path: cmd.Path, Err: fs.ErrNotExist}
	case firstLine == notFoundLine:
		return nil, &exec.Error{Name: cmd.Path, Err: exec.ErrNotFound}
	}
	return h.runProgram(ctx, s, cmd)
}

// runProgram lets s, a script of [buildRunScript], start its program, and waits for the result.
func (h *Host) runProgram(ctx context.Context, s *script, cmd host.Command) ([]byte, error) {
	var stdout bytes.Buffer
	var output process.SyncWriter
	output.SetDestination(&stdout)
	if cmd.Output != nil {
		output.SetDestination(cmd.Output)
		s.stderr.SetDestination(&output)
	}
	// graceCtx outlasts ctx, so that a cancelled call returns only after the program is killed.
	graceCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		time.AfterFunc(cancelGracePeriod, cancel)
		s.closeStdin()
	})()
	heartbeatCtx, stopHeartbeats := context.WithCancel(ctx)
	defer stopHeartbeats()
	heartbeats := startHeartbeats(heartbeatCtx, s)

	err := s.wait(graceCtx, cmd.Path, &output)
	output.SetDestination(nil)
	exit, exited := errors.AsType[*host.ExitError](err)
	deadline, hasDeadline := ctx.Deadline()
	switch {
	case err != nil && ctx.Err() != nil:
		err = fmt.Errorf("%s: %w", cmd.Path, ctx.Err())
	case exited && exit.Code < 0 && hasDeadline && !time.Now().Before(deadline): // The watchdog was faster than ctx's timer.
		err = fmt.Errorf("%s: %w", cmd.Path, context.DeadlineExceeded)
	case exited && exit.Code < 0 && heartbeats.mayHaveTimedOut():
		err = upgrade.Errorf(upgrade.Transient, ReasonSSHLinkLost, "%s was killed, because no heartbeat reached %s within %s",
			cmd.Path, s.conn.client.RemoteAddr(), s.conn.opts.Timeout)
	case exited && cmd.Output != nil:
		exit.Stderr = "" // It contains only the output of the login.
	case err != nil && !exited: // The session was lost, and the program may still be running.
		stopHeartbeats()
		heartbeats.waitForExpiry(ctx, h.lifetime.Done())
		err = fmt.Errorf("%s: %w", cmd.Path, err)
	}
	return stdout.Bytes(), err
}

// buildRunScript returns a script in two parts. setup reports whether the program exists, and waits for the first
// heartbeat. start runs watchdogScript in the background, and then executes the program in place of the shell.
func buildRunScript(cmd host.Command) (setup, start string, err error) {
	if cmd.Path == "" || cmd.Path[0] == '-' {
		return "", "", upgrade.BadInput("Command.Path must not be empty or begin with a dash, got %q", cmd.Path)
	}
	var line strings.Builder
	line.WriteString(`command -v timeout >/dev/null || { echo "timeout: not found" >&2; exit 127; }; quorate_path=$PATH; `)
	for index, pair := range cmd.Env {
		if !assignmentPattern.MatchString(pair) {
			return "", "", upgrade.BadInput("Command.Env[%d] must have the form NAME=value", index) // The value may be secret.
		}
		fmt.Fprintf(&line, "export %s; ", quote(pair))
	}
	fmt.Fprintf(&line, `command -v %s >/dev/null || { printf %s; exit; }; echo; `, quote(cmd.Path), quote(notFoundLine))
	line.WriteString(`read -r quorate_timeout || exit 1; `)
	setup = line.String()
	line.Reset()
	line.WriteString(`exec 3<&0 </dev/null; ( { ` + watchdogScript + `; } & ); exec 3<&- ` + quote(cmd.Path))
	for _, arg := range cmd.Args {
		line.WriteString(" " + quote(arg))
	}
	return setup, line.String(), rejectNUL(setup, line.String())
}
