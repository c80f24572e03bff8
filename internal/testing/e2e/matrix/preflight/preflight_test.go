//go:build matrix

package preflight_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// TestObserve_OldestRelease checks an unmodified 1.34 cluster against every later
// release, and the kubelet flag that only kubeadm 1.35 removes.
func TestObserve_OldestRelease(t *testing.T) {
	const flagsFile, flag = "/var/lib/kubelet/kubeadm-flags.env", "--pod-infra-container-image"
	var hops []skew.Version
	for _, release := range lab.Releases[1:] {
		version, err := skew.ParseKubernetes(release)
		if err != nil {
			t.Fatal(err)
		}
		hops = append(hops, version)
	}
	node := lab.Start(t, lab.Options{Releases: lab.Releases[:1], ClusterConfiguration: "encryptionAlgorithm: ECDSA-P256"}).Node("cp1")
	cluster := diagnose.Cluster{Config: node.RESTConfig(), Machines: []diagnose.Machine{{Name: "cp1", Host: node.Host()}}}
	expectRejection := func(skipsPostUpgrade, expected bool) {
		t.Helper()
		target := hops[len(hops)-1]
		u := diagnose.Upgrade{To: target, Kubeadm: target, Via: hops[:len(hops)-1], SkipsPostUpgrade: skipsPostUpgrade}
		observation, err := diagnose.Observe(t.Context(), cluster, diagnose.Options{Upgrade: u, Timeout: time.Minute})
		if err != nil {
			t.Fatal(err)
		}
		report := observation.Report()
		report.Findings = slices.DeleteFunc(report.Findings, func(f diagnose.Finding) bool { return f.Layer != diagnose.LayerUpgrade })
		if findings := report.Plain(); findings.Healthy() == expected || findings.Has(skew.ReasonFlagRemoved) != expected {
			t.Errorf("with SkipsPostUpgrade = %t, expected a rejection = %t, got\n%v", skipsPostUpgrade, expected, report)
		}
	}
	expectRejection(false, false)
	expectRejection(true, true)

	output, _ := node.Command(t.Context(), lab.Binary(t, lab.Releases[1], "kubelet"), flag+"=pause", "--version").CombinedOutput()
	if !strings.Contains(string(output), "unknown flag: "+flag) {
		t.Errorf("expected the kubelet %s to reject %s, got %s", lab.Releases[1], flag, output)
	}
	node.Run(t, lab.Binary(t, lab.Releases[1], "kubeadm"), "upgrade", "node", "phase", "post-upgrade")
	if text := node.ReadFile(t, flagsFile); strings.Contains(text, flag) {
		t.Fatalf("the post-upgrade phase left %s", text)
	}
	// The running kubelet still has the flag, and its next start will not.
	expectRejection(true, false)
}
