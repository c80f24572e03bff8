package standin

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const renewalPeriod = 120 * 24 * time.Hour

// leafIssuers maps each leaf certificate to its CA. Both are paths in server/tls, without an extension.
var leafIssuers = map[string]string{
	"serving-kube-apiserver": "server-ca", "client-admin": "client-ca", "client-scheduler": "client-ca",
	"etcd/client": "etcd/server-ca", "etcd/server-client": "etcd/server-ca", "etcd/peer-server-client": "etcd/peer-ca",
}

// GenerateKey returns a private key as PEM.
func GenerateKey() []byte { return testutil.Must(keyutil.MakeEllipticPrivateKeyPEM()) }

func parseKey(keyPEM []byte) crypto.Signer {
	return testutil.Must(keyutil.ParsePrivateKeyPEM(keyPEM)).(crypto.Signer)
}

// GenerateCA returns a self-signed certificate and its key, as PEM.
func GenerateCA(name string) (certificatePEM, keyPEM []byte) {
	keyPEM = GenerateKey()
	ca := testutil.Must(certutil.NewSelfSignedCACert(certutil.Config{CommonName: "k3s-" + name}, parseKey(keyPEM)))
	return testutil.Must(certutil.EncodeCertificates(ca)), keyPEM
}

func (m *Machine) tlsPath(name string) string { return m.ServerPath("tls/" + name) }

// IssueCertificate replaces the leaf certificate name, such as "client-admin", with one that expires at notAfter.
func (m *Machine) IssueCertificate(name string, notAfter time.Time) error {
	ca, err := tls.LoadX509KeyPair(m.tlsPath(leafIssuers[name]+".crt"), m.tlsPath(leafIssuers[name]+".key"))
	if err != nil {
		return err
	}
	keyPEM := GenerateKey()
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: filepath.Base(name)},
		NotBefore: notAfter.AddDate(-1, 0, -1), NotAfter: notAfter, KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
		DNSNames:    []string{"localhost", m.Name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	switch name {
	case "client-admin":
		template.Subject = pkix.Name{CommonName: "system:admin", Organization: []string{"system:masters"}}
	case "serving-kube-apiserver":
		template.DNSNames = append(template.DNSNames, "kubernetes.default.svc")
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, parseKey(keyPEM).Public(), ca.PrivateKey)
	return errors.Join(err, writeFile(m.tlsPath(name+".key"), keyPEM, 0o600),
		writeFile(m.tlsPath(name+".crt"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600))
}

// renewCertificates issues each leaf certificate that is missing, expires within renewalPeriod, or is of another CA.
func (m *Machine) renewCertificates() (err error) {
	for name, issuer := range leafIssuers {
		chain, _ := certutil.CertsFromFile(m.tlsPath(name + ".crt"))
		cas, _ := certutil.CertsFromFile(m.tlsPath(issuer + ".crt"))
		if len(chain) == 0 || len(cas) == 0 || time.Until(chain[0].NotAfter) < renewalPeriod || chain[0].CheckSignatureFrom(cas[0]) != nil {
			err = errors.Join(err, m.IssueCertificate(name, time.Now().AddDate(1, 0, 0)))
		}
	}
	return err
}

// KubeconfigPath returns the real path of the administrator's kubeconfig.
func (m *Machine) KubeconfigPath() string {
	return m.ResolvePath("/etc/rancher/" + m.cluster.Program + "/" + m.cluster.Program + ".yaml")
}

func (m *Machine) writeKubeconfig() error {
	ca, caErr := os.ReadFile(m.tlsPath("server-ca.crt"))
	certificate, certificateErr := os.ReadFile(m.tlsPath("client-admin.crt"))
	key, keyErr := os.ReadFile(m.tlsPath("client-admin.key"))
	content, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"default": {Server: "https://" + m.Address, CertificateAuthorityData: ca}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default": {ClientCertificateData: certificate, ClientKeyData: key}},
		Contexts:       map[string]*clientcmdapi.Context{"default": {Cluster: "default", AuthInfo: "default"}},
		CurrentContext: "default",
	})
	if err := errors.Join(caErr, certificateErr, keyErr, err); err != nil {
		return err
	}
	config, err := clientcmd.RESTConfigFromKubeConfig(content)
	if err != nil {
		return err
	}
	config.QPS = -1
	client, err := kubernetes.NewForConfig(config)
	m.restConfig.Store(config)
	m.client.Store(client)
	return errors.Join(err, writeFile(m.KubeconfigPath(), content, 0o600))
}
