package inplace

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const ecdsaKeysConfig = "encryptionAlgorithm: ECDSA-P256"

// The members run kubeadm's own etcd patch version, which is too old for an upgrade to the next minor version.
func TestExtension_UpgradesCluster_Long(t *testing.T) {
	m := startManagementCluster(t)
	c := lab.Start(t, lab.Options{ControlPlanes: 3, Workers: 1, EtcdVersion: testbin.Etcd36Early, ClusterConfiguration: ecdsaKeysConfig})
	c.WaitSystemPods(t)
	args := m.prepareWorkloadCluster(t, c)
	first, second := m.startReplica(t, args...), m.startReplica(t, args...)
	testutil.ExpectEqual(t, "nodes to patch", []string{"cp1", "cp2", "cp3"}, listEtcdPatchNodes(t, c))
	verifyWrites := startWriter(t, c)

	request := m.startUpdate(t, "cp1", true)
	pollUpdate(t, request, containsText("pod quorate-cp2 is Running"), first, second)
	survivor := killActiveReplica(t, first, second)
	waitForKill := killContainerDuringOutage(t, c, c.Node("cp2"))
	expectCompletion(t, pollUpdate(t, request, nil, survivor))
	waitForKill()
	testutil.ExpectEqual(t, "nodes to patch", nil, listEtcdPatchNodes(t, c))
	expectControlPlane(t, c, []string{lab.New, lab.Old, lab.Old}, []string{testbin.Etcd37, testbin.Etcd36, testbin.Etcd36})

	for _, n := range c.Nodes()[1:] {
		expectCompletion(t, pollUpdate(t, m.startUpdate(t, n.Name, n.Name != "w1"), nil, survivor))
	}
	for _, n := range c.Nodes() {
		expectUpgradedNode(t, c, n)
	}
	expectControlPlane(t, c, []string{lab.New, lab.New, lab.New}, []string{testbin.Etcd37, testbin.Etcd37, testbin.Etcd37})
	verifyWrites()
}

// The only control-plane node is the hardest case for a pod: the whole API is down while it replaces the apiserver.
func TestExtension_UpgradesClusterWithHistory_Long(t *testing.T) {
	m := startManagementCluster(t)
	c := lab.Start(t, lab.Options{Workers: 1, Addons: true, ClusterConfiguration: ecdsaKeysConfig, Patches: map[string]string{
		"kube-scheduler+json.yaml": "[{op: add, path: /spec/containers/0/command/-, value: --v=1}]",
	}})
	controlPlane, worker := c.Node("cp1"), c.Node("w1")
	history.Apply(t, c)
	c.Kubectl(t, "create", "deployment", "web", "--image", lab.PauseImage)
	args := append(m.prepareWorkloadCluster(t, c), "--patches-dir="+lab.PatchesDir)
	kubelet := kubeadm.Kubelet{
		Node:    kubeadm.Node{Name: worker.Name, Host: worker.Host(), Options: newOptions(t)},
		Install: kubeadm.ShellOnNode(lab.SwitchKubeletScript(t, lab.New)),
	}
	expectRejection(t, kubelet, skew.ReasonComponentTooNew)
	wrongRole := kubelet
	wrongRole.IsControlPlane = true
	expectRejection(t, wrongRole, upgrade.ReasonBadInput)

	strict, request := m.startReplica(t, args...), m.startUpdate(t, controlPlane.Name, true)
	response := pollUpdate(t, request, nil, strict)
	expectFailure(t, response, "kube-apiserver:--audit-log-path")
	if strings.Contains(response.Message, "kube-scheduler") {
		t.Errorf("the scheduler's patch is reported as an edit: %s", response.Message)
	}
	strict.kill()
	m.deleteJournal(t, response)

	r := m.startReplica(t, append(args, "--keep-edits")...)
	pollUpdate(t, request, containsText("is Running"), r)
	waitForKill := killContainerDuringOutage(t, c, controlPlane)
	expectCompletion(t, pollUpdate(t, request, nil, r))
	waitForKill()
	expectUpgradedNode(t, c, controlPlane)
	expectControlPlane(t, c, []string{lab.New}, []string{testbin.Etcd37})

	expectRejection(t, kubelet, upgrade.ReasonBadInput) // The worker is not cordoned.
	expectEviction(t, c, func() { expectCompletion(t, pollUpdate(t, m.startUpdate(t, worker.Name, false), nil, r)) })
	expectUpgradedNode(t, c, worker)
	history.Verify(t, c)
	if image := c.Kubectl(t, "-n=kube-system", "get", "ds/kube-proxy", "-o=jsonpath={..image}"); !strings.Contains(image, lab.Old) {
		t.Errorf("kube-proxy has image %s, expected that it is left to Cluster API", image)
	}
	if logs := r.readLog() + strict.readLog() + readPodLogs(controlPlane); strings.Contains(logs, history.ProxyPassword) {
		t.Error("a log contains the proxy's password")
	}

	// With a Client the recipe drains the node itself.
	kubelet.Client = c.Client()
	for _, n := range []*lab.Node{worker, controlPlane} {
		n.SwitchKubelet(t, lab.Old)
		c.Kubectl(t, "wait", "node/"+n.Name, "--timeout=2m", "--for=jsonpath={.status.nodeInfo.kubeletVersion}="+lab.Old)
		kubelet.Node.Name, kubelet.Node.Host, kubelet.IsControlPlane = n.Name, n.Host(), n == controlPlane
		world := steptest.World{Steps: kubelet.Steps, Done: func(t *testing.T) { expectUpgradedNode(t, c, n) }}
		if n == worker {
			expectEviction(t, c, func() { steptest.Forward(t, world) })
		} else {
			steptest.Forward(t, world)
		}
	}
}

// The stages share one node, and each retries the update that the previous one has left failed.
func TestExtension_RecoversFromFaults_Long(t *testing.T) {
	m := startManagementCluster(t)
	c := lab.Start(t, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
	c.WaitSystemPods(t)
	n := c.Node("cp1")
	const patchDirectory, blockerFile = "/etc/patches", "/etc/block-kubelet"
	args := m.prepareWorkloadCluster(t, c)
	installKubelet := "--install-kubelet=test ! -e " + blockerFile + "; " + lab.SwitchKubeletScript(t, lab.New)
	r, request := m.startReplica(t, append(args, installKubelet, "--patches-dir="+patchDirectory)...), m.startUpdate(t, n.Name, true)

	// The new apiserver cannot listen on the kubelet's port, so the pod must roll it back without the API.
	n.WriteFile(t, patchDirectory+"/kube-apiserver+json.yaml", "[{op: add, path: /spec/containers/0/command/-, value: --secure-port=10250}]")
	response := pollUpdate(t, request, nil, r)
	expectFailure(t, response, "kube-apiserver")
	expectControlPlane(t, c, []string{lab.Old}, []string{testbin.Etcd37})
	n.Run(t, "rm", patchDirectory+"/kube-apiserver+json.yaml")
	m.deleteJournal(t, response)

	// The node loses power during the swap. Later, the kubelet's installation fails.
	n.WriteFile(t, blockerFile, "")
	pollUpdate(t, request, containsText("is Running"), r)
	testutil.NoError(t, waitForOutage(t.Context(), c, n))
	n.PowerOff(t)
	n.PowerOn(t)
	response = pollUpdate(t, request, nil, r)
	expectFailure(t, response, string(kubeadm.ReasonHookFailed))
	expectControlPlane(t, c, []string{lab.New}, []string{testbin.Etcd37})
	testutil.ExpectEqual(t, "cordon", "true", c.Kubectl(t, "get", "node", n.Name, "-o=jsonpath={.spec.unschedulable}"))
	n.Run(t, "rm", blockerFile)
	m.deleteJournal(t, response)

	expectCompletion(t, pollUpdate(t, request, nil, r))
	expectUpgradedNode(t, c, n)
}

// prepareWorkloadCluster puts the cluster in the state in which Cluster API updates its first Machine.
// It returns the extension's flags.
func (m *managementCluster) prepareWorkloadCluster(t *testing.T, c *lab.Cluster) []string {
	for _, n := range c.Nodes() {
		n.ImportImage(t, lab.Image{Names: []string{extensionImage}, Programs: []string{m.program}})
		t.Cleanup(func() {
			if t.Failed() || testing.Verbose() {
				t.Logf("pods on %s:\n%s", n.Name, readPodLogs(n))
			}
		})
	}
	m.registerWorkloadCluster(t, c.RESTConfig())
	// KubeadmControlPlane writes the target into kubeadm-config first.
	configMaps := c.Client().CoreV1().ConfigMaps("kube-system")
	config := testutil.Must(configMaps.Get(t.Context(), "kubeadm-config", metav1.GetOptions{}))
	config.Data["ClusterConfiguration"] = strings.ReplaceAll(config.Data["ClusterConfiguration"], lab.Old, lab.New)
	testutil.Must(configMaps.Update(t.Context(), config, metav1.UpdateOptions{}))

	// The scripts keep the logs of the pods, which are deleted after a success.
	const keepLog = "mkdir -p /var/log/history; ln --backup=numbered /var/log/pods/*quorate*/*/*.log /var/log/history || true; "
	return []string{
		"--kubeadm=/opt/kubeadm",
		fmt.Sprintf(`--install-kubeadm=%s test "$(echo $VERSION)" = %s && ln -sf '%s' /opt/kubeadm`,
			keepLog, lab.New, lab.Binary(t, lab.New, "kubeadm")),
		"--install-kubelet=" + keepLog + lab.SwitchKubeletScript(t, lab.New),
	}
}

func readPodLogs(n *lab.Node) string {
	output, _ := n.Command(context.Background(), "sh", "-c", "sort -u /var/log/history/* $(ls /var/log/pods/*quorate*/*/*)").Output()
	return string(output)
}

func newOptions(t *testing.T) kubeadm.Options {
	return kubeadm.Options{
		To: testutil.Must(skew.ParseKubernetes(lab.New)), Kubeadm: lab.Binary(t, lab.New, "kubeadm"),
		StateDir: "/var/lib/test", KeepEdits: true,
	}
}

func listEtcdPatchNodes(t *testing.T, c *lab.Cluster) []string {
	return testutil.Must(kubeadm.ListEtcdPatchNodes(t.Context(), c.Client(), newOptions(t)))
}

func connectToEtcd(t *testing.T, c *lab.Cluster) *etcdutil.Cluster {
	return testutil.Must(etcdutil.New(testutil.Must(etcdutil.KubeadmConfig(t.Context(), c.Node("cp1").Host(), ""))))
}

// expectControlPlane checks the versions that each node's apiserver and etcd member report, and that no lock remains.
func expectControlPlane(t *testing.T, c *lab.Cluster, apiServerVersions, etcdVersions []string) {
	t.Helper()
	health := testutil.Must(etcdutil.ObserveHealth(t.Context(), connectToEtcd(t, c), etcdutil.HealthOptions{}))
	testutil.ExpectEqual(t, "lock", nil, health.Lock)
	memberVersions := map[string]string{}
	for _, member := range health.Members {
		memberVersions[member.Name] = member.Version
	}
	for index, n := range c.ControlPlanes() {
		server := testutil.Must(kubernetes.NewForConfigOrDie(n.RESTConfig()).Discovery().ServerVersion())
		testutil.ExpectEqual(t, "apiserver of "+n.Name, apiServerVersions[index], server.GitVersion)
		testutil.ExpectEqual(t, "etcd of "+n.Name, etcdVersions[index], memberVersions[n.Name])
	}
}

// startWriter creates ConfigMaps through the load balancer. The result stops it, and checks the acknowledged writes.
func startWriter(t *testing.T, c *lab.Cluster) (verifyWrites func()) {
	configMaps := c.Client().CoreV1().ConfigMaps("default")
	ctx, cancel := context.WithCancel(t.Context())
	var acknowledged []string
	var writing sync.WaitGroup
	writing.Go(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			if created, err := configMaps.Create(ctx, &corev1.ConfigMap{GenerateName: "write-"}, metav1.CreateOptions{}); err == nil {
				acknowledged = append(acknowledged, "configmap/"+created.Name)
			}
		}, time.Second)
	})
	return func() {
		cancel()
		writing.Wait()
		stored := sets.New(strings.Fields(c.Kubectl(t, "get", "configmaps", "--output=name"))...)
		if lost := sets.New(acknowledged...).Difference(stored); len(lost) > 0 || len(acknowledged) == 0 {
			t.Errorf("of %d acknowledged writes, these are lost: %v", len(acknowledged), lost)
		}
	}
}

func expectRejection(t *testing.T, k kubeadm.Kubelet, reason upgrade.Reason) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	expectError(t, upgrade.Run(ctx, k.Steps()...), upgrade.Invalid, reason)
}

// expectEviction checks that upgradeWorker evicts the pod of the Deployment web.
func expectEviction(t *testing.T, c *lab.Cluster, upgradeWorker func()) {
	t.Helper()
	listPods := func() string { return c.Kubectl(t, "get", "pods", "--selector=app=web", "--output=name") }
	c.Kubectl(t, "rollout", "status", "deployment/web", "--timeout=2m")
	pod := listPods()
	if upgradeWorker(); strings.Contains(listPods(), pod) {
		t.Errorf("%s was not evicted", pod)
	}
}

func expectUpgradedNode(t *testing.T, c *lab.Cluster, n *lab.Node) {
	t.Helper()
	node := testutil.Must(c.Client().CoreV1().Nodes().Get(t.Context(), n.Name, metav1.GetOptions{}))
	testutil.ExpectEqual(t, "kubelet of "+n.Name, lab.New, node.Status.NodeInfo.KubeletVersion)
	testutil.ExpectEqual(t, "cordon of "+n.Name, false, node.Spec.Unschedulable)
	(&stubKubelet{client: c.Client(), nodeName: n.Name}).expectNoPod(t)
}

// waitForOutage returns nil when the node's apiserver refuses a connection.
func waitForOutage(ctx context.Context, c *lab.Cluster, n *lab.Node) error {
	return wait.PollUntilContextTimeout(ctx, 200*time.Millisecond, 5*time.Minute, true, func(ctx context.Context) (bool, error) {
		conn, err := c.Dial(ctx, "tcp", n.IP+":6443")
		if err == nil {
			return false, conn.Close()
		}
		return true, ctx.Err()
	})
}

// killContainerDuringOutage kills the container of the node's pod when the apiserver has stopped. The upgrade can then
// finish only if the kubelet restarts the container without the API. The result waits for the kill.
func killContainerDuringOutage(t *testing.T, c *lab.Cluster, n *lab.Node) (waitForKill func()) {
	pod := testutil.Must(c.Client().CoreV1().Pods("kube-system").Get(t.Context(), "quorate-"+n.Name, metav1.GetOptions{}))
	containerID := strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
	ctx, cancel := context.WithCancel(t.Context())
	var killing sync.WaitGroup
	var err error
	killing.Go(func() {
		if err = waitForOutage(ctx, c, n); err == nil {
			output, killErr := n.Command(ctx, "ctr", "--namespace", "k8s.io", "tasks", "kill", "--signal", "KILL", containerID).CombinedOutput()
			if killErr != nil {
				err = errors.Join(killErr, errors.New(string(output)))
			}
		}
	})
	return func() {
		cancel()
		if killing.Wait(); err != nil {
			t.Errorf("the container was not killed during the outage: %v", err)
		}
	}
}
