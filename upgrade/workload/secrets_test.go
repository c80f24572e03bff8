package workload

import (
	"crypto"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"strings"
	"testing"
	"unicode/utf16"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/fake"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// The tests in internal/testing/e2e/replace use real apiservers, kubelets and etcd.

const (
	token      = "swordfish-0123456789"
	kubeconfig = `apiVersion: v1
kind: Config
current-context: c
contexts: [{name: c, context: {cluster: prod, user: admin}}]
clusters: [{name: prod, cluster: {server: "https://prod.example.test:6443"}}]
users:
- name: admin
  user:
    token: ` + token + "\n"
)

func generateCA() (certPEM, keyPEM string) {
	key := testutil.Must(keyutil.MakeEllipticPrivateKeyPEM())
	signer := testutil.Must(keyutil.ParsePrivateKeyPEM(key)).(crypto.Signer)
	ca := testutil.Must(certutil.NewSelfSignedCACert(certutil.Config{CommonName: "etcd-ca"}, signer))
	return string(testutil.Must(certutil.EncodeCertificates(ca))), string(key)
}

func loadFromSecrets(t *testing.T, kubeconfig, cert, key string) (Config, error) {
	return LoadConfig(t.Context(), fake.NewClientset(
		&corev1.Secret{Namespace: "fleet", Name: "prod-kubeconfig", Data: map[string][]byte{"value": []byte(kubeconfig)}},
		&corev1.Secret{Namespace: "fleet", Name: "prod-etcd", Data: map[string][]byte{"tls.crt": []byte(cert), "tls.key": []byte(key)}},
	), "fleet", "prod")
}

func TestLoadConfig_AcceptsTextEncodings(t *testing.T) {
	cert, key := generateCA()
	utf16Text := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(kubeconfig)) {
		utf16Text = append(utf16Text, byte(unit), byte(unit>>8))
	}
	for name, encode := range map[string]func(string) string{
		"plain":            func(s string) string { return s },
		"CRLF":             func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		"BOM":              func(s string) string { return "\ufeff" + s },
		"comment":          func(s string) string { return "# prod\n\n" + s + "\n\n" },
		"no final newline": strings.TrimSpace,
		"UTF-16":           func(s string) string { return strings.Replace(s, kubeconfig, string(utf16Text), 1) },
	} {
		config, err := loadFromSecrets(t, encode(kubeconfig), encode(cert), encode(key))
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		testutil.ExpectEqual(t, name+": host", "https://prod.example.test:6443", config.REST.Host)
		testutil.ExpectEqual(t, name+": token", token, config.REST.BearerToken)
		clientCert := testutil.Must(x509.ParseCertificate(config.EtcdTLS.Certificates[0].Certificate[0]))
		options := x509.VerifyOptions{Roots: config.EtcdTLS.RootCAs, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
		if _, err := clientCert.Verify(options); err != nil || clientCert.IsCA {
			t.Errorf("%s: Verify() = %v and IsCA = %t, expected a valid client certificate", name, err, clientCert.IsCA)
		}
	}
}

func TestLoadConfig_RejectsInvalidSecrets(t *testing.T) {
	cert, key := generateCA()
	_, otherKey := generateCA()
	serverCert, serverKey, err := certutil.GenerateSelfSignedCertKey("etcd", nil, nil)
	testutil.NoError(t, err)
	for _, test := range []struct{ expected, kubeconfig, cert, key string }{
		{"current-context", "", cert, key},
		{"current-context", strings.Replace(kubeconfig, "current-context: c\n", "", 1), cert, key},
		{"see line 10", kubeconfig + "\tx: y\n", cert, key},
		{"not a kubeconfig", kubeconfig + "    {" + token + ": a}: b\n", cert, key},
		{"not base64", kubeconfig + "    client-key-data: " + token + "!\n", cert, key},
		{"base64 twice", base64.StdEncoding.EncodeToString([]byte(kubeconfig)), cert, key},
		{"wrong type", kubeconfig + "    username: [" + token + "]\n", cert, key},
		{"kind must be Config", "apiVersion: v1\nkind: Secret\n", cert, key},
		{"duplicate name", kubeconfig + "- {name: admin, user: {token: " + token + "}}\n", cert, key},
		{"exec or auth-provider", kubeconfig + "    exec: {apiVersion: client.authentication.k8s.io/v1, command: login}\n", cert, key},
		{"must not have tokenFile", kubeconfig + "    tokenFile: token\n", cert, key},
		{"tls.key", kubeconfig, cert, ""},
		{"does not match", kubeconfig, cert, otherKey},
		{"must be etcd's CA", kubeconfig, string(serverCert), string(serverKey)},
	} {
		_, err := loadFromSecrets(t, test.kubeconfig, test.cert, test.key)
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), test.expected) ||
			strings.Contains(err.Error(), token) {
			t.Errorf("LoadConfig = %v, expected BadInput with %q and no token", err, test.expected)
		}
	}
	for name, reason := range map[string]upgrade.Reason{"absent": ReasonNoCredentials, "prod\n": upgrade.ReasonBadInput} {
		if _, err := LoadConfig(t.Context(), fake.NewClientset(), "fleet", name); !errors.Is(err, reason) {
			t.Errorf("LoadConfig(%q) = %v, expected %s", name, err, reason)
		}
	}
}

func FuzzParseKubeconfig(f *testing.F) {
	f.Add(kubeconfig)
	f.Add(kubeconfig + "    tokenFile: token\n")
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parseKubeconfig(map[string][]byte{"value": []byte(text)})
		if err == nil && (c.Host == "" || c.ExecProvider != nil || c.AuthProvider != nil ||
			c.BearerTokenFile+c.CAFile+c.CertFile+c.KeyFile != "") {
			t.Errorf("parseKubeconfig(%q) = %v, expected a host and no local program or file", text, c)
		}
	})
}
