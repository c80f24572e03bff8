package diagnose_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const ready, notReady = corev1.ConditionTrue, corev1.ConditionFalse

func newLease(name string, age time.Duration, labels map[string]string) *coordinationv1.Lease {
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "kube-system", Labels: labels},
		Spec:       coordinationv1.LeaseSpec{RenewTime: &metav1.MicroTime{Time: time.Now().Add(-age)}},
	}
}

func newIdentityLease(host string, age time.Duration) *coordinationv1.Lease {
	return newLease("apiserver-"+host, age,
		map[string]string{"apiserver.kubernetes.io/identity": "kube-apiserver", corev1.LabelHostname: host})
}

func TestObserve_ManagedCluster(t *testing.T) {
	c := newFakeCluster("v1.28.5-eks-5e0fdde", newNode("w1", "v1.27.9-eks-5e0fdde", ready), newIdentityLease("a", 0),
		newIdentityLease("b", 0), newIdentityLease("gone", time.Hour))
	r := observeReport(t, c, diagnose.Upgrade{})
	expected := `etcd unknown
kube-apiserver unknown on b
kube-apiserver v1.28.5-eks-5e0fdde
kube-controller-manager unknown
kube-scheduler unknown
kubelet v1.27.9-eks-5e0fdde on w1`
	if diff := cmp.Diff(expected, r.Inventory.String()); diff != "" {
		t.Error(diff)
	}
	assertFindings(t, r)
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.29")}),
		"warning VersionUnknown kube-apiserver unknown on b")
	assertFindings(t, observeReport(t, newFakeCluster("v0.0.0-master"), diagnose.Upgrade{To: mustParseVersion("1.29")}),
		"unknown VersionUnknown kube-apiserver unknown")
}

func TestObserve_MasterLabelSelector(t *testing.T) {
	const master, current = "node-role.kubernetes.io/master", "node-role.kubernetes.io/control-plane"
	newDaemonSet := func(name string, keys ...string) *appsv1.DaemonSet {
		d := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "net"}}
		required := &corev1.NodeSelector{}
		for _, key := range keys {
			required.NodeSelectorTerms = append(required.NodeSelectorTerms, corev1.NodeSelectorTerm{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpExists}},
			})
		}
		d.Spec.Template.Spec.Affinity = &corev1.Affinity{
			NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: required},
		}
		return d
	}
	c := newFakeCluster("v1.23.17", newNode("cp1", "v1.23.17", ready, "master"), newMirrorPod(skew.APIServer, "cp1", "v1.23.17"),
		newConfigMap("kubeadm-config", "ClusterConfiguration", ""),
		newDaemonSet("reflector", master), newDaemonSet("either", master, current))
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}), "warning MasterLabelSelected DaemonSet net/reflector")
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.24.17")}),
		"critical MasterLabelSelected DaemonSet net/reflector")

	c = newFakeCluster("v1.24.17", newNode("cp1", "v1.24.17", ready), newMirrorPod(skew.APIServer, "cp1", "v1.24.17"))
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}), "critical NoControlPlaneNode nodes")
}

func TestObserve_ChecksFlagsAtTheirSource(t *testing.T) {
	server := newMirrorPod(skew.APIServer, "cp1", "v1.32.3", "kube-apiserver", "--cloud-provider=external")
	to := diagnose.Upgrade{To: mustParseVersion("1.33.4")}
	assertFindings(t, observeReport(t, newFakeCluster("v1.32.3", server), to), "critical FlagRemoved kube-apiserver on cp1")
	kubeadm := func(text string) *corev1.ConfigMap {
		return newConfigMap("kubeadm-config", "ClusterConfiguration", text)
	}
	assertFindings(t, observeReport(t, newFakeCluster("v1.32.3", server, kubeadm("")), to), "warning FlagRemoved kube-apiserver on cp1")
	for _, args := range []string{"{cloud-provider: external}", "[{name: cloud-provider, value: external}]"} {
		assertFindings(t, observeReport(t, newFakeCluster("v1.32.3", server, kubeadm("apiServer: {extraArgs: "+args+"}")), to),
			"critical FlagRemoved kube-apiserver")
	}
	assertFindings(t, observeReport(t, newFakeCluster("v1.32.3", kubeadm("apiServer: [")), to),
		"unknown NotChecked ConfigMap kube-system/kubeadm-config")

	proxyConfig := newConfigMap("kube-proxy", "config.conf", "featureGates: {NFTablesProxyMode: false}")
	assertFindings(t, observeReport(t, newFakeCluster("v1.32.3", proxyConfig), to))
	assertFindings(t, observeReport(t, newFakeCluster("v1.32.3", proxyConfig, newMirrorPod(skew.KubeProxy, "w1", "v1.32.3")),
		to), "critical GateRejected kube-proxy")

	etcd := newMirrorPod(skew.Etcd, "cp1", "3.6.17-0", "etcd", "--experimental-initial-corrupt-check=true")
	to = diagnose.Upgrade{To: mustParseVersion("1.37.3"), Etcd: testutil.Must(skew.ParseEtcd("3.7.4"))}
	assertFindings(t, observeReport(t, newFakeCluster("v1.36.8", etcd), to), "critical FlagRemoved etcd on cp1")
	assertFindings(t, observeReport(t, newFakeCluster("v1.36.8", etcd, kubeadm("")), to))
}

func TestObserve_KubeletEnvironmentFileFormats(t *testing.T) {
	to := diagnose.Upgrade{To: mustParseVersion("1.35.1")}
	for text, found := range map[string]bool{
		"KUBELET_EXTRA_ARGS=--register-schedulable":                                true,
		"\ufeffKUBELET_EXTRA_ARGS=\"--v=2 --register-schedulable=false\"\r\n":      true,
		"export KUBELET_EXTRA_ARGS='--v 2 \\\n  --register-schedulable=true'\n":    true,
		"# KUBELET_EXTRA_ARGS=--register-schedulable\nKUBELET_EXTRA_ARGS=\n":       false,
		"KUBELET_EXTRA_ARGS = --feature-gates \\\r\n NodeSwap=false\r\n":           true,
		"; KUBELET_EXTRA_ARGS=--register-schedulable\n":                            false,
		"KUBELET_EXTRA_ARGS=--register-schedulable\nKUBELET_EXTRA_ARGS=--v=2\n":    false,
		"KUBELET_EXTRA_ARGS=--v=2\t#--register-schedulable --register-schedulable": false,
		"KUBELET_EXTRA_ARGS=--v=2 # was --register-schedulable\n":                  false,
	} {
		m := newMachine("w1", map[string]string{
			"/etc/default/kubelet": text, "/var/lib/kubelet/kubeadm-flags.env": `KUBELET_KUBEADM_ARGS="--pod-infra-container-image=pause"`,
		})
		if r := observeReport(t, newMachineCluster(m), to); (r.Plain().Has(skew.ReasonFlagRemoved) ||
			r.Plain().Has(skew.ReasonGateRejected)) != found {
			t.Errorf("%q:\n%v", text, r)
		}
	}
}

func TestLocate_ReturnsConnectionError(t *testing.T) {
	m := newMachine("cp1", map[string]string{"/var/lib/kubelet/config.yaml": "staticPodPath: /srv/pods"})
	if actual := testutil.Must(diagnose.Locate(t.Context(), m)).ManifestDir; actual != "/srv/pods" {
		t.Errorf("ManifestDir = %s, expected /srv/pods", actual)
	}
	broken := errors.New("connection lost")
	m.Host = fakeHost{err: broken}
	if _, err := diagnose.Locate(t.Context(), m); !errors.Is(err, broken) {
		t.Errorf("Locate = %v, expected the connection error", err)
	}
}

func TestPreflight_ControlPlaneOnlyIgnoresWorkers(t *testing.T) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "db-0", Namespace: "app"}, Spec: corev1.PodSpec{NodeName: "w2"}}
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}
	budget := &policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "db", Namespace: "app"},
		Spec:       policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{}},
		Status:     policyv1.PodDisruptionBudgetStatus{ExpectedPods: 1, DesiredHealthy: 1, CurrentHealthy: 1},
	}
	cordoned := newNode("w2", "v1.33.4", ready)
	cordoned.Spec.Unschedulable = true
	c := newFakeCluster("v1.33.4", newNode("cp1", "v1.33.4", ready, "control-plane"), newNode("w1", "v1.33.4", notReady),
		cordoned, pod, budget,
		newMirrorPod(skew.Etcd, "cp1", "3.5.24-0"), newConfigMap("kubeadm-config", "ClusterConfiguration", ""),
		newConfigMap("kubelet-config", "kubelet", "featureGates: {NodeSwap: false}"))
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.34.3")}),
		"critical NodeNotReady node w1", "critical BudgetNeverAllows budget app/db", "critical GateRejected kubelet",
		"warning NodeCordoned node w2", "warning EtcdPatchTooOld etcd 3.5.24-0 on cp1")

	step := diagnose.Preflight{Cluster: c,
		Upgrade: diagnose.Upgrade{To: mustParseVersion("1.34.3"), Kubeadm: mustParseVersion("1.34.3"), ControlPlaneOnly: true}}
	d, err := step.Next(t.Context(), upgrade.State{})
	if err != nil || !d.IsDone() || !strings.Contains(d.Message, "node w1") || !strings.Contains(d.Message, "3.5.32") {
		t.Errorf("got %+v, %v", d, err)
	}
	step.Upgrade.Etcd = testutil.Must(skew.ParseEtcd("3.6.17"))
	if err := upgrade.Run(t.Context(), step); !errors.Is(err, skew.ReasonEtcdPatchTooOld) || upgrade.ClassOf(err) != upgrade.Invalid {
		t.Errorf("with Upgrade.Etcd set: got %v, expected EtcdPatchTooOld of class Invalid", err)
	}
}

func TestPreflight_StepContract(t *testing.T) {
	steptest.Run(t, func(*testing.T) steptest.World {
		c := newFakeCluster("v1.33.4", newNode("w1", "v1.33.4", ready))
		return steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{diagnose.Preflight{Cluster: c, Upgrade: diagnose.Upgrade{To: mustParseVersion("1.34.3")}}}
			},
			Done: func(t *testing.T) {
				actions := c.Client.(*fake.Clientset).Actions()
				if len(actions) == 0 || slices.ContainsFunc(actions,
					func(a clienttesting.Action) bool { return a.GetVerb() != "get" && a.GetVerb() != "list" }) {
					t.Errorf("expected only get and list requests, got %v", actions)
				}
			},
		}
	})
}

func TestObserve_PrefersEtcdMemberVersionToImageTag(t *testing.T) {
	members := etcdtest.Start(t, etcdtest.Options{Version: "3.5.21"})
	newControlPlaneNode := func(name string) *corev1.Node { return newNode(name, "v1.33.4", ready, "control-plane") }
	kubeadm := newConfigMap("kubeadm-config", "ClusterConfiguration", "")
	newEtcdCluster := func(objects ...runtime.Object) diagnose.Cluster {
		c := newFakeCluster("v1.33.4", objects...)
		c.Etcd = testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: members.Endpoints(), Timeout: time.Minute}))
		return c
	}
	const defect = "warning KnownBadRelease etcd 3.5.21 on m1"
	assertFindings(t, observeReport(t, newEtcdCluster(kubeadm, newControlPlaneNode("m1"),
		newMirrorPod(skew.Etcd, "m1", "3.5.36-0")), diagnose.Upgrade{To: mustParseVersion("1.34.3")}),
		"critical EtcdPatchTooOld etcd 3.5.21 on m1", defect)
	// kubeadm does not upgrade an external etcd.
	assertFindings(t, observeReport(t, newEtcdCluster(kubeadm, newControlPlaneNode("cp1")),
		diagnose.Upgrade{To: mustParseVersion("1.34.3")}), defect)

	// The old machine has a Node and no member, and the new machine has no Node yet.
	r := observeReport(t, newEtcdCluster(newControlPlaneNode("old"), newMirrorPod(skew.Etcd, "old", "3.5.21-0")), diagnose.Upgrade{})
	if findings := r.Plain(); findings[0].Reason != etcdutil.ReasonNodeWithoutMember ||
		findings[1].Reason != etcdutil.ReasonMemberWithoutNode {
		t.Errorf("expected NodeWithoutMember and MemberWithoutNode during a replacement:\n%v", r)
	}
	unknownVersion := diagnose.Upgrade{To: mustParseVersion("1.34.3"), Etcd: testutil.Must(skew.ParseEtcd("3.6.17"))}
	assertFindings(t, observeReport(t, newFakeCluster("v1.33.4"), unknownVersion), "unknown VersionUnknown etcd")
}

func TestObserve_BGPPeerWithMasterLabel(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if !strings.HasSuffix(r.URL.Path, "/bgppeers") {
			fmt.Fprint(w, `{"gitVersion": "v1.24.17"}`)
			return
		}
		fmt.Fprint(w, `{"items": [
			{"metadata": {"name": "reflectors"}, "spec": {"nodeSelector": "all()", "peerSelector": "has(node-role.kubernetes.io/master)"}},
			{"metadata": {"name": "both-labels"},
				"spec": {"peerSelector": "has(node-role.kubernetes.io/master) || has(node-role.kubernetes.io/control-plane)"}}]}`)
	}))
	defer server.Close()
	assertFindings(t, observeReport(t, diagnose.Cluster{Config: &rest.Config{Host: server.URL}}, diagnose.Upgrade{}),
		"warning MasterLabelSelected BGPPeer reflectors")
}

func BenchmarkReport5000Nodes(b *testing.B) {
	var objects []runtime.Object
	for n := range 5000 {
		name := fmt.Sprint("worker-", n)
		objects = append(objects, newNode(name, "v1.33.4", ready), newMirrorPod(skew.KubeProxy, name, "v1.33.4"))
	}
	observation := testutil.Must(diagnose.Observe(b.Context(), newFakeCluster("v1.33.4", objects...),
		diagnose.Options{Upgrade: diagnose.Upgrade{To: mustParseVersion("1.34.3")}}))
	for b.Loop() {
		if r := observation.Report(); len(r.Inventory) < 10000 || !r.Plain().Healthy() {
			b.Fatal(r)
		}
	}
}

func TestObserve_LeaderLeaseUsesClusterTime(t *testing.T) {
	const behind = time.Hour
	assertFindings(t, observeReport(t, newFakeCluster("v1.33.4", newIdentityLease("a", behind),
		newLease("kube-scheduler", behind, nil), newLease("kube-controller-manager", 2*behind, nil)), diagnose.Upgrade{}),
		"critical ControllerWithoutLeader kube-controller-manager")
}

func TestObserve_ExecutableArtifacts(t *testing.T) {
	m := newMachine("s1", map[string]string{"/opt/k3s.new": "program", "/opt/k3s.old": "program"})
	m.Host.(fakeHost).files["opt/k3s.new"].Mode = 0o755
	u := diagnose.Upgrade{To: mustParseVersion("1.34.3"),
		Artifacts: []diagnose.Artifact{{Path: "/opt/k3s.new"}, {Path: "/opt/k3s.old"}, {Path: "/opt/gone", Machine: "s1"}}}
	assertFindings(t, observeReport(t, newMachineCluster(m), u), "critical ArtifactMissing /opt/gone on s1",
		"critical ArtifactBroken /opt/k3s.old on s1",
		"unknown VersionUnknown kube-apiserver unknown", "warning VersionUnknown kubelet unknown")
}

func TestObserve_UnreachableAndUnreadableMachines(t *testing.T) {
	c := newFakeCluster("v1.33.4", newNode("w1", "v1.33.4", notReady), newNode("w2", "v1.33.4", notReady), newNode("w3", "v1.33.4", ready))
	c.Machines = []diagnose.Machine{{Name: "w1", Host: fakeHost{err: errors.New("no route to host")}},
		{Name: "w2", Host: fakeHost{err: fs.ErrPermission}}}
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}),
		"critical MachineUnreachable machine w1", "critical NodeNotReady node w2",
		"critical NodeNotReady node w1 <1", "unknown NotChecked machine w2")
}

func TestObserve_OversizedFile(t *testing.T) {
	m := newMachine("w1", map[string]string{"/etc/default/kubelet": strings.Repeat("#", 1<<20+1)})
	assertFindings(t, observeReport(t, newMachineCluster(m), diagnose.Upgrade{}), "unknown NotChecked machine w1")
}

func TestObserve_ExcludesForeignMachine(t *testing.T) {
	ca := newCA()
	c := newFakeCluster("v1.33.4", newNode("w1", "v1.33.4", ready))
	c.Machines = []diagnose.Machine{newMachine("", map[string]string{
		"/var/lib/kubelet/pki/kubelet-client-current.pem": ca.issue(-week, "system:node:laptop").pem(),
	})}
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}), "warning MachineForeign machine laptop")
}

func TestObserve_TimesOutAndClosesConnections(t *testing.T) {
	ca := newCA()
	address := startFakeAPIServer(t, ca.issue(year), func(r *http.Request) { <-r.Context().Done() })
	c := diagnose.Cluster{Config: &rest.Config{Host: "https://" + address,
		TLSClientConfig: rest.TLSClientConfig{CAData: []byte(ca.pem())}}, APIServers: []string{address}}
	connections := make(chan net.Conn, 10)
	c.Config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil {
			connections <- conn
		}
		return conn, err
	}
	observation, err := diagnose.Observe(t.Context(), c, diagnose.Options{Timeout: time.Second})
	testutil.NoError(t, err)
	for len(connections) > 0 {
		if err := (<-connections).SetDeadline(time.Time{}); !errors.Is(err, net.ErrClosed) {
			t.Errorf("a connection is still open: %v", err)
		}
	}
	assertFindings(t, observation.Report(), "critical APIServerDown kube-apiserver at "+address,
		"critical APIUnavailable the API at "+address+" <1")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := diagnose.Observe(ctx, c, diagnose.Options{}); !errors.Is(err, context.Canceled) {
		t.Errorf("with a canceled context: got %v", err)
	}
}

func TestPreflight_RejectsInvalidInput(t *testing.T) {
	to, m := diagnose.Upgrade{To: mustParseVersion("1.34.3")}, newMachine("cp1", nil)
	const server = "https://127.0.0.1:1"
	for name, step := range map[string]diagnose.Preflight{
		"zero":       {},
		"no cluster": {Upgrade: to},
		"nil client": {Upgrade: to, Cluster: diagnose.Cluster{Client: (*kubernetes.Clientset)(nil)}},
		"no host":    {Upgrade: to, Cluster: newMachineCluster(diagnose.Machine{Name: "cp1"})},
		"same name":  {Upgrade: to, Cluster: newMachineCluster(m, m)},
		"a URL":      {Upgrade: to, Cluster: diagnose.Cluster{Config: &rest.Config{Host: server}, APIServers: []string{"https://cp1"}}},
		"custom transport": {Upgrade: to, Cluster: diagnose.Cluster{
			Config: &rest.Config{Host: server, Transport: new(http.Transport)}, APIServers: []string{"127.0.0.1:1"},
		}},
		"negative timeout": {Upgrade: to, Cluster: newMachineCluster(m), CheckTimeout: -1},
		"bad CA": {Upgrade: to, Cluster: diagnose.Cluster{
			Config: &rest.Config{Host: server, TLSClientConfig: rest.TLSClientConfig{CAData: []byte("x")}},
		}},
		"etcd version": {Upgrade: diagnose.Upgrade{To: testutil.Must(skew.ParseEtcd("3.6.5"))}, Cluster: newMachineCluster(m)},
		"unknown machine": {Upgrade: diagnose.Upgrade{To: to.To, Artifacts: []diagnose.Artifact{{Machine: "cp2", Image: "a"}}},
			Cluster: newMachineCluster(m)},
	} {
		if _, err := step.Next(t.Context(), upgrade.State{}); !errors.Is(err, upgrade.ReasonBadInput) ||
			upgrade.ClassOf(err) != upgrade.Invalid {
			t.Errorf("%s: %v", name, err)
		}
	}
	if r := (diagnose.Observation{}).Report(); len(r.Findings) == 0 {
		t.Error("the zero Observation reports no skipped checks")
	}
}
