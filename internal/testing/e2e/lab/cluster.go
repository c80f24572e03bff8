// Package lab runs real kubeadm clusters for tests: kubelets, containerd, etcd
// and a load balancer, in Linux namespaces with no route out. It needs root.
//
//	c := lab.Start(t, lab.Options{ControlPlanes: 3, Workers: 2})
//	pods := c.Client().CoreV1().Pods("default")
//	c.Node("w1").PowerOff(t)
//
// Any number of labs can run at once. Each is removed when its test ends or its
// process exits. [StartAPIServer] is the lightweight alternative, without nodes.
// See docs/testing.md.
package lab

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientset "k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Options describe a cluster. The zero value is one node at [Old], with no add-ons.
type Options struct {
	// ControlPlanes is the number of control-plane nodes, by default 1.
	ControlPlanes int
	// Workers is the number of workers. With none, control-plane nodes are not tainted.
	Workers int
	// Releases are those of [Releases] whose images every node gets, by default [Old] and [New].
	Releases []string
	// Version is the release at which the cluster starts, by default the oldest of Releases.
	// Its images are added if Releases lacks it.
	Version string
	// Addons installs kubeadm's add-ons: the real kube-proxy, and a stand-in for CoreDNS.
	Addons bool
	// Bare boots the nodes, with containerd, and runs no kubeadm. There is then no client.
	Bare bool
	// EtcdVersion is the release of an external etcd, and the one in the [EtcdImage] of Version.
	// The default is the latest patch of that image's minor.
	EtcdVersion string
	// ExternalEtcd runs one etcd member, with TLS, as a service of a machine named "etcd".
	ExternalEtcd bool
	// ClusterConfiguration and KubeletConfiguration are YAML that is merged over the lab's own.
	ClusterConfiguration, KubeletConfiguration string
	// Patches are kubeadm patch files, by name.
	Patches map[string]string
	// Files are written on every node, by path, before kubeadm runs.
	Files map[string]string
}

// Cluster is a running lab. Its methods are safe for concurrent use.
type Cluster struct {
	opts      Options
	workspace *workspace
	// etcdPath is the binary of opts.EtcdVersion.
	imageStorePath, etcdPath string
	bootstrapToken           string
	sharedPKI                map[string]string
	// router has the bridge and the load balancer.
	router *Node
	config *rest.Config
	client clientset.Interface
	ctx    context.Context
	cancel context.CancelFunc

	mu       sync.Mutex
	machines []*Node
}

// Start boots a cluster that lasts as long as the test, and logs its nodes' last
// lines if the test fails. The nodes are Ready and pods can be created; for
// mirror pods and add-ons, see [Cluster.WaitSystemPods].
func Start(tb testing.TB, opts Options) *Cluster {
	tb.Helper()
	c, err := Boot(tb.Context(), opts)
	testutil.NoError(tb, err)
	tb.Cleanup(func() {
		if tb.Failed() {
			tb.Log("\n" + c.Logs(8))
		}
		if err := c.Close(); err != nil {
			tb.Error(err)
		}
	})
	return c
}

// Boot is [Start] for a cluster that several tests share. The caller closes it.
func Boot(ctx context.Context, opts Options) (*Cluster, error) {
	opts.ControlPlanes = cmp.Or(opts.ControlPlanes, 1)
	releases, err := normalizeReleases(opts.Releases)
	if err != nil {
		return nil, err
	}
	opts.Version = cmp.Or(opts.Version, releases[0])
	if opts.Releases, err = normalizeReleases(append(releases, opts.Version)); err != nil {
		return nil, err
	}
	opts.EtcdVersion = cmp.Or(opts.EtcdVersion, releaseTable[opts.Version].etcdVersion)
	if opts.ControlPlanes < 0 || opts.Workers < 0 {
		return nil, fmt.Errorf("Options.ControlPlanes and Options.Workers must not be negative, got %d and %d",
			opts.ControlPlanes, opts.Workers)
	}
	if err := checkPrerequisites(); err != nil {
		return nil, err
	}
	secret := strings.ToLower(rand.Text())
	c := &Cluster{opts: opts, bootstrapToken: secret[:6] + "." + secret[6:22], sharedPKI: map[string]string{}}
	if c.imageStorePath, err = ensureImageStore(ctx, opts.Releases); err != nil {
		return nil, err
	}
	if c.etcdPath, err = testbin.Etcd(opts.EtcdVersion).Build(ctx); err != nil {
		return nil, err
	}
	if c.workspace, err = newWorkspace(ctx); err != nil {
		return nil, err
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	bootCtx, cancel := newOperationContext()
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	if err := c.start(bootCtx); err != nil {
		return nil, errors.Join(fmt.Errorf("boot the lab: %w\n%s", err, c.Logs(8)), c.Close())
	}
	return c, nil
}

func (c *Cluster) start(ctx context.Context) error {
	if err := errors.Join(c.workspace.makeCgroups(), ctx.Err()); err != nil {
		return err
	}
	if err := c.startInfrastructure(ctx); err != nil {
		return err
	}
	for i := range c.opts.ControlPlanes + c.opts.Workers {
		if _, err := c.addNode(ctx, i < c.opts.ControlPlanes, c.opts.Version); err != nil {
			return err
		}
	}
	if c.opts.Bare {
		return nil
	}
	first := c.Node("cp1")
	if err := first.runKubeadmInit(ctx); err != nil {
		return err
	}
	sharedFiles := []string{"ca.crt", "ca.key", "sa.pub", "sa.key", "front-proxy-ca.crt", "front-proxy-ca.key"}
	if !c.opts.ExternalEtcd {
		sharedFiles = append(sharedFiles, "etcd/ca.crt", "etcd/ca.key")
	}
	if err := errors.Join(first.loadSharedPKI(ctx, sharedFiles...), c.connect(ctx, first)); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	var learnerMutex sync.Mutex // etcd allows one learner at a time.
	for _, n := range c.Nodes() {
		group.Go(func() (err error) {
			switch {
			case !n.isControlPlane():
				err = n.runKubeadmJoin(ctx)
			case n != first:
				learnerMutex.Lock()
				err = n.runKubeadmJoin(ctx)
				learnerMutex.Unlock()
			}
			if err != nil {
				return err
			}
			return n.waitUntilReady(ctx)
		})
	}
	group.Go(func() error {
		return pollUntil(ctx, "the default service account", func(ctx context.Context) error {
			_, err := c.client.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{})
			return err
		})
	})
	return group.Wait()
}

// startInfrastructure boots the machines that are not Kubernetes nodes.
func (c *Cluster) startInfrastructure(ctx context.Context) error {
	boot := func(n *Node) error {
		c.machines = append(c.machines, n)
		if err := n.createDisk(ctx, c.opts.Version); err != nil {
			return err
		}
		return n.powerOn(ctx)
	}
	c.router = c.newMachine("router", routerNumber)
	if err := boot(c.router); err != nil {
		return err
	}
	if err := errors.Join(c.router.writeFile(ctx, "/etc/lab/haproxy.cfg", formatBalancerConfig()),
		c.router.addService(ctx, "haproxy", "exec haproxy -f /etc/lab/haproxy.cfg")); err != nil {
		return err
	}
	if err := pollUntil(ctx, "haproxy", func(ctx context.Context) error {
		_, err := c.SendBalancerCommand(ctx, "show version")
		return err
	}); err != nil || !c.opts.ExternalEtcd {
		return err
	}
	etcd := c.newMachine("etcd", etcdNumber)
	if err := boot(etcd); err != nil {
		return err
	}
	return etcd.startExternalEtcd(ctx)
}

func (c *Cluster) newMachine(name string, number int) *Node {
	return &Node{Name: name, IP: subnet + strconv.Itoa(number), cluster: c, number: number, disk: filepath.Join(c.workspace.dir, name)}
}

// NodeOptions describe a node that is added to a running cluster.
type NodeOptions struct {
	ControlPlane bool
	// Version is the release of its kubeadm and kubelet, by default [Options.Version].
	Version string
}

// AddNode boots the next cpN or wN. It is not part of the cluster until [Node.Join].
func (c *Cluster) AddNode(tb testing.TB, opts NodeOptions) (n *Node) {
	tb.Helper()
	mustRunWithTimeout(tb, func(ctx context.Context) (err error) {
		n, err = c.addNode(ctx, opts.ControlPlane, cmp.Or(opts.Version, c.opts.Version))
		return err
	})
	return n
}

func (c *Cluster) addNode(ctx context.Context, controlPlane bool, version string) (*Node, error) {
	prefix, base := "w", workerBase
	if controlPlane {
		prefix, base = "cp", controlPlaneBase
	}
	c.mu.Lock()
	i := 1
	for slices.ContainsFunc(c.machines, func(n *Node) bool { return n.number == base+i }) {
		i++
	}
	n := c.newMachine(prefix+strconv.Itoa(i), base+i)
	c.machines = append(c.machines, n)
	c.mu.Unlock()
	if i > maxNodes {
		return nil, fmt.Errorf("a lab has at most %d nodes of each role", maxNodes)
	}
	if err := errors.Join(n.createDisk(ctx, version), n.installRuntime(ctx)); err != nil {
		return nil, err
	}
	if err := n.powerOn(ctx); err != nil {
		return nil, err
	}
	return n, n.configure(ctx)
}

// listMachines returns the machines whose names have a prefix, oldest first.
func (c *Cluster) listMachines(prefix string) []*Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.machines), func(n *Node) bool { return !strings.HasPrefix(n.Name, prefix) })
}

// Node returns the machine with a name, or nil.
func (c *Cluster) Node(name string) *Node {
	for _, n := range c.listMachines(name) {
		if n.Name == name {
			return n
		}
	}
	return nil
}

// ControlPlanes returns cp1, cp2 and so on, whether on or off.
func (c *Cluster) ControlPlanes() []*Node { return c.listMachines("cp") }

// Workers returns w1, w2 and so on, whether on or off.
func (c *Cluster) Workers() []*Node { return c.listMachines("w") }

// Nodes returns the control-plane nodes and then the workers.
func (c *Cluster) Nodes() []*Node { return append(c.ControlPlanes(), c.Workers()...) }

// Logs returns [Node.Logs] of every machine.
func (c *Cluster) Logs(lines int) string {
	var out strings.Builder
	for _, n := range c.listMachines("") {
		out.WriteString(n.Logs(lines))
	}
	return out.String()
}

// Close powers everything off and removes the disks. Call it once.
func (c *Cluster) Close() (err error) {
	c.cancel()
	ctx, cancel := newOperationContext()
	defer cancel()
	for _, n := range slices.Backward(c.listMachines("")) {
		err = errors.Join(err, n.powerOff(ctx))
	}
	return errors.Join(err, c.workspace.close())
}
