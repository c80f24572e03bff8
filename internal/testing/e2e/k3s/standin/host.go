package standin

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade/host"
)

var (
	privateDirectories  = []string{"/etc/", "/lib/", "/usr/", "/opt/", "/var/lib/", "/sys/fs/selinux/"}
	serviceManagerNames = []string{"systemctl", "rc-service", "chcon"}
)

// PrivateHostname is a name for the loopback interface that only a machine's Host resolves.
const PrivateHostname = "private.invalid"

// ResolvePath returns the real path of a path as the machine sees it.
func (m *Machine) ResolvePath(path string) string {
	isPrivate := slices.ContainsFunc(privateDirectories, func(directory string) bool { return strings.HasPrefix(path, directory) })
	if isPrivate && !strings.HasPrefix(path, m.cluster.directory) && !strings.HasPrefix(path, m.cluster.logDirectory) {
		return filepath.Join(m.Root, path)
	}
	return path
}

// Host returns the local machine with the system directories and the service manager of m. It dials only loopback.
func (m *Machine) Host() host.Host { return machineHost{host.Local(), m} }

// machineHost redirects only reads, because the system directories are not written.
type machineHost struct {
	host.Host
	machine *Machine
}

func (h machineHost) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return h.Host.Open(ctx, h.machine.ResolvePath(path))
}

func (h machineHost) Stat(ctx context.Context, path string) (host.File, error) {
	return h.Host.Stat(ctx, h.machine.ResolvePath(path))
}

func (h machineHost) ReadDir(ctx context.Context, path string) ([]host.File, error) {
	return h.Host.ReadDir(ctx, h.machine.ResolvePath(path))
}

func (h machineHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	if slices.Contains(serviceManagerNames, cmd.Path) {
		cmd.Path = filepath.Join(h.machine.StateDirectory(), cmd.Path)
	}
	return h.Host.Run(ctx, cmd)
}

func (h machineHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	address = strings.Replace(address, PrivateHostname, "127.0.0.1", 1)
	if network != "unix" && !strings.HasPrefix(address, "127.0.0.1:") {
		return nil, fmt.Errorf("dial %s: no route to host", address)
	}
	return h.Host.Dial(ctx, network, address)
}
