package hosts_test

import (
	"net"
	"os"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/hosttest"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

func TestConformance_MaxSessionsOne(t *testing.T) {
	home := newSSHHome(t)
	directory, err := os.MkdirTemp("", "hosts") // The test's own directory is too long for a socket.
	testutil.NoError(t, err)
	defer os.RemoveAll(directory)
	hosttest.Run(t, home.newHost(sshhost.Login{}, home.startServer("MaxSessions 1").address), directory, net.Listen)
}

func TestHost_NamesServerRestrictions(t *testing.T) {
	home := newSSHHome(t)
	server := home.startServer("AllowTcpForwarding no", "ForceCommand internal-sftp")
	node := home.newHost(sshhost.Login{}, server.address)
	_, err := node.Dial(t.Context(), "tcp", server.address)
	assertNeedsOperator(t, err, sshhost.ReasonSSHUnusable, "prohibits forwarding")
	_, err = node.Stat(t.Context(), "/")
	assertNeedsOperator(t, err, sshhost.ReasonSSHUnusable, "sftp connections only")
}

func TestHost_SurvivesChannelTimeout(t *testing.T) {
	home := newSSHHome(t)
	server := home.startServer("ChannelTimeout session:*=15s")
	connect, err := sshhost.Login{}.Connector(t.Context(), server.address)
	testutil.NoError(t, err)
	node := sshhost.New(connect, sshhost.Options{})
	defer node.Close()

	// /proc/self is the file server's process. The program prints nothing, and outlives it.
	stat, err := host.ReadFile(t.Context(), node, "/proc/self/stat", 1<<20)
	testutil.NoError(t, err)
	script := `for n in $(seq 120); do kill -0 "${0%% *}" 2>/dev/null || exec sleep 3; sleep 1; done; exit 1`
	_, err = node.Run(t.Context(), host.Command{Path: "sh", Args: []string{"-c", script, string(stat)}})
	testutil.NoError(t, err)
	_, err = node.Stat(t.Context(), "/")
	if count := server.totalCount.Load(); err != nil || count != 1 {
		t.Errorf("got error %v after %d connections, expected none after 1", err, count)
	}
}
