package sshhost

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/quorate-go/quorate/upgrade/host"
)

const maxKnownHostsSize = 16 << 20

var certificateAlgorithms = []string{
	ssh.CertAlgoED25519v01, ssh.CertAlgoECDSA256v01, ssh.CertAlgoECDSA384v01,
	ssh.CertAlgoECDSA521v01, ssh.CertAlgoRSASHA512v01, ssh.CertAlgoRSASHA256v01,
}

// readKnownHosts returns the lines of each known_hosts file that has a usable entry, by path.
func (t *target) readKnownHosts(ctx context.Context) (map[string][]string, error) {
	files := map[string][]string{}
	for _, path := range t.knownHostsFiles {
		data, err := host.ReadFile(ctx, host.Local(), path, maxKnownHostsSize)
		if !t.knownHostsRequired && (path == os.DevNull || errors.Is(err, fs.ErrNotExist)) {
			continue
		}
		if err != nil {
			return nil, err
		}
		if bytes.HasPrefix(data, []byte(byteOrderMark)) || bytes.IndexByte(data, 0) >= 0 {
			return nil, fmt.Errorf("%s has a byte-order mark, or is UTF-16: save it as plain text", path)
		}
		lines := strings.Split(string(data), "\n")
		if index := slices.IndexFunc(lines, isCorruptRevocation); index >= 0 {
			return nil, fmt.Errorf("%s:%d: expected host names, a key type and a key after @revoked", path, index+1)
		}
		if slices.ContainsFunc(lines, isUsableEntry) {
			files[path] = lines
		}
	}
	return files, nil
}

func isUsableEntry(line string) bool {
	_, _, _, _, _, err := ssh.ParseKnownHosts([]byte(line))
	return err == nil
}

// isCorruptRevocation reports whether line is a malformed @revoked entry. Unlike other malformed lines it cannot be
// skipped, because its key would stay trusted. An unknown key type is harmless, because no login can use it.
func isCorruptRevocation(line string) bool {
	if !strings.HasPrefix(strings.TrimSpace(line), "@revoked") {
		return false
	}
	fields := strings.Fields(line)
	if len(fields) < 4 {
		return true
	}
	blob, err := base64.StdEncoding.DecodeString(fields[3])
	var header struct {
		Type string
		Key  []byte `ssh:"rest"`
	}
	if err != nil || ssh.Unmarshal(blob, &header) != nil || header.Type != fields[2] {
		return true
	}
	_, err = ssh.ParsePublicKey(blob)
	return err != nil && !strings.Contains(err.Error(), "unknown key algorithm")
}

// lastKnownHosts caches the last result of parseKnownHosts, as each machine of a cluster uses the same files.
var lastKnownHosts struct {
	sync.Mutex
	files map[string][]string
	check ssh.HostKeyCallback
}

func parseKnownHosts(files map[string][]string) (ssh.HostKeyCallback, error) {
	last := &lastKnownHosts
	last.Lock()
	defer last.Unlock()
	if last.check == nil || !maps.EqualFunc(last.files, files, slices.Equal) {
		check, err := knownhosts.New(slices.Sorted(maps.Keys(files))...)
		if err != nil {
			return nil, err
		}
		last.files, last.check = files, check
	}
	return last.check, nil
}

// loadHostKeys returns the host key callback, and the algorithms of the keys that known_hosts lists for t.
// Without those, the server would present its preferred key type, which would be reported as a changed key.
func (t *target) loadHostKeys(ctx context.Context) (ssh.HostKeyCallback, []string, error) {
	files, err := t.readKnownHosts(ctx)
	if err != nil {
		return nil, nil, err
	}
	check, err := parseKnownHosts(files)
	if err != nil {
		return nil, nil, err
	}
	// As in OpenSSH, an alias has no port, and an entry without a port applies unless the port has its own.
	names := slices.Compact([]string{net.JoinHostPort(t.hostName, t.port), net.JoinHostPort(t.hostName, "22")})
	if t.hostKeyAlias != "" {
		names = []string{addDefaultPort(t.hostKeyAlias)}
	}
	var algorithms, authorityNames []string
	keyName := names[0]
	// Package knownhosts has no lookup, but its error for a key that does not match lists the known keys.
	placeholderKey, _ := ssh.NewPublicKey(make(ed25519.PublicKey, ed25519.PublicKeySize)) // The size is valid.
	for _, name := range names {
		mismatch, ok := errors.AsType[*knownhosts.KeyError](check(name, new(net.TCPAddr), placeholderKey))
		if !ok {
			continue
		}
		hasKeys := len(algorithms) > 0
		for _, known := range mismatch.Want {
			switch lines := files[known.Filename]; {
			case known.Line <= len(lines) && strings.HasPrefix(strings.TrimSpace(lines[known.Line-1]), "@cert-authority"):
				authorityNames = append(authorityNames, name)
			case hasKeys:
			case known.Key.Type() == ssh.KeyAlgoRSA:
				keyName, algorithms = name, append(algorithms, ssh.KeyAlgoRSASHA512, ssh.KeyAlgoRSASHA256)
			default:
				keyName, algorithms = name, append(algorithms, known.Key.Type())
			}
		}
	}
	if len(authorityNames) > 0 {
		// A listed key goes first: it is accepted even if the host's certificate is another authority's.
		algorithms = append(algorithms, certificateAlgorithms...)
	}
	return func(_ string, _ net.Addr, key ssh.PublicKey) error {
		err := check(keyName, new(net.TCPAddr), key)
		if _, isCertificate := key.(*ssh.Certificate); isCertificate {
			for _, name := range authorityNames {
				if err != nil {
					err = check(name, new(net.TCPAddr), key)
				}
			}
		}
		if err != nil {
			return fmt.Errorf("%s in %s: %w", knownhosts.Normalize(keyName), strings.Join(t.knownHostsFiles, ", "), err)
		}
		return nil
	}, algorithms, nil
}

// addDefaultPort converts a name in known_hosts, which has the form [host]:port unless the port is 22.
func addDefaultPort(name string) string {
	if _, _, err := net.SplitHostPort(name); err == nil {
		return name
	}
	return net.JoinHostPort(name, "22")
}
