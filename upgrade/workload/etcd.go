package workload

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	etcdPodSelector      = "tier=control-plane,component=etcd"
	clientURLsAnnotation = "kubeadm.kubernetes.io/etcd.advertise-client-urls"
)

// etcdPod is a member's static pod, with one of the client URLs that the member advertises.
type etcdPod struct {
	name, nodeName string
	clientURL      *url.URL
	isReady        bool
}

// discoverEtcd sets c.Etcd from the cluster's etcd pods.
func (c *Cluster) discoverEtcd(ctx context.Context, config Config) error {
	listCtx, cancel := context.WithTimeout(ctx, config.Timeout)
	defer cancel()
	pods, err := c.listEtcdPods(listCtx)
	if err != nil && listCtx.Err() != nil && ctx.Err() == nil {
		err = fmt.Errorf("no response within %s", config.Timeout)
	}
	if err != nil {
		return upgrade.Errorf(upgrade.Transient, ReasonUnreachable, "list etcd pods: %w", kubeutil.RemoveLocalPort(err)).Unapplied().
			WithHint("check the cluster's load balancer, its apiservers and the kubeconfig")
	}
	if len(pods) == 0 {
		return upgrade.Errorf(upgrade.Blocked, ReasonNoEtcdPods, "kube-system has no kubeadm etcd pod").Unapplied().
			WithHint("if etcd does not run in kubeadm's static pods, use etcdutil.New")
	}
	// etcdutil discovers all members from any endpoint, but waits for every configured one. So omit those that may be down.
	preferred := slices.DeleteFunc(slices.Clone(pods), func(pod etcdPod) bool { return !pod.isReady || pod.nodeName == config.Leaving })
	if len(preferred) > 0 {
		pods = preferred
	}
	etcdConfig := etcdutil.Config{TLS: config.EtcdTLS, Dial: c.dialEtcd, Timeout: config.Timeout}
	for _, pod := range pods {
		etcdConfig.Endpoints = append(etcdConfig.Endpoints, pod.clientURL.String())
	}
	c.Etcd, err = etcdutil.New(etcdConfig)
	return err
}

// listEtcdPods returns and caches the etcd pods. The newest is first, because a new machine can reuse a dead one's address.
func (c *Cluster) listEtcdPods(ctx context.Context) ([]etcdPod, error) {
	list, err := c.Client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: etcdPodSelector})
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(list.Items, func(a, b corev1.Pod) int { return b.CreationTimestamp.Compare(a.CreationTimestamp.Time) })
	var pods []etcdPod
	for _, pod := range list.Items {
		for text := range strings.SplitSeq(pod.Annotations[clientURLsAnnotation], ",") {
			if clientURL, err := url.Parse(text); err == nil && clientURL.Port() != "" && kubeutil.IsMirrorPod(&pod) {
				pods = append(pods, etcdPod{
					name: pod.Name, nodeName: pod.Spec.NodeName, clientURL: clientURL, isReady: kubeutil.IsPodReady(&pod),
				})
			}
		}
	}
	c.etcdPods.Store(&pods)
	return pods, nil
}

// findPodAt returns the first pod whose client URL has address, or the zero etcdPod.
func findPodAt(pods []etcdPod, address string) etcdPod {
	if i := slices.IndexFunc(pods, func(pod etcdPod) bool { return pod.clientURL.Host == address }); i >= 0 {
		return pods[i]
	}
	return etcdPod{}
}

// dialEtcd opens a port-forward to the etcd pod at address. It refreshes
// the cache unless that has a Ready pod there, and clears the cache after a failure.
func (c *Cluster) dialEtcd(ctx context.Context, _, address string) (net.Conn, error) {
	pod := findPodAt(*c.etcdPods.Load(), address)
	if !pod.isReady {
		pods, err := c.listEtcdPods(ctx)
		if err != nil {
			return nil, err
		}
		if pod = findPodAt(pods, address); pod.name == "" {
			return nil, fmt.Errorf("no etcd pod has the address %s", address)
		}
	}
	conn, err := c.dialPod(ctx, pod.name, pod.clientURL.Port())
	if err != nil {
		c.etcdPods.Store(new([]etcdPod))
		return nil, fmt.Errorf("port-forward to %s: %w", pod.name, err)
	}
	return conn, nil
}
