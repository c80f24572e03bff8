package lab

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab/internal/scratch"
)

// ErrPoweredOff is the error of a call on a node that is off.
var ErrPoweredOff = errors.New("the machine is powered off")

// boot holds the state of a node between power-on and power-off.
type boot struct {
	init *exec.Cmd
	// initStdin is init's standard input. It is closed when this process exits, which stops the node.
	initStdin io.Closer
}

// IsOn reports whether the node has power.
func (n *Node) IsOn() bool { return n.boot.Load() != nil }

// PowerOn boots a node that is off, with its disk as it was and a new boot ID.
// It returns when the services have been started, not when the node is Ready.
func (n *Node) PowerOn(tb testing.TB) {
	tb.Helper()
	mustRunWithTimeout(tb, n.powerOn)
}

// PowerOff simulates a power failure: every process is killed, and no TCP peer is notified. It is idempotent.
func (n *Node) PowerOff(tb testing.TB) {
	tb.Helper()
	mustRunWithTimeout(tb, n.powerOff)
}

// Partition silently drops all packets to and from the node, until EndPartition or its next boot.
func (n *Node) Partition(tb testing.TB) {
	tb.Helper()
	mustRunWithTimeout(tb, func(ctx context.Context) error { return n.cluster.router.runIP(ctx, "link set "+n.Name+" nomaster") })
}

// EndPartition reconnects a partitioned node.
func (n *Node) EndPartition(tb testing.TB) {
	tb.Helper()
	mustRunWithTimeout(tb, func(ctx context.Context) error { return n.cluster.router.runIP(ctx, "link set "+n.Name+" master br0") })
}

func (n *Node) listCgroups() (dirs []string) {
	for _, parent := range n.cluster.workspace.cgroups {
		dirs = append(dirs, filepath.Join(parent, n.Name))
	}
	return dirs
}

func (n *Node) powerOn(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.IsOn() {
		return fmt.Errorf("%s is already on", n.Name)
	}
	for _, dir := range n.listCgroups() {
		if err := scratch.MakeCgroup(dir); err != nil {
			return err
		}
	}
	b, err := n.startInit()
	if err != nil {
		return fmt.Errorf("boot %s: %w", n.Name, err)
	}
	n.boot.Store(b)
	if err := n.connectToBridge(ctx, b.init.Process.Pid); err != nil || n.services == nil {
		return err
	}
	return runCommand(n.Command(ctx, "systemctl", append([]string{"start"}, n.services...)...))
}

func (n *Node) startInit() (*boot, error) {
	cmd := exec.Command(n.cluster.workspace.init, append([]string{"boot", n.Name, n.disk}, n.listCgroups()...)...)
	cmd.Env, cmd.Dir = []string{searchPath}, "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: allNamespaces, Setsid: true}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	initStdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start init in new namespaces: %w", err)
	}
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		err = cmd.Wait()
		return nil, fmt.Errorf("%w: %s", err, &stderr)
	}
	return &boot{cmd, initStdin}, nil
}

// connectToBridge connects the node to the router's bridge. A node's MAC address is stable across reboots.
func (n *Node) connectToBridge(ctx context.Context, pid int) error {
	router, mac := n.cluster.router, fmt.Sprintf("02:00:00:00:00:%02x", n.number)
	if n == router {
		err := n.runIP(ctx, "link set lo up", "link add br0 address "+mac+" type bridge", "addr add "+n.IP+"/24 dev br0", "link set br0 up")
		return errors.Join(err, runCommand(n.Command(ctx, "sysctl", "net.ipv4.ip_forward=1")))
	}
	if err := router.runIP(ctx,
		fmt.Sprintf("link add %s type veth peer name eth0 address %s netns %d", n.Name, mac, pid),
		"link set "+n.Name+" master br0 up",
		"route replace "+n.podSubnet()+" via "+n.IP,
	); err != nil {
		return err
	}
	return n.runIP(ctx, "link set lo up", "addr add "+n.IP+"/24 dev eth0", "link set eth0 up", "route add default via "+router.IP)
}

// runIP configures the node's network. Process IDs in the commands are those of this process's PID namespace.
func (n *Node) runIP(ctx context.Context, commands ...string) error {
	cmd := exec.CommandContext(ctx, "/sbin/ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	return n.enterNamespaces(syscall.CLONE_NEWNET, func() error { return runCommand(cmd) })
}

func (n *Node) powerOff(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	b := n.boot.Swap(nil)
	if b == nil {
		return nil
	}
	var disconnectErr error
	if n != n.cluster.router {
		// Disconnect first, so that the sockets of the killed processes send no FIN or RST.
		disconnectErr = n.cluster.router.runIP(ctx, "link del "+n.Name)
	}
	killErr := b.init.Process.Kill()
	// init exits only after the test has reaped each program that it started on the node, so do not block on it.
	go func() { _ = b.init.Wait() }()
	return errors.Join(disconnectErr, killErr, scratch.RemoveCgroups(n.listCgroups()))
}
