package datastore_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// proxy is a TCP proxy between a store and its server that injects network faults.
type proxy struct {
	*datastore.Store
	endpoint                             string
	listener                             net.Listener
	connectionCount, openConnectionCount atomic.Int64
	// blackholeCtx is done once the proxy discards everything that clients send.
	blackholeCtx   context.Context
	startBlackhole context.CancelFunc

	// partition blocks all traffic while it is write-locked.
	partition sync.RWMutex
	// resetAfterBytes, if positive, closes the next connection that has transferred that many bytes in one direction.
	resetAfterBytes atomic.Int64
	// stallAfterBytes, if positive, is the number of the server's bytes after which a connection stops delivering.
	stallAfterBytes atomic.Int64
	// commitDelay, if positive, disconnects the client at its next COMMIT or RENAME TABLE, and forwards that statement
	// after that many nanoseconds.
	commitDelay atomic.Int64
}

// startProxy starts a proxy that adds delay to client requests. After any client has sent blackholeTrigger, the proxy
// discards the requests of all clients.
func (d *database) startProxy(delay time.Duration, blackholeTrigger string) *proxy {
	p := &proxy{listener: testutil.Must(net.Listen("tcp", "127.0.0.1:0"))}
	p.blackholeCtx, p.startBlackhole = context.WithCancel(context.Background())
	d.tb.Cleanup(func() { _ = p.listener.Close() })
	p.endpoint = strings.Replace(d.endpoint, d.server.Address, p.listener.Addr().String(), 1) + d.selectByEngine("?sslmode=disable", "")
	p.Store = openStore(p.endpoint)
	go func() {
		for {
			client, err := p.listener.Accept()
			if err != nil {
				return
			}
			p.connectionCount.Add(1)
			p.openConnectionCount.Add(1)
			go p.forward(client, d.server.Address, delay, blackholeTrigger)
		}
	}()
	return p
}

func (p *proxy) forward(client net.Conn, address string, delay time.Duration, blackholeTrigger string) {
	defer p.openConnectionCount.Add(-1)
	defer client.Close()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer server.Close()
	responseDone := make(chan struct{})
	go func() {
		defer close(responseDone)
		defer client.Close()
		p.relay(server, client, func(_ []byte, total int64) bool {
			if limit := p.stallAfterBytes.Load(); limit > 0 && total > limit {
				_, _ = io.Copy(io.Discard, server)
				return false
			}
			return true
		})
	}()
	p.relay(client, server, func(data []byte, _ int64) bool {
		contains := func(text string) bool { return text != "" && bytes.Contains(data, []byte(text)) }
		if contains(blackholeTrigger) {
			p.startBlackhole()
		}
		if p.blackholeCtx.Err() != nil {
			_, _ = io.Copy(io.Discard, client)
			return false
		}
		if slices.ContainsFunc([]string{"COMMIT\x00", "RENAME TABLE"}, contains) {
			if delayNanoseconds := p.commitDelay.Swap(0); delayNanoseconds > 0 {
				_ = client.Close()
				time.Sleep(time.Duration(delayNanoseconds))
				_, _ = server.Write(data)
				<-responseDone
				return false
			}
		}
		time.Sleep(delay)
		return true
	})
}

// relay copies data in one direction until shouldForward returns false.
func (p *proxy) relay(from, to net.Conn, shouldForward func(data []byte, total int64) bool) {
	buffer := make([]byte, 64<<10)
	for total := int64(0); ; {
		n, err := from.Read(buffer)
		p.partition.RLock()
		total += int64(n)
		p.partition.RUnlock()
		if err != nil || !shouldForward(buffer[:n], total) {
			return
		}
		if limit := p.resetAfterBytes.Load(); limit > 0 && total > limit && p.resetAfterBytes.CompareAndSwap(limit, 0) {
			_, _ = to.Write(buffer[:n/2])
			return
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}
