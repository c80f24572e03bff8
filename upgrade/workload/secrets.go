package workload

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade"
)

// kubeconfigKey is the key under which Cluster API stores a kubeconfig in its Secret.
const kubeconfigKey = "value"

// LoadConfig reads the Secrets that Cluster API maintains for cluster: CLUSTER-kubeconfig and CLUSTER-etcd.
// With the CA in the latter it signs an etcd client certificate that is valid for 24 hours.
//
// It rejects a kubeconfig that runs a program or references a file, because write access to a Secret
// must not grant the controller's own privileges. To use such a kubeconfig, build the [Config] yourself.
func LoadConfig(ctx context.Context, client kubernetes.Interface, namespace, cluster string) (Config, error) {
	restConfig, err := LoadRESTConfig(ctx, client, namespace, cluster)
	if err != nil {
		return Config{}, err
	}
	etcdTLS, err := loadSecret(ctx, client.CoreV1().Secrets(namespace), cluster+"-etcd", issueEtcdClientConfig)
	if err != nil {
		return Config{}, err
	}
	return Config{REST: restConfig, EtcdTLS: etcdTLS}, nil
}

// LoadRESTConfig is [LoadConfig] for a caller that needs only the cluster's API. It does not read etcd's CA.
func LoadRESTConfig(ctx context.Context, client kubernetes.Interface, namespace, cluster string) (*rest.Config, error) {
	switch {
	case client == nil:
		return nil, upgrade.BadInput("client is required")
	case validation.IsDNS1123Label(namespace) != nil:
		return nil, upgrade.BadInput("namespace must be a DNS label, got %.100q", namespace)
	case validation.IsDNS1123Subdomain(cluster) != nil:
		return nil, upgrade.BadInput("cluster must be a DNS subdomain, got %.100q", cluster)
	}
	return loadSecret(ctx, client.CoreV1().Secrets(namespace), cluster+"-kubeconfig", parseKubeconfig)
}

func loadSecret[T any](
	ctx context.Context, secrets typedcorev1.SecretInterface, name string, parse func(map[string][]byte) (*T, error),
) (*T, error) {
	secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, upgrade.Errorf(upgrade.Blocked, ReasonNoCredentials, "%w", err).Unapplied().
			WithHint("check the cluster's name, and that the controller may get its Secrets")
	}
	value, err := parse(secret.Data)
	if err != nil {
		return nil, upgrade.BadInput("%w", err).On("Secret " + name)
	}
	return value, nil
}

var lineNumberPattern = regexp.MustCompile(` line \d+`)

// describeParseError replaces the text of an error of clientcmd.Load, which may quote a credential.
func describeParseError(err error) string {
	switch text := err.Error(); {
	case strings.Contains(text, "duplicate name"):
		return "a user, cluster or context has a duplicate name"
	case strings.Contains(text, "illegal base64"):
		return "a field that ends in -data is not base64"
	case strings.Contains(text, "cannot unmarshal string into Go value"):
		return "it is a single string; it may have been encoded as base64 twice"
	case strings.Contains(text, "cannot unmarshal"):
		return "a field has the wrong type"
	case runtime.IsNotRegisteredError(err):
		return "kind must be Config, and apiVersion must be v1"
	default:
		return "it is not valid YAML" + strings.Replace(lineNumberPattern.FindString(text), " ", "; see ", 1)
	}
}

func parseKubeconfig(data map[string][]byte) (*rest.Config, error) {
	kubeconfig, err := clientcmd.Load(data[kubeconfigKey])
	if err != nil {
		return nil, fmt.Errorf("key %q is not a kubeconfig: %s", kubeconfigKey, describeParseError(err))
	}
	current := kubeconfig.Contexts[kubeconfig.CurrentContext]
	if current == nil || kubeconfig.Clusters[current.Cluster] == nil || kubeconfig.AuthInfos[current.AuthInfo] == nil {
		return nil, fmt.Errorf("key %q must be a kubeconfig whose current-context has a cluster and a user", kubeconfigKey)
	}
	cluster, user := kubeconfig.Clusters[current.Cluster], kubeconfig.AuthInfos[current.AuthInfo]
	if user.Exec != nil || user.AuthProvider != nil {
		return nil, fmt.Errorf("user %q of the kubeconfig must not have exec or auth-provider; embed the credentials", current.AuthInfo)
	}
	if cmp.Or(user.TokenFile, user.ClientCertificate, user.ClientKey, cluster.CertificateAuthority) != "" {
		// The value is omitted, because a credential can be pasted into a path's field by mistake.
		return nil, errors.New("the kubeconfig must not have tokenFile, client-certificate, client-key or certificate-authority; " +
			"embed the content of those files")
	}
	return clientcmd.NewNonInteractiveClientConfig(*kubeconfig, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
}

// issueEtcdClientConfig signs a new client certificate with the etcd CA in the Secret's data.
func issueEtcdClientConfig(data map[string][]byte) (*tls.Config, error) {
	certPEM, certErr := textfile.NormalizePEM(data[corev1.TLSCertKey])
	keyPEM, keyErr := textfile.NormalizePEM(data[corev1.TLSPrivateKeyKey])
	ca, err := tls.X509KeyPair(certPEM, keyPEM)
	if err := cmp.Or(certErr, keyErr, err); err != nil {
		return nil, fmt.Errorf("tls.crt and tls.key must be etcd's CA certificate and its key: %w", err)
	}
	issuer, err := x509.ParseCertificate(ca.Certificate[0])
	if err != nil || !issuer.IsCA {
		return nil, errors.New("tls.crt must be etcd's CA certificate, got a client or server certificate")
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	now := time.Now()
	cert, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: "quorate"}, NotBefore: now.Add(-time.Hour), NotAfter: now.Add(24 * time.Hour),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, issuer, key.Public(), ca.PrivateKey)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: x509.NewCertPool()}
	config.Certificates = []tls.Certificate{{Certificate: append([][]byte{cert}, ca.Certificate...), PrivateKey: key}}
	config.RootCAs.AppendCertsFromPEM(certPEM)
	return config, nil
}
