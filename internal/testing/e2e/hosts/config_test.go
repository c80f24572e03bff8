package hosts_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

// assertNeedsOperator checks the class, the reason and a part of the text.
func assertNeedsOperator(t *testing.T, err error, reason upgrade.Reason, text string) {
	t.Helper()
	if upgrade.ClassOf(err) != upgrade.NeedsOperator || !errors.Is(err, reason) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v of class %s, expected NeedsOperator, %s and %q", err, upgrade.ClassOf(err), reason, text)
	}
}

func TestLogin_ResolvesAliases(t *testing.T) {
	home := newSSHHome(t)
	server := home.startServer()
	home.runScript(`mv id_ed25519 root@Node1; echo "pinned $(cat host_key.pub)" >"other hosts"; rm known_hosts
		printf 'Match originalhost Node1\n  IdentityFile ~/.ssh/%%r@%%n\n' >included`)
	home.writeConfig(`Include "%s"
Host Node1
  HostName 127.0.0.1
  Port %s
  HostKeyAlias pinned
  UserKnownHostsFile /dev/null "%s"`, home.path("included"), server.port, home.path("other hosts"))
	testutil.NoError(t, home.logIn(sshhost.Login{}, "Node1"))

	other := home.startServer()
	testutil.NoError(t, home.logIn(sshhost.Login{}, "Node1:"+other.port))
	if server.totalCount.Load() != 1 || other.totalCount.Load() != 1 {
		t.Error("the address's port did not override the configuration's")
	}

	home.writeConfig("User nobody")
	home.runScript(`mv root@Node1 id_ed25519; echo "127.0.0.1 $(cat host_key.pub)" >global_known_hosts`)
	assertNeedsOperator(t, home.logIn(sshhost.Login{}, home.startServer("AllowUsers root").address),
		sshhost.ReasonSSHUnreachable, "nobody at")
	testutil.NoError(t, home.logIn(sshhost.Login{User: "root"}, server.address))
}

func TestLogin_RejectsUnusableConfig(t *testing.T) {
	home := newSSHHome(t)
	for config, expected := range map[string]string{
		"Prot 22":                 "Bad configuration option: prot",
		"RevokedHostKeys revoked": "RevokedHostKeys",
		"Host a\nProxyJump b\nHost b\nProxyJump a": "is a loop",
	} {
		home.writeConfig("%s", config)
		if _, err := (sshhost.Login{}).Connector(t.Context(), "a"); !errors.Is(err, upgrade.ReasonBadInput) ||
			!strings.Contains(err.Error(), expected) {
			t.Errorf("%q: got %v, expected BadInput and %q", config, err, expected)
		}
	}
	login := sshhost.Login{Config: "none", KnownHosts: home.path("known_hosts")}
	testutil.NoError(t, home.logIn(login, home.startServer().address))

	login.Config = ""
	address := home.startServer().address
	t.Setenv("PATH", "") // ssh is not installed.
	testutil.NoError(t, home.logIn(login, address))
}

func TestLogin_SharesForwardOnlyJumpHosts(t *testing.T) {
	home := newSSHHome(t)
	outer, inner, server := home.startServer("MaxSessions 0"), home.startServer("MaxSessions 0"), home.startServer()
	home.writeConfig("Host node*\n Port %s\n ProxyJump outer,root@inner:%s\nHost outer\n Port %s\nHost *\n HostName 127.0.0.1",
		server.port, inner.port, outer.port)
	var nodes []*sshhost.Host
	var group errgroup.Group
	for index := range 4 {
		node := home.newHost(sshhost.Login{}, fmt.Sprint("node", index))
		nodes = append(nodes, node)
		group.Go(func() error { _, err := node.Stat(t.Context(), "/"); return err })
	}
	testutil.NoError(t, group.Wait())
	if counts := [3]int32{outer.totalCount.Load(), inner.totalCount.Load(), server.totalCount.Load()}; counts != [3]int32{1, 1, 4} {
		t.Errorf("connections to the two jump hosts and the nodes: %v, expected 1, 1 and 4", counts)
	}
	for _, node := range nodes {
		_, err := node.Stat(t.Context(), "/")
		testutil.NoError(t, errors.Join(err, node.Close()))
	}
	lab.WaitUntil(t, "the jump hosts' connections to close", func(context.Context) error {
		if count := outer.openCount.Load() + inner.openCount.Load(); count > 0 {
			return fmt.Errorf("%d are open", count)
		}
		return nil
	})
	testutil.NoError(t, home.logIn(sshhost.Login{}, "node0"))

	bastion := home.newHost(sshhost.Login{}, "outer")
	testutil.NoError(t, home.logIn(sshhost.Login{Dial: bastion.Dial}, server.address))
	_, err := bastion.Stat(t.Context(), "/")
	assertNeedsOperator(t, err, sshhost.ReasonSSHUnusable, "MaxSessions 0")
}

func TestLogin_RunsProxyCommand(t *testing.T) {
	home := newSSHHome(t)
	bastion, server := home.startServer(), home.startServer()
	const config = `ProxyCommand ssh -F /dev/null -o BatchMode=yes -o GlobalKnownHostsFile=none ` +
		`-o 'UserKnownHostsFile="%s"' -i "%s" -p %s -W %%h:%%p 127.0.0.1`
	home.writeConfig(config, home.path("known_hosts"), home.path("id_ed25519"), bastion.port)
	testutil.NoError(t, home.logIn(sshhost.Login{}, server.address))
	if bastion.totalCount.Load() != 1 {
		t.Error("the connection did not go through the ProxyCommand")
	}
	home.writeConfig(config, home.path("known_hosts"), home.path("host_key"), bastion.port)
	assertNeedsOperator(t, home.logIn(sshhost.Login{}, server.address), sshhost.ReasonSSHUnreachable, "Permission denied")
}

func TestLogin_DoesNotRetryRejection(t *testing.T) {
	home := newSSHHome(t)
	rejecting, server := home.startServer("AuthorizedKeysFile none"), home.startServer()
	home.writeConfig("Host node*\n HostName 127.0.0.1\n Port %s\n ProxyJump %s", server.port, rejecting.address)
	for index, address := range []string{rejecting.address, "node1", "node2"} {
		node := home.newHost(sshhost.Login{}, address)
		for range 3 {
			_, err := node.Stat(t.Context(), "/")
			assertNeedsOperator(t, err, sshhost.ReasonSSHUnreachable, "root at "+rejecting.address)
		}
		if count, expected := rejecting.totalCount.Load(), int32(min(index+1, 2)); count != expected {
			t.Errorf("after %s: %d logins, expected %d", address, count, expected)
		}
	}
}

func TestLogin_OffersUserCertificates(t *testing.T) {
	home := newSSHHome(t)
	server := home.startServer("AuthorizedKeysFile none", `TrustedUserCAKeys "~/ca.pub"`)
	home.runScript(`generate ca; ssh-keygen -q -s ca -I test -n root -V 20200101:20200102 id_ed25519.pub`)
	assertNeedsOperator(t, home.logIn(sshhost.Login{}, server.address), sshhost.ReasonSSHUnreachable, "id_ed25519-cert.pub has expired")

	node := home.newHost(sshhost.Login{}, server.address)
	home.runScript(`ssh-keygen -q -s ca -I test -n root id_ed25519.pub`)
	_, err := node.Run(t.Context(), host.Command{Path: "true"})
	assertErrorIs(t, "a certificate that was renewed after Connector", err, nil)

	home.runScript(`rm id_ed25519*; ssh-keygen -q -t rsa -b 2048 -N '' -f key; ssh-keygen -q -s ca -I test -n root key.pub`)
	assertErrorIs(t, "the certificate of Login.Key", home.logIn(sshhost.Login{Key: home.path("key")}, server.address), nil)

	home.startAgent()
	home.runScript(`mv key-cert.pub certificate; ssh-add -q key; rm key key.pub`)
	home.writeConfig("CertificateFile ~/.ssh/certificate")
	assertErrorIs(t, "a CertificateFile for the agent's key", home.logIn(sshhost.Login{}, server.address), nil)
}

func TestLogin_SelectsOneOfManyAgentKeys(t *testing.T) {
	home := newSSHHome(t)
	server := home.startServer()
	home.startAgent()
	home.runScript(`generate 1 2 3 4 5 6 7; mv id_ed25519 key; mv id_ed25519.pub key.pub
		ssh-add -q 1 2 3 4 5 6 7 key; ssh-keygen -q -p -N passphrase -f key`)
	assertNeedsOperator(t, home.logIn(sshhost.Login{}, server.address), sshhost.ReasonSSHUnreachable, "Too many authentication failures")
	for _, name := range []string{"key", "key.pub"} {
		assertErrorIs(t, name, home.logIn(sshhost.Login{Key: home.path(name)}, server.address), nil)
	}
	home.writeConfig("IdentityFile ~/.ssh/key")
	assertErrorIs(t, "IdentityFile", home.logIn(sshhost.Login{}, server.address), nil)
	home.writeConfig("IdentityFile ~/.ssh/1\nIdentitiesOnly yes")
	assertNeedsOperator(t, home.logIn(sshhost.Login{}, server.address), sshhost.ReasonSSHUnreachable, "unable to authenticate")

	home.writeConfig("IdentityFile ~/.ssh/key\nIdentityAgent %s", os.Getenv("SSH_AUTH_SOCK"))
	t.Setenv("SSH_AUTH_SOCK", "")
	assertErrorIs(t, "IdentityAgent", home.logIn(sshhost.Login{}, server.address), nil)
}

// TestLogin_MatchesKnownHostsAsOpenSSH gives each file to OpenSSH's client too.
func TestLogin_MatchesKnownHostsAsOpenSSH(t *testing.T) {
	home := newSSHHome(t)
	home.runScript(`generate ca other; ssh-keygen -q -s ca -h -I test -n 127.0.0.1 host_key.pub`)
	plain, certified := home.startServer(), home.startServer(`HostCertificate "~/host_key-cert.pub"`)
	const unknownKey = "ssh-future AAAACnNzaC1mdXR1cmUAAAABeA=="
	for lines, accepted := range map[string]bool{
		"127.0.0.1 $key": true,
		"127.0.0.* $key": true,
		"[127.0.0.1]:$port $key;127.0.0.1 $other": true,
		"[127.0.0.1]:$port $other;127.0.0.1 $key": false,
		"[127.0.0.1]:1 $key":                      false,
		"@cert-authority 127.0.* $ca":             true,
		"@cert-authority [127.0.0.1]:$port $ca":   true,
		"@cert-authority * $other":                false,
		"@cert-authority * $ca;@revoked * $ca":    false,
		"@cert-authority * $ca;@revoked * $key":   false,
		"a " + unknownKey + ";@revoked * " + unknownKey + ";truncated ssh-ed25519;127.0.0.1 $key": true,
		"a " + unknownKey: false,
	} {
		server := plain
		if strings.Contains(lines, "@cert-authority") {
			server = certified
		}
		home.runScript(fmt.Sprintf(`key=$(cat host_key.pub) ca=$(cat ca.pub) other=$(cat other.pub) port=%s
			echo "%s" | tr ';' '\n' >known_hosts
			accepted=true
			ssh -F /dev/null -o BatchMode=yes -o UpdateHostKeys=no -o GlobalKnownHostsFile=none -o UserKnownHostsFile=known_hosts \
				-i id_ed25519 -p $port 127.0.0.1 true || accepted=false
			[ $accepted = %t ]`, server.port, lines, accepted))
		err := home.logIn(sshhost.Login{}, server.address)
		if accepted && err != nil || !accepted && !errors.Is(err, sshhost.ReasonSSHHostKey) {
			t.Errorf("%s: got %v, expected accepted=%t", lines, err, accepted)
		}
	}
}
