package skew_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/skew"
)

// parseEmulatingCluster is like parseCluster, but the instances of 1.37 on node n1 emulate 1.36.
func parseEmulatingCluster(text string) skew.Cluster {
	c := parseCluster(text)
	for i, instance := range c {
		if instance.Node == "n1" && instance.Version.Minor == 37 {
			c[i].Emulated = mustParse("1.36")
		}
	}
	return c
}

func TestPolicy_CheckRevert(t *testing.T) {
	for cluster, expected := range map[string]string{
		"api=1.37.4":        "",
		"api=1.37.4,1.36.8": "",
		"api=1.37.4,1.37.4": "critical NotReversible kube-apiserver v1.37.4 on n2",
		"api=1.37.4,1.35.9": "critical NotReversible kube-apiserver v1.35.9 on n2",
		"kubelet=1.36.8":    "unknown VersionUnknown kube-apiserver",
	} {
		actual := summarizeFindings(skew.Policy{}.CheckRevert(parseEmulatingCluster(cluster), mustParse("1.36.8")))
		if diff := cmp.Diff(expected, actual); diff != "" {
			t.Errorf("%s (-expected +actual):\n%s", cluster, diff)
		}
	}
}

func TestPolicy_CheckReversibleFlags(t *testing.T) {
	const emulate = "--emulated-version=1.36 "
	for args, expected := range map[string]string{
		"--feature-gates=CBORServingAndStorage=true":                                "",
		emulate + "--feature-gates=kube:CBORServingAndStorage=true":                 "gate CBORServingAndStorage",
		emulate + "--feature-gates=CBORServingAndStorage=false,AllBeta=true":        "",
		emulate + "--feature-gates=AllAlpha=true":                                   "gate AllAlpha",
		emulate + "--feature-gates=GracefulNodeShutdown=true":                       "",
		"--emulated-version=1.32 --feature-gates=NodeSwap=true":                     "do not have its stage",
		emulate + "--runtime-config=resource.k8s.io/v1alpha3":                       "resource.k8s.io/v1alpha3 in",
		emulate + "--runtime-config=resource.k8s.io/v1alpha3/devicetaintrules=true": "devicetaintrules in",
		emulate + "--runtime-config=resource.k8s.io/v1alpha3=false,api/beta=true":   "",
		emulate + "--runtime-config=api/alpha=true":                                 "api/alpha in",
		emulate + "--runtime-config=api/all=true":                                   "api/all in",
		emulate + "--runtime-config=api/all=true --runtime-config=api/alpha=false":  "",
		emulate + "--emulation-forward-compatible":                                  "--emulation-forward-compatible",
		emulate + "--emulation-forward-compatible=false":                            "",
		emulate + "--runtime-config-emulation-forward-compatible=true --v=1":        "--runtime-config-emulation",
	} {
		findings := skew.Policy{}.CheckReversibleFlags(skew.Instance{Component: skew.APIServer}, skew.ParseFlags(strings.Fields(args)))
		if findings.Has(skew.ReasonNotReversible) != (expected != "") || !strings.Contains(findings.String(), expected) {
			t.Errorf("%s: expected %q, got %v", args, expected, findings)
		}
	}
}

func TestPlan_EndsEmulationBeforeClients(t *testing.T) {
	c := parseEmulatingCluster("api=1.37.4,1.36.8 kcm=1.37.4,1.36.8 kubelet=1.36.8")
	plan, err := skew.Policy{}.Plan(c, skew.Target{Kubernetes: mustParse("1.37.4")})
	var hops []string
	for _, hop := range plan.Hops {
		hops = append(hops, strings.TrimSpace(fmt.Sprintf("%s %d %s", hop.Component, len(hop.Instances), hop.Why)))
	}
	expected := []string{
		"kube-apiserver 1 without --emulated-version", "kube-apiserver 1",
		"kube-controller-manager 2 without --emulated-version", "kubelet 1",
	}
	if diff := cmp.Diff(expected, hops); diff != "" || err != nil {
		t.Errorf("error %v; hops (-expected +actual):\n%s", err, diff)
	}
}

func TestPolicy_CheckEtcdDowngrade(t *testing.T) {
	for _, tc := range []struct{ members, to, expected string }{
		{"3.7.5,3.6.18", "3.6.18", ""},
		{"3.7.5", "3.6.8", "critical EtcdPatchTooOld target 3.6.8"},
		{"3.7.5", "3.5.37", "critical MinorSkipped etcd 3.7.5 on n1"},
		{"3.6.18", "3.6.17", "critical VersionDowngrade etcd 3.6.18 on n1"},
		{"3.6.18", "3.7.5", "critical BadInput etcd 3.6.18 on n1"},
		{"3.5.37", "3.4.40", "critical BadInput target 3.4.40"},
	} {
		actual := summarizeFindings(skew.Policy{}.CheckEtcdDowngrade(parseCluster("etcd="+tc.members), mustParse(tc.to)))
		if diff := cmp.Diff(tc.expected, actual); diff != "" {
			t.Errorf("%s to %s (-expected +actual):\n%s", tc.members, tc.to, diff)
		}
	}
}
