package hosts_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/hosttest"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

func TestRun_ProgramDoesNotOutliveCaller(t *testing.T) {
	const addressVariable = "QUORATE_TEST_SSHD_ADDRESS"
	hosttest.RunCallerFailures(t, func() { t.Setenv(addressVariable, newSSHHome(t).startServer().address) }, func() host.Host {
		connect := testutil.Must(sshhost.Login{}.Connector(t.Context(), os.Getenv(addressVariable)))
		return sshhost.New(connect, sshhost.Options{Timeout: 10 * time.Minute})
	})
}

// partitionedConn simulates a network failure that the server does not notice. Once failed is set, it discards writes
// and does not close the socket.
type partitionedConn struct {
	net.Conn
	failed *atomic.Bool
}

func (c partitionedConn) Write(p []byte) (int, error) {
	if c.failed.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func (c partitionedConn) Close() error { return c.SetReadDeadline(time.Now()) }

func TestRun_HeartbeatTimeoutKillsProgram(t *testing.T) {
	home := newSSHHome(t)
	address := home.startServer().address
	// After a reset, as by a NAT gateway, the client notices the failure immediately.
	for name, reset := range map[string]bool{"partition": false, "reset": true} {
		t.Run(name, func(t *testing.T) {
			conn := partitionedConn{testutil.Must(net.Dial("tcp", address)), new(atomic.Bool)}
			defer conn.Conn.Close()
			login := sshhost.Login{Dial: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}
			const timeout = 10 * time.Second
			node := sshhost.New(testutil.Must(login.Connector(t.Context(), address)), sshhost.Options{Timeout: timeout})
			defer node.Close()

			// The program writes its PID after it has outlived one timeout, which shows that heartbeats keep it alive.
			pidFile := filepath.Join(t.TempDir(), "pid")
			command := host.Command{Path: "sh", Args: []string{"-c", `sleep 12; echo $$ >"$0"; exec sleep 600`, pidFile}}
			var group errgroup.Group
			group.Go(func() error { _, err := node.Run(t.Context(), command); return err })
			var pid []byte
			lab.WaitUntil(t, "the program", func(context.Context) (err error) {
				if pid, err = os.ReadFile(pidFile); len(pid) == 0 {
					return errors.Join(errors.New("the PID file is empty"), err)
				}
				return nil
			})

			failedAt := time.Now()
			if conn.failed.Store(true); reset {
				testutil.NoError(t, conn.Close())
			}
			if err := group.Wait(); !errors.Is(err, sshhost.ReasonSSHLinkLost) || upgrade.ClassOf(err) != upgrade.Transient {
				t.Errorf("got %v, expected a transient SSHLinkLost", err)
			}
			// This is a lower bound, which a loaded machine does not violate.
			if elapsed := time.Since(failedAt); elapsed < timeout/4 {
				t.Errorf("Run returned after %s, before the last heartbeat had expired", elapsed)
			}
			lab.WaitUntil(t, "the program to be killed", func(context.Context) error {
				if _, err := os.Stat("/proc/" + strings.TrimSpace(string(pid))); err == nil {
					return errors.New("it is still running")
				}
				return nil
			})
		})
	}
}
