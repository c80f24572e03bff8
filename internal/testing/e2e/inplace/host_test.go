package inplace

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/hosttest"
	"github.com/quorate-go/quorate/upgrade/nodepod"
)

// namespaceScript is PID 1 of a simulated node, and runs the test in a simulated container. The node's file system in
// $DIRECTORY/node is hidden from the container.
const namespaceScript = `ip link set lo up && mount -t tmpfs node "$DIRECTORY/node" &&
	QUORATE_TEST_ROLE=node "$@" &&
	QUORATE_TEST_ROLE=container unshare --mount sh -c 'mount -t tmpfs container "$DIRECTORY/node" && exec "$@"' sh "$@"
	exit $?`

func TestNewHost(t *testing.T) {
	directory := os.Getenv("DIRECTORY")
	switch os.Getenv("QUORATE_TEST_ROLE") {
	case "node":
		_, err := nodepod.NewHost()
		expectError(t, err, upgrade.Invalid, upgrade.ReasonBadInput)
	case "container":
		node := testutil.Must(nodepod.NewHost())
		file := directory + "/node/file"
		testutil.NoError(t, node.WriteFile(t.Context(), file, strings.NewReader("on the node"), host.WriteOptions{}))
		testutil.ExpectEqual(t, "file of PID 1", "on the node", string(testutil.Must(os.ReadFile("/proc/1/root"+file))))
		output := testutil.Must(node.Run(t.Context(), host.Command{Path: "cat", Args: []string{file}}))
		testutil.ExpectEqual(t, "output", "on the node", string(output))
		hosttest.Run(t, node, directory+"/node", listenOnNode)
		if _, err := os.Stat(file); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("stat in the container: %v, expected that the file does not exist", err)
		}
	default:
		directory = testutil.Must(os.MkdirTemp("", "pod")) // A socket's path must be short.
		defer os.RemoveAll(directory)
		testutil.NoError(t, os.Mkdir(directory+"/node", 0o700))
		cmd := exec.CommandContext(t.Context(), "unshare", "--pid", "--net", "--kill-child", "--mount-proc",
			"sh", "-c", namespaceScript, "sh", testutil.Must(os.Executable()), "-test.run=^TestNewHost$")
		cmd.Env = append(os.Environ(), "DIRECTORY="+directory)
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v:\n%s", err, output)
		}
	}
}

// nodeListener reports the address that a socket has on the node.
type nodeListener struct {
	*net.UnixListener
	address net.Addr
}

func (l nodeListener) Addr() net.Addr { return l.address }

func listenOnNode(network, address string) (net.Listener, error) {
	if network != "unix" {
		return net.Listen(network, address)
	}
	listener, err := net.ListenUnix(network, &net.UnixAddr{Net: network, Name: "/proc/1/root" + address})
	return nodeListener{listener, &net.UnixAddr{Net: network, Name: address}}, err
}
