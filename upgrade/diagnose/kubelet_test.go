package diagnose_test

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

const (
	configPath     = "/var/lib/kubelet/config.yaml"
	kubeadmEnvPath = "/var/lib/kubelet/kubeadm-flags.env"
	extraEnvPath   = "/etc/default/kubelet"
)

type fileMap = map[string]string

// newKubeletMachine returns the machine w1, whose kubelet runs with args and environment.
func newKubeletMachine(files fileMap, args, environment string) diagnose.Machine {
	all := fileMap{configPath: ""}
	maps.Copy(all, files)
	m := newMachine("w1", all)
	d := m.Host.(fakeHost)
	d.kubeletProcess = strings.Join(strings.Fields("kubelet --config="+configPath+" "+args), "\n") + "\n\x00" + environment
	m.Host = d
	return m
}

// newKubeadmCluster returns a cluster at version with the node m and the kubelet-config ConfigMap kubeletConfig.
func newKubeadmCluster(version, kubeletConfig string, m diagnose.Machine) diagnose.Cluster {
	c := newFakeCluster(version, newNode(m.Name, version, ready), newConfigMap("kubeadm-config", "ClusterConfiguration", ""),
		newConfigMap("kubelet-config", "kubelet", kubeletConfig))
	c.Machines = []diagnose.Machine{m}
	return c
}

// filterUpgradeLayer drops the findings that result from a fake machine's lack of processes.
func filterUpgradeLayer(r diagnose.Report) diagnose.Report {
	r.Findings = slices.DeleteFunc(r.Findings, func(f diagnose.Finding) bool { return f.Layer != diagnose.LayerUpgrade })
	return r
}

func TestObserve_CgroupV1(t *testing.T) {
	const allow, rejected = "failCgroupV1: false", "critical CgroupV1 kubelet on w1"
	for name, tc := range map[string]struct {
		configMap, args string
		files           fileMap
		expected        string
	}{
		"default":           {expected: rejected},
		"cgroup v2":         {files: fileMap{"/sys/fs/cgroup/cgroup.controllers": ""}},
		"ConfigMap":         {configMap: allow},
		"local file only":   {files: fileMap{configPath: allow}, expected: rejected},
		"own file":          {args: "--config=/etc/own.yaml", files: fileMap{"/etc/own.yaml": allow}},
		"own file lacks it": {configMap: allow, args: "--config=/etc/own.yaml", files: fileMap{"/etc/own.yaml": ""}, expected: rejected},
		"flag in a file":    {files: fileMap{extraEnvPath: "KUBELET_EXTRA_ARGS=--fail-cgroupv1=false"}},
		"flag in the unit":  {args: "--fail-cgroupv1=false"},
		"flag overrides":    {configMap: allow, args: "--fail-cgroupv1", expected: rejected},
		"drop-in":           {args: "--config-dir /conf.d", files: fileMap{"/conf.d/sub/10.conf": allow}},
		"later drop-in": {args: "--config-dir=/conf.d",
			files: fileMap{"/conf.d/10.conf": allow, "/conf.d/20.conf": "failCgroupV1: null"}, expected: rejected},
		"ignored drop-in": {args: "--config-dir=/conf.d", files: fileMap{"/conf.d/10.yaml": allow}, expected: rejected},
		"strategic patch": {files: fileMap{"/patches/kubeletconfiguration.yaml": "# comment\n---\nmaxPods: 9\n---\n" + allow}},
		"merge patch":     {files: fileMap{"/patches/kubeletconfiguration0+merge.json": `{"failCgroupV1": false}`}},
		"JSON patch":      {files: fileMap{"/patches/kubeletconfiguration+json.yaml": "[{op: add, path: /failCgroupV1, value: false}]"}},
		"patch removes it": {configMap: allow,
			files: fileMap{"/patches/kubeletconfiguration+json.yaml": "[{op: remove, path: /failCgroupV1}]"}, expected: rejected},
		"patch of etcd": {files: fileMap{"/patches/etcd.yaml": allow, "/patches/kubeletconfiguration.txt": allow},
			expected: rejected},
		"patch without value": {files: fileMap{"/patches/kubeletconfiguration+json.yaml": "[{op: replace, path: ''}]"},
			expected: "unknown NotChecked kubelet on w1"},
		"malformed patch": {files: fileMap{"/patches/kubeletconfiguration+json.yaml": allow},
			expected: "unknown NotChecked kubelet on w1"},
	} {
		t.Run(name, func(t *testing.T) {
			files := fileMap{"/sys/fs/cgroup/memory/tasks": ""}
			maps.Copy(files, tc.files)
			c := newKubeadmCluster("v1.34.3", tc.configMap, newKubeletMachine(files, tc.args, ""))
			r := filterUpgradeLayer(observeReport(t, c,
				diagnose.Upgrade{To: mustParseVersion("1.35.12"), ControlPlaneOnly: true, PatchesDir: "/patches"}))
			assertFindingList(t, r, tc.expected)
			assertFindings(t, filterUpgradeLayer(observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.34.9")})))
		})
	}
}

// assertFindingList is assertFindings with the findings separated by "; ".
func assertFindingList(t *testing.T, r diagnose.Report, expected string) {
	t.Helper()
	if expected == "" {
		assertFindings(t, r)
		return
	}
	assertFindings(t, r, strings.Split(expected, "; ")...)
}

func TestObserve_KeepsFailCgroupV1(t *testing.T) {
	const allow, deny, rejected = "failCgroupV1: false", "failCgroupV1: true", "critical CgroupV1 kubelet on w1"
	for name, tc := range map[string]struct{ configMap, local, patch, expected string }{
		"local false":                     {local: allow},
		"local false overrides a patch":   {local: allow, patch: deny},
		"local true overrides ConfigMap":  {configMap: allow, local: deny, expected: rejected},
		"ConfigMap applies without local": {configMap: allow},
		"not set":                         {expected: rejected},
	} {
		t.Run(name, func(t *testing.T) {
			files := fileMap{"/sys/fs/cgroup/memory/tasks": "", configPath: tc.local, "/patches/kubeletconfiguration.yaml": tc.patch}
			c := newKubeadmCluster("v1.35.12", tc.configMap, newKubeletMachine(files, "", ""))
			u := diagnose.Upgrade{To: mustParseVersion("1.36.8"), PatchesDir: "/patches", KeepsFailCgroupV1: true}
			assertFindingList(t, filterUpgradeLayer(observeReport(t, c, u)), tc.expected)
		})
	}
}

func TestPreflight_RetriesCgroupCheckIfConfigMapIsUnreadable(t *testing.T) {
	c := newKubeadmCluster("v1.34.3", "failCgroupV1: false", newKubeletMachine(fileMap{"/sys/fs/cgroup/memory/tasks": ""}, "", ""))
	c.Client.(*fake.Clientset).PrependReactor("get", "configmaps", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, errors.New("unavailable")
	})
	u := diagnose.Upgrade{To: mustParseVersion("1.35.12"), Kubeadm: mustParseVersion("1.35.12")}
	assertFindings(t, filterUpgradeLayer(observeReport(t, c, u)), "unknown NotChecked kubelet on w1")
	if _, err := (diagnose.Preflight{Cluster: c, Upgrade: u}).Next(t.Context(), upgrade.State{}); upgrade.ClassOf(err) == upgrade.Invalid {
		t.Errorf("a failed read was rejected permanently: %v", err)
	}
}

func TestObserve_KubeletGates(t *testing.T) {
	const removed, rejected = "featureGates: {SidecarContainers: true}", "critical GateRejected kubelet on w1"
	const dependents = "GracefulNodeShutdownBasedOnPodPriority=false,WindowsGracefulNodeShutdown=false"
	for name, tc := range map[string]struct {
		configMap, args  string
		files            fileMap
		expected, source string
	}{
		"local file only": {files: fileMap{configPath: removed}},
		"ConfigMap":       {configMap: removed, expected: "critical GateRejected kubelet", source: "kubelet-config"},
		"patch adds it":   {files: fileMap{"/patches/kubeletconfiguration.yaml": removed}, expected: rejected, source: "/patches"},
		"patch deletes it": {configMap: removed,
			files: fileMap{"/patches/kubeletconfiguration.yaml": "featureGates: {SidecarContainers: null}"}},
		"patch replaces gates": {configMap: removed,
			files: fileMap{"/patches/kubeletconfiguration.yaml": "featureGates: {$patch: replace}"}},
		"drop-in": {args: "--config-dir=/conf.d", files: fileMap{"/conf.d/10.conf": removed}, expected: rejected,
			source: "/conf.d/10.conf"},
		"unit":                {args: "--feature-gates=SidecarContainers=true", expected: rejected, source: "service unit"},
		"dependents in flags": {configMap: "featureGates: {GracefulNodeShutdown: false}", args: "--feature-gates=" + dependents},
		"dependent left on": {configMap: "featureGates: {GracefulNodeShutdown: false}",
			args: "--feature-gates=WindowsGracefulNodeShutdown=false", expected: rejected, source: "kubelet-config"},
		"flags are valid alone": {configMap: "featureGates: {GracefulNodeShutdownBasedOnPodPriority: false}",
			args: "--feature-gates=GracefulNodeShutdown=false,WindowsGracefulNodeShutdown=false", expected: rejected,
			source: "service unit"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newKubeadmCluster("v1.36.8", tc.configMap, newKubeletMachine(tc.files, tc.args, ""))
			r := filterUpgradeLayer(observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.37.4"), PatchesDir: "/patches"}))
			assertFindingList(t, r, tc.expected)
			if !strings.Contains(r.String(), tc.source) {
				t.Errorf("the report does not name %q:\n%v", tc.source, r)
			}
		})
	}
}

func TestObserve_PodInfraContainerImage(t *testing.T) {
	const flag, rejected = "--pod-infra-container-image=pause", "critical FlagRemoved kubelet on w1"
	const variable, cleaned = "KUBELET_KUBEADM_ARGS=" + flag, `KUBELET_KUBEADM_ARGS=""`
	oneHop := diagnose.Upgrade{To: mustParseVersion("1.35.12")}
	threeHops := diagnose.Upgrade{To: mustParseVersion("1.37.4"),
		Via: []skew.Version{mustParseVersion("1.35.12"), mustParseVersion("1.36.8")}}
	for name, tc := range map[string]struct {
		from        string
		upgrade     diagnose.Upgrade
		files       fileMap
		environment string
		expected    string
	}{
		"kubeadm removes it": {"v1.34.3", oneHop, fileMap{kubeadmEnvPath: variable}, variable, ""},
		"on the way":         {"v1.34.3", threeHops, fileMap{kubeadmEnvPath: variable}, variable, ""},
		"phase skipped": {"v1.34.3", diagnose.Upgrade{To: oneHop.To, SkipsPostUpgrade: true},
			fileMap{kubeadmEnvPath: variable}, variable, rejected},
		"hop has passed": {"v1.36.8", threeHops, fileMap{kubeadmEnvPath: variable}, variable, rejected},
		"other file": {"v1.34.3", oneHop, fileMap{extraEnvPath: "KUBELET_EXTRA_ARGS=" + flag},
			"KUBELET_EXTRA_ARGS=" + flag, rejected},
		"in the unit": {"v1.34.3", oneHop, fileMap{kubeadmEnvPath: cleaned},
			"KUBELET_KUBEADM_ARGS=\nKUBELET_EXTRA_ARGS=" + flag, rejected},
		"removed since start":    {"v1.36.8", threeHops, fileMap{kubeadmEnvPath: cleaned}, variable, ""},
		"variables not exported": {"v1.36.8", threeHops, fileMap{kubeadmEnvPath: cleaned}, "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			c := newKubeadmCluster(tc.from, "", newKubeletMachine(tc.files, flag, tc.environment))
			assertFindingList(t, filterUpgradeLayer(observeReport(t, c, tc.upgrade)), tc.expected)
		})
	}
}

func TestLocate_ReadsDropInsAndServiceFlags(t *testing.T) {
	m := newKubeletMachine(fileMap{
		configPath:        "staticPodPath: /from/file\ncontainerRuntimeEndpoint: unix:///from/file",
		"/conf.d/10.conf": "staticPodPath: /from/drop-in\ncontainerRuntimeEndpoint: unix:///from/drop-in",
	}, "--config-dir=/conf.d --container-runtime-endpoint=unix:///from/unit", "")
	located := testutil.Must(diagnose.Locate(t.Context(), m))
	if diff := cmp.Diff([]string{"/from/drop-in", "unix:///from/unit"},
		[]string{located.ManifestDir, located.RuntimeEndpoint}); diff != "" {
		t.Error(diff)
	}
}
