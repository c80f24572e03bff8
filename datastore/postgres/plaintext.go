package postgres

import (
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgconn"
)

// reusingDialer continues in plaintext on a connection on which the server has declined TLS, as libpq does. pgx would
// close that connection and dial again, which makes the server start a second process.
type reusingDialer struct {
	dial pgconn.DialFunc

	mu sync.Mutex
	// idleConn is the connection to idleAddress on which TLS was last declined, or nil.
	idleConn    net.Conn
	idleAddress string
}

func (d *reusingDialer) dialOrReuse(ctx context.Context, network, address string) (net.Conn, error) {
	if conn, idleAddress := d.swapIdleConn(nil, ""); conn != nil {
		if idleAddress == address {
			return conn, nil
		}
		_ = conn.Close()
	}
	conn, err := d.dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return &reusableConn{Conn: conn, dialer: d, address: address}, nil
}

func (d *reusingDialer) swapIdleConn(conn net.Conn, address string) (oldConn net.Conn, oldAddress string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	oldConn, oldAddress, d.idleConn, d.idleAddress = d.idleConn, d.idleAddress, conn, address
	return oldConn, oldAddress
}

// reusableConn passes its connection to dialer, instead of closing it, if the server has declined TLS on it.
type reusableConn struct {
	net.Conn
	dialer         *reusingDialer
	address        string
	hasRead        atomic.Bool
	hasDeclinedTLS atomic.Bool
}

// Read detects the response to an SSLRequest, which pgx reads first and as a single byte.
func (c *reusableConn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	c.hasDeclinedTLS.Store(!c.hasRead.Swap(true) && len(buffer) == 1 && n == 1 && buffer[0] == 'N')
	return n, err
}

func (c *reusableConn) Close() error {
	if !c.hasDeclinedTLS.Load() {
		return c.Conn.Close()
	}
	c.dialer.swapIdleConn(c.Conn, c.address)
	return nil
}
