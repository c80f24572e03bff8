package sshhost

import (
	"cmp"
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/quorate-go/quorate/upgrade"
)

func TestParseAddress(t *testing.T) {
	for address, expected := range map[string]string{
		"cp1": "cp1:", " 'CP1.Example.com'\r\n": "CP1.Example.com:", "192.0.2.1:02222": "192.0.2.1:2222",
		"2001:db8::1": "[2001:db8::1]:", "[2001:db8::1]": "[2001:db8::1]:", "[cp1]:2222": "cp1:2222",
		"": "", "cp1:": "", "cp1:0": "", "cp1:65536": "", "cp1 -p 22": "", "-oUser": "", "admin@cp1": "",
		"ssh://cp1": "", "ssh://u:hunter2@cp1": "",
	} {
		name, port, err := parseAddress(address)
		got := strings.TrimPrefix(net.JoinHostPort(name, port), ":")
		if got != expected || errors.Is(err, upgrade.ReasonBadInput) != (expected == "") ||
			err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gives %q and %v, expected %q", address, got, err, expected)
		}
	}
}

func FuzzParseAddress(f *testing.F) {
	f.Add("[fe80::1%eth0]:22")
	f.Fuzz(func(t *testing.T, text string) {
		name, port, err := parseAddress(text)
		if err != nil {
			return
		}
		address := net.JoinHostPort(name, cmp.Or(port, "22"))
		if name, port, err := parseAddress(address); err != nil || net.JoinHostPort(name, port) != address {
			t.Errorf("%q gives %q, which parses as %q, %q and error %v", text, address, name, port, err)
		}
	})
}

func TestLogin_ValidatesKeyAndKnownHostsFiles(t *testing.T) {
	t.Setenv("SSH_AUTH_SOCK", "")
	t.Setenv("HOME", t.TempDir())
	private := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	plain, errPlain := ssh.MarshalPrivateKey(private, "")
	encrypted, errEncrypted := ssh.MarshalPrivateKeyWithPassphrase(private, "", []byte("hunter2"))
	public, errPublic := ssh.NewPublicKey(private.Public())
	if err := errors.Join(errPlain, errEncrypted, errPublic); err != nil {
		t.Fatal(err)
	}
	key, line := string(pem.EncodeToMemory(plain)), string(ssh.MarshalAuthorizedKey(public))
	crlf := strings.NewReplacer("\n", "\r\n").Replace
	for name, tc := range map[string]struct{ key, known, expected string }{
		"clean":                     {key, "cp1 " + line, ""},
		"CRLF and comments":         {crlf(key), crlf("# ours\n\ncp1 " + line), ""},
		"no final newline":          {strings.TrimSpace(key), "cp1 " + strings.TrimSpace(line), ""},
		"key with a BOM":            {byteOrderMark + key, "", ""},
		"hosts with a BOM":          {key, byteOrderMark + "cp1 " + line, "byte-order mark"},
		"hosts in UTF-16":           {key, "\xff\xfec\x00p\x001\x00", "UTF-16"},
		"a truncated line":          {key, "cp1 " + line + "cp2 ssh-ed25519\n", ""},
		"a truncated @revoked line": {key, "cp1 " + line + "@revoked * " + line[:len(line)-9], "known:2"},
		"the public key":            {line, "", ".pub"},
		"a passphrase":              {string(pem.EncodeToMemory(encrypted)), "", "ssh-agent"},
		"no key or agent":           {"", "", "SSH_AUTH_SOCK"},
		"too large a key":           {key + strings.Repeat("\n", maxKeyFileSize), "", "FileTooLarge"},
		"too many hosts":            {key, strings.Repeat("\n", maxKnownHostsSize+1), "FileTooLarge"},
	} {
		dir := t.TempDir()
		login := Login{User: "admin", Key: filepath.Join(dir, "key"), KnownHosts: filepath.Join(dir, "known")}
		if err := errors.Join(os.WriteFile(login.Key, []byte(tc.key), 0o600),
			os.WriteFile(login.KnownHosts, []byte(tc.known), 0o600)); err != nil {
			t.Fatal(err)
		}
		if tc.key == "" {
			login.Key = ""
		}
		_, err := login.Connector(t.Context(), "cp1")
		if (err == nil) != (tc.expected == "") ||
			err != nil && (!errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), tc.expected)) {
			t.Errorf("%s: error %v, expected %q", name, err, tc.expected)
		}
	}
}
