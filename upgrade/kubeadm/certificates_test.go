package kubeadm

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// pkiFixture is a directory with kubeadm's certificates and kubeconfigs, which expire in an hour.
type pkiFixture struct {
	renewal
	t *testing.T
}

func (pkiFixture) Name() string { return "renew" }

func (f pkiFixture) resolvePath(name string) string { return filepath.Join(f.certificatesDir, name) }

func (f pkiFixture) writeFile(name string, content []byte) {
	testutil.NoError(f.t, os.WriteFile(f.resolvePath(name), content, 0o640))
}

func (f pkiFixture) readFile(name string) []byte {
	content, err := os.ReadFile(f.resolvePath(name))
	testutil.NoError(f.t, err)
	return content
}

// issuePair returns a certificate and its key. The zero ca makes it a self-signed CA.
func (f pkiFixture) issuePair(name string, ca pki.Issuer) (pair pki.Issuer, certificatePEM, keyPEM []byte) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testutil.NoError(f.t, err)
	template := &x509.Certificate{
		Subject:  pkix.Name{CommonName: name, Organization: []string{"group"}},
		DNSNames: []string{"cp1"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	if ca.Certificate == nil {
		template.IsCA, template.BasicConstraintsValid, ca = true, true, pki.Issuer{Certificate: template, Key: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Certificate, key.Public(), ca.Key)
	testutil.NoError(f.t, err)
	certificate, err := x509.ParseCertificate(der)
	testutil.NoError(f.t, err)
	certificatePEM, err = certutil.EncodeCertificates(certificate)
	testutil.NoError(f.t, err)
	keyPEM, err = keyutil.MarshalPrivateKeyToPEM(key)
	testutil.NoError(f.t, err)
	return pki.Issuer{Certificate: certificate, Key: key}, certificatePEM, keyPEM
}

func newPKIFixture(t *testing.T, clusterConfiguration string) pkiFixture {
	dir := t.TempDir()
	f := pkiFixture{renewal{host: host.Local(), certificatesDir: dir, kubeconfigDir: dir,
		configPath: filepath.Join(dir, initConfigFile)}, t}
	testutil.NoError(f.t, os.Mkdir(f.resolvePath("etcd"), 0o700))
	f.writeFile(initConfigFile, []byte("kind: InitConfiguration\n---\nkind: ClusterConfiguration\n"+clusterConfiguration))
	writePair := func(name string, ca pki.Issuer) pki.Issuer {
		pair, certificatePEM, keyPEM := f.issuePair(name, ca)
		f.writeFile(name+".crt", certificatePEM)
		f.writeFile(name+".key", keyPEM)
		return pair
	}
	issuers := map[string]pki.Issuer{}
	for _, file := range pki.KubeadmFiles {
		if issuers[file.CA].Certificate == nil {
			issuers[file.CA] = writePair(file.CA, pki.Issuer{})
		}
		if name, ok := strings.CutSuffix(file.Name, ".crt"); ok {
			writePair(name, issuers[file.CA])
			continue
		}
		_, certificatePEM, keyPEM := f.issuePair(file.Name, issuers[file.CA])
		content, err := clientcmd.Write(clientcmdapi.Config{
			CurrentContext: "x", Contexts: map[string]*clientcmdapi.Context{"x": {Cluster: "c", AuthInfo: "u"}},
			Clusters:  map[string]*clientcmdapi.Cluster{"c": {CertificateAuthorityData: f.readFile("ca.crt")}},
			AuthInfos: map[string]*clientcmdapi.AuthInfo{"u": {ClientCertificateData: certificatePEM, ClientKeyData: keyPEM}},
		})
		testutil.NoError(f.t, err)
		f.writeFile(file.Name, content)
	}
	return f
}

// listRenewed checks every existing pair against its key and CA, and returns those that expire after minValidity.
func (f pkiFixture) listRenewed(minValidity time.Duration) (names []string) {
	for _, file := range pki.KubeadmFiles {
		certificatePEM, err := os.ReadFile(f.resolvePath(file.Name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		var keyPEM []byte
		base, isPair := strings.CutSuffix(file.Name, ".crt")
		if isPair {
			keyPEM = f.readFile(base + ".key")
		} else {
			config, err := clientcmd.Load(certificatePEM)
			testutil.NoError(f.t, err)
			certificatePEM, keyPEM = config.AuthInfos["u"].ClientCertificateData, config.AuthInfos["u"].ClientKeyData
		}
		pair, err := tls.X509KeyPair(certificatePEM, keyPEM)
		testutil.NoError(f.t, err)
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(f.readFile(file.CA + ".crt"))
		usages := []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
		_, err = pair.Leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: "cp1", KeyUsages: usages})
		testutil.NoError(f.t, errors.Join(err, pair.Leaf.VerifyHostname("127.0.0.1")))
		if subject := pair.Leaf.Subject.String(); subject != "CN="+base+",O=group" {
			f.t.Errorf("%s has the subject %s", file.Name, subject)
		}
		if time.Until(pair.Leaf.NotAfter) > minValidity {
			names = append(names, file.Name)
		}
	}
	return names
}

func (f pkiFixture) expectRenewedCount(expected int) {
	f.t.Helper()
	if renewed := f.listRenewed(defaultValidity - time.Hour); len(renewed) != expected {
		f.t.Errorf("renewed %v, expected %d files", renewed, expected)
	}
}

// failingHost fails one in three writes, after or before it takes effect.
type failingHost struct {
	host.Host
	mu                       sync.Mutex
	writeCount, failureCount int
}

func (h *failingHost) WriteFile(ctx context.Context, name string, content io.Reader, options host.WriteOptions) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.writeCount++; h.writeCount%3 != 0 || h.failureCount == 8 {
		return h.Host.WriteFile(ctx, name, content, options)
	}
	if h.failureCount++; h.failureCount%2 == 0 {
		_ = h.Host.WriteFile(ctx, name, content, options) // The connection is lost before the response.
	}
	return io.ErrUnexpectedEOF
}

func TestRenewal_KeepsEveryPairUsableAcrossCrashes(t *testing.T) {
	steptest.Run(t, func(t *testing.T) steptest.World {
		f := newPKIFixture(t, "")
		f.host = &failingHost{Host: f.host}
		return steptest.World{
			Steps:     func() []upgrade.Step { return []upgrade.Step{f} },
			Invariant: func(*testing.T) { f.listRenewed(0) },
			Done:      func(*testing.T) { f.expectRenewedCount(len(pki.KubeadmFiles)) },
		}
	})
}

func TestRenewal_SkipsWhatKubeadmSkips(t *testing.T) {
	for name, test := range map[string]struct {
		config            string
		removed, expected []string
	}{
		"external CAs": {removed: []string{"ca.key", "etcd/ca.key"}, expected: []string{"front-proxy-client.crt"}},
		"external etcd and no super-admin.conf": {
			config: "etcd: {external: {endpoints: [https://etcd]}}", removed: []string{"super-admin.conf", "front-proxy-ca.key"},
			expected: []string{"apiserver.crt", "apiserver-kubelet-client.crt", "admin.conf", "controller-manager.conf", "scheduler.conf"},
		},
		"no CA key at all": {removed: []string{"ca.key", "etcd/ca.key", "front-proxy-ca.key"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newPKIFixture(t, test.config)
			for _, name := range test.removed {
				testutil.NoError(f.t, os.Remove(f.resolvePath(name)))
			}
			testutil.NoError(f.t, upgrade.Run(t.Context(), f))
			if diff := cmp.Diff(test.expected, f.listRenewed(2*time.Hour)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestRenewal_KeepsModeLinkAndValidityPeriod(t *testing.T) {
	f := newPKIFixture(t, "certificateValidityPeriod: 48h0m0s")
	testutil.NoError(f.t, os.Rename(f.resolvePath("admin.conf"), f.resolvePath("target")))
	testutil.NoError(f.t, os.Symlink("target", f.resolvePath("admin.conf")))
	testutil.NoError(f.t, os.Chmod(f.resolvePath("target"), 0o440))
	testutil.NoError(f.t, upgrade.Run(t.Context(), f))
	renewed, tooLong := f.listRenewed(47*time.Hour), f.listRenewed(48*time.Hour)
	if len(renewed) != len(pki.KubeadmFiles) || len(tooLong) > 0 {
		t.Errorf("valid for 47 hours: %v; for more than 48: %v", renewed, tooLong)
	}
	if info, err := f.host.Stat(t.Context(), f.resolvePath("admin.conf")); err != nil || !info.Link || info.Mode.Perm() != 0o440 {
		t.Errorf("Stat = %+v, %v; expected a link to a file of mode 0440", info, err)
	}
}

func TestRenewal_RepairsInterruptedKubeadmRenewal(t *testing.T) {
	f := newPKIFixture(t, "")
	_, _, newKey := f.issuePair("unrelated", pki.Issuer{})
	f.writeFile("etcd/peer.key", newKey)
	testutil.NoError(f.t, upgrade.Run(t.Context(), f))
	f.expectRenewedCount(len(pki.KubeadmFiles))
}

func TestRenewal_ChangesNothingOnCorruptInput(t *testing.T) {
	for name, expected := range map[string]upgrade.Reason{
		"scheduler.conf": diagnose.ReasonCertificateUnreadable, "etcd/peer.key": diagnose.ReasonCertificateUnreadable,
		"etcd/ca.crt": diagnose.ReasonCertificateUnreadable, "etcd/ca.key": ReasonKeyMismatch, initConfigFile: upgrade.ReasonBadInput,
	} {
		t.Run(name, func(t *testing.T) {
			f := newPKIFixture(t, "")
			before := f.readFile("apiserver.crt")
			f.writeFile(name, slices.Concat([]byte("hunter2"), f.readFile(name)[:20]))
			err := upgrade.Run(t.Context(), f)
			if !errors.Is(err, expected) || !strings.Contains(err.Error(), name) || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("Run = %v, expected %s with the file's name and without its content", err, expected)
			}
			if !bytes.Equal(before, f.readFile("apiserver.crt")) {
				t.Error("apiserver.crt changed")
			}
		})
	}
}
