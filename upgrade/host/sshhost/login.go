package sshhost

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// confirmationTimeout is added to a login's timeout if it uses ssh-agent, which may wait for the user
// to touch a security key or confirm a prompt.
const confirmationTimeout = time.Minute

// Login logs in as the ssh command would: with the user's ssh_config, keys, certificates and
// known_hosts, which must list the machine. Its fields override the configuration, except
// for jump hosts. For a password or another check of host keys, use [Connector].
type Login struct {
	// User defaults to the configuration's, or else the local user's name.
	User string
	// Key is the path of the only key to offer. If it has a passphrase or is a public key, ssh-agent must hold it.
	// The default is the agent's keys and the configuration's IdentityFile, or else ~/.ssh/id_*.
	Key string
	// KnownHosts is the path of the only known_hosts file to use. The default is the user's and the system's.
	KnownHosts string
	// Config is the path of an ssh_config file, or "none". The default is ~/.ssh/config and the system's.
	// OpenSSH's ssh evaluates it; where that is not installed, the default is "none".
	Config string
	// Dial, if set, opens the TCP connection in place of ProxyJump or ProxyCommand. It can be another [Host.Dial].
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Connector evaluates the configuration, validates the files, and returns a [Connect] that logs in
// at address: a host or an alias, with an optional port. It does not connect yet. Each login
// reads the keys and known_hosts again, so it uses a renewed certificate.
func (l Login) Connector(ctx context.Context, address string) (Connect, error) {
	name, port, err := parseAddress(address)
	if err != nil {
		return nil, err
	}
	t, err := l.resolveTarget(ctx, destination{user: strings.TrimSpace(l.User), name: name, port: port}, 0)
	if err != nil {
		return nil, err
	}
	if l.Dial != nil {
		return t.newConnect(l.Dial), nil
	}
	return t.newConnect(t.dial), nil
}

// resolveTarget evaluates and validates the configuration of d and of its jump hosts.
func (l Login) resolveTarget(ctx context.Context, d destination, depth int) (*target, error) {
	t, err := evaluateConfig(ctx, l.Config, d)
	if err != nil {
		return nil, upgrade.BadInput("invalid ssh_config for host %s: %w", d.name, err)
	}
	if l.Key != "" {
		t.identityFiles, t.identitiesOnly = []string{l.Key}, true
	}
	if l.KnownHosts != "" {
		t.knownHostsFiles, t.knownHostsRequired = []string{l.KnownHosts}, true
	}
	if _, err := t.readKnownHosts(ctx); err != nil {
		return nil, upgrade.BadInput("known hosts: %w", err)
	}
	if err := t.validateIdentities(ctx); err != nil {
		return nil, upgrade.BadInput("SSH key for %s: %w", d.name, err)
	}
	if l.Dial != nil || t.proxyJump == "" {
		return t, nil
	}
	if depth == maxJumpHosts {
		return nil, upgrade.BadInput("ProxyJump of %s is a loop, or has more than %d hosts", d.name, maxJumpHosts)
	}
	jump, err := parseProxyJump(t.proxyJump)
	if err != nil {
		return nil, upgrade.BadInput("ProxyJump of %s: %w", d.name, err)
	}
	t.jump, err = Login{Config: l.Config}.resolveTarget(ctx, jump, depth+1)
	return t, err
}

// newConnect returns a Connect that reaches t through dial.
func (t *target) newConnect(dial func(ctx context.Context, network, address string) (net.Conn, error)) Connect {
	return func(ctx context.Context) (*ssh.Client, error) {
		config := ssh.ClientConfig{User: t.user}
		var err error
		if config.HostKeyCallback, config.HostKeyAlgorithms, err = t.loadHostKeys(ctx); err != nil {
			return nil, upgrade.Errorf(upgrade.NeedsOperator, ReasonSSHUnreachable, "known hosts: %w", err)
		}
		keys, err := t.loadKeys(ctx)
		if err != nil {
			return nil, err
		}
		defer keys.close()

		// Each hop has its own timeout, and the user has time to confirm the use of a key.
		ctx, resetTimeout, cancel := replaceHostTimeout(ctx, t.countHops())
		defer cancel()
		defer context.AfterFunc(ctx, keys.close)()
		config.Auth = []ssh.AuthMethod{ssh.PublicKeysCallback(func() ([]ssh.Signer, error) {
			if keys.agent != nil {
				resetTimeout(confirmationTimeout)
			}
			return keys.signers, nil
		})}
		address := net.JoinHostPort(t.hostName, t.port)
		client, err := Connector(address, &config, dial)(ctx)
		if err != nil && ctx.Err() != nil {
			return nil, fmt.Errorf("%s at %s: %w", t.user, address, context.Cause(ctx))
		}
		if err != nil && isLoginRejection(err) && len(keys.skipped) > 0 {
			err = fmt.Errorf("%w; %s", err, strings.Join(keys.skipped, "; "))
		}
		return client, err
	}
}

// replaceHostTimeout replaces the timeout of the calling [Host], if there is one, with hopCount times as much.
// reset restarts the timeout with the duration for one hop, plus extra.
func replaceHostTimeout(
	parent context.Context, hopCount int,
) (ctx context.Context, reset func(extra time.Duration), cancel func()) {
	h, ok := parent.Value(hostContextKey{}).(*Host)
	if !ok {
		return parent, func(time.Duration) {}, func() {}
	}
	ctx, cancelCause := context.WithCancelCause(context.WithoutCancel(parent))
	timer := time.AfterFunc(time.Duration(hopCount)*h.opts.Timeout, func() { cancelCause(errLoginTimeout) })
	stopHost := context.AfterFunc(h.lifetime, func() { cancelCause(nil) })
	stopParent := context.AfterFunc(parent, func() {
		if cause := context.Cause(parent); !errors.Is(cause, errLoginTimeout) {
			cancelCause(cause)
		}
	})
	return ctx, func(extra time.Duration) { timer.Reset(h.opts.Timeout + extra) }, func() {
		timer.Stop()
		stopHost()
		stopParent()
		cancelCause(nil)
	}
}

var hostNamePattern = regexp.MustCompile(`^\w[\w.+-]{0,252}$`)

// parseAddress returns an empty port if address has none. It never quotes address, which may contain a password.
func parseAddress(address string) (name, port string, err error) {
	address = textutil.Trim(address)
	name, port, err = net.SplitHostPort(address)
	hasPort := err == nil
	if !hasPort {
		name = strings.TrimSuffix(strings.TrimPrefix(address, "["), "]")
	}
	ip, err := netip.ParseAddr(name)
	isHost := hostNamePattern.MatchString(name) || err == nil && (ip.Zone() == "" || hostNamePattern.MatchString(ip.Zone()))
	switch number, err := strconv.ParseUint(port, 10, 16); {
	case isHost && !hasPort:
		return name, "", nil
	case isHost && err == nil && number > 0:
		return name, strconv.FormatUint(number, 10), nil
	}
	return "", "", upgrade.BadInput("the SSH address must have the form HOST or HOST:PORT, without a user or a scheme")
}
