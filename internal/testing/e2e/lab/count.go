package lab

import (
	"context"
	"io"
	"net"
	"sync/atomic"

	"github.com/quorate-go/quorate/upgrade/host"
)

// CountingHost counts the programs run, the connections made, and the files and directories read or written.
type CountingHost struct {
	host.Host
	Calls *atomic.Int64
}

// Run implements [host.Host].
func (h CountingHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	h.Calls.Add(1)
	return h.Host.Run(ctx, cmd)
}

// Dial implements [host.Host].
func (h CountingHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	h.Calls.Add(1)
	return h.Host.Dial(ctx, network, address)
}

// Open implements [host.Host].
func (h CountingHost) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	h.Calls.Add(1)
	return h.Host.Open(ctx, name)
}

// ReadDir implements [host.Host].
func (h CountingHost) ReadDir(ctx context.Context, dir string) ([]host.File, error) {
	h.Calls.Add(1)
	return h.Host.ReadDir(ctx, dir)
}

// WriteFile implements [host.Host].
func (h CountingHost) WriteFile(ctx context.Context, name string, content io.Reader, opts host.WriteOptions) error {
	h.Calls.Add(1)
	return h.Host.WriteFile(ctx, name, content, opts)
}
