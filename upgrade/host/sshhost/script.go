package sshhost

import (
	"bufio"
	"context"
	"io"
	"strings"
	"sync"

	"golang.org/x/crypto/ssh"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/internal/errtype"
	"github.com/quorate-go/quorate/upgrade/host/internal/process"
)

const (
	// bootstrapCommand is the only command that the login shell and sudo see. It reads the script as one line from
	// standard input, so no argument or variable reaches sudo's command log.
	bootstrapCommand = `sh -c 'IFS= read -r script && eval "$script"'`
	// scriptPrelude completes PATH, since RHEL's sudo omits /usr/local, sets $quorate_nl for quote, and prints marker.
	scriptPrelude = `export PATH="$PATH:/usr/local/sbin:/usr/local/bin"; ` +
		`quorate_nl=$(printf '\n.'); quorate_nl=${quorate_nl%.}; echo ` + startMarker + `; `
	// startMarker separates the script's output from that of login scripts, and shows that sudo has succeeded.
	startMarker = "quorate-script-begins"
)

// quote returns text as one shell word without a newline, for a script that follows scriptPrelude.
func quote(text string) string {
	return "'" + strings.NewReplacer("'", `'\''`, "\n", `'"$quorate_nl"'`).Replace(text) + "'"
}

func rejectNUL(texts ...string) error {
	if strings.Contains(strings.Join(texts, ""), "\x00") {
		return upgrade.BadInput("a path, argument or environment variable must not contain a NUL byte")
	}
	return nil
}

// script is a shell script that runs on the machine.
type script struct {
	conn    *connection
	channel ssh.Channel
	stdout  *bufio.Reader
	// delimiter ends stdout and stderr before EOF, which a background child can delay indefinitely.
	delimiter string
	// stderr receives standard error, at first into stderrTail.
	stderr     process.SyncWriter
	stderrTail process.Tail
	stderrDone chan struct{}
	// exitCode receives the exit status, or -1 after a signal. It is closed with the channel.
	exitCode chan int
	// stdinMu orders the writes to standard input and its closing.
	stdinMu sync.Mutex
}

// startScript returns once a script of one line is running.
func (conn *connection) startScript(ctx context.Context, line string) (*script, error) {
	s, err := conn.openShell(ctx)
	if err != nil {
		return nil, err
	}
	return s, s.sendScript(ctx, line)
}

// startShell starts a shell that waits for its script. It does not use [ssh.Session], which reports
// the exit status only after EOF.
func (conn *connection) startShell(channel ssh.Channel, requests <-chan *ssh.Request) (*script, error) {
	s := &script{
		conn: conn, channel: channel, stdout: bufio.NewReader(channel), delimiter: process.NewDelimiter(),
		stderrDone: make(chan struct{}), exitCode: make(chan int, 1),
	}
	s.stderr.SetDestination(&s.stderrTail)
	go s.receiveExitCode(requests)
	go func() {
		defer close(s.stderrDone)
		_ = process.CopyUntil(&s.stderr, channel.Stderr(), s.delimiter) // A closed channel gives EOF.
	}()
	command := "exec " + bootstrapCommand
	if conn.usesSudo() {
		command = "exec sudo -n " + bootstrapCommand
	}
	accepted, err := channel.SendRequest("exec", true, ssh.Marshal(struct{ Command string }{command}))
	if err == nil && !accepted {
		err = conn.newUnusableError("the server rejected the exec request")
	}
	if err != nil {
		_ = channel.Close()
		return nil, err
	}
	return s, nil
}

// receiveExitCode handles the requests of RFC 4254, section 6.10. It closes standard input when the script exits.
func (s *script) receiveExitCode(requests <-chan *ssh.Request) {
	defer close(s.exitCode)
	exited := false
	for request := range requests {
		_ = request.Reply(false, nil)
		if exited || request.Type != "exit-status" && request.Type != "exit-signal" {
			continue
		}
		exited = true
		var status struct{ Code uint32 }
		if request.Type == "exit-status" && ssh.Unmarshal(request.Payload, &status) == nil {
			s.exitCode <- int(status.Code)
		} else {
			s.exitCode <- -1
		}
		go s.closeStdin()
	}
}

func (s *script) closeStdin() {
	s.stdinMu.Lock()
	defer s.stdinMu.Unlock()
	_ = s.channel.CloseWrite()
}

func (s *script) readLine(ctx context.Context) (string, error) {
	return callWithContext(ctx, s.conn, func() (string, error) { return s.stdout.ReadString('\n') })
}

// Read reads the script's standard output.
func (s *script) Read(p []byte) (int, error) { return s.stdout.Read(p) }

// Write writes to the script's standard input.
func (s *script) Write(p []byte) (int, error) {
	s.stdinMu.Lock()
	defer s.stdinMu.Unlock()
	return s.channel.Write(p)
}

// sendScript sends the script and waits for its marker. On an error the script is closed.
func (s *script) sendScript(ctx context.Context, line string) error {
	_, err := callWithContext(ctx, s.conn, func() (any, error) {
		_, _ = io.WriteString(s, scriptPrelude+line+"\n") // If the shell has exited, its output shows the cause.
		var loginOutput process.Tail
		for {
			text, err := s.stdout.ReadString('\n')
			if strings.HasSuffix(text, startMarker+"\n") {
				return nil, nil
			}
			if _, _ = io.WriteString(&loginOutput, text); err != nil {
				_, _ = io.WriteString(&s.stderrTail, loginOutput.String())
				return nil, err
			}
		}
	})
	if err != nil {
		defer s.Close()
		return s.diagnoseEarlyExit(ctx, "cannot start a shell")
	}
	return nil
}

// sendLine writes a line to standard input. If that fails, wait returns the cause.
func (s *script) sendLine(ctx context.Context, line string) bool {
	_, err := callWithContext(ctx, s.conn, func() (int, error) { return io.WriteString(s, line+"\n") })
	return err == nil
}

// diagnoseEarlyExit returns the error of a script that ended during its setup: message and its standard error.
func (s *script) diagnoseEarlyExit(ctx context.Context, message string) error {
	if err := s.wait(ctx, "sh", io.Discard); err != nil && !errtype.Has[*host.ExitError](err) {
		return err
	}
	return s.conn.newUnusableError("%s: %s", message, strings.TrimSpace(s.stderrTail.String()))
}

// wait copies the rest of standard output to stdout, and returns the exit status as the error of program.
// If ctx ends first, the copy continues until the script is closed.
func (s *script) wait(ctx context.Context, program string, stdout io.Writer) error {
	code, err := callWithContext(ctx, s.conn, func() (int, error) {
		err := process.CopyUntil(stdout, s.stdout, s.delimiter)
		<-s.stderrDone
		go s.closeStdin() // sudoHoldScript waits for this.
		code, exited := <-s.exitCode
		if !exited {
			return 0, io.ErrUnexpectedEOF
		}
		return code, err
	})
	switch {
	case err != nil && ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return s.conn.diagnoseClosedSession(ctx)
	case code != 0:
		return &host.ExitError{Path: program, Code: code, Stderr: s.stderrTail.String()}
	}
	return nil
}

// Close closes the channel in the background, because an unresponsive connection would block it.
func (s *script) Close() error {
	go s.channel.Close()
	return nil
}
