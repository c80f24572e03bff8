package skewtables

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/skew"
)

var sampleCount = flag.Int("samples", 20, "the number of random command lines for each release")

func checkFlags(t *testing.T, release string, component skew.Component, args ...string) (accepted bool, report string) {
	findings := skew.Policy{}.CheckFlags(skew.Instance{Component: component}, skew.ParseFlags(args), parseRelease(t, release))
	return findings.Healthy(), findings.String()
}

// CompareGates checks that [skew.Policy.CheckFlags] accepts the same gates and
// emulated versions as the kube-controller-manager of one of the lab's releases.
func CompareGates(t *testing.T, release string) {
	minor := parseRelease(t, release).Minor
	emulate := func(distance int) string { return fmt.Sprintf("--emulated-version=1.%d", minor-distance) }
	commandLines := [][]string{
		{"--feature-gates=GracefulNodeShutdown=false"},
		{"--feature-gates=GracefulNodeShutdown=false,GracefulNodeShutdownBasedOnPodPriority=false,WindowsGracefulNodeShutdown=false"},
		{"--feature-gates=UserNamespacesSupport=false"},
		{"--feature-gates=AllAlpha=true"},
		{"--feature-gates=AllBeta=false"},
		{emulate(-1)}, {emulate(3)}, {emulate(4)},
	}
	if minor >= 35 {
		commandLines = append(commandLines,
			[]string{emulate(1), fmt.Sprintf("--min-compatibility-version=1.%d", minor)},
			[]string{emulate(1), fmt.Sprintf("--min-compatibility-version=1.%d", minor-1)})
	}
	snapshot := readSnapshot(t, release)
	// Each pool is sampled equally often: all gates, those with dependencies, and those that this minor changed.
	pools := [][]string{findAll(`(?m)^gate (\w+)`, snapshot), nil}
	for _, gate := range (skew.Policy{}).Tables().Gates {
		if gate.In.Minor == minor {
			pools[1] = append(pools[1], gate.Name)
		}
	}
	if dependent := findAll(`(?m)^gate (\w+) \w+ \w+ \w+ \w`, snapshot); len(dependent) > 0 {
		pools = append(pools, dependent, findAll(`(?m)^gate \w+ \w+ \w+ \w+ (\w+)`, snapshot))
	}
	random := rand.New(rand.NewPCG(uint64(minor), 0))
	for range *sampleCount {
		pool := pools[random.IntN(len(pools))]
		args := []string{formatGates(map[string]bool{pool[random.IntN(len(pool))]: random.IntN(2) == 0})}
		// The oldest snapshot has no predecessor to give the emulated defaults.
		if minor >= 35 && random.IntN(3) == 0 {
			args = append(args, emulate(1))
		}
		commandLines = append(commandLines, args)
	}
	results := map[bool]int{}
	for _, args := range commandLines {
		output := runComponent(t, release, skew.ControllerManager, args...)
		expected := strings.Contains(output, missingFile)
		results[expected]++
		if accepted, findings := checkFlags(t, release, skew.ControllerManager, args...); accepted != expected {
			t.Errorf("%s: CheckFlags accepts = %t, kube-controller-manager accepts = %t\n%s\n%s", args, accepted, expected,
				findings, output)
		}
	}
	if results[true] == 0 || results[false] == 0 {
		t.Errorf("kube-controller-manager accepted %d command lines and rejected %d, expected some of each", results[true], results[false])
	}
}

// CompareRemovals checks that [skew.Policy.CheckFlags] and the binaries of one of
// the lab's releases both reject a sample of the removed flags and admission
// plugins, and every API version that this minor removed.
func CompareRemovals(t *testing.T, release string) {
	minor, tables := parseRelease(t, release).Minor, skew.Policy{}.Tables()
	expectRejection := func(component skew.Component, expectedError string, args ...string) {
		if accepted, _ := checkFlags(t, release, component, args...); accepted {
			t.Errorf("CheckFlags accepts %s for %s", args[0], component)
		}
		if output := runComponent(t, release, component, args...); !strings.Contains(output, expectedError) {
			t.Errorf("%s %s: expected the error %q, got:\n%s", component, args[0], expectedError, output)
		}
	}
	newestRemoved := map[skew.Component]string{}
	for _, removed := range tables.Flags {
		if removed.Component != skew.Etcd && removed.In.Minor <= minor {
			newestRemoved[removed.Component] = removed.Name
		}
	}
	for component, name := range newestRemoved {
		expectRejection(component, "unknown flag: --"+name, "--"+name+"=1")
	}

	// kube-apiserver reads these flags after its keys, and before it connects to etcd.
	certificate, key, err := certutil.GenerateSelfSignedCertKey("localhost", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	keyFile := filepath.Join(t.TempDir(), "tls.pem")
	if err := os.WriteFile(keyFile, append(certificate, key...), 0o600); err != nil {
		t.Fatal(err)
	}
	withKeys := func(arg string) []string {
		return []string{
			arg, "--etcd-servers=http://127.0.0.1:1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none",
			"--tls-cert-file=" + keyFile, "--tls-private-key-file=" + keyFile, "--service-account-issuer=issuer",
			"--service-account-key-file=" + keyFile, "--service-account-signing-key-file=" + keyFile,
		}
	}
	var newestPlugin string
	for _, plugin := range tables.AdmissionPlugins {
		if plugin.In.Minor <= minor {
			newestPlugin = plugin.Name
		}
	}
	expectRejection(skew.APIServer, newestPlugin+`\" is unknown`, withKeys("--disable-admission-plugins="+newestPlugin)...)
	for _, api := range tables.APIs {
		if api.In.Minor == minor {
			expectRejection(skew.APIServer, api.Name+" that has not been registered", withKeys("--runtime-config="+api.Name+"=false")...)
		}
	}
}

// Run runs check as a parallel subtest for each of releases.
func Run(t *testing.T, releases []string, check func(t *testing.T, release string)) {
	for _, release := range releases {
		t.Run(release, func(t *testing.T) {
			t.Parallel()
			check(t, release)
		})
	}
}
