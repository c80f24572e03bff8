// Package workload connects a controller in a management cluster to a kubeadm workload cluster:
// to its API and, through port-forwards, to its etcd members.
//
//	config, err := workload.LoadConfig(ctx, management, namespace, "prod")
//	if err != nil {
//		return err
//	}
//	cluster, err := workload.Connect(ctx, config)
//	if err != nil {
//		return err
//	}
//	defer cluster.Close()
//	health, err := etcdutil.ObserveHealth(ctx, cluster.Etcd, etcdutil.HealthOptions{})
//
// A [Cluster] is cheap enough to create in each reconcile, so the controller
// keeps no connections to idle clusters. See docs/providers.md.
package workload

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// DefaultTimeout is the default of [Config.Timeout].
const DefaultTimeout = 5 * time.Second

// Config specifies how to connect to a workload cluster.
type Config struct {
	// REST connects to the cluster's API. A QPS of zero disables client-side rate limiting.
	REST *rest.Config
	// EtcdTLS contains etcd's CA and a client certificate.
	EtcdTLS *tls.Config
	// Leaving is the name of a Node that may be dead or is about to be removed. Its etcd pod is
	// not used as an initial endpoint, so observations do not wait for it after its member's removal.
	Leaving string
	// Timeout bounds the API request in [Connect], and each observation of etcd. The default is [DefaultTimeout].
	Timeout time.Duration
}

// Cluster holds the clients for one workload cluster.
type Cluster struct {
	// Client is the client of the cluster's API.
	Client kubernetes.Interface
	// Etcd connects to each member through a port-forward to its static pod.
	Etcd *etcdutil.Cluster

	// apiClient uses HTTP/2 if possible. upgradeClient uses HTTP/1.1, which the upgrade to SPDY requires.
	apiClient, upgradeClient *http.Client
	// dialer tracks every connection, so that Close can close them all.
	dialer *connrotation.Dialer
	// etcdPods caches the result of listEtcdPods.
	etcdPods atomic.Pointer[[]etcdPod]
}

// Connect creates the clients and discovers the cluster's etcd pods. It fails with [ReasonUnreachable]
// if the API does not list them within config.Timeout. The caller must call [Cluster.Close].
func Connect(ctx context.Context, config Config) (*Cluster, error) {
	switch {
	case config.REST == nil:
		return nil, upgrade.BadInput("Config.REST is required")
	case config.EtcdTLS == nil:
		return nil, upgrade.BadInput("Config.EtcdTLS is required")
	case config.Timeout < 0:
		return nil, upgrade.BadInput("Config.Timeout must not be negative, got %v", config.Timeout)
	}
	config.Timeout = cmp.Or(config.Timeout, DefaultTimeout)
	c, err := newCluster(rest.CopyConfig(config.REST), config.Timeout)
	if err != nil {
		return nil, upgrade.BadInput("Config.REST is invalid: %w", err)
	}
	if err := c.discoverEtcd(ctx, config); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close closes every connection to the cluster.
func (c *Cluster) Close() {
	if c == nil || c.dialer == nil {
		return
	}
	// Closing the idle connections also cancels the dials that canceled requests have left running.
	utilnet.CloseIdleConnectionsFor(c.apiClient.Transport)
	utilnet.CloseIdleConnectionsFor(c.upgradeClient.Transport)
	c.dialer.CloseAll()
}

func newCluster(config *rest.Config, timeout time.Duration) (*Cluster, error) {
	// Two things would outlive Close: client-go watches certificate files unless they
	// are loaded, and it caches a transport globally unless that has a proxy function.
	if err := rest.LoadTLSFiles(config); err != nil {
		return nil, err
	}
	if config.Proxy == nil {
		config.Proxy = utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
	}
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: timeout}).DialContext
	}
	c := &Cluster{dialer: connrotation.NewDialer(config.Dial)}
	c.installPodRouting(config, timeout)
	config.QPS = cmp.Or(config.QPS, -1)
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	var err error
	if c.apiClient, err = kubeutil.NewHTTPClient(config); err != nil {
		return nil, err
	}
	if c.Client, err = kubernetes.NewForConfigAndClient(config, c.apiClient); err != nil {
		return nil, err
	}
	config.NextProtos, config.Timeout = []string{"http/1.1"}, 0
	c.upgradeClient, err = kubeutil.NewHTTPClient(config)
	return c, err
}

// installPodRouting makes config dial with c.dialer, or through a port-forward if [kubeutil.PodRoute] returns a pod.
func (c *Cluster) installPodRouting(config *rest.Config, timeout time.Duration) {
	proxy := config.Proxy
	config.Proxy = func(request *http.Request) (*url.URL, error) {
		if kubeutil.PodRoute(request.Context()) != "" {
			return nil, nil // The port-forward's own request uses the proxy.
		}
		return proxy(request)
	}
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		pod := kubeutil.PodRoute(ctx)
		if pod == "" {
			return c.dialer.DialContext(ctx, network, address)
		}
		_, port, err := net.SplitHostPort(address)
		if err != nil {
			return nil, err
		}
		ctx, cancel := context.WithTimeout(kubeutil.WithPodRoute(ctx, ""), timeout)
		defer cancel()
		conn, err := c.dialPod(ctx, pod, port)
		if err != nil {
			return nil, fmt.Errorf("%w for pod %s: %w", kubeutil.ErrPodRoute, pod, err)
		}
		return conn, nil
	}
}
