package sshhost

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	maxKeyFileSize = 1 << 20
	byteOrderMark  = "\ufeff"
)

// identity is a key file. If signer is nil, only ssh-agent can use the key, and err is the cause.
type identity struct {
	public ssh.PublicKey
	signer ssh.Signer
	err    error
}

func readKeyFile(ctx context.Context, path string) ([]byte, error) {
	data, err := host.ReadFile(ctx, host.Local(), path, maxKeyFileSize)
	return bytes.TrimSpace(bytes.TrimPrefix(data, []byte(byteOrderMark))), err
}

func readPublicKey(ctx context.Context, path string) (ssh.PublicKey, error) {
	data, err := readKeyFile(ctx, path)
	if err != nil {
		return nil, err
	}
	key, _, _, _, err := ssh.ParseAuthorizedKey(data)
	return key, err
}

func readIdentity(ctx context.Context, path string) (id identity) {
	data, err := readKeyFile(ctx, path)
	if id.err = err; err == nil {
		if id.signer, err = ssh.ParsePrivateKey(data); err == nil {
			id.public = id.signer.PublicKey()
			return id
		}
		if encrypted, ok := errors.AsType[*ssh.PassphraseMissingError](err); ok {
			id.public, id.err = encrypted.PublicKey, fmt.Errorf("private key %s has a passphrase: add the key to ssh-agent", path)
		} else {
			id.signer = nil
			id.public, _, _, _, _ = ssh.ParseAuthorizedKey(data)
			id.err = fmt.Errorf("%s is not a private key in OpenSSH or PEM format (a .pub or .ppk file?): %w", path, err)
		}
	}
	if id.public == nil {
		id.public, _ = readPublicKey(ctx, path+".pub")
	}
	return id
}

// readIdentities also returns an error for each file that is unusable without the agent.
// A missing file is an error only if it is the only identity file.
func (t *target) readIdentities(ctx context.Context) (identities []identity, errs []error) {
	for _, path := range t.identityFiles {
		id := readIdentity(ctx, path)
		if id.public != nil {
			identities = append(identities, id)
		}
		if id.err != nil && (len(t.identityFiles) == 1 || !errors.Is(id.err, fs.ErrNotExist)) {
			errs = append(errs, id.err)
		}
	}
	return identities, errs
}

// validateIdentities returns an error if neither a key file nor ssh-agent can provide a key.
func (t *target) validateIdentities(ctx context.Context) error {
	identities, errs := t.readIdentities(ctx)
	switch {
	case slices.ContainsFunc(identities, func(id identity) bool { return id.signer != nil }):
		return nil
	case t.agentSocket != "" && (len(identities) > 0 || !t.identitiesOnly):
		return nil
	case len(errs) > 0:
		return errors.Join(errs...)
	case t.agentSocket != "":
		return fmt.Errorf("IdentitiesOnly is set, and none of %s exists", strings.Join(t.identityFiles, ", "))
	}
	return fmt.Errorf("none of %s exists, and SSH_AUTH_SOCK is not set", strings.Join(t.identityFiles, ", "))
}

// keyring holds the keys of one login, and the connection to the agent that signs with some of them.
type keyring struct {
	signers []ssh.Signer
	agent   net.Conn
	// skipped has the errors of the keys and certificates that are unusable.
	skipped []string
}

func (k *keyring) close() {
	if k.agent != nil {
		_ = k.agent.Close()
	}
}

func (k *keyring) listAgentKeys(ctx context.Context, socket string) (signers []ssh.Signer, err error) {
	if k.agent, err = new(net.Dialer).DialContext(ctx, "unix", socket); err != nil {
		return nil, fmt.Errorf("ssh-agent: %w", err)
	}
	defer context.AfterFunc(ctx, k.close)()
	if signers, err = agent.NewClient(k.agent).Signers(); err != nil {
		return nil, fmt.Errorf("ssh-agent: %w", err)
	}
	if len(signers) == 0 {
		return nil, errors.New("ssh-agent holds no key")
	}
	return signers, nil
}

// loadKeys orders the keys as OpenSSH does, because sshd's MaxAuthTries ends a login after six:
// certificate files, the agent's keys that have an identity file, its other keys, and the other files.
func (t *target) loadKeys(ctx context.Context) (*keyring, error) {
	k := new(keyring)
	identities, errs := t.readIdentities(ctx)
	var agentSigners []ssh.Signer
	needsAgent := !t.identitiesOnly || slices.ContainsFunc(identities, func(id identity) bool { return id.signer == nil })
	if t.agentSocket != "" && needsAgent {
		var err error
		if agentSigners, err = k.listAgentKeys(ctx, t.agentSocket); err != nil {
			errs = append(errs, err)
		}
	}
	var selected, others, files []ssh.Signer
	for _, signer := range agentSigners {
		if slices.ContainsFunc(identities, func(id identity) bool { return haveSameKey(id.public, signer.PublicKey()) }) {
			selected = append(selected, signer)
		} else {
			others = append(others, signer)
		}
	}
	for _, id := range identities {
		if id.signer != nil {
			files = append(files, id.signer)
		}
	}
	certificates, certificateErrs := t.loadCertificates(ctx, slices.Concat(files, selected, others))
	if t.identitiesOnly {
		others = nil
	}
	offered := map[string]bool{}
	for _, signer := range slices.Concat(certificates, selected, others, files) {
		if key := string(signer.PublicKey().Marshal()); !offered[key] {
			offered[key], k.signers = true, append(k.signers, signer)
		}
	}
	for _, skipErr := range slices.Concat(errs, certificateErrs) {
		k.skipped = append(k.skipped, skipErr.Error())
	}
	switch {
	case len(k.signers) > 0:
		return k, nil
	case ctx.Err() != nil:
		k.close()
		return nil, ctx.Err()
	}
	k.close()
	return nil, upgrade.Errorf(upgrade.NeedsOperator, ReasonSSHUnreachable, "no usable SSH key: %s",
		strings.Join(k.skipped, "; ")).
		WithHint("add a key with ssh-add, or set IdentityFile or Login.Key")
}

// loadCertificates pairs each CertificateFile, and each identity file's KEY-cert.pub, with the signer of its key.
func (t *target) loadCertificates(ctx context.Context, signers []ssh.Signer) (certificates []ssh.Signer, errs []error) {
	paths := slices.Clone(t.certificateFiles)
	for _, path := range t.identityFiles {
		paths = append(paths, strings.TrimSuffix(path, ".pub")+"-cert.pub")
	}
	for _, path := range paths {
		key, err := readPublicKey(ctx, path)
		if errors.Is(err, fs.ErrNotExist) && !slices.Contains(t.certificateFiles, path) {
			continue
		}
		certificate, ok := key.(*ssh.Certificate)
		if !ok {
			errs = append(errs, fmt.Errorf("%s is missing or is not a certificate", path))
			continue
		}
		for _, signer := range signers {
			if certified, err := ssh.NewCertSigner(certificate, signer); err == nil { // It fails for another key's signer.
				certificates = append(certificates, certified)
				break
			}
		}
		if certificate.ValidBefore < uint64(time.Now().Unix()) {
			errs = append(errs, fmt.Errorf("%s has expired", path))
		}
	}
	return certificates, errs
}

// haveSameKey compares two keys. A certificate equals the key that it certifies.
func haveSameKey(a, b ssh.PublicKey) bool {
	marshal := func(key ssh.PublicKey) []byte {
		parsed, _ := ssh.ParsePublicKey(key.Marshal()) // The agent's keys are of one opaque type.
		if certificate, ok := parsed.(*ssh.Certificate); ok {
			return certificate.Key.Marshal()
		}
		return key.Marshal()
	}
	return bytes.Equal(marshal(a), marshal(b))
}
