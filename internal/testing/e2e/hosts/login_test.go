package hosts_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

// TestLogin uses OpenSSH's own ssh-agent, ssh-keygen and ssh-keyscan.
func TestLogin(t *testing.T) {
	c, n := startBareNode(t)
	access, dir := n.SSH(t), t.TempDir()
	logIn := func(l sshhost.Login) error {
		connect, err := l.Connector(t.Context(), n.IP)
		if err != nil {
			return err
		}
		h := sshhost.New(connect, sshhost.Options{})
		defer h.Close()
		_, err = h.Run(t.Context(), host.Command{Path: "true"})
		return err
	}
	login := sshhost.Login{Config: "none", User: "root", Key: access.KeyFile, KnownHosts: access.KnownHostsFile, Dial: c.Dial}

	t.Run("through a jump host", func(t *testing.T) {
		jumpLogin := login
		jumpLogin.Dial = n.SSHHost(t, lab.SudoUser).Dial
		assertErrorIs(t, "Run", logIn(jumpLogin), nil)
	})

	t.Run("with an agent", func(t *testing.T) {
		keyless, socket := login, filepath.Join(dir, "agent")
		keyless.Key = ""
		t.Setenv("SSH_AUTH_SOCK", socket)
		t.Setenv("HOME", t.TempDir())
		checkErrorContains := func(expected string) error {
			if err := logIn(keyless); !errors.Is(err, sshhost.ReasonSSHUnreachable) || !strings.Contains(err.Error(), expected) {
				return errors.Join(errors.New("expected an error that contains "+expected), err)
			}
			return nil
		}
		assertErrorIs(t, "no agent", checkErrorContains("ssh-agent: dial"), nil)
		agent := exec.CommandContext(t.Context(), "ssh-agent", "-D", "-a", socket)
		if err := agent.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = agent.Wait() })
		lab.WaitUntil(t, "an empty agent", func(context.Context) error { return checkErrorContains("holds no key") })
		runKeyScript := func(script string) {
			if out, err := exec.CommandContext(t.Context(), "sh", "-ec", script, filepath.Join(dir, "other"),
				access.KeyFile).CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, out)
			}
		}
		runKeyScript(`ssh-keygen -q -t ed25519 -N '' -f "$0"; ssh-add "$0"`)
		assertErrorIs(t, "an unauthorized key", checkErrorContains("root at "+access.Address), nil)
		runKeyScript(`ssh-add "$1"`)
		assertErrorIs(t, "an authorized key after an unauthorized one", logIn(keyless), nil)
	})

	t.Run("with each type of host key", func(t *testing.T) {
		n.Run(t, "sh", "-ec", `cd /etc/ssh
			for kind in rsa ecdsa; do ssh-keygen -q -t $kind -N '' -f lab_$kind; echo HostKey $PWD/lab_$kind >>sshd_config; done
			for name in ca other; do ssh-keygen -q -t ed25519 -N '' -f lab_$name; done
			ssh-keygen -q -s lab_ca -h -I cp1 -n "$0" lab_ecdsa.pub; echo HostCertificate $PWD/lab_ecdsa-cert.pub >>sshd_config`, n.IP)
		n.Restart(t, "sshd")
		lab.WaitUntil(t, "sshd", func(context.Context) error { return logIn(login) })
		public := func(name string) string { return n.ReadFile(t, "/etc/ssh/lab_"+name+".pub") }
		for name, tc := range map[string]struct {
			known    string
			expected error
		}{
			"RSA":                        {n.IP + " " + public("rsa"), nil},
			"hashed, with CRLF":          {strings.ReplaceAll(n.Run(t, "ssh-keyscan", "-HT120", "-t", "ecdsa", n.IP), "\n", "\r\n"), nil},
			"an authority":               {"@cert-authority " + n.IP + " " + public("ca"), nil},
			"beside the wrong authority": {"@cert-authority " + n.IP + " " + public("other") + n.IP + " " + public("rsa"), nil},
			"the wrong authority":        {"@cert-authority " + n.IP + " " + public("other"), sshhost.ReasonSSHHostKey},
			"a changed key":              {n.IP + " " + public("other"), sshhost.ReasonSSHHostKey},
			"a revoked key":              {n.IP + " " + public("rsa") + "@revoked * " + public("rsa"), sshhost.ReasonSSHHostKey},
			"an empty file":              {"", sshhost.ReasonSSHHostKey},
		} {
			l := login
			l.KnownHosts = filepath.Join(dir, "known_hosts")
			if err := os.WriteFile(l.KnownHosts, []byte(tc.known), 0o600); err != nil {
				t.Fatal(err)
			}
			assertErrorIs(t, name, logIn(l), tc.expected)
		}
	})
}
