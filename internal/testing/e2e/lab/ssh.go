package lab

import (
	"context"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

// SudoUser can log in on every node, and use sudo without a password. So can root.
const SudoUser = "installer"

const sshdConfig = `HostKey /etc/ssh/lab_host_key
AuthorizedKeysFile /etc/ssh/lab_authorized_keys
PasswordAuthentication no
KbdInteractiveAuthentication no
StrictModes no
`

// accountsScript gives root a home without this machine's start-up files, and adds the user in $0.
const accountsScript = `sed -i '/^root:/c root:x:0:0::/var/root:/bin/bash' /etc/passwd
id "$0" || useradd --no-log-init --home-dir /var/tmp --shell /bin/bash "$0"
printf 'root:*\n%s:*\n' "$0" | chpasswd --encrypted
echo "$0 ALL=(ALL) NOPASSWD: ALL" >/etc/sudoers.d/lab
chmod 644 /etc/ssh/lab_authorized_keys`

// SSH holds the parameters to log in on a node, as root or as [SudoUser].
type SSH struct {
	// Address is a host and port on the lab's network.
	Address string
	// KeyFile is the private key, and KnownHostsFile has every node's host key. All nodes share these two.
	KeyFile, KnownHostsFile string
}

// deriveKey derives a machine's or the client's key from the cluster's secret.
func (c *Cluster) deriveKey(owner string) (public ssh.PublicKey, private []byte, err error) {
	seed := sha256.Sum256([]byte(c.bootstrapToken + owner))
	key := ed25519.NewKeyFromSeed(seed[:])
	block, err := ssh.MarshalPrivateKey(key, "")
	if err != nil {
		return nil, nil, err
	}
	public, err = ssh.NewPublicKey(key.Public())
	return public, pem.EncodeToMemory(block), err
}

// SSH starts the service "sshd" on the node, if this is the first call, and returns the login parameters.
func (n *Node) SSH(tb testing.TB) SSH {
	tb.Helper()
	dir := n.cluster.workspace.dir
	access := SSH{n.IP + ":22", filepath.Join(dir, "id_ed25519"), filepath.Join(dir, "known_hosts")}
	n.sshd.Do(func() {
		mustRunWithTimeout(tb, func(ctx context.Context) error { return n.startSSH(ctx, access) })
	})
	return access
}

func (n *Node) startSSH(ctx context.Context, access SSH) error {
	clientPublic, clientPrivate, clientErr := n.cluster.deriveKey("client")
	hostPublic, hostPrivate, hostErr := n.cluster.deriveKey(n.Name)
	if err := errors.Join(clientErr, hostErr); err != nil {
		return err
	}
	if err := errors.Join(
		n.cluster.addKnownHost(access, clientPrivate, knownhosts.Line([]string{n.IP, n.Name}, hostPublic)),
		n.writeFile(ctx, "/etc/ssh/lab_host_key", string(hostPrivate)),
		n.writeFile(ctx, "/etc/ssh/lab_authorized_keys", string(ssh.MarshalAuthorizedKey(clientPublic))),
		n.writeFile(ctx, "/etc/ssh/sshd_config", sshdConfig),
		runCommand(n.Command(ctx, "sh", "-ec", accountsScript, SudoUser)),
		n.addService(ctx, "sshd", "mkdir -p /run/sshd && exec /usr/sbin/sshd -D -e"),
	); err != nil {
		return err
	}
	return pollUntil(ctx, "sshd on "+n.Name, func(ctx context.Context) error {
		conn, err := n.Host().Dial(ctx, "tcp", access.Address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// addKnownHost adds a line to known_hosts, and writes the client's key along with the first.
func (c *Cluster) addKnownHost(access SSH, key []byte, line string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	known, err := os.OpenFile(access.KnownHostsFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = known.WriteString(line + "\n")
	if _, statErr := os.Stat(access.KeyFile); statErr != nil {
		err = errors.Join(err, os.WriteFile(access.KeyFile, key, 0o600))
	}
	return errors.Join(err, known.Close())
}

// SSHConnect returns a connector that logs in on the node and verifies its host key.
func (n *Node) SSHConnect(tb testing.TB, user string) sshhost.Connect {
	tb.Helper()
	access := n.SSH(tb)
	key, err := os.ReadFile(access.KeyFile)
	testutil.NoError(tb, err)
	signer, err := ssh.ParsePrivateKey(key)
	testutil.NoError(tb, err)
	known, err := knownhosts.New(access.KnownHostsFile)
	testutil.NoError(tb, err)
	config := &ssh.ClientConfig{User: user, Auth: []ssh.AuthMethod{ssh.PublicKeys(signer)}, HostKeyCallback: known}
	return sshhost.Connector(access.Address, config, n.cluster.Dial)
}

// SSHHost returns the node over SSH, as root or as [SudoUser] with sudo. It is closed when the test ends.
func (n *Node) SSHHost(tb testing.TB, user string) *sshhost.Host {
	tb.Helper()
	h := sshhost.New(n.SSHConnect(tb, user), sshhost.Options{Sudo: user != "root"})
	tb.Cleanup(func() { _ = h.Close() })
	return h
}

// DisconnectSSH terminates every SSH connection to the node, by killing the processes that
// the node's sshd has forked for them. New connections are still accepted.
func (n *Node) DisconnectSSH(tb testing.TB) {
	tb.Helper()
	n.Run(tb, "sh", "-c", `forks() { for pid in $(pgrep -P $1 -x sshd); do echo $pid; forks $pid; done; }
		kill -KILL $(forks $(cat /run/sshd.pid)); true`)
}
