package etcdtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// PKI is a new CA and a certificate signed by it, which is valid for clients and servers on the loopback interface.
type PKI struct {
	// CA, Cert and Key are the paths of PEM files.
	CA, Cert, Key string

	client *tls.Config
}

// NewPKI writes the files. Every CA has the same subject and a different key.
func NewPKI(tb testing.TB) *PKI {
	tb.Helper()
	dir := tb.TempDir()
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		testutil.NoError(tb, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	issue := func(cert, parent *x509.Certificate, signer *ecdsa.PrivateKey) (*x509.Certificate, *ecdsa.PrivateKey) {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		testutil.NoError(tb, err)
		if parent == nil {
			parent, signer = cert, key
		}
		cert.NotBefore, cert.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
		der, err := x509.CreateCertificate(rand.Reader, cert, parent, key.Public(), signer)
		testutil.NoError(tb, err)
		cert, err = x509.ParseCertificate(der)
		testutil.NoError(tb, err)
		return cert, key
	}
	ca, caKey := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "etcd-ca"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil, nil)
	cert, key := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "etcd"}, DNSNames: []string{"localhost"}, IPAddresses: []net.IP{{127, 0, 0, 1}},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, ca, caKey)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	testutil.NoError(tb, err)
	p := &PKI{
		CA:   write("ca.crt", "CERTIFICATE", ca.Raw),
		Cert: write("etcd.crt", "CERTIFICATE", cert.Raw),
		Key:  write("etcd.key", "PRIVATE KEY", keyDER),
		client: &tls.Config{
			RootCAs:      x509.NewCertPool(),
			Certificates: []tls.Certificate{{Certificate: [][]byte{cert.Raw}, PrivateKey: key}},
		},
	}
	p.client.RootCAs.AddCert(ca)
	return p
}

// Client returns a client's configuration.
func (p *PKI) Client() *tls.Config { return p.client.Clone() }
