package kubeadm

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	adminKubeconfigPath   = "/etc/kubernetes/admin.conf"
	kubeletKubeconfigPath = "/etc/kubernetes/kubelet.conf"
	// addressAnnotation is kubeadm's record of the apiserver's address and port in its manifest.
	addressAnnotation = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"
	apiRequestTimeout = 15 * time.Second
)

// nodeInfo holds the name, paths and endpoints of a node. It is part of [nodePlan].
type nodeInfo struct {
	Name            string `json:"name"`
	ManifestDir     string `json:"manifests"`
	RuntimeEndpoint string `json:"runtime"`
	// Address is the host and port of the node's own apiserver.
	Address string `json:"address"`
}

// readKubeletPaths returns a nodeInfo with only the fields that the kubelet's configuration determines.
func (n Node) readKubeletPaths(ctx context.Context) (nodeInfo, error) {
	machine, err := diagnose.Locate(ctx, diagnose.Machine{Host: n.host()})
	return nodeInfo{ManifestDir: machine.ManifestDir, RuntimeEndpoint: machine.RuntimeEndpoint}, err
}

// discoverNode returns the complete nodeInfo and the static pod manifests of a control-plane node.
func (n Node) discoverNode(ctx context.Context) (info nodeInfo, dir manifests.Dir, err error) {
	_, err = host.ReadFile(ctx, n.host(), adminKubeconfigPath, maxFileSize)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return info, dir, upgrade.Invalidf(ReasonNotControlPlane, "%w", err).WithHint("run as root on a kubeadm control-plane node")
	}
	if info, err = n.readKubeletPaths(ctx); err != nil {
		return info, dir, err
	}
	if dir, err = manifests.ObserveDir(ctx, n.staticPods(info)); err != nil {
		return info, dir, err
	}
	server, err := dir.Find(apiServer)
	if err != nil {
		return info, dir, err
	}
	if info.Address = server.Manifest.Pod().Annotations[addressAnnotation]; info.Address == "" {
		return info, dir, upgrade.Invalidf(ReasonNotControlPlane, "the manifest has no annotation %s", addressAnnotation).On(server.Path)
	}
	pods, err := manifests.ObservePods(ctx, n.staticPods(info))
	switch info.Name = dir.NodeName(pods); {
	case err != nil:
		return info, dir, err
	case info.Name == "":
		return info, dir, upgrade.Errorf(upgrade.Blocked, manifests.ReasonPodStarting, "no static pod is running").
			WithHint("check the kubelet")
	case n.Name != "" && n.Name != info.Name:
		return info, dir, upgrade.BadInput("Name is %q, but Host is the machine of node %q", n.Name, info.Name)
	}
	return info, dir, nil
}

// staticPods returns the node in the form that package manifests takes.
func (n Node) staticPods(info nodeInfo) manifests.Node {
	restartKubelet := getKubeletHook(n.RestartKubelet)
	return manifests.Node{
		Host: n.host(), ManifestDir: info.ManifestDir, RuntimeEndpoint: info.RuntimeEndpoint,
		RestartKubelet: func(ctx context.Context) error { return restartKubelet(ctx, Machine{Name: info.Name, Host: n.host()}) },
	}
}

// loadRESTConfig returns the node's admin kubeconfig, pointed at the node's own apiserver. It bypasses the load
// balancer, whose health checks lag behind a restart.
func (n Node) loadRESTConfig(ctx context.Context, info nodeInfo) (*rest.Config, error) {
	text, err := host.ReadFile(ctx, n.host(), adminKubeconfigPath, maxFileSize)
	if err != nil {
		return nil, err
	}
	config, err := clientcmd.RESTConfigFromKubeConfig(text)
	if err != nil {
		return nil, upgrade.BadInput("%s", redact.String(err.Error())).On(adminKubeconfigPath)
	}
	if config.Dial = n.host().Dial; !n.usesLoadBalancer {
		config.Host, config.ServerName = "https://"+info.Address, "kubernetes"
	}
	config.Proxy = http.ProxyURL(nil) // A nil function would select the caller's HTTPS_PROXY.
	return config, nil
}

// newClientset returns a client of the node's own apiserver. It keeps no idle connection, so it needs no closing.
func (n Node) newClientset(ctx context.Context, info nodeInfo) (*kubernetes.Clientset, error) {
	config, err := n.loadRESTConfig(ctx, info)
	if err != nil {
		return nil, err
	}
	return newSingleUseClientset(config)
}

// newSingleUseClientset returns a client that opens a connection for each request. It modifies config.
func newSingleUseClientset(config *rest.Config) (*kubernetes.Clientset, error) {
	config.QPS = -1 // A step sends only a few dozen requests.
	tlsConfig, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, upgrade.BadInput("%w", err).On(adminKubeconfigPath)
	}
	base := &http.Transport{DialContext: config.Dial, TLSClientConfig: tlsConfig, DisableKeepAlives: true}
	transport, err := rest.HTTPWrappersForConfig(config, base)
	if err != nil {
		return nil, err
	}
	return kubernetes.NewForConfigAndClient(config, &http.Client{Transport: transport, Timeout: apiRequestTimeout})
}

func (n Node) newEtcdClient(ctx context.Context, endpoints podflags.Etcd) (*etcdutil.Cluster, error) {
	config, err := endpoints.LoadConfig(ctx, n.host())
	if err != nil {
		return nil, err
	}
	return etcdutil.New(config)
}

// connectToEtcdWithQuorum connects to etcd from the node, and returns the client and the health of all members.
func (n Node) observeEtcd(ctx context.Context, endpoints podflags.Etcd) (*etcdutil.Cluster, etcdutil.Health, error) {
	client, err := n.newEtcdClient(ctx, endpoints)
	if err != nil {
		return nil, etcdutil.Health{}, err
	}
	health, err := etcdutil.ObserveHealth(ctx, client, etcdutil.HealthOptions{})
	return client, health, err
}

// parseEtcdFlags returns the endpoints and credentials with which an apiserver connects to etcd.
func parseEtcdFlags(server manifests.Manifest) podflags.Etcd {
	return podflags.ParseEtcd(podflags.Parse(server.Pod(), apiServer))
}
