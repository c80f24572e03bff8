package kubeadm

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// rootedHost reads the files below root as those of a node.
type rootedHost struct {
	host.Host
	root string
}

func (h rootedHost) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	return host.Local().Open(ctx, h.root+name)
}

func (h rootedHost) Stat(ctx context.Context, name string) (host.File, error) {
	return host.Local().Stat(ctx, h.root+name)
}

func (h rootedHost) ReadDir(ctx context.Context, name string) ([]host.File, error) {
	return host.Local().ReadDir(ctx, h.root+name)
}

func writeTestFiles(t *testing.T, root string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		testutil.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o700))
		testutil.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(content), 0o600))
	}
}

// newNodeCredentials returns a CA, and the peer certificate and the kubelet's certificate of cp1 at 192.0.2.11.
func newNodeCredentials() map[string]string {
	newKey := func() (*ecdsa.PrivateKey, string) {
		key := testutil.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
		return key, string(testutil.Must(keyutil.MarshalPrivateKeyToPEM(key)))
	}
	encode := func(c *x509.Certificate) string { return string(testutil.Must(certutil.EncodeCertificates(c))) }
	caKey, caKeyPEM := newKey()
	ca := pki.Issuer{Certificate: testutil.Must(certutil.NewSelfSignedCACert(certutil.Config{CommonName: "ca"}, caKey)), Key: caKey}
	issue := func(subject pkix.Name, model x509.Certificate) (certificatePEM, keyPEM string) {
		key, keyPEM := newKey()
		model.RawSubject = testutil.Must(asn1.Marshal(subject.ToRDNSequence()))
		return encode(testutil.Must(ca.Issue(&model, key.Public(), time.Now(), time.Hour))), keyPEM
	}
	peer, peerKey := issue(pkix.Name{CommonName: "cp1"}, x509.Certificate{
		DNSNames: []string{"cp1", "localhost"}, IPAddresses: []net.IP{net.ParseIP("192.0.2.11"), net.ParseIP("127.0.0.1")},
	})
	client, clientKey := issue(pkix.Name{CommonName: "system:node:cp1", Organization: []string{"system:nodes"}}, x509.Certificate{})
	return map[string]string{
		"/etc/kubernetes/pki/ca.crt": encode(ca.Certificate), "/etc/kubernetes/pki/ca.key": caKeyPEM,
		"/etc/kubernetes/pki/etcd/peer.crt": peer, "/etc/kubernetes/pki/etcd/peer.key": peerKey, kubeletClientPath: client + clientKey,
	}
}

// collectTestBundle collects a node that has an encryption configuration and an audit log in volumes of their own.
func collectTestBundle(t *testing.T) bundle {
	t.Helper()
	h, files := rootedHost{root: t.TempDir()}, newNodeCredentials()
	for _, pod := range controlPlanePodNames {
		files["/etc/kubernetes/manifests/"+pod+".yaml"] = string(loadManifest(t, "v1.36.8", pod).Bytes())
	}
	files["/etc/kubernetes/manifests/kube-apiserver.yaml"] = string(loadManifest(t, "v1.36.8", apiServer,
		"    - kube-apiserver\n", "    - kube-apiserver\n    - --encryption-provider-config=/keys/encryption.yaml\n"+
			"    - --audit-log-path=/log/audit.log\n    - --oidc-ca-file=/etc/ssl/certs/oidc.pem\n    - --api-audiences=https://192.0.2.11\n",
		"    volumeMounts:\n", "    volumeMounts:\n    - {name: keys, mountPath: /keys, readOnly: true}\n    - {name: log, mountPath: /log}\n",
		"  volumes:\n", "  volumes:\n  - {name: keys, hostPath: {path: /srv/keys}}\n  - {name: log, hostPath: {path: /var/log/audit}}\n").Bytes())
	maps.Copy(files, map[string]string{
		"/srv/keys/encryption.yaml": "keys", "/srv/keys/nested/included.yaml": "x", "/srv/keys/.hidden": "x",
		"/var/log/audit/audit.log": "x", "/etc/ssl/certs/oidc.pem": "x", "/etc/ssl/certs/other.pem": "x", "/var/lib/etcd/member/snap/db": "x",
		kubeletKubeconfigPath: "clusters:\n- cluster:\n    server: https://192.0.2.11:6443\n",
		kubeletFlagsPath:      `KUBELET_KUBEADM_ARGS="--node-ip=192.0.2.11 --provider-id=aws://i-1 --cluster-dns=192.0.2.110"`,
	})
	writeTestFiles(t, h.root, files)
	info := nodeInfo{Name: "cp1", ManifestDir: defaultManifestDir, Address: "192.0.2.11:6443"}
	return testutil.Must(collectBundle(t.Context(), h, info, testutil.Must(manifests.ObserveDir(t.Context(), manifests.Node{Host: h}))))
}

func TestCollectBundle_SelectsFilesAndEncodesThemReproducibly(t *testing.T) {
	b := collectTestBundle(t)
	testutil.ExpectEqual(t, "the files", []string{
		kubeletKubeconfigPath, "/etc/kubernetes/manifests/etcd.yaml", "/etc/kubernetes/manifests/kube-apiserver.yaml",
		"/etc/kubernetes/manifests/kube-controller-manager.yaml", "/etc/kubernetes/manifests/kube-scheduler.yaml",
		"/etc/kubernetes/pki/ca.crt", "/etc/kubernetes/pki/ca.key", "/etc/kubernetes/pki/etcd/peer.crt", "/etc/kubernetes/pki/etcd/peer.key",
		"/etc/ssl/certs/oidc.pem", "/srv/keys/encryption.yaml", "/srv/keys/nested/included.yaml", kubeletFlagsPath, kubeletClientPath,
	}, slices.Sorted(maps.Keys(b.files)))
	b.clusterConfiguration = []byte("kind: ClusterConfiguration\n")
	encoded := testutil.Must(b.encode())
	testutil.ExpectEqual(t, "the encoding of the decoded bundle", encoded, testutil.Must(testutil.Must(decodeBundle(encoded)).encode()))
}

func TestDecodeBundle_RejectsInvalidArchives(t *testing.T) {
	encode := func(version int, name string) []byte {
		return testutil.Must(bundle{bundleHeader: bundleHeader{Version: version}, files: map[string]bundleFile{name: {}}}.encode())
	}
	for expected, data := range map[string][]byte{
		"no valid entry": {}, "unexpected EOF": encode(1, "/a")[:600], "format version 2": encode(2, "/a"),
		"clean relative path": encode(1, "/etc/../a"),
	} {
		if _, err := decodeBundle(data); upgrade.ClassOf(err) != upgrade.Invalid || !strings.Contains(err.Error(), expected) {
			t.Errorf("got error %v, expected an Invalid one with %q", err, expected)
		}
	}
}

func TestBundle_TranslatesNameAddressAndCertificates(t *testing.T) {
	source := collectTestBundle(t)
	rebuilt := testutil.Must(source.translateConfiguration(nodeIdentity{name: "cp9", address: "192.0.2.99", overridesHostname: true}))
	testutil.NoError(t, rebuilt.reissueCredentials(t.Context(), source.getIdentity(), time.Now()))

	var remaining []string
	for _, file := range rebuilt.files {
		for line := range strings.Lines(string(file.content)) {
			if replaceAddress(line, "192.0.2.11", "") != line || strings.Contains(line, "=cp1") {
				remaining = append(remaining, strings.TrimSpace(line))
			}
		}
	}
	testutil.ExpectEqual(t, "the lines with the old identity", []string{"- --api-audiences=https://192.0.2.11"}, remaining)
	testutil.ExpectEqual(t, "the kubelet's flags", `KUBELET_KUBEADM_ARGS="--hostname-override=cp9 --node-ip=192.0.2.99  --cluster-dns=192.0.2.110"`,
		string(rebuilt.files[kubeletFlagsPath].content))

	files := bundleHost{bundle: &rebuilt}
	ca := testutil.Must(pki.LoadIssuer(t.Context(), files, "/etc/kubernetes/pki/ca"))
	for name, expected := range map[string]string{
		"/etc/kubernetes/pki/etcd/peer.crt": "CN=cp9 [localhost cp9] [127.0.0.1 192.0.2.99]",
		kubeletClientPath:                   "CN=system:node:cp9,O=system:nodes [] []",
	} {
		c, old := testutil.Must(pki.LoadCredential(t.Context(), files, name)), testutil.Must(pki.LoadCredential(t.Context(), bundleHost{bundle: &source}, name))
		testutil.NoError(t, c.Chain[0].CheckSignatureFrom(ca.Certificate))
		testutil.ExpectEqual(t, name, expected, fmt.Sprint(c.Chain[0].Subject, c.Chain[0].DNSNames, c.Chain[0].IPAddresses))
		testutil.ExpectEqual(t, name+" has a new key", true, c.MatchesKey() && !c.PublicKey.(*ecdsa.PublicKey).Equal(old.PublicKey))
	}
}

func TestBundle_ExternalCAPermitsOnlyTheSameNode(t *testing.T) {
	source := collectTestBundle(t)
	delete(source.files, "/etc/kubernetes/pki/ca.key")
	for name, isRejected := range map[string]bool{"cp1": false, "cp9": true} {
		rebuilt := testutil.Must(source.translateConfiguration(nodeIdentity{name: name, address: "192.0.2.11"}))
		err := rebuilt.reissueCredentials(t.Context(), source.getIdentity(), time.Now())
		testutil.ExpectEqual(t, name+" is rejected", []bool{isRejected, isRejected}, []bool{err != nil, errors.Is(err, ReasonKeyMismatch)})
	}
}

func TestReplaceAddress_MatchesWholeAddresses(t *testing.T) {
	testutil.ExpectEqual(t, "IPv4", "https://10.0.0.2:2379,10.0.0.11,110.0.0.1", replaceAddress("https://10.0.0.1:2379,10.0.0.11,110.0.0.1", "10.0.0.1", "10.0.0.2"))
	testutil.ExpectEqual(t, "IPv6", "https://[fd00::2]:2379,fd00::11,[::1]", replaceAddress("https://[fd00::1]:2379,fd00::11,[::1]", "fd00::1", "fd00::2"))
}

func FuzzBundle(f *testing.F) {
	f.Add(testutil.Must(bundle{bundleHeader: bundleHeader{Version: bundleVersion}, files: map[string]bundleFile{kubeletFlagsPath: {}}}.encode()))
	f.Fuzz(func(t *testing.T, data []byte) {
		b, err := decodeBundle(data)
		if err != nil {
			return
		}
		if translated, err := b.translateConfiguration(nodeIdentity{name: "cp9", address: "192.0.2.99"}); err == nil {
			testutil.ExpectEqual(t, "the number of files", len(b.files), len(translated.files))
		}
	})
}
