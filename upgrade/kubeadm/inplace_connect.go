package kubeadm

import (
	"context"
	"net/http"
	"net/url"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// loadNodeConfig returns the node's own credentials: admin.conf and its own apiserver, or on a worker kubelet.conf.
func (k Kubelet) loadNodeConfig(ctx context.Context) (*rest.Config, error) {
	if !k.IsControlPlane {
		return k.Node.loadKubeletConfig(ctx)
	}
	pods, err := k.Node.observeStaticPods(ctx)
	if err != nil {
		return nil, err
	}
	return k.Node.loadRESTConfig(ctx, pods.info)
}

// connectToAPIServer returns a client of the apiserver at address, with the node's own credentials.
func (k Kubelet) connectToAPIServer(ctx context.Context, address string) (*kubernetes.Clientset, error) {
	config, err := k.loadNodeConfig(ctx)
	if err != nil {
		return nil, err
	}
	config.Host, config.ServerName = "https://"+address, "kubernetes"
	return newSingleUseClientset(config)
}

// loadKubeletConfig returns the server and the certificates of kubelet.conf. The files that it references are on the node.
func (n Node) loadKubeletConfig(ctx context.Context) (*rest.Config, error) {
	text, err := host.ReadFile(ctx, n.host(), kubeletKubeconfigPath, maxFileSize)
	if err != nil {
		return nil, err
	}
	file, err := clientcmd.Load(text)
	if err != nil || file.Contexts[file.CurrentContext] == nil { // The text of err may quote a key.
		return nil, upgrade.BadInput("not a kubeconfig with a current context").On(kubeletKubeconfigPath)
	}
	current := file.Contexts[file.CurrentContext]
	cluster, user := file.Clusters[current.Cluster], file.AuthInfos[current.AuthInfo]
	if cluster == nil || user == nil {
		return nil, upgrade.BadInput("cluster %q or user %q is not defined", current.Cluster, current.AuthInfo).On(kubeletKubeconfigPath)
	}
	config := &rest.Config{Host: cluster.Server, Dial: n.host().Dial}
	config.ServerName = cluster.TLSServerName
	load := func(inline []byte, path string) (data []byte) {
		if len(inline) > 0 || path == "" || err != nil {
			return inline
		}
		data, err = host.ReadFile(ctx, n.host(), path, maxFileSize)
		return data
	}
	config.CAData = load(cluster.CertificateAuthorityData, cluster.CertificateAuthority)
	config.CertData, config.KeyData = load(user.ClientCertificateData, user.ClientCertificate), load(user.ClientKeyData, user.ClientKey)
	return config, err
}

// newLazyClientset returns a client that calls load for each request. It can therefore be built without access to the
// machine, and follows a renewal of the credentials.
func newLazyClientset(load func(context.Context) (*rest.Config, error)) (kubernetes.Interface, error) {
	config := &rest.Config{Host: "https://kubernetes", QPS: -1, WarningHandlerWithContext: rest.NoWarnings{}}
	return kubernetes.NewForConfigAndClient(config, &http.Client{Transport: lazyTransport(load)})
}

type lazyTransport func(context.Context) (*rest.Config, error)

func (load lazyTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	config, err := load(request.Context())
	if err != nil {
		return nil, err
	}
	server, err := url.Parse(config.Host)
	if err != nil {
		return nil, err
	}
	tlsConfig, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, err
	}
	request = request.Clone(request.Context())
	request.URL.Host, request.Host = server.Host, server.Host
	transport := &http.Transport{
		DialContext: config.Dial, TLSClientConfig: tlsConfig, DisableKeepAlives: true,
		TLSHandshakeTimeout: apiRequestTimeout, ResponseHeaderTimeout: apiRequestTimeout,
	}
	return transport.RoundTrip(request)
}
