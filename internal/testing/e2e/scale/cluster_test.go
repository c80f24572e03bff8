// Package scale runs kubeadm.Cluster on thousands of workers. The apiserver and etcd are real, and the machines and
// their kubelets are simulated. The control plane already runs the target, and its steps are tested in ../rollout.
package scale

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

const apiServerManifest = `apiVersion: v1
kind: Pod
metadata:
  name: kube-apiserver
  namespace: kube-system
  labels: {component: kube-apiserver, tier: control-plane}
  annotations: {kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint: %q}
spec:
  containers:
    - {name: kube-apiserver, image: "registry.k8s.io/kube-apiserver:%s", command: [kube-apiserver, "--etcd-servers=%s"]}
`

// Rate limits of the client under test.
const defaultQPS, unlimitedQPS = 0, -1

type cluster struct {
	kubeadm.Cluster
	// admin is the kubelets' client. Its traffic is not counted.
	admin          kubernetes.Interface
	heartbeatCount atomic.Int64
	// The counters are those of Cluster.Client, which the journal uses too.
	requestCount, nodeListCount, writtenBytes, readBytes atomic.Int64
}

// startCluster registers the workers, each with the old kubelet and one pod.
func startCluster(tb testing.TB, workerCount int, qps float32) *cluster {
	// A control-plane machine verifies its apiserver against the names in kubeadm's certificate.
	certificate, key, err := certutil.GenerateSelfSignedCertKey("kubernetes", nil, []string{"kubernetes.default.svc"})
	testutil.NoError(tb, err)
	pemPath := filepath.Join(tb.TempDir(), "apiserver.pem")
	testutil.NoError(tb, os.WriteFile(pemPath, slices.Concat(certificate, key), 0o600))
	server := lab.StartAPIServer(tb, lab.APIServerOptions{Args: []string{"--tls-sni-cert-key=" + pemPath + "," + pemPath}})
	c := &cluster{admin: server.Client()}
	config := server.RESTConfig()
	config.QPS = qps
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return countingTransport{next, c} })
	target, err := skew.ParseKubernetes(lab.New)
	testutil.NoError(tb, err)
	c.Cluster = kubeadm.Cluster{
		Client: kubernetes.NewForConfigOrDie(config), Options: kubeadm.Options{To: target, StateDir: "/var/lib/quorate"},
		ControlPlanes: []kubeadm.Machine{{Name: "cp1", Host: newControlPlane(tb, server, certificate)}},
		InstallKubelet: func(ctx context.Context, m kubeadm.Machine) error {
			return c.postStatus(ctx, m.Name, lab.New, corev1.ConditionTrue)
		},
	}
	var registrations errgroup.Group
	registrations.SetLimit(8)
	registrations.Go(func() error {
		return c.registerNode(tb.Context(), "cp1", lab.New, map[string]string{kubeutil.ControlPlaneLabel: ""})
	})
	listeners := startServers(tb, "")
	for i := range workerCount {
		name := fmt.Sprintf("worker-%04d", i)
		c.Workers = append(c.Workers, kubeadm.Machine{Name: name, Host: newMachine(name, listeners)})
		registrations.Go(func() error { return c.registerNode(tb.Context(), name, lab.Old, nil) })
		registrations.Go(func() error {
			pod := nodetest.NewPod(name, name, "ReplicaSet")
			pod.Spec.TerminationGracePeriodSeconds = new(int64)
			_, err := c.admin.CoreV1().Pods(pod.Namespace).Create(tb.Context(), pod, metav1.CreateOptions{})
			return err
		})
	}
	testutil.NoError(tb, registrations.Wait())
	return c
}

func newControlPlane(tb testing.TB, server *lab.APIServer, ca []byte) *machine {
	m, address := newMachine("cp1", startServers(tb, "kube-apiserver-cp1")), strings.TrimPrefix(server.URL, "https://")
	config, err := clientcmd.LoadFromFile(server.Kubeconfig)
	testutil.NoError(tb, err)
	config.Clusters["lab"].CertificateAuthorityData = ca
	kubeconfig, err := clientcmd.Write(*config)
	testutil.NoError(tb, err)
	m.dialable = []string{address, strings.TrimPrefix(server.EtcdServers[0], "http://")}
	m.files["etc/kubernetes/admin.conf"] = &fstest.MapFile{Data: kubeconfig}
	m.files["etc/kubernetes/manifests/kube-apiserver.yaml"] = &fstest.MapFile{
		Data: fmt.Appendf(nil, apiServerManifest, address, lab.New, server.EtcdServers[0]),
	}
	return m
}

func (c *cluster) registerNode(ctx context.Context, name, version string, labels map[string]string) error {
	node := nodetest.NewNode(name, corev1.ConditionTrue)
	node.Labels, node.Status.NodeInfo.KubeletVersion, node.Status.NodeInfo.BootID = labels, version, "boot-"+name
	_, err := c.admin.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{})
	return err
}

// postStatus sends a kubelet's status update, with a new heartbeat.
func (c *cluster) postStatus(ctx context.Context, name, version string, ready corev1.ConditionStatus) error {
	heartbeat := nodetest.Epoch().Add(time.Duration(c.heartbeatCount.Add(1)) * time.Second)
	status := fmt.Appendf(nil, `{"status":{"nodeInfo":{"kubeletVersion":%q},`+
		`"conditions":[{"type":"Ready","status":%q,"lastHeartbeatTime":%q}]}}`,
		version, ready, heartbeat.Format(time.RFC3339))
	_, err := c.admin.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, status, metav1.PatchOptions{}, "status")
	return err
}

// controlPlaneStep matches the names of the steps that need a real control-plane machine.
var controlPlaneStep = regexp.MustCompile(`^(cp1: (render|pull)|etcd patch |control plane |snapshot )`)

// newPipeline returns the rollout, with its journal in the cluster.
func (c *cluster) newPipeline(tb testing.TB) upgrade.Pipeline {
	owner, err := c.admin.CoreV1().Namespaces().Get(tb.Context(), "default", metav1.GetOptions{})
	testutil.NoError(tb, err)
	return upgrade.Pipeline{
		Name:  "rollout",
		Steps: slices.DeleteFunc(c.Steps(), func(step upgrade.Step) bool { return controlPlaneStep.MatchString(step.Name()) }),
		Journal: kubejournal.ConfigMap{
			Client: c.Client, Namespace: "default", Name: "journal",
			Owner: *metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("Namespace")),
		},
	}
}

// checkNodes verifies that each worker was drained, upgraded and uncordoned.
func (c *cluster) checkNodes(tb testing.TB) {
	tb.Helper()
	_, err := kubeutil.ForEachNode(tb.Context(), c.admin, func(node *corev1.Node) {
		if version := node.Status.NodeInfo.KubeletVersion; version != lab.New || node.Spec.Unschedulable || len(node.Annotations) > 0 {
			tb.Fatalf("node %s: kubelet %s, unschedulable %t, annotations %v", node.Name, version, node.Spec.Unschedulable,
				node.Annotations)
		}
	})
	testutil.NoError(tb, err)
	pods, err := c.admin.CoreV1().Pods("").List(tb.Context(), metav1.ListOptions{Limit: 1})
	if err != nil || len(pods.Items) > 0 {
		tb.Fatalf("expected no pods, got %v, %v", pods, err)
	}
}

// checkUpgraded also verifies that kubeadm ran once on each worker.
func (c *cluster) checkUpgraded(tb testing.TB) {
	tb.Helper()
	c.checkNodes(tb)
	for _, worker := range c.Workers {
		if count := worker.Host.(*machine).upgradeCount; count != 1 {
			tb.Fatalf("kubeadm upgrade node ran %d times on %s, expected 1", count, worker.Name)
		}
	}
}

type countingTransport struct {
	next    http.RoundTripper
	cluster *cluster
}

func (t countingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	t.cluster.requestCount.Add(1)
	if request.URL.Path == "/api/v1/nodes" && !request.URL.Query().Has("watch") {
		t.cluster.nodeListCount.Add(1)
	}
	t.cluster.writtenBytes.Add(max(request.ContentLength, 0))
	// A new kubelet posts a heartbeat whenever the rollout polls for one, so that the counts do not depend on timing.
	if directory, node := path.Split(request.URL.Path); strings.HasSuffix(directory, "/kube-node-lease/leases/") {
		if err := t.cluster.postStatus(request.Context(), node, lab.New, corev1.ConditionTrue); err != nil {
			return nil, err
		}
	}
	response, err := t.next.RoundTrip(request)
	if err == nil {
		response.Body = countingBody{response.Body, &t.cluster.readBytes}
	}
	return response, err
}

type countingBody struct {
	io.ReadCloser
	count *atomic.Int64
}

func (b countingBody) Read(buffer []byte) (int, error) {
	n, err := b.ReadCloser.Read(buffer)
	b.count.Add(int64(n))
	return n, err
}
