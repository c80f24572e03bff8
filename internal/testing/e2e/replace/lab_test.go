// Package replace tests the replacement of control-plane machines on the lab.
package replace

import (
	"context"
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// startCluster boots a cluster with short heartbeat and probe intervals, and a Deployment.
func startCluster(t *testing.T, memberCount int) *lab.Cluster {
	patches := map[string]string{}
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		const startupProbe = "{initialDelaySeconds: 0, periodSeconds: 1, failureThreshold: 300}"
		patches[name+".yaml"] = fmt.Sprintf("spec: {containers: [{name: %s, startupProbe: %s}]}", name, startupProbe)
	}
	c := lab.Start(t, lab.Options{
		ControlPlanes: memberCount, Version: lab.New, Patches: patches,
		KubeletConfiguration: "nodeLeaseDurationSeconds: 12",
		ClusterConfiguration: `
encryptionAlgorithm: ECDSA-P256
controllerManager:
  extraArgs:
    - {name: node-monitor-grace-period, value: 20s}
    - {name: node-monitor-period, value: 1s}
`,
	})
	c.Kubectl(t, "create", "deployment", "web", "--image", lab.PauseImage, "--replicas", fmt.Sprint(2*memberCount))
	c.Kubectl(t, "rollout", "status", "deployment/web", "--timeout=4m")
	return c
}

// connectEtcd returns a direct etcd client whose initial endpoints are nodes.
func connectEtcd(t *testing.T, c *lab.Cluster, nodes ...*lab.Node) *etcdutil.Cluster {
	config, err := etcdutil.KubeadmConfig(t.Context(), nodes[0].Host(), "")
	testutil.NoError(t, err)
	config.Endpoints, config.Dial = nil, c.Dial
	for _, n := range nodes {
		config.Endpoints = append(config.Endpoints, n.IP)
	}
	etcd, err := etcdutil.New(config)
	testutil.NoError(t, err)
	return etcd
}

// expectMachines checks, without waiting for any garbage collector,
// that exactly the expected machines have a member and a Node, and that no other has a pod.
func expectMachines(t *testing.T, c *lab.Cluster, expected ...string) {
	t.Helper()
	nodes, err := c.Client().CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	var names, members []string
	known := map[string]bool{"": true}
	for _, node := range nodes.Items {
		names, known[node.Name] = append(names, node.Name), true
	}
	testutil.ExpectEqual(t, "nodes", expected, names)
	pods, err := c.Client().CoreV1().Pods("").List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	for _, pod := range pods.Items {
		if !known[pod.Spec.NodeName] {
			t.Errorf("pod %s remains on %s", pod.Name, pod.Spec.NodeName)
		}
	}
	var health etcdutil.Health
	etcd := connectEtcd(t, c, c.Node(expected[0]))
	lab.WaitUntil(t, "a healthy etcd", func(ctx context.Context) (err error) {
		if health, err = etcdutil.ObserveHealth(ctx, etcd, etcdutil.HealthOptions{}); err != nil {
			return err
		}
		return health.Findings().Err()
	})
	for _, m := range health.Members {
		members = append(members, m.Name)
	}
	testutil.ExpectEqual(t, "members", expected, members)
	testutil.ExpectEqual(t, "lock", nil, health.Lock)
}

// startKubeadmJoin runs "kubeadm join" on n in a concurrent subtest. The caller must call wait.
func startKubeadmJoin(t *testing.T, n *lab.Node) (wait func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		t.Run("kubeadm join of "+n.Name, func(t *testing.T) { n.Join(t) })
	}()
	return func() { <-done }
}

// replacementTimeout bounds a replacement.
const replacementTimeout = 8 * time.Minute
