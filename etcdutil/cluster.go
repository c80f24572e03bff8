package etcdutil

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const defaultTimeout = 2 * time.Second

// Config describes how to connect to a cluster.
type Config struct {
	// Endpoints are the client URLs of one or more voters. The other members are reached at their advertised client
	// URLs. An entry may be a comma-separated list. The default scheme is https if TLS is set, and otherwise http.
	// The default port is 2379.
	Endpoints []string
	// TLS is used for https and unixs endpoints. [LoadTLS] builds one from files. Nil means the system's root CAs.
	TLS *tls.Config
	// User and Password are for etcd's own authentication. Changes need the root role.
	User     string
	Password string `json:"-"`
	// Dial opens every connection, for example through [host.Host.Dial] or a port-forward. The default dials directly.
	Dial func(ctx context.Context, network, address string) (net.Conn, error) `json:"-"`
	// Timeout bounds one observation of all members. The default is 2 seconds.
	Timeout time.Duration
}

// Cluster is a handle for an etcd cluster. It is safe for concurrent use.
//
// Each call opens its own connections and closes them before it returns. A Cluster therefore needs no Close method,
// and reaches a restarted member without a reconnect backoff.
type Cluster struct {
	config        Config
	seeds         []endpoint // Config.Endpoints, parsed.
	dialsDirectly bool       // Config.Dial was nil.

	mu       sync.Mutex
	known    knownEndpoints
	tokens   map[endpoint]string // The token is "" if authentication is disabled.
	removals map[endpoint]sentRemoval
}

// knownEndpoints are the client endpoints at which a cluster's members were observed. They keep the cluster
// reachable after the members at the configured endpoints have been removed.
type knownEndpoints struct {
	clusterID ID
	endpoints []endpoint
}

// merge returns the union of k and other. If other has a different cluster ID, it replaces k.
func (k knownEndpoints) merge(other knownEndpoints) knownEndpoints {
	if other.clusterID != k.clusterID {
		return other
	}
	added := slices.DeleteFunc(slices.Clone(other.endpoints), func(e endpoint) bool { return slices.Contains(k.endpoints, e) })
	return knownEndpoints{k.clusterID, slices.Concat(k.endpoints, added)}
}

// New validates config and returns a Cluster. It opens no connection.
func New(config Config) (*Cluster, error) {
	scheme := "http"
	if config.TLS != nil {
		scheme = "https"
	}
	config.User = trimValue(config.User)
	// Spaces and quotes are valid in a password, so remove only what a text file adds.
	config.Password = strings.TrimRight(strings.TrimPrefix(config.Password, "\ufeff"), "\r\n")
	seeds, err := parseEndpoints(config.Endpoints, scheme, "2379")
	switch {
	case err != nil:
		return nil, upgrade.BadInput("etcd Config.Endpoints: %w", err)
	case len(seeds) == 0:
		return nil, upgrade.BadInput("etcd Config.Endpoints must contain at least one URL")
	case config.Timeout < 0:
		return nil, upgrade.BadInput("etcd Config.Timeout must not be negative, got %s", config.Timeout)
	case config.User != "" && config.Password == "":
		return nil, upgrade.BadInput("etcd Config.Password is required for user %q", config.User)
	case config.User == "" && config.Password != "":
		return nil, upgrade.BadInput("etcd Config.User is required if Config.Password is set")
	}
	config.Timeout = cmp.Or(config.Timeout, defaultTimeout)
	dialsDirectly := config.Dial == nil
	if dialsDirectly {
		config.Dial = host.Local().Dial
	}
	if config.TLS == nil {
		config.TLS = &tls.Config{}
	}
	return &Cluster{
		config: config, seeds: seeds, dialsDirectly: dialsDirectly,
		tokens: map[endpoint]string{}, removals: map[endpoint]sentRemoval{},
	}, nil
}

// String returns the configured endpoints.
func (c *Cluster) String() string {
	if c == nil {
		return ""
	}
	return strings.Join(formatURLs(c.seeds), ",")
}

func (c *Cluster) validate() error {
	if c == nil || len(c.seeds) == 0 {
		return upgrade.BadInput("Cluster is nil or was not created by etcdutil.New")
	}
	return nil
}

func (c *Cluster) loadKnownEndpoints() knownEndpoints {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.known
}

func (c *Cluster) storeKnownEndpoints(known knownEndpoints) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known = known
}

// writeTimeout bounds one write. etcd silently drops a proposal when the leader changes, so a new observation
// recovers sooner than a long wait.
func (c *Cluster) writeTimeout() time.Duration { return 2 * c.config.Timeout }

func defaultToLocalHost(h host.Host) host.Host {
	if h == nil {
		return host.Local()
	}
	return h
}
