// Package hostfault tests how the steps and hosts of the library handle lost connections and interrupted writes.
package hostfault

import (
	"context"
	"fmt"
	"io"
	"net"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// FlakyConnection fails the first two Host calls from each call site in the library: the first before it takes effect,
// and the second after it has taken effect.
type FlakyConnection struct {
	mu         sync.Mutex
	callCounts map[string]int
}

// Wrap returns a Host that calls h through this connection.
func (c *FlakyConnection) Wrap(h host.Host) host.Host { return flakyHost{h, c} }

// Run ticks the steps, with no back-off, until the run ends or needs an operator.
func (c *FlakyConnection) Run(t *testing.T, steps ...upgrade.Step) error {
	t.Helper()
	started := time.Now()
	p := upgrade.Pipeline{Steps: steps, Journal: new(upgrade.MemoryJournal), OnEvent: func(e upgrade.Event) {
		t.Logf("%6.1fs %s", time.Since(started).Seconds(), e)
	}}
	status := p.Tick(t.Context())
	for ; !status.Phase.Ended() && upgrade.ClassOf(status.Err) != upgrade.NeedsOperator; status = p.Tick(t.Context()) {
		time.Sleep(min(status.RequeueAfter, 50*time.Millisecond))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.Logf("the connection failed at %d call sites", len(c.callCounts)); len(c.callCounts) == 0 {
		t.Error("the steps never called the Host")
	}
	return status.Err
}

func (c *FlakyConnection) countCall(callSite string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.callCounts == nil {
		c.callCounts = map[string]int{}
	}
	c.callCounts[callSite]++
	return c.callCounts[callSite]
}

type flakyHost struct {
	host.Host
	connection *FlakyConnection
}

// findCallSite returns the two innermost stack frames in the library, above the Host.
func findCallSite() string {
	var found []string
	pcs := make([]uintptr, 32)
	frames := runtime.CallersFrames(pcs[:runtime.Callers(1, pcs)])
	for frame, more := frames.Next(); more && len(found) < 2; frame, more = frames.Next() {
		if name := frame.Function; strings.Contains(name, "/quorate/") &&
			!strings.Contains(name, "/hostfault.") && !strings.Contains(name, "/host.") {
			found = append(found, fmt.Sprint(name, ":", frame.Line))
		}
	}
	return strings.Join(found, " ")
}

func callWithFaults[T any](f flakyHost, call func() (T, error)) (zero T, err error) {
	callSite := findCallSite()
	switch count := f.connection.countCall(callSite); {
	case count > 2:
		return call()
	case count == 2:
		result, err := call()
		if closer, ok := any(result).(io.Closer); ok && err == nil {
			_ = closer.Close()
		}
	}
	return zero, upgrade.Errorf(upgrade.Transient, "LinkLost", "injected connection loss in %s", callSite)
}

func (f flakyHost) callWithFaults(call func() error) error {
	_, err := callWithFaults(f, func() (any, error) { return nil, call() })
	return err
}

func (f flakyHost) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return callWithFaults(f, func() (io.ReadCloser, error) { return f.Host.Open(ctx, path) })
}

func (f flakyHost) Stat(ctx context.Context, path string) (host.File, error) {
	return callWithFaults(f, func() (host.File, error) { return f.Host.Stat(ctx, path) })
}

func (f flakyHost) ReadDir(ctx context.Context, path string) ([]host.File, error) {
	return callWithFaults(f, func() ([]host.File, error) { return f.Host.ReadDir(ctx, path) })
}

func (f flakyHost) WriteFile(ctx context.Context, path string, content io.Reader, opts host.WriteOptions) error {
	return f.callWithFaults(func() error { return f.Host.WriteFile(ctx, path, content, opts) })
}

func (f flakyHost) MkdirAll(ctx context.Context, path string) error {
	return f.callWithFaults(func() error { return f.Host.MkdirAll(ctx, path) })
}

func (f flakyHost) Rename(ctx context.Context, from, to string) error {
	return f.callWithFaults(func() error { return f.Host.Rename(ctx, from, to) })
}

func (f flakyHost) RemoveAll(ctx context.Context, path string) error {
	return f.callWithFaults(func() error { return f.Host.RemoveAll(ctx, path) })
}

func (f flakyHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	return callWithFaults(f, func() ([]byte, error) { return f.Host.Run(ctx, cmd) })
}

func (f flakyHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return callWithFaults(f, func() (net.Conn, error) { return f.Host.Dial(ctx, network, address) })
}
