package nodepod

import (
	"context"
	"io"
	"net"
	"strings"

	"github.com/quorate-go/quorate/upgrade/host"
)

// NewHost returns the node as a host, for a process in a privileged pod with hostPID and hostNetwork. Each call enters
// the mount namespace of the node's init process, so the image needs no shell and no other program. A program is looked
// up on the node, in the directories of this process's PATH. [Serve] calls NewHost itself.
func NewHost() (host.Host, error) {
	if err := checkNamespaces(); err != nil {
		return nil, err
	}
	return nodeHost{host.Local()}, nil
}

// nodeHost calls local in the node's mount namespace.
type nodeHost struct{ local host.Host }

func callOnNode[T any](call func() (T, error)) (value T, err error) {
	err = enterNode(func() (err error) {
		value, err = call()
		return err
	})
	return value, err
}

func (h nodeHost) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return callOnNode(func() (io.ReadCloser, error) { return h.local.Open(ctx, path) })
}

func (h nodeHost) Stat(ctx context.Context, path string) (host.File, error) {
	return callOnNode(func() (host.File, error) { return h.local.Stat(ctx, path) })
}

func (h nodeHost) ReadDir(ctx context.Context, path string) ([]host.File, error) {
	return callOnNode(func() ([]host.File, error) { return h.local.ReadDir(ctx, path) })
}

func (h nodeHost) WriteFile(ctx context.Context, path string, content io.Reader, opts host.WriteOptions) error {
	if content != nil {
		content = containerReader{content}
	}
	return enterNode(func() error { return h.local.WriteFile(ctx, path, content, opts) })
}

// containerReader reads on another goroutine, so that the caller's reader sees the container's files, not the node's.
type containerReader struct{ reader io.Reader }

func (c containerReader) Read(buffer []byte) (count int, err error) {
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		count, err = c.reader.Read(buffer)
	}()
	<-returned
	return count, err
}

func (h nodeHost) MkdirAll(ctx context.Context, path string) error {
	return enterNode(func() error { return h.local.MkdirAll(ctx, path) })
}

func (h nodeHost) Rename(ctx context.Context, from, to string) error {
	return enterNode(func() error { return h.local.Rename(ctx, from, to) })
}

func (h nodeHost) RemoveAll(ctx context.Context, path string) error {
	return enterNode(func() error { return h.local.RemoveAll(ctx, path) })
}

func (h nodeHost) FreeSpace(ctx context.Context, path string) (uint64, error) {
	return callOnNode(func() (uint64, error) { return h.local.FreeSpace(ctx, path) })
}

func (h nodeHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	return callOnNode(func() ([]byte, error) { return h.local.Run(ctx, cmd) })
}

func (h nodeHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if !strings.HasPrefix(network, "unix") { // The pod shares the node's network.
		return h.local.Dial(ctx, network, address)
	}
	return callOnNode(func() (net.Conn, error) { return h.local.Dial(ctx, network, address) })
}
