package diagnose_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

func TestObserve_UncommittedUpgrade(t *testing.T) {
	const finding = " UpgradeUncommitted control plane on cp1"
	for name, tc := range map[string]struct{ to, gates, expected string }{
		"no target":       {"", "", "warning" + finding},
		"commit":          {"1.37.4", "", ""},
		"further upgrade": {"1.38.0", "", "critical" + finding + "; warning NewerThanTables Kubernetes v1.38"},
		"alpha gate":      {"", "AllAlpha=true", "warning" + finding + "; warning NotReversible kube-apiserver on cp1"},
	} {
		t.Run(name, func(t *testing.T) {
			server := newMirrorPod(skew.APIServer, "cp1", "v1.37.4", "--emulated-version=1.36", "--feature-gates="+tc.gates)
			server.Annotations[podflags.RevertVersionAnnotation] = "v1.36.8"
			c := newFakeCluster("v1.37.4", server, newNode("cp1", "v1.36.8", "True", "control-plane"),
				newMirrorPod(skew.KubeProxy, "cp1", "v1.36.8"), newConfigMap("kubeadm-config", "ClusterConfiguration", ""))
			u := diagnose.Upgrade{Policy: skew.Policy{AllowUnknownVersion: true}}
			if tc.to != "" {
				u.To = mustParseVersion(tc.to)
			}
			assertFindingList(t, observeReport(t, c, u), tc.expected)
		})
	}
}
