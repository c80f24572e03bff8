package lab

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

// kubeletService does what kubeadm's drop-in for systemd does.
const kubeletService = `until [ -f /var/lib/kubelet/config.yaml ]; do sleep 1; done
for file in /var/lib/kubelet/kubeadm-flags.env /etc/default/kubelet; do [ ! -f $file ] || . $file; done
exec /usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --v=2 $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
`

// Node is a machine of the lab. It has its own processes, network, /etc, /usr,
// /opt, /var and /run. Other paths, such as a test's temporary directory and
// the programs that it built, are this machine's.
type Node struct {
	// Name is its host name and the name of its Node object: cp1, cp2, w1 and so on.
	Name string
	// IP is its address on the lab's network.
	IP string

	cluster *Cluster
	number  int
	disk    string
	boot    atomic.Pointer[boot]
	sshd    sync.Once

	mu       sync.Mutex // guards power state changes and services
	services []string
}

func (n *Node) podSubnet() string { return fmt.Sprintf("198.19.%d.0/24", n.number) }

// createDisk creates the disk of a machine with the Kubernetes programs of a release.
func (n *Node) createDisk(ctx context.Context, version string) error {
	bin, err := installKubernetes(ctx, version)
	if err != nil {
		return err
	}
	for _, dir := range []string{"var/lib", "var/log", "var/tmp", "var/root", "usr/bin", "kubernetes/manifests"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(n.disk, dir), 0o755))
	}
	links := map[string]string{"var/run": "/run", "usr/bin/systemctl": n.cluster.workspace.init}
	for _, name := range []string{"kubeadm", "kubectl", "kubelet"} {
		links["usr/bin/"+name] = filepath.Join(bin, name)
	}
	for link, target := range links {
		err = errors.Join(err, os.Symlink(target, filepath.Join(n.disk, link)))
	}
	return errors.Join(err, n.preloadFiles(map[string]string{
		"etc/hostname":        n.Name + "\n",
		"etc/hosts":           formatHostsFile(),
		"etc/machine-id":      fmt.Sprintf("%.16x\n", sha256.Sum256([]byte(n.disk))),
		"etc/resolv.conf":     "",
		"etc/default/kubelet": "KUBELET_EXTRA_ARGS=\n",
	}))
}

// preloadFiles writes files onto the disk before the first boot.
func (n *Node) preloadFiles(files map[string]string) (err error) {
	for name, text := range files {
		path := filepath.Join(n.disk, name)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	}
	return err
}

// installRuntime adds containerd with the standard images, a pod network and the kubelet's service.
func (n *Node) installRuntime(ctx context.Context) error {
	n.services = []string{"containerd", "kubelet"}
	return errors.Join(n.linkContainerd(ctx), cloneStore(n.cluster.imageStorePath,
		filepath.Join(n.disk, "var/lib/containerd")), n.preloadFiles(map[string]string{
		"etc/containerd/config.toml":  containerdConfig,
		"etc/lab/services/containerd": "exec containerd\n",
		"etc/lab/services/kubelet":    kubeletService,
		"cni/net.d/10-pods.conflist": `{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {"type": "host-local",
			"dataDir": "/run/ipam", "subnet": "` + n.podSubnet() + `", "routes": [{"dst": "0.0.0.0/0"}]}}]}`,
	}))
}

// ReadFile returns a file of the node.
func (n *Node) ReadFile(tb testing.TB, path string) string {
	tb.Helper()
	text, err := n.readFile(context.Background(), path)
	testutil.NoError(tb, err)
	return text
}

// WriteFile atomically writes a file of the node, and creates its directory if necessary.
func (n *Node) WriteFile(tb testing.TB, path, text string) {
	tb.Helper()
	testutil.NoError(tb, n.writeFile(context.Background(), path, text))
}

func (n *Node) readFile(ctx context.Context, path string) (string, error) {
	data, err := host.ReadFile(ctx, n.Host(), path, 1<<30)
	return string(data), err
}

func (n *Node) writeFile(ctx context.Context, path, text string) error {
	if err := n.Host().MkdirAll(ctx, filepath.Dir(path)); err != nil {
		return err
	}
	return n.Host().WriteFile(ctx, path, strings.NewReader(text), host.WriteOptions{})
}

// AddService starts a shell script that ends in an exec, now and at each boot.
// It is restarted when it exits, is controlled by systemctl, and logs to /var/log/NAME.log.
func (n *Node) AddService(tb testing.TB, name, script string) {
	tb.Helper()
	mustRunWithTimeout(tb, func(ctx context.Context) error { return n.addService(ctx, name, script) })
}

func (n *Node) addService(ctx context.Context, name, script string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.writeFile(ctx, "/etc/lab/services/"+name, script+"\n"); err != nil {
		return err
	}
	if !slices.Contains(n.services, name) {
		n.services = append(n.services, name)
	}
	return runCommand(n.Command(ctx, "systemctl", "start", name))
}

// Stop stops a service, such as "kubelet" or "containerd". Containers keep running.
func (n *Node) Stop(tb testing.TB, service string) {
	tb.Helper()
	n.Run(tb, "systemctl", "stop", service)
}

// Start starts a service.
func (n *Node) Start(tb testing.TB, service string) {
	tb.Helper()
	n.Run(tb, "systemctl", "start", service)
}

// Restart restarts a service, even if it is paused.
func (n *Node) Restart(tb testing.TB, service string) {
	tb.Helper()
	n.Run(tb, "systemctl", "restart", service)
}

// Pause freezes a service with SIGSTOP, so that it is active and does nothing.
func (n *Node) Pause(tb testing.TB, service string) {
	tb.Helper()
	n.Run(tb, "systemctl", "kill", "--signal=STOP", service)
}

// Resume sends SIGCONT to a paused service.
func (n *Node) Resume(tb testing.TB, service string) {
	tb.Helper()
	n.Run(tb, "systemctl", "kill", "--signal=CONT", service)
}

// SwitchKubeletScript returns a shell command that, run on a node, installs and starts a release's kubelet.
func SwitchKubeletScript(tb testing.TB, version string) string {
	tb.Helper()
	return fmt.Sprintf("ln -sf '%s' /usr/bin/kubelet && systemctl restart kubelet", Binary(tb, version, "kubelet"))
}

// SwitchKubelet installs and starts a release's kubelet.
func (n *Node) SwitchKubelet(tb testing.TB, version string) {
	tb.Helper()
	n.Run(tb, "sh", "-c", SwitchKubeletScript(tb, version))
}

// ImportImage builds an image and imports it on the node, replacing any image with the same name.
func (n *Node) ImportImage(tb testing.TB, image Image) {
	tb.Helper()
	mustRunWithTimeout(tb, func(ctx context.Context) error { return n.importImage(ctx, image) })
}

func (n *Node) importImage(ctx context.Context, image Image) error {
	var archive bytes.Buffer
	if err := image.writeArchive(&archive); err != nil {
		return err
	}
	cmd := n.Command(ctx, "ctr", importArgs()...)
	cmd.Stdin = &archive
	return runCommand(cmd)
}

// RemoveImage untags an image, so that the kubelet does not find it.
// Its containers keep running. The returned function restores the tag.
func (n *Node) RemoveImage(tb testing.TB, name string) (restore func()) {
	tb.Helper()
	hidden := fmt.Sprintf("lab.test/removed:%.8x", sha256.Sum256([]byte(name)))
	move := func(from, to string) {
		n.Run(tb, "ctr", "--namespace", "k8s.io", "images", "tag", "--force", from, to)
		n.Run(tb, "ctr", "--namespace", "k8s.io", "images", "rm", from)
	}
	move(name, hidden)
	return func() { move(hidden, name) }
}

// crashPattern matches the first lines that the Go runtime prints when a program crashes.
var crashPattern = regexp.MustCompile(`(?m)^(?:\S+ stderr F )?(?:panic|fatal error): (?:.*\n){1,30}`)

// Logs returns the last lines of each service's and kube-system container's log, also of a node that is off.
// Of a Go program that has crashed, it also returns the start of the stack trace.
func (n *Node) Logs(lines int) string {
	dir := filepath.Join(n.disk, "var/log")
	services, _ := filepath.Glob(filepath.Join(dir, "*.log"))
	containers, _ := filepath.Glob(filepath.Join(dir, "pods/kube-system_*/*/*.log"))
	var out strings.Builder
	for _, path := range append(services, containers...) {
		if data, _ := os.ReadFile(path); len(data) > 0 {
			fmt.Fprintf(&out, "--- %s:/var/log%s\n", n.Name, path[len(dir):])
			for line := range strings.SplitSeq(string(crashPattern.Find(data))+lastLines(string(data), lines), "\n") {
				fmt.Fprintf(&out, "%.300s\n", line)
			}
		}
	}
	return out.String()
}
