package sshhost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/quorate-go/quorate/upgrade/host/internal/process"
)

const maxJumpHosts = 8

// parseProxyJump returns the last host of a ProxyJump list, with the hosts before it as its own list.
func parseProxyJump(list string) (d destination, err error) {
	if earlier, last, ok := strings.CutLast(list, ","); ok {
		d.proxyJump, list = earlier, last
	}
	list = strings.TrimPrefix(list, "ssh://")
	if user, address, ok := strings.CutLast(list, "@"); ok {
		d.user, list = user, address
	}
	d.name, d.port, err = parseAddress(list)
	return d, err
}

func (t *target) countHops() int {
	if t.jump == nil {
		return 1
	}
	return 1 + t.jump.countHops()
}

// dial opens the transport of an SSH connection to t.
func (t *target) dial(ctx context.Context, network, address string) (net.Conn, error) {
	switch {
	case t.jump != nil:
		return dialThroughJumpHost(ctx, t.jump, address)
	case t.proxyCommand != "":
		return startProxyCommand(t.proxyCommand, remoteAddr{network, address})
	}
	return new(net.Dialer).DialContext(ctx, network, address)
}

// jumpHosts lets all machines behind a jump host share one login, by [target.formatKey]. A login for each
// would exceed sshd's MaxStartups, and repeat a rejected one. A connection is closed with its last user.
var jumpHosts = struct {
	sync.Mutex
	byKey map[string]*jumpHost
}{byKey: map[string]*jumpHost{}}

type jumpHost struct {
	*Host
	userCount int
}

// formatKey returns a string that is equal for equal configurations.
func (t *target) formatKey() string {
	if t == nil {
		return ""
	}
	own := *t
	own.jump = nil
	return fmt.Sprintf("%#v", own) + t.jump.formatKey()
}

func dialThroughJumpHost(ctx context.Context, t *target, address string) (net.Conn, error) {
	var opts Options
	if h, ok := ctx.Value(hostContextKey{}).(*Host); ok {
		opts.Timeout = h.opts.Timeout
	}
	key := t.formatKey() + opts.Timeout.String()
	jumpHosts.Lock()
	jump := jumpHosts.byKey[key]
	if jump == nil {
		jump = &jumpHost{Host: New(t.newConnect(t.dial), opts)}
		jumpHosts.byKey[key] = jump
	}
	jump.userCount++
	jumpHosts.Unlock()

	conn, err := jump.Dial(ctx, "tcp", address)
	if err != nil {
		go func() {
			jump.loginMu.Lock() // A login that ctx has abandoned continues, and is closed once it has succeeded.
			defer jump.loginMu.Unlock()
			jump.release()
		}()
		return nil, fmt.Errorf("jump host %s: %w", t.hostName, err)
	}
	return &releasingConn{conn, sync.OnceFunc(jump.release)}, nil
}

func (j *jumpHost) release() {
	jumpHosts.Lock()
	defer jumpHosts.Unlock()
	j.userCount--
	if conn := j.liveConnection(); conn != nil && j.userCount == 0 {
		conn.disconnect()
	}
}

// releasingConn calls release when it is closed.
type releasingConn struct {
	net.Conn
	release func()
}

func (c *releasingConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}

// startProxyCommand returns a connection whose reads fail with the command's error once it exits.
// Closing it kills the command.
func startProxyCommand(command string, address net.Addr) (net.Conn, error) {
	// A file is passed to the command directly, so that its exit does not wait for a copy.
	stdinReader, stdin, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	stdout, stdoutWriter := io.Pipe()
	ctx, cancel := context.WithCancel(context.Background())
	cmd := process.Command(ctx, "sh", "-c", "exec "+command)
	cmd.Stdin = stdinReader
	go func() {
		var stderr process.Tail
		err := process.Run(cmd, stdoutWriter, &stderr)
		_ = stdinReader.Close()
		stdoutWriter.CloseWithError(fmt.Errorf("ProxyCommand exited: %w: %s",
			cmp.Or(err, io.EOF), strings.TrimSpace(stderr.String())))
	}()
	return &proxyConn{stdin: stdin, stdout: stdout, kill: cancel, address: address}, nil
}

// proxyConn is the standard input and output of a ProxyCommand. It has no deadlines, which package ssh does not use.
type proxyConn struct {
	stdin   *os.File
	stdout  *io.PipeReader
	kill    func()
	address net.Addr
}

func (c *proxyConn) Read(p []byte) (int, error) { return c.stdout.Read(p) }

// Write discards the data if the command has exited, so that the next Read reports why.
func (c *proxyConn) Write(p []byte) (int, error) {
	_, _ = c.stdin.Write(p)
	return len(p), nil
}

func (c *proxyConn) Close() error {
	c.kill()
	return errors.Join(c.stdin.Close(), c.stdout.Close())
}

func (c *proxyConn) LocalAddr() net.Addr            { return new(net.TCPAddr) }
func (c *proxyConn) RemoteAddr() net.Addr           { return c.address }
func (*proxyConn) SetDeadline(time.Time) error      { return os.ErrNoDeadline }
func (*proxyConn) SetReadDeadline(time.Time) error  { return os.ErrNoDeadline }
func (*proxyConn) SetWriteDeadline(time.Time) error { return os.ErrNoDeadline }
