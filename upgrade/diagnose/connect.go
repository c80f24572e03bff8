package diagnose

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// apiServiceHost is a name that every apiserver's certificate has and that no kubelet's can have.
const apiServiceHost = "kubernetes.default.svc"

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// connection is an API client for one observation. It has its own transport, because
// client-go caches its transports for the life of the process, with their connections.
type connection struct {
	client    kubernetes.Interface
	transport *http.Transport
	// servingCertificate is the server's certificate in the latest TLS handshake.
	servingCertificate atomic.Pointer[certificate]

	mu    sync.Mutex
	conns []net.Conn
}

// close closes every connection, including those that are not idle yet because a canceled request is still unwinding.
func (c *connection) close() {
	if c == nil || c.transport == nil {
		return
	}
	c.transport.CloseIdleConnections()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.conns {
		_ = conn.Close()
	}
}

// connectEndpoint returns a connection to the kubeconfig's server, or nil if the cluster has neither Config nor Client.
func (o *observer) connectEndpoint() (*connection, error) {
	config := o.cluster.Config
	if config == nil {
		if o.cluster.Client == nil {
			return nil, nil
		}
		return &connection{client: o.cluster.Client}, nil
	}
	conn, err := o.newConnection(config)
	if err != nil {
		return nil, upgrade.BadInput("Cluster.Config is not a valid kubeconfig: %w", err)
	}
	if o.cluster.Client != nil {
		conn.client = o.cluster.Client
	}
	config = rest.CopyConfig(config)
	if err := rest.LoadTLSFiles(config); err == nil && len(config.CertData) > 0 {
		o.clientCertificate = parseCertificate("the kubeconfig's client certificate", config.CertData)
	}
	return conn, nil
}

func (o *observer) newConnection(config *rest.Config) (*connection, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.RateLimiter, config.WarningHandler = -1, nil, rest.NoWarnings{}
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	c := &connection{}
	transport := config.Transport
	if transport == nil {
		// An unreachable address must leave time for the requests to other addresses.
		if err := c.initTransport(config, o.timeout/3); err != nil {
			return nil, err
		}
		transport = c.transport
	}
	transport, err := rest.HTTPWrappersForConfig(config, transport)
	if err != nil {
		return nil, err
	}
	c.client, err = kubernetes.NewForConfigAndClient(config, &http.Client{Transport: kubeutil.BoundCredentialPlugin(config, transport)})
	return c, err
}

// initTransport sets c.transport to one that records its connections and the server's certificate in c.
func (c *connection) initTransport(config *rest.Config, dialTimeout time.Duration) error {
	tlsConfig, err := rest.TLSConfigFor(config)
	if err != nil {
		return err
	}
	tlsConfig = cmp.Or(tlsConfig, &tls.Config{MinVersion: tls.VersionTLS12})
	tlsConfig.VerifyConnection = func(state tls.ConnectionState) error {
		c.servingCertificate.Store(&certificate{chain: state.PeerCertificates})
		return nil
	}
	dial := config.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	c.transport = &http.Transport{
		Proxy: config.Proxy, TLSClientConfig: tlsConfig, TLSHandshakeTimeout: 2 * dialTimeout,
		ForceAttemptHTTP2: true, DisableCompression: config.DisableCompression,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(ctx, dialTimeout)
			defer cancel()
			conn, err := dial(ctx, network, address)
			if err == nil {
				c.mu.Lock()
				defer c.mu.Unlock()
				c.conns = append(c.conns, conn)
			}
			return conn, err
		},
	}
	if config.Proxy == nil && config.Dial == nil {
		c.transport.Proxy = http.ProxyFromEnvironment
	}
	return nil
}

// newDirectConfig returns the client configuration for the apiserver's own address, or nil
// if it cannot be probed safely. dial is the dialer of its machine, or nil if that is unknown.
func (o *observer) newDirectConfig(s *apiServer, dial dialFunc) *rest.Config {
	if o.cluster.Config == nil || o.cluster.Config.Transport != nil {
		return nil
	}
	config := rest.CopyConfig(o.cluster.Config)
	if !s.fromCaller {
		// Any node can publish an address in a mirror pod. Credentials are therefore
		// sent to a discovered address only if its certificate is valid for apiServiceHost.
		if config.Insecure {
			return nil
		}
		config.ServerName = apiServiceHost
	}
	config.Host = "https://" + s.address
	for _, m := range o.cluster.Machines {
		if dial == nil && m.Name != "" && m.Name == s.node {
			dial = m.Host.Dial
		}
	}
	if dial == nil && !s.fromCaller && config.Dial == nil && config.Proxy == nil && len(o.cluster.Machines) > 0 {
		dial = o.cluster.Machines[0].Host.Dial
	}
	if dial != nil {
		config.Dial, config.Proxy = dial, nil
	}
	return config
}

// newGetRequest returns a GET of path without retries. It returns nil for a fake clientset, which has no REST client.
func (c *connection) newGetRequest(path string) *rest.Request {
	if client := c.client.Discovery().RESTClient(); client != nil {
		return client.Get().AbsPath(path).SetHeader("Accept", "application/json, */*").MaxRetries(0)
	}
	return nil
}

func fetchJSON(ctx context.Context, request *rest.Request, result any) error {
	body, err := request.DoRaw(ctx)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, result)
}
