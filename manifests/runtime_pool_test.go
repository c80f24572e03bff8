package manifests

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

// fakeRuntimeHost serves an in-memory CRI endpoint, and counts the connections to it.
type fakeRuntimeHost struct {
	host.Host
	listener             *bufconn.Listener
	dialCount, openCount atomic.Int32
}

func startFakeRuntime(t *testing.T) *fakeRuntimeHost {
	h := &fakeRuntimeHost{listener: bufconn.Listen(1 << 16)}
	server := grpc.NewServer()
	cri.RegisterRuntimeServiceServer(server, cri.UnimplementedRuntimeServiceServer{})
	go func() { _ = server.Serve(h.listener) }()
	t.Cleanup(func() {
		time.Sleep(2 * runtimeIdleTimeout) // The pool's timers must not outlive the synctest bubble.
		server.Stop()
	})
	return h
}

func (h *fakeRuntimeHost) Dial(ctx context.Context, _, _ string) (net.Conn, error) {
	conn, err := h.listener.DialContext(ctx)
	if err != nil {
		return nil, err
	}
	h.dialCount.Add(1)
	h.openCount.Add(1)
	return countedConn{conn, sync.OnceFunc(func() { h.openCount.Add(-1) })}, nil
}

func (h *fakeRuntimeHost) assertConnections(t *testing.T, expectedDialCount, expectedOpenCount int32) {
	t.Helper()
	synctest.Wait()
	if dialCount, openCount := h.dialCount.Load(), h.openCount.Load(); dialCount != expectedDialCount || openCount != expectedOpenCount {
		t.Errorf("got %d dials and %d open connections, expected %d and %d", dialCount, openCount, expectedDialCount, expectedOpenCount)
	}
}

type countedConn struct {
	net.Conn
	onClose func()
}

func (c countedConn) Close() error {
	c.onClose()
	return c.Conn.Close()
}

func callRuntime(t *testing.T, h host.Host) {
	t.Helper()
	_, err := SupportsRuntimeConfig(t.Context(), Node{Host: h})
	testutil.NoError(t, err)
}

func TestConnectionPool_ReusesConnectionUntilIdleTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := startFakeRuntime(t)
		for range 3 {
			callRuntime(t, h)
			time.Sleep(runtimeIdleTimeout - time.Millisecond)
			h.assertConnections(t, 1, 1)
		}
		time.Sleep(time.Millisecond)
		h.assertConnections(t, 1, 0)
		callRuntime(t, h)
		h.assertConnections(t, 2, 1)
	})
}

func TestConnectionPool_DiscardsConnectionAfterError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := startFakeRuntime(t)
		callRuntime(t, h)
		if _, err := ObservePods(t.Context(), Node{Host: h}); !errors.Is(err, ReasonRuntimeUnreachable) {
			t.Fatalf("got %v for an unimplemented call, expected %s", err, ReasonRuntimeUnreachable)
		}
		h.assertConnections(t, 1, 0)
		callRuntime(t, h)
		h.assertConnections(t, 2, 1)
	})
}

func TestConnectionPool_DoesNotShareBetweenHosts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, second := startFakeRuntime(t), startFakeRuntime(t)
		callRuntime(t, first)
		callRuntime(t, second)
		first.assertConnections(t, 1, 1)
		second.assertConnections(t, 1, 1)
	})
}

func TestConnectionPool_SkipsHostThatIsNotComparable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := startFakeRuntime(t)
		notComparable := struct {
			host.Host
			callback func()
		}{Host: h}
		callRuntime(t, notComparable)
		callRuntime(t, notComparable)
		h.assertConnections(t, 2, 0)
	})
}
