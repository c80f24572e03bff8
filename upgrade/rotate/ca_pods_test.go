package rotate

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

// kubeconfigHost has content at every path, or no file if content is empty.
type kubeconfigHost struct {
	host.Host
	content string
	modTime time.Time
}

func (h kubeconfigHost) Stat(context.Context, string) (host.File, error) {
	if h.content == "" {
		return host.File{}, fs.ErrNotExist
	}
	return host.File{ModTime: h.modTime}, nil
}

func (h kubeconfigHost) Open(ctx context.Context, filePath string) (io.ReadCloser, error) {
	_, err := h.Stat(ctx, filePath)
	return io.NopCloser(strings.NewReader(h.content)), err
}

func TestMayHoldRetiringKubeconfig(t *testing.T) {
	const adminPath = "/etc/kubernetes/admin.conf"
	created, replaced := time.Now().Add(-2*time.Hour), time.Now().Add(-time.Hour)
	before, during, after := created.Add(-time.Hour), created.Add(time.Minute), replaced.Add(time.Second)
	start, revert := newTestAuthorities(newTestIssuer(), created)
	oldCA := encodePEM(start.retiring.Certificate)
	bothCAs := oldCA + encodePEM(start.target.Certificate)
	for name, test := range map[string]struct {
		phase             Phase
		hostPath, content string
		started           time.Time
		expected          bool
	}{
		"complete, earlier pod":     {Complete, adminPath, bothCAs, before, true},
		"complete, same second":     {Complete, "/etc/kubernetes//super-admin.conf", bothCAs, replaced.Truncate(time.Second), true},
		"complete, restarted pod":   {Complete, adminPath, bothCAs, after, false},
		"complete, deleted file":    {Complete, adminPath, "", after, true},
		"complete, other file":      {Complete, "/etc/hosts", bothCAs, before, false},
		"revert, earlier pod":       {Revert, adminPath, bothCAs, before, false},
		"revert, pod of the new CA": {Revert, adminPath, bothCAs, during, true},
		"revert, restarted pod":     {Revert, adminPath, bothCAs, after, false},
		"revert, after the drop":    {Revert, adminPath, oldCA, during, false},
	} {
		var pod corev1.Pod
		pod.Spec.Volumes = []corev1.Volume{{}, {HostPath: &corev1.HostPathVolumeSource{Path: test.hostPath}}}
		running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(test.started)}}
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{}, {State: running}}
		h, a := kubeconfigHost{content: test.content, modTime: replaced}, map[Phase]authority{Complete: start, Revert: revert}[test.phase]
		testutil.ExpectEqual(t, name, test.expected, testutil.Must(Rotation{Phase: test.phase}.mayHoldRetiringKubeconfig(t.Context(), h, &pod, a)))
	}
}

func TestCheckCrossCertificate(t *testing.T) {
	a, _ := newTestAuthorities(newTestIssuer(), time.Now())
	previous := issueTestLeaf(a.retiring, x509.ExtKeyUsageServerAuth, time.Hour)
	chainPEM, keyPEM, err := a.reissue([]*x509.Certificate{previous}, time.Now())
	testutil.NoError(t, err)
	for chainLength, expected := range map[int]error{2: nil, 1: ReasonCredentialInUse} {
		certificate := testutil.Must(tls.X509KeyPair(chainPEM, keyPEM))
		certificate.Certificate = certificate.Certificate[:chainLength]
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
		server.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
		server.StartTLS()
		e := endpoint{address: server.Listener.Addr().String(), host: host.Local(), commonName: probeUser}
		if err := a.checkCrossCertificate(t.Context(), e, []string{"default/web"}); !errors.Is(err, expected) {
			t.Errorf("a chain of %d certificates: got %v, expected %v", chainLength, err, expected)
		}
		server.Close()
	}
}
