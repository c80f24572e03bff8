package kubeadm

import (
	"context"
	"encoding/pem"
	"fmt"
	"path"
	"slices"

	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// rotatedClientPath is where a kubelet stores the client certificate that it has requested, followed by its key.
const rotatedClientPath = "/var/lib/kubelet/pki/kubelet-client-current.pem"

// loadKubeletCredentials returns the kubelet's client certificates. If kubelet.conf embeds one, the kubelet needs that
// to start, although it then uses the one that it has rotated.
func loadKubeletCredentials(ctx context.Context, h host.Host) (credentials []*pki.Credential, err error) {
	text, err := host.ReadFile(ctx, h, kubeletKubeconfigPath, maxFileSize)
	if err != nil {
		return nil, classifyRenewalError(err)
	}
	paths := []string{kubeletKubeconfigPath, rotatedClientPath}
	if config, err := clientcmd.Load(text); err == nil { // LoadCredential reports the error.
		user, _ := pki.SelectCurrentContext(config)
		if user != nil && user.ClientCertificate != "" && user.ClientCertificate == user.ClientKey {
			paths[1] = resolveKubeconfigPath(kubeletKubeconfigPath, user.ClientCertificate)
		}
	}
	for _, filePath := range paths {
		c, err := pki.LoadCredential(ctx, h, filePath)
		if err != nil {
			return nil, classifyRenewalError(err)
		}
		if c != nil {
			c.CAPath, credentials = pki.ClusterCA, append(credentials, c)
		}
	}
	return credentials, nil
}

// extractKeys returns the PEM blocks of content that are not certificates.
func extractKeys(content []byte) (keys []byte) {
	for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != certutil.CertificateBlockType {
			keys = append(keys, pem.EncodeToMemory(block)...)
		}
	}
	return keys
}

// resolveKubeconfigPath resolves a path in the kubeconfig at kubeconfigPath, which may be relative to that file.
func resolveKubeconfigPath(kubeconfigPath, reference string) string {
	if path.IsAbs(reference) {
		return reference
	}
	return path.Join(path.Dir(kubeconfigPath), reference)
}

// checkKubeletIdentity rejects a certificate that the CA has not issued to this node. A renewal copies the subject and
// the names, so whoever can write the node's file could otherwise obtain any identity.
func checkKubeletIdentity(c *pki.Credential, nodeName string, issuer pki.Issuer) error {
	leaf, expected := c.Chain[0], "system:node:"+nodeName
	var problem string
	switch {
	case leaf.CheckSignatureFrom(issuer.Certificate) != nil:
		problem = "the cluster's CA has not signed the kubelet's certificate"
	case leaf.Subject.CommonName != expected || !slices.Equal(leaf.Subject.Organization, []string{"system:nodes"}):
		problem = fmt.Sprintf("the kubelet's certificate has subject %q, expected CN=%s,O=system:nodes", leaf.Subject, expected)
	default:
		return nil
	}
	return upgrade.Invalidf(ReasonWrongInventory, "%s", problem).On(c.Path).
		WithHint("check the machine's name and address, or join it to the cluster again")
}
