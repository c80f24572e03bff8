package lab

import (
	"context"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
)

const searchPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Cmd is an [exec.Cmd] that starts on a node. Its Process is the program itself,
// so a signal reaches it directly. Start it through Cmd's own methods only.
type Cmd struct {
	*exec.Cmd
	node *Node
}

// Command prepares a program to run on the node as root, in /, with the
// administrator's KUBECONFIG. A bare name is looked up on the node.
func (n *Node) Command(ctx context.Context, name string, args ...string) *Cmd {
	cmd := exec.CommandContext(ctx, "/usr/bin/env", append([]string{name}, args...)...)
	cmd.Env = []string{searchPath, "HOME=/var/root", "KUBECONFIG=" + n.cluster.Kubeconfig()}
	cmd.WaitDelay = time.Second
	return &Cmd{cmd, n}
}

// Start is [exec.Cmd.Start] on the node.
func (c *Cmd) Start() error { return c.node.enterNamespaces(allNamespaces, c.Cmd.Start) }

// Run is [exec.Cmd.Run] on the node.
func (c *Cmd) Run() error { return c.node.enterNamespaces(allNamespaces, c.Cmd.Run) }

// Output is [exec.Cmd.Output] on the node.
func (c *Cmd) Output() ([]byte, error) { return callInNamespaces(c.node, allNamespaces, c.Cmd.Output) }

// CombinedOutput is [exec.Cmd.CombinedOutput] on the node.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	return callInNamespaces(c.node, allNamespaces, c.Cmd.CombinedOutput)
}

// Run runs a program on the node and returns its combined output. An error fails the test.
func (n *Node) Run(tb testing.TB, name string, args ...string) string {
	tb.Helper()
	ctx, cancel := newOperationContext()
	defer cancel()
	out, err := n.Command(ctx, name, args...).CombinedOutput()
	if err != nil {
		tb.Fatalf("%s: %s %q: %v\n%s", n.Name, filepath.Base(name), args, err, lastLines(string(out), 40))
	}
	return string(out)
}

// Command prepares a program, such as kubectl or an example, to run on the
// lab's network outside every node, with KUBECONFIG set.
func (c *Cluster) Command(ctx context.Context, name string, args ...string) *Cmd {
	return c.router.Command(ctx, name, args...)
}

// Kubectl runs kubectl and returns its combined output. An error fails the test.
func (c *Cluster) Kubectl(tb testing.TB, args ...string) string {
	tb.Helper()
	return c.router.Run(tb, "kubectl", args...)
}
