package credentials

import (
	"context"
	"crypto/x509"
	"io"
	"io/fs"
	"net"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

// overlayHost returns content for the file at path, or ErrNotExist if content is empty. The real file is unchanged.
type overlayHost struct {
	host.Host
	path, content string
}

func (h overlayHost) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	switch {
	case name != h.path:
		return h.Host.Open(ctx, name)
	case h.content == "":
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	return io.NopCloser(strings.NewReader(h.content)), nil
}

func testCertificateUses(t *testing.T, c *lab.Cluster) {
	n := c.Node("cp1")
	waitForFindings(t, n, n.Host(), diagnose.Upgrade{})
	readFile := func(name string) string { return n.ReadFile(t, kubernetesDir+name) }
	keepAll := func(*x509.Certificate) {}
	const unsuitable, untrusted = " CertificateUnsuitable ", " CertificateUntrusted "
	for name, test := range map[string]struct {
		file, content string
		expected      []string
	}{
		"another key": {"pki/apiserver.key", readFile("pki/etcd/peer.key"),
			[]string{"critical" + unsuitable + "pki/apiserver.crt"}},
		"missing key":              {"pki/etcd/peer.key", "", []string{"critical CertificateUnreadable pki/etcd/peer.key"}},
		"missing super-admin.conf": {"super-admin.conf", "", nil},
		"peer without clientAuth": {"pki/etcd/peer.crt", reissueCertificate(t, n, "etcd/peer", "etcd/ca", func(c *x509.Certificate) {
			c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
		}), []string{"critical" + unsuitable + "pki/etcd/peer.crt"}},
		"etcd without the address that the apiserver dials": {"pki/etcd/server.crt",
			reissueCertificate(t, n, "etcd/server", "etcd/ca", func(c *x509.Certificate) {
				c.IPAddresses = []net.IP{net.ParseIP(n.IP)}
			}), []string{"critical" + untrusted + "pki/etcd/server.crt"}},
		"apiserver without the Service's address": {"pki/apiserver.crt",
			reissueCertificate(t, n, "apiserver", "ca", func(c *x509.Certificate) {
				c.IPAddresses = c.IPAddresses[1:]
			}), []string{"warning" + untrusted + "pki/apiserver.crt"}},
		"kubeconfig dials an unknown name": {"admin.conf", strings.Replace(readFile("admin.conf"), lab.Endpoint, "api.test:6443", 1),
			[]string{"warning" + untrusted + "pki/apiserver.crt"}},
		"kubelet client of another CA": {"pki/apiserver-kubelet-client.crt",
			reissueCertificate(t, n, "apiserver-kubelet-client", "etcd/ca", keepAll),
			[]string{"critical" + untrusted + "pki/apiserver-kubelet-client.crt"}},
		"front-proxy client with another name": {"pki/front-proxy-client.crt",
			reissueCertificate(t, n, "front-proxy-client", "front-proxy-ca", func(c *x509.Certificate) {
				c.Subject.CommonName = "other"
			}), []string{"critical" + unsuitable + "pki/front-proxy-client.crt"}},
		"scheduler as another user": {"scheduler.conf", readFile("controller-manager.conf"),
			[]string{"warning" + unsuitable + "scheduler.conf"}},
		"kubelet as administrator": {"kubelet.conf", readFile("admin.conf"), []string{"warning" + unsuitable + "kubelet.conf"}},
		"kubelet as another node": {"kubelet.conf",
			n.Run(t, "sh", "-c", "kubeadm kubeconfig user --org=system:nodes --client-name=system:node:cp9 2>/dev/null"),
			[]string{"critical" + unsuitable + "kubelet.conf"}},
	} {
		t.Run(name, func(t *testing.T) {
			waitForFindings(t, n, overlayHost{n.Host(), kubernetesDir + test.file, test.content}, diagnose.Upgrade{}, test.expected...)
		})
	}
	version := parseVersion(t)
	waitForFindings(t, n, overlayHost{n.Host(), kubernetesDir + "kubelet.conf", readFile("admin.conf")},
		diagnose.Upgrade{To: version, Kubeadm: version, ControlPlaneOnly: true}, "critical"+unsuitable+"kubelet.conf")
}
