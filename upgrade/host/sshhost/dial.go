package sshhost

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/crypto/ssh"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host/internal/errtype"
)

// relayProgram is a Perl program that connects its standard input and output to a Unix socket. It is needed because
// sshd's own forwarding connects as the login user. Its first line of output is empty, or the text of the error.
//
// The rest of its output has HTTP's chunked encoding, so that the client sees the end of the data while the program is
// still running. The program exits only after the client has closed standard input, for the reason given at sudoHoldScript.
const relayProgram = `use Socket; socket(S, AF_UNIX, SOCK_STREAM, 0) or die $!; ` +
	`unless (connect(S, pack_sockaddr_un($ARGV[0]))) { print "$!\n"; exit 1 } syswrite STDOUT, "\n"; ` +
	`($in, $out) = ($child = fork // die $!) ? (*S, *STDOUT) : (*STDIN, *S); ` +
	`COPY: { $n = sysread $in, $buffer = "", 32768; $buffer = sprintf "%x\r\n%s\r\n", $n, $buffer if $child; ` +
	`while (length $buffer) { substr $buffer, 0, (syswrite($out, $buffer) // last COPY), "" } redo if $n } ` +
	`shutdown S, 2; 1 while $child && sysread STDIN, $buffer, 32768`

// Dial implements [host.Host]. TCP needs the server's AllowTcpForwarding.
func (h *Host) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if err := rejectNUL(address); err != nil {
		return nil, err
	}
	if !slices.Contains([]string{"tcp", "tcp4", "tcp6", "unix"}, network) {
		return nil, upgrade.BadInput("Dial: network must be tcp, tcp4, tcp6 or unix, got %q", network)
	}
	addr := remoteAddr{network, address}
	channel, err := retryOnConnectionLoss(ctx, h, func(conn *connection) (io.ReadWriteCloser, error) {
		if network != "unix" {
			return conn.dialForwarded(ctx, addr)
		}
		if !conn.usesSudo() {
			// Forwarding is faster, but its errors have no cause, so a failure is repeated through the relay.
			if channel, err := conn.dialForwarded(ctx, addr); err == nil {
				return channel, nil
			}
		}
		return conn.dialRelayed(ctx, address)
	})
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: addr, Err: err}
	}
	return newDeadlineConn(channel, addr), nil
}

func (conn *connection) dialForwarded(ctx context.Context, addr remoteAddr) (io.ReadWriteCloser, error) {
	channel, err := callWithContext(ctx, conn, func() (net.Conn, error) { return conn.client.Dial(addr.network, addr.address) })
	openErr, rejected := errors.AsType[*ssh.OpenChannelError](err)
	switch {
	case err == nil:
		return channel, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case rejected && openErr.Reason == ssh.Prohibited:
		return nil, conn.newUnusableError("sshd prohibits forwarding to %s", addr.address).
			WithHint("check AllowTcpForwarding, DisableForwarding and PermitOpen in sshd_config, and the key's restrictions")
	case rejected:
		return nil, parseDialError(openErr.Message, err)
	case errtype.Has[*net.AddrError](err), errtype.Has[*strconv.NumError](err):
		return nil, upgrade.BadInput("Dial: address must have the form host:port, got %q", addr.address)
	default:
		return nil, conn.newLostError()
	}
}

func (conn *connection) dialRelayed(ctx context.Context, socket string) (io.ReadWriteCloser, error) {
	s, err := conn.startScript(ctx, "LC_ALL=C exec perl -e "+quote(relayProgram)+" -- "+quote(socket))
	if err != nil {
		return nil, err
	}
	firstLine, err := s.readLine(ctx)
	if firstLine == "\n" {
		return relayChannel{httputil.NewChunkedReader(s.stdout), s}, nil
	}
	defer s.Close()
	if err != nil {
		return nil, s.diagnoseEarlyExit(ctx, "cannot run perl, which relays Unix sockets")
	}
	firstLine = strings.TrimSpace(firstLine)
	return nil, parseDialError(firstLine, errors.New(firstLine))
}

// relayChannel is a connection through relayProgram.
type relayChannel struct {
	io.Reader
	io.WriteCloser
}

// parseDialError converts the machine's error text into the error that a local dial would return, or else fallback.
func parseDialError(text string, fallback error) error {
	switch text {
	case "Connection refused":
		return syscall.ECONNREFUSED
	case "No such file or directory":
		return fs.ErrNotExist
	}
	return fallback
}

// newDeadlineConn wraps channel in a [net.Pipe], because an SSH channel does not support deadlines.
func newDeadlineConn(channel io.ReadWriteCloser, addr net.Addr) net.Conn {
	callerEnd, channelEnd := net.Pipe()
	go func() {
		_, _ = io.Copy(channel, channelEnd)
		_ = channel.Close()
	}()
	go func() {
		_, _ = io.Copy(channelEnd, channel)
		_ = channelEnd.Close()
	}()
	return pipeConn{callerEnd, addr}
}

type pipeConn struct {
	net.Conn
	remoteAddr net.Addr
}

func (p pipeConn) RemoteAddr() net.Addr { return p.remoteAddr }

type remoteAddr struct{ network, address string }

func (a remoteAddr) Network() string { return a.network }
func (a remoteAddr) String() string  { return a.address }
