package preflight

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

const (
	patchesDir = "/var/tmp/patches"
	dropInDir  = "/etc/kubelet.d"
	// kubeletCommand starts a kubelet as kubeadm's systemd unit does, with a drop-in directory. "$0" is the binary.
	kubeletCommand = `set -a; . /var/lib/kubelet/kubeadm-flags.env; . /etc/default/kubelet
exec "$0" --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
	--config-dir=` + dropInDir + ` $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS "$@"`
	dropInHeader = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
)

// fixture is a one-node cluster at lab.Old, and its upgrade to lab.New.
type fixture struct {
	lab     *lab.Cluster
	node    *lab.Node
	cluster diagnose.Cluster
	upgrade diagnose.Upgrade
}

// TestObserve_KubeadmNode shares one cluster, so its stages run in order.
func TestObserve_KubeadmNode(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{ClusterConfiguration: "encryptionAlgorithm: ECDSA-P256"})
	node, target := c.Node("cp1"), testutil.Must(skew.ParseKubernetes(lab.New))
	f := fixture{
		lab: c, node: node,
		cluster: diagnose.Cluster{Config: node.RESTConfig(), Machines: []diagnose.Machine{{Name: "cp1", Host: node.Host()}}},
		upgrade: diagnose.Upgrade{To: target, Kubeadm: target, PatchesDir: patchesDir},
	}
	t.Run("unmodified cluster", f.testUnmodified)
	t.Run("pinned etcd", f.testPinnedEtcd)
	t.Run("service flags", f.testServiceFlags)
	t.Run("next kubelet configuration", f.testNextConfiguration)
}

func (f fixture) testUnmodified(t *testing.T) {
	findings := observeUpgrade(t, f.cluster, f.upgrade)
	expected := strings.Contains(f.node.ReadFile(t, "/var/log/kubelet.log"), "should be updated to support RuntimeConfig")
	t.Logf("the kubelet logs that the runtime lacks RuntimeConfig: %t", expected)
	if findings.Has(diagnose.ReasonRuntimeOutdated) != expected {
		t.Errorf("the kubelet logs that the runtime lacks RuntimeConfig: %t, but the findings are\n%v", expected, findings)
	}
	findings = slices.DeleteFunc(findings, func(f upgrade.Finding) bool { return f.Reason == diagnose.ReasonRuntimeOutdated })
	if len(findings) > 0 {
		t.Errorf("expected no other finding, got\n%v", findings)
	}
}

// editConfigMap applies edit to one key of a ConfigMap in kube-system until the test ends.
func (f fixture) editConfigMap(t *testing.T, name, key string, edit func(config map[string]any)) {
	configMaps := f.lab.Client().CoreV1().ConfigMaps(metav1.NamespaceSystem)
	write := func(text string) {
		patch := testutil.Must(json.Marshal(map[string]any{"data": map[string]string{key: text}}))
		testutil.Must(configMaps.Patch(context.WithoutCancel(t.Context()), name, types.MergePatchType, patch, metav1.PatchOptions{}))
	}
	original := testutil.Must(configMaps.Get(t.Context(), name, metav1.GetOptions{})).Data[key]
	var config map[string]any
	if err := yaml.Unmarshal([]byte(original), &config); err != nil {
		t.Fatal(err)
	}
	edit(config)
	write(string(testutil.Must(yaml.Marshal(config))))
	t.Cleanup(func() { write(original) })
}

func (f fixture) testPinnedEtcd(t *testing.T) {
	etcd := map[string]any{"dataDir": "/var/lib/etcd",
		"extraArgs": []map[string]string{{"name": "experimental-compact-hash-check-enabled", "value": "true"}}}
	for _, pinned := range []bool{false, true} {
		t.Run(fmt.Sprint("pinned=", pinned), func(t *testing.T) {
			if pinned {
				etcd["imageTag"] = skew.ImageTag(lab.EtcdImage(t, lab.Old))
			}
			f.editConfigMap(t, "kubeadm-config", "ClusterConfiguration",
				func(config map[string]any) { config["etcd"] = map[string]any{"local": etcd} })
			if findings := observeUpgrade(t, f.cluster, f.upgrade); findings.Has(skew.ReasonFlagRemoved) == pinned {
				t.Errorf("with an experimental flag, and pinned = %t:\n%v", pinned, findings)
			}
		})
	}

	// The reason to reject a pinned 3.5: kubeadm renders a flag that it lacks.
	f.node.WriteFile(t, "/var/tmp/pinned.yaml",
		"apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: "+lab.New+
			"\netcd: {local: {imageTag: "+testbin.Etcd35+"-0}}\n")
	manifest := f.node.Run(t, lab.Binary(t, lab.New, "kubeadm"), "init", "phase", "etcd", "local", "--dry-run",
		"--config=/var/tmp/pinned.yaml")
	args := append(regexp.MustCompile(`--[\w-]+=\S+`).FindAllString(manifest, -1), "--version")
	output, _ := exec.CommandContext(t.Context(), testbin.Etcd(testbin.Etcd35).Path(t), args...).CombinedOutput()
	if !strings.Contains(string(output), "flag provided but not defined: -feature-gates") {
		t.Errorf("expected etcd %s to reject %v, got %.300s", testbin.Etcd35, args, output)
	}
}

// runNewKubelet returns the output of lab.New's kubelet.
// An invalid port makes the kubelet exit after it has validated its configuration.
func (f fixture) runNewKubelet(t *testing.T, args ...string) string {
	args = append([]string{"-c", kubeletCommand, lab.Binary(t, lab.New, "kubelet"), "--healthz-port=-1"}, args...)
	output, _ := f.node.Command(t.Context(), "sh", args...).CombinedOutput()
	return string(output)
}

// testServiceFlags replaces the lab's kubelet service with one that runs kubeletCommand.
func (f fixture) testServiceFlags(t *testing.T) {
	const removedFlag = "--machine-id-file=/etc/machine-id"
	f.node.Stop(t, "kubelet")
	f.node.WriteFile(t, dropInDir+"/00-path.conf", dropInHeader+"staticPodPath: /etc/kubernetes/manifests/.")
	f.node.WriteFile(t, "/var/tmp/kubelet.sh", kubeletCommand)
	f.node.AddService(t, "custom-kubelet", `exec sh -c "$(cat /var/tmp/kubelet.sh)" /usr/bin/kubelet `+removedFlag)
	lab.WaitUntil(t, "the drop-in's staticPodPath", func(ctx context.Context) error {
		located, err := diagnose.Locate(ctx, diagnose.Machine{Host: f.node.Host()})
		if err == nil && located.ManifestDir != "/etc/kubernetes/manifests/." {
			err = errors.New(located.ManifestDir)
		}
		return err
	})
	overSSH := f.cluster
	overSSH.Machines = []diagnose.Machine{{Name: "cp1", Host: f.node.SSHHost(t, lab.SudoUser)}}
	for _, cluster := range []diagnose.Cluster{f.cluster, overSSH} {
		findings := observeUpgrade(t, cluster, f.upgrade)
		if !errors.Is(findings.Err(), skew.ReasonFlagRemoved) || !strings.Contains(findings.String(), "service unit") {
			t.Errorf("with %s in the service:\n%v", removedFlag, findings)
		}
	}
	if output := f.runNewKubelet(t, removedFlag); !strings.Contains(output, "unknown flag: --machine-id-file") {
		t.Errorf("expected the kubelet to reject %s, got:\n%s", removedFlag, output)
	}
}

// testNextConfiguration compares the findings with the result of the new kubelet,
// after the new kubeadm has rewritten config.yaml. On cgroup v2 both accept every cgroup case.
func (f fixture) testNextConfiguration(t *testing.T) {
	const (
		patch, dropIn, flags = patchesDir + "/kubeletconfiguration", dropInDir + "/10-test.conf", "/etc/default/kubelet"
		allowV1, removedGate = "failCgroupV1: false", "featureGates: {SidecarContainers: true}"
		dependentsOff        = "GracefulNodeShutdownBasedOnPodPriority: false, WindowsGracefulNodeShutdown: false"
	)
	gateError := regexp.MustCompile(`unrecognized feature gate|depends on features that are disabled`)
	results := map[upgrade.Reason]int{}
	for _, tc := range []struct{ name, configMap, path, content string }{
		{"cgroup setting in the local file only", "failCgroupV1: null", flags, "KUBELET_EXTRA_ARGS="},
		{"cgroup flag", "failCgroupV1: null", flags, "KUBELET_EXTRA_ARGS=--fail-cgroupv1=false"},
		{"cgroup drop-in", "failCgroupV1: null", dropIn, dropInHeader + allowV1},
		{"cgroup strategic patch", "failCgroupV1: null", patch + ".yaml", allowV1},
		{"cgroup setting removed by a JSON patch", "", patch + "+json.json", `[{"op": "remove", "path": "/failCgroupV1"}]`},
		{"gate added by a drop-in", "", dropIn, dropInHeader + removedGate},
		{"gate deleted by a merge patch", removedGate, patch + "1+merge.yaml", "featureGates: {SidecarContainers: null}"},
		{"gate deleted by a drop-in", removedGate, dropIn, dropInHeader + "featureGates: {SidecarContainers: null}"},
		{"dependents disabled by a patch", "featureGates: {GracefulNodeShutdown: false}", patch + ".yaml",
			"featureGates: {" + dependentsOff + "}"},
		{"dependency disabled by a flag", "featureGates: {" + dependentsOff + "}", flags,
			"KUBELET_EXTRA_ARGS=--feature-gates=GracefulNodeShutdown=false"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			f.editConfigMap(t, "kubelet-config", "kubelet", func(config map[string]any) {
				if err := yaml.Unmarshal([]byte(tc.configMap), &config); err != nil {
					t.Fatal(err)
				}
			})
			const configFile = "/var/lib/kubelet/config.yaml"
			defer f.node.WriteFile(t, configFile, f.node.ReadFile(t, configFile))
			f.node.Run(t, "sh", "-c", "rm -rf "+patchesDir+" "+dropIn+"; mkdir "+patchesDir+"; echo KUBELET_EXTRA_ARGS= >"+flags)
			f.node.WriteFile(t, tc.path, tc.content)
			findings := observeUpgrade(t, f.cluster, f.upgrade)

			// kubeadm names its backup directory for the current second, and fails if that directory exists.
			f.node.Run(t, "rm", "-rf", "/etc/kubernetes/tmp")
			f.node.Run(t, lab.Binary(t, lab.New, "kubeadm"), "upgrade", "node", "phase", "kubelet-config", "--patches="+patchesDir)
			output := f.runNewKubelet(t)
			if !gateError.MatchString(output) && !strings.Contains(output, "healthzPort (--healthz-port) -1") {
				t.Fatalf("the kubelet did not validate its configuration:\n%s", output)
			}
			for reason, expected := range map[upgrade.Reason]bool{
				diagnose.ReasonCgroupV1: strings.Contains(output, "not run on a host using cgroup v1"),
				skew.ReasonGateRejected: gateError.MatchString(output),
			} {
				if expected {
					results[reason]++
				}
				if findings.Has(reason) != expected {
					t.Errorf("expected %s = %t, got\n%v\nkubelet: %s", reason, expected, findings, output[max(0, len(output)-600):])
				}
			}
		})
	}
	t.Logf("the kubelet's rejections: %v", results)
}
