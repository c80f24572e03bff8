package manifests

import (
	"reflect"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/quorate-go/quorate/upgrade/host"
)

// runtimeIdleTimeout is how long an unused connection to a container runtime stays open.
const runtimeIdleTimeout = time.Second

// runtimeConnections lets consecutive polls share a connection. Over SSH, each new connection
// starts sudo, a shell and a relay on the node, which compete for CPU with the pods that are starting.
var runtimeConnections = connectionPool{idle: map[runtimeAddress]*idleConnection{}}

// connectionPool holds at most one idle connection for each runtime.
type connectionPool struct {
	mutex sync.Mutex
	idle  map[runtimeAddress]*idleConnection
}

type runtimeAddress struct {
	host     host.Host
	endpoint string
}

type idleConnection struct {
	conn       *grpc.ClientConn
	closeTimer *time.Timer
}

// isPoolable reports whether the address is a valid map key. A caller's Host may be a struct that contains a function.
func (a runtimeAddress) isPoolable() bool { return reflect.ValueOf(a.host).Comparable() }

// acquire returns a connection that only the caller uses, until it passes the connection to release.
func (p *connectionPool) acquire(address runtimeAddress) (*grpc.ClientConn, error) {
	if address.isPoolable() {
		p.mutex.Lock()
		idle := p.idle[address]
		delete(p.idle, address)
		p.mutex.Unlock()
		// If the timer has fired, it closes the connection.
		if idle != nil && idle.closeTimer.Stop() {
			if idle.conn.GetState() == connectivity.Ready {
				return idle.conn, nil
			}
			_ = idle.conn.Close()
		}
	}
	return dialGRPC(address.host, "unix", strings.TrimPrefix(address.endpoint, "unix://"), insecure.NewCredentials())
}

// release keeps conn open for runtimeIdleTimeout if reusable is true, and otherwise closes it.
func (p *connectionPool) release(address runtimeAddress, conn *grpc.ClientConn, reusable bool) {
	p.mutex.Lock()
	keep := reusable && address.isPoolable() && p.idle[address] == nil
	if keep {
		idle := &idleConnection{conn: conn}
		idle.closeTimer = time.AfterFunc(runtimeIdleTimeout, func() {
			p.mutex.Lock()
			if p.idle[address] == idle {
				delete(p.idle, address)
			}
			p.mutex.Unlock()
			_ = conn.Close()
		})
		p.idle[address] = idle
	}
	p.mutex.Unlock()
	if !keep {
		_ = conn.Close()
	}
}
