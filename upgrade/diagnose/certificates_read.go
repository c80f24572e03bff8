package diagnose

import (
	"context"
	"crypto/x509"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	maxFileSize = 1 << 20
	// maxConcurrentReads is below the 10 sessions that an SSH server allows by default.
	maxConcurrentReads = 8

	kubernetesDir          = "/etc/kubernetes"
	kubeletCertificateName = "kubelet-client-current.pem"
	kubeletCertificatePath = "/var/lib/kubelet/pki/" + kubeletCertificateName
	kubeadmSigningKeyName  = "sa.pub"
	k3sSigningKeyName      = "service.key" // RKE2 uses the same name.
)

// certificate is a file of certificates or public keys, or the chain that a server presented.
type certificate struct {
	// source is the subject of its findings, usually a path.
	source string
	// name is the path relative to the certificate directory, such as "etcd/ca.crt", or a kubeconfig's base name.
	name  string
	chain []*x509.Certificate
	// keys is set for the files that must be equal on all servers: CAs and service-account keys.
	keys []publicKey
	// parseError is set if the file has neither a chain nor keys. It never quotes the file.
	parseError string
}

func (c certificate) isCA() bool { return strings.HasSuffix(c.name, "ca.crt") }

func isSigningKey(name string) bool {
	return name == kubeadmSigningKeyName || name == k3sSigningKeyName
}

func parseCertificate(source string, data []byte) certificate {
	chain, err := certutil.ParseCertsPEM(data)
	if err != nil {
		return certificate{source: source, parseError: "no valid PEM certificate was found"}
	}
	return certificate{source: source, chain: chain}
}

// parseCertificateFile parses data as a signing key, a kubeconfig or a certificate, depending on name.
// The result holds no private key.
func parseCertificateFile(filePath, name string, data []byte) []certificate {
	switch {
	case isSigningKey(name):
		c := certificate{source: filePath, name: name}
		keys, err := keyutil.ParsePublicKeysPEM(data)
		if c.keys = newPublicKeys(keys...); err != nil {
			c.parseError = "no valid PEM key was found"
		}
		return []certificate{c}
	case path.Ext(name) == ".conf":
		config, err := clientcmd.Load(data)
		if err != nil {
			return []certificate{{source: filePath, name: name, parseError: "the file is not a valid kubeconfig"}}
		}
		var embedded []certificate
		for _, user := range config.AuthInfos {
			if len(user.ClientCertificateData) > 0 {
				c := parseCertificate("the certificate in "+filePath, user.ClientCertificateData)
				c.name = name
				embedded = append(embedded, c)
			}
		}
		return embedded
	}
	c := parseCertificate(filePath, data)
	if c.name = name; c.isCA() {
		for _, cert := range c.chain {
			c.keys = append(c.keys, newPublicKeys(cert.PublicKey)...)
		}
	}
	return []certificate{c}
}

// fileCache reads each file of a machine once, and records a failed read in the machine's state.
type fileCache struct {
	host    host.Host
	machine *machineState
	// readers maps a path to the function that returns its content.
	readers sync.Map
}

func (c *fileCache) read(ctx context.Context, name string) ([]byte, error) {
	reader, _ := c.readers.LoadOrStore(name, sync.OnceValues(func() ([]byte, error) {
		data, err := host.ReadFile(ctx, c.host, name, maxFileSize)
		c.machine.recordReadError(name, err)
		return data, err
	}))
	return reader.(func() ([]byte, error))()
}

// readModTime returns zero if the time is unknown.
func (c *fileCache) readModTime(ctx context.Context, name string) time.Time {
	file, err := c.host.Stat(ctx, name)
	c.machine.recordReadError(name, err)
	return file.ModTime
}

// listCertificateDirs returns machine.CertificatesDir, or else the directory of the
// apiserver's client CA, or else the default directories of kubeadm, k3s and RKE2.
func (m *machineState) listCertificateDirs(machine Machine) []string {
	if machine.CertificatesDir != "" {
		return []string{machine.CertificatesDir}
	}
	for _, p := range slices.Backward(m.pods) {
		if caPath := parsePodFlags(p.pod)["client-ca-file"]; identifyComponent(p.pod) == skew.APIServer && path.IsAbs(caPath) {
			return []string{path.Dir(caPath)}
		}
	}
	return []string{path.Join(kubernetesDir, "pki"), "/var/lib/rancher/k3s/server/tls", "/var/lib/rancher/rke2/server/tls"}
}

// findCertificateFiles returns the [certificate.name] by path of the certificates in dirs,
// of kubeadm's kubeconfigs and of the kubelet's certificate. It also sets m.hasCAKey.
func (m *machineState) findCertificateFiles(ctx context.Context, h host.Host, dirs []string) map[string]string {
	namesByPath := m.listKubeletAndClientFiles()
	for _, dir := range dirs {
		for _, subdir := range []string{"", "etcd"} {
			files, err := h.ReadDir(ctx, path.Join(dir, subdir))
			if m.recordReadError(path.Join(dir, subdir), err); errors.Is(err, fs.ErrNotExist) {
				break
			}
			for _, file := range files {
				name := path.Join(subdir, file.Name)
				m.hasCAKey = m.hasCAKey || name == "ca.key"
				if file.Mode.IsRegular() && (path.Ext(name) == ".crt" || isSigningKey(name)) {
					namesByPath[path.Join(dir, name)] = name
				}
			}
		}
	}
	return namesByPath
}

// readCertificates fills in m.certificates and m.loadedUses.
func (m *machineState) readCertificates(ctx context.Context, h host.Host, dirs []string) {
	namesByPath := m.findCertificateFiles(ctx, h, dirs)
	files := &fileCache{host: h, machine: m}
	var kubeletCAPath string
	if m.hasKubelet && len(m.pods) > 0 {
		kubeletCAPath = readKubeletCAPath(ctx, files)
	}
	uses := m.listCertificateUses(kubeletCAPath)
	m.loadedUses = make([]loadedUse, len(uses))
	var reads errgroup.Group
	reads.SetLimit(maxConcurrentReads)
	for i, use := range uses {
		// A file outside dirs also has its validity period checked. Its name has no role, and only selects the parser.
		if namesByPath[use.sourcePath()] == "" {
			namesByPath[use.sourcePath()] = "other.crt"
			if use.kubeconfigPath != "" {
				namesByPath[use.sourcePath()] = "other.conf"
			}
		}
		reads.Go(func() error {
			m.loadedUses[i] = loadUse(ctx, files, use)
			return nil
		})
	}
	var mu sync.Mutex
	for filePath, name := range namesByPath {
		reads.Go(func() error {
			if data, err := files.read(ctx, filePath); err == nil {
				parsed := parseCertificateFile(filePath, name, data)
				mu.Lock()
				defer mu.Unlock()
				m.certificates = append(m.certificates, parsed...)
			}
			return nil
		})
	}
	_ = reads.Wait() // files has recorded the errors.
	slices.SortFunc(m.certificates, func(a, b certificate) int { return strings.Compare(a.source, b.source) })
}

// findIssuer reports whether the machine has a CA with the name of cert's issuer, and whether such a CA signed cert.
func (m *machineState) findIssuer(cert *x509.Certificate) (nameMatches, signatureMatches bool) {
	for _, c := range m.certificates {
		for _, ca := range c.chain {
			if c.isCA() && slices.Equal(ca.RawSubject, cert.RawIssuer) {
				nameMatches, signatureMatches = true, signatureMatches || cert.CheckSignatureFrom(ca) == nil
			}
		}
	}
	return nameMatches, signatureMatches
}

// hasIssuerKeyMismatch reports whether cert's issuer has the name, but not the key, of one of the machine's CAs.
func (m *machineState) hasIssuerKeyMismatch(cert *x509.Certificate) bool {
	nameMatches, signatureMatches := m.findIssuer(cert)
	return nameMatches && !signatureMatches
}

// trustsCertificate reports whether one of the machine's CAs signed c, which may be nil.
func (m *machineState) trustsCertificate(c *certificate) bool {
	if c == nil || len(c.chain) == 0 {
		return false
	}
	_, signatureMatches := m.findIssuer(c.chain[0])
	return signatureMatches
}
