// Package sshhost is a [host.Host] reached over SSH.
//
//	connect, err := sshhost.Login{}.Connector(ctx, "cp1")
//	node := sshhost.New(connect, sshhost.Options{Sudo: true})
//	defer node.Close()
//
// A [Connect] function handles authentication, host key verification and jump hosts. Get one from a [Login], which
// follows ~/.ssh/config, or from [Connector] with your own ssh.ClientConfig, or write your own.
// The Host connects on first use, and reconnects after the connection is lost.
//
// The machine needs a POSIX shell, coreutils and OpenSSH's sftp-server, and perl
// to reach Unix sockets under sudo. See docs/hosts.md.
package sshhost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"
	"golang.org/x/sync/singleflight"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/internal/errtype"
)

// Connect opens a new SSH connection, which the Host then owns. ctx bounds only the connection attempt.
type Connect func(ctx context.Context) (*ssh.Client, error)

// Connector returns a [Connect] that logs in at address, which has the form host:port. It opens the transport with dial,
// such as a jump host's DialContext, or with TCP if dial is nil.
func Connector(
	address string, config *ssh.ClientConfig, dial func(ctx context.Context, network, address string) (net.Conn, error),
) Connect {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	return func(ctx context.Context) (*ssh.Client, error) {
		if config == nil || config.HostKeyCallback == nil {
			return nil, upgrade.BadInput("Connector: config.HostKeyCallback is required")
		}
		conn, err := dial(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		checked := *config
		checked.HostKeyCallback = func(name string, remote net.Addr, key ssh.PublicKey) error {
			if err := config.HostKeyCallback(name, remote, key); err != nil {
				return newHostKeyError(fmt.Errorf("the server presented host key %s: %w", ssh.FingerprintSHA256(key), err))
			}
			return nil
		}
		client, channels, requests, err := ssh.NewClientConn(conn, address, &checked)
		if !stop() {
			return nil, &net.OpError{Op: "log in", Net: "ssh", Addr: conn.RemoteAddr(), Err: ctx.Err()}
		}
		if err != nil {
			return nil, fmt.Errorf("%s at %s: %w", config.User, address, err)
		}
		return ssh.NewClient(client, channels, requests), nil
	}
}

// Options are the options of [New].
type Options struct {
	// Sudo runs everything as root through passwordless sudo. It has no effect if the login user is root.
	Sudo bool
	// Timeout bounds a login. It is also how long the network may be unresponsive before the connection counts as lost
	// and the machine kills the running programs. The default is 15 seconds.
	Timeout time.Duration
}

// Host is a machine reached over SSH. Close it when done.
type Host struct {
	connect  Connect
	opts     Options
	lifetime context.Context
	cancel   context.CancelFunc

	connectGroup singleflight.Group
	mu           sync.Mutex
	current      *connection

	// loginMu is held during a login, and guards the fields below.
	loginMu sync.Mutex
	// rejection is returned in place of another login until rejectedAt + rejectionCooldown.
	rejection  error
	rejectedAt time.Time
}

// rejectionCooldown keeps a polling caller from triggering sshd's PerSourcePenalties, which would ban its address.
const rejectionCooldown = time.Minute

var errLoginTimeout = fmt.Errorf("the login did not complete within Options.Timeout: %w", context.DeadlineExceeded)

// hostContextKey gives the Connect of a [Login] the Host that calls it.
type hostContextKey struct{}

var _ host.Host = (*Host)(nil)

// New returns a Host that connects with connect on first use.
func New(connect Connect, opts Options) *Host { return newHost(context.Background(), connect, opts) }

func newHost(parent context.Context, connect Connect, opts Options) *Host {
	opts.Timeout = cmp.Or(opts.Timeout, 15*time.Second)
	lifetime, cancel := context.WithCancel(parent)
	return &Host{connect: connect, opts: opts, lifetime: lifetime, cancel: cancel}
}

// Close ends the connection, and with it all calls, open files and dialled connections.
func (h *Host) Close() error {
	if h != nil && h.cancel != nil {
		h.cancel()
	}
	return nil
}

// ensureConnection returns the current connection, connecting if there is none.
func (h *Host) ensureConnection(ctx context.Context) (*connection, error) {
	switch {
	case h == nil || h.connect == nil:
		return nil, upgrade.BadInput("sshhost.New: connect is required")
	case h.opts.Timeout < 0:
		return nil, upgrade.BadInput("Options.Timeout must not be negative, got %s", h.opts.Timeout)
	case h.lifetime.Err() != nil:
		return nil, upgrade.BadInput("sshhost.Host was used after Close")
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	if conn := h.liveConnection(); conn != nil {
		return conn, nil
	}
	// The login has its own timeout. If it used ctx, polls with short deadlines could never complete a slow login.
	select {
	case result := <-h.connectGroup.DoChan("", func() (any, error) { return h.reconnect() }):
		return result.Val.(*connection), result.Err
	case <-ctx.Done():
		return nil, upgrade.Errorf(upgrade.Transient, ReasonSSHUnreachable, "still connecting: %w", ctx.Err()).Unapplied()
	}
}

func (h *Host) liveConnection() *connection {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.current == nil || h.current.lifetime.Err() != nil {
		return nil
	}
	return h.current
}

func (h *Host) reconnect() (*connection, error) {
	if conn := h.liveConnection(); conn != nil {
		return conn, nil
	}
	h.loginMu.Lock()
	defer h.loginMu.Unlock()
	if h.rejection != nil && time.Since(h.rejectedAt) < rejectionCooldown {
		return nil, h.rejection
	}
	ctx, cancel := context.WithTimeoutCause(context.WithValue(h.lifetime, hostContextKey{}, h), h.opts.Timeout, errLoginTimeout)
	defer cancel()
	client, err := h.connect(ctx)
	if err != nil {
		classified := classifyConnectError(err)
		if isLoginRejection(err) || classified.Reason == ReasonSSHHostKey {
			h.rejection, h.rejectedAt = classified, time.Now()
		}
		return nil, classified
	}
	if client == nil {
		return nil, upgrade.BadInput("the Connect function returned a nil client without an error")
	}
	conn := newConnection(h.lifetime, client, h.connect, h.opts)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.current = conn
	return conn, nil
}

// isLoginRejection matches text, because package ssh has no error types for these cases.
// The last two come from ssh-agent and from OpenSSH's client in a ProxyCommand.
func isLoginRejection(err error) bool {
	for _, text := range []string{
		"ssh: unable to authenticate", "Too many authentication failures", "no common public key signature algorithm",
		"agent: failed to sign", "Permission denied (",
	} {
		if strings.Contains(err.Error(), text) {
			return true
		}
	}
	return false
}

// classifyConnectError keeps only the text of err. Otherwise errors.Is would mistake a missing key file or a refused SSH
// port for a missing file or a refused port on the machine.
func classifyConnectError(err error) *upgrade.Error {
	classified := &upgrade.Error{Class: upgrade.NeedsOperator, Reason: ReasonSSHUnreachable}
	negotiation, incompatible := errors.AsType[*ssh.AlgorithmNegotiationError](err)
	switch cause, isClassified := errors.AsType[*upgrade.Error](err); {
	case isClassified:
		classified = cause
	case errtype.Has[*knownhosts.KeyError](err), errtype.Has[*knownhosts.RevokedError](err),
		incompatible && negotiation.What == "host key":
		classified = newHostKeyError(err)
	case incompatible:
		classified.Hint = "enable a current algorithm in sshd_config"
	case isLoginRejection(err):
		classified.Hint = "check the user and the key; if ssh-agent has more than six keys, select one with IdentityFile or Login.Key"
	default:
		classified.Class, classified.Hint = upgrade.Transient, "check the address, and that sshd is running"
	}
	return &upgrade.Error{
		Class: classified.Class, Reason: classified.Reason, Hint: classified.Hint, Message: "connect: " + err.Error(), NotApplied: true,
	}
}

func newHostKeyError(cause error) *upgrade.Error {
	return &upgrade.Error{
		Class: upgrade.NeedsOperator, Reason: ReasonSSHHostKey, Cause: cause,
		Hint: "check that this is the right machine, then add or correct its key in known_hosts",
	}
}

// retryOnConnectionLoss runs call, which must be idempotent, and runs it once more if the connection was lost.
func retryOnConnectionLoss[T any](ctx context.Context, h *Host, call func(*connection) (T, error)) (result T, err error) {
	for range 2 {
		var conn *connection
		if conn, err = h.ensureConnection(ctx); err != nil {
			break
		}
		if result, err = call(conn); !errors.Is(err, ReasonSSHLinkLost) {
			break
		}
	}
	return result, err
}
