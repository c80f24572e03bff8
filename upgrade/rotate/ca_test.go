package rotate

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

func newTestIssuer() pki.Issuer {
	key, _, _ := pki.GenerateKey(nil)
	return pki.Issuer{Certificate: testutil.Must(certutil.NewSelfSignedCACert(certutil.Config{CommonName: "kubernetes"}, key)), Key: key}
}

// newTestAuthorities returns a rotation of old, as Start and as Revert see it.
func newTestAuthorities(old pki.Issuer, now time.Time) (start, revert authority) {
	periods := validityPeriods{metav1.Duration{Duration: defaultLeafValidity}, metav1.Duration{Duration: defaultCAValidity}}
	data := testutil.Must(newCARecordData(ClusterCA, old, now, periods))
	return testutil.Must(parseAuthority(ClusterCA, data, Start)), testutil.Must(parseAuthority(ClusterCA, data, Revert))
}

func issueTestLeaf(issuer pki.Issuer, usage x509.ExtKeyUsage, validity time.Duration) *x509.Certificate {
	key, _, _ := pki.GenerateKey(nil)
	model := &x509.Certificate{DNSNames: []string{"kubernetes"}, ExtKeyUsage: []x509.ExtKeyUsage{usage}}
	return testutil.Must(issuer.Issue(model, key.Public(), time.Now(), validity))
}

func encodePEM(certificates ...*x509.Certificate) string {
	return string(testutil.Must(certutil.EncodeCertificates(certificates...)))
}

func isChainValid(chain []*x509.Certificate, root pki.Issuer, usage x509.ExtKeyUsage) bool {
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{usage}}
	options.Roots.AddCert(root.Certificate)
	for _, c := range chain[1:] {
		options.Intermediates.AddCert(c)
	}
	_, err := chain[0].Verify(options)
	return err == nil
}

func TestReissue_KeepsEarlierRootsValidForServers(t *testing.T) {
	first := newTestIssuer()
	toSecond, _ := newTestAuthorities(first, time.Now().Add(-time.Minute))
	toThird, backToSecond := newTestAuthorities(toSecond.target, time.Now())
	roots := []pki.Issuer{first, toSecond.target, toThird.target}
	chain := []*x509.Certificate{issueTestLeaf(first, x509.ExtKeyUsageServerAuth, 2*defaultLeafValidity)}
	for i, stage := range []struct {
		authority
		expectedValid  []bool
		expectedLength int
	}{
		{toSecond, []bool{true, true, false}, 2},
		{toSecond, []bool{true, true, false}, 2},
		{toThird, []bool{true, true, true}, 3},
		{backToSecond, []bool{true, true, false}, 2},
	} {
		previous := chain[0]
		chainPEM, _, err := stage.reissue(chain, time.Now())
		testutil.NoError(t, err)
		chain = testutil.Must(certutil.ParseCertsPEM(chainPEM))
		var valid []bool
		for _, root := range roots {
			valid = append(valid, isChainValid(chain, root, x509.ExtKeyUsageServerAuth))
		}
		if !cmp.Equal(stage.expectedValid, valid) || len(chain) != stage.expectedLength {
			t.Errorf("stage %d: the chain has %d certificates, and is valid for the roots %v", i, len(chain), valid)
		}
		if chain[0].NotAfter.Before(previous.NotAfter) || cmp.Equal(chain[0].RawSubjectPublicKeyInfo, previous.RawSubjectPublicKeyInfo) {
			t.Errorf("stage %d: expected a new key, and no expiry before %s, got %s", i, previous.NotAfter, chain[0].NotAfter)
		}
	}
}

func TestNewCARecordData_CrossCertificateAdmitsNoClient(t *testing.T) {
	a, _ := newTestAuthorities(newTestIssuer(), time.Now())
	chain := []*x509.Certificate{issueTestLeaf(a.target, x509.ExtKeyUsageClientAuth, time.Hour), a.cross}
	if !isChainValid(chain, a.target, x509.ExtKeyUsageClientAuth) || isChainValid(chain, a.retiring, x509.ExtKeyUsageClientAuth) {
		t.Error("expected a client certificate of the new CA to be valid for that CA only")
	}
}

func TestBundleEdit_KeepsOtherCAs(t *testing.T) {
	a, _ := newTestAuthorities(newTestIssuer(), time.Now())
	oldCA, newCA, other := a.retiring.Certificate, a.target.Certificate, newTestIssuer().Certificate
	for name, test := range map[string]struct {
		edit            bundleEdit
		input, expected string
	}{
		"add":               {a.addTarget, encodePEM(oldCA, other), encodePEM(oldCA, other, newCA)},
		"add again":         {a.addTarget, "# CAs\n" + encodePEM(newCA, oldCA), "# CAs\n" + encodePEM(newCA, oldCA)},
		"add to unrelated":  {a.addTarget, encodePEM(other), encodePEM(other)},
		"promote":           {a.promoteTarget, encodePEM(oldCA, other, newCA), encodePEM(newCA, oldCA, other)},
		"remove":            {a.removeRetiring, encodePEM(newCA, oldCA, other), encodePEM(newCA, other)},
		"remove the only":   {a.removeRetiring, encodePEM(oldCA), encodePEM(newCA)},
		"remove from empty": {a.removeRetiring, "", ""},
	} {
		if diff := cmp.Diff(test.expected, string(testutil.Must(test.edit.applyToPEM(name, []byte(test.input))))); diff != "" {
			t.Errorf("%s (-expected +actual):\n%s", name, diff)
		}
	}
}

func TestIsNeededBy(t *testing.T) {
	a, revert := newTestAuthorities(newTestIssuer(), time.Now())
	oldCA, newCA := encodePEM(a.retiring.Certificate), encodePEM(a.target.Certificate)
	oldLeaf := encodePEM(issueTestLeaf(a.retiring, x509.ExtKeyUsageClientAuth, time.Hour))
	newChain := encodePEM(issueTestLeaf(a.target, x509.ExtKeyUsageServerAuth, time.Hour), a.cross)
	encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
	for name, test := range map[string]struct {
		text     string
		expected bool
	}{
		"old CA":       {oldCA, true},
		"both CAs":     {oldCA + newCA, false},
		"old leaf":     {oldLeaf + newCA, true},
		"expired leaf": {encodePEM(issueTestLeaf(a.retiring, x509.ExtKeyUsageClientAuth, -time.Minute)), false},
		"new chain":    {newChain, false},
		"other CA":     {encodePEM(newTestIssuer().Certificate), false},
		"indented":     {"ca: |\r\n  " + strings.ReplaceAll(oldCA, "\n", "\r\n  "), true},
		"escaped":      {string(testutil.Must(json.Marshal(oldLeaf))), true},
		"kubeconfig":   {"certificate-authority-data: " + encode(newCA) + "\nclient-certificate-data: " + encode(oldLeaf), true},
		"truncated":    {oldCA[:200] + "-----END CERTIFICATE-----\nLS0tLS1CRUdJTiB", false},
	} {
		secret := testutil.Must(json.Marshal(map[string]any{"data": map[string]string{"key": encode(test.text)}}))
		_, text, err := extractText("Secret", secret)
		if actual := a.isNeededBy(text, time.Now()); actual != test.expected || err != nil {
			t.Errorf("%s: got %t and error %v, expected %t", name, actual, err, test.expected)
		}
	}
	if !revert.isNeededBy(newChain, time.Now()) {
		t.Error("a certificate of the new CA does not prevent a Revert")
	}
}

func TestEditSignerFlags_RestoresExactBytes(t *testing.T) {
	const directory = "/etc/kubernetes/pki"
	text := testutil.Must(os.ReadFile("../kubeadm/testdata/v1.37.4/kube-controller-manager.yaml"))
	edited := testutil.Must(editSignerFlags(testutil.Must(manifests.Parse(text)), directory, true))
	flags := podflags.Parse(edited.Pod(), controllerManager)
	actual := []string{flags["cluster-signing-cert-file"], flags["cluster-signing-key-file"], flags["root-ca-file"]}
	if diff := cmp.Diff([]string{directory + "/" + signerFileName, directory + "/" + signerFileName, directory + "/ca.crt"}, actual); diff != "" {
		t.Errorf("the edited flags (-expected +actual):\n%s", diff)
	}
	if diff := cmp.Diff(string(text), string(testutil.Must(editSignerFlags(edited, directory, false)).Bytes())); diff != "" {
		t.Errorf("the restored manifest (-expected +actual):\n%s", diff)
	}
}

func TestProbe_DistinguishesRejectionFromFailure(t *testing.T) {
	a, _ := newTestAuthorities(newTestIssuer(), time.Now())
	for _, verifiesInHandshake := range []bool{false, true} {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(map[bool]int{true: http.StatusForbidden, false: http.StatusUnauthorized}[a.target.HasIssued(r.TLS.PeerCertificates[0])])
		}))
		server.Config.ErrorLog, server.EnableHTTP2 = log.New(io.Discard, "", 0), verifiesInHandshake
		server.TLS = &tls.Config{ClientAuth: tls.RequestClientCert, ClientCAs: x509.NewCertPool()}
		server.TLS.ClientCAs.AddCert(a.target.Certificate)
		if verifiesInHandshake {
			server.TLS.ClientAuth = tls.RequireAndVerifyClientCert
		}
		server.StartTLS()
		e := endpoint{address: server.Listener.Addr().String(), host: host.Local(), commonName: probeUser, verifiesInHandshake: verifiesInHandshake}
		if err := errors.Join(e.expectAccepted(t.Context(), a.target, true), e.expectAccepted(t.Context(), a.retiring, false)); err != nil {
			t.Errorf("verifiesInHandshake %t: %v", verifiesInHandshake, err)
		}
		if err := e.expectAccepted(t.Context(), a.target, false); !errors.Is(err, upgrade.ReasonProgressing) {
			t.Errorf("expected an error that the server accepts the CA, got %v", err)
		}
		server.Close()
		if e.expectAccepted(t.Context(), a.retiring, false) == nil {
			t.Error("a closed port counts as a rejection")
		}
	}
}

func TestCheckReplaceable_RejectsCA(t *testing.T) {
	ca, other := newTestIssuer(), newTestIssuer()
	a, _ := newTestAuthorities(ca, time.Now())
	directory := t.TempDir()
	testutil.NoError(t, os.WriteFile(filepath.Join(directory, "front-proxy-ca.crt"), []byte(encodePEM(other.Certificate)), 0o600))
	l := caLayout{node: node{Machine: kubeadm.Machine{Host: host.Local()}, certificatesDir: directory}, caPath: directory + "/ca"}
	testutil.NoError(t, l.checkReplaceable(t.Context(), ca, ca.Certificate))
	for name, test := range map[string]struct {
		current, first *x509.Certificate
		expected       upgrade.Reason
	}{
		"different":    {ca.Certificate, other.Certificate, diagnose.ReasonCADiffers},
		"intermediate": {a.cross, a.cross, ReasonNotRotatable},
		"shared":       {other.Certificate, other.Certificate, ReasonNotRotatable},
	} {
		if err := l.checkReplaceable(t.Context(), pki.Issuer{Certificate: test.current}, test.first); !errors.Is(err, test.expected) {
			t.Errorf("%s: expected reason %s, got %v", name, test.expected, err)
		}
	}
}

// clockHost is a machine whose clock is ahead by offset.
type clockHost struct {
	host.Host
	offset time.Duration
}

func (h clockHost) Run(context.Context, host.Command) ([]byte, error) {
	return fmt.Appendln(nil, time.Now().Add(h.offset).Unix()), nil
}

func TestCheckClocks(t *testing.T) {
	for _, test := range []struct {
		offsets  [2]time.Duration
		expected error
	}{
		{[2]time.Duration{0, 4 * time.Minute}, nil},
		{[2]time.Duration{time.Hour, time.Hour}, nil},
		{[2]time.Duration{-4 * time.Minute, 4 * time.Minute}, ReasonNotRotatable},
	} {
		machines := []kubeadm.Machine{{Name: "cp1", Host: clockHost{offset: test.offsets[0]}}, {Name: "w1", Host: clockHost{offset: test.offsets[1]}}}
		if err := checkClocks(t.Context(), machines); !errors.Is(err, test.expected) {
			t.Errorf("offsets %v: got %v, expected %v", test.offsets, err, test.expected)
		}
	}
}

func TestCheckSigner_RejectsCopyOfCA(t *testing.T) {
	ca, directory := newTestIssuer(), t.TempDir()
	for name, issuer := range map[string]pki.Issuer{"ca.crt": ca, "copy.crt": ca, "other.crt": newTestIssuer()} {
		testutil.NoError(t, os.WriteFile(filepath.Join(directory, name), []byte(encodePEM(issuer.Certificate)), 0o600))
	}
	for name, expected := range map[string]error{"ca.crt": nil, "other.crt": nil, "copy.crt": ReasonNotRotatable} {
		flags := map[string]skew.Flags{controllerManager: {"cluster-signing-kubelet-client-cert-file": filepath.Join(directory, name)}}
		l := caLayout{node: node{Machine: kubeadm.Machine{Host: host.Local()}, flags: flags}, caPath: directory + "/ca"}
		if err := l.checkSigner(t.Context(), ca); !errors.Is(err, expected) {
			t.Errorf("%s: got %v, expected %v", name, err, expected)
		}
	}
}
