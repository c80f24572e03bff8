package diagnose_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

func parseVersions(text string) (versions []skew.Version) {
	for field := range strings.FieldsSeq(text) {
		versions = append(versions, mustParseVersion(field))
	}
	return versions
}

func TestUpgrade_Via(t *testing.T) {
	const both = "1.35.12 1.36.8"
	for name, tc := range map[string]struct{ apiserver, kubelet, etcd, via, config, expected string }{
		"healthy":           {"v1.34.3", "v1.32.0", "3.6.17-0", both, "", ""},
		"resumed":           {"v1.36.8", "v1.34.3", "3.6.17-0", both, "", ""},
		"etcd's patch hop":  {"v1.34.3", "v1.34.3", "3.6.5-0", both, "", "warning EtcdPatchTooOld etcd 3.6.5-0 on cp1"},
		"two etcd minors":   {"v1.33.4", "v1.33.4", "3.5.36-0", "1.34.3 " + both, "", ""},
		"first hop skipped": {"v1.34.3", "v1.34.3", "3.6.17-0", "1.36.8", "", "critical MinorSkipped kube-apiserver v1.34.3"},
		"later hop skipped": {"v1.34.3", "v1.34.3", "3.6.17-0", "1.35.12", "", "critical MinorSkipped kube-apiserver v1.35.12"},
		"kubelet too old":   {"v1.34.3", "v1.31.0", "3.6.17-0", both, "", "critical ComponentTooOld kubelet v1.31.0 on w1"},
		"defective kubeadm": {"v1.34.3", "v1.34.3", "3.6.17-0", "1.35.0 1.36.8", "", "critical KnownBadRelease kubeadm v1.35.0"},
		"reported once": {"v1.34.3", "v1.34.3", "3.6.17-0", both,
			"apiServer: {extraArgs: {feature-gates: ComponentSLIs=true}}", "critical GateRejected kube-apiserver"},
		"last hop's flag": {"v1.34.3", "v1.34.3", "3.6.17-0", both,
			"controllerManager: {extraArgs: {concurrent-service-syncs: '2'}}", "critical FlagRemoved kube-controller-manager"},
		"last etcd's flag": {"v1.33.4", "v1.33.4", "3.5.36-0", "1.34.3 " + both,
			"etcd: {local: {extraArgs: {experimental-compact-hash-check-enabled: 'true'}}}", "critical FlagRemoved etcd"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newFakeCluster(tc.apiserver, newNode("w1", tc.kubelet, ready), newMirrorPod(skew.Etcd, "cp1", tc.etcd),
				newConfigMap("kubeadm-config", "ClusterConfiguration", tc.config))
			assertFindingList(t, observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.37.4"),
				Kubeadm: mustParseVersion("1.37.4"), Via: parseVersions(tc.via)}), tc.expected)
		})
	}
}

func TestUpgrade_Validation(t *testing.T) {
	to, etcd := mustParseVersion("1.37.4"), testutil.Must(skew.ParseEtcd("3.7.5"))
	for message, u := range map[string]diagnose.Upgrade{
		"Via[0] must be a Kubernetes version": {To: to, Via: []skew.Version{etcd}},
		"Via[0] must be of an older minor":    {To: to, Via: parseVersions("1.36.8 1.35.12")},
		"Via[1] must be of an older minor":    {To: to, Via: parseVersions("1.36.8 1.37.0")},
		"Upgrade.To is required":              {Via: parseVersions("1.36.8")},
		"KeepEtcd":                            {To: to, Etcd: etcd, KeepEtcd: true},
		"PatchesDir":                          {To: to, PatchesDir: "patches"},
	} {
		_, err := diagnose.Observe(t.Context(), newFakeCluster("v1.34.3"), diagnose.Options{Upgrade: u})
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), message) {
			t.Errorf("expected BadInput with %q, got %v", message, err)
		}
	}
}

func TestUpgrade_KeptOrPinnedEtcd(t *testing.T) {
	const subject = " etcd.local.imageTag in the ConfigMap kube-system/kubeadm-config"
	for name, tc := range map[string]struct {
		running, imageTag string
		keep              bool
		expected          string
	}{
		"kubeadm's version":  {"3.6.17-0", "", false, "critical FlagRemoved etcd"},
		"kept":               {"3.6.17-0", "", true, ""},
		"pinned":             {"3.6.17-0", "3.6.17-0", false, ""},
		"pinned to 3.7":      {"3.6.17-0", "3.7.5-0", false, "critical FlagRemoved etcd"},
		"pinned to 3.5":      {"3.5.36-0", "3.5.36-0", false, "critical ComponentTooOld" + subject},
		"pinned 3.5, kept":   {"3.5.36-0", "3.5.36-0", true, ""},
		"newer than the tag": {"3.6.17-0", "3.5.36-0", false, ""},
		"not a version":      {"3.6.17-0", "stable", false, "warning VersionUnknown" + subject},
	} {
		t.Run(name, func(t *testing.T) {
			config := "etcd: {local: {imageTag: '" + tc.imageTag + "', extraArgs: {experimental-compact-hash-check-enabled: 'true'}}}"
			c := newFakeCluster("v1.36.8", newMirrorPod(skew.Etcd, "cp1", tc.running),
				newConfigMap("kubeadm-config", "ClusterConfiguration", config))
			assertFindingList(t, observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.37.4"), KeepEtcd: tc.keep}), tc.expected)
		})
	}
}

func TestUpgrade_PastEmulatedVersion(t *testing.T) {
	const emulate = ": {extraArgs: {emulated-version: '1.36'}}\n"
	const all = "apiServer" + emulate + "scheduler" + emulate
	for name, tc := range map[string]struct {
		config                  string
		proxy, controlPlaneOnly bool
		expected                string
	}{
		"binaries only": {all, false, true, ""},
		"kubelets":      {all, false, false, "critical ComponentTooNew kubelet v1.37.4"},
		"kube-proxy":    {all, true, true, "critical ComponentTooNew kube-proxy v1.37.4"},
		"scheduler":     {"apiServer" + emulate, false, true, "critical ComponentTooNew kube-scheduler v1.37.4"},
		"no emulation":  {"", true, false, ""},
	} {
		t.Run(name, func(t *testing.T) {
			objects := []runtime.Object{newMirrorPod(skew.Scheduler, "cp1", "v1.36.8"),
				newConfigMap("kubeadm-config", "ClusterConfiguration", tc.config)}
			if tc.proxy {
				objects = append(objects, newMirrorPod(skew.KubeProxy, "w1", "v1.36.8"))
			}
			assertFindingList(t, observeReport(t, newFakeCluster("v1.36.8", objects...),
				diagnose.Upgrade{To: mustParseVersion("1.37.4"), ControlPlaneOnly: tc.controlPlaneOnly}), tc.expected)
		})
	}
}

func TestObserve_EndOfLife(t *testing.T) {
	policy := skew.Policy{Extra: skew.Tables{EndOfLife: []skew.EndOfLife{
		{Version: mustParseVersion("1.36"), Date: time.Now().AddDate(0, 0, -2)},
		{Version: mustParseVersion("1.37"), Date: time.Now().AddDate(0, 0, 2)},
	}}}
	for to, expected := range map[skew.Version]bool{{}: true, mustParseVersion("1.36.9"): true, mustParseVersion("1.37.4"): false} {
		findings := observeReport(t, newFakeCluster("v1.36.8"), diagnose.Upgrade{To: to, Policy: policy}).Plain()
		if findings.Has(skew.ReasonEndOfLife) != expected || !findings.Healthy() {
			t.Errorf("to %s: expected the warning = %t, got\n%v", to, expected, findings)
		}
	}
}
