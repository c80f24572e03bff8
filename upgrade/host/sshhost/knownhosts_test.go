package sshhost

import (
	"crypto/ed25519"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"
)

// BenchmarkHostKeyCheck is one login's use of a known_hosts file that lists a whole cluster.
func BenchmarkHostKeyCheck(b *testing.B) {
	key, err := ssh.NewPublicKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)).Public())
	if err != nil {
		b.Fatal(err)
	}
	for format, formatName := range map[string]func(string) string{"plain": strings.Clone, "hashed": knownhosts.HashHostname} {
		b.Run(format, func(b *testing.B) {
			var text strings.Builder
			for index := range 5000 {
				fmt.Fprintf(&text, "%s %s", formatName(fmt.Sprint("w", index)), ssh.MarshalAuthorizedKey(key))
			}
			t := target{hostName: "w4999", port: "22", knownHostsFiles: []string{filepath.Join(b.TempDir(), "known_hosts")}}
			if err := os.WriteFile(t.knownHostsFiles[0], []byte(text.String()), 0o600); err != nil {
				b.Fatal(err)
			}
			for b.Loop() {
				check, _, err := t.loadHostKeys(b.Context())
				if err == nil {
					err = check("", new(net.TCPAddr), key)
				}
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
