package kubeadm

import (
	"io/fs"
	"os"
	"path"
	"testing"
	"time"

	"golang.org/x/crypto/nacl/secretbox"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// readStoredBundle opens an encrypted archive whose bundle has version 1, which every later release must read.
// kubeadm 1.36.8 generated the certificates, kubeconfigs and manifests. Never edit the fixture.
func readStoredBundle(t *testing.T) bundle {
	t.Helper()
	identities := testutil.Must(archive.ParseIdentities(testutil.Must(os.ReadFile("testdata/bundle-1.identity"))))
	stored := archive.Archive{Store: archive.Directory("testdata/bundle-1"), Identities: identities}
	point := testutil.Must(stored.Select(t.Context(), archive.Target{}))
	return testutil.Must(decodeBundle(testutil.Must(point.Attachment(t.Context(), BundleAttachment))))
}

func TestDecodeBundle_StoredArchive(t *testing.T) {
	b := readStoredBundle(t)
	testutil.ExpectEqual(t, "the node", nodeInfo{
		Name: "cp1", ManifestDir: "/etc/kubernetes/manifests", Address: "192.0.2.11:6443",
		RuntimeEndpoint: "unix:///run/containerd/containerd.sock",
	}, b.Node)
	testutil.ExpectEqual(t, "the cluster ID", etcdutil.ID(0xcdf818194e3a8c32), b.ClusterID)
	testutil.ExpectEqual(t, "the number of files", 33, len(b.files))
	testutil.ExpectEqual(t, "the modes of the CA's files", []fs.FileMode{0o644, 0o600},
		[]fs.FileMode{b.files["/etc/kubernetes/pki/ca.crt"].mode, b.files["/etc/kubernetes/pki/ca.key"].mode})

	var configuration struct{ Kind, KubernetesVersion string }
	testutil.NoError(t, yaml.Unmarshal(b.clusterConfiguration, &configuration))
	testutil.ExpectEqual(t, "kubeadm's configuration", "ClusterConfiguration v1.36.8", configuration.Kind+" "+configuration.KubernetesVersion)

	var usage encryptionUsage
	var nonce [24]byte
	key := [32]byte([]byte("this key only protects a fixture"))
	usage.visit([]byte("/registry/secrets/default/s"),
		secretbox.Seal(append([]byte("k8s:enc:secretbox:v1:key1:"), nonce[:]...), []byte("secret"), &nonce, &key))
	testutil.ExpectEqual(t, "the numbers of missing keys without and with the encryption configuration", []int{1, 0}, []int{
		len(usage.listMissingKeys(nil)), len(usage.listMissingKeys(b.files["/etc/kubernetes/encryption/config.yaml"].content)),
	})
}

func TestBundle_StoredArchiveRebuildsAnotherNode(t *testing.T) {
	source := readStoredBundle(t)
	sourceFiles := bundleHost{bundle: &source}
	rebuilt := testutil.Must(source.translateConfiguration(nodeIdentity{name: "cp9", address: "192.0.2.99"}))
	// The fixture's CAs expire, so the time is fixed.
	testutil.NoError(t, rebuilt.reissueCredentials(t.Context(), source.getIdentity(), time.Date(2027, time.June, 1, 0, 0, 0, 0, time.UTC)))

	const certificatesDirectory = "/etc/kubernetes/pki"
	for _, file := range pki.KubeadmFiles {
		name := path.Join(certificatesDirectory, file.Name)
		if path.Ext(name) == ".conf" {
			name = path.Join("/etc/kubernetes", file.Name)
		}
		ca := testutil.Must(pki.LoadIssuer(t.Context(), sourceFiles, path.Join(certificatesDirectory, file.CA)))
		c := testutil.Must(pki.LoadCredential(t.Context(), bundleHost{bundle: &rebuilt}, name))
		testutil.ExpectEqual(t, name+" matches its key and its CA", true, c.MatchesKey() && ca.HasIssued(c.Chain[0]))
		if file.Name == "etcd/peer.crt" {
			testutil.NoError(t, c.Chain[0].VerifyHostname("192.0.2.99"))
		}
	}
}
