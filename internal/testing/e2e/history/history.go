// Package history applies the manual changes that a production cluster accumulates to a lab cluster: extra flags and
// volumes in the manifests, encrypted Secrets, an etcd restored into another directory, and tuned kubelets and add-ons.
package history

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// RestoredDataDirectory is each etcd member's data directory after [Apply].
	RestoredDataDirectory = "/var/lib/etcd-restored"
	// ProxyPassword is in an environment variable of the apiserver, and must appear in no output.
	ProxyPassword = "pr0xy-s3cret"

	auditLog         = "/var/log/audit/apiserver.log"
	auditPolicy      = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, namespaces: [default]}]\n"
	kubeletSetting   = "containerLogMaxFiles: 9\n"
	encryptionConfig = `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers: [{secretbox: {keys: [{name: lab, secret: MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=}]}}, {identity: {}}]
`
)

// Edits are the names of the edits that [Apply] makes on each control-plane node.
var Edits = []string{
	"kube-apiserver:--audit-log-path", "kube-apiserver:--audit-policy-file", "kube-apiserver:--encryption-provider-config",
	"kube-apiserver:--tls-min-version", "kube-apiserver:volume/audit", "kube-apiserver:volume/policies", "kube-apiserver:env/GOGC",
	"kube-apiserver:resources", "etcd:--quota-backend-bytes", "etcd:volume/etcd-data", "kubelet:containerLogMaxFiles",
	"coredns:resources", "coredns:--quiet", "coredns:workload/minReadySeconds", "coredns:workload/label/team",
	"kube-proxy:--v", "kube-proxy:configMap/kubeconfig.conf", "kube-proxy:serviceAccount/imagePullSecrets",
}

var apiServerFlags = []string{
	"--audit-log-path=" + auditLog, "--audit-policy-file=/etc/policies/audit.yaml",
	"--encryption-provider-config=/etc/policies/encryption.yaml", "--tls-min-version=VersionTLS13",
}

const quotaFlag = "--quota-backend-bytes=8589934592"

func editAPIServer(pod *corev1.Pod) {
	container := &pod.Spec.Containers[0]
	container.Command = append(container.Command, apiServerFlags...)
	container.Resources.Requests[corev1.ResourceMemory] = resource.MustParse("200Mi")
	container.Env = append(container.Env,
		corev1.EnvVar{Name: "GOGC", Value: "150"},
		corev1.EnvVar{Name: "FTP_PROXY", Value: "user:" + ProxyPassword + "@proxy.test"})
	for _, mount := range []corev1.VolumeMount{
		{Name: "audit", MountPath: "/var/log/audit"}, {Name: "policies", MountPath: "/etc/policies", ReadOnly: true},
	} {
		container.VolumeMounts = append(container.VolumeMounts, mount)
		source := &corev1.HostPathVolumeSource{Path: mount.MountPath, Type: new(corev1.HostPathDirectoryOrCreate)}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: mount.Name, VolumeSource: corev1.VolumeSource{HostPath: source}})
	}
}

// editEtcd changes only the volume, as Kubernetes' guide to restoring etcd does.
func editEtcd(pod *corev1.Pod) {
	pod.Spec.Containers[0].Command = append(pod.Spec.Containers[0].Command, quotaFlag)
	index := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == "etcd-data" })
	pod.Spec.Volumes[index].HostPath.Path = RestoredDataDirectory
}

// Apply restores etcd from a snapshot and makes the edits. It then writes a ConfigMap and a Secret,
// which only the restored directory holds. The cluster must have its add-ons, and etcd 3.6.
func Apply(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	c.WaitSystemPods(tb)
	restoreEtcd(tb, c)
	editNodes(tb, c)
	waitForAPI(tb, c)
	editAddons(tb, c)
	c.Kubectl(tb, "create", "configmap", "after-restore", "--from-literal=key=value")
	c.Kubectl(tb, "create", "secret", "generic", "encrypted", "--from-literal=key=value")
	c.WaitSystemPods(tb)
	Verify(tb, c)
}

// restoreEtcd restores a snapshot into RestoredDataDirectory on each control-plane node.
func restoreEtcd(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	snapshot := tb.TempDir() + "/snapshot.db" // The nodes share the temporary directory.
	config, err := etcdutil.KubeadmConfig(tb.Context(), c.Node("cp1").Host(), "")
	testutil.NoError(tb, err)
	cluster, err := etcdutil.New(config)
	testutil.NoError(tb, err)
	testutil.NoError(tb, upgrade.Run(tb.Context(), etcdutil.Snapshot{Cluster: cluster, Path: snapshot}))

	var members []string
	for _, n := range c.ControlPlanes() {
		members = append(members, n.Name+"=https://"+n.IP+":2380")
	}
	for _, n := range c.ControlPlanes() {
		n.Run(tb, testbin.Etcdutl(testbin.Etcd36).Path(tb), "snapshot", "restore", snapshot, "--data-dir", RestoredDataDirectory,
			"--name", n.Name, "--initial-advertise-peer-urls", "https://"+n.IP+":2380", "--initial-cluster", strings.Join(members, ","),
			"--initial-cluster-token=restored", "--bump-revision=1000", "--mark-compacted")
	}
}

// editNodes edits the manifests and the kubelet configurations, and restarts etcd on the restored data.
func editNodes(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	for _, n := range c.ControlPlanes() {
		n.WriteFile(tb, "/etc/policies/encryption.yaml", encryptionConfig)
		n.WriteFile(tb, "/etc/policies/audit.yaml", auditPolicy)
	}
	var group errgroup.Group
	for _, n := range c.ControlPlanes() {
		group.Go(func() error {
			return upgrade.Run(tb.Context(), manifests.Swap{
				Node: manifests.Node{Host: n.Host()}, BackupDir: "/var/lib/history",
				Pods: []manifests.Replacement{
					{Name: "kube-apiserver", New: newEdit(editAPIServer)}, {Name: "etcd", New: newEdit(editEtcd)},
				},
			})
		})
	}
	testutil.NoError(tb, group.Wait())
	for _, n := range c.Nodes() {
		n.WriteFile(tb, "/var/lib/kubelet/config.yaml", n.ReadFile(tb, "/var/lib/kubelet/config.yaml")+kubeletSetting)
	}
}

func editAddons(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	c.Kubectl(tb, "-n=kube-system", "patch", "deployment/coredns", "--type=json", "-p", `[
		{"op": "remove", "path": "/spec/template/spec/containers/0/resources/limits"},
		{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "-quiet"},
		{"op": "add", "path": "/metadata/labels/team", "value": "network"},
		{"op": "add", "path": "/spec/minReadySeconds", "value": 1}]`)
	c.Kubectl(tb, "-n=kube-system", "patch", "daemonset/kube-proxy", "--type=json", "-p",
		`[{"op": "add", "path": "/spec/template/spec/containers/0/command/-", "value": "--v=1"}]`)
	c.Kubectl(tb, "-n=kube-system", "patch", "serviceaccount/kube-proxy", "-p", `{"imagePullSecrets": [{"name": "mirror"}]}`)
	kubeconfig := c.Kubectl(tb, "-n=kube-system", "get", "configmap/kube-proxy", `-o=jsonpath={.data.kubeconfig\.conf}`)
	c.Kubectl(tb, "-n=kube-system", "patch", "configmap/kube-proxy", "-p",
		fmt.Sprintf(`{"data": {"kubeconfig.conf": %q}}`, kubeconfig+"\n# edited\n"))
}

func newEdit(change func(*corev1.Pod)) func(manifests.Manifest) (manifests.Manifest, error) {
	return func(m manifests.Manifest) (manifests.Manifest, error) { return m.Edit(change) }
}

// Verify fails the test unless every change of [Apply] is still in effect.
func Verify(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	waitForAPI(tb, c)
	for object, expected := range map[string]string{"configmap/after-restore": "value", "secret/encrypted": "dmFsdWU="} {
		expectContains(tb, object, c.Kubectl(tb, "get", object, "-o=jsonpath={.data.key}"), expected)
	}
	marker := fmt.Sprint("audited-", len(c.Node("cp1").ReadFile(tb, auditLog)))
	for _, n := range c.ControlPlanes() {
		expectContains(tb, n.Name+": the apiserver's arguments", n.Run(tb, "pgrep", "-af", "^kube-apiserver"), apiServerFlags...)
		expectContains(tb, n.Name+": etcd's arguments", n.Run(tb, "pgrep", "-af", "^etcd"), quotaFlag)
		expectContains(tb, n.Name+": etcd.yaml", n.ReadFile(tb, "/etc/kubernetes/manifests/etcd.yaml"), "path: "+RestoredDataDirectory)
		expectContains(tb, n.Name+": kube-apiserver.yaml", n.ReadFile(tb, "/etc/kubernetes/manifests/kube-apiserver.yaml"),
			"GOGC", ProxyPassword, "200Mi")
		n.Run(tb, "kubectl", "--server=https://"+n.IP+":6443", "get", "configmap", marker, "--ignore-not-found")
		lab.WaitUntil(tb, "the audit event on "+n.Name, func(context.Context) error {
			if !strings.Contains(n.ReadFile(tb, auditLog), marker) {
				return fmt.Errorf("%s has no event for %s", auditLog, marker)
			}
			return nil
		})
	}
	for _, n := range c.Nodes() {
		expectContains(tb, n.Name+": config.yaml", n.ReadFile(tb, "/var/lib/kubelet/config.yaml"), kubeletSetting)
	}
	const fields = "-o=jsonpath={.metadata.labels.team} {.spec.minReadySeconds} {..containers[0].resources} " +
		"{..containers[0].args}{..containers[0].command}"
	expectContains(tb, "CoreDNS", c.Kubectl(tb, "-n=kube-system", "get", "deployment/coredns", fields),
		`network 1 {"requests"`, `"-quiet"]`)
	expectContains(tb, "kube-proxy", c.Kubectl(tb, "-n=kube-system", "get", "daemonset/kube-proxy", fields), `"--v=1"]`)
	expectContains(tb, "kube-proxy's objects", c.Kubectl(tb, "-n=kube-system", "get", "serviceaccount,configmap", "kube-proxy", "-o=yaml"),
		"name: mirror", "# edited")
	expectContains(tb, "the stored Secret", readKey(tb, c.Node("cp1"), "/registry/secrets/default/encrypted"),
		"k8s:enc:secretbox:v1:lab")
}

func readKey(tb testing.TB, n *lab.Node, key string) string {
	tb.Helper()
	const pki = "/etc/kubernetes/pki/etcd/"
	return n.Run(tb, testbin.Etcdctl(testbin.Etcd36).Path(tb), "--cacert="+pki+"ca.crt", "--cert="+pki+"healthcheck-client.crt",
		"--key="+pki+"healthcheck-client.key", "--endpoints=https://127.0.0.1:2379", "get", key)
}

func waitForAPI(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	lab.WaitUntil(tb, "the load balancer", func(ctx context.Context) error {
		_, err := c.Client().CoreV1().Namespaces().Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

func expectContains(tb testing.TB, subject, text string, expected ...string) {
	tb.Helper()
	for _, part := range expected {
		if !strings.Contains(text, part) {
			tb.Errorf("%s does not contain %q", subject, part)
		}
	}
}
