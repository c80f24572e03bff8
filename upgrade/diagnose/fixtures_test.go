package diagnose_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"io/fs"
	"log"
	"math/big"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/version"
	fakediscovery "k8s.io/client-go/discovery/fake"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

const year = 365 * 24 * time.Hour

func mustParseVersion(text string) skew.Version { return testutil.Must(skew.ParseKubernetes(text)) }

func observeReport(t *testing.T, c diagnose.Cluster, u diagnose.Upgrade) diagnose.Report {
	t.Helper()
	observation, err := diagnose.Observe(t.Context(), c, diagnose.Options{Upgrade: u, Timeout: time.Minute})
	testutil.NoError(t, err)
	return observation.Report()
}

// assertFindings compares the findings of severity Warning and above, in order.
// Each is formatted as "severity Reason subject", with " <N" appended if finding N is its cause.
func assertFindings(t *testing.T, r diagnose.Report, expected ...string) {
	t.Helper()
	var actual []string
	for _, f := range r.Findings {
		if line := fmt.Sprint(f.Severity, " ", f.Reason, " ", f.Subject); f.CausedBy > 0 {
			actual = append(actual, fmt.Sprint(line, " <", f.CausedBy))
		} else if f.Severity != upgrade.Info && f.Reason != skew.ReasonEndOfLife { // EndOfLife depends on the current date.
			actual = append(actual, line)
		}
	}
	if diff := cmp.Diff(expected, actual); diff != "" {
		t.Errorf("%s\n%v", diff, r)
	}
}

// newFakeCluster returns a cluster with a fake clientset that reports gitVersion and holds objects.
func newFakeCluster(gitVersion string, objects ...runtime.Object) diagnose.Cluster {
	client := fake.NewSimpleClientset(objects...)
	client.Discovery().(*fakediscovery.FakeDiscovery).FakedServerVersion = &version.Info{GitVersion: gitVersion, Minor: "28+"}
	return diagnose.Cluster{Client: client}
}

func newNode(name, kubelet string, ready corev1.ConditionStatus, labels ...string) *corev1.Node {
	n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{}}}
	n.Status.NodeInfo.KubeletVersion = kubelet
	n.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}
	for _, label := range labels {
		n.Labels["node-role.kubernetes.io/"+label] = ""
	}
	return n
}

func newMirrorPod(component skew.Component, node, tag string, args ...string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: string(component) + "-" + node, Namespace: "kube-system",
			Labels:      map[string]string{"component": string(component)},
			Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "hash"},
		},
		Spec: corev1.PodSpec{
			NodeName:   node,
			Containers: []corev1.Container{{Name: string(component), Image: "example.test/image:" + tag, Command: args}},
		},
	}
}

func newConfigMap(name, key, text string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "kube-system"}, Data: map[string]string{key: text}}
}

// fakeHost is a host with files and no processes. Its write methods panic. If err is set, every read returns it.
type fakeHost struct {
	host.Host
	files fstest.MapFS
	err   error
	// kubeletProcess is the output of the command that prints the running kubelet's arguments and variables.
	kubeletProcess string
}

func newMachine(name string, files map[string]string) diagnose.Machine {
	h := fakeHost{files: fstest.MapFS{}}
	for name, text := range files {
		if !path.IsAbs(name) {
			name = "/etc/kubernetes/pki/" + name
		}
		h.files[name[1:]] = &fstest.MapFile{Data: []byte(text), Mode: 0o600}
	}
	return diagnose.Machine{Name: name, Host: h}
}

func (h fakeHost) Open(_ context.Context, name string) (io.ReadCloser, error) {
	if h.err != nil {
		return nil, h.err
	}
	return h.files.Open(name[1:])
}

func (h fakeHost) Stat(_ context.Context, name string) (host.File, error) {
	info, err := h.files.Stat(name[1:])
	if h.err != nil {
		err = h.err
	}
	if err != nil {
		return host.File{}, err
	}
	return host.File{Name: info.Name(), Size: info.Size(), Mode: info.Mode()}, nil
}

func (h fakeHost) ReadDir(ctx context.Context, name string) (files []host.File, err error) {
	if h.err != nil {
		return nil, h.err
	}
	entries, err := h.files.ReadDir(name[1:])
	for _, entry := range entries {
		files = append(files, testutil.Must(h.Stat(ctx, path.Join(name, entry.Name()))))
	}
	return files, err
}

func (h fakeHost) Run(context.Context, host.Command) ([]byte, error) {
	return []byte(h.kubeletProcess), h.err
}

func (fakeHost) Dial(context.Context, string, string) (net.Conn, error) { return nil, fs.ErrNotExist }

// keyPair is a certificate and its private key.
type keyPair struct {
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// issue returns a certificate that has been valid for a year and expires after validFor.
// The zero keyPair issues a self-signed CA. All such CAs have the same subject.
func (p keyPair) issue(validFor time.Duration, names ...string) keyPair {
	ca := p
	key := testutil.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotBefore: time.Now().Add(-year), NotAfter: time.Now().Add(validFor),
		Subject: pkix.Name{CommonName: "leaf"}, DNSNames: names, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	if len(names) > 0 && strings.HasPrefix(names[0], "system:") {
		template.Subject.CommonName, template.DNSNames = names[0], nil
	}
	if ca.cert == nil {
		template.Subject.CommonName, template.IsCA, template.BasicConstraintsValid = "kubernetes", true, true
		ca = keyPair{template, key}
	}
	der := testutil.Must(x509.CreateCertificate(rand.Reader, template, ca.cert, &key.PublicKey, ca.key))
	return keyPair{testutil.Must(x509.ParseCertificate(der)), key}
}

func newCA() keyPair { return keyPair{}.issue(9 * year) }

func (p keyPair) pem() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.cert.Raw}))
}

func (p keyPair) publicPEM() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: p.cert.RawSubjectPublicKeyInfo}))
}

// startFakeAPIServer returns the address of a healthy apiserver without objects that presents pair.
// It calls onRequest, if that is not nil, before it responds.
func startFakeAPIServer(t *testing.T, pair keyPair, onRequest func(*http.Request)) string {
	s := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if onRequest != nil {
			onRequest(r)
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"gitVersion": "v1.33.4"}`)
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{pair.cert.Raw}, PrivateKey: pair.key}}}
	s.StartTLS()
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}
