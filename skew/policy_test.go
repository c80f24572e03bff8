package skew_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// parseCluster parses "api=1.33.4,1.34.3 kubelet=1.33.4". The nth version is on node
// "n<n>"; a trailing * sets Instance.Local.
func parseCluster(text string) skew.Cluster {
	names := map[string]skew.Component{
		"etcd": skew.Etcd, "api": skew.APIServer, "kcm": skew.ControllerManager, "sched": skew.Scheduler,
		"ccm": skew.CloudControllerManager, "kubelet": skew.Kubelet, "proxy": skew.KubeProxy, "kubectl": skew.Kubectl,
	}
	var c skew.Cluster
	for _, field := range strings.Fields(text) {
		name, versions, _ := strings.Cut(field, "=")
		for n, version := range strings.Split(versions, ",") {
			version, local := strings.CutSuffix(version, "*")
			c = append(c, skew.Instance{Component: names[name], Node: fmt.Sprint("n", n+1), Version: mustParse(version), Local: local})
		}
	}
	return c
}

// summarizeFindings formats the findings of severity Warning and above as "severity Reason subject".
func summarizeFindings(findings upgrade.Findings) string {
	var lines []string
	for _, f := range findings {
		if f.Severity.AtLeast(upgrade.Warning) {
			lines = append(lines, fmt.Sprintf("%s %s %s", f.Severity, f.Reason, f.Subject))
		}
	}
	return strings.Join(lines, "; ")
}

func TestPolicy_Check(t *testing.T) {
	for name, tc := range map[string]struct{ cluster, expected string }{
		"uniform":               {"api=1.33.4,1.33.4 kcm=1.33.4 kubelet=1.33.4 proxy=1.33.4 etcd=3.5.36", ""},
		"maximum skew":          {"api=1.33.4 kcm=1.32.0 sched=1.32.0 ccm=1.32.0 kubelet=1.30.0 proxy=1.33.0 kubectl=1.34.0,1.32.0", ""},
		"newer patch":           {"api=1.33.1 kubelet=1.33.9", ""},
		"kubeadm mid-upgrade":   {"api=1.34.3,1.33.4 kcm=1.34.3*,1.33.4* kubelet=1.33.4,1.33.4", ""},
		"non-local controller":  {"api=1.34.3,1.33.4 kcm=1.34.3,1.33.4", "critical ComponentTooNew kube-controller-manager v1.34.3 on n1"},
		"ahead of local server": {"api=1.33.4,1.34.3 sched=1.34.3*", "critical ComponentTooNew kube-scheduler v1.34.3 on n1"},
		"apiserver skew":        {"api=1.32.0,1.34.0", "critical ComponentTooOld kube-apiserver v1.32.0 on n1"},
		"etcd member skew":      {"api=1.34.0 etcd=3.5.36,3.7.5", "critical ComponentTooOld etcd 3.5.36 on n1"},
		"1.25 may be 3 behind":  {"api=1.28.0 kubelet=1.25.0", ""},
		"1.24 may be 2 behind":  {"api=1.27.0 kubelet=1.24.0", "critical ComponentTooOld kubelet v1.24.0 on n1"},
		"proxy and kubelet": {"api=1.27.0 kubelet=1.27.0,1.25.0 proxy=1.24.0,1.24.0",
			"critical ComponentTooOld kube-proxy v1.24.0 on n1; critical ComponentTooOld kube-proxy v1.24.0 on n1, n2"},
		"several violations": {"api=1.34.0 ccm=1.32.0 kubectl=1.36.0 kubelet=1.30.0,1.30.0,1.30.0,1.30.0,1.30.0",
			"critical ComponentTooOld cloud-controller-manager v1.32.0 on n1; critical ComponentTooNew kubectl v1.36.0 on n1; " +
				"critical ComponentTooOld kubelet v1.30.0 on n1, n2, n3 and 2 more"},
		"unknown version":  {"api=1.34.0, kubelet=1.34.0", "unknown VersionUnknown kube-apiserver on n2"},
		"no control plane": {"kubelet=1.34.0", "unknown VersionUnknown kube-apiserver"},
		"known defect":     {"api=1.33.4 etcd=3.5.21", "warning KnownBadRelease etcd 3.5.21 on n1"},
	} {
		if diff := cmp.Diff(tc.expected, summarizeFindings(skew.Policy{}.Check(parseCluster(tc.cluster)))); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestCluster_ViolationsCompareKubeletWithOldestAPIServer(t *testing.T) {
	c := parseCluster("api=1.31.0,1.30.4,1.30.4 kubelet=1.31.0")
	expected := []skew.Violation{{Reason: skew.ReasonComponentTooNew, Instances: c[3:], Against: c[1]}}
	if diff := cmp.Diff(expected, c.Violations()); diff != "" {
		t.Error(diff)
	}
}

func TestCheck_EmulatedVersion(t *testing.T) {
	for name, tc := range map[string]struct {
		cluster string
		// emulating are the indexes of the instances that emulate v1.36.
		emulating []int
		expected  string
	}{
		"all at the emulated minor": {"api=1.37.4 kcm=1.37.4 kubelet=1.36.8 proxy=1.36.8", []int{0, 1}, ""},
		"kubelet ahead":             {"api=1.37.4,1.37.4 kubelet=1.37.4", []int{1}, "critical ComponentTooNew kubelet v1.37.4 on n1"},
		"controller ahead": {"api=1.37.4 kcm=1.37.4,1.37.4", []int{0, 1},
			"critical ComponentTooNew kube-controller-manager v1.37.4 on n2"},
		"lag is from the binary": {"api=1.37.4 kubelet=1.33.4", []int{0}, "critical ComponentTooOld kubelet v1.33.4 on n1"},
	} {
		c := parseCluster(tc.cluster)
		for _, index := range tc.emulating {
			c[index].Emulated = mustParse("1.36")
		}
		if diff := cmp.Diff(tc.expected, summarizeFindings(skew.Policy{}.Check(c))); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestCheckUpgrade(t *testing.T) {
	for name, tc := range map[string]struct{ cluster, to, kubeadm, expected string }{
		"minor":             {"api=1.33.4 kcm=1.33.4 kubelet=1.31.0 etcd=", "1.34.3", "1.34.3", ""},
		"half upgraded":     {"api=1.34.3,1.33.4 kcm=1.34.3,1.33.4 kubelet=1.34.3,1.33.4", "1.34.3", "1.34.5", ""},
		"at the target":     {"api=1.34.3+k3s1", "1.34.3", "", ""},
		"any patch":         {"api=1.34.3", "1.34", "1.34.3", ""},
		"skip":              {"api=1.33.4,1.32.0 kubelet=1.30.0", "1.34.3", "", "critical MinorSkipped kube-apiserver v1.32.0 on n2"},
		"patch downgrade":   {"api=1.34.3", "1.34.1", "", "critical VersionDowngrade kube-apiserver v1.34.3 on n1"},
		"kubelet too old":   {"api=1.33.4 kubelet=1.30.0", "1.34.3", "", "critical ComponentTooOld kubelet v1.30.0 on n1"},
		"scheduler too old": {"api=1.33.4 sched=1.32.0*", "1.34.3", "", "critical ComponentTooOld kube-scheduler v1.32.0 on n1"},
		"kubelet far ahead": {"api=1.33.4 kubelet=1.35.0", "1.34.3", "", "warning ComponentTooNew kubelet v1.35.0 on n1"},
		"old kubeadm":       {"api=1.33.4", "1.34.3", "1.33.4", "critical KubeadmSkew kubeadm v1.33.4"},
		"old kubeadm patch": {"api=1.33.4", "1.34.3", "1.34.2", "critical KubeadmSkew kubeadm v1.34.2"},
		"new kubeadm":       {"api=1.33.4", "1.33.5", "1.34.3", "critical KubeadmSkew kubeadm v1.34.3"},
		"defective kubeadm": {"api=1.34.3", "1.35.0", "1.35.0", "critical KnownBadRelease kubeadm v1.35.0"},
		"fixed kubeadm":     {"api=1.34.3", "1.35.0", "1.35.1", ""},
		"pre-release":       {"api=1.33.4", "1.34.0-rc.1", "", "critical PreReleaseTarget target v1.34.0-rc.1"},
		"no target":         {"api=1.33.4", "", "", "critical BadInput target unknown"},
		"etcd as target":    {"api=1.33.4", "3.6.5", "", "critical BadInput target 3.6.5"},
		"no apiserver":      {"", "1.34.3", "", "unknown VersionUnknown kube-apiserver"},
	} {
		findings := skew.Policy{}.CheckUpgrade(parseCluster(tc.cluster), mustParse(tc.to), mustParse(tc.kubeadm))
		if diff := cmp.Diff(tc.expected, summarizeFindings(findings)); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestPolicy_AllowPatchDowngradeRejectsOlderMinor(t *testing.T) {
	permissive := skew.Policy{AllowPatchDowngrade: true, AllowPreRelease: true}
	c := parseCluster("api=v1.36.3+k3s1 etcd=v3.6.7-k3s1")
	err := permissive.CheckUpgrade(c, mustParse("v1.26.3-k3s1"), skew.Version{}).Err()
	if upgrade.ClassOf(err) != upgrade.Invalid || upgrade.AsError(err).Reason != skew.ReasonVersionDowngrade {
		t.Errorf("older minor: %v", err)
	}
	if findings := permissive.CheckEtcdUpgrade(c, mustParse("v3.5.36-k3s1")); !findings.Has(skew.ReasonVersionDowngrade) {
		t.Errorf("older bundled etcd: %v", findings)
	}
	if findings := permissive.CheckUpgrade(c, mustParse("v1.36.2-rc1+k3s1"), mustParse("")); !findings.Healthy() {
		t.Errorf("an allowed pre-release of an older patch: %v", findings)
	}
}

func TestCheckEtcdUpgrade(t *testing.T) {
	for name, tc := range map[string]struct{ cluster, to, expected string }{
		"patch hop":             {"etcd=3.5.21,3.5.21", "3.5.32", ""},
		"at the minimum patch":  {"etcd=3.5.32,3.5.36", "3.6.17", ""},
		"half upgraded":         {"etcd=3.6.17,3.5.36", "3.6.17", ""},
		"image tag as target":   {"etcd=3.6.17", "3.6.17-0", ""},
		"any 3.4":               {"etcd=3.4.3", "3.5.36", ""},
		"one below the minimum": {"etcd=3.5.32,3.5.31", "3.6.17", "critical EtcdPatchTooOld etcd 3.5.31 on n2"},
		"unknown patch":         {"etcd=3.5", "3.6.17", "critical EtcdPatchTooOld etcd 3.5 on n1"},
		"below 3.6.11":          {"etcd=3.6.8", "3.7.0", "critical EtcdPatchTooOld etcd 3.6.8 on n1"},
		"skip":                  {"etcd=3.5.36", "3.7.5", "critical MinorSkipped etcd 3.5.36 on n1"},
		"downgrade":             {"etcd=3.6.17", "3.5.36", "critical VersionDowngrade etcd 3.6.17 on n1"},
		"unknown version":       {"etcd=3.5.36,", "3.6.17", "unknown VersionUnknown etcd on n2"},
		"no members":            {"api=1.33.4", "3.6.17", "unknown VersionUnknown etcd"},
		"defective target": {"etcd=3.4.38", "3.5.5",
			"critical KnownBadRelease target 3.5.5; warning KnownBadRelease target 3.5.5; warning KnownBadRelease target 3.5.5"},
	} {
		findings := skew.Policy{}.CheckEtcdUpgrade(parseCluster(tc.cluster), mustParse(tc.to))
		if diff := cmp.Diff(tc.expected, summarizeFindings(findings)); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestCheckUpgrade_ArchitectureSpecificDefect(t *testing.T) {
	for arch, expected := range map[string]bool{"arm": true, "arm64": false, "": false} {
		c := skew.Cluster{{Component: skew.APIServer, Version: mustParse("v1.19.5+k3s2"), Arch: arch}}
		actual := skew.Policy{}.CheckUpgrade(c, mustParse("v1.20.0+k3s2"), skew.Version{}).Has(skew.ReasonKnownBadRelease)
		if actual != expected {
			t.Errorf("arch %q: rejected = %t, expected %t", arch, actual, expected)
		}
	}
}

func TestPolicy_AllowUnknownVersion(t *testing.T) {
	c, to := parseCluster("api=1.98.0"), mustParse("1.99.0")
	for allow, expected := range map[bool]string{
		false: "critical NewerThanTables Kubernetes v1.99",
		true:  "warning NewerThanTables Kubernetes v1.99",
	} {
		if diff := cmp.Diff(expected, summarizeFindings(skew.Policy{AllowUnknownVersion: allow}.CheckUpgrade(c, to, to))); diff != "" {
			t.Errorf("AllowUnknownVersion=%t: %s", allow, diff)
		}
	}
	if findings := (skew.Policy{}).Check(c); !findings.Healthy() || !findings.Has(skew.ReasonNewerThanTables) {
		t.Errorf("a running release beyond the tables must be only a note: %v", findings)
	}
}

func TestPolicy_Extra(t *testing.T) {
	c := parseCluster("api=1.37.3 etcd=3.7.5")
	findings := skew.Policy{AllowUnknownVersion: true}.CheckEtcdUpgrade(c, mustParse("3.8.0"))
	if !findings.Healthy() || !findings.Has(skew.ReasonNewerThanTables) {
		t.Errorf("beyond the tables: %v", findings)
	}
	p := skew.Policy{Extra: skew.Tables{
		NewestKubernetes:    mustParse("1.38"),
		NewestEtcd:          mustParse("3.8"),
		MinimumEtcdVersions: []skew.MinimumEtcdVersion{{Version: mustParse("3.7.9")}, {Version: mustParse("3.5.1")}},
		Defects:             []skew.Defect{{Name: "Ours", From: mustParse("1.38.1"), Summary: "breaks our driver"}},
	}}
	findings = p.CheckEtcdUpgrade(c, mustParse("3.8.0"))
	if !findings.Has(skew.ReasonEtcdPatchTooOld) || findings.Has(skew.ReasonNewerThanTables) {
		t.Errorf("added minimum patch: %v", findings)
	}
	if minimum, _ := p.MinimumEtcdVersion(mustParse("3.5.21")); minimum.Version != mustParse("3.5.32") {
		t.Errorf("a built-in minimum patch was lowered to %v", minimum.Version)
	}
	findings = p.CheckUpgrade(c, mustParse("1.38.2"), skew.Version{})
	if findings.Healthy() || !p.HasDefect(mustParse("1.38.2"), "Ours") || p.HasDefect(mustParse("1.38.0"), "Ours") {
		t.Errorf("added defect: %v", findings)
	}
}

func BenchmarkCheck5000Nodes(b *testing.B) {
	for name, oldest := range map[string]int{"legal": 31, "violations": 27} {
		c := parseCluster("api=1.34.3,1.34.3,1.34.3 kcm=1.34.3*,1.34.3*,1.34.3* etcd=3.6.17,3.6.17,3.6.17")
		for n := range 5000 {
			node := fmt.Sprint("worker-", n)
			c = append(c,
				skew.Instance{Component: skew.Kubelet, Node: node, Version: newVersion(1, oldest+n%4, n%3, "", "")},
				skew.Instance{Component: skew.KubeProxy, Node: node, Version: newVersion(1, 34, 3, "", "")})
		}
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if healthy := (skew.Policy{}).Check(c).Healthy(); healthy != (name == "legal") {
					b.Fatal("unexpected result: healthy =", healthy)
				}
			}
		})
	}
}
