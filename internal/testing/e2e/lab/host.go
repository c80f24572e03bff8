package lab

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/quorate-go/quorate/upgrade/host"
)

// Host returns the node as a program running on it would see it. It works
// through a partition, like a console. While the node is off, calls fail with
// [ErrPoweredOff].
func (n *Node) Host() host.Host { return nodeHost{n, host.Local()} }

// nodeHost is the local host, called inside a node's namespaces.
type nodeHost struct {
	node  *Node
	local host.Host
}

func (h nodeHost) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return callInNamespaces(h.node, unix.CLONE_NEWNS, func() (io.ReadCloser, error) { return h.local.Open(ctx, path) })
}

func (h nodeHost) Stat(ctx context.Context, path string) (host.File, error) {
	return callInNamespaces(h.node, unix.CLONE_NEWNS, func() (host.File, error) { return h.local.Stat(ctx, path) })
}

func (h nodeHost) ReadDir(ctx context.Context, path string) ([]host.File, error) {
	return callInNamespaces(h.node, unix.CLONE_NEWNS, func() ([]host.File, error) { return h.local.ReadDir(ctx, path) })
}

func (h nodeHost) WriteFile(ctx context.Context, path string, content io.Reader, opts host.WriteOptions) error {
	return h.node.enterNamespaces(unix.CLONE_NEWNS, func() error { return h.local.WriteFile(ctx, path, outsideReader{content}, opts) })
}

// outsideReader reads on another thread, so that the caller's code never runs in a node's namespaces.
type outsideReader struct{ r io.Reader }

func (o outsideReader) Read(p []byte) (n int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		n, err = o.r.Read(p)
	}()
	<-done
	return n, err
}

func (h nodeHost) MkdirAll(ctx context.Context, path string) error {
	return h.node.enterNamespaces(unix.CLONE_NEWNS, func() error { return h.local.MkdirAll(ctx, path) })
}

func (h nodeHost) Rename(ctx context.Context, from, to string) error {
	return h.node.enterNamespaces(unix.CLONE_NEWNS, func() error { return h.local.Rename(ctx, from, to) })
}

func (h nodeHost) RemoveAll(ctx context.Context, path string) error {
	return h.node.enterNamespaces(unix.CLONE_NEWNS, func() error { return h.local.RemoveAll(ctx, path) })
}

func (h nodeHost) FreeSpace(ctx context.Context, path string) (uint64, error) {
	return callInNamespaces(h.node, unix.CLONE_NEWNS, func() (uint64, error) { return h.local.FreeSpace(ctx, path) })
}

func (h nodeHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	cmd.Env = append([]string{searchPath, "NO_PROXY=*", "no_proxy=*", "KUBECONFIG="}, cmd.Env...)
	return callInNamespaces(h.node, allNamespaces, func() ([]byte, error) { return h.local.Run(ctx, cmd) })
}

func (h nodeHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	kinds := unix.CLONE_NEWNET | unix.CLONE_NEWNS
	if network != "unix" {
		// A name would be looked up, and might be dialled, by goroutines outside the lab.
		kinds = unix.CLONE_NEWNET
		if name, port, _ := strings.Cut(address, ":"); name == "localhost" {
			address = "127.0.0.1:" + port
		} else if node := h.node.cluster.Node(name); node != nil {
			address = node.IP + ":" + port
		}
		if _, err := netip.ParseAddrPort(address); err != nil {
			return nil, &net.OpError{Op: "dial", Net: network, Err: fmt.Errorf("no such host in the lab: %s", address)}
		}
	}
	return callInNamespaces(h.node, kinds, func() (net.Conn, error) { return h.local.Dial(ctx, network, address) })
}
