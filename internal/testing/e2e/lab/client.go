package lab

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientset "k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Kubeconfig returns the path of the administrator's kubeconfig, for programs that run in the lab.
func (c *Cluster) Kubeconfig() string { return filepath.Join(c.workspace.dir, "admin.conf") }

// RESTConfig returns the administrator's configuration for this process, with
// no rate limit. It connects to the load balancer through a loopback port, so
// port-forwarding and exec work too.
func (c *Cluster) RESTConfig() *rest.Config { return rest.CopyConfig(c.config) }

// Client returns a client made from [Cluster.RESTConfig].
func (c *Cluster) Client() clientset.Interface { return c.client }

// RESTConfig returns the administrator's configuration for the node's own apiserver, bypassing the load balancer.
func (n *Node) RESTConfig() *rest.Config {
	config := n.cluster.RESTConfig()
	config.Host, config.Dial = "https://"+n.IP+":6443", n.cluster.Dial
	config.Proxy = http.ProxyURL(nil)
	return config
}

// ReloadCredentials takes the administrator's kubeconfig, and the CAs for joining control-plane nodes, from cp1 again.
// Call it after a rotation. It is not safe for concurrent use.
func (c *Cluster) ReloadCredentials(tb testing.TB) {
	tb.Helper()
	first := c.Node("cp1")
	mustRunWithTimeout(tb, func(ctx context.Context) error {
		return errors.Join(first.loadSharedPKI(ctx, slices.Collect(maps.Keys(c.sharedPKI))...), c.connect(ctx, first))
	})
}

func (c *Cluster) connect(ctx context.Context, first *Node) error {
	admin, err := first.readFile(ctx, "/etc/kubernetes/admin.conf")
	if err != nil {
		return err
	}
	if err := os.WriteFile(c.Kubeconfig(), []byte(admin), 0o600); err != nil {
		return err
	}
	if c.config, err = clientcmd.RESTConfigFromKubeConfig([]byte(admin)); err != nil {
		return err
	}
	local, err := c.forward(Endpoint)
	if err != nil {
		return err
	}
	c.config.Host, c.config.ServerName, c.config.QPS = "https://"+local, "kubernetes", -1
	c.client, err = clientset.NewForConfig(c.config)
	return err
}

// WaitReady waits until the node's object is Ready, has the current boot ID, and has no not-ready or unreachable taint.
func (n *Node) WaitReady(tb testing.TB) {
	tb.Helper()
	mustRunWithTimeout(tb, n.waitUntilReady)
}

func (n *Node) waitUntilReady(ctx context.Context) error {
	bootID, err := n.readFile(ctx, "/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	return pollUntil(ctx, n.Name+" to be Ready", func(ctx context.Context) error {
		node, err := n.cluster.client.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		ready := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		})
		tainted := slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool {
			return t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeUnreachable
		})
		if thisBoot := node.Status.NodeInfo.BootID+"\n" == bootID; !ready || !thisBoot || tainted {
			return fmt.Errorf("ready: %t, on this boot: %t, taints: %v", ready, thisBoot, node.Spec.Taints)
		}
		return nil
	})
}

// WaitSystemPods waits until the mirror pods and add-ons of all running nodes
// exist and are Ready. Because of the probe period, that is a few seconds after they start to serve.
func (c *Cluster) WaitSystemPods(tb testing.TB) {
	tb.Helper()
	WaitUntil(tb, "the pods of kube-system", func(ctx context.Context) error {
		pods, err := c.client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		seen := map[string]bool{}
		for _, pod := range pods.Items {
			if node := c.Node(pod.Spec.NodeName); node != nil && !node.IsOn() {
				continue
			}
			if !slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
				return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
			}) {
				return fmt.Errorf("%s is not Ready: %+v", pod.Name, pod.Status.ContainerStatuses)
			}
			seen[pod.Name], seen[pod.Labels["k8s-app"]] = true, true
		}
		for _, name := range c.listExpectedSystemPods() {
			if !seen[name] {
				return fmt.Errorf("there is no pod %s", name)
			}
		}
		return nil
	})
}

func (c *Cluster) listExpectedSystemPods() (names []string) {
	if c.opts.Addons {
		names = []string{"kube-proxy", "kube-dns"}
	}
	for _, n := range c.ControlPlanes() {
		// A node that is off, or has not joined, has none to wait for.
		manifests, _ := n.Host().ReadDir(context.Background(), "/etc/kubernetes/manifests")
		for _, component := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
			for _, file := range manifests {
				if file.Name == component+".yaml" {
					names = append(names, component+"-"+n.Name)
				}
			}
		}
	}
	return names
}
