package diagnose

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
)

// runProgram returns the output of a program, whatever its exit status.
func runProgram(t *testing.T, program string, args ...string) string {
	output, _ := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	return string(output)
}

func isRejected(component skew.Component, arg string, version skew.Version) bool {
	return !skew.Policy{}.CheckFlags(skew.Instance{Component: component}, skew.ParseFlags([]string{arg}), version).Healthy()
}

func TestCheckFlags_AgreesOnRemovedFlags(t *testing.T) {
	t.Parallel()
	expandWildcard := strings.NewReplacer("experimental-*", "experimental-initial-corrupt-check", "*", "user")
	for _, flag := range (skew.Policy{}).Tables().Flags {
		arg := "--" + expandWildcard.Replace(flag.Name) + "=1"
		releases := []string{lab.New}
		if flag.Component == skew.Etcd {
			releases = []string{testbin.Etcd35, testbin.Etcd36, testbin.Etcd37}
		} else if flag.In.Minor == mustParseVersion(lab.New).Minor {
			releases = append(releases, lab.Old)
		}
		for _, release := range releases {
			var program string
			var version skew.Version
			if flag.Component == skew.Etcd {
				program, version = testbin.Etcd(release).Path(t), testutil.Must(skew.ParseEtcd(release))
			} else {
				program, version = lab.Binary(t, release, string(flag.Component)), mustParseVersion(release)
			}
			output := runProgram(t, program, arg, "--version")
			expected := strings.Contains(output, "unknown flag") || strings.Contains(output, "not defined")
			if isRejected(flag.Component, arg, version) != expected {
				t.Errorf("%s %s %s: expected a rejection = %t from the output %.200s", flag.Component, release, arg, expected, output)
			}
		}
	}
}

func TestCheckFlags_AgreesOnLockedAndRemovedGates(t *testing.T) {
	t.Parallel()
	for _, release := range []string{lab.Old, lab.New} {
		version := mustParseVersion(release)
		isGateRejected := func(name, value string) bool {
			return isRejected(skew.Scheduler, "--feature-gates="+name+"="+value, version)
		}
		compareGates := func(value string, gates ...string) {
			output := runProgram(t, lab.Binary(t, release, "kube-scheduler"), "--kubeconfig=/nonexistent", "--secure-port=0",
				"--feature-gates="+strings.Join(gates, "="+value+",")+"="+value)
			output = regexp.MustCompile(`(?m)^W.*`).ReplaceAllString(output, "") // Warnings also name gates.
			for _, name := range gates {
				expected := regexp.MustCompile(`feature gate:? ` + name + `\b`).MatchString(output)
				if isGateRejected(name, value) != expected {
					t.Errorf("%s %s=%s: expected a rejection = %t", release, name, value, expected)
				}
			}
		}
		// A binary reports every locked gate in one run, but may exit at the first unknown gate.
		var existingGates []string
		for _, gate := range (skew.Policy{}).Tables().Gates {
			switch {
			case gate.In.Minor > version.Minor: // The gate may not exist yet.
			case !isGateRejected(gate.Name, "true") || !isGateRejected(gate.Name, "false"):
				existingGates = append(existingGates, gate.Name)
			case gate.State == skew.GateRemoved && gate.In == version.Series():
				compareGates("true", gate.Name)
			}
		}
		compareGates("true", existingGates...)
		compareGates("false", existingGates...)
	}
}
