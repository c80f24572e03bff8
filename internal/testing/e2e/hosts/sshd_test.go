package hosts_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

// sshHome is a temporary HOME with an SSH configuration, so that no test reads this machine's own.
type sshHome struct {
	*testing.T
	directory string
}

// newSSHHome has the client key id_ed25519, which every server authorizes, and the host key host_key.
func newSSHHome(t *testing.T) sshHome {
	home := sshHome{t, filepath.Join(t.TempDir(), "home directory")}
	testutil.NoError(t, os.MkdirAll(home.path(""), 0o700))
	t.Setenv("HOME", home.directory)
	t.Setenv("SSH_AUTH_SOCK", "")
	home.runScript(`generate id_ed25519 host_key; cp id_ed25519.pub authorized_keys; echo "127.0.0.1 $(cat host_key.pub)" >known_hosts`)
	home.writeConfig("")
	return home
}

func (h sshHome) path(name string) string { return filepath.Join(h.directory, ".ssh", name) }

// runScript runs a shell script in ~/.ssh. Its function generate makes key pairs.
func (h sshHome) runScript(script string) {
	h.Helper()
	const prelude = `generate() { for name; do ssh-keygen -q -t ed25519 -N '' -f "$name"; done; }; `
	cmd := exec.CommandContext(h.Context(), "sh", "-ec", prelude+script)
	cmd.Dir = h.path("")
	if output, err := cmd.CombinedOutput(); err != nil {
		h.Fatalf("%s: %v: %s", script, err, output)
	}
}

func (h sshHome) writeConfig(format string, args ...any) {
	h.Helper()
	text := "GlobalKnownHostsFile ~/.ssh/global_known_hosts\n" + fmt.Sprintf(format, args...) + "\n"
	testutil.NoError(h.T, os.WriteFile(h.path("config"), []byte(text), 0o600))
}

func (h sshHome) startAgent() {
	h.Helper()
	directory, err := os.MkdirTemp("", "agent") // The test's own directory is too long for a socket.
	testutil.NoError(h.T, err)
	socket := filepath.Join(directory, "socket")
	h.Setenv("SSH_AUTH_SOCK", socket)
	agent := exec.CommandContext(h.Context(), "ssh-agent", "-D", "-a", socket)
	testutil.NoError(h.T, agent.Start())
	h.Cleanup(func() { _, _ = agent.Wait(), os.RemoveAll(directory) })
	lab.WaitUntil(h.T, "ssh-agent", func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// sshServer runs OpenSSH's sshd in inetd mode for each connection to a loopback port.
type sshServer struct {
	address, port         string
	totalCount, openCount atomic.Int32
}

// startServer puts options before the default configuration, which they override. "~/" stands for ~/.ssh/.
func (h sshHome) startServer(options ...string) *sshServer {
	h.Helper()
	testutil.NoError(h.T, os.MkdirAll("/run/sshd", 0o755))
	config := filepath.Join(h.TempDir(), "sshd_config")
	text := strings.Join(append(options, `HostKey "~/host_key"`, `AuthorizedKeysFile "~/authorized_keys"`, `SetEnv "HOME=~/"`,
		"PasswordAuthentication no", "KbdInteractiveAuthentication no", "StrictModes no", "PermitUserRC no", "UsePAM yes", ""), "\n")
	testutil.NoError(h.T, os.WriteFile(config, []byte(strings.ReplaceAll(text, "~/", h.path("")+"/")), 0o600))
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	testutil.NoError(h.T, err)
	server := &sshServer{address: listener.Addr().String()}
	_, server.port, _ = net.SplitHostPort(server.address)
	var running sync.WaitGroup
	running.Go(func() {
		for conn, err := listener.AcceptTCP(); err == nil; conn, err = listener.AcceptTCP() {
			server.totalCount.Add(1)
			server.openCount.Add(1)
			running.Go(func() {
				defer server.openCount.Add(-1)
				defer conn.Close()
				socket, err := conn.File()
				if err != nil {
					h.Error(err)
					return
				}
				defer socket.Close()
				sshd := exec.CommandContext(h.Context(), "/usr/sbin/sshd", "-i", "-f", config, "-E", config+".log")
				sshd.Stdin, sshd.Stdout = socket, socket
				_ = sshd.Run() // It fails after a rejected login.
			})
		}
	})
	h.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
		if log, _ := os.ReadFile(config + ".log"); h.Failed() {
			h.Logf("sshd on port %s:\n%s", server.port, log)
		}
	})
	return server
}

// newHost has a timeout that a loaded machine does not reach.
func (h sshHome) newHost(login sshhost.Login, address string) *sshhost.Host {
	h.Helper()
	connect, err := login.Connector(h.Context(), address)
	testutil.NoError(h.T, err)
	node := sshhost.New(connect, sshhost.Options{Timeout: 2 * time.Minute})
	h.Cleanup(func() { _ = node.Close() })
	return node
}

// logIn runs one program over a new connection.
func (h sshHome) logIn(login sshhost.Login, address string) error {
	h.Helper()
	node := h.newHost(login, address)
	defer node.Close()
	_, err := node.Run(h.Context(), host.Command{Path: "true"})
	return err
}
