// Package pki reads, issues and publishes the certificates of a kubeadm node, for renewal and for CA rotation.
package pki

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"io/fs"
	"path"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

// The paths of kubeadm's CAs in the certificates directory, without the extension.
const (
	ClusterCA    = "ca"
	EtcdCA       = "etcd/ca"
	FrontProxyCA = "front-proxy-ca"
)

const (
	// MaxFileSize limits a certificate, key or kubeconfig file.
	MaxFileSize = 1 << 20
	// keyMismatchReason is the value of kubeadm.ReasonKeyMismatch.
	keyMismatchReason upgrade.Reason = "CertificateKeyMismatch"
)

// KubeadmFiles lists the files that kubeadm renews, with their CAs.
var KubeadmFiles = []struct{ Name, CA string }{
	{"apiserver.crt", ClusterCA}, {"apiserver-kubelet-client.crt", ClusterCA}, {"front-proxy-client.crt", FrontProxyCA},
	{"apiserver-etcd-client.crt", EtcdCA}, {"etcd/server.crt", EtcdCA}, {"etcd/peer.crt", EtcdCA}, {"etcd/healthcheck-client.crt", EtcdCA},
	{"admin.conf", ClusterCA}, {"super-admin.conf", ClusterCA}, {"controller-manager.conf", ClusterCA}, {"scheduler.conf", ClusterCA},
}

// Credential is a certificate file, or a kubeconfig that embeds a certificate.
type Credential struct {
	Path    string
	Content []byte
	// CAPath is the path of its CA's files, without the extension. The caller of [LoadCredential] sets it.
	CAPath string
	Chain  []*x509.Certificate
	// PublicKey belongs to the private key on disk. It differs from the
	// certificate's if kubeadm was interrupted between its two writes.
	PublicKey crypto.PublicKey
	// Kubeconfig is nil for a certificate file.
	Kubeconfig *clientcmdapi.Config
}

// LoadCredential reads a kubeconfig (.conf), a certificate with its key beside it (.crt), or a file with both (.pem).
// It returns nil if the file is missing or embeds no certificate.
func LoadCredential(ctx context.Context, h host.Host, filePath string) (*Credential, error) {
	c := &Credential{Path: filePath}
	var err error
	if c.Content, err = host.ReadFile(ctx, h, c.Path, MaxFileSize); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}

	certificatePEM, keyPEM, keyPath := c.Content, c.Content, c.Path
	switch path.Ext(filePath) {
	case ".conf":
		if c.Kubeconfig, err = clientcmd.Load(c.Content); err != nil {
			return nil, NewUnreadableError(c.Path, "kubeconfig")
		}
		user, _ := SelectCurrentContext(c.Kubeconfig)
		if user == nil {
			return nil, NewUnreadableError(c.Path, "current context with a user")
		}
		if certificatePEM, keyPEM = user.ClientCertificateData, user.ClientKeyData; len(certificatePEM) == 0 {
			return nil, nil
		}
	case ".crt":
		keyPath = c.KeyPath()
		if keyPEM, err = host.ReadFile(ctx, h, keyPath, MaxFileSize); err != nil {
			return nil, err
		}
	}
	if c.Chain, err = certutil.ParseCertsPEM(certificatePEM); err != nil {
		return nil, NewUnreadableError(c.Path, "PEM certificate")
	}
	if c.Kubeconfig != nil && len(keyPEM) == 0 { // The key is in a separate file.
		c.PublicKey = c.Chain[0].PublicKey
		return c, nil
	}
	key, _ := keyutil.ParsePrivateKeyPEM(keyPEM)
	signer, ok := key.(crypto.Signer)
	if !ok {
		return nil, NewUnreadableError(keyPath, "PEM private key")
	}
	c.PublicKey = signer.Public()
	return c, nil
}

// KeyPath returns the path of the private key of a .crt file.
func (c *Credential) KeyPath() string { return strings.TrimSuffix(c.Path, ".crt") + ".key" }

// MatchesKey reports whether the certificate belongs to the private key on disk.
func (c *Credential) MatchesKey() bool {
	key, ok := c.Chain[0].PublicKey.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(c.PublicKey)
}

// SelectCurrentContext returns the user and the cluster of config's current context. Either may be nil.
func SelectCurrentContext(config *clientcmdapi.Config) (*clientcmdapi.AuthInfo, *clientcmdapi.Cluster) {
	current := config.Contexts[config.CurrentContext]
	if current == nil {
		return nil, nil
	}
	return config.AuthInfos[current.AuthInfo], config.Clusters[current.Cluster]
}

// NewUnreadableError omits the parser's message, which could quote a private key.
func NewUnreadableError(file, expected string) error {
	return upgrade.Errorf(upgrade.Failed, diagnose.ReasonCertificateUnreadable, "the file contains no valid %s", expected).
		On(file).WithHint("restore the file or recreate it with kubeadm, then run again")
}
