package diagnose

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

var (
	defaultOptions = diagnose.Options{}
	// shortTimeoutOptions is for clusters with unresponsive machines.
	shortTimeoutOptions = diagnose.Options{Timeout: 4 * time.Second}
)

// TestKubeadmCluster adds failures to one cluster until it loses quorum, so its stages must run in order.
func TestKubeadmCluster(t *testing.T) {
	t.Parallel()
	c := startFiveNodeCluster(t)
	for _, stage := range []struct {
		name string
		test func(*testing.T, *lab.Cluster)
	}{
		{"healthy cluster", testHealthyCluster},
		{"preflight", testPreflight},
		{"results agree with kubeadm", testAgreesWithKubeadm},
		{"mixed apiserver versions", testMixedVersions},
		{"stopped runtime and crash-looping pod", testCrashedProcesses},
		{"removed member and powered-off workers", testPoweredOffMachines},
		{"paused kubelet is the root cause", testPausedKubelet},
		{"broken image is the root cause", testBrokenImage},
		{"failed member is the root cause of lost quorum", testLostQuorum},
	} {
		if !t.Run(stage.name, func(t *testing.T) { stage.test(t, c) }) {
			break
		}
	}
}

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func testHealthyCluster(t *testing.T, c *lab.Cluster) {
	cluster := newClusterWithAllMachines(c)
	cluster.Config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			if r.Method != http.MethodGet {
				t.Errorf("expected only GET requests, got %s %s", r.Method, r.URL)
			}
			return next.RoundTrip(r)
		})
	})
	r := waitForReport(t, cluster, defaultOptions, "")
	expected := strings.NewReplacer("ETCD", testbin.Etcd36, "OLD", lab.Old).Replace(`etcd ETCD on cp1, cp2, cp3
kube-apiserver OLD on cp1, cp2, cp3
kube-controller-manager OLD on cp1, cp2, cp3
kube-scheduler OLD on cp1, cp2, cp3
kubelet OLD on cp1, cp2, cp3 and 2 more
kube-proxy OLD on cp1, cp2, cp3 and 2 more`)
	if diff := cmp.Diff(expected, r.Inventory.String()); diff != "" {
		t.Error(diff)
	}
	waitForReport(t, cluster, diagnose.Options{Upgrade: diagnose.Upgrade{To: mustParseVersion(lab.New)}}, "")

	run := newDoctorRunner(t, c.Node("cp2"))
	for _, args := range [][]string{nil, {"--to", lab.New}} {
		lab.WaitUntil(t, "doctor", func(ctx context.Context) error {
			r, err := run(ctx, args...)
			return errors.Join(err, matchFindings(r, ""), compareText(expected, r.Inventory.String()))
		})
	}

	// If only the load balancer is routable, the versions come from the mirror pods.
	remote := newCluster(c)
	remote.Config.Proxy = func(r *http.Request) (*url.URL, error) {
		if r.URL.Host != lab.Endpoint {
			return nil, errors.New("no route")
		}
		return nil, nil
	}
	lab.WaitUntil(t, "an inventory through the load balancer", func(ctx context.Context) error {
		observation, err := diagnose.Observe(ctx, remote, defaultOptions)
		return errors.Join(err, matchFindings(observation.Report(), ""),
			compareText(strings.Replace(expected, testbin.Etcd36, "3.6.8-0", 1), observation.Inventory().String()))
	})

	// If a machine's local etcd member is unreachable, the other members are queried.
	isolated := newCluster(c, "cp1")
	isolated.Machines[0].Host = hostWithoutLocalEtcd{isolated.Machines[0].Host}
	lab.WaitUntil(t, "the other members", func(ctx context.Context) error {
		observation, err := diagnose.Observe(ctx, isolated, defaultOptions)
		return errors.Join(err, compareText(expected, observation.Inventory().String()))
	})
}

type hostWithoutLocalEtcd struct{ host.Host }

func (h hostWithoutLocalEtcd) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if address == "127.0.0.1:2379" {
		return nil, errors.New("connection refused")
	}
	return h.Host.Dial(ctx, network, address)
}

func compareText(expected, actual string) error {
	if diff := cmp.Diff(expected, actual); diff != "" {
		return errors.New(diff)
	}
	return nil
}

func testPreflight(t *testing.T, c *lab.Cluster) {
	ctx, none := t.Context(), intstr.FromInt32(0)
	budgets := c.Client().PolicyV1().PodDisruptionBudgets(metav1.NamespaceSystem)
	testutil.Must(budgets.Create(ctx, &policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "dns"},
		Spec: policyv1.PodDisruptionBudgetSpec{MaxUnavailable: &none,
			Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"k8s-app": "kube-dns"}}},
	}, metav1.CreateOptions{}))
	defer c.Kubectl(t, "-n", metav1.NamespaceSystem, "delete", "pdb", "dns")
	u := diagnose.Upgrade{To: mustParseVersion(lab.New), Kubeadm: mustParseVersion(lab.New)}
	waitForReport(t, newClusterWithAllMachines(c), diagnose.Options{Upgrade: u}, "BudgetNeverAllows budget kube-system/dns")

	u.ControlPlaneOnly = true
	for _, cluster := range []diagnose.Cluster{newCluster(c, "cp1"), {Client: c.Client()}} {
		if err := upgrade.Run(ctx, diagnose.Preflight{Cluster: cluster, Upgrade: u}); err != nil {
			t.Errorf("with ControlPlaneOnly: %v", err)
		}
	}

	// Without the API, kubelet-config cannot be read. Only the cgroup v1 check may block the upgrade.
	observation := testutil.Must(diagnose.Observe(ctx, diagnose.Cluster{Machines: newCluster(c, "cp1").Machines},
		diagnose.Options{Upgrade: u}))
	for _, f := range observation.Findings() {
		if f.Severity.AtLeast(upgrade.Unknown) && !strings.Contains(f.Message, "failCgroupV1 could not be read") {
			t.Errorf("without the API: %v", f)
		}
	}

	const running = "registry.k8s.io/kube-scheduler:" + lab.Old
	defer c.Node("cp3").RemoveImage(t, running)()
	u.Artifacts = []diagnose.Artifact{{Machine: "cp1", Image: lab.NewEtcdImage}, {Machine: "cp2", Image: "lab.test/absent:1"}}
	waitForReport(t, newClusterWithAllMachines(c), diagnose.Options{Upgrade: u}, "ArtifactMissing lab.test/absent:1 on cp2",
		"ArtifactMissing "+running+" on cp3")
	err := upgrade.Run(ctx, diagnose.Preflight{Cluster: newClusterWithAllMachines(c), Upgrade: u})
	if !errors.Is(err, diagnose.ReasonArtifactMissing) || upgrade.ClassOf(err) != upgrade.Invalid {
		t.Errorf("with images missing: %v", err)
	}
}

func testMixedVersions(t *testing.T, c *lab.Cluster) {
	editManifest(t, c.Node("cp1"), "kube-apiserver", lab.Old, lab.New)
	editManifest(t, c.Node("cp3"), "kube-scheduler", "- --leader-elect=true",
		"- --leader-elect=true\n    - --no-such-flag") // testCrashedProcesses expects this.
	lab.WaitUntil(t, "two versions", func(ctx context.Context) error {
		observation, err := diagnose.Observe(ctx, newCluster(c), shortTimeoutOptions)
		return errors.Join(err, observation.Findings().Err(),
			compareText("kube-apiserver "+lab.Old+" on cp2, cp3\nkube-apiserver "+lab.New+" on cp1",
				observation.Inventory().Of("kube-apiserver").String()))
	})
	u := diagnose.Upgrade{To: mustParseVersion(lab.New), Kubeadm: mustParseVersion(lab.New), ControlPlaneOnly: true}
	if err := upgrade.Run(t.Context(), diagnose.Preflight{Cluster: newCluster(c, "cp2"), Upgrade: u}); err != nil {
		t.Errorf("the preflight rejects a partially upgraded cluster: %v", err)
	}
	compareWithKubeadm(t, c, kubeadmCase{kubeadm: lab.Old, to: lab.Old, extraRejection: "VersionDowngrade"})
}

func testCrashedProcesses(t *testing.T, c *lab.Cluster) {
	r := waitForReport(t, newClusterWithAllMachines(c), shortTimeoutOptions, "StaticPodExited kube-scheduler on cp3")
	if !strings.Contains(r.Findings[0].Message, "unknown flag: --no-such-flag") {
		t.Errorf("the message lacks the container's log: %v", r)
	}
	// A worker's runtime is a lower layer, but cannot cause a failure on another node.
	c.Node("w2").Stop(t, "containerd")
	waitForReport(t, newClusterWithAllMachines(c), shortTimeoutOptions, "RuntimeUnreachable container runtime on w2",
		"StaticPodExited kube-scheduler on cp3")
}

func testPoweredOffMachines(t *testing.T, c *lab.Cluster) {
	testutil.Must(c.Client().CoreV1().Pods("default").Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec:       corev1.PodSpec{NodeName: "w1", Containers: []corev1.Container{{Name: "web", Image: lab.PauseImage}}},
	}, metav1.CreateOptions{}))
	// With cp1 and cp2 excluded, the node controller sees a full disruption and stops evicting.
	c.Kubectl(t, "label", "nodes", "cp1", "cp2", "node.kubernetes.io/exclude-disruption=true")
	c.Node("cp3").Run(t, lab.Binary(t, lab.Old, "kubeadm"), "reset", "phase", "remove-etcd-member")
	for _, name := range []string{"cp3", "w1", "w2"} {
		c.Node(name).PowerOff(t)
	}
	waitForReport(t, newCluster(c, "cp1"), shortTimeoutOptions, "EtcdNodeWithoutMember node cp3",
		"from 1 APIServerDown kube-apiserver on cp3")

	lab.WaitUntil(t, "the removal of cp3", func(ctx context.Context) error {
		now := metav1.DeleteOptions{GracePeriodSeconds: new(int64)}
		if err := c.Client().CoreV1().Nodes().Delete(ctx, "cp3", now); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		return c.Client().CoreV1().Pods(metav1.NamespaceSystem).DeleteCollection(ctx, now,
			metav1.ListOptions{FieldSelector: "spec.nodeName=cp3"})
	})
	waitForReport(t, newCluster(c, "cp1"), shortTimeoutOptions, "NodeUnreachable node w1", "NodeUnreachable node w2",
		"from 1 EvictionPaused",
		"from 1 PodsStranded node w1: the status of these pods is stale: default/web")
}

// waitForDoctorReport runs doctor on n until matchFindings accepts its report.
func waitForDoctorReport(t *testing.T, n *lab.Node, first string, others ...string) {
	t.Helper()
	run := newDoctorRunner(t, n)
	lab.WaitUntil(t, "doctor", func(ctx context.Context) error {
		r, err := run(ctx, "--timeout", "4s")
		if err = errors.Join(err, matchFindings(r, first, others...)); err == nil {
			t.Logf("\n%v", r)
		}
		return err
	})
}

// testPausedKubelet restores manifests, as a rollback would, while the kubelet is paused.
func testPausedKubelet(t *testing.T, c *lab.Cluster) {
	n := c.Node("cp2")
	n.Run(t, "sh", "-c", "cd /etc/kubernetes/manifests && mv kube-apiserver.yaml etcd.yaml ..")
	lab.WaitUntil(t, "the pods to stop", func(ctx context.Context) error {
		pods, err := manifests.ObservePods(ctx, manifests.Node{Host: n.Host()})
		if slices.ContainsFunc(pods,
			func(p manifests.Pod) bool { return p.Up && (p.Name == "etcd-cp2" || p.Name == "kube-apiserver-cp2") }) {
			return errors.New("a sandbox is still ready")
		}
		return err
	})
	n.Pause(t, "kubelet")
	n.Run(t, "sh", "-c", "cd /etc/kubernetes && mv kube-apiserver.yaml etcd.yaml manifests")
	waitForDoctorReport(t, n, "KubeletDown kubelet on cp2", "from 1 StaticPodNotStarted etcd on cp2", "from 1 EtcdUnreachable",
		"from 1 APIServerDown kube-apiserver on cp2")
}

func testBrokenImage(t *testing.T, c *lab.Cluster) {
	n := c.Node("cp2")
	const image = "lab.test/etcd:3.6.18"
	n.ImportImage(t, lab.Image{Names: []string{image}, Programs: []string{"/bin/true"}})
	editManifest(t, n, "etcd", lab.OldEtcdImage, image)
	n.Resume(t, "kubelet")
	symptoms := []string{"from 1 EtcdUnreachable", "from 1 APIServerDown kube-apiserver on cp2"}
	waitForDoctorReport(t, n, "ArtifactBroken "+image+" on cp2", symptoms...)
	n.RemoveImage(t, image)
	waitForDoctorReport(t, n, "ArtifactMissing "+image+" on cp2", symptoms...)
}

func testLostQuorum(t *testing.T, c *lab.Cluster) {
	waitForDoctorReport(t, c.Node("cp1"), "EtcdUnreachable etcd member cp2", "from 1 EtcdNoQuorum",
		"from 1 APIServerNotReady kube-apiserver on cp1")
}
