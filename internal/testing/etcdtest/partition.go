package etcdtest

import (
	"bytes"
	"io"
	"net"
	"sync"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Isolate partitions the member from its peers, in both directions. Clients can still reach it.
func (m *Member) Isolate() {
	if !m.cluster.opts.Links {
		m.cluster.tb.Error("Isolate needs Options.Links")
	}
	m.isolated.Store(true)
}

// Rejoin undoes [Member.Isolate].
func (m *Member) Rejoin() { m.isolated.Store(false) }

// startPeerProxy starts a TCP proxy to the member's peer address, and returns the proxy's address.
func (m *Member) startPeerProxy() string {
	tb := m.cluster.tb
	listener, err := net.Listen("tcp", testutil.ReserveAddress(tb))
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go m.relayConnection(conn)
		}
	}()
	return listener.Addr().String()
}

// relayConnection forwards one connection until it ends or either member is isolated. It identifies the sender by the
// X-PeerURLs header, which etcd adds to each request.
func (m *Member) relayConnection(from net.Conn) {
	defer from.Close()
	head := make([]byte, 4096)
	n, err := from.Read(head)
	if err != nil {
		return
	}
	sender := m
	for _, other := range m.cluster.Members() {
		if bytes.Contains(head[:n], []byte("X-Peerurls: "+other.PeerURL)) {
			sender = other
		}
	}
	to, err := net.Dial("tcp", m.PeerAddress)
	if err != nil {
		return
	}
	isPartitioned := func() bool { return m.isolated.Load() || sender.isolated.Load() }
	forward := func(dst net.Conn, src io.Reader) {
		_, _ = io.Copy(partitionWriter{dst, isPartitioned}, src)
		_, _ = from.Close(), to.Close()
	}
	var wg sync.WaitGroup
	wg.Go(func() { forward(to, io.MultiReader(bytes.NewReader(head[:n]), from)) })
	forward(from, to)
	wg.Wait()
}

type partitionWriter struct {
	w             io.Writer
	isPartitioned func() bool
}

func (l partitionWriter) Write(p []byte) (int, error) {
	if l.isPartitioned() {
		return 0, net.ErrClosed
	}
	return l.w.Write(p)
}
