package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Endpoint is the load balancer's address, which is the cluster's controlPlaneEndpoint.
// Every lab has the same addresses, on a network of its own.
const Endpoint = RouterIP + ":6443"

// RouterIP is the address of the machine that has the load balancer and runs [Cluster.Command].
const RouterIP = subnet + "1"

// A machine's number is the last byte of its address.
const (
	subnet       = "198.18.0."
	routerNumber = 1
	etcdNumber   = 5
	// cpN is controlPlaneBase+N, and wN is workerBase+N.
	controlPlaneBase = 10
	workerBase       = 100
	maxNodes         = 30

	balancerAdmin = "127.0.0.1:9999"
)

func formatHostsFile() string {
	text := fmt.Sprintf("127.0.0.1 localhost\n%s%d router\n%s%d etcd\n", subnet, routerNumber, subnet, etcdNumber)
	for i := 1; i <= maxNodes; i++ {
		text += fmt.Sprintf("%s%d cp%d\n%s%d w%d\n", subnet, controlPlaneBase+i, i, subnet, workerBase+i, i)
	}
	return text
}

func formatBalancerConfig() string {
	text := `global
  maxconn 4000
  nbthread 1
  stats socket ipv4@` + balancerAdmin + ` level admin
defaults
  mode tcp
  option redispatch 1
  timeout connect 1s
  timeout check 5s
  timeout client 1h
  timeout server 1h
listen api
  bind ` + Endpoint + `
  option httpchk GET /readyz
  default-server check check-ssl verify none inter 500 downinter 200 fall 2 rise 1
`
	for i := 1; i <= maxNodes; i++ {
		text += fmt.Sprintf("  server cp%d %s%d:6443 disabled\n", i, subnet, controlPlaneBase+i)
	}
	return text
}

// Dial connects from the lab's network to a node, a pod or the load balancer.
func (c *Cluster) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return c.router.Host().Dial(ctx, network, address)
}

// Listen listens on the lab's network, outside every node, where it is reachable at
// [RouterIP]. An admission webhook in the test's process uses it, for example.
func (c *Cluster) Listen(network, address string) (net.Listener, error) {
	return c.router.Listen(network, address)
}

// Listen listens on the node, at an IP address and port or at a Unix socket's path.
func (n *Node) Listen(network, address string) (net.Listener, error) {
	listener, err := callInNamespaces(n, syscall.CLONE_NEWNET|syscall.CLONE_NEWNS,
		func() (net.Listener, error) { return net.Listen(network, address) })
	if unix, ok := listener.(*net.UnixListener); ok {
		unix.SetUnlinkOnClose(false) // It would remove this machine's file of that name.
	}
	return listener, err
}

// Forward returns a loopback address of this machine that forwards to a TCP
// address in the lab, for clients that take no dial function.
func (c *Cluster) Forward(tb testing.TB, address string) string {
	tb.Helper()
	local, err := c.forward(address)
	testutil.NoError(tb, err)
	return local
}

func (c *Cluster) forward(address string) (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	context.AfterFunc(c.ctx, func() { _ = listener.Close() })
	go func() {
		for {
			local, err := listener.Accept()
			if err != nil {
				return
			}
			go c.relay(local, address)
		}
	}()
	return listener.Addr().String(), nil
}

func (c *Cluster) relay(local net.Conn, address string) {
	defer local.Close()
	remote, err := c.Dial(c.ctx, "tcp", address)
	if err != nil {
		return
	}
	defer context.AfterFunc(c.ctx, func() { _ = remote.Close() })()
	go func() {
		_, _ = io.Copy(remote, local)
		_ = remote.Close()
	}()
	_, _ = io.Copy(local, remote)
}

// DrainServer stops the load balancer from sending new connections to a control-plane node.
func (c *Cluster) DrainServer(ctx context.Context, node string) error {
	return c.configureBalancer(ctx, "set server api/"+node+" state drain")
}

// EnableServer registers a control-plane node again, and waits until it passes the load balancer's health check.
func (c *Cluster) EnableServer(ctx context.Context, node string) error {
	if err := c.configureBalancer(ctx, "set server api/"+node+" state ready"); err != nil {
		return err
	}
	return pollUntil(ctx, node+" in the load balancer", func(ctx context.Context) error {
		stats, err := c.SendBalancerCommand(ctx, "show stat")
		if err != nil {
			return err
		}
		for line := range strings.Lines(stats) {
			if strings.HasPrefix(line, "api,"+node+",") && strings.Contains(line, ",UP,") && strings.Contains(line, "L7OK,") {
				return nil
			}
		}
		return errors.New("the health check has not passed")
	})
}

// SendBalancerCommand sends a command of haproxy's runtime API and returns the response.
// The servers are api/cp1 and so on.
func (c *Cluster) SendBalancerCommand(ctx context.Context, command string) (string, error) {
	conn, err := c.Dial(ctx, "tcp", balancerAdmin)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := fmt.Fprintln(conn, command); err != nil {
		return "", err
	}
	response, err := io.ReadAll(conn)
	return strings.TrimSpace(string(response)), err
}

func (c *Cluster) configureBalancer(ctx context.Context, command string) error {
	response, err := c.SendBalancerCommand(ctx, command)
	if response != "" {
		return fmt.Errorf("haproxy: %s: %s", command, response)
	}
	return err
}
