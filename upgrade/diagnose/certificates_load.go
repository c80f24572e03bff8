package diagnose

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io/fs"
	"net/url"
	"path"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"
)

// loadedUse is a [certificateUse] with the content of its files. It holds no private key.
type loadedUse struct {
	certificateUse
	// source is the subject of its findings, as in [certificate].
	source string
	chain  []*x509.Certificate
	// missingPath is a file that the consumer requires and that does not exist.
	missingPath string
	keyMismatch bool
	// trustedCAs is the content of caPath.
	trustedCAs []*x509.Certificate
	// embeddedAt is when a static pod's kubeconfig was written, if that embeds the certificate.
	embeddedAt time.Time
	// server is nil unless the use is a kubeconfig that verifies its server.
	server *serverVerification
}

// serverVerification is what a kubeconfig requires of the apiserver's certificate.
type serverVerification struct {
	address, name string
	trustedCAs    []*x509.Certificate
}

// readKubeletCAPath returns the kubelet's clientCAFile, or "".
func readKubeletCAPath(ctx context.Context, files *fileCache) string {
	var config struct {
		Authentication struct{ X509 struct{ ClientCAFile string } }
	}
	data, _ := files.read(ctx, kubeletConfigFile)
	_ = yaml.Unmarshal(data, &config) // readKubelet reports a corrupt file.
	if name := config.Authentication.X509.ClientCAFile; path.IsAbs(name) {
		return name
	}
	return ""
}

// loadUse reads the files of use. The result has no chain and no missingPath
// if there is nothing to check, or if checkCertificateFile reports the problem.
func loadUse(ctx context.Context, files *fileCache, use certificateUse) loadedUse {
	u := loadedUse{certificateUse: use, source: use.sourcePath()}
	certificatePEM, ok := u.readRequired(ctx, files, use.sourcePath())
	if !ok {
		return u
	}
	var keyPEM []byte
	if use.kubeconfigPath != "" {
		certificatePEM, keyPEM = u.loadKubeconfig(ctx, files, certificatePEM)
	}
	if u.chain, _ = certutil.ParseCertsPEM(certificatePEM); len(u.chain) == 0 {
		return u
	}
	hasKey := len(keyPEM) > 0
	if !hasKey && u.keyPath != "" {
		keyPEM, hasKey = u.readRequired(ctx, files, u.keyPath)
	}
	if hasKey {
		_, err := tls.X509KeyPair(certificatePEM, keyPEM)
		u.keyMismatch = err != nil
	}
	if use.caPath != "" {
		bundle, _ := u.readRequired(ctx, files, use.caPath)
		u.trustedCAs, _ = certutil.ParseCertsPEM(bundle)
	}
	return u
}

// readRequired reads a file, and sets u.missingPath if it does not exist and is not optional.
func (u *loadedUse) readRequired(ctx context.Context, files *fileCache, name string) (data []byte, ok bool) {
	data, err := files.read(ctx, name)
	if errors.Is(err, fs.ErrNotExist) && (name != u.sourcePath() || !u.optional) {
		u.missingPath = name
	}
	return data, err == nil
}

// loadKubeconfig returns the client certificate and the embedded key of the current context, or nil.
// It sets u.server, u.source, u.embeddedAt and u.keyPath from that context.
func (u *loadedUse) loadKubeconfig(ctx context.Context, files *fileCache, data []byte) (certificatePEM, keyPEM []byte) {
	config, err := clientcmd.Load(data)
	if err != nil || config.Contexts[config.CurrentContext] == nil {
		return nil, nil
	}
	current := config.Contexts[config.CurrentContext]
	u.server = parseServerVerification(config.Clusters[current.Cluster])
	user := config.AuthInfos[current.AuthInfo]
	if user == nil {
		return nil, nil
	}
	certificatePEM, u.keyPath = user.ClientCertificateData, u.resolveKubeconfigPath(user.ClientKey)
	if len(certificatePEM) > 0 {
		u.source = "the certificate in " + u.kubeconfigPath
		if u.pod != nil {
			u.embeddedAt = files.readModTime(ctx, u.kubeconfigPath)
		}
	} else if name := u.resolveKubeconfigPath(user.ClientCertificate); name != "" {
		u.source = name
		certificatePEM, _ = u.readRequired(ctx, files, name)
	}
	return certificatePEM, user.ClientKeyData
}

// resolveKubeconfigPath returns the machine's path of a file that the kubeconfig names, or "".
func (u certificateUse) resolveKubeconfigPath(name string) string {
	switch {
	case name == "":
		return ""
	case u.pod != nil:
		return u.pod.resolvePath(name)
	case path.IsAbs(name):
		return name
	}
	return path.Join(path.Dir(u.kubeconfigPath), name)
}

// parseServerVerification returns nil if cluster is nil or does not verify its server.
func parseServerVerification(cluster *clientcmdapi.Cluster) *serverVerification {
	if cluster == nil || cluster.InsecureSkipTLSVerify {
		return nil
	}
	serverURL, err := url.Parse(cluster.Server)
	if err != nil || serverURL.Scheme != "https" {
		return nil
	}
	trustedCAs, _ := certutil.ParseCertsPEM(cluster.CertificateAuthorityData)
	return &serverVerification{address: serverURL.Host, name: cmp.Or(cluster.TLSServerName, serverURL.Hostname()), trustedCAs: trustedCAs}
}
