// Package etcdtest runs clusters of real etcd processes on the loopback interface, and lets a test kill, pause and
// partition their members.
//
//	c := etcdtest.Start(t, etcdtest.Options{Size: 3})
//	c.Leader().Kill()
//
// All processes are killed when the test ends. A method without an error result fails the test on an error.
package etcdtest

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Timeout bounds every wait.
const Timeout = 90 * time.Second

// Options are the options of [Start].
type Options struct {
	// Size is the number of voters. The default is 1.
	Size int
	// Version is one of testbin's releases. The default is [testbin.Etcd36].
	Version string
	// TLS makes the members serve clients over mutual TLS.
	TLS bool
	// Links routes peer traffic through proxies, which [Member.Isolate] requires.
	Links bool
	// StableLeader raises the election timeout from 750 ms to 5 seconds, so that a member that is delayed on a loaded
	// machine causes no election. Set it if the test depends on which member is the leader. It delays the first election.
	StableLeader bool
	// ProductionSettings keeps etcd's default election timeouts and fsync, for benchmarks.
	ProductionSettings bool
	// Dir, if set, returns the parent of each new member's data directory.
	Dir func() string
	// Flags are added to every member's command line.
	Flags []string
}

// Cluster is a set of etcd processes.
type Cluster struct {
	// PKI is set if the cluster serves TLS.
	PKI *PKI

	tb   testing.TB
	opts Options

	mu      sync.Mutex
	members []*Member
}

// Start starts a cluster of members m1, m2 and so on, and waits until all serve and report the cluster version.
func Start(tb testing.TB, opts Options) *Cluster {
	tb.Helper()
	opts.Size, opts.Version = cmp.Or(opts.Size, 1), cmp.Or(opts.Version, testbin.Etcd36)
	c := &Cluster{tb: tb, opts: opts}
	if opts.TLS {
		c.PKI = NewPKI(tb)
	}
	var initialCluster []string
	for range opts.Size {
		m := c.NewMember()
		initialCluster = append(initialCluster, m.Name+"="+m.PeerURL)
	}
	token := rand.Text()
	for _, m := range c.Members() {
		m.Flags = append(m.Flags, "--initial-cluster="+strings.Join(initialCluster, ","), "--initial-cluster-token="+token)
		m.Start()
	}
	for _, m := range c.Members() {
		m.WaitUntilReady()
	}
	c.waitForClusterVersion()
	return c
}

// Members returns every member created so far, running or not, in order of creation.
func (c *Cluster) Members() []*Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.members)
}

// Member returns the member with the given name.
func (c *Cluster) Member(name string) *Member {
	c.tb.Helper()
	for _, m := range c.Members() {
		if m.Name == name {
			return m
		}
	}
	c.tb.Fatalf("no member is named %q", name)
	return nil
}

// Endpoints returns the client URLs of the given members, or of all.
func (c *Cluster) Endpoints(members ...*Member) []string {
	if len(members) == 0 {
		members = c.Members()
	}
	urls := make([]string, len(members))
	for i, m := range members {
		urls[i] = m.ClientURL
	}
	return urls
}

// TLS returns a client's configuration, or nil if the cluster serves no TLS.
func (c *Cluster) TLS() *tls.Config {
	if c.PKI == nil {
		return nil
	}
	return c.PKI.Client()
}

// Client returns a client of the given members, or of all.
func (c *Cluster) Client(members ...*Member) *clientv3.Client {
	c.tb.Helper()
	shortBackoff := backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.5, MaxDelay: 100 * time.Millisecond}
	client, err := clientv3.New(clientv3.Config{
		Endpoints: c.Endpoints(members...), TLS: c.TLS(), Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: shortBackoff, MinConnectTimeout: 10 * time.Second,
		})},
	})
	if err != nil {
		c.tb.Fatal(err)
	}
	c.tb.Cleanup(func() { _ = client.Close() })
	return client
}

// Leader waits until a running member reports itself as the leader, and returns it.
func (c *Cluster) Leader() (leader *Member) {
	c.tb.Helper()
	WaitUntil(c.tb, "a leader", func(ctx context.Context) error {
		for _, m := range c.Members() {
			if !m.Running() {
				continue
			}
			if status, err := m.Client().Status(ctx, m.ClientURL); err == nil && status.Leader == status.Header.MemberId {
				leader = m
				return nil
			}
		}
		return fmt.Errorf("none of %d members is the leader", len(c.Members()))
	})
	return leader
}

// Followers returns the running members other than the leader.
func (c *Cluster) Followers() []*Member {
	c.tb.Helper()
	leader := c.Leader()
	return slices.DeleteFunc(c.Members(), func(m *Member) bool { return m == leader || !m.Running() })
}

// WaitUntil calls check, with a timeout of two seconds for each call, until it returns nil.
func WaitUntil(tb testing.TB, description string, check func(context.Context) error) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), Timeout)
	defer cancel()
	testutil.NoError(tb, testutil.Poll(ctx, description, 2*time.Second, check))
}
